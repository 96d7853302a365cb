"""`repair`: moves the Helm releases and owner references of some CRDs off their old versions, without a plan."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from seatrial.conversion.rules import ObjectType, Rules
from seatrial.kube.admission import read_admission
from seatrial.kube.client import Client
from seatrial.model.crd import Crd
from seatrial.model.document import Json, split_api_version
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Coverage, Finding, Gate, Report
from seatrial.model.ledger import Ledger
from seatrial.model.managed_fields import version_of
from seatrial.model.progress import Progress
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.model.text import join_names, pluralize
from seatrial.programs.scratch import private_folder
from seatrial.rewrite.crds import old_versions
from seatrial.rewrite.limiter import Limits
from seatrial.rewrite.objects import ObjectEditor
from seatrial.rewrite.resources import resolve_crds
from seatrial.storage.dependants.stranded import Stranded, StrandedSearch
from seatrial.upgrade.dependants.checks import note_search
from seatrial.upgrade.dependants.moves import Moves, UnconvertibleError, move_within
from seatrial.upgrade.dependants.repairer import (
    Repairer,
    damaged_finding,
    unconvertible_finding,
    under_way_finding,
)
from seatrial.upgrade.objects.migrate import MigrateTransform
from seatrial.upgrade.objects.passes import Passes
from seatrial.upgrade.rights import missing_rights_to_repair


@dataclass(frozen=True)
class RepairOptions:
    crds: Sequence[str]
    # It gets what is about to be written, and raises unless a person agrees.
    confirm: Callable[[str], Awaitable[None]]
    rules: Rules = field(default_factory=lambda: Rules([]))
    # By default, dependants leave every old version for the storage version.
    sources: Collection[str] = ()
    goal: str | None = None
    namespace: str | None = None
    dry_run: bool = False
    # Helm may be at work on a release for this many seconds.
    timeout: float = 120
    limits: Limits = field(default_factory=Limits)


async def repair(client: Client, options: RepairOptions, progress: Progress) -> Report:
    crds = await resolve_crds(client, options.crds)
    goals = {crd.name: _goal_of(crd, options) for crd in crds}
    by_kind = {(crd.group, crd.kind): crd for crd in crds}

    def crd_of(object_type: ObjectType) -> Crd | None:
        return by_kind.get((split_api_version(object_type.api_version)[0], object_type.kind))

    def is_old(object_type: ObjectType) -> bool:
        crd, version = crd_of(object_type), split_api_version(object_type.api_version)[1]
        if crd is None or version == goals[crd.name]:
            return False
        if options.sources:
            return version in options.sources
        return version not in crd.served_versions or version in old_versions(crd)

    found = await StrandedSearch(client, crds, is_old, options.namespace).run(progress)
    moves = Moves(
        {one: move_within(crd, one, goals[crd.name], options.rules) for one in _types(found) if (crd := crd_of(one))},
        {ObjectType(f"{crd.group}/{goals[crd.name]}", crd.kind): crd for crd in crds},
    )
    ledger, findings = Ledger(), list(map(damaged_finding, found.damaged))
    note_search(ledger, moves, found)
    releases, objects = [one.key for one in found.releases], [one.ref for one in found.referrers]
    if options.dry_run:
        findings += [*_obstacles(found, moves), *await missing_rights_to_repair(client, found)]
    else:
        if found.has_dependants:
            await options.confirm(f"Repair {_counted(len(releases), len(objects))} in cluster {client.target.name}?")
        repairer = Repairer(client, moves, options.timeout, options.limits, progress)
        await repairer.repair(found)
        findings += repairer.findings
        releases, objects = sorted(repairer.releases), list(dict.fromkeys(one.ref for one in repairer.referrers))
        for crd in crds:
            findings += await _update_field_managers(client, crd, options, progress)

    report = Report(findings + ledger.findings(), Coverage(checks=ledger.counts()))
    report.coverage.not_checked = ["Helm releases that are kept in SQL"]
    report.title = f"{join_names(goals)} in cluster {client.target.name}"
    report.extra = {"dryRun": options.dry_run, "releases": releases, "objects": [one.to_json() for one in objects]}
    report.outcome = _outcome(report.fails(Gate.ERROR), options.dry_run, bool(releases or objects))
    verb, goal = "Would move" if options.dry_run else "Moved", join_names(dict.fromkeys(goals.values()))
    if releases:
        report.remarks.append(f"{verb} Helm's records to {goal}: {join_names(releases, 10)}.")
        report.remarks.append(f"The charts of these releases must use {goal} too.")
    if objects:
        report.remarks.append(f"{verb} owner references to {goal}: {join_names(map(str, objects), 10)}.")
    if options.dry_run:
        report.remarks.append("This was a dry run: nothing was written.")
    return report


def _goal_of(crd: Crd, options: RepairOptions) -> str:
    goal = options.goal or crd.reading_version
    if goal not in crd.served_versions:
        served = join_names(crd.served_versions) or "no version"
        raise SeatrialError(f"{crd.name} does not serve {goal}; it serves {served}")
    if goal in options.sources:
        raise SeatrialError(f"{goal} is the version that dependants would move to; name another with --to")
    return goal


def _types(found: Stranded) -> set[ObjectType]:
    named = [*(one.objects for one in found.releases), *(one.references for one in found.referrers)]
    return {ObjectType.of(data) for several in named for data in several}


def _obstacles(found: Stranded, moves: Moves) -> Iterator[Finding]:
    for release in found.releases:
        if release.newest.is_under_way:
            yield under_way_finding(release.key, release.newest.status)
        try:
            moves.objects(release.objects, release.namespace)
        except UnconvertibleError as error:
            yield unconvertible_finding(release.key, error)


def _counted(releases: int, objects: int) -> str:
    return f"{pluralize(releases, 'Helm release')} and the owner references of {pluralize(objects, 'object')}"


def _outcome(has_failed: bool, is_dry_run: bool, has_work: bool) -> str:
    if has_failed:
        return "partly repaired" if has_work and not is_dry_run else "refused"
    if not has_work:
        return "nothing to repair"
    return "can be repaired" if is_dry_run else "repaired"


class _StoreAgain:
    def __init__(self, migrate: MigrateTransform) -> None:
        self.crd, self.listed_versions, self._migrate = migrate.crd, migrate.migrator.listed_versions, migrate

    async def __call__(self, editor: ObjectEditor) -> bool:
        return await self._migrate.store(editor)


async def _update_field_managers(client: Client, crd: Crd, options: RepairOptions, progress: Progress) -> list[Finding]:
    """Helm 4 applies on the server, which fails while a field manager of the object names a removed version."""

    def is_due(metadata: Json) -> bool:
        is_in_scope = options.namespace in (None, metadata.get("namespace"))
        return is_in_scope and any(version_of(one) not in crd.versions for one in metadata.get("managedFields") or ())

    with private_folder() as folder:
        migrate = MigrateTransform(client, crd, await read_admission(client), set(), folder, allows_loss=False)
        migrate.migrator.settled = True
        try:
            passes = Passes(client, _StoreAgain(migrate), options.limits, progress)
            await passes.run(is_due, are_few=True, is_last=True, goes_on=True)
        except UpgradeStoppedError as error:
            return [replace(one, fix=f"Run `seatrial migrate {crd.name}`.") for one in error.findings]
    return []
