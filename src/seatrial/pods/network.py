"""The network of the pods. Each has a link to one gateway, a namespace of ours that has no link to the machine.

The gateway forwards nothing. A pod reaches only the addresses at which we listen there, and we choose where each of its
connections goes.
"""

import asyncio
import contextlib
import ipaddress
import itertools
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from seatrial.pods.namespaces import Namespaces
from seatrial.pods.netlink import LOOPBACK, Netlink
from seatrial.pods.status import CannotRunError
from seatrial.sandbox.egress import Streams, join_streams

# This range is set aside for tests of networks, so no cluster has its Services there.
_ADDRESSES = ipaddress.ip_network("198.18.0.0/15")
GATEWAY = str(_ADDRESSES[1])
# Kernels make some tunnel devices in every namespace, and those take the first numbers.
_FIRST_LINK = 100
_MOST_LISTENERS, _MOST_CONNECTIONS = 200, 128

# It gets the release of the pod that calls, and the address and port that it called.
Router = Callable[[str, str, int], Awaitable[Streams | None]]


@dataclass
class _Link:
    release: str
    netlink: Netlink
    connections: int = 0


class Network:
    def __init__(self, gateway: Namespaces, netlink: Netlink) -> None:
        self._gateway, self._netlink = gateway, netlink
        self._numbers = itertools.count(_FIRST_LINK)
        self._links: dict[str, _Link] = {}
        self._listening: set[tuple[str, int]] = set()
        self._servers: list[asyncio.Server] = []
        self._relays: set[asyncio.Task[None]] = set()

    def new_address(self) -> str:
        return str(_ADDRESSES[next(self._numbers) % _ADDRESSES.num_addresses])

    @contextlib.asynccontextmanager
    async def attach(self, pod: Namespaces, address: str, release: str) -> AsyncIterator[None]:
        """The link goes away with the pod's namespaces."""
        with await pod.socket(socket.AF_NETLINK, socket.SOCK_RAW) as channel:
            netlink, index = Netlink(channel), next(self._numbers)
            try:
                self._netlink.add_veth_pair(index, _FIRST_LINK - 1, pod.pid)
            except OSError as error:
                reason = f"could not make a veth link for a pod: {error.strerror}"
                raise CannotRunError(reason, "Load the kernel's module: sudo modprobe veth") from None
            self._netlink.set_up(index)
            netlink.set_up(_FIRST_LINK - 1)
            self._netlink.add_address(index, GATEWAY, address)
            netlink.add_address(_FIRST_LINK - 1, address, GATEWAY)
            for known, _ in self._listening:
                netlink.add_route(known, GATEWAY)
            self._links[address] = _Link(release, netlink)
            try:
                yield
            finally:
                del self._links[address]

    async def listen(self, address: str, port: int, router: Router) -> None:
        """Lets pods call this address, for as long as the network lasts. `router` may refuse each call."""
        if (address, port) in self._listening or len(self._listening) >= _MOST_LISTENERS:
            return
        self._listening.add((address, port))
        self._netlink.add_address(LOOPBACK, address)
        for link in self._links.values():
            link.netlink.add_route(address, GATEWAY)

        async def relay(link: _Link, near: Streams) -> None:
            try:
                await relay_to(near, router(link.release, address, port))
            finally:
                link.connections -= 1

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            link = self._links.get((writer.get_extra_info("peername") or ("",))[0])
            if link is None or link.connections >= _MOST_CONNECTIONS:
                writer.transport.abort()
            else:
                link.connections += 1
                self._start_relay(relay(link, (reader, writer)))

        listener = await self._gateway.socket()
        listener.bind((address, port))
        self._servers.append(await asyncio.start_server(accept, sock=listener))

    def serve(self, listener: socket.socket, dial: Callable[[], Awaitable[Streams | None]]) -> None:
        """Relays each connection to a Unix socket of the machine, which is listening already."""

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._start_relay(relay_to((reader, writer), dial()))

        async def start() -> None:
            self._servers.append(await asyncio.start_unix_server(accept, sock=listener))

        self._start_relay(start())

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        for task in self._relays:
            task.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    def _start_relay(self, relay: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(relay)
        self._relays.add(task)
        task.add_done_callback(self._relays.discard)


async def relay_to(near: Streams, dialling: Awaitable[Streams | None]) -> None:
    with contextlib.closing(near[1]), contextlib.suppress(OSError):
        if far := await dialling:
            await join_streams(near, far)


async def connect(pod: Namespaces, address: str, port: int) -> Streams:
    """Calls a port from inside the pod's own network."""
    connection = await pod.socket()
    try:
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, (address, port))
        return await asyncio.open_connection(sock=connection)
    except BaseException:
        connection.close()
        raise


@contextlib.asynccontextmanager
async def open_network(gateway: Namespaces) -> AsyncIterator[Network]:
    with await gateway.socket(socket.AF_NETLINK, socket.SOCK_RAW) as channel:
        network = Network(gateway, Netlink(channel))
        try:
            yield network
        finally:
            await network.close()
