"""Runs a transform on every object of a stream: concurrently, politely, and again where another writer got in first."""

import asyncio
import contextlib
import enum
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from seatrial.kube.client import PAGE_SIZE
from seatrial.kube.reply import Reply
from seatrial.storage.editing import ChangedError, Editor, GoneError, UnreadableError
from seatrial.storage.listing import Collection, Sighting
from seatrial.storage.pacing import Limits, Pace

Result = TypeVar("Result")

_ATTEMPTS = 12
_PAUSE_PER_CONFLICT = 0.02


class Cause(enum.Enum):
    DELETED = enum.auto()
    # Other writers got in first every time.
    CONTENDED = enum.auto()
    UNREADABLE = enum.auto()


@dataclass(frozen=True)
class Missed:
    """The transform did not get to finish."""

    cause: Cause
    reply: Reply | None = None


async def rewrite(
    objects: AsyncGenerator[Sighting],
    transform: Callable[[Editor], Awaitable[Result]],
    *,
    collection: Collection,
    record: Callable[[Sighting, Result | Missed], None],
    limits: Limits | None = None,
) -> None:
    """`record` gets each object once, in its last known state, with what `transform` returned.

    `transform` reads and writes through the editor, and starts over after a conflict. So it must derive what is left
    to do from the object. If it or `objects` raises, objects in hand are finished and recorded before the error passes.
    """
    limits = limits or Limits()
    pace = Pace(limits, collection.client.retries)
    # A page is listed while the last one is written.
    waiting: asyncio.Queue[Sighting | None] = asyncio.Queue(PAGE_SIZE)
    errors: list[Exception] = []

    async def feed() -> None:
        try:
            async with contextlib.aclosing(objects):
                async for sighting in objects:
                    await waiting.put(sighting)
                    if errors:
                        break
        except Exception as error:
            errors.append(error)
        for _ in range(limits.concurrency):
            await waiting.put(None)

    async def work() -> None:
        while sighting := await waiting.get():
            if errors:
                continue
            try:
                editor = Editor(collection, pace, sighting)
                result = await _until_it_holds(transform, editor)
                record(editor.sighting, result)
            except Exception as error:
                errors.append(error)

    async with asyncio.TaskGroup() as group:
        group.create_task(feed())
        for _ in range(limits.concurrency):
            group.create_task(work())
    if errors:
        raise errors[0]


async def _until_it_holds(transform: Callable[[Editor], Awaitable[Result]], editor: Editor) -> Result | Missed:
    try:
        for attempt in range(_ATTEMPTS):
            if attempt:
                await asyncio.sleep(random.uniform(0, _PAUSE_PER_CONFLICT * (attempt - 1)))
                await editor.refresh()
            with contextlib.suppress(ChangedError):
                return await transform(editor)
    except GoneError:
        return Missed(Cause.DELETED)
    except UnreadableError as error:
        return Missed(Cause.UNREADABLE, error.reply)
    return Missed(Cause.CONTENDED)
