"""Links, addresses and routes in a network namespace, by rtnetlink(7), since many machines have no `ip`."""

import os
import socket
import struct

_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE = 16, 20, 24
_REQUEST_AND_ACKNOWLEDGE, _REPLACE, _CREATE = 0x5, 0x100, 0x400
_LINK_NAME, _LINK_INFO, _LINK_NAMESPACE_PID = 3, 18, 19
_INFO_KIND, _INFO_DATA, _VETH_PEER = 1, 2, 1
_ADDRESS_PEER, _ADDRESS_LOCAL = 1, 2
_ROUTE_DESTINATION, _ROUTE_GATEWAY = 1, 5
_MAIN_TABLE, _STATIC, _UNICAST = 254, 4, 1
_UP = 1

LOOPBACK = 1


class Netlink:
    """`channel` is a netlink socket of that namespace. The kernel answers at once, so nothing here waits."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel

    def add_veth_pair(self, index: int, peer_index: int, peer_pid: int) -> None:
        """The peer is `eth0` in the network of that process."""
        peer = _link(peer_index) + _attribute(_LINK_NAME, b"eth0\0")
        peer += _attribute(_LINK_NAMESPACE_PID, struct.pack("I", peer_pid))
        info = _attribute(_INFO_KIND, b"veth") + _attribute(_INFO_DATA, _attribute(_VETH_PEER, peer))
        name = _attribute(_LINK_NAME, b"veth%d\0" % index)
        self._send(_NEW_LINK, _CREATE, _link(index) + name + _attribute(_LINK_INFO, info))

    def set_up(self, index: int) -> None:
        self._send(_NEW_LINK, 0, _link(index, _UP))

    def add_address(self, index: int, address: str, peer: str | None = None) -> None:
        """With a `peer`, the link also becomes the route to that one address."""
        message = struct.pack("BBBBI", socket.AF_INET, 32, 0, 0, index)
        message += _attribute(_ADDRESS_LOCAL, socket.inet_aton(address))
        message += _attribute(_ADDRESS_PEER, socket.inet_aton(peer or address))
        self._send(_NEW_ADDRESS, _CREATE | _REPLACE, message)

    def add_route(self, address: str, gateway: str) -> None:
        message = struct.pack("8BI", socket.AF_INET, 32, 0, 0, _MAIN_TABLE, _STATIC, 0, _UNICAST, 0)
        message += _attribute(_ROUTE_DESTINATION, socket.inet_aton(address))
        message += _attribute(_ROUTE_GATEWAY, socket.inet_aton(gateway))
        self._send(_NEW_ROUTE, _CREATE | _REPLACE, message)

    def _send(self, kind: int, flags: int, message: bytes) -> None:
        header = struct.pack("IHHII", 16 + len(message), kind, _REQUEST_AND_ACKNOWLEDGE | flags, 0, 0)
        self._channel.sendto(header + message, (0, 0))
        (error,) = struct.unpack_from("i", self._channel.recv(4096), 16)
        if error:
            raise OSError(-error, os.strerror(-error))


def _link(index: int, flags: int = 0) -> bytes:
    return struct.pack("BxHiII", socket.AF_UNSPEC, 0, index, flags, flags)


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
