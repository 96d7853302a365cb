"""Gives the cause of an error of Helm's, without any part of a value.

Which values are secret cannot be told, and a template can make new text of any of them. So a word is shown only if it
is known to be public, or if it is plain prose outside the places where Helm and the API server quote their input.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.reading import parse
from seatrial.model.source import ChartValues
from seatrial.model.text import shorten
from seatrial.sources.chart_files import chart_files

_HIDDEN = "..."
# Shorter values and words are too often also words of the message.
_SHORTEST = 4
_WORD = re.compile(r"[^\W_]+")
_PROSE = re.compile(r"[a-z]{1,20}|(?:[A-Z][a-z]{1,20})+|[A-Z]{1,6}")
_POSITION = re.compile(r"(?<=yaml|\.yml|\.tpl|\.txt)(?::\d+)+")
_PIECE = re.compile(
    r"""(?P<quoted>"(?:\\.|[^"\\])*(?:"|$) | (?<!\w)'(?:\\.|[^\\])*?(?:'(?=[\s,:.)\]]|$)|$))
      | (?P<structure>(?:map\[|&?[\w.\[\]]*\{(?!\})).*[\]}])
      | [^\s"'{]+(?:'[a-z]+)? | \S""",
    re.VERBOSE,
)
# What follows these is written by the chart, or is a value as it stands.
_BEFORE_INPUT = re.compile(r"execution error (?:at|in) \([^)]*\):|can't iterate over|error calling fail:")
_SET_ADVICE = "write each as KEY=VALUE, and put a backslash before a comma in a value"


def helm_cause(
    stderr: str, chart: Path | None, values: ChartValues, public: Iterable[str] = (), rendered: Any = None
) -> str:
    """`public` is further text that may be shown, such as the release's name. `rendered` holds manifests, if known."""
    if "failed parsing --set" in stderr:
        return f"a --set value cannot be read; {_SET_ADVICE}"
    vocabulary = _Vocabulary()
    vocabulary.add_public(*public, str(chart or ""), *values.files)
    vocabulary.add_data(rendered)
    if chart:
        vocabulary.add_chart(chart)
    vocabulary.add_values(values)
    # Warnings come first, and the advice to pass --debug is of no use here.
    error = stderr[max(stderr.find("Error: "), 0) :].removeprefix("Error: ").partition("Use --debug flag")[0]
    error = vocabulary.without_values(error)
    before = _BEFORE_INPUT.search(error)
    start = before.end() if before else len(error)
    lines = [vocabulary.redact(line, allows_prose=True) for line in error[:start].splitlines()]
    lines += [vocabulary.redact(line, allows_prose=False) for line in error[start:].splitlines()]
    return shorten(re.sub(r"\.\.\.(?: \.\.\.)+", _HIDDEN, " ".join(" ".join(lines).split())), 1000)


class _Vocabulary:
    def __init__(self) -> None:
        self._public: set[str] = set()
        self._public_texts: list[str] = []
        self._values: set[str] = set()
        self._private: set[str] = set()

    def add_public(self, *texts: str) -> None:
        self._public_texts += texts
        self._public |= {_stem(word) for text in texts for word in _WORD.findall(text)}

    def add_private(self, text: str) -> None:
        self._private |= {word for word in _WORD.findall(text) if len(word) >= _SHORTEST}
        if len(text.strip()) >= _SHORTEST:
            self._values |= {text.strip(), json.dumps(text, ensure_ascii=False)[1:-1]}

    def add_data(self, data: Any) -> None:
        """Keys are public, and all that they hold is not."""
        if isinstance(data, dict):
            self._public |= {_stem(word) for key in data for word in _WORD.findall(str(key))}
            self.add_data(list(data.values()))
        elif isinstance(data, list):
            for item in data:
                self.add_data(item)
        elif data is not None and not isinstance(data, bool):
            self.add_private(str(data))

    def add_yaml(self, content: bytes) -> None:
        text = content.decode(errors="replace")
        try:
            self.add_data([document.data for document in parse(text, "values")])
        except InputError:
            self.add_private(text)

    def add_values(self, values: ChartValues) -> None:
        self.add_yaml(values.installed)
        for file in values.files:
            with contextlib.suppress(OSError):
                self.add_yaml(Path(file).read_bytes())
        for assignment in (*values.assignments, *values.text_assignments):
            key, _, rest = assignment.partition("=")
            self.add_public(key)
            # What looks like a further key may be the end of a value with a comma.
            self.add_private(rest)
            for part in re.split(r"(?<!\\),", rest):
                self.add_private(part.replace("\\,", ",").split("=", 1)[-1])

    def add_chart(self, chart: Path) -> None:
        for name, content in _files_of(chart):
            self.add_public(str(name))
            if name.name == "values.yaml":
                self.add_yaml(content)
            elif name.name in ("Chart.yaml", "values.schema.json") or {"templates", "crds"} & set(name.parts):
                self.add_public(content.decode(errors="replace"))

    def without_values(self, text: str) -> str:
        for value in sorted((one for one in self._values if one in text), key=len, reverse=True):
            whole = re.compile(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])")
            if not any(whole.search(public) for public in self._public_texts):
                text = whole.sub(_HIDDEN, text)
        return text

    def redact(self, line: str, allows_prose: bool) -> str:
        def show(piece: re.Match[str]) -> str:
            if piece["structure"]:
                return _HIDDEN
            may_be_prose = allows_prose and not piece["quoted"]
            is_line_number = piece[0].rstrip(":").isdecimal() and line[: piece.start()].endswith("line ")
            words = [] if is_line_number else _WORD.findall(_POSITION.sub("", piece[0]))
            if all(_stem(word) in self._public or (may_be_prose and self._is_prose(word)) for word in words):
                return piece[0]
            return f"{piece[0][0]}{_HIDDEN}{piece[0][0]}" if piece["quoted"] else _HIDDEN

        return _PIECE.sub(show, line)

    def _is_prose(self, word: str) -> bool:
        return bool(_PROSE.fullmatch(word)) and word not in self._private


def _stem(word: str) -> str:
    """A chart has a Deployment, and the server speaks of deployments."""
    return word.lower().removesuffix("s")


def _files_of(chart: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    """A file that cannot be read only leaves more of the message hidden."""
    with contextlib.suppress(SeatrialError):
        for name, content in chart_files(chart):
            yield name, content or b""
