"""SpiceDB, through bulk checks over gRPC. Every check of a comparison reads one exact snapshot."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

import grpc
from authzed.api import v1
from authzed.api.v1.permission_service_pb2_grpc import PermissionsServiceStub
from authzed.api.v1.schema_service_pb2_grpc import SchemaServiceStub

from seatrial.authz import spicedb_checks
from seatrial.authz.decisions import Answer, Entry, Request, canonical
from seatrial.authz.engine import Endpoint
from seatrial.authz.files import RequestFile
from seatrial.authz.http import base_url

CONCURRENCY, _BATCH = 4, 500
_SILENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_IS_UNKNOWN_NAME = re.compile(r"(object definition|relation/permission) `[^`]*` not found").search
_ANSWERS = {
    v1.CheckPermissionResponse.PERMISSIONSHIP_HAS_PERMISSION: Answer(True, allows=True),
    v1.CheckPermissionResponse.PERMISSIONSHIP_NO_PERMISSION: Answer(False),
    v1.CheckPermissionResponse.PERMISSIONSHIP_CONDITIONAL_PERMISSION: Answer(spicedb_checks.CONDITIONAL),
}
_MISSING = Answer(error="the answer has no decision for this check")


def read(file: RequestFile) -> Iterator[Entry]:
    for record in file.records():
        yield from spicedb_checks.read(record)


def batches(requests: Iterable[Request]) -> Iterator[Sequence[Request]]:
    stream = iter(requests)
    return iter(lambda: list(itertools.islice(stream, _BATCH)), [])


def describe(request: Request) -> str:
    body = request.body
    context = f" with {canonical(body['context']).decode()}" if "context" in body else ""
    return f"{body['resource']}#{body['permission']}@{body['subject']}{context}"


class Snapshot:
    """The first check reads the newest data, and fixes the revision for all that follow."""

    def __init__(self) -> None:
        self.token = ""
        self.choosing = asyncio.Lock()

    @property
    def consistency(self) -> Any:
        if self.token:
            return v1.Consistency(at_exact_snapshot=v1.ZedToken(token=self.token))
        return v1.Consistency(fully_consistent=True)


class SpiceDb:
    """Give two that share a datastore the same `snapshot`."""

    def __init__(self, channel: Any, endpoint: Endpoint) -> None:
        self.permissions, self.schemas = PermissionsServiceStub(channel), SchemaServiceStub(channel)
        self.options = {"metadata": [("authorization", f"Bearer {endpoint.token or ''}")], "timeout": endpoint.timeout}
        self.snapshot = Snapshot()
        self._has_bulk = True

    async def ask(self, batch: Sequence[Request]) -> list[Answer]:
        if not self.snapshot.token:
            async with self.snapshot.choosing:
                if not self.snapshot.token:
                    return await self._ask(batch)
        return await self._ask(batch)

    async def _ask(self, batch: Sequence[Request]) -> list[Answer]:
        if not self._has_bulk:
            return [await self._ask_one(request) for request in batch]
        try:
            items = [v1.CheckBulkPermissionsRequestItem(**_fields(request)) for request in batch]
            call = v1.CheckBulkPermissionsRequest(consistency=self.snapshot.consistency, items=items)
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
        # Not every release keeps the order.
        answers = {_identity(pair.request): _of_pair(pair) for pair in reply.pairs}
        return [answers.get(_identity(item), _MISSING) for item in items]

    async def _ask_one(self, request: Request) -> Answer:
        call = v1.CheckPermissionRequest(consistency=self.snapshot.consistency, **_fields(request))
        try:
            reply = await self.permissions.CheckPermission(call, **self.options)
        except grpc.aio.AioRpcError as error:
            return failure(error)
        self.snapshot.token = self.snapshot.token or reply.checked_at.token
        return _decision(reply)


def _fields(request: Request) -> dict[str, Any]:
    body = request.body
    subject, _, relation = body["subject"].partition("#")
    fields = {
        "resource": _reference(body["resource"]),
        "permission": body["permission"],
        "subject": v1.SubjectReference(object=_reference(subject), optional_relation=relation),
    }
    if "context" in body:
        fields["context"] = body["context"]
    return fields


def _reference(text: str) -> Any:
    kind, _, name = text.partition(":")
    return v1.ObjectReference(object_type=kind, object_id=name)


def _identity(item: Any) -> bytes:
    return bytes(item.SerializeToString(deterministic=True))


def _of_pair(pair: Any) -> Answer:
    if pair.HasField("error"):
        return Answer(error=pair.error.message or "an error", is_unknown=bool(_IS_UNKNOWN_NAME(pair.error.message)))
    return _decision(pair.item)


def _decision(reply: Any) -> Answer:
    answer = _ANSWERS.get(reply.permissionship, _MISSING)
    missing = reply.partial_caveat_info.missing_required_context
    return answer._replace(detail={"missingContext": sorted(set(missing))}) if missing else answer


def failure(error: Any) -> Answer:
    if error.code() in _SILENT:
        cause = "could not connect" if error.code() == grpc.StatusCode.UNAVAILABLE else "no answer in time"
        return Answer(error=cause, is_silent=True)
    said = error.details() or ""
    return Answer(error=f"{error.code().name}: {said}", is_unknown=bool(_IS_UNKNOWN_NAME(said)))


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[SpiceDb]:
    url = base_url(re.sub("^grpc(s?):", r"http\1:", endpoint.url))
    target = f"{url.host_subcomponent}:{url.port}"
    options: list[tuple[str, Any]] = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 2**26)]
    # Channels would otherwise share connections, and with them the back-off after a failure.
    options.append(("grpc.use_local_subchannel_pool", 1))
    if url.scheme == "https":
        options += [("grpc.ssl_target_name_override", endpoint.server_name)] if endpoint.server_name else []
        trust = grpc.ssl_channel_credentials(endpoint.authority.encode() if endpoint.authority else None)
        channel = grpc.aio.secure_channel(target, trust, options)
    else:
        channel = grpc.aio.insecure_channel(target, options)
    async with channel:
        yield SpiceDb(channel, endpoint)
