"""RE2 patterns as automata, so that a text can be found that one pattern matches and another does not.

Only the structure of a pattern is parsed here. Which characters a class or an escape stands for is asked of RE2.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

_MOST_STATES = 20_000
_ATOM = re.compile(
    r"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|\\[pPx]\{[^}]*\}|\\[pP].|\\x..|\\[0-7]{1,3}|\\[^bBQEC]|[^\\()|*+?]",
    re.DOTALL,
)
_GROUP = re.compile(r"\((?:\?(?:P?<\w+>|([isU]*)([:)])))?")
_REPEAT = re.compile(r"(?:([*+?])|\{(\d+)(,(\d*))?\})\??")
_START, _END = frozenset({"^", r"\A"}), frozenset({"$", r"\z"})

# Adds states for a part of the pattern after the given state, and returns the last of them.
_Part = Callable[[int], int]


class UnsupportedError(Exception):
    """The pattern is not valid, is too large, or needs what an automaton here lacks, such as word boundaries."""


@functools.lru_cache(maxsize=4096)
def compiled(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except (re2.error, UnicodeError):
        raise UnsupportedError(pattern) from None


class Automaton:
    """Matches anywhere in a text, as the server does. A state of the search is a set of states."""

    def __init__(self, pattern: str) -> None:
        compiled(pattern)
        self._pattern, self._at, self._flags = pattern, 0, ""
        self._free: list[list[int]] = []
        self._edges: list[list[tuple[str, int]]] = []
        first = self._state()
        self._edges[first].append(("(?s:.)", first))
        try:
            self._final = self._then(self._alternatives()(self._then(first)))
        except RecursionError:
            raise UnsupportedError(pattern) from None
        self._edges[self._final].append(("(?s:.)", self._final))
        self.start = self._closure([first], _START)
        self.accepts_empty = self._final in self._closure([first], _START | _END)
        self.atoms = {atom for edges in self._edges for atom, _ in edges} - _START - _END
        self._steps: dict[tuple[frozenset[int], str], frozenset[int]] = {}

    def step(self, states: frozenset[int], character: str) -> frozenset[int]:
        if (states, character) not in self._steps:
            edges = (edge for state in states for edge in self._edges[state])
            reached = [target for atom, target in edges if atom in self.atoms and stands_for(atom, character)]
            self._steps[states, character] = self._closure(reached, frozenset())
        return self._steps[states, character]

    def accepts(self, states: frozenset[int]) -> bool:
        return self._final in self._closure(states, _END)

    def _closure(self, states: Iterable[int], anchors: frozenset[str]) -> frozenset[int]:
        reached, waiting = set(states), list(states)
        while waiting:
            state = waiting.pop()
            for target in self._free[state] + [target for atom, target in self._edges[state] if atom in anchors]:
                if target not in reached:
                    reached.add(target)
                    waiting.append(target)
        return frozenset(reached)

    def _state(self) -> int:
        if len(self._free) > _MOST_STATES:
            raise UnsupportedError(self._pattern)
        self._free.append([])
        self._edges.append([])
        return len(self._free) - 1

    def _then(self, *sources: int) -> int:
        target = self._state()
        for source in sources:
            self._free[source].append(target)
        return target

    def _alternatives(self) -> _Part:
        branches: list[list[_Part]] = [[]]
        while self._at < len(self._pattern) and self._pattern[self._at] != ")":
            if self._pattern[self._at] == "|":
                self._at += 1
                branches.append([])
            else:
                branches[-1].append(self._repeated(self._single()))

        def build(state: int) -> int:
            ends = [functools.reduce(lambda last, part: part(last), parts, self._then(state)) for parts in branches]
            return self._then(*ends)

        return build

    def _single(self) -> _Part:
        if group := _GROUP.match(self._pattern, self._at):
            self._at, outer = group.end(), self._flags
            self._flags += group[1] or ""
            if group[2] == ")":
                return self._then
            inner = self._alternatives()
            self._at, self._flags = self._at + 1, outer
            return inner
        written = _ATOM.match(self._pattern, self._at)
        if not written:
            raise UnsupportedError(self._pattern)
        self._at = written.end()
        atom = written[0] if written[0] in _START | _END else f"(?{self._flags}:{written[0]})"

        def build(state: int) -> int:
            target = self._state()
            self._edges[state].append((atom, target))
            return target

        return build

    def _repeated(self, part: _Part) -> _Part:
        repeat = _REPEAT.match(self._pattern, self._at)
        if not repeat:
            return part
        self._at = repeat.end()
        least = int(repeat[1] == "+") if repeat[1] else int(repeat[2])
        is_endless = repeat[1] in ("*", "+") or repeat[3] == ","
        most = 1 if repeat[1] == "?" else int(repeat[4] or least)

        def build(state: int) -> int:
            for _ in range(least):
                state = part(self._then(state))
            ends = [self._then(state)]
            if is_endless:
                self._free[part(self._then(ends[0]))].append(ends[0])
            for _ in range(0 if is_endless else most - least):
                ends.append(part(self._then(ends[-1])))
            return self._then(*ends)

        return build


@functools.lru_cache(maxsize=65536)
def stands_for(atom: str, character: str) -> bool:
    return compiled(atom).fullmatch(character) is not None


@functools.lru_cache(maxsize=256)
def automaton(pattern: str) -> Automaton:
    return Automaton(pattern)
