"""How long each step should take: its time in the rehearsal, and the waits that a rehearsal leaves out."""

import math
from datetime import datetime

from seatrial.kube.durations import parse_duration
from seatrial.upgrade.execution.object_steps import wave_sizes
from seatrial.upgrade.formats.plan import Action, ActiveCrd, Hop, Order, Plan, Step
from seatrial.upgrade.formats.record import Journal

# The key is the hop, counted from 1, and the step.
StepSeconds = dict[tuple[int, str], float]


def seconds_of_steps(journal: Journal, phase: str) -> StepSeconds:
    began, ended = (
        {(one["hop"], one["step"]): datetime.fromisoformat(one["time"]) for one in journal.find(event, phase=phase)}
        for event in ("step", "done")
    )
    return {key: (end - began[key]).total_seconds() for key, end in ended.items()}


def with_seconds(plan: Plan, seconds: StepSeconds) -> Plan:
    def timed(number: int, step: Step) -> Step:
        taken = seconds.get((number, step.action))
        return step if taken is None else step.model_copy(update={"seconds": math.ceil(taken)})

    hops = [
        hop.model_copy(update={"steps": [timed(number, step) for step in hop.steps]})
        for number, hop in enumerate(plan.hops, 1)
    ]
    return plan.model_copy(update={"hops": hops})


def with_waits(plan: Plan, settle: float) -> Plan:
    """`settle` is how long the real cluster's late writes can take, in seconds."""
    assert plan.rehearsal
    hops = []
    for hop in plan.hops:
        waits = _waits(plan, hop, settle)
        steps = [
            step.model_copy(update={"seconds": step.seconds + math.ceil(waits.get(step.action, 0))})
            if step.seconds is not None
            else step
            for step in hop.steps
        ]
        hops.append(hop.model_copy(update={"steps": steps}))
    # A rollback changes each storage version back, and waits again.
    back = sum(settle for hop in plan.hops if _changes_storage(plan, hop))
    rehearsed = plan.rehearsal.model_copy(
        update={"rollback_seconds": math.ceil((plan.rehearsal.rollback_seconds or 0) + back)}
    )
    return plan.model_copy(update={"hops": hops, "rehearsal": rehearsed})


def _waits(plan: Plan, hop: Hop, settle: float) -> dict[Action, float]:
    waits = {Action.MIGRATE_FIRST: settle, Action.STORE: settle}
    # The run gives the operator time to object only where an object was reconciled before.
    soak = parse_duration(plan.waves.soak) if plan.ready else 0
    if hop.order is not Order.STOPPED:
        sizes = [wave_sizes(route.objects, plan.waves) for route in hop.routes if route.moves]
        waits[Action.MOVE] = soak * sum(map(any, zip(*sizes, strict=True)))
    waits[Action.OPERATOR] = soak
    if len(hop.steps) > 1 and hop.steps[-2].action is not Action.OPERATOR:
        waits[Action.VERIFY] = soak
    if _changes_storage(plan, hop) and any(one.moves and one.active_crd is not ActiveCrd.OLD for one in hop.routes):
        # That wait begins when the storage version changes, so the waves use up part of it.
        moving = sum(step.seconds or 0 for step in hop.steps if step.action is Action.MOVE) + waits.get(Action.MOVE, 0)
        waits[Action.FINISH] = max(settle - moving, 0)
    return waits


def _changes_storage(plan: Plan, hop: Hop) -> bool:
    routes = (route for route in hop.routes if route.old and route.new)
    return any(plan.crd(one.old).storage_version != plan.crd(one.new).storage_version for one in routes)
