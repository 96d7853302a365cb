"""Renders the charts that a repository deploys, published or local, and tells what other values could add."""

import io
import re
import tarfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import orjson

from seatrial.gitops.deployable import (
    NAMES_SOURCE,
    UNKNOWN_ORIGIN,
    ChartContents,
    Deployable,
    RenderResult,
    file_ids,
    fingerprint,
    is_pinned,
    list_at,
    names_deployers,
    text_at,
)
from seatrial.gitops.remotes import Remotes
from seatrial.gitops.snapshot import Snapshot, StagingFolder, join
from seatrial.model.crd import KIND, CrdDelivery
from seatrial.model.document import Document, Json, Location, Origin, as_dict
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.reading import decode, parse
from seatrial.model.release import ChartInstall, CrdPolicy
from seatrial.model.source import ChartValues, ManifestSource, SourceForm, SourceOptions
from seatrial.rehearsal.reviews.value_keys import merged
from seatrial.sources.chart_files import chart_files
from seatrial.sources.files import CHART, archive_files
from seatrial.sources.helm import render_chart
from seatrial.sources.templates import documents_of

_HOLDS_CRD = re.compile(rf"""kind["']? *: *["']?{KIND}\b""".encode()).search
_ASKED_TYPE = re.compile(rb'APIVersions\.Has +"([^"]+)"')
_VALUES = "values.yaml"
_IS_RELEASE_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,51}[a-z0-9])?").fullmatch
_DEEPEST_DEPENDENCY = 8


@dataclass(frozen=True)
class PackagedValues:
    """This names a values file inside a published chart."""

    path: str
    is_optional: bool = False


@dataclass(frozen=True)
class HelmSettings:
    release: str = ""
    namespace: str = ""
    values: tuple[bytes | PackagedValues, ...] = ()
    assignments: tuple[str, ...] = ()
    text_assignments: tuple[str, ...] = ()
    # Merged, these take the place of the chart's own values.yaml.
    defaults: tuple[bytes | PackagedValues, ...] = field(default=(), kw_only=True)
    # These say how the CRDs of the chart's crds/ folder, and of its templates, are installed. None leaves them out.
    crds_folder: CrdDelivery | None = CrdDelivery.UNKNOWN
    templates: CrdDelivery = CrdDelivery.UNKNOWN
    kube_version: str | None = None
    # The chart is told that the cluster serves these, in place of what it does serve.
    api_versions: tuple[str, ...] = ()
    # If charts/ has a copy of every dependency, the tool renders those, whatever versions Chart.yaml asks for.
    prefers_vendored: bool = False
    runs_hooks: bool = True


@dataclass(frozen=True)
class _Dependency:
    name: str
    alias: str
    repository: str
    version: str
    where: Location


def published_chart(
    remotes: Remotes, name: str, where: Location, address: str, version: str, settings: HelmSettings
) -> Deployable:
    def render(served: tuple[str, ...]) -> RenderResult:
        archive = remotes.chart(address, version)
        chart = _with_defaults(archive, settings, remotes.folder()) if settings.defaults else archive
        rendering = _template(chart, name, settings, served, remotes.folder())
        if rendering.failure:
            return rendering
        documents = [(Document(one.data, UNKNOWN_ORIGIN), delivery) for one, delivery in rendering.documents]
        contents = remotes.once(("contents", archive), lambda: _contents_of(archive))
        return replace(rendering, documents=documents, chart=contents)

    return Deployable(
        name,
        where,
        fingerprint(address, version, settings),
        render,
        versions=((address.rpartition("/")[2], version),),
        is_floating=not is_pinned(version),
        is_remote=not any(NAMES_SOURCE.encode() in one for one in settings.values if isinstance(one, bytes)),
        has_chart=True,
    )


def local_chart(
    snapshot: Snapshot, remotes: Remotes, name: str, where: Location, folder: str, settings: HelmSettings
) -> Deployable:
    files, dependencies = _chart_inputs(snapshot, folder, _DEEPEST_DEPENDENCY), _dependencies(snapshot, folder)
    published = [one for one in dependencies if one.repository and not one.repository.startswith("file://")]
    copies = _vendored_versions(snapshot, folder) if settings.prefers_vendored else {}
    is_vendored = bool(copies) and all(one.name in copies for one in dependencies)
    if is_vendored:
        published = [replace(one, version=copies[one.name]) for one in published]

    def origin_of(document: Document, staging: StagingFolder) -> Origin:
        written = document.origin.start.file or ""
        inside = (one for one in dependencies if f"/charts/{one.alias}/" in written)
        return staging.origin_of(document.origin) or next((Origin(one.where) for one in inside), UNKNOWN_ORIGIN)

    def render(served: tuple[str, ...]) -> RenderResult:
        with StagingFolder(remotes.folder()) as staging:
            _assemble(snapshot, remotes, folder, staging, "chart", is_vendored)
            if defaults := merged_values([one for one in settings.defaults if isinstance(one, bytes)]):
                staging.write(f"chart/{_VALUES}", orjson.dumps(defaults))
            rendering = _template(staging.root / "chart", name, settings, served, staging.root)
            if rendering.failure:
                return replace(rendering, failure=rendering.failure.replace(f"{staging.root}/", ""))
            placed = [(Document(one.data, origin_of(one, staging)), delivery) for one, delivery in rendering.documents]
            return replace(rendering, documents=placed, chart=_contents_of(staging.root / "chart"))

    return Deployable(
        name,
        where,
        fingerprint(folder, file_ids(snapshot, files), settings),
        render,
        frozenset(files),
        versions=tuple((one.name, one.version) for one in published),
        is_floating=not all(is_pinned(one.version) for one in published),
        is_remote=bool(published) and not any(names_deployers(snapshot.read(file)) for file in files),
        has_chart=True,
    )


