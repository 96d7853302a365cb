"""Folds findings into what a person reads: one entry for each cause, the most severe first."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from seatrial.model.document import Location, ObjectRef
from seatrial.model.findings import Finding, Report, Severity
from seatrial.model.paths import format_path, without_indexes
from seatrial.model.rules.releases import VALUE_IGNORED
from seatrial.model.text import join_names, pluralize

_PLACES_LISTED, _LOG_LINES, _MOST_ALIKE = 10, 5, 3


@dataclass(frozen=True)
class Entry:
    # There is one finding for each place where the cause shows.
    places: list[Finding]
    # There is one for each thing that the cause does there, such as losing a value and breaking apply.
    effects: list[Finding]
    # It folds findings that differ in this, so each place gives its own.
    listed: Literal["", "message", "fix"] = ""

    @property
    def severity(self) -> Severity:
        return self.effects[0].severity

    @property
    def repeats_others(self) -> bool:
        """It is a schema change whose objects, affected or not checked, have entries of their own."""
        first = self.places[0]
        return first.is_counted and first.severity is Severity.WARNING and first.hits != 0

    @property
    def is_about_values(self) -> bool:
        """Each value needs an edit of its own, so more of them are shown than of other places."""
        return self.places[0].rule == VALUE_IGNORED.name

    @property
    def is_harmless(self) -> bool:
        """It is a schema change that was checked against every object, and affects none."""
        first = self.places[0]
        return first.severity is Severity.INFO and not first.unverified and first.hits == 0

    @property
    def headline(self) -> str:
        clusters = join_names(sorted({cluster for place in self.places for cluster in place.clusters}))
        return f"{self._subject()} (clusters: {clusters})".strip() if clusters else self._subject()

    def _subject(self) -> str:
        first = self.places[0]
        if len(self.places) == 1:
            return headline_of(first)
        if first.object:
            objects = count_objects(self.places)
            kinds = {place.object.kind for place in self.places if place.object}
            noun = f"{first.object.kind} objects" if len(kinds) == 1 else f"objects of {len(kinds)} kinds"
            subject = f"Each of {objects:,} {noun}" if objects > 1 else str(first.object)
            return f"{subject} {first.says(without_indexes(first.path))}".strip()
        paths = {format_path(place.path) for place in self.places}
        versions = join_names(dict.fromkeys(place.version for place in self.places if place.version))
        crds = {place.crd for place in self.places}
        if crds == {None}:
            noun = "value" if self.is_about_values else "field"
            if len(paths) > 1:
                return pluralize(len(paths), noun)
            return paths.pop() or pluralize(len(self.places), "place")
        subject = pluralize(len(crds), "CRD") if len(crds) > 1 else f"{first.crd} {versions}".strip()
        if len(paths) > 1:
            return f"{pluralize(len(paths), 'field')} of {subject}"
        return f"{subject} {paths.pop()}".strip()

    @property
    def witness_label(self) -> str:
        return "Witness of the first" if len(self.places) > 1 else "Witness"

    def describe(self, place: Finding) -> str:
        """Tells one place from the others, apart from its file."""
        own = {"": "", "message": place.message, "fix": place.fix}[self.listed]
        return ": ".join(filter(None, [subject_of(place), "" if own == self.effects[0].fix else own]))

    def as_text(self) -> str:
        """Returns the text for a format that shows each cause by itself."""
        first = self.effects[0]
        lines = [self.headline, *(effect.message for effect in self.effects), first.fix]
        lines += [*log_of(first), witness_of(first), *(places_of(self, _PLACES_LISTED) if self.places[1:] else [])]
        return "\n".join(filter(None, lines))


class FileLocator:
    """Finds a file for a finding that has none, such as one about a live object or about a release as a whole."""

    def __init__(self, report: Report) -> None:
        in_files = [one for one in reversed(report.findings) if one.location and one.location.file and not one.object]
        self._of_crd = {one.crd: one.location for one in in_files if one.crd}
        bumps = [bump for bump in report.change.bumps if bump.location.file] if report.change else []
        self._of_crd |= {crd: bump.location for bump in bumps for crd in bump.crds}
        self._bump = bumps[0].location if bumps else None
        self._any = in_files[-1].location if in_files else None

    def of(self, finding: Finding) -> Location | None:
        """Returns its own line, or else that of its CRD or of the bump."""
        if finding.location and finding.location.file:
            return finding.location
        return self._of_crd.get(finding.crd or "") or self._bump

    def always_of(self, finding: Finding) -> Location:
        """It is for formats that demand a file. The last resort is the one in which a finding can be accepted."""
        return self.of(finding) or self._any or Location("seatrial.yaml", 1)


def annotated_entries(
    report: Report, is_verbose: bool, without: Container[str] = ()
) -> tuple[list[Entry], list[Entry]]:
    """Returns one entry for each cause, those about objects first, and the entries that add nothing to them.

    `without` has the ids of findings that are shown another way.
    """
    findings = [one for one in report.findings if not without or one.id not in without]
    causes = sorted(entries(findings), key=lambda entry: (entry.severity.rank, entry.places[0].object is None))
    has_objects = any(one.object for one in report.findings)
    shown, hidden = [], []
    for entry in causes:
        if not is_verbose and (entry.is_harmless or (entry.repeats_others and has_objects)):
            hidden.append(entry)
        else:
            shown.append(entry)
    return shown, hidden


def convertible_ids(report: Report) -> set[str]:
    """Returns those of the findings that `convert` removes. There are none once exceptions cover all its objects."""
    ids = set(report.extra.get("convert", {}).get("findings", ()))
    return ids if ids and any(one.object and one.id in ids for one in report.findings) else set()


def count_objects(findings: Iterable[Finding]) -> int:
    return len({(one.object, one.location and one.location.file) for one in findings if one.object})


def subject_of(finding: Finding) -> str:
    """Names the object and its owner, or else the CRD and the field."""
    if not finding.object:
        return finding.headline
    owner = finding.extra.get("owner")
    if not owner:
        return str(finding.object)
    return f"{finding.object} (of {ObjectRef('', owner['kind'], owner.get('namespace'), owner.get('name'))})"


def headline_of(finding: Finding) -> str:
    if finding.rule == VALUE_IGNORED.name:
        return f"The value {finding.headline}"
    return f"{subject_of(finding)} {finding.says(finding.path)}".strip() if finding.object else finding.headline


def log_of(finding: Finding) -> list[str]:
    """Returns the last lines of the operator's log."""
    return list(finding.extra.get("log", ()))[-_LOG_LINES:]


