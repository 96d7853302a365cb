"""Folds findings into what a person reads: one entry for each cause, gravest first."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from seatrial.model.findings import Finding, Report, Severity
from seatrial.model.paths import format_path, without_indexes
from seatrial.model.text import count, listing


@dataclass(frozen=True)
class Entry:
    # One finding for each place where the cause shows.
    places: list[Finding]
    # One finding for each thing that the cause does there, such as losing a value and breaking apply.
    effects: list[Finding]

    @property
    def severity(self) -> Severity:
        return self.effects[0].severity

    @property
    def headline(self) -> str:
        first = self.places[0]
        if len(self.places) == 1:
            return first.headline
        if first.object:
            objects = len({(place.object, place.location and place.location.file) for place in self.places})
            subject = f"Each of {objects:,} {first.object.kind} objects" if objects > 1 else str(first.object)
            return f"{subject} {first.says(without_indexes(first.path))}".strip()
        paths = {format_path(place.path) for place in self.places}
        versions = listing(dict.fromkeys(place.version for place in self.places if place.version))
        crds = {place.crd for place in self.places}
        subject = count(len(crds), "CRD") if len(crds) > 1 else first.crd or count(len(self.places), "place")
        subject = " ".join(filter(None, [subject, versions if len(crds) == 1 else ""]))
        return f"{count(len(paths), 'field')} of {subject}" if len(paths) > 1 else f"{subject} {paths.pop()}".strip()


def sections(findings: list[Finding]) -> dict[str, list[Entry]]:
    """Entries by the group of their findings. What belongs to no group comes last, under ""."""
    grouped: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        grouped[finding.extra.get("group", "")].append(finding)
    return {name: entries(grouped[name]) for name in sorted(grouped, key=lambda name: (not name, name))}


def entries(findings: Iterable[Finding]) -> list[Entry]:
    by_effect: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: finding.severity.rank):
        field = (finding.crd, without_indexes(finding.path)) if finding.object else None
        by_effect[finding.rule, finding.severity, finding.message, finding.fix, field].append(finding)
    by_cause: dict[Hashable, Entry] = {}
    for effect, places in by_effect.items():
        first = places[0]
        cause = tuple((one.object, one.location, one.path) for one in places) if first.object else effect
        by_cause.setdefault(cause, Entry(places, [])).effects.append(first)
    return sorted(by_cause.values(), key=_urgency)


def _urgency(entry: Entry) -> tuple[int, bool, bool]:
    first = entry.places[0]
    return entry.severity.rank, "hits" in first.extra, first.extra.get("hits") == 0


def tally(report: Report) -> str:
    severities = Counter(finding.severity for finding in report.findings)
    nouns = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.INFO: "note"}
    return ", ".join(count(severities[key], noun) for key, noun in nouns.items() if severities[key]) or "no findings"


def left_out(hidden: list[Entry]) -> str:
    rules = Counter((entry.effects[0].rule, entry.severity) for entry in hidden)
    parts = [f"{number} {rule} ({severity})" for (rule, severity), number in rules.items()]
    return f"{count(len(hidden), 'more entry', 'more entries')}: {listing(parts, most=8)}."


def closing_lines(report: Report) -> list[str]:
    """A command's other results, and what it did and did not look at."""
    coverage = report.coverage
    parts = {
        "Judged": _counts(coverage.judged),
        "Passed over": _counts(coverage.passed_over),
        "Not checked": "; ".join(coverage.not_checked),
    }
    return report.remarks + [f"{label}: {text}." for label, text in parts.items() if text]


def _counts(numbers: dict[str, int]) -> str:
    return ", ".join(f"{_words(key)} {number:,}" for key, number in numbers.items() if number)


def _words(key: str) -> str:
    return re.sub(r"\bcrds\b", "CRDs", re.sub("[A-Z]", lambda match: f" {match[0].lower()}", key))


def in_full(finding: Finding) -> str:
    """For formats that show each finding by itself."""
    return "\n".join(filter(None, [finding.headline, finding.message, finding.fix, witness_of(finding)]))


def witness_of(finding: Finding) -> str:
    """On one line, which `kubectl apply -f -` takes as it is."""
    return json.dumps(finding.extra["witness"]) if "witness" in finding.extra else ""
