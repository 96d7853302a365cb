"""Finds the helmfiles of a repository, and makes a deployable of each release in each of their environments."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from seatrial.gitops import globs
from seatrial.gitops.deployable import (
    ANY_CLUSTER,
    Deployable,
    file_ids,
    fingerprint,
    list_at,
    text_at,
    unrenderable,
    variables_remedy,
)
from seatrial.gitops.helmfile_cli import TEMPLATE_SUFFIXES, UNKNOWN, HelmfileCli, NotAllowedError, State
from seatrial.gitops.helmfile_releases import DEFAULT, HelmfileRelease, is_enabled
from seatrial.gitops.lookup import Repository
from seatrial.gitops.snapshot import Snapshot, StagingFolder, folder_of, join
from seatrial.model.document import Json, Location
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import ANY, find
from seatrial.model.text import join_names

_KEYS = re.compile(rb"^(?:\xef\xbb\xbf)?(releases|helmfiles|bases|helmDefaults|repositories|apiVersion):", re.MULTILINE)
_ENVIRONMENTS = re.compile(r"^\ufeff?environments:.*\n((?:(?:[ #{].*)?\r?\n)*)", re.MULTILINE)
_READ_FILE = re.compile(r'\breadFile +"([^"]+)"')
_MAY_READ_ANYTHING = re.compile(
    rb'\{\{.*\b(readFile +[^" ]|readFile *[|})]|readDir|exec|envExec|fetchSecretValue)'
).search
_FOLDER = "helmfile.d"
_MOST_ENVIRONMENTS = 100


def helmfile_releases(repository: Repository) -> Iterator[tuple[str, Deployable]]:
    snapshot, options = repository.snapshot, repository.options
    entries = {entry: file for entry, file in _entries(snapshot).items() if not repository.ignored.match(file)}
    if not entries or options.render_command:
        return
    taken: set[str] = set()
    # The first side of a change leaves its results here, since helmfile is slow to start.
    results: dict[str, _Result] = repository.remotes.once(("helmfiles", fingerprint(snapshot.below("."))), dict)
    with StagingFolder() as staging:
        cli = cache(lambda: HelmfileCli(snapshot, staging, options.helmfile, options.variables))
        for entry, file in entries.items():
            # A helmfile that another one includes gets its values from that one.
            if file in taken:
                continue
            if entry not in results or not results[entry].holds_for(snapshot):
                results[entry] = _Helmfile(repository, cli(), entry, file).run()
            taken.update(path for path, _ in results[entry].inputs)
            yield from ((file, deployable) for deployable in results[entry].deployables)


@dataclass(frozen=True)
class _Result:
    deployables: list[Deployable]
    # These are the path and the id of each file that it may have read.
    inputs: list[tuple[str, str]]

    def holds_for(self, snapshot: Snapshot) -> bool:
        """It takes a snapshot that has the same paths."""
        templates = (snapshot.read(path) for path, _ in self.inputs if path.endswith(TEMPLATE_SUFFIXES))
        is_same = self.inputs == file_ids(snapshot, (path for path, _ in self.inputs))
        return is_same and not any(map(_MAY_READ_ANYTHING, templates))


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
    def __init__(self, repository: Repository, cli: HelmfileCli, entry: str, file: str) -> None:
        self._repository, self._snapshot, self._cli = repository, repository.snapshot, cli
        self._entry, self._file, self._read = entry, file, {file}

    def run(self) -> _Result:
        found = self._deployables()
        # helmfile does not list all that it reads, so any file nearby counts, but for another helmfile.
        nearby = [file for file in self._nearby() if not _is_helmfile(self._snapshot, file)]
        return _Result(found, file_ids(self._snapshot, self._read.union(nearby, *(one.files for one in found))))

    def _deployables(self) -> list[Deployable]:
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
        self._read |= shared
        repositories = {text_at(one, "name"): one for state in states for one in list_at(state.data, "repositories")}
        releases = [
            HelmfileRelease(self._repository, state, spec, environment, repositories)
            for state in states
            for spec in list_at(state.data, "releases")
            if is_enabled(spec, state)
        ]
        templated = [one for one in releases if one.has_templates]
        for path in (path for release in templated for path in release.absent_secrets):
            self._cli.add_empty(path)
        embedded = self._embedded(environment) if templated else {}
        found = []
        for release in releases:
            own = self._with_files_read({file for path in release.value_paths for file in self._fitting(path)})
            try:
                deployable = release.deployable(self._with_values(release, embedded), shared | own)
            except SeatrialError as error:
                deployable = _with_remedy(release.unrenderable(str(error), file_ids(self._snapshot, own)), error)
                if UNKNOWN in str(error) and (names := release.unset_variables(shared | own)):
                    cause = f"it needs the variables {join_names(names)}"
                    deployable = replace(
                        release.unrenderable(cause, deployable.fingerprint), remedy=variables_remedy(names)
                    )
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
        if self._repository.options.helmfile.allows_secrets:
            return spec | {
                "values": [self._cli.merged_values(self._entry, release.environment, selector)],
                "secrets": [],
            }
        if unknown := [path for path in release.value_paths if UNKNOWN in path]:
            raise SeatrialError(f"{unknown[0]} is not a file of the repository")
        if not release.has_templates:
            return release.with_files_read()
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
        self._read.update(self._nearby())
        # A manifest is left to whatever else deploys it.
        parts = frozenset(file for file in self._nearby() if "apiVersion:" not in self._text(file)) | {self._file}
        failed = unrenderable(name, Location(self._file, 1), str(error), file_ids(self._snapshot, self._nearby()))
        destination = ANY_CLUSTER if environment == DEFAULT else environment
        return _with_remedy(replace(failed, files=parts, destination=destination), error)

    def _text(self, file: str) -> str:
        return self._snapshot.read(file).decode(errors="replace")


def _key(state: State, spec: Json) -> tuple[str, ...]:
    return state.file, *(text_at(spec, key) for key in ("kubeContext", "namespace", "name"))


def _with_remedy(deployable: Deployable, error: SeatrialError) -> Deployable:
    return replace(deployable, remedy=error.remedy) if isinstance(error, NotAllowedError) else deployable
