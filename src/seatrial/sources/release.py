"""Reads the CRDs of a release, from any source."""

from dataclasses import replace
from fnmatch import fnmatchcase

from seatrial.model.crd import API_VERSION, KIND, Crd, Delivery
from seatrial.model.document import Document, ObjectRef
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.release import Release, Scan
from seatrial.model.text import listing
from seatrial.sources.files import read_manifests
from seatrial.sources.spec import Form, Source, SourceOptions, parse_source


async def load_release(source: Source | str, options: SourceOptions | None = None) -> Release:
    source, options = parse_source(source) if isinstance(source, str) else source, options or SourceOptions()
    return await _from_cluster(source, options) if source.form is Form.CLUSTER else release_from_files(source, options)


async def load_upgrade(old: Source, new: Source, options: SourceOptions) -> tuple[Release, Release]:
    """A cluster holds many operators. Unless groups are given, only those of the other side are read from it."""
    if old.form is Form.CLUSTER:
        after = await load_release(new, options)
        return await load_release(old, replace(options, groups=options.groups or after.groups)), after
    before = await load_release(old, options)
    groups = options.groups or (before.groups if new.form is Form.CLUSTER else ())
    return before, await load_release(new, replace(options, groups=groups))


def release_from_files(source: Source, options: SourceOptions) -> Release:
    scan = Scan()
    crds: dict[str, Crd] = {}
    legacy: dict[str | None, Document] = {}
    for document, delivery in read_manifests(source, options, scan):
        name = ObjectRef.of(document.data).name
        if document.data["kind"] != KIND:
            continue
        if name and not _is_selected(name, options):
            scan.passed_over["crdsOfOtherGroups"] += 1
        elif document.data["apiVersion"] == API_VERSION:
            _add(crds, Crd.read(document, delivery))
        else:
            legacy[name] = document
    for name in legacy.keys() - crds.keys():
        start, written = legacy[name].origin.start, legacy[name].data["apiVersion"]
        raise InputError(
            str(start.file), start.line, f"no supported server takes a CRD of {written}; use {API_VERSION}"
        )
    if not crds:
        raise SeatrialError(
            f"no CRDs{_of_groups(options)} found in {source}. {_where_they_may_be(source, scan)}".strip()
        )
    return Release(source.name, crds, is_chart=source.form is Form.HELM, scan=scan)


async def _from_cluster(source: Source, options: SourceOptions) -> Release:
    # The HTTP client takes longer to import than a diff of files takes to run.
    from seatrial.sources import cluster

    async with cluster.client_for(source, options) as client:
        crds = await cluster.read_crds(client, lambda name: _is_selected(name, options))
        name = f"cluster:{client.connection.name}"
        if not crds:
            raise SeatrialError(f"no CRDs{_of_groups(options)} found in {name}. --group selects other API groups.")
        return Release(name, crds, cluster_version=await cluster.server_version(client))


def _add(crds: dict[str, Crd], crd: Crd) -> None:
    first = crds.setdefault(crd.name, crd)
    if first.spec != crd.spec:
        start = crd.origin.start
        cause = f"{crd.name} is defined differently at {first.origin.start}; name the folder of one release"
        raise InputError(str(start.file), start.line, cause)
    if crd.delivery is Delivery.TEMPLATE:
        crds[crd.name] = crd


def _is_selected(crd_name: str, options: SourceOptions) -> bool:
    return not options.groups or any(fnmatchcase(crd_name.partition(".")[2], group) for group in options.groups)


def _of_groups(options: SourceOptions) -> str:
    return f" of {listing(options.groups)}" if options.groups else ""


def _where_they_may_be(source: Source, scan: Scan) -> str:
    if source.form is Form.HELM:
        return "Many charts need a value for them, such as --set crds.enabled=true or --set installCRDs=true."
    hints = (
        f"{part.what} at {part.location} holds one. {part.remedy}" for part in scan.unrendered if KIND in part.kinds
    )
    return next(hints, "")
