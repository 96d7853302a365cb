"""Decisions about a datastore, as pure functions: the way through the graph, what pods start on, and the way back."""

import asyncio
import json
import random
import zlib
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from seatrial.authz import compare, spicedb
from seatrial.authz.datastore import Replay
from seatrial.authz.decisions import DecisionRequest, DecisionResult, json_digest
from seatrial.authz.engine import engine_named, read_all
from seatrial.authz.request_files import in_memory
from seatrial.authz_operator import desired, migration, rollback, state_machine
from seatrial.authz_operator.engines.spicedb_migrations import SpiceDbInspector
from seatrial.authz_operator.errors import BlockedError, RefusedError
from seatrial.authz_operator.planner import PlannerInput, plan_revision
from seatrial.authz_operator.recorded_answers import RecordedAnswers
from seatrial.authz_operator.revision import Release, read_revision_data
from seatrial.authz_operator.sources import files_of
from seatrial.authz_operator.status import Datastore, Inspection, Phase, RolledBack, ServiceStatus
from seatrial.model.limits import MIB
from tests.authz_operator.test_gate import during, ref
from tests.authz_operator.test_planner import GOLDEN, IDENTITY, sources

NOW = datetime(2026, 1, 1, tzinfo=UTC)
V38, V52, V54 = "add-metadata-to-transaction-table", "add-index-for-transaction-gc", "populate-schema-tables"
HALFWAY = "add-schema-tables"
GRAPH = f"""
channels:
  - name: stable
    metadata: {{datastore: postgres, default: "true"}}
    nodes:
      - {{id: v1.54.0, migration: {V54}}}
      - {{id: v1.52.0, migration: {V52}}}
      - {{id: v1.51.0, migration: {V52}}}
      - {{id: v1.38.0, migration: {V38}}}
      - {{id: v1.14.0, migration: drop-bigserial-ids}}
    edges: {{v1.38.0: [v1.51.0, v1.52.0], v1.51.0: [v1.52.0], v1.52.0: [v1.54.0]}}
"""
URI = "postgres://app:one@db/authz?sslmode=require"


def plan(version, serving=None, datastore=None, found=None, uri=URI, graph=GRAPH, is_adopting=False, **fields):
    objects = {"graph": {"g": graph}, "spicedb": {"datastore_uri": uri, "preshared_key": "key"}}
    declared = sources("spicedb", objects, version=version, **fields)
    return plan_revision(PlannerInput(IDENTITY, declared, serving, datastore or Datastore(), is_adopting, found))


def installed(version, head="", **fields):
    return plan(version, found=Inspection(head=head), **fields)


def outcome(*arguments, **fields):
    try:
        planned = plan(*arguments, **fields)
    except RefusedError as refusal:
        return refusal.reason
    release = planned.data.revision.release.id
    return f"inspect with {release}" if planned.inspection else (release, *planned.migrations)


@pytest.mark.parametrize(
    ("version", "found", "expected"),
    [
        ("v1.54.0", None, "inspect with v1.54.0"),
        ("v1.54.0", "", ("v1.54.0", V54)),
        ("v1.54.0", V54, ("v1.54.0",)),
        ("v1.54.0", V52, ("v1.52.0",)),
        ("v1.54.0", V38, ("v1.38.0",)),
        ("v1.51.0", V52, ("v1.51.0",)),
        ("v1.52.0", V54, "DowngradeRefused"),
        ("v1.54.0", "drop-bigserial-ids", "NoUpgradePath"),
        ("v1.54.0", HALFWAY, "NotInGraph"),
        ("v1.53.0", None, "NotInGraph"),
        ("1.60.0", None, "inspect with v1.60.0"),
        ("1.60.0", "", ("v1.60.0", "later")),
        ("1.60.0", V52, ("v1.52.0",)),
    ],
)
def test_a_first_revision_migrates_only_an_empty_datastore(version, found, expected):
    assert outcome(version, found=None if found is None else Inspection(migration=found, head="later")) == expected


