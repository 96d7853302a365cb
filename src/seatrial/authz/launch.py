"""Starts an engine's program on this machine, confined, for `authz check`.

Each engine has a module `<engine>_check` that is a `LocalEngine`.
"""

import asyncio
import importlib
import os
import re
import shutil
import subprocess
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from seatrial.authz.coverage import RunningPolicy
from seatrial.authz.decisions import DecisionRequest, RequestEntry
from seatrial.authz.engine import engine_named
from seatrial.authz.http import CallError, JsonClient
from seatrial.authz.policy_source import PolicySource
from seatrial.authz.request_files import RequestFile
from seatrial.kube.waiting import wait_until
from seatrial.model import limits
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.progress import Progress
from seatrial.model.text import join_names, shorten
from seatrial.programs import conda, landlock, untrusted
from seatrial.programs.group import ProcessGroup

Result = TypeVar("Result")

POLICY = "policy"
# For one call. The machine may be a busy CI runner.
TIMEOUT = 60
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/nix/store")
_SYSTEM_FILES = ("/etc/ld.so.cache", "/usr/share/zoneinfo")


@dataclass(frozen=True)
class StartedEngines:
    baseline: RunningPolicy
    candidate: RunningPolicy
    entries: Iterable[RequestEntry]
    # What showed before any request was compared, such as a test that fails.
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    # It gets the findings of the comparison, once every entry has been read, and returns those to report.
    review: Callable[[list[Finding]], list[Finding]] = list
    # It gets the requests, with those whose decisions differ first, and reports the changed data that none reaches.
    unreached_data: Callable[[Sequence[DecisionRequest]], Awaitable[list[Finding]]] | None = None


class LocalEngine(Protocol):
    PROGRAM: str
    # Its package on conda-forge, if there is one, and else a sentence on how to get the program.
    PACKAGE: str | None
    INSTALL: str
    VERSION_ARGUMENTS: Sequence[str]

    def is_input(self, path: str) -> bool:
        """Tells whether a file of a source is part of the policy or of its tests."""

    def start(
        self, baseline: "EngineLaunch", candidate: "EngineLaunch", requests: Sequence[RequestFile]
    ) -> AbstractAsyncContextManager[StartedEngines]:
        """Raises InputError for a policy that does not compile. The entries are `requests` and both sides' tests."""


def local_engine(name: str) -> LocalEngine:
    engine_named(name)
    return cast(LocalEngine, importlib.import_module(f"seatrial.authz.{name}_check"))


async def find_program(engine: LocalEngine, path: Path | None, version: str | None, progress: Progress) -> Path:
    """A version is looked for as `opa-1.9.0` on PATH, and then on conda-forge."""
    name = f"{engine.PROGRAM}-{version}" if version else engine.PROGRAM
    if found := shutil.which(path.absolute() if path else name):
        return Path(found).resolve()
    if path:
        raise SeatrialError(f"{path}: no such program")
    if not engine.PACKAGE:
        raise SeatrialError(f"{name} is not on PATH. {engine.INSTALL}")
    if version and (folder := conda.cached_versions(engine.PACKAGE).get(version.removeprefix("v"))):
        return folder / engine.PROGRAM
    published = await conda.published_versions(engine.PACKAGE)
    # Not whichever the cache has: that may be the old version that the other side asked for.
    version = version.removeprefix("v") if version else list(published)[-1]
    if version not in published:
        newest = join_names(reversed(published), 8)
        raise SeatrialError(f"{name} is not on PATH, and conda-forge has only {newest}; put it on PATH by that name")
    return await conda.install(published[version], [engine.PROGRAM], progress) / engine.PROGRAM


def changed_files(baseline: PolicySource, candidate: PolicySource, is_wanted: Callable[[str], object]) -> list[str]:
    paths = sorted(filter(is_wanted, baseline.files.keys() | candidate.files.keys()))
    return [path for path in paths if baseline.files.get(path) != candidate.files.get(path)]


