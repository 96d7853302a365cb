"""Finds a shortest text that keeps to some patterns and breaks another, or proves that there is none."""

import functools
import math
import re
import string
from collections import deque

from seatrial.model.document import Json
from seatrial.schema import bounds, nodes
from seatrial.schema.automata import UnsupportedError, automaton, compiled, stands_for
from seatrial.schema.bounds import Range

_MOST_STEPS = 60_000
# Readable characters come first, because the first of those that act alike is the one that is used.
_READABLE = string.ascii_lowercase + "123456789" + "0" + string.ascii_uppercase + "-._/:" + string.punctuation + " "
_ALPHABET = _READABLE + "".join(map(chr, range(128))) + "\u00e9\u017f\u212a\u4e2d"
# These name characters that the alphabet may lack, so that finding no text proves nothing.
_BEYOND_ALPHABET = re.compile(r"\\[pPx0-7]")


def find_text(matching: tuple[str, ...], length: Range, avoiding: str | None = None) -> str | None:
    """None is a proof. Raises UnsupportedError where there is neither a text nor a proof."""
    found = _search(matching, length, avoiding)
    if isinstance(found, UnsupportedError):
        raise found
    return found


def matches(pattern: str, text: str) -> bool:
    return compiled(pattern).search(text) is not None


def patterns_of(node: Json) -> tuple[str, ...]:
    return (str(node["pattern"]),) if node.get("pattern") else ()


def can_break_pattern(node: Json, pattern: str) -> bool:
    """Whether some text that `node` allows may fail `pattern`."""
    try:
        if listed := [value for value in nodes.sequence(node.get("enum")) if isinstance(value, str)]:
            return not all(matches(pattern, value) for value in listed)
        return find_text(patterns_of(node), bounds.declared(node, "string"), pattern) is not None
    except UnsupportedError:
        return True


def can_break_length(node: Json, limits: Range, keyword: str) -> bool:
    """Whether some text that `node` allows may lie beyond that end of `limits`."""
    try:
        return not patterns_of(node) or find_text(patterns_of(node), lengths_beyond(node, limits, keyword)) is not None
    except UnsupportedError:
        return True


def lengths_beyond(node: Json, limits: Range, keyword: str) -> Range:
    allowed = bounds.declared(node, "string")
    return Range(allowed.low, limits.low - 1) if keyword == "minLength" else Range(limits.high + 1, allowed.high)


@functools.lru_cache(maxsize=4096)
def _search(matching: tuple[str, ...], length: Range, avoiding: str | None) -> str | UnsupportedError | None:
    patterns = matching if avoiding is None else (*matching, avoiding)
    wanted = [True] * len(matching) + [False] * (avoiding is not None)
    try:
        machines = [automaton(pattern) for pattern in patterns]
    except UnsupportedError as error:
        return error
    if length.low > length.high:
        return None
    if length.low <= 0 and [machine.accepts_empty for machine in machines] == wanted:
        return ""
    characters = _distinct_characters(patterns)
    waiting = deque([("", tuple(machine.start for machine in machines))])
    seen = set()
    for _ in range(_MOST_STEPS // len(characters)):
        if not waiting:
            return UnsupportedError(patterns) if any(map(_BEYOND_ALPHABET.search, patterns)) else None
        text, states = waiting.popleft()
        for character in characters if len(text) < length.high else "":
            after = tuple(machine.step(state, character) for machine, state in zip(machines, states, strict=True))
            key = after, min(len(text) + 1, length.low if length.low < math.inf else 0)
            if key not in seen:
                seen.add(key)
                accepted = [machine.accepts(state) for machine, state in zip(machines, after, strict=True)]
                if len(text) + 1 >= length.low and accepted == wanted:
                    return text + character
                # An anchored pattern that can no longer match is left with the one state that skips any prefix.
                if all(len(state) > 1 for state in after[: len(matching)]):
                    waiting.append((text + character, after))
    return UnsupportedError(patterns)


def _distinct_characters(patterns: tuple[str, ...]) -> list[str]:
    """One of each group of characters that all the patterns treat alike."""
    atoms = sorted({atom for pattern in patterns for atom in automaton(pattern).atoms})
    written = [ord(character) for character in "".join(patterns) if 127 < ord(character) < 0xD7FF]
    groups: dict[tuple[bool, ...], str] = {}
    for character in dict.fromkeys(_ALPHABET + "".join(chr(code + step) for code in written for step in (0, -1, 1))):
        groups.setdefault(tuple(stands_for(atom, character) for atom in atoms), character)
    return list(groups.values())
