"""Finds the items of a list again after someone has reordered, edited, added or removed some."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any

from seatrial.conversion.values import canonical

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
    old = {index: words.split() for index, words in enumerate(before) if index not in pairs}
    new = {index: words.split() for words, indexes in waiting.items() for index in indexes}
    if _all_named(before) and _all_named(after):
        # As in a list that Kubernetes merges by name, another name is another item.
        return pairs | _by_shared_words(_names(old), _names(new))
    pairs |= _by_shared_words(old, new)
    if len(before) == len(after):
        pairs |= {index: index for index in (old.keys() - pairs.keys()) & (new.keys() - set(pairs.values()))}
    return pairs


def _all_named(prints: list[str]) -> bool:
    names = {word for words in prints for word in words.split() if word.startswith(_NAME_MARK)}
    return len(names) == len(prints)


def _names(items: dict[int, list[str]]) -> dict[int, list[str]]:
    return {index: [word for word in words if word.startswith(_NAME_MARK)] for index, words in items.items()}


def _by_shared_words(old: dict[int, list[str]], new: dict[int, list[str]]) -> dict[int, int]:
    """Only a word that one item has on each side is evidence."""
    in_old, in_new = _sole_owners(old.items()), _sole_owners(new.items())
    votes = Counter((in_old[word], in_new[word]) for word in in_old if word in in_new)
    pairs: dict[int, int] = {}
    taken = set()
    for (first, second), _ in votes.most_common():
        if first not in pairs and second not in taken:
            pairs[first] = second
            taken.add(second)
    return pairs


def _sole_owners(items: Iterable[tuple[int, list[str]]]) -> dict[str, int]:
    owners: dict[str, list[int]] = defaultdict(list)
    for index, words in items:
        for word in words:
            owners[word].append(index)
    return {word: indexes[0] for word, indexes in owners.items() if len(indexes) == 1}
