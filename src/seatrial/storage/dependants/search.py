"""Looks for the dependants of old versions in admission, Helm releases, owner references and the server's metrics.

The metrics tell versions apart, but not clients.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from seatrial.conversion.rules import ObjectType
from seatrial.kube.admission import AdmissionHook, read_admission
from seatrial.kube.client import Client
from seatrial.kube.resources import Resource
from seatrial.model.progress import Progress
from seatrial.model.rules import storage
from seatrial.model.text import join_names, pluralize
from seatrial.rewrite.late_writes import pause
from seatrial.storage.dependants.field_managers import ManagerCounts, manager_findings
from seatrial.storage.dependants.results import OldVersion, SearchResults
from seatrial.storage.dependants.stranded import Referrer, StrandedSearch

_SAMPLE = re.compile(rb"^apiserver_(request_total|longrunning_requests|longrunning_gauge)\{(.*)\} (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_STARTED = re.compile(rb"^process_start_time_seconds (\S+)$", re.MULTILINE)
_WHAT = "requests and watches"
# Behind a load balancer, a new connection may reach another server. This many tries are made to get the same one.
_ATTEMPTS = 3


async def find_dependants(
    client: Client,
    leaving: Sequence[OldVersion],
    managers_by_crd: Mapping[str, ManagerCounts],
    results: SearchResults,
    *,
    namespace: str | None,
    observe: float,
    progress: Progress,
) -> None:
    if not leaving:
        return
    before = len(results.findings)
    for one in leaving:
        results.findings += manager_findings(one, managers_by_crd[one.crd.name])
    await find_in_admission(client, leaving, results)
    await find_in_releases_and_references(client, leaving, results, namespace, progress)
    await find_in_metrics(client, leaving, results, observe, progress)
    found = results.findings[before:]
    results.findings[before:] = sorted(found, key=lambda one: (one.crd or "", one.version or "", one.rule, one.variant))


def not_searched(observe: float) -> list[str]:
    """Names what the search cannot see."""
    readers = "clients that only read, and were idle" if observe else "clients that only read, which takes --observe"
    return ["the metrics of any other API server", readers, "Helm releases that are kept in SQL"]


async def find_in_admission(client: Client, leaving: Sequence[OldVersion], results: SearchResults) -> None:
    admission = await read_admission(client)
    if admission.unreadable:
        message = f"These could not be listed: {join_names(admission.unreadable, most=6)}."
        results.unverified("admission webhooks and policies", message)
    for one in leaving:
        gone = {other.version for other in leaving if other.crd.name == one.crd.name}
        for hook in admission.hooks:
            if hook.parameters == {"apiVersion": one.api_version, "kind": one.crd.kind}:
                message = f"{hook} reads its parameters at {one.version}."
                results.findings.append(one.finding(storage.IN_ADMISSION, str(hook), message, "Change its paramKind."))
            elif _needs(hook, one, {"*", *one.crd.served_versions} - gone):
                message = f"{hook} matches {one.version}, and no version that stays."
                results.findings.append(one.finding(storage.IN_ADMISSION, str(hook), message))


def _needs(hook: AdmissionHook, leaving: OldVersion, staying: set[str]) -> bool:
    """Tells whether some operation is matched through the old version alone."""
    rules = hook.rules_for(Resource.of(leaving.crd, leaving.version))

    def operations(versions: set[str]) -> set[str]:
        matching = [rule for rule in rules if versions & set(rule.get("apiVersions") or ())]
        named = {operation for rule in matching for operation in rule.get("operations") or ()}
        return {"CREATE", "UPDATE", "DELETE", "CONNECT"} if "*" in named else named

    return bool(operations({leaving.version}) - operations(staying))


async def find_in_releases_and_references(
    client: Client, leaving: Sequence[OldVersion], results: SearchResults, namespace: str | None, progress: Progress
) -> None:
    wanted = {ObjectType(one.api_version, one.crd.kind): one for one in leaving}
    search = StrandedSearch(client, [one.crd for one in leaving], wanted.__contains__, namespace)
    found = await search.run(progress)
    results.findings += found.unverified
    for revision in found.damaged:
        message = f"The record {revision.name} of the Helm release {revision.key} cannot be decoded."
        results.unverified(f"the Helm release {revision.key}", message, "Read it with `helm get manifest`.")
    for release in found.releases:
        for object_type, number in Counter(map(ObjectType.of, release.objects)).items():
            one, objects = wanted[object_type], pluralize(number, "object")
            message = f"The stored manifest of the Helm release {release.key} has {objects} at {one.version}."
            results.findings.append(one.finding(storage.IN_HELM_RELEASE, release.key, message, objects=number))
    by_resource: dict[tuple[str, ObjectType], list[Referrer]] = defaultdict(list)
    for referrer in found.referrers:
        for object_type in set(map(ObjectType.of, referrer.references)):
            by_resource[referrer.resource.name, object_type].append(referrer)
    for (resource, object_type), referrers in by_resource.items():
        one, first, number = wanted[object_type], referrers[0], len(referrers)
        objects = pluralize(number, f"{first.ref.kind} object")
        message = f"{objects}, such as {first.key}, with an owner at {one.version}."
        results.findings.append(one.finding(storage.IN_OWNER_REFERENCE, resource, message, objects=number))


@dataclass
class Traffic:
    # It tells one server, and one run of it, from another.
    started: bytes
    # These are counted by resource name and version.
    requests: Counter[tuple[str, str]] = field(default_factory=Counter)
    watches: Counter[tuple[str, str]] = field(default_factory=Counter)

    @classmethod
    def parse(cls, text: bytes) -> "Traffic | None":
        """Returns None if the text is not from an API server, which has always answered something by now."""
        started = _STARTED.search(text)
        traffic = cls(started[1] if started else b"")
        for metric, label_text, value in _SAMPLE.findall(text):
            labels = dict(_LABEL.findall(label_text.decode()))
            key = f"{labels.get('resource')}.{labels.get('group')}", labels.get("version", "")
            (traffic.requests if metric == b"request_total" else traffic.watches)[key] += int(float(value))
        return traffic if traffic.requests else None


async def find_in_metrics(
    client: Client, leaving: Sequence[OldVersion], results: SearchResults, observe: float, progress: Progress
) -> None:
    """Seatrial sends nothing at these versions meanwhile, so whatever grows is someone else's."""
    first = last = await _sample(client, results)
    if first and observe:
        await pause(observe, "Watching for requests", progress)
        for _ in range(_ATTEMPTS):
            if (last := await _sample(client, results)) is None or last.started == first.started:
                break
        else:
            message = "The metrics came from another API server each time, so they cannot be compared."
            results.unverified(_WHAT, message, "Point the kubeconfig at one API server at a time.")
            first = last
    if not (first and last):
        return
    for one in leaving:
        key = one.crd.name, one.version
        if watches := last.watches[key]:
            message = f"The API server holds {pluralize(watches, 'open watch', 'open watches')} on {one.version}."
            results.findings.append(one.finding(storage.WATCHED, "", message, watches=watches))
        if (recent := last.requests[key] - first.requests[key]) > 0:
            message = f"The API server answered {pluralize(recent, 'request')} for {one.version} in {observe:g} s."
            results.findings.append(one.finding(storage.REQUESTED, "", message, requests=recent))
        elif total := last.requests[key]:
            message = f"The API server has answered {pluralize(total, 'request')} for {one.version} since it started."
            fix = f"None came in {observe:g} s, so they block nothing." if observe else ""
            results.findings.append(one.finding(storage.REQUESTED_EARLIER, "", message, fix, requests=total))


async def _sample(client: Client, results: SearchResults) -> Traffic | None:
    reply = await client.request("GET", "/metrics", accept="text/plain")
    sample = Traffic.parse(reply.content) if reply.ok else None
    if sample is None:
        cause = "they hold no apiserver_request_total" if reply.ok else reply.message
        message = f"The server's metrics, which show requests and open watches, could not be read: {cause}"
        results.unverified(_WHAT, message, "Run as a user who may get the non-resource URL /metrics.")
    return sample
