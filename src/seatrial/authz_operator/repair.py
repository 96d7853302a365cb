"""Keeps the cluster at what the status says should run. It never reads policy or a version from the spec.

It also rechecks the serving revision, whose decisions and stored schema can change with no object changing.
"""

import asyncio
import contextlib
from collections.abc import Awaitable
from dataclasses import replace

from seatrial.authz_operator import adoption, desired, state_machine, stored_schema, traffic
from seatrial.authz_operator.comparison import ProbeResult
from seatrial.authz_operator.engines import datastore_engine
from seatrial.authz_operator.engines.pods import with_files_from
from seatrial.authz_operator.errors import BlockedError, RefusedError
from seatrial.authz_operator.managed_service import ManagedService
from seatrial.authz_operator.names import PODS_LABEL, baseline_name, renewal_name, scratch_name
from seatrial.authz_operator.owned_objects import UNKNOWN_MANAGER, KindAndName
from seatrial.authz_operator.planner import PlannerInput, plan_revision
from seatrial.authz_operator.revision import ServiceRevision
from seatrial.authz_operator.revision_store import RevisionLostError
from seatrial.authz_operator.sources import read_sources
from seatrial.authz_operator.status import Inspection, Phase, RevisionRef, ServiceStatus
from seatrial.kube.durations import parse_duration
from seatrial.kube.response import ApiError
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError

_ON_TRIAL = (Phase.STARTING, Phase.COMPARING)
_LONGEST_BETWEEN_SCHEMA_READS = 10
_WRITER = "a client with the preshared key"


