"""Looks for the Service of each admission and conversion webhook that a release ships."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from seatrial.kube.client import Client
from seatrial.kube.resources import Resource
from seatrial.model.document import Document, Json, Location, ObjectRef, as_dict, metadata_of
from seatrial.model.findings import Finding, Severity
from seatrial.model.paths import FieldPath, value_at
from seatrial.model.rules.releases import WEBHOOK_UNREACHABLE
from seatrial.rehearsal.observer import Observer, ReleaseContents, RunContext
from seatrial.rehearsal.reviews.contents import after_upgrade, before_upgrade, mappings, of_kind

_SERVICES = Resource("", "v1", "services")
_CONFIGURATIONS = ("admissionregistration.k8s.io", "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")
_CONVERSION: FieldPath = ("spec", "conversion", "webhook", "clientConfig", "service")
# A Service is known by its namespace and its name.
Services = dict[tuple[str, str], Json]


@dataclass(frozen=True)
class _Call:
    service: tuple[str, str]
    port: object
    location: Location
    # It is the webhook of this CRD, or else one of this configuration.
    crd: str | None = None
    configuration: ObjectRef | None = None
    # The server lets a request through if the webhook does not answer.
    is_optional: bool = False

    @classmethod
    def to(cls, service: Json, location: Location) -> "_Call":
        return cls((str(service.get("namespace")), str(service.get("name"))), service.get("port") or 443, location)

    def reaches(self, services: Services) -> bool:
        spec = as_dict(services.get(self.service, {}).get("spec"))
        ports = [port.get("port") for port in mappings(spec.get("ports"))]
        return spec.get("type") == "ExternalName" or self.port in ports


class WebhookReview(Observer):
    async def all_upgraded(self, run: RunContext) -> Iterable[Finding]:
        before, after = _services(before_upgrade(run)), _services(after_upgrade(run))
        findings = []
        for release in (one for one in run.releases if one.is_rendered):
            # Something outside the release served these, such as an operator that makes its own Service.
            outside = {(call.service, call.port) for call in _calls(release.old) if not call.reaches(before)}
            for call in _calls(release.new):
                if call.reaches(after):
                    continue
                is_old = (call.service, call.port) in outside
                # What the cluster has now says nothing about a Service that the upgrade changes or removes.
                is_own = call.service in before or call.service in after
                live = {} if is_own else await _live_service(run, call)
                if call.reaches(live or {}) or (is_old and (live is None or is_own)):
                    continue
                is_certain = bool(run.scenario.state.cluster) and live is not None and not is_old
                findings.append(_finding(call, before, after | (live or {}), live is not None, is_certain))
        return findings


def _services(documents: list[Document]) -> Services:
    found = (document.data for document in of_kind(documents, "", "Service"))
    return {(str(metadata_of(data).get("namespace")), str(metadata_of(data).get("name"))): data for data in found}


def _calls(contents: ReleaseContents) -> Iterator[_Call]:
    for crd in contents.crds.values():
        if crd.has_webhook and (service := as_dict(value_at(crd.data, _CONVERSION))):
            yield replace(_Call.to(service, crd.origin.locate(_CONVERSION)), crd=crd.name)
    for document in of_kind(contents.manifests, *_CONFIGURATIONS):
        webhooks = mappings(document.data.get("webhooks"))
        # Of several webhooks with one Service, the first is reported.
        for webhook in sorted(webhooks, key=lambda one: one.get("failurePolicy") == "Ignore"):
            if service := as_dict(value_at(webhook, ("clientConfig", "service"))):
                is_optional = webhook.get("failurePolicy") == "Ignore"
                call = _Call.to(service, document.origin.start)
                yield replace(call, configuration=ObjectRef.of(document.data), is_optional=is_optional)


async def _live_service(run: RunContext, call: _Call) -> Services | None:
    """None means that there is no cluster to ask, or that it does not say."""
    if run.scenario.state.cluster is None:
        return None
    async with Client(run.scenario.state.cluster) as client:
        reply = await client.request("GET", _SERVICES.path(*call.service))
    if reply.ok:
        return {call.service: reply.body}
    return {} if reply.status == 404 else None


def _finding(call: _Call, before: Services, after: Services, is_known: bool, is_certain: bool) -> Finding:
    name, fix = "/".join(call.service), ""
    if call.service in after:
        cause = f"port {call.port} of the Service {name}, which has no such port"
    elif call.service in before:
        cause = f"the Service {name}, which the upgrade removes"
    elif is_known:
        cause = f"the Service {name}, which neither the release nor the cluster has"
    else:
        cause = f"the Service {name}, which the release does not have"
        fix = "Make sure that the cluster has that Service. With cluster: as OLD, Seatrial looks for it."
    elsewhere = [namespace for namespace, other in after if other == call.service[1]]
    if elsewhere and call.service not in after:
        cause += f" (there is one in the namespace {elsewhere[0]})"
        fix = (
            "Set the value that names the webhook's namespace. "
            f"If your release is in {call.service[0]}, say so with --release {call.service[0]}/NAME."
        )
    if call.crd:
        message = f"Its conversion webhook calls {cause}. Each read or write that needs a conversion then fails."
    else:
        effect = "passes unchecked" if call.is_optional else "fails"
        message = f"Its webhook calls {cause}. Each request that it matches then {effect}."
    return WEBHOOK_UNREACHABLE.finding(
        message,
        fix=fix,
        severity=Severity.ERROR if is_certain and not call.is_optional else Severity.WARNING,
        crd=call.crd,
        object=call.configuration,
        location=call.location,
        variant=f"{name}:{call.port}",
    )
