"""OpenFGA, through its HTTP API. Every request of a comparison names one authorization model, and bypasses the caches.

An address can end as OpenFGA's own paths do: `/stores/NAME_OR_ID`, and then `/authorization-models/ID`.
"""

import asyncio
import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote

from seatrial.authz.decisions import DecisionRequest, DecisionResult, exact_json
from seatrial.authz.engine import Endpoint
from seatrial.authz.http import CallError, JsonClient
from seatrial.authz.openfga_model import Model
from seatrial.authz.openfga_requests import TUPLE_KEY, is_check, read
from seatrial.model.document import Json, as_dict
from seatrial.model.text import pluralize

__all__ = ["CONCURRENCY", "batches", "connect", "describe", "read"]

CONCURRENCY, _BATCH = 4, 50
FRESH = {"consistency": "HIGHER_CONSISTENCY"}
is_id = re.compile(r"[0-7][0-9A-HJKMNP-TV-Z]{25}").fullmatch
_ADDRESS = re.compile(r"(.*?[^/])(?:/stores/([^/]+)(?:/authorization-models/([^/]+))?)?/*", re.DOTALL).fullmatch
# Not the same words about a contextual tuple: with a model that takes it, the check may well have been allowed.
_IS_UNKNOWN_NAME = re.compile(r"(HTTP 400: )?(invalid relation: )?(relation|type) '[^']*' not found").fullmatch
_ANSWERS = {True: DecisionResult(True, allows=True), False: DecisionResult(False)}
_MISSING = DecisionResult(error="the answer has no decision for this check")


