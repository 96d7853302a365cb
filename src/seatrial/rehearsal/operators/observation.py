"""What one run of the operators did: their requests from the audit log, and the objects that they left."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from seatrial.installers.workloads import WORKLOAD_KINDS
from seatrial.kube.client import JSON, METADATA_LIST, NO_RETRIES, Client
from seatrial.kube.discovery import ApiResource, discover
from seatrial.kube.response import ApiError
from seatrial.model.document import Json, ObjectRef, as_dict
from seatrial.pods.status import NODE_LABEL, PodStatus
from seatrial.rehearsal.health import failing_conditions
from seatrial.sandbox.audit import AuditEvent

# These come and go while nothing changes.
_HEARTBEATS = frozenset({"leases.coordination.k8s.io", "events", "events.events.k8s.io"})
# No upgrade is judged by these: they follow from a workload or a Service, or are meant to end.
_TRANSIENT = _HEARTBEATS | {
    "controllerrevisions.apps",
    "endpoints",
    "endpointslices.discovery.k8s.io",
    "jobs.batch",
    "nodes",
    "replicasets.apps",
}
# A request that is made more often than this belongs to a loop that polls or retries.
_REPEATS_THAT_COUNT = 2
_RANDOM_SUFFIX = re.compile(r"-(?=[a-z]*\d)[a-z0-9]{5,}$")


class ObjectId(NamedTuple):
    """An object as the audit log names it. `resource` is such as `statefulsets.apps`."""

    resource: str
    namespace: str
    name: str


class Denial(NamedTuple):
    message: str
    # Otherwise only creating it again is refused, as by a webhook that allows no two alike.
    is_of_edit: bool


@dataclass(frozen=True)
class ObjectState:
    ref: ObjectRef
    uid: str
    # This is the uid of its controller, or else of its first owner.
    owner: str = ""
    is_owned_by_pod: bool = False
    generate_name: str = ""
    is_terminating: bool = False
    # The sandbox's node made it, in the place of one of Kubernetes' controllers.
    is_of_node: bool = False
    # These three are a workload's. The template is kept encoded, which takes a tenth of the memory.
    template: bytes = b""
    replicas: int | None = None
    waits_for_deletion: bool = False
    has_status: bool = False
    # By type, this has the reason of each condition that says that something is wrong.
    failing: Mapping[str, str] = field(default_factory=dict)

    @property
    def family(self) -> tuple[object, ...]:
        """Objects whose names differ only in a random part share this."""
        return self.ref.kind, self.ref.namespace, self.generate_name or without_random_suffix(str(self.ref.name))


class Activity:
    """The requests of the operators' pods."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.written: set[ObjectId] = set()
        self.status_written: set[ObjectId] = set()
        self.deleted: set[ObjectId] = set()
        # Each key is a user, a verb and a resource, and has the namespaces in which RBAC refused that.
        self.forbidden: dict[tuple[str, str, str], set[str]] = {}
        self.missing_secrets: set[str] = set()
        # A pod that no sandbox runs was asked for something, through the API server.
        self.calls_pods = False
        self._counts: Counter[tuple[Any, ...]] = Counter()

    def add(self, event: AuditEvent) -> bool | None:
        """Returns True if the request is progress, False if it only repeats others, and None for a heartbeat."""
        resource = resource_of(event)
        target = ObjectId(resource, event.namespace, event.name)
        self._note_rights(event, resource)
        if resource in _HEARTBEATS or not resource:
            return None
        if event.is_delete:
            self.deleted.add(target)
        elif event.is_write:
            (self.status_written if event.subresource == "status" else self.written).add(target)
        elif event.verb in ("get", "list", "watch") and event.code < 300:
            self.read.add(resource)
        elif (resource, event.verb, event.code) == ("secrets", "get", 404):
            self.missing_secrets.add(f"{event.namespace}/{event.name}")
        self.calls_pods |= resource in ("pods", "services") and event.subresource in ("exec", "portforward", "proxy")
        request = event.verb, target, event.subresource, event.code
        self._counts[request] += 1
        return self._counts[request] <= _REPEATS_THAT_COUNT

    def _note_rights(self, event: AuditEvent, resource: str) -> None:
        """A refusal is forgotten once the same request passes, as when an aggregated role is filled in late."""
        what = "/".join(filter(None, [resource, event.subresource])) or event.request_uri.partition("?")[0]
        key = event.user, event.verb, what
        if event.is_forbidden:
            self.forbidden.setdefault(key, set()).add(event.namespace)
        elif key in self.forbidden:
            self.forbidden[key].discard(event.namespace)
            if not self.forbidden[key]:
                del self.forbidden[key]


