"""Compares two states of one object, or two JSON values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from seatrial.model.document import Json, as_dict, canonical, metadata_of
from seatrial.model.paths import FieldPath

_NOT_CONTENT = frozenset({"apiVersion", "metadata"})
_SERVER_METADATA = frozenset({"resourceVersion", "generation", "managedFields", "selfLink"})


@dataclass(slots=True)
class Diff:
    """The outermost paths at which two states of an object differ, apart from `metadata` and `apiVersion`.

    Each list is worked out when it is read, since most callers need only one or two.
    """

    before: Any
    after: Any

    @property
    def removed(self) -> list[FieldPath]:
        return list(_removed(self.before, self.after))

    @property
    def added(self) -> list[FieldPath]:
        return list(_removed(self.after, self.before))

    @property
    def changed(self) -> list[FieldPath]:
        return list(_changed(self.before, self.after))

    @property
    def removed_or_changed(self) -> list[FieldPath]:
        return self.removed + self.changed

    @property
    def paths(self) -> list[FieldPath]:
        return self.removed + self.changed + self.added


def damage(before: Json, after: Json) -> list[FieldPath]:
    """Returns what a write removed or changed, in metadata too. What it added harms nobody."""
    paths = [path for path in (*_removed(before, after), *_changed(before, after)) if path != ("kind",)]
    now = metadata_of(after)
    for key, value in metadata_of(before).items():
        if key in _SERVER_METADATA or value == now.get(key):
            continue
        if isinstance(value, dict):
            paths += [("metadata", key, name) for name in value if value[name] != as_dict(now.get(key)).get(name)]
        # The order of finalizers and of owner references means nothing.
        elif not isinstance(value, list) or any(item not in (now.get(key) or ()) for item in value):
            paths.append(("metadata", key))
    return paths


def _removed(before: Any, after: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """Yields the outermost paths that `before` has and `after` lacks."""
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key, value in before.items():
            if not path and key in _NOT_CONTENT:
                continue
            if key in after:
                yield from _removed(value, after[key], (*path, key))
            else:
                yield (*path, key)
    elif isinstance(before, list) and isinstance(after, list):
        for index, value in enumerate(before):
            if index < len(after):
                yield from _removed(value, after[index], (*path, index))
            else:
                yield (*path, index)


def _changed(before: Any, after: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """Yields the outermost paths that both have, with another value."""
    # This settles a whole subtree in C. Python's own comparison is not enough, since it takes 1 for true.
    if isinstance(before, dict | list) and before == after and canonical(before) == canonical(after):
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key, value in before.items():
            if key in after and (path or key not in _NOT_CONTENT):
                yield from _changed(value, after[key], (*path, key))
    elif isinstance(before, list) and isinstance(after, list):
        for index, (old, new) in enumerate(zip(before, after, strict=False)):
            yield from _changed(old, new, (*path, index))
    elif before != after or isinstance(before, bool) != isinstance(after, bool):
        yield path


def same(first: Any, second: Any) -> bool:
    """Compares as JSON does. To Python, true also equals 1."""
    if first != second:
        return False
    if type(first) is dict:
        return canonical(first) == canonical(second) or all(same(value, second[key]) for key, value in first.items())
    if type(first) is list:
        return canonical(first) == canonical(second) or all(map(same, first, second))
    return (type(first) is bool) == (type(second) is bool)
