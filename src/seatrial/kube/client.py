"""An async client that pages, retries and renews its credentials."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlencode

import aiohttp
import orjson
from yarl import URL

from seatrial.kube.response import Response, UnreachableError
from seatrial.kube.target import Credentials, Read, Target
from seatrial.model.document import Json, metadata_of

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

# These Accept headers leave out everything but `metadata`.
METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"

TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
PAGE_SIZE = 500
_LONGEST_RETRY_AFTER = 60

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Retries:
    attempts: int = 6
    first_delay: float = 0.2
    longest_delay: float = 10.0

    def delay(self, attempt: int, retry_after: float | None = None) -> float:
        backoff = self.first_delay * 2.0**attempt * random.uniform(0.5, 1)
        return max(min(backoff, self.longest_delay), min(retry_after or 0, _LONGEST_RETRY_AFTER))


NO_RETRIES = Retries(attempts=1)
# They take about a minute in all, which outlasts the restart of an API server.
RESTART_RETRIES = Retries(attempts=18, longest_delay=5)


class Client:
    """A 429 is always retried. Other faults are retried only where sending twice is harmless."""

    def __init__(self, target: Target, retries: Retries | None = None, timeout: float = 90) -> None:
        self.target = target
        self.retries = retries or Retries()
        self._timeout = aiohttp.ClientTimeout(total=timeout, sock_connect=10)
        self._credentials: Credentials | None = None
        self._renewing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            timeout=self._timeout,
            headers={"User-Agent": "seatrial"},
            cookie_jar=aiohttp.DummyCookieJar(),
            # The server sends one Warning header for each unknown field.
            max_headers=32768,
            max_field_size=65536,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        params: Mapping[str, str] | None = None,
        content_type: str = JSON,
        accept: str = JSON,
        idempotent: bool | None = None,
        retries: Retries | None = None,
    ) -> Response:
        """Returns the server's last answer, whatever its status. Raises UnreachableError if none came."""
        retries = retries or self.retries
        repeatable = method == "GET" if idempotent is None else idempotent
        url = URL(self.target.server + path + (f"?{urlencode(params)}" if params else ""), encoded=True)
        content = body if body is None or isinstance(body, bytes) else orjson.dumps(body)
        headers = (("Accept", accept), ("Content-Type", content_type))
        attempt = 0
        while True:
            is_last, retry_after = attempt + 1 >= retries.attempts, None
            try:
                reply = await self._send(method, url, content, headers)
            except (aiohttp.ClientError, TimeoutError) as error:
                self._log_write(method, path, params, "no answer")
                never_sent = isinstance(error, aiohttp.ClientConnectorError)
                if is_last or isinstance(error, aiohttp.ClientSSLError) or not (repeatable or never_sent):
                    raise UnreachableError(f"cluster {self.target.name} did not answer: {_cause(error)}") from None
            else:
                self._log_write(method, path, params, str(reply.status))
                # A 500 that keeps coming is a broken webhook or object, not a server on its way back.
                is_last = is_last or (reply.status == 500 and attempt + 1 >= Retries.attempts)
                if is_last or not (reply.status == 429 or (repeatable and reply.is_transient)):
                    if self.target.on_read and method == "GET":
                        self.target.on_read(Read(path, tuple((params or {}).items()), accept), reply)
                    return reply
                retry_after = reply.retry_after
            _log.info("retry in cluster %s: %s %s", self.target.name, method, path)
            await asyncio.sleep(retries.delay(attempt, retry_after))
            attempt += 1

    async def get(self, path: str) -> Json:
        return (await self.request("GET", path)).require(f"read {path}")

    async def pages(
        self, path: str, *, params: Mapping[str, str] | None = None, accept: str = JSON, limit: int = PAGE_SIZE
    ) -> AsyncIterator[Json]:
        """Yields each page of a list. After an expired continue token it resumes at the same key."""
        query = {**(params or {}), "limit": str(limit)}
        expiries = 0
        while True:
            reply = await self.request("GET", path, params=query, accept=accept)
            token = metadata_of(reply.body).get("continue")
            if reply.status == 410 and token and expiries < self.retries.attempts:
                expiries += 1
            else:
                expiries = 0
                yield reply.require(f"list {path}")
            if not token:
                return
            query["continue"] = token

    async def items(
        self, path: str, *, params: Mapping[str, str] | None = None, accept: str = JSON, limit: int = PAGE_SIZE
    ) -> AsyncGenerator[Json]:
        async for page in self.pages(path, params=params, accept=accept, limit=limit):
            for item in page.get("items") or []:
                yield item

    def _log_write(self, method: str, path: str, params: Mapping[str, str] | None, status: str) -> None:
        """The server's URL may hold a password, and a query may hold values, so neither is logged."""
        if method != "GET":
            action = "dry run in" if params and "dryRun" in params else "write to"
            _log.debug("%s cluster %s: %s %s %s", action, self.target.name, method, path, status)

    async def _send(
        self, method: str, url: URL, content: bytes | None, headers: tuple[tuple[str, str], ...]
    ) -> Response:
        """After a 401, it sends once more with new credentials."""

        async def send_with(credentials: Credentials) -> Response:
            options = self._options(url, headers, credentials)
            async with self._session.request(method, url, data=content, allow_redirects=False, **options) as response:
                wait = response.headers.get("Retry-After", "")
                retry_after = float(wait) if wait.isdecimal() else None
                warnings = tuple(response.headers.getall("Warning", ()))
                return Response(response.status, await response.read(), warnings, retry_after)

        credentials = await self._current_credentials()
        reply = await send_with(credentials)
        return await send_with(await self._renew(credentials)) if reply.status == 401 else reply

    async def _current_credentials(self) -> Credentials:
        known = self._credentials
        if known is None or (known.expires and known.expires < time.time()):
            return await self._renew(known)
        return known

    def _options(self, url: URL, headers: tuple[tuple[str, str], ...], credentials: Credentials) -> dict[str, Any]:
        return {
            "headers": headers + credentials.headers,
            "ssl": credentials.tls or True,
            "proxy": self.target.proxy,
            "server_hostname": self.target.tls_server_name if url.scheme == "https" else None,
        }

    async def _renew(self, stale: Credentials | None) -> Credentials:
        async with self._renewing:
            if self._credentials is None or self._credentials is stale:
                self._credentials = await asyncio.to_thread(self.target.authenticate)
            return self._credentials


def _cause(error: Exception) -> str:
    # The text of a proxy's error holds the proxy's URL, and with it the password.
    if isinstance(error, aiohttp.ClientResponseError):
        return f"{error.status} {error.message}"
    return str(error) or "timed out"
