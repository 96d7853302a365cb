"""SpiceDB, through bulk checks over gRPC. Every check of a comparison reads one exact snapshot.

Checks come from JSON Lines, from its request log, and from validation files.
"""

import asyncio
import contextlib
import itertools
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

import grpc
import orjson
from authzed.api import v1
from authzed.api.v1.permission_service_pb2_grpc import PermissionsServiceStub
from authzed.api.v1.schema_service_pb2_grpc import SchemaServiceStub

from seatrial.authz.decisions import ABSENT, NOT_A_DECISION, DecisionRequest, DecisionResult, RequestEntry, exact_json
from seatrial.authz.engine import Endpoint
from seatrial.authz.http import base_url
from seatrial.authz.request_files import RequestFile, RequestRecord
from seatrial.model.document import Json, as_dict
from seatrial.model.limits import is_deeper

CONDITIONAL = "conditional"
_ASSERTIONS = {"assertTrue": True, "assertFalse": False, "assertCaveated": CONDITIONAL}
_EXPECTS = {
    "PERMISSIONSHIP_HAS_PERMISSION": True,
    "PERMISSIONSHIP_NO_PERMISSION": False,
    "PERMISSIONSHIP_CONDITIONAL_PERMISSION": CONDITIONAL,
    CONDITIONAL: CONDITIONAL,
}
_KEYS = {"check", "resource", "permission", "subject", "context", "expect", "items"}
_IGNORED = {"consistency", "withTracing", "name", "description", "comment"}
_OBJECT = r"[a-z0-9_/]+:[^\s#@:]+"
_CHECK = re.compile(rf"({_OBJECT})#(\w+)@({_OBJECT}(?:#[\w.]+)?)(?:\s+with\s+(.*))?", re.DOTALL | re.ASCII).fullmatch
_SHAPE = "expected a check such as document:plan#view@user:ann"
_PARTS = ("Type", "Id")
CONCURRENCY, _BATCH = 4, 1000
_UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_IS_UNKNOWN_NAME = re.compile(r"(object definition|relation/permission) `[^`]*` not found").search
_PLAIN = {
    v1.CheckPermissionResponse.PERMISSIONSHIP_HAS_PERMISSION: DecisionResult(True, allows=True),
    v1.CheckPermissionResponse.PERMISSIONSHIP_NO_PERMISSION: DecisionResult(False),
}
_ANSWERS = _PLAIN | {v1.CheckPermissionResponse.PERMISSIONSHIP_CONDITIONAL_PERMISSION: DecisionResult(CONDITIONAL)}
_MISSING = DecisionResult(error="the answer has no decision for this check")


def read(file: RequestFile) -> Iterator[RequestEntry]:
    for record in file.records():
        yield from _read_record(record)


def batches(requests: Iterable[DecisionRequest]) -> Iterator[Sequence[DecisionRequest]]:
    stream = iter(requests)
    return iter(lambda: list(itertools.islice(stream, _BATCH)), [])


def describe(request: DecisionRequest) -> str:
    body = request.body
    context = f" with {exact_json(body['context']).decode()}" if "context" in body else ""
    return f"{body['resource']}#{body['permission']}@{body['subject']}{context}"


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator["SpiceDbClient"]:
    url = base_url(re.sub("^grpc(s?):", r"http\1:", endpoint.url))
    target = f"{url.host_subcomponent}:{url.port}"
    options: list[tuple[str, Any]] = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 2**26)]
    # Channels would otherwise share connections, and with them the back-off after a failure.
    options.append(("grpc.use_local_subchannel_pool", 1))
    if url.scheme == "https":
        if endpoint.server_name:
            options.append(("grpc.ssl_target_name_override", endpoint.server_name))
        trust = grpc.ssl_channel_credentials(endpoint.ca_bundle.encode() if endpoint.ca_bundle else None)
        channel = grpc.aio.secure_channel(target, trust, options)
    else:
        channel = grpc.aio.insecure_channel(target, options)
    async with channel:
        yield SpiceDbClient(channel, endpoint)


