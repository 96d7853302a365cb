"""Copies and compares JSON values."""

from typing import Any

import orjson

from seatrial.model.document import canonical
from seatrial.model.paths import ANY, FieldPath

# Stands for a field that is not there, since null is a value.
ABSENT: Any = object()


def copy(value: Any) -> Any:
    return orjson.loads(orjson.dumps(value))


def same(first: Any, second: Any) -> bool:
    """Equality as JSON has it: to Python, true is also 1."""
    if first != second:
        return False
    if type(first) is dict:
        return canonical(first) == canonical(second) or all(same(value, second[key]) for key, value in first.items())
    if type(first) is list:
        return canonical(first) == canonical(second) or all(map(same, first, second))
    return (type(first) is bool) == (type(second) is bool)


def at(data: Any, path: FieldPath) -> Any:
    """The value at a path without wildcards, or ABSENT."""
    for step in path:
        if type(data) is dict:
            data = data.get(step, ABSENT)
        elif type(data) is list and type(step) is int and step < len(data):
            data = data[step]
        else:
            return ABSENT
    return data


def matches(data: Any, pattern: FieldPath) -> list[FieldPath]:
    """The paths that `paths.find` yields, without its generators: the webhook asks twice for each step and object."""
    if ANY not in pattern:
        return [] if at(data, pattern) is ABSENT else [pattern]
    depth = pattern.index(ANY)
    head, rest = pattern[:depth], pattern[depth + 1 :]
    members = at(data, head)
    keys = members if type(members) is dict else range(len(members)) if type(members) is list else ()
    return [(*head, key, *below) for key in keys for below in matches(members[key], rest)]


def is_within(path: FieldPath, ancestor: FieldPath) -> bool:
    return path[: len(ancestor)] == ancestor