class Repair:
    """One obstacle does not stop the repair of the rest."""

    def __init__(self, service: ManagedService) -> None:
        self._service = service
        self.obstacles: list[BlockedError] = []
        self._needed: set[KindAndName] = {("Service", service.name)}

    async def run(self) -> None:
        service = self._service
        await self._collect_obstacle(self._ensure_service())
        for ref in state_machine.running(service.status):
            await self._collect_obstacle(self._ensure_revision(ref))
        rollout = service.status.rollout
        if rollout and rollout.candidate and rollout.phase not in (Phase.FAILED, Phase.DRAINING):
            await self._collect_obstacle(self._ensure_rollout_helpers(rollout.candidate, rollout.phase))

    async def prune(self) -> None:
        service, status = self._service, self._service.status
        live = service.objects.cached("Service", service.name)
        selected = (live["spec"].get("selector") or {}).get(PODS_LABEL) if live else None
        running = {ref.deployment for ref in state_machine.running(status)}
        # While it checks, the next candidate may turn out to need the last one's pods. What clients reach always stays.
        if self.obstacles or status.rollout_phase is Phase.CHECKING or selected not in (None, "none", *running):
            return
        refs = list(filter(None, [status.serving, status.previous]))
        if status.rollout:
            self._needed.add(("Job", status.rollout.job))
            refs += filter(None, [status.rollout.candidate, status.rollout.earlier])
        has_baseline = status.datastore.baseline or status.datastore_of(status.serving).baseline
        if has_baseline or status.rollout_phase is Phase.MIGRATING:
            self._needed.add(("Secret", baseline_name(service.name)))
        service.revisions.keep_only(refs)
        secrets = {("Secret", name) for ref in refs for name in service.revisions.names(ref)}
        secrets |= {("Secret", renewal_name(service.name, ref.renewal)) for ref in refs if ref.renewal}
        await service.objects.prune(self._needed | secrets)

    @property
    def has_lost_only_non_serving(self) -> bool:
        """Tells whether a candidate's or the previous revision's copy is lost, and the serving one's is not."""
        lost = {obstacle.revision for obstacle in self.obstacles if isinstance(obstacle, RevisionLostError)}
        serving = self._service.status.serving
        return bool(lost) and not (serving and serving.revision in lost)

    async def _collect_obstacle(self, work: Awaitable[None]) -> None:
        try:
            await work
        except BlockedError as obstacle:
            self.obstacles.append(obstacle)
        except ApiError as error:
            # A 500 can last: it is also how a full range of addresses, or a webhook that is down, is reported.
            if error.reply.status == 500:
                self._service.requeue_after(1)
            elif error.reply.is_transient or error.reply.status == 429:
                raise
            self.obstacles.append(BlockedError("WriteRefused", str(error)))

    async def _ensure(self, wanted: Json, has_existed: bool = False, on_create: Json | None = None) -> None:
        self._needed.add((wanted["kind"], wanted["metadata"]["name"]))
        await self._collect_obstacle(self._service.objects.ensure(wanted, has_existed=has_existed, on_create=on_create))

    async def _ensure_service(self) -> None:
        service = self._service
        if service.status.rollout_phase is Phase.SWITCHING or (
            service.status.serving is None and await adoption.reconcile_adoption(service)
        ):
            return
        serving, address = service.status.serving, service.status.address
        wanted = desired.service(service.name, service.spec.engine, serving, service.status.adopted)
        # Clients keep an address long after they have looked it up.
        await self._ensure(wanted, serving is not None, {"clusterIP": address} if address else None)

    async def _ensure_revision(self, ref: RevisionRef) -> None:
        service, status = self._service, self._service.status
        is_serving = status.serving is not None and ref.revision == status.serving.revision
        revision = await self._revision(ref)
        if ref.renewal:
            template = with_files_from(revision.template, renewal_name(service.name, ref.renewal))
            revision = revision.replace(template=template)
        # A rollback's candidate has served before, so it has nothing to prove.
        rollout = status.rollout
        is_candidate = rollout is not None and ref == rollout.candidate and not is_serving
        phase = rollout.phase if rollout and is_candidate and not rollout.is_rollback else None
        is_starting = phase is Phase.STARTING
        is_unconfirmed = is_starting and state_machine.confirms_migration(status)
        replicas = service.spec.replicas
        if is_candidate:
            replicas = self._candidate_replicas()
        live = service.objects.cached("Deployment", ref.deployment) if is_candidate else None
        was_gated = live is not None and traffic.is_replaced_at_once(live)
        is_exposed = was_gated or (is_candidate and traffic.is_exposed(revision.template, service.user_services()))
        if is_exposed and status.rollout_phase is Phase.ROLLING_BACK:
            # A user's Service would lead to it for as long as it drains.
            replicas = 0
        objects = desired.workload(revision, replicas, status.datastore_of(ref), is_unconfirmed)
        if phase in (*_ON_TRIAL, Phase.HELD):
            objects = await self._kept_from_clients(objects)
        elif phase is Phase.SWITCHING and is_exposed:
            objects = list(map(traffic.replaced_at_once, objects))
        for wanted in objects:
            on_create = {"replicas": max(status.replicas, 1)} if wanted["kind"] == "Deployment" else None
            await self._ensure(wanted, is_serving, on_create)

    async def _kept_from_clients(self, objects: list[Json]) -> list[Json]:
        """Takes the objects of one workload that has not been compared."""
        service, services = self._service, self._service.user_services()
        deployment = next(wanted for wanted in objects if wanted["kind"] == "Deployment")
        live = service.objects.cached("Deployment", deployment["metadata"]["name"])
        if not traffic.needs_gate(deployment["spec"]["template"], services, live):
            return objects
        try:
            return [traffic.gated(wanted, services) for wanted in objects]
        except BlockedError:
            if live and service.objects.owns(live):
                await service.objects.delete("Deployment", live)
            raise

    def _candidate_replicas(self) -> int | None:
        """The candidate must take all the load at the switch, and must have a pod to ask even if nothing serves."""
        service, status = self._service, self._service.status
        if service.spec.replicas is not None:
            return max(service.spec.replicas, 1)
        if status.serving:
            return max(service.health(status.serving.deployment).replicas, 1)
        return max(status.adopted.replicas, 1) if status.adopted else None

    async def _ensure_rollout_helpers(self, candidate: RevisionRef, phase: Phase) -> None:
        service = self._service
        revision = await self._revision(candidate)
        if phase is Phase.MIGRATING:
            for account in desired.migration_account(service.name, revision):
                await self._ensure(account)
        elif phase in _ON_TRIAL and trial_deployment(service, candidate) != candidate.deployment:
            for wanted in await self._kept_from_clients([desired.scratch(revision)]):
                await self._ensure(wanted)

    async def _revision(self, ref: RevisionRef) -> ServiceRevision:
        service = self._service
        try:
            return await service.revisions.revision(ref)
        except RevisionLostError:
            if service.status.serving and ref.revision == service.status.serving.revision:
                with contextlib.suppress(SeatrialError):
                    key = (ref.revision, await service.declared())
                    service.recovery.result(key, lambda: _recover(service, ref), max_age=10)
            raise


