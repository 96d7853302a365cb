"""Pairs what a repository deploys before and after a change, and renders no more than the change can affect."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

from seatrial.gitops.deployable import Deployable, text_at, version_changes
from seatrial.gitops.desired_state import DesiredState, Node
from seatrial.gitops.entry_points import ClusterNames
from seatrial.gitops.flux_sources import SOURCES
from seatrial.gitops.lookup import content_of, meets
from seatrial.model.change_summary import VersionChange
from seatrial.model.crd import KIND, served_types
from seatrial.model.document import Document, Json, ObjectRef, canonical, group_and_kind, scalars_in, split_api_version
from seatrial.model.paths import value_at

_REFERRED_KINDS = ("ConfigMap", "Secret", "ArtifactGenerator")
_SEARCH_BATCH = 4
COMMON_WORDS = frozenset({"io", "com", "dev", "org", "net", "sh", "k8s", "x", "networking", "storage", "toolkit"})
# These groups are not named after their charts. It only decides which charts are tried first.
_CHART_WORDS = {
    "monitoring.coreos.com": ("prometheus",),
    "postgresql.cnpg.io": ("cloudnative",),
    "gateway.networking.k8s.io": ("gateway", "traefik"),
    "snapshot.storage.k8s.io": ("snapshotter",),
    "argoproj.io": ("argo", "argocd"),
}
Identity = tuple[str, str, str, str]


@dataclass(frozen=True)
class NodePair:
    """One side is missing if the change adds or removes the deployable."""

    old: Node | None
    new: Node | None

    @property
    def node(self) -> Node:
        node = self.new or self.old
        assert node
        return node

    @property
    def nodes(self) -> list[Node]:
        return [node for node in (self.old, self.new) if node]

    @property
    def is_changed(self) -> bool:
        return not (self.old and self.new and _inputs(self.old.deployable) == _inputs(self.new.deployable))

    @property
    def is_rendered(self) -> bool:
        return all(node.is_rendered for node in self.nodes)

    @property
    def failed(self) -> list[Node]:
        """Returns the sides that could not be rendered. A download that both lack is no part of the change."""
        old, new = (node.rendering.missed if node else None for node in (self.old, self.new))
        return [] if old and old == new else [node for node in self.nodes if node.rendering.failure]

    @property
    def versions(self) -> list[VersionChange]:
        return version_changes(self.old.deployable, self.new.deployable) if self.old and self.new else []


class Comparison:
    def __init__(self, before: DesiredState, after: DesiredState) -> None:
        self.before, self.after = before, after
        self.pairs: list[NodePair] = []
        self._pair_of: dict[Node, NodePair] = {}
        self._unexpanded: dict[DesiredState, set[Hashable]] = {}
        self._woken_for: set[str] = set()
        clusters = ClusterNames(before.entry_points.cluster_folders(), after.entry_points.cluster_folders())
        for side in (before, after):
            side.start(clusters)
        self.render(())

    @property
    def changed(self) -> list[NodePair]:
        return [pair for pair in self.pairs if pair.is_changed]

    @property
    def clusters(self) -> list[str]:
        return sorted({pair.node.cluster for pair in self.pairs} - {""})

    def pair_of(self, node: Node) -> NodePair:
        return self._pair_of[node]

    def in_cluster(self, cluster: str) -> list[NodePair]:
        return [pair for pair in self.pairs if pair.node.is_in(cluster)]

    def is_known(self, pair: NodePair) -> bool:
        """Nothing follows from what is missing from a rendering that failed, or from one that it leads to."""
        lineage = [self.pair_of(above) for node in pair.nodes for above in node.lineage]
        if pair.old and pair.new:
            return not (pair.failed or any(node.rendering.is_unbuilt for one in lineage for node in one.nodes))
        # What an ApplicationSet or a helmfile gives has other names once that cannot be expanded.
        side, other = (self.before, self.after) if pair.old else (self.after, self.before)
        is_unexpanded = any(_maker(side, node) in self._unexpanded[other] for node in pair.node.lineage)
        return not (is_unexpanded or any(one.failed for one in lineage))

    def render(self, pairs: Iterable[NodePair]) -> None:
        """Renders these on both sides, and then all that turns out to have changed."""
        wanted = list(pairs)
        if self.pairs and all(pair.is_rendered for pair in wanted):
            return
        while True:
            self.before.render(pair.old for pair in wanted if pair.old)
            self.after.render(pair.new for pair in wanted if pair.new)
            self._match()
            unfinished = (pair for pair in self.pairs if not pair.is_rendered)
            wanted = [pair for pair in unfinished if pair.is_changed or any(one.is_rendered for one in pair.nodes)]
            # A deployable that seems to be added may only have moved, from an overlay that is not rendered yet.
            wanted = [pair for pair in wanted if not pair.node.deployable.is_remote] or self._users() or wanted
            if not wanted:
                return

    def render_files(self, cluster: str, paths: Iterable[str]) -> None:
        """Renders what reads these files in a cluster."""
        self.render(self.pair_of(node) for node in self.after.reading(paths) if node.is_in(cluster))

    def render_crd_files(self, cluster: str, groups: set[str]) -> None:
        index = self.after.index
        self.render_files(cluster, index.matching(rf"kind\W+{KIND}\b") & index.naming_groups(groups))

    def render_cluster(self, cluster: str) -> None:
        while left := [pair for pair in self.in_cluster(cluster) if not pair.is_rendered]:
            self.render(left)

    def find_crds(self, cluster: str, types: set[tuple[str, str]], is_thorough: bool = True) -> None:
        """Renders a cluster's deployables, the likeliest first, until it has a CRD for each group and kind."""
        self.render_crd_files(cluster, {group for group, _ in types})
        if missing := types - self.defined(cluster) if is_thorough else types:
            words = "|".join(sorted(map(re.escape, _chart_words(missing))))
            self.render_files(cluster, self.after.index.matching(rf"\b(chart|url)\W[^\n]{{0,200}}\b({words})\b"))
        if not is_thorough:
            self._render_likely(cluster, types)
        while is_thorough and (missing := types - self.defined(cluster)):
            left = [pair for pair in self.in_cluster(cluster) if not pair.is_rendered]
            if not left:
                return
            # An overlay costs no download, and shows the names of its charts.
            local = [pair for pair in left if not pair.node.deployable.is_remote]
            self.render(_likely(left, missing) or local or left[:_SEARCH_BATCH])

    def served(self, side: DesiredState, cluster: str) -> set[str]:
        """Returns the types that a cluster serves, as far as that is known without a further download."""
        nodes = side.in_cluster(cluster)
        crds = [crd for node in nodes for crd in node.crds.values()]
        defined = {crd.group for crd in crds}
        asked = {one for node in nodes if node.rendering.chart for one in node.rendering.chart.asked_types}
        left = [pair for pair in self.in_cluster(cluster) if not pair.is_rendered]
        assumed = {one for one in asked if "." in one and _likely(left, {(one.partition("/")[0], "")})}
        others = {one for one in side.index.types | assumed if one.partition("/")[0] not in defined}
        return others.union(served_types(crds))

    def _render_likely(self, cluster: str, types: set[tuple[str, str]]) -> None:
        while likely := _likely([pair for pair in self.in_cluster(cluster) if not pair.is_rendered], types):
            self.render(likely)

    def defined(self, cluster: str) -> set[tuple[str, str]]:
        """Returns the group and the kind of each CRD that has been rendered for it."""
        return {(crd.group, crd.kind) for node in self.after.in_cluster(cluster) for crd in node.crds.values()}

    def _users(self) -> list[NodePair]:
        """Returns the overlays that may refer to a source, a ConfigMap or a Secret that has changed."""
        names = {name for pair in self.changed for name in _changed_names(pair)} - self._woken_for
        if not names:
            return []
        self._woken_for |= names
        index, choices = self.after.index, "|".join(sorted(map(re.escape, names)))
        paths = index.matching(rf"\bname\W+({choices})(?![\w.-])|\bname\W+[\w.-]*\$\{{")
        paths &= index.matching("sourceRef|chartRef|valuesFrom")
        found = []
        for pair in (pair for pair in self.pairs if not pair.is_rendered):
            # The patches and the variables of a deployer can add a reference too.
            texts = " ".join(str(text) for one in pair.node.read[:1] for text in scalars_in(one.data.get("spec")))
            is_patched = bool(pair.node.read) and "patches" in pair.node.read[0].data.get("spec", ())
            is_named = is_patched and not names.isdisjoint(re.findall(r"[\w.-]+", texts))
            if is_named or not paths.isdisjoint(pair.node.deployable.files):
                found.append(pair)
        return found

    def _match(self) -> None:
        old, new = list(self.before.nodes.values()), list(self.after.nodes.values())
        partners: dict[Node, Node] = {}
        for trait in _TRAITS:
            waiting: dict[Hashable, list[Node]] = defaultdict(list)
            for node in reversed(old):
                waiting[trait(node)].append(node)
            for node in new:
                if (own := trait(node)) and (
                    found := [one for one in waiting[own] if meets(one.cluster, node.cluster)]
                ):
                    partners[node] = found[-1]
                    waiting[own].remove(found[-1])
            taken = set(partners.values())
            old, new = [node for node in old if node not in taken], [node for node in new if node not in partners]
        self.pairs = [NodePair(partners.get(node), node) for node in self.after.nodes.values()]
        self.pairs += [NodePair(node, None) for node in old]
        self._pair_of = {node: pair for pair in self.pairs for node in pair.nodes}
        for side in (self.before, self.after):
            alone = (node for node in side.nodes.values() if len(self.pair_of(node).nodes) == 1)
            self._unexpanded[side] = {_maker(side, node) for node in alone if node.rendering.failure}


