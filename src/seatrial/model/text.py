"""Small pieces of wording that many messages share."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any


def pluralize(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def literal(value: Any, width: int = 80) -> str:
    """Formats a value of a schema as JSON. Never pass a value of a user's object: it may be a secret."""
    return shorten(json.dumps(value, ensure_ascii=False, sort_keys=True), width)


def join_names(items: Iterable[str], most: int = 5) -> str:
    names = list(items)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def format_time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def format_duration(seconds: float) -> str:
    """Gives the two largest units, as in "2 min 5 s"."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {rest} s"
    return f"{rest} s" if rest else "under 1 s"
