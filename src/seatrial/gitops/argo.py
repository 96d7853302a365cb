"""Finds what Argo CD deploys for an Application, as its repo server renders each source."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from seatrial.gitops import globs
from seatrial.gitops.argo_clusters import destination_of, texts
from seatrial.gitops.argo_sync import sync_policy, without_nulls, without_passing_hooks
from seatrial.gitops.argo_values import ValueFiles
from seatrial.gitops.charts import HelmSettings, PackagedValues, local_chart, published_chart
from seatrial.gitops.deployable import Deployable, fingerprint, is_branch, list_at, text_at, unrenderable
from seatrial.gitops.folders import in_repository, overlay, plain_files
from seatrial.gitops.kustomize import kustomization_in
from seatrial.gitops.lookup import Lookup, Repository
from seatrial.gitops.snapshot import Snapshot, folder_of, join
from seatrial.model.crd import CrdDelivery
from seatrial.model.document import Document, Json, Location, ObjectRef, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import ANY, FieldPath, find, value_at
from seatrial.sources.files import CHART

_TOOLS = ("helm", "kustomize", "directory", "plugin")
# A file beside the manifests can change all of a source but these.
_FIXED_KEYS = ("repoURL", "path", "chart", "targetRevision")
_SKIP_MARK = b"+argocd:skip-file-rendering"
_VARIABLE = re.compile(r"\$(?:\{([^}]*)\}|([0-9*#$@!?-]|\w+))")
_IMAGE = re.compile(r"(?:(?P<name>[^=]+)=)?(?P<newName>[^@]+?)(?::(?P<newTag>[^:/@]+))?(?:@(?P<digest>.+))?")
# It stands for the commit on both sides, since a new commit alone is no upgrade.
_COMMIT = "a" * 40
RENDER_REMEDY = "Print its manifests with --render, or accept this with an exception."


class _NotRenderedError(SeatrialError):
    """Argo CD can render the source, with a tool that Seatrial does not run."""


def application(document: Document, lookup: Lookup) -> Iterator[Deployable]:
    return deployables(document.data, str(ObjectRef.of(document.data)), document, (), lookup)


def sources_of(application: Json) -> list[tuple[FieldPath, Json]]:
    """With the source hydrator, Argo CD renders the dry source, and syncs what it has pushed of that."""
    for place in (("spec", "sourceHydrator", "drySource"), ("spec", "sources", ANY), ("spec", "source")):
        if found := find(application, place):
            return [(path, as_dict(source)) for path, source in found]
    return []


def deployables(data: Json, name: str, document: Document, within: FieldPath, lookup: Lookup) -> Iterator[Deployable]:
    """`data` is an Application that `document` holds, or generates from the template at `within`."""
    sources = sources_of(data)
    if not sources:
        raise SeatrialError("it names no source")
    deployed = [(path, one) for path, one in sources if one.get("chart") or one.get("path") or not one.get("ref")]
    destination, policy = destination_of(data, lookup), sync_policy(data)
    namespace = text_at(data, "spec", "destination", "namespace")
    for path, written in deployed:
        part = text_at(written, "chart") or text_at(written, "path")
        title = f"{name}: {part}" if len(deployed) > 1 else name
        where = document.origin.locate((*within, *path, "targetRevision"))
        source = _Source(data, written, lookup.repository, title, where)
        found = replace(source.deployable(), destination=destination, policy=policy, namespace=namespace)
        yield without_nulls(found, data)


def merge_patch(base: Any, patch: Any) -> Any:
    """Applies a JSON merge patch, in which a null removes a key."""
    if not isinstance(patch, dict):
        return patch
    patched = as_dict(base) | {key: merge_patch(as_dict(base).get(key), value) for key, value in patch.items()}
    return {key: value for key, value in patched.items() if key not in patch or patch[key] is not None}


@dataclass(frozen=True)
class _Source:
    application: Json
    written: Json
    repository: Repository
    name: str
    where: Location

    @property
    def _folder(self) -> str:
        return join(".", text_at(self.written, "path").lstrip("/"))

    @property
    def _helm(self) -> Json:
        return as_dict(self.written.get("helm"))

    def deployable(self) -> Deployable:
        url, revision = text_at(self.written, "repoURL").rstrip("/"), text_at(self.written, "targetRevision")
        is_own = not self.written.get("chart") and self.repository.is_own(url, revision, self._folder)
        try:
            found = self._in_folder(self.repository.snapshot) if is_own else self._elsewhere(url, revision)
        except SeatrialError as error:
            # Whatever lies in the folder may be what the tool reads.
            files = self.repository.snapshot.below(self._folder) if is_own else []
            ids = [self.repository.snapshot.files[file].id for file in files]
            found = unrenderable(self.name, self.where, str(error), self.written, ids)
            remedy = RENDER_REMEDY if isinstance(error, _NotRenderedError) else ""
            found = replace(found, files=frozenset(files), remedy=remedy)
        return replace(
            without_passing_hooks(replace(found, fingerprint=fingerprint(found.fingerprint, url, revision))),
            follows=f"{url} {revision or 'HEAD'}" if is_own else "",
            syncs_repository=is_own,
        )

    def _elsewhere(self, url: str, revision: str) -> Deployable:
        remotes, chart = self.repository.remotes, text_at(self.written, "chart")
        if "plugin" in self.written:
            raise _NotRenderedError("its plugin is not run")
        if chart or url.startswith("oci://"):
            address = "/".join(filter(None, [url if "://" in url else f"oci://{url}", chart]))
            return self._chart(partial(published_chart, remotes, self.name, self.where, address, revision), None)
        # The values files of this repository are part of what it depends on, although it is fetched.
        files = self._value_files(None)
        settings = self.written, self._settings(files.values()), self._variables(), files.addresses
        found = in_repository(remotes, self.name, self.where, url, revision, self._in_folder, settings)
        return replace(found, files=frozenset(files.own))

    def _in_folder(self, snapshot: Snapshot) -> Deployable:
        if not snapshot.below(self._folder):
            raise SeatrialError(f"{self._folder} is not a folder of the repository")
        names = (".argocd-source.yaml", f".argocd-source-{text_at(self.application, 'metadata', 'name')}.yaml")
        overrides = [path for name in names if (path := join(self._folder, name)) in snapshot.files]
        written = self.written
        for path in overrides:
            written = merge_patch(written, as_dict(snapshot.data(path)))
        fixed = {key: self.written.get(key) for key in _FIXED_KEYS}
        found = replace(self, written=written | fixed)._by_tool(snapshot)
        return replace(found, files=found.files.union(overrides))

    def _by_tool(self, snapshot: Snapshot) -> Deployable:
        """A tool that the source names outranks the files in the folder. Argo CD drops a key that sets nothing."""
        named = [tool for tool in _TOOLS if any(as_dict(self.written.get(tool)).values())]
        if self.written.get("plugin") is not None:
            raise _NotRenderedError("its plugin is not run")
        if len(named) > 1:
            raise SeatrialError(f"its source sets both {named[0]} and {named[1]}, which Argo CD refuses")
        remotes, folder = self.repository.remotes, self._folder
        if named == ["kustomize"] or (not named and kustomization_in(snapshot, folder)):
            if not kustomization_in(snapshot, folder):
                raise SeatrialError(f"{folder} has no kustomization.yaml")
            return overlay(snapshot, remotes, self.name, self.where, folder, self._kustomize_edits(snapshot))
        if named == ["helm"] or (not named and join(folder, CHART) in snapshot.files):
            return self._chart(partial(local_chart, snapshot, remotes, self.name, self.where, folder), snapshot)
        return plain_files(snapshot, self.name, self.where, self._manifest_files(snapshot))

    def _manifest_files(self, snapshot: Snapshot) -> list[str]:
        include, exclude = (text_at(self.written, "directory", key) for key in ("include", "exclude"))
        is_recursive = value_at(self.written, ("directory", "recurse")) is True
        files = []
        for file in snapshot.below(self._folder):
            relative = posixpath.relpath(f"/{file}", f"/{self._folder}")
            is_in_reach = is_recursive or folder_of(file) == self._folder
            is_chosen = globs.matches_text(include or "*", relative) and not globs.matches_text(exclude, relative)
            is_data = file.endswith((".yaml", ".yml", ".json", ".jsonnet"))
            if is_in_reach and is_chosen and is_data and _SKIP_MARK not in snapshot.read(file):
                files.append(file)
        if any(file.endswith(".jsonnet") for file in files):
            raise _NotRenderedError("Jsonnet is not rendered")
        return files

    def _kustomize_edits(self, snapshot: Snapshot) -> Json:
        """Returns the keys that Argo CD sets with `kustomize edit`."""
        given = as_dict(self.written.get("kustomize"))
        edits = {key: given.get(key) for key in ("namePrefix", "nameSuffix", "namespace", "patches")}
        images = (_IMAGE.fullmatch(self._expanded(str(one))) for one in list_at(given, "images"))
        edits["images"] = [_image_edit(one.groupdict()) for one in images if one]
        edits["replicas"] = [
            {"name": text_at(one, "name"), "count": int(count)}
            for one in list_at(given, "replicas")
            if (count := text_at(one, "count")).isdecimal()
        ]
        if labels := {key: self._expanded(value) for key, value in texts(given.get("commonLabels")).items()}:
            in_selectors, in_templates = not given.get("labelWithoutSelector"), given.get("labelIncludeTemplates")
            edits["labels"] = [
                {"pairs": labels, "includeSelectors": in_selectors, "includeTemplates": bool(in_templates)}
            ]
        expand = self._expanded if given.get("commonAnnotationsEnvsubst") else str
        edits["commonAnnotations"] = {key: expand(one) for key, one in texts(given.get("commonAnnotations")).items()}
        components = (join(self._folder, str(one)) for one in list_at(given, "components"))
        edits["components"] = [
            one for one in components if snapshot.below(one) or not given.get("ignoreMissingComponents")
        ]
        return {key: value for key, value in edits.items() if value}

    def _chart(self, chart_with: Callable[[HelmSettings], Deployable], snapshot: Snapshot | None) -> Deployable:
        """`snapshot` holds the chart, unless it is published. Values from elsewhere are fetched only to render."""
        files = self._value_files(snapshot)
        found = chart_with(self._settings(files.values()))
        found = replace(found, files=found.files | files.own)
        if not files.addresses:
            return found
        return replace(
            found,
            fingerprint=fingerprint(found.fingerprint, files.addresses),
            render=lambda served: chart_with(self._settings(replace(files, can_fetch=True).values())).render(served),
            is_remote=True,
        )

    def _value_files(self, snapshot: Snapshot | None) -> ValueFiles:
        references = {f"${one['ref']}": one for _, one in sources_of(self.application) if one.get("ref")}
        return ValueFiles(self._helm, self.repository, snapshot, self._folder, references, self._expanded)

    def _settings(self, values: tuple[bytes | PackagedValues, ...]) -> HelmSettings:
        parameters = list_at(self._helm, "parameters")
        kube_version = re.match(r"v?([0-9]+(\.[0-9]+)+)", text_at(self._helm, "kubeVersion"))
        return HelmSettings(
            text_at(self._helm, "releaseName") or text_at(self.application, "metadata", "name"),
            text_at(self._helm, "namespace") or text_at(self.application, "spec", "destination", "namespace"),
            values,
            tuple(self._assignment(one) for one in parameters if not as_dict(one).get("forceString")),
            tuple(self._assignment(one) for one in parameters if as_dict(one).get("forceString")),
            crds_folder=None if self._helm.get("skipCrds") else CrdDelivery.UNKNOWN,
            kube_version=kube_version[1] if kube_version else self.repository.kube_version,
            api_versions=tuple(map(str, list_at(self._helm, "apiVersions"))),
            prefers_vendored=True,
        )

    def _assignment(self, parameter: Any) -> str:
        value = self._expanded(text_at(parameter, "value"))
        is_list = value.startswith("{") and value.endswith("}")
        return f"{text_at(parameter, 'name')}=" + (value if is_list else re.sub(r"(?<!\\),", r"\\,", value))

    def _expanded(self, text: str) -> str:
        """Puts in the variables of Argo CD's build environment. Any other is empty."""
        variables = self._variables()
        return _VARIABLE.sub(lambda match: variables.get(match[1] or match[2], ""), text)

    def _variables(self) -> dict[str, str]:
        revision = text_at(self.written, "targetRevision")
        resolved = revision if self.written.get("chart") and not is_branch(revision) else _COMMIT
        return {
            "$": "$",
            "ARGOCD_APP_NAME": text_at(self.application, "metadata", "name"),
            "ARGOCD_APP_NAMESPACE": text_at(self.application, "spec", "destination", "namespace"),
            "ARGOCD_APP_PROJECT_NAME": text_at(self.application, "spec", "project"),
            "ARGOCD_APP_REVISION": resolved,
            "ARGOCD_APP_REVISION_SHORT": resolved[:7],
            "ARGOCD_APP_REVISION_SHORT_8": resolved[:8],
            "ARGOCD_APP_SOURCE_REPO_URL": text_at(self.written, "repoURL"),
            "ARGOCD_APP_SOURCE_PATH": text_at(self.written, "path"),
            "ARGOCD_APP_SOURCE_TARGET_REVISION": revision,
        }


def _image_edit(parts: dict[str, str | None]) -> Json:
    """Without an `=`, the image keeps its name."""
    named = parts if parts["name"] else parts | {"name": parts["newName"], "newName": None}
    return {key: value for key, value in named.items() if value and value != "*"}
