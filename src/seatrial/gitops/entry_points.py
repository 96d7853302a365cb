"""Finds where a repository starts: the overlays, charts and files that nothing in it is known to deploy."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePosixPath

from seatrial.gitops import argo
from seatrial.gitops.argo_sync import without_passing_hooks
from seatrial.gitops.charts import HelmSettings, local_chart
from seatrial.gitops.deployable import NAMES_SOURCE, Deployable, file_ids, text_at, unrenderable
from seatrial.gitops.file_index import FileIndex
from seatrial.gitops.flux import KUSTOMIZE_GROUP
from seatrial.gitops.flux_sources import folder_named, is_own_source
from seatrial.gitops.folders import overlay, plain_files
from seatrial.gitops.kustomize import overlay_inputs
from seatrial.gitops.lookup import Repository
from seatrial.gitops.snapshot import folder_of, join
from seatrial.model.document import Document, Location, ObjectRef, group_and_kind
from seatrial.model.errors import SeatrialError
from seatrial.sources.files import CHART, DATA_SUFFIXES, KUSTOMIZATIONS

_IS_VALUES = re.compile(r"(.*[-._])?values([-._].*)?\.ya?ml|values/.*\.ya?ml").fullmatch
_FLUX_KUSTOMIZATION = KUSTOMIZE_GROUP, "Kustomization"


class EntryPoints:
    """Each is known by its first file."""

    def __init__(self, repository: Repository, index: FileIndex) -> None:
        self._repository, self._snapshot, self._index = repository, repository.snapshot, index
        ignored = repository.ignored
        charts = {folder_of(path) for path in index.paths if posixpath.basename(path) == CHART}
        files = [path for path in index.paths if not (_is_part_of_chart(path, charts) or ignored.match(path))]
        overlays = [path for path in files if posixpath.basename(path) in KUSTOMIZATIONS]
        inputs = {path: overlay_inputs(self._snapshot, folder_of(path)).files for path in overlays}
        # Two overlays that name each other are both entry points, and fail to build.
        parts = {file for path, own in inputs.items() for file in own if path not in inputs.get(file, ())}
        components = {path for path in overlays if self._is_component(path)}
        # This maps each possible entry point to the files that it reads.
        self._inputs = {path: inputs[path] for path in overlays if path not in parts and path not in components}
        taken = set(overlays).union(*self._inputs.values())
        self._inputs |= {path: {path} for path in files if path.lower().endswith(DATA_SUFFIXES) and path not in taken}
        outermost = (join(one, CHART) for one in charts if not _is_part_of_chart(join(one, CHART), charts, one))
        self._charts = sorted(path for path in outermost if not ignored.match(path))
        self._in_components = {file for path in components for file in inputs[path]}
        # This maps each folder that a deployer names to the files that name it.
        self._named_in: dict[str, set[str]] = defaultdict(set)
        for path in files:
            for document in index.documents(path):
                for folder in _folders_named(document, repository, index):
                    self._named_in[folder].add(path)
        deployers = [path for path, own in self._inputs.items() if not index.deploying_folders.isdisjoint(own)]
        # Flux manages itself: the Kustomization of a cluster lies in the folder that it names.
        self.bootstrapped = {path: folder for path in deployers if (folder := self._own_folder(path))}
        free = [path for path in deployers if path in self.bootstrapped or self._is_free(path)]
        self._deployers = [path for path in free if not _is_hidden(path)] or free
        # An app of apps is often a chart that someone installs by hand.
        holders = {folder for path in index.matching(NAMES_SOURCE) for folder in _parents(path) if folder != "."}
        self._deploying_charts = [one for one in self._charts if folder_of(one) in holders and self._is_free(one)]

    def next_deployers(self, files_read: Collection[str]) -> list[str]:
        """An ApplicationSet comes first, since the folders that it deploys may hold further applications."""
        left = [path for path in self._deployers if path not in files_read]
        sets = self._index.matching(r"kind\W+ApplicationSet\b")
        first = [path for path in left if path in self.bootstrapped or not sets.isdisjoint(self._inputs[path])]
        return first or left or [path for path in self._deploying_charts if path not in files_read]

    def next_of_all(self, files_read: Collection[str]) -> list[str]:
        """What a deployer names waits, to be rendered with its settings."""
        left = [path for path in self._inputs if path not in files_read]
        charts = [path for path in self._charts if path not in files_read]
        return list(filter(self._is_free, left)) or list(filter(self._is_free, charts)) or left or charts

    def next_beside(self, files_read: Collection[str], started: Iterable[str], is_any_deployed: bool) -> list[str]:
        """Returns what is applied by hand in a repository that has deployers.

        Whoever applies a deployer is taken to apply its folder too, and any HelmRelease that nothing else deploys.
        """
        folders = {folder_of(path) for path in started if path not in self.bootstrapped}
        releases = self._index.matching(r"kind\W+HelmRelease\b") if folders else frozenset()

        def is_applied(path: str) -> bool:
            is_beside = folder_of(path) in folders or not folders.isdisjoint(_parents(path)[:-1])
            return is_beside or (not _is_hidden(path) and not releases.isdisjoint(self._inputs.get(path, ())))

        left = (path for path in (*self._inputs, *self._charts) if path not in files_read and self._is_free(path))
        return [path for path in left if is_any_deployed or (path in self._inputs and is_applied(path))]

    def cluster_folders(self) -> set[str]:
        """Returns the folders, or files, that each start a cluster of their own.

        One that Flux bootstraps does. So do two that define the same deployer, which no one cluster can hold twice.
        """
        definers: dict[tuple[str, str | None, str | None], set[tuple[str, ...]]] = defaultdict(set)
        for path in self._deployers:
            for document in (one for file in self._inputs[path] for one in self._index.documents(file)):
                ref = ObjectRef.of(document.data)
                if group_and_kind(document.data) == _FLUX_KUSTOMIZATION or ref.kind == "Application":
                    definers[ref.kind, ref.namespace, ref.name].add(tuple(path.split("/")))
        folders = set(self.bootstrapped.values())
        bootstrapped = set(folders)
        for paths in definers.values():
            depths: dict[tuple[str, ...], int] = defaultdict(int)
            for left, right in pairwise(sorted(paths)):
                depth = len(posixpath.commonprefix([left, right])) + 1
                depths[left], depths[right] = max(depths[left], depth), depth
            parted = ("/".join(path[:depth]) for path, depth in depths.items())
            folders.update(one for one in parted if bootstrapped.isdisjoint([one, *_parents(one)]))
        return folders

    def deployables(self, path: str) -> list[Deployable]:
        snapshot, folder, where = self._snapshot, folder_of(path), Location(path, 1)
        is_chart = posixpath.basename(path) == CHART
        if not is_chart and posixpath.basename(path) not in KUSTOMIZATIONS:
            return [plain_files(snapshot, path, where, [path])]
        name = f"helm:{folder}" if is_chart else f"kustomize:{folder}"
        try:
            if is_chart:
                return self._chart(name, folder, where)
            return [overlay(snapshot, self._repository.remotes, name, where, folder)]
        except SeatrialError as error:
            files = snapshot.below(folder)
            return [replace(unrenderable(name, where, str(error), file_ids(snapshot, files)), files=frozenset(files))]

    def _is_free(self, path: str) -> bool:
        return path not in self._in_components and self._named_in.keys().isdisjoint(_parents(path))

    def _own_folder(self, path: str) -> str:
        naming = (one for one in _parents(path) if not self._inputs[path].isdisjoint(self._named_in.get(one, ())))
        folder = next(naming, "")
        documents = (one for file in self._inputs[path] for one in self._index.documents(file))
        is_bootstrap = any(
            names_folder(one, folder) and text_at(one.data, "metadata", "name") == "flux-system" for one in documents
        )
        # A folder that something else deploys too is only a part of that one's cluster.
        return folder if is_bootstrap or self._named_in.keys().isdisjoint(_parents(folder)) else ""

    def _chart(self, name: str, folder: str, where: Location) -> list[Deployable]:
        """Nothing says which values it gets, so it is rendered with its own, and with each values file beside them."""
        snapshot, remotes = self._snapshot, self._repository.remotes
        if text_at(snapshot.data(join(folder, CHART)), "type") == "library":
            return [plain_files(snapshot, name, where, [])]
        settings = HelmSettings(posixpath.basename(folder), kube_version=self._repository.kube_version)
        inside = {path: path.removeprefix(f"{folder}/") for path in snapshot.below(folder)}
        variants = {name: settings} | {
            f"{name} with {short}": replace(settings, values=(snapshot.read(path),))
            for path, short in inside.items()
            if _IS_VALUES(short) and short != "values.yaml" and not short.startswith(("templates/", "charts/"))
        }
        charts = (local_chart(snapshot, remotes, title, where, folder, one) for title, one in variants.items())
        return list(map(without_passing_hooks, charts))

    def _is_component(self, path: str) -> bool:
        try:
            return text_at(self._snapshot.data(path), "kind") == "Component"
        except SeatrialError:
            return False


def names_folder(document: Document, folder: str) -> bool:
    """Says whether it is a Flux Kustomization of that very folder."""
    return group_and_kind(document.data) == _FLUX_KUSTOMIZATION and folder_named(document.data.get("spec")) == folder


class ClusterNames:
    def __init__(self, before: set[str], after: set[str]) -> None:
        """Takes the folders of the clusters on each side of a change. One that is renamed has its new name on both."""
        self._names = {folder: re.sub(r"^(.*/)?clusters/|\.(ya?ml|json)$", "", folder) for folder in before | after}
        if len(set(self._names.values())) < len(self._names):
            self._names = {folder: folder for folder in self._names}
        if len(before - after) == len(after - before) == 1:
            self._names[min(before - after)] = self._names[min(after - before)]

    def __bool__(self) -> bool:
        return bool(self._names)

    def of(self, path: str) -> str:
        """An entry point that is in no cluster's folder may go to any cluster, and has no name."""
        return next((self._names[one] for one in (path, *_parents(path)) if one in self._names), "")


