"""What a check of releases found. `diff` builds the same result without a sandbox, so this module stays light."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from seatrial.model.crd import KIND
from seatrial.model.document import Json, ObjectRef
from seatrial.model.findings import CheckCount, Finding
from seatrial.model.paths import format_path
from seatrial.model.release import Release, unrendered_finding
from seatrial.model.rules.objects import INVALID, LOSES_FIELD, STUCK

# This names the check of the releases themselves in `coverage.checks`.
CRDS = "crds"
# This names the run of each release's installer there.
RELEASES = "releases"
NEVER_CHECKED = ("admission webhooks and policies", "the operator's behaviour")
_GRAVEST_FIRST = (LOSES_FIELD.name, STUCK.name, INVALID.name)


@dataclass(frozen=True)
class ReleaseResult:
    """What the installer did to one release in the sandbox."""

    name: str
    # These are the chart's versions, or the sources' names. A first install lacks one, and an uninstall the other.
    old: str | None
    new: str | None
    # This is "Helm 4.0.0", or "server-side apply".
    installer: str
    added: list[ObjectRef]
    changed: list[ObjectRef]
    # These leave the release, and the installer deletes them.
    removed: list[ObjectRef]
    # These leave the release, and stay in the cluster.
    kept: list[ObjectRef]
    # None means that it could not be tried.
    upgrades: bool | None
    rolls_back: bool | None

    def to_json(self) -> Json:
        lists = {"added": self.added, "changed": self.changed, "removed": self.removed, "kept": self.kept}
        return {
            "name": self.name,
            "from": self.old,
            "to": self.new,
            "installer": self.installer,
            "upgrades": self.upgrades,
            "rollsBack": self.rolls_back,
        } | {key: [ref.to_json() for ref in refs] for key, refs in lists.items()}


@dataclass(frozen=True)
class OperatorResult:
    """What the releases' own operators did in the sandbox."""

    # The old operators reconciled this many objects, so the new ones were held to the same.
    reconciled: int
    # The upgrade restarts this many workloads, and the rollback this many.
    restarts: int
    rollback_restarts: int
    # None means that it could not be tried.
    rolls_back: bool | None
    # Every pod of both releases ran, so that no restart can have been missed for lack of one.
    is_complete: bool
    # These sentences name what the run could not see, and what is no fault.
    not_checked: list[str]

    def to_json(self) -> Json:
        counts = {"reconciled": self.reconciled, "restarts": self.restarts}
        return counts | {"rollsBack": self.rolls_back, "rollbackRestarts": self.rollback_restarts}


@dataclass(frozen=True)
class CheckResult:
    # Each is there once, in reading order. They include one for all that the ledger has left open.
    findings: list[Finding]
    checks: dict[str, CheckCount]
    skipped: Counter[str]
    # These sentences name what the run was not asked to check.
    not_checked: list[str]
    # The number of objects, and the sandbox's version, are None where no sandbox ran.
    objects: int | None = None
    kubernetes: str | None = None
    # There is one for each change whose installer was run, in the scenario's order.
    releases: list[ReleaseResult] = field(default_factory=list)
    # It is None unless operators were run.
    operator: OperatorResult | None = None


def result_of(releases: Sequence[Release], findings: Iterable[Finding], not_checked: Iterable[str]) -> CheckResult:
    """`findings` cover every CRD that the releases have. One that could not be read is added as unverified."""
    unread: list[Finding] = []
    for release in releases:
        parts_by_file: Counter[str | None] = Counter()
        for part in release.summary.unrendered:
            if KIND in part.kinds:
                parts_by_file[part.location.file] += 1
                unread.append(unrendered_finding(part, [KIND], parts_by_file[part.location.file]))
    # Of two findings with one id, the first is kept.
    unique = {finding.id: finding for finding in reversed([*findings, *unread])}
    names = {name for release in releases for name in release.crds}
    return CheckResult(
        sorted(unique.values(), key=reading_order),
        {CRDS: CheckCount(len(names), len({finding.id for finding in unread}))},
        sum((release.summary.skipped for release in releases), Counter[str]()),
        [*not_checked, *NEVER_CHECKED],
    )


def total_checks(runs: Iterable[Mapping[str, CheckCount]]) -> dict[str, CheckCount]:
    total: dict[str, CheckCount] = {}
    for checks in runs:
        for name, count in checks.items():
            so_far = total.get(name, CheckCount(0, 0))
            total[name] = CheckCount(so_far.checked + count.checked, so_far.unverified + count.unverified)
    return total


def reading_order(finding: Finding) -> tuple[object, ...]:
    location = finding.location
    where = (location.file or "", location.line or 0) if location and finding.object else ("", 0)
    subject = finding.crd or "", str(finding.object), finding.version or "", format_path(finding.path)
    gravity = _GRAVEST_FIRST.index(finding.rule) if finding.rule in _GRAVEST_FIRST else len(_GRAVEST_FIRST)
    return finding.severity.rank, finding.object is not None, where, subject, gravity, finding.rule, finding.variant