def test_a_first_migration_that_stopped_goes_on_and_none_runs_under_adopted_or_pinned_pods():
    stopped = Datastore(attempted=[V52, HALFWAY, V54])
    assert outcome("v1.54.0", None, stopped, Inspection(migration=HALFWAY)) == ("v1.54.0", V54)
    assert outcome("v1.54.0", found=Inspection(migration=V52), is_adopting=True) == ("v1.52.0",)
    assert outcome("v1.54.0", found=Inspection(), is_adopting=True) == "CannotAdopt"
    assert outcome("v1.54.0", found=Inspection(migration=V52), image="spicedb:mine") == "ImagePinned"


@pytest.mark.parametrize(
    ("serving", "known", "version", "found", "uri", "expected"),
    [
        ("v1.52.0", V52, "v1.54.0", None, URI, ("v1.54.0", HALFWAY, V54)),
        # A release that is newer than the graph comes after all the hops of the graph.
        ("v1.52.0", V52, "v1.60.0", None, URI, "inspect with v1.60.0"),
        ("v1.52.0", V52, "v1.60.0", V52, URI, ("v1.54.0", HALFWAY, V54)),
        ("v1.54.0", V54, "v1.60.0", V54, URI, ("v1.60.0", "later")),
        ("v1.60.0", "later", "v1.60.0", None, URI, ("v1.60.0",)),
        ("v1.60.0", "later", "v1.61.0", "later", URI, ("v1.61.0",)),
        # Backups, restored in place and elsewhere.
        ("v1.54.0", V54, "v1.52.0", None, URI, "inspect with v1.54.0"),
        ("v1.54.0", V54, "v1.52.0", V54, URI, "DowngradeRefused"),
        ("v1.54.0", V54, "v1.52.0", V52, URI, ("v1.52.0",)),
        ("v1.52.0", V54, "v1.54.0", None, URI, "inspect with v1.52.0"),
        ("v1.52.0", V54, "v1.54.0", V52, URI, ("v1.54.0", HALFWAY, V54)),
        ("v1.52.0", V54, "v1.54.0", V54, URI, ("v1.54.0",)),
        ("v1.54.0", V54, "v1.54.0", None, "postgres://app:one@db/backup", "inspect with v1.54.0"),
        ("v1.54.0", V54, "v1.54.0", V52, "postgres://app:one@db/backup", ("v1.52.0",)),
        ("v1.54.0", V54, "v1.54.0", None, "postgres://other:t@o@db/authz", ("v1.54.0",)),
    ],
)
def test_the_program_is_asked_what_the_graph_and_the_status_cannot_tell(serving, known, version, found, uri, expected):
    inspection = found and Inspection(migration=found, head="later")
    assert outcome(version, installed(serving, "later").data, Datastore(migration=known), inspection, uri) == expected


def test_a_release_that_a_later_graph_still_lacks_leads_on_through_it():
    graph = GRAPH.replace("nodes:", "nodes:\n      - {id: v1.56.0, migration: later}")
    graph = graph.replace("edges: {", "edges: {v1.54.0: [v1.56.0], ")
    assert outcome("v1.56.0", installed("v1.55.1", V54).data, Datastore(migration=V54), graph=graph) == (
        "v1.56.0",
        "later",
    )


def test_the_job_gets_the_command_of_its_release_and_only_the_flags_that_it_knows():
    flags = ["--datastore-mysql-table-prefix=a_", "--datastore-gc-window=1h", "--log-level=error"]
    old, new = (
        installed(version, flags=flags).data.revision.job["template"]["spec"]["containers"][0]["args"]
        for version in ("v1.14.0", "v1.54.0")
    )
    rest = ["--skip-release-check", flags[0], "--datastore-engine=postgres"]
    assert (old, new) == (["migrate", "drop-bigserial-ids", *rest], ["datastore", "migrate", V54, *rest])
    other_tables = outcome("v1.54.0", installed("v1.54.0").data, Datastore(migration=V54), flags=flags)
    assert other_tables == "inspect with v1.54.0"


