"""Decides what a comparison means for a rollout, and computes the digest by which a person accepts it."""

from collections import Counter
from dataclasses import dataclass

from seatrial.authz import compare, report
from seatrial.authz.coverage import RuleCoverage
from seatrial.authz.decisions import DecisionResult, exact_json, json_digest
from seatrial.authz.engine import Engine
from seatrial.authz_operator.status import ComparisonStatus, DifferenceStatus, RevisionRef
from seatrial.model.redaction import SecretWordRedactor
from seatrial.model.rules import authz as rules
from seatrial.model.text import pluralize, shorten

MATCHED, FIRST_REVISION, UNCHANGED, PROMOTED = "Matched", "FirstRevision", "DecisionsUnchanged", "Promoted"
DIFFER, DIFFERED_EARLIER, UNSTABLE = "DecisionsDiffer", "DifferedEarlier", "DecisionUnstable"
FAILED, NOTHING_ALLOWED, NO_BASELINE = "DecisionFailed", "NothingAllowed", "BaselineUnavailable"
LOCKED_OUT, ADOPTION_INCOMPLETE, ROLLED_BACK = "ClientsLockedOut", "AdoptionIncomplete", "RolledBack"
# The cause of these may pass.
UNANSWERED = (FAILED, NO_BASELINE)
# These hold a change for what clients would meet, and not for a decision.
CLIENT_RULES = LOCKOUT_RULE, ADOPTION_RULE = "clients-locked-out", "adoption-incomplete"
_SHOWN = 50


@dataclass(frozen=True)
class GateInput:
    engine: Engine
    baseline: RevisionRef | None
    candidate: RevisionRef
    redactor: SecretWordRedactor
    are_requests_secret: bool


def evaluate(inputs: GateInput, found: compare.DecisionComparison, has_differed: bool) -> ComparisonStatus:
    """`has_differed` says whether an earlier comparison of the same two showed differences."""
    asked = pluralize(found.asked_count, "request")
    if found.count(rules.DECISION_FAILED):
        if found.candidate_answers == found.asked_count and not found.baseline_answers:
            return without_baseline(inputs)
        return _summary(inputs, found, FAILED, f"{_counts(found)} in {asked}. A failed request cannot be promoted.")
    if found.count(rules.DECISION_UNSTABLE):
        message = f"{_counts(found)} in {asked}. The serving revision contradicts itself."
        return _summary(inputs, found, UNSTABLE, message)
    if found.differences:
        return _summary(inputs, found, DIFFER, f"{_counts(found)} in {asked}.", is_promotable=True)
    # A fix for a policy that let nobody in shows by its own test that the requests can be allowed.
    if not (found.baseline_allows or any(one.candidate.allows for one in found.intended)):
        message = f"The serving revision allows none of {asked}, so a match proves nothing. Add one that it allows."
        return _summary(inputs, found, NOTHING_ALLOWED, message, is_promotable=bool(found.intended))
    if has_differed:
        message = "Decisions match now, but differed earlier, so they depend on something besides the request."
        return _summary(inputs, found, DIFFERED_EARLIER, message, is_promotable=True)
    intended = f", but for {pluralize(len(found.intended), 'expected change')}" if found.intended else ""
    return _summary(inputs, found, MATCHED, f"Decisions match on {asked}{intended}.")


def evaluate_alone(inputs: GateInput, found: compare.DecisionComparison, reason: str) -> ComparisonStatus:
    """Evaluates a revision that replaces no decisions. `found` holds its failures and its unmet expectations."""
    asked = pluralize(found.asked_count, "request")
    if found.count(rules.DECISION_FAILED):
        return _summary(inputs, found, FAILED, f"{_counts(found)} in {asked}. A failed request cannot be promoted.")
    if found.differences:
        return _summary(inputs, found, DIFFER, f"{_counts(found)} in {asked}, against `expect`.", is_promotable=True)
    why = "There is nothing to compare it with" if reason == FIRST_REVISION else "It has the same pods and policy"
    return _summary(inputs, found, reason, f"{why}. It answers {asked}, and allows {found.baseline_allows:,}.")


def without_baseline(inputs: GateInput) -> ComparisonStatus:
    """This can be promoted, or a revision whose certificate or password has expired could never be replaced."""
    message = "The serving revision answers no request, so nothing was compared. The candidate answers all of its own."
    return _summary(inputs, compare.DecisionComparison(), NO_BASELINE, message, is_promotable=True)


