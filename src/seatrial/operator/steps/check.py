"""Checks that the next step is allowed, and stores its revision."""

import asyncio

from seatrial.model.errors import SeatrialError
from seatrial.operator import adoption, objects, sequence
from seatrial.operator.instance import Instance
from seatrial.operator.planning import Situation, plan
from seatrial.operator.sources import read_sources
from seatrial.operator.status import RevisionRef, Status


async def check(it: Instance) -> Status:
    rollout, status = sequence.rollout_of(it.status), it.status
    key = ("check", rollout.started, status.adopted is None)
    # A refusal can end with no change that the operator would see, such as that of an admission policy.
    planned = it.step.result(key, lambda: _prepare(it, status), lasts=60)
    return sequence.checked(status, *planned, it.now) if planned else status


async def _prepare(it: Instance, status: Status) -> tuple[RevisionRef, str]:
    sources = await read_sources(it.world.client, it.namespace, it.spec)
    if sources.declared != sequence.rollout_of(status).declared:
        raise SeatrialError("a source changed while it was read")
    await sources.download()
    serving = await it.copies.read(status.serving) if status.serving else None
    adopted = None if serving else status.adopted
    situation = Situation(it.identity, sources, serving, status.datastore, is_adopting=adopted is not None)
    copy, ref, migration = await asyncio.to_thread(plan, situation)
    if adopted:
        adoption.check_candidate(adopted, copy.revision)
    for wanted in objects.workload(copy.revision, 1, []):
        if wanted["kind"] == "Deployment":
            await it.keeper.try_out(wanted)
    await it.copies.store(copy)
    return ref, migration
