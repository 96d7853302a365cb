"""Keeps asking the serving revision, since its decisions and SpiceDB's schema can change with no object changing."""

import contextlib

from seatrial.kube.durations import parse_duration
from seatrial.model.errors import SeatrialError
from seatrial.operator.asking import Survey
from seatrial.operator.instance import Instance
from seatrial.operator.status import Phase, RevisionRef, Status

_LONGEST_BETWEEN_SCHEMA_READS = 10
_WRITER = "a client with the preshared key"


def recheck(it: Instance) -> Status:
    status, serving = it.status, it.status.serving
    health = it.health(serving.deployment) if serving else None
    is_quiet = status.rollout_phase not in (Phase.SWITCHING, Phase.ROLLING_BACK)
    if not (serving and health and health.ready and health.is_uniform and is_quiet):
        it.recheck.cancel()
        it.schema_recheck.cancel()
        return status
    interval = max(parse_duration(it.spec.rollout.recheck), 1)
    known, problem = serving, ""
    if known.stored_schema:
        try:
            often = min(interval, _LONGEST_BETWEEN_SCHEMA_READS)
            stored = it.schema_recheck.result(
                (known.revision, known.stored_schema), lambda: restore_schema(it, known), often
            )
            serving = serving.but(stored_schema=stored or known.stored_schema)
        except SeatrialError as error:
            problem = f"The schema cannot be confirmed: {error}"
    with contextlib.suppress(SeatrialError):
        # A failure is worth another look soon.
        key = (known.revision, bool(known.problem))
        if survey := it.recheck.result(
            key, lambda: _survey(it, known), min(interval, 10) if known.problem else interval
        ):
            problem = problem or (survey.failure and f"The serving revision cannot be confirmed: {survey.failure}")
            serving = serving.but(decisions=survey.fingerprint or known.decisions, problem=problem)
    return status.but(serving=serving.but(problem=problem or serving.problem))


async def _survey(it: Instance, serving: RevisionRef) -> Survey:
    return await (await it.side(serving)).survey()


async def restore_schema(it: Instance, serving: RevisionRef, is_drift: bool = True) -> str:
    if not serving.stored_schema:
        return ""
    from seatrial.operator import schemas

    def repaired() -> None:
        if is_drift:
            it.repaired("SpiceDB's schema", "rewritten", _WRITER)

    side = await it.side(serving)
    if not side.pods:
        raise SeatrialError("no pod of the serving revision is ready")
    return await schemas.restore(side, serving.stored_schema, repaired)
