"""Open Policy Agent, through its Data API, which has no call for a batch.

Requests come from JSON Lines, from its decision log, and from Rego tests.
"""

import functools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from seatrial.authz import rego
from seatrial.authz.decisions import (
    ABSENT,
    MASKED,
    NOT_A_DECISION,
    SKIPPED,
    DecisionRequest,
    DecisionResult,
    RequestEntry,
    SkippedRequest,
    exact_json,
)
from seatrial.authz.http import CallError, JsonClient
from seatrial.authz.request_files import RequestFile, RequestRecord
from seatrial.model import limits
from seatrial.model.document import Json
from seatrial.model.errors import InputError, LimitError

_ENDS = ("\n", ";", "}", "")
_BEGINS = ("\n", ";", "{", "if")
_NOT_LITERAL = SkippedRequest("testsThatNeedRego")
CONCURRENCY = 16
_KEYS = frozenset({"path", "input", "expect"})
_COMMENT_KEYS = frozenset({"name", "description", "comment"})
_LOG_KEYS = frozenset({"decision_id", "result", "labels", "timestamp", "erased", "masked"})
# The names by which policies conventionally say yes, and say no.
ALLOWING = ("allow", "allowed", "permit", "permitted", "authorized", "decision")
DENYING = ("deny", "denied", "violation", "violations")
_ENVELOPE = frozenset({"result", "decision_id", "warning", "metrics", "provenance", "explanation"})


def read(file: RequestFile) -> Iterator[RequestEntry]:
    if file.name.endswith(".rego"):
        return _RegoTests(file.text(), file.name).entries()
    return map(_entry, file.records())


def batches(requests: Iterable[DecisionRequest]) -> Iterator[Sequence[DecisionRequest]]:
    return zip(requests)


def describe(request: DecisionRequest) -> str:
    body = request.body
    mocks = f", with {' and '.join(body['with'])} replaced," if "with" in body else ""
    return f"{body['path']}{mocks} for {exact_json(body['input']).decode() if 'input' in body else 'no input'}"


class OpaClient(JsonClient):
    async def evaluate(self, body: Json, query: dict[str, str] | None = None) -> Json:
        """Returns the Data API's reply. Only a query can replace data, as the request of a test may."""
        given = {"input": body["input"]} if "input" in body else {}
        if "with" not in body:
            return await self.call("POST", f"/v1/data/{body['path']}", given, query)
        mocks = ({"input": body["input"]} if given else {}) | body["with"]
        rule = "data" + "".join(f"[{json.dumps(step)}]" for step in body["path"].split("/"))
        modifiers = "".join(f" with {target} as input[{index}]" for index, target in enumerate(mocks))
        reply = await self.call(
            "POST", "/v1/query", {"query": f"x = {rule}{modifiers}", "input": [*mocks.values()]}, query
        )
        found = reply.pop("result", None)
        return reply | ({"result": found[0]["x"]} if found else {})

    async def ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        answers = []
        for request in batch:
            body = request.body
            try:
                reply = await self.evaluate(body)
            except CallError as failure:
                answers.append(failure.answer)
            else:
                answers.append(_answer(body["path"], reply))
        return answers


connect = OpaClient.connect


@functools.lru_cache(1024)
def _yes_or_no(name: str, value: bool) -> DecisionResult:
    """Nearly every answer is one of these, and the same object twice needs no comparing."""
    return DecisionResult(value, allows(name, value))


def _answer(path: str, reply: Json) -> DecisionResult:
    if "result" in reply:
        name, value = path.rpartition("/")[2], reply["result"]
        return _yes_or_no(name, value) if isinstance(value, bool) else DecisionResult(value, allows(name, value))
    return DecisionResult() if _ENVELOPE.issuperset(reply) else DecisionResult(error="the answer is not one of OPA's")


