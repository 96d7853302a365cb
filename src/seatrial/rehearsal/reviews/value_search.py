"""Finds the values that had an effect in the old chart and have none in the new one, in few renders.

Leaving out many values at once proves that all of them are idle, but not which of them are in use. So the search tries
the suspects together, and takes the word of the manifests for a value that shows in them.
"""

import asyncio
import functools
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from seatrial.model.diff import Diff, same
from seatrial.model.document import Json, copy
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import ABSENT, FieldPath, at, is_within
from seatrial.model.reading import parse
from seatrial.model.source import ChartValues
from seatrial.rehearsal.reviews.value_keys import ChartKeys, ValuePath, leaves, merged
from seatrial.sources.helm_cli import HelmCommand, HelmError

# This many renders take less than half as long as a server's start, an install, an upgrade and a rollback.
MOST_RENDERS = 24
# Of those, this many may go to values that nothing speaks against.
_SPARE_RENDERS = 6
_SOURCE = re.compile(r"^---\r?\n# Source: (.*)\n", re.MULTILINE)
_WORD = re.compile(r"[\w-]+")
_SHORTEST_DISTINCT = 3
# A rendered document is known by its template and its place there, since its name may be random.
Rendering = dict[tuple[str, int], str]


class Budget:
    def __init__(self, renders: int = MOST_RENDERS) -> None:
        self.left = renders


class Renderer:
    """Renders one chart with one set of values, and with changes to those values."""

    def __init__(self, command: HelmCommand, keys: ChartKeys, values: Json, budget: Budget) -> None:
        self._command, self._keys, self._values, self._budget = command, keys, values, budget
        self._baseline: Rendering | None = None
        self._random: dict[tuple[str, int], list[FieldPath]] | None = None
        self._parsed = functools.cache(_parsed)
        self._is_tried, self._started = False, 0.0

    async def is_usable(self) -> bool:
        """Says whether the chart renders with the values as they are. If it does not, no comparison means anything."""
        if not self._is_tried and self._budget.left > 0:
            self._is_tried = True
            self._baseline, self._started = await self._render(self._values), time.monotonic()
        return self._baseline is not None

    async def without(self, paths: Collection[ValuePath]) -> list[Any] | None:
        """Returns the parts of the manifests that change without these values, or None if that is not known."""
        return await self._effect(_edited(self._values, paths, lambda _: ABSENT))

    async def with_others(self, paths: Collection[ValuePath]) -> list[Any] | None:
        return await self._effect(_edited(self._values, paths, _another))

    async def _effect(self, values: Json) -> list[Any] | None:
        if not await self.is_usable() or self._budget.left <= 0:
            return None
        changed = await self._render(values)
        # The chart renders with them as they are, and fails otherwise. So it reads one of them.
        if changed is None:
            return [None]
        assert self._baseline is not None
        if changed == self._baseline:
            return []
        random = await self._random_fields()
        return [
            part
            for key, path, part in self._differences(changed)
            if not any(is_within(path, masked) for masked in random.get(key, ()))
        ]

    async def _random_fields(self) -> dict[tuple[str, int], list[FieldPath]]:
        """Passwords, certificates and their checksums differ between two renders of the same values."""
        if self._random is None:
            self._random = {}
            if self._keys.reads_clock:
                await asyncio.sleep(self._started + 1 - time.monotonic())
            if self._keys.may_be_random and self._baseline and (again := await self._render(self._values)):
                for key, path, _ in self._differences(again):
                    self._random.setdefault(key, []).append(path)
        return self._random

    async def _render(self, values: Json) -> Rendering | None:
        self._budget.left -= 1
        try:
            output = await replace(self._command, values=ChartValues(installed=orjson.dumps(values))).run_async()
        except HelmError:
            return None
        _, *parts = _SOURCE.split(output.decode(errors="replace"))
        seen: Counter[str] = Counter()
        rendering = {}
        for source, text in zip(parts[::2], parts[1::2], strict=True):
            rendering[source, seen[source]] = text
            seen[source] += 1
        return rendering

    def _differences(self, other: Rendering) -> Iterator[tuple[tuple[str, int], FieldPath, Any]]:
        """Yields each place that differs, with what the baseline has there. Only texts that differ are parsed."""
        assert self._baseline is not None
        for key in self._baseline.keys() | other.keys():
            if self._baseline.get(key) != other.get(key):
                old, new = self._parsed(self._baseline.get(key, "")), self._parsed(other.get(key, ""))
                for path in Diff(old, new).paths:
                    part = at(old, path)
                    yield key, path, {str(path[-1]): None if part is ABSENT else part}


