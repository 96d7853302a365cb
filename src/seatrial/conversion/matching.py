"""Finds the items of a list again after someone has reordered, edited, added or removed some."""

import hashlib
from collections import Counter, defaultdict, deque
from typing import Any

from seatrial.model.document import canonical

_NAME_MARK = "@"


def fingerprint(value: Any, size: int = 8) -> str:
    return hashlib.blake2b(canonical(value), digest_size=size).hexdigest()


def item_print(item: Any) -> str:
    """One word for each field, so that an edited item is still like itself."""
    if not isinstance(item, dict):
        return fingerprint(item, 4)
    return " ".join(
        sorted((_NAME_MARK if field[0] == "name" else "") + fingerprint(field, 4) for field in item.items())
    )


def match_items(before: list[str], after: list[str]) -> dict[int, int]:
    """From an index in `before` to one in `after`: equal items, then by name, by shared fields, and by position."""
    if before == after:
        return {index: index for index in range(len(before))}
    pairs = {index: index for index, (old, new) in enumerate(zip(before, after, strict=False)) if old == new}
    if len(before) != len(after):
        pairs = {}  # Positions have shifted, so equal items pair up in their order.
    waiting: dict[str, deque[int]] = defaultdict(deque)
    for index, words in enumerate(after):
        if index not in pairs:
            waiting[words].append(index)
    for index, words in enumerate(before):
        if index not in pairs and waiting[words]:
            pairs[index] = waiting[words].popleft()
    old, new = ([words.split() for words in prints] for prints in (before, after))
    if _all_named(old) and _all_named(new):
        # As in a list that Kubernetes merges by name, another name is another item.
        return _with_sharers(pairs, list(map(_name, old)), list(map(_name, new)))
    pairs = _with_sharers(pairs, old, new)
    if len(before) == len(after) and all(then == now for then, now in pairs.items()):
        return {index: index for index in range(len(before))}
    return pairs


def _name(words: list[str]) -> list[str]:
    return [word for word in words if word.startswith(_NAME_MARK)]


def _all_named(items: list[list[str]]) -> bool:
    return len({name for words in items for name in _name(words)}) == len(items)


def _with_sharers(pairs: dict[int, int], old: list[list[str]], new: list[list[str]]) -> dict[int, int]:
    """Only a word that just one item has on each side is evidence."""
    in_old, in_new = _sole_owners(old), _sole_owners(new)
    votes = Counter((in_old[word], in_new[word]) for word in in_old if word in in_new)
    pairs, taken = dict(pairs), set(pairs.values())
    for (then, now), _ in votes.most_common():
        if then not in pairs and now not in taken:
            pairs[then] = now
            taken.add(now)
    return pairs


def _sole_owners(items: list[list[str]]) -> dict[str, int]:
    owners: dict[str, list[int]] = defaultdict(list)
    for index, words in enumerate(items):
        for word in words:
            owners[word].append(index)
    return {word: indexes[0] for word, indexes in owners.items() if len(indexes) == 1}
