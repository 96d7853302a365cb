"""`plan`: from an Upgrade file to a rehearsed plan. It only reads the user's cluster."""

import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from seatrial.kube.client import Client
from seatrial.kube.durations import parse_duration
from seatrial.kube.kubeconfig import resolve_target
from seatrial.kube.objects import ObjectClient
from seatrial.kube.owners import OwnerIndex
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.document import digest_of
from seatrial.model.findings import CheckCount, Coverage, Finding, Gate, Report, Severity
from seatrial.model.ledger import Ledger
from seatrial.model.paths import value_at
from seatrial.model.progress import Progress
from seatrial.model.rules.upgrade import NO_ORDER, REHEARSAL_UNVERIFIED
from seatrial.model.settings import Settings
from seatrial.model.source import SourceForm
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.pods.status import CannotRunError
from seatrial.programs.scratch import private_folder
from seatrial.rehearsal.health import Health
from seatrial.rehearsal.probe import OperatorProbe
from seatrial.rehearsal.runner import OperatorRunner, SandboxRunner
from seatrial.rewrite.late_writes import request_timeout
from seatrial.sandbox.webhook_proxy import Webhook
from seatrial.storage.dependants.stranded import Stranded
from seatrial.upgrade.dependants.checks import DependantCheck, note_search
from seatrial.upgrade.execution.own_checks import pin_checks
from seatrial.upgrade.formats.dependants import DependantPolicy, DependantsPlan
from seatrial.upgrade.formats.plan import Hop, OwnerScope, Plan
from seatrial.upgrade.formats.upgrade_file import UpgradeFile
from seatrial.upgrade.owners import check_owners, find_managed
from seatrial.upgrade.planning.durations import with_waits
from seatrial.upgrade.planning.hop_check import blocks_plan, severities_in_force, with_settings
from seatrial.upgrade.planning.hops import HopPlanner
from seatrial.upgrade.planning.inputs import PlanInputs, read_inputs, with_further_crds
from seatrial.upgrade.planning.notices import owner_notices
from seatrial.upgrade.planning.order_search import OPERATOR, STEPS, OrderSearch
from seatrial.upgrade.planning.release_run import ReleaseRehearser, rehearse_releases
from seatrial.upgrade.planning.runners import RunnerFactory
from seatrial.upgrade.planning.signers import ObjectOwners, owner_scopes, signers_of
from seatrial.upgrade.planning.steps import git_changes
from seatrial.upgrade.withheld_crds import withhold


@dataclass(frozen=True)
class PlanOptions:
    cluster: ClusterOptions
    # The plan will be written to this file.
    out: Path
    ask: Callable[[str], Awaitable[None]]
    settings: Settings | None = None
    webhook: Webhook | None = None
    rehearse_releases: ReleaseRehearser = rehearse_releases


@dataclass
class PlanResult:
    findings: list[Finding] = field(default_factory=list)
    # The plan is kept as far as it got. It may be signed only if it `is_whole`.
    plan: Plan | None = None
    is_whole: bool = False
    checks: dict[str, CheckCount] = field(default_factory=dict)
    not_checked: list[str] = field(default_factory=list)

    def report(self, settings: Settings | None) -> Report:
        plan = self.plan
        counts = {"crds": len(plan.crd_names), "objects": len(plan.inventory)} if plan else {}
        unique = {finding.id: finding for finding in self.findings}
        coverage = Coverage(counts, not_checked=self.not_checked, checks=self.checks)
        report = with_settings(Report(list(unique.values()), coverage), settings)
        if not (self.is_whole or report.fails(Gate.ERROR)):
            message = "Settings hide the cause, but no setting can make a plan of an upgrade that does not work."
            report.findings.insert(0, NO_ORDER.finding(message, fix="Plan without the settings to see the cause."))
        return report

    def encode(self) -> bytes:
        """The plan goes into git, and an operator's log stays on the terminal."""
        assert self.plan and self.is_whole
        hops = [
            hop.model_copy(update={"matrix": [cell.model_copy(update={"log": None}) for cell in hop.matrix]})
            for hop in self.plan.hops
        ]
        return self.plan.model_copy(update={"hops": hops}).encode()


