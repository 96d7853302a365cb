"""The steps that move objects to the new release in waves, and the step that takes them back."""

import math
import time
from collections.abc import Collection, Iterable
from functools import partial
from itertools import islice

from seatrial.model.crd import Crd
from seatrial.model.document import Json, as_dict, key_of
from seatrial.model.stopped import stop_on
from seatrial.model.text import pluralize
from seatrial.rehearsal.health import READ_ONE_BY_ONE
from seatrial.rewrite.crds import old_versions
from seatrial.rewrite.objects import list_objects
from seatrial.upgrade.execution.copy_steps import CopyTransform
from seatrial.upgrade.execution.hops import CrdRewrite, CrdStage, HopApply, HopRollback
from seatrial.upgrade.execution.migration import rewrite_and_trim
from seatrial.upgrade.execution.operator_steps import require_reconciled
from seatrial.upgrade.execution.rollback_checks import scan_edits
from seatrial.upgrade.execution.rollback_states import CrdRollbackState, needs_return_bridge
from seatrial.upgrade.formats.plan import ActiveCrd, CrdPlan, Order
from seatrial.upgrade.formats.upgrade_file import Waves
from seatrial.upgrade.objects.bridge import bridge_between
from seatrial.upgrade.objects.convert import ConvertTransform
from seatrial.upgrade.objects.restore import RestoreTransform


async def migrate_first(hop: HopApply) -> None:
    """Rewrites objects under the old CRD, so that none is left at a version which the new one lacks."""
    await _migrate(hop, [route for route in hop.plan.routes if route.migrates_first])


async def move(hop: HopApply) -> None:
    run, waves = hop.run, hop.run.plan.waves
    divided = {}
    for route in hop.moving:
        healthy = set(hop.snapshot.healthy.get(route.crd, ()))
        collection = (await rewrite_of(hop, route)).passes.collection
        ranks = [rank(state.metadata, waves, healthy) async for state in list_objects(collection)]
        divided[route.crd] = divide(ranks, waves)
    for position in range(len(waves.sizes) + 1):
        wave = {name: own[position] for name, own in divided.items() if own[position]}
        if wave and not run.journal.find("wave-done", hop=hop.index + 1, wave=position + 1):
            await _move_wave(hop, position + 1, wave)


async def store(hop: HopApply) -> None:
    """Stores the objects that were converted under the old CRD at the new CRD's storage version."""
    await _migrate(hop, [route for route in hop.moving if route.active_crd is ActiveCrd.OLD])


async def restore_objects(hop: HopRollback) -> None:
    # Edits to objects that come from the record show only under the bridge. They go first, while the rollback can
    # still be cancelled.
    routes = sorted(hop.pending, key=lambda route: hop.states[route.crd] is not CrdRollbackState.FROM_RECORD)
    rewrites = [rewrite for route in routes if (rewrite := await _prepare_restore(hop, route))]
    await rewrite_and_trim(hop.run, rewrites, "Taking back", time.monotonic())


async def rewrite_of(hop: HopApply, route: CrdPlan) -> CrdRewrite:
    """Returns the passes that move the objects. The first call puts the CRD in place that they move under."""
    if route.crd in hop.rewrites:
        return hop.rewrites[route.crd]
    run = hop.run
    if not await hop.is_at(route, CrdStage.CLOSED):
        await hop.put_planned_crd(route, route.while_moving)
    crd, converter = await run.crds.live(route.crd), hop.converter(route)
    if route.copies_to:
        goal = await run.crds.live(route.copies_to)
        copy = CopyTransform(run.client, crd, goal, hop.history, converter, await run.mutators_of(goal))
        hop.rewrites[route.crd] = CrdRewrite(run.passes(copy), None)
    else:
        migrate = await run.migrate_transform(crd, _versions_to_leave(hop, route, crd))
        converts = (converter.may_reshape or route.active_crd is not ActiveCrd.NEW) and not route.by_webhook
        convert = ConvertTransform(migrate, hop.history, converter if converts else None, run.warnings)
        hop.rewrites[route.crd] = CrdRewrite(run.passes(convert), migrate)
    return hop.rewrites[route.crd]


