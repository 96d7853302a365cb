"""Reads the files of a policy, from a folder, a git revision or a bundle's archive."""

import fnmatch
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from seatrial.authz.request_files import RequestFile, in_memory
from seatrial.model import limits
from seatrial.model.errors import InputError, LimitError, SeatrialError
from seatrial.model.reading import TOO_LARGE, read_file
from seatrial.model.source import ManifestSource, SourceForm
from seatrial.programs.run import run
from seatrial.sources.files import NEVER_MANIFESTS, archive_files, git_tree

_Wanted = Callable[[str], bool]


@dataclass(frozen=True)
class PolicySource:
    name: str
    # By their paths within the source.
    files: Mapping[str, bytes]
    # With a path after it, this names a file as the user would.
    prefix: str

    def shown(self, path: str) -> str:
        return self.prefix + path

    def by_shown_name(self) -> dict[str, bytes]:
        return {self.shown(path): content for path, content in self.files.items()}

    def request_files(self, is_wanted: _Wanted = lambda _: True) -> list[RequestFile]:
        files = in_memory(self.files)
        return [replace(file, name=self.shown(file.name)) for file in files if is_wanted(file.name)]


def is_request_log(path: str) -> bool:
    """Whatever the engine, JSON Lines beside a policy hold requests."""
    return path.endswith((".jsonl", ".ndjson"))


def read_policy(source: ManifestSource, is_input: _Wanted, ignored: Sequence[str] = ()) -> PolicySource:
    """`is_input` says which files the engine reads. Each of `ignored` is a pattern for a path, or for a name in one."""

    def is_kept(path: str) -> bool:
        steps = path.split("/")
        names = [*steps, *("/".join(steps[:end]) for end in range(1, len(steps) + 1))]
        is_foreign = any(step in NEVER_MANIFESTS or step.startswith("..") for step in steps)
        return not is_foreign and not any(fnmatch.filter(names, pattern.rstrip("/")) for pattern in ignored)

    def is_wanted(path: str) -> bool:
        # OPA loads hidden files too. Of those, only Rego is sure to be no other tool's configuration.
        is_seen = path.endswith(".rego") or not _is_hidden(path)
        return is_seen and is_kept(path) and (is_input(path) or is_request_log(path))

    if source.form is SourceForm.GIT:
        return _in_revision(source, is_wanted)
    if source.form is not SourceForm.PATH:
        raise SeatrialError(f"{source}: a policy is a folder, a file, or git:REF:PATH")
    root = Path(source.target)
    if root.is_dir():
        files = {path: read_file(root / path).encode() for path in _walk(root, is_kept, is_wanted)}
        return PolicySource(source.name, files, "" if root == Path() else f"{root}/")
    if not root.exists():
        raise InputError(source.name, None, "no such file or folder")
    if root.name.endswith((".tar.gz", ".tgz")):
        return PolicySource(source.name, _in_archive(root, is_wanted), f"{root}/")
    return PolicySource(source.name, {root.name: read_file(root).encode()}, str(root).removesuffix(root.name))


def _is_hidden(path: str) -> bool:
    return any(step.startswith(".") and step != ".manifest" for step in path.split("/"))


def _in_revision(source: ManifestSource, is_wanted: _Wanted) -> PolicySource:
    with git_tree(source) as tree:
        if tree.is_one_file:
            name = tree.files[0].place.name
            return PolicySource(source.name, {name: tree.files[0].read().encode()}, source.name.removesuffix(name))
        prefix = source.name.rstrip("/") + ("/" if source.target else "")
        files = {file.name.removeprefix(prefix): file for file in tree.files}
        return PolicySource(
            source.name, {at: one.read().encode() for at, one in files.items() if is_wanted(at)}, prefix
        )


def _walk(root: Path, is_kept: _Wanted, is_wanted: _Wanted, within: str = "") -> Iterator[str]:
    """A pull request can add a link, and the policy would then read the file that it leads to."""
    top, folder = root.resolve(), root / within
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        if _is_hidden(within):
            return
        raise InputError(str(folder), None, f"cannot be read: {error.strerror}") from None
    for entry in entries:
        path, real = within + entry.name, Path(os.path.realpath(entry))
        if not (is_kept(path) if entry.is_dir() else is_wanted(path)):
            continue
        is_inside = real.is_relative_to(top) and ".git" not in real.relative_to(top).parts
        if not (is_inside or _is_tracked(real, root)):
            if _is_hidden(path):  # Tools keep such links in their own folders.
                continue
            cause = "the link leads out of the policy, to what git does not track here; --ignore it, or copy the file"
            raise InputError(str(entry), None, cause)
        if not entry.is_dir():
            yield path
        elif real not in {above.resolve() for above in entry.parents}:
            yield from _walk(root, is_kept, is_wanted, f"{path}/")


def _is_tracked(path: Path, folder: Path) -> bool:
    """Whoever can open a pull request can read these files anyway."""
    try:
        return bool(run("git", "--literal-pathspecs", "ls-files", "--", str(path), doing="follow a link", cwd=folder))
    except SeatrialError:
        return False


def _in_archive(archive: Path, is_wanted: _Wanted) -> dict[str, bytes]:
    if archive.stat().st_size > limits.FILE_BYTES:
        raise LimitError(str(archive), None, TOO_LARGE)
    try:
        files = {posixpath.normpath(name.lstrip("/")): content for name, content in archive_files(archive.read_bytes())}
    except (SeatrialError, OSError):
        raise InputError(str(archive), None, "the archive is damaged, or too large") from None
    # A path that leads upwards starts with two dots, so it is left out.
    return {path: content for path, content in files.items() if is_wanted(path)}
