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

    @property
    def is_write(self):
        return self.method != "GET" and "dryRun" not in self.query

    @property
    def name(self):
        return self.path.removesuffix("/status").rpartition("/")[2]


# What `interfere` returns to have the request carried out, and its answer lost.
LOSE_ANSWER = object()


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
        call = Call(request.method, request.path, dict(request.query), request.headers.get("Accept", ""))
        self.calls.append(call)
        answer = None
        if inspect.iscoroutinefunction(self.interfere):
            answer = await self.interfere(call)
        elif self.interfere:
            answer = await asyncio.to_thread(self.interfere, call)
        if isinstance(answer, web.Response):
            return answer
        headers = {
            key: request.headers[key] for key in ("Accept", "Authorization", "Content-Type") if key in request.headers
        }
        with contextlib.suppress(aiohttp.ClientError):
            url = self.server.address + request.raw_path
            async with self._session.request(request.method, url, data=body, headers=headers, ssl=self._tls) as reply:
                content = await reply.read()
                if self.afterwards:
                    await asyncio.to_thread(self.afterwards, call)
                if answer is not LOSE_ANSWER:
                    kept = {key: reply.headers[key] for key in ("Content-Type", "Retry-After") if key in reply.headers}
                    return web.Response(status=reply.status, body=content, headers=kept)
        if request.transport:
            request.transport.abort()
        return web.Response(status=502)
