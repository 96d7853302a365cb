"""What the work on each cluster of a fleet shares: its progress, and findings that name it."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from seatrial.model.errors import InputError, SeatrialError, first_of
from seatrial.model.findings import Coverage, Finding, Report, Severity
from seatrial.model.progress import Progress
from seatrial.model.rules.fleet import CLUSTER_UNREACHABLE
from seatrial.model.text import shorten
from seatrial.rehearsal.results import total_checks


class ClusterProgress(Progress):
    """Several clusters cannot share one bar, so each only gives its notes."""

    def __init__(self, progress: Progress, context: str) -> None:
        self._progress, self._context = progress, context

    def note(self, text: str) -> None:
        self._progress.note(f"{self._context}: {text}")


@dataclass
class FleetFindings:
    """Gives a cause once, with all the clusters that have it."""

    _findings: dict[tuple[str, str, Severity], Finding] = field(default_factory=dict)
    _coverage: Coverage = field(default_factory=Coverage)
    # By context, this is the first error.
    causes: dict[str, Finding] = field(default_factory=dict)

    def add(self, context: str | None, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.location and finding.location.file is None:
                finding = replace(finding, location=None)
            key = finding.id, finding.message, finding.severity
            known = self._findings.get(key, finding).clusters
            self._findings[key] = replace(finding, clusters=tuple(sorted({*known, *filter(None, [context])})))
            if context and finding.severity is Severity.ERROR:
                self.causes.setdefault(context, finding)

    def add_report(self, context: str, report: Report) -> None:
        self.add(context, report.findings)
        total, own = self._coverage, report.coverage
        total.not_checked += [line for line in own.not_checked if line not in total.not_checked]
        total.checks = total_checks([total.checks, own.checks])

    def report(self) -> Report:
        findings = sorted(self._findings.values(), key=lambda one: (one.severity.rank, one.clusters))
        return Report(findings, self._coverage)


@contextlib.contextmanager
def failure_as_finding(context: str, findings: FleetFindings) -> Iterator[None]:
    """One cluster's failure must not cancel the steps that others are taking. A mistake in a file is everyone's."""
    try:
        yield
    except Exception as group:
        error = first_of(group)
        if isinstance(error, InputError) or not isinstance(error, SeatrialError):
            raise
        message = shorten(str(error), 600).rstrip(".")
        finding = CLUSTER_UNREACHABLE.finding(f"{message[0].upper()}{message[1:]}.", variant=context)
        findings.add(context, [finding])
