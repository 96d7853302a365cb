"""How a document is laid out, so that what is added looks like the rest."""

import re
from dataclasses import dataclass

from seatrial.convert.opening import column_at, first_entry_at
from seatrial.convert.spans import Form, Span

_FIRST_INDENT = re.compile(r"\s*[\[{]\r?\n([ \t]+)").match


@dataclass(frozen=True)
class Habits:
    newline: str
    is_json: bool
    indent: int = 2
    list_indent: int = 2
    # JSON may be indented with tabs.
    space: str = " "


def habits_of(text: str, root: Span, is_json: bool, newline: str) -> Habits:
    if not root.is_block:
        first = _FIRST_INDENT(text)
        if not first:
            return Habits(newline, is_json)
        last_line = text[text.rfind("\n", 0, root.end) + 1 : root.end]
        step = len(first[1]) - (len(last_line) - len(last_line.lstrip()))
        return Habits(newline, is_json, max(step, 1), space=first[1][0])
    offsets: dict[Form, int] = {}
    for parent in root.walk():
        for key, value in parent.members:
            if key and value.is_block and value.form not in offsets:
                offsets[value.form] = column_at(text, first_entry_at(text, value)) - column_at(text, key.start)
    indent = offsets.get(Form.MAPPING, 2)
    return Habits(newline, is_json, indent, offsets.get(Form.LIST, indent))
