"""One step for each phase of a rollout. A step looks, starts what is missing, and returns the next status.

No step waits: slow work runs as a background task, which requeues the service when it ends.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from seatrial.authz_operator import (
    adoption,
    desired,
    gate,
    lockouts,
    migration,
    rollback,
    state_machine,
    stored_schema,
    traffic,
)
from seatrial.authz_operator.comparison import CandidateComparison, ComparisonResult, ProbeResult, RevisionClient
from seatrial.authz_operator.errors import BlockedError, FailedError, RefusedError
from seatrial.authz_operator.health import DeploymentHealth
from seatrial.authz_operator.managed_service import ManagedService
from seatrial.authz_operator.planner import PlannedRevision, PlannerInput, plan_revision
from seatrial.authz_operator.recorded_answers import RecordedAnswers
from seatrial.authz_operator.repair import restore_schema, trial_deployment
from seatrial.authz_operator.sources import read_sources
from seatrial.authz_operator.status import Phase, RevisionRef, ServiceStatus
from seatrial.model.errors import SeatrialError

_TRIES = 3
# A change of a Service reaches each node's proxy within about a second.
_PROXY_DELAY = 1.5
_BETWEEN_CHECKS = 3
_BEFORE_ASKING_AGAIN = 3


async def take_step(service: ManagedService) -> ServiceStatus:
    if service.status.rollout_phase not in (Phase.CHECKING, Phase.MIGRATING):
        service.job_log.cancel()
    if (step := _STEPS.get(service.status.rollout_phase)) is None:
        service.step.cancel()
        return service.status
    try:
        return await step(service)
    except RefusedError as error:
        return state_machine.enter(service.status, Phase.REFUSED, service.now, error.reason, str(error))
    except FailedError as error:
        return state_machine.fail(service.status, error.reason, str(error), service.now)
    except BlockedError:
        raise
    except SeatrialError as error:
        service.requeue_after(5)
        return state_machine.wait(service.status, f"Trying again: {error}")


async def _check(service: ManagedService) -> ServiceStatus:
    """Checks that the next revision is allowed, and stores it."""
    rollout, status = state_machine.rollout_of(service.status), service.status
    key = ("check", rollout.started, status.adopted is None, rollout.inspection)
    # A refusal can end with no change that the operator would see, such as that of an admission policy.
    planned = service.step.result(key, lambda: _prepare(service, status), max_age=60)
    if planned is None:
        return status
    if planned.inspection:
        return await migration.inspect(service, planned, planned.inspection)
    status = state_machine.inspected(status, planned.is_moved)
    return state_machine.checked(status, planned.ref, planned.migrations, service.now)


async def _prepare(service: ManagedService, status: ServiceStatus) -> PlannedRevision:
    rollout = state_machine.rollout_of(status)
    sources = await read_sources(service.context.client, service.namespace, service.spec)
    if sources.declared != rollout.declared:
        raise SeatrialError("a source changed while it was read")
    rollback.check_allowed(status, sources.lasting)
    await sources.download()
    serving = await service.revisions.read(status.serving) if status.serving else None
    is_adopting, datastore = status.adopted is not None and not serving, status.datastore_of(status.serving)
    inputs = PlannerInput(
        service.identity, sources, serving, datastore, is_adopting, rollout.inspection, status.adopted
    )
    planned = await asyncio.to_thread(plan_revision, inputs)
    rollback.check_allowed(status, sources.lasting, planned.ref)
    if planned.ref.service:
        await service.objects.dry_run(desired.service(service.name, service.spec.engine, planned.ref, status.adopted))
    for wanted in desired.workload(planned.data.revision, 1, datastore, is_unconfirmed=False):
        if wanted["kind"] == "Deployment":
            await service.objects.dry_run(wanted)
    await service.revisions.store(planned.data)
    return planned


async def _start(service: ManagedService) -> ServiceStatus:
    """Waits for a real decision from every pod of the candidate."""
    rollout = state_machine.rollout_of(service.status)
    candidate = state_machine.candidate_of(service.status)
    health = service.health(deployment := trial_deployment(service, candidate))
    reason, problem, is_fatal = "CandidateFailed", health.waiting, False
    if health.failure:
        problem, is_fatal = await _with_log(service, candidate, health, health.failure), True
    elif health.is_complete:
        key = ("probe", rollout.started, health.ready)
        probed = service.step.result(key, lambda: _probe(service, candidate, deployment), max_age=2)
        if probed and not probed.failure:
            release = (await service.revisions.revision(candidate)).release
            return state_machine.answered(service.status, release.migration if release else "", service.now)
        if probed is None:
            return service.status
        reason, problem, is_fatal = "NoDecision", probed.failure, not probed.is_unreachable
        if probed.is_unreachable:
            problem += "; can the operator reach pods?"
    # With nothing to fall back on, giving up would only hide the pods that show what is wrong.
    has_fallback = service.status.serving or service.status.adopted
    if has_fallback and (is_fatal or service.has_timed_out(rollout.since)):
        unconfirmed = f", so the migration {rollout.migration} is not confirmed" if rollout.migration else ""
        raise FailedError(reason, f"It gave no decision{unconfirmed}: {problem.rstrip('.')}.")
    return state_machine.wait(service.status, f"Waiting, since {problem.rstrip('.')}.")


async def _probe(service: ManagedService, candidate: RevisionRef, deployment: str) -> ProbeResult:
    client = await service.revision_client(candidate, deployment)
    for _ in range(_TRIES):
        if not (probed := await client.probe(is_schema_written=False)).failure:
            break
        await asyncio.sleep(1)
    return probed


async def _with_log(service: ManagedService, ref: RevisionRef, health: DeploymentHealth, problem: str) -> str:
    """Adds the engine's last output, since its pods are about to be removed, and their logs with them."""
    if not health.log:
        return problem
    return f"{problem}, saying: {(await service.revisions.read(ref)).redact(health.log)}"


