"""Which values a version can hold. The API server prunes a webhook's answer, so what it would cut is saved first."""

from typing import Any

from seatrial.conversion.values import copy
from seatrial.model.document import Json, mapping

_OF_EVERY_OBJECT = frozenset({"apiVersion", "kind", "metadata"})
_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
}
_KEYWORDS = (
    "type",
    "default",
    "nullable",
    "x-kubernetes-embedded-resource",
    "x-kubernetes-int-or-string",
    "x-kubernetes-preserve-unknown-fields",
)


class Shape:
    def __init__(self, schema: Json, *, is_root: bool = False, in_open_list: bool = False) -> None:
        written = (int, str) if schema.get("x-kubernetes-int-or-string") else _TYPES.get(str(schema.get("type")))
        self._types = written and frozenset([*written, *([type(None)] if schema.get("nullable") else [])])
        self._is_open = in_open_list or bool(schema.get("x-kubernetes-preserve-unknown-fields"))
        self._exempt = _OF_EVERY_OBJECT if is_root or schema.get("x-kubernetes-embedded-resource") else frozenset()
        self._takes_null = bool(schema.get("nullable"))
        fields = {name: mapping(field) for name, field in mapping(schema.get("properties")).items()}
        self._fields = {name: Shape(field) for name, field in fields.items()}
        others, items = schema.get("additionalProperties"), schema.get("items")
        self._others = None if others in (None, False) else Shape(mapping(others))
        self._items = Shape(items, in_open_list=self._is_open) if isinstance(items, dict) else None
        self._defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
        below = filter(None, [*self._fields.values(), self._others, self._items])
        self.has_defaults: bool = bool(self._defaults) or any(shape.has_defaults for shape in below)

    def fill(self, value: Any) -> None:
        """Adds the defaults."""
        if isinstance(value, dict):
            value |= {name: copy(default) for name, default in self._defaults.items() if name not in value}
            for key, member in value.items():
                if (shape := self._fields.get(key, self._others)) and shape.has_defaults:
                    shape.fill(member)
        elif isinstance(value, list) and self._items:
            for item in value:
                self._items.fill(item)

    def drop_nulls(self, value: Any) -> None:
        """Those that the server drops too. Server-side apply leaves one for each mapping that it empties."""
        if isinstance(value, dict):
            for key, member in list(value.items()):
                if shape := self._fields.get(key, self._others):
                    shape.drop_nulls(member)
                    if member is None and not shape._takes_null:
                        del value[key]
        elif isinstance(value, list) and self._items:
            for item in value:
                self._items.drop_nulls(item)

    def trim(self, value: Any) -> bool:
        """Removes unknown fields, and values of a type that clients could not decode. False if all of it is one."""
        kind = type(value)
        if (self._types and kind not in self._types) or (value is None and not self._takes_null):
            return False
        if kind is dict:
            for key, member in list(value.items()):
                shape = self._fields.get(key, self._others)
                if key not in self._exempt and not (shape.trim(member) if shape else self._is_open):
                    del value[key]
        elif kind is list and self._items:
            value[:] = filter(self._items.trim, value)
        return True


def outline(schema: Json) -> Json:
    """As much of a schema as a Shape reads: a small part of it."""
    kept = {keyword: schema[keyword] for keyword in _KEYWORDS if keyword in schema}
    if fields := mapping(schema.get("properties")):
        kept["properties"] = {name: outline(mapping(field)) for name, field in fields.items()}
    for keyword in ("items", "additionalProperties"):
        if keyword in schema:
            kept[keyword] = outline(schema[keyword]) if isinstance(schema[keyword], dict) else schema[keyword]
    return kept
