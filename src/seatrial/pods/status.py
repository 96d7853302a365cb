"""What the node says about its pods, and the limits that it puts on them."""

from dataclasses import dataclass

from seatrial.model.document import ObjectRef
from seatrial.model.errors import SeatrialError
from seatrial.model.limits import MIB

# Every object that the node creates has this label.
NODE_LABEL = "seatrial.dev/node"
NODE_NAME = "seatrial"


class CannotRunError(SeatrialError):
    """An image cannot be had or run here. That says nothing about the release."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.fix = fix


@dataclass(frozen=True)
class Limits:
    """Each is for one pod. A pod that passes one is killed, and does not start again."""

    seconds: float = 3600
    # Files that the pod writes are in memory, so they count too.
    memory_bytes: int = 2048 * MIB
    # Threads count as processes, as they do for the kernel.
    processes: int = 1024
    # This is for the root of each container, and for the emptyDir volumes together.
    disk_bytes: int = 512 * MIB
    output_bytes: int = 256 * MIB
    # What a pod sends to the API server ends up on the machine's disk, in etcd and in the audit log.
    sent_bytes: int = 1024 * MIB


@dataclass(frozen=True)
class ContainerStatus:
    name: str
    image: str
    running: bool = False
    ready: bool = False
    exit_codes: tuple[int, ...] = ()
    # These are the last lines, over all restarts. They are the image's own text, and may hold anything.
    log: tuple[str, ...] = ()
    is_crash_looping: bool = False


@dataclass(frozen=True)
class PodStatus:
    workload: ObjectRef
    name: str
    namespace: str
    service_account: str
    phase: str = "Pending"
    ready: bool = False
    # This says why a container has not started, such as a Secret that does not exist.
    waiting: str = ""
    # This is a limit or a lack of the node, and so no fault of the release.
    cannot_run: str = ""
    containers: tuple[ContainerStatus, ...] = ()

    @property
    def user(self) -> str:
        """This is the name that the audit log has for the pod."""
        return f"system:serviceaccount:{self.namespace}:{self.service_account}"

    @property
    def is_crash_looping(self) -> bool:
        return any(container.is_crash_looping for container in self.containers)
