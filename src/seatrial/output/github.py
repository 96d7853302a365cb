"""GitHub Actions' workflow commands, which become annotations on the changed lines."""

from collections import Counter

from seatrial.model.findings import Report, Severity
from seatrial.model.text import shorten
from seatrial.output import RenderOptions
from seatrial.output.entries import (
    Entry,
    FileLocator,
    annotated_entries,
    closing_lines,
    left_out,
    result_word,
    severity_counts,
)
from seatrial.output.escaping import terminal

_COMMANDS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.INFO: "notice"}
# GitHub keeps this many annotations of each level from one step, and this much of each message.
_MOST_PER_LEVEL, _LONGEST_MESSAGE = 10, 4096


def render(report: Report, options: RenderOptions) -> str:
    causes, hidden = annotated_entries(report, options.verbose)
    # The summary is a notice too.
    counts, annotations, locator = Counter([Severity.INFO]), [], FileLocator(report)
    for entry in causes:
        counts[entry.severity] += 1
        if options.verbose or counts[entry.severity] <= _MOST_PER_LEVEL:
            annotations.append(_annotation(entry, locator))
        else:
            hidden.append(entry)
    lines = [report.title, severity_counts(report), left_out(hidden), *closing_lines(report)]
    summary = f"::notice title=Seatrial%3A {result_word(report)}::" + _data("\n".join(filter(None, lines)))
    return "\n".join([summary, *annotations]) + "\n"


def _annotation(entry: Entry, locator: FileLocator) -> str:
    finding = entry.effects[0]
    properties = {"title": finding.rule}
    if location := locator.of(finding):
        properties = {"file": str(location.file), "line": str(location.line or 1)} | properties
    encoded = [f"{key}={_data(value).replace(':', '%3A').replace(',', '%2C')}" for key, value in properties.items()]
    return f"::{_COMMANDS[finding.severity]} {','.join(encoded)}::" + _data(entry.as_text())


def _data(text: str) -> str:
    printable = shorten("\n".join(map(terminal, text.split("\n"))), _LONGEST_MESSAGE)
    return printable.replace("%", "%25").replace("\n", "%0A")
