"""One pass over one AuthorizationService: repair, follow the spec, take a step, and write the status once."""

import time

from seatrial.model.document import Json
from seatrial.operator import sequence
from seatrial.operator.announcing import announce
from seatrial.operator.conditions import Circumstances, with_conditions
from seatrial.operator.errors import BlockedError, StaleError
from seatrial.operator.health import Health
from seatrial.operator.instance import Instance
from seatrial.operator.names import AUTHORIZATION_SERVICES, FIELD_MANAGER, PODS_LABEL, RETRY
from seatrial.operator.recheck import recheck
from seatrial.operator.repair import Repair
from seatrial.operator.status import STATUS_FORMAT, Status
from seatrial.operator.steps import take_step
from seatrial.operator.steps.migrate import is_migrating

_DRIFT_KEPT = 10
_WHILE_BLOCKED = 10


async def reconcile(it: Instance, data: Json) -> None:
    it.begin_pass(data)
    stored, repair = it.status, Repair(it)
    if stored.format > STATUS_FORMAT:
        raise BlockedError("NewerFormat", "a later release of Seatrial wrote its status; run that release")
    if it.spec.paused:
        it.stop()
        await _publish(it, data, stored, None)
        return
    await repair.run()
    repaired_for = _plan_of(it.status)
    if not repair.obstacles:
        _note_restored(it)
        retry = data["metadata"].get("annotations", {}).get(RETRY, "")
        declared = await it.declared()
        it.status = sequence.follow(it.status, declared, retry, is_migrating(it), it.now)
        try:
            # What is not stored yet is not acted on.
            if _plan_of(it.status) == repaired_for:
                it.status = await take_step(it)
        except BlockedError as obstacle:
            repair.obstacles.append(obstacle)
        if it.status.rollout is None:
            # Between two hops, or before a change that had to wait, it must not pass for up to date.
            it.status = sequence.follow(it.status, declared, retry, False, it.now)
        it.status = recheck(it)
    elif repair.has_lost_only_spares and not is_migrating(it):
        it.status = sequence.abandon(it.status, it.now)
    if repair.obstacles:
        it.look_again_in(_WHILE_BLOCKED)
    await _publish(it, data, stored, next(iter(repair.obstacles), None))
    if _plan_of(it.status) == repaired_for:
        await repair.remove_the_rest()


def _plan_of(status: Status) -> object:
    """What decides which objects there should be."""
    rollout = status.rollout
    return status.serving and status.serving.revision, rollout and (rollout.phase, rollout.started)


def _note_restored(it: Instance) -> None:
    if it.disturbed and it.status.serving and it.health(it.status.serving.deployment).is_complete:
        for cause, since in it.disturbed.items():
            it.world.metrics.restoring.labels(cause).observe(time.monotonic() - since)
        it.disturbed.clear()


async def _publish(it: Instance, data: Json, stored: Status, obstacle: BlockedError | None) -> None:
    serving, service, repairs = it.status.serving, it.keeper.cached("Service", it.name), list(it.drift)
    health = it.health(serving.deployment) if serving else Health()
    status = it.status.but(
        drift=[*reversed(repairs), *it.status.drift][:_DRIFT_KEPT],
        address=service["spec"].get("clusterIP", "") if service and it.keeper.owns(service) else it.status.address,
        replicas=health.replicas if serving and it.keeper.cached("Deployment", serving.deployment) else stored.replicas,
        ready_replicas=len(health.ready),
        selector=f"{PODS_LABEL}={serving.deployment}" if serving else "",
    )
    seen = Circumstances(it.name, data["metadata"]["generation"], health, it.spec.paused, obstacle)
    status = with_conditions(status, seen, it.now)
    it.world.metrics.holding.labels(*it.key).set(status.rollout_phase == "Held")
    it.world.metrics.ready.labels(*it.key).set(status.conditions[0].status == "True")
    if status.to_json() == stored.to_json():
        return
    # The resourceVersion in `data` keeps a decision from being stored if it was made on an old spec or status.
    path = AUTHORIZATION_SERVICES.path(it.namespace, it.name, "status")
    body = {"apiVersion": AUTHORIZATION_SERVICES.api_version, "kind": "AuthorizationService"} | data
    reply = await it.world.client.request(
        "PUT", path, body | {"status": status.to_json()}, params={"fieldManager": FIELD_MANAGER}
    )
    if reply.status in (404, 409):
        raise StaleError
    it.world.services.remember(reply.require(f"write the status of {it.name}"))
    del it.drift[: len(repairs)]
    it.look_again_in(0)
    await announce(it, stored, status, len(repairs))
