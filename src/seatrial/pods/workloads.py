"""Gives every workload a status. One whose pods do not run here reports ready, as it would under KWOK."""

from collections.abc import Callable, Mapping

from seatrial.kube.helm_releases import hook_events
from seatrial.kube.informer import Informer
from seatrial.kube.resources import Resource
from seatrial.model.document import Json, as_dict
from seatrial.model.paths import ANY, find, value_at
from seatrial.pods.objects import (
    RESOURCES,
    REVISION_LABEL,
    NodeClient,
    condition,
    job_status,
    pod_status,
    revision_of,
    stateful_pod_of,
)
from seatrial.pods.status import NODE_LABEL, ContainerStatus

# Pods come first, since the status of a StatefulSet is made from them.
KINDS = ("Pod", "Deployment", "StatefulSet", "DaemonSet", "Job", "PersistentVolumeClaim")
# A StatefulSet gets no more Pod objects than this, whatever its status says.
_MOST_PODS = 50

# This is the kind, the namespace and the name.
Key = tuple[str, str, str]


class WorkloadStatuses:
    def __init__(
        self, client: NodeClient, informers: Mapping[Resource, Informer], new_address: Callable[[], str]
    ) -> None:
        self._client, self._informers, self._new_address = client, informers, new_address
        # For each workload whose pod really runs, this says whether that pod is ready.
        self.real: dict[Key, bool] = {}

    async def sync(self, kind: str, namespace: str, name: str) -> None:
        data = self._informers[RESOURCES[kind]].get(namespace, name)
        if data is None:
            return
        # The items of a list have no kind.
        data |= {"apiVersion": RESOURCES[kind].api_version, "kind": kind}
        if "deletionTimestamp" in data["metadata"]:
            if kind == "Pod" and data["metadata"].get("deletionGracePeriodSeconds"):
                await self._client.delete(kind, data)
        elif status := await self._status(data, self.real.get((kind, namespace, name))):
            self._informers[RESOURCES[kind]].remember(await self._client.set_status(RESOURCES[kind], data, status))

    async def _status(self, data: Json, is_really_ready: bool | None) -> Json | None:
        spec, status = data["spec"], as_dict(data.get("status"))
        observed = {"observedGeneration": data["metadata"].get("generation", 0)}
        replicas = spec.get("replicas", 1)
        ready = 0 if is_really_ready is False else replicas
        counts = {"replicas": replicas, "updatedReplicas": replicas, "readyReplicas": ready, "availableReplicas": ready}
        match data["kind"]:
            case "Deployment":
                reason = "MinimumReplicasAvailable" if ready == replicas else "MinimumReplicasUnavailable"
                conditions = [condition("Available", ready == replicas, reason)]
                conditions.append(condition("Progressing", True, "NewReplicaSetAvailable"))
                return observed | counts | {"unavailableReplicas": replicas - ready, "conditions": conditions}
            case "StatefulSet":
                revision = revision_of(data)
                outdated = await self._sync_stateful_pods(data) if is_really_ready is None else []
                counts |= {"updatedReplicas": replicas - len(outdated), "currentReplicas": len(outdated) or replicas}
                return observed | counts | {"updateRevision": revision, "currentRevision": [*outdated, revision][0]}
            case "DaemonSet":
                names = ("currentNumberScheduled", "desiredNumberScheduled", "updatedNumberScheduled")
                return observed | dict.fromkeys((*names, "numberReady", "numberAvailable"), 1)
            case "Job":
                has_ended = status.get("succeeded") or status.get("failed")
                is_left_alone = hook_events(data) or spec.get("suspend") or is_really_ready is not None
                return None if has_ended or is_left_alone else job_status(data, True)
            case "Pod":
                is_ours = NODE_LABEL in data["metadata"].get("labels", {})
                return None if is_ours or hook_events(data) or "podIP" in status else self._ready_pod(data)
            case _:
                capacity = value_at(spec, ("resources", "requests"), {})
                return {"phase": "Bound", "accessModes": spec.get("accessModes", []), "capacity": capacity}

    async def _sync_stateful_pods(self, stateful_set: Json) -> list[str]:
        """Returns the revision of each pod that stays at an older one, since its operator replaces pods itself."""
        spec, metadata, pods = stateful_set["spec"], stateful_set["metadata"], self._informers[RESOURCES["Pod"]]
        first, strategy = value_at(spec, ("ordinals", "start"), 0), as_dict(spec.get("updateStrategy"))
        partition = value_at(strategy, ("rollingUpdate", "partition"), 0)
        revision, outdated = revision_of(stateful_set), []
        for index in range(_MOST_PODS):
            pod = pods.get(metadata["namespace"], f"{metadata['name']}-{first + index}")
            is_wanted = index < spec.get("replicas", 1)
            is_own = metadata["uid"] in [uid for _, uid in find(pod, ("metadata", "ownerReferences", ANY, "uid"))]
            if not (is_wanted or is_own):
                break
            if pod is not None:
                has = pod["metadata"].get("labels", {}).get(REVISION_LABEL, "")
                is_held = strategy.get("type") == "OnDelete" or index < partition
                if not (is_wanted and is_own and (has == revision or is_held)):
                    await self._client.delete("Pod", pod)
                    pod = None
                elif has != revision:
                    outdated.append(has)
            if pod is None and is_wanted:
                wanted, claims = stateful_pod_of(stateful_set, first + index)
                for claim in claims:
                    await self._client.create(claim)
                pod = await self._client.create(wanted)
            if pod is not None and "podIP" not in as_dict(pod.get("status")):
                pods.remember(await self._client.set_status(RESOURCES["Pod"], pod, self._ready_pod(pod)))
        return outdated

    def _ready_pod(self, pod: Json) -> Json:
        containers = [ContainerStatus(one["name"], one["image"], True, True) for one in pod["spec"]["containers"]]
        return pod_status(self._new_address(), "Running", True, containers)
