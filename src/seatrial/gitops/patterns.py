"""Matches paths against patterns in the form of .gitignore, as `.sourceignore` and the setting `ignore` hold them."""

import contextlib
import re
from collections.abc import Iterable

from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

from seatrial.gitops.snapshot import folder_of, is_within


class Patterns:
    def __init__(self, texts: Iterable[tuple[str, str]]) -> None:
        """Each text comes with the folder that its patterns start at. A later pattern outranks an earlier one."""
        self._patterns: list[tuple[str, bool, re.Pattern[str]]] = []
        self._folders: dict[str, int] = {".": -1}
        for folder, text in texts:
            for line in text.splitlines():
                # git passes over a pattern that it cannot read.
                with contextlib.suppress(ValueError, re.error):
                    pattern = GitIgnoreBasicPattern(line)
                    if pattern.regex:
                        self._patterns.append((folder, bool(pattern.include), pattern.regex))

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, path: str) -> bool:
        """Unlike git, Flux lets a pattern with ! bring a file back from a folder that is left out."""
        last = self._last_match(path) if self._patterns else -1
        return last >= 0 and self._patterns[last][1]

    def _last_match(self, path: str) -> int:
        """Returns the index of the last pattern that matches the path or a folder above it."""
        parent = folder_of(path)
        if parent not in self._folders:
            self._folders[parent] = self._last_match(parent)
        for index in range(len(self._patterns) - 1, self._folders[parent], -1):
            folder, _, regex = self._patterns[index]
            if is_within(parent, folder) and regex.search(path.removeprefix(f"{folder}/")):
                return index
        return self._folders[parent]