async def _compare(service: ManagedService) -> ServiceStatus:
    """Compares the candidate with what serves, and holds it unless it matches or is promoted."""
    status, promote = service.status, service.spec.promote
    rollout, candidate = state_machine.rollout_of(status), state_machine.candidate_of(status)
    is_held, health = rollout.phase is Phase.HELD, service.health(trial_deployment(service, candidate))
    if health.failure and (status.serving or status.adopted):
        problem = await _with_log(service, candidate, health, health.failure)
        raise FailedError("CandidateFailed", f"It stopped: {problem}.")
    if is_held and status.comparison and gate.admission(status.comparison, promote):
        # Held, for the generation that promotes it, would tell whoever waits that the promotion did not count.
        message = "It must still differ as it did when promoted."
        return state_machine.enter(status, Phase.COMPARING, service.now, message=message)
    # Each comparison of a schema copies the datastore, so a held one has no scratch pod, and is not asked again.
    is_schema = trial_deployment(service, candidate) != candidate.deployment
    if is_held and status.comparison and (is_schema or gate.is_final(status.comparison, promote)):
        service.step.cancel()
        return status
    is_late = service.has_timed_out(rollout.since)
    if not health.is_complete:
        if is_late and not is_held and (status.serving or status.adopted):
            raise FailedError("CandidateFailed", f"It stopped: {health.waiting}.")
        return status
    if status.serving and not service.health(status.serving.deployment).is_uniform and (is_held or not is_late):
        return status
    state = _comparison_state(service, health)
    if is_held and state != service.comparison_state:
        service.step.cancel()

    def run() -> Awaitable[ComparisonResult]:
        service.comparison_state = state
        return _run_comparison(service, status)

    key = ("compare", rollout.started, promote, status.adopted and str(status.adopted.spec["selector"]))
    outcome = service.step.result(key, run, max_age=math.inf)
    return state_machine.compared(status, *outcome, promote, service.now) if outcome else status


def _comparison_state(service: ManagedService, candidate: DeploymentHealth) -> object:
    """A held change is compared again only when this changes, since time alone mends nothing."""
    if (serving := service.status.serving) is None:
        return candidate.restarts, service.status.adopted
    deployment = service.objects.cached("Deployment", serving.deployment)
    services = traffic.selecting(service.user_services(), deployment["spec"]["template"]) if deployment else []
    baseline = bool(service.health(serving.deployment).ready), serving.renewal, serving.problem, serving.decisions
    return candidate.restarts, baseline, [one["spec"] for one in services]


