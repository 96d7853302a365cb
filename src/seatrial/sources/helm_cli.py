"""Runs the user's Helm. Every call goes through here, since a chart is untrusted and its values are secret."""

import asyncio
import contextlib
import functools
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.model import limits
from seatrial.model.addresses import without_credentials
from seatrial.model.errors import SeatrialError
from seatrial.model.source import ChartValues
from seatrial.programs.group import ProcessGroup
from seatrial.programs.scratch import private_folder, unnamed_file
from seatrial.sources.chart_files import inspect_chart
from seatrial.sources.chart_schemas import incomplete_schemas, write_schema_chart
from seatrial.sources.helm_errors import helm_cause

if TYPE_CHECKING:
    from seatrial.kube.target import Target

# The largest public charts take 2 s of CPU to render and 15 s to install, in 200 MiB.
RENDER_CPU_SECONDS, INSTALL_CPU_SECONDS = 30, 180
MEMORY_BYTES = 1024 * limits.MIB
_VERBS_WITH_SCHEMA = ("template", "install", "upgrade")
_SKIP_SCHEMAS = "--skip-schema-validation"
_OF_SCHEMA = "specifications of the schema"
_REFUSES_VALUES = re.compile(rf"{_OF_SCHEMA}.*\n[^\n]*:\n- ", re.DOTALL).search
# These would send Helm to another cluster or to other records, or make it print values.
_UNWANTED_VARIABLES = ("HELM_KUBE", "HELM_DRIVER", "HELM_DEBUG")
_OUT_OF_MEMORY = ("fatal error: runtime: out of memory", "fatal error: out of memory", "cannot allocate memory")
_STACK_OVERFLOW = "fatal error: stack overflow"
_POLL_SECONDS = 0.02


class HelmError(SeatrialError):
    """Helm ran, and failed. `stderr` can quote any value, so it is only for parsing. `cause` can be shown."""

    def __init__(self, verb: str, stderr: str, cause: str) -> None:
        super().__init__(f"`helm {verb}` failed: {cause}")
        self.stderr, self.cause = stderr, cause


class HelmLimitError(SeatrialError):
    """Helm was stopped, so nothing is known about what it would have done."""


