"""Compares the candidate with what serves, and holds it unless it matches or is promoted."""

from dataclasses import replace

from seatrial.model.errors import SeatrialError
from seatrial.operator import adoption, gate, sequence
from seatrial.operator.errors import FailedError
from seatrial.operator.instance import Instance
from seatrial.operator.recheck import restore_schema
from seatrial.operator.repair import tried_on
from seatrial.operator.status import Phase, Status
from seatrial.operator.steps.start import explained
from seatrial.operator.trials import Outcome, Trial

_ASK_AGAIN = 15


async def compare(it: Instance) -> Status:
    status, promote = it.status, it.spec.promote
    rollout, candidate = sequence.rollout_of(status), sequence.candidate_of(status)
    is_held, health = rollout.phase is Phase.HELD, it.health(tried_on(it, candidate))
    if health.failure and (status.serving or status.adopted):
        raise FailedError("CandidateFailed", f"It stopped: {await explained(it, candidate, health, health.failure)}.")
    if is_held and status.comparison and gate.admission(status.comparison, promote):
        # Held, for the generation that promotes it, would tell whoever waits that the promotion did not count.
        return sequence.enter(status, Phase.COMPARING, it.now, message="It must still differ as it did when promoted.")
    if is_held and status.comparison and gate.is_final(status.comparison, promote):
        it.step.cancel()
        return status
    is_late = it.has_passed(it.spec.rollout.start_timeout, rollout.since)
    if not health.is_complete:
        if is_late and not is_held and (status.serving or status.adopted):
            raise FailedError("CandidateFailed", f"It stopped: {health.waiting}.")
        return status
    if status.serving and not it.health(status.serving.deployment).is_uniform and not is_late:
        return status
    key = ("compare", rollout.started, promote, status.adopted and str(status.adopted.spec["selector"]))
    outcome = it.step.result(key, lambda: _run_trial(it, status), lasts=_ASK_AGAIN)
    return sequence.compared(status, *outcome, promote, it.now) if outcome else status


async def _run_trial(it: Instance, status: Status) -> Outcome:
    candidate, serving = sequence.candidate_of(status), status.serving
    side = await it.side(candidate, tried_on(it, candidate))
    has_differed = sequence.rollout_of(status).has_differed
    if serving is None:
        trial = Trial(side, candidate, None, None, has_differed)
        if status.adopted:
            return await trial.against(await adoption.baseline(it, status.adopted, side.copy))
        return await trial.alone(gate.FIRST_REVISION)
    baseline = await it.side(serving)
    trial = Trial(side, candidate, baseline.copy, serving, has_differed)
    if not sequence.changes_decisions(serving, candidate):
        return await trial.alone(gate.UNCHANGED)
    if serving.deployment != candidate.deployment:
        # A pod that drift brought in is no baseline.
        is_sound = it.health(serving.deployment).is_uniform
        return await trial.against(baseline if is_sound else replace(baseline, pods=()))
    from seatrial.operator import schemas

    if not baseline.pods:
        raise SeatrialError("no pod of the serving revision is ready")
    await restore_schema(it, serving)
    return await schemas.try_out(trial, baseline)
