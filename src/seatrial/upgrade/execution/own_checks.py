"""The team's own commands, which must pass before the change, after each wave and at the end."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seatrial.kube.durations import parse_duration
from seatrial.kube.target import Target
from seatrial.kube.waiting import WaitTimeoutError, wait_until
from seatrial.model import limits
from seatrial.model.document import digest_of
from seatrial.model.errors import SeatrialError
from seatrial.model.progress import Progress
from seatrial.model.rules.upgrade import CHECK_FAILED, PIN_CHANGED
from seatrial.model.stopped import stop_on
from seatrial.programs.group import ProcessGroup
from seatrial.programs.scratch import unnamed_file
from seatrial.upgrade.formats.plan import PinnedCheck
from seatrial.upgrade.formats.upgrade_file import Check, UpgradeFile

# These are the values of SEATRIAL_STAGE, but for `wave-N`.
DRY_RUN, BEFORE, AFTER, NEXT_STAGE = "dry-run", "before", "after", "next-stage"
# In the record, it has what the checks printed. That may hold secrets, so it is in no report.
LOG = "checks.log"
_LARGEST_OUTPUT = 16 * limits.MIB


def pin_checks(request: UpgradeFile) -> list[PinnedCheck] | None:
    folder, pinned = request.path.parent, []
    for index, check in enumerate(request.spec.checks):
        program = check.command[0]
        if "/" in program and not Path(program).is_absolute() and not os.access(folder / program, os.X_OK):
            raise request.mistake(f"{program} does not exist, or is not executable", "checks", index, "command")
        pinned.append(PinnedCheck(name=check.name, program=program, pins=_pins(check, folder)))
    return pinned or None


def _pins(check: Check, folder: Path) -> dict[str, str]:
    """A file with an absolute path belongs to the machine, and differs between the planner's and the runner's."""
    relative = [word for word in check.command if not Path(word).is_absolute()]
    # Path.is_file raises for a word that is too long for a name, such as a script.
    names = [word for word in relative if os.path.isfile(folder / word)]  # noqa: PTH113
    return {name: digest_of((folder / name).read_bytes()) for name in names}


@dataclass(frozen=True)
class OwnChecks:
    request: UpgradeFile
    pinned: Sequence[PinnedCheck]
    target: Target
    progress: Progress

    @property
    def names(self) -> list[str]:
        return [check.name for check in self.pinned]

    def require_pinned(self) -> None:
        changed = []
        for check, signed in zip(self.request.spec.checks, self.pinned, strict=True):
            found = _pins(check, self.request.path.parent)
            changed += [(check.name, name) for name, digest in signed.pins.items() if found.get(name) != digest]
        stop_on(
            PIN_CHANGED.finding(f"In the check {check}, {name} is not what was signed.", variant=f"{check} {name}")
            for check, name in changed
        )

    async def require_passing(self, stage: str, record: Path | None = None) -> None:
        """Runs each in turn. What they print is kept only in a `record`."""
        self.require_pinned()
        findings = []
        for check in self.request.spec.checks:
            self.progress.stage(f"Running the check {check.name}")
            with unnamed_file() as scratch:
                failure = await self._failure(check, stage, record / LOG if record else scratch)
            if failure:
                fix = f"Read what it printed in {record / LOG}." if record else ""
                message = f"The check {check.name} {failure}, {_when(stage)}."
                findings.append(CHECK_FAILED.finding(message, fix=fix, variant=check.name))
        stop_on(findings)

    async def _failure(self, check: Check, stage: str, log: Path) -> str:
        """Returns nothing if it passes. Whatever it has started ends with it."""
        log.touch(0o600)
        with log.open("a") as file:
            file.write(f"--- {check.name}, {_when(stage)}\n")
        limit = log.stat().st_size + _LARGEST_OUTPUT
        with unnamed_file(self.target.kubeconfig()) as kubeconfig, ProcessGroup() as group:
            environment = os.environ | {"KUBECONFIG": str(kubeconfig), "SEATRIAL_STAGE": stage}
            try:
                process = group.start(check.command, cwd=self.request.path.parent, log=log, env=environment)

                async def has_ended() -> bool:
                    return process.poll() is not None or log.stat().st_size > limit

                await wait_until(has_ended, f"the check {check.name}", parse_duration(check.timeout))
            except WaitTimeoutError:
                return f"did not end within {check.timeout}"
            except SeatrialError as error:
                return f"did not run ({error})"
            if process.returncode is None:
                return f"printed more than the limit of {_LARGEST_OUTPUT // limits.MIB} MiB"
            return f"exited with {process.returncode}" if process.returncode else ""


def _when(stage: str) -> str:
    if stage in (DRY_RUN, BEFORE):
        return "before the change"
    if stage == NEXT_STAGE:
        return "before the fleet's next stage"
    return "after the last step" if stage == AFTER else f"after {stage.replace('-', ' ')}"