def test_the_words_of_older_releases_are_read_too():
    inspector = SpiceDbInspector("postgres", Release(id="v1.30.0"))
    assert inspector.read("WRN currently at revision `a-1`, but requires `b_2`.", False) == Inspection(
        migration="a-1", head="b_2"
    )
    assert inspector.read("b_2\nconnection refused", False) is None


def test_old_pods_may_start_on_every_step():
    def allowed(revision, is_unconfirmed=False):
        objects = desired.workload(revision, 1, status.datastore, is_unconfirmed)
        return next(one for one in objects if one["kind"] == "ConfigMap")["data"]

    old = installed("v1.52.0")
    status = state_machine.follow(
        ServiceStatus(serving=old.ref, datastore=Datastore(migration=V52)), "", "", False, NOW
    )
    status = state_machine.follow(status, "next", "", False, NOW)
    status = state_machine.checked(status, installed("v1.54.0").ref, (HALFWAY, V54), NOW)
    status = state_machine.passing(status, [HALFWAY, "unforeseen"])
    assert list(allowed(old.data.revision).values())[:5] == [V52, HALFWAY, "unforeseen", V54, "none"]
    assert set(allowed(old.data.revision, is_unconfirmed=True).values()) == {"none"}


def test_a_service_that_an_earlier_operator_made_keeps_its_objects_and_starts_no_rollout():
    stored = json.loads((GOLDEN / "spicedb-v1.json").read_text())
    record, files = (files_of(secret, "Secret") for secret in stored["secrets"])
    status, data = ServiceStatus.model_validate(stored["status"]), read_revision_data(record, files)
    assert (status.to_json(), data.digest) == (stored["status"], status.serving.revision)
    objects = desired.workload(data.revision, 2, status.datastore, is_unconfirmed=False)
    assert {one["kind"]: json_digest(one) for one in objects} == stored["objects"]
    assert sources(objects=stored["sources"], **stored["spec"]).declared == status.serving.declared


@pytest.mark.parametrize(
    ("start", "version", "fields", "expected"),
    [
        (V52, "v1.54.0", {}, ("v1.54.0", HALFWAY, V54)),
        ("add-expiration-cleanup-index", "v1.54.0", {}, ("v1.54.0", V52, HALFWAY, V54)),
        ("add-expiration-support", "v1.54.0", {}, ("v1.52.0",)),
        ("add-expiration-support", "v1.54.0", {"image": "spicedb:mine"}, ("v1.52.0",)),
        ("add-expiration-support", "v1.52.0", {}, ("v1.52.0",)),
    ],
)
def test_pods_with_four_slots_are_replaced_before_a_longer_migration(start, version, fields, expected):
    secrets = json.loads((GOLDEN / "spicedb-v1.json").read_text())["secrets"]
    old = read_revision_data(*(files_of(secret, "Secret") for secret in secrets))
    old = replace(old, revision=old.revision.replace(release=Release(id="v1.52.0", migration=start)))
    known, fields = Datastore(migration=start), fields | {"uri": "postgres://db", "graph": GRAPH.replace(V52, start)}
    first = plan(version, old, known, **fields)
    assert (first.data.revision.release.id, *first.migrations) == expected
    if first.ref.version != version:
        images = {one.revision.template["spec"]["containers"][0]["image"] for one in (old, first.data)}
        assert (len(images), first.ref.declared, first.data.schema) == (1, "", old.schema)
        assert first.ref.deployment != old.revision.deployment
        steps = plan(version, first.data, known, **fields).migrations
        objects = desired.workload(first.data.revision, 1, known.replace(attempted=list(steps)), False)
        allowed = next(one for one in objects if one["kind"] == "ConfigMap")["data"]
        assert (len(steps), set(allowed.values())) == (4, {start, *steps, "none"})


