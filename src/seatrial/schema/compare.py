"""Finds every difference between two releases that can be told from their CRDs alone.

Each version's schema is compared with its new self, and what is stored with what will be stored. What `helm upgrade`
does to a CRD counts too, and depends on where the chart keeps it.
"""

from collections.abc import Iterator
from dataclasses import replace

from seatrial.model.crd import Crd, CrdDelivery
from seatrial.model.document import Json, release_of
from seatrial.model.findings import Finding, Severity
from seatrial.model.paths import overlaps
from seatrial.model.release import Release
from seatrial.model.rules.crds import HELM_CANNOT_ADOPT_CRD, HELM_DELETES_CRD, HELM_SKIPS_CRD, REMOVED, VERSIONS_DIFFER
from seatrial.schema.changes import Difference, Effect, NodeChange, SchemaChange, node_changes
from seatrial.schema.crd_validation import refusals
from seatrial.schema.definition import compare_definitions, rollback_blockers
from seatrial.schema.rules import classify


def compare_releases(old: Release, new: Release) -> Iterator[Difference]:
    """This is for `diff`, which has no server to run Helm against."""
    yield from compare_crds(old, new)
    yield from helm_differences(old, new)


def compare_crds(old: Release, new: Release) -> Iterator[Difference]:
    for name in sorted(old.crds.keys() | new.crds.keys()):
        before, after = old.crds.get(name), new.crds.get(name)
        if after:
            yield from map(Difference, refusals(before, after))
        if before and after:
            yield from compare_definitions(before, after)
            yield from _compare_schemas(before, after)
            yield from rollback_blockers(before, after)
        elif before:
            yield _removed(before, new)


def renamed_crd(removed: Crd, new: Release) -> Crd | None:
    """Returns the CRD that has the same kind under another name, as after a renamed API group."""
    return next((crd for crd in new.crds.values() if crd.kind == removed.kind and crd.name != removed.name), None)


def _removed(crd: Crd, new: Release) -> Difference:
    message = "The new release does not have this CRD."
    if successor := renamed_crd(crd, new):
        message += f" It has the same kind in the API group {successor.group}, to which no object moves by itself."
    return Difference(REMOVED.finding(message, crd=crd.name, location=crd.origin.start), Effect.UNSERVES)


def _compare_schemas(old: Crd, new: Crd) -> list[Difference]:
    found = [
        _difference(new, version, version, node, change)
        for version in new.versions
        if version in old.stored_versions or (version in old.served_versions and version in new.served_versions)
        for node, change in _classified(old, version, new, version)
    ]
    for stored in old.stored_versions:
        if stored != new.storage_version:
            known = {_identity(one) for one in found if one.finding.version == new.storage_version}
            found += [one for one in _storage_version_differences(old, stored, new) if _identity(one) not in known]
    return found + list(_versions_differ(old, new, found))


def _classified(old: Crd, before: str, new: Crd, after: str) -> Iterator[tuple[NodeChange, SchemaChange]]:
    for node in node_changes(old.schema(before), new.schema(after)):
        for change in classify(node):
            yield node, change


def _storage_version_differences(old: Crd, stored: str, new: Crd) -> Iterator[Difference]:
    target = new.storage_version
    for node, change in _classified(old, stored, new, target):
        if change.effect not in (Effect.REFUSES, Effect.DROPS, Effect.DEFAULTS):
            continue
        context, severity = f"Objects stored at {stored} move to {target}.", change.severity
        if new.has_webhook:
            context = f"This compares {stored} with {target}, and the conversion webhook may make up for it."
            severity = severity or Severity.WARNING
        elif change.effect is Effect.REFUSES and stored in new.served_versions:
            context = f"That holds for writes at {target}, the new storage version; {stored} is still served."
            severity = severity or Severity.WARNING
        yield _difference(new, stored, target, node, replace(change, severity=severity), context)


def _versions_differ(old: Crd, new: Crd, found: list[Difference]) -> Iterator[Difference]:
    """Leaves out a field that storage never had, and one that it has just lost, which is reported already."""
    reported = [one.finding.path for one in found if one.effect is Effect.DROPS]
    for version in new.served_versions:
        was_converted = old.has_webhook and version in old.served_versions
        known = list(reported)
        if version in old.versions:
            known += [node.path for node, _ in _dropped_on_write(old, version)]
        for node, change in _dropped_on_write(new, version):
            if not any(len(other) <= len(node.path) and overlaps(other, node.path) for other in known):
                message = f"The storage version, {new.storage_version}, cannot hold this, so every write drops it."
                severity = Severity.ERROR if was_converted else None
                differs = replace(change, rule=VERSIONS_DIFFER, message=message, severity=severity)
                yield _difference(new, version, version, node, differs)


