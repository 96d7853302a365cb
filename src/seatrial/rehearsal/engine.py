"""`rehearse`: runs each release's installer in a sandbox, and checks each object against the CRDs that it leaves.

The objects are checked in a second, lighter sandbox, where each has a namespace of its own and no policy acts. A change
of CRDs alone starts only that one.
"""

import asyncio
import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from seatrial.kube.concurrency import cancel
from seatrial.model.findings import Finding
from seatrial.model.ledger import Ledger
from seatrial.model.progress import Progress
from seatrial.model.rules.crds import HELM_DELETES_CRD, HELM_SKIPS_CRD, ROLLBACK_BLOCKED, UPDATE_REFUSED
from seatrial.model.rules.releases import UPGRADE_FAILS
from seatrial.model.rules.schema import CEL_COST_UNVERIFIED
from seatrial.rehearsal.operators.options import OperatorOptions, open_without_operator
from seatrial.rehearsal.results import NEVER_CHECKED, CheckResult, OperatorResult, ReleaseResult, result_of
from seatrial.rehearsal.scenario import Scenario
from seatrial.sandbox.session import SandboxSession, open_sandbox
from seatrial.sandbox.webhook_proxy import PodWebhooks, Webhook, open_webhook_proxy
from seatrial.schema.changes import Difference, Effect
from seatrial.schema.compare import compare_crds
from seatrial.validation.checked_object import Grouping, Occurrence
from seatrial.validation.crd_check import ConversionCheck, CrdCheck
from seatrial.validation.crd_upgrade import CrdUpgrade
from seatrial.validation.findings import counted_findings, crd_findings, uncounted_findings
from seatrial.validation.written_crd import check_written_crds, too_large_to_apply

if TYPE_CHECKING:
    from seatrial.conversion.rules import Rules

# `diff` has to guess at these, and here the server is asked.
_GUESSED_RULES = frozenset({UPDATE_REFUSED.name, CEL_COST_UNVERIFIED.name})
# These findings of an installer's run decide what becomes of a CRD's objects.
_ABOUT_OBJECTS = {HELM_DELETES_CRD.name: Effect.UNSERVES, HELM_SKIPS_CRD.name: Effect.NOTHING}
_AFTER_A_RUN = {"admission webhooks and policies": "admission webhooks, and other releases' policies"}


@dataclass(frozen=True)
class RehearsalOptions:
    is_exhaustive: bool = False
    grouping: Grouping | None = None
    webhook: Webhook | PodWebhooks | None = None
    conversion: "Rules | None" = None
    # The rules will be run on stored objects too, as a plan does.
    converts_stored: bool = False
    # With these, the releases' own operators are run too.
    operators: OperatorOptions | None = None


@dataclass(frozen=True)
class _ObjectCheck:
    findings: list[Finding]
    objects: int


async def rehearse(scenario: Scenario, options: RehearsalOptions, progress: Progress) -> CheckResult:
    """Writes to nothing but sandboxes, which are gone when this returns."""
    if any(change.is_run for change in scenario.changes):
        return await _rehearse_releases(scenario, options, progress)
    ledger = Ledger()
    if options.operators:
        open_without_operator(scenario, ledger)
    async with open_sandbox(scenario.state.version, progress) as sandbox:
        checked = await _check_objects(sandbox, scenario, [], ledger, options, progress)
        return await _result(sandbox, scenario, checked, [], ledger, options)


async def _rehearse_releases(scenario: Scenario, options: RehearsalOptions, progress: Progress) -> CheckResult:
    # A check of CRDs alone should not pay for importing these.
    from seatrial.rehearsal.releases.run import open_run
    from seatrial.rehearsal.reviews import reviews

    ledger, sandbox = Ledger(), None
    async with open_run(scenario, reviews(), ledger, progress) as run, contextlib.AsyncExitStack() as stack:
        if options.operators:
            from seatrial.rehearsal.operators.check import OperatorCheck, starting_sandbox

            starting = await stack.enter_async_context(starting_sandbox(scenario, options.operators, progress))
        await run.install()
        # It starts while Helm upgrades.
        if run.scenario().before.crds:
            sandbox = await stack.enter_async_context(open_sandbox(scenario.state.version, progress))
        await run.upgrade()
        scenario, checked = run.scenario(), _ObjectCheck([], 0)
        by_helm = [one for one in run.findings if one.rule in _ABOUT_OBJECTS]
        rolling_back = asyncio.create_task(run.roll_back())
        stack.push_async_callback(cancel, rolling_back)
        operators = None
        if options.operators:
            operators = OperatorCheck(run.context, scenario, options.operators, options.grouping, stack)
            await operators.upgrade(starting)
            scenario, options = operators.scenario, replace(options, webhook=options.webhook or operators.webhooks)
        if sandbox is None and (scenario.before.crds or scenario.after.crds):
            sandbox = await stack.enter_async_context(open_sandbox(scenario.state.version, progress))
        if sandbox:
            checked = await _check_objects(sandbox, scenario, by_helm, ledger, options, progress)
        progress.stage("Rolling back in the sandbox")
        releases = await rolling_back
        said = {(one.rule, one.crd) for one in checked.findings if one.crd and not one.object}
        own = [one for one in run.findings if not _repeats(one, said)]
        findings, operator = [*checked.findings, *own], None
        if operators:
            findings, operator = await operators.finish(findings)
        checked = replace(checked, findings=findings)
        result = await _result(run.context.sandbox, scenario, checked, releases, ledger, options)
        result = replace(result, not_checked=[*run.context.not_checked, *result.not_checked])
        return _with_operator(result, operator) if operator else result


