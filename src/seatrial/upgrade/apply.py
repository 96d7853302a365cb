"""`apply` and `rollback`: the refusals, the Lease, the record, and then the steps."""

import contextlib
import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import orjson

from seatrial.installers.installer import InstallContext
from seatrial.installers.pinned_inputs import PinnedInputs
from seatrial.installers.selection import installers_for, with_further_releases
from seatrial.installers.workloads import Workloads
from seatrial.kube.client import RESTART_RETRIES, Client
from seatrial.kube.discovery import user_name
from seatrial.kube.lease import Lease, LeaseHeldError
from seatrial.kube.objects import ObjectClient
from seatrial.kube.response import ApiError
from seatrial.model.document import Json, digest_of
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.findings import Finding, Severity
from seatrial.model.ledger import Ledger
from seatrial.model.progress import Progress
from seatrial.model.rules.upgrade import (
    CLUSTER_DIFFERS,
    CONSENT_NEEDED,
    IN_PROGRESS,
    PIN_CHANGED,
    RIGHT_MISSING,
    ROLLED_BACK,
)
from seatrial.model.stopped import UpgradeStoppedError, stop_on
from seatrial.model.text import join_names, shorten
from seatrial.programs.scratch import private_folder
from seatrial.upgrade import preflight
from seatrial.upgrade.consent import Consent, consent_to
from seatrial.upgrade.dependants.checks import await_owners, check_dependants
from seatrial.upgrade.execution.chain import run_apply, run_rollback
from seatrial.upgrade.execution.crds import unexpected_crds
from seatrial.upgrade.execution.own_checks import BEFORE, DRY_RUN, NEXT_STAGE, OwnChecks
from seatrial.upgrade.execution.rollback_states import RollbackStep
from seatrial.upgrade.execution.run import APPLY, ROLLBACK, Run, RunOptions
from seatrial.upgrade.formats import record as records
from seatrial.upgrade.formats.fleet_plan import FleetFile
from seatrial.upgrade.formats.object_log import ObjectLog
from seatrial.upgrade.formats.plan import Action, Hop, Order, Plan, decode_plan, read_plan_bytes
from seatrial.upgrade.formats.record import LEASE, Record, RunStatus, lease_identity, locked
from seatrial.upgrade.formats.signatures import Trust, approvals, read_signatures, signature_files
from seatrial.upgrade.owners import check_owners, find_managed
from seatrial.upgrade.reports.run_status import earlier_attempts
from seatrial.upgrade.rights import missing_rights
from seatrial.upgrade.withheld_crds import read_withheld

# After one of these, there is nothing to hold the rest against.
_HIDING_RULES = (PIN_CHANGED.name, CLUSTER_DIFFERS.name, IN_PROGRESS.name)


@dataclass
class _Inputs:
    """What the preflight has read and verified, for the run."""

    pinned: Sequence[PinnedInputs]
    # These are the whole CRDs, of which the plan holds only a part.
    crds: dict[str, Json] = field(default_factory=dict)
    own_checks: OwnChecks | None = None
    passed_checks: list[str] = field(default_factory=list)


