"""Asks two services the same requests, and keeps what differs."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from seatrial.authz.decisions import ABSENT, DecisionRequest, DecisionResult, RequestEntry
from seatrial.authz.engine import DecisionService, Engine
from seatrial.kube.concurrency import for_each
from seatrial.model.document import digest_of
from seatrial.model.findings import Rule
from seatrial.model.progress import Progress
from seatrial.model.rules import authz as rules

_ASKED_AGAIN = 2
# After this many calls in a row that nothing answered, the rest would only wait for their timeouts.
_UNANSWERED_CALLS = 100


class DecisionDifference(NamedTuple):
    rule: Rule
    request: DecisionRequest
    baseline: DecisionResult
    candidate: DecisionResult
    # The baseline's other answer, if it is unstable.
    again: DecisionResult | None = None


@dataclass
class DecisionComparison:
    asked_count: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    # Each distinct request appears once.
    differences: list[DecisionDifference] = field(default_factory=list)
    intended: list[DecisionDifference] = field(default_factory=list)
    baseline_answers: int = 0
    baseline_allows: int = 0
    candidate_answers: int = 0

    def count(self, rule: Rule) -> int:
        return sum(difference.rule is rule for difference in self.differences)


def classify(baseline: DecisionResult, candidate: DecisionResult) -> Rule | None:
    """Returns None for a match. A permission that a schema does not have is held by nobody there."""
    if baseline.has_failed or candidate.has_failed or (baseline.is_unknown and candidate.is_unknown):
        return rules.DECISION_FAILED
    if baseline is candidate:
        return None
    if baseline.allows != candidate.allows:
        return rules.ACCESS_WIDENED if candidate.allows else rules.ACCESS_NARROWED
    return None if baseline.text == candidate.text else rules.DECISION_CHANGED


def is_intended(difference: DecisionDifference, tests: Sequence[DecisionRequest]) -> bool:
    """`tests` ask the same, each with an `expect`. One that the baseline meets says nothing about what else changed."""
    baseline, candidate = difference.baseline, difference.candidate
    if not tests or difference.rule in (rules.DECISION_UNSTABLE, rules.EXPECTATION_UNMET):
        return False
    if difference.rule is rules.DECISION_FAILED and not _is_repaired(baseline, candidate):
        return False
    # An undefined decision meets `false`, and a policy may still come to say so itself. An error has no value either.
    is_new = baseline.value is ABSENT
    is_new |= any(test.has_its_detail(candidate) and not test.has_its_detail(baseline) for test in tests)
    return all(test.is_met_by(candidate) and (is_new or not test.is_met_by(baseline)) for test in tests)


def _is_repaired(baseline: DecisionResult, candidate: DecisionResult) -> bool:
    return baseline.has_failed and not baseline.is_unreachable and not candidate.error


def _is_obsolete(request: DecisionRequest, baseline: DecisionResult, candidate: DecisionResult) -> bool:
    """A request that lets nobody in on either side, since the baseline cannot answer it, may be deleted."""
    is_answered = not (baseline.is_unreachable or candidate.is_unreachable)
    return request.is_dropped and is_answered and bool(baseline.error) and not candidate.allows


def requests_of_both(old: Iterable[RequestEntry], new: Iterable[RequestEntry]) -> Iterator[RequestEntry]:
    """Only the candidate's `expect` can approve a difference, since only that was reviewed with this change."""
    asked = set()
    for entry in new:
        if isinstance(entry, DecisionRequest):
            asked.add(entry.key)
        yield entry
    for entry in old:
        if isinstance(entry, DecisionRequest) and entry.key not in asked:
            asked.add(entry.key)
            yield entry._replace(expect=ABSENT, is_dropped=True)


async def compare(
    engine: Engine,
    baseline: DecisionService,
    candidate: DecisionService,
    entries: Iterable[RequestEntry],
    concurrency: int,
    progress: Progress | None = None,
) -> DecisionComparison:
    run = _ComparisonRun(baseline, candidate, progress or Progress())
    await for_each(engine.batches(run.requests(entries)), run.compare_batch, concurrency)
    return run.finish()


