"""A running sandbox: the API server's client, and a way past it into etcd."""

import asyncio
import base64
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import aiohttp
import orjson

from seatrial.kube import server_errors
from seatrial.kube.client import JSON, NO_RETRIES
from seatrial.kube.concurrency import LOCAL_CONCURRENCY
from seatrial.kube.response import Response
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.progress import Progress
from seatrial.model.rules.objects import KUBERNETES_SUBSTITUTED
from seatrial.programs.scratch import short_socket_path
from seatrial.sandbox.binaries import find_binaries, parse_minor
from seatrial.sandbox.control_plane import CUSTOM_RESOURCES_ONLY, ControlPlane, control_plane

# This is what etcd takes in one request, unless it is told otherwise.
LARGEST_WRITE = 1536 * 1024

_log = logging.getLogger(__name__)


class SandboxSession:
    def __init__(self, plane: ControlPlane, etcd: aiohttp.ClientSession, wanted: str | None) -> None:
        self.plane = plane
        self.etcd, self.wanted = etcd, wanted
        self._in_flight = asyncio.Semaphore(LOCAL_CONCURRENCY)
        self._serials = itertools.count()

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        params: Mapping[str, str] | None = None,
        content_type: str = JSON,
        accept: str = JSON,
    ) -> Response:
        """Nothing is retried: here a 500 is an answer."""
        client = await self.plane.client()
        async with self._in_flight:
            reply = await client.request(
                method, path, body, params=params, content_type=content_type, accept=accept, retries=NO_RETRIES
            )
        is_etcd_failure = reply.status == 500 and server_errors.is_etcd_failure(reply.message)
        if is_etcd_failure or reply.status in (401, 429, 503, 504):
            raise SeatrialError(f"the sandbox could not answer: {reply.message}")
        return reply

    async def version(self) -> str:
        return str((await self.request("GET", "/version")).require("read the sandbox's version")["gitVersion"])

    async def substitution(self) -> list[Finding]:
        """Returns an unverified finding if this is not the minor version that was asked for."""
        actual = await self.version()
        if not self.wanted or parse_minor(self.wanted) == parse_minor(actual):
            return []
        wanted = f"1.{parse_minor(self.wanted)}"
        message = f"The sandbox runs Kubernetes {actual}, the nearest to {wanted} that can be had."
        fix = f"Set SEATRIAL_BIN_DIR to a folder with the kube-apiserver of {wanted} and an etcd, and run this again."
        return [KUBERNETES_SUBSTITUTED.finding(message, fix=fix)]

    def unique_name(self) -> str:
        return f"seatrial-{next(self._serials)}"

    async def restore(self, key: str, data: Json) -> None:
        """Stores what a cluster holds exactly as it is. A write through the server would validate and change it."""
        await self.plane.client()
        fields = {"key": f"/registry/{key}".encode(), "value": orjson.dumps(data)}
        body = orjson.dumps({name: base64.b64encode(value).decode() for name, value in fields.items()})
        try:
            async with self._in_flight, self.etcd.post("http://etcd/v3/kv/put", data=body) as response:
                _log.debug("write to the sandbox's etcd: %s %s", key, response.status)
                if not response.ok:
                    raise SeatrialError(f"the sandbox's etcd refused a write: {await response.text()}")
        except aiohttp.ClientError as error:
            raise SeatrialError(f"the sandbox's etcd did not answer: {error}") from None


@contextlib.asynccontextmanager
async def open_sandbox(
    kube_version: str | None = None,
    progress: Progress | None = None,
    flags: Sequence[str] = CUSTOM_RESOURCES_ONLY,
    files: Mapping[str, bytes] | None = None,
) -> AsyncIterator[SandboxSession]:
    """It is still starting when you get it; the first request waits."""
    progress = progress or Progress()
    binaries = await find_binaries(parse_minor(kube_version) if kube_version else None, progress)
    async with control_plane(binaries, flags, files) as plane, contextlib.AsyncExitStack() as stack:
        socket = stack.enter_context(short_socket_path(plane.etcd_socket))
        etcd = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket)))
        yield SandboxSession(plane, etcd, kube_version)
