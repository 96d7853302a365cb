"""Reads files at a revision of the repository around the current folder."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from seatrial.model import limits
from seatrial.model.errors import SeatrialError
from seatrial.programs.run import run

LINK, SUBMODULE = "120000", "160000"


@dataclass(frozen=True)
class GitBlob:
    id: str
    is_folder: bool
    # It is None past the size limit.
    content: bytes | None


class GitRevision:
    """One git process serves every file: a process for each would take seconds on a real repository."""

    def __init__(self, name: str, tree: str, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        self._name, self._tree, self._stdin, self._stdout = name, tree, stdin, stdout

    def at(self, path: str) -> GitBlob | None:
        """`path` starts at the top of the repository. Links are followed, unless they lead out of it."""
        return None if "\n" in path else self.with_id(f"{self._tree}:{path}")

    def with_id(self, name: str) -> GitBlob | None:
        self._stdin.write(os.fsencode(name) + b"\n")
        self._stdin.flush()
        header = os.fsdecode(self._stdout.readline()).split()
        if not header:
            raise SeatrialError(f"could not read git:{self._name}: git stopped; is the repository damaged?")
        if not header[-1].isdecimal():
            return None
        size, content = int(header[-1]), b""
        for done in range(0, size + 1, limits.FILE_BYTES + 1):
            content = self._stdout.read(min(size + 1 - done, limits.FILE_BYTES + 1))
        if len(header) != 3:  # git's account of a link that it cannot follow
            return None
        return GitBlob(header[0], header[1] == "tree", content[:-1] if size <= limits.FILE_BYTES else None)

    def below(self, folder: GitBlob) -> Iterator[tuple[str, str, str]]:
        return files_of(folder.id, f"read git:{self._name}")


def packed(folder: GitBlob, name: str, doing: str) -> bytes:
    """Returns a .tgz that holds the folder under `name`."""
    # Below the top of the repository, git would pack only the part of it that has the current folder's path.
    top = os.fsdecode(run("git", "rev-parse", "--show-toplevel", doing=doing)).removesuffix("\n")
    return run("git", "archive", "--format=tgz", f"--prefix={name}/", folder.id, doing=doing, cwd=Path(top))


def current_folder() -> str:
    """Returns the path from the top of the repository."""
    return os.fsdecode(run("git", "rev-parse", "--show-prefix", doing="find the repository")).removesuffix("\n")


@contextlib.contextmanager
def open_revision(name: str) -> Iterator[GitRevision]:
    doing = f"find the revision {name} (a shallow clone may need `git fetch`)"
    tree = run("git", "rev-parse", "--verify", "--end-of-options", f"{name}^{{tree}}", doing=doing).decode().strip()
    with _batch(name, tree, ["cat-file", "--batch", "--follow-symlinks"]) as revision:
        yield revision


def open_blobs(commit: str, repository: Path, flags: Sequence[str]) -> contextlib.AbstractContextManager[GitRevision]:
    """Opens any repository for reading by id. `flags` are git's own."""
    return _batch(commit, commit, [*flags, "cat-file", "--batch"], repository)


def files_of(
    tree: str, doing: str, repository: Path | None = None, flags: Sequence[str] = ()
) -> Iterator[tuple[str, str, str]]:
    """Yields the path, the mode and the id of each file."""
    listed = run("git", *flags, "ls-tree", "-r", "-z", "--full-tree", tree, doing=doing, cwd=repository)
    for entry in filter(None, listed.split(b"\0")):
        description, _, path = entry.partition(b"\t")
        mode, _, blob = description.decode().split()
        yield os.fsdecode(path), mode, blob


@contextlib.contextmanager
def _batch(name: str, tree: str, arguments: list[str], repository: Path | None = None) -> Iterator[GitRevision]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["git", *arguments], cwd=repository, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdin and process.stdout
        try:
            yield GitRevision(name, tree, process.stdin, process.stdout)
        finally:
            process.kill()
