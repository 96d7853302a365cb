"""Finds what a change to a repository does to each cluster, as far as that can be told without a server."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from seatrial.gitops.changed_files import changed_lines, changed_paths, file_statuses, only_repeats
from seatrial.gitops.comparison import Comparison, NodePair
from seatrial.gitops.crd_pairs import CrdPair, pair_crds
from seatrial.gitops.deletions import Deletions, render_what_may_be_lost
from seatrial.gitops.deployable import fingerprint
from seatrial.gitops.deployers import is_of_gitops_tool
from seatrial.gitops.desired_state import DesiredState
from seatrial.gitops.helmfile_releases import deployable_name
from seatrial.gitops.lookup import Repository, content_of
from seatrial.gitops.objects import ClusterObjects, find_edits, gather_objects
from seatrial.gitops.references import unserved_references
from seatrial.gitops.remotes import Remotes, repository_name
from seatrial.gitops.snapshot import committed, fork_point, work_tree
from seatrial.gitops.unchecked import (
    Cause,
    causes_of,
    has_optional_crds,
    self_installed,
    self_installed_groups,
    unchecked,
)
from seatrial.gitops.upgrades import Upgrade, upgrades_of
from seatrial.model.change_summary import Bump, ChangedFile, FileStatus, VersionChange
from seatrial.model.crd import Crd
from seatrial.model.document import Location, ObjectRef, Origin, group_and_kind
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.ledger import Ledger
from seatrial.model.progress import Progress
from seatrial.model.release import Release
from seatrial.model.source import SourceOptions
from seatrial.model.text import join_names
from seatrial.programs.run import run
from seatrial.validation.checked_object import OBJECTS

_WORKERS = 6
_IGNORE_FIX = (
    "If it has no bearing on your clusters, name it under `ignore` in the settings. Otherwise print its manifests with "
    "--render, or check this upgrade by itself: seatrial check OLD NEW --resources PATH"
)
# This part of the ledger holds each chart, overlay or file that changed, and whose CRDs are to be compared.
CHANGES = "changes"


@dataclass
class ClusterChange:
    # These are the CRDs that change.
    pairs: list[CrdPair]
    objects: ClusterObjects
    upgrades: list[Upgrade]
    # The cluster serves these custom types before the change.
    served: set[str]


@dataclass
class RepositoryChange:
    """Its locations start at `top`."""

    top: Path
    commit: str
    # These are all the files of the repository, before and after.
    paths: frozenset[str] = frozenset()
    files: list[ChangedFile] = field(default_factory=list)
    # It holds the clusters that the change reaches. If the repository does not name any, there is one with no name.
    clusters: dict[str, ClusterChange] = field(default_factory=dict)
    has_several_clusters: bool = False
    bumps: dict[NodePair, Bump] = field(default_factory=dict)
    # These are the changed files that each changed deployable depends on.
    inputs: dict[NodePair, set[str]] = field(default_factory=dict)
    # Each finding here needed no server.
    findings: list[Finding] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    # These stay open in the ledger until a run of the operator shows the CRDs of these groups and kinds.
    awaited: dict[object, set[tuple[str, str]]] = field(default_factory=dict)
    # Each of these lines names something that the change does not ask to be checked.
    not_checked: list[str] = field(default_factory=list)

    @property
    def pairs(self) -> list[CrdPair]:
        """Returns each distinct change to a CRD, in any cluster."""
        found = (pair for cluster in self.clusters.values() for pair in cluster.pairs)
        return list({(pair.name, pair.content): pair for pair in found}.values())

    def crd_releases(self) -> tuple[Release, Release]:
        """Conversion rules are drafted from these. Where clusters upgrade one CRD differently, the last counts."""
        pairs = {pair.name: pair for pair in self.pairs}.values()
        old = {pair.name: pair.old for pair in pairs if pair.old}
        return Release("before", old), Release("after", {pair.name: pair.new for pair in pairs if pair.new})

    def named(self, clusters: Iterable[str]) -> tuple[str, ...]:
        """Returns the names for a finding, which has none if there is only one cluster."""
        names = set(clusters)
        return tuple(sorted(self.clusters if "" in names else names)) if self.has_several_clusters else ()


@contextlib.contextmanager
def open_change(
    reference: str, reading: SourceOptions, progress: Progress, runs_operators: bool = False
) -> Iterator[RepositoryChange]:
    """The charts that it names are on disk until the end."""
    top, commit = fork_point(reference)
    addresses = run("git", "remote", "--verbose", doing="list the remotes").decode(errors="replace").split()
    names = frozenset(filter(None, map(repository_name, addresses)))
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seatrial-remote-")))
        remotes = Remotes(scratch, stack, reading.mirrors)
        old = stack.enter_context(committed(top, commit))
        new = work_tree(top, commit, old)
        change = RepositoryChange(top, commit, frozenset(old.entries.keys() | new.entries.keys()))
        if changed_paths(old, new):
            workers = ThreadPoolExecutor(_WORKERS)
            stack.callback(workers.shutdown, cancel_futures=True)
            progress.stage("Rendering what the change affects", unit="sources")
            before = DesiredState(Repository(old, remotes, names, reading), workers, progress)
            after = DesiredState(Repository(new, remotes, names, reading), workers, progress, before)
            _Search(change, Comparison(before, after), runs_operators).run()
        yield change


class _Search:
    def __init__(self, change: RepositoryChange, comparison: Comparison, runs_operators: bool) -> None:
        self._change, self._comparison, self._runs_operators = change, comparison, runs_operators
        self._snapshots = comparison.before.repository.snapshot, comparison.after.repository.snapshot
        self._paths = set(changed_paths(*self._snapshots))
        self._places: dict[NodePair, Location] = {}
        self._open: list[tuple[str, object, Finding, str]] = []

    def run(self) -> None:
        change, comparison = self._change, self._comparison
        reached = {pair.node.cluster for pair in comparison.changed if _has_effect(pair)}
        clusters = (comparison.clusters or [""]) if "" in reached else sorted(reached)
        change.has_several_clusters = len(comparison.clusters) > 1
        for cluster in clusters:
            self._render_what_is_needed(cluster)
        self._places = {pair: self._location(pair) for pair in comparison.changed}
        change.inputs = {pair: self._inputs(pair) for pair in self._places}
        for pair in [pair for pair in self._places if self._only_bootstraps(pair)]:
            del self._places[pair], change.inputs[pair]
            change.not_checked.append(f"a first install by {pair.node.name}, which Flux upgrades")
        for cluster in clusters:
            change.clusters[cluster] = self._in_cluster(cluster)
        alike: dict[tuple[str, str], list[tuple[object, Finding, str]]] = defaultdict(list)
        for check, subject, finding, cluster in self._open:
            alike[check, finding.id].append((subject, finding, cluster))
        for (check, _), entries in alike.items():
            named = change.named(cluster for *_, cluster in entries)
            change.ledger.open(check, entries[0][0], replace(entries[0][1], clusters=named))
        self._record_deployables()
        self._record_sources()
        self._record_files()

    def _only_bootstraps(self, pair: NodePair) -> bool:
        """It is a helmfile's release that cannot be rendered, and only repeats the bump of Flux's of the same name.

        Flux owns that release once it runs, so Flux's is the upgrade that happens. A helmfile that names an environment
        or a context may be for a cluster without Flux.
        """
        comparison, inputs = self._comparison, self._change.inputs[pair]
        if not (pair.old and pair.new and pair.failed and inputs) or pair.node.deployable.destination:
            return False
        for other in self._places:
            install = other.node.rendering.install
            if not (install and other.versions and other.node.deployable.policy.tool == "Flux"):
                continue
            if pair.node.name == deployable_name(install.namespace, install.name):
                repeats = all(only_repeats(*self._snapshots, path, other.versions) for path in inputs)
                if repeats and not any(causes_of(comparison, other)):
                    return True
        return False

    def _render_what_is_needed(self, cluster: str) -> None:
        comparison, index = self._comparison, self._comparison.after.index
        render_what_may_be_lost(comparison, cluster)
        # Something that did not change may have a CRD that the change adds or alters.
        pairs = pair_crds(comparison, cluster)
        comparison.find_crds(cluster, {_type_of(pair) for pair in pairs if not pair.old}, is_thorough=False)
        comparison.render_crd_files(cluster, {_type_of(pair)[0] for pair in pairs})
        if any(pair.can_affect_objects for pair in pair_crds(comparison, cluster)):
            comparison.render_cluster(cluster)
        types = {
            group_and_kind(one.data) for one in find_edits(comparison, cluster).values() if not is_of_gitops_tool(one)
        }
        for pair in (pair for pair in comparison.changed if pair.new and pair.node.is_in(cluster)):
            groups = self_installed_groups(pair, index.types)
            has_policy = any(one.data["kind"].endswith("AdmissionPolicy") for one in pair.node.documents)
            own = {crd.group for crd in pair.node.crds.values()} if has_policy or self._runs_operators else set()
            comparison.render_files(cluster, index.naming_groups(groups | own))
            objects = (one for node in comparison.after.in_cluster(cluster) for one in node.documents) if groups else ()
            types |= {kind for one in objects if (kind := group_and_kind(one.data))[0] in groups}
        comparison.find_crds(cluster, types)

    def _in_cluster(self, cluster: str) -> ClusterChange:
        comparison = self._comparison
        found = [self._with_origins(pair) for pair in pair_crds(comparison, cluster)]
        pairs = [pair for pair in found if pair.is_change]
        objects = gather_objects(comparison, cluster, find_edits(comparison, cluster), pairs)
        self._open += [(OBJECTS, one.id, one, cluster) for one in objects.unverified]
        for node, risk in dict.fromkeys((pair.node, pair.prune_risk) for pair in found if pair.prune_risk):
            names = join_names(pair.name for pair in found if (pair.node, pair.prune_risk) == (node, risk))
            cause = Cause(f"a tool that prunes may delete {names}: {risk}")
            finding = unchecked([node.name], cause, self._place(comparison.pair_of(node)), "pruned")
            self._open.append((CHANGES, finding.id, finding, cluster))
        self._await_operators(cluster, objects)
        findings = [*Deletions(comparison, cluster).findings(), *unserved_references(comparison.after, cluster, pairs)]
        self._change.findings += (replace(one, clusters=(cluster,)) for one in findings)
        upgrades = list(upgrades_of(comparison, cluster, pairs, self._places, self._runs_operators))
        return ClusterChange(pairs, objects, upgrades, comparison.served(comparison.before, cluster))

    def _await_operators(self, cluster: str, objects: ClusterObjects) -> None:
        defined = self._comparison.defined(cluster)
        for pair in (pair for pair in self._places if pair.node.is_in(cluster)):
            groups = self_installed_groups(pair, self._comparison.after.index.types)
            own = (one.document for one in objects.deployed if group_and_kind(one.document.data)[0] in groups)
            if groups and (documents := [one for one in own if group_and_kind(one.data) not in defined]):
                finding = self_installed(pair, documents, self._places[pair])
                self._open.append((CHANGES, finding.id, finding, cluster))
                self._change.awaited[finding.id] = {group_and_kind(one.data) for one in documents}

    def _record_deployables(self) -> None:
        """Deployables that share a cause, as releases share a chart, share its finding."""
        change = self._change
        alike: dict[Cause, list[NodePair]] = defaultdict(list)
        for pair, where in self._places.items():
            change.ledger.open(CHANGES, pair, unchecked([pair.node.name], Cause("it was not compared"), where))
            causes = list(causes_of(self._comparison, pair))
            if not causes:
                change.ledger.close(CHANGES, pair)
            for cause in causes:
                alike[cause].append(pair)
        recorded: set[NodePair] = set()
        for cause, pairs in alike.items():
            number = str(len(recorded.intersection(pairs[:1])) and fingerprint(cause.text)[:8])
            finding = unchecked([pair.node.name for pair in pairs], cause, self._places[pairs[0]], number)
            finding = replace(finding, clusters=change.named(pair.node.cluster for pair in pairs))
            for pair in pairs:
                change.ledger.open(CHANGES, (pair, cause) if pair in recorded else pair, finding)
            recorded.update(pairs)
        crds: dict[NodePair, set[str]] = defaultdict(set)
        for one in (one for cluster in change.clusters.values() for one in cluster.pairs):
            crds[self._comparison.pair_of(one.node)].add(one.name)
        for pair, where in self._places.items():
            old, new = (node.deployable.version if node else "" for node in (pair.old, pair.new))
            if crds[pair] or (pair.old and pair.new and old != new):
                is_complete, names = pair not in recorded, tuple(sorted(crds[pair]))
                clusters = change.named([pair.node.cluster])
                change.bumps[pair] = Bump(
                    pair.node.name, old, new, where, names, is_complete, tuple(pair.versions), clusters
                )

    def _record_sources(self) -> None:
        """A Flux source that nothing was rendered from may still be used, by something that is out of sight."""
        before, after = self._comparison.before, self._comparison.after
        had = {(node.key, ObjectRef.of(one.data)): content_of(one) for node, one in before.sources()}
        for node, document in after.sources():
            ref, content = ObjectRef.of(document.data), content_of(document)
            if had.get((node.key, ref), content) != content and fingerprint(content) not in after.used:
                finding = unchecked([str(ref)], Cause("nothing was rendered from this source"), document.origin.start)
                self._change.ledger.open(
                    CHANGES, finding.id, replace(finding, clusters=self._change.named([node.cluster]))
                )

    def _record_files(self) -> None:
        for file, line in file_statuses(self._comparison, set(self._checked_versions())):
            if file.status is FileStatus.UNVERIFIED:
                finding = unchecked(["This file"], Cause(file.reason, _IGNORE_FIX), Location(file.path, line))
                self._change.ledger.open(CHANGES, finding.id, finding)
            self._change.files.append(file)

    def _checked_versions(self) -> Iterator[VersionChange]:
        """Yields those that are known to be checked for any other installer too, whose values may switch CRDs on."""
        for pair in self._places:
            shows_crds = pair.node.crds or not has_optional_crds(pair)
            if shows_crds and not self._change.ledger.is_open(CHANGES, pair):
                yield from pair.versions

    def _inputs(self, pair: NodePair) -> set[str]:
        read = {one.origin.start.file or "" for node in pair.nodes for one in node.read}
        own = read.union(*(node.deployable.files for node in pair.nodes), [self._places[pair].file or ""])
        return self._paths & own

    def _place(self, pair: NodePair) -> Location:
        return self._places.get(pair) or pair.node.deployable.where

    def _location(self, pair: NodePair) -> Location:
        """Finds the line that was edited to set the version. A patch can put it far from the declaration."""
        deployable = pair.node.deployable
        old = pair.old.deployable.version if pair.old else deployable.version
        if pair.new and (versions := set(deployable.version.split(", ")) - {"", *old.split(", ")}):
            nearest_first = sorted(self._paths & {deployable.where.file or ""})
            for node in pair.new.lineage:
                nearest_first += sorted(self._paths & node.deployable.files)
            for path in nearest_first:
                with contextlib.suppress(SeatrialError):
                    for number, line in changed_lines(*self._snapshots, path):
                        if any(version in line for version in versions):
                            return Location(path, number)
        return deployable.where

    def _with_origins(self, pair: CrdPair) -> CrdPair:
        """A CRD that was downloaded has no lines of its own."""
        source = self._comparison.pair_of(pair.node)

        def with_origin(crd: Crd | None) -> Crd | None:
            return replace(crd, origin=Origin(self._place(source))) if crd and not crd.origin.text else crd

        return replace(pair, old=with_origin(pair.old), new=with_origin(pair.new))


def _has_effect(pair: NodePair) -> bool:
    """An overlay whose files are edited may still give what it gave, and a file may hold no object at all."""
    if any(node.rendering.failure or node.rendering.install for node in pair.nodes):
        return True
    old, new = ([one.data for one in node.documents] if node else [] for node in (pair.old, pair.new))
    return old != new or bool(pair.old and pair.new and pair.old.name != pair.new.name)


def _type_of(pair: CrdPair) -> tuple[str, str]:
    crd = pair.new or pair.old
    assert crd
    return crd.group, crd.kind
