"""The node's pending writes. As in a controller, work with one key is done once, and never twice at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable

from seatrial.kube.response import ApiError
from seatrial.model.errors import SeatrialError

WORKERS = 8
_QUICK_ATTEMPTS, _QUICK_PAUSE, _LONGEST_PAUSE = 4, 0.05, 30

Work = Callable[[], Awaitable[None]]

_log = logging.getLogger(__name__)


class WorkQueue:
    def __init__(self) -> None:
        self._pending: dict[Hashable, Work] = {}
        self._active: set[Hashable] = set()
        self._failed: dict[Hashable, tuple[Work, asyncio.TimerHandle]] = {}
        self._failures: dict[Hashable, int] = {}
        self._added = asyncio.Event()

    @property
    def is_idle(self) -> bool:
        """Work that keeps failing, such as a write that a webhook refuses, does not count."""
        is_retrying = any(self._failures[key] < _QUICK_ATTEMPTS for key in self._failed)
        return not (self._pending or self._active or is_retrying)

    def add(self, key: Hashable, work: Work) -> None:
        if failed := self._failed.pop(key, None):
            failed[1].cancel()
        self._pending[key] = work
        self._added.set()

    def retry_now(self) -> None:
        for key, (work, _) in list(self._failed.items()):
            self.add(key, work)

    async def run_worker(self) -> None:
        while True:
            key = next((key for key in self._pending if key not in self._active), None)
            if key is None:
                self._added.clear()
                await self._added.wait()
                continue
            work = self._pending.pop(key)
            self._active.add(key)
            try:
                await work()
                self._failures.pop(key, None)
            except (SeatrialError, OSError) as error:
                self._retry_later(key, work, error)
            finally:
                self._active.discard(key)

    def _retry_later(self, key: Hashable, work: Work, error: Exception) -> None:
        # The server's message can quote an object.
        _log.debug(
            "retry %s after %s", key, error.reply.status if isinstance(error, ApiError) else type(error).__name__
        )
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        if key not in self._pending:
            pause = min(_QUICK_PAUSE * 2 ** min(failures, 10), _LONGEST_PAUSE)
            self._failed[key] = (work, asyncio.get_running_loop().call_later(pause, self.add, key, work))
