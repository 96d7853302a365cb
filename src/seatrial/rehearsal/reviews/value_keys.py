"""What a chart's text says about the keys of its values, without rendering it.

Templates can reach a value in ways that no reader sees. So this only says which values to try first, and where one may
have gone. `value_search` has Helm decide.
"""

import contextlib
import difflib
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from seatrial.model.document import Json, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import ABSENT, at
from seatrial.model.reading import parse
from seatrial.rehearsal.reviews.contents import mappings

ValuePath = tuple[str, ...]

_REFERENCE = re.compile(r"\.Values\)?((?:\.\w+\)?)+)")
_ACTION = re.compile(r"\{\{[^{}]*")
_WORD = re.compile(r"[\w-]+")
_RANDOM_FUNCTION = re.compile(r"rand[A-Z]\w*|gen[A-Z]\w*|uuidv4|shuffle|htpasswd|bcrypt|encryptAES|keys|now").fullmatch
# Subcharts seldom lie deeper, and each level puts one key before their values.
_DEEPEST_SUBCHART = 2
_CLOSE_SPELLING = 0.85
_SWITCHES = ("enabled", "enable", "create")


def leaves(values: Mapping[str, Any], prefix: ValuePath = ()) -> Iterator[tuple[ValuePath, Any]]:
    """A list is one value, as it is to Helm."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from leaves(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def merged(base: Json, over: Json) -> Json:
    both = [key for key in over if isinstance(base.get(key), dict) and isinstance(over[key], dict)]
    return base | over | {key: merged(base[key], over[key]) for key in both}


class ChartKeys:
    def __init__(self, files: Iterable[tuple[PurePosixPath, bytes | None]]) -> None:
        """`files` are those of the chart and its subcharts."""
        self._files = {name: content or b"" for name, content in files if _is_read(name)}
        self.defaults = self._defaults_of(PurePosixPath())
        templates = [content for name, content in self._files.items() if "templates" in name.parts]
        # Defaults often hold templates too.
        text = b"\n".join([*templates, str(self.defaults).encode()]).decode(errors="replace")
        self._references = {tuple(_WORD.findall(found)) for found in _REFERENCE.findall(text)}
        self._words = set(_WORD.findall(" ".join(_ACTION.findall(text))))
        self.may_be_random = any(map(_RANDOM_FUNCTION, self._words))
        self.reads_clock = "now" in self._words
        self.digest = hashlib.sha256(repr(sorted(self._files.items())).encode()).digest()

    def _defaults_of(self, folder: PurePosixPath) -> Json:
        """A subchart's defaults lie under its name, or under each of its aliases."""
        declared = [self._read(folder / name).get("dependencies") for name in ("Chart.yaml", "requirements.yaml")]
        dependencies = [one for listed in declared for one in mappings(listed)]
        defaults: Json = {}
        for file in self._files:
            if file.name == "Chart.yaml" and file.parent.parent == folder / "charts":
                name, own = str(self._read(file).get("name")), self._defaults_of(file.parent)
                keys = [str(one.get("alias") or name) for one in dependencies if one.get("name") == name]
                defaults = merged(defaults, dict.fromkeys(keys or [name], own) | {"global": as_dict(own.get("global"))})
        return merged(defaults, self._read(folder / "values.yaml"))

    def _read(self, file: PurePosixPath) -> Json:
        with contextlib.suppress(SeatrialError):
            for document in parse(self._files.get(file, b"").decode(errors="replace"), str(file), allow_joined=True):
                return as_dict(document.data)
        return {}

    def default(self, path: ValuePath) -> Any:
        return at(self.defaults, path)

    def listed_depth(self, path: ValuePath) -> int:
        """Returns how many of the path's keys values.yaml has."""
        return max(depth for depth in range(len(path) + 1) if self.default(path[:depth]) is not ABSENT)

    def mentions(self, path: ValuePath) -> set[tuple[str, ValuePath]]:
        """Returns each sign that the chart knows this value."""
        parts = [path[start:end] for start in range(_DEEPEST_SUBCHART + 1) for end in range(start + 1, len(path) + 1)]
        return {
            *(("default", path[: depth + 1]) for depth in range(self.listed_depth(path))),
            *(("reference", part) for part in parts if part in self._references),
            *(("word", (key,)) for key in path if key in self._words),
        }

    def switches_off(self, path: ValuePath, old: "ChartKeys", values: Json) -> bool:
        """Says whether a switch above this value is newly off by default, and `values` leave it so."""
        switches = ((*path[:depth], key) for depth in range(len(path)) for key in _SWITCHES)
        return any(
            self.default(one) is False and old.default(one) is not False and at(values, one) is ABSENT
            for one in switches
        )

    def new_keys(self, old: "ChartKeys") -> set[ValuePath]:
        return self._keys() - old._keys()

    def _keys(self) -> set[ValuePath]:
        def below(values: Json, prefix: ValuePath) -> Iterator[ValuePath]:
            for key, value in values.items():
                yield (*prefix, key)
                yield from below(as_dict(value), (*prefix, key))

        listed = set(below(self.defaults, ()))
        # A reference in a subchart lacks that chart's key, so it is taken only where it starts at a known one.
        return listed | {path for path in self._references if path[0] in self.defaults}


