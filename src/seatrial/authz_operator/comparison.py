"""Asks the pods of a revision for decisions, and compares a candidate with what serves.

Pods are asked directly, and never through the Service.
"""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from seatrial.authz import compare, coverage
from seatrial.authz.compare import DecisionComparison, DecisionDifference
from seatrial.authz.decisions import DecisionRequest, DecisionResult, RequestEntry
from seatrial.authz.engine import DecisionService, Endpoint, Engine, engine_named
from seatrial.authz_operator import gate
from seatrial.authz_operator.context import ControllerContext
from seatrial.authz_operator.engines import datastore_engine
from seatrial.authz_operator.engines.pods import policy_files
from seatrial.authz_operator.health import ReadyPod
from seatrial.authz_operator.recorded_answers import NOT_RECORDED, RecordedAnswers
from seatrial.authz_operator.revision import CA_BUNDLE, CERTIFICATE, TOKEN, RevisionData
from seatrial.authz_operator.sources import Files
from seatrial.authz_operator.status import ComparisonStatus, DifferenceStatus, RevisionRef
from seatrial.model.redaction import CredentialRedactor, SecretWordRedactor
from seatrial.model.rules import authz as rules
from seatrial.model.text import shorten

# This is low because the same pods serve clients.
CONCURRENCY = 4
_PROBES = 20


class ProbeResult(NamedTuple):
    fingerprint: str = ""
    failure: str = ""
    is_unreachable: bool = False


@dataclass(frozen=True, repr=False)
class RevisionClient:
    context: ControllerContext
    namespace: str
    data: RevisionData
    pods: Sequence[ReadyPod]
    # This is set for pods that the operator did not make.
    port: int | None = None

    @property
    def engine(self) -> Engine:
        return engine_named(self.data.revision.engine)

    @contextlib.asynccontextmanager
    async def connect(self, pod: ReadyPod | None = None) -> AsyncIterator[Any]:
        revision = self.data.revision
        text = {key: self.data.files.get(key, b"") for key in (TOKEN, CERTIFICATE, CA_BUNDLE)}
        async with self.context.pod_address(self.namespace, pod or self.pods[0], self.port or revision.port) as address:
            endpoint = Endpoint(
                f"{'https' if revision.server_name else 'http'}://{address}",
                token=text[TOKEN].decode(errors="replace") or None,
                ca_bundle=(text[CA_BUNDLE] + b"\n" + text[CERTIFICATE]).decode(errors="replace").strip() or None,
                server_name=revision.server_name or None,
                timeout=30,
            )
            if revision.has_datastore:
                connection: Any = datastore_engine(revision.engine).connect(endpoint, revision)
            else:
                connection = self.engine.connect(endpoint)
            async with connection as service:
                yield service

    async def answers(
        self, requests: list[DecisionRequest], pod: ReadyPod | None = None
    ) -> list[tuple[DecisionRequest, DecisionResult]]:
        async with self.connect(pod) as service:
            return await compare.ask_all(self.engine, service, requests, CONCURRENCY)

    def is_failure(self, request: DecisionRequest, answer: DecisionResult) -> bool:
        """Until the datastore has the declared schema, not knowing a name is a real answer from it."""
        is_expected = self.data.schema is None or request.expect is False
        return answer.has_failed or (answer.is_unknown and not is_expected)

    async def probe(self, is_schema_written: bool = True) -> ProbeResult:
        """Tells whether every pod gives a real decision. Being ready only means that it listens."""
        for pod in self.pods:
            answered = await self.answers(self.data.own_requests[:_PROBES], pod)
            if all(self.is_failure(*pair) and (is_schema_written or not pair[1].is_unknown) for pair in answered):
                return self._failed(*answered[0])
        return ProbeResult()

    async def probe_all(self) -> ProbeResult:
        if not self.pods:
            return ProbeResult(failure="no pod is ready", is_unreachable=True)
        if (probed := await self.probe()).failure:
            return probed
        answered = await self.answers(self.data.own_requests)
        # A permission that the schema lacks was promoted as removed.
        failed = (self._failed(request, answer) for request, answer in answered if answer.has_failed)
        return next(failed, None) or ProbeResult(compare.fingerprint(answered))

    def _failed(self, request: DecisionRequest, answer: DecisionResult) -> ProbeResult:
        message = self.data.redact(CredentialRedactor(request.body).clean(answer.error))
        failure = f"the request at {request.location} fails: {shorten(message, 400)}"
        return ProbeResult(failure=failure, is_unreachable=answer.is_unreachable)


class ComparisonResult(NamedTuple):
    comparison: ComparisonStatus
    # The fingerprint of the candidate's answers to its own requests.
    decisions: str


