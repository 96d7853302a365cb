"""Where a run stands and what comes next, from its record alone. It suits a run that is under way, or was killed."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.model.text import format_time, pluralize
from seatrial.upgrade.execution.rollback_states import RollbackStep
from seatrial.upgrade.execution.run import APPLY, ROLLBACK
from seatrial.upgrade.formats import record as records
from seatrial.upgrade.formats.object_log import OBJECTS_FILE, WRITTEN_SECTION, read_lines
from seatrial.upgrade.formats.plan import Action, Plan
from seatrial.upgrade.formats.record import Record, RunStatus
from seatrial.upgrade.reports.plan_report import subject_of, title

StepState = Literal["done", "running", "stopped", "to do"]
_MOST_NEIGHBOURS = 200


@dataclass(frozen=True)
class StepRun:
    phase: str
    hop: int
    step: str
    text: str
    state: StepState
    # These are the first time that it began, and the time that it ended.
    began: datetime | None = None
    ended: datetime | None = None

    @property
    def seconds(self) -> float | None:
        return (self.ended - self.began).total_seconds() if self.began and self.ended else None


@dataclass(frozen=True)
class NextCommand:
    purpose: str
    words: list[str]

    def __str__(self) -> str:
        return f"{self.purpose}: {shlex.join(self.words)}"


def time_of(event: Json) -> datetime:
    return datetime.fromisoformat(event["time"])


@dataclass(frozen=True)
class RunState:
    record: Record
    is_running: bool = False

    def steps(self) -> list[StepRun]:
        """Returns the plan's steps, and then those that a rollback has begun."""
        planned: dict[tuple[str, int, str], str] = {
            (APPLY, number, str(step.action)): step.text
            for number, hop in enumerate(self.record.plan.hops, 1)
            for step in hop.steps
        }
        begun = {(one["phase"], one["hop"], one["step"]): one["text"] for one in self.record.journal.find("step")}
        return [self._step(phase, hop, step, text) for (phase, hop, step), text in (planned | begun).items()]

    def _step(self, phase: str, hop: int, step: str, text: str) -> StepRun:
        journal = self.record.journal
        begun, done = (journal.find(event, phase=phase, hop=hop, step=step) for event in ("step", "done"))
        if not begun:
            return StepRun(phase, hop, step, text, "to do")
        # A step can be taken again, by a resumed run or at a second place in a rollback.
        if done and journal.events.index(done[-1]) > journal.events.index(begun[-1]):
            return StepRun(phase, hop, step, text, "done", time_of(begun[0]), time_of(done[0]))
        is_running = self.is_running and begun[-1] is journal.find("step")[-1]
        return StepRun(phase, hop, step, text, "running" if is_running else "stopped", time_of(begun[0]))

    def downtimes(self) -> list[tuple[datetime, datetime | None]]:
        """Returns each time that the operator was told to stop, and when it ran again, if it has."""
        spans: list[tuple[datetime, datetime | None]] = []
        for event in self.record.journal.events:
            is_down = bool(spans) and spans[-1][1] is None
            step = event.get("step")
            is_started = event["event"] == "done" and step in (Action.OPERATOR, RollbackStep.OPERATOR)
            if event["event"] == "step" and step in (Action.STOP, RollbackStep.STOP) and not is_down:
                spans.append((time_of(event), None))
            elif is_down and (is_started or event["event"] == "withdrawn"):
                spans[-1] = (spans[-1][0], time_of(event))
        return spans

    @property
    def stopped_since(self) -> datetime | None:
        spans = self.downtimes()
        return spans[-1][0] if spans and spans[-1][1] is None else None

    @property
    def cause(self) -> str:
        """Says why the run last halted, unless it has gone on since and done what was asked."""
        halts, status = self.record.journal.find("halted"), self.record.status
        if not halts or (self.record.journal.find("applied") and status is not RunStatus.PARTLY_ROLLED_BACK):
            return ""
        first = (halts[-1] if status is RunStatus.PARTLY_ROLLED_BACK else halts[0])["findings"][0]
        return ": ".join(filter(None, [subject_of(first), first["message"]]))

    def next_commands(self) -> list[NextCommand]:
        folder, status = str(self.record.folder), self.record.status
        if self.is_running:
            return [NextCommand("To look again", ["seatrial", "status", folder])]
        runs = self.record.journal.find("run")
        flags = runs[-1].get("clusterFlags", ["--context", runs[-1]["context"]]) if runs else []
        undo = ["seatrial", "rollback", folder, *flags]
        if status is RunStatus.PARTLY_APPLIED and (self.record.folder / records.FLEET).exists():
            fleet = str(self.record.folder.absolute().parent.parent)
            return [NextCommand("It is part of a fleet, so see", ["seatrial", "status", fleet])]
        if status is RunStatus.PARTLY_ROLLED_BACK or self.record.owes_rollback:
            return [NextCommand("To finish the rollback", undo)]
        if status is RunStatus.PARTLY_APPLIED:
            return [NextCommand("To go on", self._apply_command(runs)), NextCommand("To go back", undo)]
        evidence = NextCommand("For the evidence", ["seatrial", "report", folder])
        return [evidence, NextCommand("To go back", undo)] if status is RunStatus.APPLIED else [evidence]

    def _apply_command(self, runs: list[Json]) -> list[str]:
        """A record that does not have the command says less: the plan's own copy is of no use without its inputs."""
        folder = self.record.folder
        usual = ["PLAN", "--allowed-signers", str(folder / records.ALLOWED_SIGNERS)]
        words = next((one["arguments"] for one in reversed(runs) if one.get("arguments")), usual)
        return ["seatrial", "apply", *words, "--record", str(folder)]

    def headline(self) -> str:
        status, events = self.record.status, self.record.journal.events
        when = f", as of {format_time(time_of(events[-1]))}" if events else ""
        if status in (RunStatus.APPLIED, RunStatus.ROLLED_BACK):
            return f"{status.replace('-', ' ').upper()}{when}"
        doing = "rolling back" if status is RunStatus.PARTLY_ROLLED_BACK else "applying"
        return f"RUNNING: it is {doing}" if self.is_running else f"STOPPED while {doing}{when}"

    def warnings(self) -> list[str]:
        if since := self.stopped_since:
            return [f"THE OPERATOR IS STOPPED. It has not been seen to run since {format_time(since)}."]
        return []

    def lines(self) -> list[str]:
        lines = [title(self.record.plan), self.headline(), *self.warnings()]
        lines += [f"Cause: {self.cause}", ""] if self.cause else [""]
        for step in self.steps():
            prefix = "Rollback: " if step.phase == ROLLBACK else ""
            lines.append(f"  {step.state:<7}  {prefix}{step.text}")
            if step.step == Action.MOVE and step.state in ("running", "stopped"):
                lines += [f"  {'':<7}  {text}" for text in self._wave(step.hop)]
        return [*lines, "", *map(str, self.next_commands())]

    def _wave(self, hop: int) -> Iterator[str]:
        if waves := self.record.journal.find("wave", hop=hop):
            total = pluralize(len(self.record.plan.inventory), "object")
            yield f"It is in wave {waves[-1]['wave']}, and has written {self._written():,} of about {total}."

    def _written(self) -> int:
        return sum(line["shelf"] == WRITTEN_SECTION for line in read_lines(self.record.folder, OBJECTS_FILE))

    def to_json(self) -> Json:
        since = self.stopped_since
        return {
            "format": 1,
            "title": title(self.record.plan),
            "outcome": self.record.status,
            "running": self.is_running,
            "operatorStoppedSince": since and since.isoformat(),
            "cause": self.cause or None,
            "written": self._written(),
            "steps": [
                {"phase": one.phase, "hop": one.hop, "step": one.step, "text": one.text, "state": one.state}
                for one in self.steps()
            ],
            "next": [one.words for one in self.next_commands()],
        }


def earlier_attempts(folder: Path, plan: Plan) -> list[Json]:
    """Finds the records beside `folder` that are of the same upgrade in the same cluster."""
    found = []
    for index in sorted(folder.absolute().parent.glob(f"*/{records.INDEX}"))[:_MOST_NEIGHBOURS]:
        # Another run's damaged or private record must not keep this one from starting.
        with contextlib.suppress(OSError, SeatrialError, UpgradeStoppedError):
            other = Record(index.parent)
            is_same = (other.plan.name, other.plan.cluster.uid) == (plan.name, plan.cluster.uid)
            if is_same and other.journal.events and index.parent != folder.absolute():
                began = other.journal.events[0]["time"]
                found.append(
                    {
                        "record": index.parent.name,
                        "time": began,
                        "outcome": other.status,
                        "cause": RunState(other).cause,
                    }
                )
    return sorted(found, key=lambda one: str(one["time"]))
