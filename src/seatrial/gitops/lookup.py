"""Finds the objects that a HelmRelease or a Kustomization refers to, in a repository that may serve many clusters."""

import base64
import binascii
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from seatrial.gitops.deployable import Deployable, is_branch, text_at
from seatrial.gitops.patterns import Patterns
from seatrial.gitops.remotes import Remotes, repository_name
from seatrial.gitops.snapshot import Snapshot
from seatrial.model.document import Document, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.source import SourceOptions
from seatrial.model.text import join_names

# A key holds the names of a deployable and of those that led to it, outermost first.
Key = tuple[str, ...]
Index = Mapping[tuple[str, str], Sequence[tuple[Key, Document]]]


@dataclass(frozen=True)
class Repository:
    snapshot: Snapshot
    remotes: Remotes
    # These are the addresses of its git remotes, as `repository_name` gives them.
    names: frozenset[str]
    options: SourceOptions

    @property
    def kube_version(self) -> str | None:
        return self.options.kube_version

    @cached_property
    def ignored(self) -> Patterns:
        return Patterns([(".", "\n".join(self.options.ignore))])

    def is_own(self, url: str, revision: str, path: str) -> bool:
        """The address decides. Only a repository with no remote has none to compare, and goes by its folders."""
        if self.names:
            return is_branch(revision) and repository_name(url) in self.names
        return is_branch(revision) and path != "." and bool(path in self.snapshot.files or self.snapshot.below(path))


class Installed(NamedTuple):
    """This is a deployable as it was before the change."""

    deployable: Deployable
    # These are the object that deployed it, and those that the object referred to.
    read: tuple[Document, ...]
    snapshot: Snapshot


@dataclass
class Lookup:
    """Resolves the references of one object."""

    repository: Repository
    key: Key
    rendered: Index
    written: Index
    # This says whether what has a key can be in the object's cluster.
    is_visible: Callable[[Key], bool]
    # This renders the overlays that may hold an object of a kind and a name.
    wake: Callable[[str, str], None]
    # This returns what the deployable of a name was before the change. It is None on the side before.
    installed: Callable[[str], Installed | None]
    # All that was found is part of what the object's deployables depend on.
    seen: list[Document] = field(default_factory=list)

    def find(self, kind: str, name: str, namespace: str) -> Document | None:
        """Returns the nearest: from the same deployable, then from those that share most of the way to it."""

        def rank_of(key: Key, document: Document) -> tuple[bool, int, int]:
            deployables, folders = proximity(key, self.key)
            depth = deployables + (key == self.key)
            return bool(depth), depth + (text_at(document.data, "metadata", "namespace") == namespace), folders

        def fitting_in(index: Index) -> list[tuple[Key, Document]]:
            return [
                (key, document)
                for key, document in index.get((kind, name), ())
                if not namespace or text_at(document.data, "metadata", "namespace") in ("", namespace)
                if self.is_visible(key)
            ]

        if all(key != self.key for key, _ in fitting_in(self.rendered)):
            self.wake(kind, name)
        for index in (self.rendered, self.written):
            if fitting := [(rank_of(key, document), document) for key, document in fitting_in(index)]:
                best = max(rank for rank, _ in fitting)
                nearest = [document for rank, document in fitting if rank == best]
                self.seen += nearest
                if any(content_of(other) != content_of(nearest[0]) for other in nearest):
                    files = join_names(sorted({str(one.origin.start.file) for one in nearest}))
                    raise SeatrialError(f"{kind} {name} is defined in more than one way ({files})")
                return nearest[0]
        return None

    def nearest_of_kind(self, kind: str) -> list[Document]:
        """Returns the nearest object of each name."""
        names = [name for found, name in self.written if found == kind]
        return [document for name in names if (document := self.find(kind, name, ""))]

    def all_of_kinds(self, kinds: Collection[str]) -> list[Document]:
        """Returns those that are written, and then those that have been rendered."""
        indexes = (self.written, self.rendered)
        return [one for index in indexes for (kind, _), found in index.items() if kind in kinds for _, one in found]

    def entries(self, kind: str, name: str, namespace: str) -> dict[str, str] | None:
        """Returns the data of a ConfigMap or a Secret, or None if the repository lacks it or has it encrypted."""
        found = self.find(kind, name, namespace)
        if found is None or "sops" in found.data:
            return None
        entries = {key: str(value) for key, value in as_dict(found.data.get("data")).items()}
        try:
            if kind == "Secret":
                entries = {key: base64.b64decode(value).decode() for key, value in entries.items()}
        except (binascii.Error, ValueError):
            return None
        return entries | {key: str(value) for key, value in as_dict(found.data.get("stringData")).items()}


def meets(cluster: str, other: str) -> bool:
    """What is in no cluster by name may be in any."""
    return cluster == other or not cluster or not other


def proximity(one: Key, other: Key) -> tuple[int, int]:
    """Counts the deployables that lead to both, and the folders that their entry points share, as a cluster's do."""
    paths = (key[0].removeprefix("kustomize:").removeprefix("helm:").split("/") for key in (one, other))
    return _shared_depth(one, other), _shared_depth(*paths)


def _shared_depth(one: Sequence[str], other: Sequence[str]) -> int:
    steps = zip(one, other, strict=False)
    return next((depth for depth, (left, right) in enumerate(steps) if left != right), min(len(one), len(other)))


def content_of(document: Document) -> object:
    """Leaves out what has no bearing on what is deployed."""
    spec = {
        key: value for key, value in as_dict(document.data.get("spec")).items() if key not in ("interval", "timeout")
    }
    return spec, document.data.get("data"), document.data.get("stringData")
