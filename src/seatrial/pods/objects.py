"""The objects and statuses that controllers and the kubelet would write, and the node's way to write them."""

import datetime
import hashlib
from collections.abc import Sequence

import orjson

from seatrial.kube.client import APPLY_PATCH, MERGE_PATCH, Client
from seatrial.kube.resources import Resource
from seatrial.model.document import Json, as_dict, metadata_of
from seatrial.pods.network import GATEWAY
from seatrial.pods.status import NODE_LABEL, NODE_NAME, ContainerStatus

RESOURCES = {
    "ConfigMap": Resource("", "v1", "configmaps"),
    "DaemonSet": Resource("apps", "v1", "daemonsets"),
    "Deployment": Resource("apps", "v1", "deployments"),
    "EndpointSlice": Resource("discovery.k8s.io", "v1", "endpointslices"),
    "Endpoints": Resource("", "v1", "endpoints"),
    "Job": Resource("batch", "v1", "jobs"),
    "Lease": Resource("coordination.k8s.io", "v1", "leases"),
    "PersistentVolumeClaim": Resource("", "v1", "persistentvolumeclaims"),
    "Pod": Resource("", "v1", "pods"),
    "ReplicaSet": Resource("apps", "v1", "replicasets"),
    "Secret": Resource("", "v1", "secrets"),
    "Service": Resource("", "v1", "services"),
    "ServiceAccount": Resource("", "v1", "serviceaccounts"),
    "StatefulSet": Resource("apps", "v1", "statefulsets"),
}
REVISION_LABEL = "controller-revision-hash"
_MANAGER = {"fieldManager": "seatrial-node"}
_TIMES = ("lastTransitionTime", "lastUpdateTime", "startTime", "completionTime", "startedAt")


def now() -> str:
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def short_hash(data: object) -> str:
    return hashlib.sha256(orjson.dumps(data, option=orjson.OPT_SORT_KEYS)).hexdigest()[:10]


def new_object(kind: str, namespace: str, name: str, template: Json, owner: Json | None = None) -> Json:
    """`template` gives the labels and the annotations."""
    metadata: Json = {"namespace": namespace, "name": name}
    metadata["labels"] = as_dict(metadata_of(template).get("labels")) | {NODE_LABEL: NODE_NAME}
    if annotations := metadata_of(template).get("annotations"):
        metadata["annotations"] = annotations
    if owner and "uid" in owner["metadata"]:
        reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
        metadata["ownerReferences"] = [reference | {key: owner["metadata"][key] for key in ("name", "uid")}]
    return {"apiVersion": RESOURCES[kind].api_version, "kind": kind, "metadata": metadata}


def pod_of(owner: Json, name: str) -> Json:
    template = owner["spec"]["template"]
    pod = new_object("Pod", owner["metadata"]["namespace"], name, template, owner)
    return pod | {"spec": template["spec"] | {"nodeName": NODE_NAME}}


def replica_set_of(deployment: Json) -> Json:
    template, metadata = deployment["spec"]["template"], deployment["metadata"]
    label = {"pod-template-hash": short_hash(template)}
    template = template | {"metadata": metadata_of(template) | {"labels": metadata_of(template)["labels"] | label}}
    selector = deployment["spec"]["selector"]
    spec = {"template": template, "selector": selector | {"matchLabels": selector.get("matchLabels", {}) | label}}
    name = f"{metadata['name'][:40].rstrip('.-')}-{label['pod-template-hash']}"
    return new_object("ReplicaSet", metadata["namespace"], name, template, deployment) | {"spec": spec}


def revision_of(stateful_set: Json) -> str:
    return f"{stateful_set['metadata']['name'][:52]}-{short_hash(stateful_set['spec']['template'])}"


def stateful_pod_of(stateful_set: Json, ordinal: int) -> tuple[Json, list[Json]]:
    """Returns the Pod, and its claims."""
    spec, name = stateful_set["spec"], f"{stateful_set['metadata']['name']}-{ordinal}"
    pod, claims = pod_of(stateful_set, name), []
    pod["metadata"]["labels"] |= {
        REVISION_LABEL: revision_of(stateful_set),
        "statefulset.kubernetes.io/pod-name": name,
        "apps.kubernetes.io/pod-index": str(ordinal),
    }
    volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
    is_owned = as_dict(spec.get("persistentVolumeClaimRetentionPolicy")).get("whenDeleted") == "Delete"
    for template in spec.get("volumeClaimTemplates", []):
        volume, namespace = metadata_of(template).get("name", ""), pod["metadata"]["namespace"]
        owner = stateful_set if is_owned else None
        claim = new_object("PersistentVolumeClaim", namespace, f"{volume}-{name}", template, owner)
        claim["metadata"]["labels"] |= spec["selector"].get("matchLabels", {})
        claims.append(claim | {"spec": template.get("spec", {})})
        volumes[volume] = {"name": volume, "persistentVolumeClaim": {"claimName": f"{volume}-{name}"}}
    pod["spec"] |= {"volumes": list(volumes.values()), "hostname": name, "subdomain": spec.get("serviceName", "")}
    return pod, claims