def _dependencies(snapshot: Snapshot, folder: str) -> list[_Dependency]:
    """A range gives way to the version in the lock file."""
    found = []
    for listing, lock in ((CHART, "Chart.lock"), ("requirements.yaml", "requirements.lock")):
        path, lock = join(folder, listing), join(folder, lock)
        if path not in snapshot.files and listing != CHART:
            continue
        pins = list_at(snapshot.data(lock), "dependencies") if lock in snapshot.files else []
        for document in parse(snapshot.text(path), path):
            for index, entry in enumerate(list_at(document.data, "dependencies")):
                name, version = text_at(entry, "name"), text_at(entry, "version")
                where = document.origin.locate(("dependencies", index, "version"))
                if not re.fullmatch(r"\w[\w.-]*", name):
                    raise InputError(path, where.line, "a dependency's name must be a plain word")
                locked = [text_at(pin, "version") for pin in pins if text_at(pin, "name") == name]
                version = locked[0] if len(locked) == 1 and not is_pinned(version) else version
                alias, repository = text_at(entry, "alias") or name, text_at(entry, "repository")
                found.append(_Dependency(name, alias, repository, version, where))
    return found


def _chart_inputs(snapshot: Snapshot, folder: str, depth: int) -> set[str]:
    if not depth:
        raise InputError(join(folder, CHART), None, "its file:// dependencies go round in a circle, or too deep")
    files = set(snapshot.below(folder))
    for repository in {one.repository for one in _dependencies(snapshot, folder)}:
        if repository.startswith("file://"):
            files |= _chart_inputs(snapshot, join(folder, repository.removeprefix("file://")), depth - 1)
    return files


def _vendored_versions(snapshot: Snapshot, folder: str) -> dict[str, str]:
    """Returns the version of each chart in charts/, by its name."""
    versions = {}
    for path in snapshot.below(join(folder, "charts")):
        relative = path.removeprefix(f"{folder}/")
        if archive := re.fullmatch(r"charts/([^/]+?)-(v?[0-9]+\.[^/]*)\.tgz", relative):
            versions[archive[1]] = archive[2]
        elif re.fullmatch(rf"charts/[^/]+/{CHART}", relative):
            metadata = snapshot.data(path)
            versions[text_at(metadata, "name")] = text_at(metadata, "version")
    return versions


def _assemble(
    snapshot: Snapshot, remotes: Remotes, folder: str, staging: StagingFolder, place: str, is_vendored: bool = False
) -> None:
    """Helm would render a stale copy in charts/ without a word, so each dependency is the version that is asked for."""
    inside = {path: path.removeprefix(f"{folder}/") for path in snapshot.below(folder)}
    needed = [one for one in _dependencies(snapshot, folder) if one.repository and not is_vendored]
    replaced = {one.name for one in needed if not _is_vendored(snapshot, folder, one)}
    for path, relative in inside.items():
        copy = re.match(r"charts/([^/]+?)(/|-v?[0-9][^/]*\.tgz$)", relative)
        if not (copy and copy[1] in replaced):
            staging.write(f"{place}/{relative}", snapshot.read(path), Location(snapshot.files[path].path))
    for one in {(one.name, one.version): one for one in needed if one.name in replaced}.values():
        if one.repository.startswith("file://"):
            beside = join(folder, one.repository.removeprefix("file://"))
            _assemble(snapshot, remotes, beside, staging, f"{place}/charts/{one.name}")
        else:
            archive = remotes.chart(f"{one.repository.rstrip('/')}/{one.name}", one.version)
            staging.write(f"{place}/charts/{archive.name}", archive.read_bytes())


def _is_vendored(snapshot: Snapshot, folder: str, dependency: _Dependency) -> bool:
    start = join(folder, f"charts/{dependency.name}")
    unpacked = f"{start}/{CHART}"
    return not dependency.repository.startswith("file://") and (
        f"{start}-{dependency.version}.tgz" in snapshot.files
        or (unpacked in snapshot.files and text_at(snapshot.data(unpacked), "version") == dependency.version)
    )


