"""Says how one pod template differs from another, in words that hold no value but an image's name."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from seatrial.model.paths import ABSENT, FieldPath, format_path
from seatrial.rehearsal.operators.observation import without_random_suffix

# The items of a list are told apart by the first of these keys that all of them have.
_ITEM_KEYS = ("mountPath", "name")
_IS_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*").fullmatch
_AS_UNIX_TIME = re.compile(r"([0-9]{10})(?:[0-9]{3}){0,3}").fullmatch
_DAY = 24 * 3600
_FLAG = re.compile(r"--?[\w.-]+(?==|$)")


@dataclass(frozen=True)
class TemplateChange:
    # This is in the workload, and has the indexes that the later template has.
    path: FieldPath
    # This names list items as a person would, as in `containers[manager].env[LOG_FORMAT]`.
    field: str
    # This completes the sentence, as in "is added".
    how: str

    def __str__(self) -> str:
        return f"{self.field} {self.how}"

    @property
    def place(self) -> str:
        """This is the same for two changes that differ only in a random name."""
        return "]".join(map(without_random_suffix, self.field.split("]")))


def template_changes(before: bytes, after: bytes) -> list[TemplateChange]:
    """One timestamp in the place of another is no change."""
    if before == after:
        return []
    return list(_changes(orjson.loads(before), orjson.loads(after), ("spec", "template"), ""))


def _changes(old: Any, new: Any, path: FieldPath, field: str) -> Iterator[TemplateChange]:
    if old == new or all(isinstance(one, str) and _is_timestamp(one) for one in (old, new)):
        return
    old, new = _or_empty(old, new), _or_empty(new, old)
    name = field.removeprefix(".spec").removeprefix(".")
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            step = format_path(("_", key)).removeprefix("_")
            yield from _changes(old.get(key, ABSENT), new.get(key, ABSENT), (*path, key), field + step)
    elif (old_items := _by_key(old)) is not None and (new_items := _by_key(new)) is not None:
        indexes = {key: index for items in (old_items, new_items) for index, key in enumerate(items)}
        for key, index in indexes.items():
            if key in old_items and key in new_items:
                yield from _changes(old_items[key], new_items[key], (*path, index), f"{field}[{key}]")
            else:
                yield TemplateChange((*path, index), f"{name}[{key}]", "is added" if key in new_items else "is removed")
        if [key for key in old_items if key in new_items] != [key for key in new_items if key in old_items]:
            yield TemplateChange(path, name, "are in another order")
    elif old is ABSENT or new is ABSENT:
        yield TemplateChange(path, name, "is added" if old is ABSENT else "is removed")
    else:
        yield TemplateChange(path, name, f"becomes {new}" if path[-1] == "image" else "changes")


def _is_timestamp(text: str) -> bool:
    """A number counts only if it is about now, since a limit of 1 GiB has as many digits."""
    number = _AS_UNIX_TIME(text)
    return abs(int(number[1]) - time.time()) < _DAY if number else bool(_IS_DATE(text))


def _or_empty(value: Any, other: Any) -> Any:
    """The first variable or annotation is then named itself, and not the list or the map that comes with it."""
    return type(other)() if value is ABSENT and other and isinstance(other, dict | list) else value


def _by_key(items: Any) -> dict[str, Any] | None:
    """Returns None for anything but a list whose items each have a name of their own. A flag is its own name."""
    if not isinstance(items, list):
        return None
    if all(isinstance(item, str) for item in items):
        keyed = {flag[0]: item for item in items if (flag := _FLAG.match(item))}
    else:
        key = next((key for key in _ITEM_KEYS if all(isinstance(item, dict) and key in item for item in items)), None)
        keyed = {str(item[key]): item for item in items} if key else {}
    return keyed if len(keyed) == len(items) else None
