"""Builds the overlays of an untrusted repository.

kustomize would follow a base to any folder of this machine, and run git for a remote one. So it builds a copy, in which
each kustomization is written anew and names only what was put beside it.
"""

import itertools
import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import orjson

from seatrial.gitops.charts import HelmSettings, local_chart, published_chart
from seatrial.gitops.deployable import UNKNOWN_ORIGIN, Deployable, list_at, text_at
from seatrial.gitops.remotes import Remotes, as_https
from seatrial.gitops.snapshot import Snapshot, StagingFolder, folder_of, is_within, join, rewritten
from seatrial.model.addresses import redact_url
from seatrial.model.crd import CrdDelivery
from seatrial.model.document import Document, Json, Location, Origin, as_dict, scalars_in
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.reading import decode, parse, read_file
from seatrial.model.source import ManifestSource, SourceForm
from seatrial.programs.run import run
from seatrial.sources.files import CHART, KUSTOMIZATIONS
from seatrial.sources.kustomize import build_overlay, kustomize_command

_OBJECT_KEYS = ("resources", "bases", "components")
_PLUGIN_KEYS = ("generators", "transformers", "validators")
# kustomize takes these keys in any case.
_SPELLINGS = {key.casefold(): key for key in (*_OBJECT_KEYS, *_PLUGIN_KEYS, "helmCharts", "helmGlobals")}
_FILE_KEYS = frozenset({"path", "paths", "files", "envs", "env", "crds", "configurations", "patchesstrategicmerge"})
# A built-in transformer or generator has one more.
_PLUGIN_FILE_KEYS = _FILE_KEYS | {"targetfilepath"}
_IS_DOWNLOAD = re.compile(r"https?://", re.IGNORECASE).match
_IS_REMOTE = re.compile(r"[a-z+:]+://|git@|(github\.com|gitlab\.com|bitbucket\.org)[/:]").match
_IS_FILE_ADDRESS = re.compile(r"https?://[^?]*(\.ya?ml|\.json)(\?(?!.*\b(ref|version)=).*)?").fullmatch
_GIT_ADDRESS = re.compile(r"(\w+://.+?(?:\.git(?=/|$)|(?=//)|/_git/[^/]+)|\w+://[^/]+/[^/]+/[^/]+)/*(.*)")
_DEEPEST_REMOTE = 4


@dataclass
class OverlayInputs:
    """An overlay reads these, with its bases."""

    files: set[str] = field(default_factory=set)
    # These of the files hold whole objects.
    manifests: set[str] = field(default_factory=set)
    addresses: list[str] = field(default_factory=list)
    has_chart: bool = False


def kustomization_in(snapshot: Snapshot, folder: str) -> str | None:
    return next((path for name in KUSTOMIZATIONS if (path := join(folder, name)) in snapshot.files), None)


def overlay_inputs(snapshot: Snapshot, folder: str, inputs: OverlayInputs | None = None) -> OverlayInputs:
    """Leaves out what is missing or does not parse: the build will say so."""
    inputs, path = inputs or OverlayInputs(), kustomization_in(snapshot, folder)
    if path is None or path in inputs.files:
        return inputs
    inputs.files.add(path)
    try:
        settings = _settings(snapshot, path).data
    except InputError:
        return inputs
    for key in (*_OBJECT_KEYS, *_PLUGIN_KEYS):
        for written in map(str, list_at(settings, key)):
            if (target := join(folder, written)) in snapshot.files:
                inputs.files.add(target)
                if key in _PLUGIN_KEYS:
                    inputs.files |= _named_by_plugins(snapshot, folder, target)
                else:
                    inputs.manifests.add(target)
            elif _IS_REMOTE(written):
                inputs.addresses.append(written)
            else:
                overlay_inputs(snapshot, target, inputs)
    inputs.files |= _files_named(snapshot, folder, settings)
    for chart in list_at(settings, "helmCharts"):
        inputs.has_chart = True
        inputs.files |= set(snapshot.below(_chart_home(settings, folder, chart)))
        inputs.addresses.append(f"{text_at(chart, 'name')}@{text_at(chart, 'version')}")
    return inputs


