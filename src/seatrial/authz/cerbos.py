"""Cerbos, through CheckResources. A request is one action of one principal on one resource.

Requests come from JSON Lines, from its decision log, and from its test suites, in which each test asks every action
for every principal and resource that it names.
"""

import base64
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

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
from seatrial.model.document import Json, as_dict
from seatrial.model.paths import format_path

_Kind = Literal["principal", "resource"]
ALLOW, DENY = "EFFECT_ALLOW", "EFFECT_DENY"
_PLAIN = {ALLOW: DecisionResult(ALLOW, allows=True), DENY: DecisionResult(DENY)}
CONCURRENCY, _BATCH = 8, 50
# How far ahead to look for requests of the same principal.
_WINDOW = 2000
_KEYS = frozenset({"principal", "resource", "resources", "action", "actions", "auxData", "expect"})
_IGNORED = {"requestId", "includeMeta", "requestContext", "name", "description", "comment"}
_SHAPE = 'expected a request such as {"principal": {...}, "resource": {...}, "actions": ["view"]}'


def read(file: RequestFile, is_own_server: bool = False) -> Iterator[RequestEntry]:
    """A server that Seatrial started verifies no token, so a test's claims can be sent as one."""
    for record in file.records():
        data = record.data
        if not isinstance(data, dict):
            raise record.error(_SHAPE)
        if _KEYS.issuperset(data):
            yield from _requests(record, data)
        elif "tests" in data:
            yield from _read_suite(record, file, is_own_server)
        elif "callId" in data or any(key.startswith("log.") for key in data):
            yield from _logged(record)
        elif not str(data.get("apiVersion")).startswith("api.cerbos.dev/"):
            if unknown := data.keys() - _KEYS - _IGNORED:
                raise record.error(f"unknown key {min(unknown)}; {_SHAPE}", min(unknown))
            yield from _requests(record, data)


def batches(requests: Iterable[DecisionRequest]) -> Iterator[Sequence[DecisionRequest]]:
    stream = iter(requests)
    while window := list(itertools.islice(stream, _WINDOW)):
        by_caller: dict[bytes, list[DecisionRequest]] = defaultdict(list)
        for request in window:
            by_caller[exact_json([request.body["principal"], request.body.get("auxData")])].append(request)
        for group in by_caller.values():
            yield from (group[start : start + _BATCH] for start in range(0, len(group), _BATCH))


def describe(request: DecisionRequest) -> str:
    principal, resource = request.body["principal"], request.body["resource"]
    return f"{request.body['action']} on {resource.get('kind')} {resource.get('id')} by {principal.get('id')}"


