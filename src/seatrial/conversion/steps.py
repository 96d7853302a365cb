"""A step: an action, and the condition under which it is taken."""

from dataclasses import dataclass

from seatrial.conversion.actions import Action, Set
from seatrial.conversion.draft import Draft
from seatrial.conversion.errors import StepError
from seatrial.conversion.expressions import Expression
from seatrial.model.document import Json, Location
from seatrial.model.paths import FieldPath


@dataclass(frozen=True)
class Step:
    # As in "step 2 (move)".
    label: str
    written_at: Location
    action: Action
    condition: Expression | None

    def apply(self, draft: Draft, tolerated: type[StepError] | tuple[()] = ()) -> None:
        """A place at which the step fails with a `tolerated` error is passed over."""
        # Every expression is evaluated first, so that each item of a list sees the same object.
        planned = []
        for place in self.action.places(draft.data):
            try:
                if not self.condition or self._holds(draft.data, place):
                    planned.append((place, self.action.compute(draft.data, place)))
            except tolerated:
                continue
        for place, value in reversed(planned) if self.action.removes_items else planned:
            try:
                self.action.apply(draft, place, value)
            except tolerated:
                continue

    def undo(self, draft: Draft) -> None:
        places = self.action.undoable(draft.data)[::-1]  # Removing an item shifts the later ones.
        # The condition speaks of the old shape, so it is asked of a trial. A `set` has destroyed what it asks about.
        if places and self.condition and not isinstance(self.action, Set):
            trial = Draft(draft.data)
            for place in places:
                self.action.undo(trial, place)
            places = [place for place in places if self._may_hold(trial.data, place)]
        for place in places:
            self.action.undo(draft, place)

    def _holds(self, data: Json, place: FieldPath) -> bool:
        answer = self.condition.evaluate(data, place) if self.condition else True
        if not isinstance(answer, bool):
            raise StepError(place, "the condition gives neither true nor false")
        return answer

    def _may_hold(self, data: Json, place: FieldPath) -> bool:
        try:
            return self._holds(data, place)
        except StepError:
            return True
