"""An object that is being converted. Every edit goes through here, and is recorded."""

from typing import Any

from seatrial.conversion.changes import Change, Moved, Put, Removed, Unwrapped, Wrapped
from seatrial.conversion.errors import StepError
from seatrial.conversion.values import ABSENT, at, copy, is_within, same
from seatrial.model.document import Json
from seatrial.model.paths import FieldPath, format_path, without_indexes


class Draft:
    """Paths hold no wildcards. An edit that raises has changed nothing."""

    def __init__(self, original: Json) -> None:
        self.data: Json = copy(original)
        self.changes: list[Change] = []
        # The mappings that exist only because something was put into them.
        self.made: list[Json] = []

    def put(self, path: FieldPath, value: Any, derived_from: FieldPath | None = None) -> None:
        if not same(previous := at(self.data, path), value):
            self._parent(path)[path[-1]] = copy(value) if isinstance(value, dict | list) else value
            self.changes.append(Put(path, value, previous, derived_from))

    def remove(self, path: FieldPath) -> None:
        del at(self.data, path[:-1])[path[-1]]
        self.changes.append(Removed(path))

    def move(self, source: FieldPath, target: FieldPath, *, floor: int = 0, by_force: bool = False) -> None:
        """Also takes a value into a new wrapper, or out of one. Only force may displace another value."""
        if is_within(target, source):
            for member in reversed(target[len(source) :]):
                self._wrap(source, member)
        elif is_within(source, target):
            if not by_force and any(len(at(self.data, source[:end])) > 1 for end in range(len(target), len(source))):
                raise StepError(target, f"{shown(target)} holds more than this one value, and the rest would be lost")
            for member in source[len(target) :]:
                self._unwrap(target, member)
        else:
            parent = at(self.data, source[:-1])
            value = parent[source[-1]]
            if not by_force:
                self.require_room(target, value)
            (parent if source[:-1] == target[:-1] else self._parent(target))[target[-1]] = value
            del parent[source[-1]]
            self.changes.append(Moved(source, target))
            if not parent:
                self.remove_emptied(source[:-1], floor)

    def require_room(self, path: FieldPath, value: Any) -> None:
        present = at(self.data, path)
        if present is not ABSENT and present is not None and not same(present, value):
            raise StepError(path, f"it would overwrite {shown(path)}, which already has another value")

    def remove_emptied(self, path: FieldPath, floor: int) -> None:
        """The first `floor` steps stay, and so does `spec`: that an item of a list is there means something."""
        while len(path) > max(floor, 1) and at(self.data, path) == {}:
            del at(self.data, path[:-1])[path[-1]]
            self.changes.append(Removed(path, was_emptied=True))
            path = path[:-1]

    def _wrap(self, path: FieldPath, member: Any) -> None:
        parent = at(self.data, path[:-1])
        parent[path[-1]] = [parent[path[-1]]] if isinstance(member, int) else {member: parent[path[-1]]}
        self.changes.append(Wrapped(path, member))

    def _unwrap(self, path: FieldPath, member: Any) -> None:
        parent = at(self.data, path[:-1])
        parent[path[-1]] = parent[path[-1]][member]
        self.changes.append(Unwrapped(path, member))

    def _parent(self, path: FieldPath) -> Any:
        """Makes the mappings that are missing on the way."""
        parent: Any = self.data
        for depth, step in enumerate(path[:-1], start=1):
            if (parent.get(step) if type(parent) is dict else parent[step]) is None:
                parent[step] = {}
                self.made.append(parent[step])
            parent = parent[step]
            if type(parent) is not dict and isinstance(path[depth], str):
                raise StepError(path[:depth], f"it would overwrite {shown(path[:depth])}, which is not a mapping")
        return parent


def shown(path: FieldPath) -> str:
    return format_path(without_indexes(path))
