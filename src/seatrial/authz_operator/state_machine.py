"""The whole sequence of a rollout, as pure functions from one status to the next.

Checking -> Migrating -> Starting -> Comparing -> Switching -> Watching -> Draining -> (done)
   |            |           |          |    ^         |           |
Refused         |           |          Held-+         +-----------+-> RollingBack
                +-----------+----------+------------------------------------+-> Failed
"""

from collections.abc import Sequence
from datetime import datetime

from seatrial.authz_operator import gate
from seatrial.authz_operator.status import ComparisonStatus, Datastore, Phase, RevisionRef, Rollout, ServiceStatus
from seatrial.model.rules.authz import DECISION_FAILED

# Clients reach the candidate, or did a moment ago.
PAST_THE_GATE = (Phase.SWITCHING, Phase.WATCHING, Phase.DRAINING, Phase.ROLLING_BACK)
# Nothing more happens until someone acts.
STOPPED = (Phase.HELD, Phase.REFUSED, Phase.FAILED)


def rollout_of(status: ServiceStatus) -> Rollout:
    assert status.rollout
    return status.rollout


def candidate_of(status: ServiceStatus) -> RevisionRef:
    assert status.rollout and status.rollout.candidate
    return status.rollout.candidate


def changes_decisions(old: RevisionRef | None, new: RevisionRef) -> bool:
    return old is None or (old.deployment, old.policy) != (new.deployment, new.policy)


def confirms_migration(status: ServiceStatus) -> bool:
    """Tells whether the candidate's first decision shows which migration the datastore is at."""
    return bool(rollout_of(status).migration or not status.datastore.migration)


def follow(status: ServiceStatus, declared: str, retry: str, is_migrating: bool, now: datetime) -> ServiceStatus:
    """Returns the status after the current declaration has been applied to the rollout in progress."""
    rollout = status.rollout
    if rollout:
        is_retried = rollout.retry != retry and rollout.phase in STOPPED
        is_going_back = rollout.is_rollback and rollout.phase not in STOPPED
        if (rollout.declared == declared and not is_retried) or is_migrating or is_going_back:
            return status
        keeps_decisions = status.serving and not changes_decisions(status.previous, status.serving)
        if rollout.phase is Phase.WATCHING and keeps_decisions:
            # Requests and policy are applied a moment apart. The requests that guard it must not go first.
            status = status.replace(serving=status.previous, previous=rollout.earlier)
        elif rollout.phase in PAST_THE_GATE:
            return status
    if status.serving and status.serving.declared == declared:
        status = status.replace(rolled_back=None)
        return status.replace(rollout=None, comparison=None) if rollout else status
    started = Rollout(phase=Phase.CHECKING, since=now, started=now, declared=declared, retry=retry)
    return status.replace(rollout=started, comparison=None)


def enter(
    status: ServiceStatus, phase: Phase, now: datetime, reason: str = "", message: str = "", **changes: object
) -> ServiceStatus:
    rollout = rollout_of(status)
    since = rollout.since if rollout.phase is phase else now
    return status.replace(rollout=rollout.replace(phase=phase, since=since, reason=reason, message=message, **changes))


def wait(status: ServiceStatus, message: str) -> ServiceStatus:
    return status.replace(rollout=rollout_of(status).replace(message=message))


def inspected(status: ServiceStatus, is_moved: bool) -> ServiceStatus:
    """Makes `datastore` the state of the candidate's datastore. Revisions that use another keep that one's."""
    serving, previous = status.serving, status.previous
    known, inspection = status.datastore_of(serving), rollout_of(status).inspection
    left = known if is_moved else None
    if serving and previous and previous.datastore == serving.datastore:
        previous = previous.replace(datastore=left)
    datastore = (Datastore() if is_moved else known).as_found(inspection)
    # Another address may lead to the same database, unless the program has found that in another state.
    if inspection is None or inspection.migration in (known.migration, *known.attempted):
        datastore = datastore.replace(baseline=status.datastore.baseline or known.baseline)
    return status.replace(serving=serving and serving.replace(datastore=left), previous=previous, datastore=datastore)


def checked(status: ServiceStatus, candidate: RevisionRef, migrations: Sequence[str], now: datetime) -> ServiceStatus:
    """`migrations` are the states that the candidate's Job takes the datastore through."""
    if status.serving and status.serving.revision == candidate.revision:
        return status.replace(serving=status.serving.replace(declared=candidate.declared), rollout=None)
    if not migrations:
        return enter(status, Phase.STARTING, now, candidate=candidate)
    attempted = [*(name for name in status.datastore.attempted if name not in migrations), *migrations]
    status = status.replace(datastore=status.datastore.replace(attempted=attempted))
    return enter(status, Phase.MIGRATING, now, candidate=candidate, migration=migrations[-1])


def is_moving(status: ServiceStatus) -> bool:
    """Tells whether the candidate has another address for its datastore than the serving revision."""
    return bool(status.serving and status.serving.datastore)


def lacks_baseline(status: ServiceStatus, is_upgrade: bool) -> bool:
    """One from an earlier try stays, since that try may have changed decisions already."""
    # Only an inspection shows that what is migrated at another address is not the database that serves.
    is_another = is_moving(status) and rollout_of(status).inspection is not None
    return bool(status.serving or status.adopted) and is_upgrade and not (is_another or status.datastore.baseline)


