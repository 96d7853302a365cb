"""Reads OLD and NEW of a check, and works out how each is installed.

A chart is rendered here only where that is needed to find its release or its CRDs in a cluster. The rehearsal gets
everything else from the real Helm.
"""

import asyncio
import contextlib
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import orjson

from seatrial.kube import helm_releases as records
from seatrial.kube.client import Client
from seatrial.kube.response import ApiError
from seatrial.kube.target import Target
from seatrial.model import crd as crds
from seatrial.model.crd import Crd, served_types
from seatrial.model.document import Document, Json, ObjectRef, as_dict, is_built_in, release_of
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import value_at
from seatrial.model.release import ChartInstall, ManifestInstall, Release, SourceSummary
from seatrial.model.source import ManifestSource, SourceForm, SourceOptions
from seatrial.model.text import join_names
from seatrial.programs import git
from seatrial.sources import cluster
from seatrial.sources.files import CHART
from seatrial.sources.helm import chart_metadata, fetch_chart
from seatrial.sources.manifests import read_manifests
from seatrial.sources.release import (
    load_release,
    load_upgrade,
    release_from_cluster,
    release_of_documents,
    require_groups,
)

_FLUX_LABEL = "helm.toolkit.fluxcd.io/name"
_Name = tuple[str, str]
# Folders of manifests hold these for the tools that read them, and no server takes them.
_TOOL_GROUPS = ("kustomize.config.k8s.io/", "config.kubernetes.io/", "kubebuilder.io/")


@dataclass(frozen=True)
class Upgrade:
    old: Release
    new: Release
    # The new release is installed over what this cluster holds.
    cluster: Target | None = None


def is_chart_path(path: str) -> bool:
    """A chart's folder or archive is a chart, also without `helm:`."""
    return Path(path, CHART).is_file() or (path.endswith(".tgz") and Path(path).is_file())


async def read_upgrade(old: ManifestSource, new: ManifestSource, options: SourceOptions, scratch: Path) -> Upgrade:
    """Charts are downloaded into `scratch`, which must outlive the rehearsal."""
    old, new = _chart_from_git(old, scratch / "old.tgz"), _chart_from_git(new, scratch / "new.tgz")
    if new.form is SourceForm.CLUSTER:
        return Upgrade(*await load_upgrade(old, new, options))
    if new.form is SourceForm.HELM:
        upgrade = await _to_chart(old, new, options, scratch)
    else:
        upgrade = await _to_manifests(old, new, options, scratch)
    require_groups(upgrade.old, upgrade.new, options)
    return upgrade


def _chart_from_git(source: ManifestSource, archive: Path) -> ManifestSource:
    """Packs a chart's folder at a revision, since Helm reads only from disk. Any other source stays as it is."""
    if source.form is not SourceForm.GIT:
        return source
    start = git.current_folder() if source.target.partition("/")[0] in (".", "..") else ""
    root = PurePosixPath(posixpath.normpath(start + source.target))
    with git.open_revision(source.version) as revision:
        folder = revision.at(str(root / CHART)) and revision.at("/".join(root.parts))
    if not folder:
        return source
    archive.write_bytes(git.packed(folder, "chart", f"read {source}"))
    return replace(source, form=SourceForm.HELM, target=str(archive), version="")


async def _to_chart(old: ManifestSource, new: ManifestSource, options: SourceOptions, scratch: Path) -> Upgrade:
    after = _chart(new, options, scratch / "new")
    if old.form is SourceForm.CLUSTER:
        return await _from_cluster(old, after, options)
    if old.form is SourceForm.HELM:
        before = _chart(old, options, scratch / "old")
        name = options.release or ("default", str(before.chart_name))
        if options.groups:
            before, after = (_with_crds(one, replace(options, release=name)) for one in (before, after))
        return Upgrade(_installed_as(before, name, options), _installed_as(after, name, options))
    before = _manifests(old, options)
    after = _with_crds(
        after, replace(options, api_versions=(*options.api_versions, *served_types(before.crds.values())))
    )
    name = options.release or _owner(before.crds.values(), after) or ("default", str(after.chart_name))
    if isinstance(before.install, ManifestInstall):
        before = replace(before, install=replace(before.install, namespace=name[0]))
    return Upgrade(before, _installed_as(after, name, options))


async def _to_manifests(old: ManifestSource, new: ManifestSource, options: SourceOptions, scratch: Path) -> Upgrade:
    # Standard input can be read only once, so OLD is read first unless it depends on NEW.
    before = None if old.form in (SourceForm.CLUSTER, SourceForm.HELM) else _manifests(old, options)
    after = _manifests(new, options)
    if old.form is SourceForm.CLUSTER:
        groups = options.groups or after.groups or ("",)
        before = await release_from_cluster(old, replace(options, groups=groups), needs_crds=not after.install)
        return Upgrade(before, after, cluster.client_for(old, options).target if after.install else None)
    if before is None and after.install:
        chart = _chart(old, options, scratch / "old")
        before = _installed_as(chart, options.release or ("default", str(chart.chart_name)), options)
        before = _with_crds(before, options)
    before = before or await load_release(old, options)
    if after.install is None:
        return Upgrade(replace(before, install=None), after)
    return Upgrade(before, after)


