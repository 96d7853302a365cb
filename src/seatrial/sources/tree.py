"""The files below a folder, and what lies above them."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from seatrial.model.errors import InputError
from seatrial.model.reading import read_file

# Other hidden folders are read: people do keep manifests in `.k8s` and `.deploy`.
NEVER_MANIFESTS = frozenset({".git", ".hg", ".svn", ".venv", "node_modules"})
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
    # The git revision that holds the files, if they are not on disk.
    revision: str = ""
    left_out: Counter[str] = field(default_factory=Counter)


def disk_tree(path: str) -> Tree:
    root = Path(path)
    if not root.exists():
        raise InputError(path, None, "no such file or folder")
    surroundings = [_on_disk(file) for file in _marks_above(root)]
    if not root.is_dir():
        return Tree([_on_disk(root)], surroundings, is_one_file=True)
    return Tree([_on_disk(file) for file in _walk(root)], surroundings)


def _on_disk(path: Path) -> File:
    return File(str(path), PurePosixPath(os.path.normpath(path.absolute())), partial(read_file, path))


def _walk(root: Path) -> Iterator[Path]:
    """Follows links, and enters each real folder once."""
    entered = set()
    for folder, folders, files in os.walk(root, onerror=_refuse, followlinks=True):
        real = Path(folder).resolve()
        folders[:] = [] if real in entered else sorted(set(folders) - NEVER_MANIFESTS)
        if real not in entered:
            entered.add(real)
            # A link that leads nowhere may stand for a manifest, so it stays. A pipe or a socket does not.
            paths = (Path(folder, name) for name in sorted(files))
            yield from (path for path in paths if path.is_file() or not path.exists())


def _refuse(error: OSError) -> None:
    raise InputError(error.filename, None, f"cannot be read: {error.strerror}")


def _marks_above(root: Path) -> Iterator[Path]:
    place = Path(os.path.normpath(root.absolute()))
    while place != place.parent and not (place / ".git").exists():
        place = place.parent
        marks = [place / name for name in (CHART, *KUSTOMIZATIONS)]
        yield from (Path(os.path.relpath(mark)) for mark in marks if os.access(mark, os.R_OK) and mark.is_file())
