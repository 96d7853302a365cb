"""Turns a comparison into findings. Every request and answer is redacted first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from seatrial.authz.compare import DecisionComparison, DecisionDifference
from seatrial.authz.decisions import ABSENT, NOT_A_DECISION, SKIPPED, UNIT_TEST, DecisionResult, exact_json, json_digest
from seatrial.authz.engine import Engine
from seatrial.model.document import Json
from seatrial.model.findings import Coverage, Finding, Report, Rule
from seatrial.model.redaction import CredentialRedactor
from seatrial.model.rules import authz as rules
from seatrial.model.text import pluralize, shorten

_SEVERITY_ORDER = (
    rules.ACCESS_WIDENED,
    rules.ACCESS_NARROWED,
    rules.DECISION_CHANGED,
    rules.DECISION_UNSTABLE,
    rules.DECISION_FAILED,
    rules.EXPECTATION_UNMET,
)
_NOT_MEANT_TO_BE_ASKED = (NOT_A_DECISION.reason, SKIPPED.reason, UNIT_TEST.reason)
_INTENDED = {rules.ACCESS_WIDENED.name: "Gains access", rules.ACCESS_NARROWED.name: "Loses access"}
_MOST_INTENDED = 10
_DROPPED = "Only the baseline's tests ask this. If it is intended, keep the test, and make it expect the new decision."


@dataclass(frozen=True, slots=True)
class _RequestFinding(Finding):
    """It is about a request, which has no CRD or object to be named by."""

    subject: str = ""

    @property
    def headline(self) -> str:
        return self.subject


def finding_about(subject: str, rule: Rule, message: str, fix: str = "", **details: Any) -> Finding:
    return _RequestFinding(
        rule.name, rule.severity, message, fix or rule.advice, subject=subject, unverified=rule.unverified, **details
    )


def report(engine: Engine, comparison: DecisionComparison, is_one_service: bool = False) -> Report:
    differences = by_severity(comparison.differences)
    findings = _with_unique_ids([finding(engine, difference) for difference in differences])
    if not comparison.baseline_allows and (comparison.baseline_answers or not comparison.count(rules.DECISION_FAILED)):
        asked = pluralize(comparison.asked_count, "request")
        message = f"The baseline allows none of {asked}, so a match would prove nothing."
        message = message if comparison.asked_count else "There is no request to ask."
        findings.append(finding_about("The comparison", rules.NOTHING_ALLOWED, message))
    if comparison.baseline_allows:  # Otherwise a finding says already that it proves nothing.
        findings += _incomplete(comparison, is_one_service)
    counts = {"requests": comparison.asked_count, "allowedByBaseline": comparison.baseline_allows}
    coverage = Coverage(counts, dict(comparison.skipped), ["every request that is not in the files"])
    intended = [finding(engine, difference) for difference in by_severity(comparison.intended)]
    listed = [{"change": one.rule, "location": one.to_json()["location"]} | one.extra for one in intended]
    kinds = Counter("repaired" if one.rule == rules.DECISION_FAILED.name else one.rule for one in intended)
    changes = ", ".join(f"{number:,} {kind}" for kind, number in kinds.items())
    remarks = [f"Intended, since they agree with `expect`: {changes}."] if intended else []
    access = [f"{_INTENDED[one.rule]}: {one.headline} ({one.location})" for one in intended if one.rule in _INTENDED]
    remarks += access[:_MOST_INTENDED]
    if len(access) > _MOST_INTENDED:
        remarks.append(f"And {len(access) - _MOST_INTENDED:,} more. `--output json` lists them all.")
    return Report(findings, coverage, {"intended": listed}, remarks)


def _incomplete(comparison: DecisionComparison, is_one_service: bool) -> Iterator[Finding]:
    rule = rules.COMPARISON_INCOMPLETE
    if unasked := {reason: n for reason, n in comparison.skipped.items() if reason not in _NOT_MEANT_TO_BE_ASKED}:
        message = f"{pluralize(sum(unasked.values()), 'request')} could not be asked, so a change there would not show."
        yield finding_about("The comparison", rule, message, variant="unasked", extra={"passedOver": unasked})
    if is_one_service:
        message = "The baseline and the candidate have the same address, so a match proves nothing."
        yield finding_about("The comparison", rule, message, "Give the address of each service.", variant="address")


def by_severity(differences: list[DecisionDifference]) -> list[DecisionDifference]:
    return sorted(differences, key=lambda difference: _SEVERITY_ORDER.index(difference.rule))


def finding(engine: Engine, difference: DecisionDifference) -> Finding:
    redactor = CredentialRedactor(difference.request.body)
    request = difference.request._replace(body=redactor.clean(difference.request.body))
    sides = {"baseline": difference.baseline, "candidate": difference.candidate, "baselineAgain": difference.again}
    shown = {side: redactor.clean(_as_json(answer)) for side, answer in sides.items() if answer}
    if request.expect is not ABSENT:
        shown["expect"] = {"decision": redactor.clean(request.expect)}
    return finding_about(
        shorten(engine.describe(request), 200),
        difference.rule,
        _message(difference, _described(shown)),
        _DROPPED if request.is_dropped and not difference.rule.unverified else "",
        location=request.location,
        variant=json_digest(request.body),
        extra={"request": request.body} | shown,
    )


def _as_json(answer: DecisionResult) -> Json:
    if answer.error:
        return {"error": answer.error}
    decision = {"undefined": True} if answer.value is ABSENT else {"decision": answer.value}
    return decision | ({"detail": answer.detail} if answer.detail else {})


def _described(answers: dict[str, Json]) -> dict[str, str]:
    """Long decisions are shown from shortly before the place where they differ."""
    texts = {side: _describe_decision(answer) for side, answer in answers.items() if "error" not in answer}
    columns = enumerate(zip(*texts.values(), strict=False))
    alike = next((at for at, letters in columns if len(set(letters)) > 1), 0)
    if alike > 40 and max(map(len, texts.values())) > 120:
        texts = {side: shorten(f"...{text[alike - 30 :]}", 120) for side, text in texts.items()}
    errors = {side: shorten(answer["error"], 300) for side, answer in answers.items() if "error" in answer}
    return {side: shorten(text, 200) for side, text in texts.items()} | errors


def _describe_decision(answer: Json) -> str:
    detail = f" with {exact_json(answer['detail']).decode()}" if "detail" in answer else ""
    return exact_json(answer.get("decision", ABSENT)).decode() + detail


def _message(difference: DecisionDifference, shown: dict[str, str]) -> str:
    if difference.rule is rules.DECISION_FAILED:
        failed = [side for side in ("baseline", "candidate") if getattr(difference, side).error]
        return " ".join(f"The {side} failed: {shown[side].rstrip('.')}." for side in failed)
    if difference.rule is rules.DECISION_UNSTABLE:
        return f"The baseline said {shown['baseline']}, and then {shown['baselineAgain']}."
    if difference.rule is rules.EXPECTATION_UNMET:
        return f"The decision is {shown['candidate']}, and {shown['expect']} is expected."
    before, after = (
        "has no such permission" if getattr(difference, side).is_unknown else f"says {shown[side]}"
        for side in ("baseline", "candidate")
    )
    expected = f", where {shown['expect']} is expected" if "expect" in shown else ""
    return f"The baseline {before}, and the candidate {after}{expected}."


def _with_unique_ids(findings: list[Finding]) -> list[Finding]:
    """Requests that differ only in a credential look alike once it is gone, and each still needs an id."""
    seen: Counter[str] = Counter()
    apart = []
    for one in findings:
        apart.append(replace(one, variant=f"{one.variant} {seen[one.id]}") if seen[one.id] else one)
        seen[one.id] += 1
    return apart