def checking(status, is_moved, found=None):
    status = state_machine.enter(status, Phase.CHECKING, NOW, inspection=found and Inspection(migration=found))
    return state_machine.inspected(status, is_moved)


def test_an_upgrade_at_another_address_gets_a_baseline_that_the_old_address_keeps():
    moved = checking(during(Phase.CHECKING).replace(datastore=Datastore(migration="v1")), is_moved=True)
    assert [state_machine.lacks_baseline(moved, is_upgrade) for is_upgrade in (True, False)] == [True, False]
    recorded = state_machine.recorded(moved, "answers", NOW)
    assert [checking(recorded, is_moved).datastore.baseline for is_moved in (True, False)] == ["answers"] * 2


@pytest.mark.parametrize(("found", "baseline"), [(None, "answers"), (V54, "answers"), (V52, "")])
def test_a_new_address_does_not_clear_the_hold_of_a_migration(found, baseline):
    held = during(Phase.HELD).replace(datastore=Datastore(migration=V54, baseline="answers"))
    assert checking(held, True, found).datastore.baseline == baseline


@pytest.mark.parametrize(
    ("changes", "is_upgrade", "is_moved", "is_compared", "is_kept"),
    [
        ({"deployment": "new"}, False, False, False, True),
        ({"requests": "new"}, False, False, False, True),
        ({"deployment": "new"}, True, False, True, False),
        ({"deployment": "new"}, False, True, True, False),
        ({"policy": "new"}, False, False, False, False),
    ],
)
def test_a_baseline_counts_only_for_another_release_or_address(changes, is_upgrade, is_moved, is_compared, is_kept):
    status = checking(during(Phase.CHECKING).replace(datastore=Datastore(baseline="answers")), is_moved)
    status = state_machine.enter(status, Phase.SWITCHING, NOW, candidate=ref("old", **changes))
    assert state_machine.uses_baseline(status, is_upgrade) == is_compared
    assert bool(state_machine.switched(status, "", 0, NOW, is_upgrade).datastore.baseline) == is_kept


@pytest.mark.parametrize(("part", "baseline"), [("policy", ""), ("deployment", "answers")])
def test_only_a_rollback_of_the_schema_ends_a_baseline(part, baseline):
    status = ServiceStatus(
        serving=ref("old", **{part: "new"}), previous=ref("old"), datastore=Datastore(baseline="answers")
    )
    status = rollback.started(status, RolledBack(left=status.serving, declared=""), NOW)
    assert state_machine.switched(status, "", 0, NOW, part == "deployment").datastore.baseline == baseline


def test_the_state_of_a_datastore_stays_with_the_revision_that_uses_it():
    known, old = Datastore(migration=V54, baseline="sha256:1"), installed("v1.54.0").ref
    status = state_machine.follow(ServiceStatus(serving=old, datastore=known), "next", "", False, NOW)
    moved = state_machine.inspected(
        state_machine.enter(status, Phase.CHECKING, NOW, inspection=Inspection(migration=V52)), is_moved=True
    )
    assert (moved.datastore_of(moved.serving), moved.datastore) == (known, Datastore(migration=V52))
    assert not state_machine.lacks_baseline(moved, is_upgrade=True)
    back = state_machine.inspected(state_machine.follow(moved, "other", "", False, NOW), is_moved=False)
    assert (back.serving, back.datastore) == (old, known)


