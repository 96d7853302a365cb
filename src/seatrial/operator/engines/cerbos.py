"""Cerbos, with its policies on disk and its Admin API off."""

from seatrial.authz.decisions import canonical
from seatrial.model.document import Json, mapping
from seatrial.operator.engines import pods
from seatrial.operator.engines.pods import IS_OURS, MOUNT, POLICY, POLLS, Workload

IMAGE = "ghcr.io/cerbos/cerbos"
PORTS = {"http": 3592, "grpc": 3593}
_FLAGS = {r"hub-bundle|hub\.(deployment|playground)-id": POLLS, "config": IS_OURS}
_SETTINGS = {r"storage|server\.adminAPI": POLLS, r"server\.(grpcListenAddr|httpListenAddr|tls)": IS_OURS}


def container(workload: Workload) -> Json:
    spec = workload.spec
    pods.check_flags(spec.flags, _FLAGS, _SETTINGS)
    pods.check_config(spec.config, _SETTINGS)
    # Cerbos wants JSON schemas in a folder, and the key of a ConfigMap cannot name one.
    files = workload.sources.files(spec.policy)
    workload.add_policy({name.replace("_schemas.", "_schemas/", 1): content for name, content in files.items()})
    server: Json = {"httpListenAddr": ":3592", "grpcListenAddr": ":3593", "adminAPI": {"enabled": False}}
    if spec.tls:
        server["tls"] = {"cert": pods.TLS_CERTIFICATE, "key": pods.TLS_KEY}
    ours = {
        "server": mapping(spec.config.get("server")) | server,
        "storage": {"driver": "disk", "disk": {"directory": POLICY, "watchForChanges": False}},
    }
    workload.add(
        "config", canonical({"telemetry": {"disabled": True}} | spec.config | ours), path=f"{MOUNT}/config.yaml"
    )
    args = ["server", *spec.flags, f"--config={MOUNT}/config.yaml"]
    return workload.server(args, workload.http_probe("/_cerbos/health"))
