"""Lets the sandbox reach the conversion webhook that the user names, or that runs in a pod, and no other address.

The server wants HTTPS with a CA that it knows; a webhook on a laptop or behind a port-forward rarely has that.
"""

import asyncio
import contextlib
import secrets
import ssl
from base64 import b64encode
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import orjson
from aiohttp import web

from seatrial.kube.http_server import serve_http
from seatrial.model.addresses import is_loopback, without_credentials
from seatrial.model.crd import Crd
from seatrial.model.document import Json, as_dict, metadata_of
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import ANY, find, value_at
from seatrial.programs.scratch import short_socket_path
from seatrial.sandbox.control_plane import ControlPlane
from seatrial.sandbox.egress import join_streams

_LARGEST_REVIEW = 64 * 1024 * 1024
# The server itself gives up after 30 seconds.
_TIMEOUT = aiohttp.ClientTimeout(total=25)


@dataclass(frozen=True)
class Webhook:
    url: str
    ca_file: Path | None = None

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
        except ValueError:
            raise SeatrialError(f"{self} is not a valid URL") from None
        if not parts.hostname or (
            parts.scheme != "https" and not (parts.scheme == "http" and is_loopback(parts.hostname))
        ):
            raise SeatrialError(f"{self}: a conversion webhook needs an https:// URL, or http:// on this machine")

    def __str__(self) -> str:
        return without_credentials(self.url)

    def ssl_context(self) -> ssl.SSLContext | bool:
        """Behind a port-forward, a webhook shows a certificate for its Service and not for this machine."""
        is_local = is_loopback(urlsplit(self.url).hostname)
        if self.ca_file is None:
            return not is_local
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise SeatrialError(f"{self.ca_file} is not a PEM file of certificates: {error}") from None
        context.check_hostname = not is_local
        return context

    def url_for(self, crd: Crd) -> str:
        """A URL with no path takes the one that the CRD names."""
        client = as_dict(value_at(crd.conversion, ("webhook", "clientConfig")))
        named = as_dict(client.get("service")).get("path") or urlsplit(str(client.get("url") or "")).path
        parts = urlsplit(self.url)
        return self.url if parts.path else parts._replace(path="/" + str(named).lstrip("/")).geturl()


@dataclass(frozen=True)
class PodWebhooks:
    """The conversion webhooks of releases that run from their images. Both mappings go by the name of a CRD."""

    # Each of these Unix sockets leads to a Service.
    sockets: Mapping[str, Path]
    paths: Mapping[str, str]

    def ssl_context(self) -> bool:
        return False

    def url_for(self, crd: Crd) -> str:
        return f"http://localhost/{self.paths[crd.name].lstrip('/')}"


class WebhookProxy:
    def __init__(self, webhook: Webhook | PodWebhooks, sessions: Mapping[str, aiohttp.ClientSession]) -> None:
        """`sessions` has one for each CRD that a pod converts, or else one for all under the empty name."""
        self._webhook, self._sessions, self._ssl = webhook, sessions, webhook.ssl_context()
        self._targets: dict[str, tuple[aiohttp.ClientSession, str]] = {}
        self._failure: str | None = None
        self.address, self.ca_bundle = "", b""
        # This maps the sandbox's namespaces to the real ones, which a webhook may put into what it converts.
        self.namespaces: dict[str, str | None] = {}

    def converts(self, crd: Crd) -> bool:
        return "" in self._sessions or crd.name in self._sessions

    def client_config(self, crd: Crd) -> Json:
        """The path is a secret, so that no other user of the machine can send anything through."""
        secret = secrets.token_hex()
        self._targets[secret] = self._sessions.get(crd.name) or self._sessions[""], self._webhook.url_for(crd)
        return {"url": f"{self.address}/{secret}", "caBundle": b64encode(self.ca_bundle).decode()}

    def require_reached(self) -> None:
        """A URL that does not answer is the user's mistake. A pod that does not is a fault of its release."""
        if self._failure and isinstance(self._webhook, Webhook):
            raise SeatrialError(f"the conversion webhook at {self._webhook} {self._failure}")

    async def forward(self, request: web.Request) -> web.Response:
        target = self._targets.get(request.match_info["secret"])
        if target is None:
            raise web.HTTPNotFound
        review = orjson.loads(await request.read())
        sent = [metadata_of(data) for _, data in find(review, ("request", "objects", ANY))]
        own = [metadata.pop("namespace", "") for metadata in sent]
        for metadata, namespace in zip(sent, own, strict=True):
            if real := self.namespaces.get(namespace, namespace):
                metadata["namespace"] = real
        answer = await self._post(*target, review)
        for (_, data), namespace in zip(find(answer, ("response", "convertedObjects", ANY)), own, strict=False):
            metadata_of(as_dict(data))["namespace"] = namespace
        return web.Response(body=orjson.dumps(answer), content_type="application/json")

    async def _post(self, session: aiohttp.ClientSession, target: str, review: Json) -> Json:
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        try:
            async with session.post(
                target, data=orjson.dumps(review), headers=headers, ssl=self._ssl, allow_redirects=False
            ) as response:
                if response.status >= 500:
                    raise web.HTTPBadGateway(text=f"it answered HTTP {response.status}")
                if response.status != 200:
                    self._failure = f"answered HTTP {response.status}; is the path right?"
                    raise web.HTTPBadGateway
                return as_dict(orjson.loads(await response.read()))
        except orjson.JSONDecodeError:
            self._failure = "did not answer with a ConversionReview"
        except (aiohttp.ClientError, TimeoutError) as error:
            self._failure = f"did not answer: {without_credentials(str(error)) or 'timed out'}"
        raise web.HTTPBadGateway


@contextlib.asynccontextmanager
async def _tls_connector(socket: Path) -> AsyncIterator[aiohttp.UnixConnector]:
    """aiohttp speaks no TLS over a Unix socket, so a second socket adds it."""
    # Only we can reach the socket, so the pod's certificate has nothing to prove.
    tls = ssl.create_default_context()
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await join_streams((reader, writer), await asyncio.open_unix_connection(far, ssl=tls, server_hostname=""))

    with short_socket_path(socket) as far, short_socket_path(socket.with_name(secrets.token_hex(4))) as near:
        async with await asyncio.start_unix_server(forward, near):
            yield aiohttp.UnixConnector(near)


@contextlib.asynccontextmanager
async def open_webhook_proxy(plane: ControlPlane, webhook: Webhook | PodWebhooks) -> AsyncIterator[WebhookProxy]:
    async with contextlib.AsyncExitStack() as stack:
        sessions = {}
        sockets: Mapping[str, Path | None] = webhook.sockets if isinstance(webhook, PodWebhooks) else {"": None}
        for name, socket in sockets.items():
            connector = await stack.enter_async_context(_tls_connector(socket)) if socket else None
            session = aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT)
            sessions[name] = await stack.enter_async_context(session)
        proxy = WebhookProxy(webhook, sessions)
        await plane.client()
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(plane.certificate, plane.key)
        application = web.Application(client_max_size=_LARGEST_REVIEW)
        application.router.add_post("/{secret}", proxy.forward)
        async with serve_http(application, "127.0.0.1", 0, tls, grace=0.1) as (_, proxy.address):
            plane.egress.allow_loopback(int(proxy.address.rpartition(":")[2]))
            proxy.ca_bundle = plane.certificate.read_bytes()
            yield proxy
