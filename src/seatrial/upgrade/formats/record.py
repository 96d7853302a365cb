"""The record of one run: a private folder with all that a rollback or a report needs.

Its journal is JSON Lines, in which each line holds the digest of the one before. A second file holds the digest of the
last line, so that lines which are missing from the end show too.
"""

import contextlib
import enum
import fcntl
import hashlib
import os
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson

from seatrial.model.document import Json, as_dict, digest_of
from seatrial.model.durable import append, open_for_lines, write_atomically
from seatrial.model.errors import InputError
from seatrial.model.findings import Finding
from seatrial.model.rules.upgrade import IN_PROGRESS, RECORD_DAMAGED
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.upgrade.formats.plan import Plan, decode_plan
from seatrial.upgrade.formats.signatures import Signature, Trust

FORMAT = 1
# A run holds the Lease of this namespace and name.
LEASE = ("kube-system", "seatrial-upgrade")
INDEX, PLAN, ALLOWED_SIGNERS, REVOKED_KEYS = "record.json", "plan.json", "allowed_signers", "revoked_keys"
# In a fleet, the signatures are of this file, which lists the plan by its digest.
FLEET = "fleet.json"
# It holds, by key, the whole of each CRD that the plan holds only in part.
WHOLE_CRDS = "state-crds.json"
LINES, HEAD = "journal.jsonl", "journal.head"
# It marks a folder whose record was begun by a run that was killed before it wrote the index.
_BEGUN = ".begun"
_FINDINGS_JOURNALLED = 200
_CHUNK = 1024 * 1024


class RunStatus(enum.StrEnum):
    PARTLY_APPLIED = "partly-applied"
    APPLIED = "applied"
    PARTLY_ROLLED_BACK = "partly-rolled-back"
    ROLLED_BACK = "rolled-back"


