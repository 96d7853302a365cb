"""Pairs each CRD that a cluster has before the change with what takes its place, wherever that comes from."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from seatrial.gitops.comparison import Comparison, NodePair
from seatrial.gitops.deletions import Deletions
from seatrial.gitops.desired_state import DesiredState, Node
from seatrial.model.crd import Crd, CrdDelivery
from seatrial.model.document import canonical
from seatrial.model.release import CrdPolicy, Release
from seatrial.schema.changes import Effect
from seatrial.schema.compare import compare_releases


@dataclass(frozen=True)
class CrdPair:
    name: str
    # This is what installs the new one, if there is one.
    node: Node
    old: Crd | None
    new: Crd | None
    # This says why it may be deleted although the repository still has it.
    prune_risk: str = ""

    @property
    def content(self) -> object:
        """It is equal for pairs that are the same upgrade."""
        return tuple(
            crd and (canonical(crd.spec), crd.delivery, str(crd.annotations.get("helm.sh/resource-policy")))
            for crd in (self.old, self.new)
        )

    @property
    def is_change(self) -> bool:
        if not (self.old and self.new):
            return True
        leaves_templates = self.old.delivery is CrdDelivery.TEMPLATE and self.new.delivery is not CrdDelivery.TEMPLATE
        return self.old.spec != self.new.spec or leaves_templates

    @property
    def can_affect_objects(self) -> bool:
        """A new CRD, a new optional field or a looser rule cannot."""
        old, new = (Release("", {self.name: crd} if crd else {}) for crd in (self.old, self.new))
        return bool(self.old) and any(one.effect is not Effect.NOTHING for one in compare_releases(old, new))


def pair_crds(comparison: Comparison, cluster: str) -> list[CrdPair]:
    """Returns only the pairs that changed, or whose CRD may be pruned."""
    changed = (pair for pair in comparison.changed if pair.new)
    replacing = [pair for pair in changed if pair.node.deployable.policy.may_replace_crds[1 if pair.old else 0]]
    nodes = {node for pair in replacing for node in pair.nodes}
    old, new = (crds_by_name(side, cluster, nodes) for side in (comparison.before, comparison.after))
    pairing = _Pairing(comparison, Deletions(comparison, cluster))
    found = (pair for name in sorted(old.keys() | new.keys()) for pair in pairing.pairs(name, old[name], new[name]))
    found = (pair for pair in found if not _is_skipped_at_install(pair, comparison.pair_of(pair.node)))
    return [_as_delivered(pair, comparison.pair_of(pair.node)) for pair in found if pair.is_change or pair.prune_risk]


def crds_by_name(state: DesiredState, cluster: str, replacing: Collection[Node] = ()) -> dict[str, dict[Node, Crd]]:
    """A chart's crds/ folder does not count beside something that writes the same CRD.

    Those of `replacing` may be written over it, so they count where they differ from it.
    """
    found: dict[str, dict[Node, Crd]] = defaultdict(dict)
    for node in state.in_cluster(cluster):
        for name, crd in node.crds.items():
            found[name][node] = crd
    for name, installers in found.items():
        written: dict[str, list[Crd]] = defaultdict(list)
        for node, crd in installers.items():
            if not _is_only_created(crd):
                written[node.cluster or node.key[0]].append(crd)
        found[name] = {}
        for node, crd in installers.items():
            others = written[node.cluster or node.key[0]] if _is_only_created(crd) else []
            if not others or (node in replacing and all(crd.spec != other.spec for other in others)):
                found[name][node] = crd
    return found


def _is_only_created(crd: Crd) -> bool:
    return crd.delivery is CrdDelivery.CRDS_FOLDER


def _is_skipped_at_install(pair: CrdPair, installer: NodePair) -> bool:
    is_from_folder = bool(pair.new and _is_only_created(pair.new))
    return is_from_folder and installer.old is None and pair.node.deployable.policy.crds[0] is CrdPolicy.SKIP


def _as_delivered(pair: CrdPair, installer: NodePair) -> CrdPair:
    """What is missing from a crds/ folder is created by a first install, and by Flux's policy Create."""
    if pair.old or not pair.new or not _is_only_created(pair.new):
        return pair
    is_created = installer.old is None or pair.node.deployable.policy.crds[1] is CrdPolicy.CREATE
    return replace(pair, new=_plain(pair.new)) if is_created else pair


def _plain(crd: Crd) -> Crd:
    return replace(crd, delivery=CrdDelivery.UNKNOWN)


class _Pairing:
    def __init__(self, comparison: Comparison, deletions: Deletions) -> None:
        self._comparison, self._deletions = comparison, deletions
        self._orphaned = _detached(comparison.before, comparison.after)
        # These are the reverse, as when a repository keeps a folder for each release and moves from one to the next.
        self._adopted = _detached(comparison.after, comparison.before)

    def pairs(self, name: str, old: dict[Node, Crd], new: dict[Node, Crd]) -> Iterator[CrdPair]:
        pair_of, is_known = self._comparison.pair_of, self._comparison.is_known
        kept = {node: successor for node in old if (successor := pair_of(node).new) and successor in new}
        yield from (CrdPair(name, successor, old[node], new[successor]) for node, successor in kept.items())
        lost = [node for node in old if node not in kept and is_known(pair_of(node))]
        lost = [node for node in lost if not (node.key[0] in self._adopted and kept)]
        gained = [node for node in new if node not in kept.values() and is_known(pair_of(node))]
        for node in lost:
            yield from self._successors(name, node, old[node], gained, new)
        for node in () if lost else gained:
            if not (old and node.key[0] in self._orphaned):
                # A second installer overwrites the first one's CRD.
                installed: list[Crd | None] = [_plain(crd) for crd in old.values()]
                yield from (CrdPair(name, node, crd, new[node]) for crd in installed or [None])

    def _successors(
        self, name: str, node: Node, crd: Crd, gained: list[Node], new: dict[Node, Crd]
    ) -> Iterator[CrdPair]:
        pair = self._comparison.pair_of(node)
        is_deleted = self._deletions.deletes(pair, crd.data, crd.delivery)
        # Helm deletes what leaves a release, whoever installs it next.
        is_deleted_by_helm = is_deleted and crd.delivery is CrdDelivery.TEMPLATE
        for successor in gained:
            is_orphaned = successor.key[0] in self._orphaned and successor.key[0] != node.key[0]
            risk = f"{node.key[0]} no longer leads to it" if is_orphaned else ""
            yield CrdPair(name, successor, crd if is_deleted_by_helm else _plain(crd), _plain(new[successor]), risk)
        if gained:
            return
        if is_deleted and (not new or is_deleted_by_helm):
            yield CrdPair(name, pair.node, crd, None)
        elif new:
            other = next(iter(new))
            if is_deleted and not other.cluster:
                yield CrdPair(name, pair.node, crd, crd, f"only {other.name} still has it, perhaps for another cluster")
            yield CrdPair(name, pair.node, _plain(crd), _plain(new[other]))


def _detached(first: DesiredState, second: DesiredState) -> set[str]:
    """Returns the entry points of `second` that are part of something else in `first`."""
    return {name for name in second.roots.keys() - first.roots.keys() if second.roots[name] in first.readers}