@pytest.mark.parametrize(
    ("target", "serving", "datastore", "obstacle"),
    [
        ("v1.51.0", "v1.52.0", Datastore(migration=V52), ""),
        ("v1.52.0", "v1.54.0", Datastore(migration=V54), ""),
        ("v1.52.0", "v1.52.0", Datastore(migration=V52, attempted=[V54]), ""),
        ("v1.38.0", "v1.52.0", Datastore(migration=V52), "before v1.39"),
        ("v1.52.0", "v1.54.0", Datastore(migration=V54, attempted=["later"]), "never served"),
    ],
)
def test_a_revision_can_come_back_to_a_datastore_on_which_it_has_served(target, serving, datastore, obstacle):
    old, new = installed(target), installed(serving)
    status, revisions = ServiceStatus(serving=new.ref, datastore=datastore), (old.data, new.data)
    said = migration.why_not_back(status, old.ref, *revisions)
    assert (obstacle in said, "restore a backup" in said, bool(said)) == (True, bool(obstacle), bool(obstacle))
    assert "another datastore" in migration.why_not_back(status, old.ref.replace(datastore=datastore), *revisions)
    elsewhere = installed(target, uri="postgres://app:one@other/authz").data
    assert "another datastore" in migration.why_not_back(status, old.ref, elsewhere, new.data)


def check(number, **fields):
    body = {"resource": f"document:{number}", "permission": "view", "subject": "user:a"}
    return DecisionRequest(body, "r.jsonl", number, **fields)


ALLOWED, DENIED = DecisionResult(True, allows=True), DecisionResult(False)


def test_the_answers_to_the_most_requests_fit_in_a_secret():
    kinds = [ALLOWED, DENIED, DecisionResult("conditional", detail={"missingContext": ["ip"]})]
    recorded = RecordedAnswers.of(((check(number), kinds[number % 3]) for number in range(2000)), "token")
    assert RecordedAnswers.read(recorded.files()) == recorded
    assert len(recorded.files()["keys"]) * 100 + len(recorded.files()["index"]) < MIB


def test_only_a_recorded_answer_that_changed_without_an_expect_is_a_difference():
    class Candidate:
        async def replay(self, mark, asked):
            assert (mark, asked) == ("token", requests[:4])
            return Replay([(request, ALLOWED) for request in asked[:3]], is_exact=False)

    # The fourth is left out of the replay, the fifth failed before the migration, and the sixth is new.
    requests = [check(1), check(2), check(3, expect=True), check(4), check(5), check(6)]
    before = [ALLOWED, DENIED, DENIED, DENIED, DecisionResult(error="no answer")]
    recorded, found = RecordedAnswers.of(zip(requests, before, strict=False), "token"), compare.DecisionComparison()
    remark = asyncio.run(recorded.add_differences(spicedb, Candidate(), requests, found))
    assert [(one.rule.name, one.request.line) for one in found.differences] == [("access-widened", 2)]
    assert [one.request.line for one in found.intended] == [3]
    assert remark.startswith("1 request had another answer before the migration. Clients' writes")
    assert "3 requests could not be compared" in remark


def test_stored_answers_are_found_for_the_requests_as_they_are_read_today():
    stored = json.loads((GOLDEN / "baseline-v1.json").read_text())
    for engine, case in stored.items():
        recorded = RecordedAnswers.read(files_of(case["secret"], "Secret"))
        requests = list(read_all(engine_named(engine), in_memory({"r.jsonl": case["requests"].encode()})))
        answers = [[one.text.decode(), one.allows, one.is_unknown] for one in asyncio.run(recorded.ask(requests))]
        assert (recorded.mark, answers) == (case["mark"], case["answers"])
    with pytest.raises(BlockedError, match="later release"):
        RecordedAnswers.read({"index": zlib.compress(b'{"format": 2}')})


def test_answers_that_no_secret_can_hold_are_stored_as_missing():
    long_list = DecisionResult([random.Random(1).randbytes(MIB).hex()], allows=True)
    assert RecordedAnswers.read(RecordedAnswers.of([(check(1), long_list)]).files()).is_missing


@pytest.mark.parametrize(("created", "hours"), [("2026-01-01T03:00:00Z", 3), ("2025-12-31T23:00:00Z", 0)])
def test_a_job_that_is_made_late_has_its_whole_time_to_start(created, hours):
    rollout = state_machine.follow(ServiceStatus(), "next", "", False, NOW).rollout
    assert migration.waiting_since(rollout, {"metadata": {"creationTimestamp": created}}) == NOW.replace(hour=hours)
