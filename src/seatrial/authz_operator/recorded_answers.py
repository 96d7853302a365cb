"""What the service answered before a migration.

Old and new pods share the migrated datastore, so comparing them cannot show what the migration itself changed.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import orjson

from seatrial.authz import compare
from seatrial.authz.compare import DecisionComparison
from seatrial.authz.datastore import DatastoreService
from seatrial.authz.decisions import DecisionRequest, DecisionResult, RequestEntry, exact_json
from seatrial.authz.engine import Engine
from seatrial.authz_operator.errors import BlockedError
from seatrial.authz_operator.sources import Files
from seatrial.model.limits import MIB
from seatrial.model.rules import authz as rules
from seatrial.model.text import pluralize

BASELINE_FORMAT = 1
# So many bytes of its digest name a request. Then the most requests that two revisions can have fit in one Secret.
_KEY = 5
NOT_RECORDED = (
    "Decisions match on the migrated datastore. But there are no answers from before the migration, so a decision "
    "that it changed would not show."
)
_CHANGES = (rules.ACCESS_WIDENED, rules.ACCESS_NARROWED, rules.DECISION_CHANGED)


@dataclass(frozen=True, repr=False)
class RecordedAnswers:
    """It holds no request, and answers as a DecisionService does."""

    answers: dict[bytes, DecisionResult]
    mark: str = ""
    # The service gave no answers then, they did not fit in a Secret, or the record is gone.
    is_missing: bool = False

    @classmethod
    def of(cls, answered: Iterable[tuple[DecisionRequest, DecisionResult]], mark: str = "") -> Self:
        """Leaves out errors, and requests that got two different answers."""
        answers: dict[bytes, DecisionResult] = {}
        ambiguous = set()
        for request, answer in answered:
            key = request.key[:_KEY]
            if not answer.has_failed and answers.setdefault(key, answer).text != answer.text:
                ambiguous.add(key)
        return cls({key: answer for key, answer in answers.items() if key not in ambiguous}, mark)

    @classmethod
    def read(cls, files: Files) -> Self:
        index = orjson.loads(zlib.decompress(files["index"]))
        if index["format"] > BASELINE_FORMAT:
            message = "A later release of Seatrial recorded the answers from before the migration. Run that release."
            raise BlockedError("NewerFormat", message)
        keys = (files["keys"][start : start + _KEY] for start in range(0, len(files["keys"]), _KEY))
        answers: dict[bytes, DecisionResult] = {}
        for fields, count in index["answers"]:
            answer = DecisionResult(**fields)
            answers.update((next(keys), answer) for _ in range(count))
        return cls(answers, index["mark"], index["isMissing"])

    def files(self) -> Files:
        """If long lists make it too large for a Secret, it is stored as missing. Then a person has to decide."""
        keys_by_answer: dict[bytes, list[bytes]] = {}
        for key, answer in self.answers.items():
            decision = {"value": answer.value, "allows": answer.allows, "detail": answer.detail}
            fields = {"error": "unknown", "is_unknown": True} if answer.is_unknown else decision
            keys_by_answer.setdefault(exact_json(fields), []).append(key)
        counts = [[orjson.loads(fields), len(keys)] for fields, keys in keys_by_answer.items()]
        index = exact_json(
            {"format": BASELINE_FORMAT, "mark": self.mark, "isMissing": self.is_missing, "answers": counts}
        )
        files = {"index": zlib.compress(index), "keys": b"".join(map(b"".join, keys_by_answer.values()))}
        return files if sum(map(len, files.values())) <= MIB else RecordedAnswers({}, is_missing=True).files()

    def has(self, request: DecisionRequest) -> bool:
        return request.key[:_KEY] in self.answers

    async def ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        return [self.answers[request.key[:_KEY]] for request in batch]

    async def add_differences(
        self, engine: Engine, candidate: DatastoreService, entries: Iterable[RequestEntry], found: DecisionComparison
    ) -> str:
        """Adds to `found` what the candidate answers otherwise than this record, and returns a remark on that."""
        requests = [one for one in entries if isinstance(one, DecisionRequest)]
        if not (recorded := [one for one in requests if self.has(one)]):
            return "" if self.is_missing else _not_compared(len(requests))
        replay = await candidate.replay(self.mark, recorded)
        after = RecordedAnswers.of(replay.answered)
        comparable = [one for one in recorded if after.has(one)]
        since = await compare.compare(engine, self, after, comparable, 1)
        left_out = _not_compared(len(requests) - len(comparable))
        listed = {one.request.key for one in found.intended}
        found.intended += [one for one in since.intended if one.request.key not in listed]
        if not (changed := {one.request.key: one for one in since.differences if one.rule in _CHANGES}):
            return left_out
        # That an `expect` is not met says less than that the decision has changed.
        kept = [
            one
            for one in found.differences
            if one.rule is not rules.EXPECTATION_UNMET or one.request.key not in changed
        ]
        listed = {one.request.key for one in kept}
        found.differences = kept + [one for key, one in changed.items() if key not in listed]
        doubt = "" if replay.is_exact else " Clients' writes since then may be the cause."
        return (
            f"{pluralize(len(changed), 'request')} had another answer before the migration.{doubt} The datastore is "
            "already migrated, so the serving pods may give the new answers too. Correct the relationships and "
            "promote, or restore a backup into another database and declare it with the serving version. "
            f"{left_out}"
        ).strip()


def _not_compared(count: int) -> str:
    if not count:
        return ""
    return (
        f"{pluralize(count, 'request')} could not be compared with an answer from before the migration: there is "
        "none, or clients have since written what decides it."
    )
