"""`rehearse`: takes a sandbox from a cluster's CRDs to those of the new releases, and checks each object on the way."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from seatrial.model.ledger import Ledger
from seatrial.model.progress import Progress
from seatrial.model.rules.crds import UPDATE_REFUSED
from seatrial.model.rules.schema import CEL_COST_UNVERIFIED
from seatrial.rehearsal.observer import Observer
from seatrial.rehearsal.results import CheckResult, result_of
from seatrial.rehearsal.scenario import ClusterState, Scenario
from seatrial.sandbox.session import SandboxSession, open_sandbox
from seatrial.sandbox.webhook_proxy import Webhook, open_webhook_proxy
from seatrial.schema.changes import Difference
from seatrial.schema.compare import compare_releases
from seatrial.validation.checked_object import Grouping, Occurrence
from seatrial.validation.crd_check import ConversionCheck, CrdCheck
from seatrial.validation.crd_upgrade import CrdUpgrade
from seatrial.validation.findings import counted_findings, crd_findings, uncounted_findings
from seatrial.validation.written_crd import check_written_crds, too_large_to_apply

if TYPE_CHECKING:
    from seatrial.conversion.rules import Rules

# `diff` has to guess at these, and here the server is asked.
_GUESSED_RULES = frozenset({UPDATE_REFUSED.name, CEL_COST_UNVERIFIED.name})


@dataclass(frozen=True)
class RehearsalOptions:
    is_exhaustive: bool = False
    grouping: Grouping | None = None
    webhook: Webhook | None = None
    conversion: "Rules | None" = None
    # The rules will be run on stored objects too, as a plan does.
    converts_stored: bool = False
    # Each makes a further observer for one run of the releases.
    observers: Sequence[Callable[[], Observer]] = ()


async def rehearse(scenario: Scenario, options: RehearsalOptions, progress: Progress) -> CheckResult:
    """Writes to nothing but a sandbox, which is gone when this returns."""
    state, ledger = scenario.state, Ledger()
    async with open_sandbox(state.version, progress) as sandbox:
        # The sandbox is still starting, so the work that needs no server comes first.
        progress.stage("Reading objects")
        compared = compare_releases(scenario.before, scenario.after)
        differences = [one for one in compared if one.finding.rule not in _GUESSED_RULES]
        crd_checks, objects = await _validate(sandbox, scenario, differences, ledger, options, progress)
        findings = await check_written_crds([crd_check.upgrade for crd_check in crd_checks])
        version = await sandbox.version()
        for finding in await sandbox.substitution():
            ledger.open("kubernetesVersion", version, finding)
    findings += crd_findings(crd_checks)
    findings += (finding for change in scenario.changes for finding in too_large_to_apply(change.old, change.new))
    if state.objects is None:
        findings += uncounted_findings(differences)
    else:
        findings += counted_findings(crd_checks, differences, state.summary.unrendered, ledger)
    releases = [release for change in scenario.changes for release in (change.old, change.new)]
    result = result_of(releases, [*findings, *ledger.findings()], _not_asked_for(state, options))
    return replace(
        result,
        checks=result.checks | ledger.counts(),
        skipped=result.skipped + state.summary.skipped,
        objects=objects,
        kubernetes=version,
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


def _not_asked_for(state: ClusterState, options: RehearsalOptions) -> list[str]:
    lines = []
    if state.objects is None:
        lines.append("your objects (name them with --resources)")
    if state.namespace:
        lines.append(f"objects outside the namespace {state.namespace}")
    if options.conversion:
        lines.append("how stored objects get to their converted form")
    return lines
