"""Turns a step as it is written into one that runs, and finds the mistakes that need no object."""

from seatrial.conversion.actions import Action, Drop, Map, Move, Refuse, Set, Unwrap, Wrap, scope_of
from seatrial.conversion.expressions import Expression
from seatrial.conversion.file_format import MapSpec, MoveSpec, ReverseSpec, SetSpec, StepSpec
from seatrial.conversion.steps import Step
from seatrial.model.document import Location
from seatrial.model.paths import FieldPath, parse_path


def compile_step(spec: StepSpec, number: int, written_at: Location, keeps_type: bool) -> Step:
    """Raises ValueError."""
    action = _action(spec, keeps_type)
    condition = Expression(spec.when, action.path) if spec.when is not None else None
    return Step(f"step {number} ({spec.actions[0]})", written_at, action, condition)


def _action(spec: StepSpec, keeps_type: bool) -> Action:
    if spec.move:
        return _move(spec.move)
    if spec.set:
        return _set(spec.set, spec.when)
    if spec.map:
        return _map(spec.map)
    if wrapping := spec.wrap or spec.unwrap:
        return (Wrap if spec.wrap else Unwrap)(parse_path(wrapping.path), wrapping.key or 0, keeps_type)
    if spec.refuse:
        return Refuse(parse_path(spec.refuse.path), spec.refuse.because.removesuffix("."))
    return Drop(parse_path(str(spec.drop)))


def _move(spec: MoveSpec) -> Move:
    source, target = parse_path(spec.source), parse_path(spec.to)
    if source == target:
        raise ValueError("from and to are the same field")
    if scope_of(source) != scope_of(target):
        raise ValueError(
            "from and to must be the same up to their last [*] or index. Move the list in one step and its items' "
            "fields in the next; wrap and unwrap take a value into a list and out of one"
        )
    return Move(source, target)


def _set(spec: SetSpec, when: str | None) -> Set:
    path = parse_path(spec.path)
    value = Expression(spec.value, path)
    # An expression that reads the field transforms its value, and does not overwrite it unseen.
    may_overwrite = spec.overwrite or value.reads_within(path)
    reverse = None
    if spec.reverse:
        reverse = _reverse_path(spec.reverse, path, value), Expression(spec.reverse.value, path)
    is_asked_about = when is not None and Expression(when, path).reads_within(path)
    return Set(path, value, may_overwrite, may_overwrite or is_asked_about, reverse)


def _reverse_path(spec: ReverseSpec, path: FieldPath, value: Expression) -> FieldPath:
    if spec.path is None and len(set(value.reads)) != 1:
        raise ValueError("the value is not made from one field, so say which to restore: reverse: {path:, value:}")
    restored = parse_path(spec.path) if spec.path else value.reads[0]
    if not restored or scope_of(restored) != scope_of(path):
        raise ValueError("reverse must restore a field whose path is the same as the step's up to the last [*]")
    if restored[0] in ("apiVersion", "kind", "metadata") and not spec.path:
        raise ValueError("say which field to restore: reverse: {path:, value:}")
    return restored


def _map(spec: MapSpec) -> Map:
    pairs = [(pair.source, pair.to) for pair in spec.values]
    if len({(type(old), old) for old, _ in pairs}) < len(pairs):
        raise ValueError("a value is mapped twice")
    return Map(parse_path(spec.path), tuple(pairs))
