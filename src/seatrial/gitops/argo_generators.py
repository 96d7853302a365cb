"""Runs the generators of an ApplicationSet whose input is in git: list, git, clusters, matrix and merge."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from seatrial.gitops import globs
from seatrial.gitops.argo import RENDER_REMEDY
from seatrial.gitops.argo_clusters import IN_CLUSTER, REMEDY, UNKNOWN, registered_clusters, selects, texts
from seatrial.gitops.argo_templates import Templates, actions_in, normalized
from seatrial.gitops.deployable import list_at, text_at
from seatrial.gitops.lookup import Lookup
from seatrial.gitops.snapshot import Snapshot, folder_of
from seatrial.model.addresses import without_credentials
from seatrial.model.document import Json, as_dict, canonical
from seatrial.model.errors import SeatrialError
from seatrial.model.reading import parse
from seatrial.model.source import ArgoCluster
from seatrial.rehearsal.reviews.value_keys import merged

MOST_APPLICATIONS = 5_000
_ASKS = {
    "scmProvider": "a git host for its repositories",
    "pullRequest": "a git host for its open pull requests",
    "plugin": "a plugin",
    "clusterDecisionResource": "the cluster for its decisions",
}


class UnknownInputError(SeatrialError):
    """Argo CD can run the generator, but its input is not in the repository."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


class UnknownClustersError(UnknownInputError):
    def __init__(self) -> None:
        super().__init__("it depends on clusters that are registered with Argo CD, and not in the repository", REMEDY)


@dataclass(frozen=True)
class Params:
    """These are the parameters of one Application."""

    values: Json
    # They were read from these files of the repository.
    files: frozenset[str] = frozenset()
    # Their cluster stands for any that a selector may find, so its name and its labels are not the real ones.
    is_guess: bool = False

    def combined(self, other: "Params", values: Json) -> "Params":
        return Params(values, self.files | other.files, self.is_guess or other.is_guess)


