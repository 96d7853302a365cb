"""The proxy through which a sandbox's API server makes every call of its own.

A webhook or an APIService in a chart can name any address. The server asks this proxy for each connection, and the
proxy refuses all but those that a caller has routed to a socket of its own.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import orjson

from seatrial.programs.scratch import short_socket_path

_SOCKET, _CONFIG = "egress.sock", "egress.json"
EGRESS_FLAG = f"--egress-selector-config-file={_CONFIG}"
_CHUNK = 64 * 1024

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Dialer = Callable[[str, int], Awaitable[Streams | None]]

_log = logging.getLogger(__name__)


class EgressProxy:
    """It runs in the caller's event loop, so the server's calls wait while that loop is blocked."""

    def __init__(self) -> None:
        # It connects to a host and a port, or refuses with None or an OSError. A Service comes as its cluster IP.
        self.dialer: Dialer | None = None
        self._loopback_ports: set[int] = set()
        self._tunnels: set[asyncio.StreamWriter] = set()

    def allow_loopback(self, port: int) -> None:
        """Lets the server call a port of 127.0.0.1 on which the caller itself listens."""
        self._loopback_ports.add(port)

    def close(self) -> None:
        self._loopback_ports.clear()
        self.dialer = None
        for writer in self._tunnels:
            writer.transport.abort()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answers one CONNECT request."""
        self._tunnels.add(writer)
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                request = await reader.readuntil(b"\r\n\r\n")
                address = request.decode(errors="replace").removeprefix("CONNECT ").partition(" ")[0]
                if far := await self._connect(address):
                    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                    await join_streams((reader, writer), far)
                else:
                    _log.debug("refuse a call of the sandbox")
                    writer.write(b"HTTP/1.1 403 Refused by the sandbox\r\nContent-Length: 0\r\n\r\n")
        finally:
            self._tunnels.remove(writer)
            writer.close()

    async def _connect(self, address: str) -> Streams | None:
        host, _, port = address.rpartition(":")
        with contextlib.suppress(OSError, ValueError):
            if host == "127.0.0.1" and int(port) in self._loopback_ports:
                return await asyncio.open_connection(host, int(port))
            if self.dialer:
                return await self.dialer(host.strip("[]"), int(port))
        return None


async def join_streams(one: Streams, other: Streams) -> None:
    """Copies in both directions until either side ends, and closes both."""
    await asyncio.gather(_copy(one[0], other[1]), _copy(other[0], one[1]))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Closing the writer also ends the copy in the other direction."""
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while chunk := await reader.read(_CHUNK):
            writer.write(chunk)
            await writer.drain()


@contextlib.asynccontextmanager
async def open_egress_proxy(folder: Path) -> AsyncIterator[EgressProxy]:
    """A server uses it if it runs in `folder` with `EGRESS_FLAG`."""
    connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": _SOCKET}}}
    # `cluster` covers Services, and `controlplane` covers a webhook's URL.
    selections = [{"name": name, "connection": connection} for name in ("cluster", "controlplane")]
    config = {"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration"}
    (folder / _CONFIG).write_bytes(orjson.dumps(config | {"egressSelections": selections}))
    proxy = EgressProxy()
    with short_socket_path(folder / _SOCKET) as path:
        async with await asyncio.start_unix_server(proxy.serve, path):
            with contextlib.closing(proxy):
                yield proxy