def allows(name: str, value: Any) -> bool:
    """Tells whether the result of the rule `name` lets someone in. Where the shape is unknown, it does not."""
    if name in DENYING:
        return value is False or value in ([], {})
    if isinstance(value, dict):
        return _document_allows(value)
    if isinstance(value, str):
        return value.lower() in ALLOWING
    return value is True or (isinstance(value, list) and bool(value))


def _document_allows(document: Json) -> bool:
    if results := [allows(name, document[name]) for name in (*ALLOWING, *DENYING) if name in document]:
        return all(results)
    return any(allows(name, value) for name, value in document.items() if isinstance(value, bool | dict))


def _entry(record: RequestRecord) -> RequestEntry:
    data = record.data
    if not isinstance(data, dict):
        raise record.error('expected a request such as {"path": "authz/allow", "input": {...}}')
    if not _KEYS.issuperset(data):
        if "decision_id" not in data and "level" in data and "msg" in data:
            return NOT_A_DECISION
        if any(map(_is_in_input, [*_listed(data.get("erased")), *_listed(data.get("masked"))])):
            return MASKED
        if "query" in data and not data.get("path"):
            return SkippedRequest("adHocQueries")
        # A misspelt `input` would be asked as no input, and both sides would deny it alike.
        if _LOG_KEYS.isdisjoint(data) and (unknown := data.keys() - _KEYS - _COMMENT_KEYS):
            raise record.error(f"unknown key {min(unknown)}; a request has path, input and expect", min(unknown))
    path = data.get("path")
    if not isinstance(path, str) or not (path := _data_path(path)):
        raise record.error('a request needs a path such as "authz/allow"')
    body = {"path": path, "input": data["input"]} if "input" in data else {"path": path}
    return DecisionRequest(body, record.file, record.line, data.get("expect", ABSENT))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_in_input(pointer: Any) -> bool:
    return isinstance(pointer, str) and pointer.lstrip("/").partition("/")[0] == "input"


@functools.lru_cache(1024)
def _data_path(text: str) -> str:
    """Takes the spellings of a log, a URL and Rego, and returns an empty string for what is no path."""
    if text.startswith("data.") and "/" not in text:
        text = text.removeprefix("data.").replace(".", "/")
    steps = text.removeprefix("/v1/data/").strip("/").split("/")
    return "" if {"", ".", ".."} & set(steps) else "/".join(steps)


class _NotLiteralError(Exception):
    pass


