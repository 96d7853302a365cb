"""The operator's process: leader election, the informers, and one worker for each AuthorizationService."""

import asyncio
import contextlib
import math
import os
import secrets
import socket
import traceback
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from seatrial.authz_operator.context import ControllerContext, OperatorMetrics
from seatrial.authz_operator.errors import StaleError
from seatrial.authz_operator.managed_service import ManagedService
from seatrial.authz_operator.manifests import NAME, OperatorScope
from seatrial.authz_operator.names import AUTHORIZATION_SERVICES, OWNED, RESOURCES, SERVICE_LABEL
from seatrial.authz_operator.planner import ServiceIdentity
from seatrial.authz_operator.reconciler import reconcile
from seatrial.kube.client import Client, Retries
from seatrial.kube.discovery import is_allowed
from seatrial.kube.http_server import serve_http
from seatrial.kube.informer import Informer, NamespacedName, StreamingClient
from seatrial.kube.lease import Lease, LeaseHeldError, LeaseLostError
from seatrial.kube.response import ApiError, UnreachableError
from seatrial.kube.target import Target
from seatrial.model.errors import SeatrialError
from seatrial.model.progress import Progress

_CONCURRENT_RECONCILES = 16
_BACKOFF = Retries(first_delay=0.05, longest_delay=10)
# Something that undoes each repair at once must not make the operator spin.
_BETWEEN_PASSES = 0.05
_INSTALL_HINT = "`seatrial operator manifests | kubectl apply -f -` installs what the operator needs"


@dataclass(frozen=True)
class OperatorOptions:
    target: Target
    scope: OperatorScope
    listen: tuple[str, int] | None = None
    reach_pods: str = "auto"
    lease_seconds: int = 15


async def run_operator(options: OperatorOptions, log: Progress) -> None:
    """Runs until it is cancelled. It waits for an API server that is away, and fails without its CRD or rights."""
    metrics, target = OperatorMetrics(), options.target
    async with contextlib.AsyncExitStack() as stack:
        if options.listen:
            log.note(f"Serving {await stack.enter_async_context(_serve_metrics(metrics, *options.listen))}/metrics")
        # The Lease has connections of its own, so that a busy controller cannot keep it from being renewed.
        lease = _lease(await stack.enter_async_context(Client(target)), options)
        client = await stack.enter_async_context(StreamingClient(target))
        tunnels = await stack.enter_async_context(StreamingClient(target))
        last_notice = ""
        while True:
            try:
                await _check_installed(client, options.scope)
                forwarder = tunnels if await _forwards_ports(client, options) else None
                async with lease.held():
                    where = f"namespace {options.scope.namespace}" if options.scope.namespace else "every namespace"
                    log.note(last_notice := f"Leading, for {where} of cluster {target.name}.")
                    with metrics.leader.track_inprogress():
                        await Controller(client, forwarder, metrics, log).run(options.scope.namespace)
            except LeaseHeldError as held:
                notice = f"Standing by, since {held.holder} leads."
            except (LeaseLostError, UnreachableError) as error:
                notice = f"Standing by, since {error}."
            except ApiError as error:
                if not (error.reply.is_transient or error.reply.status == 429):
                    raise SeatrialError(f"{error}\n{_INSTALL_HINT}") from None
                notice = f"Standing by, since it {error}."
            if notice != last_notice:
                log.note(last_notice := notice)
            await asyncio.sleep(lease.interval)


