"""Finds the helmfiles of a repository, and makes a deployable of each release in each of their environments."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace

from seatrial.gitops import globs
from seatrial.gitops.deployable import ANY_CLUSTER, Deployable, file_ids, list_at, text_at, unrenderable
from seatrial.gitops.helmfile_cli import TEMPLATE_SUFFIXES, HelmfileCli, NotAllowedError, State
from seatrial.gitops.helmfile_releases import DEFAULT, HelmfileRelease, is_enabled
from seatrial.gitops.lookup import Repository
from seatrial.gitops.snapshot import Snapshot, StagingFolder, folder_of, is_within, join
from seatrial.model.document import Json, Location
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import ANY, find

_KEYS = re.compile(rb"^(?:\xef\xbb\xbf)?(releases|helmfiles|bases|helmDefaults|repositories|apiVersion):", re.MULTILINE)
_ENVIRONMENTS = re.compile(r"^\ufeff?environments:.*\n((?:(?:[ #{].*)?\r?\n)*)", re.MULTILINE)
_READ_FILE = re.compile(r'\breadFile +"([^"]+)"')
_FOLDER = "helmfile.d"
_MOST_ENVIRONMENTS = 100


def helmfile_releases(repository: Repository) -> Iterator[tuple[str, Deployable]]:
    snapshot, options = repository.snapshot, repository.options
    entries = {entry: file for entry, file in _entries(snapshot).items() if not repository.ignored.match(file)}
    if not entries or options.render_command:
        return
    taken: set[str] = set()
    with StagingFolder() as staging:
        cli = HelmfileCli(snapshot, staging, options.helmfile, options.variables)
        for entry, file in entries.items():
            # A helmfile that another one includes gets its values from that one.
            if file not in taken:
                for deployable in _Helmfile(repository, cli, entry, file, taken).deployables():
                    yield file, deployable


def _entries(snapshot: Snapshot) -> dict[str, str]:
    """Returns each file or folder that helmfile could be started on, outermost first, with its first file."""
    entries: dict[str, str] = {}
    for path in snapshot.below("."):
        if path.endswith(TEMPLATE_SUFFIXES) and "/." not in f"/{path}" and _is_helmfile(snapshot, path):
            in_folder = posixpath.basename(folder_of(path)) == _FOLDER
            entries.setdefault(folder_of(path) if in_folder else path, path)
    order = sorted(entries, key=lambda entry: (entry.count("/"), "helmfile" not in entry, len(entry)))
    return {entry: entries[entry] for entry in order}


def _is_helmfile(snapshot: Snapshot, path: str) -> bool:
    """helmfile takes a file of any name. One that is not named for it must have more of its keys."""
    try:
        keys = set(_KEYS.findall(snapshot.read(path)))
    except SeatrialError:
        return False
    if "helmfile" in posixpath.basename(path) or posixpath.basename(folder_of(path)) == _FOLDER:
        return not keys.isdisjoint({b"releases", b"helmfiles", b"bases"}) and b"apiVersion" not in keys
    return b"releases" in keys and not keys.isdisjoint({b"helmDefaults", b"repositories"}) and b"apiVersion" not in keys


class _Helmfile:
    def __init__(self, repository: Repository, cli: HelmfileCli, entry: str, file: str, taken: set[str]) -> None:
        """It adds the files that it reads to `taken`."""
        self._repository, self._snapshot, self._cli = repository, repository.snapshot, cli
        self._entry, self._file, self._taken = entry, file, taken

    def deployables(self) -> list[Deployable]:
        environments = self._repository.options.helmfile.environments or self._environments()
        if len(environments) > _MOST_ENVIRONMENTS:
            return [self._failed(DEFAULT, SeatrialError(f"it has over {_MOST_ENVIRONMENTS} environments"))]
        found = [one for environment in environments for one in self._in_environment(environment)]
        return found or self._in_environment(DEFAULT)

    def _nearby(self) -> list[str]:
        """Returns the files that it may read: those below its folder, and those above that it names."""
        above = re.findall(r"(?:\.\./)+[\w./-]+", self._text(self._file))
        files = [*self._snapshot.below(folder_of(self._entry)), *(join(folder_of(self._file), one) for one in above)]
        suffixes = (*TEMPLATE_SUFFIXES, ".lock", ".hcl")
        return [one for one in files if one in self._snapshot.files and one.endswith(suffixes) and one[0] != "."]

    def _environments(self) -> tuple[str, ...]:
        """No command lists them. A name that is no environment of this helmfile gives no release."""
        names = []
        for file in self._nearby():
            for block in _ENVIRONMENTS.findall(self._text(file) + "\n"):
                keys = re.findall(r"""^( +)["']?(\w[\w.-]*)["']? *:""", block, re.MULTILINE)
                names += [name for indent, name in keys if indent == keys[0][0]]
        return tuple(dict.fromkeys(names))

    def _in_environment(self, environment: str) -> list[Deployable]:
        try:
            states = self._cli.build(self._entry, environment)
        except SeatrialError as error:
            return [self._failed(environment, error)]
        shared = frozenset(file for state in states for file in self._files_of(state, environment))
        self._taken |= shared
        repositories = {text_at(one, "name"): one for state in states for one in list_at(state.data, "repositories")}
        releases = [
            HelmfileRelease(self._repository, state, spec, environment, repositories)
            for state in states
            for spec in list_at(state.data, "releases")
            if is_enabled(spec, state)
        ]
        for path in (path for release in releases for path in release.absent_secrets):
            self._cli.add_empty(path)
        embedded = self._embedded(environment) if any(one.value_paths for one in releases) else {}
        found = []
        for release in releases:
            own = self._with_files_read({file for path in release.value_paths for file in self._fitting(path)})
            try:
                deployable = release.deployable(self._with_values(release, embedded), shared | own)
            except SeatrialError as error:
                inputs = release.spec, release.state.data.get("renderedvalues"), file_ids(self._snapshot, own)
                deployable = _with_remedy(release.unrenderable(str(error), inputs), error)
            found.append(replace(deployable, files=deployable.files | shared | own))
        return found

    def _embedded(self, environment: str, selector: str = "") -> dict[tuple[str, ...], Json]:
        """Returns the releases with their values files rendered. Without a selector, a failure gives none."""
        try:
            states = self._cli.build(self._entry, environment, "--embed-values", selector=selector)
        except SeatrialError:
            if selector:
                raise
            return {}
        return {_key(state, spec): spec for state in states for spec in list_at(state.data, "releases")}

    def _with_values(self, release: HelmfileRelease, embedded: dict[tuple[str, ...], Json]) -> Json:
        spec, key = release.spec, _key(release.state, release.spec)
        selector = ",".join(f"{label}={spec[label]}" for label in ("name", "namespace") if spec.get(label))
        if self._repository.options.helmfile.allows_secrets and (spec.get("secrets") or "ref+" in str(spec)):
            return spec | {
                "values": [self._cli.merged_values(self._entry, release.environment, selector)],
                "secrets": [],
            }
        if not release.value_paths:
            return spec
        # One release that fails hides none of the others.
        found = embedded.get(key) or self._embedded(release.environment, selector).get(key)
        if found is None:
            raise SeatrialError("helmfile does not give its values")
        return found

    def _files_of(self, state: State, environment: str) -> set[str]:
        """Returns the files that bear on every release of one helmfile."""
        places = [("bases", ANY), ("values", ANY), ("helmfiles", ANY, "values", ANY), ("lockFilePath",)]
        places += [("environments", environment, key, ANY) for key in ("values", "secrets")]
        written = [value for place in places for _, value in find(state.data, place) if isinstance(value, str)]
        lock = re.sub(r"\.ya?ml(\.gotmpl)?$", ".lock", posixpath.basename(state.file))
        paths = [state.file, *(join(folder_of(state.file), one) for one in [*written, lock, "_*.tpl"])]
        return self._with_files_read({file for path in paths for file in self._fitting(path)})

    def _with_files_read(self, files: set[str]) -> set[str]:
        named = {join(folder_of(file), one) for file in files for one in _READ_FILE.findall(self._text(file))}
        return files | (named & self._snapshot.files.keys())

    def _fitting(self, path: str) -> list[str]:
        if not globs.is_pattern(path):
            return [path] if path in self._snapshot.files else []
        start = folder_of(re.split(r"[*?\[]", path)[0])
        return [file for file in self._snapshot.below(start) if globs.matches_path(path, file)]

    def _failed(self, environment: str, error: SeatrialError) -> Deployable:
        """Nothing says what it reads, so any change nearby may be a change to it."""
        name = self._entry if environment == DEFAULT else f"{self._entry} ({environment})"
        self._taken.update(file for file in self._nearby() if is_within(file, folder_of(self._entry)))
        failed = unrenderable(name, Location(self._file, 1), str(error), file_ids(self._snapshot, self._nearby()))
        destination = ANY_CLUSTER if environment == DEFAULT else environment
        return _with_remedy(replace(failed, files=frozenset([self._file]), destination=destination), error)

    def _text(self, file: str) -> str:
        return self._snapshot.read(file).decode(errors="replace")


def _key(state: State, spec: Json) -> tuple[str, ...]:
    return state.file, *(text_at(spec, key) for key in ("kubeContext", "namespace", "name"))


def _with_remedy(deployable: Deployable, error: SeatrialError) -> Deployable:
    return replace(deployable, remedy=error.remedy) if isinstance(error, NotAllowedError) else deployable
