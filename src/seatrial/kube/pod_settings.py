"""What every pod that Seatrial describes has in common. The first two meet the restricted Pod Security level."""

from seatrial.model.document import Json

POD_SECURITY: Json = {"runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}}
CONTAINER_SECURITY: Json = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}
SPREAD: Json = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}


def is_sidecar(init_container: Json) -> bool:
    return init_container.get("restartPolicy") == "Always"
