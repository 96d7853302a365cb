"""Runs a transform over the objects of one CRD, and remembers which of them need no second visit."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Protocol

from seatrial.kube.causes import refusal
from seatrial.kube.client import Client
from seatrial.model.crd import Crd
from seatrial.model.document import Json
from seatrial.model.findings import Finding
from seatrial.model.paths import FieldPath
from seatrial.model.progress import Progress
from seatrial.model.rules.upgrade import STEP_FAILED
from seatrial.model.stopped import UpgradeStoppedError, object_finding
from seatrial.rewrite.limiter import AdaptiveLimiter, Limits
from seatrial.rewrite.objects import ObjectEditor, ObjectState, collection_of, list_objects
from seatrial.rewrite.passes import CONTENDED_MESSAGE, Missed, MissReason, run_pass, run_transform


class Transform(Protocol):
    """Raises UpgradeStoppedError for an object that it cannot handle, and returns False to see one again."""

    crd: Crd

    @property
    def listed_versions(self) -> list[str]: ...

    async def __call__(self, editor: ObjectEditor) -> bool: ...


class Passes:
    def __init__(
        self,
        client: Client,
        transform: Transform,
        limits: Limits,
        progress: Progress,
        after_visit: Callable[[ObjectEditor], None] = lambda _: None,
    ) -> None:
        self.transform, self._limits, self._progress, self._after_visit = transform, limits, progress, after_visit
        self.collection = collection_of(client, transform.crd)
        # By uid, this is the resourceVersion at which the object was left.
        self._left: dict[str, str] = {}

    async def run(
        self,
        wanted: Callable[[Json], bool] = lambda _: True,
        *,
        are_few: bool = False,
        is_last: bool = False,
        goes_on: bool = False,
        excuses_busy: bool = False,
    ) -> None:
        """`wanted` picks by metadata. If they `are_few`, reading each is cheaper than listing all in full.

        The first failure ends the pass, unless it `goes_on`. After one that `is_last`, no object may be left out,
        unless it `excuses_busy` ones, which other writers were seen to store meanwhile.
        """
        failures: list[Finding] = []
        busy: set[str] = set()

        async def pending() -> AsyncGenerator[ObjectState]:
            # If the list has to start over, the objects that failed are tried again.
            failures.clear()
            async for one in list_objects(self.collection, () if are_few else self.transform.listed_versions):
                if self._left.get(one.metadata["uid"]) != one.resource_version and wanted(one.metadata):
                    yield one

        async def attempt(editor: ObjectEditor) -> bool:
            if excuses_busy and editor.overtaken:
                busy.add(editor.state.key)
            try:
                is_done = await self.transform(editor)
                if is_last and not is_done:
                    is_done = await self.transform(editor)
                # A write without the check of the resourceVersion may have landed on an edit that nobody has seen.
                return is_done and editor.guarded
            except UpgradeStoppedError as error:
                if not goes_on or error.is_transient:
                    raise
                failures.extend(error.findings)
                return False
            finally:
                self._after_visit(editor)

        def record(state: ObjectState, result: bool | Missed) -> None:
            self._progress.advance()
            if result is True:
                self._left[state.metadata["uid"]] = state.resource_version
            elif isinstance(result, Missed) and (result.reply or (is_last and state.key not in busy)):
                _raise_unless_deleted(self.transform.crd, state, result)

        await run_pass(self.collection, pending, attempt, record, self._limits)
        if failures:
            raise UpgradeStoppedError(*failures)

    def continue_from(self, earlier: "Passes") -> None:
        """Skips the objects that `earlier` has dealt with, as it did the same work under another state of the CRD."""
        self._left = earlier._left

    @property
    def has_visited(self) -> bool:
        return bool(self._left)


async def visit(client: Client, crd: Crd, data: Json, transform: Callable[[ObjectEditor], Awaitable[object]]) -> None:
    """Runs the transform on one object, which was read at the CRD's reading version."""
    state = ObjectState(data["metadata"], {crd.reading_version: data})
    editor = ObjectEditor(collection_of(client, crd), AdaptiveLimiter(Limits(1), client.retries), state)
    result = await run_transform(transform, editor)
    if isinstance(result, Missed):
        _raise_unless_deleted(crd, editor.state, result)


def failed_at(crd: Crd, data: Json, message: str, path: FieldPath = (), fix: str = "") -> UpgradeStoppedError:
    """Returns the error with which a transform stops at an object."""
    return UpgradeStoppedError(object_finding(STEP_FAILED, crd, data, message, path, fix))


def _raise_unless_deleted(crd: Crd, state: ObjectState, missed: Missed) -> None:
    subject = {"metadata": state.metadata}
    if missed.reply:
        raise refusal(crd, subject, missed.reply)
    if missed.cause is MissReason.CONTENDED:
        raise UpgradeStoppedError(object_finding(STEP_FAILED, crd, subject, CONTENDED_MESSAGE), is_transient=True)
