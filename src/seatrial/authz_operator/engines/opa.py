"""OPA, with its policy on disk and its write APIs closed."""

import gzip
import io
import tarfile

from seatrial.authz.decisions import exact_json
from seatrial.authz_operator.engines import pods
from seatrial.authz_operator.engines.pods import BYPASSES_GATE, MOUNT, POLICY, SET_BY_OPERATOR, PodBuilder
from seatrial.authz_operator.sources import Files
from seatrial.model.document import Json

IMAGE = "openpolicyagent/opa"
PORTS = {"http": 8181}
_FLAGS = {
    "watch": BYPASSES_GATE,
    "addr|authorization|config-file|server|tls-cert-file|tls-private-key-file": SET_BY_OPERATOR,
    # It could leave out the policy that closes the write APIs.
    "ignore": "is not supported; leave the files out of spec.policy",
}
_SETTINGS = {"bundles?|discovery|plugins.data": BYPASSES_GATE, "default_authorization_decision": SET_BY_OPERATOR}
# With a volume, something else could write the files of OPA's disk storage.
_SETTINGS_WITH_VOLUMES = _SETTINGS | {"storage": f"{BYPASSES_GATE}, together with spec.pod.volumes"}
_BUNDLE = "bundle.tar.gz"
_VERIFICATION_FLAGS = (
    "--verification-key",
    "--verification-key-id",
    "--signing-alg",
    "--scope",
    "--exclude-files-verify",
)
_SYNTAX_FLAGS = ("--v0-compatible", "--v1-compatible")
# Every write is a PUT, a PATCH or a DELETE. A policy's own system.authz narrows this further, and cannot widen it.
# With `else` in place of a default, a second definition of `allow` is a conflict, which OPA takes for a refusal.
_GUARD = b"""package system.seatrial

import rego.v1

allow if {
	input.method == "GET"
	input.path == ["health"]
} else if {
	input.method in {"GET", "POST"}
	not refused
} else := false

refused if {
	own := data.system.authz
	object.get(own, "allow", false) != true
	object.get(own, ["allow", "allowed"], false) != true
}
"""


def container(builder: PodBuilder) -> Json:
    spec = builder.spec
    settings = _SETTINGS_WITH_VOLUMES if spec.pod.volumes else _SETTINGS
    pods.check_flags(spec.flags, _FLAGS, settings)
    pods.check_config(spec.config, settings)
    is_verified = bool(_named(spec.flags, "--verification-key"))
    is_bundle = bool(spec.policy.bundle or is_verified or {"--bundle", "--bundle=true"} & set(spec.flags))
    if spec.policy.bundle:
        # As it is, so that OPA honours its manifest.
        builder.add_policy({_BUNDLE: builder.sources.archives[spec.policy.bundle.digest]})
    else:
        files = builder.sources.files(spec.policy)
        builder.add_policy({_BUNDLE: _as_bundle(files)} if is_bundle and files else files)
    policy = f"{POLICY}/{_BUNDLE}" if is_bundle else POLICY
    flags = [flag for flag in spec.flags if not _named([flag], "--bundle", *_VERIFICATION_FLAGS)]
    if is_verified and not {"--skip-verify", "--skip-verify=true"} & set(spec.flags):
        # The server's own --bundle would want a signature for the guard too. So the same program verifies beforehand.
        verification = _named(spec.flags, *_VERIFICATION_FLAGS, *_SYNTAX_FLAGS)
        args = ["build", "--bundle", *verification, "--output=/dev/null", "--", policy]
        builder.init_containers.append({"name": "verify-bundle", "args": args})
        flags.append("--skip-verify")
    config = spec.config | {"default_authorization_decision": "/system/seatrial/allow"}
    builder.add("config", exact_json(config), path=f"{MOUNT}/config.json")
    builder.add("guard", _GUARD, path=f"{MOUNT}/guard.rego")
    tls = [f"--tls-cert-file={pods.TLS_CERTIFICATE}", f"--tls-private-key-file={pods.TLS_KEY}"] if spec.tls else []
    # At the usual level, every probe would be logged.
    quiet = ["--skip-version-check", "--log-level=error"]
    ours = ["--server", "--addr=:8181", "--authorization=basic", f"--config-file={MOUNT}/config.json", *tls]
    paths = [policy, f"{MOUNT}/guard.rego"]
    return builder.server(["run", *quiet, *flags, *ours, "--", *paths], builder.http_probe("/health"))


def _named(flags: list[str], *names: str) -> list[str]:
    return [flag for flag in flags if flag.partition("=")[0] in names]


def _as_bundle(files: Files) -> bytes:
    """Returns the one archive among the keys of a ConfigMap or a Secret, or else an archive of them all."""
    if len(files) == 1 and next(iter(files)).endswith((".tar.gz", ".tgz")):
        return next(iter(files.values()))
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in sorted(files.items()):
            entry = tarfile.TarInfo(f"/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), mtime=0)
