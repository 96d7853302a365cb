"""The record of a fleet: its plan, a journal, and an ordinary record for each attempt at each cluster.

Where a cluster stands is read from its own record. The fleet's journal adds only why one did not begin, or stopped.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.model.text import join_names
from seatrial.upgrade.formats import record as records
from seatrial.upgrade.formats.fleet_plan import FleetCluster, FleetFile
from seatrial.upgrade.formats.record import Record, RunStatus, is_locked
from seatrial.upgrade.reports.run_status import NextCommand, RunState

NOT_STARTED, DAMAGED = "not-started", "damaged"
UNDER_WAY = (RunStatus.PARTLY_APPLIED, RunStatus.PARTLY_ROLLED_BACK)


@dataclass(frozen=True)
class ClusterRow:
    context: str
    stage: int
    # It is a RunStatus, NOT_STARTED or DAMAGED.
    outcome: str
    is_running: bool = False
    is_operator_stopped: bool = False
    # It names the step that is under way, or why the cluster did not get further.
    detail: str = ""
    record: Path | None = None

    @property
    def state(self) -> str:
        words = self.outcome.replace("-", " ") + (", running" if self.is_running else "")
        return f"{words}, OPERATOR STOPPED" if self.is_operator_stopped else words

    def to_json(self) -> Json:
        return {
            "context": self.context,
            "stage": self.stage,
            "outcome": self.outcome,
            "running": self.is_running,
            "operatorStopped": self.is_operator_stopped,
            "detail": self.detail,
            "record": self.record and str(self.record),
        }


class FleetRecord:
    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, Record(folder)
        self.journal = self.record.journal

    @staticmethod
    def is_in(folder: Path) -> bool:
        """A cluster's own record has a copy of the fleet's plan too, beside its own."""
        return Record.is_in(folder) and (folder / records.FLEET).is_file() and not _has_own_plan(folder)

    @cached_property
    def fleet(self) -> FleetFile:
        if fleet := FleetFile.read(self.folder / records.FLEET):
            return fleet
        raise SeatrialError(f"{self.folder / records.FLEET} is not the plan of a fleet; restore it from a copy")

    def folder_of(self, cluster: FleetCluster) -> Path:
        """Returns that of its latest attempt."""
        retries = len(self.journal.find("retry", context=cluster.context))
        return self.folder / "clusters" / (f"{cluster.folder_name}.{retries + 1}" if retries else cluster.folder_name)

    def row(self, cluster: FleetCluster) -> ClusterRow:
        stage = next(number for number, own in enumerate(self.fleet.plan.stages, 1) if cluster in own)
        folder, noted = self.folder_of(cluster), self.journal.find("cluster", context=cluster.context)
        last = noted[-1] if noted and noted[-1]["record"] == folder.name else {}
        cause = last.get("cause", "")
        try:
            if not Record.is_in(folder):
                # A record that has gone must not pass for a cluster that was never touched.
                if last.get("outcome", NOT_STARTED) != NOT_STARTED:
                    return ClusterRow(cluster.context, stage, DAMAGED, detail=f"{folder} is missing.")
                return ClusterRow(cluster.context, stage, NOT_STARTED, detail=cause)
            was_running = is_locked(folder)
            state = RunState(Record(folder), was_running or is_locked(folder))
            if state.record.journal.damage and not state.is_running:
                return ClusterRow(cluster.context, stage, DAMAGED, detail=state.record.journal.damage, record=folder)
        except UpgradeStoppedError as error:
            return ClusterRow(cluster.context, stage, DAMAGED, detail=str(error), record=folder)
        if state.record.plan_digest != cluster.digest:
            return ClusterRow(cluster.context, stage, DAMAGED, detail=f"{folder} is the record of another plan.")
        status, steps = state.record.status, state.record.journal.find("step")
        detail = cause or state.cause
        if status in UNDER_WAY and steps and (state.is_running or not detail):
            detail = f"At this step: {steps[-1]['text']}"
        return ClusterRow(cluster.context, stage, status, state.is_running, bool(state.stopped_since), detail, folder)

    def rows(self) -> list[ClusterRow]:
        return [self.row(cluster) for cluster in self.fleet.plan.clusters]

    def outcome(self, rows: list[ClusterRow]) -> RunStatus:
        outcomes = {row.outcome for row in rows}
        if outcomes == {RunStatus.APPLIED}:
            return RunStatus.APPLIED
        if RunStatus.ROLLED_BACK in outcomes and outcomes <= {RunStatus.ROLLED_BACK, NOT_STARTED}:
            return RunStatus.ROLLED_BACK
        last = self.journal.find("run")[-1:]
        is_going_back = bool(last) and last[0].get("command") == "rollback"
        return RunStatus.PARTLY_ROLLED_BACK if is_going_back else RunStatus.PARTLY_APPLIED

    def next_commands(self, rows: list[ClusterRow]) -> list[NextCommand]:
        folder, runs = str(self.folder), self.journal.find("run")
        undo = ["seatrial", "rollback", folder, *(runs[-1]["clusterFlags"] if runs else [])]
        applies = self.journal.find("run", command="apply")
        words = applies[-1]["arguments"] if applies else ["PLAN", "--allowed-signers", "FILE"]
        go_on, outcomes = ["seatrial", "apply", *words, "--record", folder], {row.outcome for row in rows}
        commands = []
        changed = [row.context for row in rows if row.outcome not in (NOT_STARTED, RunStatus.ROLLED_BACK)]
        asked_back = runs[-1].get("clusters", []) if runs else []
        if set(asked_back) & set(changed):
            only = ["--cluster", *asked_back] if len(asked_back) == 1 else []
            commands.append(NextCommand("To finish the rollback", [*undo, *only]))
        elif RunStatus.ROLLED_BACK in outcomes:
            again = join_names(row.context for row in rows if row.outcome == RunStatus.ROLLED_BACK)
            commands.append(NextCommand(f"To try {again} again, and go on", [*go_on, "--retry"]))
        elif outcomes != {RunStatus.APPLIED}:
            commands.append(NextCommand("To go on", go_on))
        if set(changed) - set(asked_back):
            commands.append(NextCommand(f"To take back {join_names(changed)}", undo))
            if len(changed) > 1:
                commands.append(NextCommand("To take back one", [*undo, "--cluster", changed[-1]]))
        return [*commands, NextCommand("For the evidence", ["seatrial", "report", folder])]


def _has_own_plan(folder: Path) -> bool:
    try:
        return Record(folder).has_plan
    except UpgradeStoppedError:
        # Whoever opens it as the record of one cluster will say that it is damaged.
        return True
