"""Keeps a link or a `..`, which a pull request can add, from leading to the files of whoever runs the check."""

import os
from collections.abc import Iterable
from pathlib import Path

from seatrial.model.errors import InputError, SeatrialError
from seatrial.programs.run import run


def may_read(path: Path, folders: Iterable[Path]) -> bool:
    """Tells whether the path really lies in one of the folders, or is something that git tracks there."""
    real, tops = Path(os.path.realpath(path)), [folder.resolve() for folder in folders]
    is_inside = any(real.is_relative_to(top) and ".git" not in real.relative_to(top).parts for top in tops)
    return is_inside or any(_is_tracked(real, top) for top in tops)


def refuse_tracked_link(path: Path) -> None:
    """A path on the command line may be the user's own link, but not one that came with the repository."""
    for link in (step for step in (path, *path.parents) if step.is_symlink()):
        if _is_tracked(Path(link.name), link.parent) and not _is_tracked(Path(os.path.realpath(path)), link.parent):
            raise InputError(str(link), None, "the link leads to what git does not track here; give the real path")


def _is_tracked(path: Path, folder: Path) -> bool:
    """Whoever can open a pull request can read these files anyway."""
    try:
        return bool(run("git", "--literal-pathspecs", "ls-files", "--", str(path), doing="follow a link", cwd=folder))
    except SeatrialError:
        return False
