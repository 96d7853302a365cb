"""What a schema says about a value without asking the server. It only ever proves safety: doubt goes to the server."""

from collections.abc import Iterator
from typing import Any

import orjson

from seatrial.model.crd import Crd
from seatrial.model.document import Json, mapping
from seatrial.model.paths import ANY, FieldPath

PRESERVES = "x-kubernetes-preserve-unknown-fields"
ANYTHING: Json = {PRESERVES: True, "nullable": True}

_ROOT_FIELDS = dict.fromkeys(("apiVersion", "kind", "metadata"), ANYTHING)
_PLAIN_METADATA = ("name", "generateName", "namespace", "labels", "annotations", "finalizers")
EMBEDDED_FIELDS = _ROOT_FIELDS | {"metadata": {"properties": dict.fromkeys(_PLAIN_METADATA, ANYTHING)}}


def schema_of(crd: Crd, version: str) -> Json:
    schema = crd.schema(version) | ({PRESERVES: True} if crd.spec.get("preserveUnknownFields") else {})
    return schema | {"properties": mapping(schema.get("properties")) | _ROOT_FIELDS}


def field_of(schema: Json, name: str) -> Json | None:
    """The schema of a field, or None if the server may prune it."""
    if schema.get("x-kubernetes-embedded-resource") and name in EMBEDDED_FIELDS:
        return EMBEDDED_FIELDS[name]
    if (declared := schema.get("properties", {}).get(name)) is not None:
        return mapping(declared)
    if "additionalProperties" in schema:
        return mapping(schema["additionalProperties"])
    return ANYTHING if schema.get(PRESERVES) else None


def item_of(schema: Json) -> Json:
    items = mapping(schema.get("items"))
    return (items | {PRESERVES: True} if items else ANYTHING) if schema.get(PRESERVES) else items


def schema_at(schema: Json, path: FieldPath) -> Json | None:
    node: Json | None = schema
    for step in path:
        if node is not None:
            node = field_of(node, step) if isinstance(step, str) else item_of(node)
    return node


def is_default(value: Any, schema: Json | None) -> bool:
    return schema is not None and "default" in schema and bool(value == _with_defaults(schema["default"], schema))


def _with_defaults(value: Any, schema: Json) -> Any:
    if isinstance(value, list):
        return [_with_defaults(item, item_of(schema)) for item in value]
    if not isinstance(value, dict):
        return value
    defaults = {name: node["default"] for name, node in schema.get("properties", {}).items() if "default" in node}
    return {name: _with_defaults(item, field_of(schema, name) or {}) for name, item in (defaults | value).items()}


def unseen(value: Any, hidden: Json, visible: list[Json], path: FieldPath = ()) -> Iterator[FieldPath]:
    """Where an object that shows as `value` could hold something that `hidden` has and every `visible` schema lacks."""
    if any(schema is ANYTHING for schema in visible):
        return
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from unseen(item, item_of(hidden), [item_of(schema) for schema in visible], (*path, index))
    elif isinstance(value, dict):
        if _is_open(hidden) and not any(map(_is_open, visible)):
            yield path
            return
        for name in dict.fromkeys([*hidden.get("properties", {}), *value]):
            child = field_of(hidden, name)
            shown = [node for schema in visible if (node := field_of(schema, name)) is not None]
            if child is None:
                continue
            if not shown or (name not in value and _hides_null(child, shown)):
                yield (*path, name)
            elif name in value:
                yield from unseen(value[name], child, shown, (*path, name))


def _is_open(schema: Json) -> bool:
    return bool(schema.get(PRESERVES)) or "additionalProperties" in schema


def _hides_null(hidden: Json, visible: list[Json]) -> bool:
    return bool(hidden.get("nullable")) and not any(schema.get("nullable") for schema in visible)


def uses_of(keyword: str, schema: Json, path: FieldPath = ()) -> set[tuple[FieldPath, bytes]]:
    """Each place where a schema uses a keyword, with its value, for comparing two versions."""
    uses = {(path, orjson.dumps(schema[keyword]))} if keyword in schema else set()
    for name, child in schema.get("properties", {}).items():
        uses |= uses_of(keyword, child, (*path, name))
    for child in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            uses |= uses_of(keyword, child, (*path, ANY))
    return uses
