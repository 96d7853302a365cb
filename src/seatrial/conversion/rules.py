"""Rules, and the chains that they form from version to version."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from seatrial.conversion.changes import Draft, FieldChange, path_before
from seatrial.conversion.errors import ConversionError, StepError
from seatrial.conversion.file_format import Conversion, RuleSpec, reject_misleading_yaml
from seatrial.conversion.steps import ConversionStep, compile_step
from seatrial.model.diff import same
from seatrial.model.document import Json, Location, Origin, as_dict
from seatrial.model.errors import InputError
from seatrial.model.paths import FieldPath
from seatrial.model.reading import parse, read_file
from seatrial.model.user_files import validate


class ObjectType(NamedTuple):
    api_version: str
    kind: str

    @classmethod
    def of(cls, data: Json) -> "ObjectType":
        return cls(data["apiVersion"], data["kind"])

    def __str__(self) -> str:
        return f"{self.kind} {self.api_version}"


@dataclass(frozen=True)
class ConversionRule:
    # As in "rule 1 (Widget example.com/v1alpha1 to example.com/v1)".
    label: str
    written_at: Location
    source: ObjectType
    target: ObjectType
    steps: tuple[ConversionStep, ...]

    def apply(self, draft: Draft, tolerated: type[StepError] | tuple[()] = ()) -> None:
        """Raises ConversionError. A step that fails with a `tolerated` error is skipped."""
        for step in self.steps:
            try:
                step.apply(draft, tolerated)
            except StepError as error:
                path = path_before(draft.changes, error.path)
                raise ConversionError(self.label, step.label, step.written_at, path, error.cause) from None
        _retype(draft, self.target)

    def undo(self, draft: Draft) -> None:
        """Never fails, and leaves out what it cannot take back. `RoundTrip` converts back without loss."""
        for step in reversed(self.steps):
            step.undo(draft)
        _retype(draft, self.source)


@dataclass(frozen=True)
class Converted:
    data: Json
    # Empty if the object is as it was.
    changes: Sequence[FieldChange] = ()

    def original_path(self, path: FieldPath) -> FieldPath:
        """Returns where a field of the converted object was written.

        For a computed one, the field it was computed from.
        """
        return path_before(self.changes, path)


class Rules:
    """At most one rule leads away from a type, and at most one more edits its objects and keeps the type."""

    def __init__(self, rules: Iterable[ConversionRule]) -> None:
        self.all = tuple(rules)
        self.types = dict.fromkeys(end for rule in self.all for end in (rule.source, rule.target))
        self._onward: dict[ObjectType, ConversionRule] = {}
        self._in_place: dict[ObjectType, ConversionRule] = {}
        for rule in self.all:
            first = (self._in_place if rule.source == rule.target else self._onward).setdefault(rule.source, rule)
            if first is not rule:
                cause = f"{first.label} already converts {rule.source}; merge or chain them"
                raise rule.written_at.error(cause)
            if rule.source != rule.target and any(later is rule for later in self._path_from(rule.target)):
                cause = f"the rules lead in a circle back to {rule.source}; write only the way forward"
                raise rule.written_at.error(cause)

    def chain(self, start: ObjectType) -> list[ConversionRule]:
        """Returns the rules that an object of this type goes through, in order."""
        rules = [self._in_place.get(start)]
        for rule in self._path_from(start):
            rules += [rule, self._in_place.get(rule.target)]
        return list(filter(None, rules))

    def convert(self, data: Json) -> Converted:
        """Takes an object along the whole chain. `data` is not changed. Raises ConversionError."""
        chain = self.chain(ObjectType.of(data))
        if not chain:
            return Converted(data)
        draft = Draft(data)
        for rule in chain:
            rule.apply(draft)
        if chain[-1].source == chain[-1].target:
            if same(draft.data, data):
                return Converted(data)
            _require_idempotent(chain[-1], draft)
        return Converted(draft.data, draft.changes)

    def route(self, start: ObjectType, goal: ObjectType) -> list[tuple[ConversionRule, bool]] | None:
        """Returns the rules between two types, each with whether it is taken forward.

        None if they are not connected.
        """
        up, down = list(self._path_from(start)), list(self._path_from(goal))
        if (up[-1].target if up else start) != (down[-1].target if down else goal):
            return None
        while up and down and up[-1] is down[-1]:
            del up[-1], down[-1]
        return [(rule, True) for rule in up] + [(rule, False) for rule in reversed(down)]

    def _path_from(self, start: ObjectType) -> Iterator[ConversionRule]:
        while rule := self._onward.get(start):
            yield rule
            start = rule.target


def load_rules(path: Path) -> Rules:
    """Raises InputError, with the file and the line."""
    return parse_rules(read_file(path), str(path))


def parse_rules(text: str, file: str) -> Rules:
    reject_misleading_yaml(text, file)
    documents = list(parse(text, file))
    if len(documents) != 1:
        line = documents[1].origin.start.line if documents else None
        raise InputError(file, line, f"expected one document, found {len(documents)}; all rules go in one list")
    if as_dict(documents[0].data).get("kind") != "Conversion":
        raise documents[0].origin.locate(("kind",)).error("expected rules, with kind: Conversion")
    specs = validate(documents[0], Conversion).rules
    return Rules(rule for index, spec in enumerate(specs) for rule in _compile_rule(spec, index, documents[0].origin))


def _compile_rule(spec: RuleSpec, index: int, origin: Origin) -> Iterator[ConversionRule]:
    for kind in dict.fromkeys(spec.kind):
        source, target = ObjectType(spec.source, kind), ObjectType(spec.to, spec.to_kind or kind)
        steps = []
        for position, step in enumerate(spec.steps or []):
            written_at = origin.locate(("rules", index, "steps", position))
            try:
                steps.append(compile_step(step, position + 1, written_at, source == target))
            except ValueError as error:
                raise written_at.error(f"{step.actions[0]}: {error}") from None
        onward = "" if source == target else f" to {target if spec.to_kind else spec.to}"
        label = f"rule {spec.name or index + 1} ({source}{onward})"
        yield ConversionRule(label, origin.locate(("rules", index)), source, target, tuple(steps))


def _require_idempotent(rule: ConversionRule, draft: Draft) -> None:
    """Nothing marks the object of such a rule as converted, so each run would convert it once more."""
    again = Draft(draft.data)
    rule.apply(again, tolerated=StepError)
    if not same(again.data, draft.data):
        cause = "a second run would change the object again; add a `when` that is false for a converted object"
        raise ConversionError(rule.label, "", rule.written_at, path_before(draft.changes, again.changes[0].path), cause)


def _retype(draft: Draft, to: ObjectType) -> None:
    for key, value in (("apiVersion", to.api_version), ("kind", to.kind)):
        if draft.data[key] != value:
            draft.put((key,), value)
