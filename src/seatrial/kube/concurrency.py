"""Works on many items with a fixed number of workers."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")

# This many requests at once keep a server on this machine busy.
LOCAL_CONCURRENCY = 4 * min(os.cpu_count() or 1, 16)


async def for_each(
    items: Iterable[Item], work: Callable[[Item], Awaitable[None]], concurrency: int = LOCAL_CONCURRENCY
) -> None:
    """Reads `items` lazily, and makes no task for each. The first error cancels the other workers and is raised."""
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    workers = [asyncio.create_task(worker()) for _ in range(concurrency)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


async def cancel(task: "asyncio.Task[Any]") -> None:
    """Returns once the task has ended, whatever its result."""
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
