"""Reads the values that an Argo CD source gives a chart: files, inline values and file parameters."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from seatrial.gitops import globs
from seatrial.gitops.charts import PackagedValues
from seatrial.gitops.deployable import list_at, text_at
from seatrial.gitops.lookup import Repository
from seatrial.gitops.snapshot import Snapshot, join
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError


@dataclass
class ValueFiles:
    helm: Json
    repository: Repository
    # The chart is in this folder of this repository. With no repository, it has not been fetched.
    snapshot: Snapshot | None
    folder: str
    # These are the Application's sources that have a `ref`, by `$` and that name.
    references: dict[str, Json]
    expand: Callable[[str], str]
    can_fetch: bool = False
    # `values` notes the files of the repository under check that it reads, and what it could not fetch.
    own: set[str] = field(default_factory=set)
    addresses: list[str] = field(default_factory=list)

    def values(self) -> tuple[bytes | PackagedValues, ...]:
        """Returns them in Helm's order, in which the last one wins."""
        written = [str(one) for one in list_at(self.helm, "valueFiles")]
        places = [self._place(one) for one in written]
        # A file that is named has its own turn, even if an earlier pattern fits it.
        named = {place for place in places if place and not globs.is_pattern(place[1])}
        values: dict[tuple[Snapshot | None, str], bytes | PackagedValues] = {}
        for snapshot, path in filter(None, places):
            for file in self._files(snapshot, path):
                if file == path or (snapshot, file) not in named:
                    values.setdefault((snapshot, file), self._read(snapshot, file))
        inline = self.helm.get("valuesObject")
        last = [text_at(self.helm, "values").encode() if inline is None else orjson.dumps(inline)]
        return (*values.values(), *last, *map(self._file_parameter, list_at(self.helm, "fileParameters")))

    @property
    def _is_optional(self) -> bool:
        return self.helm.get("ignoreMissingValueFiles") is True

    def _place(self, written: str) -> tuple[Snapshot | None, str] | None:
        """Returns a repository and a path, or none and an address or a path in the chart. None is for later."""
        reference, _, rest = written.partition("/")
        if source := self.references.get(reference):
            url, revision = text_at(source, "repoURL"), text_at(source, "targetRevision")
            path = join(".", self.expand(rest))
            if self.repository.is_own(url, revision, path.partition("/")[0]):
                return self.repository.snapshot, path
            if self.can_fetch:
                return self.repository.remotes.repository(url, revision), path
            self.addresses.append(f"{url} {revision} {path}")
            return None
        path = self.expand(written)
        if re.match(r"https?://", path):
            self.addresses.append(path)
            return (None, path) if self.can_fetch else None
        if "://" in path:
            raise SeatrialError(
                f"a values file at {path.partition('://')[0]}:// needs a plugin of Helm, which is not run"
            )
        if self.snapshot is None:
            return None, path
        return self.snapshot, join(".", path[1:]) if path.startswith("/") else join(self.folder, path)

    def _files(self, snapshot: Snapshot | None, path: str) -> list[str]:
        if snapshot is None:
            return [path]
        if not globs.is_pattern(path):
            return [path] if path in snapshot.files or not self._is_optional else []
        files = [file for file in snapshot.below(".") if globs.matches_tree(path, file)]
        if not files and not self._is_optional:
            raise SeatrialError(f"no values file fits {path}")
        return files

    def _read(self, snapshot: Snapshot | None, path: str) -> bytes | PackagedValues:
        if snapshot is None:
            return self.repository.remotes.file(path) if "://" in path else PackagedValues(path, self._is_optional)
        if snapshot is self.repository.snapshot:
            self.own.add(path)
        return snapshot.read(path)

    def _file_parameter(self, parameter: Any) -> bytes:
        name, place = text_at(parameter, "name"), self._place(text_at(parameter, "path"))
        content = self._read(*place) if place else b""
        if isinstance(content, PackagedValues):
            raise SeatrialError(f"the file for {name} is inside a chart that is fetched, and is not read")
        return one_value(name, content)


def one_value(name: str, content: bytes) -> bytes:
    """Returns values that set one key to the text of a file, as --set-file does."""
    if "[" in name:
        raise SeatrialError(f"the file for {name} is not read, since it sets an item of a list")
    value: Any = content.decode(errors="replace")
    for key in reversed(re.split(r"(?<!\\)\.", name)):
        value = {key.replace("\\.", "."): value}
    return orjson.dumps(value)
