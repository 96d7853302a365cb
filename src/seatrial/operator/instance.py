"""One AuthorizationService, as a pass sees it. What it remembers between passes can be lost at any time."""

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

from seatrial.kube.durations import parse_duration
from seatrial.model.document import Json
from seatrial.operator.asking import Side
from seatrial.operator.copies import Copies
from seatrial.operator.errand import Errand
from seatrial.operator.health import Health, health_of
from seatrial.operator.keeper import Keeper
from seatrial.operator.names import PODS_LABEL
from seatrial.operator.planning import Identity
from seatrial.operator.sources import Reference, read_sources, references
from seatrial.operator.spec import Spec
from seatrial.operator.status import Drift, RevisionRef, Status
from seatrial.operator.world import World


class Instance:
    spec: Spec
    status: Status
    now: datetime

    def __init__(self, world: World, identity: Identity, wake: Callable[[], None]) -> None:
        self.world, self.identity, self._wake = world, identity, wake
        self.namespace, self.name = self.key = identity.namespace, identity.name
        self.keeper = Keeper(world, identity, self.repaired)
        self.copies = Copies(self.keeper, self.name)
        self.step, self.recovery = Errand(wake, world.rollout_turns), Errand(wake, world.rollout_turns)
        self.recheck, self.schema_recheck = Errand(wake, world.recheck_turns), Errand(wake, world.recheck_turns)
        # Repairs that the status does not show yet.
        self.drift: list[Drift] = []
        # By cause, since when the known-good state is not whole.
        self.disturbed: dict[str, float] = {}
        self.sources: list[Reference] = []
        self.next_pass = math.inf
        self._declared: tuple[object, str] = (None, "")

    def begin_pass(self, data: Json) -> None:
        self.spec, self.status = Spec.model_validate(data["spec"]), Status.model_validate(data.get("status", {}))
        self.now, self.next_pass, self._began = datetime.now(UTC), math.inf, time.monotonic()
        self.sources, self._generation = references(self.spec), data["metadata"]["generation"]

    def stop(self) -> None:
        for errand in (self.step, self.recovery, self.recheck, self.schema_recheck):
            errand.cancel()

    def look_again_in(self, seconds: float) -> None:
        self.next_pass = min(self.next_pass, seconds)

    def has_passed(self, duration: str, since: datetime) -> bool:
        """If it has not, there is another pass when it has."""
        left = parse_duration(duration) - (self.now - since).total_seconds()
        if left > 0:
            self.look_again_in(left + 0.01)
        return left <= 0

    async def declared(self) -> str:
        mirrored = [self.world.sources[kind].get(self.namespace, name) for kind, name in self.sources]
        # The mirrors may lag, so each generation reads its sources afresh, even if its spec is an earlier one's.
        versions = (self._generation, [data and data["metadata"]["resourceVersion"] for data in mirrored])
        if versions != self._declared[0]:
            self._declared = versions, (await read_sources(self.world.client, self.namespace, self.spec)).declared
        return self._declared[1]

    def pods(self, label: str) -> list[Json]:
        return [pod for pod in self.keeper.members("Pod") if pod["metadata"]["labels"].get(PODS_LABEL) == label]

    def health(self, deployment: str) -> Health:
        return health_of(self.keeper.cached("Deployment", deployment), self.pods(deployment))

    async def side(self, ref: RevisionRef, deployment: str | None = None) -> Side:
        copy = await self.copies.read(ref)
        return Side(self.world, self.namespace, copy, self.health(deployment or ref.deployment).ready)

    def repaired(self, what: str, change: str, by: str) -> None:
        self.drift.append(Drift(object=what, change=change, by=by, time=datetime.now(UTC).replace(microsecond=0)))
        self.world.metrics.drift.labels(*self.key).inc()
        self.disturbed.setdefault("drift", self._began)
        self._wake()
