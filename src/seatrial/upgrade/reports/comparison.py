"""What the plan predicted, beside what the record shows: the times, the healthy objects, and the objects written."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from seatrial.model.document import Json, key_of
from seatrial.model.text import format_duration, join_names, pluralize
from seatrial.output.pages import Bar, Block, Section, Table, Timeline
from seatrial.upgrade.execution.rollback_states import RollbackStep
from seatrial.upgrade.execution.run import APPLY, HopSnapshot
from seatrial.upgrade.formats.object_log import OBJECTS_FILE, SNAPSHOT_FILE, WRITTEN_SECTION, read_lines
from seatrial.upgrade.formats.plan import Action
from seatrial.upgrade.formats.record import Record
from seatrial.upgrade.reports import dependant_report, expectations, plan_report
from seatrial.upgrade.reports.run_status import RunState, time_of

PREDICTED, WRITTEN = "Predicted and real", "Objects written"
_UNKNOWN = "not recorded"
_LATE = "These were created after the plan was made, so no signer saw them"


@dataclass(frozen=True)
class WrittenObject:
    crd: str
    key: str
    # It was created after the plan was made.
    is_late: bool


@dataclass(frozen=True)
class Comparison:
    """The record must be intact."""

    record: Record

    @cached_property
    def written(self) -> list[WrittenObject] | None:
        """Is None for a record from a Seatrial that did not note them."""
        if not any("arguments" in one for one in self.record.journal.find("run")):
            return None
        plan, folder = self.record.plan, self.record.folder
        copied = {route.copies_to: route.crd for hop in plan.hops for route in hop.routes if route.copies_to}
        noted, originals = {}, {}
        for line in read_lines(folder, OBJECTS_FILE):
            if line["shelf"] == WRITTEN_SECTION:
                noted[line["uid"]] = WrittenObject(line["crd"], line["data"]["key"], line["uid"] not in plan.inventory)
            elif line["crd"] in copied and line["shelf"].startswith("converted-"):
                originals[line["uid"]] = line["crd"]
        # A copy is noted by the uid of its original.
        for name in (SNAPSHOT_FILE, OBJECTS_FILE) if originals else ():
            for line in read_lines(folder, name):
                if line["uid"] in originals and "metadata" in line["data"]:
                    key, is_late = key_of(line["data"]["metadata"]), line["uid"] not in plan.inventory
                    noted[line["uid"]] = WrittenObject(originals[line["uid"]], key, is_late)
        return sorted(noted.values(), key=lambda one: (one.crd, one.key))

    def figures(self) -> list[list[str]]:
        plan = self.record.plan
        planned = sum(one.objects for one in plan.hops[0].routes if one.moves or one.migrates_first)
        ready = _UNKNOWN if plan.ready is None else f"{plan.ready:,} of {len(plan.inventory):,}, before and after"
        return [
            ["The upgrade takes", expectations.total_time(plan), self._duration()],
            ["The operator is stopped", expectations.downtime(plan), self._downtime()],
            ["Objects that are healthy", ready, self._ready()],
            ["Objects that are written", f"{planned:,}", self._written_count()],
        ]

    def section(self) -> Section:
        return Section(PREDICTED, [Table(["", "Predicted", "Real"], self.figures()), self._timeline()])

    def about_late_objects(self) -> list[str]:
        late = [one.key for one in self.written or () if one.is_late]
        return [f"{_LATE}, and were written too: {join_names(late)}."] if late else []

    def written_section(self) -> Section:
        blocks: list[Block] = []
        for is_late, lead in ((True, f"{_LATE}:"), (False, "These were in the plan:")):
            keys = defaultdict(list)
            for one in self.written or ():
                if one.is_late is is_late:
                    keys[one.crd].append(one.key)
            if keys:
                blocks += [lead, plan_report.object_names(keys)]
        if repaired := dependant_report.repaired(self.record):
            blocks += ["These dependants were moved to another version:", join_names(repaired, len(repaired))]
        return Section(WRITTEN, blocks)

    def to_json(self) -> Json:
        written = [{"crd": one.crd, "name": one.key, "late": one.is_late} for one in self.written or ()]
        figures = [dict(zip(("subject", "predicted", "real"), row, strict=True)) for row in self.figures()]
        return {
            "comparison": figures,
            "writtenObjects": None if self.written is None else written,
            "repaired": dependant_report.repaired(self.record),
        }

    def _duration(self) -> str:
        journal = self.record.journal
        ends = journal.find("applied") or journal.find("rollback")
        if not ends:
            return "it did not end"
        text = format_duration((time_of(ends[0]) - time_of(journal.events[0])).total_seconds())
        return text if journal.find("applied") else f"{text}, until the rollback began"

    def _downtime(self) -> str:
        spans = RunState(self.record).downtimes()
        if any(end is None for _, end in spans):
            return "it is still stopped"
        times = [format_duration((end - start).total_seconds()) for start, end in spans if end]
        return ", and then ".join(times) or "not at all"

    def _ready(self) -> str:
        before, journal = HopSnapshot.load(self.record, 0), self.record.journal
        if before is None:
            return _UNKNOWN
        parts = [f"{sum(map(len, before.healthy.values())):,} before"]
        for event, when in (("applied", "after"), ("rolled-back", "after the rollback")):
            parts += [f"{one['ready']:,} {when}" for one in journal.find(event) if one.get("ready") is not None]
        return ", ".join(parts)

    def _written_count(self) -> str:
        if self.written is None:
            return _UNKNOWN
        late = sum(one.is_late for one in self.written)
        return f"{len(self.written):,}" + (f", with {pluralize(late, 'object')} newer than the plan" if late else "")

    def _timeline(self) -> Timeline:
        """The bars leave out the time between two steps, which can be days before a rollback."""
        bars, start, is_stopped = [], 0.0, False
        for step in RunState(self.record).steps():
            is_stopped = is_stopped or (step.began is not None and step.step in (Action.STOP, RollbackStep.STOP))
            text = step.text if step.phase == APPLY else f"Rollback: {step.text}"
            if step.seconds is not None:
                kind = "stopped" if is_stopped else "step"
                bars.append(Bar(text, start, step.seconds, format_duration(step.seconds), kind))
            else:
                bars.append(
                    Bar(
                        text,
                        start,
                        0,
                        "did not end" if step.began else "not run",
                        "failed" if step.began else "skipped",
                    )
                )
            start += step.seconds or 0
            is_stopped = is_stopped and not (step.ended and step.step in (Action.OPERATOR, RollbackStep.OPERATOR))
        return Timeline(bars)