class NoModelError(CallError):
    """The server works, and has no such store, or no model in it."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, 404)


def batches(requests: Iterable[DecisionRequest]) -> Iterator[Sequence[DecisionRequest]]:
    stream = iter(requests)
    return iter(lambda: list(itertools.islice(stream, _BATCH)), [])


def describe(request: DecisionRequest) -> str:
    body = request.body
    text = f"{body.get('object') or body['type']}#{body['relation']}@{body.get('user') or body['user_type']}"
    if not is_check(body):
        text = f"the {'objects' if 'type' in body else 'users'} of {text}"
    if "store" in body:
        text += f" in store {body['store']}"
    if "contextual_tuples" in body:
        text += f" given {pluralize(len(body['contextual_tuples']), 'contextual tuple')}"
    return text + (f" with {exact_json(body['context']).decode()}" if "context" in body else "")


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator["OpenFgaClient"]:
    match = _ADDRESS(endpoint.url)
    url, store, model_id = match.groups("") if match else (endpoint.url, "", "")
    async with JsonClient.connect(replace(endpoint, url=url)) as http:
        yield OpenFgaClient(http, unquote(store), model_id)


@dataclass(frozen=True)
class Store:
    """One store of one server, with one of its models."""

    http: JsonClient
    id: str
    model: Model

    async def post(self, action: str, body: Json) -> Json:
        pinned = {"authorization_model_id": self.model.data["id"]}
        return await self.http.post(f"/stores/{self.id}/{action}", body | pinned)

    async def ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        checks = [request for request in batch if is_check(request.body)]
        answers = iter(await self._ask_checks(checks) if checks else [])
        return [next(answers) if is_check(request.body) else await self.ask_one(request) for request in batch]

    async def _ask_checks(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        checks = [self._check(request) | {"correlation_id": str(index)} for index, request in enumerate(batch)]
        try:
            results = as_dict((await self.post("batch-check", {"checks": checks} | FRESH)).get("result"))
        except CallError as failure:
            # A release before 1.8 has no BatchCheck.
            if failure.status == 404:
                return [await self.ask_one(request) for request in batch]
            # One bad check, or a lower limit on the server, refuses the whole call.
            if failure.status == 400 and (half := len(batch) // 2):
                return await self._ask_checks(batch[:half]) + await self._ask_checks(batch[half:])
            return [failure.answer] * len(batch)
        answers = []
        for index, request in enumerate(batch):
            result = as_dict(results.get(str(index)))
            # The server's deadline is for the whole call, and a client's check would have had all of it.
            is_late = as_dict(result.get("error")).get("internal_error") == "deadline_exceeded"
            answers.append(await self.ask_one(request) if is_late else _answer(result))
        return answers

    async def ask_one(self, request: DecisionRequest) -> DecisionResult:
        try:
            if is_check(request.body):
                return _answer(await self.post("check", self._check(request) | FRESH))
            names = await (self._list_objects if "type" in request.body else self._list_users)(request.body)
            return DecisionResult(sorted(set(names)), allows=bool(names))
        except CallError as failure:
            return failure.answer._replace(is_unknown=bool(_IS_UNKNOWN_NAME(failure.answer.error)))

    async def _list_objects(self, body: Json) -> list[str]:
        call = {key: body[key] for key in ("user", "relation", "type")} | self._context(body)
        return [str(name) for name in (await self.post("list-objects", call | FRESH)).get("objects") or []]

    async def _list_users(self, body: Json) -> list[str]:
        call = self._context(body) | {"relation": body["relation"], "contextual_tuples": self._tuples(body)}
        call["object"] = dict(zip(("type", "id"), body["object"].split(":", 1), strict=True))
        call["user_filters"] = [dict(zip(("type", "relation"), body["user_type"].split("#", 1), strict=False))]
        return [_user_name(as_dict(user)) for user in (await self.post("list-users", call | FRESH)).get("users") or []]

    def _check(self, request: DecisionRequest) -> Json:
        return {"tuple_key": {key: request.body[key] for key in TUPLE_KEY}} | self._context(request.body)

    def _context(self, body: Json) -> Json:
        fields = {"context": body["context"]} if "context" in body else {}
        if tuples := self._tuples(body):
            fields["contextual_tuples"] = {"tuple_keys": tuples}
        return fields

    def _tuples(self, body: Json) -> list[Json]:
        return [*body.get("contextual_tuples", ()), *filter(self.model.admits, body.get("tuples", ()))]


class OpenFgaClient:
    """`store` is for the requests that name none. If it is empty too, the server must have only one."""

    def __init__(self, http: JsonClient, store: str = "", model_id: str = "") -> None:
        self.http, self.store, self._model_id = http, store, model_id
        # By the name or id that requests use.
        self.stores: dict[str, Store] = {}
        self._lock = asyncio.Lock()

    def by_store(self, batch: Sequence[DecisionRequest]) -> dict[str, list[int]]:
        """Returns the positions of the requests, by the store that answers them."""
        groups: dict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(batch):
            groups[self.store_of(request)].append(index)
        return groups

    def store_of(self, request: DecisionRequest) -> str:
        return str(request.body.get("store", self.store))

    async def ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        answers: dict[int, DecisionResult] = {}
        for name, indexes in self.by_store(batch).items():
            try:
                found = await (await self.pinned(name)).ask([batch[index] for index in indexes])
            except CallError as failure:
                found = [self.answer_for(failure)] * len(indexes)
            answers.update(zip(indexes, found, strict=True))
        return [answers[index] for index in range(len(batch))]

    def answer_for(self, failure: CallError) -> DecisionResult:
        return failure.answer

    async def pinned(self, name: str) -> Store:
        """The first call fixes the model, so one that is written during a comparison changes no answer."""
        async with self._lock:
            if name not in self.stores:
                store_id = await self.find_store(name)
                # A log names the store by its id, and the address may do so by its name.
                is_addressed = bool(self._model_id) and store_id == await self.find_store(self.store)
                self.stores[name] = await self.open_store(store_id, self._model_id if is_addressed else "")
            return self.stores[name]

    async def find_store(self, name: str) -> str:
        return name if is_id(name) else await self.store_named(name)

    async def store_named(self, name: str) -> str:
        # Older releases ignore the filter.
        stores = [store async for store in self._list_stores({"name": name} if name else {})]
        found = [str(store.get("id")) for store in stores if name in ("", store.get("name"))]
        named = f" named {name}" if name else ""
        if not found:
            raise NoModelError(f"there is no store{named}")
        if len(found) > 1:
            advice = "name one by its id" if name else "end the address with /stores/NAME"
            raise CallError(f"there are {len(found)} stores{named}; {advice}", 400)
        return found[0]

    async def open_store(self, store_id: str, model_id: str = "") -> Store:
        path = f"/stores/{store_id}/authorization-models"
        if model_id:
            models = [(await self.http.call("GET", f"{path}/{model_id}")).get("authorization_model")]
        else:
            models = (await self.http.call("GET", path, query={"page_size": "1"})).get("authorization_models") or [None]
        if "id" not in as_dict(models[0]):
            raise NoModelError(f"there is no authorization model in store {store_id}")
        return Store(self.http, store_id, Model(as_dict(models[0])))

    async def _list_stores(self, query: dict[str, str]) -> AsyncIterator[Json]:
        while True:
            page = await self.http.call("GET", "/stores", query=query)
            for item in page.get("stores") or []:
                yield as_dict(item)
            if not (page.get("stores") and page.get("continuation_token")):
                return
            query = query | {"continuation_token": page["continuation_token"]}


def _user_name(user: Json) -> str:
    parts = as_dict(user.get("object") or user.get("userset") or user.get("wildcard"))
    return f"{parts.get('type')}:{parts.get('id', '*')}" + (f"#{parts['relation']}" if parts.get("relation") else "")


def _answer(result: Json) -> DecisionResult:
    if "error" in result:
        message = str(as_dict(result["error"]).get("message") or "an error")
        return DecisionResult(error=message, is_unknown=bool(_IS_UNKNOWN_NAME(message)))
    return _ANSWERS[result["allowed"]] if isinstance(result.get("allowed"), bool) else _MISSING
