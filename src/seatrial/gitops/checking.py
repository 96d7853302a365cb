"""Rehearses what a change to a repository does to each cluster, and makes the report."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from seatrial.check.report import operator_summary, release_summary, rollback_summary
from seatrial.gitops.batch import Batch
from seatrial.gitops.change import CHANGES, RepositoryChange
from seatrial.gitops.changed_files import NOT_DEPLOYED
from seatrial.gitops.comparison import NodePair
from seatrial.gitops.deployable import each_of
from seatrial.gitops.upgrades import Upgrade, batches, edit_upgrade
from seatrial.model.change_summary import Bump, ChangedFile, ChangeSummary, FileStatus
from seatrial.model.document import Json, Location, ObjectRef
from seatrial.model.findings import Coverage, Finding, Report
from seatrial.model.progress import Progress
from seatrial.model.source import ManifestSource, SourceForm, SourceOptions
from seatrial.model.text import join_names, pluralize
from seatrial.rehearsal.engine import RehearsalOptions, rehearse
from seatrial.rehearsal.results import NEVER_CHECKED, CheckResult, reading_order, total_checks
from seatrial.sources.release import with_cluster_version


async def check_change(
    change: RepositoryChange,
    resources: Sequence[ManifestSource],
    reading: SourceOptions,
    options: RehearsalOptions,
    progress: Progress,
) -> Report:
    """With no `resources`, the objects are the repository's. A sandbox starts only if something deployed differs."""
    if options.operators:
        repository = ManifestSource(SourceForm.PATH, "the repository", str(change.top))
        options = replace(options, operators=replace(options.operators, resources=resources, others=[repository]))
    upgrades, edits = distinct_upgrades(change, bool(resources))
    if upgrades or edits:
        reading = await with_cluster_version(resources, reading)
    findings = [_relocated(replace(one, clusters=change.named(one.clusters)), change) for one in change.findings]
    results, incomplete = [], dict.fromkeys(_open_pairs(change), "it could not be compared in full")
    # The change applies the objects that it edits, so they are checked whichever others the user names.
    planned = [Batch(change, one, resources) for one in batches(upgrades)]
    for batch in [*planned, *(Batch(change, one, (), only_edited=True) for one in batches(edits))]:
        results.append(batch.settled(await rehearse(batch.scenario(reading), options, progress)))
        # Only the objects that the user names are found at paths that start at the current folder.
        findings += (one if batch.is_users(one) else _relocated(one, change) for one in results[-1].findings)
        incomplete |= dict.fromkeys(batch.incomplete, "its upgrade could not be run in full")
        for subject, types in change.awaited.items():
            if types <= batch.types_seen:
                change.ledger.close(CHANGES, subject)
    still_open = change.ledger.findings()
    findings = _merged([*findings, *(_relocated(one, change) for one in still_open)])
    summary = _summary(change, incomplete, still_open)
    extra, remarks = _outcome(change, findings, results)
    return Report(
        findings,
        _coverage(change, results, bool(resources)),
        extra,
        [*_describe_bumps(summary.bumps), *dict.fromkeys(remarks), *_describe_files(summary.files)],
        title=_title(summary.bumps),
        change=summary,
    )


def distinct_upgrades(change: RepositoryChange, has_resources: bool) -> tuple[list[Upgrade], list[Upgrade]]:
    """Returns each distinct upgrade once, and then the edits that cannot share a sandbox with those."""
    upgrades: dict[Hashable, Upgrade] = {}
    edits: dict[Hashable, Upgrade] = {}
    for name, cluster in change.clusters.items():
        edited = {id(pair.new): pair for one in cluster.objects.deployed if (pair := one.edited_under)}
        own = [edit_upgrade(pair) for pair in edited.values() if has_resources or not pair.is_change]
        for upgrade, known in [*((one, upgrades) for one in cluster.upgrades), *((one, edits) for one in own)]:
            first = known.setdefault(upgrade.key, upgrade)
            first.sources += [source for source in upgrade.sources if source not in first.sources]
            if name not in first.clusters:
                first.clusters.append(name)
    if has_resources:
        return list(upgrades.values()), list(edits.values())
    return [*upgrades.values(), *edits.values()], []


def _open_pairs(change: RepositoryChange) -> list[NodePair]:
    return [pair for pair in change.inputs if change.ledger.is_open(CHANGES, pair)]


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """A finding that holds for several clusters is given once, in its gravest form."""
    alike: dict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=reading_order):
        alike[finding.id].append(finding)
    merged = []
    for first, *others in alike.values():
        clusters = {name for one in (first, *others) if one.severity is first.severity for name in one.clusters}
        merged.append(replace(first, clusters=tuple(sorted(clusters))))
    return merged


