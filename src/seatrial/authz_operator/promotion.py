"""Shows what holds a change back, and records that a person accepts it."""

from dataclasses import dataclass

from seatrial.authz_operator.names import AUTHORIZATION_SERVICES, KIND
from seatrial.authz_operator.status import ComparisonStatus, Phase, RevisionRef, ServiceStatus
from seatrial.kube.client import MERGE_PATCH, Client
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import REPORT_FORMAT


@dataclass(frozen=True)
class PromotionReview:
    namespace: str
    name: str
    uid: str
    status: ServiceStatus
    # This says why the change cannot be promoted, and is empty if it can.
    refusal: str

    @property
    def comparison(self) -> ComparisonStatus | None:
        return self.status.comparison if self.status.rollout_phase is Phase.HELD else None

    @property
    def digest(self) -> str:
        return self.comparison.digest if self.comparison and not self.refusal else ""

    def lines(self) -> list[str]:
        comparison, rollout = self.comparison, self.status.rollout
        if not (comparison and rollout and rollout.candidate):
            return []
        serving, candidate = self.status.serving, rollout.candidate
        lines = [f"HELD: {comparison.message}", ""]
        lines += [f"Serving:   {serving.label if serving else 'no revision'}"]
        lines += [f"Candidate: {candidate.label}{changed_parts(serving, candidate)}"]
        for difference in [*comparison.differences, *comparison.unreached]:
            lines += [
                "",
                f"{difference.source}  {difference.request}".strip(),
                f"  {difference.rule}: {difference.message}",
            ]
        if hidden := sum(comparison.counts.values()) - len(comparison.differences):
            lines += ["", f"The status has no room for {hidden:,} more, which the digest accepts as well."]
            lines += [f"To see all, run `seatrial authz compare` against Deployment {candidate.deployment}."]
        return [*lines, "", f"Digest: {self.digest}"] if self.digest else lines

    def to_json(self, is_promoted: bool) -> Json:
        subject = {"namespace": self.namespace, "name": self.name, "promoted": is_promoted}
        refusal = {"refusal": self.refusal} if self.refusal else {}
        return {"format": REPORT_FORMAT} | subject | (self.comparison.to_json() if self.comparison else {}) | refusal


async def read_service(client: Client, name: str) -> Json:
    namespace = client.target.namespace
    reply = await client.request("GET", AUTHORIZATION_SERVICES.path(namespace, name))
    if reply.status == 404:
        raise SeatrialError(f"namespace {namespace} has no {KIND} {name}")
    return reply.require(f"read {KIND} {name}")


async def review(client: Client, name: str) -> PromotionReview:
    namespace, data = client.target.namespace, await read_service(client, name)
    status = ServiceStatus.model_validate(data.get("status", {}))
    return PromotionReview(namespace, name, data["metadata"]["uid"], status, _refusal(status, data))


async def promote(client: Client, reviewed: PromotionReview) -> None:
    """The digest names what was shown, so it accepts nothing else even if the service has changed since."""
    patch = {"metadata": {"uid": reviewed.uid}, "spec": {"promote": reviewed.digest}}
    path = AUTHORIZATION_SERVICES.path(reviewed.namespace, reviewed.name)
    reply = await client.request("PATCH", path, patch, content_type=MERGE_PATCH, idempotent=True)
    reply.require(f"promote {reviewed.name}")


def _refusal(status: ServiceStatus, data: Json) -> str:
    comparison = status.comparison
    is_promoted = comparison and comparison.digest and comparison.digest == data["spec"].get("promote")
    if status.observed_generation != data["metadata"]["generation"] and not is_promoted:
        return "The operator has not yet seen the latest spec. Is it running?"
    if status.rollout_phase is not Phase.HELD or comparison is None:
        progressing = status.condition("Progressing")
        return f"No change is held. {progressing.message if progressing else ''}".strip()
    return "" if comparison.digest else "This cannot be promoted. Correct the policy, the version or the requests."


def changed_parts(old: RevisionRef | None, new: RevisionRef) -> str:
    parts = ("version", "configuration", "policy", "requests", "credentials", "service")
    changed = [part for part in parts if old and getattr(old, part) != getattr(new, part)]
    return f", with other {', '.join(changed)}" if changed else ""
