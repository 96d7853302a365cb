"""A snapshot holds the files of a repository at one moment. A path that it lacks cannot be read, so none leads out."""

import contextlib
import hashlib
import os
import posixpath
import shutil
import tempfile
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import orjson

from seatrial.model import limits
from seatrial.model.document import Document, Location, ObjectRef, Origin, as_dict, metadata_of
from seatrial.model.errors import InputError, LimitError, SeatrialError
from seatrial.model.reading import TOO_LARGE, decode, parse
from seatrial.programs import git
from seatrial.programs.run import run

_POSITION = "seatrial.dev/position"
_MOST_LINKED_FILES = 100_000
_LONGEST_CHAIN_OF_LINKS = 4


@dataclass(frozen=True)
class SnapshotFile:
    # The content is written at this path, which differs from the file's own path behind a link.
    path: str
    id: str
    read: Callable[[], bytes]
    mode: str = ""


class Snapshot:
    """Paths start at the top of the repository, which is "."."""

    def __init__(self, entries: dict[str, SnapshotFile]) -> None:
        self.entries = entries
        self.files = {path: one for path, one in entries.items() if one.mode not in (git.LINK, git.SUBMODULE)}
        self._paths = sorted(self.files)
        # These are submodules, and links that lead to nothing in the repository.
        self.opaque = {path: one for path, one in entries.items() if path not in self.files}
        for _ in range(_LONGEST_CHAIN_OF_LINKS):
            self._follow_links()

    def below(self, folder: str) -> list[str]:
        if folder == ".":
            return self._paths
        return self._paths[bisect_left(self._paths, f"{folder}/") : bisect_left(self._paths, f"{folder}0")]

    def read(self, path: str) -> bytes:
        if path not in self.files:
            raise InputError(path, None, "is not a file of the repository")
        return self.files[path].read()

    def text(self, path: str) -> str:
        return decode(self.read(path), path)

    def data(self, path: str) -> Any:
        """Returns the file's first document."""
        return next((document.data for document in parse(self.text(path), path)), None)

    def _follow_links(self) -> None:
        linked: dict[str, SnapshotFile] = {}
        for path, link in list(self.opaque.items()):
            if link.mode != git.LINK:
                continue
            target = join(folder_of(path), os.fsdecode(link.read()))
            if target in self.files:
                linked[path] = self.files[target]
            elif inside := self.below(target):
                if not is_within(path, target):
                    linked |= {path + file[len(target) :]: self.files[file] for file in inside}
            else:
                continue
            del self.opaque[path]
            if len(self.files) + len(linked) - len(self.entries) > _MOST_LINKED_FILES:
                raise LimitError(path, None, f"links add more than the limit of {_MOST_LINKED_FILES:,} files")
        self.files |= linked
        self._paths = sorted(self.files)


def join(folder: str, written: str) -> str:
    return posixpath.normpath(posixpath.join(folder, written))


def folder_of(path: str) -> str:
    return posixpath.dirname(path) or "."


def is_within(path: str, folder: str) -> bool:
    return folder in (".", path) or path.startswith(f"{folder}/")


@contextlib.contextmanager
def committed(repository: Path, commit: str, flags: Sequence[str] = ()) -> Iterator[Snapshot]:
    with git.open_blobs(commit, repository, flags) as revision:
        lock = threading.Lock()

        # Overlays share files, and each asks for them several times.
        @lru_cache(maxsize=20_000)
        def read(path: str, blob: str) -> bytes:
            with lock:
                stored = revision.with_id(blob)
            if stored is None or stored.content is None:
                raise InputError(path, None, TOO_LARGE if stored else "cannot be read: git does not hold it")
            return stored.content

        entries = {}
        for path, mode, blob in git.files_of(commit, f"read {commit}", repository, flags):
            # git stores whatever names it is given, and refuses these only in a checkout.
            if {"", ".", ".."}.isdisjoint(path.split("/")):
                entries[path] = SnapshotFile(path, blob, partial(read, path, blob), mode)
        yield Snapshot(entries)


def work_tree(top: Path, commit: str, base: Snapshot) -> Snapshot:
    """Adds to `base` all that has changed since `commit`: committed or not, and new files that are not ignored."""
    run_git = partial(run, "git", doing="list the changed files", cwd=top)
    changed = run_git("diff", "--name-only", "-z", "--no-renames", "--ignore-submodules=dirty", commit, "--")
    entries = dict(base.entries)
    changed += run_git("ls-files", "-z", "--others", "--exclude-standard")
    for path in filter(None, os.fsdecode(changed).split("\0")):
        entries.pop(path := path.rstrip("/"), None)
        if entry := _on_disk(top, path):
            entries[path] = base.entries[path] if _is_same_file(base.entries.get(path), entry) else entry
    return Snapshot(entries)


