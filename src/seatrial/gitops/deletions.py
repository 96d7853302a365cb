"""Works out what the GitOps tools delete because of a change, and which releases they remove and install again."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from seatrial.gitops.comparison import Comparison, Identity, NodePair, identity_of
from seatrial.gitops.deployable import sentence
from seatrial.gitops.desired_state import Node
from seatrial.model.crd import KIND, CrdDelivery
from seatrial.model.document import Document, Json, ObjectRef
from seatrial.model.findings import Finding, Severity
from seatrial.model.rules.releases import DELETES_DATA, REINSTALLED
from seatrial.model.text import join_names

DATA_KINDS = (KIND, "Namespace", "PersistentVolumeClaim")
_KEEP_FIX = (
    "If that is not meant, first merge a change that turns off pruning for it, or else accept it with an exception."
)
_MOVE_FIXES = {
    "Flux": "Move it in two steps: first merge `prune: false` for the Kustomization that has it now, "
    "and then this change.",
    "Argo CD": "Move it in two steps: first merge its annotation argocd.argoproj.io/sync-options: "
    "Prune=false,Delete=false, and then this change.",
}
_FINALIZER_FIX = (
    "First merge a change that takes the finalizer off the Application, or that sets preserveResourcesOnDeletion in "
    "its ApplicationSet. Then merge this one, with the old helm.releaseName."
)
_RENAME_FIX = (
    "Keep the old names, as with releaseName and storageNamespace. To rename a HelmRelease alone, first merge "
    "`suspend: true` for the old one."
)


class Deletions:
    """It is about one cluster."""

    def __init__(self, comparison: Comparison, cluster: str) -> None:
        self._comparison, self._cluster = comparison, cluster
        self._pairs = [pair for pair in comparison.in_cluster(cluster) if comparison.is_known(pair)]
        self._identities: dict[Node, set[Identity]] = {}

    def deletes(self, pair: NodePair, data: Json, delivery: CrdDelivery) -> bool:
        """Says whether the tool deletes an object that `pair` had and has no more, unless another takes it over."""
        assert pair.old
        policy = pair.old.deployable.policy
        # Helm never deletes what came from a hook or from the crds/ folder.
        if policy.runs_helm and delivery is not CrdDelivery.TEMPLATE:
            return False
        if successor := pair.new or self._same_application(pair.old):
            return successor.deployable.policy.prunes and not policy.spares_from_pruning(data)
        return self.is_uninstalled(pair.old) and not policy.spares_from_cascade(data)

    def is_uninstalled(self, node: Node) -> bool:
        """It takes a node that the change removes or renames."""
        if not node.deployable.policy.cascades or node.bootstraps:
            return False
        # A deployer that is sent to another cluster leaves behind what it has in this one.
        moved = self._comparison.after.nodes.get(node.key)
        if moved and moved.cluster != node.cluster:
            return False
        if node.parent is None:
            return True
        above, deployer = self._comparison.pair_of(node.parent), node.read[0].data
        if above.new and identity_of(deployer) in self._identities_of(above.new):
            return True
        return self.deletes(above, deployer, CrdDelivery.TEMPLATE)

    def reinstall_cause(self, pair: NodePair) -> tuple[str, str] | None:
        """Returns why a release that stays in the repository is removed and installed again, and the way round it."""
        if not (pair.old and pair.new and self._comparison.is_known(pair)):
            return None
        old, new = pair.old.deployable, pair.new.deployable
        if old.policy.runs_helm and new.policy.runs_helm and old.name == new.name:
            changes = [what for what, value in new.policy.identity if dict(old.policy.identity).get(what) != value]
            charts = {node.rendering.chart.name for node in pair.nodes if node.rendering.chart}
            if new.policy.is_tied_to_chart and len(charts) > 1:
                changes.append("chart's name")
            if changes:
                return f"uninstalls it and installs it again, because its {changes[0]} changes", _RENAME_FIX
        if not (pair.old.parent and pair.new.parent and self.is_uninstalled(pair.old)):
            return None
        if identity_of(pair.old.read[0].data) != identity_of(pair.new.read[0].data):
            fix = _RENAME_FIX if old.policy.tool == "Flux" else _FINALIZER_FIX
            return f"uninstalls {old.name}, whose place it takes", fix
        source, target = pair.old.parent, pair.new.parent
        if source.deployable.policy.races and source.name != target.name and target.parent:
            return f"may uninstall it as it moves from {source.name} to {target.name}", _MOVE_FIXES[
                source.deployable.policy.tool
            ]
        return None

    def findings(self) -> Iterator[Finding]:
        for pair in self._pairs:
            if pair.old and (found := self.reinstall_cause(pair)):
                yield from self._reinstalled(pair, *found)
            elif pair.old and not pair.new and (renamed := self._renamed_application(pair.old)):
                cause = f"deletes {pair.old.name}, whose place it takes"
                yield from self._reinstalled(NodePair(pair.old, renamed), cause, _FINALIZER_FIX)
            elif pair.old and pair.is_changed and pair.old.deployable.policy.tool:
                yield from self._lost_data(pair)

    def _reinstalled(self, pair: NodePair, cause: str, fix: str) -> Iterator[Finding]:
        assert pair.old
        assert pair.new
        lost = [str(ObjectRef.of(one.data)) for one in self._data_in(pair.old)]
        effect = f"That deletes {join_names(lost, 3)}, with all that it holds" if lost else "It is down meanwhile"
        message = sentence(f"{pair.new.name}: {pair.old.deployable.policy.tool} {cause}. {effect}")
        severity, where = Severity.ERROR if lost else Severity.WARNING, pair.new.read[0] if pair.new.read else None
        location = where.origin.start if where else pair.new.deployable.where
        yield REINSTALLED.finding(message, fix=fix, severity=severity, location=location, variant=pair.new.name)

    def _data_in(self, node: Node) -> Iterator[Document]:
        policy = node.deployable.policy
        for document, delivery in node.rendering.documents:
            is_managed = delivery is CrdDelivery.TEMPLATE or not policy.runs_helm
            if document.data["kind"] in DATA_KINDS and is_managed and not policy.spares_from_cascade(document.data):
                yield document

    def _lost_data(self, pair: NodePair) -> Iterator[Finding]:
        """What an upgrade by Helm deletes is found by running it, and a CRD that goes is checked with its objects."""
        assert pair.old
        old, policy = pair.old, pair.old.deployable.policy
        kept = self._identities_of(pair.new) if pair.new else set()
        is_upgraded = policy.runs_helm and pair.new and pair.new.deployable.policy.runs_helm
        for document, delivery in () if is_upgraded else old.rendering.documents:
            data, identity = document.data, identity_of(document.data)
            if data["kind"] not in DATA_KINDS or identity in kept or not self.deletes(pair, data, delivery):
                continue
            holders, where = self._holders.get(identity, []), pair.node.deployable.where
            about: Json = {"object": ObjectRef.of(data), "location": where}
            if not holders and data["kind"] != KIND:
                cause = f"{old.name} no longer has it" if pair.new else f"{old.name} is removed"
                yield DELETES_DATA.finding(f"{policy.tool} deletes it, since {cause}.", fix=_KEEP_FIX, **about)
            elif (
                holders
                and policy.races
                and not any(self._had(one, identity) or _is_one_unit(one, old) for one in holders)
            ):
                message = f"{policy.tool} may delete it before {holders[0].name} takes it over from {old.name}."
                yield REINSTALLED.finding(message, fix=_MOVE_FIXES[policy.tool], severity=Severity.ERROR, **about)

    def _had(self, node: Node, identity: Identity) -> bool:
        old = self._comparison.pair_of(node).old
        return old is not None and identity in self._identities_of(old)

    def _same_application(self, node: Node) -> Node | None:
        """The sources of one Argo CD application are pruned together."""
        policy = node.deployable.policy
        return self._applications.get(policy.identity) if policy.identity and not policy.runs_helm else None

    def _renamed_application(self, node: Node) -> Node | None:
        """Returns the new Argo CD application that has the source and the namespace of one that is deleted."""

        def source_of(one: Node) -> object:
            deployable = one.deployable
            charts = [name for name, _ in deployable.versions]
            return deployable.policy.tool, deployable.namespace, charts or deployable.files

        policy = node.deployable.policy
        if policy.runs_helm or not policy.identity or self._same_application(node) or not self.is_uninstalled(node):
            return None
        added = (pair.new for pair in self._pairs if pair.new and not pair.old)
        return next((one for one in added if source_of(one) == source_of(node)), None)

    @cached_property
    def _applications(self) -> dict[object, Node]:
        return {node.deployable.policy.identity: node for node in self._comparison.after.in_cluster(self._cluster)}

    @cached_property
    def _holders(self) -> dict[Identity, list[Node]]:
        """This maps each object that holds data to the nodes that have it after the change."""
        holders = defaultdict(list)
        for node in self._comparison.after.in_cluster(self._cluster):
            for document in (one for one in node.documents if one.data["kind"] in DATA_KINDS):
                holders[identity_of(document.data)].append(node)
        return holders

    def _identities_of(self, node: Node) -> set[Identity]:
        if node not in self._identities:
            self._identities[node] = {identity_of(one.data) for one in node.documents}
        return self._identities[node]


def _is_one_unit(one: Node, other: Node) -> bool:
    """They have one name, or are sources of one Argo CD application."""
    identity = one.deployable.policy.identity
    return one.name == other.name or (bool(identity) and identity == other.deployable.policy.identity)


def render_what_may_be_lost(comparison: Comparison, cluster: str) -> None:
    """Renders each release that may be reinstalled, and each overlay that may still have an object that goes."""
    deletions, index = Deletions(comparison, cluster), comparison.after.index
    comparison.render([pair for pair in comparison.in_cluster(cluster) if deletions.reinstall_cause(pair)])
    gone: set[Identity] = set()
    for pair in (pair for pair in comparison.changed if pair.old and pair.node.is_in(cluster)):
        old, new = (
            {identity_of(one.data) for one in node.documents} if node else set() for node in (pair.old, pair.new)
        )
        gone |= {identity for identity in old - new if identity[1] in DATA_KINDS}
    for kind in {kind for _, kind, _, _ in gone}:
        comparison.render_files(cluster, index.matching(rf"kind\W+{kind}\b"))
