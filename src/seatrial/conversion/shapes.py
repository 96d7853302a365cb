"""Which values a version can hold. The API server prunes a webhook's answer, so what it would cut is saved first."""

from typing import Any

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
        self._fields = {name: Shape(mapping(field)) for name, field in mapping(schema.get("properties")).items()}
        others, items = schema.get("additionalProperties"), schema.get("items")
        self._others = None if others in (None, False) else Shape(mapping(others))
        self._items = Shape(items, in_open_list=self._is_open) if isinstance(items, dict) else None

    def trim(self, value: Any) -> bool:
        """Removes unknown fields, and values of a type that clients could not decode. False if all of it is one."""
        kind = type(value)
        if (self._types and kind not in self._types) or (value is None and not self._takes_null):
            return False
        if kind is dict:
            for key in [key for key, member in value.items() if not self._trim_field(key, member)]:
                del value[key]
        elif kind is list and self._items:
            value[:] = filter(self._items.trim, value)
        return True

    def _trim_field(self, key: str, value: Any) -> bool:
        if key in self._exempt:
            return True
        shape = self._fields.get(key, self._others)
        return shape.trim(value) if shape else self._is_open


def outline(schema: Json) -> Json:
    """As much of a schema as a Shape reads: a small part of it."""
    kept = {keyword: schema[keyword] for keyword in _KEYWORDS if keyword in schema}
    if fields := mapping(schema.get("properties")):
        kept["properties"] = {name: outline(mapping(field)) for name, field in fields.items()}
    for keyword in ("items", "additionalProperties"):
        if keyword in schema:
            kept[keyword] = outline(schema[keyword]) if isinstance(schema[keyword], dict) else schema[keyword]
    return kept
