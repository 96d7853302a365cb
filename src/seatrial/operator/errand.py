"""Slow work, such as asking engines, runs beside the passes, so that it never delays a repair."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from types import TracebackType
from typing import Any, TypeVar, cast

from seatrial.operator.errors import RefusedError

Result = TypeVar("Result")
_AFTER_AN_ERROR = 5


class Errand:
    """One piece of work at a time. Its results are only in memory: after a restart the work is done again."""

    def __init__(self, wake: Callable[[], None], turns: asyncio.Semaphore) -> None:
        self._wake, self._turns = wake, turns
        self._key: Hashable = None
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._outcome: Any = None
        self._place: TracebackType | None = None
        self._expires = 0.0

    def result(self, key: Hashable, work: Callable[[], Awaitable[Result]], lasts: float = 3600) -> Result | None:
        """The latest result for `key`, or None until there is one. It raises what the work raised.

        The work is done again once the result is `lasts` seconds old.
        """
        if key != self._key:
            self.cancel()
            self._key = key
        if self._task is None and time.monotonic() >= self._expires:
            self._task = asyncio.create_task(self._run(work, lasts))
        if isinstance(self._outcome, Exception):
            raise self._outcome.with_traceback(self._place)
        return cast(Result | None, self._outcome)

    def cancel(self) -> None:
        for pending in (self._task, self._timer):
            if pending:
                pending.cancel()
        self._key, self._task, self._timer, self._outcome, self._expires = None, None, None, None, 0.0

    async def _run(self, work: Callable[[], Awaitable[Any]], lasts: float) -> None:
        try:
            async with self._turns:
                self._outcome = await work()
        except Exception as error:  # The pass that asks for the result deals with it.
            self._outcome, self._place = error, error.__traceback__
            lasts = lasts if isinstance(error, RefusedError) else min(lasts, _AFTER_AN_ERROR)
        self._task, self._expires = None, time.monotonic() + lasts
        self._timer = asyncio.get_running_loop().call_later(lasts + 0.01, self._wake)
        self._wake()
