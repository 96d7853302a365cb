"""Moves clients to the candidate, watches it, and then either drains the old pods or moves clients back."""

import asyncio

from seatrial.model.errors import SeatrialError
from seatrial.operator import objects, sequence
from seatrial.operator.errors import FailedError
from seatrial.operator.instance import Instance
from seatrial.operator.recheck import restore_schema
from seatrial.operator.status import Phase, RevisionRef, Status
from seatrial.operator.steps.start import explained

# A change of a Service reaches each node's proxy within about a second.
_SPREADING = 1.5
_BETWEEN_CHECKS = 3


async def switch(it: Instance) -> Status:
    status = it.status
    rollout, candidate = sequence.rollout_of(status), sequence.candidate_of(status)
    health, is_change = it.health(candidate.deployment), sequence.changes_decisions(status.serving, candidate)
    # Time may have passed since the comparison, if no operator ran.
    if is_change and not (health.ready and health.is_uniform):
        raise FailedError("CandidateFailed", f"It was not ready at the switch: {health.failure or health.waiting}.")
    wanted = objects.service(it.name, it.spec.engine, candidate.deployment, status.adopted)
    live = await it.keeper.find("Service", it.name)
    if live and status.adopted and not status.serving and not it.keeper.owns(live):
        if live["spec"].get("selector") != status.adopted.spec["selector"] or not it.spec.adopt:
            it.step.cancel()
            return sequence.enter(status, Phase.COMPARING, it.now)
        await it.keeper.take_over(wanted, live)
    else:
        await it.keeper.keep(wanted)
    stored = it.step.result(("switch", rollout.since), lambda: _take_effect(it, status.serving, candidate))
    return status if stored is None else sequence.switched(status, stored, health.restarts, it.now)


async def _take_effect(it: Instance, old: RevisionRef | None, candidate: RevisionRef) -> str:
    """Returns the digest of SpiceDB's stored schema."""
    if old is None or old.deployment != candidate.deployment:
        await asyncio.sleep(_SPREADING)
    elif old.policy != candidate.policy:
        from seatrial.operator import schemas

        return await schemas.write(await it.side(candidate))
    return old.stored_schema if old else ""


async def watch(it: Instance) -> Status:
    rollout, candidate = sequence.rollout_of(it.status), sequence.candidate_of(it.status)
    health, is_over = it.health(candidate.deployment), it.has_passed(it.spec.rollout.watch, rollout.since)
    # Pods that the old revision used as well are no better for a rollback.
    has_own_pods = not (it.status.previous and it.status.previous.deployment == candidate.deployment)
    if has_own_pods and (health.is_down or health.restarts > rollout.restarts):
        raise FailedError("CandidateFailed", f"{await explained(it, candidate, health, 'A container exited')}.")
    if health.replicas == 0 and health.is_uniform:
        return sequence.enter(it.status, Phase.DRAINING, it.now) if is_over else it.status
    # The last check begins after the time is up, so a watch that no operator attended still ends with one.
    trouble = it.step.result(("watch", rollout.since, is_over), lambda: _trouble(it, candidate), _BETWEEN_CHECKS)
    if trouble:
        raise FailedError("CandidateFailed", trouble)
    return sequence.enter(it.status, Phase.DRAINING, it.now) if is_over and trouble == "" else it.status


async def _trouble(it: Instance, candidate: RevisionRef) -> str:
    """It asks twice, since a pod may just have been evicted."""
    for pause in (2, 0):
        side = await it.side(candidate)
        survey = await side.survey()
        # SpiceDB's decisions change with its relationships.
        if not survey.failure and (side.copy.revision.node or survey.fingerprint == candidate.decisions):
            return ""
        await asyncio.sleep(pause)
    return f"After the switch, {survey.failure or 'its decisions are not those that were compared'}."


async def drain(it: Instance) -> Status:
    status = it.status
    it.step.cancel()
    is_drained = len(sequence.running(status)) < 2 and status.previous is not None
    is_drained = is_drained or it.has_passed(it.spec.rollout.drain, sequence.rollout_of(status).since)
    return sequence.finish(status) if is_drained else status


async def roll_back(it: Instance) -> Status:
    """The repair before this step has moved clients back, since the old revision is the serving one again."""
    status, serving = it.status, it.status.serving
    rollout, candidate = sequence.rollout_of(status), sequence.candidate_of(status)
    if serving and serving.stored_schema and serving.policy != candidate.policy:
        try:
            if it.step.result(("restore", rollout.since), lambda: restore_schema(it, serving, is_drift=False)) is None:
                return status
        except SeatrialError as error:
            # The recheck goes on trying, and a new revision must not be kept out meanwhile.
            said = f"{rollout.message} The old schema is not restored yet: {error}"
            return sequence.rolled_back(sequence.wait(status, said), it.now)
    return sequence.rolled_back(status, it.now) if it.has_passed(it.spec.rollout.drain, rollout.since) else status