def _parsed(text: str) -> list[Any]:
    try:
        return [document.data for document in parse(text, "a manifest", allow_joined=True) if document.data]
    except SeatrialError:
        return [text]


def _edited(values: Json, paths: Iterable[ValuePath], change: Callable[[Any], Any]) -> Json:
    edited: Json = copy(values)
    for path in paths:
        parent = at(edited, path[:-1])
        parent[path[-1]] = change(parent[path[-1]])
        # A template can ask whether a map is there at all, so an emptied one goes too.
        while path and at(edited, path) in (ABSENT, {}):
            at(edited, path[:-1]).pop(path[-1], None)
            path = path[:-1]
    return edited


def _another(value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1
    if isinstance(value, list):
        return value * 2 or ["other"]
    return ABSENT if value is None else f"{value}x"


class Traces:
    """Counts the places in some manifests where a value may show."""

    def __init__(self, manifests: Any) -> None:
        self._pairs: Counter[tuple[str, str]] = Counter()
        self._words: Counter[str] = Counter()
        self._add("", manifests)

    def _add(self, key: str, data: Any) -> None:
        if isinstance(data, dict):
            # A CRD is large, and holds every common word.
            if data.get("kind") != "CustomResourceDefinition":
                for name, value in data.items():
                    self._add(name, value)
        elif isinstance(data, list):
            for item in data:
                self._add(key, item)
        else:
            self._pairs[key, str(data)] += 1
            self._words.update(_WORD.findall(str(data)))

    def count_under_key(self, key: str, value: Any) -> int:
        return self._pairs[key, str(value)]

    def count(self, key: str, value: Any) -> int:
        """A word shows anywhere. A switch or a small number shows only under its own key."""
        if isinstance(value, dict | list):
            members = value.items() if isinstance(value, dict) else ((key, item) for item in value)
            return max((self.count(*member) for member in members), default=0)
        words = _WORD.findall(str(value))
        if isinstance(value, bool) or value is None or len("".join(words)) < _SHORTEST_DISTINCT:
            return self.count_under_key(key, value)
        return min(self._words[word] for word in words)


@dataclass(frozen=True)
class ChartSide:
    keys: ChartKeys
    # These are the user's values, and what the release's run made of them.
    values: Json = field(repr=False)
    manifests: Sequence[Json] = field(repr=False)
    # It renders the chart, and has no values yet.
    command: HelmCommand
    # The values under these keys belong to subcharts that are not there, as in the record of a live release.
    missing_subcharts: Collection[str] = ()


@dataclass
class SearchResult:
    ignored: list[ValuePath] = field(default_factory=list)
    # The chart's text or the manifests speak against these, and no render settled it.
    undecided: list[ValuePath] = field(default_factory=list)
    # The new chart names these as the old one did, but neither its manifests nor a render show that it reads them.
    untried: list[ValuePath] = field(default_factory=list)


def values_at_risk(old: ChartKeys, new: ChartKeys, old_values: Json, new_values: Json) -> dict[ValuePath, Any]:
    """A value that repeats the old default had no effect, and one that repeats the new default needs none."""
    return {
        path: value
        for path, value in leaves(new_values)
        if at(old_values, path) is not ABSENT and not any(same(value, keys.default(path)) for keys in (old, new))
    }


async def find_ignored_values(old: ChartSide, new: ChartSide, budget: Budget | None = None) -> SearchResult:
    budget, values = budget or Budget(), values_at_risk(old.keys, new.keys, old.values, new.values)
    if old.keys.digest == new.keys.digest or not values:
        return SearchResult()
    before, after = Traces(old.manifests), Traces(new.manifests)
    shown = {path: _showings(before, after, path[-1], value) for path, value in values.items()}
    # The old chart names these in some way that the new one does not.
    dropped = [path for path in values if old.keys.mentions(path) - new.keys.mentions(path)]
    faded = [path for path in values if path not in dropped and shown[path][1] < shown[path][0]]
    faded.sort(key=lambda path: shown[path][1] / shown[path][0])
    unseen = [path for path in values if path not in (*dropped, *faded) and not shown[path][1]]

    in_new = Renderer(new.command, new.keys, new.values, budget)
    # What the user switches off in the same change is off in the old chart too, and so is no loss.
    in_old = Renderer(old.command, old.keys, merged(old.values, new.values), budget)
    result = SearchResult()

    async def settle(paths: list[ValuePath]) -> list[ValuePath]:
        """Returns those that stay undecided."""
        idle, undecided = await _idle_among(paths, in_new.without)
        unrendered = [path for path in idle if path[0] in old.missing_subcharts]
        used, unknown = await _used_among([path for path in idle if path not in unrendered], values, in_old)
        unknown += unrendered
        # Where no render tells, a value was in use if it showed in more places than it does now.
        used += [path for path in unknown if shown[path][0] > shown[path][1]]
        # Leaving a value out also changes nothing if it repeats a default that stands in a template.
        unread, untried = await _idle_among(used, in_new.with_others)
        result.ignored += unread + untried
        return undecided + [path for path in unknown if path not in used]

    # A group is cheap only if all of it is idle, and those that values.yaml has dropped mostly are.
    unlisted = [path for path in dropped if new.keys.listed_depth(path) < old.keys.listed_depth(path)]
    result.undecided += await settle(unlisted)
    undecided = await settle([path for path in dropped if path not in unlisted])
    result.undecided += [path for path in undecided if not shown[path][1] >= shown[path][0] > 0]
    vanished = [path for path in faded if not shown[path][1]]
    result.undecided += await settle(vanished)
    rest = [path for path in values if path not in (*dropped, *vanished)]
    switched_off = [path for path in rest if new.keys.switches_off(path, old.keys, new.values)]
    result.undecided += await settle(switched_off)
    others = [path for path in (*faded, *unseen) if path not in (*vanished, *switched_off)]
    for path in others[:_SPARE_RENDERS]:
        result.untried += await settle([path])
    result.untried += others[_SPARE_RENDERS:]
    return result


def _showings(before: Traces, after: Traces, key: str, value: Any) -> tuple[int, int]:
    """A value's own key is the better sign, since a word can show by chance."""
    if before.count_under_key(key, value):
        return before.count_under_key(key, value), after.count_under_key(key, value)
    return before.count(key, value), after.count(key, value)


async def _idle_among(
    paths: list[ValuePath], effect_of: Callable[[list[ValuePath]], Awaitable[list[Any] | None]]
) -> tuple[list[ValuePath], list[ValuePath]]:
    """Returns those that have no effect, and those of which that is not known. It halves a group that has one."""
    effect = await effect_of(paths) if paths else []
    if effect is None:
        return [], paths
    if not effect:
        return paths, []
    if len(paths) == 1:
        return [], []
    middle = len(paths) // 2
    first, second = await _idle_among(paths[:middle], effect_of), await _idle_among(paths[middle:], effect_of)
    return first[0] + second[0], first[1] + second[1]


async def _used_among(
    paths: list[ValuePath], values: dict[ValuePath, Any], renderer: Renderer
) -> tuple[list[ValuePath], list[ValuePath]]:
    """Returns those that have an effect, and those of which that is not known."""
    effect = await renderer.without(paths) if paths else []
    if effect is None:
        return [], paths
    if len(paths) == 1 or not effect:
        return (paths if effect else []), []
    # A value that shows in what went away, and that no other of these could be taken for, was in use.
    lost, own = Traces(effect), {path: Traces({path[-1]: values[path]}) for path in paths}
    seen = [
        path
        for path in paths
        if lost.count(path[-1], values[path]) >= sum(one.count(path[-1], values[path]) for one in own.values()) > 0
    ]
    rest = [path for path in paths if path not in seen]
    halves = [rest] if seen else [rest[: len(rest) // 2], rest[len(rest) // 2 :]]
    results = [await _used_among(half, values, renderer) for half in halves]
    return seen + [path for used, _ in results for path in used], [path for _, open_ in results for path in open_]
