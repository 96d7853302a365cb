"""The report of `diff` and `check`: its title, its coverage, and what it says about the rollback."""

import re
from collections.abc import Sequence

from seatrial.model.crd import KIND
from seatrial.model.document import Json, ObjectRef
from seatrial.model.findings import Coverage, Finding, Report, Severity
from seatrial.model.paths import value_at
from seatrial.model.release import Release
from seatrial.model.rules.crds import HELM_DELETES_CRD, ROLLBACK_BLOCKED
from seatrial.model.rules.objects import LOSES_FIELD
from seatrial.model.rules.operators import DELETES_OBJECT, ROLLBACK_FAILS
from seatrial.model.rules.releases import DELETES_DATA
from seatrial.model.text import join_names, pluralize
from seatrial.rehearsal.results import CRDS, CheckResult, OperatorResult, ReleaseResult

_ERASING = (LOSES_FIELD.name, HELM_DELETES_CRD.name, DELETES_DATA.name)
_MOST_NAMED = 2


def report_of(old: Release, new: Release, result: CheckResult) -> Report:
    crds = result.checks[CRDS]
    coverage = Coverage(
        {"crds": crds.checked}, dict(sorted(result.skipped.items())), result.not_checked, checks=result.checks
    )
    if result.objects is not None:
        coverage.judged["objects"] = result.objects
        coverage.extra["kubernetes"] = result.kubernetes
    extra, remarks = release_summary(result.releases)
    operator, said = operator_summary([result])
    rollback, remark = rollback_summary(result.findings, not crds.unverified, result.releases)
    return Report(
        result.findings, coverage, extra | operator | rollback, remarks + said + remark, title=_title(old, new)
    )


def operator_summary(results: Sequence[CheckResult]) -> tuple[Json, list[str]]:
    """Returns a report's `extra` and its `remarks` on what the operators did, if any was run."""
    runs = [result.operator for result in results if result.operator]
    if not runs:
        return {}, []
    outcomes = {run.rolls_back for run in runs}
    total = OperatorResult(
        reconciled=sum(run.reconciled for run in runs),
        restarts=sum(run.restarts for run in runs),
        rollback_restarts=sum(run.rollback_restarts for run in runs),
        rolls_back=next(one for one in (False, None, True) if one in outcomes),
        is_complete=all(run.is_complete for run in runs),
        not_checked=[],
    )
    parts = [f"run on {pluralize(total.reconciled, 'object')}" if total.reconciled else "run, but on no object"]
    if total.restarts:
        parts.append(pluralize(total.restarts, "workload restarts", "workloads restart"))
    elif total.reconciled and total.is_complete:
        parts.append("no workload restarts")
    rollback = {True: "works again", False: "fails", None: "is not verified"}[total.rolls_back]
    if total.rollback_restarts:
        rollback += f", and restarts {pluralize(total.rollback_restarts, 'workload')}"
    return {"operator": total.to_json()}, [f"Operator: {'; '.join(parts)}. After a rollback, the old one {rollback}."]


def release_summary(releases: Sequence[ReleaseResult]) -> tuple[Json, list[str]]:
    """Returns a report's `extra` and its `remarks` on what each installer did."""
    extra = {"releases": [release.to_json() for release in releases]} if releases else {}
    return extra, [_describe(release) for release in releases if release.upgrades is not None]


def _describe(release: ReleaseResult) -> str:
    lists = {
        "adds": release.added,
        "changes": release.changed,
        "removes": release.removed,
        "leaves behind": release.kept,
    }
    parts = [f"{verb} {_objects(refs)}" for verb, refs in lists.items() if refs]
    start = f"{'Release' if release.old else 'New release'} {release.name}, by {release.installer}:"
    if not release.upgrades:
        return f"{start} it fails." + (f" Once it works, it {'; '.join(parts)}." if parts else "")
    return f"{start} {'; '.join(parts) or 'no object changes'}."


def _objects(refs: Sequence[ObjectRef]) -> str:
    return (
        ", ".join(f"{ref.kind.replace(KIND, 'CRD')} {ref.name}" for ref in refs)
        if len(refs) <= _MOST_NAMED
        else f"{len(refs)} objects"
    )


def rollback_summary(
    findings: Sequence[Finding], is_complete: bool, releases: Sequence[ReleaseResult] = ()
) -> tuple[Json, list[str]]:
    """Returns a report's `extra` and its `remarks`. Unless it `is_complete`, some CRD could not be read."""
    blockers = [finding for finding in findings if finding.rule == ROLLBACK_BLOCKED.name]
    blocked = sorted({str(one.crd or one.object or one.extra.get("release", "the release")) for one in blockers})
    is_tried = any(release.rolls_back for release in releases)
    is_untried = any(not release.upgrades and release.rolls_back is None for release in releases)
    rollback: Json = {"possible": is_complete and not (blocked or is_untried), "blockedBy": blocked}
    is_broken = any(finding.rule == ROLLBACK_FAILS.name for finding in findings)
    is_lossy = any(finding.rule in _ERASING and finding.severity is not Severity.INFO for finding in findings)
    is_lossy |= any(finding.rule == DELETES_OBJECT.name and finding.severity is Severity.ERROR for finding in findings)
    if blocked:
        remark = f"refused for {join_names(blocked)}"
    elif is_broken:
        rollback["possible"], remark = False, "the old release can be put back, but its operator then fails"
    elif is_untried:
        remark = "not tried, since the upgrade did not get that far"
    elif not is_complete:
        remark = "not known, since not every CRD could be read"
    else:
        remark = "the old CRDs can be applied again"
        if is_tried:
            is_helm = all(release.installer.startswith("Helm") for release in releases)
            remark = "`helm rollback` works" if is_helm else "the old release can be applied again"
        remark += ", but that brings back nothing that was erased" if is_lossy else ""
    if not is_complete or (is_untried and not blocked):
        rollback["unverified"] = True
    return {"rollback": rollback}, [f"Rollback: {remark}."]


def _title(old: Release, new: Release) -> str:
    if not new.summary.chart:
        return f"{' '.join(old.summary.chart or [old.name])} → {new.name}"
    name, version = new.summary.chart
    old_name, old_version = old.summary.chart or (name, _labelled_version(old, name))
    if not old_version:
        return f"{old.name} → {name} {version}"
    return f"{name} {old_version} → {version}" if old_name == name else f"{old_name} {old_version} → {name} {version}"


def _labelled_version(release: Release, chart: str) -> str:
    """Most charts label what they install with their own name and version."""
    labels = {str(value_at(crd.data, ("metadata", "labels", "helm.sh/chart"))) for crd in release.crds.values()}
    versions = [label.removeprefix(f"{chart}-") for label in labels if re.match(rf"{re.escape(chart)}-v?[0-9]", label)]
    return versions[0] if len(versions) == 1 else ""