def rank(metadata: Json, waves: Waves, healthy: Collection[str]) -> tuple[bool, bool, str]:
    """The chosen canaries go first. Next come healthy objects, since only they can show harm."""
    is_chosen = bool(waves.canary) and waves.canary.items() <= as_dict(metadata.get("labels")).items()
    return not is_chosen, key_of(metadata) not in healthy, key_of(metadata)


def divide(ranks: Iterable[tuple[bool, bool, str]], waves: Waves) -> list[set[str]]:
    """Returns one wave for each size, and one for the rest. Some may be empty."""
    keys = [key for *_, key in sorted(ranks)]
    remaining = iter(keys)
    return [set(islice(remaining, size)) for size in wave_sizes(len(keys), waves)]


def wave_sizes(objects: int, waves: Waves) -> list[int]:
    sizes: list[int] = []
    for size in waves.sizes:
        wanted = size if isinstance(size, int) else math.ceil(objects * int(size[:-1]) / 100)
        sizes.append(min(wanted, objects - sum(sizes)))
    return [*sizes, objects - sum(sizes)]


async def _move_wave(hop: HopApply, number: int, wave: dict[str, set[str]]) -> None:
    run, size = hop.run, sum(map(len, wave.values()))
    await run.crds.require_unchanged()
    run.journal.add("wave", hop=hop.index + 1, wave=number, objects=size)
    run.progress.stage(f"Wave {number}: {pluralize(size, 'object')}", size)
    for name, keys in wave.items():
        await hop.rewrites[name].passes.run(partial(_is_among, keys), are_few=len(keys) <= READ_ONE_BY_ONE)
    if hop.plan.order is not Order.STOPPED:
        healthy = {name: keys.intersection(hop.snapshot.healthy.get(name, ())) for name, keys in wave.items()}
        await require_reconciled(hop, healthy)
    await run.require_own_checks(f"wave-{number}")
    run.journal.add("wave-done", hop=hop.index + 1, wave=number, **run.object_log.seal())


def _is_among(keys: Collection[str], metadata: Json) -> bool:
    return key_of(metadata) in keys


async def _migrate(hop: HopApply, routes: Iterable[CrdPlan]) -> None:
    run, started, rewrites = hop.run, time.monotonic(), []
    for route in routes:
        crd = await run.crds.live(route.crd)
        migrate = await run.migrate_transform(crd, _versions_to_leave(hop, route, crd))
        rewrites.append(CrdRewrite(run.passes(ConvertTransform(migrate, hop.history)), migrate))
    await rewrite_and_trim(run, rewrites, "Rewriting", started)


def _versions_to_leave(hop: HopApply, route: CrdPlan, live: Crd) -> set[str]:
    unserved = live.versions.keys() - set(hop.run.plan.crd(route.new).served_versions)
    return {*old_versions(live), *unserved} - {live.storage_version}


async def _prepare_restore(hop: HopRollback, route: CrdPlan) -> CrdRewrite | None:
    """Puts the return bridge in place. Returns None if the old CRD can hold the objects as they are."""
    run, rule, old = hop.run, hop.rules[route.crd], hop.old_crd(route)
    is_from_record = hop.states[route.crd] is CrdRollbackState.FROM_RECORD
    live = await run.crds.live(route.crd)
    if not is_from_record:
        scan = await scan_edits(run, live, rule)
        stop_on(scan.findings)
        has_rules = rule.converter.may_reshape
        if not needs_return_bridge(live, old, has_changed_objects=scan.has_changed_objects, has_rules=has_rules):
            return None
    if not await hop.is_at(route, CrdStage.CLOSED_FOR_ROLLBACK):
        bridge = bridge_between(rule.converter, old.storage_version, is_rollback=True)
        await hop.put_crd(hop.key(route, CrdStage.RETURN_BRIDGE), bridge)
    live = await run.crds.live(route.crd)
    if is_from_record:
        stop_on((await scan_edits(run, live, rule)).findings)
    unserved = live.versions.keys() - set(old.served_versions)
    leaving = {run.plan.crd(route.new).storage_version, *unserved} - {old.storage_version}
    migrate = await run.migrate_transform(live, leaving)
    hop.passes[route.crd] = run.passes(RestoreTransform(migrate, rule))
    return CrdRewrite(hop.passes[route.crd], migrate)
