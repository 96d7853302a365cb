"""Watches the cluster, and gives each AuthorizationService a pass whenever something of its own has changed."""

import asyncio
import math
import traceback
from collections import defaultdict
from functools import partial

from seatrial.kube.client import Retries
from seatrial.kube.mirror import Key, Mirror
from seatrial.kube.streaming import StreamingClient
from seatrial.model.errors import SeatrialError
from seatrial.model.progress import Progress
from seatrial.operator.errors import StaleError
from seatrial.operator.instance import Instance
from seatrial.operator.metrics import Metrics
from seatrial.operator.names import AUTHORIZATION_SERVICES, OWNED, RESOURCES, SERVICE_LABEL
from seatrial.operator.planning import Identity
from seatrial.operator.reconcile import reconcile
from seatrial.operator.world import World

_PASSES_AT_ONCE = 16
_BACKOFF = Retries(first_delay=0.05, longest_delay=10)
# Something that undoes each repair at once must not make the operator spin.
_BETWEEN_PASSES = 0.05


class Controller:
    def __init__(
        self, client: StreamingClient, forwarder: StreamingClient | None, metrics: Metrics, log: Progress
    ) -> None:
        def labelled(kind: str) -> Mirror:
            return Mirror(RESOURCES[kind], self._owned_changed, index=SERVICE_LABEL, selector=SERVICE_LABEL)

        def sources(kind: str) -> Mirror:
            return Mirror(RESOURCES[kind], partial(self._source_changed, kind), index=SERVICE_LABEL, metadata_only=True)

        services = Mirror(AUTHORIZATION_SERVICES, lambda key, _: self.wake(key))
        owned = {kind: labelled(kind) for kind in (*OWNED, "Pod")}
        all_sources = {kind: sources(kind) for kind in ("ConfigMap", "Secret")}
        self._world = World(client, forwarder, services, owned, all_sources, metrics, log)
        self._instances: dict[str, dict[str, Instance]] = defaultdict(dict)
        self._due: dict[Key, asyncio.Event] = {}
        self._turns = asyncio.Semaphore(_PASSES_AT_ONCE)
        self._tasks: asyncio.TaskGroup | None = None

    async def run(self, namespace: str | None) -> None:
        """Until it is cancelled."""
        world = self._world
        mirrors = [world.services, *world.labelled.values(), *world.sources.values()]
        for mirror in mirrors:
            await mirror.load(world.client, namespace)
        async with asyncio.TaskGroup() as self._tasks:
            for mirror in mirrors:
                self._tasks.create_task(mirror.follow(world.client, namespace, world.log))
            for key in self._due:
                self._tasks.create_task(self._serve(key))

    def wake(self, key: Key) -> None:
        if key not in self._due:
            self._due[key] = asyncio.Event()
            if self._tasks:
                self._tasks.create_task(self._serve(key))
        self._due[key].set()

    def _owned_changed(self, key: Key, services: set[str]) -> None:
        for name in services:
            if (key[0], name) in self._due:
                self.wake((key[0], name))

    def _source_changed(self, kind: str, key: Key, services: set[str]) -> None:
        users = {name for name, it in self._instances.get(key[0], {}).items() if (kind, key[1]) in it.sources}
        self._owned_changed(key, services | users)

    async def _serve(self, key: Key) -> None:
        """A service has one pass at a time, and changes that arrive during it make one more."""
        due, failures, delay = self._due[key], 0, math.inf
        try:
            while True:
                await _wait(due, delay)
                async with self._turns:
                    due.clear()
                    outcome = await self._pass(key)
                if outcome is None:
                    return
                delay = outcome
                failures = failures + 1 if delay < 0 else 0
                await asyncio.sleep(_BACKOFF.delay(min(failures - 1, 12)) if failures else _BETWEEN_PASSES)
        finally:
            del self._due[key]
            self._dismiss(key)

    async def _pass(self, key: Key) -> float | None:
        """When the next one is due: negative after a failure, and None if the service is gone."""
        data, world = self._world.services.get(*key), self._world
        if data is None or "deletionTimestamp" in data["metadata"]:
            return None
        identity = Identity(*key, data["metadata"]["uid"])
        it = self._instances[key[0]].get(key[1])
        if it is None or it.identity != identity:
            self._dismiss(key)
            it = self._instances[key[0]][key[1]] = Instance(world, identity, partial(self.wake, key))
            world.metrics.add(key)
        try:
            await reconcile(it, data)
        except StaleError:
            return -1
        except Exception as error:  # One service's trouble must not stop the others.
            world.metrics.errors.inc()
            world.log.note(f"{'/'.join(key)}: {_described(error)}; trying again.")
            return -1
        return it.next_pass

    def _dismiss(self, key: Key) -> None:
        if it := self._instances[key[0]].pop(key[1], None):
            it.stop()
            self._world.metrics.remove(key)


async def _wait(due: asyncio.Event, delay: float) -> None:
    timer = None if delay == math.inf else asyncio.get_running_loop().call_later(delay, due.set)
    await due.wait()
    if timer:
        timer.cancel()


def _described(error: Exception) -> str:
    """The text of an unforeseen error could hold a secret, so only its kind and its place are told."""
    if isinstance(error, SeatrialError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"internal error, please report it: {type(error).__name__} at {place.filename}:{place.lineno}"
