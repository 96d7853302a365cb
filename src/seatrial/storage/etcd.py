"""Reads etcd through its JSON gateway. The only request is a range read."""

import base64
import ssl
from collections.abc import AsyncGenerator

import aiohttp
import orjson

from seatrial.model.document import Json, mapping
from seatrial.model.errors import SeatrialError
from seatrial.model.text import shorten
from seatrial.storage.etcd_options import EtcdOptions

# A value can be 1.5 MiB, and etcd holds a whole page in memory.
_PAGE_SIZE = 200


async def read_etcd(
    options: EtcdOptions, prefix: str, *, start: str = "", page_size: int = _PAGE_SIZE
) -> AsyncGenerator[tuple[str, bytes]]:
    """Each key below `prefix`, which ends in a slash, with its value: all at one revision, unless that is compacted."""
    query: Json = {"key": _encoded((prefix + start).encode()), "range_end": _encoded(prefix[:-1].encode() + b"0")}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=120, sock_connect=10)) as session:
        gateway = _Gateway(session, options)
        while True:
            page = await gateway.range(query | {"limit": page_size})
            query.setdefault("revision", page["header"]["revision"])
            for pair in page.get("kvs") or []:
                key = base64.b64decode(pair["key"])
                query["key"] = _encoded(key + b"\0")
                yield key.decode(errors="replace"), base64.b64decode(pair.get("value", ""))
            if not page.get("more"):
                return


class _Gateway:
    def __init__(self, session: aiohttp.ClientSession, options: EtcdOptions) -> None:
        self._session, self._tls = session, _tls_context(options)
        scheme = "https" if options.cacert or options.cert else "http"
        listed = [endpoint.strip().rstrip("/") for endpoint in (options.endpoints or "").split(",")]
        self._endpoints = [endpoint if "://" in endpoint else f"{scheme}://{endpoint}" for endpoint in listed]

    async def range(self, query: Json) -> Json:
        """From the first endpoint that answers."""
        causes = []
        for endpoint in list(self._endpoints):
            try:
                status, content = await self._post(endpoint, query)
                if status != 200 and b"compacted" in content:
                    status, content = await self._post(endpoint, query | {"revision": 0})
                if status == 200 and "header" in (page := mapping(orjson.loads(content))):
                    self._endpoints.sort(key=endpoint.__ne__)
                    return page
                hint = " (its JSON gateway may be off: see etcd's --enable-grpc-gateway)" if status == 404 else ""
                cause = f"HTTP {status} {shorten(content.decode(errors='replace').strip(), 200)}{hint}"
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                cause = str(error) or "timed out"
                if endpoint.startswith("https://") and not isinstance(error, aiohttp.ClientConnectorError):
                    cause += " (check --cert and --key)"
            causes.append(f"{endpoint}: {cause}")
        raise SeatrialError("could not read etcd at " + "; ".join(causes))

    async def _post(self, endpoint: str, query: Json) -> tuple[int, bytes]:
        url, body = f"{endpoint}/v3/kv/range", orjson.dumps(query)
        async with self._session.post(url, data=body, ssl=self._tls, allow_redirects=False) as response:
            return response.status, await response.read()


def _tls_context(options: EtcdOptions) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=options.cacert)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if options.cert:
            context.load_cert_chain(options.cert, options.key)
    except OSError as error:
        raise SeatrialError(f"the files of --cacert, --cert and --key cannot be used: {error}") from None
    return context


def _encoded(key: bytes) -> str:
    return base64.b64encode(key).decode()
