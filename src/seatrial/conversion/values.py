"""Copies and compares JSON values."""

from typing import Any

import orjson

from seatrial.model.paths import FieldPath

# Stands for a field that is not there, since null is a value.
ABSENT: Any = object()


def copy(value: Any) -> Any:
    return orjson.loads(orjson.dumps(value))


def canonical(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def same(first: Any, second: Any) -> bool:
    """Equality as JSON has it: to Python, true is also 1."""
    if first != second:
        return False
    if isinstance(first, dict | list) and canonical(first) == canonical(second):
        return True
    if isinstance(first, dict):
        return all(same(value, second[key]) for key, value in first.items())
    if isinstance(first, list):
        return all(map(same, first, second))
    return isinstance(first, bool) == isinstance(second, bool)


def at(data: Any, path: FieldPath) -> Any:
    """The value at a path without wildcards, or ABSENT."""
    for step in path:
        if isinstance(data, dict):
            data = data.get(step, ABSENT)
        elif isinstance(data, list) and isinstance(step, int) and step < len(data):
            data = data[step]
        else:
            return ABSENT
    return data


def is_within(path: FieldPath, ancestor: FieldPath) -> bool:
    return path[: len(ancestor)] == ancestor
