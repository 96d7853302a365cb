"""The comparisons of a rollout."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from seatrial.authz import compare
from seatrial.authz.decisions import ABSENT, Answer, Entry, Request
from seatrial.authz.engine import Service
from seatrial.model.rules import authz as rules
from seatrial.operator import gate
from seatrial.operator.asking import CONCURRENCY, Side
from seatrial.operator.revision import Copy
from seatrial.operator.scrubbing import Scrubber
from seatrial.operator.status import Comparison, RevisionRef

_DENIALS = (False, "EFFECT_DENY")


class Outcome(NamedTuple):
    comparison: Comparison
    # The fingerprint of the candidate's answers to its own requests.
    decisions: str


@dataclass(frozen=True, repr=False)
class Trial:
    candidate: Side
    candidate_ref: RevisionRef
    serving: Copy | None
    serving_ref: RevisionRef | None
    has_differed: bool

    @property
    def sides(self) -> gate.Sides:
        copies = [self.candidate.copy, *filter(None, [self.serving])]
        scrubber = Scrubber(value for copy in copies for value in copy.secret_values)
        are_secret = any("requests" in copy.revision.secrets for copy in copies)
        return gate.Sides(self.candidate.engine, self.serving_ref, self.candidate_ref, scrubber, are_secret)

    async def against(self, baseline: Side) -> Outcome:
        if not baseline.pods:
            outcome = await self.alone(gate.FIRST_REVISION)
            has_failed = outcome.comparison.reason == gate.FAILED
            return outcome if has_failed else outcome._replace(comparison=gate.without_baseline(self.sides))
        async with baseline.connect() as old, self.candidate.connect() as new:
            if self.candidate.copy.revision.node:
                new.snapshot = old.snapshot
            return await self.between(old, new)

    async def between(self, old: Service, new: Service) -> Outcome:
        engine, copy = self.candidate.engine, self.candidate.copy
        entries = requests_of_both(self.serving.entries if self.serving else [], copy.entries)
        found = await compare.compare(engine, old, new, entries, CONCURRENCY)
        if copy.revision.node and copy.schema is None:
            # These requests are asked again, when the declared schema is compared.
            found.differences = [one for one in found.differences if not _is_unknown_to_both(one)]
            if not (found.baseline_answers or found.differences or self.has_differed):
                # The datastore has no schema yet, so there are no decisions to keep.
                return await self.alone(gate.FIRST_REVISION, new)
        answered = await compare.answers_of(engine, new, copy.own_requests, CONCURRENCY)
        return Outcome(gate.judge(self.sides, found, self.has_differed), compare.fingerprint(answered))

    async def alone(self, reason: str, service: Service | None = None) -> Outcome:
        side, requests = self.candidate, self.candidate.copy.own_requests
        answered = await (
            compare.answers_of(side.engine, service, requests, CONCURRENCY) if service else side.answers(requests)
        )
        passed_over = Counter(entry.reason for entry in side.copy.entries if not isinstance(entry, Request))
        found = compare.Comparison(len(answered), passed_over, baseline_allows=sum(one.allows for _, one in answered))
        for request, answer in answered:
            if side.is_failure(answer):
                found.differences.append(compare.Difference(rules.DECISION_FAILED, request, Answer(), answer))
            elif reason == gate.FIRST_REVISION and answer.allows and _expects_denial(request, answer):
                found.differences.append(compare.Difference(rules.EXPECTATION_UNMET, request, answer, answer))
        return Outcome(gate.judge_alone(self.sides, found, reason), compare.fingerprint(answered))


def requests_of_both(old: list[Entry], new: list[Entry]) -> list[Entry]:
    """Only the candidate's `expect` can approve a difference, since only that was reviewed with this change."""
    kept = {entry.key for entry in new if isinstance(entry, Request)}
    dropped = {entry.key: entry for entry in reversed(old) if isinstance(entry, Request) and entry.key not in kept}
    return [*new, *(one._replace(expect=ABSENT, file=f"{one.file} (serving)") for one in reversed(dropped.values()))]


def _is_unknown_to_both(difference: compare.Difference) -> bool:
    return difference.baseline.is_unknown and difference.candidate.is_unknown


def _expects_denial(request: Request, answer: Answer) -> bool:
    return request.expect in _DENIALS and not answer.meets(request.expect)
