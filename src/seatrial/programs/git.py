"""Reads files at a revision of the repository around the current folder. An address is git's REF:PATH."""

import os
from collections.abc import Iterator

from seatrial.programs.run import run


def is_folder(address: str) -> bool:
    return _git("cat-file", "-t", address=address).strip() == b"tree"


def files(address: str) -> Iterator[tuple[str, str]]:
    """The path and the address of each file below a folder."""
    for entry in filter(None, _git("ls-tree", "-r", "-z", "--full-tree", address=address).split(b"\0")):
        description, _, path = entry.partition(b"\t")
        _, kind, blob = description.decode().split()
        if kind == "blob":
            yield os.fsdecode(path), blob


def content(address: str) -> bytes:
    return _git("cat-file", "-p", address=address)


def _git(*arguments: str, address: str) -> bytes:
    return run("git", *arguments, "--end-of-options", address, doing=f"read git:{address}")
