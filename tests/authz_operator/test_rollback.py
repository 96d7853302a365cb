"""Which revision a rollback goes to, and what keeps it there. No cluster is needed."""

import json

import pytest

from seatrial.authz.decisions import json_digest
from seatrial.authz_operator import desired, rollback, state_machine
from seatrial.authz_operator.conditions import ObservedState, with_conditions
from seatrial.authz_operator.engines.pods import with_files_from
from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.health import DeploymentHealth, ReadyPod
from seatrial.authz_operator.names import ROLLBACK, renewal_name
from seatrial.authz_operator.revision import read_revision_data, record_name
from seatrial.authz_operator.rollback_request import refusal_of, revision_in
from seatrial.authz_operator.sources import files_digest, files_of
from seatrial.authz_operator.status import Adopted, Phase, RolledBack, ServiceStatus
from tests.authz_operator.test_gate import NOW, during, ref
from tests.authz_operator.test_planner import GOLDEN, sources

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


def test_a_stored_rollback_and_renewal_keep_their_objects_and_keep_the_left_revision_out():
    stored = json.loads((GOLDEN / "openfga-rolled-back-v1.json").read_text())
    secrets = {name: files_of(secret, "Secret") for name, secret in stored["secrets"].items()}
    status, declared = (
        ServiceStatus.model_validate(stored["status"]),
        sources(objects=stored["sources"], **stored["spec"]),
    )
    serving, record = status.serving, status.rolled_back
    data = read_revision_data(secrets[record_name("authz", serving.revision)], secrets[serving.deployment])
    assert (status.to_json(), data.digest) == (stored["status"], serving.revision)
    renewed = renewal_name("authz", serving.renewal)
    assert files_digest(secrets[renewed]) == serving.renewal
    revision = data.revision.replace(template=with_files_from(data.revision.template, renewed))
    objects = [
        *desired.workload(revision, 2, status.datastore, False),
        desired.service("authz", "openfga", serving, None),
    ]
    assert {one["kind"]: json_digest(one) for one in objects} == stored["objects"]
    assert (declared.declared, declared.lasting) == (record.declared, record.lasting)
    assert revision_in(stored["annotations"][ROLLBACK]) == record.left.revision


@pytest.mark.parametrize(("deployment", "renewal"), [("bad", "renewed"), ("good", "")])
def test_pods_that_stay_in_a_rollback_keep_their_renewed_certificate(deployment, renewal):
    status = ServiceStatus(serving=BAD.replace(renewal="renewed"), previous=GOOD.replace(deployment=deployment))
    assert state_machine.switched(rollback.started(status, RECORD, NOW), "", 0, NOW).serving.renewal == renewal


def test_a_rollback_that_fails_does_not_read_as_done_and_can_be_asked_for_again():
    status = rollback.started(ServiceStatus(serving=BAD, previous=GOOD.replace(deployment="bad")), RECORD, NOW)
    status = state_machine.rolled_back(state_machine.fail(status, "SchemaRefused", "It is in use.", NOW), NOW)
    said = with_conditions(status, ObservedState("authz", 1, DeploymentHealth()), NOW).condition("Progressing")
    assert (said.reason, "Rolled back" in said.message) == ("SchemaRefused", False)
    assert ("rollback authz` again" in said.message, refusal_of(status)) == (True, "")
    assert state_machine.follow(status, "bad", "again", False, NOW).rollout is None


@pytest.mark.parametrize(
    ("adopted", "pods", "reason", "message"),
    [
        (Adopted(spec={}), 1, "Serving", "with the schema that the datastore had"),
        (Adopted(spec={}), 0, "NoReadyPods", "does not serve"),
        (None, 1, "NotServing", "The declared schema is not written yet. Holding"),
    ],
)
def test_adopted_pods_are_ready_while_the_declared_schema_is_held(adopted, pods, reason, message):
    status = during(Phase.HELD, GOOD.replace(policy="")).replace(adopted=adopted)
    observed = ObservedState("authz", 1, DeploymentHealth((ReadyPod("pod", "address"),) * pods))
    ready = with_conditions(status, observed, NOW).condition("Ready")
    assert (ready.status, ready.reason, message in ready.message) == (str(reason == "Serving"), reason, True)


def test_a_rollback_says_how_to_return_to_the_adopted_schema():
    assert "put it in spec.policy" in refusal_of(ServiceStatus(serving=BAD, previous=BAD.replace(policy="")))
