"""Finds the health checks, patch targets and owner references that name a version which a change stops serving."""

import posixpath
from collections.abc import Iterator
from typing import Any

from seatrial.gitops.crd_pairs import CrdPair
from seatrial.gitops.deployable import text_at
from seatrial.gitops.desired_state import DesiredState
from seatrial.model.document import Document, Location, split_api_version
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.paths import ANY, FieldPath, find
from seatrial.model.reading import parse
from seatrial.model.rules.releases import REFERENCE_UNSERVED
from seatrial.sources.files import KUSTOMIZATIONS

_HEALTH_CHECK = "This health check", "so it never passes"
_PATCH = "This patch", "so it matches nothing once the objects have moved"
_OF_ANY_OBJECT: dict[FieldPath, tuple[str, str]] = {
    ("metadata", "ownerReferences", ANY): ("This owner reference", "so its owner is not found")
}
_OF_FLUX: dict[FieldPath, tuple[str, str]] = {
    ("spec", "healthChecks", ANY): _HEALTH_CHECK,
    ("spec", "healthCheckExprs", ANY): _HEALTH_CHECK,
    ("spec", "patches", ANY, "target"): _PATCH,
    ("spec", "postRenderers", ANY, "kustomize", "patches", ANY, "target"): _PATCH,
}
_OF_ARGO: dict[FieldPath, tuple[str, str]] = {
    ("spec", "source", "kustomize", "patches", ANY, "target"): _PATCH,
    ("spec", "sources", ANY, "kustomize", "patches", ANY, "target"): _PATCH,
}
_OF_KUSTOMIZATION: dict[FieldPath, tuple[str, str]] = {
    ("patches", ANY, "target"): _PATCH,
    ("patchesJson6902", ANY, "target"): _PATCH,
    ("replacements", ANY, "targets", ANY, "select"): _PATCH,
}


def unserved_references(state: DesiredState, cluster: str, pairs: list[CrdPair]) -> Iterator[Finding]:
    gone = {
        (pair.old.group, version, kind): pair
        for pair in pairs
        if pair.old
        for version in pair.old.served_versions
        if not (pair.new and version in pair.new.served_versions)
        # A patch can select by group and version alone.
        for kind in (pair.old.kind, "")
    }
    for where, (what, effect), reference in _references(state, cluster) if gone else ():
        group, version = split_api_version(text_at(reference, "apiVersion"))
        group, version = group or text_at(reference, "group"), version or text_at(reference, "version")
        if pair := gone.get((group, version, text_at(reference, "kind"))):
            served = pair.new.served_versions if pair.new else []
            named = " ".join(filter(None, [f"{group}/{version}", text_at(reference, "kind")]))
            yield REFERENCE_UNSERVED.finding(
                f"{what} names {named}, which is no longer served, {effect}.",
                fix=f"Name the version {served[0]}." if served else "Remove it.",
                crd=pair.name,
                version=version,
                location=where,
                variant=f"{where.file} {what} {text_at(reference, 'name')}",
            )


def _references(state: DesiredState, cluster: str) -> Iterator[tuple[Location, tuple[str, str], Any]]:
    nodes = state.in_cluster(cluster)
    for document in (document for node in nodes for document in node.documents):
        group = split_api_version(document.data["apiVersion"])[0]
        own = _OF_FLUX if group.endswith(".fluxcd.io") else _OF_ARGO if group == "argoproj.io" else {}
        yield from _in_document(document, _OF_ANY_OBJECT | own)
    files = {path for node in nodes for path in node.deployable.files if posixpath.basename(path) in KUSTOMIZATIONS}
    for path in sorted(files):
        try:
            documents = list(parse(state.repository.snapshot.text(path), path))
        except SeatrialError:
            continue  # Its overlay is reported as one that does not build.
        for document in documents:
            yield from _in_document(document, _OF_KUSTOMIZATION)


def _in_document(
    document: Document, places: dict[FieldPath, tuple[str, str]]
) -> Iterator[tuple[Location, tuple[str, str], Any]]:
    for pattern, words in places.items():
        for path, reference in find(document.data, pattern):
            yield document.origin.locate(path), words, reference
