"""Converts in either direction, so that there and back is the identity.

Each crossing is tried in reverse at once. Whatever would not come back is saved in the annotation as a correction,
which the crossing back applies wherever nobody has edited the object since.
"""

from collections.abc import Iterable

from seatrial.conversion.annotation import put_saved, take_saved
from seatrial.conversion.corrections import corrected, correction
from seatrial.conversion.draft import Draft
from seatrial.conversion.errors import ConversionError, MissingFieldError, StepError
from seatrial.conversion.rules import ObjectType, Rule, Rules
from seatrial.conversion.shapes import Shape
from seatrial.conversion.values import copy
from seatrial.model.crd import Crd
from seatrial.model.document import Json, metadata_of
from seatrial.model.errors import SeatrialError


class NoRouteError(SeatrialError):
    """No chain of rules connects two types."""


class RoundTrip:
    """Without the CRDs it cannot save a field that no step names and only one version has."""

    def __init__(self, rules: Rules, crds: Iterable[Crd] = ()) -> None:
        self._rules = rules
        self._shapes = {
            ObjectType(f"{crd.group}/{version}", crd.kind): Shape(crd.schema(version), is_root=True)
            for crd in crds
            for version in crd.versions
            if crd.schema(version)
        }

    def convert(self, data: Json, goal: ObjectType) -> Json:
        """`data` is not changed. Raises ConversionError, NoRouteError or AnnotationError."""
        start = ObjectType.of(data)
        route = self._rules.route(start, goal)
        if route is None:
            raise NoRouteError(f"no rules lead from {start} to {goal.api_version}, or back")
        return self.along(data, route) if route else data

    def along(self, data: Json, route: Iterable[tuple[Rule, bool]]) -> Json:
        """Takes each rule forward, or back. A rule that keeps the type can be one of them."""
        data = copy(data)
        saved = take_saved(data)
        _drop_empty_metadata(data)
        for rule, is_forward in route:
            data = self._cross(data, rule, is_forward, saved)
        put_saved(data, saved)
        return data

    def _cross(self, data: Json, rule: Rule, is_forward: bool, saved: dict[str, Json]) -> Json:
        source, target = _entry_names(rule)
        here, there = (source, target) if is_forward else (target, source)
        entry = saved.pop(there, None)
        result = self._by_rule(data, rule, is_forward, is_lenient=bool(entry and entry.get("lenient"))).data
        if entry:
            result = corrected(result, entry) | {"apiVersion": result["apiVersion"], "kind": result["kind"]}
            _drop_empty_metadata(result)
        try:
            back, marks = self._by_rule(result, rule, not is_forward), {}
        except ConversionError:
            # The object is fine in the version it came from, so the way back must not refuse it.
            back, marks = self._by_rule(result, rule, not is_forward, is_lenient=True), {"lenient": True}
        unseen = {id(made) for made in (*back.made, *metadata_of(back.data).values())}
        fix = correction(back.data, data, unseen)
        saved.pop(here, None)
        if fix or marks:
            saved[here] = (fix or {"fields": {}}) | marks
        return result

    def _by_rule(self, data: Json, rule: Rule, is_forward: bool, is_lenient: bool = False) -> Draft:
        draft = Draft(data)
        if is_forward:
            # For server-side apply the API server converts parts of objects, in which any field may be missing.
            rule.apply(draft, tolerated=StepError if is_lenient else MissingFieldError)
        else:
            rule.undo(draft)
        if rule.source != rule.target and (shape := self._shapes.get(ObjectType.of(draft.data))):
            shape.trim(draft.data)
        _drop_empty_metadata(draft.data)
        return draft


def _entry_names(rule: Rule) -> tuple[str, str]:
    source, target = "/".join(rule.source), "/".join(rule.target)
    return (source, target) if source != target else (f"{source}/before", f"{source}/after")


def _drop_empty_metadata(data: Json) -> None:
    """As the API server does between two crossings."""
    metadata = metadata_of(data)
    for key in ("labels", "annotations"):
        if not metadata.get(key, True):
            del metadata[key]
