"""Which revision a rollback goes to, and what keeps it there. No cluster is needed."""

import pytest

from seatrial.authz_operator import rollback, state_machine
from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.rollback_request import refusal_of
from seatrial.authz_operator.status import Phase, RolledBack, ServiceStatus
from tests.authz_operator.test_gate import NOW, during, ref
from tests.authz_operator.test_planner import sources

GOOD, BAD = ref("good"), ref("bad")
RECORD = RolledBack(left=BAD, declared="bad", lasting="bad")


def gone_back():
    status = rollback.started(ServiceStatus(serving=BAD, previous=GOOD), RECORD, NOW)
    assert state_machine.follow(status, "newer", "", False, NOW) == status
    status = state_machine.answered(status, "", NOW)
    assert status.rollout_phase is Phase.SWITCHING
    return state_machine.switched(status, "", 0, NOW)


@pytest.mark.parametrize(
    ("lasting", "candidate", "retry", "is_refused"),
    [
        ("bad", None, "", True),
        ("more memory", BAD.replace(revision="other", deployment="other"), "", True),
        ("fixed", BAD.replace(policy="fixed", deployment="fixed"), "", False),
        ("reverted", GOOD.replace(revision="other", requests="other"), "", False),
        ("bad", BAD, "again", False),
    ],
)
def test_the_revision_that_was_left_returns_only_when_a_person_says_so(lasting, candidate, retry, is_refused):
    status = state_machine.follow(gone_back(), "declared", retry, False, NOW)
    if is_refused:
        with pytest.raises(RefusedError, match="still declares it"):
            rollback.check_allowed(status, lasting, candidate)
    else:
        rollback.check_allowed(status, lasting, candidate)


def test_reverting_the_spec_ends_it_and_there_is_no_way_back_to_what_was_left():
    status = state_machine.follow(gone_back(), "good", "", False, NOW)
    assert (status.serving.revision, status.rollout, status.rolled_back) == ("good", None, None)
    assert "No earlier revision" in refusal_of(status)
    assert "cannot be interrupted" in refusal_of(during(Phase.MIGRATING, BAD, GOOD))
    assert refusal_of(during(Phase.HELD, BAD, GOOD)) == ""


def test_other_requests_or_a_renewed_certificate_do_not_make_another_revision():
    def lasting(**objects):
        return sources(objects={"tls": {"tls.crt": "old"}} | objects, tls={"secret": "tls"}).lasting

    assert lasting() == lasting(tls={"tls.crt": "new"}, requests={"r.jsonl": ""}) != lasting(policy={"a.rego": ""})


def test_the_last_good_revision_outlasts_a_change_of_requests_and_a_failed_rollout():
    def watching(candidate):
        status = state_machine.enter(during(Phase.COMPARING, BAD, GOOD), Phase.SWITCHING, NOW, candidate=candidate)
        return state_machine.switched(status, "", 0, NOW)

    assert state_machine.finish(watching(BAD.replace(revision="other", requests="other"))).previous == GOOD
    assert state_machine.finish(watching(ref("new"))).previous == BAD
    failed = state_machine.fail(watching(ref("new")), "CandidateFailed", "", NOW)
    assert (failed.serving, failed.previous) == (BAD, GOOD)