async def _run_comparison(service: ManagedService, status: ServiceStatus) -> ComparisonResult:
    candidate, serving = state_machine.candidate_of(status), status.serving
    client = await service.revision_client(candidate, trial_deployment(service, candidate))
    has_differed = state_machine.rollout_of(status).has_differed
    if serving is None:
        comparison = CandidateComparison(client, candidate, None, None, has_differed)
        if status.adopted:
            baseline = await adoption.baseline(service, status.adopted, client.data)
            result = await _compare_pods(service, comparison, baseline)
            return comparison.with_obstacles(result, await adoption.losses(service, status.adopted, baseline, client))
        return await comparison.alone(gate.FIRST_REVISION)
    baseline = await service.revision_client(serving)
    comparison = CandidateComparison(client, candidate, baseline.data, serving, has_differed)
    result = await _compare_with_serving(service, comparison, serving, baseline)
    # A user's Service of the same name is the one that was adopted.
    services = [one for one in service.user_services() if one["metadata"]["name"] != service.name]
    return comparison.with_obstacles(result, await lockouts.of_change(baseline, client, status.adopted, services))


async def _compare_with_serving(
    service: ManagedService, comparison: CandidateComparison, serving: RevisionRef, baseline: RevisionClient
) -> ComparisonResult:
    candidate = comparison.candidate_ref
    if not state_machine.changes_decisions(serving, candidate):
        return await _twice_if_unanswered(lambda: comparison.alone(gate.UNCHANGED))
    if serving.deployment != candidate.deployment:
        # A pod that drift brought in is no baseline.
        is_sound = service.health(serving.deployment).is_uniform
        return await _compare_pods(service, comparison, baseline if is_sound else replace(baseline, pods=()))
    if not baseline.pods:
        raise SeatrialError("no pod of the serving revision is ready")
    await restore_schema(service, serving)
    return await stored_schema.compare_on_scratch(comparison, baseline)


async def _compare_pods(
    service: ManagedService, comparison: CandidateComparison, baseline: RevisionClient
) -> ComparisonResult:
    recorded, digest = None, service.status.datastore.baseline
    if digest and state_machine.uses_baseline(service.status, await migration.is_upgrade(service)):
        files = await service.revisions.read_baseline(digest)
        recorded = RecordedAnswers.read(files) if files else RecordedAnswers({}, is_missing=True)
    return await _twice_if_unanswered(lambda: replace(comparison, recorded=recorded).against(baseline))


async def _twice_if_unanswered(run: Callable[[], Awaitable[ComparisonResult]]) -> ComparisonResult:
    """A held change is not asked again, so one lost connection must not hold it."""
    result = await run()
    if result.comparison.reason in gate.UNANSWERED and len(result.comparison.counts) <= 1:
        await asyncio.sleep(_BEFORE_ASKING_AGAIN)
        return await run()
    return result


async def _switch(service: ManagedService) -> ServiceStatus:
    """Points the Service at the candidate."""
    status = service.status
    rollout, candidate = state_machine.rollout_of(status), state_machine.candidate_of(status)
    health, is_change = service.health(candidate.deployment), state_machine.changes_decisions(status.serving, candidate)
    if _awaits_pods_without_gate(service, candidate, health):
        return state_machine.wait(status, "Starting pods that every Service may lead to.")
    # Time may have passed since the comparison, if no operator ran.
    if is_change and (health.is_gated or not (health.ready and health.is_uniform)):
        raise FailedError("CandidateFailed", f"It was not ready at the switch: {health.failure or health.waiting}.")
    wanted = desired.service(service.name, service.spec.engine, candidate, status.adopted)
    live = await service.objects.find("Service", service.name)
    if live and status.adopted and not status.serving and not service.objects.owns(live):
        if live["spec"].get("selector") != status.adopted.spec["selector"] or not service.spec.adopt:
            service.step.cancel()
            return state_machine.enter(status, Phase.COMPARING, service.now)
        await service.objects.take_over(wanted, live)
    else:
        await service.objects.ensure(wanted)
    stored = service.step.result(("switch", rollout.since), lambda: _take_effect(service, status.serving, candidate))
    if stored is None:
        return status
    return state_machine.switched(status, stored, health.restarts, service.now, await migration.is_upgrade(service))


