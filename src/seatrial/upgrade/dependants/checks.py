"""What `plan` and `apply` make of the dependants that a cluster has now. It only reads the cluster."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from seatrial.conversion.rules import ObjectType
from seatrial.kube.client import METADATA_ONLY, Client
from seatrial.kube.resources import Resource
from seatrial.kube.waiting import WaitTimeoutError, wait_until
from seatrial.model.crd import Crd
from seatrial.model.document import ObjectRef, split_api_version, split_key
from seatrial.model.findings import Finding, Severity
from seatrial.model.ledger import Ledger
from seatrial.model.progress import Progress
from seatrial.model.rules.storage import IN_HELM_RELEASE, IN_OWNER_REFERENCE
from seatrial.model.settings import Exemption
from seatrial.model.stopped import stop_on
from seatrial.model.text import join_names
from seatrial.rewrite.crds import read_crd
from seatrial.storage.dependants.stranded import HelmDependant, Stranded, StrandedSearch
from seatrial.upgrade.compiled_plan import CompiledPlan
from seatrial.upgrade.dependants.moves import Moves, UnconvertibleError, forward_moves, live_key
from seatrial.upgrade.dependants.repairer import (
    damaged_finding,
    unconvertible_finding,
    under_way_finding,
)
from seatrial.upgrade.formats.dependants import Dependant, DependantPolicy
from seatrial.upgrade.formats.plan import ActiveCrd, Hop, Plan
from seatrial.upgrade.planning.signers import ObjectOwners
from seatrial.upgrade.rights import missing_rights_to_repair

# A ledger knows the search by this name.
DEPENDANTS = "dependants"
# Where the plan has no window, the owners get this many seconds.
_LONGEST_WAIT = 30 * 60
# Each look lists every resource of the cluster.
_WAIT_INTERVAL = 10
_REPAIR = "set spec.dependants: repair"


class DependantCheck:
    """Judges dependants by a plan's policy."""

    def __init__(self, plan: Plan, policy: DependantPolicy | None = None) -> None:
        self.plan, self.policy = plan, policy or plan.dependant_policy
        compiled = CompiledPlan(plan)
        self.by_hop = [forward_moves(compiled, hop.routes) for hop in plan.hops]
        self.moves = Moves({one: move for moves in reversed(self.by_hop) for one, move in moves.by_type.items()})
        self._owners = {
            (crd, key): share.owner for share in plan.shares for crd, keys in share.objects.items() for key in keys
        }

    async def find(self, client: Client, progress: Progress, moves: Moves | None = None) -> Stranded:
        """Also looks up who owns each object that is newer than the plan."""
        moves = self.moves if moves is None else moves
        found = await find_stranded(client, moves, progress)
        unknown = {(self._crd_of(one).name, key) for _, _, one, key in self._named(found)} - self._owners.keys()
        if unknown:
            known = await ObjectOwners.read(client, self.plan.owners)
            for crd in await live_crds(client, moves):
                for key in (key for name, key in unknown if name == crd.name):
                    path = Resource.of(crd, crd.reading_version).path(*split_key(key))
                    reply = await client.request("GET", path, accept=METADATA_ONLY)
                    if owner := known.of(reply.body) if reply.ok else None:
                        self._owners[crd.name, key] = owner
        return found

    def dependants(self, found: Stranded) -> list[Dependant]:
        """Each belongs to the owner of the object that it holds or names."""
        owners, ours, dependants = self.plan.owners, own_releases(self.plan.hops), {}
        for release, ref, object_type, key in self._named(found):
            crd, version = self._crd_of(object_type).name, split_api_version(object_type.api_version)[1]
            owner = self._owners.get((crd, key)) or owners.resources.default or owners.crds
            owner = owners.operator if release in ours else owner
            dependant = Dependant(release=release, object=ref, crd=crd, version=version, owner=owner)
            dependants[release, ref, object_type, owner] = dependant
        return list(dependants.values())

    def _named(self, found: Stranded) -> Iterator[tuple[str | None, ObjectRef | None, ObjectType, str]]:
        """Yields a release or a referrer, with the type and the key of each object that it holds or names."""
        for release in found.releases:
            for data in release.objects:
                object_type = ObjectType.of(data)
                yield release.key, None, object_type, live_key(data, self._crd_of(object_type), release.namespace)
        for referrer in found.referrers:
            for reference in referrer.references:
                object_type, namespace = ObjectType.of(reference), referrer.ref.namespace or ""
                key = live_key({"metadata": reference}, self._crd_of(object_type), namespace)
                yield None, referrer.ref, object_type, key

    def findings(self, found: Stranded) -> list[Finding]:
        """Returns what the policy has against them, before the run begins."""
        findings = list(map(damaged_finding, found.damaged))
        if self.policy is DependantPolicy.REPAIR:
            return findings + [one for release in found.releases for one in self._obstacles_to_repair(release)]
        return findings + [self._before_run(one) for one in self.dependants(found)]

    def refusals(self, found: Stranded) -> list[Finding]:
        """Returns an error for each, unless the signers have accepted it."""
        findings = [*map(damaged_finding, found.damaged), *map(self._refusal, self.dependants(found))]
        return not_accepted(self.plan, findings)

    def to_repair(self, found: Stranded) -> Stranded:
        if self.policy is not DependantPolicy.REPAIR:
            return Stranded()
        return Stranded([one for one in found.releases if not any(self._obstacles_to_repair(one))], found.referrers)

    def _obstacles_to_repair(self, release: HelmDependant) -> Iterator[Finding]:
        objects = release.objects
        try:
            for moves in self.by_hop:
                objects = moves.objects(objects, release.namespace)
        except UnconvertibleError as error:
            yield unconvertible_finding(release.key, error)

    def _before_run(self, dependant: Dependant) -> Finding:
        refusal = self._refusal(dependant)
        if self.policy is DependantPolicy.WAIT and self._can_owner_move(dependant):
            return replace(refusal, severity=Severity.WARNING, fix="Have its owner move it: `apply` waits for that.")
        return refusal

    def _refusal(self, dependant: Dependant) -> Finding:
        goal, gone = self._move_of(dependant)[1], f"{dependant.version}, which the upgrade stops serving"
        if dependant.release in own_releases(self.plan.hops):
            fix = f"It is part of this upgrade, so {_REPAIR}."
        elif not self._can_owner_move(dependant):
            fix = f"No CRD of the plan serves both {dependant.version} and {goal}, so {_REPAIR}."
        elif self._is_served_today(dependant):
            fix = f"Have its owner move it to {goal} first, or {_REPAIR}."
        else:
            fix = f"{goal} is not served until the upgrade runs, so {_REPAIR}, or wait."
        if dependant.object:
            rule = IN_OWNER_REFERENCE
            message = f"It belongs to {dependant.owner}, and has an owner reference at {gone}."
        else:
            rule = IN_HELM_RELEASE
            message = f"The Helm release {dependant.release} belongs to {dependant.owner}, and holds {gone}."
            message += " Its next `helm upgrade` would fail."
        return rule.finding(
            message,
            fix=fix,
            severity=Severity.ERROR,
            crd=dependant.crd,
            version=dependant.version,
            object=dependant.object,
            variant=f"{dependant.release or ''} {dependant.owner}",
            extra={"dependant": dependant.release or str(dependant.object), "belongsTo": dependant.owner},
        )

    def _can_owner_move(self, dependant: Dependant) -> bool:
        """That takes a time at which both versions are served."""
        hop, goal = self._move_of(dependant)
        route = next(one for one in hop.routes if one.crd == dependant.crd)
        has_both = route.active_crd is ActiveCrd.BRIDGE or goal in self.plan.crd(route.old).served_versions
        return has_both and dependant.release not in own_releases(self.plan.hops)

    def _is_served_today(self, dependant: Dependant) -> bool:
        today = [self.plan.crd(one.old) for one in self.plan.hops[0].routes if one.old and one.crd == dependant.crd]
        return any(self._move_of(dependant)[1] in crd.served_versions for crd in today)

    def _move_of(self, dependant: Dependant) -> tuple[Hop, str]:
        """Returns the hop that stops serving its version, and the version that it moves to."""
        crd = self.moves.crds[dependant.crd]
        object_type = ObjectType(f"{crd.group}/{dependant.version}", crd.kind)
        hop, moves = next(pair for pair in zip(self.plan.hops, self.by_hop, strict=True) if object_type in pair[1])
        return hop, moves.by_type[object_type].goal.version

    def _crd_of(self, object_type: ObjectType) -> Crd:
        return self.moves.by_type[object_type].goal.crd