def _is_same_file(old: SnapshotFile | None, new: SnapshotFile) -> bool:
    """git also lists a file that only has another mode, or has left the index."""
    if old is None or {old.mode, new.mode} & {git.LINK, git.SUBMODULE}:
        return False
    try:
        return hashlib.sha256(old.read()).hexdigest() == new.id
    except InputError:
        return False


def _on_disk(top: Path, path: str) -> SnapshotFile | None:
    file = top / path
    if os.path.realpath(file.parent) != str(file.parent):
        return None
    if file.is_symlink():
        target = os.fsencode(file.readlink())
        return SnapshotFile(path, target.hex(), lambda: target, git.LINK)
    if file.is_dir():
        is_submodule = (file / ".git").exists() or not any(file.iterdir())
        return SnapshotFile(path, "changed", bytes, git.SUBMODULE) if is_submodule else None
    if not file.is_file():
        return None

    def read() -> bytes:
        if file.stat().st_size > limits.FILE_BYTES:
            raise LimitError(path, None, TOO_LARGE)
        return file.read_bytes()

    with file.open("rb") as stream:
        return SnapshotFile(path, hashlib.file_digest(stream, "sha256").hexdigest(), read)


def fork_point(reference: str) -> tuple[Path, str]:
    """Returns the top of the repository around the current folder, and the commit at which HEAD left `reference`."""
    top = os.fsdecode(run("git", "rev-parse", "--show-toplevel", doing="find the repository")).removesuffix("\n")
    try:
        commit = run("git", "merge-base", "--end-of-options", reference, "HEAD", doing=f"compare with {reference}")
    except SeatrialError as error:
        cause = str(error)
        if cause.endswith("said: "):
            cause = cause.removesuffix("git said: ") + "they share no commit"
        raise SeatrialError(f"{cause}\nA shallow clone needs `git fetch --unshallow`, or fetch-depth: 0.") from None
    return Path(top).resolve(), commit.decode().strip()


class StagingFolder:
    """It holds only what one rendering needs, so that helm and kustomize find nothing else, and no link."""

    def __init__(self, kept: Path | None = None) -> None:
        """It uses the empty folder `kept`, and leaves the files there. With none, it removes them at the end."""
        self._kept = kept

    def __enter__(self) -> Self:
        self.root = (self._kept or Path(tempfile.mkdtemp(prefix="seatrial-stage-"))).resolve()
        self._sources: dict[str, Location] = {}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._kept:
            shutil.rmtree(self.root)
        if isinstance(error, SeatrialError | OSError):
            raise SeatrialError(str(error).replace(f"{self.root}/", "")) from None

    def write(self, place: str, content: bytes, source: Location | None = None) -> None:
        """A `source` with a line stands for the whole content, which was fetched because of that line."""
        file = self.root / place
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        if source:
            self._sources[os.path.normpath(file)] = source

    def origin_of(self, staged: Origin) -> Origin | None:
        source = self._sources.get(staged.start.file or "")
        if source is None or source.line:
            return Origin(source) if source else None
        return replace(staged, start=Location(source.file, staged.start.line))


def rewritten(documents: Sequence[Document], rewrite: Callable[[Path], bytes]) -> list[Document | None]:
    """Returns each as a program prints it, with the origin that it had. One that the program drops is None.

    `rewrite` gets a folder with the file objects.yaml.
    """
    numbered = []
    for position, document in enumerate(documents):
        metadata = metadata_of(document.data)
        annotations = as_dict(metadata.get("annotations")) | {_POSITION: str(position)}
        numbered.append(orjson.dumps(document.data | {"metadata": metadata | {"annotations": annotations}}))
    with StagingFolder() as staging:
        staging.write("objects.yaml", b"".join(b"---\n" + one + b"\n" for one in numbered))
        output = rewrite(staging.root)
    results: dict[str, Any] = {}
    by_name = {ObjectRef.of(one.data): str(position) for position, one in enumerate(documents)}
    for printed in (one for one in parse(decode(output, "-"), "-") if one.is_manifest):
        metadata = metadata_of(printed.data)
        annotations = as_dict(metadata.get("annotations"))
        # A patch can replace all the annotations.
        number = annotations.pop(_POSITION, None) or by_name.get(ObjectRef.of(printed.data))
        results[str(number)] = printed.data
        if not annotations:
            metadata.pop("annotations", None)
    found = ((results.get(str(position)), one.origin) for position, one in enumerate(documents))
    return [Document(data, origin) if data else None for data, origin in found]
