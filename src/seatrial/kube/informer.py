"""Keeps a local cache of a collection up to date, with a list and a watch. Its client also forwards ports."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import urlencode

import aiohttp
import orjson
from yarl import URL

from seatrial.kube.client import JSON, METADATA_LIST, METADATA_ONLY, Client, Retries
from seatrial.kube.resources import Resource
from seatrial.kube.response import ApiError, Response, UnreachableError
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.model.progress import Progress

# The server ends a watch after this long, so one that is silent for longer has lost its connection.
_WATCH_SECONDS = 240
NamespacedName = tuple[str, str]
_PAGE = 100


class StreamingClient(Client):
    """It adds the connections that stay open."""

    async def events(self, path: str, params: dict[str, str], accept: str) -> AsyncIterator[Json]:
        query = params | {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        url, options = await self._url_and_options(f"{path}?{urlencode(query)}", ("Accept", accept))
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=_WATCH_SECONDS + 15)
        try:
            async with self._session.get(url, timeout=timeout, allow_redirects=False, **options) as response:
                if response.status != 200:
                    Response(response.status, await response.read()).require(f"watch {path}")
                pending = bytearray()
                async for chunk in response.content.iter_any():
                    pending += chunk
                    if b"\n" in chunk:
                        *lines, pending = pending.split(b"\n")
                        for line in lines:
                            yield orjson.loads(line)
        except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError):
            raise UnreachableError(f"the watch of {path} broke") from None

    @contextlib.asynccontextmanager
    async def forward(self, pod_path: str, port: int) -> AsyncIterator[int]:
        """Yields a port of 127.0.0.1 that leads to the pod's, as `kubectl port-forward` does."""
        tunnels: set[asyncio.Task[None]] = set()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            tunnels.add(asyncio.create_task(self._tunnel(f"{pod_path}/portforward?ports={port}", reader, writer)))

        server = await asyncio.start_server(accept, "127.0.0.1", 0)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
            for tunnel in tunnels:
                tunnel.cancel()
            await asyncio.gather(*tunnels, return_exceptions=True)

    async def _tunnel(self, path: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Each message starts with its channel: 0 is data, and 1 an error. The first of each only names the port."""

        async def send() -> None:
            while chunk := await reader.read(2**16):
                await socket.send_bytes(b"\0" + chunk)
            await socket.close()

        with contextlib.closing(writer):
            url, options = await self._url_and_options(path)
            async with self._session.ws_connect(url, protocols=["v4.channel.k8s.io"], **options) as socket:
                sending, greeted = asyncio.create_task(send()), set()
                try:
                    async for message in socket:
                        if message.data[0] in greeted and message.data[0] == 0:
                            writer.write(message.data[1:])
                            await writer.drain()
                        greeted.add(message.data[0])
                finally:
                    sending.cancel()
                    await asyncio.gather(sending, return_exceptions=True)

    async def _url_and_options(self, path: str, *headers: tuple[str, str]) -> tuple[URL, dict[str, Any]]:
        url = URL(self.target.server + path, encoded=True)
        return url, self._options(url, headers, await self._current_credentials())


class Informer:
    """A collection as the server last reported it. Objects are kept as JSON text, which takes a tenth of the memory.

    `on_change` gets an object's key, and the values that the label `index` had before and has now.
    """

    def __init__(
        self,
        resource: Resource,
        on_change: Callable[[NamespacedName, set[str]], None],
        *,
        index: str = "",
        selector: str = "",
        metadata_only: bool = False,
    ) -> None:
        self._resource, self._on_change, self._index, self._metadata_only = resource, on_change, index, metadata_only
        self._params = {"labelSelector": selector} if selector else {}
        self._objects: dict[NamespacedName, tuple[int, str, bytes]] = {}
        self._groups: dict[NamespacedName, set[str]] = defaultdict(set)
        self._resource_version = 0

    def get(self, namespace: str, name: str) -> Json | None:
        found = self._objects.get((namespace, name))
        return orjson.loads(found[2]) if found else None

    def group(self, namespace: str, label: str) -> list[Json]:
        names = sorted(self._groups.get((namespace, label), ()))
        return [orjson.loads(self._objects[namespace, name][2]) for name in names]

    def in_namespace(self, namespace: str) -> list[Json]:
        keys = sorted(key for key in self._objects if key[0] == namespace)
        return [orjson.loads(self._objects[key][2]) for key in keys]

    def remember(self, data: Json) -> None:
        """Takes the server's reply to a write, so that the writer never reads what it has replaced."""
        if _version(data) > self._resource_version:
            self._store(data)

    def forget(self, key: NamespacedName) -> set[str]:
        if (found := self._objects.pop(key, None)) is None or not found[1]:
            return set()
        group = self._groups[key[0], found[1]]
        group.discard(key[1])
        if not group:
            del self._groups[key[0], found[1]]
        return {found[1]}

    async def load(self, client: Client, namespace: str | None) -> None:
        listed, path, version = set(), self._resource.path(namespace), 0
        accept = METADATA_LIST if self._metadata_only else JSON
        async for page in client.pages(path, params=self._params, accept=accept, limit=_PAGE):
            version = version or _version(page)
            for item in page.get("items") or []:
                listed.add(key := namespaced_name(item))
                if key not in self._objects or _version(item) > self._objects[key][0]:
                    self._on_change(key, self._store(item))
        for key in [key for key, found in self._objects.items() if key not in listed and found[0] <= version]:
            self._on_change(key, self.forget(key))
        self._resource_version = version

    async def run(self, client: StreamingClient, namespace: str | None, log: Progress) -> None:
        """Runs until it is cancelled. Call `load` first."""
        failures = 0
        while True:
            try:
                if failures:
                    await self.load(client, namespace)
                params = self._params | {"resourceVersion": str(self._resource_version)}
                accept = METADATA_ONLY if self._metadata_only else JSON
                async for event in client.events(self._resource.path(namespace), params, accept):
                    self._apply(event)
                    failures = 0
                failures = 0
            except SeatrialError as error:
                if failures:
                    log.note(f"{error}; trying again.")
                await asyncio.sleep(Retries().delay(min(failures, 8)))
                failures += 1

    def _apply(self, event: Json) -> None:
        data = event["object"]
        if event["type"] == "ERROR":
            raise ApiError(f"the watch of {self._resource.name} ended", Response(data.get("code", 500), b""))
        self._resource_version = _version(data)
        if event["type"] != "BOOKMARK":
            key = namespaced_name(data)
            if key not in self._objects or self._resource_version >= self._objects[key][0]:
                self._on_change(key, self.forget(key) if event["type"] == "DELETED" else self._store(data))

    def _store(self, data: Json) -> set[str]:
        key, metadata = namespaced_name(data), data["metadata"]
        labels = self.forget(key)
        if label := metadata.get("labels", {}).get(self._index, ""):
            self._groups[key[0], label].add(key[1])
            labels.add(label)
        if self._metadata_only:
            # kubectl keeps a Secret's whole content in an annotation.
            data = {"metadata": {k: v for k, v in metadata.items() if k not in ("annotations", "managedFields")}}
        # orjson's result keeps the spare room of its buffer.
        self._objects[key] = (_version(data), label, bytes(bytearray(orjson.dumps(data))))
        return labels


def namespaced_name(data: Json) -> NamespacedName:
    return data["metadata"].get("namespace", ""), data["metadata"]["name"]


def _version(data: Json) -> int:
    return int(data["metadata"]["resourceVersion"])