def _folders_named(document: Document, repository: Repository, index: FileIndex) -> list[str]:
    data = document.data
    if group_and_kind(data) == _FLUX_KUSTOMIZATION and text_at(data, "spec", "path"):
        folder, reference = folder_named(data.get("spec")), data["spec"].get("sourceRef")
        sources = index.written.get((text_at(reference, "kind"), text_at(reference, "name")), [])
        # The top of another source, as of Flux's own manifests, would claim every file of this repository.
        is_foreign = folder == "." and sources and not any(is_own_source(one, folder, repository) for _, one in sources)
        return [] if is_foreign else [folder]
    if (
        data["kind"] == "HelmRelease"
        and text_at(data, "spec", "chart", "spec", "sourceRef", "kind") != "HelmRepository"
    ):
        return [join(".", text_at(data, "spec", "chart", "spec", "chart") or "/")]
    if data["kind"] == "Application":
        folders = ((one, folder_named(one)) for _, one in argo.sources_of(data) if "path" in one)
        return [
            folder
            for source, folder in folders
            if repository.is_own(text_at(source, "repoURL"), text_at(source, "targetRevision"), folder)
        ]
    return []


def _parents(path: str) -> list[str]:
    """The nearest comes first, and the top of the repository last."""
    return list(map(str, PurePosixPath(path).parents))


def _is_hidden(path: str) -> bool:
    return any(part.startswith(".") for part in path.split("/")[:-1])


def _is_part_of_chart(path: str, charts: set[str], but: str = "") -> bool:
    """A chart can lie at the top of a repository that holds other things too."""
    for folder in charts.intersection(_parents(path)) - {but}:
        inside = path.removeprefix(f"{folder}/")
        if inside.startswith(("templates/", "crds/", "charts/")) or inside == CHART or _IS_VALUES(inside):
            return True
    return False