async def make_plan(request: UpgradeFile, options: PlanOptions, progress: Progress) -> PlanResult:
    source = request.sources[0]
    if source.form is SourceForm.CLUSTER and source.target:
        options = replace(options, cluster=replace(options.cluster, context=source.target))
    mirrors = (options.settings and options.settings.mirrors) or {}
    result = PlanResult()
    with private_folder() as scratch:
        async with Client(resolve_target(options.cluster)) as client:
            try:
                inputs = await read_inputs(request, client, scratch, progress, mirrors, options.rehearse_releases)
                await _Planner(request, inputs, client, options, scratch, progress).fill(result)
            except UpgradeStoppedError as error:
                result.findings += error.findings
    return result


@dataclass
class _Planner:
    request: UpgradeFile
    inputs: PlanInputs
    client: Client
    options: PlanOptions
    scratch: Path
    progress: Progress

    async def fill(self, result: PlanResult) -> None:
        inputs, spec, settings = self.inputs, self.request.spec, self.options.settings
        hops = HopPlanner(inputs.state, inputs.rules, spec.bridge, settings, self.options.webhook, self.progress)
        for release, install_plan in zip(inputs.releases, inputs.install_plans, strict=True):
            new, is_last = with_further_crds(release, inputs.further), release is inputs.releases[-1]
            if not (is_reached := await hops.add(new, install_plan, inputs.further_plans, is_last)):
                break
        objects = ((crd, data) for name, crd in inputs.state.crds.items() for data in inputs.state.objects.of(name))
        scopes, unowned = owner_scopes(objects, await ObjectOwners.read(self.client, spec.owners))
        result.findings = [*inputs.findings, *hops.findings, *unowned]
        result.checks = dict(hops.checks)
        if not is_reached or blocks_plan(result.findings, settings):
            return
        result.findings += hops.unused_rules()
        ledger = Ledger()
        draft, stranded = await self._with_dependants(self._draft(hops, scopes), result, ledger)
        if blocks_plan(result.findings, settings):
            result.findings += ledger.findings()
            return
        search = OrderSearch(draft, hops.states, stranded, ledger=ledger)
        for part in (*inputs.unverified, *hops.unverified):
            search.mark_unverified(STEPS, part, part)
        result.is_whole = await self._find_order(search)
        result.plan = search.plan
        result.findings += search.findings
        if result.is_whole:
            await self._complete(result, search)

    def _draft(self, hops: HopPlanner, scopes: list[OwnerScope]) -> Plan:
        """Returns the plan before it has an order, steps or findings."""
        request, inputs, spec = self.request, self.inputs, self.request.spec
        health = Health(spec.reconciled)
        return Plan(
            written_by=version("seatrial"),
            name=request.name,
            created=datetime.now(UTC).replace(microsecond=0),
            cluster=inputs.cluster,
            window=spec.window,
            ticket=spec.ticket,
            approvals=spec.approvals,
            signers=signers_of(scopes, spec.approvers),
            owners=spec.owners,
            shares=scopes,
            hops=_with_versions(hops.hops, inputs),
            waves=spec.waves,
            own_checks=pin_checks(request),
            ready=sum(not health.not_ready(data) for data in inputs.state.objects),
            reconciled=spec.reconciled,
            conversion=inputs.conversion,
            upgrade_file=os.path.relpath(request.path, self.options.out.absolute().parent),
            upgrade_digest=digest_of(request.path.read_bytes()),
            inventory={one["metadata"]["uid"]: one["metadata"]["resourceVersion"] for one in inputs.state.objects},
            crds=hops.crds,
        )

    async def _with_dependants(self, draft: Plan, result: PlanResult, ledger: Ledger) -> tuple[Plan, Stranded]:
        """Adds who depends on a version that goes, and what each owner is told. Also returns what to rehearse."""
        check = DependantCheck(draft, DependantPolicy(self.request.spec.dependants))
        found = await check.find(self.client, self.progress)
        note_search(ledger, check.moves, found)
        result.findings += check.findings(found)
        dependants = DependantsPlan(policy=check.policy, found=check.dependants(found))
        notices = owner_notices(draft, self.inputs.state, found, await OwnerIndex.read(self.client))
        is_default = dependants == DependantsPlan(policy=DependantPolicy.REFUSE)
        plan = draft.model_copy(update={"dependants": None if is_default else dependants, "notices": notices or None})
        return plan, check.to_repair(found)

    async def _find_order(self, search: OrderSearch) -> bool:
        request, inputs, options, progress = self.request, self.inputs, self.options, self.progress
        rehearsal, health = request.spec.rehearsal, Health(request.spec.reconciled)
        failing = {
            data["metadata"]["uid"]
            for data in inputs.state.objects
            if (not_ready := health.not_ready(data)) and not_ready.is_reported
        }

        def probe(runner: OperatorRunner) -> OperatorProbe:
            timeout = parse_duration(rehearsal.timeout) if rehearsal and rehearsal.timeout else runner.default_timeout
            return OperatorProbe(runner, health, timeout, rehearsal.passive if rehearsal else (), failing, progress)

        async with SandboxRunner(inputs.state.version, options.webhook, progress) as without_operator:
            if rehearsal is None:
                return await search.run(None, probe(without_operator))
            resources = ObjectClient(self.client)
            factory = RunnerFactory(
                request, inputs, resources, options.cluster, options.webhook, options.ask, self.scratch, progress
            )
            async with contextlib.AsyncExitStack() as stack:
                try:
                    with_operator = await stack.enter_async_context(factory.open(rehearsal, search.plan))
                except CannotRunError as error:
                    search.mark_unverified(OPERATOR, "images", f"the operator's behaviour ({error})", error.fix)
                    return await search.run(None, probe(without_operator), "Its images could not be run.")
                return await search.run(probe(with_operator), probe(without_operator))

    async def _complete(self, result: PlanResult, search: OrderSearch) -> None:
        """Adds to the plan what its signers must weigh: the findings, what is unverified, and the changes for git."""
        plan, ledger, settings = search.plan, search.ledger, self.options.settings
        assert plan.rehearsal
        result.not_checked = [*search.not_checked, "admission webhooks and policies"]
        if search.ran_webhooks:
            result.not_checked[-1] += " other than the operator's"
        if search.ran_webhooks and ledger.count(STEPS).is_complete:
            # The real webhook has now converted these objects, there and back.
            converted = {route.crd for hop in plan.hops for route in hop.routes if route.by_webhook}
            result.findings = [one for one in result.findings if not (one.unverified and one.crd in converted)]
        if plan.rehearsal.ran_operator and self.inputs.further:
            result.not_checked.append("the operator beside the releases in `with`, of which it had only the CRDs")
        managed = await find_managed(self.client, plan.hops)
        # Owners are suspended only just before `apply`, so here they are warnings.
        reverting = check_owners(managed, ledger)
        result.findings += [replace(one, severity=Severity.WARNING) for one in (*reverting, *ledger.findings())]
        result.findings = [_without_log(one) for one in result.findings]
        result.checks |= ledger.counts()
        report = result.report(settings)
        result.is_whole = not report.fails(Gate.ERROR)
        unverified = [one.variant for one in ledger.findings() if one.rule == REHEARSAL_UNVERIFIED.name]
        result.plan = withhold(plan, self.inputs, self.request).model_copy(
            update={
                "checks": {check: asdict(count) for check, count in result.checks.items()},
                "unverified": unverified + result.not_checked,
                "findings": [finding.to_json() for finding in report.findings],
                "exceptions": report.used_exceptions,
                "mirrors": settings and settings.mirrors,
                "severities": {rule: str(one) for rule, one in severities_in_force(settings).items()},
                "git": git_changes(plan, managed),
            }
        )
        result.plan = with_waits(result.plan, await request_timeout(self.client))


def _without_log(finding: Finding) -> Finding:
    return replace(finding, extra={key: value for key, value in finding.extra.items() if key != "log"})


def _with_versions(hops: list[Hop], inputs: PlanInputs) -> list[Hop]:
    if inputs.installed:
        first = value_at(inputs.installed.record, ("chart", "metadata", "version"))
    else:
        first = inputs.before and inputs.before.chart_version
    versions = [first, *(release.chart_version for release in inputs.releases)]
    return [
        hop.model_copy(update={"from_version": versions[index], "version": versions[index + 1]})
        for index, hop in enumerate(hops)
    ]
