"""Gets the files of a source: from disk, from a git revision, from a URL, or from a chart's archive.

What only one of these needs is imported late, so that a `diff` of plain files starts fast.
"""

import contextlib
import io
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from seatrial.model import limits
from seatrial.model.addresses import is_loopback, redact_url
from seatrial.model.errors import InputError, LimitError, SeatrialError
from seatrial.model.reading import TOO_LARGE, decode, read_file, read_stream
from seatrial.model.source import ManifestSource

if TYPE_CHECKING:
    from seatrial.programs import git


# Other hidden folders are read: people do keep manifests in `.k8s` and `.deploy`.
NEVER_MANIFESTS = frozenset({".git", ".hg", ".svn", ".venv", "node_modules"})
KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")
CHART = "Chart.yaml"
DATA_SUFFIXES = (".yaml", ".yml", ".json")

_DOWNLOAD_TIMEOUT = 60


@dataclass(frozen=True)
class File:
    # The name is written as the user would type it.
    name: str
    # The path says where the file is in relation to the other files.
    place: PurePosixPath
    read: Callable[[], str]


@dataclass(frozen=True)
class Tree:
    files: list[File]
    # The charts and kustomizations above the source can say what its files are.
    surroundings: list[File]
    # The user named this one file, so it must be a manifest.
    is_one_file: bool = False
    # This git revision holds the files. It is empty if they are on disk.
    revision: str = ""
    left_out: Counter[str] = field(default_factory=Counter)


def disk_tree(path: str) -> Tree:
    root = Path(path)
    if not root.exists():
        raise InputError(path, None, "no such file or folder")
    surroundings = [_on_disk(file) for file in _files_above(root)]
    if not root.is_dir():
        return Tree([_on_disk(root)], surroundings, is_one_file=True)
    return Tree([_on_disk(file) for file in _walk_disk(root)], surroundings)


def _on_disk(path: Path) -> File:
    return File(str(path), PurePosixPath(os.path.normpath(path.absolute())), partial(read_file, path))


def _walk_disk(root: Path) -> Iterator[Path]:
    """Follows links, and enters each real folder once."""
    entered = set()
    for folder, folders, files in os.walk(root, onerror=_raise_unreadable, followlinks=True):
        real = Path(folder).resolve()
        folders[:] = [] if real in entered else sorted(set(folders) - NEVER_MANIFESTS)
        if real not in entered:
            entered.add(real)
            # A link that leads nowhere may stand for a manifest, so it stays. A pipe or a socket does not.
            paths = (Path(folder, name) for name in sorted(files))
            yield from (path for path in paths if path.is_file() or not path.exists())


def _raise_unreadable(error: OSError) -> None:
    raise InputError(error.filename, None, f"cannot be read: {error.strerror}")


def _files_above(root: Path) -> Iterator[Path]:
    """Yields the charts and kustomizations of the parent folders, up to the top of the repository."""
    place = Path(os.path.normpath(root.absolute()))
    while place != place.parent and not (place / ".git").exists():
        place = place.parent
        candidates = [place / name for name in (CHART, *KUSTOMIZATIONS)]
        yield from (
            Path(os.path.relpath(candidate))
            for candidate in candidates
            if os.access(candidate, os.R_OK) and candidate.is_file()
        )


@contextlib.contextmanager
def git_tree(source: ManifestSource) -> Iterator[Tree]:
    """Yields the files as a checkout of the revision would show them. They can be read only inside the block."""
    from seatrial.programs import git

    with git.open_revision(source.version) as revision:
        # As in git itself, a path starts at the top of the repository unless it starts with a dot.
        start = git.current_folder() if source.target.partition("/")[0] in (".", "..") else ""
        root = PurePosixPath(posixpath.normpath(start + source.target))
        top = revision.at("/".join(root.parts))
        if top is None:
            raise InputError(source.name, None, "no such file or folder at that revision")
        candidates = [parent / name for parent in root.parents for name in (CHART, *KUSTOMIZATIONS)]
        above = [
            _in_revision(f"git:{source.version}:{candidate}", candidate, partial(revision.at, str(candidate)))
            for candidate in candidates
            if revision.at(str(candidate))
        ]
        files = [] if top.is_folder else [_in_revision(source.name, root, lambda: top)]
        tree = Tree(files, above, is_one_file=not top.is_folder, revision=source.version)
        if top.is_folder:
            prefix = source.name.rstrip("/") + ("/" if source.target else "")
            for place, blob in _walk_revision(revision, root, top, {top.id}):
                if blob is None:
                    tree.left_out["submodules"] += 1
                else:
                    files.append(
                        _in_revision(f"{prefix}{place.relative_to(root)}", place, partial(revision.with_id, blob))
                    )
        yield tree


def _walk_revision(
    revision: "git.GitRevision", root: PurePosixPath, folder: "git.GitBlob", entered: set[str]
) -> Iterator[tuple[PurePosixPath, str | None]]:
    """Yields each file with its id, which is empty for a link that leads nowhere, and None for a submodule."""
    from seatrial.programs import git

    for name, mode, blob in revision.below(folder):
        place = root / name
        if not NEVER_MANIFESTS.isdisjoint(name.split("/")):
            continue
        if mode != git.LINK:
            yield place, None if mode == git.SUBMODULE else blob
        elif (target := revision.at(str(place))) is None or not target.is_folder:
            yield place, target.id if target else ""
        elif target.id not in entered:
            entered.add(target.id)
            yield from _walk_revision(revision, place, target, entered)


def _in_revision(name: str, place: PurePosixPath, fetch: Callable[[], "git.GitBlob | None"]) -> File:
    def read() -> str:
        stored = fetch()
        if stored is None:
            raise InputError(name, None, "cannot be read: git does not hold it, or what it links to")
        if stored.content is None:
            raise LimitError(name, None, TOO_LARGE)
        return decode(stored.content, name)

    return File(name, place, read)


def download(url: str) -> str:
    import http.client
    import urllib.request

    name = redact_url(url)
    try:
        require_tls(url, name)
        if urlsplit(url).username:
            raise SeatrialError(f"{name}: a URL cannot hold a user; download the file, and pipe it in as the source -")
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT) as response:
            require_tls(response.url, name)
            text = read_stream(response, name)
            if response.length:
                raise SeatrialError(f"could not download {name}: the connection closed before the end")
            if response.headers.get_content_type() == "text/html":
                raise SeatrialError(f"{name} is a web page; use the address of the raw file")
            return text
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = "not a valid URL" if isinstance(error, http.client.InvalidURL) else getattr(error, "reason", error)
        raise SeatrialError(f"could not download {name}: {cause}") from None


def require_tls(url: str, name: str) -> None:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise SeatrialError(f"could not download {name}: not a valid URL") from None
    if parts.scheme not in ("http", "https"):
        raise SeatrialError(f"{name} is not an https:// address")
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        raise SeatrialError(f"{name}: plain HTTP is accepted only from this machine; use https://")


def archive_files(archive: bytes, mode: Literal["r:*", "r:"] = "r:*") -> Iterator[tuple[str, bytes]]:
    """Yields the name and the content of each file in a chart's archive. The mode `r:` takes only a plain tar."""
    import tarfile

    size = 0
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode=mode) as members:
            for member in members:
                size += member.size
                if size > limits.FILE_BYTES:
                    raise SeatrialError(f"the chart's archive is {TOO_LARGE}")
                if member.isfile() and (stream := members.extractfile(member)):
                    yield member.name, stream.read()
    except (tarfile.TarError, EOFError):
        raise SeatrialError("the chart's archive is damaged") from None
