"""Reads and writes an OpenFGA store: its model, and the tuples on which a new model is tried.

OpenFGA has no snapshots. So both models are asked on one copy, and its log of changes tells what clients wrote.
"""

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Self

from seatrial.authz import openfga
from seatrial.authz.compare import ask_all
from seatrial.authz.datastore import Replay, SchemaRefusedError, TooLargeError
from seatrial.authz.decisions import DecisionRequest, DecisionResult, exact_json, parse_json
from seatrial.authz.engine import DecisionService
from seatrial.authz.http import CallError, JsonClient
from seatrial.authz.openfga import CONCURRENCY, FRESH, NoModelError, OpenFgaClient, Store, is_id
from seatrial.authz.openfga_model import Model, type_of
from seatrial.authz.openfga_requests import TUPLE_KEY, TupleIndex, object_of
from seatrial.kube.concurrency import for_each
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError

_PAGE = 100
_NO_STORE = "0" * 26
# The log of changes is in the order of the servers' clocks, which may be behind ours.
_CLOCK_SKEW = timedelta(seconds=30)
# The most changes or tuples to read for anything but a copy, which has a limit of its own.
MOST_READ = 100_000


class OpenFgaDatastore(OpenFgaClient):
    """`store` is the one whose model is managed. A store that is given by its name is created with its first model."""

    def answer_for(self, failure: CallError) -> DecisionResult:
        return failure.answer._replace(is_unknown=isinstance(failure, NoModelError))

    async def pinned(self, name: str) -> Store:
        try:
            return await super().pinned(name)
        except NoModelError:
            # That counts as an answer, so it must fail as a check would where a migration of the tuples is missing.
            await self.http.post(f"/stores/{_NO_STORE}/read", {"page_size": 1})
            raise

    async def read_schema(self) -> str:
        with calling("read the model"):
            if is_id(self.store) and not await self._exists(self.store):
                raise SchemaRefusedError(f"There is no store with the id {self.store}")
            try:
                return exact_json((await self.pinned(self.store)).model.data).decode()
            except NoModelError:
                return ""

    async def write_schema(self, text: str) -> str:
        with calling("write the model"):
            store_id = self.stores[self.store].id if self.store in self.stores else await self._find_or_create()
            store = await write_model(self, store_id, Model(parse_json(text.encode())))
        self.stores |= {name: store for name, old in self.stores.items() if old.id == store_id} | {self.store: store}
        return store.model.digest

    def schema_digest(self, stored: str) -> str:
        return Model(parse_json(stored.encode()) if stored else {}).digest

    def share_snapshot(self, other: Self) -> None:
        """There is none. Each client reads the newest tuples, and a difference is asked about again."""

    async def mark(self, request: DecisionRequest) -> str:
        position = {"start_time": (datetime.now(UTC) - _CLOCK_SKEW).strftime("%Y-%m-%dT%H:%M:%SZ")}
        with calling("read the changes"), contextlib.suppress(NoModelError, TooLargeError):
            position = (await self._changes(await self.pinned(self.store), position))[1]
        return exact_json(position).decode()

    async def replay(self, mark: str, requests: Sequence[DecisionRequest]) -> Replay:
        answered = await ask_all(openfga, self, requests, CONCURRENCY)
        try:
            store = await self.pinned(self.store)
            changed = (await self._changes(store, parse_json(mark.encode())))[0]
            own = await self._requests_for(store, requests)
            stored = await read_reachable(store, [store.model], own, MOST_READ) if changed else []
        except (CallError, TooLargeError):
            # The answers may be errors too, and those are what a comparison must see.
            return Replay(answered, is_exact=False)
        index, keys = TupleIndex([*stored, *changed, *sent_with(own)]), set(map(_key, changed))
        affected = {
            request.key
            for request in (own if changed else [])
            if not keys.isdisjoint(map(_key, index.deciding(request.body)))
        }
        return Replay([pair for pair in answered if pair[0].key not in affected], is_exact=len(own) == len(requests))

    async def copy_to(
        self, scratch: Self, schema: str, declared: str, requests: Sequence[DecisionRequest], most: int
    ) -> DecisionService:
        with calling("copy the tuples"):
            live = await self.pinned(self.store)
            with contextlib.suppress(NoModelError):
                await scratch.http.call("DELETE", f"/stores/{await scratch.store_named(self.store)}")
            store_id = await create_store(scratch.http, self.store)
            new = await write_model(scratch, store_id, Model(parse_json(declared.encode())))
            old = await write_model(scratch, store_id, Model(parse_json(schema.encode())))
            tuples = await read_reachable(live, [old.model, new.model], await self._requests_for(live, requests), most)
            refused = await write_tuples(old, sorted(tuples, key=old.model.admits))
            # A tuple that an earlier model left behind decides again once a new model has a place for it.
            await write_tuples(new, [one for one, _ in refused])
        baseline = OpenFgaDatastore(scratch.http, self.store)
        # The new model is no concern of the other stores, so the real ones answer for them on both sides.
        baseline.stores = {name: old if store.id == live.id else store for name, store in self.stores.items()}
        scratch.stores = dict(baseline.stores)
        return baseline

    async def _exists(self, store_id: str) -> bool:
        try:
            return bool(await self.http.call("GET", f"/stores/{store_id}"))
        except CallError as failure:
            if failure.status != 404:
                raise
            return False

    async def _find_or_create(self) -> str:
        """A scratch copy cannot have the real store's id, so there the id becomes a name."""
        if is_id(self.store) and await self._exists(self.store):
            return self.store
        try:
            return await self.store_named(self.store)
        except NoModelError:
            return await create_store(self.http, self.store)

    async def _requests_for(self, store: Store, requests: Sequence[DecisionRequest]) -> list[DecisionRequest]:
        names = set()
        for name in self.by_store(requests):
            with contextlib.suppress(NoModelError):
                if (await self.pinned(name)).id == store.id:
                    names.add(name)
        return [request for request in requests if self.store_of(request) in names]

    async def _changes(self, store: Store, position: dict[str, str]) -> tuple[list[Json], dict[str, str]]:
        """Returns the tuples that were written or deleted after `position`, and the position after them."""
        changed: list[Json] = []
        while len(changed) < MOST_READ:
            page = await self.http.call("GET", f"/stores/{store.id}/changes", query=position | {"page_size": "100"})
            changes = page.get("changes") or []
            changed += [change["tuple_key"] for change in changes]
            if changes:
                position = {"continuation_token": page["continuation_token"]}
            if len(changes) < _PAGE:
                return changed, position
        raise TooLargeError("clients wrote too much")