def _is_read(name: PurePosixPath) -> bool:
    is_template = "templates" in name.parts and name.name != "NOTES.txt"
    return is_template or name.name in ("Chart.yaml", "requirements.yaml", "values.yaml")


def successors(path: ValuePath, new: ChartKeys, new_keys: set[ValuePath]) -> tuple[ValuePath, list[ValuePath]]:
    """Returns the part of `path` that has moved, and the keys that may have taken its place.

    `resources.limits.cpu` may give `resources` and `[manager.resources]`.
    """
    first_unlisted = min(new.listed_depth(path) + 1, len(path))
    for end in range(len(path), first_unlisted - 1, -1):
        scores = {key: _likeness(path[:end], key) for key in new_keys if _can_hold(new.default(key), path[end:])}
        best = max(scores.values(), default=0)
        if best:
            moved, found = path[:end], sorted(key for key in scores if scores[key] == best)
            # If one setting became several, those that lie deeper are as likely.
            if len(found) > 1:
                found = sorted(key for key in scores if scores[key] >= min(best, 2))
            # Where the keys below have all stayed, it is their parent that moved.
            while len(moved) > first_unlisted and all(len(key) > 1 and key[-1] == moved[-1] for key in found):
                moved, found = moved[:-1], [key[:-1] for key in found]
            return moved, found
    return path, []


def _can_hold(default: Any, rest: ValuePath) -> bool:
    return not rest or default is None or default is ABSENT or isinstance(default, dict)


def _likeness(old: ValuePath, new: ValuePath) -> int:
    """It is 0 unless a person would see at once that the two are the same setting."""
    before, after = ([re.sub("[-_]", "", key).lower() for key in path] for path in (old, new))
    # `serviceMonitorEnabled` becomes `serviceMonitor.enabled`.
    if "".join(before) == "".join(after):
        return 4
    if before[-1] == after[-1]:
        # It moved down, or up, and kept all its keys.
        if _is_subsequence(before, after) or (_is_subsequence(after, before) and len(after) > 1):
            return 3 if abs(len(after) - len(before)) == 1 else 2
        # `manager.image.tag` becomes `operator.image.tag`.
        return 1 if len(before) > 1 and (before[-2:] == after[-2:] or after == before[-1:]) else 0
    is_respelt = before[:-1] == after[:-1] and (
        difflib.SequenceMatcher(None, before[-1], after[-1]).ratio() >= _CLOSE_SPELLING
    )
    return 2 if is_respelt else 0


def _is_subsequence(short: list[str], long: list[str]) -> bool:
    remaining = iter(long)
    return all(key in remaining for key in short)