class _RegoTests:
    """Takes requests out of Rego tests: `[not] RULE [== VALUE] with input as VALUE`.

    A value is a literal, or a name that one literal defines. A running OPA cannot be asked anything that needs Rego
    to be evaluated, or `with data`, so such a test is counted as skipped.
    """

    def __init__(self, text: str, name: str) -> None:
        self._name, self._tokens = name, rego.tokens(text)
        self._words = [token.text for token in self._tokens] + [""] * 4
        if "package" not in self._words:
            raise InputError(name, 1, "not Rego: it has no package")
        self._package = self._words[self._words.index("package") + 1]
        self._imports = dict(self._imported())
        self._definitions = Counter(self._words[at - 1] for at, word in enumerate(self._words) if word in (":=", "="))
        self._constants: dict[str, Any] = {}

    def entries(self) -> Iterator[RequestEntry]:
        words, test = self._words, ""
        for at, word in enumerate(words):
            if word.startswith(("test_", "todo_test_")):
                test = word
            elif word in (":=", "="):
                self._define(at)
            elif word == "with" and words[at + 1].partition(".")[0] == "input":
                try:
                    yield SKIPPED if test.startswith("todo_") else self._request(at)
                except _NotLiteralError:
                    yield _NOT_LITERAL

    def _imported(self) -> Iterator[tuple[str, str]]:
        for at, word in enumerate(self._words):
            if word == "import" and (path := self._words[at + 1]).startswith("data."):
                yield self._words[at + 3] if self._words[at + 2] == "as" else path.rpartition(".")[2], path

    def _define(self, at: int) -> None:
        """Tests reuse a local name with `:=`, and the latest definition is the one in force."""
        name = self._words[at - 1]
        self._constants.pop(name, None)
        try:
            value, end = self._value(at + 1)
        except _NotLiteralError:
            return
        is_sure = self._words[at] == ":=" or self._definitions[name] == 1
        if is_sure and self._words[at - 2] in _BEGINS and self._words[end] in _ENDS:
            self._constants[name] = value

    def _request(self, at: int) -> DecisionRequest:
        words = self._words
        if words[at + 1 : at + 3] != ["input", "as"]:
            raise _NotLiteralError
        value, end = self._value(at + 3)
        if words[end] not in _ENDS or words[self._past_line_ends(end)] == "with":
            raise _NotLiteralError
        rule, expect, is_any_value_true = self._assertion(at)
        body = {"path": self._path(rule), "input": value}
        return DecisionRequest(body, self._name, self._tokens[at].line, expect, is_any_value_true)

    def _assertion(self, at: int) -> tuple[str, Any, bool]:
        """Returns the rule, the expected result, and whether the statement that ends at `at` is only a name."""
        words = self._words
        while words[at - 1] == "\n":
            at -= 1
        start, depth = at, 0
        while start > 1 and (depth or words[start - 1] not in _BEGINS):
            start -= 1
            depth += (words[start] in ("}", "]", ")")) - (words[start] in ("{", "[", "("))
        match words[start:at]:
            case [rule]:
                return rule, True, True
            case ["not", rule]:
                return rule, False, False
            case [_, ":=", rule] | ["count", "(", rule, ")", "==" | ">" | ">=" | "!=", _]:
                return rule, ABSENT, False
            case [rule, "==", *_]:
                expect, end = self._value(start + 2)
                return rule, expect if end == at else ABSENT, False
        raise _NotLiteralError

    def _path(self, rule: str) -> str:
        first, dot, rest = rule.partition(".")
        # What the test file defines itself is not on the server.
        if not rego.is_name(rule) or first in self._definitions or first == "input":
            raise _NotLiteralError
        full = rule if first == "data" else self._imports.get(first, f"data.{self._package}.{first}") + dot + rest
        return full.removeprefix("data.").replace(".", "/")

    def _past_line_ends(self, at: int) -> int:
        while self._words[at] == "\n":
            at += 1
        return at

    def _value(self, at: int, depth: int = 0) -> tuple[Any, int]:
        """Returns the literal that starts at `at`, and where it ends."""
        at = self._past_line_ends(at)
        word = self._words[at]
        if word in ("{", "["):
            if depth > limits.NESTING:
                raise LimitError(self._name, self._tokens[at].line, limits.TOO_DEEP)
            return self._collection(at, depth)
        if word.startswith("`"):
            return word[1:-1], at + 1
        # Names within names could multiply without bound, so only a scalar may stand inside a literal.
        if word in self._constants and not (depth and isinstance(self._constants[word], dict | list)):
            return self._constants[word], at + 1
        try:
            return json.loads(word, parse_constant=int), at + 1
        except ValueError:
            raise _NotLiteralError from None

    def _collection(self, at: int, depth: int) -> tuple[Any, int]:
        is_object = self._words[at] == "{"
        closing, members = "}" if is_object else "]", []
        at = self._past_line_ends(at + 1)
        while self._words[at] != closing:
            member, at = self._value(at, depth + 1)
            if is_object:
                if self._words[at] != ":" or not isinstance(member, str):
                    raise _NotLiteralError
                value, at = self._value(at + 1, depth + 1)
                member = (member, value)
            members.append(member)
            at = self._past_line_ends(at)
            if self._words[at] == ",":
                at = self._past_line_ends(at + 1)
            elif self._words[at] != closing:
                raise _NotLiteralError
        return dict(members) if is_object else members, at + 1
