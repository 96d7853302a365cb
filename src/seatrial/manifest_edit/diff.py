"""A unified diff that `git apply` takes, and that never shows a value of a Secret.

Context comes only from the data of the objects that are converted. A comment or another document could hold a Secret
in any form, so neither is searched for one: both are left out.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby

import yaml

from seatrial.manifest_edit.alignment import changed_ranges
from seatrial.manifest_edit.rewriter import LocatedDocument, RewrittenText, Splice
from seatrial.manifest_edit.spans import Span, SpanKind, is_json, read_spans

_NAMES_A_SECRET = re.compile(r"""\bkind["']?\s*:\s*["']?Secret\b""").search
_NAMES_DATA = re.compile(r"""\b(data|stringData)["']?\s*:""").search
# A comment in plain words counts, since the first line of a Secret that is commented out has a key.
_HOLDS_NO_VALUE = re.compile(
    r"""[\s#,\[\]{}.-]* (
        ["']?[\w.-]+["']?: [\s\[{|>+-]*                       # a key alone
      | ["']?(apiVersion|kind)["']?: \s* ["']?[\w./-]+["']?,?   # a type
      | \# [^:=]*                                             # a comment in plain words
    )? \s*""",
    re.VERBOSE,
).fullmatch
_CONTEXT = 3
_NEEDS_FLAG = "Context that could hold a secret is left out, so git apply needs --unidiff-zero for this file.\n"


def unified_diff(before: str, after: RewrittenText, old_label: str, new_label: str, mark: str = "") -> str:
    """`mark` is the file's byte order mark, which is part of its first line."""
    lines = _split_lines(before)
    visible = _visibility(lines, after.documents)
    changes = list(_line_changes(before, lines, after.splices))
    if any(line in visible.secret for one in changes for line in range(one.start, one.end)):
        return f"Files {old_label} and {new_label} differ, on a line that also holds a Secret\n"
    parts, growth, note = [f"--- {old_label}\n+++ {new_label}\n"], 0, ""
    for hunk in _hunks(changes, visible.context):
        start = _context_boundary(hunk[0].start, -1, visible.context)
        end = _context_boundary(hunk[-1].end, 1, visible.context)
        # git takes a hunk with no context after it for the end of the file.
        if end == hunk[-1].end < len(lines):
            if _HOLDS_NO_VALUE(lines[end]):
                end += 1
            else:
                note = _NEEDS_FLAG
        rows, position = [], start
        for one in hunk:
            rows += [(" ", line) for line in lines[position : one.start]]
            rows += [("-", line) for line in lines[one.start : one.end]] + [("+", line) for line in one.lines]
            position = one.end
        rows += [(" ", line) for line in lines[position:end]]
        size = sum(sign != "-" for sign, _ in rows)
        parts.append(f"@@ -{_range(start, end - start)} +{_range(start + growth, size)} @@\n")
        growth += size - (end - start)
        firsts = _first_rows(rows) if start == 0 else set()
        for row, (sign, line) in enumerate(rows):
            ending = "" if line.endswith("\n") else "\n\\ No newline at end of file\n"
            parts.append(sign + (mark if row in firsts else "") + line + ending)
    return note + "".join(parts)


def _first_rows(rows: list[tuple[str, str]]) -> set[int]:
    """Finds the row that is the first line of the old text, and the one that is the first of the new."""
    return {next((row for row, (sign, _) in enumerate(rows) if sign != other), -1) for other in "+-"}


def _range(start: int, size: int) -> str:
    """An empty range is named by the line before it."""
    return f"{start + 1 if size else start},{size}"


def _split_lines(text: str) -> list[str]:
    *whole, last = text.split("\n")
    return [f"{line}\n" for line in whole] + ([last] if last else [])


@dataclass(frozen=True)
class _LineChange:
    # These are lines of the old text, counted from 0.
    start: int
    end: int
    lines: list[str]


def _line_changes(before: str, lines: list[str], splices: list[Splice]) -> Iterator[_LineChange]:
    starts = [0, *accumulate(map(len, lines))]
    pending = splices[::-1]
    while pending:
        first = bisect_right(starts, pending[-1].start) - 1
        parts, position, end = [], starts[first], first + 1
        while pending and pending[-1].start < starts[end]:
            splice = pending.pop()
            parts += [before[position : splice.start], splice.text]
            position, end = splice.end, min(bisect_right(starts, splice.end), len(lines))
        new = _split_lines("".join([*parts, before[position : starts[end]]]))
        for gone, added in changed_ranges(lines[first:end], new):
            yield _LineChange(first + gone.start, first + gone.stop, new[added.start : added.stop])


def _hunks(changes: list[_LineChange], context: set[int]) -> list[list[_LineChange]]:
    hunks: list[list[_LineChange]] = []
    for one in changes:
        between = range(hunks[-1][-1].end, one.start) if hunks else None
        if between is not None and len(between) <= 2 * _CONTEXT and context.issuperset(between):
            hunks[-1].append(one)
        else:
            hunks.append([one])
    return hunks


def _context_boundary(boundary: int, direction: int, context: set[int]) -> int:
    for _ in range(_CONTEXT):
        line = boundary if direction > 0 else boundary - 1
        if line not in context:
            break
        boundary += direction
    return boundary


@dataclass
class _Visibility:
    """Lines count from 0."""

    context: set[int] = field(default_factory=set)
    # A change to one of these is not shown either.
    secret: set[int] = field(default_factory=set)


def _visibility(lines: list[str], objects: list[LocatedDocument]) -> _Visibility:
    result, starts = _Visibility(), [0, *accumulate(map(len, lines))]
    for located, root in _with_spans(objects):
        text = located.document.origin.text
        shift = located.offset - (len(text) - len(text.lstrip(" ")))
        if root is None:
            first = (located.document.origin.start.line or 1) - 1
            result.secret.update(range(first, first + text.rstrip().count("\n") + 1))
            continue
        # The values around an embedded object can hold a password.
        if located.is_own_change:
            result.context.update(_lines_of(root, shift, starts))
        for span in filter(_is_secret, root.walk()):
            result.secret.update(_lines_of(span, shift, starts))
    for is_comment, run in groupby(range(len(lines)), lambda number: lines[number].lstrip().startswith("#")):
        numbers = list(run)
        if is_comment:
            result.context.difference_update(numbers)
            if _looks_like_secret("".join(lines[number] for number in numbers)):
                result.secret.update(numbers)
    result.secret.update(number for number in result.context if _looks_like_secret(lines[number]))
    result.context -= result.secret
    return result


def _with_spans(objects: list[LocatedDocument]) -> Iterator[tuple[LocatedDocument, Span | None]]:
    """Yields the converted objects and the Secrets, each with its span if that can be found."""
    for _, group in groupby(objects, lambda located: located.offset):
        whole = None
        for located in group:
            origin = located.document.origin
            if not (located.is_converted or _NAMES_A_SECRET(origin.text)):
                continue
            try:
                span = whole = whole or read_spans(origin.text, is_json(origin.text))
                for step in origin.within:
                    span = span.members[step][1] if isinstance(step, int) else _members(span)[str(step)]
            except (yaml.YAMLError, LookupError):
                yield located, None
            else:
                yield located, span if located.offset >= 0 else None


def _members(span: Span) -> dict[str, Span]:
    return {key.text: value for key, value in span.members if key}


def _is_secret(span: Span) -> bool:
    """Also finds one that is embedded in another object, as a mapping or as text. A reference has no data."""
    if span.kind is SpanKind.SCALAR:
        return _looks_like_secret(span.text)
    members = _members(span)
    return "kind" in members and members["kind"].text == "Secret" and bool(members.keys() & {"data", "stringData"})


def _looks_like_secret(text: str) -> bool:
    return bool(_NAMES_A_SECRET(text) and _NAMES_DATA(text))


def _lines_of(span: Span, shift: int, starts: list[int]) -> range:
    return range(bisect_right(starts, span.start + shift) - 1, bisect_right(starts, span.end + shift - 1))
