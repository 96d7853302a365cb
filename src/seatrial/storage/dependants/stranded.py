"""Finds the Helm releases and the owner references that are stranded once a version is no longer served.

An object of any kind can hold an owner reference, so the metadata of every kind is listed. A Helm record holds secrets,
so only the objects at such a version are taken from it, and they stay in memory.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from seatrial.conversion.rules import ObjectType
from seatrial.kube import helm_releases as records
from seatrial.kube.client import METADATA_LIST, Client
from seatrial.kube.concurrency import for_each
from seatrial.kube.discovery import ApiResource, discover
from seatrial.kube.helm_releases import DamagedRecordError, Revision
from seatrial.kube.resources import Resource
from seatrial.kube.response import ApiError
from seatrial.model.crd import Crd
from seatrial.model.document import Json, ObjectRef, key_of, metadata_of
from seatrial.model.findings import Finding
from seatrial.model.managed_fields import is_ours, managed_entries, owns_field
from seatrial.model.progress import Progress
from seatrial.model.text import join_names
from seatrial.storage.dependants.results import unverified_finding

_PARALLEL_READS = 4
# There are many, they expire within hours, and nothing owns them.
_SKIPPED = ("events", "events.events.k8s.io")
# Helm takes the hooks for these from a stored record. Those for an install or an upgrade come from the chart.
_STORED_HOOKS = {"pre-delete", "post-delete", "pre-rollback", "post-rollback", "test"}


@dataclass(frozen=True)
class HelmDependant:
    newest: Revision
    # The release's objects go here, unless they name a namespace.
    namespace: str
    objects: list[Json] = field(repr=False)

    @property
    def key(self) -> str:
        return self.newest.key


@dataclass(frozen=True)
class Referrer:
    """An object, with those of its owner references that name an old version."""

    resource: Resource
    ref: ObjectRef
    references: list[Json] = field(default_factory=list)

    @property
    def key(self) -> str:
        return key_of(self.ref.to_json())


@dataclass
class Stranded:
    releases: list[HelmDependant] = field(default_factory=list)
    referrers: list[Referrer] = field(default_factory=list)
    # A repair that was killed has moved their references, and is still the field manager of those.
    half_repaired: list[Referrer] = field(default_factory=list)
    damaged: list[Revision] = field(default_factory=list)
    # These name the places that could not be read.
    unverified: list[Finding] = field(default_factory=list)

    @property
    def has_dependants(self) -> bool:
        return bool(self.releases or self.referrers)


@dataclass(frozen=True)
class StrandedSearch:
    client: Client
    # They are as the cluster has them now.
    crds: Sequence[Crd]
    is_old: Callable[[ObjectType], bool]
    namespace: str | None = None

    async def run(self, progress: Progress) -> Stranded:
        found = await self.releases()
        await self._add_referrers(found, progress)
        return found

    async def releases(self) -> Stranded:
        found = Stranded()
        for driver in records.DRIVERS:
            try:
                current = await records.current_revisions(self.client, driver, self.namespace)
                await for_each(current, partial(self._add_release, found), _PARALLEL_READS)
            except ApiError as error:
                message = f"Helm keeps its releases in {driver.plural}, which could not be read: {error.reply.message}"
                found.unverified.append(self._unverified(f"Helm releases in {driver.plural}", message))
        found.releases.sort(key=lambda release: release.key)
        return found

    async def _add_release(self, found: Stranded, current: list[Revision]) -> None:
        objects: dict[ObjectRef, Json] = {}
        namespace = current[-1].namespace
        for revision in current:
            reply = await self.client.request("GET", revision.path)
            if reply.status == 404:
                continue
            try:
                record = records.decode_release(reply.require(f"read the Helm release {revision.key}"))
                objects |= {ObjectRef.of(data): data for data in self._old_objects(record)}
                namespace = str(record.get("namespace") or namespace)
            except DamagedRecordError:
                found.damaged.append(revision)
        if objects:
            found.releases.append(HelmDependant(current[-1], namespace, list(objects.values())))

    def _old_objects(self, record: Json) -> list[Json]:
        documents = [one for part in stored_parts(record) for one in records.parts_of(part["manifest"])]
        objects = [data for one in documents if may_hold(one, self.crds) for data in records.objects_in(one, record)]
        return [data for data in objects if self.is_old(ObjectType.of(data))]

    async def _add_referrers(self, found: Stranded, progress: Progress) -> None:
        discovery = await discover(self.client)
        holders = [
            served
            for name, served in discovery.resources.items()
            # Only what can be watched and deleted is stored, and so collected.
            if {"list", "watch", "delete"} <= served.verbs and name not in _SKIPPED
        ]
        unlisted = list(discovery.unavailable)

        async def search(served: ApiResource) -> None:
            try:
                await self._add_referrers_of(found, served)
            except ApiError as error:
                # A CRD that was deleted since discovery holds no references.
                if error.reply.status != 404:
                    unlisted.append(served.resource.name)
            progress.advance()

        progress.stage("Looking for owner references", len(holders), "resources")
        await for_each(holders, search, _PARALLEL_READS)
        found.referrers.sort(key=lambda referrer: (referrer.resource.name, referrer.key))
        if unlisted:
            message = f"These could not be searched for owner references: {join_names(sorted(unlisted))}."
            fix = "Run as a user who may list them, while they are available."
            found.unverified.append(self._unverified("owner references", message, fix))

    async def _add_referrers_of(self, found: Stranded, served: ApiResource) -> None:
        resource, kinds = at_served_version(served.resource, self.crds), {crd.kind for crd in self.crds}
        path = resource.path(self.namespace if served.namespaced else None)
        async for item in self.client.items(path, accept=METADATA_LIST):
            references = [one for one in metadata_of(item).get("ownerReferences") or () if one["kind"] in kinds]
            if not references:
                continue
            ref = ObjectRef.of(item | {"apiVersion": resource.api_version, "kind": served.kind})
            if old := [one for one in references if self.is_old(ObjectType.of(one))]:
                found.referrers.append(Referrer(resource, ref, old))
            elif are_references_ours(managed_entries(item)):
                found.half_repaired.append(Referrer(resource, ref))

    def _unverified(self, what: str, message: str, fix: str = "") -> Finding:
        return unverified_finding(self.client.target.name, what, message, fix)


def stored_parts(record: Json) -> list[Json]:
    """Returns the record and those of its hooks whose `manifest` Helm reads again."""
    hooks = [hook for hook in record.get("hooks") or [] if _STORED_HOOKS.intersection(hook.get("events") or ())]
    return [part for part in (record, *hooks) if part.get("manifest")]


def may_hold(document: str, crds: Iterable[Crd]) -> bool:
    """Spares parsing the rest of a manifest, which can have megabytes of CRDs."""
    return any(f"{crd.group}/" in document and crd.kind in document for crd in crds)


def at_served_version(resource: Resource, crds: Iterable[Crd]) -> Resource:
    """The version that discovery prefers could itself be an old one, or have gone a moment ago."""
    return next((resource.at(crd.reading_version) for crd in crds if crd.name == resource.name), resource)


def are_references_ours(entries: Iterable[Json]) -> bool:
    return any(is_ours(entry) and owns_field(entry, ("metadata", "ownerReferences")) for entry in entries)
