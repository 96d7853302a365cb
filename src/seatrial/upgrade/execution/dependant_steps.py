"""The step that waits for dependants or repairs them, and the step that takes them back.

Each moves what can move under the CRDs of that moment, so it can stand at more than one place in a hop. Others may
write the old version until it is gone, so the last step of each way looks once more.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from seatrial.kube.helm_releases import DRIVERS
from seatrial.kube.resources import Resource
from seatrial.model.crd import Crd
from seatrial.model.document import Json, ObjectRef, split_api_version
from seatrial.model.findings import Severity
from seatrial.model.rules.storage import HELM_UNDER_WAY
from seatrial.model.stopped import stop_on
from seatrial.rewrite.objects import ObjectState
from seatrial.storage.dependants.stranded import Referrer, Stranded, StrandedSearch, at_served_version
from seatrial.upgrade.dependants import checks
from seatrial.upgrade.dependants.moves import Moves, backward_moves, forward_moves
from seatrial.upgrade.dependants.repairer import Repairer, RepairLog, StoredRelease, damaged_finding
from seatrial.upgrade.execution.hops import HopApply, HopRollback, HopRun
from seatrial.upgrade.execution.run import APPLY, ROLLBACK
from seatrial.upgrade.formats.dependants import DependantPolicy
from seatrial.upgrade.formats.object_log import WRITTEN_SECTION
from seatrial.upgrade.formats.plan import Action

# The journal has this event before the first write to a Helm release.
REPAIR = "repair"
# The sections of the object log whose names begin so note each object before its owner references are written.
REFERENCES = "references"


class _RecordedRepairs(RepairLog):
    """Notes names, versions and field managers. An annotation could hold the content of a Secret, so none is kept."""

    def __init__(self, hop: HopRun, phase: str) -> None:
        self._run, self._index, self._phase = hop.run, hop.index, phase
        self._forward, self._own = (f"{REFERENCES}-{one}-{hop.index + 1}" for one in (APPLY, phase))

    def before_release(self, release: StoredRelease) -> None:
        event = {"phase": self._phase, "hop": self._index + 1, "release": release.key, "driver": release.driver.plural}
        if not self._run.journal.find(REPAIR, **event):
            self._run.journal.add(REPAIR, **event)

    async def before_references(self, referrer: Referrer, state: ObjectState) -> None:
        log, metadata = self._run.object_log, state.metadata
        versions = {one["uid"]: one["apiVersion"] for one in metadata["ownerReferences"]}
        note = {
            "object": referrer.ref.to_json(),
            "plural": referrer.resource.plural,
            "versions": versions | (log.get(self._own, metadata["uid"]) or {}).get("versions", {}),
            "managedFields": state.managed_entries,
        }
        if referrer.resource.name in self._run.plan.crd_names:
            log.note(WRITTEN_SECTION, referrer.resource.name, metadata, {"key": referrer.key})
        await log.put(self._own, referrer.resource.name, metadata, note)

    def versions_before_repair(self, uid: str) -> Mapping[str, str]:
        return dict((self._run.object_log.get(self._forward, uid) or {}).get("versions", {}))

    def entries_before_write(self, uid: str) -> list[Json]:
        log = self._run.object_log
        return list((log.get(self._own, uid) or log.get(self._forward, uid) or {}).get("managedFields", []))

    def repaired_releases(self) -> list[StoredRelease]:
        drivers = {driver.plural: driver for driver in DRIVERS}
        events = self._run.journal.find(REPAIR, phase=APPLY, hop=self._index + 1)
        return [StoredRelease(drivers[one["driver"]], *one["release"].split("/")) for one in events]

    def repaired_referrers(self, live: Sequence[Crd]) -> list[Referrer]:
        referrers = []
        for note in self._run.object_log.items(self._forward):
            named = note["object"]
            resource = at_served_version(Resource(*split_api_version(named["apiVersion"]), note["plural"]), live)
            ref = ObjectRef(resource.api_version, named["kind"], named.get("namespace"), named["name"])
            referrers.append(Referrer(resource, ref))
        return referrers

    @property
    def has_repairs(self) -> bool:
        return bool(self.repaired_releases() or self._run.object_log.count(self._forward))


async def move_dependants(hop: HopApply) -> None:
    run = hop.run
    if not run.options.minds_dependants:
        return
    if run.plan.dependant_policy is DependantPolicy.WAIT:
        await checks.await_owners(run.client, run.plan, run.options.timeout, run.progress, hop.index)
        return
    await _repair(hop)


async def _repair(hop: HopApply) -> Stranded:
    run = hop.run
    moves = forward_moves(run.compiled, hop.plan.routes)
    moves = moves.possible_under(await checks.live_crds(run.client, moves))
    found = await checks.find_stranded(run.client, moves, run.progress)
    stop_on(checks.not_accepted(run.plan, map(damaged_finding, found.damaged)))
    repairer = _repairer(hop, moves, APPLY)
    await repairer.repair(found)
    stop_on(checks.not_accepted(run.plan, repairer.findings))
    return found


async def require_none_stranded(hop: HopApply) -> None:
    """A dependant that came during the run is repaired, or else stops it: the rollback serves its version again."""
    run = hop.run
    if not run.options.minds_dependants:
        return
    if run.plan.dependant_policy is DependantPolicy.REPAIR:
        found = await _repair(hop)
    else:
        check = checks.DependantCheck(run.plan)
        found = await check.find(run.client, run.progress, check.by_hop[hop.index])
        stop_on(check.refusals(found))
    # A place that the preflight could read may not answer now, and no later step looks there.
    known = {one["id"] for event in run.journal.find("run")[-1:] for one in event.get("findings", [])}
    known |= {one.id for one in run.warnings}
    run.warnings += [one for one in found.unverified if one.id not in known]


async def await_helm(hop: HopRollback) -> None:
    """Call it before a rollback's first write, so that it does not stop for Helm with the operator down."""
    if not hop.run.options.minds_dependants:
        return
    moves, releases = backward_moves(hop.run.compiled, hop.changed), _RecordedRepairs(hop, ROLLBACK).repaired_releases()
    if moves.by_type:
        search = StrandedSearch(hop.run.client, list(moves.crds.values()), moves.__contains__)
        releases += [StoredRelease.of(one.newest) for one in (await search.releases()).releases]
    for release in releases:
        await _repairer(hop, moves, ROLLBACK).await_helm(release)