def sections(findings: list[Finding]) -> dict[str, list[Entry]]:
    """Returns the entries by the group of their findings. What belongs to no group comes last, under ""."""
    grouped: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        grouped[finding.group].append(finding)
    return {name: entries(grouped[name]) for name in sorted(grouped, key=lambda name: (not name, name))}


def entries(findings: Iterable[Finding]) -> list[Entry]:
    by_effect: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: finding.severity.rank):
        # Fields of two CRDs are two causes, though they have one name. What names no field can span CRDs.
        field = (finding.crd if finding.path else None, without_indexes(finding.path)) if finding.object else None
        by_effect[label(finding), finding.message, finding.fix, field].append(finding)
    by_cause: dict[Hashable, Entry] = {}
    for effect, places in by_effect.items():
        first = places[0]
        # Two findings about a built-in object as a whole have two causes, each with its own fix.
        is_field = first.object and (first.path or first.crd)
        cause = tuple((one.object, one.location, one.path) for one in places) if is_field else effect
        by_cause.setdefault(cause, Entry(places, [])).effects.append(first)
    return sorted(_folded(by_cause.values()), key=_urgency)


def _folded(found: Iterable[Entry]) -> Iterator[Entry]:
    """Joins a release's ignored values, and one rule's many like warnings, such as a lost short name for each CRD."""
    values: dict[Hashable, list[Entry]] = defaultdict(list)
    alike: dict[Hashable, list[Entry]] = defaultdict(list)
    for index, entry in enumerate(found):
        first = entry.effects[0]
        is_minor = first.severity is not Severity.ERROR and not (first.unverified or first.is_counted or first.witness)
        if entry.is_about_values:
            values[label(first), first.message].append(entry)
        elif is_minor and not (first.object or first.path):
            alike[label(first), first.fix].append(entry)
        else:
            alike[index].append(entry)
    for group in alike.values():
        places = [place for entry in group for place in entry.places]
        if len(group) > _MOST_ALIKE:
            yield Entry(places, [replace(places[0], message=f"{len(places):,} findings.")], listed="message")
        else:
            yield from group
    for group in values.values():
        places = [place for entry in group for place in entry.places]
        yield Entry(places, [replace(places[0], fix=VALUE_IGNORED.advice)], listed="fix") if group[1:] else group[0]


def _urgency(entry: Entry) -> tuple[int, bool, bool, bool]:
    """What stops a bot comes before the warnings that do not, and a cause before the schema changes that repeat it."""
    first = entry.places[0]
    return entry.severity.rank, not first.unverified, entry.repeats_others, entry.is_harmless


def places_of(entry: Entry, most: int | None) -> list[str]:
    """Returns a line for each of the first places, and one that counts the rest."""
    lines = [f"{place.location or ''}  {entry.describe(place)}".strip() for place in entry.places[:most]]
    if len(lines) < len(entry.places):
        lines.append(f"and {len(entry.places) - len(lines):,} more")
    return lines


def level(finding: Finding) -> str:
    return f"{finding.severity} (unverified)" if finding.unverified else finding.severity


def label(finding: Finding) -> str:
    return f"{level(finding)} {finding.rule}"


def result_word(report: Report) -> str:
    return report.outcome or report.verdict


def severity_counts(report: Report) -> str:
    severities = Counter(finding.severity for finding in report.findings)
    nouns = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.INFO: "note"}
    text = ", ".join(pluralize(severities[key], noun) for key, noun in nouns.items() if severities[key])
    if unverified := sum(finding.unverified for finding in report.findings):
        text += f"; {unverified:,} unverified"
    return text or "no findings"


def left_out(hidden: list[Entry]) -> str:
    sentences = []
    if others := [entry for entry in hidden if not entry.is_harmless]:
        firsts = [entry.effects[0] for entry in others]
        rules = Counter((first.rule, "unverified" if first.unverified else first.severity) for first in firsts)
        parts = [f"{number} {rule} ({kind})" for (rule, kind), number in rules.items()]
        sentences.append(f"{pluralize(len(others), 'more entry', 'more entries')}: {join_names(parts, most=8)}.")
    if harmless := sum(len(entry.places) for entry in hidden if entry.is_harmless):
        sentences.append(
            f"{pluralize(harmless, 'schema change affects', 'schema changes affect')} none of your objects."
        )
    return " ".join(sentences)


def closing_lines(report: Report) -> list[str]:
    """Returns a command's other results, and what it did and did not look at."""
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
    """Returns the text for a format that shows each finding by itself."""
    return "\n".join(
        filter(None, [headline_of(finding), finding.message, finding.fix, *log_of(finding), witness_of(finding)])
    )


def witness_of(finding: Finding) -> str:
    """Returns the witness on one line, which `kubectl apply -f -` takes as it is."""
    return json.dumps(finding.witness) if finding.witness else ""
