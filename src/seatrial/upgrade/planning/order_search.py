"""Finds the best order whose steps, and whose rollback, survive their rehearsal.

The steps are run by the very code of `apply` and `rollback`.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from seatrial.model.crd import Crd
from seatrial.model.diff import Diff
from seatrial.model.findings import Finding, Severity
from seatrial.model.ledger import Ledger
from seatrial.model.progress import Progress
from seatrial.model.rules.upgrade import NO_ORDER, REHEARSAL_UNVERIFIED, STEP_FAILED, UNRECONCILED
from seatrial.model.stopped import object_finding, stop_on
from seatrial.model.text import pluralize
from seatrial.programs.scratch import private_folder
from seatrial.rehearsal.probe import OperatorProbe
from seatrial.rehearsal.runner import OperatorRunner
from seatrial.rehearsal.snapshot import ClusterSnapshot
from seatrial.rewrite.content import content_of
from seatrial.rewrite.crd_install import without_server_fields
from seatrial.storage.dependants.stranded import Stranded
from seatrial.upgrade.dependants.rehearsal import copies_of
from seatrial.upgrade.execution.chain import run_apply, run_rollback
from seatrial.upgrade.execution.run import APPLY, ROLLBACK, Run, RunOptions, objects_of
from seatrial.upgrade.formats.dependants import DependantPolicy
from seatrial.upgrade.formats.object_log import SNAPSHOT_SECTION, ObjectLog
from seatrial.upgrade.formats.plan import Hop, Order, Outcome, Plan, Rehearsed
from seatrial.upgrade.formats.record import Record
from seatrial.upgrade.planning.durations import StepSeconds, seconds_of_steps, with_seconds
from seatrial.upgrade.planning.matrix import MatrixBuilder, unverified_matrix
from seatrial.upgrade.planning.steps import compatibility_of, orders_for, why_no_order, with_steps

# These name the ledger's checks: each release's operator, and each CRD's way there and back.
OPERATOR, STEPS = "operator", "rehearsal"
_NAME_A_WEBHOOK = "Name a running webhook with --conversion-webhook URL, or rehearse in a cluster."
_LONGEST_SOAK = 2


@dataclass(frozen=True)
class _Success:
    rehearsed: Rehearsed
    seconds: StepSeconds
    # These say what the new operator restarted, deleted or was forbidden.
    findings: list[Finding]


@dataclass(frozen=True)
class _StepFailure:
    hop: int
    step: str
    findings: list[Finding]


@dataclass
class OrderSearch:
    plan: Plan
    # The cluster has one state for each release, and the first is today's.
    states: Sequence[ClusterSnapshot]
    # The plan repairs these.
    stranded: Stranded
    findings: list[Finding] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    # These sentences name what the Upgrade file does not ask for.
    not_checked: list[str] = field(default_factory=list)
    # The steps were rehearsed with the operator's own admission and conversion webhooks.
    ran_webhooks: bool = False

    def mark_unverified(self, check: str, subject: Hashable, part: str, fix: str = "") -> None:
        self.ledger.open(check, subject, REHEARSAL_UNVERIFIED.finding(f"Not verified: {part}.", fix=fix, variant=part))

    async def run(
        self, with_operator: OperatorProbe | None, without_operator: OperatorProbe, why_not: str = ""
    ) -> bool:
        """Fills in the plan's matrices, orders and rehearsal. Returns False if no order works.

        `why_not` says why there is no operator, if the Upgrade file asks for one.
        """
        hops = list(self.plan.hops)
        if with_operator:
            self._note_blind_spots(with_operator)
        for index, name in _changed_crds(hops):
            self.mark_unverified(STEPS, (index, name), f"upgrading {name} and rolling it back")
        builder = MatrixBuilder(with_operator, self.plan, self.states) if with_operator else None
        for index, hop in enumerate(hops):
            matrix = unverified_matrix(why_not or "There is no rehearsal section.")
            if builder:
                matrix = await builder.build(index, hop)
            hops[index] = hop.model_copy(update={"matrix": matrix, "compatibility": compatibility_of(matrix)})
        self.plan = self.plan.model_copy(update={"hops": hops})
        orders = [orders_for(hop, self.plan) for hop in hops]
        failures = builder.failures if builder else {}
        for index, hop in enumerate(hops):
            if not orders[index]:
                causes = failures.get((index, "new", "new")) or failures.get((index, "new", "old")) or []
                self.findings += [NO_ORDER.finding(why_no_order(hop)), *causes]
                return False
            if with_operator:
                self.mark_unverified(OPERATOR, index, f"the operator of {hop.release} ({_why_unverified(hop)})")
                baseline = [one for one in failures.get((index, "old", "old"), []) if one.rule == UNRECONCILED.name]
                self.findings += [replace(one, severity=Severity.WARNING) for one in baseline]
        if not (with_operator or why_not):
            self.not_checked.append("the operator's behaviour, since the Upgrade file has no rehearsal section")
        baselines = [hop.matrix[0].result for hop in hops]
        is_sound = baselines[0] is Outcome.RECONCILED and Outcome.FAILED not in baselines
        probe = with_operator if with_operator and is_sound else without_operator
        return await self._try_orders(probe, orders)

    def _note_blind_spots(self, probe: OperatorProbe) -> None:
        """Records the objects whose status will say nothing about the new operator."""
        state = self.states[0]
        for name, crd in state.crds.items():
            if not state.objects.counts.get(name):
                continue
            part = f"what the operator makes of {crd.kind} objects, which get no status"
            if crd.kind in probe.passive_kinds:
                self.not_checked.append(part)
            elif not probe.health.has_status(crd):
                fix = "If that is as it should be, list the kind in rehearsal.passive."
                self.mark_unverified(OPERATOR, name, part, fix)
        if probe.failing_uids:
            part = f"{pluralize(len(probe.failing_uids), 'object')} that the operator does not reconcile today"
            self.mark_unverified(OPERATOR, "failing", part, "Repair or delete them, and plan again.")

    async def _try_orders(self, probe: OperatorProbe, orders: list[list[Order]]) -> bool:
        """`orders` has the candidates of each hop, best first. The hop that fails moves on to its next one."""
        failed: list[Finding] = []
        while True:
            chosen = [candidates[0] for candidates in orders]
            hops = [with_steps(hop, order, self.plan) for hop, order in zip(self.plan.hops, chosen, strict=True)]
            plan = self.plan.model_copy(update={"hops": hops})
            probe.progress.note(f"Rehearsing the whole upgrade and its rollback: {', '.join(chosen)}.")
            runnable = self._runnable_part(plan, probe.runner)
            result = await _rehearse_steps(probe, runnable, self.states[0], self.stranded)
            if isinstance(result, _Success):
                break
            order = orders[result.hop].pop(0)
            failed += [_order_failed(result, order), *(replace(one, variant=order) for one in result.findings)]
            if not (orders[result.hop] and probe.runner.runs_operator):
                self.findings += failed
                return False
        self.plan = with_seconds(plan, result.seconds).model_copy(update={"rehearsal": result.rehearsed})
        self.findings += [replace(one, severity=Severity.INFO) for one in failed if one.rule == NO_ORDER.name]
        self.findings += result.findings
        self.ran_webhooks = probe.runner.runs_webhooks
        for subject in _changed_crds(runnable.hops):
            self.ledger.close(STEPS, subject)
        for index, hop in enumerate(hops):
            if result.rehearsed.ran_operator and hop.compatibility != "unverified":
                self.ledger.close(OPERATOR, index)
        return True

    def _runnable_part(self, plan: Plan, runner: OperatorRunner) -> Plan:
        """With no operator, its steps are left out, and so is each CRD that needs a webhook which is not there."""
        if runner.runs_operator:
            return plan
        left_out = {
            route.crd for hop in plan.hops for route in hop.routes if route.by_webhook and not runner.can_convert
        }
        for index, name in _changed_crds(plan.hops):
            if name in left_out:
                part = f"converting and migrating {name}, which needs its webhook"
                self.mark_unverified(STEPS, (index, name), part, _NAME_A_WEBHOOK)
        hops = [
            hop.model_copy(
                update={
                    "operator": None,
                    "further": None,
                    "routes": [one for one in hop.routes if one.crd not in left_out],
                }
            )
            for hop in plan.hops
        ]
        return plan.model_copy(update={"hops": [with_steps(hop, Order.NO_OPERATOR, plan) for hop in hops]})


def _changed_crds(hops: Sequence[Hop]) -> list[tuple[int, str]]:
    return [
        (index, route.crd)
        for index, hop in enumerate(hops)
        for route in hop.routes
        if route.changes_crd or route.moves or route.migrates_first
    ]


def _why_unverified(hop: Hop) -> str:
    """Says why the rehearsal proves nothing about the operator, should it turn out so."""
    if hop.compatibility != "unverified":
        return "the whole sequence could not be run with it"
    cell = next(cell for cell in hop.matrix if cell.result is not Outcome.RECONCILED)
    if cell.result is Outcome.FAILED:
        return f"the {cell.operator} operator fails on the {cell.objects} objects"
    return cell.detail[0].lower() + cell.detail[1:].rstrip(".")


def _order_failed(failure: _StepFailure, order: Order) -> Finding:
    """It goes into the plan if a later order works, so it leaves out what the operator or the server said."""
    first = failure.findings[0]
    cause = f"{first.rule}: {first.headline}" if first.headline else first.rule
    message = f"The order {order} failed at this step: {failure.step} ({cause})"
    return NO_ORDER.finding(message, variant=f"{failure.hop} {order}")


async def _rehearse_steps(
    probe: OperatorProbe, plan: Plan, state: ClusterSnapshot, stranded: Stranded
) -> _Success | _StepFailure:
    """Takes a copy of the cluster through the whole plan, and back."""
    runner = probe.runner
    first_keys = {route.crd: route.old for route in plan.hops[0].routes if route.old}
    has_begun, of_operator = False, list[Finding]()
    with private_folder() as folder, ObjectLog(folder, is_durable=False) as object_log:
        record = Record.create(folder, {})

        async def steps(loaded: Mapping[str, Crd]) -> None:
            nonlocal has_begun
            has_begun = True
            crds = {key: runner.adapt_crd(data, is_initial=False) for key, data in plan.crds.items()}
            crds |= {key: without_server_fields(loaded[name]) for name, key in first_keys.items()}
            adapted = plan.model_copy(update={"crds": crds})
            installers = runner.installers(len(plan.hops), record.id)
            options = RunOptions(settle=0, timeout=probe.timeout, checks_health=runner.runs_operator)
            options = replace(options, minds_dependants=plan.dependant_policy is DependantPolicy.REPAIR)
            progress = _RehearsalProgress(probe.progress)
            run = Run(runner.client, adapted, record, object_log, installers, options, progress)
            run.soak = min(run.soak, _LONGEST_SOAK)
            async with copies_of(runner.client, stranded):
                async with runner.watching(state, of_operator):
                    await run_apply(run)
                await run_rollback(run, "rehearsal")
            stop_on(replace(one, severity=Severity.ERROR) for one in run.warnings if one.rule == UNRECONCILED.name)
            await _require_as_before(run)

        findings = await probe.run_steps(replace(state, crds={name: state.crds[name] for name in first_keys}), steps)
        journalled = record.journal.find("step")
        if not findings:
            rehearsed = Rehearsed(
                place=runner.place,
                ran_operator=runner.runs_operator,
                objects=object_log.count(SNAPSHOT_SECTION),
                steps=[step["text"] for step in journalled if step["phase"] == APPLY],
                rollback=[step["text"] for step in journalled if step["phase"] == ROLLBACK],
                rollback_seconds=math.ceil(sum(seconds_of_steps(record.journal, ROLLBACK).values())),
            )
            return _Success(rehearsed, seconds_of_steps(record.journal, APPLY), of_operator)
    if not journalled:
        return _StepFailure(0, "Take the snapshot." if has_begun else "Mirror the cluster.", findings)
    last = journalled[-1]
    text = f"In the rollback: {last['text']}" if last["phase"] == ROLLBACK else last["text"]
    return _StepFailure(last["hop"] - 1, text, findings)


class _RehearsalProgress(Progress):
    """Steps that are only rehearsed must not read as if they were being taken."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def stage(self, title: str, total: int | None = None, unit: str = "objects") -> None:
        self._progress.stage(f"In the rehearsal: {title}", total, unit)

    def advance(self, amount: int = 1) -> None:
        self._progress.advance(amount)


async def _require_as_before(run: Run) -> None:
    """An operator may add to an object, and may delete one that it made."""
    findings, remaining = [], set()
    message = "The rollback did not bring this value back."
    for route in (one for one in run.plan.hops[0].routes if one.old):
        crd = run.plan.crd(route.old)
        async for now in objects_of(run.client, crd):
            remaining.add(now["metadata"]["uid"])
            before = run.object_log.get(SNAPSHOT_SECTION, now["metadata"]["uid"]) or {}
            lost = Diff(content_of(before), content_of(now)).removed_or_changed
            findings += [object_finding(STEP_FAILED, crd, now, message, path) for path in lost]
    for name, data in run.object_log.snapshot():
        if data["metadata"]["uid"] not in remaining and not data["metadata"].get("ownerReferences"):
            crd = await run.crds.live(name)
            findings.append(object_finding(STEP_FAILED, crd, data, "It was deleted on the way."))
    stop_on(findings)
