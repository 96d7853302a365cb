"""A proxy to a real API server. It records requests, and stands in for the faults that no server makes on demand."""

import asyncio
import contextlib
import inspect
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from tests.support.hooks import serving


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    query: dict
    accept: str
    agent: str

    @property
    def is_write(self):
        return self.method != "GET" and "dryRun" not in self.query and not self.is_question

    @property
    def is_question(self):
        """It asks who the user is, or what they may do. The server stores nothing of it."""
        return self.name in ("selfsubjectaccessreviews", "selfsubjectreviews")

    @property
    def name(self):
        return self.path.removesuffix("/status").rpartition("/")[2]


_FORWARDED = ("Accept", "Authorization", "Content-Type", "Impersonate-User", "Impersonate-Group")
_NO_TIMEOUT = aiohttp.ClientTimeout()
# What `interfere` returns to lose the request, the whole answer, or half of it.
DROP, LOSE_ANSWER, CUT_SHORT = object(), object(), object()


def status(code, headers=None, **more):
    body = {"kind": "Status", "status": "Failure", "code": code, "message": f"injected {code}"}
    return web.json_response(body | more, status=code, headers=headers)


class Proxy:
    """`interfere(call)` may block, since it runs in a thread. It gives None to pass the request on, or an answer."""

    def __init__(self, server, interfere=None):
        self.server, self.interfere, self.calls = server, interfere, []
        # Gets each call once the server has answered it, and before the client has heard.
        self.afterwards = None
        self._tls = server.site.client_tls()
        self.address = server.site.background.enter(self._running())
        self.kubeconfig = server.site.write_kubeconfig(self.address)

    @contextlib.asynccontextmanager
    async def _running(self):
        async with aiohttp.ClientSession() as self._session, serving(self.server.site, self._forward) as address:
            yield address

    async def _forward(self, request):
        body = await request.read()
        accept, agent = (request.headers.get(key, "") for key in ("Accept", "User-Agent"))
        call = Call(request.method, request.path, dict(request.query), accept, agent)
        self.calls.append(call)
        answer = None
        if inspect.iscoroutinefunction(self.interfere):
            answer = await self.interfere(call)
        elif self.interfere:
            answer = await asyncio.to_thread(self.interfere, call)
        if isinstance(answer, web.Response):
            return answer
        headers = {key: request.headers[key] for key in _FORWARDED if key in request.headers}
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            url, options = self.server.address + request.raw_path, {"ssl": self._tls, "timeout": _NO_TIMEOUT}
            if answer is DROP:
                raise ConnectionError
            async with self._session.request(
                request.method, url, data=body or None, headers=headers, **options
            ) as reply:
                kept = {key: reply.headers[key] for key in ("Content-Type", "Retry-After") if key in reply.headers}
                if "watch" in call.query and answer is None:
                    return await _stream(request, reply, kept)
                content = await reply.content.readany() if "watch" in call.query else await reply.read()
                if self.afterwards:
                    await asyncio.to_thread(self.afterwards, call)
                if answer is None:
                    return web.Response(status=reply.status, body=content, headers=kept)
                if answer is CUT_SHORT:
                    half = web.StreamResponse(status=reply.status, headers=kept | {"Content-Length": str(len(content))})
                    await half.prepare(request)
                    await half.write(content[: len(content) // 2])
        if request.transport:
            request.transport.abort()
        return web.Response(status=502)


async def _stream(request, reply, headers):
    response = web.StreamResponse(status=reply.status, headers=headers)
    await response.prepare(request)
    async for chunk in reply.content.iter_any():
        await response.write(chunk)
    return response
