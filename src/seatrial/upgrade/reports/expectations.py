"""What a plan leads its signers to expect: why this order, for how long, and until when the way back is easy."""

from collections.abc import Iterator

from seatrial.model.text import format_duration
from seatrial.output.pages import Bar, Timeline
from seatrial.upgrade.formats.plan import Action, ActiveCrd, Hop, Order, Outcome, Plan, Step

_ORDERS = {
    Order.OPERATOR_FIRST: "The operator goes first, and then the objects",
    Order.OBJECTS_FIRST: "The objects go first, and then the operator",
    Order.STOPPED: "The operator is stopped while the objects move",
    Order.NO_OPERATOR: "Only CRDs and objects change",
}


def why_this_order(hop: Hop) -> str:
    return f"{_ORDERS[hop.order]}, because {_reason(hop)}."


def _reason(hop: Hop) -> str:
    results = {(cell.operator, cell.objects): cell.result for cell in hop.matrix}
    is_rehearsed = hop.compatibility != "unverified"
    if hop.order is Order.NO_OPERATOR:
        return "the release has no operator"
    if hop.order is Order.OPERATOR_FIRST:
        if any(route.by_webhook for route in hop.routes):
            return "it serves the conversion webhook"
        return "the new one reconciled the old objects in the rehearsal" if is_rehearsed else "no object changes shape"
    if hop.order is Order.OBJECTS_FIRST:
        if is_rehearsed:
            return "the old operator reconciled the converted objects in the rehearsal"
        return "the operator brings a CRD that cannot hold the objects as they are"
    if not is_rehearsed:
        return "the objects change, and no rehearsal showed that an operator can read both shapes"
    if Outcome.RECONCILED in (results["new", "old"], results["old", "new"]):
        return "no order with a running operator could be used"
    return "each operator reconciled only the objects of its own release"


def numbered_steps(plan: Plan) -> list[tuple[int, Hop, Step]]:
    pairs = [(hop, step) for hop in plan.hops for step in hop.steps]
    return [(number, hop, step) for number, (hop, step) in enumerate(pairs, 1)]


def stopped_steps(plan: Plan) -> list[tuple[int, Hop, Step]]:
    """Returns the steps during which no operator runs."""
    found, is_stopped = [], False
    for number, hop, step in numbered_steps(plan):
        is_stopped = is_stopped or step.action is Action.STOP
        if is_stopped:
            found.append((number, hop, step))
        is_stopped = is_stopped and step.action is not Action.OPERATOR
    return found


def total_time(plan: Plan) -> str:
    return _estimate([step for _, _, step in numbered_steps(plan)])


def downtime(plan: Plan) -> str:
    stopped = stopped_steps(plan)
    return _estimate([step for _, _, step in stopped]) if stopped else "not at all"


def _estimate(steps: list[Step]) -> str:
    known = [step.seconds for step in steps if step.seconds is not None]
    if not known:
        return "an unknown time"
    text = f"about {format_duration(sum(known))}"
    untimed = {step.action for step in steps if step.seconds is None}
    if untimed <= {Action.STOP, Action.OPERATOR}:
        return f"{text}, plus the operator's own time to restart" if untimed else text
    return f"{text}, plus the steps that were not rehearsed"


def about_time(plan: Plan) -> Iterator[str]:
    yield f"The run should take {total_time(plan)}."
    if stopped := stopped_steps(plan):
        yield f"The operator is stopped from step {stopped[0][0]} to step {stopped[-1][0]}: for {downtime(plan)}."


def about_waves(plan: Plan) -> Iterator[str]:
    if any(step.action is Action.MOVE for _, _, step in stopped_steps(plan)):
        unless = ", unless one of your own checks fails" if plan.own_checks else ""
        yield (
            "The waves protect nothing, since the operator is stopped: every object is converted before any operator "
            f"sees one{unless}."
        )


def easy_way_back(plan: Plan) -> str:
    """The way back is easy as long as no object can be stored in a form that the old release cannot take."""
    first = next((number for number, hop, step in numbered_steps(plan) if _commits(plan, hop, step)), None)
    if first is None:
        return "Every step has an easy way back, since the old release can read the objects as they will be stored."
    after = "objects must be rewritten to go back, which `git revert` and `helm rollback` do not do"
    if first == 1:
        return f"No step has an easy way back. From step 1 on, {after}."
    return f"Step {first - 1} is the last with an easy way back. From step {first} on, {after}."


def _commits(plan: Plan, hop: Hop, step: Step) -> bool:
    kept = [route for route in hop.routes if route.old]
    if step.action is Action.MOVE:
        return any(route.reshaped or route.copies_to for route in kept)
    if step.action is Action.INSTALL:
        installed = [(one.old, one.while_moving) for one in kept if one.new and one.active_crd is not ActiveCrd.OLD]
    elif step.action is Action.FINISH:
        installed = [(one.old, one.new) for one in kept if one.new]
    else:
        return False
    return any(plan.crd(new).storage_version not in plan.crd(old).versions for old, new in installed)


def timeline(plan: Plan) -> Timeline:
    stopped, bars, start = {number for number, _, _ in stopped_steps(plan)}, [], 0
    for number, _, step in numbered_steps(plan):
        note = "not timed" if step.seconds is None else f"about {format_duration(step.seconds)}"
        bars.append(Bar(step.text, start, step.seconds or 0, note, "stopped" if number in stopped else "step"))
        start += step.seconds or 0
    return Timeline(bars)
