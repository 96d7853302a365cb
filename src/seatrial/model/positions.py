"""Finds the line of a field in the text of one document."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import yaml
from yaml.cyaml import CParser  # type: ignore[attr-defined]

from seatrial.model.paths import ANY, FieldPath, Step, has
from seatrial.model.scalars import key_text, plain_scalar

# JSON allows these where YAML does not, or does not count them as line breaks.
_JSON_ONLY = re.compile(r"\\u[dD][89a-fA-F]|[\x7f-\x9f\u2028\u2029\ufffe\uffff]")


@dataclass(slots=True)
class _Node:
    line: int
    children: dict[Step, "_Node"] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class NotedLines:
    """The lines that the reader noted as it went: those of the members of each mapping and list, by its id."""

    data: Any
    lines: dict[int, dict[Step, int]]
    first_line: int

    def line_offset(self, path: FieldPath) -> int:
        value, line = self.data, self.first_line
        for step in path:
            members = self.lines.get(id(value), {})
            step = next(iter(members), step) if step is ANY else step
            if step not in members or not has(value, (step,)):
                break
            value, line = value[step], members[step]
        return line - self.first_line


def line_offset(text: str, path: FieldPath) -> int:
    """Lines from the start of `text` to `path`, or to its nearest ancestor that is there."""
    node = _outline(text)
    for step in path:
        child = next(iter(node.children.values()), None) if step is ANY else node.children.get(step)
        if child is None:
            break
        node = child
    return node.line


@lru_cache(maxsize=4)
def _outline(text: str) -> _Node:
    parser = CParser(_JSON_ONLY.sub("_", text))
    root = _Node(0)
    try:
        parser.get_event()
        parser.get_event()
        _fill(parser, parser.get_event(), root)
    except (yaml.YAMLError, ValueError, RecursionError):
        pass  # A template, or JSON that is not YAML. The lines before the fault still hold.
    return root


def _fill(parser: Any, event: Any, node: _Node) -> None:
    if isinstance(event, yaml.MappingStartEvent):
        while not isinstance(key := parser.get_event(), yaml.MappingEndEvent):
            child = node.children[_key(key)] = _Node(key.start_mark.line)
            _fill(parser, parser.get_event(), child)
    elif isinstance(event, yaml.SequenceStartEvent):
        while not isinstance(item := parser.get_event(), yaml.SequenceEndEvent):
            child = node.children[len(node.children)] = _Node(item.start_mark.line)
            _fill(parser, item, child)


def _key(event: yaml.Event) -> str:
    if not isinstance(event, yaml.ScalarEvent):
        return ""
    return event.value if event.style or event.tag else key_text(plain_scalar(event.value))
