"""Findings and reports: the one shape in which every command says what it judged."""

import enum
import hashlib
from dataclasses import asdict, dataclass, field
from typing import Any

import orjson

from seatrial.model.change_summary import ChangeSummary
from seatrial.model.document import Json, Location, ObjectRef
from seatrial.model.paths import FieldPath, format_path

REPORT_FORMAT = 1


class Severity(enum.StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"

    @property
    def rank(self) -> int:
        """Lower is graver."""
        return list(Severity).index(self)


@dataclass(frozen=True)
class Rule:
    """A kind of finding. `meaning` and `advice` are what `seatrial explain` prints."""

    name: str
    severity: Severity
    meaning: str
    advice: str
    # Follows an object's name in a headline, as in "loses {path}".
    predicate: str = ""
    # Its findings say that something could not be checked.
    unverified: bool = False

    def finding(self, message: str, *, fix: str = "", severity: Severity | None = None, **details: Any) -> "Finding":
        details.setdefault("unverified", self.unverified)
        return Finding(
            self.name, severity or self.severity, message, fix or self.advice, predicate=self.predicate, **details
        )


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    severity: Severity
    message: str
    fix: str
    crd: str | None = None
    version: str | None = None
    path: FieldPath = ()
    object: ObjectRef | None = None
    location: Location | None = None
    # Tells apart findings that agree in all else, such as two keywords of one field. It is part of the id only.
    variant: str = ""
    predicate: str = ""
    # It says that something could not be checked. No change of severity takes that away.
    unverified: bool = False
    # It is a schema change that was held against the user's objects, which have findings of their own.
    is_counted: bool = False
    # How many objects such a change affects. It is None if some were not checked and no other is affected.
    hits: int | None = None
    # The object's team under `--group-by`.
    group: str = ""
    # Of the clusters of a repository or a fleet, it holds for these.
    clusters: tuple[str, ...] = ()
    # A whole object that shows the change.
    witness: Json | None = None
    # Further keys of the JSON form. They are only printed: what code decides by has a field.
    extra: Json = field(default_factory=dict)

    @property
    def id(self) -> str:
        """Stable across runs and moved lines: it leaves out the line, the wording and the severity."""
        subject = self.object.to_json() if self.object else None
        # A CRD's file changes its name with every release; an object's file tells two overlays apart.
        file = self.location.file if self.location and (self.object or not self.crd) else None
        # A file's name need not be UTF-8.
        file, variant = (text and text.encode(errors="backslashreplace").decode() for text in (file, self.variant))
        key = [self.rule, self.crd, self.version, format_path(self.path), subject, file, variant]
        return hashlib.sha256(orjson.dumps(key)).hexdigest()[:12]

    @property
    def headline(self) -> str:
        """Names the thing. `message` then says what happens to it, in words that suit every object with that cause."""
        if self.object:
            return f"{self.object} {self.says(self.path)}".strip()
        return " ".join(filter(None, [self.crd, self.version, format_path(self.path)]))

    def says(self, path: FieldPath) -> str:
        if not self.predicate:
            return format_path(path)
        return self.predicate.replace("{path}", format_path(path)) if path else self.predicate.replace(" at {path}", "")

    def to_json(self) -> Json:
        fields = {
            "id": self.id,
            "rule": self.rule,
            "severity": self.severity.value,
            "crd": self.crd,
            "version": self.version,
            "path": format_path(self.path),
            "object": self.object and self.object.to_json(),
            "location": self.location and self.location.to_json(),
            "message": self.message,
            "fix": self.fix,
            "unverified": self.unverified,
            "group": self.group,
            "clusters": list(self.clusters),
            "witness": self.witness,
        }
        hits = {} if self.hits is None else {"hits": self.hits}
        return {key: value for key, value in fields.items() if value} | self.extra | hits


class Gate(enum.StrEnum):
    """The values of `--fail-on`."""

    ERROR = "error"
    UNVERIFIED = "unverified"
    WARNING = "warning"
    INFO = "info"
    NEVER = "never"

    def fails(self, finding: Finding) -> bool:
        """Each gate also fails on all that the ones before it fail on."""
        if self in (Gate.INFO, Gate.NEVER):
            return self is Gate.INFO
        if finding.severity is Severity.ERROR or (finding.unverified and self is not Gate.ERROR):
            return True
        return self is Gate.WARNING and finding.severity is Severity.WARNING


@dataclass(frozen=True)
class CheckCount:
    """On how many subjects a check ran, and on how many it was asked for and did not run."""

    checked: int
    unverified: int

    @property
    def is_complete(self) -> bool:
        """A check that had no subject proves nothing either."""
        return self.checked > 0 and not self.unverified


@dataclass
class Coverage:
    """What was looked at, and what was not. The keys are camelCase nouns, such as `objects` and `otherKinds`."""

    judged: dict[str, int] = field(default_factory=dict)
    passed_over: dict[str, int] = field(default_factory=dict)
    not_checked: list[str] = field(default_factory=list)
    extra: Json = field(default_factory=dict)
    # From the run's ledger.
    checks: dict[str, CheckCount] = field(default_factory=dict)

    def to_json(self) -> Json:
        fields: Json = {"judged": self.judged, "passedOver": self.passed_over, "notChecked": self.not_checked}
        if self.checks:
            fields["checks"] = {check: asdict(count) for check, count in self.checks.items()}
        return fields | self.extra


@dataclass
class Report:
    findings: list[Finding]
    coverage: Coverage = field(default_factory=Coverage)
    # A command's other results, as further top-level keys of the JSON form. They are only printed.
    extra: Json = field(default_factory=dict)
    # The same results in a line each, for the formats that people read.
    remarks: list[str] = field(default_factory=list)
    # Findings that an exception covers, each with that exception in words. They count for nothing.
    excepted: list[tuple[Finding, str]] = field(default_factory=list)
    # The exceptions that cover them, as the JSON form lists them. A plan embeds these.
    used_exceptions: list[Json] = field(default_factory=list)
    # What the report is about, such as "widgets 1.4.0 → 2.0.0". The formats that people read open with it.
    title: str = ""
    # How a command that acts ended, such as "rolled back". People read it in place of the verdict.
    outcome: str = ""
    # Only a check of a change to a repository has this.
    change: ChangeSummary | None = None

    def fails(self, gate: Gate) -> bool:
        return any(map(gate.fails, self.findings))

    @property
    def verdict(self) -> str:
        if self.fails(Gate.ERROR):
            return "breaking"
        return "review" if self.fails(Gate.WARNING) else "compatible"

    def to_json(self) -> Json:
        return {
            "format": REPORT_FORMAT,
            **({"title": self.title} if self.title else {}),
            "verdict": self.verdict,
            "coverage": self.coverage.to_json(),
            "findings": [finding.to_json() for finding in self.findings],
            **(self.change.to_json() if self.change else {}),
        } | self.extra
