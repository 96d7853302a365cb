"""How to reach one API server."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Credentials:
    headers: tuple[tuple[str, str], ...] = ()
    tls: ssl.SSLContext | None = None
    # When to ask for new ones, in seconds since the epoch.
    expires: float | None = None


@dataclass(frozen=True, repr=False)
class Connection:
    name: str
    server: str
    # Gives current credentials. It may block, since it can run an exec plugin.
    authenticate: Callable[[], Credentials]
    namespace: str = "default"
    proxy: str | None = None
    tls_server_name: str | None = None
