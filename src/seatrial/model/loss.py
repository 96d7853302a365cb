"""Compares two states of one object. Root `metadata` and `apiVersion` are the server's, and are left out."""

from collections.abc import Iterator
from typing import Any

from seatrial.model.paths import FieldPath

_NOT_CONTENT = frozenset({"apiVersion", "metadata"})


def lost(before: Any, after: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """Yields the outermost paths that `before` has and `after` lacks."""
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key, value in before.items():
            if not path and key in _NOT_CONTENT:
                continue
            if key in after:
                yield from lost(value, after[key], (*path, key))
            else:
                yield (*path, key)
    elif isinstance(before, list) and isinstance(after, list):
        for index, value in enumerate(before):
            if index < len(after):
                yield from lost(value, after[index], (*path, index))
            else:
                yield (*path, index)


def replaced(before: Any, after: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """Yields the outermost paths that both have, with another value."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key, value in before.items():
            if key in after and (path or key not in _NOT_CONTENT):
                yield from replaced(value, after[key], (*path, key))
    elif isinstance(before, list) and isinstance(after, list):
        for index, (old, new) in enumerate(zip(before, after, strict=False)):
            yield from replaced(old, new, (*path, index))
    elif before != after or isinstance(before, bool) != isinstance(after, bool):
        yield path
