"""Reads and writes SpiceDB's schema, and copies a datastore so that a new schema can be tried on it."""

import contextlib
import copy
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Self

import grpc
from authzed.api import v1

from seatrial.authz import spicedb
from seatrial.authz.compare import ask_all
from seatrial.authz.datastore import Replay, SchemaRefusedError, TooLargeError
from seatrial.authz.decisions import DecisionRequest, DecisionResult, json_digest
from seatrial.authz.spicedb import SpiceDbClient, failure
from seatrial.model.errors import SeatrialError

_PAGE = 500
# A page is above a limit that a flag of the server sets, or above the size of a message.
_TOO_MANY = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION)


class SpiceDbDatastore:
    """The DatastoreService of SpiceDB. A mark is the token of a snapshot."""

    def __init__(self, client: SpiceDbClient) -> None:
        self.client = client

    def client_for(self, request: DecisionRequest) -> SpiceDbClient:
        return self.client

    async def ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        return await self.client.ask(batch)

    async def read_schema(self) -> str:
        return await read_schema(self.client)

    async def write_schema(self, text: str) -> str:
        return await write_schema(self.client, text)

    def schema_digest(self, stored: str) -> str:
        return schema_digest(stored)

    def share_snapshot(self, other: Self) -> None:
        self.client.snapshot = other.client.snapshot

    async def mark(self, request: DecisionRequest) -> str:
        (answer,) = await self.ask([request])
        if answer.is_unreachable:
            raise SeatrialError(f"could not take a snapshot: {answer.error}")
        return self.client.snapshot.token

    async def replay(self, mark: str, requests: Sequence[DecisionRequest]) -> Replay:
        """Clients' writes leave a snapshot as it is. A migration rewrites the rows that it consists of."""
        answered = await self._ask_at(mark, requests)
        if mark and not all(answer.error for _, answer in answered):
            return Replay(answered, is_exact=True)
        # The snapshot has been collected, or the migration has changed the form of tokens.
        return Replay(await self._ask_at(self.client.snapshot.token, requests), is_exact=False)

    async def copy_to(
        self, scratch: Self, schema: str, declared: str, requests: Sequence[DecisionRequest], most: int
    ) -> Self:
        if not self.client.snapshot.token:
            raise SeatrialError("the serving revision names no snapshot to copy")
        await copy_datastore(self.client, schema, scratch.client, most)
        return self

    async def _ask_at(
        self, token: str, requests: Sequence[DecisionRequest]
    ) -> list[tuple[DecisionRequest, DecisionResult]]:
        client = copy.copy(self.client)
        client.snapshot = spicedb.DatastoreSnapshot()
        client.snapshot.token = token
        answered = await ask_all(spicedb, client, requests, spicedb.CONCURRENCY)
        if failed := next((answer for _, answer in answered if answer.is_unreachable), None):
            raise SeatrialError(f"could not ask the requests from before the migration: {failed.error}")
        return answered


async def read_schema(service: SpiceDbClient) -> str:
    """Returns the schema as SpiceDB formats it, or an empty string if there is none."""
    with _grpc_errors("read the schema"):
        try:
            return str((await service.schemas.ReadSchema(v1.ReadSchemaRequest(), **service.options)).schema_text)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND:
                raise
    return ""


async def write_schema(service: SpiceDbClient, text: str) -> str:
    """Returns the `schema_digest` of what SpiceDB then holds."""
    with _grpc_errors("write the schema"):
        try:
            await service.schemas.WriteSchema(v1.WriteSchemaRequest(schema=text), **service.options)
        except grpc.aio.AioRpcError as error:
            if error.code() in _REFUSALS:
                raise SchemaRefusedError(f"SpiceDB refuses the schema: {error.details()}") from None
            raise
    return schema_digest(await read_schema(service))


def schema_digest(formatted: str) -> str:
    """Definitions come back in no fixed order, and comments decide nothing."""
    lines = [line for line in formatted.splitlines() if not re.match(r"\s*(//|/\*|\*|$)", line)]
    return json_digest(sorted(block.strip() for block in re.split(r"\n(?=[a-z])", "\n".join(lines))))


async def copy_datastore(source: SpiceDbClient, schema: str, target: SpiceDbClient, most: int) -> None:
    """Replaces all that `target` holds by `schema` and the relationships at the snapshot of `source`."""
    with _grpc_errors("copy the relationships"):
        for kind in _definitions(await read_schema(target)):
            everything = v1.DeleteRelationshipsRequest(relationship_filter=v1.RelationshipFilter(resource_type=kind))
            await target.permissions.DeleteRelationships(everything, **target.options)
        await write_schema(target, schema)
        copied, size = 0, _PAGE
        for kind in _definitions(schema):
            async for page in _pages(source, kind):
                if (copied := copied + len(page)) > most:
                    raise TooLargeError(f"The datastore has more than {most:,} relationships, the limit for a copy")
                size = await _write(target, page, size)


async def _write(target: SpiceDbClient, relationships: list[Any], size: int) -> int:
    """Writes at most `size` in a call. Returns the size, which is smaller if the server refused that many."""
    touch = v1.RelationshipUpdate.OPERATION_TOUCH
    updates = [v1.RelationshipUpdate(operation=touch, relationship=found) for found in relationships]
    while updates:
        try:
            call = v1.WriteRelationshipsRequest(updates=updates[:size])
            await target.permissions.WriteRelationships(call, **target.options)
            del updates[:size]
        except grpc.aio.AioRpcError as error:
            size = _halved(min(size, len(updates)), error)
    return size


def _halved(size: int, error: Any) -> int:
    if size == 1 or error.code() not in _TOO_MANY:
        raise error
    return size // 2


def _definitions(formatted: str) -> list[str]:
    return re.findall(r"^definition ([\w/]+)", formatted, re.MULTILINE)


async def _pages(source: SpiceDbClient, kind: str) -> AsyncIterator[list[Any]]:
    call = v1.ReadRelationshipsRequest(
        consistency=source.snapshot.consistency,
        relationship_filter=v1.RelationshipFilter(resource_type=kind),
        optional_limit=_PAGE,
    )
    while True:
        try:
            replies = [reply async for reply in source.permissions.ReadRelationships(call, **source.options)]
        except grpc.aio.AioRpcError as error:
            call.optional_limit = _halved(call.optional_limit, error)
            continue
        # A release without cursors ignores the limit, and sends all at once.
        for start in range(0, len(replies), _PAGE):
            yield [reply.relationship for reply in replies[start : start + _PAGE]]
        if not (replies and replies[-1].after_result_cursor.token):
            return
        call.optional_cursor.CopyFrom(replies[-1].after_result_cursor)


@contextlib.contextmanager
def _grpc_errors(action: str) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise SeatrialError(f"could not {action}: {failure(error).error}") from None
