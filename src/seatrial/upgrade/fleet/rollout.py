"""`apply` and `rollback` for a fleet. Each cluster is an ordinary run, and this decides which may begin."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from seatrial.kube.client import Client
from seatrial.kube.concurrency import for_each
from seatrial.kube.kubeconfig import resolve_target
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.findings import Gate, Severity
from seatrial.model.progress import Progress
from seatrial.model.rules.fleet import FLEET_STOPPED
from seatrial.model.rules.upgrade import IN_PROGRESS, RECORD_DAMAGED
from seatrial.model.stopped import UpgradeStoppedError, stop_on
from seatrial.model.text import join_names, pluralize
from seatrial.upgrade.apply import Execution
from seatrial.upgrade.fleet.clusters import ClusterProgress, FleetFindings, failure_as_finding
from seatrial.upgrade.fleet.record import DAMAGED, NOT_STARTED, UNDER_WAY, FleetRecord
from seatrial.upgrade.formats import record as records
from seatrial.upgrade.formats.fleet_plan import FleetCluster, FleetFile
from seatrial.upgrade.formats.plan import read_plan_bytes
from seatrial.upgrade.formats.record import Record, RunStatus, locked
from seatrial.upgrade.formats.signatures import Trust, read_signatures, signature_files
from seatrial.upgrade.reports.execution_report import report_of

_Work = Callable[[FleetCluster, Execution], Awaitable[None]]


@dataclass
class Rollout:
    """A refusal or a failure ends up in `findings`, and is not raised."""

    folder: Path
    cluster: ClusterOptions
    # It makes the run of one cluster, with its record in the given folder.
    execution_of: Callable[[Client, Path, Progress], Execution]
    parallel: int
    progress: Progress
    confirm: Callable[[str], Awaitable[None]]
    # The journal keeps these words of the command line, so that `status` can give the next command.
    cluster_flags: Sequence[str] = ()
    run_flags: Sequence[str] = ()
    findings: FleetFindings = field(default_factory=FleetFindings)
    record: FleetRecord | None = None
    # Once it is set, no further cluster begins.
    _is_stopped: bool = False
    # By context, these are the runs that go on now.
    _at_work: dict[str, Execution] = field(default_factory=dict)

    async def apply(self, fleet: FleetFile, trust: Trust, is_dry_run: bool, retries: bool) -> None:
        with self._collecting_findings():
            self._open(fleet)
            # A signature that is valid now must not expire between two stages.
            began, outcomes = datetime.now(UTC), self._outcomes(fleet)

            async def apply_part(cluster: FleetCluster, execution: Execution) -> None:
                await execution.apply(fleet.path_of(cluster), trust, fleet, began)

            wanted = (NOT_STARTED, RunStatus.ROLLED_BACK) if retries else (NOT_STARTED,)
            due = [cluster for cluster in fleet.plan.clusters if outcomes[cluster.context] in wanted]
            ended_badly = (DAMAGED,) if retries else (DAMAGED, RunStatus.ROLLED_BACK)
            blocked = [context for context, outcome in outcomes.items() if outcome in ended_badly]
            halfway = [cluster for cluster in fleet.plan.clusters if outcomes[cluster.context] in UNDER_WAY]
            # A cluster that was left halfway is finished first, whatever is wrong with the others.
            if is_dry_run or not (blocked or halfway):
                await self._check_all([*halfway, *due], apply_part, keeps_warnings=is_dry_run)
            if blocked:
                self._stop(f"{join_names(blocked)} did not end as applied, so no further cluster begins.")
            if is_dry_run or self.findings.causes or not (halfway or (due and not blocked)):
                return
            await self.confirm(f"Apply {fleet.plan.name} in {pluralize(len(due) + len(halfway), 'cluster')}?")
            arguments = [str(fleet.path.absolute()), *trust.flags, *self.cluster_flags, *self.run_flags]
            with self._running(
                "apply", _files_for_record(fleet, trust), arguments=arguments, approvedAt=began.isoformat()
            ) as record:
                for cluster in (one for one in due if outcomes[one.context] == RunStatus.ROLLED_BACK):
                    record.journal.add("retry", context=cluster.context)
                for index in range(len(fleet.plan.stages)):
                    await self._apply_stage(record, fleet, index, apply_part)

    async def _check_all(self, clusters: Sequence[FleetCluster], apply_part: _Work, keeps_warnings: bool) -> None:
        async def check(cluster: FleetCluster) -> None:
            # A further attempt has no folder yet, and a dry run makes none.
            is_new = not self.record or self.record.row(cluster).outcome == RunStatus.ROLLED_BACK
            folder = self.record.folder_of(cluster) if self.record and not is_new else self.folder / "next-attempt"
            await self._in_cluster(cluster, folder, apply_part, is_dry_run=True, keeps_warnings=keeps_warnings)
            self.progress.advance()

        self.progress.stage("Checking every cluster", len(clusters), "clusters")
        await for_each(clusters, check, self.parallel)

    async def _apply_stage(self, record: FleetRecord, fleet: FleetFile, index: int, apply_part: _Work) -> None:
        stage = fleet.plan.stages[index]
        outcomes = {cluster.context: record.row(cluster).outcome for cluster in stage}
        halfway = [cluster for cluster in stage if outcomes[cluster.context] in UNDER_WAY]
        waiting = [cluster for cluster in stage if outcomes[cluster.context] == NOT_STARTED]

        async def apply(cluster: FleetCluster) -> None:
            if cluster in halfway or not (self._is_stopped or self._is_one_failing()):
                await self._in_cluster(cluster, record.folder_of(cluster), apply_part)
                if self._note(record, cluster) != RunStatus.APPLIED or cluster.context in self.findings.causes:
                    self._stop(f"{cluster.context} did not end as applied, so no further cluster begins.")
            self.progress.advance()

        self.progress.stage(f"Stage {index + 1}", len(halfway) + len(waiting), "clusters")
        await for_each(halfway, apply, self.parallel)
        if waiting and index and not self._is_stopped:
            await self._require_healthy(record, fleet, index - 1)
        await for_each(waiting, apply, self.parallel)

    def _is_one_failing(self) -> bool:
        """A cluster that has failed stops the fleet only once it is rolled back, which can take minutes."""
        return any(one.severity is Severity.ERROR for own in self._at_work.values() for one in own.findings)

    async def _require_healthy(self, record: FleetRecord, fleet: FleetFile, index: int) -> None:
        """An early cluster of that stage may have gone bad while the others ran, or since the last run."""

        async def verify(cluster: FleetCluster, execution: Execution) -> None:
            await execution.verify(fleet.path_of(cluster))

        async def look_at(cluster: FleetCluster) -> None:
            await self._in_cluster(cluster, record.folder_of(cluster), verify)
            if self._note(record, cluster) != RunStatus.APPLIED or cluster.context in self.findings.causes:
                self._stop(f"Stage {index + 1} is not known to be healthy, so stage {index + 2} does not begin.")

        await for_each(fleet.plan.stages[index], look_at, self.parallel)

    async def roll_back(self, only: str | None) -> None:
        """A cluster that cannot go back does not keep the others from it."""
        with self._collecting_findings():
            opened = self.record = FleetRecord(self.folder)
            stop_on(opened.record.damage())
            contexts = [cluster.context for cluster in opened.fleet.plan.clusters]
            if only is not None and only not in contexts:
                raise SeatrialError(f"the fleet has no cluster {only}; it has {join_names(contexts, 20)}")
            stages = [
                [one for one in reversed(stage) if only in (None, one.context) and _is_changed(opened, one)]
                for stage in reversed(opened.fleet.plan.stages)
            ]
            names = [cluster.context for stage in stages for cluster in stage]
            if not names:
                return
            await self.confirm(f"Roll {opened.fleet.plan.name} back in {join_names(names)}?")
            with self._running("rollback", {}, clusters=names) as record:
                self.progress.stage("Rolling back", len(names), "clusters")
                for stage in stages:
                    await for_each(stage, partial(self._undo, record), self.parallel)

    async def _undo(self, record: FleetRecord, cluster: FleetCluster) -> None:
        if (row := record.row(cluster)).record is None:
            self.findings.add(cluster.context, [RECORD_DAMAGED.finding(row.detail)])
            return
        await self._in_cluster(cluster, record.folder_of(cluster), lambda _, execution: execution.roll_back())
        self._note(record, cluster)
        self.progress.advance()

    async def _in_cluster(
        self, cluster: FleetCluster, folder: Path, work: _Work, is_dry_run: bool = False, keeps_warnings: bool = True
    ) -> None:
        context = cluster.context
        with failure_as_finding(context, self.findings):
            async with Client(resolve_target(replace(self.cluster, context=context))) as client:
                execution = self.execution_of(client, folder, ClusterProgress(self.progress, context))
                execution.is_dry_run, execution.confirm = is_dry_run, _is_confirmed
                self._at_work[context] = execution
                await work(cluster, execution)
            report = report_of(execution)
            if keeps_warnings or report.fails(Gate.ERROR):
                self.findings.add_report(context, report)
        self._at_work.pop(context, None)

    def _note(self, record: FleetRecord, cluster: FleetCluster) -> str:
        """Journals how the work on a cluster ended, and returns where it stands."""
        error, outcome = self.findings.causes.get(cluster.context), record.row(cluster).outcome
        cause = ": ".join(filter(None, [error.headline, error.message])) if error else ""
        record.journal.add(
            "cluster", context=cluster.context, record=record.folder_of(cluster).name, outcome=outcome, cause=cause
        )
        return outcome

    def _stop(self, message: str) -> None:
        if not self._is_stopped:
            self.findings.add(None, [FLEET_STOPPED.finding(message)])
        self._is_stopped = True

    def _open(self, fleet: FleetFile) -> None:
        # A wrong context or a changed plan must show before any cluster is written to.
        for cluster in fleet.plan.clusters:
            resolve_target(replace(self.cluster, context=cluster.context))
            fleet.require_listed(read_plan_bytes(fleet.path_of(cluster)), fleet.path_of(cluster))
        if not Record.is_in(self.folder):
            Record.require_unused(self.folder)
            return
        if not FleetRecord.is_in(self.folder) or (self.folder / records.FLEET).read_bytes() != fleet.content:
            raise InputError(str(self.folder), None, "is the record of another plan; name a new folder")
        record = FleetRecord(self.folder)
        stop_on(record.record.damage())
        self.record = record

    def _outcomes(self, fleet: FleetFile) -> dict[str, str]:
        record = self.record
        return {one.context: record.row(one).outcome if record else NOT_STARTED for one in fleet.plan.clusters}

    @contextlib.contextmanager
    def _running(self, command: str, files: dict[str, bytes], **details: object) -> Iterator[FleetRecord]:
        seen = self.record.journal.events if self.record else []
        with locked(self.folder):
            if not Record.is_in(self.folder):
                Record.create(self.folder, files)
            record = FleetRecord(self.folder)
            if record.journal.events != seen:
                raise UpgradeStoppedError(
                    IN_PROGRESS.finding(f"Another run has just used {self.folder}. Run this again.")
                )
            self.record = record
            record.journal.add("run", command=command, clusterFlags=list(self.cluster_flags), **details)
            yield record

    @contextlib.contextmanager
    def _collecting_findings(self) -> Iterator[None]:
        try:
            yield
        except UpgradeStoppedError as error:
            self.findings.add(None, error.findings)


async def _is_confirmed(_question: str) -> None:
    """The person has agreed once, for the whole fleet."""


def _is_changed(record: FleetRecord, cluster: FleetCluster) -> bool:
    return record.row(cluster).outcome not in (NOT_STARTED, RunStatus.ROLLED_BACK)


def _files_for_record(fleet: FleetFile, trust: Trust) -> dict[str, bytes]:
    signatures = read_signatures(fleet.content, signature_files(fleet.path))
    return {records.FLEET: fleet.content} | records.signature_copies(trust, signatures)