@dataclass
class Observation:
    """What the operators of one version made of the sandbox."""

    activity: Activity = field(default_factory=Activity)
    pods: list[PodStatus] = field(default_factory=list)
    hooks: list[PodStatus] = field(default_factory=list)
    objects: dict[ObjectId, ObjectState] = field(default_factory=dict)
    # The server's reason for each resource that could not be listed, and each manifest that it refused.
    unreadable: dict[str, str] = field(default_factory=dict)
    refused: dict[ObjectRef, str] = field(default_factory=dict)
    # The operators wrote the status of these objects, and something that those own.
    with_status: set[ObjectId] = field(default_factory=set)
    with_children: set[ObjectId] = field(default_factory=set)
    # These were deleted to see whether the operator makes them again. Each is as it was then.
    probed: dict[ObjectId, ObjectState] = field(default_factory=dict)
    # These were left with no status, so any that they have now is the operators' work.
    cleared: set[ObjectId] = field(default_factory=set)
    # What the admission webhooks said to each object that they refused.
    denied: dict[ObjectId, Denial] = field(default_factory=dict)
    has_settled: bool = True

    @property
    def failed_pods(self) -> list[PodStatus]:
        return [pod for pod in self.pods if not is_healthy(pod)]

    @property
    def failed_hooks(self) -> list[PodStatus]:
        return [hook for hook in self.hooks if not is_healthy(hook)]

    @property
    def log(self) -> list[str]:
        return [line for pod in self.pods for line in log_of(pod)]


class Owners:
    """Follows owner references to the objects that are being checked."""

    def __init__(self, objects: Mapping[ObjectId, ObjectState], checked: Collection[ObjectId]) -> None:
        self._objects, self._checked = objects, checked
        self._by_uid = {state.uid: key for key, state in objects.items()}

    def chain(self, key: ObjectId) -> Iterator[ObjectId]:
        """Yields the object's owner, that one's owner, and so on."""
        seen = {key}
        while (owner := self._by_uid.get(self._objects[key].owner)) and owner not in seen:
            seen.add(owner)
            yield owner
            key = owner

    def checked_owner(self, key: ObjectId) -> ObjectId | None:
        return next((owner for owner in self.chain(key) if owner in self._checked), None)


def resource_of(event: AuditEvent) -> str:
    return f"{event.resource}.{event.group}" if event.group else event.resource


def is_healthy(pod: PodStatus) -> bool:
    return pod.phase == "Succeeded" or (pod.ready and pod.phase != "Failed" and not pod.is_crash_looping)


def has_given_up(pod: PodStatus) -> bool:
    return pod.phase == "Failed" or pod.is_crash_looping or bool(pod.cannot_run)


def log_of(pod: PodStatus) -> list[str]:
    return [line for container in pod.containers for line in container.log]


def without_random_suffix(name: str) -> str:
    return _RANDOM_SUFFIX.sub("-", name)


async def read_states(
    client: Client, resources: Iterable[str], with_status: Collection[str]
) -> tuple[dict[ObjectId, ObjectState], dict[str, str]]:
    """Returns every object of these resources, and why each of the others could not be listed."""
    wanted = sorted(set(resources) - _TRANSIENT)
    served = (await discover(client)).resources
    objects, unreadable = {}, {}
    for name in wanted:
        if name not in served or "list" not in served[name].verbs:
            continue
        api = served[name]
        is_whole = name in with_status or _is_workload(api)
        path = api.resource.path()
        try:
            # Without its conversion webhook a list fails every time, so the retries are spared.
            (await client.request("GET", path, params={"limit": "1"}, retries=NO_RETRIES)).require(f"list {name}")
            async for data in client.items(path, accept=JSON if is_whole else METADATA_LIST):
                state = _state_of(api, data)
                objects[ObjectId(name, state.ref.namespace or "", str(state.ref.name))] = state
        except ApiError as error:
            unreadable[name] = error.reply.message
    return objects, unreadable


def _is_workload(api: ApiResource) -> bool:
    return api.resource.group == "apps" and api.kind in WORKLOAD_KINDS


def _state_of(api: ApiResource, data: Json) -> ObjectState:
    metadata = data["metadata"]
    spec = as_dict(data.get("spec")) if _is_workload(api) else {}
    owners = sorted(metadata.get("ownerReferences") or [], key=lambda owner: not owner.get("controller"))
    return ObjectState(
        ObjectRef(api.resource.api_version, api.kind, metadata.get("namespace"), metadata["name"]),
        metadata["uid"],
        owner=owners[0]["uid"] if owners else "",
        is_owned_by_pod=bool(owners) and all(owner["kind"] == "Pod" for owner in owners),
        generate_name=metadata.get("generateName", ""),
        is_terminating="deletionTimestamp" in metadata,
        is_of_node=NODE_LABEL in as_dict(metadata.get("labels")),
        template=orjson.dumps(spec["template"]) if spec else b"",
        replicas=spec.get("replicas"),
        waits_for_deletion=as_dict(spec.get("updateStrategy")).get("type") == "OnDelete",
        has_status=bool(data.get("status")),
        failing={} if spec else failing_conditions(data),
    )