@dataclass(frozen=True)
class HelmCommand:
    """It runs as `helm VERB FLAGS VALUES -- ARGUMENTS CHART`, and never outlives Seatrial."""

    # It may be two words, such as `show chart`.
    verb: str
    flags: Sequence[str] = ()
    arguments: Sequence[str] = ()
    # This is a folder or an archive on disk.
    chart: Path | None = None
    values: ChartValues = field(default_factory=ChartValues, repr=False)
    # Without one, Helm gets no kubeconfig, since it would take a namespace from whichever context is current.
    target: "Target | None" = None
    # This is in seconds on the clock. None leaves the waiting to Helm's own --timeout.
    timeout: float | None = 600
    # An error may show this text, beside the flags, the arguments and the chart's own words.
    public: Sequence[str] = ()
    # An error must not quote this data, beside the values.
    private: Any = field(default=None, repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    stdin: bytes = field(default=b"", repr=False)

    def run(self) -> bytes:
        """Returns what Helm prints. Raises HelmError, HelmLimitError or UnsafeChartError."""
        self._check_values()
        with self._start(self.target.kubeconfig() if self.target else b"") as running:
            while not running.has_ended():
                time.sleep(_POLL_SECONDS)
            return running.output()

    async def run_async(self) -> bytes:
        """It is as `run`. Cancelling it kills Helm."""
        await asyncio.to_thread(self._check_values)
        with self._start(await asyncio.to_thread(self.target.kubeconfig) if self.target else b"") as running:
            while not running.has_ended():
                await asyncio.sleep(_POLL_SECONDS)
            return running.output()

    def cause_of(self, stderr: str) -> str:
        """With no chart, no values and no release, Helm has nothing secret to quote but a login."""
        if self.chart or self.target:
            public = [*self.public, *self.flags, *self.arguments, self.target.server if self.target else ""]
            stderr = helm_cause(stderr, self.chart, self.values, public, self.private)
        return without_credentials(stderr.strip()) or "it gave no cause"

    @property
    def cpu_seconds(self) -> int:
        return RENDER_CPU_SECONDS if self.chart and not self.target else INSTALL_CPU_SECONDS

    @property
    def _would_fetch_schemas(self) -> bool:
        has_outside_refs = bool(self.chart and inspect_chart(self.chart).outside_refs)
        return has_outside_refs and self.verb in _VERBS_WITH_SCHEMA and _SKIP_SCHEMAS not in self.flags

    def _check_values(self) -> None:
        """Helm applies all of a chart's schemas or none. So where it may apply none, a copy gets what can be kept."""
        if not (self.chart and self._would_fetch_schemas):
            return
        with private_folder() as scratch:
            (copy := scratch / "chart").mkdir()
            write_schema_chart(self.chart, copy)
            try:
                HelmCommand("template", chart=copy, values=self.values).run()
            except HelmError as error:
                # Any other fault comes from what was left out, or is one that the chart itself will show.
                is_of_whole = _OF_SCHEMA in error.stderr and not incomplete_schemas(self.chart)
                if is_of_whole or _REFUSES_VALUES(error.stderr):
                    raise HelmError(self.verb, error.stderr, self.cause_of(error.stderr)) from None

    @contextlib.contextmanager
    def _start(self, kubeconfig: bytes) -> Iterator["_Running"]:
        flags, arguments = list(self.flags), list(self.arguments)
        if self.chart:
            if self._would_fetch_schemas:
                flags.append(_SKIP_SCHEMAS)
            # Helm would look up a relative path that does not exist in its repositories.
            arguments.append(str(self.chart.absolute()))
        env = {key: value for key, value in os.environ.items() if not key.startswith(_UNWANTED_VARIABLES)}
        with (
            unnamed_file(kubeconfig) as config,
            _value_flags(self.values) as values,
            unnamed_file(self.stdin) as stdin,
            unnamed_file() as out,
            unnamed_file() as log,
            ProcessGroup() as group,
        ):
            env |= {**self.env, "KUBECONFIG": os.devnull}
            if self.target:
                flags.append(f"--kubeconfig={config}")
            command = [helm_program(), *self.verb.split(), *flags, *values, "--", *arguments]
            process = group.start(command, cwd=Path.cwd(), log=log, env=env, out=out, stdin=stdin)
            yield _Running(self, process, out, log)


class _Running:
    def __init__(self, command: HelmCommand, process: subprocess.Popen[bytes], out: Path, log: Path) -> None:
        self._command, self._process, self._out, self._log = command, process, out, log
        self._started = time.monotonic()
        self._limit(resource.RLIMIT_CPU, command.cpu_seconds)
        # The index of a large repository needs more, and no template runs while a chart is fetched.
        if command.chart:
            self._limit(resource.RLIMIT_DATA, MEMORY_BYTES)

    def _limit(self, kind: int, most: int) -> None:
        if sys.platform == "linux":
            # Helm may have ended already, or the user's own limit may be lower.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                resource.prlimit(self._process.pid, kind, (most, most))

    def has_ended(self) -> bool:
        has_ended, timeout = self._process.poll() is not None, self._command.timeout
        if max(self._out.stat().st_size, self._log.stat().st_size) > limits.FILE_BYTES:
            raise self._past(f"{limits.FILE_BYTES // limits.MIB} MiB of output")
        # The kernel's limit lets one allocation of any size through, since Go has reserved the addresses before.
        if not has_ended and self._command.chart and self._resident_bytes() > MEMORY_BYTES:
            raise self._past(f"{MEMORY_BYTES // limits.MIB} MiB of memory")
        if not has_ended and timeout and time.monotonic() - self._started > timeout:
            raise self._past(f"{timeout:.0f} s")
        return has_ended

    def _resident_bytes(self) -> int:
        if sys.platform != "linux":
            return 0
        return int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]) * resource.getpagesize()

    def output(self) -> bytes:
        if self._process.returncode == 0:
            return self._out.read_bytes()
        stderr = self._log.read_text(errors="replace")
        if self._process.returncode == -signal.SIGKILL:
            raise self._past(f"{self._command.cpu_seconds} s of CPU, or the system killed it")
        # Helm itself fails with 1, so a chart cannot pass its own text off as Go's.
        if self._process.returncode != 1 and any(text in stderr for text in (*_OUT_OF_MEMORY, _STACK_OVERFLOW)):
            raise self._past(f"{MEMORY_BYTES // limits.MIB} MiB of memory")
        raise HelmError(self._command.verb, stderr, self._command.cause_of(stderr))

    def _past(self, limit: str) -> HelmLimitError:
        advice = "; look for a loop without end in the chart's templates" if self._command.chart else ""
        return HelmLimitError(f"`helm {self._command.verb}` was stopped at the limit of {limit}{advice}")


@contextlib.contextmanager
def _value_flags(values: ChartValues) -> Iterator[list[str]]:
    flags = [f"--values={file}" for file in values.files]
    flags += [f"--set={assignment}" for assignment in values.assignments]
    flags += [f"--set-string={assignment}" for assignment in values.text_assignments]
    if values.installed:
        with unnamed_file(values.installed) as file:
            yield [f"--values={file}", *flags]
    else:
        yield flags


def helm_program() -> str:
    if program := shutil.which("helm"):
        return program
    raise SeatrialError("helm is not on PATH; install it")


def helm_version() -> str:
    """Returns a version such as "3.19.0"."""
    return _version_of(helm_program())


@functools.cache
def _version_of(_program: str) -> str:
    printed = HelmCommand("version", ["--template={{.Version}}"]).run()
    return printed.decode(errors="replace").strip().removeprefix("v").partition("+")[0]
