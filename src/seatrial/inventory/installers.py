"""Reads what Helm and OLM record about an operator, and finds the workload that runs it.

Helm's records hold secrets. Only a chart's name and versions, and the names of live CRDs, are taken from one.
"""

import base64
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from seatrial.installers.deletes import KEEP_POLICY, has_keep_policy
from seatrial.inventory.crds import CrdSummary
from seatrial.inventory.scan import Scan
from seatrial.kube import helm_releases as records
from seatrial.kube.concurrency import for_each
from seatrial.kube.helm_releases import Revision
from seatrial.kube.owners import Owner, OwnerIndex
from seatrial.kube.resources import Resource
from seatrial.kube.roles import RBAC
from seatrial.model.crd import KIND
from seatrial.model.document import Json, as_dict, metadata_of, release_of
from seatrial.model.paths import value_at

CSVS = Resource("operators.coreos.com", "v1alpha1", "clusterserviceversions")
_PAGE, _RECORDS_AT_ONCE = 100, 2
# Parsing megabytes of schemas for a few names would take longer than all the rest.
_DOTTED_NAME = re.compile(r"""name["']?:\s*["']?([a-z0-9-]+\.[a-z0-9.-]+)""")
# It holds a namespace and a name.
Key = tuple[str, str]


@dataclass
class HelmRecord:
    # The newest revision comes last. The others are deployed.
    revisions: list[Revision]
    is_read: bool = False
    chart: str = ""
    chart_version: str = ""
    app_version: str = ""
    # These name live CRDs: those in its manifest, those that the manifest says to keep, and those in crds/.
    templated: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)
    in_crds_folder: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Workload:
    labels: Json
    image: str
    owners: set[Owner]
    release: Key | None
    # It writes the status of these CRDs, as their controller does.
    controls: set[str]


@dataclass(frozen=True)
class ServiceVersion:
    """A ClusterServiceVersion of OLM."""

    namespace: str
    name: str
    version: str
    has_failed: bool


@dataclass
class Installers:
    releases: dict[Key, HelmRecord] = field(default_factory=dict)
    # If it is true, a release that is not in `releases` does not exist.
    has_all_releases: bool = False
    workloads: list[Workload] = field(default_factory=list)
    # They are keyed by the names of the CRDs that they own.
    service_versions: dict[str, ServiceVersion] = field(default_factory=dict)


async def read_installers(scan: Scan, crds: Sequence[CrdSummary], owners: OwnerIndex) -> Installers:
    found, names = Installers(), {crd.name for crd in crds}
    releases = {crd.release for crd in crds if crd.release}
    controls: dict[Key, set[str]] = {}
    with scan.reading("installers", "the roles", "some operators' versions and installers may be missing"):
        controls = await _controlled_by_account(scan, names)
    with scan.reading("installers", "the workloads", "some operators' versions and installers may be missing"):
        await _add_workloads(scan, owners, controls, releases, found)
    if CSVS.name in names:
        with scan.reading("installers", "OLM's ClusterServiceVersions", "a failed one would not show"):
            await _add_service_versions(scan, found)
    await _add_releases(scan, found)
    releases |= {workload.release for workload in found.workloads if workload.release}
    # Helm puts no mark on what it takes from crds/, so that can belong to any release.
    needs_all = any("helm" in crd.writers and not crd.release for crd in crds)

    async def read(key: Key) -> None:
        with scan.reading("helmRecords", "some of Helm's records", "their charts and risks may be missing", str(key)):
            await _read_record(scan, found.releases[key], names)

    await for_each([key for key in found.releases if needs_all or key in releases], read, _RECORDS_AT_ONCE)
    return found


async def _add_releases(scan: Scan, found: Installers) -> None:
    listed = 0
    unknown = "a failed release, or a CRD that only its live annotation keeps, would not show"
    for driver in records.DRIVERS:
        with scan.reading("installers", f"Helm's records in {driver.plural}", unknown):
            for current in await records.current_revisions(scan.client, driver, None):
                found.releases.setdefault((current[-1].namespace, current[-1].release), HelmRecord(current))
            listed += 1
    found.has_all_releases = listed == len(records.DRIVERS)