async def create_store(http: JsonClient, name: str) -> str:
    return str((await http.post("/stores", {"name": name}))["id"])


async def write_model(client: OpenFgaClient, store_id: str, model: Model) -> Store:
    data = {key: value for key, value in model.data.items() if key != "id"}
    try:
        reply = await client.http.post(f"/stores/{store_id}/authorization-models", data)
    except CallError as failure:
        if failure.status != 400:
            raise
        raise SchemaRefusedError(f"OpenFGA refuses the model: {_cause(failure)}") from None
    return await client.open_store(store_id, reply["authorization_model_id"])


async def write_tuples(store: Store, tuples: Sequence[Json]) -> list[tuple[Json, str]]:
    """Returns those that the server refuses, each with its reason."""
    if len(tuples) <= _PAGE:
        try:
            if tuples:
                await store.post("write", {"writes": {"tuple_keys": tuples}})
            return []
        except CallError as failure:
            if failure.status != 400:
                raise
            if len(tuples) == 1:
                return [(tuples[0], _cause(failure))]
    # One bad tuple, or a lower limit on the server, refuses the whole call.
    half = len(tuples) // 2
    return await write_tuples(store, tuples[:half]) + await write_tuples(store, tuples[half:])


async def read_reachable(
    store: Store, models: Sequence[Model], requests: Sequence[DecisionRequest], most: int
) -> list[Json]:
    """Returns the tuples that can decide one of `requests` under one of `models`. A store may hold far more."""
    reader, bodies = _TupleReader(store, models, most), [request.body for request in requests]
    sent = list(sent_with(requests))
    await reader.from_objects([body for body in bodies if "object" in body], sent)
    if users := {body["user"] for body in bodies if "type" in body}:
        await reader.from_users(users, sent)
    return list(reader.found.values())