class Generators:
    def __init__(self, spec: Json, lookup: Lookup) -> None:
        self._spec, self._lookup = spec, lookup
        self._is_go = spec.get("goTemplate") is True
        is_strict = "missingkey=error" in list_at(spec, "goTemplateOptions")
        self.templates = Templates(lookup.repository.remotes, self._is_go, is_strict)

    def run(self, generator: Any, row: Json | None = None) -> list[Params]:
        """`row` is what the first generator of a matrix gave, if this is the second."""
        kind = kind_of(generator)
        if kind in _ASKS:
            raise UnknownInputError(f"its {kind} generator asks {_ASKS[kind]}", RENDER_REMEDY)
        kinds: dict[str, Callable[[Json], list[Params]]] = {
            "list": self._list,
            "git": partial(self._git, row=row or {}),
            "clusters": partial(self._clusters, row=row or {}),
            "matrix": self._matrix,
            "merge": self._merge,
        }
        if kind not in kinds:
            raise SeatrialError(f"Seatrial does not know the generator {kind or '(empty)'}")
        found = kinds[kind](as_dict(generator[kind]))
        _require_few(found)
        return [one for one in found if one.is_guess or selects(generator.get("selector"), _flat(one.values))]

    def _list(self, settings: Json) -> list[Params]:
        elements = list_at(settings, "elements")
        if not self._is_go:
            elements = [_flat(one) if isinstance(one, dict) else one for one in elements]
        for document in parse(text_at(settings, "elementsYaml"), "elementsYaml"):
            elements = elements + (document.data if isinstance(document.data, list) else [document.data])
        if not all(isinstance(one, dict) for one in elements):
            raise SeatrialError("an element of its list generator is not a mapping")
        return [Params(one) for one in elements]

    def _git(self, settings: Json, row: Json) -> list[Params]:
        url, revision, repository = text_at(settings, "repoURL"), text_at(settings, "revision"), self._lookup.repository
        entries = list_at(settings, "directories") or list_at(settings, "files")
        if not entries:
            raise SeatrialError("its git generator names no directories and no files")
        if UNKNOWN in str([url, revision, entries]):
            raise UnknownClustersError
        is_own = repository.is_own(url, revision, text_at(entries[0], "path").partition("/")[0])
        try:
            snapshot = repository.snapshot if is_own else repository.remotes.repository(url, revision)
        except SeatrialError as error:
            remedy = f"If that is this repository, say so first: git remote add argocd {without_credentials(url)}"
            raise UnknownInputError(f"its git generator reads another repository: {error}", remedy) from None
        prefix = text_at(settings, "pathParamPrefix")
        if list_at(settings, "directories"):
            found = [Params(self._path_params(prefix, folder)) for folder in _folders(snapshot, entries)]
        else:
            found = [
                Params(content | self._path_params(prefix, folder_of(file), file), frozenset([file] if is_own else []))
                for file in snapshot.below(".")
                if _is_chosen(entries, file, is_folder=False)
                for content in self._contents(snapshot, file)
            ]
        return self._with_values(settings, found, row)

    def _contents(self, snapshot: Snapshot, file: str) -> list[Json]:
        data = snapshot.data(file) or {}
        contents = data if isinstance(data, list) else [data]
        if not all(isinstance(one, dict) for one in contents):
            raise SeatrialError(f"its git generator reads {file}, which is not a mapping or a list of them")
        return contents if self._is_go else [_flat(one) for one in contents]

    def _path_params(self, prefix: str, folder: str, file: str = "") -> Json:
        names = {"basename": posixpath.basename(folder)}
        if file:
            names["filename"] = posixpath.basename(file)
        names |= {f"{key}Normalized": normalized(name) for key, name in names.items()}
        if self._is_go:
            params = {"path": {"path": folder, "segments": folder.split("/"), **names}}
            return {prefix: params} if prefix else params
        key = f"{prefix}.path" if prefix else "path"
        segments = {f"{key}[{index}]": segment for index, segment in enumerate(folder.split("/"))}
        return {key: folder} | segments | {f"{key}.{name}": value for name, value in names.items()}

    def _clusters(self, settings: Json, row: Json) -> list[Params]:
        selector, registered = as_dict(settings.get("selector")), registered_clusters(self._lookup)
        chosen = [(cluster, file) for cluster, file in registered.values() if selects(selector, cluster.labels)]
        found = [Params(self._cluster_params(one), frozenset(filter(None, [file]))) for one, file in chosen]
        # Only the settings say that there are no others. `argocd cluster add` leaves nothing in git.
        if not found and not self._lookup.repository.options.argo_clusters:
            if "metadata" in actions_in(self._spec) or settings.get("flatList"):
                raise UnknownClustersError
            name = normalized("-".join([UNKNOWN, *_flat(selector).values()]))
            found = [Params(self._cluster_params(ArgoCluster(name, f"https://{name}")), is_guess=True)]
        elif not any(selector.values()) and all(one.server != IN_CLUSTER.server for one, _ in chosen):
            found.append(Params(self._cluster_params(IN_CLUSTER)))
        found = self._with_values(settings, found, row)
        if settings.get("flatList"):
            files = frozenset(file for one in found for file in one.files)
            return [Params({"clusters": [one.values for one in found]}, files)]
        return found

    def _cluster_params(self, cluster: ArgoCluster) -> Json:
        metadata = {"labels": dict(cluster.labels), "annotations": dict(cluster.annotations)}
        params: Json = {
            "name": cluster.name,
            "nameNormalized": normalized(cluster.name),
            "server": cluster.server,
            "project": cluster.project,
        }
        if cluster.labels:
            params["metadata"] = {key: value for key, value in metadata.items() if value}
        return params if self._is_go else _flat(params)

    def _with_values(self, settings: Json, found: list[Params], row: Json) -> list[Params]:
        """Argo CD fills `values` from the matrix's row up to 3.3, and from the generator's own parameters since."""
        if not (values := texts(settings.get("values"))):
            return found
        filled = self.templates.fill({"values": values}, [row | one.values for one in found])
        return [
            replace(one, values=one.values | (added if self._is_go else _flat(added)))
            for one, added in zip(found, filled, strict=True)
        ]

    def _matrix(self, settings: Json) -> list[Params]:
        if len(list_at(settings, "generators")) != 2:
            raise SeatrialError("a matrix generator needs exactly two generators")
        first, second = settings["generators"]
        rows, kind, found = self.run(first), kind_of(second), []
        inner = as_dict(as_dict(second).get(kind))
        each_inner = self.templates.fill(inner | {"values": None}, [one.values for one in rows])
        for row, filled in zip(rows, each_inner, strict=True):
            for column in self.run(as_dict(second) | {kind: filled | {"values": inner.get("values")}}, row.values):
                found.append(row.combined(column, self._product(row.values, column.values)))
            _require_few(found)
        return found

    def _product(self, row: Json, column: Json) -> Json:
        if self._is_go:
            return merged(column, row)
        row, column = _flat(row), _flat(column)
        if clashes := [key for key, value in row.items() if column.get(key, value) != value]:
            raise SeatrialError(f"both generators of its matrix set {clashes[0]}, which Argo CD refuses")
        return row | column

    def _merge(self, settings: Json) -> list[Params]:
        keys, generators = list(map(str, list_at(settings, "mergeKeys"))), list_at(settings, "generators")
        if not keys or len(generators) < 2:
            raise SeatrialError("a merge generator needs mergeKeys, and two generators or more")
        base, *overrides = (_by_keys(self.run(one), keys) for one in generators)
        is_guessed = [any(one.is_guess for one in found.values()) for found in (base, *overrides)]
        if is_guessed[0] or (any(is_guessed) and not registered_clusters(self._lookup)):
            raise UnknownClustersError
        for override in overrides:
            for key in base.keys() & override.keys():
                old, new = base[key].values, override[key].values
                base[key] = base[key].combined(override[key], merged(old, new) if self._is_go else old | new)
        return list(base.values())