def build(
    snapshot: Snapshot,
    remotes: Remotes,
    name: str,
    folder: str,
    parts: list[str],
    additions: Json,
    served: tuple[str, ...],
    left_out: Collection[str] = (),
) -> tuple[list[Document], dict[str, str]]:
    """Builds `folder`, which holds `parts`, with the further keys `additions` and without the files `left_out`.

    Flux and Argo CD add those keys to a folder's own kustomization. So its patches act after their components.
    It also returns why each remote resource that it had to leave out could not be downloaded.
    """
    with StagingFolder() as staging:
        writer = _Writer(snapshot, remotes, staging, served, "repository", left_out=left_out)
        if own := kustomization_in(snapshot, folder):
            place = join("repository", folder)
            writer.write(_with_additions(_settings(snapshot, own), folder, additions), folder, place)
        else:
            generated = Document({"resources": [f"./{part}" for part in parts]}, UNKNOWN_ORIGIN)
            writer.write(_with_additions(generated, ".", additions), ".", place := "top")
        overlay = ManifestSource(SourceForm.KUSTOMIZE, name, str(staging.root / place))
        try:
            documents = list(build_overlay(overlay, staging.root))
        except SeatrialError as error:
            raise SeatrialError(_innermost_cause(str(error))) from None
        return [Document(one.data, staging.origin_of(one.origin) or UNKNOWN_ORIGIN) for one in documents], writer.missed


def _innermost_cause(message: str) -> str:
    """kustomize gives each overlay on the way to a fault, under the names of the copy that it was given."""
    start, said, cause = message.partition(" said: ")
    cause = re.sub(r"(?s).*(accumulating resources from|recursed accumulation of path|Error:) ", "", cause)
    return start + said + re.sub(r"""[^\s'"]*\b(repository|top)/""", "", cause)


def _with_additions(own: Document, folder: str, additions: Json) -> Document:
    settings = dict(own.data)
    for key, added in additions.items():
        if key == "components":
            settings[key] = [*list_at(settings, key), *(posixpath.relpath(f"/{one}", f"/{folder}") for one in added)]
        elif key == "images":
            images = {text_at(one, "name"): as_dict(one) for one in list_at(settings, key)}
            for image in map(as_dict, list_at(additions, key)):
                images[text_at(image, "name")] = images.get(text_at(image, "name"), {}) | image
            settings[key] = list(images.values())
        elif isinstance(added, list):
            settings[key] = [*list_at(settings, key), *added]
        else:
            settings[key] = as_dict(settings.get(key)) | added if isinstance(added, dict) else added
    return Document(settings, own.origin)


def inline_patches(holder: Any) -> list[Json]:
    """Returns the patches of a Flux object. They cannot name a file or an address."""
    patches = map(as_dict, list_at(holder, "patches"))
    return [{key: patch[key] for key in ("patch", "target") if key in patch} for patch in patches]


def patched(documents: list[Document], steps: list[Json]) -> list[Document]:
    """Takes objects through kustomize once for each of `steps`, which hold inline patches and images."""

    def run_kustomize(step: Json, folder: Path) -> bytes:
        (folder / "kustomization.yaml").write_bytes(orjson.dumps(step | {"resources": ["objects.yaml"]}))
        return run(*kustomize_command(), str(folder), doing="run its postRenderers")

    for step in steps if documents else ():
        documents = [one for one in rewritten(documents, partial(run_kustomize, step)) if one]
    return documents