def _summary(change: RepositoryChange, incomplete: dict[NodePair, str], still_open: list[Finding]) -> ChangeSummary:
    places = {one.location for one in still_open}
    bumps: dict[Bump, set[str]] = defaultdict(set)
    for pair, bump in change.bumps.items():
        is_complete = pair not in incomplete and bump.location not in places
        shown = replace(
            bump, location=_from_current_folder(bump.location, change), is_complete=is_complete, clusters=()
        )
        bumps[shown].update(bump.clusters)
    reasons = {one.location.file: "part of it could not be checked" for one in still_open if one.location}
    for pair, reason in incomplete.items():
        # A file that does not parse is no reason to doubt the others of its overlay.
        for path in pair.node.rendering.faults or change.inputs[pair]:
            reasons[path] = (
                "it cannot be parsed" if pair.node.rendering.faults else f"{pair.node.name} has it, and {reason}"
            )
    files = []
    for file in change.files:
        if file.status is FileStatus.CHECKED and file.path in reasons:
            file = ChangedFile(file.path, FileStatus.UNVERIFIED, reasons[file.path])
        files.append(replace(file, path=os.path.relpath(change.top / file.path)))
    merged = tuple(replace(bump, clusters=tuple(sorted(clusters))) for bump, clusters in bumps.items())
    return ChangeSummary(change.commit, merged, change.named(change.clusters), tuple(files))


def _outcome(change: RepositoryChange, findings: list[Finding], results: list[CheckResult]) -> tuple[Json, list[str]]:
    is_complete = not change.ledger.count(CHANGES).unverified
    releases = [release for result in results for release in result.releases]
    extra, remarks = release_summary(releases)
    operator, said = operator_summary(results)
    extra, remarks = extra | operator, remarks + said
    has_crds = any(cluster.pairs for cluster in change.clusters.values())
    if not has_crds and not change.bumps:
        extent = "" if is_complete else ", in what could be rendered"
        remarks.append(f"No CRD changed since {change.commit[:12]}{extent}.")
    if has_crds or releases:
        rollback, more = rollback_summary(findings, is_complete, releases)
        extra, remarks = extra | rollback, remarks + more
    return extra, remarks


def _coverage(change: RepositoryChange, results: list[CheckResult], has_resources: bool) -> Coverage:
    clusters = change.clusters.values()
    crds = {pair.name for cluster in clusters for pair in cluster.pairs}
    checked = {
        "changedFiles": len(change.files),
        "crds": len(crds),
        "objects": sum(one.objects or 0 for one in results),
    }
    skipped = sum((result.skipped for result in results), Counter[str]())
    not_checked = ["objects that only a cluster holds"] if crds and not has_resources else []
    if without_crd := {ObjectRef.of(one.data) for cluster in clusters for one in cluster.objects.without_crd}:
        not_checked.append(f"{pluralize(len(without_crd), 'edited object')} whose CRD is not in the repository")
    not_checked += change.not_checked
    not_checked += [line for result in results for line in result.not_checked] if results else NEVER_CHECKED
    checks = total_checks([change.ledger.counts(), *(result.checks for result in results)])
    extra = {"kubernetes": results[0].kubernetes} if results else {}
    return Coverage(checked, dict(sorted(skipped.items())), list(dict.fromkeys(not_checked)), extra, checks)


def _relocated(finding: Finding, change: RepositoryChange) -> Finding:
    return replace(finding, location=finding.location and _from_current_folder(finding.location, change))


def _from_current_folder(location: Location, change: RepositoryChange) -> Location:
    return replace(location, file=os.path.relpath(change.top / location.file)) if location.file else location


def _title(bumps: Sequence[Bump]) -> str:
    subjects = []
    for bump in bumps:
        groups = join_names(sorted({name.partition(".")[2] for name in bump.crds}), 2)
        subjects += [str(one) for one in bump.versions] or [f"the CRDs of {groups}" if groups else bump.name]
    return join_names(dict.fromkeys(subjects), 3)


def _describe_bumps(bumps: Sequence[Bump]) -> Iterator[str]:
    """Releases that make the same move share one line."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for bump in bumps:
        versions = f" from {bump.old} to {bump.new}" if bump.old and bump.new and bump.old != bump.new else ""
        if ", " in bump.old and bump.versions:
            # An overlay can pin dozens of things, of which one has moved.
            versions = f" ({join_names(map(str, bump.versions), 3)})"
        clusters = f" in {join_names(bump.clusters, 3)}" if bump.clusters else ""
        effect = f"changes {pluralize(len(bump.crds), 'CRD')}" if bump.crds else "changes no CRD"
        if not bump.is_complete:
            effect = f"{effect}, and is not fully checked" if bump.crds else "is not fully checked"
        alike[versions + clusters, effect].append(bump.name)
    for (versions, effect), names in alike.items():
        yield f"{each_of(names)}{versions} {effect}."


def _describe_files(files: Sequence[ChangedFile]) -> Iterator[str]:
    """It says nothing if every file was checked."""
    counts = Counter(file.status for file in files)
    if counts.keys() - {FileStatus.CHECKED}:
        yield f"Changed files: {', '.join(f'{counts[status]} {status}' for status in FileStatus if counts[status])}."
    if undeployed := [file.path for file in files if file.reason == NOT_DEPLOYED]:
        yield f"Nothing deploys {join_names(undeployed, 3)}."
