"""One reconcile of one AuthorizationService.

It repairs drift, follows the spec, takes a rollout step and writes the status once. A change of the status is then
reported as Events, log lines and metrics.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from seatrial.authz_operator import renewal, rollback, state_machine
from seatrial.authz_operator.conditions import NO_READY_PODS, ObservedState, with_conditions
from seatrial.authz_operator.errors import BlockedError, StaleError
from seatrial.authz_operator.health import DeploymentHealth
from seatrial.authz_operator.managed_service import ManagedService
from seatrial.authz_operator.migration import is_migrating
from seatrial.authz_operator.names import (
    AUTHORIZATION_SERVICES,
    FIELD_MANAGER,
    KIND,
    PODS_LABEL,
    RESOURCES,
    RETRY,
    ROLLBACK,
)
from seatrial.authz_operator.repair import Repair, recheck
from seatrial.authz_operator.status import STATUS_FORMAT, Phase, ServiceStatus
from seatrial.authz_operator.steps import take_step
from seatrial.kube.client import NO_RETRIES
from seatrial.kube.response import UnreachableError
from seatrial.model.document import Json
from seatrial.model.text import shorten

_WARNINGS = (Phase.HELD, Phase.REFUSED, Phase.FAILED, Phase.ROLLING_BACK, "Blocked")
_DRIFT_KEPT = 10
_WHILE_BLOCKED = 10


async def reconcile(service: ManagedService, data: Json) -> None:
    service.begin_reconcile(data)
    stored, repair = service.status, Repair(service)
    if stored.format > STATUS_FORMAT:
        raise BlockedError("NewerFormat", "a later release of Seatrial wrote its status; run that release")
    if service.spec.paused:
        service.stop()
        await _publish(service, data, stored, None)
        return
    service.status = await renewal.renew(service)
    await repair.run()
    repaired_for = _desired_state_key(service.status)
    annotations = data["metadata"].get("annotations", {})
    retry = annotations.get(RETRY, "")
    service.status = await rollback.follow_request(service, annotations.get(ROLLBACK, ""), retry)
    if not repair.obstacles:
        _note_restored(service)
        declared = await service.declared()
        service.status = state_machine.follow(service.status, declared, retry, is_migrating(service), service.now)
        try:
            # What is not stored yet is not acted on.
            if _desired_state_key(service.status) == repaired_for:
                service.status = await take_step(service)
        except BlockedError as obstacle:
            repair.obstacles.append(obstacle)
        if service.status.rollout is None:
            # Between two hops, or before a change that had to wait, it must not pass for up to date.
            service.status = state_machine.follow(service.status, declared, retry, False, service.now)
        service.status = recheck(service)
    elif repair.has_lost_only_non_serving and not is_migrating(service):
        service.status = state_machine.abandon(service.status, service.now)
    if repair.obstacles:
        service.requeue_after(_WHILE_BLOCKED)
    await _publish(service, data, stored, next(iter(repair.obstacles), None))
    if _desired_state_key(service.status) == repaired_for:
        await repair.prune()


def _desired_state_key(status: ServiceStatus) -> object:
    """Returns the parts of the status that decide which objects should exist."""
    rollout = status.rollout
    return status.serving and status.serving.revision, rollout and (rollout.phase, rollout.started)


def _note_restored(service: ManagedService) -> None:
    serving = service.status.serving
    if service.degraded_since and serving and service.health(serving.deployment).is_complete:
        for cause, since in service.degraded_since.items():
            service.context.metrics.restoring.labels(cause).observe(time.monotonic() - since)
        service.degraded_since.clear()


async def _publish(service: ManagedService, data: Json, stored: ServiceStatus, obstacle: BlockedError | None) -> None:
    serving, repairs = service.status.serving, list(service.drift)
    live = service.objects.cached("Service", service.name)
    has_deployment = serving and service.objects.cached("Deployment", serving.deployment)
    health = service.health(serving.deployment) if serving else DeploymentHealth()
    status = service.status.replace(
        drift=[*reversed(repairs), *service.status.drift][:_DRIFT_KEPT],
        address=live["spec"].get("clusterIP", "") if live and service.objects.owns(live) else service.status.address,
        replicas=health.replicas if has_deployment else stored.replicas,
        ready_replicas=len(health.ready),
        selector=f"{PODS_LABEL}={serving.deployment}" if serving else "",
    )
    observed = ObservedState(service.name, data["metadata"]["generation"], health, service.spec.paused, obstacle)
    status = with_conditions(status, observed, service.now)
    service.context.metrics.holding.labels(*service.key).set(status.rollout_phase is Phase.HELD)
    service.context.metrics.ready.labels(*service.key).set(status.conditions[0].status == "True")
    if status.to_json() == stored.to_json():
        return
    # The resourceVersion in `data` keeps a decision from being stored if it was made on an old spec or status.
    path = AUTHORIZATION_SERVICES.path(service.namespace, service.name, "status")
    body = {"apiVersion": AUTHORIZATION_SERVICES.api_version, "kind": KIND} | data
    body["status"] = status.to_json()
    reply = await service.context.client.request("PUT", path, body, params={"fieldManager": FIELD_MANAGER})
    if reply.status in (404, 409):
        raise StaleError
    service.context.services.remember(reply.require(f"write the status of {service.name}"))
    del service.drift[: len(repairs)]
    service.requeue_after(0)
    _count_phase_change(service, stored, status)
    for event in _events(service, stored, status, len(repairs)):
        service.context.log.note(f"{service.namespace}/{service.name}: {event.reason}: {event.message}")
        await _post_event(service, event)


class _Event(NamedTuple):
    reason: str
    message: str
    is_warning: bool = False


def _events(service: ManagedService, old: ServiceStatus, new: ServiceStatus, repairs: int) -> Iterator[_Event]:
    """`repairs` is how many of the latest entries of the drift are new."""
    for drift in new.drift[:repairs]:
        yield _Event("DriftRepaired", f"{drift.object}: {drift.change}. By {drift.by}.", True)
    match = new.condition("DecisionsMatch")
    if match and new.rollout_phase is Phase.SWITCHING and old.rollout_phase is not Phase.SWITCHING:
        yield _Event(match.reason, match.message)
    if (request := new.rollback_request) and request.refusal and request != old.rollback_request:
        yield _Event("RollbackRefused", request.refusal, True)
    was_ready, ready = old.condition("Ready"), new.condition("Ready")
    if was_ready and ready and ready.reason == NO_READY_PODS != was_ready.reason:
        yield _Event(ready.reason, ready.message, True)
    before, now = old.condition("Progressing"), new.condition("Progressing")
    if now and now.reason != NO_READY_PODS and (not before or (old.phase, before.reason) != (new.phase, now.reason)):
        yield _Event(new.phase, now.message, new.phase in _WARNINGS)
    # Decisions change with the relationships in a datastore.
    was, serves = (None, None) if service.spec.datastore else (old.serving, new.serving)
    if was and serves and was.revision == serves.revision and was.decisions != serves.decisions:
        yield _Event("DecisionsDrifted", "The serving revision now answers its requests differently.", True)
    is_drained = old.rollout_phase is Phase.DRAINING and new.rollout_phase is not Phase.DRAINING
    if is_drained and new.adopted and old.previous is None:
        yield _Event("Adopted", f"Service {service.name} no longer leads to the pods that it had. You can remove them.")


def _count_phase_change(service: ManagedService, old: ServiceStatus, new: ServiceStatus) -> None:
    metrics, before, now = service.context.metrics, old.rollout_phase, new.rollout_phase
    if now is before:
        return
    if before is Phase.SWITCHING and old.rollout and old.rollout.is_rollback and now is not Phase.ROLLING_BACK:
        metrics.rollbacks.labels(*service.key).inc()
    elif now is Phase.HELD:
        metrics.held.labels(*service.key).inc()
    elif now in (Phase.FAILED, Phase.ROLLING_BACK) and before is not Phase.ROLLING_BACK:
        metrics.failed.labels(*service.key).inc()
        if before is not Phase.MIGRATING:
            metrics.rollbacks.labels(*service.key).inc()
        if now is Phase.ROLLING_BACK:
            service.degraded_since["rollback"] = time.monotonic()


async def _post_event(service: ManagedService, event: _Event) -> None:
    """An Event only repeats the status, so one that is lost is not sent again."""
    subject = {"apiVersion": AUTHORIZATION_SERVICES.api_version, "kind": KIND} | service.identity._asdict()
    moment = f"{service.now:%Y-%m-%dT%H:%M:%SZ}"
    body = {
        "metadata": {"name": f"{service.name}.{time.time_ns():x}"},
        "involvedObject": subject,
        "type": "Warning" if event.is_warning else "Normal",
        "reason": event.reason,
        "message": shorten(event.message, 1000),
        "source": {"component": FIELD_MANAGER},
        "firstTimestamp": moment,
        "lastTimestamp": moment,
        "count": 1,
    }
    with contextlib.suppress(UnreachableError):
        path = RESOURCES["Event"].path(service.namespace)
        await service.context.client.request("POST", path, body, retries=NO_RETRIES)
