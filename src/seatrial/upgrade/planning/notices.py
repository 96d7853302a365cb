"""Works out, for each owner, which versions stop being served and which of their manifests must change.

Seatrial cannot see git or a pipeline. It knows a manifest by the field manager that applies it, so none of this blocks.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from seatrial.conversion.errors import ConversionError
from seatrial.kube.owners import OwnerIndex
from seatrial.model.crd import Crd
from seatrial.model.diff import Diff
from seatrial.model.document import Json, key_of, release_of
from seatrial.model.managed_fields import managed_entries, owner_versions
from seatrial.model.paths import format_path, without_indexes
from seatrial.rehearsal.snapshot import ClusterSnapshot
from seatrial.rewrite.content import content_of
from seatrial.rewrite.crds import StorageAnnotation
from seatrial.storage.dependants.stranded import Stranded
from seatrial.upgrade.compiled_plan import CompiledPlan
from seatrial.upgrade.dependants.checks import own_releases
from seatrial.upgrade.dependants.moves import live_key, served_types
from seatrial.upgrade.formats.dependants import ManifestChange, OwnerNotice
from seatrial.upgrade.formats.plan import Plan
from seatrial.upgrade.objects.converter import Converter


class _Change(NamedTuple):
    kind: str
    old: str
    new: str
    applied_by: str
    is_undone_by_rollback: bool


@dataclass(frozen=True)
class _Way:
    """The way of one CRD's objects through all hops."""

    first: Crd
    last: Crd
    # Only those are here that may change a field.
    converters: list[Converter]

    @property
    def unserved(self) -> list[str]:
        """A CRD whose objects are copied stays in the cluster."""
        if self.first.name != self.last.name:
            return []
        return sorted(map(str, served_types(self.first) - served_types(self.last)))

    @property
    def concerns_manifests(self) -> bool:
        return bool(self.unserved or self.converters or self.first.name != self.last.name)

    def changed_fields(self, data: Json) -> set[str]:
        converted = data
        with contextlib.suppress(ConversionError):
            for converter in self.converters:
                converted = converter.convert_partial(converted).data
        return {format_path(without_indexes(path)) for path in Diff(content_of(data), content_of(converted)).paths}

    def change(self, version: str, applied_by: str, is_reshaped: bool) -> _Change | None:
        """Returns what a manifest at this version needs, if anything."""
        first, last = self.first, self.last
        is_copied = first.name != last.name
        if not (is_reshaped or is_copied or version not in last.served_versions):
            return None
        goes_back = is_reshaped or is_copied or last.reading_version not in first.served_versions
        old, new = f"{first.group}/{version}", f"{last.group}/{last.reading_version}"
        return _Change(first.kind, old, new, applied_by, goes_back)


def owner_notices(plan: Plan, state: ClusterSnapshot, found: Stranded, index: OwnerIndex) -> list[OwnerNotice]:
    """`found` has the Helm releases that hold a version which goes, whatever field managers their objects have."""
    owners = {(crd, key): share.owner for share in plan.shares for crd, keys in share.objects.items() for key in keys}
    unserved: dict[str, set[str]] = defaultdict(set)
    changes: dict[str, dict[_Change, list[str]]] = defaultdict(lambda: defaultdict(list))
    fields: dict[tuple[str, _Change], set[str]] = defaultdict(set)
    ours = own_releases(plan.hops)
    for way in (one for one in _ways(plan) if one.concerns_manifests):
        crd, in_helm = state.crds[way.first.name], _versions_in_helm(found, way.first)
        for owner in (plan.owners.operator, plan.owners.crds):
            unserved[owner].update(way.unserved)
        relabelled = StorageAnnotation.of(crd).appliers
        for data in state.objects.of(crd.name):
            key = key_of(data["metadata"])
            owner = owners.get((crd.name, key), plan.owners.crds)
            unserved[owner].update(way.unserved)
            # The upgrade replaces the manifests of its own releases.
            if "/".join(release_of(data) or ()) in ours:
                continue
            changed = way.changed_fields(data)
            for version, manager in (in_helm.get(key) or _applied_versions(data, crd, relabelled)).items():
                if change := way.change(version, _applier(data, manager, index), bool(changed)):
                    changes[owner][change].append(key)
                    fields[owner, change] |= changed
    notices = []
    for owner in sorted(unserved):
        manifests = [
            ManifestChange(**change._asdict(), fields=sorted(fields[owner, change]), objects=keys)
            for change, keys in sorted(changes[owner].items())
        ]
        if manifests or unserved[owner]:
            notices.append(OwnerNotice(owner=owner, unserved=sorted(unserved[owner]), manifests=manifests))
    return notices


def _ways(plan: Plan) -> Iterator[_Way]:
    compiled = CompiledPlan(plan)
    for start in (route for route in plan.hops[0].routes if route.old):
        name, converters = start.crd, []
        for hop in plan.hops:
            route = next((one for one in hop.routes if one.crd == name), None)
            if route and route.old and (route.new or route.copies_to):
                converters.append(compiled.converter(hop, route))
                name = route.copies_to or name
        if converters:
            yield _Way(plan.crd(start.old), converters[-1].new.crd, [one for one in converters if one.may_reshape])


def _versions_in_helm(found: Stranded, crd: Crd) -> dict[str, dict[str, str]]:
    versions = {}
    for release in found.releases:
        for data in release.objects:
            group, _, version = data["apiVersion"].partition("/")
            if (group, data["kind"]) == (crd.group, crd.kind):
                versions[live_key(data, crd, release.namespace)] = {version: f"the Helm release {release.key}"}
    return versions


def _applied_versions(data: Json, crd: Crd, relabelled: Mapping[str, list[str]]) -> dict[str, str]:
    """Returns the versions of the object's manifests, each with its field manager.

    A controller keeps no manifest of what it makes. `migrate` has given other versions to the managers in `relabelled`.
    """
    if any(reference.get("controller") for reference in data["metadata"].get("ownerReferences") or ()):
        return {}
    if not managed_entries(data):
        return owner_versions(data) or {crd.reading_version: "an unknown client"}
    versions = owner_versions(data)
    earlier = {version: name for version, names in relabelled.items() for name in names if name in versions.values()}
    return {version: name for version, name in versions.items() if name not in earlier.values()} | earlier


def _applier(data: Json, manager: str, index: OwnerIndex) -> str:
    tools = sorted(index.of(data), key=str)
    return " and ".join(f"{one} ({one.path})" if one.path else str(one) for one in tools) or manager
