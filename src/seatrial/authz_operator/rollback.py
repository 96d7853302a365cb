"""Takes a service back to its last good revision on request, and keeps it there.

The request is an annotation, so that a tool which applies the spec from git neither undoes nor repeats it.
"""

from datetime import datetime

from seatrial.authz_operator import gate, migration, state_machine
from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.managed_service import ManagedService
from seatrial.authz_operator.names import RETRY
from seatrial.authz_operator.revision_store import RevisionLostError
from seatrial.authz_operator.rollback_request import refusal_of, revision_in
from seatrial.authz_operator.sources import read_sources
from seatrial.authz_operator.status import Phase, RevisionRef, RollbackRequest, RolledBack, Rollout, ServiceStatus

_DECIDING = ("version", "configuration", "policy")


async def follow_request(service: ManagedService, request: str, retry: str) -> ServiceStatus:
    """Each request is answered once, with a refusal or with a rollout of the previous revision."""
    status = service.status
    if not request or (status.rollback_request and status.rollback_request.request == request):
        return status
    refusal = await _refusal(service, request)
    status = status.replace(rollback_request=RollbackRequest(request=request, refusal=refusal))
    if refusal:
        return status
    assert status.serving
    sources = await read_sources(service.context.client, service.namespace, service.spec)
    # The spec may already declare something else, such as a revert that the gate holds.
    lasting = sources.lasting if sources.declared == status.serving.declared else ""
    left = RolledBack(left=status.serving, declared=sources.declared, lasting=lasting, retry=retry)
    return started(status, left, service.now)


def started(status: ServiceStatus, rolled_back: RolledBack, now: datetime) -> ServiceStatus:
    assert status.serving
    assert status.previous
    # Another schema needs no other pods.
    has_same_pods = status.previous.deployment == status.serving.deployment
    # Pods that stay keep the certificate that they have now.
    renewal = status.serving.renewal if has_same_pods else status.previous.renewal
    rollout = Rollout(
        phase=Phase.SWITCHING if has_same_pods else Phase.STARTING,
        since=now,
        started=now,
        declared=rolled_back.declared,
        retry=rolled_back.retry,
        candidate=status.previous.replace(admitted=gate.ROLLED_BACK, problem="", renewal=renewal),
        is_rollback=True,
    )
    return status.replace(rollout=rollout, comparison=None, rolled_back=rolled_back)


def check_allowed(status: ServiceStatus, lasting: str, candidate: RevisionRef | None = None) -> None:
    """Raises RefusedError for the revision that was left, which would pass the gate as it did before.

    Other requests or a renewed certificate do not make it another. Nor do other pod settings, if it differed from the
    good one in its version, configuration or policy.
    """
    record, serving = status.rolled_back, status.serving
    if not (record and serving) or record.left.revision == serving.revision:
        return
    if record.retry != state_machine.rollout_of(status).retry:
        return
    is_alike = candidate and _deciding(candidate) == _deciding(record.left) != _deciding(serving)
    has_its_pods = candidate and candidate.deployment == record.left.deployment != serving.deployment
    if lasting == record.lasting or is_alike or has_its_pods:
        raise RefusedError(
            gate.ROLLED_BACK,
            f"{record.left.label} was rolled back, and the spec still declares it. Revert or correct the spec, in git "
            f"if it comes from there. To roll it out as it is, change the annotation {RETRY}.",
        )


def has_left_credentials(status: ServiceStatus, ref: RevisionRef, declared: str) -> bool:
    """Tells whether the declared certificate may be the very thing that a rollback to `ref` gets away from."""
    record = status.rolled_back
    return bool(record and record.declared == declared and _deciding(record.left) == _deciding(ref))


def _deciding(ref: RevisionRef) -> list[str]:
    return [getattr(ref, part) for part in _DECIDING]


async def _refusal(service: ManagedService, request: str) -> str:
    status, serving, previous = service.status, service.status.serving, service.status.previous
    if refusal := refusal_of(status):
        return refusal
    assert serving
    assert previous
    if revision_in(request) != serving.revision:
        return f"The request is for a revision that no longer serves. {serving.label} serves now."
    try:
        target = await service.revisions.read(previous)
    except RevisionLostError:
        return f"The copy of {previous.label} is gone. Declare that revision again."
    try:
        current = await service.revisions.read(serving)
    except RevisionLostError as error:
        return str(error)
    return migration.why_not_back(status, previous, target, current)
