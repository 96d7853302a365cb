"""Finds all that a repository deploys on one side of a change.

It starts at the entry points, which are the overlays, charts and files that nothing else is known to deploy, and
follows each deployer to what it names.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from seatrial.gitops import argo, argo_sets, flux
from seatrial.gitops.charts import HelmSettings, local_chart
from seatrial.gitops.deployable import (
    UNKNOWN_ORIGIN,
    Deployable,
    RenderResult,
    file_ids,
    fingerprint,
    text_at,
    unrenderable,
)
from seatrial.gitops.folders import overlay, plain_files
from seatrial.gitops.helmfile import helmfile_releases
from seatrial.gitops.kustomize import overlay_inputs
from seatrial.gitops.lookup import Key, Lookup, Repository, content_of
from seatrial.gitops.render_command import rendered_by_command
from seatrial.gitops.snapshot import folder_of, join
from seatrial.model.crd import API_VERSION, KIND, Crd, CrdDelivery
from seatrial.model.document import Document, Location, ObjectRef, Origin, as_dict, group_and_kind
from seatrial.model.errors import SeatrialError
from seatrial.model.progress import Progress
from seatrial.model.reading import parse
from seatrial.sources.files import CHART, DATA_SUFFIXES, KUSTOMIZATIONS, NEVER_MANIFESTS

_MAY_BE_REFERRED_TO = re.compile(r"\.fluxcd\.io/|argoproj\.io/v1|kind\W+(ConfigMap|Secret)\b").search
_IS_VALUES = re.compile(r"(.*[-._])?values([-._].*)?\.ya?ml|values/.*\.ya?ml").fullmatch


# A deployer is an object that deploys other objects. To support another kind, add a reader to this table.
_READERS: dict[tuple[str, str], Callable[[Document, Lookup], Iterator[Deployable]]] = {
    ("helm.toolkit.fluxcd.io", "HelmRelease"): flux.helm_release,
    ("kustomize.toolkit.fluxcd.io", "Kustomization"): flux.kustomization,
    ("argoproj.io", "Application"): argo.application,
    ("argoproj.io", "ApplicationSet"): argo_sets.application_set,
}
# These tools start at a file, not at an object. Each function yields its deployables, each with the file it starts at.
_FILE_READERS: list[Callable[[Repository], Iterator[tuple[str, Deployable]]]] = [helmfile_releases, rendered_by_command]
# These can deploy anything, in ways that only their controllers can render.
_OTHER_DEPLOYERS = frozenset(
    {
        "fleet.cattle.io/GitRepo",
        "fluxcd.controlplane.io/ResourceSet",
        "helm.cattle.io/HelmChartConfig",
        "kappctrl.k14s.io/App",
        "kro.run/ResourceGraphDefinition",
        "packaging.carvel.dev/PackageInstall",
    }
)
# These install CRDs and their operators in such ways, but none of the user's objects.
_INSTALLERS = frozenset(
    {
        "apiextensions.crossplane.io/CompositeResourceDefinition",
        "fluxcd.controlplane.io/FluxInstance",
        "install.istio.io/IstioOperator",
        "olm.operatorframework.io/ClusterExtension",
        "operators.coreos.com/CatalogSource",
        "operators.coreos.com/Subscription",
        "templates.gatekeeper.sh/ConstraintTemplate",
    }
)
_INSTALLING_GROUPS = frozenset({"pkg.crossplane.io", "operator.cluster.x-k8s.io"})
_IS_ABOUT_CHARTS = re.compile(r"(helm)?chart(s|name|ref|version)?|repourl", re.IGNORECASE).fullmatch

_DEEPEST = 12
_MOST_DEPLOYABLES = 50_000


class DesiredState:
    def __init__(self, repository: Repository, workers: Executor, progress: Progress) -> None:
        self.repository, self._workers, self._progress = repository, workers, progress
        self.deployables: dict[Key, Deployable] = {}
        self.renderings: dict[Key, RenderResult] = {}
        self.crds: dict[Key, dict[str, Crd]] = defaultdict(dict)
        # This holds the first file of each entry point, by its name.
        self.entry_points: dict[str, str] = {}
        self.files_read: set[str] = set()
        self._finder = EntryPoints(repository)
        self._rendered: dict[tuple[str, str], list[tuple[Key, Document]]] = defaultdict(list)
        self._deployers: list[tuple[Key, Document]] = []
        self._reached: set[tuple[str, str, str]] = set()
        self._used: set[str] = set()
        self._served: set[str] = set()
        for read in _FILE_READERS:
            for path, deployable in read(repository):
                self.entry_points[deployable.name] = path
                self.files_read.add(path)
                self._add((), deployable)

    def extend(self, is_wanted: Callable[[Key, Deployable], bool]) -> bool:
        """Renders each wanted deployable, and those that it leads to. Returns whether there was any."""
        has_rendered = False
        while True:
            batch = {
                key: one for key, one in self.deployables.items() if key not in self.renderings and is_wanted(key, one)
            }
            render = partial(self._first_render, served=tuple(sorted(self._served)))
            for key, rendering in zip(batch, self._workers.map(render, batch.values()), strict=True):
                self.renderings[key], has_rendered = rendering, True
                self._index(key, rendering)
                self._progress.advance()
            if not (batch or self._discover()):
                return has_rendered

    def rendering(self, key: Key) -> RenderResult:
        """The result is empty for a deployable that this side lacks, or has not rendered."""
        return self.renderings.get(key) or RenderResult()

    def render_again(self, keys: list[Key], served: tuple[str, ...]) -> Iterator[tuple[Key, RenderResult]]:
        """Renders each one for a cluster that serves these types, and those of the repository's objects."""

        def render(key: Key) -> RenderResult:
            chart = self.rendering(key).chart
            is_same = chart and not chart.reads_api_versions
            return self._render(self.deployables[key], () if is_same else (*served, *self._served))

        return zip(keys, self._workers.map(render, keys), strict=True)

    def _render(self, deployable: Deployable, served: tuple[str, ...]) -> RenderResult:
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

    def unused_sources(self) -> Iterator[tuple[Key, Deployable]]:
        """Yields the Flux sources whose address nothing was rendered from. What uses one may be out of sight."""
        for key, document in (pair for pairs in self._rendered.values() for pair in pairs):
            is_source = document.data["apiVersion"].startswith(f"{flux.SOURCES}/")
            if is_source and fingerprint(content_of(document)) not in self._used:
                name, cause = str(ObjectRef.of(document.data)), "nothing was rendered from this source"
                yield (*key, name), unrenderable(name, document.origin.start, cause, content_of(document))

    def _first_render(self, deployable: Deployable, served: tuple[str, ...]) -> RenderResult:
        """Some charts leave out a CRD that the cluster serves, and others fail unless it serves one that they use."""
        rendering = self._render(deployable, ())
        return self._render(deployable, served) if rendering.failure and deployable.has_chart else rendering

    def _index(self, key: Key, rendering: RenderResult) -> None:
        for document, delivery in rendering.documents:
            api_version, kind = document.data["apiVersion"], document.data["kind"]
            self._rendered[kind, text_at(document.data, "metadata", "name")].append((key, document))
            if kind == KIND:
                rendering.failure = self._add_crd(key, document, delivery) or rendering.failure
            elif is_deployer(document):
                self._deployers.append((key, document))
            elif "." in api_version and f"{api_version}{kind}".isprintable() and '"' not in api_version + kind:
                self._served |= {api_version, f"{api_version}/{kind}"}

    def _add_crd(self, key: Key, document: Document, delivery: CrdDelivery) -> str:
        """Returns what is wrong with it."""
        if document.data["apiVersion"] != API_VERSION:
            return f"{document.origin.start}: no supported server takes a CRD of {document.data['apiVersion']}"
        try:
            crd = Crd.read(document, delivery)
        except SeatrialError as error:
            return str(error)
        first = self.crds[key].setdefault(crd.name, crd)
        return "" if first.spec == crd.spec else f"{crd.name} is defined in two ways, and only the first is compared"

    def _discover(self) -> bool:
        """HelmReleases come last, when each source and ConfigMap that they may name is known."""
        deployers = [pair for pair in self._deployers if pair[1].data["kind"] != "HelmRelease"]
        found = [] if deployers else self._finder.next_deployables(self.files_read, with_charts=not self._deployers)
        for path, deployable in found:
            self.entry_points[deployable.name] = path
            self.files_read.add(path)
            self._add((), deployable)
        if found:
            return True
        deployers = deployers or self._deployers
        done = {id(document) for _, document in deployers}
        self._deployers = [pair for pair in self._deployers if id(pair[1]) not in done]
        for key, document in deployers:
            lookup = Lookup(self.repository, key, self._rendered, self._finder.written)
            for deployable in deployables_of(document, lookup):
                self._add(key, deployable)
            self._used |= {fingerprint(content_of(one)) for one in lookup.seen}
        return bool(deployers)

    def _add(self, parent: Key, deployable: Deployable) -> None:
        key = (*parent, deployable.name)
        # Deployers name their own folder, and each other's, so one entry point reaches a deployable by many ways.
        if (identity := (key[0], deployable.name, deployable.fingerprint)) in self._reached:
            return
        self._reached.add(identity)
        if len(key) > _DEEPEST or len(self.deployables) > _MOST_DEPLOYABLES:
            raise SeatrialError(
                f"{deployable.where}: deployers nest over {_DEEPEST} deep, or name over {_MOST_DEPLOYABLES:,} things"
            )
        # One folder can hold the same name for each of several clusters.
        while key in self.deployables:
            key = (*parent, f"{key[-1]}'")
        self.deployables[key] = deployable
        self.files_read |= deployable.files


