"""Waits for a behaviour, since no condition in a status says that a change has taken effect."""

import asyncio
from collections.abc import Awaitable, Callable

from seatrial.model.errors import SeatrialError


async def wait_until(probe: Callable[[], Awaitable[bool]], what: str, timeout: float = 120) -> None:
    """`what` completes "timed out waiting for ..."."""
    deadline, pause = asyncio.get_running_loop().time() + timeout, 0.01
    while not await probe():
        if asyncio.get_running_loop().time() > deadline:
            raise SeatrialError(f"timed out after {timeout:.0f} s waiting for {what}")
        await asyncio.sleep(pause)
        pause = min(pause * 1.3, 0.05)
