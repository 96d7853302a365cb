"""The pull-request check: rehearses each upgrade that a change holds, and makes one report of them."""

import os
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, replace

from seatrial.check.report import rollback_summary
from seatrial.gitops.change import CHANGES, RepositoryChange
from seatrial.gitops.crd_pairs import CrdPair, sandbox_batches
from seatrial.gitops.deployable import each_of
from seatrial.gitops.lookup import Key
from seatrial.model.change_summary import Bump, ChangeSummary
from seatrial.model.crd import Crd, CrdDelivery
from seatrial.model.document import Location, group_and_kind
from seatrial.model.findings import Coverage, Finding, Report
from seatrial.model.progress import Progress
from seatrial.model.release import Release, SourceSummary
from seatrial.model.rules.crds import HELM_SKIPS_CRD
from seatrial.model.source import ManifestSource, SourceOptions
from seatrial.model.text import join_names, pluralize
from seatrial.rehearsal.engine import RehearsalOptions, rehearse
from seatrial.rehearsal.results import NEVER_CHECKED, CheckResult, reading_order, total_checks
from seatrial.rehearsal.scenario import ClusterState, ReleaseChange, Scenario
from seatrial.sources.objects import ObjectRole, SourceObject
from seatrial.sources.release import with_cluster_version
from seatrial.validation.findings import SCHEMA_CHANGES

_OUT_OF_SIGHT = "CRDs that an operator installs when it starts"
_FLUX_FIX = "Set spec.upgrade.crds: CreateReplace in the HelmRelease, or apply the CRDs yourself first."


async def check_change(
    change: RepositoryChange,
    resources: Sequence[ManifestSource],
    reading: SourceOptions,
    options: RehearsalOptions,
    progress: Progress,
) -> Report:
    """With no `resources`, the objects are the repository's. A sandbox starts only for a CRD or an edited object."""
    results = []
    if change.pairs or change.objects.edited:
        reading = await with_cluster_version(resources, reading)
    findings = [_relocated(one, change) for one in change.ledger.findings()]
    for pairs in sandbox_batches(change.pairs):
        results.append(await rehearse(_scenario(change, pairs, resources, reading), options, progress))
        # Only the objects that the user names are found at paths that start at the current folder.
        findings += (one if resources and one.object else _relocated(one, change) for one in results[-1].findings)
    # The change applies the objects that it edits, so they are checked whichever others the user names.
    for pairs in sandbox_batches([pair for pair in change.objects.edited.values() if resources or not pair.is_change]):
        results.append(await _rehearse_edits(change, pairs, reading, options, progress))
        findings += (_relocated(one, change) for one in results[-1].findings)
    unique = {one.id: one for one in sorted(findings, key=reading_order, reverse=True)}
    is_complete = not change.ledger.count(CHANGES).unverified
    if change.pairs:
        extra, remarks = rollback_summary(findings, is_complete)
    else:
        extent = "" if is_complete else ", in what could be rendered"
        extra, remarks = {}, [f"No CRD changed since {change.commit[:12]}{extent}."]
    bumps = [replace(bump, location=_from_current_folder(bump.location, change)) for bump in change.bumps]
    return Report(
        sorted(unique.values(), key=reading_order),
        _coverage(change, results, bool(resources)),
        extra,
        [*_describe_bumps(change.bumps), *remarks],
        title=_title(change.bumps),
        change=ChangeSummary(change.commit, tuple(bumps)),
    )


async def _rehearse_edits(
    change: RepositoryChange,
    pairs: list[CrdPair],
    reading: SourceOptions,
    options: RehearsalOptions,
    progress: Progress,
) -> CheckResult:
    """Leaves out the schema changes, whose hits are counted among all the objects."""
    scenario = _scenario(change, pairs, (), reading)
    objects = _RepositoryObjects(change, pairs, only_edited=True)
    state = replace(scenario.state, objects=objects, summary=SourceSummary())
    result = await rehearse(replace(scenario, state=state), options, progress)
    checks = {check: count for check, count in result.checks.items() if check != SCHEMA_CHANGES}
    return replace(result, findings=[one for one in result.findings if one.object or not one.crd], checks=checks)


