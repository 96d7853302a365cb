"""Asks the operator for a rollback, and waits for what comes of it."""

from dataclasses import dataclass
from datetime import UTC, datetime

from seatrial.authz_operator.names import AUTHORIZATION_SERVICES, RETRY, ROLLBACK
from seatrial.authz_operator.promotion import changed_parts, read_service
from seatrial.authz_operator.status import Phase, ServiceStatus
from seatrial.kube.client import MERGE_PATCH, Client
from seatrial.kube.waiting import NotYet, WaitTimeoutError, wait_until
from seatrial.model.document import Json
from seatrial.model.findings import REPORT_FORMAT

STAYS = (
    "It stays there while the spec declares the revision that you left. Now revert or correct the spec, in git if it "
    f"comes from there. To roll that revision out again as it is, change the annotation {RETRY}."
)
_BUSY = (Phase.MIGRATING, Phase.SWITCHING, Phase.ROLLING_BACK)


@dataclass(frozen=True)
class RollbackReview:
    namespace: str
    name: str
    uid: str
    status: ServiceStatus
    # This says why it does not go back, and is empty if it does.
    refusal: str

    def lines(self) -> list[str]:
        serving, previous = self.status.serving, self.status.previous
        if self.refusal or not (serving and previous):
            return []
        return [f"Serving: {serving.label}", f"Back to: {previous.label}{changed_parts(serving, previous)}"]

    def to_json(self, is_done: bool) -> Json:
        refs = {"from": self.status.serving, "to": self.status.previous}
        shown = {key: {"version": ref.version, "revision": ref.revision} for key, ref in refs.items() if ref}
        subject = {"format": REPORT_FORMAT, "namespace": self.namespace, "name": self.name, "rolledBack": is_done}
        return subject | shown | ({"refusal": self.refusal} if self.refusal else {})


def refusal_of(status: ServiceStatus) -> str:
    """Says why there is no rollback now, as far as the status tells. Only the operator knows the datastore's answer."""
    rollout = status.rollout
    if rollout and rollout.is_rollback and rollout.phase is not Phase.FAILED:
        return "A rollback is under way already."
    if status.rollout_phase in _BUSY:
        return f"The phase is {status.rollout_phase}, which cannot be interrupted. Try again when it has ended."
    # A revision with no policy is only the first step of an engine with a datastore.
    if status.serving and status.serving.policy and status.previous and not status.previous.policy:
        return (
            "No earlier revision has a schema: the operator keeps no copy of one that it found in the datastore. To "
            "return to that one, put it in spec.policy, from your own files or a backup. If that change is held, "
            "accept it with `seatrial authz promote`."
        )
    if not (status.serving and status.previous and status.previous.policy):
        return "No earlier revision is kept. Declare the revision that you want."
    return ""


def revision_in(request: str) -> str:
    """A request is the revision to leave, and the time, so that the same one can be left again later."""
    return request.partition(" ")[0]


async def review(client: Client, name: str) -> RollbackReview:
    data = await read_service(client, name)
    status = ServiceStatus.model_validate(data.get("status", {}))
    paused = (
        "spec.paused is true, so the operator changes nothing. Remove it first." if data["spec"].get("paused") else ""
    )
    return RollbackReview(client.target.namespace, name, data["metadata"]["uid"], status, paused or refusal_of(status))


async def roll_back(client: Client, reviewed: RollbackReview, timeout: float) -> str:
    """Returns why clients do not reach the previous revision, or nothing once they do."""
    serving, previous = reviewed.status.serving, reviewed.status.previous
    assert serving
    assert previous
    request = f"{serving.revision} {datetime.now(UTC).isoformat()}"
    patch = {"metadata": {"uid": reviewed.uid, "annotations": {ROLLBACK: request}}}
    path = AUTHORIZATION_SERVICES.path(reviewed.namespace, reviewed.name)
    reply = await client.request("PATCH", path, patch, content_type=MERGE_PATCH, idempotent=True)
    reply.require(f"roll back {reviewed.name}")
    problem = ""

    async def has_ended() -> bool | NotYet:
        nonlocal problem
        status = ServiceStatus.model_validate((await read_service(client, reviewed.name)).get("status", {}))
        answer, rollout, progressing = status.rollback_request, status.rollout, status.condition("Progressing")
        if not (answer and answer.request == request):
            return NotYet("The operator has not seen the request. Is it running, with the CRD of its own release?")
        message = progressing.message if progressing else ""
        if answer.refusal or not (status.serving and status.serving.revision == previous.revision):
            problem = answer.refusal or message
            is_running = rollout and rollout.is_rollback and rollout.phase is not Phase.FAILED
            return NotYet(message) if is_running and not answer.refusal else True
        problem = ""
        return True

    try:
        await wait_until(has_ended, "the rollback", timeout)
    except WaitTimeoutError as error:
        return f"It has not gone back after {timeout:g} s, and the request stands. {error.reason}"
    return problem
