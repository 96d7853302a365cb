"""Derives the standard conditions from a status, without I/O."""

from datetime import datetime
from typing import NamedTuple

from seatrial.authz_operator import gate
from seatrial.authz_operator.errors import RolloutError
from seatrial.authz_operator.health import DeploymentHealth
from seatrial.authz_operator.names import RETRY
from seatrial.authz_operator.state_machine import PAST_THE_GATE, STOPPED
from seatrial.authz_operator.status import STATUS_FORMAT, Condition, Phase, ServiceStatus

NO_READY_PODS = "NoReadyPods"
_PHASE_MESSAGES = {
    Phase.CHECKING: "Checking that the change is allowed.",
    Phase.MIGRATING: "Migrating the datastore for {candidate}.",
    Phase.STARTING: "Starting {candidate}, with no client traffic.",
    Phase.COMPARING: "Comparing the decisions of {candidate}.",
    Phase.SWITCHING: "Switching clients to {candidate}.",
    Phase.WATCHING: "Watching {candidate}, which now serves.",
    Phase.DRAINING: "Draining the pods that {candidate} has replaced.",
    Phase.HELD: "Holding {candidate}.",
    Phase.ROLLING_BACK: "Rolling back {candidate}.",
    Phase.REFUSED: "The change is refused.",
    Phase.FAILED: "The rollout of {candidate} failed.",
}


class _ConditionValue(NamedTuple):
    status: bool | None
    reason: str
    message: str


class ObservedState(NamedTuple):
    name: str
    generation: int
    health: DeploymentHealth
    is_paused: bool = False
    obstacle: RolloutError | None = None


def with_conditions(status: ServiceStatus, observed: ObservedState, now: datetime) -> ServiceStatus:
    values = {
        "Ready": _ready(status, observed),
        "DecisionsMatch": _decisions_match(status),
        "Progressing": _progressing(status, observed),
        "Degraded": _degraded(status, observed),
    }
    conditions = []
    for name, (is_true, reason, message) in values.items():
        text, before = "Unknown" if is_true is None else str(is_true), status.condition(name)
        since = before.last_transition_time if before and before.status == text else now.replace(microsecond=0)
        fields = {"type": name, "status": text, "reason": reason, "message": message}
        conditions.append(Condition(**fields, last_transition_time=since, observed_generation=observed.generation))
    return status.replace(
        format=STATUS_FORMAT,
        observed_generation=observed.generation,
        phase=_phase(status, observed),
        serving_version=status.serving.version if status.serving else "",
        conditions=conditions,
    )


def _phase(status: ServiceStatus, observed: ObservedState) -> str:
    if observed.is_paused:
        return "Paused"
    return "Blocked" if observed.obstacle else str(status.rollout_phase or "Serving")


def _progressing(status: ServiceStatus, observed: ObservedState) -> _ConditionValue:
    rollout = status.rollout
    if observed.is_paused:
        return _ConditionValue(False, "Paused", "Nothing is rolled out or repaired while spec.paused is true.")
    if observed.obstacle:
        return _ConditionValue(False, observed.obstacle.reason, str(observed.obstacle))
    if rollout is None:
        if outage := _outage(status, observed):
            return _ConditionValue(False, NO_READY_PODS, outage)
        return _ConditionValue(False, "UpToDate", "The declared revision serves.")
    candidate = rollout.candidate and rollout.candidate.label
    parts = [_PHASE_MESSAGES[rollout.phase].format(candidate=candidate), rollout.message]
    if rollout.is_rollback:
        parts.insert(0, "A rollback was requested.")
    if rollout.phase is Phase.HELD and status.comparison and status.comparison.digest:
        parts.append(f"Review it with `seatrial authz promote {observed.name}`.")
    if rollout.phase is Phase.HELD and rollout.reason in gate.UNANSWERED:
        parts.append(f"Change the annotation {RETRY} to compare again.")
    if rollout.phase is Phase.FAILED and rollout.is_rollback:
        parts.append(
            f"Remove the cause, and run `seatrial authz rollback {observed.name}` again. To stay on the serving "
            f"revision, change the annotation {RETRY}."
        )
    elif rollout.phase is Phase.FAILED:
        parts.append(f"Declare another revision, or change the annotation {RETRY}, to try again.")
    message = " ".join(filter(None, parts))
    return _ConditionValue(rollout.phase not in STOPPED, rollout.reason or rollout.phase.value, message)


def _ready(status: ServiceStatus, observed: ObservedState) -> _ConditionValue:
    serving = status.serving
    if observed.obstacle and observed.obstacle.reason == "ServiceNotOwned":
        return _ConditionValue(False, observed.obstacle.reason, str(observed.obstacle))
    if serving is None:
        return _ConditionValue(False, "NotServing", f"No revision serves yet. {_progressing(status, observed).message}")
    if not (serving.policy or status.adopted):
        message = f"The declared schema is not written yet. {_progressing(status, observed).message}"
        return _ConditionValue(False, "NotServing", message)
    if outage := _outage(status, observed):
        return _ConditionValue(False, NO_READY_PODS, outage)
    schema = "" if serving.policy else ", with the schema that the datastore had at the adoption"
    return _ConditionValue(True, "Serving", f"{serving.label} serves{schema}.")


def _outage(status: ServiceStatus, observed: ObservedState) -> str:
    """Says why no pod of the serving revision is ready, and is empty if one is."""
    if status.serving is None or observed.health.ready:
        return ""
    return f"{status.serving.version} does not serve: {observed.health.failure or observed.health.waiting}."


def _decisions_match(status: ServiceStatus) -> _ConditionValue:
    rollout, comparison = status.rollout, status.comparison
    if rollout and rollout.phase is Phase.HELD and comparison:
        shown = [f"{one.source} {one.rule} {one.request[:200]}".strip() for one in comparison.differences[:3]]
        digest = [f"Digest: {comparison.digest}"] if comparison.digest else []
        message = " ".join([comparison.message, *(f"{one}." for one in shown), *digest])
        return _ConditionValue(False, comparison.reason, message)
    if rollout and rollout.phase in (Phase.FAILED, Phase.ROLLING_BACK):
        message = "The candidate did not keep giving decisions that could be trusted."
        return _ConditionValue(False, rollout.reason, message)
    admitted = status.serving
    if rollout:
        admitted = rollout.candidate if rollout.phase in PAST_THE_GATE else None
    if admitted is None:
        is_again = comparison and status.rollout_phase is Phase.COMPARING
        state = "is being compared again" if is_again else "has not been compared"
        return _ConditionValue(None, "NotCompared", f"The declared revision {state}.")
    message = comparison.message if comparison else "The serving revision is the declared one."
    if rollout and rollout.is_rollback:
        message = "A rollback is not compared."
    if admitted.admitted == gate.PROMOTED:
        message = f"Accepted by spec.promote: {message}"
    return _ConditionValue(True, admitted.admitted, message)


def _degraded(status: ServiceStatus, observed: ObservedState) -> _ConditionValue:
    if observed.obstacle:
        return _ConditionValue(True, observed.obstacle.reason, str(observed.obstacle))
    if status.rollout and status.rollout.phase in (Phase.REFUSED, Phase.FAILED, Phase.ROLLING_BACK):
        return _ConditionValue(True, status.rollout.reason, status.rollout.message)
    if observed.health.replicas and (outage := _outage(status, observed)):
        return _ConditionValue(True, NO_READY_PODS, outage)
    if status.serving and status.serving.problem:
        return _ConditionValue(True, "RecheckFailed", status.serving.problem)
    return _ConditionValue(False, "AsDeclared", "Nothing has failed.")