async def _read_record(scan: Scan, release: HelmRecord, crds: set[str]) -> None:
    """The version is that of the deployed revision. `helm uninstall` goes by the manifest of the newest."""
    newest = release.revisions[-1]
    deployed = records.last_deployed(release.revisions) or newest
    record = await deployed.read(scan.client)
    chart = as_dict(value_at(record, ("chart", "metadata")))
    release.chart, release.chart_version = str(chart.get("name") or ""), str(chart.get("version") or "")
    release.app_version = str(chart.get("appVersion") or "")
    for file in map(as_dict, value_at(record, ("chart", "files")) or ()):
        if str(file.get("name")).startswith("crds/"):
            try:
                text = base64.b64decode(file.get("data") or "").decode(errors="replace")
            except (ValueError, TypeError):
                raise records.DamagedRecordError(deployed.name) from None
            release.in_crds_folder |= crds.intersection(_DOTTED_NAME.findall(text))
    release.templated = crds.intersection(_DOTTED_NAME.findall(record.get("manifest") or ""))
    if newest is not deployed:
        record = await newest.read(scan.client)
        release.templated |= crds.intersection(_DOTTED_NAME.findall(record.get("manifest") or ""))
    for document in records.parts_of(record.get("manifest") or ""):
        if KIND in document and KEEP_POLICY in document:
            kept = filter(has_keep_policy, records.objects_in(document, record))
            release.kept |= crds.intersection(str(metadata_of(data).get("name")) for data in kept)
    release.is_read = True


async def _add_service_versions(scan: Scan, found: Installers) -> None:
    # OLM copies each one into every namespace that it watches.
    async for data in scan.client.items(CSVS.path(), params={"labelSelector": "!olm.copiedFrom"}, limit=10):
        metadata, phase = data["metadata"], value_at(data, ("status", "phase"))
        version = str(value_at(data, ("spec", "version")) or "")
        one = ServiceVersion(metadata.get("namespace", ""), metadata["name"], version, phase == "Failed")
        for owned in value_at(data, ("spec", "customresourcedefinitions", "owned")) or ():
            # In the middle of an upgrade, two of them own the CRD.
            if phase != "Replacing" or owned["name"] not in found.service_versions:
                found.service_versions[owned["name"]] = one


async def _add_workloads(
    scan: Scan, owners: OwnerIndex, controls: dict[Key, set[str]], releases: Collection[Key], found: Installers
) -> None:
    for kind in ("Deployment", "StatefulSet"):
        async for data in scan.client.items(Resource("apps", "v1", f"{kind.lower()}s").path(), limit=_PAGE):
            metadata, pod = data["metadata"], data["spec"]["template"]["spec"]
            controlled = controls.get((metadata["namespace"], pod.get("serviceAccountName") or "default"), set())
            if controlled or release_of(data) in releases:
                # A proxy for the metrics often comes first.
                container = min(pod["containers"], key=lambda one: "proxy" in one["name"])
                deployers = owners.of(data | {"apiVersion": "apps/v1", "kind": kind})
                labels, image = as_dict(metadata.get("labels")), str(container.get("image") or "")
                found.workloads.append(Workload(labels, image, deployers, release_of(data), controlled))


async def _controlled_by_account(scan: Scan, crds: Collection[str]) -> dict[Key, set[str]]:
    """Returns the CRDs whose status each service account may write. A rule for every API group says nothing."""
    by_group: dict[str, set[str]] = defaultdict(set)
    for name in crds:
        by_group[name.partition(".")[2]].add(name)
    by_role: dict[Key, set[str]] = {}
    for plural in ("clusterroles", "roles"):
        async for role in scan.client.items(Resource(RBAC, "v1", plural).path()):
            if names := {name for rule in role.get("rules") or () for name in _status_writes(rule, by_group)}:
                by_role[role["metadata"].get("namespace", ""), role["metadata"]["name"]] = names
    by_account: dict[Key, set[str]] = defaultdict(set)
    for plural in ("clusterrolebindings", "rolebindings"):
        async for binding in scan.client.items(Resource(RBAC, "v1", plural).path()):
            namespace, role = binding["metadata"].get("namespace", ""), binding["roleRef"]
            if granted := by_role.get((namespace if role["kind"] == "Role" else "", role["name"])):
                for subject in binding.get("subjects") or ():
                    if subject["kind"] == "ServiceAccount":
                        by_account[subject.get("namespace") or namespace, subject["name"]] |= granted
    return by_account


def _status_writes(rule: Json, by_group: dict[str, set[str]]) -> set[str]:
    if not {"*", "update", "patch"}.intersection(rule.get("verbs") or ()):
        return set()
    resources = set(rule.get("resources") or ())
    names = (name for group in rule.get("apiGroups") or () for name in by_group.get(group, ()))
    return {name for name in names if resources & {"*", "*/status", f"{name.partition('.')[0]}/status"}}
