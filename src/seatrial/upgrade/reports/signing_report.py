"""`report PLAN`, which people read before they sign, and what every report says of the signatures."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from seatrial.model.document import Json, digest_of
from seatrial.model.findings import REPORT_FORMAT, Finding
from seatrial.model.rules.upgrade import APPROVAL_MISSING
from seatrial.model.text import format_time, join_names, pluralize
from seatrial.output.pages import Answer, Items, Page, Section, Table
from seatrial.upgrade.consent import Consent, Signable, consent_to, expiry_of
from seatrial.upgrade.formats import record as records
from seatrial.upgrade.formats.plan import Plan, decode_plan, read_plan_bytes
from seatrial.upgrade.formats.signatures import Signature, Trust, approvals, read_signatures, signature_files
from seatrial.upgrade.reports import plan_report, summary

APPROVALS = "Approvals"
_OWN_LIST = "the record's own allowed signers, which are unverified: pass yours with --allowed-signers"


@dataclass(frozen=True)
class Signers:
    """Who has signed a plan, or the plan of a fleet."""

    plan: Signable
    content: bytes
    signatures: list[Signature]
    # The signatures are judged as at this time.
    when: datetime
    # This is the reader's own list.
    allowed_signers: Path | None
    # It is None where no list says whose keys these are.
    consent: Consent | None

    @classmethod
    def beside(cls, path: Path, content: bytes, plan: Signable, allowed_signers: Path | None) -> Self:
        files, now, consent = signature_files(path), datetime.now(UTC), None
        signatures = read_signatures(content, files)
        if allowed_signers:
            approved = approvals(content, plan.signers, signatures, Trust(allowed_signers))
            consent = consent_to(plan, approved, len(files), now)
        return cls(plan, content, signatures, now, allowed_signers, consent)

    @classmethod
    def in_record(
        cls, folder: Path, content: bytes, plan: Signable, allowed_signers: Path | None, began: datetime
    ) -> Self:
        """Keys must have been valid when the run began."""
        revoked = folder / records.REVOKED_KEYS
        trust = Trust(allowed_signers or folder / records.ALLOWED_SIGNERS, revoked if revoked.exists() else None)
        files = sorted(folder.glob("*.sig")) if trust.allowed_signers.exists() else []
        signatures = read_signatures(content, files)
        approved = approvals(content, plan.signers, signatures, trust, began) if files else []
        return cls(plan, content, signatures, began, allowed_signers, consent_to(plan, approved, len(files), began))

    def faults(self) -> list[Finding]:
        """These are for a record, which must have every signature."""
        fix = "Restore the record's folder from a copy, or check the allowed signers."
        return [
            APPROVAL_MISSING.finding(f"The record has no valid signature by {one}.", fix=fix, variant=one)
            for one in (self.consent.missing if self.consent else ())
        ]

    def verdict(self) -> str:
        """This is for a plan that has not run."""
        if self.consent is None:
            text = (
                "Planned." if self.signatures else f"Planned, and waiting for {join_names(self.plan.signers)} to sign."
            )
        elif self.consent.missing:
            text = f"Planned, and waiting for {join_names(self.consent.missing)} to sign."
        else:
            text = "Planned, and signed by everyone."
        return f"{text} This report shows no run."

    def answer(self) -> Answer:
        policy, lines = self.plan.approvals, list(self._who_signed())
        if policy and policy.distinct:
            lines.append("Each signer needs a key of their own.")
        if policy and policy.valid_for:
            lines.append(f"A signature expires after {policy.valid_for}.")
        return Answer("Who has signed?", lines)

    def _who_signed(self) -> Iterator[str]:
        if (consent := self.consent) is None:
            yield f"It needs the signature of {join_names(self.plan.signers, 10)}."
            count = pluralize(len(self.signatures), "key has", "keys have")
            yield f"{count} signed. --allowed-signers shows whose." if self.signatures else "Nobody has signed yet."
            return
        if consent.signed:
            signed = (f"{signer} ({_made(signature)})" for signer, signature in consent.signed.items())
            yield f"Signed: {join_names(signed, 10)}."
        if consent.missing:
            yield f"Not signed: {join_names(consent.missing, 10)}."
        for signers in consent.shared_keys.values():
            yield f"One key signed for several: {join_names(signers, 10)}."
        yield f"The signatures were checked against {self._basis}."

    @property
    def _basis(self) -> str:
        return f"the allowed signers in {self.allowed_signers}" if self.allowed_signers else _OWN_LIST

    def section(self) -> Section:
        if (consent := self.consent) is None:
            return Section(APPROVALS)
        rows = []
        for signer, signature in consent.signed.items():
            expiry = expiry_of(self.plan, signature, self.when)
            rows.append([signer, "valid", _made(signature), format_time(expiry) if expiry else "never", signature.key])
        rows += [[signer, "missing", "", "", ""] for signer in consent.missing]
        table = Table(["Signer", "Signature", "Made", "Expires", "Key"], rows)
        basis = f"They were checked against {self._basis}. Each time comes from the signer's own clock."
        return Section(APPROVALS, [table, Items([finding.message for finding in consent.findings()]), basis])

    def to_json(self) -> Json:
        data: Json = {
            "signatures": [{"key": one.key, "made": one.made and one.made.isoformat()} for one in self.signatures]
        }
        if consent := self.consent:
            data["approvals"] = [_approval(consent, signer) for signer in self.plan.signers]
        return data


def _made(signature: Signature) -> str:
    return format_time(signature.made) if signature.made else "time not stated"


def _approval(consent: Consent, signer: str) -> Json:
    entry: Json = {"signer": signer, "verified": signer in consent.signed}
    if signature := consent.signed.get(signer):
        others = [one for one in consent.shared_keys.get(signature.key, []) if one != signer]
        entry |= {"key": signature.key, "made": signature.made and signature.made.isoformat(), "alsoFor": others}
    return entry


@dataclass(frozen=True)
class SigningReport:
    plan: Plan
    signers: Signers

    @classmethod
    def of(cls, path: Path, allowed_signers: Path | None = None) -> Self:
        content = read_plan_bytes(path)
        plan = decode_plan(content, str(path))
        return cls(plan, Signers.beside(path, content, plan, allowed_signers))

    @property
    def title(self) -> str:
        return plan_report.title(self.plan)

    def answers(self) -> list[Answer]:
        return [*summary.answers(self.plan), self.signers.answer()]

    def overview(self) -> list[Section]:
        """`approve` shows these after the answers."""
        return [plan_report.steps(self.plan)]

    def page(self) -> Page:
        plan = self.plan
        sections = [*plan_report.body(plan), self.signers.section()]
        appendix = [plan_report.scope(plan, digest_of(self.signers.content)), *plan_report.appendix(plan)]
        return Page(f"Upgrade {self.title}", self.signers.verdict(), "open", self.answers(), sections, appendix)

    def to_json(self) -> Json:
        data = {"format": REPORT_FORMAT, "outcome": "planned", "planDigest": digest_of(self.signers.content)}
        data |= plan_report.summary_of(self.plan) | {"findings": self.plan.findings, "exceptions": self.plan.exceptions}
        return data | self.signers.to_json()