async def together(*work: Coroutine[Any, Any, Result]) -> list[Result]:
    """If several fail, the error is that of the last. It is the candidate's, whose files the user can edit."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in reversed(results):
        if isinstance(result, BaseException):
            raise result
    return cast(list[Result], results)


async def answers_at(client: JsonClient, path: str) -> bool:
    try:
        await client.call("GET", path)
    except CallError as error:
        return error.status in (200, 401)
    return True


class EngineExitedError(SeatrialError):
    def __init__(self, launch: "EngineLaunch", log: str) -> None:
        lines = log.strip().splitlines() or ["it printed nothing"]
        # A wrong flag is named before the whole usage, which is indented.
        errors = (line for line in lines if re.match(r"(?!\s).*(error|fatal)", line, re.IGNORECASE))
        last = shorten(next(errors, lines[-1]), 600)
        if landlock.__file__ in log:
            last = f"it cannot run confined ({lines[-1]}); give the engine's own binary, and no script or launcher"
        super().__init__(f"{launch.program} failed with the policy {launch.source.name}: {last}")
        self.log = log


class EngineLaunch:
    """One side of a check. What it starts can read its own folder, and nothing of the user's."""

    def __init__(
        self,
        source: PolicySource,
        program: Path,
        flags: Sequence[str],
        uses_tests: bool,
        folder: Path,
        group: ProcessGroup,
    ) -> None:
        self.source, self.program, self.flags, self.uses_tests = source, program, flags, uses_tests
        self.folder, self._group = folder, group
        self._logs: dict[subprocess.Popen[bytes], Path] = {}
        self.write(POLICY, source.files)

    def write(self, name: str, files: Mapping[str, bytes]) -> None:
        (self.folder / name).mkdir(parents=True)
        for path, content in files.items():
            (self.folder / name / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name / path).write_bytes(content)

    def start(
        self, arguments: Sequence[str], sockets: untrusted.Sockets, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        home = str(self.folder)
        access = untrusted.Access(_SYSTEM_FILES, [str(self.program), *_LIBRARIES], [home], sockets)
        log = self.folder / f"{len(self._logs)}.log"
        process = self._group.start(
            untrusted.confined([str(self.program), *arguments], access),
            cwd=self.folder,
            log=log,
            out=log.with_suffix(".out"),
            # Without GOMAXPROCS, SpiceDB insists on reading /proc.
            env={"HOME": home, "TMPDIR": home, "GOMAXPROCS": str(os.cpu_count() or 1), **(env or {})},
        )
        self._logs[process] = log
        return process

    async def wait(self, process: subprocess.Popen[bytes], is_up: Callable[[], Awaitable[bool]]) -> None:
        async def probe() -> bool:
            if process.poll() is not None:
                raise self.failure(process)
            return await is_up()

        await wait_until(probe, f"{self.program.name} to start", untrusted.SECONDS, 0.05)

    async def run(self, arguments: Sequence[str], env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
        """Runs the program to its end, with no sockets at all."""
        process = self.start(arguments, "none", env)

        async def has_ended() -> bool:
            if self._logs[process].with_suffix(".out").stat().st_size > limits.FILE_BYTES:
                raise SeatrialError(f"{self.program.name} {arguments[0]} printed more than the limit")
            return process.poll() is not None

        await wait_until(has_ended, f"{self.program.name} {arguments[0]} to end", untrusted.SECONDS, 0.05)
        return process

    def output(self, process: subprocess.Popen[bytes]) -> str:
        return self._logs[process].with_suffix(".out").read_text(errors="replace")

    def failure(self, process: subprocess.Popen[bytes]) -> EngineExitedError:
        return EngineExitedError(self, self.output(process) + self._logs[process].read_text(errors="replace"))

    async def version(self, arguments: Sequence[str]) -> str:
        """Returns an empty string for a build that does not say."""
        process = await self.run(arguments)
        found = re.search(r"(?<![\w.])v?(\d+\.\d+\.\d+[\w.+-]*)", self.failure(process).log)
        return found[1] if found and not process.returncode else ""
