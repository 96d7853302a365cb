"""The Jobs that touch a datastore: one that asks which migration it is at, and one that migrates it."""

import asyncio
import contextlib
from datetime import datetime

from seatrial.authz import compare
from seatrial.authz.datastore import DatastoreService
from seatrial.authz.decisions import DecisionRequest, json_digest
from seatrial.authz_operator import adoption, desired, state_machine, traffic
from seatrial.authz_operator.comparison import CONCURRENCY
from seatrial.authz_operator.engines import datastore_engine
from seatrial.authz_operator.engines.datastore import DATASTORE_URI, is_same_datastore
from seatrial.authz_operator.errors import BlockedError, FailedError
from seatrial.authz_operator.health import JobState, job_state, owner_uids, ready_pods
from seatrial.authz_operator.managed_service import ManagedService
from seatrial.authz_operator.names import RESOURCES, job_label, short_digest
from seatrial.authz_operator.owned_objects import not_owned
from seatrial.authz_operator.planner import PlannedInspection, PlannedRevision
from seatrial.authz_operator.recorded_answers import RecordedAnswers
from seatrial.authz_operator.revision import RevisionData
from seatrial.authz_operator.status import Phase, RevisionRef, Rollout, ServiceStatus
from seatrial.kube.client import NO_RETRIES
from seatrial.kube.pod_settings import is_sidecar
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.model.text import shorten

_LOG_LINES, _LOG_SECONDS, _BETWEEN_LOGS = 200, 10, 2


async def inspect(service: ManagedService, planned: PlannedRevision, inspection: PlannedInspection) -> ServiceStatus:
    """Runs the engine's own program to learn about the datastore, before anything is planned for it."""
    rollout = state_machine.rollout_of(service.status)
    name = _job_name(service, rollout, "inspect")
    job = await _ensure_job(service, desired.inspection_job(name, inspection.template))
    pods = _pods_of(service, job)
    key = (name, ready_pods(pods))
    log = service.job_log.result(key, lambda: _read_log(service, pods), max_age=1)
    if log is not None and (found := inspection.inspector.read(log, bool(ready_pods(pods)))):
        service.job_log.cancel()
        return state_machine.enter(
            service.status, Phase.CHECKING, service.now, job="", candidate=None, inspection=found
        )
    problem = f"Job {name} has not told which migration the datastore is at"
    status = state_machine.enter(service.status, Phase.CHECKING, service.now, job=name, candidate=planned.ref)
    if not service.has_passed(service.spec.rollout.start_timeout, waiting_since(rollout, job)):
        return state_machine.wait(status, f"{problem} yet. `kubectl logs job/{name}` shows what it says.")
    if log is None:
        return service.status
    last = shorten(planned.data.redact(log.strip().rpartition("\n")[2]), 600)
    problem += f". It says: {last}" if last else f": {job_state(job, pods).detail}."
    problem = f"{problem} {inspection.inspector.advice}".strip()
    # With nothing to fall back on, it waits for a database that is installed later.
    if service.status.serving:
        without_job = state_machine.enter(status, Phase.CHECKING, service.now, job="")
        return state_machine.fail(without_job, "DatastoreUnknown", problem, service.now)
    return state_machine.wait(status, problem)


async def migrate(service: ManagedService) -> ServiceStatus:
    """Runs the revision's migration once. Only a decision of the candidate confirms that it was applied."""
    status = service.status
    rollout, candidate = state_machine.rollout_of(status), state_machine.candidate_of(status)
    name = _job_name(service, rollout, "migrate")
    if await service.objects.find("Job", name) is None:
        if rollout.job:
            raise FailedError("MigrationFailed", f"Job {name} was deleted before it ended.")
        if state_machine.lacks_baseline(status, await is_upgrade(service)):
            return _record_baseline(service)
    revision = await service.revisions.revision(candidate)
    engine = datastore_engine(revision.engine)
    job = await _ensure_job(service, desired.migration_job(name, revision, candidate.revision))
    pods = _pods_of(service, job)
    state = job_state(job, pods)
    if state.succeeded:
        return state_machine.enter(status, Phase.STARTING, service.now, job="")
    status = state_machine.enter(status, Phase.MIGRATING, service.now, message=rollout.message, job=name)
    if state.has_started:
        log = service.job_log.result((name, state.succeeded), lambda: _read_log(service, pods), _BETWEEN_LOGS)
        if log is None and state.succeeded is False:
            return status
        status = state_machine.passing(status, engine.migrations_begun(log or ""))
    if state.succeeded is False:
        message = f"Job {name} {state.detail}, and is not run again. `kubectl logs job/{name}` says why."
        message = f"{message} {engine.AFTER_FAILED_MIGRATION}".strip()
        return state_machine.fail(status, "MigrationFailed", message, service.now)
    if not state.has_started and service.has_passed(service.spec.rollout.start_timeout, waiting_since(rollout, job)):
        # Left there, it could start at any later time.
        without_job = state_machine.enter(status, Phase.MIGRATING, service.now, job="")
        message = f"Job {name} did not start: {state.detail}."
        return state_machine.fail(without_job, "MigrationFailed", message, service.now)
    waiting = f"Job {name} runs {rollout.migration}." if state.has_started else f"Job {name} waits: {state.detail}."
    return state_machine.wait(status, waiting)


def waiting_since(rollout: Rollout, job: Json) -> datetime:
    """A Job that is made late, as after a pause or with no operator running, still has its whole time to start."""
    return max(rollout.since, datetime.fromisoformat(job["metadata"]["creationTimestamp"]))


