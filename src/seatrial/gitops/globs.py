"""Matches paths against the patterns of the Go libraries that Argo CD uses."""

import re

from seatrial.model.errors import SeatrialError

_PART = re.compile(r"\*\*/|\*+|\[[!^]?[^\]]+\]|\\?.", re.DOTALL)
_MOST_STARS = 8


def matches_path(pattern: str, path: str) -> bool:
    """A `*` stays within one folder, as in Go's path.Match."""
    return _matches(pattern, path, {"**/": "[^/]*/", "*": "[^/]*", "?": "[^/]"})


def matches_tree(pattern: str, path: str) -> bool:
    """A `*` stays within one folder, `**/` is any number of folders, and `{a,b}` is a choice."""
    return _matches(pattern, path, {"**/": "(?:.*/)?", "*": "[^/]*", "?": "[^/]"} | _choices(pattern))


def matches_text(pattern: str, path: str) -> bool:
    """A `*` is any text, slashes included, and `{a,b}` is a choice."""
    return _matches(pattern, path, {"**/": ".*/", "*": ".*", "?": "."} | _choices(pattern))


def matches_pathspec(pattern: str, path: str) -> bool:
    """As `git ls-files` does: a `*` is any text, and the name of a folder stands for all below it."""
    pattern = pattern.removeprefix("./").rstrip("/")
    if pattern in ("", ".") or path.startswith(f"{pattern}/"):
        return True
    return _matches(pattern, path, {"**/": ".*/", "*": ".*", "?": "."})


def is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[")


def _choices(pattern: str) -> dict[str, str]:
    return {"{": "(?:", ",": "|", "}": ")"} if "{" in pattern else {}


def _matches(pattern: str, path: str, meanings: dict[str, str]) -> bool:
    parts = ["*" if part.endswith("*") and part != r"\*" else part for part in _PART.findall(pattern)]
    if parts.count("*") + parts.count("**/") > _MOST_STARS:
        raise SeatrialError(f"the pattern {pattern} has more than the limit of {_MOST_STARS} stars")
    expression = ""
    for part in parts:
        if part.startswith("[") and part != "[":
            expression += "[" + re.sub("^!", "^", part[1:]).replace("[", r"\[")
        else:
            expression += meanings.get(part) or re.escape(part[-1])
    try:
        return re.fullmatch(expression, path) is not None
    except re.error:
        return False
