"""`report PLAN`: what people read before they sign, and who has signed so far."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from seatrial.model.document import Json, digest_of
from seatrial.model.findings import REPORT_FORMAT
from seatrial.model.text import format_time, join_names, pluralize
from seatrial.output.pages import Answer, Block, Items, Page, Section, Table, Tone
from seatrial.upgrade.consent import Consent, consent_to, expiry_of
from seatrial.upgrade.formats.plan import Plan, decode_plan, read_plan_bytes
from seatrial.upgrade.formats.signatures import Signature, Trust, approvals, read_signatures, signature_files
from seatrial.upgrade.reports import plan_report, summary

APPROVALS = "Approvals"


@dataclass(frozen=True)
class SigningReport:
    plan: Plan
    content: bytes
    signatures: list[Signature]
    now: datetime
    # Both are None without a list of allowed signers, since nothing then says whose keys these are.
    allowed_signers: Path | None
    consent: Consent | None

    @classmethod
    def of(cls, path: Path, allowed_signers: Path | None = None) -> "SigningReport":
        content, files, now = read_plan_bytes(path), signature_files(path), datetime.now(UTC)
        plan, consent = decode_plan(content, str(path)), None
        signatures = read_signatures(content, files)
        if allowed_signers:
            approved = approvals(content, plan.signers, signatures, Trust(allowed_signers))
            consent = consent_to(plan, approved, len(files), now)
        return cls(plan, content, signatures, now, allowed_signers, consent)

    def answers(self) -> list[Answer]:
        return [*summary.answers(self.plan), Answer(summary.SIGNED, list(self._who_signed()))]

    def page(self) -> Page:
        plan = self.plan
        basis = f"the allowed signers in {self.allowed_signers}"
        signed = approvals_section(plan, self.consent, self.now, basis) if self.consent else Section(APPROVALS)
        sections = [*plan_report.body(plan), signed]
        appendix = [plan_report.scope(plan, digest_of(self.content)), *plan_report.appendix(plan)]
        verdict, tone = self._verdict()
        return Page(f"Upgrade {plan_report.title(plan)}", verdict, tone, self.answers(), sections, appendix)

    def to_json(self) -> Json:
        signatures = [{"key": one.key, "made": one.made and one.made.isoformat()} for one in self.signatures]
        data = {"format": REPORT_FORMAT, "outcome": "planned", "planDigest": digest_of(self.content)}
        data |= plan_report.summary_of(self.plan) | {"findings": self.plan.findings, "exceptions": self.plan.exceptions}
        signed = {"approvals": approvals_json(self.plan, self.consent)} if self.consent else {}
        return data | signed | {"signatures": signatures}

    def _verdict(self) -> tuple[str, Tone]:
        if self.consent and not self.consent.missing:
            return "Planned, and signed by everyone. Nothing has been changed yet.", "open"
        waiting = self.consent.missing if self.consent else [] if self.signatures else self.plan.signers
        text = f"Planned, and waiting for {join_names(waiting)} to sign." if waiting else "Planned."
        return f"{text} Nothing has been changed yet.", "open"

    def _who_signed(self) -> Iterator[str]:
        if self.consent:
            yield from who_signed(self.plan, self.consent)
            return
        yield f"It needs the signature of {join_names(self.plan.signers, 10)}."
        if self.signatures:
            count = pluralize(len(self.signatures), "key has", "keys have")
            yield f"{count} signed. To see whose they are, give `seatrial report` your --allowed-signers."
        else:
            yield "Nobody has signed yet."
        yield from _policy(self.plan)


def who_signed(plan: Plan, consent: Consent) -> Iterator[str]:
    if consent.signed:
        signed = (f"{signer} ({_made(signature)})" for signer, signature in consent.signed.items())
        yield f"Signed: {join_names(signed, 10)}."
    if consent.missing:
        yield f"Not signed: {join_names(consent.missing, 10)}."
    for signers in consent.shared_keys.values():
        yield f"One key signed for several: {join_names(signers, 10)}."
    yield from _policy(plan)


def _policy(plan: Plan) -> Iterator[str]:
    if plan.approvals and plan.approvals.distinct:
        yield "Each signer needs a key of their own."
    if plan.approvals and plan.approvals.valid_for:
        yield f"A signature expires after {plan.approvals.valid_for}."


def _made(signature: Signature) -> str:
    return format_time(signature.made) if signature.made else "time not stated"


def approvals_section(plan: Plan, consent: Consent, now: datetime, basis: str) -> Section:
    rows = []
    for signer, signature in consent.signed.items():
        expiry = expiry_of(plan, signature, now)
        rows.append([signer, "valid", _made(signature), format_time(expiry) if expiry else "never", signature.key])
    rows += [[signer, "missing", "", "", ""] for signer in consent.missing]
    blocks: Sequence[Block] = [
        Table(["Signer", "Signature", "Made", "Expires", "Key"], rows),
        Items([finding.message for finding in consent.findings()]),
        f"They were checked against {basis}. Each time is signed, and comes from the signer's own clock.",
    ]
    return Section(APPROVALS, list(blocks))


def approvals_json(plan: Plan, consent: Consent) -> list[Json]:
    entries = []
    for signer in plan.signers:
        entry: Json = {"signer": signer, "verified": signer in consent.signed}
        if signature := consent.signed.get(signer):
            others = [one for one in consent.shared_keys.get(signature.key, []) if one != signer]
            entry |= {"key": signature.key, "made": signature.made and signature.made.isoformat(), "alsoFor": others}
        entries.append(entry)
    return entries
