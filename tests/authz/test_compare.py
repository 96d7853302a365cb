"""The pure parts of a comparison."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.authz import cerbos, opa
from seatrial.authz.compare import DecisionDifference, classify, compare, is_intended, requests_of_both
from seatrial.authz.decisions import ABSENT, DecisionRequest, DecisionResult
from seatrial.authz.request_files import in_memory
from seatrial.authz.spicedb_schema import schema_digest

UNKNOWN = DecisionResult(error="not found", is_unknown=True)
_SCALARS = st.none() | st.booleans() | st.integers() | st.text(max_size=3)
VALUES = st.recursive(
    _SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner), max_leaves=4
)


@given(VALUES, VALUES)
def test_two_decisions_match_only_if_they_are_the_same_json(old, new):
    is_same = json.dumps(old, sort_keys=True) == json.dumps(new, sort_keys=True)
    assert (classify(DecisionResult(old), DecisionResult(new)) is None) == is_same
    assert classify(DecisionResult(old), DecisionResult()) is not None


@pytest.mark.parametrize(
    ("baseline", "candidate", "expect", "intended"),
    [
        (DecisionResult(False), DecisionResult(True, True), True, True),
        (DecisionResult(True, True), DecisionResult(ABSENT), False, True),
        (DecisionResult(ABSENT), DecisionResult(False), False, True),
        # A rule that has vanished is not what `expect: false` asked for.
        (DecisionResult(False), DecisionResult(ABSENT), False, False),
        (
            DecisionResult("EFFECT_ALLOW", True, {"a": 1}),
            DecisionResult("EFFECT_ALLOW", True, {"a": 2}),
            "EFFECT_ALLOW",
            False,
        ),
        (DecisionResult(True, True), DecisionResult(error="HTTP 500"), False, False),
        # A fix that comes with its own test.
        (DecisionResult(error="HTTP 500"), DecisionResult(True, True), True, True),
        (DecisionResult(error="HTTP 500"), DecisionResult(False), False, True),
        (DecisionResult(error="HTTP 500"), DecisionResult(True, True), False, False),
        (DecisionResult(error="HTTP 500"), DecisionResult(error="HTTP 500"), False, False),
        (DecisionResult(error="could not connect", is_unreachable=True), DecisionResult(False), False, False),
        # A permission that is removed.
        (DecisionResult(True, True), UNKNOWN, False, True),
        (DecisionResult(True, True), UNKNOWN, True, False),
        (UNKNOWN, UNKNOWN, False, False),
    ],
)
def test_what_an_expectation_approves(baseline, candidate, expect, intended):
    difference = DecisionDifference(classify(baseline, candidate), DecisionRequest({}, "file", 1), baseline, candidate)
    assert is_intended(difference, [difference.request._replace(expect=expect)]) == intended


@pytest.mark.parametrize(("output", "intended"), [(2, True), (1, False), (3, False)])
def test_a_cerbos_test_approves_the_output_that_it_expects(output, intended):
    outputs = [{"action": "a", "expected": [{"src": "rule", "val": output}]}]
    expected = {"principal": "p", "resource": "r", "actions": {"a": "EFFECT_ALLOW"}, "outputs": outputs}
    test = {"input": {"principals": ["p"], "resources": ["r"], "actions": ["a"]}, "expected": [expected]}
    suite = {"principals": {"p": {"id": "p"}}, "resources": {"r": {"id": "r"}}, "tests": [test]}
    (request,) = cerbos.read(in_memory({"a_test.json": json.dumps(suite).encode()})[0])
    old, new = (DecisionResult("EFFECT_ALLOW", True, {"rule": value}) for value in (1, 2))
    assert is_intended(DecisionDifference(classify(old, new), request, old, new), [request]) == intended


class Answering:
    """Gives the answer that the request's body names for its side."""

    def __init__(self, side):
        self._side = side

    async def ask(self, batch):
        known = {"yes": DecisionResult(True, True), "no": DecisionResult(False), "unknown": UNKNOWN}
        return [known.get(one.body[self._side], DecisionResult(error="HTTP 500")) for one in batch]


@pytest.mark.parametrize(
    ("old", "new", "rules"),
    [
        ("yes", "unknown", ["access-narrowed"]),
        ("no", "unknown", ["decision-changed"]),
        ("no", "yes", ["access-widened"]),
        ("yes", "error", ["decision-failed"]),
        ("error", "yes", ["decision-failed"]),
        ("unknown", "unknown", []),
        ("error", "no", []),
    ],
)
def test_a_deleted_request_is_still_asked_and_its_expectation_approves_nothing(old, new, rules):
    kept = DecisionRequest({"old": "yes", "new": "yes"}, "file", 1, True)
    deleted = DecisionRequest({"old": old, "new": new}, "file", 2, new == "yes")
    entries = requests_of_both([kept, deleted, deleted], [kept])
    found = asyncio.run(compare(opa, Answering("old"), Answering("new"), entries, 1))
    assert (found.asked_count, [one.rule.name for one in found.differences]) == (2, rules)


def test_a_baseline_that_fails_on_everything_is_not_repaired_by_expectations():
    request = DecisionRequest({"old": "error", "new": "yes"}, "file", 1, True)
    found = asyncio.run(compare(opa, Answering("old"), Answering("new"), [request], 1))
    assert [one.rule.name for one in found.differences] == ["decision-failed"]


def test_a_schemas_digest_ignores_order_and_comments_but_no_rule():
    user, document = "definition user {}", "definition doc {\n\tpermission view = a - b\n}"
    digest = schema_digest(f"{user}\n\n{document}")
    assert schema_digest(f"/** docs */\n{document}\n\n// people\n{user}") == digest
    assert schema_digest(f"{user}\n\n{document.replace(' - b', '')}") != digest
