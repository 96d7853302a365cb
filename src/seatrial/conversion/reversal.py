"""Takes manifests back to an old version after a rollback, by the rules that took them forward."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from seatrial.conversion.changes import Draft
from seatrial.conversion.errors import ConversionError
from seatrial.conversion.rules import ConversionRule, Converted, ObjectType, Rules
from seatrial.conversion.steps import ConversionStep, Drop, Map, Move
from seatrial.model.diff import damage, same
from seatrial.model.document import Json, canonical
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import FieldPath, has
from seatrial.model.text import join_names


class Reversal:
    """It stands in for `Rules`. Each of its rules leads from the end of a chain straight to an old type."""

    def __init__(self, rules: Rules, to: Sequence[str] = ()) -> None:
        """`to` has the old versions to choose, as GROUP/VERSION. It is needed only where there are several."""
        known = sorted({rule.source.api_version for rule in rules.all})
        if unknown := [version for version in to if version not in known]:
            raise SeatrialError(f"--to: no rule starts at {unknown[0]}; they start at {join_names(known)}")
        self._forward, self.types = rules, rules.types
        self._ways: dict[ObjectType, list[ConversionRule]] = defaultdict(list)
        for start in dict.fromkeys(rule.source for rule in rules.all if not to or rule.source.api_version in to):
            chain = rules.chain(start)
            steps = tuple(_turned(step) for rule in chain for step in rule.steps)
            self._ways[chain[-1].target].append(replace(chain[0], source=chain[-1].target, target=start, steps=steps))
        for end, ways in self._ways.items():
            ways[:] = [way for way in ways if way.target != end] or ways
        self.all = tuple(way for ways in self._ways.values() for way in ways)
        self._originals: dict[bytes, Json] = {}
        # The rules alone cannot tell what these fields held, and no original was known.
        self.guessed: dict[FieldPath, None] = {}

    def chain(self, start: ObjectType) -> list[ConversionRule]:
        ways = self._ways.get(start, [])
        if len(ways) > 1:
            versions = join_names(way.target.api_version for way in ways)
            raise SeatrialError(f"the rules lead to {start} from {versions}; choose the way back with --to")
        return ways

    def remember(self, originals: Iterable[Json]) -> None:
        """Takes the objects as they were before the conversion, in place of those that it knew."""
        self._originals = {}
        for original in originals:
            with contextlib.suppress(ConversionError):
                if (converted := self._forward.convert(original)).changes:
                    self._originals.setdefault(canonical(converted.data), original)

    def convert(self, data: Json) -> Converted:
        """Raises ConversionError if the way back would lose a value."""
        ways = self.chain(ObjectType.of(data))
        # Where a rule keeps the version, an object that it would change is back already.
        if not ways or (ways[0].source == ways[0].target and self._forward.convert(data).changes):
            return Converted(data)
        way, draft = ways[0], Draft(data)
        for rule in reversed(self._forward.chain(way.target)):
            rule.undo(draft)
        original = self._originals.get(canonical(data))
        if original and ObjectType.of(original) == way.target:
            _restore(draft, original)
        elif lost := damage(data, self._forward.convert(draft.data).data):
            cause = f"{way.target.api_version} has no place for this value, so the way back would lose it"
            raise ConversionError(way.label, "", way.written_at, lost[0], cause)
        else:
            self.guessed |= dict.fromkeys(step.action.path for step in way.steps if _is_guess(step, draft.data))
        return Converted(data) if same(draft.data, data) else Converted(draft.data, draft.changes)


AnyRules = Rules | Reversal


def _turned(step: ConversionStep) -> ConversionStep:
    """Returns the step with the path that it has in the new version."""
    action = step.action
    return replace(step, action=Move(action.target, action.path)) if isinstance(action, Move) else step


def _restore(draft: Draft, original: Json) -> None:
    for key in [key for key in draft.data if key not in original]:
        draft.remove((key,))
    for key, value in original.items():
        draft.put((key,), value)


def _is_guess(step: ConversionStep, data: Json) -> bool:
    """A dropped value is gone, and a mapped one may have had its new spelling all along."""
    return isinstance(step.action, Drop) or (isinstance(step.action, Map) and has(data, step.action.path))
