"""Takes an object back to the shape of the release before, with the edits that were made since. It is pure."""

from dataclasses import dataclass, field

from seatrial.conversion.corrections import corrected, correction
from seatrial.conversion.draft import Draft
from seatrial.conversion.errors import ConversionError
from seatrial.conversion.values import at, copy, same
from seatrial.model.document import Json
from seatrial.model.loss import lost, replaced
from seatrial.model.paths import FieldPath
from seatrial.storage.shapes import is_default, schema_at
from seatrial.upgrade.objects.content import body_of, marks_of, status_of, with_body, with_status
from seatrial.upgrade.objects.converter import Converter


@dataclass(frozen=True)
class Past:
    """What the record knows of one object."""

    # In the old shape, just before the upgrade reached it. None if it was created since.
    before: Json | None = None
    # From the upgrade's own write, if it made one: the `generation`, and the `body` unless it was as intended.
    written: Json | None = None
    is_restored: bool = False
    # Every object has been through the upgrade, so whatever was written since has the new shape.
    is_upgrade_complete: bool = False


@dataclass(frozen=True)
class Reversed:
    data: Json
    is_edited: bool = False
    # Edits that `data` does not hold, by their paths in the object as it is now.
    obstacles: list[FieldPath] = field(default_factory=list)


class Reverser:
    def __init__(self, converter: Converter) -> None:
        self.converter, self._old, self._new = converter, converter.old, converter.new

    def back(self, now: Json, past: Past) -> Reversed:
        plain = self._without_new_defaults(now)
        if not (past.is_restored or past.written or self._old.misfits(plain)) and self._is_untouched(plain, past):
            return Reversed(with_body(plain, past.before or plain) | self._old.identity)
        left = self._as_left(past)
        data = self._by_rules(now, past.before, left)
        if past.before and same(status_of(now), status_of(past.before)):
            data = with_status(data, past.before)
        if past.before and self._is_as_left(now, past, left):
            return Reversed(with_body(data, past.before))
        if self._has_old_shape(plain, past):
            is_edited = not (past.before and same(body_of(plain), body_of(past.before)))
            fits = not self._old.misfits(status_of(plain))
            return Reversed(with_status(plain, plain if fits else data) | self._old.identity, is_edited)
        return Reversed(data, True, self._not_kept(now, data))

    def without_edits(self, result: Reversed, past: Past) -> Reversed:
        """An object that was created since keeps whatever the old release can hold."""
        return Reversed(with_body(result.data, past.before or result.data))

    def _is_untouched(self, plain: Json, past: Past) -> bool:
        before = past.before
        return before is not None and (
            _generation(plain) == _generation(before) or same(body_of(plain), body_of(before))
        )

    def _is_as_left(self, now: Json, past: Past, left: Json | None) -> bool:
        """The generation also speaks for an object that a CRD, put back by someone else, shows only in part."""
        assert past.before
        if past.is_restored or self._old.misfits(body_of(past.before)):
            return False
        generation = past.written["generation"] if past.written else _generation(past.before)
        return _generation(now) == generation or (
            left is not None and same(body_of(self._new.filled(now)), body_of(left))
        )

    def _has_old_shape(self, plain: Json, past: Past) -> bool:
        if self._old.misfits(body_of(plain)):
            return False
        if past.is_restored or self._new.misfits(body_of(plain)):
            return True
        return not (past.written or past.is_upgrade_complete or self.converter.writers(plain)[1])

    def _as_left(self, past: Past) -> Json | None:
        if past.before is None:
            return None
        try:
            left = self.converter.convert(past.before, is_partial=True).data
        except ConversionError:
            return None
        if past.written and "body" in past.written:
            left = with_body(left, past.written["body"])
        return self._new.filled(left)

    def _by_rules(self, now: Json, before: Json | None, left: Json | None) -> Json:
        data = self.converter.undo(self._new.filled(now))
        if before and left:
            got, original = (one | {"metadata": marks_of(one)} for one in (self.converter.undo(left), before))
            if fix := correction(got, original):
                data = corrected(data | {"metadata": data["metadata"] | marks_of(data)}, copy(fix))
        self.converter.undo_last_applied(data)
        return self._old.trimmed(data)

    def _not_kept(self, now: Json, back: Json) -> list[FieldPath]:
        """An edit is kept if upgrading again would give the object as it is now."""
        try:
            again = self.converter.convert(back, is_partial=True)
        except ConversionError as error:
            return [error.path]
        wanted, got = body_of(self._new.filled(now)), body_of(self._new.trimmed(self._new.filled(again.data)))

        def is_old_default(path: FieldPath) -> bool:
            return is_default(at(got, path), schema_at(self._old.schema, again.original_path(path)))

        return [*lost(wanted, got), *replaced(wanted, got), *(p for p in lost(got, wanted) if not is_old_default(p))]

    def _without_new_defaults(self, now: Json) -> Json:
        draft = Draft(now)
        for path in reversed(self._old.misfits(now)):
            if is_default(at(now, path), schema_at(self._new.schema, path)):
                draft.remove(path)
        return draft.data


def _generation(data: Json) -> object:
    return data["metadata"].get("generation")