def kind_of(generator: Any) -> str:
    return next((key for key, value in as_dict(generator).items() if key != "selector" and value is not None), "")


def _by_keys(found: list[Params], keys: list[str]) -> dict[bytes, Params]:
    by_keys = {canonical([one.values.get(key) for key in keys]): one for one in found}
    if len(by_keys) < len(found):
        raise SeatrialError(f"its mergeKeys ({', '.join(keys)}) are not unique in one generator, which Argo CD refuses")
    return by_keys


def _require_few(found: list[Params]) -> None:
    if len(found) > MOST_APPLICATIONS:
        raise SeatrialError(f"it generates more than the limit of {MOST_APPLICATIONS:,} Applications")


def _folders(snapshot: Snapshot, entries: list[Any]) -> list[str]:
    """Argo CD skips hidden folders, and links to folders."""
    parents = {folder_of(file) for file in snapshot.entries}
    folders = {str(one) for parent in parents for one in (PurePosixPath(parent), *PurePosixPath(parent).parents)}
    return [one for one in sorted(folders) if "/." not in f"/{one}" and _is_chosen(entries, one, is_folder=True)]


def _is_chosen(entries: list[Any], path: str, is_folder: bool) -> bool:
    matches = globs.matches_path if is_folder else globs.matches_pathspec
    fitting = [as_dict(one) for one in entries if matches(text_at(one, "path"), path)]
    return bool(fitting) and not any(one.get("exclude") for one in fitting)


def _flat(params: Json) -> dict[str, str]:
    """The older style of template, and each selector, knows a nested value by its dotted path."""
    return dict(_leaves(params, ""))


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict | list):
        yield path, _as_go_prints(value)
        return
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(member, f"{path}.{key}" if path else str(key))


def _as_go_prints(value: Any) -> str:
    if value is None:
        return "<nil>"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and abs(value) >= 1_000_000:
        digits, _, exponent = f"{Decimal(str(value)).normalize():e}".partition("e")
        return f"{digits}e{int(exponent):+03}"
    return str(value)
