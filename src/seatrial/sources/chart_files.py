"""Reads a chart's files before Helm does, since a chart may come from anybody.

Helm follows every link in a chart's folder. It also fetches whatever a schema for the values refers to, by `http://`
or by `file://`, even for `helm template`.
"""

import functools
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from seatrial.model import limits
from seatrial.model.errors import SeatrialError
from seatrial.sources.files import archive_files

# This is Helm's own limit for one archive. Here it also counts the archives inside that one.
_CHART_BYTES = 100 * limits.MIB
_MOST_FILES = 100_000
_DEEPEST_ARCHIVE = 8
SCHEMA = "values.schema.json"
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# Helm has these built in, and fetches any other `$schema`.
is_known_draft = re.compile(r"https?://json-schema\.org/(draft-0[467]/|draft/(2019-09|2020-12)/)?schema#?").fullmatch
_IS_PLAIN_PATTERN = re.compile(r"/?[\w.-]+(/[\w.-]+)*/?", re.ASCII).fullmatch
_BLOCK = 512
# These types of a tar header say something about the next member, or have nothing after them.
_EXTENSIONS, _WITHOUT_CONTENT = (b"x", b"g", b"L"), (b"1", b"2", b"5")
_IS_OCTAL = re.compile(rb" *([0-7]+)[ \0]*").fullmatch
# It changes a member's size, or gives an empty name, which only Go passes over.
_IS_ODD_EXTENSION = re.compile(rb" size=| GNU\.sparse| path=\n|\A\0|\A\Z").search


class UnsafeChartError(SeatrialError):
    """Helm must not be run on this chart."""


@dataclass(frozen=True)
class ChartInspection:
    # These schemas refer to something outside themselves, or cannot be read. Helm must not apply them as they are.
    outside_refs: tuple[str, ...]


def inspect_chart(chart: Path) -> ChartInspection:
    """Raises UnsafeChartError if the folder or archive leads outside itself, or is past a limit."""
    if chart.is_file():
        stat = chart.stat()
        return _inspect_archive(chart.resolve(), stat.st_ino, stat.st_size, stat.st_ctime_ns)
    return _inspect(chart)


@functools.lru_cache(256)
def _inspect_archive(chart: Path, *_identity: int) -> ChartInspection:
    return _inspect(chart)


def _inspect(chart: Path) -> ChartInspection:
    doubtful = (name for name, content in chart_files(chart, SCHEMA) if content is None or refers_outside(content))
    return ChartInspection(tuple(dict.fromkeys(str(name) if name.parts else chart.name for name in doubtful)))


def refers_outside(schema: bytes) -> bool:
    """Says whether Helm might read anything else to apply this schema. In doubt it says yes."""
    outside = []

    # This sees each pair, also where a key is there twice.
    def look_at(pairs: list[tuple[str, Any]]) -> None:
        for key, value in pairs:
            if isinstance(value, str) and key in REFERENCES:
                outside.append(not value.startswith("#"))
            elif isinstance(value, str) and key == "$schema":
                outside.append(not is_known_draft(value))

    try:
        json.loads(schema.decode("utf-8-sig", errors="replace").strip() or "{}", object_pairs_hook=look_at)
    except (ValueError, RecursionError):
        return True
    return any(outside)


def chart_files(chart: Path, containing: str = "") -> Iterator[tuple[PurePosixPath, bytes | None]]:
    """Yields each file whose path has `containing`, as if each archive were a folder.

    An archive that is damaged, or in which Helm might find other files, is yielded itself, with no content.
    """
    return _Reader(chart, containing).files()