def is_migrating(service: ManagedService) -> bool:
    """A migration that has begun is seen through, whatever is declared meanwhile."""
    rollout = service.status.rollout
    if not (rollout and rollout.phase is Phase.MIGRATING):
        return False
    job = service.objects.cached("Job", _job_name(service, rollout, "migrate"))
    state = job_state(job, _pods_of(service, job)) if job else JobState()
    return state.has_started and state.succeeded is None


async def is_upgrade(service: ManagedService) -> bool:
    """Tells whether the candidate runs another release of an engine with a datastore than the pods that serve."""
    serving = service.status.serving
    new = (await service.revisions.revision(state_machine.candidate_of(service.status))).release
    old = (await service.revisions.revision(serving)).release if serving else None
    return new is not None and (old is None or (old.id, old.migration) != (new.id, new.migration))


def why_not_back(status: ServiceStatus, ref: RevisionRef, target: RevisionData, serving: RevisionData) -> str:
    """Says why the datastore forbids going back to `ref`, and what to do. It is empty if the datastore allows it."""
    if not target.revision.has_datastore:
        return ""
    datastore = status.datastore_of(status.serving)
    is_moved = ref.datastore != (status.serving.datastore if status.serving else None)
    # Two datastores can be in the same state, and the status of an earlier release records no move.
    if is_moved or not is_same_datastore(target.files[DATASTORE_URI], serving.files[DATASTORE_URI]):
        return (
            f"{ref.label} used another datastore, which lacks what clients have written since. To return to it, "
            f"declare its datastore_uri and version {ref.version}: the decisions are then compared."
        )
    return datastore_engine(target.revision.engine).why_not_back(target.revision, serving.revision, datastore)


def _record_baseline(service: ManagedService) -> ServiceStatus:
    status = service.status
    rollout = state_machine.rollout_of(status)
    # A service that is down must not block the release that mends it. That release is then held for a person.
    # A move is not kept waiting at all, since the old database may be gone for good.
    is_last_try = state_machine.is_moving(status) or service.has_timed_out(rollout.since)
    key = ("baseline", rollout.started, is_last_try)
    digest = service.step.result(key, lambda: _store_answers(service, status, is_last_try))
    return state_machine.recorded(status, digest, service.now) if digest else status


async def _store_answers(service: ManagedService, status: ServiceStatus, is_last_try: bool) -> str:
    try:
        answers = await _serving_answers(service, status)
    except BlockedError:
        raise
    except SeatrialError as error:
        if not is_last_try:
            raise SeatrialError(f"the answers from before the migration cannot be recorded, since {error}") from None
        answers = RecordedAnswers({}, is_missing=True)
    return await service.revisions.store_baseline(answers.files())


async def _serving_answers(service: ManagedService, status: ServiceStatus) -> RecordedAnswers:
    candidate = await service.revisions.read(state_machine.candidate_of(status))
    if status.serving:
        client = await service.revision_client(status.serving)
    else:
        assert status.adopted
        client = await adoption.baseline(service, status.adopted, candidate)
    if not client.pods or (status.serving and not service.health(status.serving.deployment).is_uniform):
        raise SeatrialError("no pod of the serving revision is ready")
    entries = compare.requests_of_both(client.data.entries, candidate.entries)
    requests = [entry for entry in entries if isinstance(entry, DecisionRequest)]
    serving: DatastoreService
    try:
        async with client.connect() as serving:
            mark = await serving.mark(requests[0])
            answered = await compare.ask_all(client.engine, serving, requests, CONCURRENCY)
    except SeatrialError as error:
        raise SeatrialError(client.data.redact(str(error))) from None
    answers = RecordedAnswers.of(answered, mark)
    if not answers.answers or any(answer.is_unreachable for _, answer in answered):
        raise SeatrialError("the serving revision does not answer")
    return answers


def _job_name(service: ManagedService, rollout: Rollout, purpose: str) -> str:
    """Every leader computes the same name, so none of them can start the Job twice."""
    return f"{service.name}-{purpose}-{short_digest(json_digest([rollout.declared, rollout.started.timestamp()]))}"


async def _ensure_job(service: ManagedService, wanted: Json) -> Json:
    name = wanted["metadata"]["name"]
    job = await service.objects.find("Job", name)
    job = job or await service.objects.create(traffic.gated(wanted, service.user_services()))
    if not service.objects.owns(job):
        raise not_owned("Job", name)
    return job


def _pods_of(service: ManagedService, job: Json) -> list[Json]:
    return [pod for pod in service.pods(job_label(service.name)) if job["metadata"]["uid"] in owner_uids(pod)]


async def _read_log(service: ManagedService, pods: list[Json]) -> str:
    """Returns what the engine's containers have written, as far as it can be had. Sidecars are left out."""
    parts = []
    for pod in pods:
        path = RESOURCES["Pod"].path(service.namespace, pod["metadata"]["name"], "log")
        containers = [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]
        names = [one["name"] for one in containers if not is_sidecar(one)]
        for name in (name for name in names if name.startswith(service.spec.engine)):
            params = {"container": name, "tailLines": str(_LOG_LINES)}
            with contextlib.suppress(SeatrialError, TimeoutError):
                async with asyncio.timeout(_LOG_SECONDS):
                    reply = await service.context.client.request("GET", path, params=params, retries=NO_RETRIES)
                if reply.ok:
                    parts.append(reply.content.decode(errors="replace"))
                elif "PodInitializing" not in reply.message:
                    # It says that the image cannot be pulled, or that the operator may not read logs.
                    parts.append(reply.message)
    return "\n".join(parts)
