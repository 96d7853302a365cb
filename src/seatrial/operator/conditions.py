"""Tells the story of a status in standard conditions. Pure."""

from datetime import datetime
from typing import NamedTuple

from seatrial.operator import gate
from seatrial.operator.errors import StopError
from seatrial.operator.health import Health
from seatrial.operator.names import RETRY, short
from seatrial.operator.sequence import PAST_THE_GATE
from seatrial.operator.status import STATUS_FORMAT, Condition, Phase, Status

_DOING = {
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
_STOPPED = (Phase.HELD, Phase.REFUSED, Phase.FAILED)


class Verdict(NamedTuple):
    status: bool | None
    reason: str
    message: str


class Circumstances(NamedTuple):
    name: str
    generation: int
    health: Health
    is_paused: bool = False
    obstacle: StopError | None = None


def with_conditions(status: Status, seen: Circumstances, now: datetime) -> Status:
    verdicts = {
        "Ready": _ready(status, seen),
        "DecisionsMatch": _decisions_match(status),
        "Progressing": progressing(status, seen),
        "Degraded": _degraded(status, seen),
    }
    conditions = []
    for name, (truth, reason, message) in verdicts.items():
        text, before = "Unknown" if truth is None else str(truth), status.condition(name)
        since = before.last_transition_time if before and before.status == text else now.replace(microsecond=0)
        said = {"type": name, "status": text, "reason": reason, "message": message}
        conditions.append(Condition(**said, last_transition_time=since, observed_generation=seen.generation))
    return status.but(
        format=STATUS_FORMAT,
        observed_generation=seen.generation,
        phase="Paused" if seen.is_paused else "Blocked" if seen.obstacle else str(status.rollout_phase or "Serving"),
        serving_version=status.serving.version if status.serving else "",
        conditions=conditions,
    )


def progressing(status: Status, seen: Circumstances) -> Verdict:
    rollout = status.rollout
    if seen.is_paused:
        return Verdict(False, "Paused", "Nothing is rolled out or repaired while spec.paused is true.")
    if seen.obstacle:
        return Verdict(False, seen.obstacle.reason, str(seen.obstacle))
    if rollout is None:
        return Verdict(False, "UpToDate", "The declared revision serves.")
    candidate = rollout.candidate and f"{rollout.candidate.version} (revision {short(rollout.candidate.revision)})"
    parts = [_DOING[rollout.phase].format(candidate=candidate), rollout.message]
    if rollout.phase is Phase.HELD and status.comparison and status.comparison.digest:
        parts.append(f"Review it with `seatrial authz promote {seen.name}`.")
    if rollout.phase is Phase.FAILED:
        parts.append(f"Declare another revision, or change the annotation {RETRY}, to try again.")
    return Verdict(rollout.phase not in _STOPPED, rollout.reason or rollout.phase.value, " ".join(filter(None, parts)))


def _ready(status: Status, seen: Circumstances) -> Verdict:
    serving, health = status.serving, seen.health
    if seen.obstacle and seen.obstacle.reason == "ServiceNotOwned":
        return Verdict(False, seen.obstacle.reason, str(seen.obstacle))
    if serving is None or not serving.policy:
        return Verdict(False, "NotServing", f"No revision serves yet. {progressing(status, seen).message}")
    if not health.ready:
        return Verdict(False, "NoReadyPods", f"{serving.version} does not serve: {health.failure or health.waiting}.")
    return Verdict(True, "Serving", f"{serving.version} (revision {short(serving.revision)}) serves.")


def _decisions_match(status: Status) -> Verdict:
    rollout, comparison = status.rollout, status.comparison
    if rollout and rollout.phase is Phase.HELD and comparison:
        shown = [f"{one.source} {one.rule} {one.request[:200]}".strip() for one in comparison.differences[:3]]
        digest = [f"Digest: {comparison.digest}"] * bool(comparison.digest)
        return Verdict(False, comparison.reason, " ".join([comparison.message, *(f"{one}." for one in shown), *digest]))
    if rollout and rollout.phase in (Phase.FAILED, Phase.ROLLING_BACK):
        return Verdict(False, rollout.reason, "The candidate did not keep giving decisions that could be trusted.")
    admitted = rollout.candidate if rollout and rollout.phase in PAST_THE_GATE else None if rollout else status.serving
    if admitted is None:
        is_again = comparison and status.rollout_phase is Phase.COMPARING
        state = "is being compared again" if is_again else "has not been compared"
        return Verdict(None, "NotCompared", f"The declared revision {state}.")
    said = comparison.message if comparison else "The serving revision is the declared one."
    return Verdict(
        True, admitted.admitted, f"Accepted by spec.promote: {said}" if admitted.admitted == gate.PROMOTED else said
    )


def _degraded(status: Status, seen: Circumstances) -> Verdict:
    if seen.obstacle:
        return Verdict(True, seen.obstacle.reason, str(seen.obstacle))
    if status.rollout and status.rollout.phase in (Phase.REFUSED, Phase.FAILED, Phase.ROLLING_BACK):
        return Verdict(True, status.rollout.reason, status.rollout.message)
    if status.serving and status.serving.problem:
        return Verdict(True, "RecheckFailed", status.serving.problem)
    return Verdict(False, "AsDeclared", "Nothing has failed.")