async def are_due_back(hop: HopRollback) -> bool:
    """Whether anything can go back under the CRDs of this moment, and has not yet."""
    moves, log = await _possible_moves_back(hop), _RecordedRepairs(hop, ROLLBACK)
    if moves.restored.keys() - hop.types_back and log.has_repairs:
        return True
    due = Moves({one: move for one, move in moves.by_type.items() if one not in hop.types_back})
    hop.types_back |= due.by_type.keys()
    return (await checks.find_stranded(hop.run.client, due, hop.run.progress)).has_dependants


async def restore_dependants(hop: HopRollback) -> None:
    """Takes the repairs back, and moves whatever was written in a version that only the new release serves.

    It does so under every policy, since a rollback cannot wait for owners. Only a Helm that is at work stops it.
    """
    run, moves, log = hop.run, await _possible_moves_back(hop), _RecordedRepairs(hop, ROLLBACK)
    found = await checks.find_stranded(run.client, moves, run.progress)
    releases = [StoredRelease.of(one.newest) for one in found.releases]
    referrers = [*found.referrers, *found.half_repaired]
    if moves.restored.keys() - hop.types_back:
        releases += log.repaired_releases()
        referrers += log.repaired_referrers(await checks.live_crds(run.client, moves))
    repairer = _repairer(hop, moves, ROLLBACK)
    await repairer.repair_releases(list(dict.fromkeys(releases)))
    await repairer.repair_references(list({one.ref: one for one in referrers}.values()))
    stop_on(one for one in repairer.findings if one.rule == HELM_UNDER_WAY.name)
    hop.types_back |= moves.restored.keys() | moves.by_type.keys()

    fix = f"Remove the cause, and run `seatrial repair {' '.join(moves.crds)}`."
    left = [replace(one, fix=fix) for one in repairer.findings]
    left += [*map(damaged_finding, found.damaged), *found.unverified]
    known = {one.id for one in run.warnings}
    run.warnings += [replace(one, severity=Severity.WARNING) for one in left if one.id not in known]


async def _possible_moves_back(hop: HopRollback) -> Moves:
    if not hop.run.options.minds_dependants:
        return Moves()
    # A repair can come before any CRD is touched.
    restored = backward_moves(hop.run.compiled, hop.plan.routes).restored
    moves = replace(backward_moves(hop.run.compiled, hop.changed), restored=restored)
    return moves.possible_under(await checks.live_crds(hop.run.client, moves))


def _repairer(hop: HopRun, moves: Moves, phase: str) -> Repairer:
    run, log = hop.run, _RecordedRepairs(hop, phase)
    # The operator's step has the same name both ways.
    steps = [one for one in run.journal.events if (one.get("hop"), one.get("step")) == (hop.index + 1, Action.OPERATOR)]
    is_cut_short = bool(steps) and steps[-1]["event"] != "done"
    ours = {one.release_key for one in hop.plan.install_plans if one.by == "helm" and is_cut_short}
    return Repairer(run.client, moves, run.timeout, run.options.limits, run.progress, log, ours)
