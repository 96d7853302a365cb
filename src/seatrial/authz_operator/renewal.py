"""Gives a renewed certificate to the serving pods while the change that includes it cannot be rolled out.

The revision stays the same. Its pods get a copy of its files with the new certificate, in a rolling update that takes
no pod away before its replacement is ready.
"""

from datetime import datetime

from seatrial.authz_operator import certificates, rollback, state_machine
from seatrial.authz_operator.errors import BlockedError
from seatrial.authz_operator.managed_service import ManagedService
from seatrial.authz_operator.names import renewal_name
from seatrial.authz_operator.revision import CA_BUNDLE, CERTIFICATE, PRIVATE_KEY
from seatrial.authz_operator.sources import Files, SourceRef, files_of
from seatrial.authz_operator.status import Phase, RevisionRef, ServiceStatus
from seatrial.kube.response import ApiError

_BEFORE_TRYING_AGAIN = 60


async def renew(service: ManagedService) -> ServiceStatus:
    status, rollout = service.status, service.status.rollout
    if rollout and rollout.is_rollback and rollout.candidate and rollout.phase is Phase.STARTING:
        # Its own certificate may have expired since it served.
        return status.replace(rollout=rollout.replace(candidate=await _renewed(service, rollout.candidate)))
    if status.serving and (status.serving.renewal or _is_stalled(service)):
        return status.replace(serving=await _renewed(service, status.serving))
    return status


def renewed_files(current: Files, secrets: list[Files], now: datetime) -> Files:
    """Takes the certificate that lasts longest, of those that clients of `current` accept. Else nothing changes."""
    offers = []
    for secret in secrets:
        files = current | {key: secret.get(key, b"") for key in (CERTIFICATE, PRIVATE_KEY, CA_BUNDLE)}
        if (end := certificates.valid_until(files, now)) and not certificates.why_refused(current, files):
            offers.append((end, files))
    return max(offers, key=lambda offer: offer[0])[1] if offers else current


def _is_stalled(service: ManagedService) -> bool:
    rollout = service.status.rollout
    if service.status.phase == "Blocked":
        return True
    if rollout is None or rollout.phase in (*state_machine.PAST_THE_GATE, Phase.MIGRATING):
        return False
    return rollout.phase in state_machine.STOPPED or service.has_passed(
        service.spec.rollout.start_timeout, rollout.started
    )


async def _renewed(service: ManagedService, ref: RevisionRef) -> RevisionRef:
    # The change that waits may be the one that names another Secret, or none.
    names = sorted({service.spec.tls.secret if service.spec.tls else "", ref.tls_secret} - {""})
    if not names or rollback.has_left_credentials(service.status, ref, await service.declared()):
        return ref
    service.sources += [SourceRef("Secret", name) for name in names]
    if (state := _state(service, ref, names)) == service.renewal_state:
        return ref
    try:
        current = (await service.revisions.read(ref)).files
        if CERTIFICATE in current:
            secrets = [await service.objects.fetch("Secret", name) for name in names]
            offered = [files_of(one, "Secret") for one in secrets if one]
            renewal = await service.revisions.store_renewal(ref, renewed_files(current, offered, service.now))
            if renewal != ref.renewal:
                return ref.replace(renewal=renewal)
            if any(certificates.is_not_yet_valid(files, service.now) for files in offered):
                # The issuer's clock may be ahead of ours, and no Secret changes when the time has come.
                service.requeue_after(_BEFORE_TRYING_AGAIN)
                return ref
    except (BlockedError, ApiError) as error:
        # This must not keep the repair from running.
        service.context.log.note(f"{service.namespace}/{service.name}: the certificate is not renewed: {error}")
        service.requeue_after(_BEFORE_TRYING_AGAIN)
        return ref
    service.renewal_state = state
    return ref


def _state(service: ManagedService, ref: RevisionRef, names: list[str]) -> object:
    """While this stays the same, there is nothing to read."""
    cached = [service.objects.cached("Secret", name) for name in [*names, renewal_name(service.name, ref.renewal)]]
    return ref.revision, ref.renewal, [secret and secret["metadata"]["resourceVersion"] for secret in cached]
