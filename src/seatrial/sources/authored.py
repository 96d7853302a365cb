"""Points a rendered object back at the file that a person edits."""

import re

from seatrial.model.document import Json, Location, Origin, metadata_of

_SEPARATOR = re.compile(r"^(?=---)", re.MULTILINE)
_ACTION = re.compile(r"\{\{(?:(?!\{\{).)*?\}\}", re.DOTALL)
_ONLY_ACTIONS = re.compile(r"^[ \t]*\0[\0 \t\r]*$", re.MULTILINE)


def origin_in(text: str, file: str, rendered: Json, rendered_by: str) -> Origin:
    """A field that the file does not spell out, such as one from a value or a patch, gets its parent's line."""
    name = str(metadata_of(rendered).get("name"))
    of_kind = re.compile(rf"^kind: *[\"']?{re.escape(rendered['kind'])}\b", re.MULTILINE)
    best, longest, line = Origin(Location(file, 1), rendered_by=rendered_by), -1, 1
    for part in _SEPARATOR.split(_without_actions(text)):
        if of_kind.search(part):
            # An overlay adds prefixes and suffixes, so the written name is part of the rendered one.
            written = re.search(r"^ +name: *[\"']?([\w.-]+)", part, re.MULTILINE)
            length = len(written[1]) if written and written[1] in name else 0
            if length > longest:
                body = re.sub(r"\A(?:(?:---.*|[ \t]*#.*|[ \t\r]*)\n)*", "", part)
                start = line + part.count("\n") - body.count("\n")
                best, longest = Origin(Location(file, start), body, rendered_by=rendered_by), length
        line += part.count("\n")
    return best


def _without_actions(text: str) -> str:
    """Go template actions become blank lines or a plain word, which leaves YAML with the same lines."""
    marked = _ACTION.sub(lambda action: "\0" + "\n" * action[0].count("\n"), text)
    return _ONLY_ACTIONS.sub("", marked).replace("\0", "_")
