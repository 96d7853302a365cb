"""Lists the objects of one resource a page at a time, at one version or at several side by side."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass, field

from seatrial.kube.client import JSON, METADATA_LIST, METADATA_ONLY, Client
from seatrial.kube.resources import Resource
from seatrial.model.crd import Crd
from seatrial.model.document import Json, metadata_of


@dataclass(frozen=True)
class Collection:
    client: Client
    resource: Resource
    namespace: str | None = None
    # False never asks the server for more than metadata, as for Secrets.
    whole: bool = True

    @property
    def accept(self) -> str:
        return JSON if self.whole else METADATA_ONLY


def collection_of(client: Client, crd: Crd, namespace: str | None = None) -> Collection:
    return Collection(client, Resource.of(crd, crd.reading_version), namespace if crd.namespaced else None)


@dataclass(slots=True)
class Sighting:
    """One state of one object. A read shows only the fields of the version asked for, hence a view for each."""

    metadata: Json
    views: dict[str, Json] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return key_of(self.metadata)

    @property
    def resource_version(self) -> str:
        return str(self.metadata["resourceVersion"])


def key_of(metadata: Json) -> str:
    """The end of the object's key in etcd, by which lists are sorted."""
    return f"{metadata['namespace']}/{metadata['name']}" if metadata.get("namespace") else str(metadata["name"])


async def sightings(collection: Collection, versions: Sequence[str] = ()) -> AsyncGenerator[Sighting]:
    """With no `versions` it lists only metadata. A view is left out if the object changed between the lists."""
    if not versions:
        async for item in _items(collection, collection.resource.version, METADATA_LIST):
            yield Sighting(item["metadata"])
        return
    first, *others = versions
    async with contextlib.AsyncExitStack() as stack:
        followers = {
            version: _Follower(await stack.enter_async_context(contextlib.aclosing(_items(collection, version, JSON))))
            for version in others
        }
        async for item in _items(collection, first, JSON):
            sighting = Sighting(item["metadata"], {first: item})
            for version, follower in followers.items():
                view = await follower.seek(sighting.key)
                if view and view["metadata"]["resourceVersion"] == sighting.resource_version:
                    sighting.views[version] = view
            yield sighting


async def estimate_count(collection: Collection) -> int:
    path = collection.resource.path(collection.namespace)
    reply = await collection.client.request("GET", path, params={"limit": "1"}, accept=METADATA_LIST)
    page = reply.require(f"list {collection.resource.name}")
    return len(page.get("items") or []) + int(metadata_of(page).get("remainingItemCount") or 0)


async def _items(collection: Collection, version: str, accept: str) -> AsyncGenerator[Json]:
    async for item in collection.client.items(
        collection.resource.at(version).path(collection.namespace), accept=accept
    ):
        yield item


class _Follower:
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
