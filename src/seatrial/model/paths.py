"""Field paths: `spec.parts[0].color`, `spec.parts[*].color` and `metadata.labels["app.kubernetes.io/name"]`."""

import enum
import json
import re
from collections.abc import Iterator
from typing import Any


class Wildcard(enum.Enum):
    """Every item of a list, or every value of a map."""

    ANY = "*"


ANY = Wildcard.ANY
Step = str | int | Wildcard
FieldPath = tuple[Step, ...]

_BARE_KEY = r"[A-Za-z_$][A-Za-z0-9_$-]*"
_IS_BARE = re.compile(_BARE_KEY).fullmatch
_STEP = re.compile(rf'(?:^|(?<=.)\.)({_BARE_KEY})|\[([0-9]{{1,9}}|\*|"(?:[^"\\]|\\.)*")\]', re.DOTALL)


def format_path(path: FieldPath) -> str:
    text = ""
    for step in path:
        if step is ANY:
            text += "[*]"
        elif isinstance(step, str) and _IS_BARE(step):
            text += f".{step}" if text else step
        else:
            text += f"[{json.dumps(step, ensure_ascii=False)}]"
    return text


def parse_path(text: str) -> FieldPath:
    """The inverse of `format_path`. Raises ValueError, naming the first character that is out of place."""
    steps: list[Step] = []
    position = 0
    while position < len(text):
        match = _STEP.match(text, position)
        step = _step(*match.groups()) if match else None
        if not match or step is None:
            raise ValueError(
                f'{text!r} is not a field path (at character {position + 1}); write it as a.b[0], a[*].b or a["b.c"]'
            )
        steps.append(step)
        position = match.end()
    return tuple(steps)


def _step(key: str | None, bracketed: str) -> Step | None:
    """None for what JSON refuses, such as 01 or a raw newline, and for half of a surrogate pair."""
    try:
        step: Step = key or (ANY if bracketed == "*" else json.loads(bracketed))
        str(step).encode()
    except ValueError:
        return None
    return step


def find(data: Any, pattern: FieldPath, prefix: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yields each concrete path in `data` that `pattern` matches, with its value."""
    if not pattern:
        yield prefix, data
        return
    step, rest = pattern[0], pattern[1:]
    if isinstance(data, dict):
        for key in data if step is ANY else [step] if step in data else []:
            yield from find(data[key], rest, (*prefix, key))
    elif isinstance(data, list):
        if step is ANY:
            for index, item in enumerate(data):
                yield from find(item, rest, (*prefix, index))
        elif isinstance(step, int) and step < len(data):
            yield from find(data[step], rest, (*prefix, step))


def value_at(data: Any, path: FieldPath, default: Any = None) -> Any:
    return next((value for _, value in find(data, path)), default)


def has(data: Any, path: FieldPath) -> bool:
    return any(True for _ in find(data, path))


def overlaps(first: FieldPath, second: FieldPath) -> bool:
    """Whether one path lies at or below the other."""
    return all(a == b or a is ANY or b is ANY for a, b in zip(first, second, strict=False))


def without_indexes(path: FieldPath) -> FieldPath:
    return tuple(ANY if isinstance(step, int) else step for step in path)
