"""Reads the server's name for a field. It quotes no key, so only the object can say whether `a.b` is one or two."""

import json
import re
from typing import Any

from seatrial.model.document import mapping
from seatrial.model.paths import FieldPath, value_at

_SELECTOR = re.compile(r'\[((?:[^\]"]|"(?:\\.|[^"\\])*")*)\]')
_STEP_END = re.compile(r"(?=[.\[])|\Z")


def resolve(field: str, data: Any) -> FieldPath:
    path: FieldPath = ()
    while field := field.lstrip("."):
        step, field = _first_step(field, value_at(data, path))
        path = (*path, step)
    return path


def _first_step(text: str, value: Any) -> tuple[str | int, str]:
    ends = [match.start() for match in _STEP_END.finditer(text, 1)]
    for end in reversed(ends):
        for key in (text[:end], text[:end].removeprefix("[").removesuffix("]")):
            if key in mapping(value):
                return key, text[end:]
    if selector := _SELECTOR.match(text):
        return _item(selector[1], value), text[selector.end() :]
    return text[: ends[0]], text[ends[0] :]


def _item(selector: str, items: Any) -> str | int:
    """An index, or the keys by which server-side apply names an item."""
    if selector.isdecimal():
        return int(selector)
    keys = dict(re.findall(r'(\w*)=("(?:\\.|[^"\\])*"|[^,]*)', selector))
    for index, item in enumerate(items if keys and isinstance(items, list) else []):
        written = {key: json.dumps(mapping(item).get(key) if key else item, ensure_ascii=False) for key in keys}
        if all(written[key] in (value, "null") for key, value in keys.items()):
            return index
    return 0 if keys else selector
