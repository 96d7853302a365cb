"""The parts of a report that `diff` and `check` share."""

from collections import Counter
from collections.abc import Iterable

from seatrial.model.crd import KIND
from seatrial.model.document import Json
from seatrial.model.findings import Coverage, Finding, Report
from seatrial.model.paths import format_path
from seatrial.model.release import Release, Scan
from seatrial.model.rules.crds import ROLLBACK_BLOCKED
from seatrial.model.rules.objects import INVALID, LOSES_FIELD, STUCK, UNRENDERED
from seatrial.model.text import listing

NEVER_CHECKED = ["admission webhooks and policies", "the operator's behaviour"]
_GRAVEST_FIRST = (LOSES_FIELD.name, STUCK.name, INVALID.name)


def report_on(old: Release, new: Release, findings: Iterable[Finding], coverage: Coverage) -> Report:
    everything = [*findings, *unrendered(old.scan, {KIND}), *unrendered(new.scan, {KIND})]
    unique = {finding.id: finding for finding in reversed(everything)}
    coverage.judged = {"crds": len(old.crds.keys() | new.crds.keys())} | coverage.judged
    coverage.passed_over = dict(
        sorted((old.scan.passed_over + new.scan.passed_over + Counter(coverage.passed_over)).items())
    )
    return Report(sorted(unique.values(), key=reading_order), coverage, *rollback_summary(everything))


def rollback_summary(findings: Iterable[Finding]) -> tuple[Json, list[str]]:
    """A report's `extra` and its `remarks`."""
    blocked = sorted({str(finding.crd) for finding in findings if finding.rule == ROLLBACK_BLOCKED.name})
    remark = f"refused for {listing(blocked)}" if blocked else "the old CRDs can be applied again"
    return {"rollback": {"possible": not blocked, "blockedBy": blocked}}, [f"Rollback: {remark}."]


def unrendered(scan: Scan, affected_kinds: set[str]) -> Iterable[Finding]:
    seen: Counter[str | None] = Counter()
    for part in scan.unrendered:
        if kinds := sorted(part.kinds & affected_kinds):
            seen[part.location.file] += 1
            message = f"{part.what} names the kind {listing(kinds)}, and cannot be judged as it is written."
            yield UNRENDERED.finding(
                message, fix=part.remedy, location=part.location, variant=str(seen[part.location.file])
            )


def reading_order(finding: Finding) -> tuple[object, ...]:
    place = finding.location
    where = (place.file or "", place.line or 0) if place and finding.object else ("", 0)
    subject = finding.crd or "", str(finding.object), finding.version or "", format_path(finding.path)
    gravity = (
        _GRAVEST_FIRST.index(finding.rule) if finding.rule in _GRAVEST_FIRST else len(_GRAVEST_FIRST),
        finding.rule,
    )
    return finding.severity.rank, finding.object is not None, where, subject, gravity, finding.variant