async def live_crds(client: Client, moves: Moves) -> list[Crd]:
    return [crd for name in moves.crds if (crd := await read_crd(client, name))]


async def find_stranded(client: Client, moves: Moves, progress: Progress) -> Stranded:
    if not moves.by_type:
        return Stranded()
    return await StrandedSearch(client, await live_crds(client, moves), moves.__contains__).run(progress)


def note_search(ledger: Ledger, moves: Moves, found: Stranded) -> None:
    """Each place that could not be read stays open, and each CRD is checked only if there is none."""
    for finding in found.unverified:
        ledger.open(DEPENDANTS, finding.variant, finding)
    for name in () if found.unverified else moves.crds:
        ledger.open(DEPENDANTS, name, IN_HELM_RELEASE.finding("Its dependants were not looked for.", crd=name))
        ledger.close(DEPENDANTS, name)


async def check_dependants(client: Client, plan: Plan, ledger: Ledger, progress: Progress) -> list[Finding]:
    """Returns what `apply` has against the dependants, and what is unverified."""
    check = DependantCheck(plan)
    found = await check.find(client, progress)
    note_search(ledger, check.moves, found)
    findings = check.findings(found)
    if check.policy is DependantPolicy.REPAIR:
        busy = [one.newest for one in found.releases if one.newest.is_under_way]
        findings += [under_way_finding(one.key, one.status) for one in busy]
        findings += await missing_rights_to_repair(client, found)
    return not_accepted(plan, findings) + [replace(one, unverified=True) for one in found.unverified]


