"""What can be told about a CEL rule from its text and the schema alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from seatrial.model.document import Json
from seatrial.model.paths import ANY, FieldPath, Step
from seatrial.schema import nodes
from seatrial.schema.cel_syntax import CelSyntaxError, Expression, parse

LOOPS = frozenset({"all", "exists", "exists_one", "existsOne", "filter", "map"})

# The field that each variable stands for, from the rule's node.
Scope = dict[str, FieldPath | None]
_OUTERMOST: Scope = {"self": (), "oldSelf": ()}


@dataclass(frozen=True)
class Mention:
    """A part of a rule, with the variables that are in force there."""

    expression: Expression
    scope: Scope
    # The lists and maps that are being looped over.
    loops: tuple[FieldPath | None, ...]

    @property
    def path(self) -> FieldPath | None:
        return path_of(self.expression, self.scope)


def mentions(rule: str) -> list[Mention]:
    """Empty for a rule that does not parse."""
    try:
        return list(_mentions(Mention(parse(rule), _OUTERMOST, ())))
    except (CelSyntaxError, RecursionError):
        return []


def path_of(expression: Expression, scope: Scope) -> FieldPath | None:
    """The field that an expression reads, if it is nothing more than that."""
    if expression.form == "name":
        return scope.get(expression.value)
    step: Step = ANY
    if expression.form in ("select", "select?"):
        step = expression.value
    elif expression.form == "method" and expression.value in ("filter", "orValue", "value"):
        return path_of(expression.parts[0], scope)
    elif expression.form != "index":
        return None
    elif expression.parts[1].form == "constant" and isinstance(expression.parts[1].value, str):
        step = expression.parts[1].value
    parent = path_of(expression.parts[0], scope)
    return None if parent is None else (*parent, step)


def node_at(node: Json, path: FieldPath) -> Json | None:
    for step in path:
        if isinstance(step, str):
            child = nodes.field(node, step)
        else:
            child = nodes.items(node) if "items" in node else nodes.other_fields(node)
        if child is None:
            return None
        node = child
    return node


def reads_old_self(rule: str) -> bool:
    return "oldSelf" in rule


def holds_for_old_objects(rule: str, old: Json, new: Json) -> bool:
    """True when the rule only restricts fields that no object can have yet. False means that it may not hold."""
    try:
        return _Folding(old, new).truth(parse(rule), _OUTERMOST) is True
    except (CelSyntaxError, RecursionError):
        return False


def _mentions(mention: Mention) -> Iterator[Mention]:
    yield mention
    expression, scope, loops = mention.expression, mention.scope, mention.loops
    parts = expression.parts
    if _is_loop(expression):
        yield from _mentions(Mention(parts[0], scope, loops))
        scope, loops, parts = _inside(expression, scope), (*loops, path_of(parts[0], scope)), parts[2:]
    for part in parts:
        yield from _mentions(Mention(part, scope, loops))


def _is_loop(expression: Expression) -> bool:
    return expression.form == "method" and expression.value in LOOPS and len(expression.parts) > 2


def _inside(loop: Expression, scope: Scope) -> Scope:
    over, first, *rest = loop.parts
    if loop.value != "map" and len(rest) == 2:  # an index or key, and a value
        scope, first = scope | {first.value: None}, rest[0]
    path = path_of(over, scope)
    return scope | {first.value: None if path is None else (*path, ANY)}


@dataclass(frozen=True)
class _Folding:
    """Logic with three values, in which None is "it depends". CEL lets `true || error` be true, and so may we."""

    old: Json
    new: Json

    def truth(self, expression: Expression, scope: Scope) -> bool | None:
        form, parts = expression.form, expression.parts
        if form == "constant":
            return expression.value if isinstance(expression.value, bool) else None
        if form == "call" and expression.value == "has" and parts:
            return self._is_present(parts[0], scope)
        if _is_loop(expression) and expression.value in ("all", "exists"):
            body = self.truth(parts[-1], _inside(expression, scope))
            return body if body is (expression.value == "all") and self._cannot_fail(parts[0], scope) else None
        if form not in ("!", "&&", "||", "?", "==", "!="):
            return None
        first, *others = (self.truth(part, scope) for part in parts)
        if form == "?":
            if first is None and others[0] == others[1] and _only_tests_presence(parts[0]):
                return others[0]
            return None if first is None else others[not first]
        if form in ("&&", "||") and (form == "||") in (first, *others):
            return form == "||"
        if None in (first, *others):
            return None
        return not first if form == "!" else first if form in ("&&", "||") else (first == others[0]) == (form == "==")

    def _is_present(self, selection: Expression, scope: Scope) -> bool | None:
        path = path_of(selection, scope)
        if not path or not self._cannot_fail(selection.parts[0], scope):
            return None
        declared = node_at(self.new, path)
        if declared is not None and declared.get("default") is not None:
            return True
        if node_at(self.old, path) is None:
            return False
        return True if self._is_always_there(path) else None

    def _cannot_fail(self, expression: Expression, scope: Scope) -> bool:
        if expression.form == "name":
            return True
        path = path_of(expression, scope)
        if expression.form != "select" or path is None:
            return False
        return self._is_always_there(path) and self._cannot_fail(expression.parts[0], scope)

    def _is_always_there(self, path: FieldPath) -> bool:
        is_required = path[-1] in nodes.required(node_at(self.old, path[:-1]) or {})
        return is_required and not (node_at(self.old, path) or {}).get("nullable")


def _only_tests_presence(condition: Expression) -> bool:
    if condition.form in ("!", "&&", "||"):
        return all(map(_only_tests_presence, condition.parts))
    tested = condition.parts[0] if condition.form == "call" and condition.value == "has" and condition.parts else None
    return tested is not None and tested.form == "select" and tested.parts[0].form == "name"