class Controller:
    def __init__(
        self, client: StreamingClient, forwarder: StreamingClient | None, metrics: OperatorMetrics, log: Progress
    ) -> None:
        services = Informer(AUTHORIZATION_SERVICES, lambda key, _: self.wake(key))
        owned = {
            kind: Informer(RESOURCES[kind], self._owned_changed, index=SERVICE_LABEL, selector=SERVICE_LABEL)
            for kind in (*OWNED, "Pod")
        }
        sources = {
            kind: Informer(
                RESOURCES[kind], partial(self._source_changed, kind), index=SERVICE_LABEL, metadata_only=True
            )
            for kind in ("ConfigMap", "Secret")
        }
        others = Informer(RESOURCES["Service"], self._other_service_changed, selector=f"!{SERVICE_LABEL}")
        self._context = ControllerContext(client, forwarder, services, owned, sources, others, metrics, log)
        self._services: dict[str, dict[str, ManagedService]] = defaultdict(dict)
        self._due: dict[NamespacedName, asyncio.Event] = {}
        self._limit = asyncio.Semaphore(_CONCURRENT_RECONCILES)
        self._tasks: asyncio.TaskGroup | None = None

    async def run(self, namespace: str | None) -> None:
        """Runs until it is cancelled."""
        context = self._context
        informers = [context.services, context.other_services, *context.labelled.values(), *context.sources.values()]
        for informer in informers:
            await informer.load(context.client, namespace)
        async with asyncio.TaskGroup() as self._tasks:
            for informer in informers:
                self._tasks.create_task(informer.run(context.client, namespace, context.log))
            for key in self._due:
                self._tasks.create_task(self._run_worker(key))

    def wake(self, key: NamespacedName) -> None:
        if key not in self._due:
            self._due[key] = asyncio.Event()
            if self._tasks:
                self._tasks.create_task(self._run_worker(key))
        self._due[key].set()

    def _owned_changed(self, key: NamespacedName, services: set[str]) -> None:
        for name in services:
            if (key[0], name) in self._due:
                self.wake((key[0], name))

    def _other_service_changed(self, key: NamespacedName, _: set[str]) -> None:
        """It may select a candidate, or be the one to adopt."""
        services = self._services.get(key[0], {})
        self._owned_changed(key, {name for name, one in services.items() if one.status.rollout or name == key[1]})

    def _source_changed(self, kind: str, key: NamespacedName, services: set[str]) -> None:
        users = {name for name, service in self._services.get(key[0], {}).items() if (kind, key[1]) in service.sources}
        self._owned_changed(key, services | users)

    async def _run_worker(self, key: NamespacedName) -> None:
        """A service has one reconcile at a time, and changes that arrive during it cause one more."""
        due, failures, delay = self._due[key], 0, math.inf
        try:
            while True:
                await _wait(due, delay)
                async with self._limit:
                    due.clear()
                    outcome = await self._reconcile(key)
                if outcome is None:
                    return
                delay = outcome
                failures = failures + 1 if delay < 0 else 0
                await asyncio.sleep(_BACKOFF.delay(min(failures - 1, 12)) if failures else _BETWEEN_PASSES)
        finally:
            del self._due[key]
            self._forget(key)

    async def _reconcile(self, key: NamespacedName) -> float | None:
        """Returns the delay until the next reconcile: negative after a failure, and None if the service is gone."""
        data, context = self._context.services.get(*key), self._context
        if data is None or "deletionTimestamp" in data["metadata"]:
            return None
        identity = ServiceIdentity(*key, data["metadata"]["uid"])
        service = self._services[key[0]].get(key[1])
        if service is None or service.identity != identity:
            self._forget(key)
            service = self._services[key[0]][key[1]] = ManagedService(context, identity, partial(self.wake, key))
            context.metrics.add(key)
        try:
            await reconcile(service, data)
        except StaleError:
            return -1
        except Exception as error:  # An error of one service must not stop the others.
            context.metrics.errors.inc()
            context.log.note(f"{'/'.join(key)}: {_describe_error(error)}; trying again.")
            return -1
        return service.requeue_delay

    def _forget(self, key: NamespacedName) -> None:
        if service := self._services[key[0]].pop(key[1], None):
            service.stop()
            self._context.metrics.remove(key)


async def _wait(due: asyncio.Event, delay: float) -> None:
    timer = None if delay == math.inf else asyncio.get_running_loop().call_later(delay, due.set)
    await due.wait()
    if timer:
        timer.cancel()


def _describe_error(error: Exception) -> str:
    """The text of an unforeseen error could hold a secret, so only its kind and its place are told."""
    if isinstance(error, SeatrialError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"internal error, please report it: {type(error).__name__} at {place.filename}:{place.lineno}"


def _lease(client: Client, options: OperatorOptions) -> Lease:
    seconds, holder = options.lease_seconds, f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
    return Lease(client, options.scope.home, NAME, holder, seconds, seconds * 2 / 3, seconds * 2 / 15)


async def _check_installed(client: Client, scope: OperatorScope) -> None:
    reply = await client.request("GET", AUTHORIZATION_SERVICES.path(scope.namespace), params={"limit": "1"})
    if reply.status == 404:
        raise ApiError(f"cluster {client.target.name} has no CRD {AUTHORIZATION_SERVICES.name}", reply)
    reply.require(f"list {AUTHORIZATION_SERVICES.name}")


async def _forwards_ports(client: Client, options: OperatorOptions) -> bool:
    """A kubeconfig usually means a machine that has no route to pods."""
    if options.reach_pods != "auto" or client.target.name == "in-cluster":
        return options.reach_pods == "port-forward"
    asked = {"namespace": options.scope.namespace, "resource": "pods", "subresource": "portforward", "verb": "get"}
    return await is_allowed(client, asked)


@contextlib.asynccontextmanager
async def _serve_metrics(metrics: OperatorMetrics, host: str, port: int) -> AsyncIterator[str]:
    async def show_metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def show_health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    application = web.Application()
    application.add_routes([web.get("/metrics", show_metrics), web.get("/healthz", show_health)])
    async with serve_http(application, host, port) as (_, url):
        yield url
