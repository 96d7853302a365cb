"""GitHub Actions' workflow commands, which become annotations on the changed lines."""

from seatrial.model.findings import Finding, Report, Severity
from seatrial.output.entries import closing_lines, in_full, tally
from seatrial.output.escaping import terminal
from seatrial.output.view import View

_COMMANDS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.INFO: "notice"}


def render(report: Report, view: View) -> str:
    # GitHub shows only the first few annotations of each level, so objects come before schema changes.
    findings = sorted(report.findings, key=lambda finding: (finding.severity.rank, finding.object is None))
    summary = f"::notice title=Seatrial%3A {report.verdict}::" + _data(
        "\n".join([tally(report), *closing_lines(report)])
    )
    return "\n".join([summary, *map(_annotation, findings)]) + "\n"


def _annotation(finding: Finding) -> str:
    properties = {"title": finding.rule}
    if finding.location and finding.location.file:
        properties = {"file": finding.location.file, "line": str(finding.location.line or 1)} | properties
    encoded = [f"{key}={_data(value).replace(':', '%3A').replace(',', '%2C')}" for key, value in properties.items()]
    return f"::{_COMMANDS[finding.severity]} {','.join(encoded)}::{_data(in_full(finding))}"


def _data(text: str) -> str:
    return "%0A".join(terminal(line).replace("%", "%25") for line in text.split("\n"))
