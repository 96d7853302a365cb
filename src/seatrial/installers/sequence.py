"""Upgrades further Helm releases together with the operator's, and restores them in the reverse order."""

from collections.abc import Sequence

from seatrial.installers.helm import HelmInstaller
from seatrial.installers.installer import Installer
from seatrial.model.document import Json
from seatrial.model.findings import Finding

# What the operator's installer saves has this further key.
_FURTHER = "further"


class ReleaseSequence(Installer):
    """Only the operator is ever stopped. Each release runs before the next one is upgraded."""

    def __init__(self, before: Sequence[HelmInstaller], operator: Installer, after: Sequence[HelmInstaller]) -> None:
        self._before, self._operator, self._after = before, operator, after

    @property
    def warnings(self) -> list[Finding]:  # type: ignore[override]
        return [one for installer in (*self._before, self._operator, *self._after) for one in installer.warnings]

    async def capture(self) -> Json:
        further = {one.plan.release_key: await one.capture() for one in (*self._before, *self._after)}
        return await self._operator.capture() | {_FURTHER: further}

    async def bypass_admission(self) -> None:
        await self._operator.bypass_admission()

    async def stop(self) -> None:
        await self._operator.stop()

    async def upgrade(self, saved: Json) -> None:
        await _upgrade(self._before, saved)
        await self._operator.upgrade(saved)
        if self._after:
            await self._operator.resume()
            await _upgrade(self._after, saved)

    async def restore(self, saved: Json) -> None:
        await _restore(self._after, saved)
        await self._operator.restore(saved)
        await _restore(self._before, saved)

    async def resume(self) -> None:
        await self._operator.resume()


async def _upgrade(installers: Sequence[HelmInstaller], saved: Json) -> None:
    for installer in installers:
        await installer.upgrade(saved[_FURTHER][installer.plan.release_key])
        await installer.workloads.resume()


async def _restore(installers: Sequence[HelmInstaller], saved: Json) -> None:
    """It does not wait for their workloads, which may need the old operator."""
    for installer in reversed(installers):
        await installer.restore(saved[_FURTHER][installer.plan.release_key])
