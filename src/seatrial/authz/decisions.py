"""The requests and results that all engines share, and their exact JSON form."""

import hashlib
import json
from typing import Any, NamedTuple

import orjson

from seatrial.model import limits
from seatrial.model.document import Json, Location, as_dict, digest_of

# No JSON value: a decision that OPA leaves undefined, or the `expect` of a request that has none.
ABSENT: Any = object()

# orjson would round an integer of more than 64 bits, and so ask another question or miss a difference.
_LONG_NUMBER, _DIGITS_TO_ZERO = b"0" * 19, bytes.maketrans(b"123456789", b"0" * 9)


def parse_json(content: bytes) -> Any:
    """Raises ValueError for anything but JSON."""
    data = orjson.loads(content)
    return json.loads(content) if _LONG_NUMBER in content.translate(_DIGITS_TO_ZERO) else data


def is_too_deep(data: Any, content: bytes) -> bool:
    """`content` is the text of `data`. Counting its brackets spares nearly every walk."""
    return content.count(b"{") + content.count(b"[") > limits.NESTING and limits.is_deeper(data, limits.NESTING)


def exact_json(value: Any) -> bytes:
    """Gives equal bytes for equal JSON, and keeps huge integers. Python's own comparison takes 1 for true."""
    if value is ABSENT:
        return b"undefined"
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:
        return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def json_digest(value: Any) -> str:
    return digest_of(value if isinstance(value, bytes) else exact_json(value))


class DecisionRequest(NamedTuple):
    """One question, with one decision as its answer. `body` is how a line of JSON Lines would ask it."""

    body: Json
    file: str
    line: int | None
    expect: Any = ABSENT
    # A Rego test that only names a rule takes any result but false for true.
    is_any_value_true: bool = False
    # Only the baseline's files have it: the change deletes it.
    is_dropped: bool = False
    # The test ran with a clock or settings of its own, so a server need not meet its `expect`.
    may_be_unmet: bool = False
    # Keys that a test expects in the answer's `detail`, such as Cerbos's outputs.
    expect_detail: Json | None = None

    def has_its_detail(self, answer: "DecisionResult") -> bool:
        given = as_dict(answer.detail)
        expected = (self.expect_detail or {}).items()
        return all(exact_json(given.get(key, ABSENT)) == exact_json(value) for key, value in expected)

    def is_met_by(self, answer: "DecisionResult") -> bool:
        if self.is_any_value_true and self.expect is True:
            return answer.value is not ABSENT and answer.value is not False
        return self.expect is ABSENT or answer.meets(self.expect)

    @property
    def key(self) -> bytes:
        return hashlib.sha256(exact_json(self.body)).digest()

    @property
    def location(self) -> Location:
        return Location(self.file, self.line)


class SkippedRequest(NamedTuple):
    """An entry that cannot be asked again. `reason` is a key of the report's coverage."""

    reason: str


RequestEntry = DecisionRequest | SkippedRequest
MASKED, NOT_A_DECISION = SkippedRequest("maskedRequests"), SkippedRequest("otherLogEntries")
SKIPPED, UNIT_TEST = SkippedRequest("skippedTests"), SkippedRequest("testsOfNoDecision")


class DecisionResult(NamedTuple):
    value: Any = ABSENT
    allows: bool = False
    # What comes with the decision and `expect` does not cover, such as Cerbos's outputs.
    detail: Any = None
    error: str = ""
    # The error is the network's, not the engine's.
    is_unreachable: bool = False
    # The error says only that the engine's schema has no such type or permission.
    is_unknown: bool = False

    @property
    def has_failed(self) -> bool:
        """Not knowing a permission is an answer: nobody has that permission."""
        return bool(self.error) and not self.is_unknown

    @property
    def text(self) -> bytes:
        return exact_json(self.value) + exact_json(self.detail) if self.detail else exact_json(self.value)

    def meets(self, expect: Any) -> bool:
        """Clients take an undefined decision for a denial."""
        return exact_json(self.value) == exact_json(expect) or (self.value is ABSENT and expect is False)
