"""What all steps share while one process works on one record, and the snapshots that it takes before any change."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from seatrial.installers.installer import Installer
from seatrial.kube.admission import read_admission
from seatrial.kube.client import Client
from seatrial.kube.durations import parse_duration
from seatrial.kube.resources import Resource
from seatrial.kube.response import ApiError
from seatrial.model.crd import Crd
from seatrial.model.document import Json, key_of
from seatrial.model.findings import Finding
from seatrial.model.progress import Progress
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.rehearsal.health import Health
from seatrial.rewrite.late_writes import pause, request_timeout
from seatrial.rewrite.limiter import Limits
from seatrial.rewrite.objects import ObjectEditor
from seatrial.rewrite.transient import retry_transient
from seatrial.upgrade.compiled_plan import CompiledPlan
from seatrial.upgrade.execution.crds import JournalledCrds
from seatrial.upgrade.execution.own_checks import OwnChecks
from seatrial.upgrade.formats.object_log import SNAPSHOT_FILE, SNAPSHOT_SECTION, WRITTEN_SECTION, ObjectLog
from seatrial.upgrade.formats.plan import Plan
from seatrial.upgrade.formats.record import Record, RunStatus, for_journal
from seatrial.upgrade.objects.history import History
from seatrial.upgrade.objects.migrate import MigrateTransform
from seatrial.upgrade.objects.passes import Passes, Transform

APPLY, ROLLBACK = "apply", "rollback"


@dataclass(frozen=True)
class RunOptions:
    # Both are in seconds. None means the server's request timeout for the first, and the plan's for the second.
    settle: float | None = None
    timeout: float | None = None
    limits: Limits = field(default_factory=Limits)
    discards_edits: bool = False
    # It is False where it is known that no operator will answer.
    checks_health: bool = True
    # It is False in a rehearsal that has no repair to try, since no owner would ever move anything there.
    minds_dependants: bool = True


@dataclass
class Run:
    client: Client
    plan: Plan
    record: Record
    object_log: ObjectLog
    installers: Sequence[Installer]
    options: RunOptions
    progress: Progress
    # A rehearsal and a rollback have none.
    own_checks: OwnChecks | None = None

    def __post_init__(self) -> None:
        self.journal, self.compiled = self.record.journal, CompiledPlan(self.plan)
        self.warnings: list[Finding] = []
        self._journalled_warnings = 0
        self.crds = JournalledCrds(self.client, self.journal, self.plan.crd_names, self.warnings)
        self.health, waves = Health(self.plan.reconciled), self.plan.waves
        self.timeout = parse_duration(waves.timeout) if self.options.timeout is None else self.options.timeout
        self.soak = parse_duration(waves.soak)
        self._is_resumed = bool(self.journal.find("step")) and self.record.status is RunStatus.PARTLY_APPLIED

    async def step(self, phase: str, hop: int, step: str, text: str, work: Callable[[], Awaitable[None]]) -> None:
        """Raises UpgradeStoppedError for every failure but a cluster or a disk that does not answer."""
        await retry_transient(self.crds.require_unchanged)
        self.journal.add("step", phase=phase, hop=hop + 1, step=step, text=text)
        self.progress.note(text)
        await retry_transient(work)
        self.journal_warnings()
        self.journal.add("done", phase=phase, hop=hop + 1, step=step, **self.object_log.seal())

    def journal_warnings(self) -> None:
        """A resumed run skips the steps that are done, and would not find their warnings again."""
        if fresh := self.warnings[self._journalled_warnings :]:
            self.journal.add("warned", findings=for_journal(fresh))
            self._journalled_warnings += len(fresh)

    async def migrate_transform(
        self, crd: Crd, leaving: Collection[str], allows_loss: bool = False
    ) -> MigrateTransform:
        admission = await read_admission(self.client)
        return MigrateTransform(self.client, crd, admission, leaving, self.record.folder, allows_loss)

    async def mutators_of(self, crd: Crd) -> list[str]:
        return (await read_admission(self.client)).mutators_of(Resource.of(crd, crd.reading_version))

    def passes(self, transform: Transform) -> Passes:
        note = partial(self._note_if_written, transform.crd.name)
        return Passes(self.client, transform, self.options.limits, self.progress, note)

    def _note_if_written(self, crd: str, editor: ObjectEditor) -> None:
        """A kill can come between a write and its note. So a resumed run notes each object that has changed."""
        metadata, log = editor.state.metadata, self.object_log
        uid = metadata["uid"]
        has_changed = self._is_resumed and log.version_of(SNAPSHOT_SECTION, uid) != metadata["resourceVersion"]
        if (editor.has_written or has_changed) and log.version_of(WRITTEN_SECTION, uid) is None:
            log.note(WRITTEN_SECTION, crd, metadata, {"key": key_of(metadata)})

    async def require_own_checks(self, stage: str) -> None:
        if self.own_checks:
            await self.own_checks.require_passing(stage, self.record.folder)
            self.journal.add("checks-passed", stage=stage, names=self.own_checks.names)

    async def count_ready(self) -> int | None:
        """Returns None where no object was reconciled before, since the objects may then have no status at all."""
        before = HopSnapshot.load(self.record, 0)
        if not (before and before.healthy and self.options.checks_health):
            return None
        is_back = self.record.status is RunStatus.PARTLY_ROLLED_BACK
        routes, ready = self.plan.hops[0 if is_back else -1].routes, 0
        try:
            for route in (one for one in routes if (one.old if is_back else not one.copies_to)):
                crd = await self.crds.live(route.crd)
                ready += sum([not self.health.not_ready(data) async for data in objects_of(self.client, crd)])
        except (ApiError, UpgradeStoppedError):
            # The count is only for the report, and must not fail a run that has done its work.
            return None
        return ready

    async def settle(self, since: float) -> None:
        """A write that began before the storage version changed can land at the old one until it times out."""
        seconds = await request_timeout(self.client) if self.options.settle is None else self.options.settle
        await pause(max(since + seconds - time.monotonic(), 0), "Waiting for late writes to land", self.progress)


@dataclass(frozen=True)
class HopSnapshot:
    """The CRDs and the operator as they were when a hop began."""

    crds: dict[str, Json]
    operator: Json
    # By CRD, these are the objects that were reconciled. Only those are expected to be reconciled afterwards.
    healthy: dict[str, list[str]]

    @classmethod
    def load(cls, record: Record, hop: int) -> Self | None:
        state = record.state(hop)
        return cls(state["crds"], state["operator"], state["healthy"]) if state else None


async def take_snapshot(run: Run) -> None:
    if not run.object_log.has_snapshot:
        run.progress.stage("Taking the snapshot", len(run.plan.inventory) or None)
        await run.object_log.take_snapshot(_all_objects(run, 0))
    if not run.journal.find("saved", file=SNAPSHOT_FILE):
        run.record.seal(SNAPSHOT_FILE, objects=run.object_log.count(SNAPSHOT_SECTION))


async def take_hop_snapshot(run: Run, hop: int) -> HopSnapshot:
    healthy: dict[str, list[str]] = defaultdict(list)

    def note_health(crd: str, data: Json) -> None:
        if not run.health.not_ready(data):
            healthy[crd].append(key_of(data["metadata"]))

    if hop == 0:
        for crd, data in run.object_log.snapshot():
            note_health(crd, data)
    else:
        async for crd, data in _all_objects(run, hop):
            await History(run.object_log, hop).keep_before(crd, data)
            note_health(crd, data)
    crds = {route.crd: (await run.crds.live(route.crd)).data for route in run.plan.hops[hop].routes if route.old}
    operator = await run.installers[hop].capture()
    run.record.save_state(hop, {"crds": crds, "operator": operator, "healthy": dict(healthy)})
    return HopSnapshot(crds, operator, dict(healthy))


async def objects_of(client: Client, crd: Crd, version: str | None = None) -> AsyncIterator[Json]:
    if crd.served_versions:
        async for data in client.items(Resource.of(crd, version or crd.reading_version).path()):
            yield data


async def _all_objects(run: Run, hop: int) -> AsyncIterator[tuple[str, Json]]:
    for route in run.plan.hops[hop].routes:
        if route.old:
            async for data in objects_of(run.client, await run.crds.live(route.crd)):
                run.progress.advance()
                yield route.crd, data
