"""A temporary CRD that holds the versions and the fields of two releases, so that no write under it prunes."""

from collections.abc import Sequence
from typing import Any

from seatrial.model.crd import Crd
from seatrial.model.document import Json, mapping
from seatrial.sandbox.mirror import without_descriptions
from seatrial.schema import nodes

ANNOTATION = "seatrial.dev/bridge"

_IF_ALL_AGREE = (
    "default",
    "format",
    "pattern",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "x-kubernetes-embedded-resource",
    "x-kubernetes-map-type",
)
# The cost of a CEL rule further down depends on these.
_SIZE_LIMITS = ("maxItems", "maxLength", "maxProperties")
_LIST_TYPE, _LIST_KEYS = "x-kubernetes-list-type", "x-kubernetes-list-map-keys"
_INT_OR_STRING = "x-kubernetes-int-or-string"
_ANYTHING = {nodes.PRESERVE: True, "nullable": True}


def bridge_between(old: Crd, new: Crd, storage: str) -> Json:
    """Every version has the same schema, and so shows all that an object holds.

    A default or a check stays only where all versions agree on it. The annotation makes it plain that no release
    ships this CRD.
    """
    hubs = {old.reading_version, new.reading_version, storage}
    # Behind a webhook, the other versions have shapes of their own, and their clients would misread the objects.
    sides = [(crd, [name for name in crd.versions if name in hubs or not crd.has_webhook]) for crd in (old, new)]
    schemas = [without_descriptions(crd.schema(name)) for crd, names in sides for name in names]
    schema = _union(schemas, len(schemas))
    served = hubs | {name for crd, names in sides for name in names if name in crd.served_versions}
    versions = [
        version | {"served": name in served, "storage": name == storage, "schema": {"openAPIV3Schema": schema}}
        for name, version in (old.versions | new.versions).items()
    ]
    spec = old.spec | {"versions": versions, "conversion": {"strategy": "None"}}
    return {"metadata": {"name": old.name, "annotations": {ANNOTATION: "true"}}, "spec": spec} | _type_of(old)


def anything_goes(crd: Crd, storage: str) -> Json:
    """Takes any object as it is, also one that its CRD would refuse by now, and status with it."""
    schema = {"openAPIV3Schema": {"type": "object", nodes.PRESERVE: True}}
    versions = [
        {"name": name, "served": True, "storage": name == storage, "schema": schema}
        for name in dict.fromkeys([*crd.versions, storage])
    ]
    return crd.data | {"spec": crd.spec | {"versions": versions, "conversion": {"strategy": "None"}}}


def _type_of(crd: Crd) -> Json:
    return {key: crd.data[key] for key in ("apiVersion", "kind")}


def _union(present: Sequence[Json], sides: int) -> Json:
    """`present` holds the node of each side that has one."""
    is_everywhere = len(present) == sides
    if is_everywhere and all(node == present[0] for node in present):
        return present[0]
    types = {(node.get("type"), bool(node.get(_INT_OR_STRING))) for node in present}
    if len(types) > 1:
        return dict(_ANYTHING)
    union = {key: present[0][key] for key in ("type", _INT_OR_STRING) if key in present[0]}
    union |= {key: present[0][key] for key in _IF_ALL_AGREE if _agree(present, key)}
    union |= {key: max(node[key] for node in present) for key in _SIZE_LIMITS if all(key in node for node in present)}
    union |= {key: True for key in ("nullable", nodes.PRESERVE) if any(node.get(key) for node in present)}
    if all("enum" in node for node in present):
        union["enum"] = _distinct([value for node in present for value in node["enum"]])
    if required := [
        name for name in present[0].get("required", []) if all(name in n.get("required", []) for n in present)
    ]:
        union["required"] = required
    if not (children := _children(present, sides)):
        return dict(_ANYTHING) if children is None else union
    return _with_list_type(union | children, present)


def _children(present: Sequence[Json], sides: int) -> Json | None:
    """None if no one schema can say it: a mapping with fixed fields on one side, and free keys on the other."""
    children: Json = {}
    for name in dict.fromkeys(name for node in present for name in mapping(node.get("properties"))):
        fields = [node["properties"][name] for node in present if name in mapping(node.get("properties"))]
        field = _union(fields, sides)
        if len(fields) < len(present):
            field.pop("default", None)
        children.setdefault("properties", {})[name] = field
    for keyword in ("items", "additionalProperties"):
        if below := [node[keyword] for node in present if node.get(keyword)]:
            children[keyword] = _union(below, sides) if all(isinstance(one, dict) for one in below) else True
    return None if {"properties", "additionalProperties"} <= children.keys() else children


def _with_list_type(union: Json, present: Sequence[Json]) -> Json:
    items = mapping(union.get("items"))
    fields = mapping(items.get("properties"))
    keys = present[0].get(_LIST_KEYS, [])
    has_keys = all(key in items.get("required", []) or "default" in fields.get(key, {}) for key in keys)
    has_scalar_keys = all("type" in fields.get(key, {}) or _INT_OR_STRING in fields.get(key, {}) for key in keys)
    is_alike = all(
        (node.get(_LIST_TYPE), node.get(_LIST_KEYS, [])) == (present[0].get(_LIST_TYPE), keys) for node in present
    )
    if is_alike and has_keys and has_scalar_keys and items != _ANYTHING:
        return union | {key: present[0][key] for key in (_LIST_TYPE, _LIST_KEYS) if key in present[0]}
    return union


def _agree(present: Sequence[Json], key: str) -> bool:
    return all(key in node and node[key] == present[0][key] for node in present)


def _distinct(values: list[Any]) -> list[Any]:
    return [value for index, value in enumerate(values) if value not in values[:index]]