class _Reader:
    def __init__(self, chart: Path, containing: str) -> None:
        self._chart, self._root, self._containing = chart, chart.resolve(), containing
        self._bytes_left, self._files_left = _CHART_BYTES, _MOST_FILES
        self._ignored: set[str] = set()

    def files(self) -> Iterator[tuple[PurePosixPath, bytes | None]]:
        try:
            if self._root.is_dir():
                self._read_helmignore()
                yield from self._folder(self._root, PurePosixPath())
            elif self._root.is_file():
                yield from self._archive(PurePosixPath(), self._read(self._root), 0)
            elif self._root.exists():
                raise UnsafeChartError(f"{self._chart} is neither a chart's folder nor its archive")
        except OSError as error:
            raise UnsafeChartError(f"{error.filename} cannot be read: {error.strerror}") from None

    def _read_helmignore(self) -> None:
        """Only plain names count, such as `.git/`. A pattern that we read more widely than Helm would hide a link."""
        file = self._inside(self._root / ".helmignore", PurePosixPath(".helmignore"))
        text = self._read(file).decode(errors="replace") if file.is_file() else ""
        if "!" not in text:
            self._ignored = {line for line in text.replace("\r\n", "\n").split("\n") if _IS_PLAIN_PATTERN(line)}

    def _is_ignored(self, path: Path, name: PurePosixPath) -> bool:
        forms = {name.name, str(name), f"/{name}"}
        if path.is_dir():
            forms |= {f"{form}/" for form in forms}
        return not self._ignored.isdisjoint(forms)

    def _folder(self, folder: Path, prefix: PurePosixPath) -> Iterator[tuple[PurePosixPath, bytes | None]]:
        if len(prefix.parts) > limits.NESTING:
            raise UnsafeChartError(f"{self._chart}: its links form a loop, or its folders are {limits.TOO_DEEP}")
        for entry in sorted(folder.iterdir()):
            name = prefix / entry.name
            self._count_file()
            if self._is_ignored(entry, name):
                continue
            path = self._inside(entry, name)
            if path.is_dir():
                yield from self._folder(path, name)
            elif path.is_file() and _is_subchart(name):
                yield from self._archive(name, self._read(path), 1)
            elif path.is_file() and self._containing in str(name):
                yield name, self._read(path)

    def _inside(self, path: Path, name: PurePosixPath) -> Path:
        real = Path(os.path.realpath(path)) if path.is_symlink() else path
        if not real.is_relative_to(self._root):
            raise UnsafeChartError(
                f"{self._chart / name} is a link that leads out of the chart, and Helm would read what it names. "
                "If you trust the chart, run `helm package` on it and give the archive."
            )
        # Helm opens .helmignore whatever it is, and would wait for ever on a pipe.
        if real.exists() and not (real.is_file() or real.is_dir()):
            raise UnsafeChartError(f"{self._chart / name} is neither a file nor a folder; remove it from the chart")
        return real

    def _archive(self, name: PurePosixPath, packed: bytes, depth: int) -> Iterator[tuple[PurePosixPath, bytes | None]]:
        if depth > _DEEPEST_ARCHIVE:
            raise UnsafeChartError(f"{self._chart}: its subcharts are nested past the limit of {_DEEPEST_ARCHIVE}")
        try:
            unpacked = self._spend(gzip.GzipFile(fileobj=io.BytesIO(packed)).read(self._bytes_left + 1))
            files = 0
            for member, content in archive_files(unpacked, "r:"):
                files += 1
                self._count_file()
                # Helm also takes a backslash as a separator.
                below_top = member.replace("\\", "/").partition("/")[2]
                inner = name / below_top.lstrip("/")
                if _is_subchart(PurePosixPath(below_top)):
                    yield from self._archive(inner, content, depth + 1)
                elif self._containing in str(inner):
                    yield inner, content
            if files != _unambiguous_files(unpacked):
                yield name, None
        except UnsafeChartError:
            raise
        except (OSError, EOFError, zlib.error, SeatrialError):
            yield name, None

    def _read(self, path: Path) -> bytes:
        with path.open("rb") as file:
            return self._spend(file.read(min(path.stat().st_size, self._bytes_left) + 1))

    def _spend(self, content: bytes) -> bytes:
        self._bytes_left -= len(content)
        if self._bytes_left < 0:
            raise UnsafeChartError(f"{self._chart} unpacks to more than the limit of {_CHART_BYTES // limits.MIB} MiB")
        return content

    def _count_file(self) -> None:
        self._files_left -= 1
        if self._files_left < 0:
            raise UnsafeChartError(f"{self._chart} has more than the limit of {_MOST_FILES:,} files")


def _is_subchart(name: PurePosixPath) -> bool:
    return "charts" in name.parts and ".tgz" in str(name) and name.suffix != ".prov"


def _unambiguous_files(tar: bytes) -> int | None:
    """Counts the files of a tar, unless it has a header that Python and Go may read differently.

    Python passes over a member of an unknown type, and stops in silence at a header that it cannot read.
    """
    position, files, is_extended = 0, 0, False
    while any(header := tar[position : position + _BLOCK]):
        kind, written = header[156:157], _IS_OCTAL(header[124:136])
        # The two differ on which formats have a prefix before the name, and on how long that is.
        has_odd_prefix = header[345:346] != b"\0" and (header[257:265] != b"ustar\x0000" or any(header[500:]))
        if not written or has_odd_prefix:
            return None
        start, size = position + _BLOCK, int(written[1], 8)
        if kind in _EXTENSIONS:
            text = tar[start : start + size]
            if is_extended or _IS_ODD_EXTENSION(text) or (kind == b"g" and b" path=" in text):
                return None
        elif kind == b"0":
            files += 1
        elif kind not in _WITHOUT_CONTENT or size:
            return None
        is_extended = kind in _EXTENSIONS and kind != b"g"
        position = start + size + -size % _BLOCK
    return files