@dataclass
class Execution:
    """One `apply` or `rollback`. A refusal or a failure ends up in `findings`, and is not raised."""

    client: Client
    folder: Path
    options: RunOptions
    progress: Progress
    # Both raise UpgradeStoppedError unless a person agrees: to go ahead, or that they have taken a step by hand.
    confirm: Callable[[str], Awaitable[None]]
    ask: Callable[[str], Awaitable[None]]
    can_ask: bool = True
    assumes_suspended: bool = False
    assumes_stopped: bool = False
    # A person answers `ask`. With --yes nobody does, so nothing is attested by it.
    is_interactive: bool = False
    # It looks for every refusal, and stops before the first write.
    is_dry_run: bool = False
    # The journal keeps these words of the command line, so that `status` can give the next command.
    cluster_flags: Sequence[str] = ()
    run_flags: Sequence[str] = ()
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    # It counts what is checked before the first write.
    ledger: Ledger = field(default_factory=Ledger)
    # Both are None until they have been read or made.
    plan: Plan | None = None
    record: Record | None = None

    async def apply(
        self, path: Path, trust: Trust, fleet: FleetFile | None = None, began: datetime | None = None
    ) -> None:
        """In a `fleet`, the signatures are those of its plan, as they were when its run `began`."""
        content = read_plan_bytes(path)
        if fleet:
            fleet.require_listed(content, path)
        plan = self.plan = decode_plan(content, str(path))
        with self._collecting_findings(), private_folder() as scratch:
            if Record.is_in(self.folder):
                self._open(digest_of(content))
            else:
                Record.require_unused(self.folder)
            if self.record and (self.record.status is not RunStatus.PARTLY_APPLIED or self.record.owes_rollback):
                await preflight.require_cluster(self.client, plan)
                await self._repeat_finished_run(self.record)
                return
            now = datetime.now(UTC)
            began = (self.record and self.record.approved_at) or began or now
            signed = fleet.content if fleet else content
            files = signature_files(fleet.path if fleet else path)
            approved = approvals(signed, plan.signers, read_signatures(signed, files), trust)
            consent = consent_to(fleet.plan if fleet else plan, approved, len(files), now, began)
            inputs = await self._preflight(plan, path, consent, scratch)
            if self.is_dry_run:
                return
            kept = {records.PLAN: content} | records.signature_copies(trust, consent.signed.values())
            kept |= {records.FLEET: fleet.content} if fleet else {}
            kept |= {records.WHOLE_CRDS: orjson.dumps(inputs.crds)} if inputs.crds else {}
            verb = "Resume" if self.record else "Apply"
            await self.confirm(f"{verb} {plan.name} in cluster {self.client.target.name}?")
            details = {
                "arguments": [str(path.absolute()), *trust.flags, *self.cluster_flags, *self.run_flags],
                "approvedAt": began.isoformat(),
                "earlier": earlier_attempts(self.folder, plan),
                "checksPassed": inputs.passed_checks,
            }
            whole = plan.model_copy(update={"crds": plan.crds | inputs.crds})
            async with self._running(whole, inputs.pinned, kept, details) as run:
                run.own_checks = inputs.own_checks
                try:
                    await run_apply(run)
                except UpgradeStoppedError as error:
                    self._record_stop(run, error, rollsBack=True)
                    self.progress.note(f"{error} Rolling back.")
                    await run_rollback(run, "automatic")
                    self.findings.append(ROLLED_BACK.finding("The upgrade failed, and was rolled back."))

    async def _preflight(self, plan: Plan, path: Path, consent: Consent, scratch: Path) -> _Inputs:
        """Raises at the first reason to refuse. A dry run notes it instead, and goes on where that makes sense."""
        inputs = _Inputs([PinnedInputs() for _ in plan.hops])
        with self._refusal():
            stop_on([*consent.findings(), *preflight.check_dates(plan)])
        with self._refusal("what Helm would delete, and the team's own checks"):
            inputs.pinned = preflight.read_pinned_inputs(plan, path, scratch)
            inputs.own_checks = self._own_checks(plan, path)
        await preflight.require_cluster(self.client, plan)
        with self._refusal():
            stop_on(await missing_rights(self.client, plan))
        with self._refusal("the objects, the operator and their owners"):
            await self._check_before_apply(plan, inputs.pinned, scratch)
        with self._refusal():
            inputs.crds = await self._withheld_crds(plan, path, scratch)
        if inputs.own_checks and consent.missing:
            self.not_checked.append("the team's own checks, which run only once the plan is signed")
        elif inputs.own_checks and not (self.record and self.record.journal.find("step")):
            with self._refusal():
                await inputs.own_checks.require_passing(DRY_RUN if self.is_dry_run else BEFORE)
                inputs.passed_checks = inputs.own_checks.names
        return inputs

    def _own_checks(self, plan: Plan, path: Path) -> OwnChecks | None:
        if not plan.own_checks:
            return None
        own_checks = OwnChecks(
            preflight.pinned_upgrade_file(plan, path), plan.own_checks, self.client.target, self.progress
        )
        own_checks.require_pinned()
        return own_checks

    async def verify(self, path: Path) -> None:
        """Looks whether a run that was applied from the plan at `path` is still healthy. It only reads."""
        with self._collecting_findings():
            record = self._open(None)
            plan = self.plan = record.plan
            await preflight.require_cluster(self.client, plan)
            stop_on(await unexpected_crds(self.client, plan, record.journal))
            stop_on(await preflight.no_longer_reconciled(self.client, record, self.options.timeout))
            if own_checks := self._own_checks(plan, path):
                await own_checks.require_passing(NEXT_STAGE, self.folder)

    @contextlib.contextmanager
    def _refusal(self, hides: str = "") -> Iterator[None]:
        """`hides` names what a dry run may not have looked at, if this part ends in a refusal."""
        try:
            yield
        except UpgradeStoppedError as error:
            if not self.is_dry_run:
                raise
            self.findings += error.findings
            if hides and error.findings[0].rule in _HIDING_RULES:
                self.not_checked.append(hides)
        except ApiError as error:
            if not (self.is_dry_run and error.reply.status == 403):
                raise
            if not any(one.rule == RIGHT_MISSING.name for one in self.findings):
                self.findings.append(RIGHT_MISSING.finding(shorten(error.reply.message, 400)))
            self.not_checked += filter(None, [hides])

    async def roll_back(self) -> None:
        with self._collecting_findings():
            record = self._open(None)
            self.plan = record.plan
            await preflight.require_cluster(self.client, record.plan)
            if record.status is not RunStatus.ROLLED_BACK:
                await self._undo(record)

    async def _withheld_crds(self, plan: Plan, path: Path, scratch: Path) -> dict[str, Json]:
        """A resumed run goes on with what its first run read, whatever has become of the sources."""
        if self.record and any(hop.withholds_crds for hop in plan.hops):
            return dict(orjson.loads((self.folder / records.WHOLE_CRDS).read_bytes()))
        return await read_withheld(self.client, plan, path, scratch)

    async def _repeat_finished_run(self, record: Record) -> None:
        if record.status is RunStatus.APPLIED:
            stop_on(await unexpected_crds(self.client, record.plan, record.journal))
            return
        if record.status is not RunStatus.ROLLED_BACK and not self.is_dry_run:
            await self._undo(record)
        self.findings.append(ROLLED_BACK.finding(f"The run in {self.folder} was rolled back."))

    async def _undo(self, record: Record) -> None:
        plan = record.plan
        findings = [*await unexpected_crds(self.client, plan, record.journal), *await self._check_owners(plan)]
        for index, hop in enumerate(plan.hops):
            has_moved = record.journal.has_begun(APPLY, index, Action.MOVE)
            is_back = record.journal.has_begun(ROLLBACK, index, RollbackStep.OPERATOR)
            if has_moved and not is_back and any(route.reshaped or route.copies_to for route in hop.routes):
                findings += self._check_manual_stop(hop)
        await self._refuse_on(plan, findings)
        await self.confirm(f"Roll {plan.name} back in cluster {self.client.target.name}?")
        reason = "automatic" if record.owes_rollback else "asked for"
        async with self._running(plan, [PinnedInputs() for _ in plan.hops], {}, {}) as run:
            await run_rollback(run, reason)

    async def _check_before_apply(self, plan: Plan, pinned: Sequence[PinnedInputs], scratch: Path) -> None:
        await preflight.require_cluster(self.client, plan)
        journal = self.record.journal if self.record else None
        await self._refuse_on(plan, await unexpected_crds(self.client, plan, journal))
        has_begun = journal and journal.find("step")
        if not (has_begun or self.is_dry_run):
            await await_owners(self.client, plan, self.options.timeout, self.progress)
            # The window may have closed meanwhile.
            stop_on(preflight.check_dates(plan))
        findings = await self._check_owners(plan)
        if not has_begun:
            findings += await check_dependants(self.client, plan, self.ledger, self.progress)
            findings += await preflight.changed_release(self.client, plan, pinned[0])
            findings += await preflight.recheck(self.client, plan, scratch, self.progress)
            findings += await self._missing_workloads(plan.hops[0])
        for index, hop in enumerate(plan.hops):
            is_replaced = journal and journal.has_begun(APPLY, index, Action.OPERATOR)
            if hop.order is Order.STOPPED and not is_replaced:
                findings += self._check_manual_stop(hop)
        await self._refuse_on(plan, findings)

    async def _check_owners(self, plan: Plan) -> list[Finding]:
        managed = await find_managed(self.client, plan.hops)
        return check_owners(managed, self.ledger, self.assumes_suspended) + self.ledger.findings()

    def _check_manual_stop(self, hop: Hop) -> list[Finding]:
        is_unknown = hop.operator and hop.operator.by == "hand" and not hop.operator.workloads
        return [_not_attested()] if is_unknown and not (self.assumes_stopped or self.is_interactive) else []

    async def _missing_workloads(self, hop: Hop) -> list[Finding]:
        """The installed operator may run under another name, and the step that stops it would then stop nothing."""
        refs = hop.operator.workloads if hop.operator and hop.order is Order.STOPPED else []
        if self.assumes_stopped or not refs or await Workloads(ObjectClient(self.client), refs, 0).present():
            return []
        return [_not_attested(f"the cluster has none of {join_names(map(str, refs), 3)}")]

    async def _attest(self, text: str) -> None:
        if self.assumes_stopped:
            return
        if not self.is_interactive:
            raise UpgradeStoppedError(_not_attested())
        await self.ask(text)
        assert self.record
        self.record.journal.add("attested", user=self.record.journal.find("run")[-1]["user"], text=text)

    async def _refuse_on(self, plan: Plan, findings: list[Finding]) -> None:
        """Another run's changes would be mistaken for all sorts of faults, so it is named first."""
        holder = None
        # A dry run by a user who may not read the Lease still has much to say.
        with self._refusal():
            holder = await self._lease.other_holder()
        if holder:
            raise _in_progress(holder)
        self.findings += [one for one in findings if one.severity is not Severity.ERROR]
        stop_on(one for one in findings if one.severity is Severity.ERROR)
        if not self.can_ask and any(hop.operator and hop.operator.by == "hand" for hop in plan.hops):
            await self.ask("The release has no manifests, so a person must replace the operator.")

    def _open(self, plan_digest: str | None) -> Record:
        record = Record(self.folder)
        if plan_digest not in (None, record.plan_digest):
            raise InputError(str(self.folder), None, "is the record of another plan; name a new folder")
        stop_on(record.damage())
        self.record = record
        return record

    @property
    def _lease(self) -> Lease:
        return Lease(self.client, *LEASE, lease_identity(self.folder), duration=60, deadline=45, interval=5)

    @contextlib.asynccontextmanager
    async def _running(
        self, plan: Plan, pinned: Sequence[PinnedInputs], files: dict[str, bytes], details: Json
    ) -> AsyncIterator[Run]:
        """`files` go into a new record, and `details` into the journal."""
        # The cluster has answered, so from here on silence is more likely a restart than a mistake.
        self.client.retries = RESTART_RETRIES
        seen = self.record and self.record.journal.events
        with locked(self.folder):
            async with self._lease.held():
                record = Record(self.folder) if Record.is_in(self.folder) else Record.create(self.folder, files)
                if record.journal.events != (seen or []) or record.plan_digest != (self.record or record).plan_digest:
                    message = f"Another run has just used {self.folder}. Run this again."
                    raise UpgradeStoppedError(IN_PROGRESS.finding(message))
                stop_on(await unexpected_crds(self.client, plan, record.journal))
                self.record = record
                user = await user_name(self.client)
                record.journal.add(
                    "run",
                    user=user,
                    context=self.client.target.name,
                    assumesStopped=self.assumes_stopped,
                    assumesSuspended=self.assumes_suspended,
                    checks={check: asdict(count) for check, count in self.ledger.counts().items()},
                    findings=records.for_journal(self.findings),
                    clusterFlags=list(self.cluster_flags),
                    **details,
                )
                context = InstallContext(self.client, self.progress, self.ask, self.options.timeout, self._attest)
                with ObjectLog(self.folder) as object_log:
                    installers = installers_for([hop.operator for hop in plan.hops], pinned, context, record.id)
                    installers = list(map(with_further_releases, installers, (one.install_plans for one in plan.hops)))
                    run = Run(self.client, plan, record, object_log, installers, self.options, self.progress)
                    try:
                        yield run
                    except UpgradeStoppedError as error:
                        self._record_stop(run, error)
                    finally:
                        run.warnings += [one for installer in installers for one in installer.warnings]
                        self.findings += run.warnings
                    run.journal_warnings()

    def _record_stop(self, run: Run, error: UpgradeStoppedError, **details: bool) -> None:
        self.findings += error.findings
        run.journal.add("halted", findings=records.for_journal(error.findings), **details, **run.object_log.seal())

    @contextlib.contextmanager
    def _collecting_findings(self) -> Iterator[None]:
        try:
            yield
        except UpgradeStoppedError as error:
            self.findings += error.findings
        except LeaseHeldError as error:
            self.findings += _in_progress(error.holder).findings
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            cause = f"the disk of {self.folder} is full. Nothing was changed that the record lacks"
            raise SeatrialError(f"{cause}: make room, and run the same command again") from None


def _not_attested(cause: str = "the plan names none of its workloads") -> Finding:
    message = f"The operator must be stopped while the objects move, and Seatrial cannot stop it: {cause}."
    fix = "Stop it, and pass --assume-stopped. Or name its workloads in spec.operator.workloads, and plan again."
    return CONSENT_NEEDED.finding(message, fix=fix)


def _in_progress(holder: str) -> UpgradeStoppedError:
    return UpgradeStoppedError(IN_PROGRESS.finding(f"The Lease {'/'.join(LEASE)} is held by {holder}."))
