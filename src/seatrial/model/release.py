"""The CRDs of one release of an operator, and what was passed over while they were read."""

from collections import Counter
from dataclasses import dataclass, field

from seatrial.model.crd import Crd
from seatrial.model.document import Location


@dataclass(frozen=True)
class Unrendered:
    """A template or a patch: part of a manifest, which cannot be judged as it is written."""

    location: Location
    kinds: frozenset[str]
    what: str
    remedy: str


@dataclass
class Scan:
    """Filled in while a source is read."""

    passed_over: Counter[str] = field(default_factory=Counter)
    unrendered: list[Unrendered] = field(default_factory=list)


@dataclass(frozen=True)
class Release:
    name: str
    crds: dict[str, Crd]
    is_chart: bool = False
    # The server's version, when the release is what a cluster runs.
    cluster_version: str | None = None
    scan: Scan = field(default_factory=Scan)

    @property
    def groups(self) -> tuple[str, ...]:
        return tuple(sorted({crd.group for crd in self.crds.values()}))
