"""Finds in git what a file's objects were before they were converted, so that the way back needs no guess."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seatrial.conversion.reversal import Reversal
from seatrial.manifest_edit.embedded import is_named
from seatrial.model.document import Json, is_manifest
from seatrial.model.errors import SeatrialError
from seatrial.model.reading import decode, parse
from seatrial.programs.run import run

_MOST_COMMITS = 10


def earlier_objects(name: str, reversal: Reversal) -> Iterator[Json]:
    """Yields the objects of the file's last commits, the newest first. Outside a repository there are none."""
    file = Path(name).resolve()

    def git(*arguments: str) -> bytes:
        return run("git", "--literal-pathspecs", *arguments, doing=f"read the history of {name}", cwd=file.parent)

    with contextlib.suppress(SeatrialError):
        for commit in git("rev-list", f"--max-count={_MOST_COMMITS}", "HEAD", "--", file.name).decode().split():
            text = decode(git("cat-file", "blob", f"{commit}:./{file.name}"), name)
            if any(is_named(rule.target, text) for rule in reversal.all):
                for document in parse(text, name):
                    yield from _objects_in(document.data)


def _objects_in(value: Any) -> Iterator[Json]:
    if is_manifest(value):
        yield value
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(member)
    elif isinstance(value, str) and "apiVersion" in value:
        with contextlib.suppress(SeatrialError):
            yield from (document.data for document in parse(value, "") if document.is_manifest)
