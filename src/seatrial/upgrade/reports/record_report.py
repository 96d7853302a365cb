"""`report`: a record, checked and laid out for people and auditors.

It says which piece of evidence supports which control. Whether a control is met is for an assessor to say.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from seatrial.model.document import Json
from seatrial.model.errors import InputError
from seatrial.model.findings import Coverage, Finding, Gate, Report, Severity
from seatrial.model.rules.upgrade import ROLLED_BACK, SIGNERS_UNVERIFIED, STEP_FAILED
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.model.text import format_time, join_names, pluralize
from seatrial.output.pages import Answer, Items, Page, Section, Table, Tone
from seatrial.upgrade.formats import record as records
from seatrial.upgrade.formats.fleet_plan import FleetFile
from seatrial.upgrade.formats.plan import Plan
from seatrial.upgrade.formats.record import Record, RunStatus
from seatrial.upgrade.reports import plan_report, run_report, summary
from seatrial.upgrade.reports.comparison import Comparison
from seatrial.upgrade.reports.plan_report import EXCEPTIONS, FINDINGS, MATRIX, OWNERS, ROLLBACK_TEST, SCOPE, STEPS
from seatrial.upgrade.reports.run_status import RunState, time_of
from seatrial.upgrade.reports.signing_report import APPROVALS, Signers

TIMELINE, BASELINE, PROBLEMS = "Timeline", "Baseline", "Problems during the run"
DISCLAIMER = "This is evidence that supports the controls. It is no claim of compliance."


class Control(NamedTuple):
    framework: str
    id: str
    subject: str
    # These are titles of sections.
    evidence: tuple[str, ...]


CONTROLS = (
    Control("NIST SP 800-53", "CM-2", "A baseline is kept, with the one before it", (BASELINE, SCOPE)),
    Control(
        "NIST SP 800-53",
        "CM-3",
        "Changes are reviewed, approved, tested and recorded",
        (OWNERS, APPROVALS, FINDINGS, EXCEPTIONS, MATRIX, TIMELINE),
    ),
    Control("NIST CSF 2.0", "PR.PS-01", "Configuration is managed", (STEPS, APPROVALS, TIMELINE)),
    Control("NIST CSF 2.0", "ID.IM-01", "Evaluations lead to improvements", (FINDINGS, MATRIX, ROLLBACK_TEST)),
    Control("NIST CSF 1.1", "PR.IP-1", "A baseline configuration is maintained", (BASELINE, SCOPE)),
    Control("NIST CSF 1.1", "PR.IP-3", "Configuration changes are controlled", (APPROVALS, STEPS, TIMELINE)),
    Control("NIST CSF 1.1", "RC.IM-1", "Recovery plans take in what was learned", (ROLLBACK_TEST, PROBLEMS)),
    Control(
        "CIS Controls v8",
        "CIS Control 4",
        "Assets and software are configured securely",
        (BASELINE, FINDINGS, EXCEPTIONS),
    ),
)


_MOST_SUBJECTS = 200
_SIGNERS = "signers"
_OWN_LIST = "The signatures were checked only against the record's own allowed signers, which whoever ran it chose."


@dataclass(frozen=True)
class RecordReport:
    # They say why the record cannot be trusted, if it cannot.
    faults: list[Finding]
    record: Record | None = None
    plan: Plan | None = None
    signers: Signers | None = None
    # This is the reader's own list. Without it, only the record's copy says whose keys count.
    allowed_signers: Path | None = None

    @classmethod
    def of(cls, folder: Path, allowed_signers: Path | None = None) -> "RecordReport":
        try:
            record = Record(folder)
        except UpgradeStoppedError as error:
            return cls(error.findings)
        faults = record.damage()
        try:
            plan = record.plan
        except (InputError, FileNotFoundError):
            if not faults:
                raise
            return cls(faults, record)
        content, began = (folder / records.PLAN).read_bytes(), record.approved_at or datetime.now(UTC)
        fleet = FleetFile.read(folder / records.FLEET) if (folder / records.FLEET).exists() and not faults else None
        if fleet and fleet.lists(content):
            signers = Signers.in_record(folder, fleet.content, fleet.plan, allowed_signers, began)
        else:
            signers = Signers.in_record(folder, content, plan, allowed_signers, began)
        return cls([*faults, *signers.faults()], record, plan, signers, allowed_signers)

    @cached_property
    def report(self) -> Report:
        """A record with faults shows nothing, so only they are listed."""
        record, plan = self.record, self.plan
        if not (record and plan):
            return Report(self.faults)
        coverage, title = Coverage(not_checked=plan_report.not_checked(plan)), plan_report.title(plan)
        if self.faults:
            return Report(self.faults, coverage, title=title)
        ledger = run_report.ledger_of(record)
        ledger.open(_SIGNERS, None, SIGNERS_UNVERIFIED.finding(_OWN_LIST))
        if self.allowed_signers:
            ledger.close(_SIGNERS, None)
        coverage.checks = ledger.counts()
        coverage.not_checked += run_report.not_checked(record)
        stored = [one | {"unverified": True} for one in plan_report.unverified_findings(plan)]
        stored += [one for event in record.journal.events for one in event.get("findings", [])]
        # An error either ended the run, which `_failure` says, or was mended before it went on.
        warnings = {one["message"]: _as_finding(one) for one in stored if one["severity"] != Severity.ERROR}
        return Report([*_failure(record), *ledger.findings(), *warnings.values()], coverage, title=title)

    def to_json(self) -> Json:
        extra: Json = {"intact": not self.faults}
        if self.record and self.plan and self.signers:
            extra |= plan_report.summary_of(self.plan) | {
                "outcome": self.record.status,
                "planDigest": self.record.plan_digest,
                "allowedSigners": {"from": "reader" if self.allowed_signers else "record"}
                | ({"file": str(self.allowed_signers)} if self.allowed_signers else {}),
                "attested": run_report.attestations(self.record),
                "secretCopies": self._secret_copies,
                "planFindings": self.plan.findings,
                "exceptions": self.plan.exceptions,
                **self.signers.to_json(),
                "earlierAttempts": _earlier(self.record),
                "timeline": [
                    {key: value for key, value in one.items() if key != "previous"}
                    for one in self.record.journal.events
                ],
                "controls": [one._asdict() for one in CONTROLS],
                "disclaimer": DISCLAIMER,
            }
            extra |= {} if self.faults else Comparison(self.record).to_json()
        return replace(self.report, extra=extra).to_json()

    def page(self) -> Page:
        record, plan, signers = self.record, self.plan, self.signers
        faults = Section("Faults of this record")
        if self.faults:
            faults = plan_report.findings((one.to_json() for one in self.faults), faults.title)
        if not (record and plan and signers):
            return Page("Upgrade record", "The record is damaged.", "bad", [], [faults])
        title = f"Upgrade {self.report.title}"
        signed = signers.section()
        evidence = [plan_report.scope(plan, record.plan_digest), _timeline(record), _baseline(record)]
        if self.faults:
            verdict = "The record cannot be trusted: see its faults."
            return Page(title, verdict, "bad", [], [faults, signed, *plan_report.body(plan)], evidence)
        comparison = Comparison(record)
        problems = [finding for one in record.journal.events for finding in one.get("findings", [])]
        doubts = [one.to_json() for one in self.report.findings if one.unverified]
        sections = [
            comparison.section(),
            plan_report.findings(problems, PROBLEMS, _MOST_SUBJECTS),
            plan_report.findings(doubts, "Unverified", _MOST_SUBJECTS) if doubts else Section("Unverified"),
            *plan_report.body(plan),
            signed,
        ]
        secrets = Section("Copies of secrets", [Items(self._secret_copies)])
        # Where the written objects are named, naming those of the plan too would double the longest part.
        tested, planned = plan_report.appendix(plan)
        names = comparison.written_section() if comparison.written else planned
        verdict, tone = self._verdict(record)
        answers = [*self._answers(record, plan, comparison), signers.answer()]
        return Page(title, verdict, tone, answers, sections, [*evidence, tested, secrets, _controls(), names])

    def _verdict(self, record: Record) -> tuple[str, Tone]:
        status, findings = record.status.replace("-", " ").capitalize(), self.report.findings
        if failures := _failure(record):
            verdict = failures[0].message
        elif any(one.unverified for one in findings):
            verdict = f"{status}, but not everything was verified."
        else:
            verdict = f"{status}, with problems during the run." if findings else f"{status}."
        if self.report.fails(Gate.ERROR):
            return verdict, "bad"
        return verdict, "doubt" if findings else "good"

    def _answers(self, record: Record, plan: Plan, comparison: Comparison) -> list[Answer]:
        ending = [
            *_course(record),
            *run_report.about_operator(self.report.coverage.checks),
            *run_report.attestations(record),
            "The record is intact.",
        ]
        figures = [f"{subject}: {real} (predicted: {predicted})." for subject, predicted, real in comparison.figures()]
        return [
            Answer("How did it end?", ending),
            Answer("Did it go as predicted?", [*figures, *comparison.about_late_objects()]),
            *summary.answers(plan, is_past=True, also_unverified=self.doubts()),
        ]

    def doubts(self) -> list[str]:
        """Returns what the run itself left unverified."""
        assert self.record
        unverified = summary.causes(one.to_json() for one in run_report.ledger_of(self.record).findings())
        return [*unverified, *(f"Not checked: {part}." for part in run_report.not_checked(self.record))]

    @cached_property
    def _secret_copies(self) -> list[str]:
        """The state files of a damaged record may not even be readable."""
        if self.record is None or self.record.damage():
            return []
        return [run_report.secrets_in_record(self.record), *run_report.secrets_in_cluster(self.record)]


def _earlier(record: Record) -> list[Json]:
    return next((one["earlier"] for one in record.journal.find("run") if "earlier" in one), [])


def _course(record: Record) -> Iterator[str]:
    """Says who ran it and when, why it stopped, and what came before."""
    journal, state = record.journal, RunState(record)
    if runs := journal.find("run"):
        who = runs[0]["user"] or "An unknown user"
        last = format_time(time_of(journal.events[-1]))
        yield f"{who} began it on {format_time(time_of(runs[0]))}. Its last entry is from {last}."
    if state.cause:
        yield f"The cause: {state.cause}"
    yield from state.warnings()
    if resumed := sum("arguments" in one for one in runs[1:]):
        yield f"It was interrupted, and resumed {pluralize(resumed, 'time')}."
    if passed := journal.find("checks-passed"):
        yield f"The checks {join_names(passed[-1]['names'])} passed, last at the stage {passed[-1]['stage']}."
    for one in _earlier(record)[-3:]:
        cause = f": {one['cause']}" if one["cause"] else "."
        outcome = one["outcome"].replace("-", " ")
        yield f"An earlier attempt, on {format_time(time_of(one))} in {one['record']}, ended as {outcome}{cause}"


def _timeline(record: Record) -> Section:
    rows = [[one["time"][:19].replace("T", " "), text] for one in record.journal.events if (text := _event_text(one))]
    return Section(TIMELINE, [Table(["Time (UTC)", "Event"], rows)])


def _baseline(record: Record) -> Section:
    files = Table(["File", "Digest"], [[one["file"], one["digest"]] for one in record.journal.find("saved")])
    return Section(BASELINE, ["What the record keeps of the state before each change.", files])


def _controls() -> Section:
    rows = [[one.framework, one.id, one.subject, ", ".join(one.evidence)] for one in CONTROLS]
    return Section("Controls", [DISCLAIMER, Table(["Framework", "Control", "Subject", "Evidence"], rows)])


def _failure(record: Record) -> list[Finding]:
    if record.status is RunStatus.APPLIED:
        return []
    if record.status is not RunStatus.ROLLED_BACK:
        state = record.status.replace("-", " ")
        return [STEP_FAILED.finding(f"The run did not end: the upgrade is {state}.", fix="Run the same command again.")]
    if record.journal.find("halted") and not record.journal.find("applied"):
        return [ROLLED_BACK.finding("The upgrade failed, and was rolled back.")]
    return [ROLLED_BACK.finding("The upgrade was rolled back on request.", severity=Severity.WARNING)]


def _as_finding(stored: Json) -> Finding:
    """It stands for all with that message. Their objects are in the plan's findings, or in the journal."""
    rule, message, fix = stored["rule"], stored["message"], stored.get("fix", "")
    return Finding(rule, Severity(stored["severity"]), message, fix, variant=message, unverified="unverified" in stored)


