"""All services share the API client, the informers, the metrics, and a way to reach pods."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from seatrial.authz_operator.health import ReadyPod
from seatrial.authz_operator.names import RESOURCES
from seatrial.kube.informer import Informer, NamespacedName, StreamingClient
from seatrial.model.progress import Progress

_BUCKETS = (0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 300, 1800)
_PREFIX = "seatrial_operator_"


class OperatorMetrics:
    """Counters start again with each leader, as Prometheus expects of a process."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = ["namespace", "name"]

        def counter(name: str, meaning: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        self.drift = counter("drift_events", "Changes to owned objects or to the schema that were repaired.")
        self.failed = counter("failed_upgrades", "Rollouts that failed.")
        self.held = counter("held_changes", "Rollouts that the comparison held back.")
        self.rollbacks = counter("rollbacks", "Candidates that were taken away again, before or after the switch.")
        self.holding = Gauge(f"{_PREFIX}holding", "1 while a change is held.", labels, registry=registry)
        self.ready = Gauge(f"{_PREFIX}ready", "1 while a revision serves.", labels, registry=registry)
        self._of_a_service = (self.drift, self.failed, self.held, self.rollbacks, self.holding, self.ready)
        self.restoring = Histogram(
            f"{_PREFIX}restore_seconds",
            "From noticing drift or a failure until the known-good revision serves with all its pods.",
            ["cause"],
            buckets=_BUCKETS,
            registry=registry,
        )
        for cause in ("drift", "rollback"):
            self.restoring.labels(cause)
        self.leader = Gauge(f"{_PREFIX}leader", "1 while this process holds the Lease.", registry=registry)
        self.errors = Counter(f"{_PREFIX}errors", "Passes that ended in an error, and are retried.", registry=registry)

    def add(self, key: NamespacedName) -> None:
        """A counter must be seen at zero, or its first increase is lost."""
        for metric in self._of_a_service:
            metric.labels(*key)

    def remove(self, key: NamespacedName) -> None:
        for metric in self._of_a_service:
            with contextlib.suppress(KeyError):
                metric.remove(*key)


@dataclass
class ControllerContext:
    client: StreamingClient
    # An operator outside the cluster's network has a second client, so that tunnels cannot use up the connections.
    forwarder: StreamingClient | None
    services: Informer
    # These cache the objects that have the operator's label, by kind.
    labelled: dict[str, Informer]
    # These cache the metadata of every ConfigMap and Secret, by kind.
    sources: dict[str, Informer]
    # This caches the Services that lack the operator's label.
    other_services: Informer
    metrics: OperatorMetrics
    log: Progress
    # Rechecks have a limit of their own, so that hundreds of them never delay a rollout.
    rollout_limit: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(8))
    recheck_limit: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(3))

    @contextlib.asynccontextmanager
    async def pod_address(self, namespace: str, pod: ReadyPod, port: int) -> AsyncIterator[str]:
        """Yields HOST:PORT."""
        if self.forwarder is None:
            yield f"[{pod.address}]:{port}" if ":" in pod.address else f"{pod.address}:{port}"
            return
        async with self.forwarder.forward(RESOURCES["Pod"].path(namespace, pod.name), port) as local:
            yield f"127.0.0.1:{local}"
