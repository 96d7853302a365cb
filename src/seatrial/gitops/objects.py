"""Gathers the custom objects that a cluster gets after a change, and notes which are edited or could not be seen."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from seatrial.gitops.comparison import Comparison, NodePair
from seatrial.gitops.crd_pairs import CrdPair, crds_by_name
from seatrial.gitops.deployable import Deployable, RenderResult, each_of, sentence, text_at
from seatrial.gitops.deployers import is_of_gitops_tool
from seatrial.gitops.desired_state import Node
from seatrial.gitops.lookup import proximity
from seatrial.model.crd import Crd, CrdDelivery
from seatrial.model.document import Document, Json, ObjectRef, canonical, group_and_kind, is_built_in
from seatrial.model.findings import Finding
from seatrial.model.managed_fields import version_of
from seatrial.model.release import SourceSummary, Unrendered
from seatrial.model.rules.objects import UNRENDERED, UNVERIFIED
from seatrial.model.text import join_names
from seatrial.sources.manifests import is_encrypted, skip_encrypted
from seatrial.sources.misspellings import KnownTypes

_RESOURCES_HINT = "or name all of your objects with --resources."
# Each edited object is known by its node and its content.
Edits = dict[tuple[Node, bytes], Document]


@dataclass(frozen=True)
class DeployedObject:
    document: Document
    node: Node
    # If the change adds or edits it, this is the CRD that its cluster has, before and after.
    edited_under: CrdPair | None


@dataclass
class ClusterObjects:
    deployed: list[DeployedObject] = field(default_factory=list)
    # The change adds or edits these, and the repository does not install their CRDs.
    without_crd: list[Document] = field(default_factory=list)
    # Each says why an edited object could not be tried.
    unverified: list[Finding] = field(default_factory=list)
    summary: SourceSummary = field(default_factory=SourceSummary)


def find_edits(comparison: Comparison, cluster: str) -> Edits:
    """Returns the custom objects that a deployable gains. One that only moves from another is deployed already."""
    pairs = [pair for pair in comparison.changed if pair.node.is_in(cluster)]
    before, after = comparison.before, comparison.after
    old = before.render_again([pair.old for pair in pairs if pair.old], comparison.served(before, cluster))
    new = after.render_again([pair.new for pair in pairs if pair.new], comparison.served(after, cluster))

    def contents(pair: NodePair) -> tuple[dict[bytes, Document], dict[bytes, Document]]:
        return _custom(old[pair.old]) if pair.old else {}, _custom(new[pair.new]) if pair.new else {}

    sides = {pair: contents(pair) for pair in pairs}
    moved = {content for had, has in sides.values() for content in had.keys() - has.keys()}
    return {
        (pair.node, content): document
        for pair, (had, has) in sides.items()
        for content, document in has.items()
        if content not in had and content not in moved
    }


def gather_objects(comparison: Comparison, cluster: str, edits: Edits, pairs: list[CrdPair]) -> ClusterObjects:
    """It takes what has been rendered."""
    objects, after = ClusterObjects(), comparison.after
    finder = _CrdFinder(comparison, cluster, pairs, objects)
    owners = {(node, content): finder.crd_of(node, document) for (node, content), document in edits.items()}
    nodes = [node for node in after.in_cluster(cluster) if node.is_rendered]
    changed = {node: None for node in nodes if comparison.pair_of(node).is_changed}
    # Charts render by what the cluster serves: the old CRDs, unless they are applied with the new ones.
    renderings = {node: node.rendering for node in nodes} | after.render_again(
        changed, comparison.served(after, cluster)
    )
    if any(pair.can_affect_objects for pair in pairs):
        others = [node for node in nodes if node not in changed]
        renderings |= after.render_again(others, comparison.served(comparison.before, cluster))
    for node, rendering in renderings.items():
        objects.summary.skipped += rendering.summary.skipped
        objects.summary.unrendered += [*rendering.summary.unrendered, *_unseen(node.deployable, rendering)]
        for document, _ in rendering.documents:
            is_custom = not is_built_in(document.data["apiVersion"])
            owner = owners.get((node, _content(document.data))) if is_custom and node in changed else None
            if not owner and skip_encrypted(document, objects.summary):
                continue
            if part := finder.known.misspelt(document):
                objects.summary.unrendered.append(part)
            if is_custom:
                objects.deployed.append(DeployedObject(document, node, owner))
    objects.summary.unrendered += _failures(renderings)
    return objects


def _custom(rendering: RenderResult) -> dict[bytes, Document]:
    return {
        _content(document.data): document
        for document, _ in rendering.documents
        if not is_built_in(document.data["apiVersion"]) and text_at(document.data, "metadata", "name")
    }


def _content(data: Json) -> bytes:
    """Leaves out labels and annotations, which a chart changes with each version and which no CRD checks."""
    return canonical(data | {"metadata": ObjectRef.of(data).to_json()})


class _CrdFinder:
    """Finds the CRD that each edited object has to fit."""

    def __init__(self, comparison: Comparison, cluster: str, pairs: list[CrdPair], objects: ClusterObjects) -> None:
        self._comparison, self._objects = comparison, objects
        self._changed = {(pair.node, pair.name): pair for pair in pairs}
        self._crds: dict[tuple[str, str], list[tuple[Node, Crd]]] = defaultdict(list)
        for installers in crds_by_name(comparison.after, cluster).values():
            for node, crd in installers.items():
                self._crds[crd.group, crd.kind].append((node, crd))
        self._removed = {(pair.old.group, pair.old.kind): pair for pair in pairs if pair.old and not pair.new}
        self.known = KnownTypes(
            (f"{crd.group}/{version}", crd.kind)
            for installers in self._crds.values()
            for _, crd in installers
            for version in crd.versions
        )
        self._failed = [
            node.name
            for node in comparison.after.in_cluster(cluster)
            if node.deployable.may_hold_objects and node.rendering.failure and node.rendering.failed_kinds is None
        ]

    def crd_of(self, node: Node, document: Document) -> CrdPair | None:
        kind = group_and_kind(document.data)
        candidates = self._nearest(node, self._crds[kind])
        if not candidates and kind in self._removed:
            return None
        misspelt = None if candidates else self.known.misspelt(document)
        if not (candidates or misspelt) and (is_of_gitops_tool(document) or not self._failed):
            if not is_of_gitops_tool(document):
                self._objects.without_crd.append(document)
            return None
        # An overlay that failed is unverified as a whole, and what could be read of it may lack its patches.
        if node.rendering.is_unbuilt:
            return None
        deployable = node.deployable
        fix = "The change adds or edits it. Try it with `kubectl apply --server-side --dry-run=server`."
        if misspelt:
            cause = f"{misspelt.what} matches no CRD. {misspelt.remedy}"
        elif not candidates:
            cause = f"Its CRD was not found, and may be in {join_names(self._failed, 3)}, which could not be rendered"
            fix = "Make that render here. If it cannot be downloaded, give its address under `mirrors` in the settings."
        elif any(other.new and candidates[0].new and other.new.spec != candidates[0].new.spec for other in candidates):
            installers = join_names((pair.node.name for pair in candidates), 3)
            cause = f"Nothing says which of these gives its cluster the CRD: {installers}"
        elif is_encrypted(document) and not _was_never_served(document, candidates[0]):
            cause = "It is encrypted"
        elif deployable.missing_values:
            cause = f"It comes from {deployable.name}, and {deployable.missing_values[0].cause}"
            fix = deployable.missing_values[0].remedy or fix
        else:
            return candidates[0]
        about: Json = {"object": ObjectRef.of(document.data), "location": document.origin.start}
        self._objects.unverified.append(UNVERIFIED.finding(sentence(cause), fix=fix, **about))
        return None

    def _nearest(self, node: Node, installers: list[tuple[Node, Crd]]) -> list[CrdPair]:
        """Returns those that share most of the way to the object. One that writes its CRD outranks the others."""

        def rank(installer: Node, crd: Crd) -> tuple[int, int, bool, bool]:
            is_written, is_changed = crd.delivery is not CrdDelivery.CRDS_FOLDER, (installer, crd.name) in self._changed
            nearness = (1, 0) if node.cluster and installer.cluster else proximity(node.key, installer.key)
            return *nearness, is_written, is_changed

        best = max((rank(*one) for one in installers), default=None)
        return [
            self._changed.get((installer, crd.name)) or CrdPair(crd.name, installer, crd, crd)
            for installer, crd in installers
            if rank(installer, crd) == best
        ]


def _was_never_served(document: Document, pair: CrdPair) -> bool:
    """Then its apiVersion alone decides, and no field of it is read."""
    return not any(crd and version_of(document.data) in crd.served_versions for crd in (pair.old, pair.new))


def _unseen(deployable: Deployable, rendering: RenderResult) -> Iterator[Unrendered]:
    """Yields what a chart that did render may deploy besides."""
    if not rendering.chart:
        return
    rendered = {document.data["kind"] for document, _ in rendering.documents}
    for missing in deployable.missing_values:
        fix = missing.remedy or f"Move the values that are no secret into the repository, {_RESOURCES_HINT}"
        message = sentence(f"{deployable.name} may deploy objects that were not seen: {missing.cause}")
        finding = UNRENDERED.finding(
            message, fix=fix, location=deployable.where, variant=f"{deployable.name} {missing.cause}"
        )
        # One value, as a password is, can switch a template on, but cannot spell out an object.
        is_any_kind = rendering.chart.is_any_kind and not missing.target
        yield _as_unrendered(finding, rendering.chart.kinds | rendered, is_any_kind)


def _failures(renderings: dict[Node, RenderResult]) -> Iterator[Unrendered]:
    """Yields one for each cause, since many releases can share a chart."""
    failed: dict[tuple[str, frozenset[str] | None], list[Node]] = defaultdict(list)
    for node, rendering in renderings.items():
        if rendering.failure and node.deployable.may_hold_objects:
            failed[rendering.failure, rendering.failed_kinds].append(node)
    for (failure, kinds), nodes in failed.items():
        subject = each_of(node.name for node in nodes)
        message = sentence(f"{subject} could not be rendered, so objects may have been missed: {failure}")
        fix = nodes[0].remedy or f"Make it render here, {_RESOURCES_HINT}"
        finding = UNRENDERED.finding(message, fix=fix, location=nodes[0].deployable.where, variant=nodes[0].name)
        yield _as_unrendered(finding, kinds or (), is_any_kind=kinds is None)


def _as_unrendered(finding: Finding, kinds: Iterable[str], is_any_kind: bool = False) -> Unrendered:
    assert finding.location
    where, named = finding.location, frozenset(kinds)
    return Unrendered(where, named, finding.message, finding.fix, is_any_kind=is_any_kind, finding=finding)
