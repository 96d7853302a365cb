"""Makes a deployable of one release that helmfile has rendered."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import orjson

from seatrial.gitops import globs
from seatrial.gitops.argo_values import one_value
from seatrial.gitops.charts import HelmSettings, local_chart, published_chart
from seatrial.gitops.deployable import (
    Deployable,
    MissingValues,
    RenderResult,
    SyncPolicy,
    fingerprint,
    is_kept_by_helm,
    list_at,
    text_at,
    unrenderable,
    variables_remedy,
)
from seatrial.gitops.folders import in_repository, overlay, plain_files
from seatrial.gitops.helmfile_cli import UNKNOWN, State
from seatrial.gitops.lookup import Repository
from seatrial.gitops.snapshot import Snapshot, folder_of, join
from seatrial.model.crd import CrdDelivery
from seatrial.model.document import Json, Location, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import FieldPath, format_path, value_at
from seatrial.model.release import CrdPolicy
from seatrial.model.text import join_names
from seatrial.sources.files import CHART

DEFAULT = "default"
_SECRETS_REMEDY = "If no secret switches a CRD or an object on or off, accept this with an exception."
_BY_HAND = "Review what they do in this upgrade, and accept this with an exception."
# With these, helmfile changes what the chart renders.
_CHANGES_THE_CHART = (
    *("jsonPatches", "strategicMergePatches", "transformers"),
    *("dependencies", "forceNamespace", "postRenderer"),
)
_SYNC_EVENTS = frozenset({"prepare", "prepare-off", "preapply", "presync", "postsync"})
_CRDS_FOLDER = {None: CrdDelivery.CRDS_FOLDER, CrdPolicy.SKIP: None, CrdPolicy.REPLACE: CrdDelivery.UNKNOWN}
_IN_GIT = re.compile(r"git::(?P<url>.+)@(?P<folder>[^@?:]*)(?:\?ref=(?P<revision>[^&]*).*)?")
_VARIABLE = re.compile(r'\b(?:env|requiredEnv) +"(\w+)"')


def deployable_name(namespace: str, release: str, environment: str = DEFAULT) -> str:
    name = "/".join(filter(None, [namespace, release]))
    return f"helmfile release {name}" + ("" if environment == DEFAULT else f" ({environment})")


def is_enabled(spec: Any, state: State) -> bool:
    condition = text_at(spec, "condition")
    return not condition or value_at(state.data, ("renderedvalues", *condition.split("."))) is True


@dataclass(frozen=True)
class HelmfileRelease:
    repository: Repository
    state: State
    spec: Json
    environment: str
    # These are the chart repositories of all the helmfiles, by name.
    repositories: dict[str, Json]

    @property
    def value_paths(self) -> list[str]:
        written = [*list_at(self.spec, "values"), *list_at(self.spec, "secrets")]
        prefix = text_at(self.spec, "valuesPathPrefix")
        return [self._path(prefix + one) for one in written if isinstance(one, str)]

    @property
    def absent_secrets(self) -> list[str]:
        """Many teams keep these in another repository. If helmfile is told to skip a missing file, none is absent."""
        paths = (self._path(one) for one in list_at(self.spec, "secrets") if isinstance(one, str))
        is_needed = text_at(self.spec, "missingFileHandler") in ("", "Error")
        return [path for path in paths if is_needed and path not in self.repository.snapshot.files]

    @property
    def has_templates(self) -> bool:
        return any(path.endswith(".gotmpl") or globs.is_pattern(path) for path in self.value_paths)

    def with_files_read(self) -> Json:
        """Returns the release with values in place of their files, if none of those is a template."""
        return self.spec | {
            key: [self._read(one, key) for one in list_at(self.spec, key)] for key in ("values", "secrets")
        }

    def _read(self, entry: Any, key: str) -> Any:
        if not isinstance(entry, str):
            return entry
        path, snapshot = self._path(text_at(self.spec, "valuesPathPrefix") + entry), self.repository.snapshot
        is_optional = key == "secrets" or text_at(self.spec, "missingFileHandler") not in ("", "Error")
        return {} if is_optional and path not in snapshot.files else snapshot.data(path)

    def deployable(self, embedded: Json, files: frozenset[str]) -> Deployable:
        """`embedded` is the release with values in place of their files. `files` are all that were read for it."""
        if self.spec.get("installed") is False:
            snapshot, policy = self.repository.snapshot, replace(self._policy, runs_helm=False)
            # Its chart must not be taken for one that something else deploys.
            own = frozenset(snapshot.below(self._path(text_at(self.spec, "chart") or "/")))
            removed = plain_files(snapshot, self._name, self._where, [])
            return replace(removed, files=own, destination=self._destination, policy=policy)
        values = [*list_at(embedded, "values"), *map(_without_encryption, list_at(embedded, "secrets"))]
        chart = self._chart(self._settings(values))
        given = as_dict(self.state.data.get("helmDefaults")) | self.spec
        missing = list(self._missing_values(values))
        if names := self.unset_variables(files):
            missing.append(MissingValues(f"it was rendered without {join_names(names)}", "", variables_remedy(names)))
        changes = {key: given[key] for key in _CHANGES_THE_CHART if given.get(key)}
        return replace(
            chart,
            fingerprint=fingerprint(chart.fingerprint, changes, self._hooks),
            render=lambda served: _without_changes(chart.render(served), list(changes)),
            destination=self._destination,
            missing_values=tuple(missing),
            # A hook may apply any manifest of the repository.
            syncs_repository=chart.syncs_repository and not self._hooks,
            caveat="its hooks were not run" if self._hooks else "",
            remedy=_BY_HAND if changes or self._hooks else "",
        )

    def unrenderable(self, cause: str, inputs: object) -> Deployable:
        spec = {key: value for key, value in self.spec.items() if key != "chartPath"}
        inputs = spec, self.state.data.get("renderedvalues"), inputs
        return replace(
            unrenderable(self._name, self._where, cause, inputs), destination=self._destination, policy=self._policy
        )

    @property
    def _name(self) -> str:
        return deployable_name(self._namespace, text_at(self.spec, "name"), self.environment)

    @property
    def _namespace(self) -> str:
        return text_at(self.state.data, "namespace") or text_at(self.spec, "namespace")

    @property
    def _destination(self) -> str:
        """Two environments may share a context, and are still deployed one at a time."""
        if self.environment != DEFAULT:
            return text_at(self.spec, "kubeContext") or self.environment
        return text_at(self.spec, "kubeContext") or text_at(self.state.data, "helmDefaults", "kubeContext")

    @property
    def _hooks(self) -> list[Any]:
        hooks = list_at(self.spec, "hooks")
        return [one for one in hooks if _SYNC_EVENTS.intersection(map(str, list_at(one, "events")))]

    @property
    def _crds(self) -> CrdPolicy | None:
        """Says what becomes of the chart's crds/ folder. Helm never upgrades it, so many a hook does."""
        if "crd" in str(self._hooks).lower():
            return CrdPolicy.REPLACE
        return CrdPolicy.SKIP if value_at(self.state.data, ("helmDefaults", "skipCRDs")) else None

    @property
    def _policy(self) -> SyncPolicy:
        """A release that leaves a helmfile stays in the cluster. Only `installed: false` removes it."""
        identity = (("name", self._name),)
        crds = self._crds, self._crds
        return SyncPolicy(
            "helmfile",
            runs_helm=True,
            identity=identity,
            crds=crds,
            cascades=False,
            spares_from_pruning=is_kept_by_helm,
        )

    @property
    def _where(self) -> Location:
        name = re.escape(text_at(self.spec, "name"))
        text = self.repository.snapshot.read(self.state.file).decode(errors="replace")
        start = max(text.find("releases:"), 0)
        named = re.compile(rf"""\bname: *["']?{name}["']?(?![\w-])""").search(text, start)
        return Location(self.state.file, text.count("\n", 0, named.start() if named else start) + 1)

    def _path(self, written: str) -> str:
        return join(folder_of(self.state.file), written)

    def _chart(self, settings: HelmSettings) -> Deployable:
        chart, version = text_at(self.spec, "chart") or text_at(self.spec, "directory"), text_at(self.spec, "version")
        snapshot, remotes, name, where = self.repository.snapshot, self.repository.remotes, self._name, self._where
        alias, _, rest = chart.partition("/")
        if chart and snapshot.below(self._path(chart)):
            return replace(self._in_folder(self._path(chart), settings, snapshot), syncs_repository=True)
        if git := _IN_GIT.fullmatch(chart):
            in_folder: Callable[[Snapshot], Deployable] = partial(self._in_folder, join(".", git["folder"]), settings)
            found = in_repository(remotes, name, where, git["url"], git["revision"] or "", in_folder, (chart, settings))
            return replace(found, policy=self._policy)
        if listed := self.repositories.get(alias):
            scheme = "oci://" if listed.get("oci") and "://" not in text_at(listed, "url") else ""
            chart = f"{scheme}{text_at(listed, 'url').rstrip('/')}/{rest}"
        if UNKNOWN in chart + version:
            raise SeatrialError(f"{chart} {version} depends on a secret, or on a variable that is not set")
        if "://" not in chart:
            raise SeatrialError(f"its chart, {chart}, is in no folder and in no repository that the helmfile lists")
        if tagged := re.fullmatch(r"(oci://.+/[^/:@]+)[:@]([^/]+)", chart):
            chart, version = tagged[1], tagged[2].rpartition("@")[2]
        return replace(published_chart(remotes, name, where, chart, version, settings), policy=self._policy)

    def _in_folder(self, folder: str, settings: HelmSettings, snapshot: Snapshot) -> Deployable:
        """helmfile makes a chart of an overlay, or of a folder of manifests."""
        remotes, name, where = self.repository.remotes, self._name, self._where
        if join(folder, CHART) in snapshot.files:
            return replace(local_chart(snapshot, remotes, name, where, folder, settings), policy=self._policy)
        return replace(overlay(snapshot, remotes, name, where, folder), policy=replace(self._policy, runs_helm=False))

    def _settings(self, values: list[Any]) -> HelmSettings:
        files = [one for one in list_at(self.spec, "set") if text_at(one, "file")]
        read = self.repository.snapshot.read
        from_files = [one_value(text_at(one, "name"), read(self._path(one["file"]))) for one in files]
        return HelmSettings(
            text_at(self.spec, "name"),
            self._namespace,
            (*(orjson.dumps(one, option=orjson.OPT_SORT_KEYS) for one in values if one), *from_files),
            tuple(_assignments(list_at(self.spec, "set"))),
            tuple(_assignments(list_at(self.spec, "setString"))),
            crds_folder=_CRDS_FOLDER[self._crds],
            templates=CrdDelivery.TEMPLATE,
            kube_version=self.repository.kube_version,
        )

    def _missing_values(self, values: list[Any]) -> Iterator[MissingValues]:
        given = [*list_at(self.spec, "set"), *list_at(self.spec, "setString")]
        paths = [format_path(path) for one in values for path in _unknown_paths(one, ())]
        paths += [text_at(one, "name") for one in given if UNKNOWN in str(one) or "ref+" in str(one)]
        paths += [text_at(one, "name") for one in list_at(self.spec, "env")]
        for file in self.absent_secrets:
            yield MissingValues(
                f"it was rendered without the secrets of {file}, which is not in the repository", "", _SECRETS_REMEDY
            )
        for path in paths:
            yield MissingValues(
                f"it was rendered without {path}, which comes from a secret or a variable", path, _SECRETS_REMEDY
            )

    def unset_variables(self, files: Iterable[str]) -> list[str]:
        """A variable that is not set can switch anything, and leaves no trace in the values."""
        options = self.repository.options
        texts = (self.repository.snapshot.read(file).decode(errors="replace") for file in files)
        names = {name for text in texts for name in _VARIABLE.findall(text)} - options.variables.keys()
        return [] if options.helmfile.allows_secrets else sorted(names)


