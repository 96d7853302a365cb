"""Reads a cluster's CRDs a few at a time, and keeps a small summary of each. It never reads an object's content."""

import hashlib
from dataclasses import dataclass, field

from seatrial.inventory.scan import Scan
from seatrial.kube import server_errors
from seatrial.kube.client import METADATA_LIST, Client
from seatrial.kube.concurrency import for_each
from seatrial.kube.owners import Owner, OwnerIndex
from seatrial.kube.resources import CRDS, Resource
from seatrial.kube.response import ApiError
from seatrial.model.crd import API_VERSION, KIND, Crd
from seatrial.model.document import Json, as_dict, canonical, metadata_of, release_of
from seatrial.model.errors import SeatrialError
from seatrial.model.managed_fields import LAST_APPLIED, managed_entries
from seatrial.model.paths import value_at
from seatrial.model.progress import Progress
from seatrial.rewrite.crds import as_crd, deprecated_versions
from seatrial.schema.nodes import map_children
from seatrial.storage.dependants.field_managers import count_managers, manager_findings
from seatrial.storage.dependants.results import OldVersion

# One CRD can take megabytes, so a page is small. Its CRDs are looked at together.
CRDS_AT_ONCE = 8
_SERVICES = Resource("", "v1", "services")
_ENDPOINT_SLICES = Resource("discovery.k8s.io", "v1", "endpointslices")


@dataclass(frozen=True, slots=True)
class CrdShape:
    """What the report says of a CRD, but for its objects. Clusters that agree share one."""

    name: str
    served: tuple[str, ...]
    storage: str
    stored: tuple[str, ...]
    deprecated: tuple[str, ...]
    digest: str

    @property
    def group(self) -> str:
        return self.name.partition(".")[2]


@dataclass
class CrdSummary:
    shape: CrdShape
    # These are its labels and annotations.
    marks: Json = field(default_factory=dict)
    owners: set[Owner] = field(default_factory=set)
    # This is the namespace and the name of the Helm release that its annotations name.
    release: tuple[str, str] | None = None
    # These field managers wrote its spec.
    writers: set[str] = field(default_factory=set)
    objects: int | None = None
    stored_at_removed: str | None = None
    # It maps each deprecated version that is in use to its field managers.
    deprecated_users: dict[str, list[str]] = field(default_factory=dict)
    # This is the namespace and the name of its conversion webhook's Service.
    service: tuple[str, str] | None = None
    conversion_fails: bool = False
    service_is_down: bool = False

    @property
    def name(self) -> str:
        return self.shape.name


