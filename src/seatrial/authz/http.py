"""JSON over HTTP, for the engines that speak it."""

import contextlib
import functools
import re
import ssl
from collections.abc import AsyncIterator
from typing import Any, Self
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from seatrial.authz.decisions import DecisionResult, exact_json, is_too_deep, parse_json
from seatrial.authz.engine import Endpoint
from seatrial.model.addresses import is_loopback, redact_url
from seatrial.model.document import Json, as_dict
from seatrial.model.errors import SeatrialError


class CallError(Exception):
    def __init__(self, cause: str, status: int | None = None) -> None:
        self.status = status
        self.answer = DecisionResult(error=cause, is_unreachable=status is None)


class JsonClient:
    """An engine's client adds its `ask` to this."""

    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
        self._session, self._timeout = session, endpoint.timeout
        url = base_url(endpoint.url)
        base = str(url).rstrip("/")
        self._url = functools.lru_cache(1024)(lambda path: URL(base + quote(path), encoded=True))
        self._server_name = endpoint.server_name if url.scheme == "https" else None

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, endpoint: Endpoint) -> AsyncIterator[Self]:
        headers = {"Content-Type": "application/json", "User-Agent": "seatrial"}
        if endpoint.token:
            if base_url(endpoint.url).user is not None:
                raise SeatrialError("give a token or a user in the address, not both")
            headers["Authorization"] = f"Bearer {endpoint.token}"
        tls = _tls_context(endpoint.ca_bundle) if endpoint.ca_bundle else True
        async with aiohttp.ClientSession(
            connector=(
                aiohttp.UnixConnector(endpoint.socket, limit=0)
                if endpoint.socket
                else aiohttp.TCPConnector(limit=0, ssl=tls)
            ),
            timeout=aiohttp.ClientTimeout(total=endpoint.timeout),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as session:
            yield cls(session, endpoint)

    async def post(self, path: str, body: Any) -> Json:
        return await self.call("POST", path, body)

    async def call(self, method: str, path: str, body: Any = None, query: dict[str, str] | None = None) -> Json:
        """Returns the JSON object of a success. Raises CallError for anything else."""
        url = self._url(path).with_query(query) if query else self._url(path)
        content = None if body is None else exact_json(body)
        try:
            try:
                status, reply = await self._send(method, url, content)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                # A server may close an idle connection just as it is used again.
                status, reply = await self._send(method, url, content)
        except TimeoutError:
            raise CallError(f"no answer within {self._timeout:g} s") from None
        except aiohttp.ClientError as error:
            raise CallError(_cause(error)) from None
        try:
            data = parse_json(reply)
        except (ValueError, RecursionError):
            data = None
        if status == 204 and method == "DELETE":
            return {}
        if status not in (200, 201):
            # Only the headline: the details of an error quote the policy and the input.
            message = as_dict(data).get("message")
            raise CallError(f"HTTP {status}" + (f": {message.strip()}" if isinstance(message, str) else ""), status)
        if not isinstance(data, dict) or is_too_deep(data, reply):
            raise CallError("the answer is not a decision in JSON", status)
        return data

    async def _send(self, method: str, url: URL, content: bytes | None) -> tuple[int, bytes]:
        async with self._session.request(
            method, url, data=content, allow_redirects=False, server_hostname=self._server_name
        ) as response:
            return response.status, await response.read()


def address(endpoint: Endpoint) -> URL:
    """gRPC's schemes become HTTP's."""
    return base_url(re.sub("^grpc(s?):", r"http\1:", endpoint.url))


def sends_secret_in_clear(endpoint: Endpoint) -> bool:
    url = address(endpoint)
    return bool(endpoint.token or url.user or url.password) and url.scheme == "http" and not is_loopback(url.host)


def base_url(text: str) -> URL:
    with contextlib.suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and urlsplit(str(url)).port != 0 and not url.query_string:
            return url.with_fragment(None)
    raise SeatrialError(f"{redact_url(text)} is not an address such as http://localhost:8181")


def _tls_context(ca_bundle: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(cadata=ca_bundle)
    except (ssl.SSLError, ValueError, TypeError):
        raise SeatrialError("the certificate authority holds no PEM certificate") from None
    return context


def _cause(error: aiohttp.ClientError) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is refused: {getattr(error.certificate_error, 'verify_message', 'not trusted')}"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "could not connect"
    return "the answer is not HTTP" if isinstance(error, aiohttp.ClientResponseError) else "the connection broke"