def _awaits_pods_without_gate(service: ManagedService, candidate: RevisionRef, health: DeploymentHealth) -> bool:
    """The repair replaces the pods that were compared, if those were kept from users' Services."""
    deployment = service.objects.cached("Deployment", candidate.deployment)
    if not (deployment and traffic.is_replaced_at_once(deployment)) or health.failure:
        return False
    is_done = health.is_complete and not health.is_gated
    return not (is_done or service.has_timed_out(state_machine.rollout_of(service.status).since))


async def _take_effect(service: ManagedService, old: RevisionRef | None, candidate: RevisionRef) -> str:
    """Returns the digest of the schema in the datastore."""
    if old is None or old.deployment != candidate.deployment:
        await asyncio.sleep(_PROXY_DELAY)
    elif old.policy != candidate.policy:
        return await stored_schema.write(await service.revision_client(candidate))
    return old.stored_schema if old else ""


async def _watch(service: ManagedService) -> ServiceStatus:
    """Fails the rollout if the candidate stops, or changes its decisions, soon after the switch."""
    status = service.status
    rollout, candidate = state_machine.rollout_of(status), state_machine.candidate_of(status)
    health = service.health(candidate.deployment)
    is_over = service.has_passed(service.spec.rollout.watch, rollout.since)
    # Pods that the old revision used as well are no better for a rollback.
    has_own_pods = not (status.previous and status.previous.deployment == candidate.deployment)
    if has_own_pods and (health.is_down or health.restarts > rollout.restarts):
        raise FailedError("CandidateFailed", f"{await _with_log(service, candidate, health, 'A container exited')}.")
    if health.replicas == 0 and health.is_uniform:
        return state_machine.enter(status, Phase.DRAINING, service.now) if is_over else status
    # The last check begins after the time is up, so a watch that no operator attended still ends with one.
    key = ("watch", rollout.since, is_over)
    problem = service.step.result(key, lambda: _watch_failure(service, candidate), _BETWEEN_CHECKS)
    if problem:
        raise FailedError("CandidateFailed", problem)
    return state_machine.enter(status, Phase.DRAINING, service.now) if is_over and problem == "" else status


async def _watch_failure(service: ManagedService, candidate: RevisionRef) -> str:
    """It asks twice, since a pod may just have been evicted."""
    for pause in (2, 0):
        client = await service.revision_client(candidate)
        probed = await client.probe_all()
        # Decisions change with the relationships in a datastore.
        if not probed.failure and (client.data.revision.has_datastore or probed.fingerprint == candidate.decisions):
            return ""
        await asyncio.sleep(pause)
    return f"After the switch, {probed.failure or 'its decisions are not those that were compared'}."


async def _drain(service: ManagedService) -> ServiceStatus:
    status = service.status
    service.step.cancel()
    is_drained = len(state_machine.running(status)) < 2 and status.previous is not None
    is_drained = is_drained or service.has_passed(service.spec.rollout.drain, state_machine.rollout_of(status).since)
    return state_machine.finish(status) if is_drained else status


async def _roll_back(service: ManagedService) -> ServiceStatus:
    """The repair before this step has moved clients back, since the old revision is the serving one again."""
    status, serving = service.status, service.status.serving
    rollout, candidate = state_machine.rollout_of(status), state_machine.candidate_of(status)
    if serving and serving.stored_schema and serving.policy != candidate.policy:
        try:
            key = ("restore", rollout.since)
            if service.step.result(key, lambda: restore_schema(service, serving, is_drift=False)) is None:
                return status
        except SeatrialError as error:
            # The recheck goes on trying, and a new revision must not be kept out meanwhile.
            message = f"{rollout.message} The old schema is not restored yet: {error}"
            return state_machine.rolled_back(state_machine.wait(status, message), service.now)
    is_drained = service.has_passed(service.spec.rollout.drain, rollout.since)
    return state_machine.rolled_back(status, service.now) if is_drained else status


_STEPS: dict[Phase | None, Callable[[ManagedService], Awaitable[ServiceStatus]]] = {
    Phase.CHECKING: _check,
    Phase.REFUSED: _check,
    Phase.MIGRATING: migration.migrate,
    Phase.STARTING: _start,
    Phase.COMPARING: _compare,
    Phase.HELD: _compare,
    Phase.SWITCHING: _switch,
    Phase.WATCHING: _watch,
    Phase.DRAINING: _drain,
    Phase.ROLLING_BACK: _roll_back,
}
