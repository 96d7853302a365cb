"""The record of one run: a private folder with all that a rollback or a report needs."""

import contextlib
import enum
import fcntl
import hashlib
import os
import socket
import uuid
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import orjson

from seatrial.model.document import Json, mapping
from seatrial.model.errors import InputError
from seatrial.model.findings import Finding
from seatrial.model.rules.upgrade import IN_PROGRESS, RECORD_DAMAGED
from seatrial.upgrade.formats.durable import write_atomically
from seatrial.upgrade.formats.journal import Journal
from seatrial.upgrade.formats.plan import Plan, decode_plan, digest_of
from seatrial.upgrade.halting import HaltError

FORMAT = 1
INDEX, PLAN, ALLOWED_SIGNERS, REVOKED_KEYS = "record.json", "plan.json", "allowed_signers", "revoked_keys"
_BEGUN = ".begun"
_CHUNK = 1024 * 1024


class Standing(enum.StrEnum):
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
        try:
            self._index = mapping(orjson.loads(content))
        except orjson.JSONDecodeError:
            self._index = {}
        if isinstance(self._index.get("format"), int) and self._index["format"] > FORMAT:
            raise InputError(str(folder), None, "the record is from a later Seatrial; run that version")
        if not {"id", "files"} <= self._index.keys():
            raise HaltError(RECORD_DAMAGED.finding(f"{INDEX} cannot be read."))
        self.id = str(self._index["id"])
        self.journal = Journal(folder, digest_of(content))

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / INDEX).is_file()

    @staticmethod
    def require_room(folder: Path) -> None:
        if folder.exists() and not (folder / _BEGUN).exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(str(folder), None, "holds something other than a record; name a new or empty folder")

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
    def plan_digest(self) -> str:
        return str(mapping(self._index["files"]).get(PLAN))

    @property
    def standing(self) -> Standing:
        journal = self.journal
        if journal.find("rolled-back"):
            return Standing.ROLLED_BACK
        if [one["event"] for one in journal.events if one["event"] in ("rollback", "withdrawn")][-1:] == ["rollback"]:
            return Standing.PARTLY_ROLLED_BACK
        return Standing.APPLIED if journal.find("applied") else Standing.PARTLY_APPLIED

    def state(self, hop: int) -> Json | None:
        """The CRDs and the operator as they were when that hop began."""
        path = self.folder / _state_file(hop)
        return dict(orjson.loads(path.read_bytes())) if self.journal.find("saved", file=path.name) else None

    def save_state(self, hop: int, state: Json) -> None:
        write_atomically(self.folder / _state_file(hop), orjson.dumps(state))
        self.seal(_state_file(hop))

    def seal(self, name: str, **details: object) -> None:
        self.journal.add("saved", file=name, digest=_digest(self.folder / name), **details)

    def damage(self) -> list[Finding]:
        seals = {name: {"digest": digest} for name, digest in mapping(self._index["files"]).items()}
        seals |= {one["file"]: one for one in self.journal.events if "file" in one}
        causes = [self.journal.damage] if self.journal.damage else []
        for name, seal in seals.items():
            if not (self.folder / name).is_file():
                causes.append(f"{name} is missing.")
            elif _digest(self.folder / name, seal.get("bytes")) != seal["digest"]:
                causes.append(f"{name} was changed after it was written.")
        return [RECORD_DAMAGED.finding(cause, variant=cause) for cause in causes]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HaltError(IN_PROGRESS.finding(f"Another run has {folder} open.")) from None
        folder.chmod(0o700)
        yield
    finally:
        os.close(descriptor)


def holder_for(folder: Path) -> str:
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
