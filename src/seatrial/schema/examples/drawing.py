"""Random values that lie on or next to what a rule compares a field with."""

import math
import random
from typing import Any

from seatrial.model.paths import ANY
from seatrial.schema import nodes
from seatrial.schema.bounds import Range
from seatrial.schema.examples.scalars import text_within
from seatrial.schema.examples.spots import Spot
from seatrial.schema.formats import EXAMPLES

_ADDRESSES = [EXAMPLES[name] for name in ("ipv4", "ipv6", "cidr", "uri")]
_WORTH_A_TRY = ("", "0s", "1s", "1000h", "1Gi", "0", "100%", "*", *_ADDRESSES)


def size(spot: Spot, chance: random.Random) -> int:
    named = [one + step for one in _constants(spot) if type(one) is int and one >= 0 for step in (0, 1)]
    return chance.choice(named if named and chance.random() < 0.4 else (0, 1, 1, 1, 2, 2, 3))


def scalars(spot: Spot, chance: random.Random) -> list[Any]:
    constants, types = _constants(spot), nodes.types(spot.node)
    if "enum" in spot.node:
        return constants
    numbers = [one + step for one in constants if type(one) in (int, float) for step in (-1, 0, 1)]
    if "string" not in types:
        return numbers or [0, 1, 2, 100, -1]
    return _texts(spot, chance) + (numbers or [0, 1] if "integer" in types else [])


def keys(spot: Spot, chance: random.Random) -> list[str]:
    """Up to two keys for a map."""
    selected = [path[-1] for path in spot.hints.constants if path and path[:-1] == spot.path] if spot.hints else []
    looped_over = _texts(spot.child(ANY, {}, {}, False, 0), chance)
    candidates = [key for key in (*selected, *looped_over, *_constants(spot)) if isinstance(key, str)]
    return chance.sample(candidates, min(len(candidates), 2))


def resembling(previous: Any, member: Any, chance: random.Random) -> Any:
    """Rules on lists are mostly about items that are the same, or nearly."""
    if chance.random() < 0.4:
        return member
    if not (isinstance(previous, dict) and isinstance(member, dict)):
        return previous
    differing = [key for key in previous | member if member.get(key) != previous.get(key)]
    taken = chance.sample(differing, min(chance.randint(0, 2), len(differing)))
    kept = {key: value for key, value in previous.items() if key not in taken}
    return kept | {key: member[key] for key in taken if key in member}


def _constants(spot: Spot) -> list[Any]:
    return spot.hints.constants.get(spot.path, []) if spot.hints else []


def _texts(spot: Spot, chance: random.Random) -> list[str]:
    constants, anywhere = _constants(spot), Range(1, math.inf)
    written = [one for one in constants if isinstance(one, str)]
    if chance.random() < 0.3:
        written = [form for one in written for form in (f"a{one}", f"{one}a", f"/{one}", f"a{one}a")]
    for length in (one for one in constants if type(one) is int):
        written += text_within(spot.node, Range(length + chance.choice((-1, 1)), math.inf))
    for pattern in spot.hints.patterns.get(spot.path, []) if spot.hints else []:
        written += text_within(spot.node, anywhere, also=(pattern,))
        written += text_within(spot.node, anywhere, avoiding=pattern)
    return written if written and chance.random() < 0.8 else [*written, *_WORTH_A_TRY]