def condition(kind: str, is_true: bool, reason: str = "") -> Json:
    described = {"type": kind, "status": str(is_true), "lastTransitionTime": now()}
    return described | {"reason": reason} if reason else described


def pod_addresses(address: str) -> Json:
    return {"podIP": address, "podIPs": [{"ip": address}], "hostIP": GATEWAY}


def pod_status(address: str, phase: str, is_ready: bool, containers: Sequence[ContainerStatus]) -> Json:
    conditions = [condition("PodScheduled", True), condition("Initialized", phase != "Pending")]
    conditions += [condition("ContainersReady", is_ready), condition("Ready", is_ready)]
    statuses = []
    for container in containers:
        if container.running:
            state: Json = {"running": {"startedAt": now()}}
        elif container.exit_codes:
            state = {"terminated": {"exitCode": container.exit_codes[-1]}}
        else:
            state = {"waiting": {"reason": "ContainerCreating"}}
        restarts = len(container.exit_codes) if container.running else max(len(container.exit_codes) - 1, 0)
        described = {"name": container.name, "image": container.image, "imageID": container.image, "state": state}
        statuses.append(described | {"ready": container.ready, "started": container.running, "restartCount": restarts})
    status = {"phase": phase, "startTime": now(), "conditions": conditions, "containerStatuses": statuses}
    return status | pod_addresses(address)


def job_status(job: Json, has_succeeded: bool) -> Json:
    started = {"startTime": as_dict(job.get("status")).get("startTime") or now()}
    if not has_succeeded:
        conditions = [condition(kind, True, "BackoffLimitExceeded") for kind in ("FailureTarget", "Failed")]
        return started | {"failed": 1, "conditions": conditions}
    conditions = [condition(kind, True, "CompletionsReached") for kind in ("SuccessCriteriaMet", "Complete")]
    count = job["spec"].get("completions", 1)
    status = started | {"succeeded": count, "completionTime": now(), "conditions": conditions}
    if job["spec"].get("completionMode") == "Indexed" and count:
        status["completedIndexes"] = f"0-{count - 1}" if count > 1 else "0"
    return status


def says(actual: object, wanted: object) -> bool:
    """Says whether a status has all that is wanted, apart from times. The server leaves out zeros."""
    if isinstance(wanted, dict):
        return all(says(as_dict(actual).get(key), value) for key, value in wanted.items() if key not in _TIMES)
    if isinstance(wanted, list):
        items = actual if isinstance(actual, list) else []
        return len(items) == len(wanted) and all(map(says, items, wanted))
    return actual == wanted or (actual is None and not wanted)


class NodeClient:
    def __init__(self, client: Client) -> None:
        self.client = client

    async def get(self, kind: str, namespace: str, name: str) -> Json | None:
        reply = await self.client.request("GET", RESOURCES[kind].path(namespace, name))
        return None if reply.status == 404 else reply.require(f"read {kind} {namespace}/{name}")

    async def create(self, data: Json) -> Json | None:
        """Returns None if the object exists."""
        path = RESOURCES[data["kind"]].path(data["metadata"]["namespace"])
        reply = await self.client.request("POST", path, data, params=_MANAGER)
        return None if reply.status == 409 else reply.require(f"create {path}")

    async def apply(self, data: Json) -> Json:
        path = RESOURCES[data["kind"]].path(data["metadata"]["namespace"], data["metadata"]["name"])
        params = _MANAGER | {"force": "true"}
        reply = await self.client.request("PATCH", path, data, params=params, content_type=APPLY_PATCH)
        return reply.require(f"write {path}")

    async def set_status(self, resource: Resource, data: Json, status: Json) -> Json:
        """Writes nothing if `data` has that status already. Returns the object as it now is."""
        if says(data.get("status"), status):
            return data
        path = resource.path(data["metadata"].get("namespace"), data["metadata"]["name"], "status")
        patch = {"metadata": {"uid": data["metadata"]["uid"]}, "status": status}
        reply = await self.client.request("PATCH", path, patch, params=_MANAGER, content_type=MERGE_PATCH)
        return data if reply.status == 404 else reply.require(f"write {path}")

    async def delete(self, kind: str, data: Json) -> None:
        path = RESOURCES[kind].path(data["metadata"]["namespace"], data["metadata"]["name"])
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": data["metadata"].get("uid")}}
        reply = await self.client.request("DELETE", path, options)
        if reply.status not in (404, 409):
            reply.require(f"delete {path}")
