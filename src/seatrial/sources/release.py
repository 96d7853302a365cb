"""Reads the CRDs of a release, from any source."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from seatrial.model.crd import API_VERSION, KIND, Crd, CrdDelivery
from seatrial.model.document import Document, ObjectRef, as_dict
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.release import Release, SourceSummary, Unrendered
from seatrial.model.source import ManifestSource, SourceForm, SourceOptions, parse_source
from seatrial.model.text import join_names
from seatrial.sources.manifests import read_manifests


async def load_release(source: ManifestSource | str, options: SourceOptions | None = None) -> Release:
    source, options = parse_source(source) if isinstance(source, str) else source, options or SourceOptions()
    if source.form is SourceForm.CLUSTER:
        return await release_from_cluster(source, options)
    return release_from_files(source, options)


async def load_upgrade(old: ManifestSource, new: ManifestSource, options: SourceOptions) -> tuple[Release, Release]:
    """A cluster holds many operators. Unless groups are given, only those of the other side are read from it."""
    if old.form is SourceForm.CLUSTER:
        if new.form is SourceForm.HELM and not options.kube_version:
            options = replace(options, kube_version=await _cluster_version(old, options))
        after = await load_release(new, options)
        groups = options.groups or await _groups_replaced_by(after, old, options)
        before = await load_release(old, replace(options, groups=groups))
    else:
        before = await load_release(old, options)
        groups = options.groups or (before.groups if new.form is SourceForm.CLUSTER else ())
        after = await load_release(new, replace(options, groups=groups))
    require_groups(before, after, options)
    return before, after


def require_groups(old: Release, new: Release, options: SourceOptions) -> None:
    for pattern in options.groups:
        if not any(fnmatchcase(group, pattern) for group in (*old.groups, *new.groups)):
            raise SeatrialError(f"no CRDs of {pattern} found in {old.name} or {new.name}; correct --group")


def release_from_files(source: ManifestSource, options: SourceOptions) -> Release:
    summary = SourceSummary()
    return release_of_documents(source, read_manifests(source, options, summary), options, summary)


def release_of_documents(
    source: ManifestSource,
    documents: Iterable[tuple[Document, CrdDelivery]],
    options: SourceOptions,
    summary: SourceSummary,
    needs_crds: bool = True,
) -> Release:
    crds: dict[str, Crd] = {}
    legacy: dict[str | None, Document] = {}
    fragments: list[Document] = []
    for document, delivery in documents:
        name = ObjectRef.of(document.data).name
        if document.data["kind"] != KIND:
            continue
        if name and not _is_selected(name, options):
            summary.skipped["crdsOfOtherGroups"] += 1
        elif not {"names", "group"} & as_dict(document.data.get("spec")).keys():
            fragments.append(document)
        elif document.data["apiVersion"] == API_VERSION:
            crd = Crd.read(document, delivery)
            first = crds.setdefault(crd.name, crd)
            if first.spec != crd.spec:
                cause = f"{crd.name} is defined differently at {first.origin.start}; name the folder of one release"
                raise InputError(str(crd.origin.start.file), crd.origin.start.line, cause)
            if crd.delivery is CrdDelivery.TEMPLATE:
                crds[crd.name] = crd
        else:
            legacy[name] = document
    for fragment in fragments:
        _skip_patch(fragment, crds, summary)
    for name in sorted(legacy.keys() - crds.keys(), key=str):
        start, written = legacy[name].origin.start, legacy[name].data["apiVersion"]
        raise InputError(
            str(start.file), start.line, f"no supported server takes a CRD of {written}; use {API_VERSION}"
        )
    if needs_crds and not crds:
        raise SeatrialError(
            f"no CRDs{_of_groups(options)} found in {source}. {_where_they_may_be(source, summary)}".strip()
        )
    chart = source if source.form is SourceForm.HELM else None
    return Release(source.name, crds, is_chart=chart is not None, chart=chart, summary=summary)


def _skip_patch(fragment: Document, crds: dict[str, Crd], summary: SourceSummary) -> None:
    """Kubebuilder leaves patches beside the CRDs that no kustomization names. Anything else is a broken CRD."""
    if ObjectRef.of(fragment.data).name not in crds:
        Crd.read(fragment)
    remedy = "If it is in use, give its overlay as the source kustomize:DIR."
    summary.skipped["patches"] += 1
    summary.unrendered.append(Unrendered(fragment.origin.start, frozenset([KIND]), "A kustomize patch", remedy))


async def with_cluster_version(sources: Sequence[ManifestSource], options: SourceOptions) -> SourceOptions:
    """Objects that come from a cluster must be checked by its Kubernetes version, unless the user names another."""
    cluster = next((source for source in sources if source.form is SourceForm.CLUSTER), None)
    if options.kube_version or cluster is None:
        return options
    return replace(options, kube_version=await _cluster_version(cluster, options))


async def _cluster_version(source: ManifestSource, options: SourceOptions) -> str:
    from seatrial.kube.discovery import server_version
    from seatrial.sources import cluster

    async with cluster.client_for(source, options) as client:
        return await server_version(client)


async def _groups_replaced_by(new: Release, source: ManifestSource, options: SourceOptions) -> tuple[str, ...]:
    """A chart replaces a whole Helm release, so an API group that it no longer has is part of the upgrade."""
    from seatrial.sources import cluster

    if not new.is_chart:
        return new.groups
    async with cluster.client_for(source, options) as client:
        return tuple(sorted({*new.groups, *await cluster.groups_released_with(client, new.crds)}))


async def release_from_cluster(source: ManifestSource, options: SourceOptions, needs_crds: bool = True) -> Release:
    # The HTTP client takes longer to import than a diff of files takes to run.
    from seatrial.kube.discovery import server_version
    from seatrial.sources import cluster

    summary = SourceSummary()

    def is_wanted(name: str) -> bool:
        if not (is_selected := _is_selected(name, options)):
            summary.skipped["crdsOfOtherGroups"] += 1
        return is_selected

    async with cluster.client_for(source, options) as client:
        crds = await cluster.read_crds(client, is_wanted)
        name = f"cluster:{client.target.name}"
        if needs_crds and not crds:
            raise SeatrialError(f"no CRDs{_of_groups(options)} found in {name}. --group selects other API groups.")
        return Release(name, crds, cluster_version=await server_version(client), summary=summary)


def _is_selected(crd_name: str, options: SourceOptions) -> bool:
    return not options.groups or any(fnmatchcase(crd_name.partition(".")[2], group) for group in options.groups)


def _of_groups(options: SourceOptions) -> str:
    return f" of {join_names(options.groups)}" if options.groups else ""


def _where_they_may_be(source: ManifestSource, summary: SourceSummary) -> str:
    if source.form is SourceForm.HELM:
        return "Many charts need a value for them, such as --set crds.enabled=true or --set installCRDs=true."
    hints = (
        f"{part.what} at {part.location} holds one. {part.remedy}" for part in summary.unrendered if KIND in part.kinds
    )
    return next(hints, "")
