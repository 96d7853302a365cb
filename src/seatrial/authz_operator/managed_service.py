"""The in-memory state of one AuthorizationService, and its background tasks.

All of it can be lost at any time, since the status holds what must survive a restart.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Hashable
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, TypeVar, cast

from seatrial.authz_operator.comparison import RevisionClient
from seatrial.authz_operator.context import ControllerContext
from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.health import DeploymentHealth, health_of
from seatrial.authz_operator.names import PODS_LABEL
from seatrial.authz_operator.owned_objects import OwnedObjects
from seatrial.authz_operator.planner import ServiceIdentity
from seatrial.authz_operator.revision_store import RevisionStore
from seatrial.authz_operator.sources import SourceRef, read_sources, references
from seatrial.authz_operator.spec import ServiceSpec
from seatrial.authz_operator.status import Drift, RevisionRef, ServiceStatus
from seatrial.kube.durations import parse_duration
from seatrial.model.document import Json

_Result = TypeVar("_Result")
_AFTER_AN_ERROR = 5


class ManagedService:
    spec: ServiceSpec
    now: datetime

    def __init__(self, context: ControllerContext, identity: ServiceIdentity, wake: Callable[[], None]) -> None:
        self.context, self.identity, self._wake = context, identity, wake
        self.namespace, self.name = self.key = identity.namespace, identity.name
        self.objects = OwnedObjects(context, identity, self.record_repair)
        self.revisions = RevisionStore(self.objects, self.name)
        self.step = BackgroundTask(wake, context.rollout_limit)
        self.job_log = BackgroundTask(wake, context.rollout_limit)
        self.recovery = BackgroundTask(wake, context.rollout_limit)
        self.recheck = BackgroundTask(wake, context.recheck_limit)
        self.schema_recheck = BackgroundTask(wake, context.recheck_limit)
        # Repairs that the status does not show yet.
        self.drift: list[Drift] = []
        # For each cause, this holds the time since which the known-good revision has not been fully available.
        self.degraded_since: dict[str, float] = {}
        self.sources: list[SourceRef] = []
        self.requeue_delay = math.inf
        self.status = ServiceStatus()
        # Since then this process has looked after the service, without a pause.
        self._attended_since: datetime | None = None
        # Each is what some work last saw. The work is not done again while that stays the same.
        self.comparison_state: object = None
        self.renewal_state: object = None
        self._declared: tuple[object, str] = (None, "")

    def begin_reconcile(self, data: Json) -> None:
        self.spec = ServiceSpec.model_validate(data["spec"])
        self.status = ServiceStatus.model_validate(data.get("status", {}))
        self.now, self.requeue_delay, self._began = datetime.now(UTC), math.inf, time.monotonic()
        self.sources, self._generation = references(self.spec), data["metadata"]["generation"]
        self._attended_since = None if self.spec.paused else self._attended_since or self.now

    def stop(self) -> None:
        for task in (self.step, self.job_log, self.recovery, self.recheck, self.schema_recheck):
            task.cancel()

    def requeue_after(self, seconds: float) -> None:
        self.requeue_delay = min(self.requeue_delay, seconds)

    def has_passed(self, duration: str, since: datetime) -> bool:
        """If the time has not passed yet, this requeues the service for when it has."""
        left = parse_duration(duration) - (self.now - since).total_seconds()
        if left > 0:
            self.requeue_after(left + 0.01)
        return left <= 0

    def has_timed_out(self, since: datetime) -> bool:
        """Pods are made and asked only while an operator runs, so `startTimeout` begins again after an absence."""
        return self.has_passed(self.spec.rollout.start_timeout, max(since, self._attended_since or self.now))

    async def declared(self) -> str:
        cached = [self.context.sources[kind].get(self.namespace, name) for kind, name in references(self.spec)]
        # The informers may lag, so each generation reads its sources afresh, even if its spec is an earlier one's.
        versions = (self._generation, [data and data["metadata"]["resourceVersion"] for data in cached])
        if versions != self._declared[0]:
            self._declared = versions, (await read_sources(self.context.client, self.namespace, self.spec)).declared
        return self._declared[1]

    def pods(self, label: str) -> list[Json]:
        return [pod for pod in self.objects.list_cached("Pod") if pod["metadata"]["labels"].get(PODS_LABEL) == label]

    def user_services(self) -> list[Json]:
        labelled = [one for one in self.objects.list_cached("Service") if not self.objects.owns(one)]
        return [*self.context.other_services.in_namespace(self.namespace), *labelled]

    def health(self, deployment: str) -> DeploymentHealth:
        return health_of(self.objects.cached("Deployment", deployment), self.pods(deployment))

    async def revision_client(self, ref: RevisionRef, deployment: str | None = None) -> RevisionClient:
        data = await self.revisions.read(ref)
        return RevisionClient(self.context, self.namespace, data, self.health(deployment or ref.deployment).ready)

    def record_repair(self, what: str, change: str, by: str) -> None:
        self.drift.append(Drift(object=what, change=change, by=by, time=datetime.now(UTC).replace(microsecond=0)))
        self.context.metrics.drift.labels(*self.key).inc()
        self.degraded_since.setdefault("drift", self._began)
        self._wake()


class BackgroundTask:
    """Runs slow work, such as asking engines, outside the reconcile, so that it never delays a repair."""

    def __init__(self, wake: Callable[[], None], limit: asyncio.Semaphore) -> None:
        self._wake, self._limit = wake, limit
        self._key: Hashable = None
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._outcome: Any = None
        self._traceback: TracebackType | None = None
        self._expires = 0.0

    def result(self, key: Hashable, work: Callable[[], Awaitable[_Result]], max_age: float = 3600) -> _Result | None:
        """Returns the latest result for `key`, or None until there is one. It raises what the work raised.

        The work is done again once the result is `max_age` seconds old.
        """
        if key != self._key:
            self.cancel()
            self._key = key
        if self._task is None and time.monotonic() >= self._expires:
            self._task = asyncio.create_task(self._run(work, max_age))
        if isinstance(self._outcome, Exception):
            raise self._outcome.with_traceback(self._traceback)
        return cast(_Result | None, self._outcome)

    def cancel(self) -> None:
        for pending in (self._task, self._timer):
            if pending:
                pending.cancel()
        self._key, self._task, self._timer, self._outcome, self._expires = None, None, None, None, 0.0

    async def _run(self, work: Callable[[], Awaitable[Any]], max_age: float) -> None:
        try:
            async with self._limit:
                self._outcome = await work()
        except Exception as error:  # The reconcile that asks for the result deals with it.
            self._outcome, self._traceback = error, error.__traceback__
            max_age = max_age if isinstance(error, RefusedError) else min(max_age, _AFTER_AN_ERROR)
        self._task, self._expires = None, time.monotonic() + max_age
        if max_age < math.inf:
            self._timer = asyncio.get_running_loop().call_later(max_age + 0.01, self._wake)
        self._wake()
