"""Finds what a repository deploys to each cluster, on one side of a change.

It starts at the entry points, and follows each deployer to what it names. A deployable that leads to no other folder is
rendered only when something asks for it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from seatrial.gitops.deployable import (
    ANY_CLUSTER,
    UNKNOWN_ORIGIN,
    Deployable,
    RenderResult,
    fingerprint,
    text_at,
    variables_remedy,
)
from seatrial.gitops.deployers import FILE_READERS, deployables_of, is_deployer, may_name_folders, reading_order
from seatrial.gitops.entry_points import ClusterNames, EntryPoints, names_folder
from seatrial.gitops.file_index import FileIndex
from seatrial.gitops.flux_sources import SOURCES
from seatrial.gitops.lookup import Installed, Key, Lookup, Repository, content_of, meets
from seatrial.model.crd import API_VERSION, KIND, Crd, CrdDelivery
from seatrial.model.document import Document, Origin, group_and_kind
from seatrial.model.errors import SeatrialError
from seatrial.model.progress import Progress

_IS_ABOUT_DOWNLOAD = re.compile("could not (download|fetch)").search
_DEEPEST = 12
_MOST_DEPLOYABLES = 50_000
_IN_CLUSTER = "in-cluster"
# What these files hold bears on other deployables, in ways that a search for a name cannot foresee.
_ALWAYS_RENDERED = r"argocd\.argoproj\.io/secret-type|repoURL|\bname(Prefix|Suffix)\b"


@dataclass(eq=False)
class Node:
    """A node is a deployable in one cluster, as one entry point reaches it."""

    key: Key
    deployable: Deployable
    # With no name, it may be in any cluster.
    cluster: str
    parent: "Node | None" = None
    # These are the object that deploys it, and then those that the object refers to.
    read: tuple[Document, ...] = ()
    # It is the start of a cluster whose tool manages its own folder.
    bootstraps: str = ""
    is_rendered: bool = False
    rendering: RenderResult = field(default_factory=RenderResult)
    crds: dict[str, Crd] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.deployable.name

    @property
    def documents(self) -> list[Document]:
        return [document for document, _ in self.rendering.documents]

    @property
    def lineage(self) -> Iterator["Node"]:
        """Yields the node, and then each that leads to it."""
        yield self
        if self.parent:
            yield from self.parent.lineage

    @property
    def unknown_variables(self) -> set[str]:
        """Returns the variables in it whose values only the cluster knows."""
        inherited = self.parent.rendering.unknown_variables if self.parent else {}
        text = str([one.data for one in self.read]) if inherited else ""
        return {name for name in inherited if f"${{{name}}}" in text}.union(self.rendering.unknown_variables)

    @property
    def remedy(self) -> str:
        """Returns the next step, for a node that could not be rendered."""
        deployable = self.deployable
        if deployable.remedy:
            return deployable.remedy
        is_fetched = not _IS_ABOUT_DOWNLOAD(self.rendering.failure)
        if self.unknown_variables and (is_fetched or "${" in deployable.version + self.rendering.failure):
            return variables_remedy(self.unknown_variables)
        if not is_fetched:
            return "If its address cannot be reached from here, give another under `mirrors` in the settings."
        return next((one.remedy for one in deployable.missing_values), "")

    def is_in(self, cluster: str) -> bool:
        return meets(self.cluster, cluster)


class DesiredState:
    def __init__(
        self, repository: Repository, workers: Executor, progress: Progress, before: "DesiredState | None" = None
    ) -> None:
        self.repository, self._workers, self._progress, self._before = repository, workers, progress, before
        self.index = FileIndex(repository.snapshot, repository.remotes)
        self.entry_points = EntryPoints(repository, self.index)
        self.nodes: dict[Key, Node] = {}
        # This maps each file to the nodes that read it.
        self.readers: dict[str, list[Node]] = defaultdict(list)
        # This holds the first file of each entry point, by its name.
        self.roots: dict[str, str] = {}
        # These are the digests of the objects that some deployer refers to.
        self.used: set[str] = set()
        # Some deployer deploys its manifests, so one that none reaches is not deployed.
        self.has_deployers = False
        self._named: dict[tuple[str, str], list[Node]] = defaultdict(list)
        self._rendered: dict[tuple[str, str], list[tuple[Key, Document]]] = defaultdict(list)
        self._deployers: dict[int, list[tuple[Node, Document]]] = defaultdict(list)
        self._reached: set[tuple[str, str, str, str]] = set()
        self._waiting: list[Node] = []
        self._clusters = ClusterNames(set(), set())

    def start(self, clusters: ClusterNames) -> None:
        """Finds every deployable that leads to a file of the repository."""
        self._clusters, points = clusters, self.entry_points
        for read in FILE_READERS:
            for path, deployable in read(self.repository):
                self._add_root(path, deployable)
        self.render(())
        if self.repository.options.render_command:
            self.has_deployers = True
            return
        started: list[str] = []
        while paths := points.next_deployers(self.readers):
            started += paths
            self._start_at(paths)
        self.has_deployers = any(node.deployable.syncs_repository for node in self.nodes.values())
        if self.has_deployers:
            # A deployer that cannot be read may deploy any manifest.
            self._start_at(points.next_beside(self.readers, started, any(map(_may_sync, self.nodes.values()))))
        else:
            while paths := points.next_of_all(self.readers):
                self._start_at(paths)

    def render(self, nodes: Iterable[Node]) -> None:
        """Renders these, and finds the deployables that they lead to."""
        self._waiting += nodes
        while self._waiting or self._deployers:
            batch, self._waiting = self._waiting, []
            self._render_batch(batch)
            if self._deployers:
                for node, document in self._deployers.pop(min(self._deployers)):
                    self._read(node, document)

    def render_again(self, nodes: Collection[Node], served: Collection[str]) -> dict[Node, RenderResult]:
        """Returns what each gives in a cluster that serves these types."""

        def render(node: Node) -> RenderResult:
            chart = node.rendering.chart
            if not node.deployable.has_chart or node.rendering.failure:
                return node.rendering
            asked = chart.asked_types.intersection(served) if chart and not chart.asks_any_type else served
            return self._result(node.deployable, tuple(asked)) if asked else node.rendering

        return dict(zip(nodes, self._workers.map(render, nodes), strict=True))

    def reading(self, paths: Iterable[str]) -> list[Node]:
        """Returns the nodes that read any of these files."""
        return list(dict.fromkeys(node for path in sorted(paths) for node in self.readers.get(path, ())))

    def in_cluster(self, cluster: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.is_in(cluster)]

    def sources(self) -> Iterator[tuple[Node, Document]]:
        """Yields the Flux sources that have been rendered."""
        for key, document in (pair for pairs in self._rendered.values() for pair in pairs):
            if group_and_kind(document.data)[0] == SOURCES:
                yield self.nodes[key], document

    def _start_at(self, paths: list[str]) -> None:
        for path in paths:
            for deployable in self.entry_points.deployables(path):
                self._add_root(path, deployable)
        self.render(())

    def _add_root(self, path: str, deployable: Deployable) -> None:
        self.roots[deployable.name] = path
        self.readers.setdefault(path, [])
        node = Node((deployable.name,), deployable, self._cluster_of(deployable, self._clusters.of(path)))
        node.bootstraps = self.entry_points.bootstrapped.get(path, "")
        self._add(node)

    def _cluster_of(self, deployable: Deployable, inherited: str) -> str:
        if deployable.destination:
            return "" if deployable.destination == ANY_CLUSTER else deployable.destination
        # Argo CD's own cluster is none of those that it names.
        is_own = deployable.policy.tool == "Argo CD" and not (inherited or self._clusters)
        return _IN_CLUSTER if is_own else inherited

    def _add(self, node: Node) -> None:
        deployable = node.deployable
        # Deployers name their own folder, and each other's, so one entry point reaches a deployable by many ways.
        identity = node.cluster, "" if node.cluster else node.key[0], node.name, deployable.fingerprint
        if identity in self._reached:
            return
        self._reached.add(identity)
        if len(node.key) > _DEEPEST or len(self.nodes) > _MOST_DEPLOYABLES:
            raise SeatrialError(
                f"{deployable.where}: deployers nest over {_DEEPEST} deep, or name over {_MOST_DEPLOYABLES:,} things"
            )
        # One folder can hold the same name for each of several clusters.
        while node.key in self.nodes:
            node.key = (*node.key[:-1], f"{node.key[-1]}'")
        self.nodes[node.key] = node
        self._named[node.cluster, node.name].append(node)
        for path in deployable.files:
            self.readers[path].append(node)
        if not deployable.is_remote and (not deployable.files or self._leads_on(deployable.files)):
            self._waiting.append(node)

    def _leads_on(self, files: frozenset[str]) -> bool:
        """It may deploy a folder or a chart of this repository."""
        index = self.index
        if not (files.isdisjoint(index.deploying_folders) and files.isdisjoint(index.matching(_ALWAYS_RENDERED))):
            return True
        kinds = "GitRepository", "Helm(Release|Chart)"
        return not any(files.isdisjoint(index.matching(rf"kind\W+{kind}\b")) for kind in kinds)

    def _render_batch(self, nodes: Iterable[Node]) -> None:
        batch = [node for node in dict.fromkeys(nodes) if not node.is_rendered]
        for node, rendering in zip(batch, self._workers.map(self._first_result, batch), strict=True):
            node.rendering, node.is_rendered = rendering, True
            self._index(node)
            self._progress.advance()

    def _first_result(self, node: Node) -> RenderResult:
        """Some charts leave out a CRD that the cluster serves, and others fail unless it serves one that they use."""
        rendering = self._result(node.deployable, ())
        if rendering.failure and node.deployable.has_chart:
            return self._result(node.deployable, tuple(self.index.types))
        if node.bootstraps and any(names_folder(one, node.bootstraps) for one, _ in rendering.documents):
            # The rest of it is deployed by that Kustomization, with its patches and its variables.
            rendering.documents = [
                (one, delivery)
                for one, delivery in rendering.documents
                if names_folder(one, node.bootstraps) or group_and_kind(one.data)[0] == SOURCES
            ]
        return rendering

    def _result(self, deployable: Deployable, served: tuple[str, ...]) -> RenderResult:
        """An object that no file spells out gets its deployable's place."""
        try:
            rendering = deployable.render_once(self.repository.remotes, served)
        except SeatrialError as error:
            return RenderResult(failure=str(error))
        placed = []
        for document, delivery in rendering.documents:
            origin = Origin(deployable.where) if document.origin == UNKNOWN_ORIGIN else document.origin
            if origin.rendered_by or not origin.text:
                origin = replace(origin, rendered_by=deployable.name)
            placed.append((Document(document.data, origin), delivery))
        return replace(rendering, documents=placed)

    def _index(self, node: Node) -> None:
        for document, delivery in node.rendering.documents:
            kind = document.data["kind"]
            self._rendered[kind, text_at(document.data, "metadata", "name")].append((node.key, document))
            if kind == KIND:
                node.rendering.failure = _add_crd(node, document, delivery) or node.rendering.failure
            elif is_deployer(document):
                self._deployers[reading_order(document)].append((node, document))

    def _read(self, parent: Node, document: Document) -> None:
        lookup = Lookup(
            self.repository,
            parent.key,
            self._rendered,
            self._written,
            partial(self._is_visible, parent.cluster),
            partial(self._wake, parent.cluster),
            partial(self._installed, parent),
        )
        for deployable in deployables_of(document, lookup):
            cluster = self._cluster_of(deployable, parent.cluster)
            self._add(Node((*parent.key, deployable.name), deployable, cluster, parent, (document, *lookup.seen)))
        self.used |= {fingerprint(content_of(one)) for one in lookup.seen}

    @cached_property
    def _written(self) -> dict[tuple[str, str], list[tuple[Key, Document]]]:
        return {name: [((path,), one) for path, one in found] for name, found in self.index.written.items()}

    def _is_visible(self, cluster: str, key: Key) -> bool:
        """`key` is that of a node, or holds the name of a file."""
        if key in self.nodes:
            return self.nodes[key].is_in(cluster)
        readers = self.readers.get(key[0])
        return any(node.is_in(cluster) for node in readers) if readers else meets(self._clusters.of(key[0]), cluster)

    def _wake(self, cluster: str, kind: str, name: str) -> None:
        """Renders what may hold the object, so that it is found as it is deployed."""
        paths = {path for path, _ in self.index.written.get((kind, name), ())}
        paths |= self.index.generated.get(name, set()) | self.index.with_variable_name.get(kind, set())
        self._render_batch(node for node in self.reading(paths) if node.is_in(cluster))

    def _installed(self, parent: Node, name: str) -> Installed | None:
        before = self._before
        if before is None:
            return None
        before.render(before._named.get((parent.cluster, parent.name), ()))
        found = before._named.get((parent.cluster, name), [])
        nodes = [node for node in found if node.key == (*parent.key, name)] or found
        return Installed(nodes[0].deployable, nodes[0].read, before.repository.snapshot) if len(nodes) == 1 else None


def _may_sync(node: Node) -> bool:
    is_unread = node.rendering.failure and node.deployable.may_hold_objects and not node.deployable.files
    return bool(is_unread and node.read and may_name_folders(node.read[0]))


def _add_crd(node: Node, document: Document, delivery: CrdDelivery) -> str:
    """Returns what is wrong with it."""
    if document.data["apiVersion"] != API_VERSION:
        return f"{document.origin.start}: no supported server takes a CRD of {document.data['apiVersion']}"
    try:
        crd = Crd.read(document, delivery)
    except SeatrialError as error:
        return str(error)
    first = node.crds.setdefault(crd.name, crd)
    return "" if first.spec == crd.spec else f"{crd.name} is defined in two ways, and only the first is compared"
