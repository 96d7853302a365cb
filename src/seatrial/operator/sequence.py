"""The whole sequence of a rollout, as pure functions from one status to the next.

Checking -> Migrating -> Starting -> Comparing -> Switching -> Watching -> Draining -> (done)
   |            |           |          |    ^         |           |
Refused         |           |          Held-+         +-----------+-> RollingBack
                +-----------+----------+------------------------------------+-> Failed
"""

from datetime import datetime

from seatrial.operator import gate
from seatrial.operator.status import Comparison, Datastore, Phase, RevisionRef, Rollout, Status

# Clients reach the candidate, or did a moment ago.
PAST_THE_GATE = (Phase.SWITCHING, Phase.WATCHING, Phase.DRAINING, Phase.ROLLING_BACK)


def rollout_of(status: Status) -> Rollout:
    assert status.rollout
    return status.rollout


def candidate_of(status: Status) -> RevisionRef:
    assert status.rollout and status.rollout.candidate
    return status.rollout.candidate


def changes_decisions(old: RevisionRef | None, new: RevisionRef) -> bool:
    return old is None or (old.deployment, old.policy) != (new.deployment, new.policy)


def follow(status: Status, declared: str, retry: str, is_migrating: bool, now: datetime) -> Status:
    """What the current declaration means for the rollout in progress."""
    rollout = status.rollout
    if rollout:
        is_retried = rollout.retry != retry and rollout.phase in (Phase.FAILED, Phase.HELD, Phase.REFUSED)
        if (rollout.declared == declared and not is_retried) or is_migrating:
            return status
        if (
            rollout.phase is Phase.WATCHING
            and status.serving
            and not changes_decisions(status.previous, status.serving)
        ):
            # Requests and policy are applied a moment apart. The requests that guard it must not go first.
            status = status.but(serving=status.previous, previous=None)
        elif rollout.phase in PAST_THE_GATE:
            return status
    if status.serving and status.serving.declared == declared:
        return status.but(rollout=None, comparison=None) if rollout else status
    started = Rollout(phase=Phase.CHECKING, since=now, started=now, declared=declared, retry=retry)
    return status.but(rollout=started, comparison=None)


def enter(
    status: Status, phase: Phase, now: datetime, reason: str = "", message: str = "", **changes: object
) -> Status:
    rollout = rollout_of(status)
    since = rollout.since if rollout.phase is phase else now
    return status.but(rollout=rollout.but(phase=phase, since=since, reason=reason, message=message, **changes))


def wait(status: Status, message: str) -> Status:
    return status.but(rollout=rollout_of(status).but(message=message))


def checked(status: Status, candidate: RevisionRef, migration: str, now: datetime) -> Status:
    if status.serving and status.serving.revision == candidate.revision:
        return status.but(serving=status.serving.but(declared=candidate.declared), rollout=None)
    if not migration:
        return enter(status, Phase.STARTING, now, candidate=candidate)
    attempted = [*(name for name in status.datastore.attempted if name != migration), migration]
    status = status.but(datastore=status.datastore.but(attempted=attempted))
    return enter(status, Phase.MIGRATING, now, candidate=candidate, migration=migration)


def answered(status: Status, head: str, now: datetime) -> Status:
    """The candidate gave a real decision. After a migration, only that confirms the datastore's state."""
    if head and (rollout_of(status).migration or not status.datastore.migration):
        status = status.but(datastore=Datastore(migration=head))
    return enter(status, Phase.COMPARING, now)


def compared(status: Status, comparison: Comparison, decisions: str, promote: str | None, now: datetime) -> Status:
    rollout = rollout_of(status)
    status = status.but(comparison=comparison)
    if admitted := gate.admission(comparison, promote):
        candidate = candidate_of(status).but(admitted=admitted, decisions=decisions)
        return enter(status, Phase.SWITCHING, now, candidate=candidate)
    has_differed = rollout.has_differed or bool(comparison.counts.keys() - {"decision-failed"})
    return enter(status, Phase.HELD, now, comparison.reason, comparison.message, has_differed=has_differed)


def switched(status: Status, stored_schema: str, restarts: int, now: datetime) -> Status:
    candidate, old = candidate_of(status), status.serving
    status = status.but(serving=candidate.but(stored_schema=stored_schema), previous=old)
    # With nothing to go back to, there is nothing to watch for.
    can_go_back = bool(old.policy or old.deployment != candidate.deployment) if old else status.adopted is not None
    return enter(status, Phase.WATCHING, now, restarts=restarts) if can_go_back else finish(status)


def finish(status: Status) -> Status:
    return status.but(rollout=None)


def fail(status: Status, reason: str, message: str, now: datetime) -> Status:
    rollout = rollout_of(status)
    if rollout.migration:
        message += f" Pods are restored, the datastore never: it stays as the migration {rollout.migration} left it."
    if rollout.phase is Phase.WATCHING:
        status = status.but(serving=status.previous, previous=None)
    return enter(status, Phase.ROLLING_BACK if rollout.phase in PAST_THE_GATE else Phase.FAILED, now, reason, message)


def rolled_back(status: Status, now: datetime) -> Status:
    rollout = rollout_of(status)
    return enter(status, Phase.FAILED, now, "RolledBack", f"Rolled back after the switch. {rollout.message}")


def abandon(status: Status, now: datetime) -> Status:
    """The copy of a revision that does not serve is lost. That must not hold up every later change."""
    if status.rollout_phase in (Phase.WATCHING, Phase.DRAINING):
        return finish(status.but(previous=None))
    if status.rollout_phase is Phase.ROLLING_BACK:
        return rolled_back(status, now)
    return fail(status, "RevisionLost", "The candidate's copy was deleted or replaced.", now)


def running(status: Status) -> list[RevisionRef]:
    """The revisions that have pods, the serving one first."""
    phase, candidate = status.rollout_phase, status.rollout.candidate if status.rollout else None
    refs = [status.serving]
    if phase in (Phase.WATCHING, Phase.DRAINING):
        refs.append(status.previous)
    elif phase in (Phase.STARTING, Phase.COMPARING, Phase.HELD, Phase.SWITCHING, Phase.ROLLING_BACK):
        refs.append(candidate)
    distinct: dict[str, RevisionRef] = {}
    for ref in filter(None, refs):
        distinct.setdefault(ref.deployment, ref)
    return list(distinct.values())
