"""Proves that a new CEL rule cannot refuse an existing object, where logic alone can show that.

It follows the boolean structure of a rule through every case: a field is there or not, an enum has each of its values,
and whatever else the rule computes is true, false or a failure. A case counts unless an old rule excludes it.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from seatrial.model.document import Json
from seatrial.model.paths import FieldPath
from seatrial.schema import nodes, texts
from seatrial.schema.cel_reading import (
    OUTERMOST,
    Scope,
    is_loop,
    mentions,
    node_at,
    path_of,
    reads_old_self,
    scope_inside,
)
from seatrial.schema.cel_syntax import CelSyntaxError, Expression, parse

_MOST_CASES = 300
_FAILS, _OPAQUE = object(), object()
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def holds_for_old_objects(rule: str, old: Json, new: Json) -> bool:
    """False means that it may not hold. oldSelf is taken to be self, as in a write that changes only a label."""

    def holds(case: _Case) -> bool:
        if not _fails(case, rule):
            return True
        given = (one["rule"] for one in nodes.cel_rules(old) if _means_the_same(one["rule"], old, new))
        return any(_fails(case, text) for text in given) or any(
            case.is_present(field, OUTERMOST) is True and case.truth(moved, OUTERMOST) is not True
            for field, moved in _rules_of_fields(rule, old, new)
        )

    try:
        return _Case(old, new, {}, iter(range(_MOST_CASES))).always(holds)
    except (CelSyntaxError, RecursionError):
        return False


def _fails(case: "_Case", rule: str) -> bool:
    return case.truth(parse(rule), OUTERMOST) is not True


def _rules_of_fields(rule: str, old: Json, new: Json) -> Iterator[tuple[Expression, Expression]]:
    """Each field that `rule` names, with an old rule of that field's own, as its parent would write it."""
    named = {_unchanged(one.expression): one.path for one in mentions(rule) if one.path and not one.loops}
    for field, path in named.items():
        before, after = node_at(old, path), node_at(new, path)
        if before and after and _is_plain(field) and not (before.get("nullable") or _gets_a_value(old, new, path)):
            given = (one["rule"] for one in nodes.cel_rules(before) if _means_the_same(one["rule"], before, after))
            yield from ((field, _about(field, parse(text))) for text in given)


def _about(field: Expression, rule: Expression) -> Expression:
    if (rule.form, rule.value) == ("name", "self"):
        return field
    return replace(rule, parts=tuple(_about(field, part) for part in rule.parts))


def _gets_a_value(old: Json, new: Json, path: FieldPath) -> bool:
    """Whether a new default, there or above, can give an object a value that it never had."""
    prefixes = itertools.accumulate(((step,) for step in path), operator.add, initial=())
    defaults = ([(node_at(side, one) or {}).get("default") for side in (old, new)] for one in prefixes)
    return any(after not in (None, before) for before, after in defaults)


def _means_the_same(old_rule: str, old: Json, new: Json) -> bool:
    paths = {one.path for one in mentions(old_rule) if one.path}
    pairs = ((node_at(old, path) or {}, node_at(new, path) or {}) for path in paths)
    return not reads_old_self(old_rule) and all(b and a.get("default") == b.get("default") for a, b in pairs)


class _UndecidedError(Exception):
    def __init__(self, question: Hashable, answers: Sequence[Any]) -> None:
        self.question, self.answers = question, answers