def _dropped_on_write(crd: Crd, version: str) -> Iterator[tuple[NodeChange, SchemaChange]]:
    if version != crd.storage_version and not crd.has_webhook:
        for node in node_changes(crd.schema(version), crd.schema(crd.storage_version)):
            # CEL rules drop nothing, and are slow to compare.
            for change in classify(node, with_cel=False):
                if change.effect is Effect.DROPS:
                    yield node, change


def _difference(
    new: Crd, before: str, after: str, node: NodeChange, change: SchemaChange, context: str = ""
) -> Difference:
    message = f"{change.message.removesuffix('.')}. {context}" if context else change.message.strip()
    finding = change.rule.finding(
        message,
        severity=change.severity,
        crd=new.name,
        version=after,
        path=node.path + change.below,
        location=new.origin.locate((*new.schema_path(after), *node.written_at, change.keyword)),
        variant=" ".join(filter(None, [before if before != after else "", change.keyword, change.detail])),
        extra={"fromVersion": before} if before != after else {},
    )
    return Difference(finding, change.effect, before, node, change)


def _identity(difference: Difference) -> tuple[object, ...]:
    assert difference.change
    return difference.finding.rule, difference.finding.path, difference.change.keyword, difference.change.detail


def helm_differences(old: Release, new: Release) -> Iterator[Difference]:
    for name, before in old.crds.items():
        if _is_deleted(before, old, new):
            message = "It leaves the chart's templates, so `helm upgrade` deletes it with all of its objects."
            finding = HELM_DELETES_CRD.finding(message, crd=name, location=new.crds.get(name, before).origin.start)
            yield Difference(finding, Effect.UNSERVES)
    for name, after in new.crds.items():
        installed = old.crds.get(name)
        about: Json = {"crd": name, "location": after.origin.start}
        if after.delivery is CrdDelivery.CRDS_FOLDER and (installed is None or not has_same_content(installed, after)):
            yield Difference(skipped_crd_finding(after))
        elif after.delivery is CrdDelivery.TEMPLATE and installed and _is_unowned(installed):
            message = "The chart's templates now hold it, and `helm upgrade` refuses what the release does not own."
            yield Difference(HELM_CANNOT_ADOPT_CRD.finding(message, **about))


def skipped_crd_finding(crd: Crd) -> Finding:
    message = "It is new or changed, and lies in the chart's crds/ folder, which `helm upgrade` ignores."
    return HELM_SKIPS_CRD.finding(message, crd=crd.name, location=crd.origin.start)


def has_same_content(first: Crd, second: Crd) -> bool:
    return _content(first) == _content(second)


def _is_deleted(installed: Crd, old: Release, new: Release) -> bool:
    if installed.delivery is not CrdDelivery.TEMPLATE or installed.annotations.get("helm.sh/resource-policy") == "keep":
        return False
    successor = new.crds.get(installed.name)
    leaves = new.is_chart and (successor is None or successor.delivery is not CrdDelivery.TEMPLATE)
    return leaves and _may_be_in_upgraded_release(installed, old, new)


def _is_unowned(installed: Crd) -> bool:
    return installed.delivery is CrdDelivery.CRDS_FOLDER or (
        installed.is_live and installed.delivery is CrdDelivery.UNKNOWN
    )


def _may_be_in_upgraded_release(installed: Crd, old: Release, new: Release) -> bool:
    """Two releases can share an API group. The one being upgraded owns the CRDs that the new chart still has."""
    upgraded = {release_of(crd.data) for name, crd in old.crds.items() if name in new.crds} - {None}
    return not upgraded or release_of(installed.data) in {*upgraded, None}


def _content(crd: Crd) -> object:
    """Leaves out what a server fills in or omits, so that an installed CRD equals its file."""
    versions = {name: (v.get("schema"), crd.subresources(name)) for name, v in crd.versions.items()}
    return versions, crd.served_versions, crd.storage_version, crd.has_webhook
