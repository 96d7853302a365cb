"""Matches paths against patterns in the form of .gitignore, as `.sourceignore` and the setting `ignore` hold them."""

import contextlib
from collections.abc import Iterable
from typing import Any

from pathspec import PathSpec

from seatrial.gitops.snapshot import is_within


class Patterns:
    def __init__(self, texts: Iterable[tuple[str, str]]) -> None:
        """Each text comes with the folder that its patterns start at. A later pattern outranks an earlier one."""
        self._patterns: list[tuple[str, bool, PathSpec[Any]]] = []
        for folder, text in texts:
            for line in text.splitlines():
                # git passes over a pattern that it cannot read.
                with contextlib.suppress(ValueError):
                    if line.strip() and not line.startswith("#"):
                        spec = PathSpec.from_lines("gitignore", [line.removeprefix("!")])
                        self._patterns.append((folder, not line.startswith("!"), spec))

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, path: str) -> bool:
        """Unlike git, Flux lets a pattern with ! bring a file back from a folder that is left out."""
        for folder, is_ignored, spec in reversed(self._patterns):
            if is_within(path, folder):
                parts = path.removeprefix(f"{folder}/").split("/")
                if any(spec.match_file("/".join(parts[:depth])) for depth in range(len(parts), 0, -1)):
                    return bool(is_ignored)
        return False