def _maker(side: DesiredState, node: Node) -> Hashable:
    """Returns the object or the file that gives a deployable."""
    return (node.key[0], identity_of(node.read[0].data)) if node.read else side.roots[node.name]


def _same_chart(node: Node) -> Hashable:
    """A Helm release of another name, with the same chart and values, is the old one renamed."""
    deployable = node.deployable
    values = canonical([value_at(one.data, ("spec", "values")) for one in node.read[:1]])
    return deployable.policy.runs_helm and (node.cluster, _chart_names(deployable) or deployable.files, values)


def _same_source(node: Node) -> Hashable:
    """A source of an Argo CD application gets another name when the application gains a source, or moves to a set."""
    deployable = node.deployable
    source = _chart_names(deployable) or deployable.files
    return deployable.policy.identity and (node.cluster, deployable.policy.identity, source)


# A node of the other side is the same one if it has the first of these in common with it.
_TRAITS: tuple[Callable[[Node], Hashable], ...] = (
    lambda node: (node.key, node.cluster),
    lambda node: (node.name, node.cluster, node.deployable.fingerprint),
    lambda node: (node.name, node.cluster),
    lambda node: node.key,
    lambda node: node.deployable.policy.runs_helm and (node.cluster, node.deployable.policy.identity),
    _same_chart,
    _same_source,
)


