"""A unit: one thing that a repository deploys, such as a file, an overlay or a chart with its values."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from seatrial.bumps.snapshot import Snapshot
from seatrial.model.crd import Delivery
from seatrial.model.document import Document, Location, Origin
from seatrial.model.paths import value_at
from seatrial.model.release import Scan

# Of an object that no file of the repository spells out. It gets the place at which its unit is declared.
ELSEWHERE = Origin(Location(""))
_IS_PINNED = re.compile(r"v?[0-9]+\.[0-9]+\.[0-9]+([-+][\w.+-]*)?|(sha256:)?[0-9a-f]{7,}").fullmatch


@dataclass
class Rendering:
    documents: list[tuple[Document, Delivery]] = field(default_factory=list)
    scan: Scan = field(default_factory=Scan)
    # Why the documents are not all that the unit deploys.
    failure: str = ""


@dataclass(frozen=True)
class Unit:
    name: str
    where: Location
    # Equal for units that are bound to render alike.
    fingerprint: str
    # Takes the API versions that a chart is told the cluster serves. Raises SeatrialError.
    render: Callable[[tuple[str, ...]], Rendering]
    files: frozenset[str] = frozenset()
    version: str = ""
    # The version is a range or a branch, so it does not say what is installed.
    is_floating: bool = False
    # The address and the branch that were taken to mean this very repository.
    follows: str = ""
    # It needs a download, so it is rendered only if it changed or its objects are needed.
    is_remote: bool = False
    has_chart: bool = False
    # What the rendering leaves out, such as values that only the cluster has.
    doubts: tuple[str, ...] = ()


def unrenderable(name: str, where: Location, cause: str, *inputs: object) -> Unit:
    return Unit(name, where, fingerprint(cause, inputs), lambda _: Rendering(failure=cause))


def fingerprint(*inputs: object) -> str:
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()


def contents(snapshot: Snapshot, files: Iterable[str]) -> list[tuple[str, str]]:
    return [(path, snapshot.files[path].id) for path in sorted(files)]


def is_pinned(version: str) -> bool:
    return bool(_IS_PINNED(version))


def is_branch(revision: str) -> bool:
    """As far as a name tells: a tag has a version in it, and a commit is hexadecimal."""
    return not (is_pinned(revision) or re.search(r"[0-9]\.[0-9]+\.[0-9]|^v[0-9.]+$", revision))


def names_deployers(content: bytes) -> bool:
    return b"toolkit.fluxcd.io/" in content or b"argoproj.io/v1" in content


def text_at(data: Any, *path: str) -> str:
    value = value_at(data, path)
    return "" if value is None or isinstance(value, dict | list) else str(value)


def list_at(data: Any, *path: str) -> list[Any]:
    value = value_at(data, path)
    return value if isinstance(value, list) else []