def _scenario(
    change: RepositoryChange, pairs: list[CrdPair], resources: Sequence[ManifestSource], reading: SourceOptions
) -> Scenario:
    """No two of `pairs` are about the same CRD."""
    installed = {pair.name: _as_installed(pair.old) for pair in pairs if pair.old}
    changes: dict[Key, ReleaseChange] = {}
    for pair in pairs:
        own = changes.setdefault(pair.key, ReleaseChange(Release("before", {}), Release("after", {}, is_chart=True)))
        if pair.old:
            own.old.crds[pair.name] = installed[pair.name]
        if pair.new:
            own.new.crds[pair.name] = pair.new
    state = ClusterState.from_sources(installed, resources, reading)
    if not resources:
        state.summary.unrendered.extend(change.objects.summary.unrendered)
        if _has_objects(change, pairs):
            state = replace(state, objects=_RepositoryObjects(change, pairs))
    return Scenario(state, list(changes.values()))


def _as_installed(crd: Crd) -> Crd:
    """Flux takes over a CRD that its release does not own yet, which plain Helm refuses to do."""
    return replace(crd, delivery=CrdDelivery.UNKNOWN) if crd.delivery is CrdDelivery.CRDS_FOLDER else crd


def _has_objects(change: RepositoryChange, pairs: list[CrdPair]) -> bool:
    """With no sign of an object of these CRDs, the repository is not where they are kept, and a schema error stands."""
    groups = {pair.name.partition(".")[2] for pair in pairs}
    kinds = {pair.old.kind for pair in pairs if pair.old}
    is_seen = any(group_and_kind(one.data)[0] in groups for one in change.objects.documents)
    return is_seen or any(part.is_any_kind or part.kinds & kinds for part in change.objects.summary.unrendered)


@dataclass(frozen=True)
class _RepositoryObjects:
    change: RepositoryChange
    pairs: list[CrdPair]
    only_edited: bool = False

    async def stream(self, scenario: Scenario) -> AsyncGenerator[SourceObject, None]:
        by_kind = {(crd.group, crd.kind): (crd, pair) for pair in self.pairs for crd in (pair.new, pair.old) if crd}
        for index, document in enumerate(self.change.objects.documents):
            found = by_kind.get(group_and_kind(document.data))
            if found is None:
                continue
            crd, pair = found
            own = self.change.objects.edited.get(index)
            if own and own.content == pair.content:
                yield SourceObject(document, crd, ObjectRole.EDITED)
            elif not self.only_edited:
                yield SourceObject(document, crd, ObjectRole.MANIFEST)


def _coverage(change: RepositoryChange, results: list[CheckResult], has_resources: bool) -> Coverage:
    checked = {
        "changedFiles": change.files,
        "crds": len({pair.name for pair in change.pairs}),
        "objects": max((result.objects or 0 for result in results), default=0),
    }
    in_repository = change.objects.summary.skipped if change.pairs and not has_resources else Counter[str]()
    skipped = sum((result.skipped for result in results), in_repository)
    not_checked = ["objects that only a cluster holds"] if change.pairs and not has_resources else []
    if change.objects.without_crd:
        edited = pluralize(change.objects.without_crd, "edited object")
        not_checked.append(f"{edited} whose CRD is not in the repository")
    not_checked += [_OUT_OF_SIGHT, *(line for result in results for line in result.not_checked), *NEVER_CHECKED]
    checks = total_checks([change.ledger.counts(), *(result.checks for result in results)])
    extra = {"kubernetes": results[0].kubernetes} if results else {}
    return Coverage(checked, dict(sorted(skipped.items())), list(dict.fromkeys(not_checked)), extra, checks)


def _relocated(finding: Finding, change: RepositoryChange) -> Finding:
    fix = _FLUX_FIX if finding.rule == HELM_SKIPS_CRD.name else finding.fix
    return replace(finding, fix=fix, location=finding.location and _from_current_folder(finding.location, change))


def _from_current_folder(location: Location, change: RepositoryChange) -> Location:
    return replace(location, file=os.path.relpath(change.top / location.file)) if location.file else location


def _title(bumps: list[Bump]) -> str:
    subjects = []
    for bump in bumps:
        groups = join_names(sorted({name.partition(".")[2] for name in bump.crds}), 2)
        subjects += [str(one) for one in bump.versions] or [f"the CRDs of {groups}" if groups else bump.name]
    return join_names(dict.fromkeys(subjects), 3)


def _describe_bumps(bumps: list[Bump]) -> Iterator[str]:
    """Releases that make the same move share one line."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for bump in bumps:
        versions = f" from {bump.old} to {bump.new}" if bump.old and bump.new and bump.old != bump.new else ""
        effect = f"changes {pluralize(len(bump.crds), 'CRD')}" if bump.crds else "changes no CRD"
        if not bump.is_complete:
            effect = f"{effect}, and is not fully checked" if bump.crds else "is not fully checked"
        alike[versions, effect].append(bump.name)
    for (versions, effect), names in alike.items():
        yield f"{each_of(names)}{versions} {effect}."
