"""Files of requests, from a disk or from memory. JSON Lines are streamed, so a log can be of any length."""

import contextlib
import gzip
import io
import json
import posixpath
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from seatrial.authz.decisions import is_too_deep, parse_json
from seatrial.authz.links import may_read, refuse_tracked_link
from seatrial.model import limits
from seatrial.model.document import Origin
from seatrial.model.errors import InputError, LimitError, SeatrialError
from seatrial.model.paths import FieldPath
from seatrial.model.reading import TOO_LARGE, parse

# What lies beside tests in a folder of policies.
_OTHER_FILE = re.compile(
    r"(^|/)(\.[^/]|testdata/|_schemas[/.]|(data|principals|resources|aux_?data)\.(json|ya?ml)$)"
    r"|(\.md|\.zed|(?<!_test)\.rego)$",
    re.IGNORECASE,
).search
# A comment, and the one line of an engine's log that is not JSON: the notice of a deprecated flag.
_NO_RECORD = ("#", "Flag --")
_LINE_SUFFIXES = (".jsonl", ".ndjson", ".log")


class RequestRecord(NamedTuple):
    """One line of JSON Lines, one document, or one item of a list."""

    data: Any
    file: str
    line: int | None
    origin: Origin | None = None
    within: FieldPath = ()

    def line_of(self, *path: str | int) -> int | None:
        return self.origin.locate(self.within + path).line if self.origin else self.line

    def error(self, cause: str, *path: str | int) -> InputError:
        return InputError(self.file, self.line_of(*path), cause)


@dataclass(frozen=True)
class RequestFile:
    name: str
    open: Callable[[], IO[bytes]]
    # Finds a file by its path from this one's folder.
    sibling: Callable[[str], "RequestFile | None"]
    may_hold_requests: bool = True

    def text(self) -> str:
        with self._reading() as stream:
            return self._rest(stream)

    def records(self) -> Iterator[RequestRecord]:
        with self._reading() as stream:
            skipped, is_lines = 0, False
            for number, line in enumerate(iter(partial(stream.readline, limits.DOCUMENT_CHARACTERS + 1), ""), 1):
                content = line.strip()
                if not content or content.startswith(_NO_RECORD):
                    skipped += 1
                    continue
                is_lines = is_lines or self._starts_lines(content)
                if not is_lines:
                    yield from self._documents("\n" * skipped + line + self._rest(stream))
                    return
                if len(line) > limits.DOCUMENT_CHARACTERS:
                    raise LimitError(self.name, number, limits.TOO_LONG)
                yield RequestRecord(self._decoded(content, number), self.name, number)

    def _starts_lines(self, first: str) -> bool:
        if first[0] == "[" or first == "{":
            return False
        if self.name.removesuffix(".gz").endswith(_LINE_SUFFIXES):
            return True
        with contextlib.suppress(ValueError, RecursionError):
            return isinstance(parse_json(first.encode()), dict | str)
        return False

    def _decoded(self, line: str, number: int) -> Any:
        content = line.encode()
        try:
            data = parse_json(content)
        except RecursionError:
            raise LimitError(self.name, number, limits.TOO_DEEP) from None
        except json.JSONDecodeError as error:
            raise InputError(self.name, number, f"not one JSON value: {error.msg} at column {error.colno}") from None
        if len(line) > 2 * limits.NESTING and is_too_deep(data, content):
            raise LimitError(self.name, number, limits.TOO_DEEP)
        return data

    def _documents(self, text: str) -> Iterator[RequestRecord]:
        for document in parse(text, self.name):
            data, origin = document.data, document.origin
            if isinstance(data, list):
                for index, item in enumerate(data):
                    yield RequestRecord(item, self.name, origin.locate((index,)).line, origin, (index,))
            elif data is not None:
                yield RequestRecord(data, self.name, origin.start.line, origin)

    def _rest(self, stream: IO[str]) -> str:
        text = stream.read(limits.FILE_BYTES + 1)
        if len(text) > limits.FILE_BYTES:
            raise LimitError(self.name, None, TOO_LARGE)
        return text

    @contextlib.contextmanager
    def _reading(self) -> Iterator[IO[str]]:
        try:
            with self.open() as raw:
                content: Any = io.BufferedReader(raw)
                if content.peek(2).startswith(b"\x1f\x8b"):
                    content = gzip.GzipFile(fileobj=content)
                yield io.TextIOWrapper(content, json.detect_encoding(content.peek(4)[:4]))
        except UnicodeError:
            raise InputError(self.name, None, "not UTF-8 or UTF-16 text; save it as UTF-8") from None
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(self.name, None, f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def on_disk(paths: Sequence[str], policies: Sequence[Path] = ()) -> list[RequestFile]:
    """Each path is a file, a folder or `-`. A link or a `..` may lead into the folder of any, or into `policies`."""
    files = []
    named = [Path(text) for text in paths if text != "-"]
    folders = [
        *policies,
        *(path if path.is_dir() else path.parent for path in named if path.exists()),
    ]
    for text in paths:
        path = Path(text)
        refuse_tracked_link(path)
        if text == "-":
            files.append(RequestFile("<stdin>", lambda: sys.stdin.buffer, lambda _: None))
        elif path.is_dir():
            found = sorted(file for file in path.rglob("*") if file.is_file())
            files += [_on_disk(file, folders, not _OTHER_FILE(file.relative_to(path).as_posix())) for file in found]
        elif path.exists():
            files.append(replace(_on_disk(path, folders, True), open=partial(_open, path)))
        else:
            raise SeatrialError(f"{text}: no such file or folder")
    return files


def _on_disk(path: Path, folders: Sequence[Path], may_hold_requests: bool) -> RequestFile:
    def sibling(relative: str) -> RequestFile | None:
        return _on_disk(path.parent / relative, folders, False) if (path.parent / relative).is_file() else None

    def opened() -> IO[bytes]:
        if not may_read(path, folders):
            cause = "leads out of the folder of requests, to what git does not track here; copy the file into it"
            raise InputError(str(path), None, cause)
        return _open(path)

    return RequestFile(str(path), opened, sibling, may_hold_requests)


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def in_memory(contents: Mapping[str, bytes]) -> list[RequestFile]:
    def file(name: str) -> RequestFile:
        def sibling(relative: str) -> RequestFile | None:
            other = posixpath.normpath(posixpath.join(posixpath.dirname(name), relative))
            return file(other) if other in contents else None

        return RequestFile(name, partial(io.BytesIO, contents[name]), sibling, not _OTHER_FILE(name))

    return [file(name) for name in sorted(contents)]
