"""`report`: a record, checked and laid out for people and auditors."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from seatrial.model.document import Json
from seatrial.model.errors import InputError
from seatrial.model.findings import Coverage, Finding, Report
from seatrial.model.rules.upgrade import APPROVAL_MISSING
from seatrial.model.text import count
from seatrial.upgrade.evidence import of_plan
from seatrial.upgrade.evidence.controls import APPROVALS, BASELINE, CONTROLS, DISCLAIMER, PROBLEMS, TIMELINE
from seatrial.upgrade.evidence.sections import Items, Page, Section, Table
from seatrial.upgrade.formats import record as records
from seatrial.upgrade.formats.plan import Plan
from seatrial.upgrade.formats.record import Record
from seatrial.upgrade.formats.signatures import Approval, Trust, approvals
from seatrial.upgrade.halting import HaltError

_ALL = 10_000


@dataclass(frozen=True)
class Evidence:
    # Why the record cannot be trusted, if it cannot.
    faults: list[Finding]
    record: Record | None = None
    plan: Plan | None = None
    approved: dict[str, Approval] | None = None
    is_trust_recorded: bool = True

    @classmethod
    def of(cls, folder: Path, allowed_signers: Path | None = None) -> "Evidence":
        """Keys must have been valid when the run began."""
        try:
            record = Record(folder)
        except HaltError as error:
            return cls(error.findings)
        faults = record.damage()
        try:
            plan = record.plan
        except (InputError, FileNotFoundError):
            if not faults:
                raise
            return cls(faults, record)
        revoked = folder / records.REVOKED_KEYS
        trust = Trust(allowed_signers or folder / records.ALLOWED_SIGNERS, revoked if revoked.exists() else None)
        began = next((datetime.fromisoformat(one["time"]) for one in record.journal.events), None)
        signatures = sorted(folder.glob("*.sig")) if trust.allowed_signers.exists() else []
        approved = (
            approvals((folder / records.PLAN).read_bytes(), plan.signers, signatures, trust, began)
            if signatures
            else {}
        )
        missing = [signer for signer in plan.signers if signer not in approved]
        fix = "Restore the record's folder from a copy, or check the allowed signers."
        faults += [
            APPROVAL_MISSING.finding(f"The record has no valid signature by {one}.", fix=fix, variant=one)
            for one in missing
        ]
        return cls(faults, record, plan, approved, allowed_signers is None)

    def to_json(self) -> Json:
        extra: Json = {"intact": not self.faults}
        if self.record and self.plan:
            approved = self.approved or {}
            extra |= of_plan.summary_of(self.plan) | {
                "outcome": self.record.standing,
                "planDigest": self.record.plan_digest,
                "planFindings": self.plan.findings,
                "exceptions": self.plan.exceptions,
                "approvals": [
                    {"signer": one, "verified": one in approved}
                    | ({"key": approved[one].key} if one in approved else {})
                    for one in self.plan.signers
                ],
                "timeline": [
                    {key: value for key, value in one.items() if key != "previous"}
                    for one in self.record.journal.events
                ],
                "controls": [one._asdict() for one in CONTROLS],
                "disclaimer": DISCLAIMER,
            }
        return Report(self.faults, Coverage(not_checked=self.plan.unverified if self.plan else []), extra).to_json()

    def page(self) -> Page:
        record, plan = self.record, self.plan
        faults = (
            [of_plan.findings((one.to_json() for one in self.faults), "Faults of this record")] if self.faults else []
        )
        if not (record and plan):
            return Page("Upgrade record", "The record is damaged.", False, faults)
        events = record.journal.events
        problems = [finding for one in events for finding in one.get("findings", [])]
        integrity = (
            "The record cannot be trusted: see its faults."
            if self.faults
            else "The record is intact, and every required signature is valid."
        )
        sections = [
            *faults,
            of_plan.scope(plan),
            of_plan.owners(plan, _ALL),
            self._approvals(record, plan),
            of_plan.findings(plan.findings, most=_ALL),
            of_plan.exceptions(plan, _ALL),
            of_plan.unverified(plan),
            of_plan.matrix(plan),
            of_plan.rollback_test(plan),
            of_plan.steps(plan),
            Section(
                TIMELINE,
                [
                    Table(
                        ["Time (UTC)", "Event"],
                        [[one["time"][:19].replace("T", " "), text] for one in events if (text := _told(one))],
                    )
                ],
            ),
            of_plan.findings(problems, PROBLEMS, _ALL),
            Section(
                BASELINE,
                [
                    "What the record keeps of the state before each change.",
                    Table(["File", "Digest"], [[one["file"], one["digest"]] for one in record.journal.find("saved")]),
                ],
            ),
            Section(
                "Controls",
                [
                    DISCLAIMER,
                    Table(
                        ["Framework", "Control", "Subject", "Evidence"],
                        [[*one[:3], ", ".join(one.evidence)] for one in CONTROLS],
                    ),
                ],
            ),
        ]
        verdict = f"{record.standing.replace('-', ' ').capitalize()}. {integrity}"
        return Page(f"Upgrade {plan.name}", verdict, not self.faults, [one for one in sections if one.blocks])

    def _approvals(self, record: Record, plan: Plan) -> Section:
        approved = self.approved or {}
        rows = [[one, "valid", approved[one].key] if one in approved else [one, "missing", ""] for one in plan.signers]
        trust = (
            "the allowed signers that the run was given"
            if self.is_trust_recorded
            else "the allowed signers given to this report"
        )
        return Section(
            APPROVALS,
            [
                Items([f"Plan: {record.plan_digest}", f"Verified against {trust}."]),
                Table(["Signer", "Signature", "Key"], rows),
            ],
        )


def _told(event: Json) -> str:
    """Nothing for an event that only matters to a resumed run."""
    match event["event"]:
        case "run":
            return f"Started by {event['user'] or 'an unknown user'}, in context {event['context']}."
        case "saved" if "objects" in event:
            return f"Took the snapshot: {count(event['objects'], 'object')}."
        case "step":
            return f"{'Rollback' if event['phase'] == 'rollback' else 'Step'}: {event['text']}"
        case "installed":
            return f"Applied the CRD {event['key']}."
        case "trim":
            return f"Trimmed the storedVersions of {event['name']} to {event['version']}."
        case "wave":
            return f"Wave {event['wave']}: {count(event['objects'], 'object')}."
        case "halted":
            first = event["findings"][0]
            return ": ".join(filter(None, ["Halted", of_plan.subject_of(first), first["message"]]))
        case "rollback":
            return f"The rollback began ({event['reason']}){', discarding edits' * event['discardsEdits']}."
    return {"applied": "Applied.", "rolled-back": "Rolled back.", "withdrawn": "The rollback was called off."}.get(
        event["event"], ""
    )
