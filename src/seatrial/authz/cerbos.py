"""Cerbos, through CheckResources. A request is one action of one principal on one resource."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from seatrial.authz import cerbos_tests
from seatrial.authz.decisions import ABSENT, MASKED, NOT_A_DECISION, Answer, Entry, PassedOver, Request, canonical
from seatrial.authz.engine import Endpoint
from seatrial.authz.files import Record, RequestFile
from seatrial.authz.http import CallError, Http, http
from seatrial.model.document import Json, mapping

ALLOW, DENY = "EFFECT_ALLOW", "EFFECT_DENY"
_PLAIN = {ALLOW: Answer(ALLOW, allows=True), DENY: Answer(DENY)}
CONCURRENCY, _BATCH = 8, 50
# How far ahead to look for requests of the same principal.
_WINDOW = 2000
_KEYS = {"principal", "resource", "resources", "action", "actions", "auxData", "expect"}
_IGNORED = {"requestId", "includeMeta", "requestContext", "name", "description", "comment"}
_SHAPE = 'expected a request such as {"principal": {...}, "resource": {...}, "actions": ["view"]}'


def read(file: RequestFile) -> Iterator[Entry]:
    for record in file.records():
        data = record.data
        if not isinstance(data, dict):
            raise record.error(_SHAPE)
        if "tests" in data:
            yield from cerbos_tests.read(record, file)
        elif "callId" in data or any(key.startswith("log.") for key in data):
            yield from _logged(record)
        elif not str(data.get("apiVersion")).startswith("api.cerbos.dev/"):
            if unknown := data.keys() - _KEYS - _IGNORED:
                raise record.error(f"unknown key {min(unknown)}; {_SHAPE}", min(unknown))
            yield from _requests(record, data)


def _logged(record: Record) -> Iterator[Entry]:
    data = record.data
    inputs = mapping(data.get("checkResources")).get("inputs") or data.get("inputs")
    if data.get("oversized"):
        yield MASKED
    elif not isinstance(inputs, list):
        yield PassedOver("queryPlans") if "planResources" in data else NOT_A_DECISION
    else:
        for asked in map(mapping, inputs):
            # The log holds a token's claims, and not the token.
            yield from [MASKED] if asked.get("auxData") else _requests(record, asked)


def _requests(record: Record, data: Json) -> Iterator[Request]:
    entries = data.get("resources", [data])
    if not (isinstance(data.get("principal"), dict) and isinstance(entries, list) and entries):
        raise record.error(_SHAPE)
    asker = {"principal": data["principal"]} | ({"auxData": data["auxData"]} if data.get("auxData") else {})
    for entry in map(mapping, entries):
        resource, actions = entry.get("resource"), entry.get("actions", [entry.get("action")])
        if not (isinstance(resource, dict) and isinstance(actions, list) and actions):
            raise record.error(_SHAPE)
        for action in actions:
            if not isinstance(action, str):
                raise record.error(_SHAPE)
            expect = _expected(record, entry.get("expect", data.get("expect", ABSENT)), action)
            yield Request(asker | {"resource": resource, "action": action}, record.file, record.line, expect)


def _expected(record: Record, expect: Any, action: str) -> Any:
    if isinstance(expect, dict):
        expect = expect.get(action, ABSENT)
    if isinstance(expect, bool):
        return ALLOW if expect else DENY
    if expect not in (ALLOW, DENY, ABSENT):
        raise record.error(f"expect is true, false, {ALLOW} or {DENY}, or one of them for each action", "expect")
    return expect


def batches(requests: Iterable[Request]) -> Iterator[Sequence[Request]]:
    stream = iter(requests)
    while window := list(itertools.islice(stream, _WINDOW)):
        by_asker: dict[bytes, list[Request]] = defaultdict(list)
        for request in window:
            by_asker[canonical([request.body["principal"], request.body.get("auxData")])].append(request)
        for group in by_asker.values():
            yield from (group[start : start + _BATCH] for start in range(0, len(group), _BATCH))


def describe(request: Request) -> str:
    principal, resource = request.body["principal"], request.body["resource"]
    return f"{request.body['action']} on {resource.get('kind')} {resource.get('id')} by {principal.get('id')}"


class _Cerbos:
    def __init__(self, client: Http) -> None:
        self._client, self._url = client, client.url("/api/check/resources")

    async def ask(self, batch: Sequence[Request]) -> list[Answer]:
        # One entry for each action, since older releases do not say which action an output belongs to.
        entries = [{"resource": request.body["resource"], "actions": [request.body["action"]]} for request in batch]
        asker = {key: value for key, value in batch[0].body.items() if key in ("principal", "auxData")}
        try:
            results = (await self._client.post(self._url, asker | {"resources": entries})).get("results")
        except CallError as failure:
            # One bad request, or a lower limit on the server, refuses the whole call.
            if failure.status == 400 and (half := len(batch) // 2):
                return await self.ask(batch[:half]) + await self.ask(batch[half:])
            return [failure.answer] * len(batch)
        if not isinstance(results, list) or len(results) != len(batch):
            results = [None] * len(batch)
        return [_answer(request, mapping(result)) for request, result in zip(batch, results, strict=True)]


def _answer(request: Request, result: Json) -> Answer:
    effect = mapping(result.get("actions")).get(request.body["action"])
    if effect not in (ALLOW, DENY):
        return Answer(error="the answer has no effect for this action")
    if not result.get("outputs"):
        return _PLAIN[effect]
    outputs = {str(output.get("src")): output.get("val") for output in map(mapping, result["outputs"])}
    return Answer(effect, effect == ALLOW, outputs)


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[_Cerbos]:
    async with http(endpoint) as client:
        yield _Cerbos(client)
