"""The journal: JSON Lines, in which each line holds the digest of the one before.

A second file holds the digest of the last line, so that lines that are missing from the end show too.
"""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson

from seatrial.model.document import Json, mapping
from seatrial.upgrade.formats.durable import append, open_for_lines, write_atomically
from seatrial.upgrade.formats.plan import digest_of

LINES, HEAD = "journal.jsonl", "journal.head"


class Journal:
    def __init__(self, folder: Path, seed: str) -> None:
        """`seed` ties the first line to its record."""
        self._path, self._head = folder / LINES, folder / HEAD
        self._digests, self._whole_bytes = [seed], 0
        # Those that can be trusted: all of them, unless `damage` says why not.
        self.events: list[Json] = []
        self.damage = self._read() or self._against_head()

    def add(self, event: str, **details: Any) -> None:
        """Returns once the line is on disk."""
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"previous": self._digests[-1], "time": time, "event": event} | details
        line = orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)
        if not self.events:
            self._write_head()
        descriptor = open_for_lines(self._path, self._whole_bytes)
        try:
            append(descriptor, line)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        self._accept(line, entry)
        self._write_head()

    def find(self, event: str, **details: Any) -> list[Json]:
        return [one for one in self.events if one["event"] == event and details.items() <= one.items()]

    def _accept(self, line: bytes, entry: Json) -> None:
        self.events.append(entry)
        self._digests.append(digest_of(line))
        self._whole_bytes += len(line)

    def _write_head(self) -> None:
        write_atomically(self._head, orjson.dumps({"lines": len(self.events), "digest": self._digests[-1]}) + b"\n")

    def _read(self) -> str:
        *lines, torn = (self._path.read_bytes() if self._path.exists() else b"").split(b"\n")
        for number, line in enumerate(lines, 1):
            entry = _parsed(line)
            if entry.get("previous") != self._digests[-1] or not {"time", "event"} <= entry.keys():
                del self.events[-1:]
                return f"{LINES} was changed at line {number} or the one before it."
            self._accept(line + b"\n", entry)
        start = orjson.dumps({"previous": self._digests[-1]})[:-1]
        return "" if start.startswith(torn[: len(start)]) else f"{LINES} ends in something that Seatrial did not write."

    def _against_head(self) -> str:
        if not self._head.exists():
            return f"{HEAD} is missing." if self.events else ""
        head = _parsed(self._head.read_bytes())
        # A kill can come between a line and its head.
        known = [{"lines": lines, "digest": digest} for lines, digest in enumerate(self._digests)][-2:]
        return "" if head in known else f"The end of {LINES} was changed or cut off: {HEAD} names another last line."


def _parsed(content: bytes) -> Json:
    try:
        return mapping(orjson.loads(content))
    except orjson.JSONDecodeError:
        return {}
