"""GitLab's Code Quality report, which shows each cause in the merge request."""

from seatrial.model.document import Json
from seatrial.model.findings import Report, Severity
from seatrial.model.text import shorten
from seatrial.output import RenderOptions
from seatrial.output.entries import Entry, FileLocator, annotated_entries
from seatrial.output.escaping import terminal
from seatrial.output.json import dump

_SEVERITIES = {Severity.ERROR: "critical", Severity.WARNING: "minor", Severity.INFO: "info"}
_LONGEST_DESCRIPTION = 1_000


def render(report: Report, options: RenderOptions) -> str:
    causes, _ = annotated_entries(report, options.verbose)
    locator = FileLocator(report)
    return dump([_issue(entry, locator) for entry in causes])


def _issue(entry: Entry, locator: FileLocator) -> Json:
    finding = entry.effects[0]
    location = locator.always_of(finding)
    lines = [entry.headline and f"{entry.headline}:", *(effect.message for effect in entry.effects), finding.fix]
    return {
        "description": shorten(terminal(" ".join(filter(None, lines))), _LONGEST_DESCRIPTION),
        "check_name": finding.rule,
        "fingerprint": finding.id,
        "severity": _SEVERITIES[finding.severity],
        "location": {"path": location.file, "lines": {"begin": location.line or 1}},
    }