def is_deployer(document: Document) -> bool:
    group, kind = group_and_kind(document.data)
    if (group, kind) in _READERS or f"{group}/{kind}" in _OTHER_DEPLOYERS or _only_installs(document):
        return True
    spec = as_dict(document.data.get("spec"))
    keys = [*spec, *(key for member in spec.values() for key in as_dict(member))]
    return group != flux.SOURCES and any(map(_IS_ABOUT_CHARTS, keys))


def deployables_of(document: Document, lookup: Lookup) -> list[Deployable]:
    name, where = str(ObjectRef.of(document.data)), document.origin.start
    try:
        if group_and_kind(document.data) not in _READERS:
            raise SeatrialError("it can install CRDs, and only its own controller can render it")
        return list(_READERS[group_and_kind(document.data)](document, lookup))
    except SeatrialError as error:
        deployable = unrenderable(name, where, str(error), [content_of(one) for one in (document, *lookup.seen)])
        return [replace(deployable, may_hold_objects=not _only_installs(document))]


def _only_installs(document: Document) -> bool:
    group, kind = group_and_kind(document.data)
    return f"{group}/{kind}" in _INSTALLERS or group in _INSTALLING_GROUPS


class EntryPoints:
    def __init__(self, repository: Repository) -> None:
        self._repository, self._snapshot = repository, repository.snapshot
        files = [path for path in self._snapshot.below(".") if NEVER_MANIFESTS.isdisjoint(path.split("/"))]
        charts = {folder_of(path) for path in files if posixpath.basename(path) == CHART}
        self._charts = sorted(one for one in charts if not _is_part_of_chart(join(one, CHART), charts - {one}))
        files = [path for path in files if not _is_part_of_chart(path, charts)]
        overlays = [path for path in files if posixpath.basename(path) in KUSTOMIZATIONS]
        inputs = self._inputs = {path: overlay_inputs(self._snapshot, folder_of(path)).files for path in overlays}
        # Two overlays that name each other are both entry points, and fail to build.
        parts = {file for path, own in inputs.items() for file in own if path not in inputs.get(file, ())}
        self._overlays = [path for path in overlays if path not in parts and not self._is_component(path)]
        self._in_components = {file for path in overlays if self._is_component(path) for file in inputs[path]}
        in_overlays = {file for path in self._overlays for file in inputs[path]}
        self._plain_files = [
            path
            for path in files
            if path.lower().endswith(DATA_SUFFIXES) and not (path in in_overlays or path in inputs)
        ]
        self.written: dict[tuple[str, str], list[tuple[Key, Document]]] = defaultdict(list)
        # This maps each folder that a deployer names to the files that name it.
        self._named_in: dict[str, set[str]] = defaultdict(set)
        for path in files:
            self._index(path)

    def next_deployables(self, files_read: set[str], with_charts: bool) -> list[tuple[str, Deployable]]:
        """Returns each with its first file. What a deployer names waits, to be rendered with its settings."""
        charts = [join(folder, CHART) for folder in self._charts if with_charts]
        left = [path for path in (*self._overlays, *self._plain_files, *charts) if path not in files_read]
        named_folders = {
            path: [f for f in map(str, PurePosixPath(path).parents) if f in self._named_in] for path in left
        }
        free = [path for path in left if not named_folders[path] and path not in self._in_components]
        # Flux manages itself: the Kustomization of a cluster lies in the folder that it names.
        circular = [path for path in left if any(self._names_itself(path, folder) for folder in named_folders[path])]
        return [(path, deployable) for path in free or circular or left for deployable in self._deployables(path)]

    def _names_itself(self, path: str, folder: str) -> bool:
        return not self._named_in[folder].isdisjoint(self._inputs.get(path, {path}))

    def _deployables(self, path: str) -> list[Deployable]:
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
            return [unrenderable(name, where, str(error), file_ids(snapshot, snapshot.below(folder)))]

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
        return [local_chart(snapshot, remotes, title, where, folder, one) for title, one in variants.items()]

    def _is_component(self, path: str) -> bool:
        try:
            return text_at(self._snapshot.data(path), "kind") == "Component"
        except SeatrialError:
            return False

    def _index(self, path: str) -> None:
        try:
            text = self._snapshot.text(path) if path.lower().endswith(DATA_SUFFIXES) else ""
            found = [one for one in parse(text, path) if one.is_manifest] if _MAY_BE_REFERRED_TO(text) else []
        except SeatrialError:
            return  # Its own deployable says so.
        for document in found:
            data = document.data
            self.written[data["kind"], text_at(data, "metadata", "name")].append(((path,), document))
            if data["apiVersion"].startswith("kustomize.toolkit.fluxcd.io/") and text_at(data, "spec", "path"):
                self._named_in[flux.folder_named(data.get("spec"))].add(path)
            elif data["kind"] == "HelmRelease":
                self._named_in[join(".", text_at(data, "spec", "chart", "spec", "chart") or "/")].add(path)
            elif data["kind"] == "Application":
                for _, source in argo.sources_of(data):
                    self._named_in[flux.folder_named(source) if "path" in source else "/"].add(path)


def _is_part_of_chart(path: str, charts: set[str]) -> bool:
    """A chart can lie at the top of a repository that holds other things too."""
    for folder in charts.intersection(map(str, PurePosixPath(path).parents)):
        inside = path.removeprefix(f"{folder}/")
        if inside.startswith(("templates/", "crds/", "charts/")) or inside == CHART or _IS_VALUES(inside):
            return True
    return False
