"""The objects of a record: the snapshot, and all that is saved later. Only their positions are kept in memory."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import orjson

from seatrial.model.document import Json
from seatrial.model.durable import append, open_for_lines, partial_of, publish

SNAPSHOT_FILE, OBJECTS_FILE = "snapshot.jsonl", "objects.jsonl"
# Other sections are named by those who use them.
SNAPSHOT_SECTION = "snapshot"
# It has a line for each object that the run has written.
WRITTEN_SECTION = "written"


class _Position(NamedTuple):
    offset: int
    length: int
    resource_version: str


class ObjectLog:
    """A line is `{"shelf", "crd", "uid", "resourceVersion", "data"}`, in which "shelf" names its section.

    The last line of a section and a uid counts.
    """

    def __init__(self, folder: Path, is_durable: bool = True) -> None:
        """A rehearsal's log need not outlive a crash."""
        self.folder, self._is_durable = folder, is_durable
        self._positions: dict[str, dict[str, _Position]] = {}
        self._hasher, self._size, self._durable = hashlib.sha256(), 0, 0
        self._flushing = asyncio.Lock()
        self._snapshot: int | None = None

    def __enter__(self) -> Self:
        if self.has_snapshot:
            self._open_snapshot()
        for line in self._index(OBJECTS_FILE):
            self._hasher.update(line)
            self._size += len(line)
        self._objects = open_for_lines(self.folder / OBJECTS_FILE, self._size)
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in filter(None, [self._objects, self._snapshot]):
            os.close(descriptor)

    @property
    def has_snapshot(self) -> bool:
        return (self.folder / SNAPSHOT_FILE).exists()

    def seal(self) -> Json:
        """The journal stores the result, so that a change to what has been saved since the snapshot shows."""
        # The journal must not get ahead of the lines that `note` has added.
        os.fsync(self._objects)
        return {"file": OBJECTS_FILE, "bytes": self._size, "digest": f"sha256:{self._hasher.hexdigest()}"}

    async def take_snapshot(self, objects: AsyncIterator[tuple[str, Json]]) -> None:
        """`objects` come with their CRDs' names."""
        path = self.folder / SNAPSHOT_FILE
        with os.fdopen(os.open(partial_of(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            async for crd, data in objects:
                file.write(_line(SNAPSHOT_SECTION, crd, data["metadata"], data))
        publish(path)
        self._open_snapshot()

    def snapshot(self) -> Iterator[tuple[str, Json]]:
        with (self.folder / SNAPSHOT_FILE).open("rb") as file:
            for entry in map(orjson.loads, file):
                yield entry["crd"], entry["data"]

    def count(self, section: str) -> int:
        return len(self._positions.get(section, ()))

    def version_of(self, section: str, uid: str) -> str | None:
        """Returns the resourceVersion at which that section has the object."""
        position = self._positions.get(section, {}).get(uid)
        return position.resource_version if position else None

    def get(self, section: str, uid: str) -> Json | None:
        if not (position := self._positions.get(section, {}).get(uid)):
            return None
        descriptor = self._snapshot if section == SNAPSHOT_SECTION else self._objects
        assert descriptor
        return dict(orjson.loads(os.pread(descriptor, position.length, position.offset))["data"])

    def items(self, section: str) -> Iterator[Json]:
        return filter(None, (self.get(section, uid) for uid in self._positions.get(section, ())))

    async def put(self, section: str, crd: str, metadata: Json, data: Json) -> None:
        """Returns once it is on disk. Writers that wait at the same time share one flush."""
        self.note(section, crd, metadata, data)
        if not self._is_durable:
            return
        end = self._size
        async with self._flushing:
            if self._durable < end:
                end = self._size
                await asyncio.to_thread(os.fsync, self._objects)
                self._durable = end

    def note(self, section: str, crd: str, metadata: Json, data: Json) -> None:
        """Adds a line that no rollback depends on, so it does not wait for the disk."""
        line = _line(section, crd, metadata, data)
        append(self._objects, line)
        position = _Position(self._size, len(line), metadata["resourceVersion"])
        self._positions.setdefault(section, {})[metadata["uid"]] = position
        self._hasher.update(line)
        self._size += len(line)

    def _open_snapshot(self) -> None:
        for _ in self._index(SNAPSHOT_FILE):
            pass
        self._snapshot = os.open(self.folder / SNAPSHOT_FILE, os.O_RDONLY)

    def _index(self, name: str) -> Iterator[bytes]:
        """Yields the whole lines."""
        if not (self.folder / name).exists():
            return
        offset = 0
        with (self.folder / name).open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    entry = orjson.loads(line)
                    position = _Position(offset, len(line), entry["resourceVersion"])
                    self._positions.setdefault(entry["shelf"], {})[entry["uid"]] = position
                    offset += len(line)
                    yield line


def _line(section: str, crd: str, metadata: Json, data: Json) -> bytes:
    entry = {"shelf": section, "crd": crd, "uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]}
    return orjson.dumps(entry | {"data": data}, option=orjson.OPT_APPEND_NEWLINE)


def read_lines(folder: Path, name: str) -> Iterator[Json]:
    """Reads a file of a record without opening it for writing, so it suits a run that is under way."""
    if (folder / name).exists():
        with (folder / name).open("rb") as file:
            yield from (orjson.loads(line) for line in file if line.endswith(b"\n"))