@dataclass(frozen=True)
class _Case:
    old: Json
    new: Json
    assumed: dict[Hashable, Any]
    budget: Iterator[int]

    def always(self, claim: Callable[["_Case"], bool]) -> bool:
        try:
            return next(self.budget, None) is not None and claim(self)
        except _UndecidedError as split:
            cases = [replace(self, assumed=self.assumed | {split.question: one}) for one in split.answers]
        return all(case.always(claim) for case in cases)

    def truth(self, expression: Expression, scope: Scope) -> Any:
        if expression.form == "?" and isinstance(condition := self.truth(expression.parts[0], scope), bool):
            return self.truth(expression.parts[1 if condition else 2], scope)
        value = self._value(expression, scope)
        return self._assume("truth", expression, (False, _FAILS, True)) if value is _OPAQUE else value

    def _assume(self, about: str, expression: Expression, answers: Sequence[Any]) -> Any:
        question = about, _unchanged(expression)
        if question not in self.assumed:
            raise _UndecidedError(question, answers)
        return self.assumed[question]

    def _value(self, expression: Expression, scope: Scope) -> Any:
        form, parts = expression.form, expression.parts
        if form == "constant":
            return expression.value
        if form in ("name", "select"):
            return self._field(expression, scope)
        if form == "call" and expression.value == "has" and parts and parts[0].form == "select":
            return self.is_present(parts[0], scope)
        if form in ("&&", "||"):
            # Either side can decide, even if the other fails.
            decisive, first = form == "||", self.truth(parts[0], scope)
            second = first if first is decisive else self.truth(parts[1], scope)
            return second if second is decisive or first is not _FAILS else _FAILS
        if form in ("!", "?"):
            condition = self.truth(parts[0], scope)
            if not isinstance(condition, bool):
                return _FAILS
            return not condition if form == "!" else self._value(parts[1 if condition else 2], scope)
        if is_loop(expression) or (form == "method" and expression.value == "matches" and len(parts) == 2):
            return _FAILS if self._field(parts[0], scope) is _FAILS else self._method(expression, scope)
        return self._operation(expression, scope) if form in (*_COMPARISONS, "in", "+") else _OPAQUE

    def _method(self, call: Expression, scope: Scope) -> Any:
        receiver, last = call.parts[0], call.parts[-1]
        path = path_of(receiver, scope)
        if path is None or not _is_plain(receiver):
            return _OPAQUE
        if call.value == "matches":
            is_sure = last.form == "constant" and not _gets_a_value(self.old, self.new, path)
            return True if is_sure and not texts.can_break_pattern(self._old_node(path), str(last.value)) else _OPAQUE
        if call.value not in ("all", "exists"):
            return _OPAQUE
        inside, result = scope_inside(call, scope), call.value == "all"
        return result if self.always(lambda case: case.truth(last, inside) is result) else _OPAQUE

    def _operation(self, operation: Expression, scope: Scope) -> Any:
        form, (left, right) = operation.form, operation.parts
        operands = [left, *right.parts] if form == "in" and right.form == "list" else [left, right]
        first, *others = values = [self._value(one, scope) for one in operands]
        if any(value is _FAILS for value in values):
            return _FAILS
        if form in _COMPARISONS and _is_plain(left) and _unchanged(left) == _unchanged(right):
            return _COMPARISONS[form](0, 0)
        if first in (_OPAQUE, None) or any(type(value) is not type(first) for value in others):
            return _OPAQUE
        if form == "in":
            return first in others if right.form == "list" else _OPAQUE
        return first + others[0] if form == "+" else _COMPARISONS[form](first, others[0])

    def _field(self, expression: Expression, scope: Scope) -> Any:
        path = path_of(expression, scope)
        if path is None or not _is_plain(expression):
            return _OPAQUE
        if expression.form == "select" and self.is_present(expression, scope) is not True:
            return _FAILS
        declared, default = node_at(self.old, path), (node_at(self.new, path) or {}).get("default")
        if declared is None:
            return default if isinstance(default, str | int) else _OPAQUE
        sides = declared, node_at(self.new, path) or {}
        if all(side.get("type") == "boolean" and not side.get("nullable") for side in sides):
            return self._assume("value", expression, (True, False))
        allowed = nodes.sequence(declared.get("enum"))
        if not allowed or declared.get("nullable") or _gets_a_value(self.old, self.new, path):
            return _OPAQUE
        return self._assume("value", expression, allowed)

    def is_present(self, selection: Expression, scope: Scope) -> Any:
        path, parent = path_of(selection, scope), selection.parts[0]
        if path is None or not _is_plain(parent):
            return _OPAQUE
        if parent.form == "select" and self.is_present(parent, scope) is not True:
            return _FAILS
        before, after = node_at(self.old, path), node_at(self.new, path)
        if after and after.get("default") is not None and not after.get("nullable"):
            return True
        if (before is None or after is None) and not _gets_a_value(self.old, self.new, path):
            return False
        if path[-1] in nodes.required(self._old_node(path[:-1])) and not self._old_node(path).get("nullable"):
            return True
        return self._assume("presence", selection, (True, False))

    def _old_node(self, path: FieldPath) -> Json:
        return node_at(self.old, path) or {}


def _is_plain(expression: Expression) -> bool:
    return expression.form == "name" or (expression.form == "select" and _is_plain(expression.parts[0]))


def _unchanged(expression: Expression) -> Expression:
    value = "self" if (expression.form, expression.value) == ("name", "oldSelf") else expression.value
    return Expression(expression.form, value, tuple(map(_unchanged, expression.parts)))
