"""Finds what Flux deploys for a HelmRelease."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson

from seatrial.gitops.charts import HelmSettings, PackagedValues, chart_values, local_chart, published_chart
from seatrial.gitops.deployable import (
    UNKNOWN_ORIGIN,
    Deployable,
    MissingValues,
    RenderResult,
    SyncPolicy,
    fingerprint,
    is_kept_by_helm,
    list_at,
    text_at,
    variables_remedy,
)
from seatrial.gitops.flux import destination_of
from seatrial.gitops.flux_sources import find_source, first_given, from_source
from seatrial.gitops.kustomize import inline_patches, patched
from seatrial.gitops.lookup import Installed, Lookup
from seatrial.gitops.snapshot import Snapshot, join
from seatrial.model.crd import CrdDelivery
from seatrial.model.document import Document, Json, ObjectRef, as_dict
from seatrial.model.paths import value_at
from seatrial.model.reading import parse
from seatrial.model.release import CrdPolicy
from seatrial.sources.files import CHART
from seatrial.sources.manifests import is_encrypted

_CRD_POLICIES = {"Skip": CrdPolicy.SKIP, "Create": CrdPolicy.CREATE, "CreateReplace": CrdPolicy.REPLACE}
_LONGEST_RELEASE_NAME = 53


def helm_release(document: Document, lookup: Lookup) -> Iterator[Deployable]:
    spec, ref = as_dict(document.data.get("spec")), ObjectRef.of(document.data)
    settings, missing = _helm_settings(spec, ref, lookup)
    if is_encrypted(document):
        missing.append(MissingValues("some of its values are encrypted"))
    installed = lookup.installed(str(ref))
    chart_with = _chart(document, installed, lookup)
    deployable = chart_with(settings)
    if missing:
        # What is left out can change too.
        hidden = [one.data for one in lookup.seen if "sops" in one.data], spec.get("valuesFrom")
        deployable = replace(deployable, fingerprint=fingerprint(deployable.fingerprint, hidden))
    is_upgraded = installed and installed.deployable.fingerprint != _as_flux_runs(deployable, spec, lookup).fingerprint
    if installed and is_upgraded and value_at(spec, ("upgrade", "preserveValues")) is True:
        deployable = _reusing_values(deployable, installed.deployable, chart_with, settings, lookup)
    yield replace(
        _as_flux_runs(deployable, spec, lookup),
        missing_values=tuple(missing),
        destination=destination_of(spec),
        policy=_policy(spec, ref, settings),
    )


def _policy(spec: Json, ref: ObjectRef, settings: HelmSettings) -> SyncPolicy:
    identity = (
        ("release name", settings.release),
        ("target namespace", settings.namespace),
        ("storage namespace", text_at(spec, "storageNamespace") or ref.namespace or ""),
    )
    return SyncPolicy(
        tool="Flux",
        runs_helm=True,
        identity=identity,
        is_tied_to_chart=text_at(spec, "upgrade", "chartNameChangeStrategy") != "InPlaceUpdate",
        crds=(_install_policy(spec), _upgrade_policy(spec)),
        may_replace_crds=(_install_may_replace(spec), _upgrade_may_replace(spec)),
        cascades=spec.get("suspend") is not True,
        spares_from_pruning=is_kept_by_helm,
        spares_from_cascade=is_kept_by_helm,
    )


def _upgrade_policy(spec: Json) -> CrdPolicy:
    """Flux's documentation says that the default is Skip. Its controller takes Create."""
    policy = _CRD_POLICIES.get(text_at(spec, "upgrade", "crds"), CrdPolicy.CREATE)
    # A server-side apply writes a CRD whether or not it is there.
    is_on_server = text_at(spec, "upgrade", "serverSideApply") == "enabled"
    return CrdPolicy.REPLACE if policy is CrdPolicy.CREATE and is_on_server else policy


def _install_policy(spec: Json) -> CrdPolicy:
    default = CrdPolicy.SKIP if value_at(spec, ("install", "skipCRDs")) is True else CrdPolicy.CREATE
    return _CRD_POLICIES.get(text_at(spec, "install", "crds"), default)


def _install_may_replace(spec: Json) -> bool:
    """Since Flux 2.8 an install is applied on the server, unless it is told not to be."""
    policy, is_on_server = _install_policy(spec), value_at(spec, ("install", "serverSideApply")) is not False
    return policy is CrdPolicy.REPLACE or (policy is CrdPolicy.CREATE and is_on_server)


def _upgrade_may_replace(spec: Json) -> bool:
    """By default an upgrade is applied as the last revision was, which only the cluster knows."""
    return _upgrade_policy(spec) is not CrdPolicy.SKIP and text_at(spec, "upgrade", "serverSideApply") != "disabled"


