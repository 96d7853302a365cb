"""The files below a folder, on disk or at a git revision."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from seatrial.model.errors import InputError
from seatrial.model.reading import decode, read_file
from seatrial.programs import git
from seatrial.sources.spec import Source

# Other hidden folders are read: people do keep manifests in `.k8s` and `.deploy`.
_NEVER_MANIFESTS = frozenset({".git", ".hg", ".svn", ".venv", "node_modules"})
KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")
CHART = "Chart.yaml"


@dataclass(frozen=True)
class File:
    # As the user would type it.
    name: str
    # Where it lies in relation to the other files.
    place: PurePosixPath
    read: Callable[[], str]


@dataclass(frozen=True)
class Tree:
    files: list[File]
    # Charts and kustomizations above the source, which can say what its files are.
    surroundings: list[File]
    # The user named this one file, so it must be a manifest.
    is_one_file: bool = False


def disk_tree(path: str) -> Tree:
    root = Path(path)
    if not root.exists():
        raise InputError(path, None, "no such file or folder")
    surroundings = [_on_disk(file) for file in _marks_above(root)]
    if not root.is_dir():
        return Tree([_on_disk(root)], surroundings, is_one_file=True)
    return Tree([_on_disk(file) for file in _walk(root)], surroundings)


def git_tree(source: Source) -> Tree:
    address = f"{source.version}:{source.target}"
    if not git.is_folder(address):
        return Tree([_in_git(source.name, source.target, address)], [], is_one_file=True)
    prefix = source.name.rstrip("/") + ("/" if source.target else "")
    blobs = [(name, blob) for name, blob in git.files(address) if _NEVER_MANIFESTS.isdisjoint(name.split("/"))]
    return Tree([_in_git(prefix + name, name, blob) for name, blob in blobs], [])


def _in_git(name: str, place: str, blob: str) -> File:
    return File(name, PurePosixPath(place), lambda: decode(git.content(blob), name))


def _on_disk(path: Path) -> File:
    return File(str(path), PurePosixPath(os.path.normpath(path.absolute())), partial(read_file, path))


def _walk(root: Path) -> Iterator[Path]:
    """Follows links, and enters each real folder once."""
    entered = set()
    for folder, folders, files in os.walk(root, onerror=_refuse, followlinks=True):
        real = Path(folder).resolve()
        folders[:] = [] if real in entered else sorted(set(folders) - _NEVER_MANIFESTS)
        if real not in entered:
            entered.add(real)
            yield from (path for name in sorted(files) if (path := Path(folder, name)).is_file())


def _refuse(error: OSError) -> None:
    raise InputError(error.filename, None, f"cannot be read: {error.strerror}")


def _marks_above(root: Path) -> Iterator[Path]:
    place = Path(os.path.normpath(root.absolute()))
    while place != place.parent and not (place / ".git").exists():
        place = place.parent
        marks = [place / name for name in (CHART, *KUSTOMIZATIONS)]
        yield from (Path(os.path.relpath(mark)) for mark in marks if os.access(mark, os.R_OK))