def with_obstacles(inputs: GateInput, comparison: ComparisonStatus, found: list[DifferenceStatus]) -> ComparisonStatus:
    """Adds what clients would meet besides decisions. It can be promoted if the decisions pass, or could be."""
    if not found:
        return comparison
    has_passed = admission(comparison, None) is not None
    reason = LOCKED_OUT if any(one.rule == LOCKOUT_RULE for one in found) else ADOPTION_INCOMPLETE
    accepted = [_revisions(inputs), comparison.digest, [[one.source, one.message] for one in found]]
    return comparison.replace(
        reason=reason if has_passed else comparison.reason,
        message=" ".join([comparison.message, *(one.message for one in found[:3])]),
        digest=json_digest(accepted) if has_passed or comparison.digest else "",
        counts=dict(Counter(one.rule for one in found)) | comparison.counts,
        differences=[*found, *comparison.differences][:_SHOWN],
    )


def with_unreached(inputs: GateInput, comparison: ComparisonStatus, coverage: RuleCoverage) -> ComparisonStatus:
    """This only informs. It changes neither the verdict nor the digest."""
    if not (findings := coverage.findings()):
        return comparison
    unreached = [
        DifferenceStatus(
            rule=one.rule,
            source=str(one.location or "spec.policy"),
            message=shorten(f"{inputs.redactor.text(one.headline)}: {inputs.redactor.text(one.message)}", 500),
        )
        for one in findings[:_SHOWN]
    ]
    what = f"No request reaches {pluralize(len(findings), 'changed rule')}"
    what = "It is not known which changed rules the requests reach" if coverage.failure else what
    remark = f"{what} ({rules.POLICY_RULE_UNREACHED.name}): see status.comparison.unreached."
    return comparison.replace(message=f"{comparison.message} {remark}", unreached=unreached)


def admission(comparison: ComparisonStatus, promote: str | None) -> str | None:
    """Returns the reason for which the candidate passes, or None if it is held."""
    if comparison.reason in (MATCHED, FIRST_REVISION, UNCHANGED):
        return comparison.reason
    return PROMOTED if comparison.digest and promote == comparison.digest else None


def is_final(comparison: ComparisonStatus, promote: str | None) -> bool:
    """Asking until a difference happens not to show would open the gate, so only a promotion asks again."""
    return comparison.reason in (DIFFER, DIFFERED_EARLIER, UNSTABLE) and not admission(comparison, promote)


def _summary(
    inputs: GateInput, found: compare.DecisionComparison, reason: str, message: str, *, is_promotable: bool = False
) -> ComparisonStatus:
    return ComparisonStatus(
        reason=reason,
        message=message,
        digest=_digest(inputs, found, reason) if is_promotable else "",
        requests=found.asked_count,
        passed_over=found.skipped.total(),
        intended=len(found.intended),
        counts=_by_rule(found),
        differences=[
            _difference_status(inputs, difference) for difference in report.by_severity(found.differences)[:_SHOWN]
        ],
    )


def _digest(inputs: GateInput, found: compare.DecisionComparison, reason: str) -> str:
    """It names no cluster or namespace, so one reviewed digest serves wherever the same change is held."""
    differences = sorted(
        [one.request.key.hex(), one.rule.name, one.baseline.text.decode(), one.candidate.text.decode()]
        for one in found.differences
    )
    return json_digest({"format": 1, "revisions": _revisions(inputs), "reason": reason, "differences": differences})


def _revisions(inputs: GateInput) -> list[list[str] | None]:
    return [
        [ref.version, ref.configuration, ref.policy, ref.requests, ref.credentials] if ref else None
        for ref in (inputs.baseline, inputs.candidate)
    ]


def _by_rule(found: compare.DecisionComparison) -> dict[str, int]:
    return dict(Counter(difference.rule.name for difference in report.by_severity(found.differences)))


def _counts(found: compare.DecisionComparison) -> str:
    return ", ".join(f"{number:,} {rule}" for rule, number in _by_rule(found).items())


def _difference_status(inputs: GateInput, difference: compare.DecisionDifference) -> DifferenceStatus:
    def redacted(answer: DecisionResult) -> DecisionResult:
        clean = inputs.redactor.value
        return answer._replace(value=clean(answer.value), detail=clean(answer.detail), error=clean(answer.error))

    finding = report.finding(
        inputs.engine,
        difference._replace(
            request=difference.request._replace(expect=inputs.redactor.value(difference.request.expect)),
            baseline=redacted(difference.baseline),
            candidate=redacted(difference.candidate),
            again=difference.again and redacted(difference.again),
        ),
    )
    request = "" if inputs.are_requests_secret else shorten(exact_json(finding.extra["request"]).decode(), 1000)
    return DifferenceStatus(rule=finding.rule, source=str(finding.location), request=request, message=finding.message)