class _ComparisonRun:
    def __init__(self, baseline: DecisionService, candidate: DecisionService, progress: Progress) -> None:
        self._baseline, self._candidate, self._progress = baseline, candidate, progress
        self._result, self._unanswered_calls = DecisionComparison(), 0
        # A log may hold a request without the `expect` that a later file gives it.
        self._tests: dict[bytes, list[DecisionRequest]] = defaultdict(list)
        self._found: dict[tuple[bytes, str, bytes], DecisionDifference] = {}

    def requests(self, entries: Iterable[RequestEntry]) -> Iterator[DecisionRequest]:
        for entry in entries:
            if not isinstance(entry, DecisionRequest):
                self._result.skipped[entry.reason] += 1
                continue
            if entry.expect is not ABSENT:
                self._tests[entry.key].append(entry._replace(body={}))
            yield entry

    async def compare_batch(self, batch: Sequence[DecisionRequest]) -> None:
        result = self._result
        if self._unanswered_calls >= _UNANSWERED_CALLS:
            result.skipped["notAskedOfSilentService"] += len(batch)
            return
        before, after = await self._baseline.ask(batch), await self._candidate.ask(batch)
        is_unanswered = before[0].is_unreachable or after[0].is_unreachable
        self._unanswered_calls = self._unanswered_calls + 1 if is_unanswered else 0
        differing = []
        for request, old, new in zip(batch, before, after, strict=True):
            result.baseline_answers += not old.error
            result.baseline_allows += old.allows
            result.candidate_answers += not new.error
            # The engines' modules share the usual answers, so nearly every request ends here.
            if old is new and not old.error and request.expect is ABSENT:
                continue
            if (rule := classify(old, new)) is rules.DECISION_FAILED:
                if not _is_obsolete(request, old, new):
                    self._keep(DecisionDifference(rule, request, old, new))
            elif rule:
                differing.append(DecisionDifference(rule, request, old, new))
            elif not (request.is_met_by(new) or request.may_be_unmet):
                self._keep(DecisionDifference(rules.EXPECTATION_UNMET, request, old, new))
        if differing:
            await self._confirm(differing)
        result.asked_count += len(batch)
        self._progress.advance(len(batch))

    async def _confirm(self, differing: list[DecisionDifference]) -> None:
        for _ in range(_ASKED_AGAIN):
            answers = await self._baseline.ask([difference.request for difference in differing])
            differing = [_confirmed(*pair) for pair in zip(differing, answers, strict=True)]
        for difference in differing:
            self._keep(difference)

    def _keep(self, difference: DecisionDifference) -> None:
        key = (difference.request.key, difference.rule.name, difference.candidate.text)
        if key not in self._found or _sort_key(difference) < _sort_key(self._found[key]):
            self._found[key] = difference

    def finish(self) -> DecisionComparison:
        result = self._result
        for difference in sorted(self._found.values(), key=_sort_key):
            # A baseline that fails on every request, as for a wrong token, has no fault in its policy to be fixed.
            is_refused = difference.baseline.has_failed and not result.baseline_answers
            if not is_refused and is_intended(difference, self._tests.get(difference.request.key, ())):
                result.intended.append(difference)
            else:
                result.differences.append(difference)
        return result


def _confirmed(difference: DecisionDifference, again: DecisionResult) -> DecisionDifference:
    if difference.rule in (rules.DECISION_FAILED, rules.DECISION_UNSTABLE):
        return difference
    if again.has_failed:
        return difference._replace(rule=rules.DECISION_FAILED, baseline=again)
    if again.text != difference.baseline.text:
        return difference._replace(rule=rules.DECISION_UNSTABLE, again=again)
    return difference


def _sort_key(difference: DecisionDifference) -> tuple[str, int, bytes]:
    return difference.request.file, difference.request.line or 0, difference.request.key


async def ask_all(
    engine: Engine, service: DecisionService, requests: Iterable[DecisionRequest], concurrency: int
) -> list[tuple[DecisionRequest, DecisionResult]]:
    """Asks one service, with nothing to compare it with. After a call that nothing answered, the rest fail."""
    answered: list[tuple[DecisionRequest, DecisionResult]] = []
    unanswered: list[DecisionResult] = []

    async def ask(batch: Sequence[DecisionRequest]) -> None:
        answers = [unanswered[0]] * len(batch) if unanswered else await service.ask(batch)
        answered.extend(zip(batch, answers, strict=True))
        if answers[0].is_unreachable:
            unanswered.append(answers[0])

    await for_each(engine.batches(requests), ask, concurrency)
    return sorted(answered, key=lambda pair: (pair[0].file, pair[0].line or 0))


def fingerprint(answered: Iterable[tuple[DecisionRequest, DecisionResult]]) -> str:
    """The result is equal where equal requests got equal decisions, in any order."""
    pairs = sorted({hashlib.sha256(request.key + answer.text).digest() for request, answer in answered})
    return digest_of(b"".join(pairs))
