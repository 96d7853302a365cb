"""A CRD whose objects are being rewritten: watched for changes, and told who applied an old version."""

import asyncio
import time

from seatrial.kube.client import Client
from seatrial.model.crd import Crd
from seatrial.storage.definitions import edit_crd, reread
from seatrial.storage.notes import Notes

_CHECK_INTERVAL = 1.0


class LiveCrd:
    def __init__(self, client: Client, crd: Crd) -> None:
        self._client = client
        self.crd = crd
        self._notes = Notes.of(crd)
        self._checked = time.monotonic()
        self._turn = asyncio.Lock()

    async def check(self) -> None:
        """Call it before each write. It raises CrdChangedError within a second of a change that voids the proofs."""
        if time.monotonic() - self._checked > _CHECK_INTERVAL:
            async with self._turn:
                if time.monotonic() - self._checked > _CHECK_INTERVAL:
                    self.crd = await reread(self._client, self.crd)
                    self._checked = time.monotonic()

    async def remember_applier(self, version: str, manager: str) -> None:
        """Call it before relabelling, which erases the only other record."""
        if version not in self.crd.versions or self._remembers(version, manager):
            return
        async with self._turn:
            if not self._remembers(version, manager):
                self.crd = await edit_crd(
                    self._client,
                    self.crd,
                    lambda now: Notes.of(now).with_applier(version, manager).as_patch(),
                    f"note on {self.crd.name} that {manager} applies {version}",
                )
                self._notes = Notes.of(self.crd)

    def _remembers(self, version: str, manager: str) -> bool:
        return manager in self._notes.appliers.get(version, ())
