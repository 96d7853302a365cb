"""The record of what rules did to one object. Files are edited by replaying it, so a value keeps its text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seatrial.conversion.values import is_within
from seatrial.model.paths import FieldPath


@dataclass(slots=True)
class Put:
    path: FieldPath
    value: Any
    # ABSENT for a new field.
    previous: Any
    # The field from which the value was computed.
    derived_from: FieldPath | None = None


@dataclass(slots=True)
class Removed:
    path: FieldPath
    # Only a shell goes: its fields have moved elsewhere.
    was_emptied: bool = False


@dataclass(slots=True)
class Moved:
    """Neither path lies within the other."""

    source: FieldPath
    path: FieldPath


@dataclass(slots=True)
class Wrapped:
    """The value at `path` is now the only member of a new mapping, or for member 0 of a new list."""

    path: FieldPath
    member: str | int


@dataclass(slots=True)
class Unwrapped:
    path: FieldPath
    member: str | int


Change = Put | Removed | Moved | Wrapped | Unwrapped


def path_before(changes: Sequence[Change], path: FieldPath) -> FieldPath:
    """Where the field that is now at `path` came from."""
    for change in reversed(changes):
        depth = len(change.path)
        if isinstance(change, Removed):
            if len(path) >= depth and is_within(path, change.path[:-1]):
                index, removed = path[depth - 1], change.path[-1]
                if isinstance(index, int) and isinstance(removed, int) and index >= removed:
                    path = (*change.path[:-1], index + 1, *path[depth:])
        elif is_within(path, change.path):
            path = _before(change, path[depth:])
    return path


def _before(change: Put | Moved | Wrapped | Unwrapped, below: FieldPath) -> FieldPath:
    match change:
        case Put():
            return change.derived_from or change.path + below
        case Moved():
            return change.source + below
        case Wrapped():
            return change.path + below[1:]
        case Unwrapped():
            return (*change.path, change.member, *below)
