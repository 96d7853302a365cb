"""Takes the text of one collection apart into entries, so that printing them gives the same bytes."""

import re

from seatrial.convert.spans import Form, Span, content_start
from seatrial.convert.tree import Brackets, Collection, Entry, UneditableError, Written

_FILLER = re.compile(r"(?:\s+|#[^\n]*)*").match
_BEFORE_DASH = re.compile(r"(?:\s+|#[^\n]*|[&!]\S*)*").match
_COLON = re.compile(r"[ \t]*:").match
_FLOW_COLON = re.compile(r"\s*:").match
_REST_OF_LINE = re.compile(r"[ \t]*(?:#[^\r\n]*)?(?=\r?\n|\Z)").match
_BLOCK_OPENING = re.compile(r"((?:[ \t]+[&!]\S*)*)([ \t]*(?:#[^\r\n]*)?)(?=\r?\n)").match
_LINE = re.compile(r"\r?\n[^\r\n]*")
_UNUSUAL = "a key is written in a rare form, such as `? key`"


def column_at(text: str, index: int) -> int:
    return index - text.rfind("\n", 0, index) - 1


def first_entry_at(text: str, block: Span) -> int:
    key = block.members[0][0]
    return key.start if key else _skip(_BEFORE_DASH(text, block.start))


def end_of_line(text: str, span: Span) -> int:
    match = _REST_OF_LINE(text, span.end)
    return match.end() if match else span.end


def open_collection(text: str, written: Written) -> Collection:
    return _open_block(text, written) if written.span.is_block else _open_flow(text, written)


def _open_block(text: str, written: Written) -> Collection:
    span = written.span
    first = first_entry_at(text, span)
    column = column_at(text, first)
    position = end_of_line(text, span) - len(written.text)
    collection = Collection(span.form is Form.LIST, offset=column - written.column, properties=written.properties)
    collection.is_compact = "\n" not in text[position:first]
    for key, value in span.members:
        start = key.start if key else _skip(_BEFORE_DASH(text, position))
        colon = _COLON(text, key.end) if key else None
        lines = _LINE.findall(text, position, start)
        if (key and not colon) or (lines and lines[-1].strip()):
            raise UneditableError(_UNUSUAL)
        entry = _block_entry(text, value, colon.end() if colon else start + 1, column)
        if key and colon:
            entry.key, entry.key_text, entry.colon = key.as_key, text[key.start : key.end], colon[0]
        if lines:
            entry.opener = lines.pop().rstrip(" ")
        while lines and lines[-1].lstrip("\r\n").startswith(" " * column + "#"):
            entry.heading = lines.pop() + entry.heading
        entry.above = "".join(lines)
        collection.append(entry)
        position = end_of_line(text, value)
    return collection


def _block_entry(text: str, value: Span, after_indicator: int, column: int) -> Entry:
    end = end_of_line(text, value)
    if not value.is_block:
        written = Written(value, text[value.start : value.end], column)
        return Entry(
            None, written, gap=text[after_indicator : value.start], comment=text[value.end : end], column=column
        )
    opening = _BLOCK_OPENING(text, after_indicator)
    properties, comment = opening.groups() if opening else ("", "")
    written = Written(value, text[opening.end() if opening else after_indicator : end], column, properties)
    return Entry(None, written, comment=comment, column=column)


def _open_flow(text: str, written: Written) -> Collection:
    span = written.span
    position = content_start(text, span) + 1
    if text[position - 1] != span.style:
        raise UneditableError(_UNUSUAL)
    position += len(_flow_comment(text, position))
    collection = Collection(span.form is Form.LIST)
    opening, has_comma, column = text[span.start : position], False, written.column
    for key, value in span.members:
        before = text[position : (key or value).start]
        cut = before.rfind("\n")
        cut -= cut > 0 and before[cut - 1] == "\r"
        above, opener = (before[:cut], before[cut:]) if cut >= 0 else ("", before)
        colon = _FLOW_COLON(text, key.end) if key else None
        if (key and not colon) or opener.strip():
            raise UneditableError(_UNUSUAL)
        if cut >= 0:
            column = len(opener.lstrip("\r\n"))
        entry = Entry(None, Written(value, text[value.start : value.end], column), column=column)
        entry.above, entry.opener = above, opener
        if key and colon:
            entry.key, entry.key_text, entry.colon = key.as_key, text[key.start : key.end], colon[0]
            entry.gap = text[colon.end() : value.start]
        comma = _skip(_FILLER(text, value.end))
        has_comma = text[comma] == ","
        entry.padding, position = (text[value.end : comma], comma + 1) if has_comma else ("", value.end)
        entry.comment = _flow_comment(text, position)
        position += len(entry.comment)
        collection.append(entry)
    collection.brackets = Brackets(opening, text[position : span.end], has_comma, written.column)
    return collection


def _flow_comment(text: str, position: int) -> str:
    match = _REST_OF_LINE(text, position)
    return match[0] if match else ""


def _skip(match: re.Match[str] | None) -> int:
    assert match, "the pattern also matches nothing"
    return match.end()