def _event_text(event: Json) -> str:
    """Returns nothing for an event that only matters to a resumed run."""
    match event["event"]:
        case "run":
            return f"Started by {event['user'] or 'an unknown user'}, in context {event['context']}."
        case "attested":
            return f"{event['user'] or 'An unknown user'} answered that this was done: {event['text']}"
        case "checked":
            return f"Saw a new, healthy status on an object of {event['crd']}."
        case "saved" if "objects" in event:
            return f"Took the snapshot: {pluralize(event['objects'], 'object')}."
        case "step":
            return f"{'Rollback' if event['phase'] == 'rollback' else 'Step'}: {event['text']}"
        case "installed":
            return f"Applied the CRD {event['key']}."
        case "trim":
            return f"Trimmed the storedVersions of {event['name']} to {event['version']}."
        case "repair":
            return f"Began to convert the records of the Helm release {event['release']}."
        case "wave":
            return f"Wave {event['wave']}: {pluralize(event['objects'], 'object')}."
        case "halted":
            first = event["findings"][0]
            return ": ".join(filter(None, ["Halted", plan_report.subject_of(first), first["message"]]))
        case "rollback":
            discarding = ", discarding edits" if event["discardsEdits"] else ""
            return f"The rollback began ({event['reason']}){discarding}."
        case "checks-passed":
            return f"The checks passed: {join_names(event['names'])}."
        case "applied":
            return "Applied."
        case "rolled-back":
            return "Rolled back."
        case "withdrawn":
            return "The rollback was called off."
    return ""