def _without_changes(rendering: RenderResult, keys: list[str]) -> RenderResult:
    """Helm alone would install something else than helmfile does, so it gets no chart to try."""
    if not keys:
        return rendering
    kinds = None if "dependencies" in keys else frozenset(one.data["kind"] for one, _ in rendering.documents)
    failure = rendering.failure or f"Seatrial does not apply its {join_names(keys)}"
    return replace(rendering, failure=failure, failed_kinds=kinds, install=None)


def _assignments(entries: list[Any]) -> Iterator[str]:
    def escaped(text: object) -> str:
        return re.sub(r"[{},]", r"\\\g<0>", str(text))

    for entry in entries:
        if value := text_at(entry, "value"):
            yield f"{escaped(text_at(entry, 'name'))}={escaped(value)}"
        elif items := list_at(entry, "values"):
            yield f"{escaped(text_at(entry, 'name'))}={{{','.join(map(escaped, items))}}}"


def _without_encryption(value: Any) -> Any:
    """SOPS leaves the keys in the clear, so a stand-in can take the place of each value."""
    if isinstance(value, dict):
        return {key: _without_encryption(member) for key, member in value.items() if key != "sops"}
    if isinstance(value, list):
        return [_without_encryption(item) for item in value]
    return UNKNOWN if isinstance(value, str) and value.startswith("ENC[") else value


def _unknown_paths(value: Any, path: FieldPath) -> Iterator[FieldPath]:
    if isinstance(value, dict | list):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unknown_paths(member, (*path, step))
    elif UNKNOWN in str(value) or str(value).startswith("ref+"):
        yield path
