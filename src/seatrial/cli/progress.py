"""Draws progress on stderr: a live bar on a terminal, and a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from seatrial.model.progress import Progress
from seatrial.output.escaping import terminal

if TYPE_CHECKING:
    from asyncio import Lock

_LOG_INTERVAL = 10
# A log that has been silent for this many seconds names the stage that begins.
_LONGEST_SILENCE = 30


@contextlib.contextmanager
def drawn_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _Log()
        return
    bar = _Bar()
    try:
        yield bar
    finally:
        bar.stop()


async def answer(progress: Progress, question: str) -> bool:
    """It must not block, since a Lease is renewed meanwhile. A thread would outlive Ctrl-C."""
    import asyncio

    assert isinstance(progress, _Log)
    # The clusters of a fleet may each have a question at the same time.
    progress.asking = progress.asking or asyncio.Lock()
    async with progress.asking:
        if isinstance(progress, _Bar):
            progress.stop()
        click.echo(f"{terminal(question)} [y/N]: ", err=True, nl=False)
        loop, typed = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(sys.stdin, typed.set)
        try:
            await typed.wait()
        finally:
            loop.remove_reader(sys.stdin)
        return sys.stdin.readline().strip().lower() in ("y", "yes")


class _Log(Progress):
    def __init__(self) -> None:
        self.asking: Lock | None = None
        self._logged, self._spoke = 0.0, time.monotonic()
        self._begin("", None, "objects")

    def stage(self, title: str, total: int | None = None, unit: str = "objects") -> None:
        self._begin(title, total, unit)
        if unit == "bytes" or time.monotonic() - self._spoke > _LONGEST_SILENCE:
            self.note(title)

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if time.monotonic() - self._logged > _LOG_INTERVAL:
            self._logged = time.monotonic()
            self.note(f"{self._title}: {self._figures()}")

    def note(self, text: str) -> None:
        self._spoke = time.monotonic()
        click.echo(terminal(text), err=True)

    def _begin(self, title: str, total: int | None, unit: str) -> None:
        self._title, self._total, self._unit, self._done = title, total, unit, 0
        self._started = self._logged = time.monotonic()

    def _figures(self) -> str:
        if not self._done:
            return ""
        scale, unit = (10**6, "MB") if self._unit == "bytes" else (1, self._unit)
        rate = self._done / max(time.monotonic() - self._started, 1e-3)
        if not self._total:
            return f"{self._done // scale:,} {unit}, {rate / scale:,.0f}/s"
        share = f"{self._done // scale:,} of {self._total // scale:,} {unit}"
        if self._done < self._total / 20:  # So far the rate is mostly start-up time.
            return share
        return f"{share}, {rate / scale:,.0f}/s, {max(self._total - self._done, 0) / rate:.0f} s left"


class _Bar(_Log):
    def __init__(self) -> None:
        super().__init__()
        self._display: contextlib.ExitStack | None = None

    def stage(self, title: str, total: int | None = None, unit: str = "objects") -> None:
        from rich.console import Console
        from rich.progress import BarColumn, SpinnerColumn, TextColumn
        from rich.progress import Progress as Display

        self.stop()
        self._begin(title, total, unit)
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            *([BarColumn()] if total else []),
            TextColumn("{task.fields[figures]}", markup=False),
        )
        self._display = contextlib.ExitStack()
        display = Display(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._bar = self._display.enter_context(display)
        self._task = self._bar.add_task(terminal(title), total=total, figures="")

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._display:
            self._bar.update(self._task, completed=self._done, figures=self._figures())

    def note(self, text: str) -> None:
        if self._display:
            self._bar.console.print(terminal(text), markup=False, highlight=False, emoji=False)
        else:
            super().note(text)

    def stop(self) -> None:
        if self._display:
            self._display.close()
            self._display = None