def trial_deployment(service: ManagedService, candidate: RevisionRef) -> str:
    """Returns the Deployment that answers for the candidate.

    A new schema cannot be tried on the datastore that serves.
    """
    serving = service.status.serving
    is_new_schema = serving and serving.deployment == candidate.deployment and serving.policy != candidate.policy
    return scratch_name(candidate.deployment) if is_new_schema else candidate.deployment


async def _recover(service: ManagedService, ref: RevisionRef) -> None:
    """If the spec happens to give the very same bytes, they are the lost copy. A held spec does not."""
    spec, status = service.spec, service.status
    sources = await read_sources(service.context.client, service.namespace, spec)
    with contextlib.suppress(RefusedError):
        await sources.download()
        datastore = status.datastore_of(ref)
        known = Inspection(migration=datastore.migration, head=datastore.migration)
        inputs = PlannerInput(service.identity, sources, None, datastore, inspection=known, adopted=status.adopted)
        planned = await asyncio.to_thread(plan_revision, inputs)
        if ref.policy and planned.data.revision.has_datastore:
            # The pods come first, and the schema in a second step.
            planned = await asyncio.to_thread(plan_revision, replace(inputs, serving=planned.data))
        for name in await service.revisions.restore(ref, planned.data):
            service.record_repair(f"Secret/{name}", "deleted or replaced", UNKNOWN_MANAGER)


def recheck(service: ManagedService) -> ServiceStatus:
    status, serving = service.status, service.status.serving
    health = service.health(serving.deployment) if serving else None
    is_quiet = status.rollout_phase not in (Phase.SWITCHING, Phase.ROLLING_BACK)
    if not (serving and health and health.ready and health.is_uniform and is_quiet):
        service.recheck.cancel()
        service.schema_recheck.cancel()
        return status
    interval = max(parse_duration(service.spec.rollout.recheck), 1)
    known, problem = serving, ""
    if known.stored_schema:
        try:
            often = min(interval, _LONGEST_BETWEEN_SCHEMA_READS)
            schema_key = (known.revision, known.stored_schema)
            stored = service.schema_recheck.result(schema_key, lambda: restore_schema(service, known), often)
            serving = serving.replace(stored_schema=stored or known.stored_schema)
        except SeatrialError as error:
            problem = f"The schema cannot be confirmed: {error}"
    with contextlib.suppress(SeatrialError):
        # After a failure it asks again sooner.
        key = (known.revision, bool(known.problem))
        max_age = min(interval, 10) if known.problem else interval
        if probed := service.recheck.result(key, lambda: _probe_serving(service, known), max_age):
            problem = problem or (probed.failure and f"The serving revision cannot be confirmed: {probed.failure}")
            serving = serving.replace(decisions=probed.fingerprint or known.decisions, problem=problem)
    return status.replace(serving=serving.replace(problem=problem or serving.problem))


async def _probe_serving(service: ManagedService, serving: RevisionRef) -> ProbeResult:
    return await (await service.revision_client(serving)).probe_all()


async def restore_schema(service: ManagedService, serving: RevisionRef, is_drift: bool = True) -> str:
    if not serving.stored_schema:
        return ""

    def repaired() -> None:
        if is_drift:
            service.record_repair(datastore_engine(service.spec.engine).SCHEMA, "rewritten", _WRITER)

    client = await service.revision_client(serving)
    if not client.pods:
        raise SeatrialError("no pod of the serving revision is ready")
    return await stored_schema.restore(client, serving.stored_schema, repaired)