def _manifests(source: ManifestSource, options: SourceOptions) -> Release:
    """CRDs alone get no installer, and nor do the sample objects that often lie beside them."""
    summary = SourceSummary()
    found = list(read_manifests(source, options, summary))
    documents = [one for one, _ in found if not one.data["apiVersion"].startswith(_TOOL_GROUPS)]
    has_more = any(is_built_in(one.data["apiVersion"]) and one.data["kind"] != crds.KIND for one in documents)
    release = release_of_documents(source, found, options, summary, needs_crds=not has_more)
    if not has_more:
        return release
    documents = [one for one in documents if one.data["kind"] != crds.KIND or _is_whole_crd(one)]
    namespace = options.release[0] if options.release else "default"
    return replace(release, install=ManifestInstall(documents, namespace, is_pruning_known=False))


def _is_whole_crd(document: Document) -> bool:
    """A patch or a copy at v1beta1 can lie beside the real one."""
    return document.data["apiVersion"] == crds.API_VERSION and "names" in as_dict(document.data.get("spec"))


def _chart(source: ManifestSource, options: SourceOptions, scratch: Path) -> Release:
    scratch.mkdir()
    path = fetch_chart(source.through(options.mirrors), scratch)
    local = replace(source, target=str(path), version="")
    metadata = chart_metadata(local, path)
    summary = SourceSummary(chart=(str(metadata["name"]), str(metadata["version"])))
    return Release(source.name, {}, is_chart=True, chart=local, summary=summary)


def _with_crds(release: Release, options: SourceOptions) -> Release:
    """A chart that cannot be rendered here gets none. The rehearsal then gives Helm's reason."""
    assert release.chart
    with contextlib.suppress(SeatrialError):
        summary = SourceSummary()
        documents = read_manifests(release.chart, options, summary)
        found = release_of_documents(release.chart, documents, options, summary, needs_crds=False)
        release.summary.skipped.update(summary.skipped)
        return replace(release, crds=found.crds)
    return release


def _installed_as(release: Release, name: _Name, options: SourceOptions, **how: Any) -> Release:
    assert release.chart
    return replace(release, install=ChartInstall(release.chart, *name, is_name_assumed=options.release is None, **how))


def _owner(installed: Iterable[Crd], new: Release) -> _Name | None:
    """Two releases can share an API group. The one being upgraded owns the CRDs that the new chart still has."""
    owners = {crd.name: owner for crd in installed if (owner := release_of(crd.data))}
    found = {owner for name, owner in owners.items() if name in new.crds} or set(owners.values())
    return found.pop() if len(found) == 1 else None


async def _from_cluster(source: ManifestSource, new: Release, options: SourceOptions) -> Upgrade:
    assert new.chart
    async with cluster.client_for(source, options) as client:
        stored_in, record = await _find_record(client, str(new.chart_name), options.release)
        served = [one["groupVersion"] for group in (await client.get("/apis"))["groups"] for one in group["versions"]]
        target = client.target
    name, groups = options.release, set()
    if record:
        name = str(record["namespace"]), str(record["name"])
        values = replace(new.chart.values, installed=orjson.dumps(as_dict(record.get("config"))))
        new = replace(new, chart=replace(new.chart, values=values))
        manifests = (await asyncio.to_thread(records.manifests_of, record)).manifests
        groups = {str(ObjectRef.of(one).name).partition(".")[2] for one in manifests if one["kind"] == crds.KIND}
    new = _with_crds(new, replace(options, release=name, api_versions=(*options.api_versions, *served)))
    if not record:
        async with cluster.client_for(source, options) as client:
            groups = await cluster.groups_released_with(client, new.crds)
    wanted = options.groups or tuple(sorted({*groups, *new.groups})) or ("",)
    old = await release_from_cluster(source, replace(options, groups=wanted), needs_crds=False)
    if not (name or old.crds):
        raise SeatrialError(
            f"{old.name} has no Helm release of the chart {new.chart_name}, and none of its CRDs; "
            "name the release with --release NAMESPACE/NAME"
        )
    is_known = name is not None
    name = name or _owner(old.crds.values(), new) or (target.namespace, str(new.chart_name))
    # A CRD of another release stays, whatever this chart has.
    own = {key: crd for key, crd in old.crds.items() if key in new.crds or release_of(crd.data) in (None, name)}
    if metadata := value_at(record, ("chart", "metadata")):
        old.summary.chart = str(metadata.get("name")), str(metadata.get("version"))
    # Flux labels what it installs, and takes over the objects and fields that others own.
    is_flux = _FLUX_LABEL in str(as_dict(record).get("manifest"))
    new = _installed_as(
        new, name, options, storage_namespace=stored_in, takes_ownership=is_flux, forces_conflicts=is_flux
    )
    return Upgrade(replace(old, crds=own), new, target if is_known else None)


async def _find_record(client: Client, chart: str, named: _Name | None) -> tuple[str | None, Json | None]:
    """Returns the namespace of the record, and the record. A user who may not look finds none, unless it is `named`."""
    namespace = named[0] if named else None
    try:
        histories = await records.current_revisions(client, records.SECRETS, namespace)
    except ApiError as error:
        if named or error.reply.status != 403:
            raise
        return None, None
    found = {}
    for history in histories:
        start = records.last_deployed(history) or history[-1]
        name = f"{start.namespace}/{start.release}"
        if named is None or name == "/".join(named):
            record = await start.read(client)
            if named or value_at(record, ("chart", "metadata", "name")) == chart:
                found[name] = start.namespace, record
    if len(found) > 1:
        raise SeatrialError(f"several Helm releases fit ({join_names(sorted(found))}); name one with --release")
    return next(iter(found.values()), (None, None))