def _with_operator(result: CheckResult, operator: OperatorResult) -> CheckResult:
    lines = [line for line in result.not_checked if line not in (*NEVER_CHECKED, *_AFTER_A_RUN.values())]
    lines += [*operator.not_checked, "other releases' admission webhooks and policies"]
    return replace(result, operator=operator, not_checked=lines)


def _repeats(finding: Finding, said: Collection[tuple[str, str | None]]) -> bool:
    """Both sandboxes see a refused CRD, and the check of the CRD says more about it."""
    if finding.rule in (UPGRADE_FAILS.name, UPDATE_REFUSED.name):
        return (UPDATE_REFUSED.name, finding.crd) in said
    return finding.rule in (*_ABOUT_OBJECTS, ROLLBACK_BLOCKED.name) and (finding.rule, finding.crd) in said


async def _check_objects(
    sandbox: SandboxSession,
    scenario: Scenario,
    by_helm: Sequence[Finding],
    ledger: Ledger,
    options: RehearsalOptions,
    progress: Progress,
) -> _ObjectCheck:
    """`by_helm` has the CRDs that the installer deleted or skipped."""
    state = scenario.state
    # The sandbox may still be starting, so the work that needs no server comes first.
    progress.stage("Reading objects")
    compared = compare_crds(scenario.before, scenario.after)
    differences = [one for one in compared if one.finding.rule not in _GUESSED_RULES]
    differences += [Difference(one, _ABOUT_OBJECTS[one.rule]) for one in by_helm]
    crd_checks, objects = await _validate(sandbox, scenario, differences, ledger, options, progress)
    findings = await check_written_crds([crd_check.upgrade for crd_check in crd_checks])
    findings += crd_findings(crd_checks)
    findings += (finding for change in scenario.changes for finding in too_large_to_apply(change.old, change.new))
    if state.objects is None:
        findings += uncounted_findings(differences)
    else:
        findings += counted_findings(crd_checks, differences, state.summary.unrendered, ledger)
    return _ObjectCheck(findings, objects)


async def _result(
    sandbox: SandboxSession,
    scenario: Scenario,
    checked: _ObjectCheck,
    releases: list[ReleaseResult],
    ledger: Ledger,
    options: RehearsalOptions,
) -> CheckResult:
    version = await sandbox.version()
    for finding in await sandbox.substitution():
        ledger.open("kubernetesVersion", version, finding)
    sides = [release for change in scenario.changes for release in (change.old, change.new)]
    result = result_of(sides, [*checked.findings, *ledger.findings()], _not_asked_for(scenario, options))
    return replace(
        result,
        checks=result.checks | ledger.counts(),
        skipped=result.skipped + scenario.state.summary.skipped,
        not_checked=[_AFTER_A_RUN.get(line, line) for line in result.not_checked] if releases else result.not_checked,
        objects=checked.objects,
        kubernetes=version,
        releases=releases,
    )


async def _validate(
    sandbox: SandboxSession,
    scenario: Scenario,
    differences: Sequence[Difference],
    ledger: Ledger,
    options: RehearsalOptions,
    progress: Progress,
) -> tuple[list[CrdCheck], int]:
    """Returns the finished check of each CRD, and the number of objects that were read."""
    old, new, objects = scenario.before, scenario.after, 0
    async with contextlib.AsyncExitStack() as stack:
        proxy = None
        if options.webhook:
            proxy = await stack.enter_async_context(open_webhook_proxy(sandbox.plane, options.webhook))
        crd_checks = {}
        for name in old.crds | new.crds:
            upgrade = CrdUpgrade(sandbox, old.crds.get(name), new.crds.get(name), proxy)
            own = [one for one in differences if one.finding.crd == name]
            crd_checks[name] = CrdCheck(upgrade, new, own, ledger, options.is_exhaustive)
            stack.push_async_callback(crd_checks[name].cancel)
        conversions = ConversionCheck(options.conversion, crd_checks, options.converts_stored)
        if scenario.state.objects is not None:
            stream = await stack.enter_async_context(contextlib.aclosing(scenario.state.objects.stream(scenario)))
            async for found in stream:
                # A source can know of a CRD that the installer turned out not to install.
                if found.crd.name not in crd_checks:
                    continue
                occurrence = Occurrence.of(found, options.grouping)
                if not occurrence.is_applied_manifest:
                    objects += 1
                await conversions.add(found.document.data, occurrence, crd_checks[found.crd.name])
                progress.advance()
        await _run_all(list(crd_checks.values()), progress)
        await conversions.run()
    return list(crd_checks.values()), objects


async def _run_all(crd_checks: Sequence[CrdCheck], progress: Progress) -> None:
    for crd_check in crd_checks:
        await crd_check.flush()
    pending = sum(len(crd_check.pending) for crd_check in crd_checks)
    progress.stage("Asking the sandbox, before and after the upgrade", 2 * pending or None, "answers")
    async with asyncio.TaskGroup() as group:
        for crd_check in crd_checks:
            group.create_task(crd_check.run(progress))


def _not_asked_for(scenario: Scenario, options: RehearsalOptions) -> list[str]:
    state, lines = scenario.state, []
    if state.objects is None and (scenario.before.crds or scenario.after.crds):
        lines.append("your objects (name them with --resources)")
    if state.namespace:
        lines.append(f"objects outside the namespace {state.namespace}")
    if options.conversion:
        lines.append("how stored objects get to their converted form")
    return lines