def _template(chart: Path, name: str, settings: HelmSettings, served: tuple[str, ...], scratch: Path) -> RenderResult:
    """The values stay in `scratch`, for the install that may follow."""
    release = settings.release if _IS_RELEASE_NAME(settings.release) else "release"
    namespace = settings.namespace if _IS_RELEASE_NAME(settings.namespace) else "default"
    options = SourceOptions(
        kube_version=settings.kube_version,
        api_versions=settings.api_versions or served,
        release=(namespace, release),
    )
    if any("\0" in assignment for assignment in settings.assignments + settings.text_assignments):
        raise SeatrialError("a parameter holds a NUL")
    files = [scratch / f"values-{index}.yaml" for index in range(len(settings.values))]
    for file, values in zip(files, settings.values, strict=True):
        file.write_bytes(_packaged_values(chart, values) if isinstance(values, PackagedValues) else values)
    given = ChartValues(tuple(map(str, files)), settings.assignments, settings.text_assignments)
    source = ManifestSource(SourceForm.HELM, name, str(chart), values=given)
    install = ChartInstall(source, namespace, release, runs_hooks=settings.runs_hooks)
    try:
        documents = list(render_chart(install.chart, options))
    except SeatrialError as error:
        return RenderResult(failure=str(error), install=install)
    deliveries = {CrdDelivery.CRDS_FOLDER: settings.crds_folder, CrdDelivery.TEMPLATE: settings.templates}
    has_crd_hook = settings.runs_hooks and any(_lets_hook_apply_crds(one) for one, _ in documents)
    if settings.crds_folder is CrdDelivery.CRDS_FOLDER and has_crd_hook:
        deliveries[CrdDelivery.CRDS_FOLDER] = CrdDelivery.UNKNOWN
        install = replace(install, crds=CrdPolicy.REPLACE)
    delivered = [(one, mapped) for one, delivery in documents if (mapped := deliveries.get(delivery, delivery))]
    return RenderResult(delivered, install=install)


def chart_values(chart: Path) -> bytes:
    """Returns the values.yaml of a chart's folder or archive."""
    return next((content or b"" for path, content in chart_files(chart, _VALUES) if str(path) == _VALUES), b"")


def _with_defaults(archive: Path, settings: HelmSettings, scratch: Path) -> Path:
    """Returns a copy of a published chart, with another values.yaml."""
    texts = [_packaged_values(archive, one) if isinstance(one, PackagedValues) else one for one in settings.defaults]
    if not (defaults := merged_values(texts)):
        return archive
    files = dict(archive_files(archive.read_bytes()))
    files[f"{next(iter(files), '').partition('/')[0]}/{_VALUES}"] = orjson.dumps(defaults)
    with tarfile.open(scratch / archive.name, "w:gz", compresslevel=1) as copy:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            copy.addfile(member, io.BytesIO(content))
    return scratch / archive.name


def merged_values(texts: list[bytes]) -> Json:
    values: Json = {}
    for text in texts:
        for document in parse(decode(text, _VALUES), _VALUES, allow_joined=True):
            values = merged(values, as_dict(document.data))
    return values


def _lets_hook_apply_crds(document: Document) -> bool:
    """Some charts get round Helm with a Job that applies their crds/ folder before each upgrade. This is its role.

    Only running the Job shows what it writes, so the review of the hooks leaves it unverified.
    """
    data = document.data
    if data["kind"] != "ClusterRole" or "pre-upgrade" not in text_at(data, "metadata", "annotations", "helm.sh/hook"):
        return False
    rules = (rule for rule in list_at(data, "rules") if "customresourcedefinitions" in list_at(rule, "resources"))
    return {"create", "patch"} <= {str(verb) for rule in rules for verb in list_at(rule, "verbs")}


def _packaged_values(archive: Path, values: PackagedValues) -> bytes:
    for name, content in archive_files(archive.read_bytes()):
        if name.partition("/")[2] == join(".", values.path):
            return content
    if values.is_optional:
        return b""
    raise SeatrialError(f"the chart has no values file {values.path}")


def _contents_of(chart: Path) -> ChartContents:
    """`chart` is a folder or an archive that Helm has rendered, so it is within Helm's limits of size."""
    kinds: set[str] = set()
    asked: list[bytes] = []
    is_any_kind = has_optional_crds = False
    name, questions = "", 0
    for path, content in chart_files(chart):
        if content is None:
            continue
        if str(path) == CHART:
            name = "".join(text_at(one.data, "name") for one in parse(decode(content, CHART), CHART, allow_joined=True))
        if "templates" in path.parts or path.name == _VALUES:
            questions += content.count(b"APIVersions")
            asked += _ASKED_TYPE.findall(content)
        if _HOLDS_CRD(content):
            has_optional_crds |= path.parts[:1] != ("crds",)
        if "templates" not in path.parts or path.name == "NOTES.txt":
            continue
        for document in documents_of(content.decode(errors="replace")):
            if document.kind:
                kinds.add(document.kind)
            # A partial prints nothing by itself. A template that prints one whole may give any kind.
            is_any_kind |= document.is_any_kind and not path.name.startswith("_")
    types = frozenset(one.decode(errors="replace") for one in asked)
    return ChartContents(name, frozenset(kinds), is_any_kind, has_optional_crds, types, questions > len(asked))