async def await_owners(client: Client, plan: Plan, timeout: float | None, progress: Progress, hop: int = 0) -> None:
    """If the policy is to wait, it waits for each dependant of the hop that can move under today's CRDs.

    Raises UpgradeStoppedError after `timeout`, or else at the end of the plan's window.
    """
    if plan.dependant_policy is not DependantPolicy.WAIT:
        return
    check = DependantCheck(plan)
    moves = check.by_hop[hop].possible_under(await live_crds(client, check.by_hop[hop]))
    left: list[Finding] = []

    async def have_moved() -> bool:
        before, found = [one.id for one in left], await check.find(client, Progress(), moves)
        stop_on(not_accepted(plan, map(damaged_finding, found.damaged)))
        left[:] = check.refusals(found)
        if left and [one.id for one in left] != before:
            names = join_names(f"{one} ({one.owner})" for one in check.dependants(found))
            progress.note(f"Waiting for the owners to move these to a version that stays: {names}.")
        return not left

    if timeout is None:
        timeout = (plan.window.end - datetime.now(UTC)).total_seconds() if plan.window else _LONGEST_WAIT
    try:
        await wait_until(have_moved, "the owners of the dependants", timeout, _WAIT_INTERVAL)
    except WaitTimeoutError:
        fix = f"The wait for its owner has ended. Have them move it, and apply again. Or {_REPAIR}."
        stop_on(replace(one, fix=fix) for one in left)


def not_accepted(plan: Plan, findings: Iterable[Finding]) -> list[Finding]:
    """Leaves out what an exception of the plan covers, or its settings have lowered."""
    exceptions = [
        Exemption.model_validate({key: value for key, value in one.items() if key not in ("status", "findings")})
        for one in plan.exceptions
    ]
    return [
        finding
        for finding in findings
        if plan.severities.get(finding.rule, Severity.ERROR) == Severity.ERROR
        and not any(exception.covers(finding) for exception in exceptions)
    ]


def own_releases(hops: Sequence[Hop]) -> set[str]:
    """Returns the Helm releases that the upgrade itself replaces."""
    return {one.release_key for hop in hops for one in hop.install_plans if one.installed}