def _crds_folder(spec: Json) -> CrdDelivery | None:
    if _upgrade_policy(spec) is CrdPolicy.REPLACE:
        return CrdDelivery.UNKNOWN
    # Whoever skips them on install gets them from somewhere else, until an upgrade writes over those.
    is_unused = _install_policy(spec) is CrdPolicy.SKIP and not _upgrade_may_replace(spec)
    return None if is_unused else CrdDelivery.CRDS_FOLDER


def _helm_settings(spec: Json, ref: ObjectRef, lookup: Lookup) -> tuple[HelmSettings, list[MissingValues]]:
    values, assignments, text_assignments, missing = [], [], [], []
    inline = as_dict(spec.get("values"))
    for one in list_at(spec, "valuesFrom"):
        kind, name, target = text_at(one, "kind"), text_at(one, "name"), text_at(one, "targetPath")
        key = text_at(one, "valuesKey") or "values.yaml"
        stand_in = f"{name}/{key}"
        data = lookup.entries(kind, name, ref.namespace or "") or {}
        content = data.get(key, lookup.repository.options.variables.get(stand_in))
        if content is None:
            cause = f"it was rendered without the values of {kind} {name}, which the repository does not show"
            missing.append(MissingValues(cause, target, variables_remedy([stand_in])))
        elif not target:
            values.append(content.encode())
        elif target in inline:
            continue  # Only at the top level does an inline value outrank this one.
        elif content[:1] in ("'", '"') and content.endswith(content[0]):
            text_assignments.append(target + "=" + content.strip("'\""))
        else:
            assignments.append(f"{target}={content}")
    namespace = text_at(spec, "targetNamespace")
    settings = HelmSettings(
        _shortened(text_at(spec, "releaseName") or "-".join(filter(None, [namespace, ref.name]))),
        namespace or ref.namespace or "",
        (*values, orjson.dumps(inline, option=orjson.OPT_SORT_KEYS)),
        tuple(assignments),
        tuple(text_assignments),
        crds_folder=_crds_folder(spec),
        templates=CrdDelivery.TEMPLATE,
        kube_version=lookup.repository.kube_version,
        runs_hooks=value_at(spec, ("upgrade", "disableHooks")) is not True,
    )
    return settings, missing


def _shortened(name: str) -> str:
    if len(name) <= _LONGEST_RELEASE_NAME:
        return name
    return f"{name[:40]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _chart(document: Document, installed: Installed | None, lookup: Lookup) -> Callable[[HelmSettings], Deployable]:
    """Returns a function that gives the release's chart some values."""
    ref, remotes = ObjectRef.of(document.data), lookup.repository.remotes
    holder, name = document, str(ref)
    path: tuple[str, ...] = ("spec", "chart", "spec")
    if reference := value_at(document.data, ("spec", "chartRef")):
        holder, path = find_source(reference, ref.namespace or "", lookup), ("spec",)
    if holder.data["kind"] == "OCIRepository":
        return lambda settings: _oci_chart(holder, name, settings, lookup)
    spec = as_dict(value_at(holder.data, path))
    if text_at(spec, "sourceRef", "kind") != "HelmRepository":
        return lambda settings: replace(_git_chart(holder, path, name, settings, installed, lookup), name=name)
    source = find_source(spec["sourceRef"], ObjectRef.of(holder.data).namespace or "", lookup)
    address = f"{text_at(source.data, 'spec', 'url').rstrip('/')}/{text_at(spec, 'chart')}"
    where, version = holder.origin.locate((*path, "version")), text_at(spec, "version")
    is_optional = spec.get("ignoreMissingValuesFiles") is True
    files = tuple(PackagedValues(str(file), is_optional) for file in list_at(spec, "valuesFiles"))
    return lambda settings: published_chart(
        remotes, name, where, address, version, replace(settings, defaults=settings.defaults or files)
    )


def _oci_chart(source: Document, name: str, settings: HelmSettings, lookup: Lookup) -> Deployable:
    field = first_given(source, "digest", "semver", "tag")
    where, version = source.origin.locate(("spec", "ref", field)), text_at(source.data, "spec", "ref", field)
    address = text_at(source.data, "spec", "url")
    deployable = published_chart(lookup.repository.remotes, name, where, address, version, settings)
    if field == "digest" and (tag := text_at(source.data, "spec", "ref", "tag")):
        deployable = replace(deployable, versions=tuple((chart, tag) for chart, _ in deployable.versions))
    return deployable


