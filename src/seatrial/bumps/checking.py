"""Checks each upgrade that a change holds, and makes one report of them."""

import os
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from seatrial.bumps.change import Change
from seatrial.bumps.pairing import Pair, rounds
from seatrial.check.check import CheckOptions, check
from seatrial.check.summary import NEVER_CHECKED, reading_order, rollback_summary, unrendered
from seatrial.model.crd import Delivery
from seatrial.model.document import Json, Location
from seatrial.model.findings import Coverage, Finding, Report
from seatrial.model.progress import Progress
from seatrial.model.release import Release
from seatrial.model.rules.crds import HELM_SKIPS_CRD
from seatrial.model.text import count
from seatrial.sources.objects import Found, Role
from seatrial.sources.spec import Source, SourceOptions

_OUT_OF_SIGHT = "CRDs that an operator installs when it starts"
_FLUX_FIX = "Set spec.upgrade.crds: CreateReplace in the HelmRelease, or apply the CRDs yourself first."


async def check_change(
    change: Change, resources: Sequence[Source], reading: SourceOptions, options: CheckOptions, progress: Progress
) -> Report:
    """With no `resources`, the objects are the repository's. No sandbox starts unless a CRD changed."""
    reports = []
    for pairs in rounds(change.pairs):
        objects = resources or (_objects(change, pairs) if _has_objects(change, pairs) else [])
        report = await check(*_releases(pairs), objects, reading, options, progress)
        # Only the objects that the user names are found at paths that start at the current folder.
        report.findings = [one if resources and one.object else _relocated(one, change) for one in report.findings]
        reports.append(report)
    kinds = {pair.old.kind for pair in change.pairs if pair.old}
    findings = [_relocated(one, change) for one in (*change.warnings, *unrendered(change.scan, kinds))]
    findings += (one for report in reports for one in report.findings)
    unique = {one.id: one for one in sorted(findings, key=reading_order, reverse=True)}
    extra, remarks = rollback_summary(findings) if reports else ({}, [])
    bumps = [bump | {"location": _typed(bump["location"], change).to_json()} for bump in change.bumps]
    return Report(
        sorted(unique.values(), key=reading_order),
        _coverage(change, reports, bool(resources)),
        extra | {"base": change.commit, "bumps": bumps},
        [*map(_in_words, bumps), *([] if reports else [_no_change(change)]), *remarks],
    )


def _releases(pairs: list[Pair]) -> tuple[Release, Release]:
    # Flux takes over a CRD that its release does not own yet, which plain Helm refuses to do.
    old = {
        pair.name: replace(pair.old, delivery=Delivery.UNKNOWN)
        if pair.old.delivery is Delivery.CRDS_FOLDER
        else pair.old
        for pair in pairs
        if pair.old
    }
    return Release("before", old), Release("after", {pair.name: pair.new for pair in pairs if pair.new}, is_chart=True)


def _has_objects(change: Change, pairs: list[Pair]) -> bool:
    """With no object of these API groups, the repository is not where they are kept, and a schema error stands."""
    groups = {pair.name.partition(".")[2] for pair in pairs}
    return any(document.data["apiVersion"].partition("/")[0] in groups for document in change.objects)


async def _objects(change: Change, pairs: list[Pair]) -> AsyncGenerator[Found, None]:
    by_kind = {(crd.group, crd.kind): crd for pair in pairs for crd in (pair.new, pair.old) if crd}
    for document in change.objects:
        if crd := by_kind.get((document.data["apiVersion"].partition("/")[0], document.data["kind"])):
            yield Found(document, crd, Role.MANIFEST)


def _coverage(change: Change, reports: list[Report], has_resources: bool) -> Coverage:
    parts = [report.coverage for report in reports]
    judged = {"changedFiles": change.files, "crds": len({pair.name for pair in change.pairs})}
    judged["objects"] = max((part.judged["objects"] for part in parts), default=0)
    passed_over = sum((Counter(part.passed_over) for part in parts), change.scan.passed_over)
    not_checked = ["objects that only a cluster holds"] if parts and not has_resources else []
    not_checked += [_OUT_OF_SIGHT, *(line for part in parts for line in part.not_checked), *NEVER_CHECKED]
    extra = parts[0].extra if parts else {}
    return Coverage(judged, dict(sorted(passed_over.items())), list(dict.fromkeys(not_checked)), extra)


def _relocated(finding: Finding, change: Change) -> Finding:
    fix = _FLUX_FIX if finding.rule == HELM_SKIPS_CRD.name else finding.fix
    return replace(finding, fix=fix, location=finding.location and _typed(finding.location, change))


def _typed(location: Location, change: Change) -> Location:
    return replace(location, file=os.path.relpath(change.top / location.file)) if location.file else location


def _in_words(bump: Json) -> str:
    old, new = bump.get("from"), bump.get("to")
    versions = f" from {old} to {new}" if old and new and old != new else ""
    effect = f"changes {count(len(bump['crds']), 'CRD')}" if bump["crds"] else "changes no CRD"
    if not bump["complete"]:
        effect = f"{effect}, and is not fully checked" if bump["crds"] else "is not fully checked"
    return f"{bump['name']}{versions} {effect}."


def _no_change(change: Change) -> str:
    return f"No CRD changed since {change.commit[:12]}{', in what could be rendered' * bool(change.warnings)}."
