"""What an object should become, how it differs from that, and who made it so. Pure."""

import copy
from collections.abc import Iterator
from typing import Any

from seatrial.model.document import Json, mapping
from seatrial.model.paths import FieldPath, value_at
from seatrial.operator.names import FIELD_MANAGER, GROUP, OWNER_LABEL

UNKNOWN = "unknown; see the API server's audit log"
_RESTARTED = "kubectl.kubernetes.io/restartedAt"
_TEMPLATE_ANNOTATIONS = ("spec", "template", "metadata", "annotations")
# What Kubernetes allocates to a Service, and would refuse to lose.
_ALLOCATED = ("clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy")


def is_owned(live: Json, uid: str) -> bool:
    """Either mark will do, so that removing one is drift and not a change of owner."""
    metadata = live["metadata"]
    owners = [owner["uid"] for owner in metadata.get("ownerReferences", [])]
    return uid in owners or metadata.get("labels", {}).get(OWNER_LABEL) == uid


def replacement(wanted: Json, live: Json) -> Json:
    """`wanted` as a whole, since patching would leave in what someone added. Others' metadata stays."""
    ours, theirs = wanted["metadata"], live["metadata"]
    metadata = {key: value for key, value in theirs.items() if key != "managedFields"}
    metadata |= {key: theirs.get(key, {}) | ours[key] for key in ("labels", "annotations")}
    owner = ours["ownerReferences"][0]
    others = [other for other in theirs.get("ownerReferences", []) if other["uid"] != owner["uid"]]
    # Platforms add pull secrets to every ServiceAccount.
    result = copy.deepcopy(live | wanted if wanted["kind"] == "ServiceAccount" else wanted)
    result["metadata"] = metadata | {"ownerReferences": [*others, owner]}
    if wanted["kind"] == "Deployment":
        result["spec"].setdefault("replicas", live["spec"]["replicas"])
        if restarted := value_at(live, (*_TEMPLATE_ANNOTATIONS, _RESTARTED)):
            result["spec"]["template"]["metadata"].setdefault("annotations", {})[_RESTARTED] = restarted
    elif wanted["kind"] == "Service":
        result["spec"] |= {key: live["spec"][key] for key in _ALLOCATED if key in live["spec"]}
    return result


def essence(data: Json) -> Json:
    """All of an object that the operator answers for."""
    metadata = data["metadata"]
    marks = {
        part: {key: value for key, value in metadata.get(part, {}).items() if key.startswith(f"{GROUP}/")}
        for part in ("labels", "annotations")
    }
    content = {key: value for key, value in data.items() if key not in ("apiVersion", "kind", "status")}
    owners = sorted(owner["uid"] for owner in metadata.get("ownerReferences", []))
    return content | {"metadata": marks | {"ownerReferences": owners}}


def changed_paths(first: Any, second: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """A list counts as one field."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in sorted(first.keys() | second.keys()):
            yield from changed_paths(first.get(key), second.get(key), (*path, key))
    elif first != second:
        yield path


def culprit(live: Json, paths: list[FieldPath]) -> str:
    """The latest field manager of what differs. Kubernetes records nobody for a field that was only removed."""
    suspects = [
        entry
        for entry in live["metadata"].get("managedFields", [])
        if entry["manager"] != FIELD_MANAGER and any(_manages(entry.get("fieldsV1", {}), path) for path in paths)
    ]
    return str(max(suspects, key=lambda entry: entry.get("time", ""))["manager"]) if suspects else UNKNOWN


def _manages(fields: Json, path: FieldPath) -> bool:
    for step in path:
        if f"f:{step}" not in fields:
            return False
        fields = mapping(fields[f"f:{step}"])
        if not fields:
            break
    return True
