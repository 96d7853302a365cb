"""The operator's process: it serves its metrics, waits to be elected, and then runs the controller."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from seatrial.kube.asking import is_allowed
from seatrial.kube.client import Client
from seatrial.kube.connection import Connection
from seatrial.kube.lease import Lease, LeaseHeldError, LeaseLostError
from seatrial.kube.listening import listening
from seatrial.kube.reply import ApiError, UnreachableError
from seatrial.kube.streaming import StreamingClient
from seatrial.model.errors import SeatrialError
from seatrial.model.progress import Progress
from seatrial.operator.controller import Controller
from seatrial.operator.manifests import NAME, Scope
from seatrial.operator.metrics import Metrics
from seatrial.operator.names import AUTHORIZATION_SERVICES

_INSTALLING = "`seatrial operator manifests | kubectl apply -f -` installs what the operator needs"


@dataclass(frozen=True)
class Options:
    connection: Connection
    scope: Scope
    listen: tuple[str, int] | None = None
    reach_pods: str = "auto"
    lease_seconds: int = 15


async def run_operator(options: Options, log: Progress) -> None:
    """Until it is cancelled. An API server that is away is waited for; a missing CRD or permission ends it."""
    metrics, connection = Metrics(), options.connection
    async with contextlib.AsyncExitStack() as stack:
        if options.listen:
            log.note(f"Serving {await stack.enter_async_context(_serving(metrics, *options.listen))}/metrics")
        # The Lease has connections of its own, so that a busy controller cannot keep it from being renewed.
        lease = _lease(await stack.enter_async_context(Client(connection)), options)
        client = await stack.enter_async_context(StreamingClient(connection))
        tunnels = await stack.enter_async_context(StreamingClient(connection))
        said = ""
        while True:
            try:
                await _check_installed(client, options.scope)
                forwarder = tunnels if await _forwards_ports(client, options) else None
                async with lease.held():
                    where = f"namespace {options.scope.namespace}" if options.scope.namespace else "every namespace"
                    log.note(said := f"Leading, for {where} of cluster {connection.name}.")
                    with metrics.leader.track_inprogress():
                        await Controller(client, forwarder, metrics, log).run(options.scope.namespace)
            except LeaseHeldError as held:
                news = f"Standing by, since {held.holder} leads."
            except (LeaseLostError, UnreachableError) as error:
                news = f"Standing by, since {error}."
            except ApiError as error:
                if not (error.reply.may_pass or error.reply.status == 429):
                    raise SeatrialError(f"{error}\n{_INSTALLING}") from None
                news = f"Standing by, since it {error}."
            if news != said:
                log.note(said := news)
            await asyncio.sleep(lease.interval)


def _lease(client: Client, options: Options) -> Lease:
    seconds, holder = options.lease_seconds, f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
    return Lease(client, options.scope.home, NAME, holder, seconds, seconds * 2 / 3, seconds * 2 / 15)


async def _check_installed(client: Client, scope: Scope) -> None:
    reply = await client.request("GET", AUTHORIZATION_SERVICES.path(scope.namespace), params={"limit": "1"})
    if reply.status == 404:
        raise ApiError(f"cluster {client.connection.name} has no CRD {AUTHORIZATION_SERVICES.name}", reply)
    reply.require(f"list {AUTHORIZATION_SERVICES.name}")


async def _forwards_ports(client: Client, options: Options) -> bool:
    """A kubeconfig usually means a machine that has no route to pods."""
    if options.reach_pods != "auto" or client.connection.name == "in-cluster":
        return options.reach_pods == "port-forward"
    asked = {"namespace": options.scope.namespace, "resource": "pods", "subresource": "portforward", "verb": "get"}
    return await is_allowed(client, asked)


@contextlib.asynccontextmanager
async def _serving(metrics: Metrics, host: str, port: int) -> AsyncIterator[str]:
    async def show_metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def show_health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    application = web.Application()
    application.add_routes([web.get("/metrics", show_metrics), web.get("/healthz", show_health)])
    async with listening(application, host, port) as (_, url):
        yield url
