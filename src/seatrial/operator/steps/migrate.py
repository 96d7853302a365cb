"""Runs a revision's migration, once. Whether it was applied is for the candidate to show."""

from seatrial.authz.decisions import digest
from seatrial.operator import objects, sequence
from seatrial.operator.engines.spicedb import job_label
from seatrial.operator.errors import FailedError
from seatrial.operator.health import JobState, job_state
from seatrial.operator.instance import Instance
from seatrial.operator.keeper import not_owned
from seatrial.operator.names import short
from seatrial.operator.status import Phase, Rollout, Status


def job_name(it: Instance, rollout: Rollout) -> str:
    """The same for every leader, so that none of them can start it twice."""
    return f"{it.name}-migrate-{short(digest([rollout.declared, rollout.started.timestamp()]))}"


def is_migrating(it: Instance) -> bool:
    """A migration that has begun is seen through, whatever is declared meanwhile."""
    rollout = it.status.rollout
    job = rollout and rollout.phase is Phase.MIGRATING and it.keeper.cached("Job", job_name(it, rollout))
    state = job_state(job, it.pods(job_label(it.name))) if job else JobState()
    return state.has_started and state.succeeded is None


async def migrate(it: Instance) -> Status:
    rollout = sequence.rollout_of(it.status)
    assert rollout.candidate
    name = job_name(it, rollout)
    if (job := await it.keeper.find("Job", name)) is None:
        if rollout.job:
            raise FailedError("MigrationFailed", f"Job {name} was deleted before it ended.")
        revision = await it.copies.revision(rollout.candidate)
        job = await it.keeper.create(objects.migration_job(name, revision, rollout.candidate.revision))
    if not it.keeper.owns(job):
        raise not_owned("Job", name)
    state = job_state(job, it.pods(job_label(it.name)))
    if state.succeeded:
        return sequence.enter(it.status, Phase.STARTING, it.now, job="")
    if state.succeeded is False:
        said = f"Job {name} {state.detail}, and is not run again. `kubectl logs job/{name}` says why."
        return sequence.fail(
            sequence.enter(it.status, Phase.MIGRATING, it.now, job=name), "MigrationFailed", said, it.now
        )
    if not state.has_started and it.has_passed(it.spec.rollout.start_timeout, rollout.since):
        # Left there, it could start at any later time.
        without_job = sequence.enter(it.status, Phase.MIGRATING, it.now, job="")
        return sequence.fail(without_job, "MigrationFailed", f"Job {name} did not start: {state.detail}.", it.now)
    waiting = f"Job {name} runs {rollout.migration}." if state.has_started else f"Job {name} waits: {state.detail}."
    return sequence.enter(it.status, Phase.MIGRATING, it.now, message=waiting, job=name)
