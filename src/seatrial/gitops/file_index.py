"""Tells what a repository's files hold without rendering them, so that only those that matter need be rendered."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

from seatrial.gitops.deployable import text_at
from seatrial.gitops.remotes import Remotes
from seatrial.gitops.snapshot import Snapshot
from seatrial.model.document import Document
from seatrial.model.errors import SeatrialError
from seatrial.model.reading import parse
from seatrial.sources.files import DATA_SUFFIXES, KUSTOMIZATIONS, NEVER_MANIFESTS

_MAY_BE_REFERRED_TO = re.compile(r"\.fluxcd\.io/|argoproj\.io/v1|kind\W+(ConfigMap|Secret)\b").search
_DEPLOYS_FOLDERS = re.compile(r"kustomize\.toolkit\.fluxcd\.io/v[0-9]|kind\W+Application(Set)?\b").search
_NAME = re.compile(r"\bname\W+([\w.-]+)")
_TYPE = re.compile(r"""apiVersion["']?: *["']?([a-z0-9.-]+\.[a-z0-9.-]+/v\w+)["',\s]+kind["']?: *["']?(\w+)""")


@dataclass(frozen=True)
class _Contents:
    text: str
    # These are its objects, if any may be referred to by another.
    documents: tuple[Document, ...]


class FileIndex:
    def __init__(self, snapshot: Snapshot, remotes: Remotes) -> None:
        self.paths = [path for path in snapshot.below(".") if NEVER_MANIFESTS.isdisjoint(path.split("/"))]
        self._contents: dict[str, _Contents] = {}
        self._matches: dict[str, frozenset[str]] = {}
        # This holds the objects that others may refer to, by kind and name, each with its file.
        self.written: dict[tuple[str, str], list[tuple[str, Document]]] = defaultdict(list)
        # These hold the files that may give an object whose name is not written out: by name, and by kind.
        self.generated: dict[str, set[str]] = defaultdict(set)
        self.with_variable_name: dict[str, set[str]] = defaultdict(set)
        for path in self.paths:
            if path.lower().endswith((*DATA_SUFFIXES, ".tpl")) or path.endswith(KUSTOMIZATIONS):
                # Most files are the same on both sides of a change, and are read once.
                key = "contents", path, snapshot.files[path].id
                self._contents[path] = remotes.once(key, partial(_read, snapshot, path))
            for one in self.documents(path):
                kind, name = one.data["kind"], text_at(one.data, "metadata", "name")
                self.written[kind, name].append((path, one))
                if "${" in name:
                    self.with_variable_name[kind].add(path)
        for path in self.matching("(configMap|secret)Generator"):
            for name in _NAME.findall(self._contents[path].text):
                self.generated[name].add(path)

    def documents(self, path: str) -> tuple[Document, ...]:
        return self._contents[path].documents if path in self._contents else ()

    def matching(self, pattern: str) -> frozenset[str]:
        """Returns the files in which a regular expression is found."""
        if pattern not in self._matches:
            search = re.compile(pattern).search
            self._matches[pattern] = frozenset(path for path, one in self._contents.items() if search(one.text))
        return self._matches[pattern]

    def naming_groups(self, groups: Iterable[str]) -> frozenset[str]:
        """Returns the files that may hold an object or a CRD of one of these API groups."""
        choices = "|".join(sorted(map(re.escape, set(groups))))
        return self.matching(rf"(apiVersion|group)\W+({choices})(?![\w.-])") if choices else frozenset()

    @cached_property
    def deploying_folders(self) -> frozenset[str]:
        """These files may hold a Flux Kustomization or an Argo CD application."""
        return frozenset(path for path, one in self._contents.items() if _DEPLOYS_FOLDERS(one.text))

    @cached_property
    def types(self) -> frozenset[str]:
        """These are the custom types that its manifests have, so a cluster serves them."""
        texts = (one.text for path, one in self._contents.items() if "/templates/" not in path)
        found = (pair for text in texts for pair in _TYPE.findall(text))
        return frozenset(name for api_version, kind in found for name in (api_version, f"{api_version}/{kind}"))


def _read(snapshot: Snapshot, path: str) -> _Contents:
    """A file that cannot be read or parsed is reported by the deployable that has it."""
    text = ""
    try:
        text = snapshot.text(path)
        is_indexed = _MAY_BE_REFERRED_TO(text)
        return _Contents(text, tuple(one for one in parse(text, path) if one.is_manifest) if is_indexed else ())
    except SeatrialError:
        return _Contents(text, ())