class CerbosClient(JsonClient):
    async def ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        results = await self.check(batch)
        return [
            result.answer if isinstance(result, CallError) else _answer(request, result)
            for request, result in zip(batch, results, strict=True)
        ]

    async def check(self, batch: Sequence[DecisionRequest], has_meta: bool = False) -> list[Json | CallError]:
        """Returns Cerbos's own result for each request."""
        # One entry for each action, since older releases do not say which action an output belongs to.
        entries = [{"resource": request.body["resource"], "actions": [request.body["action"]]} for request in batch]
        caller = {key: value for key, value in batch[0].body.items() if key in ("principal", "auxData")}
        call = caller | {"resources": entries} | ({"includeMeta": True} if has_meta else {})
        try:
            results = (await self.post("/api/check/resources", call)).get("results")
        except CallError as failure:
            # One bad request, or a lower limit on the server, refuses the whole call.
            if failure.status == 400 and (half := len(batch) // 2):
                return await self.check(batch[:half], has_meta) + await self.check(batch[half:], has_meta)
            return [failure] * len(batch)
        if not isinstance(results, list) or len(results) != len(batch):
            results = [None] * len(batch)
        return list(map(as_dict, results))


connect = CerbosClient.connect


def _answer(request: DecisionRequest, result: Json) -> DecisionResult:
    effect = as_dict(result.get("actions")).get(request.body["action"])
    if effect not in (ALLOW, DENY):
        return DecisionResult(error="the answer has no effect for this action")
    outputs, invalid = result.get("outputs"), result.get("validationErrors")
    if not (outputs or invalid):
        return _PLAIN[effect]
    detail = {
        str(output.get("src")): {"error": output["error"]} if output.get("error") else output.get("val")
        for output in map(as_dict, outputs if isinstance(outputs, list) else [])
    }
    if isinstance(invalid, list) and invalid:
        # They come in no fixed order.
        detail["validationErrors"] = sorted(invalid, key=exact_json)
    return DecisionResult(effect, effect == ALLOW, detail)


def _logged(record: RequestRecord) -> Iterator[RequestEntry]:
    data = record.data
    inputs = as_dict(data.get("checkResources")).get("inputs") or data.get("inputs")
    if data.get("oversized"):
        yield MASKED
    elif not isinstance(inputs, list):
        yield SkippedRequest("queryPlans") if "planResources" in data else NOT_A_DECISION
    else:
        for asked in map(as_dict, inputs):
            # The log holds a token's claims, and not the token.
            yield from [MASKED] if asked.get("auxData") else _requests(record, asked)


def _requests(record: RequestRecord, data: Json) -> Iterator[DecisionRequest]:
    entries = data.get("resources", [data])
    if not (isinstance(data.get("principal"), dict) and isinstance(entries, list) and entries):
        raise record.error(_SHAPE)
    caller = {"principal": data["principal"]} | ({"auxData": data["auxData"]} if data.get("auxData") else {})
    for entry in map(as_dict, entries):
        resource, actions = entry.get("resource"), entry.get("actions", [entry.get("action")])
        if not (isinstance(resource, dict) and isinstance(actions, list) and actions):
            raise record.error(_SHAPE)
        for action in actions:
            if not isinstance(action, str):
                raise record.error(_SHAPE)
            if (expect := entry.get("expect", data.get("expect", ABSENT))) is not ABSENT:
                expect = _expected(record, expect, action)
            yield DecisionRequest(caller | {"resource": resource, "action": action}, record.file, record.line, expect)


def _expected(record: RequestRecord, expect: Any, action: str) -> Any:
    if isinstance(expect, dict):
        expect = expect.get(action, ABSENT)
    if isinstance(expect, bool):
        return ALLOW if expect else DENY
    if expect not in (ALLOW, DENY, ABSENT):
        raise record.error(f"expect is true, false, {ALLOW} or {DENY}, or one of them for each action", "expect")
    return expect


class _SuiteModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class _Names(_SuiteModel):
    principal: str = ""
    principals: list[str] = []
    principal_groups: list[str] = []
    resource: str = ""
    resources: list[str] = []
    resource_groups: list[str] = []


class _Input(_Names):
    actions: list[str]
    aux_data: str = ""


class _Output(_SuiteModel):
    src: str
    val: Any = None


class _ActionOutputs(_SuiteModel):
    action: str
    expected: list[_Output] = []


class _Expectation(_Names):
    outputs: list[_ActionOutputs] = []
    actions: dict[str, Literal["EFFECT_ALLOW", "EFFECT_DENY"]] = {}


class _Test(_SuiteModel):
    input: _Input
    expected: list[_Expectation] = []
    skip: bool = False
    options: Json = {}


class _Suite(_SuiteModel):
    tests: list[_Test]
    skip: bool = False
    options: Json = {}


def _read_suite(record: RequestRecord, file: RequestFile, is_own_server: bool) -> Iterator[RequestEntry]:
    try:
        suite = _Suite.model_validate(record.data)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise record.error(f"{format_path(problem['loc'])}: {problem['msg']}", *problem["loc"]) from None
    fixtures = _Fixtures(record, file)
    for index, test in enumerate(suite.tests):
        if suite.skip or test.skip:
            yield SKIPPED
            continue
        token = is_own_server and _unsigned_token(as_dict(fixtures.named["auxData"].get(test.input.aux_data)))
        if test.input.aux_data and not token:
            yield SkippedRequest("testsThatNeedTokens")
            continue
        for request in _test_requests(test, fixtures, index):
            body = request.body | ({"auxData": {"jwt": {"token": token}}} if token else {})
            if not (suite.options or test.options):
                yield request._replace(body=body)
            else:
                # A server cannot be given a test's clock or globals, so the test's outcome need not be the server's.
                yield request._replace(body=body, expect=request.expect if is_own_server else ABSENT, may_be_unmet=True)


def _unsigned_token(aux_data: Json) -> str:
    """Cerbos checks a token's times even where it checks no signature."""
    claims = aux_data.get("jwt")
    if aux_data.keys() != {"jwt"} or not isinstance(claims, dict) or claims.keys() & {"exp", "nbf", "iat"}:
        return ""
    pieces = (b'{"alg":"HS256","typ":"JWT"}', exact_json(claims), b"unsigned")
    return ".".join(base64.urlsafe_b64encode(piece).decode().rstrip("=") for piece in pieces)


def _test_requests(test: _Test, fixtures: "_Fixtures", index: int) -> Iterator[DecisionRequest]:
    effects: dict[tuple[str, str, str], str] = {}
    outputs: dict[tuple[str, str, str], Json] = {}
    for expectation in test.expected:
        for principal, resource in fixtures.pairs(expectation, index):
            for listed in expectation.outputs:
                outputs[principal, resource, listed.action] = {output.src: output.val for output in listed.expected}
            effects |= {(principal, resource, action): effect for action, effect in expectation.actions.items()}
    file, line = fixtures.record.file, fixtures.record.line_of("tests", index)
    for (principal, resource), action in itertools.product(fixtures.pairs(test.input, index), test.input.actions):
        body = {"principal": fixtures.named["principals"][principal], "resource": fixtures.named["resources"][resource]}
        expect = effects.get((principal, resource, action), DENY)
        detail = outputs.get((principal, resource, action))
        yield DecisionRequest(body | {"action": action}, file, line, expect, expect_detail=detail)


class _Fixtures:
    """The suite's own, and those of testdata/. A ConfigMap has no folders, so they may also lie beside it."""

    def __init__(self, record: RequestRecord, file: RequestFile) -> None:
        self.record = record
        names = ("principals", "resources", "auxdata", "auxData", "aux_data")
        places = itertools.product(("", "testdata/"), names, (".yaml", ".yml", ".json"))
        shared = filter(None, (file.sibling("".join(place)) for place in places))
        sources = [as_dict(found.data) for other in shared for found in other.records()] + [record.data]
        self.named: dict[str, Json] = {}
        keys = ("principals", "resources", "principalGroups", "resourceGroups", "auxData")
        for key, source in itertools.product(keys, sources):
            self.named[key] = self.named.get(key, {}) | as_dict(source.get(key))

    def pairs(self, names: _Names, index: int) -> list[tuple[str, str]]:
        return list(itertools.product(self._names(names, "principal", index), self._names(names, "resource", index)))

    def _names(self, names: _Names, kind: _Kind, index: int) -> list[str]:
        found = [*filter(None, [getattr(names, kind)]), *getattr(names, f"{kind}s")]
        for group in getattr(names, f"{kind}_groups"):
            members = self._require(f"{kind}Groups", group, index).get(f"{kind}s")
            found += map(str, members if isinstance(members, list) else [])
        if not found:
            raise self.record.error(f"the test names no {kind}", "tests", index)
        return [name for name in dict.fromkeys(found) if self._require(f"{kind}s", name, index)]

    def _require(self, key: str, name: str, index: int) -> Json:
        if not (fixture := as_dict(self.named[key].get(name))):
            raise self.record.error(f"{name} is not among the {key} of the suite or of testdata/", "tests", index)
        return fixture
