"""What a report on a change to a repository says besides its findings: the bumps, the clusters, and each file."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from seatrial.model.document import Json, Location


class VersionChange(NamedTuple):
    """`name` is that of a chart, or of a repository or a file that is downloaded."""

    name: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.name} {self.old or 'latest'} → {self.new or 'latest'}"


@dataclass(frozen=True)
class Bump:
    """A bump is a change to the version or to the CRDs of a release, an application or an overlay."""

    name: str
    old: str
    new: str
    # This is the line that sets the version.
    location: Location
    crds: tuple[str, ...]
    is_complete: bool
    versions: tuple[VersionChange, ...]
    clusters: tuple[str, ...] = ()

    def to_json(self) -> Json:
        optional = {"from": self.old, "to": self.new, "clusters": list(self.clusters)}
        rest = {"location": self.location.to_json(), "crds": list(self.crds), "complete": self.is_complete}
        return {"name": self.name} | {key: value for key, value in optional.items() if value} | rest


class FileStatus(enum.StrEnum):
    CHECKED = "checked"
    IRRELEVANT = "irrelevant"
    IGNORED = "ignored"
    UNVERIFIED = "unverified"


@dataclass(frozen=True)
class ChangedFile:
    """An unverified file has a finding too, which names the setting that would get it checked."""

    path: str
    status: FileStatus
    # This is a clause, such as "nothing deploys it". A checked file has none.
    reason: str = ""

    def to_json(self) -> Json:
        return {"file": self.path, "status": self.status.value} | ({"reason": self.reason} if self.reason else {})


@dataclass(frozen=True)
class ChangeSummary:
    """Its paths start at the current folder, as those of findings do."""

    base: str
    bumps: tuple[Bump, ...] = ()
    # The change reaches these clusters. There are none if the repository does not tell several apart.
    clusters: tuple[str, ...] = ()
    files: tuple[ChangedFile, ...] = ()

    def to_json(self) -> Json:
        return {
            "base": self.base,
            "bumps": [bump.to_json() for bump in self.bumps],
            "clusters": list(self.clusters),
            "files": [file.to_json() for file in self.files],
        }
