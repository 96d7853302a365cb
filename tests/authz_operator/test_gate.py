"""What opens the gate, and how a rollout follows its spec. No cluster is needed."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from seatrial.authz import compare, opa
from seatrial.authz.coverage import RuleCoverage
from seatrial.authz.decisions import ABSENT, DecisionRequest, DecisionResult
from seatrial.authz_operator import gate, state_machine
from seatrial.authz_operator.comparison import requests_of_both
from seatrial.authz_operator.context import ControllerContext
from seatrial.authz_operator.managed_service import ManagedService
from seatrial.authz_operator.status import DifferenceStatus, Phase, RevisionRef, Rollout, ServiceStatus
from seatrial.model.redaction import SecretWordRedactor
from seatrial.model.rules import authz as rules
from tests.authz_operator.test_planner import IDENTITY

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def ref(name, **changes):
    parts = dict.fromkeys(
        ("revision", "deployment", "version", "configuration", "policy", "requests", "declared"), name
    )
    return RevisionRef(**parts | changes)


INPUTS = gate.GateInput(opa, ref("old"), ref("new"), SecretWordRedactor([]), are_requests_secret=False)
LOCKOUT = DifferenceStatus(rule=gate.LOCKOUT_RULE, source="spec.tls", message="TLS is turned on.")


def request(user, expect=ABSENT):
    return DecisionRequest({"path": "allow", "input": user}, "requests.jsonl", 1, expect)


def difference(rule=rules.ACCESS_WIDENED, user="guest", answer=True):
    return compare.DecisionDifference(
        rule, request(user), DecisionResult(False), DecisionResult(answer, True), DecisionResult(True)
    )


def evaluated(*differences, inputs=INPUTS, allows=1, has_differed=False, intended=()):
    counts = {"intended": list(intended), "baseline_answers": 3, "candidate_answers": 3, "baseline_allows": allows}
    return gate.evaluate(inputs, compare.DecisionComparison(3, differences=list(differences), **counts), has_differed)


@pytest.mark.parametrize(
    ("comparison", "unaided", "promoted"),
    [
        (evaluated(), gate.MATCHED, gate.MATCHED),
        (evaluated(difference()), None, gate.PROMOTED),
        (evaluated(has_differed=True), None, gate.PROMOTED),
        (gate.without_baseline(INPUTS), None, gate.PROMOTED),
        (evaluated(difference(rules.EXPECTATION_UNMET)._replace(request=request("guest", False))), None, gate.PROMOTED),
        (evaluated(intended=[difference(rules.DECISION_FAILED)]), gate.MATCHED, gate.MATCHED),
        (evaluated(allows=0), None, None),
        (evaluated(allows=0, intended=[difference()]), gate.MATCHED, gate.MATCHED),
        (gate.with_obstacles(INPUTS, evaluated(), [LOCKOUT]), None, gate.PROMOTED),
        (gate.with_obstacles(INPUTS, evaluated(difference()), [LOCKOUT]), None, gate.PROMOTED),
        (gate.with_obstacles(INPUTS, evaluated(difference(rules.DECISION_FAILED)), [LOCKOUT]), None, None),
        (gate.with_unreached(INPUTS, evaluated(), RuleCoverage(failure="no trace")), gate.MATCHED, gate.MATCHED),
        (evaluated(difference(), difference(rules.DECISION_FAILED)), None, None),
        (evaluated(difference(), difference(rules.DECISION_UNSTABLE)), None, None),
    ],
)
def test_what_passes_by_itself_and_what_a_person_can_accept(comparison, unaided, promoted):
    assert {gate.admission(comparison, promote) for promote in (None, "", "sha256:0")} == {unaided}
    assert gate.admission(comparison, comparison.digest) == promoted


def test_a_digest_accepts_exactly_one_change():
    parts = ("version", "configuration", "policy", "requests", "credentials")
    comparisons = [evaluated(difference()), evaluated(difference(user="thief")), evaluated(difference(answer="yes"))]
    comparisons.append(evaluated(difference(), difference(user="thief")))
    for lockout in (LOCKOUT, LOCKOUT.replace(message="TLS is turned off.")):
        comparisons += [gate.with_obstacles(INPUTS, one, [lockout]) for one in (evaluated(), evaluated(difference()))]
    for side in ("baseline", "candidate"):
        others = [replace(INPUTS, **{side: getattr(INPUTS, side).replace(**{part: "other"})}) for part in parts]
        comparisons += [evaluated(difference(), inputs=other) for other in others]
    assert len({comparison.digest for comparison in comparisons}) == len(comparisons)
    elsewhere = replace(INPUTS, candidate=ref("new", revision="elsewhere", deployment="elsewhere"))
    assert evaluated(difference(), inputs=elsewhere).digest == comparisons[0].digest


def test_a_deleted_request_is_still_asked_and_its_old_expectation_approves_nothing():
    both = requests_of_both([request("kept"), request("deleted", expect=True)], [request("kept", expect=False)])
    assert [(one.body["input"], one.expect) for one in both] == [("kept", False), ("deleted", ABSENT)]


def test_the_status_shows_nothing_that_came_from_a_secret():
    inputs = replace(
        INPUTS,
        redactor=SecretWordRedactor([b'{"input": "mole"}', b"postgres://app:p%40ssw0rd@db"]),
        are_requests_secret=True,
    )
    shown = evaluated(
        difference(user="mole", answer={"mole": "bad password p@ssw0rd"}), inputs=inputs
    ).model_dump_json()
    assert "bad password" in shown
    assert "mole" not in shown
    assert "ssw0rd" not in shown


def during(phase, serving=None, previous=None):
    rollout = Rollout(phase=phase, since=NOW, started=NOW, declared="new", candidate=ref("new"))
    return ServiceStatus(serving=serving or ref("old"), previous=previous, rollout=rollout)


@pytest.mark.parametrize("phase", list(Phase))
def test_a_newer_spec_replaces_a_rollout_only_before_the_gate_and_not_during_a_migration(phase):
    status = during(phase, *([ref("new"), ref("old")] if phase in (Phase.WATCHING, Phase.DRAINING) else []))
    assert state_machine.follow(status, "new", "", False, NOW) == status
    assert state_machine.follow(status, "newer", "", True, NOW) == status
    expected = phase if phase in state_machine.PAST_THE_GATE else Phase.CHECKING
    assert state_machine.follow(status, "newer", "", False, NOW).rollout_phase is expected


def test_requests_that_change_just_before_the_policy_do_not_replace_those_that_guard_it():
    old = ref("old")
    status = during(Phase.WATCHING, old.replace(revision="new", requests="fewer", declared="new"), old)
    assert state_machine.follow(status, "newer", "", False, NOW).serving == old


def test_declaring_the_serving_revision_again_ends_a_hold():
    assert state_machine.follow(during(Phase.HELD), "old", "", False, NOW) == ServiceStatus(serving=ref("old"))


def test_the_time_to_start_leaves_out_an_outage_or_a_pause_of_the_operator(monkeypatch):
    class Clock:
        @staticmethod
        def now(zone):
            return NOW + timedelta(minutes=minute)

    monkeypatch.setattr("seatrial.authz_operator.managed_service.datetime", Clock)
    service = ManagedService(ControllerContext(None, None, None, {}, {}, None, None, None), IDENTITY, lambda: None)
    spec = {"engine": "opa", "version": "1.9.0", "policy": {"configMap": "a"}, "decisions": {"configMap": "b"}}
    late = []
    # The phase began an hour before this operator did, and the timeout is five minutes.
    for minute in (60, 64, 65, 70, 120, 124, 125):
        service.begin_reconcile({"metadata": {"generation": 1}, "spec": spec | {"paused": minute == 70}})
        late += [minute] if service.has_timed_out(NOW) else []
    assert late == [65, 125]
