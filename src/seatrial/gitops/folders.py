"""Makes deployables of plain files, of overlays, and of the folders of other repositories."""

import contextlib
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from seatrial.gitops import kustomize
from seatrial.gitops.deployable import (
    UNKNOWN_ORIGIN,
    Deployable,
    RenderResult,
    file_ids,
    fingerprint,
    is_branch,
    names_deployers,
)
from seatrial.gitops.remotes import Remotes, repository_name
from seatrial.gitops.snapshot import Snapshot, folder_of
from seatrial.model.addresses import redact_url
from seatrial.model.crd import CrdDelivery
from seatrial.model.document import Document, Json, Location
from seatrial.model.errors import SeatrialError
from seatrial.model.release import SourceSummary
from seatrial.sources.files import CHART, KUSTOMIZATIONS, File, Tree
from seatrial.sources.manifests import kinds_named, manifests_and_encrypted


class NoSuchFolderError(SeatrialError):
    """A deployer that names it deploys nothing."""


def plain_files(snapshot: Snapshot, name: str, where: Location, files: list[str]) -> Deployable:
    inputs = fingerprint(file_ids(snapshot, files))
    return Deployable(name, where, inputs, lambda _: as_written(snapshot, files), frozenset(files))


def as_written(snapshot: Snapshot, paths: Iterable[str]) -> RenderResult:
    rendering = RenderResult()
    for path in paths:
        file = File(snapshot.files[path].path, PurePosixPath(path), partial(snapshot.text, path))
        try:
            documents = manifests_and_encrypted(Tree([file], []), rendering.summary)
            rendering.documents += [(one, CrdDelivery.UNKNOWN) for one in documents]
        except SeatrialError as error:
            rendering.failure = rendering.failure or str(error)
            rendering.faults[path] = error
    if failed := rendering.faults:
        with contextlib.suppress(SeatrialError):
            kinds = frozenset(kind for path in failed for kind in kinds_named(snapshot.text(path)))
            is_deployer = any(names_deployers(snapshot.read(path)) for path in failed)
            rendering.failed_kinds = None if is_deployer else kinds
    # Each deployer is followed, with its patches and its values.
    rendering.summary.unrendered = [part for part in rendering.summary.unrendered if not part.is_in_deployer]
    return rendering


def overlay(
    snapshot: Snapshot, remotes: Remotes, name: str, where: Location, folder: str, additions: Json | None = None
) -> Deployable:
    """A folder with no kustomization gets one as Flux would write it. `additions` start at the repository's top."""
    parts, additions = _parts(snapshot, folder), additions or {}
    inputs = kustomize.OverlayInputs()
    for part in [*parts, *additions.get("components", [])]:
        if part in snapshot.files:
            inputs.files.add(part)
            inputs.manifests.add(part)
        else:
            kustomize.overlay_inputs(snapshot, part, inputs)

    def render(served: tuple[str, ...]) -> RenderResult:
        if not additions and inputs.manifests.issuperset(parts):
            return as_written(snapshot, parts)
        build = partial(kustomize.build, snapshot, remotes, name, folder, parts, additions, served)
        try:
            documents, missed = build()
        except SeatrialError as error:
            written = as_written(snapshot, sorted(inputs.manifests))
            # Without the files that do not parse, the rest can still be checked as it is deployed.
            with contextlib.suppress(SeatrialError):
                if written.faults:
                    rest = [(document, CrdDelivery.UNKNOWN) for document in build(written.faults.keys())[0]]
                    return replace(written, documents=rest, summary=SourceSummary())
            return replace(written, failure=written.failure or str(error), failed_kinds=None, is_unbuilt=True)
        delivered = [(document, CrdDelivery.UNKNOWN) for document in documents]
        return RenderResult(delivered, failure=next(iter(missed.values()), ""), missed=frozenset(missed))

    # Downloads that are alike on both sides cannot be what changed, so only their addresses tell versions apart.
    return Deployable(
        name,
        where,
        fingerprint(parts, file_ids(snapshot, inputs.files), additions),
        render,
        frozenset(inputs.files),
        versions=tuple((_project_in(address), _version_in(address)) for address in inputs.addresses),
        is_floating=bool(inputs.addresses) and all(is_branch(_version_in(one)) for one in inputs.addresses),
        is_remote=bool(inputs.addresses) and not any(_may_deploy(snapshot, file) for file in inputs.manifests),
        has_chart=inputs.has_chart,
    )


def in_repository(
    remotes: Remotes,
    name: str,
    where: Location,
    url: str,
    revision: str,
    deployable_in: Callable[[Snapshot], Deployable],
    settings: object,
) -> Deployable:
    """Returns a deployable of another git repository. `settings` is all that `deployable_in` depends on."""

    def render(served: tuple[str, ...]) -> RenderResult:
        inner = deployable_in(remotes.repository(url, revision)).render(served)
        documents = [(Document(one.data, UNKNOWN_ORIGIN), delivery) for one, delivery in inner.documents]
        return RenderResult(documents, failure=inner.failure, chart=inner.chart, install=inner.install)

    return Deployable(
        name,
        where,
        fingerprint(url, revision, settings),
        render,
        versions=((repository_name(url).rpartition("/")[2], revision),),
        is_floating=is_branch(revision),
        is_remote=True,
        has_chart=True,
    )


def _parts(snapshot: Snapshot, folder: str) -> list[str]:
    if kustomize.kustomization_in(snapshot, folder):
        return [folder]
    files = snapshot.below(folder)
    if not files:
        raise NoSuchFolderError(f"{folder} is not a folder of the repository")
    inner = {folder_of(file) for file in files if posixpath.basename(file) in KUSTOMIZATIONS}
    outermost = sorted(one for one in inner if inner.isdisjoint(map(str, PurePosixPath(one).parents)))
    taken = inner | {folder_of(file) for file in files if posixpath.basename(file) == CHART}
    written = (file for file in files if file.endswith((".yaml", ".yml")))
    loose = [file for file in written if taken.isdisjoint(map(str, PurePosixPath(file).parents))]
    return [*outermost, *(file for file in loose if b"apiVersion" in snapshot.read(file).replace(b"\0", b""))]


def _version_in(address: str) -> str:
    """Returns the part of an address that is a version, if there is one."""
    words = address.replace("=", "/").replace("@", "/").replace("&", "/").split("/")[::-1]
    pinned = (word for word in words[: -3 if "://" in address else None] if not is_branch(word))
    return next(pinned, redact_url(address))


def _project_in(address: str) -> str:
    """Returns a chart's name, or the repository's in an address such as HOST/OWNER/REPOSITORY/FILE."""
    if "/" not in address:
        return address.partition("@")[0]
    words = (repository_name(address) or address).partition("?")[0].split("/")
    return words[2].removesuffix(".git") if len(words) > 2 and is_branch(words[2]) else words[0]


def _may_deploy(snapshot: Snapshot, file: str) -> bool:
    try:
        return names_deployers(snapshot.read(file))
    except SeatrialError:
        return True
