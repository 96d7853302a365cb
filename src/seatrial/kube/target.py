"""One resolved cluster, which may be a sandbox or production.

Every client is made from a Target, and every child program gets its kubeconfig from one. So all that a command does
reaches the same cluster as the same user, whatever happens to the kubeconfig files meanwhile.
"""

import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import orjson

from seatrial.kube.response import Response
from seatrial.model.document import Json

# Credentials are renewed this many seconds before they expire.
EXPIRY_MARGIN = 10


@dataclass(frozen=True, repr=False)
class Credentials:
    headers: tuple[tuple[str, str], ...] = ()
    tls: ssl.SSLContext | None = None
    # This is when to ask for new ones, in seconds since the epoch.
    expires: float | None = None


@dataclass(frozen=True)
class Read:
    path: str
    params: tuple[tuple[str, str], ...]
    accept: str


@dataclass(frozen=True, repr=False)
class Target:
    """It comes from `kubeconfig.resolve_target`, or from `with_token`. `Client(target)` talks to it."""

    name: str
    server: str
    # Returns current credentials. It may block, since it can run an exec plugin.
    authenticate: Callable[[], Credentials]
    # Returns a kubeconfig with this cluster and this user alone, for a child program. It may block too.
    kubeconfig: Callable[[], bytes]
    namespace: str = "default"
    proxy: str | None = None
    tls_server_name: str | None = None
    # Every client of this target tells it of each GET, and of the server's last answer to it.
    on_read: Callable[[Read, Response], None] | None = None

    @classmethod
    def with_token(cls, name: str, server: str, token: str, ca_file: Path) -> "Target":
        """Describes a server that we started ourselves. `ca_file` need not exist before the first request."""

        def authenticate() -> Credentials:
            return Credentials((("Authorization", f"Bearer {token}"),), verifying_context(str(ca_file)))

        def kubeconfig() -> bytes:
            return encode_kubeconfig(name, {"server": server, "certificate-authority": str(ca_file)}, {"token": token})

        return cls(name, server, authenticate, kubeconfig)


def encode_kubeconfig(name: str, cluster: Json, user: Json) -> bytes:
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
    }
    return orjson.dumps(config)


def verifying_context(file: str | None = None, data: str | None = None) -> ssl.SSLContext:
    """Trusts the authorities in `file` or `data`, which are PEM, or else those of the system."""
    context = ssl.create_default_context(cafile=file, cadata=data)
    # Python 3.13's strict mode refuses the authorities of older clusters, which kubectl accepts.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