class _TupleReader:
    def __init__(self, store: Store, models: Sequence[Model], most: int) -> None:
        self._store, self._models, self._most = store, models, most
        self.found: dict[tuple[str, ...], Json] = {}

    async def from_objects(self, bodies: list[Json], sent: list[Json]) -> None:
        """Follows usersets and parents. Of the plain users, only those that are asked about matter."""
        users = {object_of(body["user"]) for body in bodies if "user" in body}
        listed_types = {body["user_type"] for body in bodies if "user_type" in body}

        async def read(target: str) -> set[str]:
            further = set()
            async for one in self._read({"object": target}):
                user = one["user"]
                if self._leads_on(one):
                    further.add(object_of(user))
                if self._leads_on(one) or user in users or user.endswith(":*") or type_of(user) in listed_types:
                    self._keep(one)
            return further

        starts = {body["object"] for body in bodies} | {object_of(one["user"]) for one in sent if self._leads_on(one)}
        await _visit_all(starts, read)

    async def from_users(self, users: set[str], sent: list[Json]) -> None:
        """Follows tuples backwards, since ListObjects names no object to start from."""
        # For each type: the relations of its usersets, if any, and the types that a tuple can give those to.
        holders: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for name, rule in (item for model in self._models for item in model.rules.items()):
            for user_type in rule.get("users", ()):
                kind, _, relation = user_type.partition(" with ")[0].partition("#")
                holders[type_of(kind)].add((relation, object_of(name)))

        async def read(subject: str) -> set[str]:
            further = set()
            for relation, holder in holders[type_of(subject)]:
                if relation and subject.endswith(":*"):
                    continue
                async for one in self._read(
                    {"user": f"{subject}#{relation}".removesuffix("#"), "object": f"{holder}:"}
                ):
                    self._keep(one)
                    further.add(one["object"])
            return further

        wildcards = {f"{type_of(user)}:*" for user in users}
        await _visit_all({*map(object_of, users), *wildcards, *(one["object"] for one in sent)}, read)

    def _leads_on(self, relationship: Json) -> bool:
        return "#" in relationship["user"] or any(model.is_parent(relationship) for model in self._models)

    def _keep(self, relationship: Json) -> None:
        self.found[_key(relationship)] = {key: value for key, value in relationship.items() if value}
        if len(self.found) > self._most:
            raise TooLargeError(f"The requests reach more than {self._most:,} tuples, the limit for a copy")

    async def _read(self, pattern: Json) -> AsyncIterator[Json]:
        call: Json = {"tuple_key": pattern, "page_size": _PAGE} | FRESH
        while True:
            page = await self._store.http.post(f"/stores/{self._store.id}/read", call)
            for item in page.get("tuples") or []:
                yield item["key"]
            if not page.get("continuation_token"):
                return
            call["continuation_token"] = page["continuation_token"]


async def _visit_all(starts: set[str], visit: Callable[[str], Awaitable[set[str]]]) -> None:
    """Visits each name once. A visit returns further names."""
    known, seen = set(starts), set[str]()

    async def extend(name: str) -> None:
        known.update(await visit(name))

    while names := sorted(known - seen):
        seen.update(names)
        await for_each(names, extend, CONCURRENCY)


def sent_with(requests: Iterable[DecisionRequest]) -> Iterator[Json]:
    for request in requests:
        yield from (*request.body.get("contextual_tuples", ()), *request.body.get("tuples", ()))


def _key(relationship: Json) -> tuple[str, ...]:
    return tuple(relationship[key] for key in TUPLE_KEY)


def _cause(failure: CallError) -> str:
    return failure.answer.error.removeprefix("HTTP 400: ")


@contextlib.contextmanager
def calling(action: str) -> Iterator[None]:
    try:
        yield
    except CallError as failure:
        raise SeatrialError(f"could not {action}: {failure.answer.error}") from None
