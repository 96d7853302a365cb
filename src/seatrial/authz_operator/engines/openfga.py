"""OpenFGA: its serving pods, which always need a key, its migration Job, and its scratch copy.

Its pods start on any state of the datastore since revision 4. So every version can follow every other, old pods can
always restart, and being ready proves no migration.
"""

import contextlib
from collections.abc import AsyncIterator

from seatrial.authz.decisions import exact_json
from seatrial.authz.engine import Endpoint
from seatrial.authz.http import JsonClient
from seatrial.authz.openfga_datastore import OpenFgaDatastore
from seatrial.authz.openfga_model import read_model
from seatrial.authz.request_files import in_memory
from seatrial.authz_operator.engines import pods
from seatrial.authz_operator.engines.datastore import DATASTORE_URI, UpgradeInput, UpgradeStep, migration_job
from seatrial.authz_operator.engines.pods import SET_BY_OPERATOR, PodBuilder
from seatrial.authz_operator.names import scratch_name
from seatrial.authz_operator.revision import CLIENT_KEYS, TOKEN, Release, ServiceRevision
from seatrial.authz_operator.sources import Files
from seatrial.authz_operator.status import Datastore
from seatrial.model.document import Json

IMAGE = "openfga/openfga"
PORTS = {"http": 8080, "grpc": 8081}
SCHEMA = "OpenFGA model"
AFTER_FAILED_MIGRATION = "On PostgreSQL, drop any INVALID index of the table tuple before a retry, which would keep it."
_DATASTORE, _KEYS = "OPENFGA_DATASTORE_URI", "OPENFGA_AUTHN_PRESHARED_KEYS"
_DATASTORE_FLAGS = {
    "datastore-(engine|uri)": SET_BY_OPERATOR,
    "datastore-(username|password)": "would not reach both the pods and the Job; put it in datastore_uri",
}
_FLAGS = _DATASTORE_FLAGS | {
    "(authn|access-control)-.*": "is not supported, since the operator and its clients use preshared keys",
    "(grpc|http)-(addr|tls-.*)|http-enabled": SET_BY_OPERATOR,
    "playground-.*": "would show the preshared key to whoever reaches the pod",
}
_MIGRATION_FLAGS = _DATASTORE_FLAGS | {"version": "would leave the datastore behind what the pods need"}
# spec.flags can turn these on.
_QUIET = ["--metrics-enabled=false", "--profiler-enabled=false", "--trace-enabled=false"]


def schema_of(files: Files) -> str:
    return exact_json(read_model(in_memory(files), "spec.policy").data).decode()


def next_step(inputs: UpgradeInput) -> UpgradeStep:
    """No program tells which revision a release needs, so each new image migrates. Often the Job has nothing to do."""
    spec, serving = inputs.sources.spec, inputs.serving
    image = pods.image_of(spec, IMAGE, f":{spec.version}")
    tag = image.rpartition("/")[2].partition(":")[2]
    applied = [inputs.datastore.migration]
    if serving and serving.revision.release:
        applied.append(serving.revision.release.migration)
    migrations = (tag,) if inputs.has_other_uri or tag not in applied else ()
    return UpgradeStep(Release(id=spec.version, migration=tag), image, True, migrations, inputs.has_other_uri)


def startup_objects(revision: ServiceRevision, datastore: Datastore, is_unconfirmed: bool) -> list[Json]:
    return []


def migrations_begun(log: str) -> list[str]:
    return []


def why_not_back(target: ServiceRevision, serving: ServiceRevision, datastore: Datastore) -> str:
    return ""


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint, revision: ServiceRevision) -> AsyncIterator[OpenFgaDatastore]:
    async with JsonClient.connect(endpoint) as http:
        yield OpenFgaDatastore(http, revision.settings["store"])


def pods_of(builder: PodBuilder, release: Release) -> "OpenFgaPods":
    return OpenFgaPods(builder)


class OpenFgaPods:
    def __init__(self, builder: PodBuilder) -> None:
        spec, settings = builder.spec, builder.spec.openfga
        assert settings
        pods.check_flags(spec.flags, _FLAGS)
        pods.check_flags(settings.migration.flags, _MIGRATION_FLAGS)
        if spec.config or spec.token:
            raise pods.refusal("spec.config or spec.token", "does not apply to OpenFGA; use spec.flags")
        uri, keys = (builder.sources.value(settings.secret, key).strip() for key in ("datastore_uri", "preshared_key"))
        if not all(key and key == key.strip() for key in keys.split(b",")):
            raise pods.refusal(f"preshared_key of Secret {settings.secret}", "has an empty key, or a space by a comma")
        builder.add(DATASTORE_URI, uri, variable=_DATASTORE, is_secret=True)
        builder.add(CLIENT_KEYS, keys, variable=_KEYS, is_secret=True)
        builder.add(TOKEN, keys.partition(b",")[0], is_secret=True)
        self._builder, self._spec, self._settings = builder, spec, settings

    def template(self, name: str) -> Json:
        container = self._server([*self._spec.flags, f"--datastore-engine={self._settings.datastore}"])
        return self._builder.template(name, name, container)

    def companions(self, name: str) -> list[Json]:
        return []

    def job(self, name: str) -> Json:
        args = ["migrate", *self._settings.migration.flags, f"--datastore-engine={self._settings.datastore}"]
        return migration_job(self._builder, name, self._settings, args, _DATASTORE, without=[_KEYS])

    def scratch(self, name: str) -> Json:
        flags = [flag for flag in self._spec.flags if not flag.startswith("--datastore-")]
        container: Json = self._server([*flags, "--datastore-engine=memory"]) | {"lifecycle": {}}
        container["env"] = self._builder.variables(name, without=[_DATASTORE])
        return self._builder.template(scratch_name(name), name, container)

    def _server(self, flags: list[str]) -> Json:
        args = ["run", *_QUIET, *flags, "--playground-enabled=false", "--authn-method=preshared"]
        for server, port in PORTS.items():
            args.append(f"--{server}-addr=:{port}")
            if self._spec.tls:
                args += [f"--{server}-tls-enabled", f"--{server}-tls-cert={pods.TLS_CERTIFICATE}"]
                args.append(f"--{server}-tls-key={pods.TLS_KEY}")
        return self._builder.server(args, self._builder.http_probe("/healthz"))
