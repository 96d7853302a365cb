"""What `status` makes of a journal, for one cluster and for a fleet."""

import shutil
from pathlib import Path

import pytest

from seatrial.upgrade.fleet.record import ClusterRow, FleetRecord
from seatrial.upgrade.formats.record import FLEET, Record, RunStatus
from seatrial.upgrade.reports.dependant_report import after_rollback
from seatrial.upgrade.reports.run_status import RunState

GOLDEN = Path(__file__).parents[1] / "formats" / "golden"
EDIT = [{"message": "An edit cannot go back."}]


@pytest.fixture
def going_back(tmp_path):
    record = Record(Path(shutil.copytree(GOLDEN / "record-1", tmp_path / "record")))
    record.journal.add("rollback", reason="asked for", discardsEdits=False)
    return record


@pytest.fixture
def fleet(tmp_path):
    Record.create(tmp_path, {FLEET: (GOLDEN / "fleet-plan-1.json").read_bytes()})
    record = FleetRecord(tmp_path)
    record.journal.add("run", command="apply", clusterFlags=[], arguments=["plan.json"])
    return record


def note(record, step, *events):
    for event in events:
        record.journal.add(event, phase="rollback", hop=1, step=step, text=step)


def test_a_rollback_that_was_called_off_leaves_the_operator_running_and_is_no_cause_of_the_next(going_back):
    state = RunState(going_back)
    note(going_back, "stop", "step", "done")
    assert state.stopped_since
    going_back.journal.add("withdrawn")
    going_back.journal.add("halted", findings=EDIT)
    assert (going_back.status, state.stopped_since) == (RunStatus.APPLIED, None)
    going_back.journal.add("rolled-back")
    assert state.cause == ""


def test_a_step_that_is_killed_the_second_time_is_not_done(going_back):
    note(going_back, "dependants", "step", "done")
    assert RunState(going_back).steps()[-1].state == "done"
    note(going_back, "dependants", "step")
    assert RunState(going_back).steps()[-1].state == "stopped"


def test_a_release_whose_write_was_refused_is_not_said_to_be_back(going_back):
    for release in ("shop/moved", "shop/refused"):
        going_back.journal.add("repair", phase="rollback", hop=1, release=release, driver="secrets")
    going_back.journal.add("warned", findings=[{"dependant": "shop/refused"}])
    assert after_rollback(going_back)[-1].endswith("are back at the old version: shop/moved.")


@pytest.mark.parametrize(
    ("asked", "outcomes", "purpose", "last_word"),
    [
        (["b", "a"], ["applied", "partly-rolled-back"], "To finish the rollback", None),
        (["b", "a"], ["applied", "rolled-back"], "To finish the rollback", None),
        (["b"], ["applied", "partly-rolled-back"], "To finish the rollback", "b"),
        (["b"], ["applied", "rolled-back"], "To try b again, and go on", "--retry"),
    ],
)
def test_after_a_rollback_of_a_fleet_is_killed_the_next_command_finishes_it(fleet, asked, outcomes, purpose, last_word):
    fleet.journal.add("run", command="rollback", clusterFlags=[], clusters=asked)
    first = fleet.next_commands([ClusterRow(name, 1, one) for name, one in zip("ab", outcomes, strict=True)])[0]
    assert (first.purpose, first.words[-1]) == (purpose, last_word or str(fleet.folder))


def test_the_record_of_another_plan_does_not_count_for_a_cluster(fleet):
    shutil.copytree(GOLDEN / "record-1", fleet.folder_of(fleet.fleet.plan.clusters[0]))
    assert [row.outcome for row in fleet.rows()] == ["damaged", "not-started", "not-started"]
