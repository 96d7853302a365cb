"""The steps that put the new CRDs in place, the step that puts the old ones back, and the check that ends each way."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from seatrial.kube.objects import ObjectClient
from seatrial.model.crd import API_VERSION, KIND
from seatrial.model.document import Json, ObjectRef
from seatrial.model.findings import Severity
from seatrial.model.rules.upgrade import CLUSTER_DIFFERS, LEFT_BEHIND, STEP_FAILED
from seatrial.model.stopped import object_finding, stop_on
from seatrial.model.text import pluralize
from seatrial.rewrite.crds import read_crd
from seatrial.rewrite.objects import collection_of, estimate_count
from seatrial.upgrade.execution.copy_steps import relink_copies
from seatrial.upgrade.execution.dependant_steps import require_none_stranded, restore_dependants
from seatrial.upgrade.execution.hops import CrdStage, HopApply, HopRollback
from seatrial.upgrade.execution.migration import (
    CrdReplacement,
    migrate_managed_fields,
    unserve_and_migrate,
    verify_and_trim,
)
from seatrial.upgrade.execution.object_steps import rewrite_of
from seatrial.upgrade.execution.operator_steps import require_reconciled, unreconciled
from seatrial.upgrade.execution.run import Run, objects_of
from seatrial.upgrade.formats.plan import Action, ActiveCrd, CrdPlan
from seatrial.upgrade.objects.convert import ConvertTransform
from seatrial.upgrade.objects.converter import SchemaFit
from seatrial.upgrade.objects.guards import Guards
from seatrial.upgrade.objects.history import History
from seatrial.upgrade.objects.restore import RestoreTransform


async def install_crds(hop: HopApply) -> None:
    """Puts the CRDs in place that the objects move under: the new ones, or bridges."""
    direct = [route for route in hop.changing if route.old and route.active_crd is ActiveCrd.NEW]
    due = [route for route in direct if not await hop.run.crds.has(route.crd, route.new)]
    await _close_for_upgrade(hop, due, converts=False)
    for route in due:
        await _require_objects_fit(hop, route)
    for route in hop.changing:
        await hop.put_planned_crd(route, route.while_moving)
    hop.installed_at = time.monotonic()


async def finish_crds(hop: HopApply) -> None:
    """Verifies the moved objects, and puts the new CRDs in place that had to wait for them."""
    run = hop.run
    deferred = [route for route in hop.changing if route.active_crd is not ActiveCrd.NEW]
    done = [route for route in deferred if await run.crds.has(route.crd, route.new)]
    rewrites = [await rewrite_of(hop, route) for route in hop.moving if route not in done]
    await verify_and_trim(run, rewrites, hop.installed_at)
    await relink_copies(run.client, [await run.crds.live(route.copies_to) for route in hop.moving if route.copies_to])
    await _close_for_upgrade(hop, [route for route in deferred if route not in done], converts=True)
    for route in deferred:
        await hop.put_planned_crd(route, route.new)


async def restore_crds(hop: HopRollback) -> None:
    due = [route for route in hop.changed if not await hop.is_at(route, CrdStage.RESTORED)]
    await unserve_and_migrate(hop, [await _replacement_by_old(hop, route) for route in due])
    for route in hop.changed:
        await hop.put_crd(hop.key(route, CrdStage.RESTORED), hop.snapshot.crds[route.crd], is_exact=True)
    for route in hop.added:
        await _delete_if_empty(hop.run, route.crd)


async def verify_upgrade(hop: HopApply) -> None:
    crds = hop.run.crds
    await require_none_stranded(hop)
    await migrate_managed_fields(hop, [route.crd for route in hop.changing if route.old])
    await crds.release_ownership()
    reverted = [route for route in hop.changing if not await crds.has(route.crd, route.new)]
    stop_on(CLUSTER_DIFFERS.finding("Something has put an earlier CRD back.", crd=route.crd) for route in reverted)
    earlier_steps = hop.plan.steps[:-1]
    # The operator's step ends with the same check.
    if earlier_steps and earlier_steps[-1].action is not Action.OPERATOR:
        await require_reconciled(hop, hop.snapshot.healthy)


async def verify_rollback(hop: HopRollback) -> None:
    await restore_dependants(hop)
    await migrate_managed_fields(hop, [route.crd for route in hop.changed])
    await hop.run.crds.release_ownership()
    findings = await unreconciled(hop, hop.snapshot.healthy)
    hop.run.warnings += [replace(finding, severity=Severity.WARNING) for finding in findings]


async def _close_for_upgrade(hop: HopApply, routes: Iterable[CrdPlan], converts: bool) -> None:
    run, replacements = hop.run, []
    for route in routes:
        converter = hop.converter(route)
        # Passes are made for one state of a CRD.
        earlier = hop.rewrites.pop(route.crd, None)
        transform = partial(
            ConvertTransform, history=hop.history, converter=converter if converts else None, warnings=run.warnings
        )
        key, wanted = hop.key(route, CrdStage.CLOSED), run.plan.crds[str(route.new)]
        guards, passes = Guards(converter, is_rollback=False), earlier.passes if earlier else None
        replacements.append(CrdReplacement(key, wanted, transform, guards, _every_object if converts else None, passes))
    await unserve_and_migrate(hop, replacements)


async def _require_objects_fit(hop: HopApply, route: CrdPlan) -> None:
    """The new CRD prunes what is read under it, so this is the last chance to see and save an object whole."""
    crd = await hop.run.crds.live(route.crd)
    fit, findings = SchemaFit(hop.converter(route)), []
    message = "The new CRD cannot hold this value as it is. It was written after the plan was made."
    async for data in objects_of(hop.run.client, crd):
        await hop.history.keep_before(crd.name, data)
        findings += [object_finding(STEP_FAILED, crd, data, message, path) for path in fit.not_in_new(data)]
    stop_on(findings)


async def _replacement_by_old(hop: HopRollback, route: CrdPlan) -> CrdReplacement:
    rule, earlier = hop.rules[route.crd], hop.passes.get(route.crd)
    key, wanted = hop.key(route, CrdStage.CLOSED_FOR_ROLLBACK), hop.snapshot.crds[route.crd]
    guards = Guards(rule.converter, is_rollback=True)
    if (await hop.run.crds.live(route.crd)).has_webhook:
        # The objects have the old shape already.
        return CrdReplacement(key, wanted, partial(ConvertTransform, history=hop.history), guards)
    may_need_converting = _every_object if earlier else partial(_is_edited, hop.history)
    return CrdReplacement(key, wanted, partial(RestoreTransform, rule=rule), guards, may_need_converting, earlier)


def _every_object(_metadata: Json) -> bool:
    return True


def _is_edited(history: History, metadata: Json) -> bool:
    before = history.before(metadata["uid"])
    return before is None or before["metadata"]["generation"] != metadata["generation"]


async def _delete_if_empty(run: Run, name: str) -> None:
    crd = await read_crd(run.client, name)
    if crd is None:
        return
    if count := await estimate_count(collection_of(run.client, crd)):
        message = f"The old release lacks this CRD. It stays, since it has {pluralize(count, 'object')}."
        run.warnings.append(LEFT_BEHIND.finding(message, crd=name))
    else:
        run.crds.expect_absent(name)
        await ObjectClient(run.client).delete(ObjectRef(API_VERSION, KIND, None, name))
