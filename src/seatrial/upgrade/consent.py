"""Whether the signatures beside a plan are enough: one for each signer, fresh, and by distinct keys if it asks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from seatrial.kube.durations import parse_duration
from seatrial.model.findings import Finding
from seatrial.model.rules.upgrade import APPROVAL_MISSING
from seatrial.model.text import format_time, join_names, pluralize
from seatrial.upgrade.formats.fleet_plan import FleetPlan
from seatrial.upgrade.formats.plan import Plan
from seatrial.upgrade.formats.signatures import Approval, Signature

Signable = Plan | FleetPlan

_CLOCK_SKEW = timedelta(minutes=5)


@dataclass(frozen=True)
class Consent:
    # By signer, this is the signature that counts.
    signed: dict[str, Signature]
    # By signer, this says why none does.
    missing: dict[str, str]

    def findings(self) -> list[Finding]:
        return [
            APPROVAL_MISSING.finding(f"{one} has not approved the plan: {why}.", variant=one, extra={"signer": one})
            for one, why in self.missing.items()
        ]

    @property
    def shared_keys(self) -> dict[str, list[str]]:
        """Returns, by key, the signers for whom one key has signed together."""
        signers = defaultdict(list)
        for signer, signature in self.signed.items():
            signers[signature.key].append(signer)
        return {key: own for key, own in signers.items() if len(own) > 1}


def consent_to(
    plan: Signable, approvals: Sequence[Approval], files: int, now: datetime, began: datetime | None = None
) -> Consent:
    """`files` counts the signatures beside the plan, valid or not.

    Once a run `began`, a signature counts if it had not expired by then. It may have been made again since.
    """

    def is_fresh(signature: Signature) -> bool:
        end = expiry_of(plan, signature, now)
        return end is None or end > (began or now)

    given = {signer: [one.signature for one in approvals if one.signer == signer] for signer in plan.signers}
    fresh = {signer: list(filter(is_fresh, own)) for signer, own in given.items()}
    signed = _with_distinct_keys(fresh)
    if not (plan.approvals and plan.approvals.distinct):
        signed |= {signer: own[0] for signer, own in fresh.items() if own and signer not in signed}
    missing = {}
    for signer in (one for one in plan.signers if one not in signed):
        if fresh[signer]:
            keys = {one.key for one in fresh[signer]}
            others = join_names(other for other, signature in signed.items() if signature.key in keys)
            missing[signer] = f"their key already counts for {others}, and the plan asks for distinct keys"
        elif given[signer]:
            ends = [end for one in given[signer] if (end := expiry_of(plan, one, now))]
            missing[signer] = f"their signature expired on {format_time(max(ends))}"
        elif files:
            missing[signer] = f"none of {pluralize(files, 'signature')} beside it is theirs for these bytes"
        else:
            missing[signer] = "it has no signature"
    return Consent({signer: signed[signer] for signer in plan.signers if signer in signed}, missing)


def expiry_of(plan: Signable, signature: Signature, now: datetime) -> datetime | None:
    """A signature with no time, or with one in the future, is taken to be as old as the plan."""
    if not (plan.approvals and plan.approvals.valid_for):
        return None
    made = signature.made if signature.made and signature.made <= now + _CLOCK_SKEW else plan.created
    return made + timedelta(seconds=parse_duration(plan.approvals.valid_for))


def _with_distinct_keys(candidates: Mapping[str, Sequence[Signature]]) -> dict[str, Signature]:
    """Gives as many signers as possible a key of their own. This is a bipartite matching."""
    holders: dict[str, Approval] = {}

    def assign(signer: str, tried: set[str]) -> bool:
        for signature in candidates[signer]:
            if signature.key in tried:
                continue
            tried.add(signature.key)
            if signature.key not in holders or assign(holders[signature.key].signer, tried):
                holders[signature.key] = Approval(signer, signature)
                return True
        return False

    for signer in candidates:
        assign(signer, set())
    return {one.signer: one.signature for one in holders.values()}