class Record:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not self.is_in(folder):
            raise InputError(str(folder), None, "not a record; name the folder that `seatrial apply --record` wrote")
        content = (folder / INDEX).read_bytes()
        self._index = _parsed(content)
        if isinstance(self._index.get("format"), int) and self._index["format"] > FORMAT:
            raise InputError(str(folder), None, "the record is from a later Seatrial; run that version")
        if not {"id", "files"} <= self._index.keys():
            raise UpgradeStoppedError(RECORD_DAMAGED.finding(f"{INDEX} cannot be read."))
        self.id = str(self._index["id"])
        self.journal = Journal(folder, digest_of(content))

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / INDEX).is_file()

    @staticmethod
    def require_unused(folder: Path) -> None:
        if folder.exists() and not (folder / _BEGUN).exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(str(folder), None, "holds something other than a record; name a new or empty folder")
        nearest = next(one for one in (folder.absolute(), *folder.absolute().parents) if one.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise InputError(str(folder), None, f"cannot be made, since this user may not write in {nearest}")

    @classmethod
    def create(cls, folder: Path, files: Mapping[str, bytes]) -> "Record":
        """Call it while the folder is locked."""
        (folder / _BEGUN).touch(0o600)
        for name, content in files.items():
            write_atomically(folder / name, content)
        digests = {name: digest_of(content) for name, content in files.items()}
        index = {"format": FORMAT, "kind": "Record", "id": uuid.uuid4().hex, "files": digests}
        write_atomically(folder / INDEX, orjson.dumps(index, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
        (folder / _BEGUN).unlink()
        return cls(folder)

    @cached_property
    def plan(self) -> Plan:
        return decode_plan((self.folder / PLAN).read_bytes(), str(self.folder / PLAN))

    @property
    def has_plan(self) -> bool:
        """The record of a whole fleet has none."""
        return PLAN in as_dict(self._index["files"])

    @property
    def plan_digest(self) -> str:
        return str(as_dict(self._index["files"]).get(PLAN))

    @property
    def status(self) -> RunStatus:
        journal = self.journal
        if journal.find("rolled-back"):
            return RunStatus.ROLLED_BACK
        turns = [one["event"] for one in journal.events if one["event"] in ("rollback", "withdrawn")]
        if turns and turns[-1] == "rollback":
            return RunStatus.PARTLY_ROLLED_BACK
        return RunStatus.APPLIED if journal.find("applied") else RunStatus.PARTLY_APPLIED

    @property
    def owes_rollback(self) -> bool:
        """A step has failed, and the run was killed before its rollback began or was refused."""
        turns = [one for one in self.journal.events if one["event"] in ("halted", "rollback", "rolled-back")]
        return bool(turns and turns[-1].get("rollsBack"))

    @property
    def approved_at(self) -> datetime | None:
        """Returns when the first run judged the signatures. One that expires later does not stop a resumed run."""
        first = next(iter(self.journal.events), None)
        return datetime.fromisoformat(first.get("approvedAt") or first["time"]) if first else None

    def state(self, hop: int) -> Json | None:
        """Returns the CRDs and the operator as they were when that hop began."""
        path = self.folder / _state_file(hop)
        return dict(orjson.loads(path.read_bytes())) if self.journal.find("saved", file=path.name) else None

    def save_state(self, hop: int, state: Json) -> None:
        write_atomically(self.folder / _state_file(hop), orjson.dumps(state))
        self.seal(_state_file(hop))

    def seal(self, name: str, **details: object) -> None:
        self.journal.add("saved", file=name, digest=_digest(self.folder / name), **details)

    def damage(self) -> list[Finding]:
        seals = {name: {"digest": digest} for name, digest in as_dict(self._index["files"]).items()}
        seals |= {one["file"]: one for one in self.journal.events if "file" in one}
        causes = [self.journal.damage] if self.journal.damage else []
        for name, seal in seals.items():
            if not (self.folder / name).is_file():
                causes.append(f"{name} is missing.")
            elif _digest(self.folder / name, seal.get("bytes")) != seal["digest"]:
                causes.append(f"{name} was changed after it was written.")
        return [RECORD_DAMAGED.finding(cause, variant=cause) for cause in causes]


class Journal:
    def __init__(self, folder: Path, seed: str) -> None:
        """`seed` ties the first line to its record."""
        self._path, self._head = folder / LINES, folder / HEAD
        self._digests, self._whole_bytes = [seed], 0
        # It holds the events that can be trusted, which are all of them unless `damage` says why not.
        self.events: list[Json] = []
        self.damage = self._read() or self._against_head()

    def add(self, event: str, **details: Any) -> None:
        """Returns once the line is on disk."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"previous": self._digests[-1], "time": now, "event": event} | details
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

    def has_begun(self, phase: str, hop: int, step: str) -> bool:
        """`hop` counts from 0, though the journal counts from 1."""
        return bool(self.find("step", phase=phase, hop=hop + 1, step=step))

    def has_done(self, phase: str, hop: int, step: str) -> bool:
        return bool(self.find("done", phase=phase, hop=hop + 1, step=step))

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


def for_journal(findings: list[Finding]) -> list[Json]:
    return [finding.to_json() for finding in findings[:_FINDINGS_JOURNALLED]]


def signature_copies(trust: Trust, signatures: Iterable[Signature]) -> dict[str, bytes]:
    """Returns the files with which a record shows who signed."""
    files = {ALLOWED_SIGNERS: trust.allowed_signers.read_bytes()}
    if trust.revoked_keys:
        files[REVOKED_KEYS] = trust.revoked_keys.read_bytes()
    for number, file in enumerate(sorted({one.file for one in signatures}), 1):
        files[f"approval-{number}.sig"] = file.read_bytes()
    return files


def _parsed(content: bytes) -> Json:
    try:
        return as_dict(orjson.loads(content))
    except orjson.JSONDecodeError:
        return {}


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not _try_lock(descriptor, fcntl.LOCK_EX):
            # `is_locked` holds the lock for an instant.
            time.sleep(0.2)
            if not _try_lock(descriptor, fcntl.LOCK_EX):
                raise UpgradeStoppedError(IN_PROGRESS.finding(f"Another run has {folder} open."))
        folder.chmod(0o700)
        yield
    finally:
        os.close(descriptor)


def is_locked(folder: Path) -> bool:
    """Says whether a run has the record open. The kernel ends that with the process."""
    if not folder.is_dir():
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return not _try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lease_identity(folder: Path) -> str:
    """Only the process that has locked the folder uses this name, so it may take over a killed run's Lease."""
    return f"{socket.gethostname()}/{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:12]}"


def _state_file(hop: int) -> str:
    return f"state-{hop + 1}.json"


def _digest(path: Path, size: int | None = None) -> str:
    hasher, left = hashlib.sha256(), path.stat().st_size if size is None else size
    with path.open("rb") as file:
        while chunk := file.read(min(left, _CHUNK)):
            hasher.update(chunk)
            left -= len(chunk)
    return f"sha256:{hasher.hexdigest()}"
