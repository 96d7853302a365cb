"""What each kind of step does, and how it is undone.

Undoing never fails, and may lose a value: a round trip saves whatever does not come back.
"""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from seatrial.conversion.draft import Draft, shown
from seatrial.conversion.errors import StepError
from seatrial.conversion.expressions import Expression, bind
from seatrial.conversion.values import ABSENT, at, matches, same
from seatrial.model.document import Json
from seatrial.model.paths import FieldPath


def scope_of(path: FieldPath) -> FieldPath:
    """The path up to its last [*] or index. A step makes missing mappings below that, and never an item."""
    return path[: max((depth for depth, step in enumerate(path, start=1) if not isinstance(step, str)), default=0)]


@dataclass(frozen=True)
class Action:
    """A place is `path` with its wildcards filled in."""

    path: FieldPath
    # Then it takes the last place first, so that the other indexes still hold.
    removes_items: ClassVar[bool] = False

    def places(self, data: Json) -> list[FieldPath]:
        return matches(data, self.path)

    def compute(self, data: Json, place: FieldPath) -> Any:
        return None

    def apply(self, draft: Draft, place: FieldPath, computed: Any) -> None:
        raise NotImplementedError

    def undoable(self, data: Json) -> list[FieldPath]:
        """The places at which `apply` may have made what the object now has."""
        return []

    def undo(self, draft: Draft, place: FieldPath) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Drop(Action):
    removes_items = True

    def apply(self, draft: Draft, place: FieldPath, computed: Any) -> None:
        draft.remove(place)


@dataclass(frozen=True)
class Refuse(Action):
    reason: str

    def apply(self, draft: Draft, place: FieldPath, computed: Any) -> None:
        raise StepError(place, self.reason)


@dataclass(frozen=True)
class Move(Action):
    target: FieldPath

    @cached_property
    def _floor(self) -> int:
        return len(scope_of(self.path))

    def apply(self, draft: Draft, place: FieldPath, computed: Any) -> None:
        draft.move(place, bind(self.target, place), floor=self._floor)

    def undoable(self, data: Json) -> list[FieldPath]:
        return [bind(self.path, place) for place in matches(data, self.target)]

    def undo(self, draft: Draft, place: FieldPath) -> None:
        moved = bind(self.target, place)
        try:
            draft.move(moved, place, floor=self._floor, by_force=True)
        except StepError:
            draft.remove(moved)


@dataclass(frozen=True)
class Map(Action):
    """Values that are not listed stay as they are. Of several that map to one, the first comes back."""

    pairs: tuple[tuple[Any, Any], ...]

    def apply(self, draft: Draft, place: FieldPath, computed: Any) -> None:
        value = at(draft.data, place)
        if isinstance(value, dict | list):
            raise StepError(place, f"{shown(place)} is not a single value; for a list's items, end the path in [*]")
        draft.put(place, next((new for old, new in self.pairs if same(old, value)), value))

    def undoable(self, data: Json) -> list[FieldPath]:
        return matches(data, self.path)

    def undo(self, draft: Draft, place: FieldPath) -> None:
        value = at(draft.data, place)
        draft.put(place, next((old for old, new in self.pairs if same(new, value)), value))


@dataclass(frozen=True)
class _Wrapping(Action):
    # The key in the wrapper, or 0 for a list.
    member: str | int
    # A rule that keeps the version also meets objects that it has converted before.
    skips_converted: bool

    def _is_wrapper(self, value: Any) -> bool:
        return isinstance(value, list if self.member == 0 else dict)

    def undoable(self, data: Json) -> list[FieldPath]:
        return [place for place in matches(data, self.path) if at(data, place) is not None]


class Wrap(_Wrapping):
    def places(self, data: Json) -> list[FieldPath]:
        found = self.undoable(data)
        return [place for place in found if not self._is_wrapped(at(data, place))] if self.skips_converted else found

    def _is_wrapped(self, value: Any) -> bool:
        return self._is_wrapper(value) and (self.member == 0 or self.member in value)

    def apply(self, draft: Draft, place: FieldPath, computed: Any) -> None:
        draft.move(place, (*place, self.member))

    def undo(self, draft: Draft, place: FieldPath) -> None:
        if at(draft.data, (*place, self.member)) is not ABSENT:
            draft.move((*place, self.member), place, by_force=True)
        elif self._is_wrapper(at(draft.data, place)):
            draft.remove(place)


class Unwrap(_Wrapping):
    removes_items = True

    def places(self, data: Json) -> list[FieldPath]:
        found = self.undoable(data)
        return [place for place in found if self._is_wrapper(at(data, place))] if self.skips_converted else found

    def apply(self, draft: Draft, place: FieldPath, computed: Any) -> None:
        value = at(draft.data, place)
        if self._is_wrapper(value) and not value:
            draft.remove(place)
        elif at(value, (self.member,)) is ABSENT:
            expected = "a list" if self.member == 0 else f"a mapping with the key {self.member}"
            raise StepError(place, f"{shown(place)} is not {expected}")
        else:
            draft.move((*place, self.member), place)

    def undo(self, draft: Draft, place: FieldPath) -> None:
        draft.move(place, (*place, self.member))


@dataclass(frozen=True)
class Set(Action):
    value: Expression
    may_overwrite: bool
    # Whether the old version has this field too. If not, undoing removes it.
    is_in_both: bool
    reverse: tuple[FieldPath, Expression] | None

    @cached_property
    def _scope(self) -> FieldPath:
        return scope_of(self.path)

    def places(self, data: Json) -> list[FieldPath]:
        return [item + self.path[len(item) :] for item in matches(data, self._scope)]

    def compute(self, data: Json, place: FieldPath) -> Any:
        return self.value.evaluate(data, place)

    def apply(self, draft: Draft, place: FieldPath, computed: Any) -> None:
        if not self.may_overwrite:
            draft.require_room(place, computed)
        is_new = at(draft.data, place) is ABSENT
        draft.put(place, computed, self.value.source(draft.data, place) if is_new else None)

    def undoable(self, data: Json) -> list[FieldPath]:
        return matches(data, self.path)

    def undo(self, draft: Draft, place: FieldPath) -> None:
        if self.reverse:
            path, expression = self.reverse
            with contextlib.suppress(StepError):
                value = expression.evaluate(draft.data, place)
                self._withdraw(draft, place)
                draft.put(bind(path, place), value)
                return
            if path == self.path:
                draft.remove(place)  # It is in the new version's form, which the old one would misread.
        self._withdraw(draft, place)

    def _withdraw(self, draft: Draft, place: FieldPath) -> None:
        if not self.is_in_both and at(draft.data, place) is not ABSENT:
            draft.remove(place)
            draft.remove_emptied(place[:-1], len(self._scope))