class CrdReader:
    def __init__(self, scan: Scan, owners: OwnerIndex) -> None:
        self._scan, self._client, self._owners = scan, scan.client, owners
        self._is_up: dict[tuple[str, str], bool] = {}
        self.found: list[CrdSummary] = []

    async def read(self) -> None:
        async for page in self._client.pages(CRDS.path(), limit=CRDS_AT_ONCE):
            await for_each(page.get("items") or [], self._add, CRDS_AT_ONCE)

    async def _add(self, item: Json) -> None:
        crd = as_crd(self._client, item | {"apiVersion": API_VERSION, "kind": KIND})
        marks = as_dict(metadata_of(item).get("labels")) | crd.annotations
        marks.pop(LAST_APPLIED, None)
        entries = [entry for entry in managed_entries(item) if "f:spec" in as_dict(entry.get("fieldsV1"))]
        writers = {str(entry.get("manager")) for entry in entries}
        summary = CrdSummary(shape_of(crd), marks, self._owners.of(crd.data), release_of(item), writers)
        self.found.append(summary)
        if service := value_at(crd.conversion, ("webhook", "clientConfig", "service")):
            summary.service = service["namespace"], service["name"]
        unknown = "their number, and who uses a deprecated version, are unknown"
        with self._scan.reading("objects", "the objects of some CRDs", unknown, crd.name):
            await self._count(crd, summary)
            if summary.objects and summary.shape.deprecated:
                await self._find_deprecated_users(crd, summary)
        converts = crd.has_webhook and len({*crd.served_versions, *crd.stored_versions}) > 1
        was_called = summary.conversion_fails or (summary.objects and len(crd.served_versions) > 1)
        if converts and not was_called:
            with self._scan.reading("webhooks", "the state of some conversion webhooks", "they may be dead", crd.name):
                summary.service_is_down = not await self._has_ready_endpoint(summary)

    async def _count(self, crd: Crd, summary: CrdSummary) -> None:
        """Whichever version the first object is stored at, one of two reads makes the server call the webhook."""
        if not crd.served_versions:
            raise SeatrialError(f"{crd.name} serves no version")
        for version in crd.served_versions[: 2 if crd.has_webhook else 1]:
            try:
                summary.objects = await _count_objects(self._client, Resource.of(crd, version))
            except ApiError as error:
                if server_errors.is_conversion_webhook_failure(error.reply.message):
                    summary.conversion_fails = True
                else:
                    summary.stored_at_removed = error.reply.removed_version
                    raise

    async def _find_deprecated_users(self, crd: Crd, summary: CrdSummary) -> None:
        managers = await count_managers(self._client, crd, None, Progress())
        if managers.objects is None:
            summary.stored_at_removed = managers.stored_at_removed
            summary.conversion_fails |= server_errors.is_conversion_webhook_failure(managers.failure)
            raise SeatrialError(f"the list of {crd.name} failed")
        for version in summary.shape.deprecated:
            users = {str(one.extra["dependant"]) for one in manager_findings(OldVersion(crd, version), managers)}
            if users or version == crd.storage_version:
                summary.deprecated_users[version] = sorted(users)

    async def _has_ready_endpoint(self, summary: CrdSummary) -> bool:
        if summary.service is None:
            raise SeatrialError(f"that of {summary.name} has a URL, and no read makes the server call it")
        if summary.service not in self._is_up:
            self._is_up[summary.service] = await _is_service_up(self._client, *summary.service)
        return self._is_up[summary.service]


async def _is_service_up(client: Client, namespace: str, name: str) -> bool:
    reply = await client.request("GET", _SERVICES.path(namespace, name))
    if reply.status == 404:
        return False
    if reply.require(f"read the Service {name}")["spec"].get("type") == "ExternalName":
        raise SeatrialError(f"the Service {namespace}/{name} leads out of the cluster")
    params = {"labelSelector": f"kubernetes.io/service-name={name}"}
    slices = [one async for one in client.items(_ENDPOINT_SLICES.path(namespace), params=params)]
    endpoints = [endpoint for one in slices for endpoint in one.get("endpoints") or ()]
    return any(value_at(endpoint, ("conditions", "ready")) is not False for endpoint in endpoints)


async def _count_objects(client: Client, resource: Resource) -> int:
    reply = await client.request("GET", resource.path(), params={"limit": "1"}, accept=METADATA_LIST)
    page = reply.require(f"list {resource.name}")
    remaining = metadata_of(page).get("remainingItemCount")
    if remaining is not None or not metadata_of(page).get("continue"):
        return len(page.get("items") or []) + int(remaining or 0)
    # A server need not say how many remain.
    return sum([len(one.get("items") or []) async for one in client.pages(resource.path(), accept=METADATA_LIST)])


def shape_of(crd: Crd) -> CrdShape:
    versions = {
        name: [name in crd.served_versions, _without_descriptions(crd.schema(name)), crd.subresources(name)]
        for name in crd.versions
    }
    digest = hashlib.sha256(canonical([crd.namespaced, crd.storage_version, versions])).hexdigest()[:12]
    served, stored, deprecated = crd.served_versions, crd.stored_versions, deprecated_versions(crd)
    return CrdShape(crd.name, tuple(served), crd.storage_version, tuple(stored), tuple(deprecated), digest)


def _without_descriptions(node: Json) -> Json:
    plain = map_children(node, _without_descriptions)
    plain.pop("description", None)
    return plain
