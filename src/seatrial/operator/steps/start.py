"""Waits for a real decision from every pod of the candidate."""

import asyncio

from seatrial.operator import sequence
from seatrial.operator.asking import Survey
from seatrial.operator.errors import FailedError
from seatrial.operator.health import Health
from seatrial.operator.instance import Instance
from seatrial.operator.repair import tried_on
from seatrial.operator.scrubbing import Scrubber
from seatrial.operator.status import RevisionRef, Status

_TRIES = 3


async def start(it: Instance) -> Status:
    rollout = sequence.rollout_of(it.status)
    candidate = sequence.candidate_of(it.status)
    health = it.health(deployment := tried_on(it, candidate))
    reason, trouble, is_hopeless = "CandidateFailed", health.waiting, False
    if health.failure:
        trouble, is_hopeless = await explained(it, candidate, health, health.failure), True
    elif health.is_complete:
        probed = it.step.result(("probe", rollout.started, health.ready), lambda: _probe(it, candidate, deployment), 2)
        if probed and not probed.failure:
            node = (await it.copies.revision(candidate)).node
            return sequence.answered(it.status, node.migration if node else "", it.now)
        if probed is None:
            return it.status
        reason, trouble, is_hopeless = "NoDecision", probed.failure, not probed.is_silent
        if probed.is_silent:
            trouble += "; can the operator reach pods?"
    # With nothing to fall back on, giving up would only hide the pods that show what is wrong.
    has_fallback = it.status.serving or it.status.adopted
    if has_fallback and (is_hopeless or it.has_passed(it.spec.rollout.start_timeout, rollout.since)):
        unconfirmed = f", so the migration {rollout.migration} is not confirmed" if rollout.migration else ""
        raise FailedError(reason, f"It gave no decision{unconfirmed}: {trouble.rstrip('.')}.")
    return sequence.wait(it.status, f"Waiting, since {trouble.rstrip('.')}.")


async def explained(it: Instance, ref: RevisionRef, health: Health, trouble: str) -> str:
    """Its pods are about to be removed, and their logs with them."""
    if not health.log:
        return trouble
    return f"{trouble}, saying: {Scrubber((await it.copies.read(ref)).secret_values).text(health.log)}"


async def _probe(it: Instance, candidate: RevisionRef, deployment: str) -> Survey:
    side = await it.side(candidate, deployment)
    for _ in range(_TRIES):
        if not (probed := await side.probe(is_schema_written=False)).failure:
            break
        await asyncio.sleep(1)
    return probed