class _Writer:
    def __init__(
        self,
        snapshot: Snapshot,
        remotes: Remotes,
        staging: StagingFolder,
        served: tuple[str, ...],
        base: str,
        named_at: tuple[Location, ...] = (),
        left_out: Collection[str] = (),
    ) -> None:
        """`named_at` are the lines that led to `snapshot`, if it is another repository."""
        self._snapshot, self._remotes, self._stage, self._served = snapshot, remotes, staging, served
        self._base, self._named_at, self._left_out = base, named_at, left_out
        self._written: set[str] = set()
        self.missed: dict[str, str] = {}
        self._serials = itertools.count()

    def write(self, document: Document, folder: str, place: str) -> None:
        settings = self._with_files(document.data, "", folder, place)
        for key in (*_OBJECT_KEYS, *_PLUGIN_KEYS):
            entries = (
                self._entry(str(written), key, document.origin.locate((key, index)), folder, place)
                for index, written in enumerate(list_at(document.data, key))
                if join(folder, str(written)) not in self._left_out
            )
            settings[key] = list(filter(None, entries))
        for index, chart in enumerate(list_at(document.data, "helmCharts")):
            where = document.origin.locate(("helmCharts", index, "version"))
            rendering = self._chart(document.data, folder, chart, where).render(self._served)
            if rendering.failure:
                raise SeatrialError(rendering.failure)
            content = b"\n---\n".join(orjson.dumps(one.data) for one, _ in rendering.documents)
            settings["resources"].append(self._add_file(place, "chart.yaml", b"---\n" + content, where))
        kept = {key: value for key, value in settings.items() if value != [] and not key.startswith("helm")}
        if "helmChartInflationGenerator" in settings:
            raise SeatrialError("helmChartInflationGenerator is not supported; `kustomize edit fix` converts it")
        source = self._source(Location(document.origin.start.file, 1)) if document.origin.start.file else None
        # kustomize refuses an empty kustomization, which Flux takes.
        kept.setdefault("buildMetadata", ["originAnnotations"])
        self._stage.write(f"{place}/kustomization.yaml", orjson.dumps(kept), source)

    def overlay(self, folder: str, where: Location) -> str:
        """Returns its path in the staging folder."""
        path, place = kustomization_in(self._snapshot, folder), join(self._base, folder)
        if path is None:
            raise InputError(where.file or folder, where.line, f"{folder} is no file or overlay of the repository")
        if folder not in self._written:
            self._written.add(folder)
            self.write(_settings(self._snapshot, path), folder, place)
        return place

    def _entry(self, written: str, key: str, where: Location, folder: str, place: str) -> str:
        """Returns its staged name, or nothing for a resource that cannot be downloaded."""
        if key not in _PLUGIN_KEYS:
            return self._staged(written, key, where, folder, place)
        if "\n" in written and any(one.is_manifest for one in parse(written, str(where))):
            text = written
        else:
            text = self._plugins_at(posixpath.join(place, self._staged(written, key, where, folder, place)))
        # kustomize would fetch an address in these by itself. It gets them as we read them, with files for addresses.
        plugins = [self._with_downloads(one.data, "", place) for one in parse(text, written.partition("\n")[0])]
        return self._add_file(
            place, "plugin.yaml", b"".join(b"---\n%b\n" % orjson.dumps(one) for one in plugins), where
        )

    def _plugins_at(self, staged: str) -> str:
        """An overlay can put the settings of a plugin together, so only its output shows what they name."""
        if (self._stage.root / staged).is_file():
            return read_file(self._stage.root / staged)
        wrapper = f"{self._base}-plugins-{next(self._serials)}"
        settings = {
            "resources": [posixpath.relpath(f"/{staged}", f"/{wrapper}")],
            # A build would leave out what is marked as local, and would sort the rest.
            "commonAnnotations": {"config.kubernetes.io/local-config": "false"},
            "sortOptions": {"order": "fifo"},
        }
        self._stage.write(f"{wrapper}/kustomization.yaml", orjson.dumps(settings))
        return decode(run(*kustomize_command(), str(self._stage.root / wrapper), doing="build its plugins"), staged)

    def _with_downloads(self, value: Any, key: str, place: str) -> Any:
        if isinstance(value, dict) and key not in ("annotations", "labels"):
            return {name: self._with_downloads(member, name.casefold(), place) for name, member in value.items()}
        if isinstance(value, list):
            return [self._with_downloads(item, key, place) for item in value]
        return (key in _PLUGIN_FILE_KEYS and isinstance(value, str) and self._download(value, key, place)) or value

    def _download(self, value: str, key: str, place: str) -> str | None:
        """Returns `value` with a staged file in the place of its address, if it has one."""
        label, equals, written = value.rpartition("=") if key == "files" else ("", "", value)
        if not _IS_DOWNLOAD(written):
            return None
        name = posixpath.basename(written.partition("?")[0]) or "download"
        return label + equals + self._add_file(place, name, self._remotes.file(written), None)

    def _staged(self, written: str, key: str, where: Location, folder: str, place: str) -> str:
        if (target := join(folder, written)) in self._snapshot.files:
            for file in _named_by_plugins(self._snapshot, folder, target) if key in _PLUGIN_KEYS else ():
                self._file(file, folder, place)
            return self._file(target, folder, place)
        if not _IS_REMOTE(written):
            return "./" + posixpath.relpath(f"/{self.overlay(target, where)}", f"/{place}")
        try:
            if _IS_FILE_ADDRESS(written):
                return self._add_file(place, "download.yaml", self._remotes.file(written), where)
            staged = self._remote(written, where)
        except SeatrialError as error:
            if key != "resources" or self._named_at:
                raise
            self.missed[written] = str(error)
            return ""
        return "./" + posixpath.relpath(f"/{staged}", f"/{place}")

    def _remote(self, written: str, where: Location) -> str:
        address, _, query = as_https(written.removeprefix("git::")).partition("?")
        parts = _GIT_ADDRESS.fullmatch(address if "://" in address else f"https://{address.replace(':', '/')}")
        if not parts or len(self._named_at) == _DEEPEST_REMOTE:
            raise where.error(f"cannot follow {redact_url(written)}")
        asked = parse_qs(query)
        other = self._remotes.repository(parts[1], (asked.get("ref") or asked.get("version") or [""])[0])
        base = f"{self._base}-{next(self._serials)}"
        writer = _Writer(other, self._remotes, self._stage, self._served, base, (*self._named_at, where))
        return writer.overlay(join(".", parts[2]), where)

    def _with_files(self, value: Any, key: str, folder: str, place: str) -> Any:
        """Stages the files that `value` names, and returns it with their staged names."""
        if isinstance(value, dict):
            return {name: self._with_files(member, name.casefold(), folder, place) for name, member in value.items()}
        if isinstance(value, list):
            return [self._with_files(item, key, folder, place) for item in value]
        if key not in _FILE_KEYS or not isinstance(value, str):
            return value
        if downloaded := self._download(value, key, place):
            return downloaded
        label, equals, written = value.rpartition("=") if key == "files" else ("", "", value)
        # A field's path, as in a patch's options, can be named `path` too, and is left as it is.
        file = _file_named(self._snapshot, folder, written)
        return label + equals + self._file(file, folder, place) if file else value

    def _file(self, path: str, folder: str, place: str) -> str:
        """Flux lets a kustomization name files outside its folder. kustomize's own guard stays on, so they move in."""
        relative = posixpath.relpath(f"/{path}", f"/{folder}")
        if not is_within(path, folder) or posixpath.basename(path) in KUSTOMIZATIONS:
            name = posixpath.basename(path)
            suffix = ".txt" if name in KUSTOMIZATIONS else ""
            relative = f".seatrial/{next(self._serials)}/{name}{suffix}"
        source = self._source(Location(self._snapshot.files[path].path))
        self._stage.write(f"{place}/{relative}", self._snapshot.read(path), source)
        return f"./{relative}"

    def _add_file(self, place: str, name: str, content: bytes, where: Location | None) -> str:
        relative = f".seatrial/{next(self._serials)}/{name}"
        self._stage.write(f"{place}/{relative}", content, where and self._source(where))
        return f"./{relative}"

    def _source(self, location: Location) -> Location:
        return self._named_at[0] if self._named_at else location

    def _chart(self, settings: Json, folder: str, chart: Any, where: Location) -> Deployable:
        name, repository = text_at(chart, "name"), text_at(chart, "repo")
        if text_at(chart, "valuesMerge") not in ("", "override"):
            raise where.error("only the default valuesMerge is supported")
        first, more = text_at(chart, "valuesFile"), list(map(str, list_at(chart, "additionalValuesFiles")))
        inline = orjson.dumps(as_dict(as_dict(chart).get("valuesInline")))
        values = (*(self._values(folder, file) for file in [first] if file), inline)
        helm = HelmSettings(
            text_at(chart, "releaseName"),
            text_at(chart, "namespace") or text_at(settings, "namespace"),
            (*values, *(self._values(folder, file) for file in more)),
            crds_folder=CrdDelivery.UNKNOWN if as_dict(chart).get("includeCRDs") else None,
            kube_version=text_at(chart, "kubeVersion") or None,
            api_versions=tuple(map(str, list_at(chart, "apiVersions"))),
        )
        home = _chart_home(settings, folder, chart)
        if not repository or join(home, CHART) in self._snapshot.files:
            return local_chart(self._snapshot, self._remotes, name, where, home, helm)
        address = f"{repository.rstrip('/')}/{name}"
        return published_chart(self._remotes, name, where, address, text_at(chart, "version"), helm)

    def _values(self, folder: str, file: str) -> bytes:
        return self._remotes.file(file) if "://" in file else self._snapshot.read(join(folder, file))