class DatastoreSnapshot:
    """The first check reads the newest data, and fixes the revision for all that follow."""

    def __init__(self) -> None:
        self.token = ""
        self.lock = asyncio.Lock()

    @property
    def consistency(self) -> Any:
        if self.token:
            return v1.Consistency(at_exact_snapshot=v1.ZedToken(token=self.token))
        return v1.Consistency(fully_consistent=True)


class SpiceDbClient:
    """Give two that share a datastore the same `snapshot`."""

    def __init__(self, channel: Any, endpoint: Endpoint) -> None:
        self.permissions, self.schemas = PermissionsServiceStub(channel), SchemaServiceStub(channel)
        self.options = {"metadata": [("authorization", f"Bearer {endpoint.token or ''}")], "timeout": endpoint.timeout}
        self.snapshot = DatastoreSnapshot()
        self._has_bulk = True

    async def ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        if not self.snapshot.token:
            async with self.snapshot.lock:
                if not self.snapshot.token:
                    return await self._ask(batch)
        return await self._ask(batch)

    async def _ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        if not self._has_bulk:
            return [await self._ask_one(request) for request in batch]
        call = v1.CheckBulkPermissionsRequest(consistency=self.snapshot.consistency)
        items = [fill_check(call.items.add(), request) for request in batch]
        try:
            reply = await self.permissions.CheckBulkPermissions(call, **self.options)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                self._has_bulk = False
                return await self._ask(batch)
            # One bad check refuses the whole call.
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT and (half := len(batch) // 2):
                return await self._ask(batch[:half]) + await self._ask(batch[half:])
            return [failure(error)] * len(batch)
        self.snapshot.token = self.snapshot.token or reply.checked_at.token
        pairs = list(reply.pairs)
        if [pair.request for pair in pairs] == items:
            return [_PLAIN.get(pair.item.permissionship) or _of_pair(pair) for pair in pairs]
        # Not every release keeps the order.
        answers = {_identity(pair.request): _of_pair(pair) for pair in pairs}
        return [answers.get(_identity(item), _MISSING) for item in items]

    async def _ask_one(self, request: DecisionRequest) -> DecisionResult:
        call = fill_check(v1.CheckPermissionRequest(consistency=self.snapshot.consistency), request)
        try:
            reply = await self.permissions.CheckPermission(call, **self.options)
        except grpc.aio.AioRpcError as error:
            return failure(error)
        self.snapshot.token = self.snapshot.token or reply.checked_at.token
        return _decision(reply)


def fill_check(check: Any, request: DecisionRequest) -> Any:
    """Takes an empty check, or an item of a bulk call. Setting fields is four times faster than making messages."""
    body, resource, subject = request.body, check.resource, check.subject.object
    resource.object_type, _, resource.object_id = body["resource"].partition(":")
    check.permission = body["permission"]
    name, _, relation = body["subject"].partition("#")
    subject.object_type, _, subject.object_id = name.partition(":")
    if relation:
        check.subject.optional_relation = relation
    if "context" in body:
        check.context.update(body["context"])
    return check


def _identity(item: Any) -> bytes:
    return bytes(item.SerializeToString(deterministic=True))


def _of_pair(pair: Any) -> DecisionResult:
    if pair.HasField("error"):
        message = pair.error.message
        return DecisionResult(error=message or "an error", is_unknown=bool(_IS_UNKNOWN_NAME(message)))
    return _decision(pair.item)


def _decision(reply: Any) -> DecisionResult:
    answer = _ANSWERS.get(reply.permissionship, _MISSING)
    missing = reply.partial_caveat_info.missing_required_context
    return answer._replace(detail={"missingContext": sorted(set(missing))}) if missing else answer


def failure(error: Any) -> DecisionResult:
    if error.code() in _UNREACHABLE:
        cause = "could not connect" if error.code() == grpc.StatusCode.UNAVAILABLE else "no answer in time"
        return DecisionResult(error=cause, is_unreachable=True)
    message = error.details() or ""
    return DecisionResult(error=f"{error.code().name}: {message}", is_unknown=bool(_IS_UNKNOWN_NAME(message)))


def _read_record(record: RequestRecord) -> Iterator[RequestEntry]:
    data = record.data
    if isinstance(data, dict) and len(data) == 1 and isinstance(data.get("check"), str):
        data = data["check"]
    if isinstance(data, str):
        yield DecisionRequest(_parse_check(data, record), record.file, record.line)
    elif not isinstance(data, dict):
        raise record.error(_SHAPE)
    elif not {"assertions", "schema", "schemaFile", "relationships"}.isdisjoint(data):
        yield from _assertions(record)
    elif "level" in data:
        content = as_dict(data.get("grpc.request.content"))
        is_check = data.get("grpc.method") in ("CheckPermission", "CheckBulkPermissions") and content
        yield from _requests(content, record) if is_check else [NOT_A_DECISION]
    elif unknown := data.keys() - _KEYS - _IGNORED:
        raise record.error(f"unknown key {min(unknown)}; a check has resource, permission, subject, context and expect")
    else:
        yield from _requests(data, record)


def _assertions(record: RequestRecord) -> Iterator[DecisionRequest]:
    assertions = record.data.get("assertions") or {}
    if not isinstance(assertions, dict):
        raise record.error("assertions must be a mapping", "assertions")
    for key, checks in assertions.items():
        if key not in _ASSERTIONS or not isinstance(checks or [], list):
            raise record.error(f"assertions has lists named {', '.join(_ASSERTIONS)}", "assertions", key)
        for index, check in enumerate(checks or []):
            path = ("assertions", key, index)
            body = _parse_check(check, record, *path)
            yield DecisionRequest(body, record.file, record.line_of(*path), _ASSERTIONS[key])


def _requests(data: Json, record: RequestRecord) -> Iterator[DecisionRequest]:
    items = data.get("items", [data])
    for item in map(as_dict, items if isinstance(items, list) else [None]):
        text = (
            item.get("check") or f"{_object_name(item.get('resource'))}#{item.get('permission', '')}@{_subject(item)}"
        )
        body = _parse_check(text, record)
        if context := item.get("context"):
            body["context"] = _context(context, record)
        expect = item.get("expect", ABSENT)
        if not (expect is ABSENT or isinstance(expect, bool) or (expect := _EXPECTS.get(str(expect))) is not None):
            raise record.error(f"expect is true, false or {CONDITIONAL}", "expect")
        yield DecisionRequest(body, record.file, record.line, expect)


def _object_name(reference: Any) -> str:
    """The API's JSON has two spellings."""
    if not isinstance(reference, dict):
        return str(reference)
    return ":".join(str(reference.get(f"object{key}") or reference.get(f"object_{key.lower()}", "")) for key in _PARTS)


def _subject(item: Json) -> str:
    subject = item.get("subject")
    if not isinstance(subject, dict):
        return str(subject)
    relation = subject.get("optionalRelation") or subject.get("optional_relation")
    return _object_name(subject.get("object")) + (f"#{relation}" if relation else "")


def _parse_check(text: Any, record: RequestRecord, *path: str | int) -> Json:
    if not (match := _CHECK(str(text).strip())):
        raise record.error(_SHAPE, *path)
    body: Json = {"resource": match[1], "permission": match[2], "subject": match[3].removesuffix("#...")}
    try:
        if context := match[4] and orjson.loads(match[4]):
            body["context"] = _context(context, record, *path)
    except orjson.JSONDecodeError:
        raise record.error("the context after `with` is not JSON", *path) from None
    return body


def _context(context: Any, record: RequestRecord, *path: str | int) -> Json:
    # Protocol buffers take 100 levels, and each of JSON's needs three.
    if not isinstance(context, dict) or is_deeper(context, 30):
        raise record.error("a context is a JSON object of at most 30 levels", *path)
    return context