def _chart_names(deployable: Deployable) -> tuple[str, ...]:
    return tuple(name for name, _ in deployable.versions)


def identity_of(data: Json, namespace: str = "") -> Identity:
    """It is the same for each version of one object."""
    ref = ObjectRef.of(data)
    return split_api_version(ref.api_version)[0], ref.kind, ref.namespace or namespace, ref.name or ""


def _inputs(deployable: Deployable) -> object:
    return deployable.fingerprint, deployable.name, deployable.follows, deployable.policy.identity, deployable.namespace


def _changed_names(pair: NodePair) -> Iterator[str]:
    old, new = (
        {identity_of(one.data): content_of(one) for one in node.documents if _is_referred_to(one)} if node else {}
        for node in (pair.old, pair.new)
    )
    # What a chart renders is no input of a deployer in practice, and differs with each random password.
    if not pair.node.deployable.has_chart:
        yield from (identity[3] for identity in old.keys() | new.keys() if old.get(identity) != new.get(identity))


def _is_referred_to(document: Document) -> bool:
    group, kind = group_and_kind(document.data)
    return (group == SOURCES or kind in _REFERRED_KINDS) and bool(text_at(document.data, "metadata", "name"))


def _likely(pairs: list[NodePair], types: set[tuple[str, str]]) -> list[NodePair]:
    """Returns those that are named most like one of the groups."""
    wanted, scores = _chart_words(types), {}
    for pair in pairs:
        deployable = pair.node.deployable
        own = _words(" ".join([pair.node.name.rpartition("/")[2], *_chart_names(deployable)]))
        around = _words(" ".join([pair.node.name, deployable.where.file or ""]))
        scores[pair] = len(own & wanted), -len(own - wanted) if own & wanted else 0, len(around & wanted)
    best = max(scores.values(), default=(0, 0, 0))
    return [pair for pair, score in scores.items() if score == best and any(best)][:_SEARCH_BATCH]


def _chart_words(types: set[tuple[str, str]]) -> set[str]:
    """Returns the words that the name of a chart with these CRDs may have."""
    words = {word for group, _ in types for word in (*_CHART_WORDS.get(group, ()), *_words(group))} - COMMON_WORDS
    return words | {f"{kind.lower()}s" for _, kind in types if kind}


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))
