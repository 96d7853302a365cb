"""Turns the server's refusals into field paths and messages that hold none of the object's values."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from seatrial.kube.reply import Reply
from seatrial.model.document import Json, mapping
from seatrial.model.paths import FieldPath, format_path, value_at
from seatrial.model.text import shorten
from seatrial.sandbox.field_names import resolve

# Says whether a text is in the CRDs, and so is no secret.
IsPublic = Callable[[str], bool]

_WITH_VALUE = re.compile(r"(Invalid value|Unsupported value|Duplicate value|Too many|Not found): (.*)", re.DOTALL)
_GO_VALUE = re.compile(r'"(?:\\.|[^"\\])*"|(?:map|\[\]).*\}(?=: |$)|[^:]*', re.DOTALL)
_NAMES_FIELD = re.compile(r'^"([^"]*)" (?=must)')
_SUBJECT = re.compile(r"^.*? in body ")
_ECHOED_VALUE = re.compile(r"^(must be of type [\w,-]+): .*", re.DOTALL)
_APPLY_FAULT = re.compile(r"(?:: |^ +)(\.\S.*?): (.*)$", re.MULTILINE)
_APPLY_VALUE = re.compile(r"(?:, got| for key) .*|element \d+: ")
_UNKNOWN_FIELD = re.compile(r'unknown field \\"(.*)\\""$')
_SHORTEST_SECRET = 4
# The server cuts its warnings short at 4,096 characters.
_WHOLE_WARNINGS = 3800


@dataclass(frozen=True)
class Cause:
    path: FieldPath
    text: str


def causes(reply: Reply, data: Json, is_public: IsPublic) -> list[Cause]:
    """Empty for a success. `data` is the object that was refused."""
    if reply.ok:
        return []
    listed = [mapping(cause) for cause in mapping(reply.body.get("details")).get("causes") or []]
    found = [_listed(cause, data) for cause in listed if "were not checked" not in str(cause.get("message"))]
    found = found or list(_of_apply(reply.message, data)) or [Cause((), _without_names(reply.message, data))]
    long_texts = {text for text in _texts(data) if len(text) >= 2 * _SHORTEST_SECRET}
    scrubbed = {Cause(cause.path, _scrub(cause, data, long_texts, is_public)) for cause in found}
    return sorted(scrubbed, key=lambda cause: (format_path(cause.path), cause.text))


def unknown_fields(reply: Reply, data: Json) -> list[FieldPath] | None:
    """None means that there were too many for the server to name."""
    if sum(map(len, reply.warnings)) > _WHOLE_WARNINGS:
        return None
    return [resolve(match[1], data) for match in map(_UNKNOWN_FIELD.search, reply.warnings) if match]


def is_conversion_failure(reply: Reply) -> bool:
    return reply.status == 500 and "conversion webhook" in reply.message


def _listed(cause: Json, data: Json) -> Cause:
    field, text = str(cause.get("field") or ""), str(cause.get("message"))
    if quoted := _WITH_VALUE.match(text):
        detail = quoted[2][_length_of_value(quoted[2]) :].removeprefix(": ")
        text = detail if quoted[1] == "Invalid value" and detail else f"{quoted[1]}: {detail}".removesuffix(": ")
        text = text.replace("Unsupported value: supported values:", "the allowed values are")
    # A combination names its field in the text: from the root, or from the status if only that is written.
    named = _NAMES_FIELD.match(text) if field in ("<nil>", "status", "status.<nil>") else None
    field = field.removesuffix("<nil>") + (f".{named[1]}" if named else "")
    text = _ECHOED_VALUE.sub(r"\1", _SUBJECT.sub("", _NAMES_FIELD.sub("", text)))
    return Cause(resolve(field, data), text)


def _length_of_value(text: str) -> int:
    try:
        length = json.JSONDecoder().raw_decode(text)[1]
    except json.JSONDecodeError:
        value = _GO_VALUE.match(text)
        # From 1.34 on, the server leaves out a value that is a list or a mapping.
        length = value.end() if value and text.startswith(('"', "map[", "[]")) else 0
    return length if text[length : length + 2] in ("", ": ") else 0


def _of_apply(message: str, data: Json) -> Iterator[Cause]:
    if message.startswith("failed to create typed"):
        for field, text in _APPLY_FAULT.findall(message):
            yield Cause(resolve(field, data), _APPLY_VALUE.sub("", text))


def _without_names(message: str, data: Json) -> str:
    return re.sub(r" ?\(?seatrial-\d+/[^)]*\)?", "", message).replace(f' "{value_at(data, ("metadata", "name"))}"', "")


def _scrub(cause: Cause, data: Json, long_texts: set[str], is_public: IsPublic) -> str:
    """A CEL rule or a webhook can put any value into a message. Short ones from elsewhere are likelier to be words."""
    text = cause.text
    values = {value for value in _texts(value_at(data, cause.path)) if len(value) >= _SHORTEST_SECRET}
    values |= {value for value in long_texts if value[:_SHORTEST_SECRET] in text}
    for value in sorted(values, key=lambda value: (-len(value), value)):
        for form in (value, json.dumps(value, ensure_ascii=False)[1:-1]):
            if form in text and not is_public(value):
                text = re.sub(rf"(?<![A-Za-z]){re.escape(form)}(?![A-Za-z])", "...", text)
    return shorten(" ".join(text.split()), 400)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
