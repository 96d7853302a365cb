"""Lists the objects of a resource a page at a time, and reads and patches each without overwriting another writer."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from seatrial.kube.client import (
    APPLY_PATCH,
    JSON,
    JSON_PATCH,
    MERGE_PATCH,
    METADATA_LIST,
    METADATA_ONLY,
    NO_RETRIES,
    Client,
)
from seatrial.kube.resources import Resource
from seatrial.kube.response import Response
from seatrial.model.crd import Crd
from seatrial.model.document import Json, key_of, metadata_of
from seatrial.model.managed_fields import MANAGER, managed_entries
from seatrial.rewrite.limiter import AdaptiveLimiter


@dataclass(frozen=True)
class ObjectCollection:
    client: Client
    resource: Resource
    namespace: str | None = None
    # If it is false, the server is never asked for more than metadata, as for Secrets.
    reads_content: bool = True


def collection_of(client: Client, crd: Crd, namespace: str | None = None) -> ObjectCollection:
    return ObjectCollection(client, Resource.of(crd, crd.reading_version), namespace if crd.namespaced else None)


@dataclass(slots=True)
class ObjectState:
    """One state of one object. A read shows only the fields of the version asked for, hence a view for each."""

    metadata: Json
    views: dict[str, Json] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return key_of(self.metadata)

    @property
    def resource_version(self) -> str:
        return str(self.metadata["resourceVersion"])

    @property
    def managed_entries(self) -> list[Json]:
        return managed_entries({"metadata": self.metadata})


async def list_objects(collection: ObjectCollection, versions: Sequence[str] = ()) -> AsyncGenerator[ObjectState]:
    """With no `versions` it lists only metadata. A view is left out if the object changed between the lists."""
    if not versions:
        async for item in _items(collection, collection.resource.version, METADATA_LIST):
            yield ObjectState(item["metadata"])
        return
    first, *others = versions
    async with contextlib.AsyncExitStack() as stack:
        cursors = {}
        for version in others:
            items = await stack.enter_async_context(contextlib.aclosing(_items(collection, version, JSON)))
            cursors[version] = _ListCursor(items)
        async for item in _items(collection, first, JSON):
            state = ObjectState(item["metadata"], {first: item})
            for version, cursor in cursors.items():
                view = await cursor.seek(state.key)
                if view and view["metadata"]["resourceVersion"] == state.resource_version:
                    state.views[version] = view
            yield state


async def estimate_count(collection: ObjectCollection) -> int:
    path = collection.resource.path(collection.namespace)
    reply = await collection.client.request("GET", path, params={"limit": "1"}, accept=METADATA_LIST)
    page = reply.require(f"list {collection.resource.name}")
    return len(page.get("items") or []) + int(metadata_of(page).get("remainingItemCount") or 0)


def _items(collection: ObjectCollection, version: str, accept: str) -> AsyncGenerator[Json]:
    return collection.client.items(collection.resource.at(version).path(collection.namespace), accept=accept)


class _ListCursor:
    """Keeps a second list level with the first, so that neither is held in memory."""

    def __init__(self, items: AsyncIterator[Json]) -> None:
        self._items = items
        self._key = ""
        self._item: Json | None = {}

    async def seek(self, key: str) -> Json | None:
        while self._item is not None and self._key < key:
            self._item = await anext(self._items, None)
            self._key = key_of(self._item["metadata"]) if self._item else ""
        return self._item if self._key == key else None


class ChangedError(Exception):
    """Someone else wrote the object, so whatever was decided about it must be decided again."""


class UnreadableError(Exception):
    def __init__(self, reply: Response) -> None:
        self.reply = reply


class GoneError(Exception):
    """The object was deleted."""


class ObjectEditor:
    """Every read and write is of one resourceVersion, which only this editor's own writes move on.

    Its errors are for `run_transform` to handle: a transform lets them pass.
    """

    def __init__(self, collection: ObjectCollection, limiter: AdaptiveLimiter, state: ObjectState) -> None:
        self._collection, self._limiter = collection, limiter
        self.state = state
        # It counts how often someone else was seen to write the object.
        self.overtaken = 0
        # False drops the resourceVersion check, for a patch that is harmless whatever the object holds by now.
        self.guarded = True
        # A write that changes nothing does not count.
        self.has_written = False

    async def view(self, version: str) -> Json:
        """Returns the object as `version` shows it. That costs a request unless the list or a write brought it."""
        if version not in self.state.views:
            data = await self.latest(version)
            if self.guarded and data["metadata"]["resourceVersion"] != self.state.resource_version:
                raise ChangedError
            self.state.views[version] = data
        return self.state.views[version]

    async def patch(
        self, version: str, patch: Json | list[Json], *, subresource: str | None = None, dry_run: bool = False
    ) -> Response:
        """Sends a merge patch, or a list as a JSON patch. Returns a success or a refusal, never a conflict."""
        if self.guarded:
            patch = _only_if(patch, self.state.resource_version)
        content_type = JSON_PATCH if isinstance(patch, list) else MERGE_PATCH
        reply = await self._send(version, patch, content_type, subresource, dry_run)
        if reply.ok:
            if not dry_run:
                self.has_written |= reply.body["metadata"]["resourceVersion"] != self.state.resource_version
                self.state = ObjectState(reply.body["metadata"], {version: reply.body})
        elif not reply.denier:
            if reply.is_conflict or (isinstance(patch, list) and _is_failed_test(reply)):
                raise ChangedError
            if reply.status == 404:
                # Admission says 404 too, of an object whose namespace is gone. Only a read tells the two apart.
                await self.latest(version)
        return reply

    async def try_apply(self, version: str, manifest: Json, subresource: str | None = None) -> Response:
        """Sends a dry run of server-side apply, which answers 409 with the owners of whatever it would change."""
        return await self._send(version, manifest, APPLY_PATCH, subresource, dry_run=True)

    async def refresh(self) -> None:
        version = next(iter(self.state.views), self._collection.resource.version)
        data = await self.latest(version)
        if data["metadata"]["resourceVersion"] != self.state.resource_version:
            self.overtaken += 1
        self.state, self.guarded = ObjectState(data["metadata"], {version: data}), True

    async def latest(self, version: str) -> Json:
        """Returns the object as it is by now, whatever was decided about it."""
        reply = await self._request("GET", self._path(version))
        if reply.ok:
            return reply.body
        # A version that is no longer served says 404 too, without naming the object.
        if reply.status == 404 and reply.details.get("name") == self.state.metadata["name"]:
            raise GoneError
        raise UnreadableError(reply)

    async def _send(
        self, version: str, body: Any, content_type: str, subresource: str | None, dry_run: bool
    ) -> Response:
        params = {"fieldManager": MANAGER}
        if dry_run:
            params["dryRun"] = "All"
        path = self._path(version, subresource)
        return await self._request("PATCH", path, body, params=params, content_type=content_type)

    async def _request(self, *arguments: Any, **keywords: Any) -> Response:
        accept = JSON if self._collection.reads_content else METADATA_ONLY
        request = partial(self._collection.client.request, *arguments, accept=accept, retries=NO_RETRIES, **keywords)
        return await self._limiter.send(request)

    def _path(self, version: str, subresource: str | None = None) -> str:
        metadata = self.state.metadata
        return self._collection.resource.at(version).path(metadata.get("namespace"), metadata["name"], subresource)


def _only_if(patch: Json | list[Json], resource_version: str) -> Json | list[Json]:
    if isinstance(patch, list):
        return [{"op": "replace", "path": "/metadata/resourceVersion", "value": resource_version}, *patch]
    return patch | {"metadata": metadata_of(patch) | {"resourceVersion": resource_version}}


def _is_failed_test(reply: Response) -> bool:
    """A JSON patch that does not fit gets a 422 that, unlike one from validation, names no object."""
    return reply.status == 422 and not reply.details.get("name")