def _settings(snapshot: Snapshot, path: str) -> Document:
    return _parsed(snapshot.files[path].path, snapshot.text(path))


@lru_cache(maxsize=10_000)
def _parsed(path: str, text: str) -> Document:
    """Many overlays share a base or a component, on both sides of a change."""
    for document in parse(text, path):
        spelt = {_SPELLINGS.get(key.casefold(), key): value for key, value in as_dict(document.data).items()}
        return Document(spelt, document.origin)
    return Document({}, Origin(Location(path, 1)))


def _chart_home(settings: Json, folder: str, chart: Any) -> str:
    name, version = text_at(chart, "name"), text_at(chart, "version")
    home = join(folder, text_at(settings, "helmGlobals", "chartHome") or "charts")
    return join(home, f"{name}-{version}/{name}" if version and text_at(chart, "repo") else name)


def _file_named(snapshot: Snapshot, folder: str, text: str) -> str | None:
    return next(
        (path for name in (text, text.rpartition("=")[2]) if (path := join(folder, name)) in snapshot.files), None
    )


def _files_named(snapshot: Snapshot, folder: str, data: Any) -> set[str]:
    texts = (scalar for scalar in scalars_in(data) if isinstance(scalar, str))
    return {file for text in texts if (file := _file_named(snapshot, folder, text))}


def _named_by_plugins(snapshot: Snapshot, folder: str, path: str) -> set[str]:
    try:
        plugins = [document.data for document in parse(snapshot.text(path), path)]
    except InputError:
        return set()
    return _files_named(snapshot, folder, plugins) | _files_named(snapshot, folder_of(path), plugins)
