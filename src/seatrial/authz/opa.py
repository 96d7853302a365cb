"""Open Policy Agent, through its Data API. It has no call for a batch."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from yarl import URL

from seatrial.authz import opa_tests
from seatrial.authz.decisions import ABSENT, MASKED, NOT_A_DECISION, Answer, Entry, PassedOver, Request, canonical
from seatrial.authz.engine import Endpoint
from seatrial.authz.files import Record, RequestFile
from seatrial.authz.http import CallError, Http, http
from seatrial.model.document import Json

CONCURRENCY = 16
_KEYS = frozenset({"path", "input", "expect"})
_REMARKS = frozenset({"name", "description", "comment"})
_LOG_KEYS = frozenset({"decision_id", "result", "labels", "timestamp", "erased", "masked"})
# The names by which policies conventionally say yes, and say no.
_ALLOWING = ("allow", "allowed", "permit", "permitted", "authorized", "decision")
_DENYING = ("deny", "denied", "violation", "violations")
_ENVELOPE = frozenset({"result", "decision_id", "warning", "metrics", "provenance", "explanation"})


def read(file: RequestFile) -> Iterator[Entry]:
    return opa_tests.read(file) if file.name.endswith(".rego") else map(_entry, file.records())


def _entry(record: Record) -> Entry:
    data = record.data
    if not isinstance(data, dict):
        raise record.error('expected a request such as {"path": "authz/allow", "input": {...}}')
    if not _KEYS.issuperset(data):
        if "decision_id" not in data and "level" in data and "msg" in data:
            return NOT_A_DECISION
        if any(map(_is_in_input, [*_listed(data.get("erased")), *_listed(data.get("masked"))])):
            return MASKED
        if "query" in data and not data.get("path"):
            return PassedOver("adHocQueries")
        # A misspelt `input` would be asked as no input, and both sides would deny it alike.
        if _LOG_KEYS.isdisjoint(data) and (unknown := data.keys() - _KEYS - _REMARKS):
            raise record.error(f"unknown key {min(unknown)}; a request has path, input and expect", min(unknown))
    path = data.get("path")
    if not isinstance(path, str) or not (path := _data_path(path)):
        raise record.error('a request needs a path such as "authz/allow"')
    body = {"path": path, "input": data["input"]} if "input" in data else {"path": path}
    return Request(body, record.file, record.line, data.get("expect", ABSENT))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_in_input(pointer: Any) -> bool:
    return isinstance(pointer, str) and pointer.lstrip("/").partition("/")[0] == "input"


@functools.lru_cache(1024)
def _data_path(text: str) -> str:
    """Empty if it is no path. It takes the spellings of a log, a URL and Rego."""
    if text.startswith("data.") and "/" not in text:
        text = text.removeprefix("data.").replace(".", "/")
    steps = text.removeprefix("/v1/data/").strip("/").split("/")
    return "" if {"", ".", ".."} & set(steps) else "/".join(steps)


def batches(requests: Iterable[Request]) -> Iterator[Sequence[Request]]:
    return zip(requests)


def describe(request: Request) -> str:
    body = request.body
    return f"{body['path']} for {canonical(body['input']).decode() if 'input' in body else 'no input'}"


def allows(name: str, value: Any) -> bool:
    """Whether the result of the rule `name` lets someone in. Where the shape is unknown, it does not."""
    if name in _DENYING:
        return value is False or value in ([], {})
    if isinstance(value, dict):
        return _document_allows(value)
    if isinstance(value, str):
        return value.lower() in _ALLOWING
    return value is True or (isinstance(value, list) and bool(value))


def _document_allows(document: Json) -> bool:
    if verdicts := [allows(name, document[name]) for name in (*_ALLOWING, *_DENYING) if name in document]:
        return all(verdicts)
    return any(allows(name, value) for name, value in document.items() if isinstance(value, bool | dict))


class _Opa:
    def __init__(self, client: Http) -> None:
        self._client = client
        self._url = functools.lru_cache(1024)(self._locate)

    def _locate(self, path: str) -> URL:
        return self._client.url(f"/v1/data/{quote(path)}")

    async def ask(self, batch: Sequence[Request]) -> list[Answer]:
        answers = []
        for request in batch:
            body = request.body
            try:
                reply = await self._client.post(
                    self._url(body["path"]), {"input": body["input"]} if "input" in body else {}
                )
            except CallError as failure:
                answers.append(failure.answer)
            else:
                answers.append(_answer(body["path"], reply))
        return answers


@functools.lru_cache(1024)
def _yes_or_no(name: str, value: bool) -> Answer:
    """Nearly every answer is one of these, and the same object twice needs no comparing."""
    return Answer(value, allows(name, value))


def _answer(path: str, reply: Json) -> Answer:
    if "result" in reply:
        name, value = path.rpartition("/")[2], reply["result"]
        return _yes_or_no(name, value) if isinstance(value, bool) else Answer(value, allows(name, value))
    return Answer() if _ENVELOPE.issuperset(reply) else Answer(error="the answer is not one of OPA's")


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[_Opa]:
    async with http(endpoint) as client:
        yield _Opa(client)
