"""What the user's manifests show about the managers that applied an old version."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from seatrial.kube.client import Client
from seatrial.model.crd import Crd
from seatrial.model.document import ObjectRef
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding, Severity
from seatrial.model.ownership import version_of
from seatrial.model.release import Scan
from seatrial.model.rules import storage
from seatrial.model.text import count
from seatrial.sources.objects import Role, read_objects
from seatrial.sources.spec import Form, Source, SourceOptions
from seatrial.storage.census import appliers_of
from seatrial.storage.dependants.evidence import Evidence, Leaving
from seatrial.storage.listing import collection_of, sightings


@dataclass
class Manifests:
    # The namespace, if it is written down, and the name of each.
    names: set[tuple[str | None, str | None]] = field(default_factory=set)
    still_old: list[Finding] = field(default_factory=list)
    scan: Scan = field(default_factory=Scan)


async def read_manifests(sources: Sequence[Source], options: SourceOptions, leaving: Leaving) -> Manifests:
    if any(source.form is Form.CLUSTER for source in sources):
        raise SeatrialError("--resources takes the manifests that are applied; a cluster cannot show what git holds")
    manifests, crd = Manifests(), leaving.crd
    async for found in read_objects(sources, [crd], options, manifests.scan):
        subject, location = ObjectRef.of(found.document.data), found.document.origin.locate(("apiVersion",))
        if version_of(found.document.data) == leaving.version:
            message = f"Applying it fails once {leaving.version} is no longer served."
            finding = leaving.finding(storage.IN_MANIFEST, "", message)
            manifests.still_old.append(replace(finding, object=subject, location=location))
        # A dump has whatever version it was read at, which says nothing of the manifests.
        elif found.role is Role.MANIFEST:
            manifests.names.add((subject.namespace if crd.namespaced else None, subject.name))
    return manifests


async def weigh(client: Client, manifests: Manifests, leaving: Leaving, evidence: Evidence) -> None:
    """Clears each applier whose manifests these are. Having none of an applier's objects, they say nothing of it."""
    evidence.findings += manifests.still_old
    for part in manifests.scan.unrendered:
        if leaving.crd.kind in part.kinds:
            message = f"{part.what} at {part.location} holds a {leaving.crd.kind}, whose version cannot be told."
            evidence.unverified(str(part.location), message, part.remedy)
    if manifests.still_old:
        return
    shown, missing = await _coverage(client, manifests, leaving.crd)
    kept = []
    for finding in evidence.findings:
        name = finding.variant
        if finding.rule != storage.APPLIED.name:
            kept.append(finding)
        elif missing[name] and not shown[name]:
            kept.append(replace(finding, message=f"{finding.message} --resources holds none of its objects."))
        elif missing[name]:
            message = f"{name} applies {count(missing[name], 'object')} that --resources does not hold."
            fix = "Check that their manifests have moved on too, or add their source."
            kept.append(replace(finding, severity=Severity.INFO, message=message, fix=fix))
    evidence.findings = kept


async def _coverage(client: Client, manifests: Manifests, crd: Crd) -> tuple[Counter[str], Counter[str]]:
    """By applier, at whatever version: how many of its objects the manifests have, and how many they lack."""
    shown: Counter[str] = Counter()
    missing: Counter[str] = Counter()
    async for sighting in sightings(collection_of(client, crd)):
        metadata = sighting.metadata
        is_shown = {(metadata.get("namespace"), metadata["name"]), (None, metadata["name"])} & manifests.names
        (shown if is_shown else missing).update(
            {name for _, name in appliers_of({"kind": crd.kind, "metadata": metadata})}
        )
    return shown, missing
