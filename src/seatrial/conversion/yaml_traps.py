"""Finds valid YAML in a rules file that would silently mean something other than what its author sees."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from seatrial.model import limits
from seatrial.model.errors import InputError
from seatrial.model.scalars import plain_scalar

_TAG = "YAML reads a leading ! as a tag, and drops it; put the expression in quotes"


def refuse_traps(text: str, file: str) -> None:
    """Text that is not YAML is left for the reader to describe."""
    try:
        for line, cause in _traps(yaml.parse(text, Loader=yaml.CSafeLoader)):
            raise InputError(file, line, cause)
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        if re.search(r":\s+!", "".join(text.split("\n")[index : index + 1])):
            raise InputError(file, index + 1, _TAG) from None
    except (yaml.YAMLError, ValueError):
        pass


@dataclass
class _Open:
    """A collection that has begun and not ended."""

    under: str | None
    is_mapping: bool
    keys: set[str | None] = field(default_factory=set)
    key: str | None = None
    awaits_key: bool = False


def _traps(events: Iterator[Any]) -> Iterator[tuple[int, str]]:
    stack = [_Open(None, is_mapping=False)]
    for event in events:
        kind, parent = type(event), stack[-1]
        if issubclass(kind, yaml.CollectionEndEvent):
            stack.pop()
        elif issubclass(kind, yaml.NodeEvent):
            if cause := _trap(event, parent):
                yield event.start_mark.line + 1, cause
            if parent.awaits_key:
                parent.key = getattr(event, "value", None)
                parent.keys.add(parent.key)
            parent.awaits_key = parent.is_mapping and not parent.awaits_key
            if issubclass(kind, yaml.CollectionStartEvent):
                is_mapping = kind is yaml.MappingStartEvent
                stack.append(_Open(parent.key or parent.under, is_mapping, awaits_key=is_mapping))
                if len(stack) > limits.NESTING:
                    return


def _trap(event: Any, parent: _Open) -> str | None:
    if (getattr(event, "tag", None) or "").startswith("!"):
        return _TAG
    if type(event) is not yaml.ScalarEvent:
        return None
    word = event.value
    if parent.awaits_key and word in parent.keys:
        return f"{word} is written twice, and the first would be ignored; does a step lack its dash?"
    value = plain_scalar(word) if parent.under == "values" and not event.style else word
    if parent.awaits_key and not isinstance(value, str):
        return f"quote {word} if it is text; otherwise write values as a list, as in [{{from: true, to: Enabled}}]"
    if isinstance(value, bool) and word not in ("true", "false"):
        return f"YAML reads {word} as {str(value).lower()}; write that, or quote it if it is text"
    return None
