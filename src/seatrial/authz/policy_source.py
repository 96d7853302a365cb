"""Reads the files of a policy, from a folder, a git revision or a bundle's archive."""

import contextlib
import fnmatch
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from seatrial.authz.links import may_read, refuse_tracked_link
from seatrial.authz.request_files import RequestFile, in_memory
from seatrial.model import limits
from seatrial.model.errors import InputError, LimitError, SeatrialError
from seatrial.model.reading import TOO_LARGE, read_file
from seatrial.model.source import ManifestSource, SourceForm
from seatrial.programs import git
from seatrial.programs.run import run
from seatrial.sources.files import NEVER_MANIFESTS, archive_files, git_tree

_Wanted = Callable[[str], bool]
ARCHIVES = (".tar.gz", ".tgz")


@dataclass(frozen=True)
class PolicySource:
    name: str
    # By their paths within the source.
    files: Mapping[str, bytes]
    # With a path after it, this names a file as the user would.
    prefix: str
    # The hidden files and the archives that the engine does not get. One that cannot be read holds the source's name.
    unread: Mapping[str, bytes] = field(default_factory=dict)
    # Git's id of each submodule, and of each input in a folder such as node_modules.
    git_ids: Mapping[str, str] = field(default_factory=dict)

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


@dataclass(frozen=True)
class _Selection:
    is_input: _Wanted
    ignored: Sequence[str]

    def is_ignored(self, path: str) -> bool:
        steps = path.split("/")
        names = [*steps, *("/".join(steps[:end]) for end in range(1, len(steps) + 1))]
        return any(fnmatch.filter(names, pattern.rstrip("/")) for pattern in self.ignored)

    def is_kept(self, path: str) -> bool:
        return not (_is_foreign(path) or self.is_ignored(path))

    def is_wanted(self, path: str) -> bool:
        # OPA loads hidden files too. Of those, only Rego is sure to be no other tool's configuration.
        is_seen = path.endswith(".rego") or not (_is_hidden(path) or path.endswith(ARCHIVES))
        return is_seen and self.is_kept(path) and (self.is_input(path) or is_request_log(path))

    def is_unread(self, path: str) -> bool:
        return self.is_input(path) and self.is_kept(path) and not self.is_wanted(path)

    def git_ids(self, entries: Iterable[tuple[str, str, str]]) -> dict[str, str]:
        """Each entry is a path, its mode and its id."""
        return {
            path: git_id
            for path, mode, git_id in entries
            if (mode == git.SUBMODULE or (_is_foreign(path) and self.is_input(path))) and not self.is_ignored(path)
        }


def read_policy(source: ManifestSource, is_input: _Wanted, ignored: Sequence[str] = ()) -> PolicySource:
    """`is_input` says which files the engine reads. Each of `ignored` is a pattern for a path, or for a name in one."""
    selection = _Selection(is_input, ignored)
    if source.form is SourceForm.GIT:
        return _in_revision(source, selection)
    if source.form is not SourceForm.PATH:
        raise SeatrialError(f"{source}: a policy is a folder, a file, or git:REF:PATH")
    root = Path(source.target)
    refuse_tracked_link(root)
    if root.is_dir():
        return _in_folder(source.name, root, selection)
    if not root.exists():
        raise InputError(source.name, None, "no such file or folder")
    if root.name.endswith(ARCHIVES):
        return _in_archive(source.name, root, selection)
    return PolicySource(source.name, {root.name: read_file(root).encode()}, str(root).removesuffix(root.name))


def _is_hidden(path: str) -> bool:
    return any(step.startswith(".") and step != ".manifest" for step in path.split("/"))


def _is_foreign(path: str) -> bool:
    return any(step in NEVER_MANIFESTS or step.startswith("..") for step in path.split("/"))


def _in_revision(source: ManifestSource, selection: _Selection) -> PolicySource:
    with git_tree(source) as tree, git.open_revision(source.version) as revision:
        if tree.is_one_file:
            name = tree.files[0].place.name
            return PolicySource(source.name, {name: tree.files[0].read().encode()}, source.name.removesuffix(name))
        prefix = source.name.rstrip("/") + ("/" if source.target else "")
        listed = {file.name.removeprefix(prefix): file for file in tree.files}
        files = {path: file.read().encode() for path, file in listed.items() if selection.is_wanted(path)}
        blobs = {path: revision.at(str(file.place)) for path, file in listed.items() if selection.is_unread(path)}
        unread = {
            path: source.name.encode() if one.content is None else one.content for path, one in blobs.items() if one
        }
        root = next((str(file.place).removesuffix(path).rstrip("/") for path, file in listed.items()), None)
        top = None if root is None else revision.at(root)
        return PolicySource(source.name, files, prefix, unread, selection.git_ids(revision.below(top) if top else []))


def _in_folder(name: str, root: Path, selection: _Selection) -> PolicySource:
    paths = list(_walk(root, selection.is_kept, lambda path: selection.is_wanted(path) or selection.is_unread(path)))
    files = {path: read_file(root / path).encode() for path in paths if selection.is_wanted(path)}
    unread = {path: name.encode() for path in paths if path not in files and (root / path).is_file()}
    for path in unread:
        with contextlib.suppress(OSError):
            if (root / path).stat().st_size <= limits.FILE_BYTES:
                unread[path] = (root / path).read_bytes()
    return PolicySource(name, files, "" if root == Path() else f"{root}/", unread, selection.git_ids(_tracked(root)))


def _tracked(root: Path) -> Iterator[tuple[str, str, str]]:
    """Outside a repository there is nothing. A submodule may be checked out at another commit than the index has."""
    with contextlib.suppress(SeatrialError):
        listed = os.fsdecode(run("git", "ls-files", "--stage", "-z", doing="list files", cwd=root))
        for entry in filter(None, listed.split("\0")):
            facts, _, path = entry.partition("\t")
            mode, git_id, _ = facts.split()
            if mode == git.SUBMODULE and (root / path / ".git").exists():
                git_id = run("git", "rev-parse", "HEAD", doing="read a submodule", cwd=root / path).decode().strip()
            yield path, mode, git_id


def _walk(root: Path, is_kept: _Wanted, is_wanted: _Wanted, within: str = "") -> Iterator[str]:
    """A pull request can add a link, and the policy would then read the file that it leads to."""
    folder = root / within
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
        if not may_read(entry, [root]):
            if _is_hidden(path):  # Tools keep such links in their own folders.
                continue
            cause = "the link leads out of the policy, to what git does not track here; --ignore it, or copy the file"
            raise InputError(str(entry), None, cause)
        if not entry.is_dir():
            yield path
        elif real not in {above.resolve() for above in entry.parents}:
            yield from _walk(root, is_kept, is_wanted, f"{path}/")


def _in_archive(name: str, archive: Path, selection: _Selection) -> PolicySource:
    if archive.stat().st_size > limits.FILE_BYTES:
        raise LimitError(str(archive), None, TOO_LARGE)
    try:
        files = {posixpath.normpath(path.lstrip("/")): content for path, content in archive_files(archive.read_bytes())}
    except (SeatrialError, OSError):
        raise InputError(str(archive), None, "the archive is damaged, or too large") from None
    # A path that leads upwards starts with two dots, so it is never written to the disk.
    wanted = {path: content for path, content in files.items() if selection.is_wanted(path)}
    others = (path for path in files.keys() - wanted.keys() if selection.is_input(path))
    unread = {path: files[path] for path in others if not selection.is_ignored(path)}
    return PolicySource(name, wanted, f"{archive}/", unread)