def uses_baseline(status: ServiceStatus, is_upgrade: bool) -> bool:
    """New pods of the serving release, on the same datastore, have no part in a migration that was given up."""
    return (is_upgrade or is_moving(status)) and not rollout_of(status).is_rollback


def recorded(status: ServiceStatus, baseline: str, now: datetime) -> ServiceStatus:
    """The Job's time to start begins only now."""
    rollout = rollout_of(status).replace(since=now, message="")
    return status.replace(datastore=status.datastore.replace(baseline=baseline), rollout=rollout)


def passing(status: ServiceStatus, migrations: Sequence[str]) -> ServiceStatus:
    """Adds states that the Job has set out for, and that were not known when it started."""
    *earlier, last = status.datastore.attempted or [rollout_of(status).migration]
    attempted = [*earlier, *(name for name in migrations if name not in (*earlier, last)), last]
    return status.replace(datastore=status.datastore.replace(attempted=attempted))


def answered(status: ServiceStatus, head: str, now: datetime) -> ServiceStatus:
    """The candidate gave a real decision. After a migration, only that confirms the datastore's state."""
    if rollout_of(status).is_rollback:
        return enter(status, Phase.SWITCHING, now)
    if head and confirms_migration(status):
        status = status.replace(datastore=status.datastore.replace(migration=head, attempted=[]))
    return enter(status, Phase.COMPARING, now)


def compared(
    status: ServiceStatus, comparison: ComparisonStatus, decisions: str, promote: str | None, now: datetime
) -> ServiceStatus:
    rollout = rollout_of(status)
    status = status.replace(comparison=comparison)
    if admitted := gate.admission(comparison, promote):
        candidate = candidate_of(status).replace(admitted=admitted, decisions=decisions)
        return enter(status, Phase.SWITCHING, now, candidate=candidate)
    has_differed = rollout.has_differed or bool(comparison.counts.keys() - {DECISION_FAILED.name, *gate.CLIENT_RULES})
    return enter(status, Phase.HELD, now, comparison.reason, comparison.message, has_differed=has_differed)


def switched(
    status: ServiceStatus, stored_schema: str, restarts: int, now: datetime, is_upgrade: bool = False
) -> ServiceStatus:
    candidate, old = candidate_of(status), status.serving
    serving, earlier = candidate.replace(stored_schema=stored_schema), status.previous
    # The recorded answers have been compared now, or are those of another schema.
    if uses_baseline(status, is_upgrade) or (old and old.policy != candidate.policy):
        status = status.replace(datastore=status.datastore.replace(baseline=""))
        serving = serving.replace(datastore=serving.datastore and serving.datastore.replace(baseline=""))
    if rollout_of(status).is_rollback:
        # What was left is nothing to go back to, so its pods end at once.
        return status.replace(serving=serving, previous=None, rollout=None)
    status = status.replace(serving=serving, previous=old)
    # With nothing to go back to, there is nothing to watch for.
    can_go_back = bool(old.policy or old.deployment != candidate.deployment) if old else status.adopted is not None
    return enter(status, Phase.WATCHING, now, restarts=restarts, earlier=earlier) if can_go_back else finish(status)


def finish(status: ServiceStatus) -> ServiceStatus:
    serving, previous, earlier = status.serving, status.previous, rollout_of(status).earlier
    if serving and previous and not changes_decisions(previous, serving) and previous.service == serving.service:
        # Only the requests changed, so a rollback must go further back to undo anything.
        status = status.replace(previous=earlier)
    return status.replace(rollout=None)


def fail(status: ServiceStatus, reason: str, message: str, now: datetime) -> ServiceStatus:
    rollout = rollout_of(status)
    if rollout.migration:
        message += f" Pods are restored, the datastore never: it stays as the migration {rollout.migration} left it."
    if rollout.phase is Phase.WATCHING:
        status = status.replace(serving=status.previous, previous=rollout.earlier)
    return enter(status, Phase.ROLLING_BACK if rollout.phase in PAST_THE_GATE else Phase.FAILED, now, reason, message)


def rolled_back(status: ServiceStatus, now: datetime) -> ServiceStatus:
    rollout = rollout_of(status)
    if rollout.is_rollback:
        # "Rolled back" would read as if the request had been met.
        return enter(status, Phase.FAILED, now, rollout.reason, rollout.message)
    return enter(status, Phase.FAILED, now, "RolledBack", f"Rolled back after the switch. {rollout.message}")


def abandon(status: ServiceStatus, now: datetime) -> ServiceStatus:
    """The copy of a revision that does not serve is lost. That must not hold up every later change."""
    if status.rollout_phase in (Phase.WATCHING, Phase.DRAINING):
        return finish(status.replace(previous=None))
    if status.rollout_phase is Phase.ROLLING_BACK:
        return rolled_back(status, now)
    return fail(status, "RevisionLost", "The candidate's copy was deleted or replaced.", now)


def running(status: ServiceStatus) -> list[RevisionRef]:
    """Returns the revisions that have pods, the serving one first."""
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
