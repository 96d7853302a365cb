"""Reads the state of a Deployment or a Job from its pods, without I/O."""

from typing import NamedTuple

from seatrial.authz_operator.traffic import is_gated
from seatrial.kube.pod_settings import is_sidecar
from seatrial.model.document import Json

_FATAL_IMAGE_REASONS = ("InvalidImageName", "ErrImageNeverPull")
_LOG_TAIL = 600


class ReadyPod(NamedTuple):
    name: str
    address: str


class DeploymentHealth(NamedTuple):
    ready: tuple[ReadyPod, ...] = ()
    replicas: int = 0
    # No pod is left from another template, such as one that drift brought in.
    is_uniform: bool = False
    restarts: int = 0
    # A container has ended, and has not been restarted yet.
    is_down: bool = False
    # Why it will not come up.
    failure: str = ""
    # What the engine last wrote. It can hold secrets.
    log: str = ""
    waiting: str = "its Deployment does not exist"
    # Users' Services do not reach these pods.
    is_gated: bool = False

    @property
    def is_complete(self) -> bool:
        return self.is_uniform and len(self.ready) >= max(self.replicas, 1)


class JobState(NamedTuple):
    has_started: bool = False
    # None until it has ended.
    succeeded: bool | None = None
    detail: str = ""


def ready_pods(pods: list[Json]) -> tuple[ReadyPod, ...]:
    return tuple(
        ReadyPod(pod["metadata"]["name"], pod["status"]["podIP"])
        for pod in pods
        # A pod behind the gate is never Ready.
        if _is_true(pod, "ContainersReady" if is_gated(pod) else "Ready")
        and pod["status"].get("podIP")
        and "deletionTimestamp" not in pod["metadata"]
    )


def health_of(deployment: Json | None, pods: list[Json]) -> DeploymentHealth:
    if deployment is None:
        return DeploymentHealth()
    status, engine = deployment.get("status", {}), deployment["spec"]["template"]["spec"]["containers"][0]["name"]
    live = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    is_uniform = (
        status.get("observedGeneration") == deployment["metadata"]["generation"]
        and status.get("updatedReplicas", 0) == status.get("replicas", 0)
        and len({pod["metadata"]["labels"].get("pod-template-hash") for pod in live}) <= 1
    )
    containers = _containers(live, engine)
    health = DeploymentHealth(
        ready_pods(live),
        deployment["spec"].get("replicas", 1),
        is_uniform,
        restarts=sum(container.get("restartCount", 0) for container in containers),
        waiting=_waiting(deployment, live) or _not_ready(deployment, live),
        is_gated=any(map(is_gated, [deployment["spec"]["template"], *live])),
    )
    # A sidecar has secrets that the operator does not know and cannot mask, so its output is never quoted.
    own = {
        one["name"] for one in deployment["spec"]["template"]["spec"].get("initContainers", []) if not is_sidecar(one)
    }
    for container in _statuses(live, "initContainerStatuses") if is_uniform else []:
        state = container.get("state", {})
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        has_failed = "waiting" in state or state.get("terminated", {}).get("exitCode")
        if ended and has_failed and container.get("restartCount", 0):
            failure = f"its container {container['name']} keeps {_exiting(ended)}"
            log = _tail(ended.get("message", "")) if container["name"] in own else ""
            health = health._replace(failure=failure, log=log)
    for container in containers if is_uniform else []:
        state = container.get("state", {})
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if (reason := state.get("waiting", {}).get("reason")) in _FATAL_IMAGE_REASONS:
            health = health._replace(failure=f"its image cannot be used ({reason})")
        elif ended:
            is_down = health.is_down or "running" not in state
            health = health._replace(log=_tail(ended.get("message", "")), is_down=is_down)
            # A single exit could come from a datastore that was away for a moment.
            if container.get("restartCount", 0) and "running" not in state:
                health = health._replace(failure=f"it keeps {_exiting(ended)}")
    return health


def job_state(job: Json, pods: list[Json]) -> JobState:
    """The engine's container decides, so that a sidecar that never ends does not hold up the rollout."""
    pods = [pod for pod in pods if job["metadata"]["uid"] in owner_uids(pod)]
    containers = _containers(pods, job["spec"]["template"]["spec"]["containers"][0]["name"])
    for container in containers:
        if ended := container.get("state", {}).get("terminated"):
            return JobState(True, ended["exitCode"] == 0, f"exited with status {ended['exitCode']}")
    if _is_true(job, "Complete") or _is_true(job, "Failed"):
        return JobState(True, _is_true(job, "Complete"), "lost its pod")
    has_started = any("running" in container.get("state", {}) for container in containers)
    return JobState(has_started, None, _waiting(job, pods) or "its pod has not started")


def owner_uids(data: Json) -> list[str]:
    return [owner["uid"] for owner in data["metadata"].get("ownerReferences", [])]


def _tail(log: str) -> str:
    """Keeps whole words only, since the end of a secret would not be recognised as one."""
    text = " ".join(log.split())
    return text if len(text) <= _LOG_TAIL else "... " + text[-_LOG_TAIL:].partition(" ")[2]


def _containers(pods: list[Json], name: str) -> list[Json]:
    return [container for container in _statuses(pods, "containerStatuses") if container["name"] == name]


def _statuses(pods: list[Json], key: str) -> list[Json]:
    return [container for pod in pods for container in pod.get("status", {}).get(key, [])]


def _exiting(ended: Json) -> str:
    return (
        "running out of memory"
        if ended.get("reason") == "OOMKilled"
        else f"exiting with status {ended.get('exitCode')}"
    )


def _not_ready(deployment: Json, pods: list[Json]) -> str:
    if deployment["spec"].get("replicas") == 0:
        return "it is scaled to 0 replicas"
    if not pods:
        return "it has no pod yet"
    containers = _statuses(pods, "containerStatuses")
    if unready := sorted(
        {one["name"] for one in containers if "running" in one.get("state", {}) and not one.get("ready")}
    ):
        return f"its container {unready[0]} runs, and does not pass its readiness probe"
    if any(one.get("ready") for one in containers):
        return "its pods are not ready"
    return "its containers have not started; `kubectl describe pod` shows why, such as a volume that is missing"


def _waiting(owner: Json, pods: list[Json]) -> str:
    for data in (owner, *pods):
        for condition in data.get("status", {}).get("conditions", []):
            if (condition["type"], condition["status"]) in (("ReplicaFailure", "True"), ("PodScheduled", "False")):
                return f"a pod cannot be {'made' if data is owner else 'scheduled'}: {condition.get('message', '')}"
    containers = [*_statuses(pods, "initContainerStatuses"), *_statuses(pods, "containerStatuses")]
    reasons = {container.get("state", {}).get("waiting", {}).get("reason") for container in containers}
    # An image that cannot be pulled takes turns between these two.
    reasons = {"ImagePullBackOff" if reason == "ErrImagePull" else reason for reason in reasons}
    return next(
        (f"a pod is in {reason}" for reason in sorted(reasons - {None, "ContainerCreating", "PodInitializing"})), ""
    )


def _is_true(data: Json, name: str) -> bool:
    conditions = data.get("status", {}).get("conditions", [])
    return any(condition["type"] == name and condition["status"] == "True" for condition in conditions)