@dataclass(frozen=True, repr=False)
class CandidateComparison:
    candidate: RevisionClient
    candidate_ref: RevisionRef
    serving: RevisionData | None
    serving_ref: RevisionRef | None
    has_differed: bool
    # The answers from before a migration that no revision has been compared with yet.
    recorded: RecordedAnswers | None = None

    @property
    def inputs(self) -> gate.GateInput:
        revisions = [self.candidate.data, *filter(None, [self.serving])]
        redactor = SecretWordRedactor(value for data in revisions for value in data.secret_values)
        are_secret = any("requests" in data.revision.secrets for data in revisions)
        return gate.GateInput(self.candidate.engine, self.serving_ref, self.candidate_ref, redactor, are_secret)

    def with_obstacles(self, result: ComparisonResult, found: list[DifferenceStatus]) -> ComparisonResult:
        return result._replace(comparison=gate.with_obstacles(self.inputs, result.comparison, found))

    async def against(self, baseline: RevisionClient) -> ComparisonResult:
        if not baseline.pods:
            outcome = await self.alone(gate.FIRST_REVISION)
            has_failed = outcome.comparison.reason == gate.FAILED
            return outcome if has_failed else outcome._replace(comparison=gate.without_baseline(self.inputs))
        async with baseline.connect() as old, self.candidate.connect() as new:
            # A snapshot means nothing to another datastore.
            if self.candidate.data.revision.has_datastore and not (self.serving_ref and self.serving_ref.datastore):
                new.share_snapshot(old)
            return await self.between(old, new)

    async def between(self, old: DecisionService, new: Any) -> ComparisonResult:
        engine, data = self.candidate.engine, self.candidate.data
        entries = requests_of_both(self.serving.entries if self.serving else [], data.entries)
        found = await compare.compare(engine, old, new, entries, CONCURRENCY)
        remark = await self.recorded.add_differences(engine, new, entries, found) if self.recorded else ""
        # The test that a permission was removed still holds once neither side has it.
        found.differences = [
            one for one in found.differences if not (_is_unknown_to_both(one) and one.request.expect is False)
        ]
        if data.revision.has_datastore and data.schema is None:
            # These requests are asked again, when the declared schema is compared.
            found.differences = [
                one
                for one in found.differences
                if not (_is_unknown_to_both(one) or one.rule is rules.EXPECTATION_UNMET)
            ]
            if not (found.baseline_answers or found.differences or self.has_differed):
                # The datastore has no schema yet, so there are no decisions to keep.
                return await self.alone(gate.FIRST_REVISION, new)
        answered = await compare.ask_all(engine, new, data.own_requests, CONCURRENCY)
        verdict = gate.evaluate(self.inputs, found, self.has_differed)
        if self.recorded and self.recorded.is_missing and verdict.reason == gate.MATCHED:
            verdict = gate.without_baseline(self.inputs).replace(message=NOT_RECORDED)
        verdict = verdict.replace(message=f"{verdict.message} {remark}".strip())
        if self.serving and verdict.reason not in gate.UNANSWERED:
            sides = coverage.RunningPolicy(_policy_of(self.serving), old), coverage.RunningPolicy(_policy_of(data), new)
            reached = await coverage.unreached_rules(data.revision.engine, *sides, entries)
            verdict = gate.with_unreached(self.inputs, verdict, reached)
        return ComparisonResult(verdict, compare.fingerprint(answered))

    async def alone(self, reason: str, service: DecisionService | None = None) -> ComparisonResult:
        client, requests = self.candidate, self.candidate.data.own_requests
        answered = await (
            compare.ask_all(client.engine, service, requests, CONCURRENCY) if service else client.answers(requests)
        )
        skipped = Counter(entry.reason for entry in client.data.entries if not isinstance(entry, DecisionRequest))
        found = DecisionComparison(len(answered), skipped, baseline_allows=sum(one.allows for _, one in answered))
        # Clients can write relationships only once the first schema serves.
        data = client.data
        may_lack_relationships = data.revision.has_datastore and (reason == gate.FIRST_REVISION or data.schema is None)
        for request, answer in answered:
            if client.is_failure(request, answer):
                found.differences.append(DecisionDifference(rules.DECISION_FAILED, request, DecisionResult(), answer))
            elif not request.is_met_by(answer) and (answer.allows or not may_lack_relationships):
                found.differences.append(DecisionDifference(rules.EXPECTATION_UNMET, request, answer, answer))
        return ComparisonResult(gate.evaluate_alone(self.inputs, found, reason), compare.fingerprint(answered))


def requests_of_both(old: list[RequestEntry], new: list[RequestEntry]) -> list[RequestEntry]:
    served = (one._replace(file=f"{one.file} (serving)") for one in old if isinstance(one, DecisionRequest))
    return list(compare.requests_of_both(served, new))


def _policy_of(data: RevisionData) -> Files:
    if data.revision.has_datastore:
        return {"schema": data.schema.encode()} if data.schema else {}
    return policy_files(data.revision.template, data.files)


def _is_unknown_to_both(difference: DecisionDifference) -> bool:
    return difference.baseline.is_unknown and difference.candidate.is_unknown