def _git_chart(
    holder: Document,
    path: tuple[str, ...],
    name: str,
    settings: HelmSettings,
    installed: Installed | None,
    lookup: Lookup,
) -> Deployable:
    """`path` leads to a HelmChart's spec, or to a HelmRelease's template for one."""
    spec, where = as_dict(value_at(holder.data, path)), holder.origin.locate((*path, "version"))
    folder = join(".", text_at(spec, "chart").lstrip("/"))
    files = [join(".", str(file)) for file in list_at(spec, "valuesFiles")]

    def deployable_in(snapshot: Snapshot) -> Deployable:
        paths = [file for file in files if file in snapshot.files or spec.get("ignoreMissingValuesFiles") is not True]
        given = replace(settings, defaults=settings.defaults or tuple(map(snapshot.read, paths)))
        deployable = local_chart(snapshot, lookup.repository.remotes, name, where, folder, given)
        return replace(deployable, files=deployable.files.union(paths))

    inputs = folder, files, settings
    ref = ObjectRef.of(holder.data)
    deployable = from_source(spec.get("sourceRef"), ref, where, folder, deployable_in, inputs, lookup)
    if not (deployable.files and installed and _keeps_its_build(spec, folder, installed, lookup)):
        return deployable
    built, asked = deployable_in(installed.snapshot), deployable_in(lookup.repository.snapshot)
    if built.fingerprint == asked.fingerprint:
        return deployable
    return replace(
        built,
        fingerprint=fingerprint(built.fingerprint, asked.fingerprint),
        files=deployable.files,
        caveat=f"Flux will not deploy the edits to {folder}, since the version in its {CHART} is the same",
        remedy="Raise the chart's version, or set reconcileStrategy: Revision beside its sourceRef.",
    )


def _keeps_its_build(spec: Json, folder: str, installed: Installed, lookup: Lookup) -> bool:
    """Flux packs a chart from git again only for a new name or version, or when the HelmChart is edited."""
    path, snapshots = join(folder, CHART), (installed.snapshot, lookup.repository.snapshot)
    before = [
        as_dict(value_at(one.data, at)) for one in installed.read for at in (("spec", "chart", "spec"), ("spec",))
    ]
    if text_at(spec, "reconcileStrategy") == "Revision" or spec not in before or path not in snapshots[0].files:
        return False
    old, new = ([text_at(one.data(path), key) for key in ("name", "version")] for one in snapshots)
    return old == new


def _reusing_values(
    deployable: Deployable,
    installed: Deployable,
    chart_with: Callable[[HelmSettings], Deployable],
    settings: HelmSettings,
    lookup: Lookup,
) -> Deployable:
    """As with --reuse-values, the old chart's defaults take the place of the new one's, and the old values stay."""

    def render(served: tuple[str, ...]) -> RenderResult:
        old = installed.render_once(lookup.repository.remotes, ()).install
        if old is None:
            return deployable.render(served)
        values = (*(Path(file).read_bytes() for file in old.chart.values.files), *settings.values)
        reused = replace(settings, defaults=(chart_values(Path(old.chart.target)),), values=values)
        return chart_with(reused).render(served)

    return replace(deployable, fingerprint=fingerprint(deployable.fingerprint, installed.fingerprint), render=render)


def _post_renderers(spec: Json) -> list[Json]:
    """Returns the keys of one kustomization for each."""
    given: list[Any] = [as_dict(one).get("kustomize") for one in list_at(spec, "postRenderers")]
    return [{"patches": inline_patches(one), "images": list_at(one, "images")} for one in given if one]


def _as_flux_runs(deployable: Deployable, spec: Json, lookup: Lookup) -> Deployable:
    """Adds what Flux does around Helm: its post-renderers, and the flags that it always sets."""
    renderers = _post_renderers(spec)

    def post_render(manifests: bytes) -> bytes:
        documents = [Document(one.data, UNKNOWN_ORIGIN) for one in parse(manifests.decode(), "-") if one.is_manifest]
        return b"".join(b"---\n" + orjson.dumps(one.data) + b"\n" for one in patched(documents, renderers))

    def render(served: tuple[str, ...]) -> RenderResult:
        rendering = deployable.render_once(lookup.repository.remotes, served)
        install = rendering.install and replace(
            rendering.install,
            takes_ownership=value_at(spec, ("upgrade", "disableTakeOwnership")) is not True,
            forces_conflicts=True,
            post_renderer=post_render if renderers else None,
        )
        documents = rendering.documents
        if renderers:
            # Helm hands a post-renderer neither its hooks nor its crds/ folder.
            managed = patched([one for one, delivery in documents if delivery is CrdDelivery.TEMPLATE], renderers)
            others = [pair for pair in documents if pair[1] is not CrdDelivery.TEMPLATE]
            documents = [*((one, CrdDelivery.TEMPLATE) for one in managed), *others]
        return replace(rendering, documents=documents, install=install)

    inputs = fingerprint(deployable.fingerprint, renderers, value_at(spec, ("upgrade", "disableTakeOwnership")))
    return replace(deployable, fingerprint=inputs, render=render)
