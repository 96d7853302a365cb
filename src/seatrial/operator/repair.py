"""Brings the cluster to what the status says should run. It never reads policy or a version from the spec."""

import asyncio
import contextlib
from collections.abc import Awaitable

from seatrial.kube.reply import ApiError
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.operator import adoption, objects, sequence
from seatrial.operator.copies import LostError
from seatrial.operator.drift import UNKNOWN
from seatrial.operator.engines.spicedb import scratch_name
from seatrial.operator.errors import BlockedError, RefusedError
from seatrial.operator.instance import Instance
from seatrial.operator.keeper import Named
from seatrial.operator.names import PODS_LABEL
from seatrial.operator.planning import Situation, plan
from seatrial.operator.revision import Revision
from seatrial.operator.sources import read_sources
from seatrial.operator.status import Phase, RevisionRef


class Repair:
    """One obstacle does not stop the repair of the rest."""

    def __init__(self, instance: Instance) -> None:
        self._it = instance
        self.obstacles: list[BlockedError] = []
        self._needed: set[Named] = {("Service", instance.name)}

    async def run(self) -> None:
        it = self._it
        await self._trying(self._keep_service())
        for ref in sequence.running(it.status):
            await self._trying(self._keep_revision(ref))
        if (rollout := it.status.rollout) and rollout.candidate and rollout.phase not in (Phase.FAILED, Phase.DRAINING):
            await self._trying(self._keep_aids(rollout.candidate, rollout.phase))

    async def remove_the_rest(self) -> None:
        it, status = self._it, self._it.status
        service = it.keeper.cached("Service", it.name)
        selected = (service["spec"].get("selector") or {}).get(PODS_LABEL) if service else None
        running = {ref.deployment for ref in sequence.running(status)}
        # While it checks, the next candidate may turn out to need the last one's pods. What clients reach always stays.
        if self.obstacles or status.rollout_phase is Phase.CHECKING or selected not in (None, "none", *running):
            return
        refs = list(filter(None, [status.serving, status.previous]))
        if status.rollout:
            self._needed.add(("Job", status.rollout.job))
            refs += filter(None, [status.rollout.candidate])
        it.copies.keep_only(refs)
        await it.keeper.remove_all_but(
            self._needed | {("Secret", name) for ref in refs for name in it.copies.names(ref)}
        )

    @property
    def has_lost_only_spares(self) -> bool:
        """Whether a candidate's or the previous revision's copy is lost, and the serving one's is not."""
        lost = {obstacle.revision for obstacle in self.obstacles if isinstance(obstacle, LostError)}
        serving = self._it.status.serving
        return bool(lost) and not (serving and serving.revision in lost)

    async def _trying(self, work: Awaitable[None]) -> None:
        try:
            await work
        except BlockedError as obstacle:
            self.obstacles.append(obstacle)
        except ApiError as error:
            # A 500 can last: it is also how a full range of addresses, or a webhook that is down, is reported.
            if error.reply.status == 500:
                self._it.look_again_in(1)
            elif error.reply.may_pass or error.reply.status == 429:
                raise
            self.obstacles.append(BlockedError("WriteRefused", str(error)))

    async def _keep(self, wanted: Json, has_existed: bool = False, at_first: Json | None = None) -> None:
        self._needed.add((wanted["kind"], wanted["metadata"]["name"]))
        await self._trying(self._it.keeper.keep(wanted, has_existed=has_existed, at_first=at_first))

    async def _keep_service(self) -> None:
        it = self._it
        if it.status.rollout_phase is Phase.SWITCHING or (it.status.serving is None and await adoption.tend(it)):
            return
        serving, address = it.status.serving, it.status.address
        wanted = objects.service(it.name, it.spec.engine, serving.deployment if serving else None, it.status.adopted)
        # Clients keep an address long after they have looked it up.
        await self._keep(wanted, serving is not None, {"clusterIP": address} if address else None)

    async def _keep_revision(self, ref: RevisionRef) -> None:
        it, status = self._it, self._it.status
        is_serving = status.serving is not None and ref.revision == status.serving.revision
        revision = await self._revision(ref)
        is_unconfirmed = not is_serving and status.rollout_phase is Phase.STARTING
        is_unconfirmed = is_unconfirmed and bool(
            sequence.rollout_of(status).migration or not status.datastore.migration
        )
        replicas = it.spec.replicas
        if status.rollout and ref == status.rollout.candidate and not is_serving:
            replicas = self._candidate_replicas()
        for wanted in objects.workload(
            revision, replicas, objects.tolerated(revision, status.datastore, is_unconfirmed)
        ):
            at_first = {"replicas": max(status.replicas, 1)} if wanted["kind"] == "Deployment" else None
            await self._keep(wanted, is_serving, at_first)

    def _candidate_replicas(self) -> int | None:
        """It must be able to take all the load at the switch, and to be asked even if nothing serves."""
        it, status = self._it, self._it.status
        if it.spec.replicas is not None:
            return max(it.spec.replicas, 1)
        if status.serving:
            return max(it.health(status.serving.deployment).replicas, 1)
        return max(status.adopted.replicas, 1) if status.adopted else None

    async def _keep_aids(self, candidate: RevisionRef, phase: Phase) -> None:
        it = self._it
        revision = await self._revision(candidate)
        if phase is Phase.MIGRATING:
            for account in objects.migration_account(it.name, revision):
                await self._keep(account)
        elif phase in (Phase.STARTING, Phase.COMPARING, Phase.HELD) and tried_on(it, candidate) != candidate.deployment:
            await self._keep(objects.scratch(revision))

    async def _revision(self, ref: RevisionRef) -> Revision:
        it = self._it
        try:
            return await it.copies.revision(ref)
        except LostError:
            if it.status.serving and ref.revision == it.status.serving.revision:
                with contextlib.suppress(SeatrialError):
                    it.recovery.result((ref.revision, await it.declared()), lambda: _recover(it, ref), lasts=10)
            raise


def tried_on(it: Instance, candidate: RevisionRef) -> str:
    """The Deployment that answers for the candidate. A new schema cannot be tried on the datastore that serves."""
    serving = it.status.serving
    is_new_schema = serving and serving.deployment == candidate.deployment and serving.policy != candidate.policy
    return scratch_name(candidate.deployment) if is_new_schema else candidate.deployment


async def _recover(it: Instance, ref: RevisionRef) -> None:
    """If the spec happens to give the very same bytes, they are the lost copy. A held spec does not."""
    spec, status = it.spec, it.status
    sources = await read_sources(it.world.client, it.namespace, spec)
    with contextlib.suppress(RefusedError):
        await sources.download()
        planned = await asyncio.to_thread(plan, Situation(it.identity, sources, None, status.datastore))
        if ref.policy and planned.copy.revision.node:
            # SpiceDB's pods come first, and its schema in a second step.
            planned = await asyncio.to_thread(plan, Situation(it.identity, sources, planned.copy, status.datastore))
        for name in await it.copies.restore(ref, planned.copy):
            it.repaired(f"Secret/{name}", "deleted or replaced", UNKNOWN)
