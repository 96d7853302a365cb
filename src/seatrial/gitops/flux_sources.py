"""Finds the files that a Flux source holds: those of this repository, or of another, less what the source ignores."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from seatrial.gitops.deployable import Deployable, is_branch, list_at, text_at
from seatrial.gitops.folders import in_repository
from seatrial.gitops.lookup import Lookup, Repository
from seatrial.gitops.patterns import Patterns
from seatrial.gitops.remotes import Remotes
from seatrial.gitops.snapshot import Snapshot, folder_of, is_within, join
from seatrial.model.document import Document, Location, ObjectRef
from seatrial.model.errors import SeatrialError

SOURCES = "source.toolkit.fluxcd.io"
_REVISION_FIELDS = ("commit", "digest", "name", "semver", "tag", "branch")
_IGNORE_FILE = ".sourceignore"
# Flux leaves these out only as long as the source has no pattern of its own. The rest of its list holds no YAML.
_IGNORED_BY_DEFAULT = """
.github/
.circleci/
.travis.yml
.gitlab-ci.yml
appveyor.yml
.drone.yml
cloudbuild.yaml
codeship-services.yml
codeship-steps.yml
.goreleaser.yml
.sops.yaml
.flux.yaml
"""


def find_source(reference: Any, namespace: str, lookup: Lookup) -> Document:
    kind, name = text_at(reference, "kind"), text_at(reference, "name")
    source = lookup.find(kind, name, text_at(reference, "namespace") or namespace)
    if source is None:
        raise SeatrialError(f"its source, {kind} {name}, is not in the repository")
    return source


def first_given(source: Document, *fields: str) -> str:
    """Returns the first of these fields that the source's `ref` sets, or the last."""
    return next((field for field in fields if text_at(source.data, "spec", "ref", field)), fields[-1])


def folder_named(spec: Any) -> str:
    return join(".", text_at(spec, "path").lstrip("/"))


def is_own_source(source: Document, folder: str, repository: Repository) -> bool:
    """Says whether it follows a branch of this very repository."""
    ref, field = ObjectRef.of(source.data), first_given(source, *_REVISION_FIELDS)
    is_moving = field == "branch" or (field != "semver" and is_branch(text_at(source.data, "spec", "ref", field)))
    # An OCIRepository or a Bucket has no git address to compare. The one that Flux starts from is pushed from here.
    is_bootstrap = ref.name == "flux-system" and (ref.kind != "GitRepository" or not repository.names)
    return is_moving and (is_bootstrap or repository.is_own(text_at(source.data, "spec", "url"), "", folder))


def from_source(
    reference: Any,
    ref: ObjectRef,
    where: Location,
    folder: str,
    deployable_in: Callable[[Snapshot], Deployable],
    settings: object,
    lookup: Lookup,
) -> Deployable:
    """Returns what `ref` deploys from a folder of its source. `settings` is all that `deployable_in` depends on."""
    kind, name, repository = text_at(reference, "kind"), text_at(reference, "name"), lookup.repository
    source = lookup.find(kind, name, text_at(reference, "namespace") or ref.namespace or "")
    if source is None and folder == "." and name != "flux-system":
        raise SeatrialError(f"its source, {kind} {name}, is not in the repository")
    spec = source.data.get("spec") if source else None
    if any(is_within(folder, _included_at(one)) for one in list_at(spec, "include")):
        raise SeatrialError(f"{kind} {name} includes {folder} from another source, which is not followed")

    def in_artifact(snapshot: Snapshot) -> Deployable:
        artifact, ignore_files = _artifact(snapshot, spec, repository.remotes)
        deployable = deployable_in(artifact)
        return replace(deployable, files=deployable.files.union(ignore_files))

    if source is None:
        # Bootstrapping makes the source of the repository itself, often outside it.
        return in_artifact(repository.snapshot)
    field = first_given(source, *_REVISION_FIELDS)
    url, revision = text_at(spec, "url"), text_at(spec, "ref", field)
    if is_own_source(source, folder, repository):
        return replace(in_artifact(repository.snapshot), follows=f"{url} {revision}")
    if kind != "GitRepository" or field == "semver":
        by_range = " by a range" if field == "semver" else ""
        raise SeatrialError(f"it comes from {kind} {name}{by_range}, which is not fetched")
    where = source.origin.locate(("spec", "ref", field))
    settings = settings, text_at(spec, "ignore"), list_at(spec, "sparseCheckout")
    return in_repository(repository.remotes, str(ref), where, url, revision or "master", in_artifact, settings)


def behind_artifact(reference: Any, folder: str, lookup: Lookup) -> tuple[Any, str]:
    """An ArtifactGenerator copies folders of other sources. Returns the source and the folder that were copied."""
    if text_at(reference, "kind") != "ExternalArtifact":
        return reference, folder
    copied = []
    for generator in lookup.nearest_of_kind("ArtifactGenerator"):
        sources = {text_at(one, "alias"): one for one in list_at(generator.data, "spec", "sources")}
        named = [
            one for one in list_at(generator.data, "spec", "artifacts") if text_at(one, "name") == reference.get("name")
        ]
        for copy in (copy for artifact in named for copy in list_at(artifact, "copy")):
            start = re.fullmatch(r"@([^/]+)/([^*]*)\*\*", text_at(copy, "from"))
            target = join(".", text_at(copy, "to").removeprefix("@artifact/"))
            if is_within(folder, target) or is_within(target, folder):
                inside = posixpath.relpath(f"/{folder}", f"/{target}")
                is_whole = start and start[1] in sources and is_within(folder, target)
                copied.append((sources[start[1]], join(start[2], inside)) if start and is_whole else None)
    if not (copied and copied[0]) or any(other != copied[0] for other in copied):
        raise SeatrialError(f"{folder} of its ExternalArtifact is not a plain copy of one folder")
    return copied[0]


def _included_at(include: Any) -> str:
    return join(".", text_at(include, "toPath") or text_at(include, "repository", "name"))


def _artifact(snapshot: Snapshot, spec: Any, remotes: Remotes) -> tuple[Snapshot, list[str]]:
    """Returns what the source controller packs, and the files that say what to leave out."""
    inline, sparse = text_at(spec, "ignore"), tuple(join(".", str(one)) for one in list_at(spec, "sparseCheckout"))

    def pack() -> tuple[Snapshot, list[str]]:
        named = (path for path in snapshot.files if posixpath.basename(path) == _IGNORE_FILE)
        ignore_files = sorted(named, key=lambda path: PurePosixPath(path).parent.parts)
        texts = [*((folder_of(path), snapshot.text(path)) for path in ignore_files), (".", inline)]
        ignored = Patterns(texts) or Patterns([(".", _IGNORED_BY_DEFAULT)])
        kept = {
            path: file
            for path, file in snapshot.files.items()
            if not ignored.match(path) and (not sparse or any(is_within(path, folder) for folder in sparse))
        }
        return Snapshot(kept), ignore_files

    return remotes.once(("artifact", snapshot, inline, sparse), pack)
