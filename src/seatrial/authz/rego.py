"""The words of a Rego file, and where its statements begin. What they mean is always left to OPA."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_TOKEN = re.compile(r'#.*|"(?:[^"\\\n]|\\.)*"|`[^`]*`|-?[0-9][0-9.eE+-]*|[A-Za-z_][\w.]*|:=|[=!<>]=|\S|\n')
is_name = re.compile(r"[A-Za-z_][\w.]*").fullmatch
OPENING, CLOSING = ("{", "[", "("), ("}", "]", ")")
# A statement goes on in the next line after one of these, and where that line starts with one of `_GOES_ON`.
_OPERATORS = frozenset({":=", "=", "==", "!=", "<", ">", "<=", ">=", "+", "-", "*", "/", "%", "&", "|", "in"})
_UNFINISHED = _OPERATORS | {",", ":", "if", "contains", "not", "default", "else", "with", "as"}
_GOES_ON = _OPERATORS | {"with", "as", "else", "if", "contains"}
_IS_TEST_FILE = re.compile(r"(_test|(^|/)test_[^/]*)\.rego$|(^|/)(tests?|testdata|fixtures?|mocks?)/").search
TEST_PREFIXES = ("test_", "todo_test_")

Path = tuple[str, ...]


class Token(NamedTuple):
    text: str
    line: int
    offset: int


def tokens(text: str) -> list[Token]:
    """The end of a line is a token, and a comment is none."""
    found, line = [], 1
    for match in _TOKEN.finditer(text):
        if match[0][0] != "#":
            found.append(Token(match[0], line, match.start()))
        line += match[0].count("\n")
    return found


def is_test_file(path: str) -> bool:
    return bool(_IS_TEST_FILE(path))


def joined_lines(text: str) -> list[Token]:
    """Keeps only the ends of lines that can end a statement."""
    kept: list[Token] = []
    for token in tokens(text):
        if token.text in _GOES_ON and kept and kept[-1].text == "\n":
            kept.pop()
        if token.text != "\n" or (kept and kept[-1].text != "\n" and kept[-1].text not in _UNFINISHED):
            kept.append(token)
    return kept


def top_level(words: Sequence[Token]) -> Iterator[tuple[str, list[int]]]:
    """Yields the first name of each statement of a file, with its line and the line of each `else`."""
    name, lines, depth = "", list[int](), 0
    for at, token in enumerate(words):
        if not depth and is_name(token.text):
            if token.text == "else":
                lines.append(token.line)
            elif token.text not in _GOES_ON and (not at or words[at - 1].text in ("\n", ";", "}")):
                if name:
                    yield name, lines
                head = words[at + 1] if token.text == "default" and at + 1 < len(words) else token
                name, lines = head.text.partition(".")[0], [token.line]
        depth += (token.text in OPENING) - (token.text in CLOSING)
    if name:
        yield name, lines


def reference(words: Sequence[str], at: int) -> tuple[Path, int]:
    """Returns the fixed steps of a reference such as `data.a["b-c"].d[x]`, and where they end."""
    steps, at = words[at].split("."), at + 1
    while True:
        match words[at : at + 3]:
            case ["[", key, "]"] if key.startswith('"') and "\\" not in key:
                steps.append(json.loads(key, strict=False))
                at += 3
            case [".", name, *_] if is_name(name):
                steps += name.split(".")
                at += 2
            case _:
                return tuple(steps), at
