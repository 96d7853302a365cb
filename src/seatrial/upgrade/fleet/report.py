"""`status`, `approve` and `report` for a fleet: a row for each cluster, and a first page that says each thing once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from seatrial.model.document import Json, digest_of
from seatrial.model.findings import REPORT_FORMAT, Finding, Gate
from seatrial.model.rules.fleet import FLEET_STOPPED
from seatrial.model.rules.upgrade import RECORD_DAMAGED
from seatrial.model.text import join_names, pluralize
from seatrial.output.pages import Answer, Items, Page, Section, Table, Tone, as_lines
from seatrial.upgrade.fleet.clusters import FleetFindings
from seatrial.upgrade.fleet.record import DAMAGED, ClusterRow, FleetRecord
from seatrial.upgrade.formats.fleet_plan import FleetFile, FleetPlan
from seatrial.upgrade.formats.plan import Plan
from seatrial.upgrade.formats.record import RunStatus
from seatrial.upgrade.reports import expectations, plan_report, summary
from seatrial.upgrade.reports.comparison import Comparison
from seatrial.upgrade.reports.record_report import RecordReport
from seatrial.upgrade.reports.signing_report import Signers, SigningReport

CLUSTERS, DIFFERENCES = "Clusters", "What differs between the clusters"
_MOST_LINES = 5


def title(plan: FleetPlan) -> str:
    return f"{plan.name}, in {pluralize(len(plan.clusters), 'cluster')}"


def status_section(rows: Iterable[ClusterRow]) -> Section:
    """The details are sentences, which would make a table too wide for a terminal."""
    rows = list(rows)
    table = Table(["Stage", "Cluster", "State"], [[str(row.stage), row.context, row.state] for row in rows])
    return Section(CLUSTERS, [table, *(f"{row.context}: {row.detail}" for row in rows if row.detail)])


def status_lines(record: FleetRecord, rows: list[ClusterRow], is_running: bool = False) -> list[str]:
    commands = [] if is_running else record.next_commands(rows)
    return [*as_lines([status_section(rows)]), *map(str, commands)]


def differences(plan: FleetPlan) -> Section:
    lines = [
        f"{one.subject}: {'; '.join(f'{value} ({join_names(own)})' for value, own in one.values.items())}."
        for one in plan.differences
    ]
    return Section(DIFFERENCES, [Items(lines or ["Nothing but their objects."])])


class _MergedAnswers:
    """A line that every cluster has is given once. Any other names its clusters."""

    def __init__(self) -> None:
        self._contexts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._clusters = 0

    def add(self, context: str, answers: Iterable[Answer]) -> None:
        self._clusters += 1
        for answer in answers:
            for line in dict.fromkeys(answer.lines):
                self._contexts[answer.question][line].append(context)

    def answers(self, most: int | None) -> list[Answer]:
        merged = []
        for question, contexts in self._contexts.items():
            shared = [line for line, own in contexts.items() if len(own) == self._clusters]
            others = sorted(
                (item for item in contexts.items() if item[0] not in shared), key=lambda item: -len(item[1])
            )
            lines = [*shared, *(f"In {join_names(own, most or len(own))}: {line}" for line, own in others[:most])]
            if most and len(others) > most:
                lines.append(f"There are {len(others) - most:,} more lines about single clusters, in the appendix.")
            merged.append(Answer(question, lines))
        return merged


@dataclass(frozen=True)
class FleetSigningReport:
    """Reads one cluster's plan at a time."""

    fleet: FleetFile
    signers: Signers

    @classmethod
    def of(cls, fleet: FleetFile, allowed_signers: Path | None) -> "FleetSigningReport":
        return cls(fleet, Signers.beside(fleet.path, fleet.content, fleet.plan, allowed_signers))

    @property
    def title(self) -> str:
        return title(self.fleet.plan)

    @cached_property
    def _read(self) -> tuple[list[Json], _MergedAnswers, list[Json], list[str]]:
        rows, merged, findings, place = [], _MergedAnswers(), [], []
        for stage, clusters in enumerate(self.fleet.plan.stages, 1):
            for cluster in clusters:
                plan = self.fleet.plan_of(cluster)
                rows.append({"stage": stage, "context": cluster.context, "plan": cluster.plan} | _figures(plan))
                merged.add(cluster.context, (one for one in summary.answers(plan) if one.question != summary.PLACE))
                findings += [one | {"clusters": [cluster.context]} for one in plan.findings]
                place = summary.ticket_and_window(plan)
        return rows, merged, findings, place

    def answers(self) -> list[Answer]:
        _, merged, _, place = self._read
        changes, *rest = merged.answers(3)
        return [changes, Answer(summary.PLACE, [_stages(self.fleet.plan), *place]), *rest, self.signers.answer()]

    def overview(self) -> list[Section]:
        headers = ["Stage", "Cluster", "Objects", "Order", "Takes", "Warnings"]
        keys = ("stage", "context", "objects", "order", "time", "warnings")
        table = Table(headers, [[str(row[key]) for key in keys] for row in self._read[0]])
        return [Section(CLUSTERS, [table]), differences(self.fleet.plan)]

    def page(self) -> Page:
        _, merged, findings, _ = self._read
        lines = [f"Plan: {digest_of(self.fleet.content)}"]
        lines += [f"{one.context}: `seatrial report {one.plan}`, {one.digest}" for one in self.fleet.plan.clusters]
        sections = [*self.overview(), plan_report.findings(findings, most=20), self.signers.section()]
        appendix = [Section(one.question, [Items(one.lines)]) for one in merged.answers(None)]
        appendix.append(Section("Each cluster's own plan", [Items(lines)]))
        return Page(f"Upgrade {self.title}", self.signers.verdict(), "open", self.answers(), sections, appendix)

    def to_json(self) -> Json:
        plan = self.fleet.plan
        return {
            "format": REPORT_FORMAT,
            "title": self.title,
            "name": plan.name,
            "outcome": "planned",
            "planDigest": digest_of(self.fleet.content),
            "signers": plan.signers,
            "clusters": self._read[0],
            "differences": [one.model_dump() for one in plan.differences],
            "findings": self._read[2],
        } | self.signers.to_json()


def signing_report(path: Path, allowed_signers: Path | None) -> SigningReport | FleetSigningReport:
    fleet = FleetFile.read(path)
    return FleetSigningReport.of(fleet, allowed_signers) if fleet else SigningReport.of(path, allowed_signers)


def _figures(plan: Plan) -> Json:
    return {
        "uid": plan.cluster.uid,
        "objects": len(plan.inventory),
        "order": ", ".join(hop.order for hop in plan.hops),
        "time": expectations.total_time(plan).partition(",")[0],
        "warnings": sum(one["severity"] == "warning" for one in plan.findings),
    }


def _stages(plan: FleetPlan) -> str:
    stages = "; then ".join(join_names(one.context for one in stage) for stage in plan.stages)
    return f"In {pluralize(len(plan.stages), 'stage')}: {stages}. A stage begins once the one before is healthy."


class FleetRecordReport:
    """Checks each cluster's record, one at a time, as `report` does for a single cluster."""

    def __init__(self, record: FleetRecord, allowed_signers: Path | None) -> None:
        self._record, self._findings, self._merged = record, FleetFindings(), _MergedAnswers()
        self.faults: list[Finding] = record.record.damage()
        self._rows: list[ClusterRow] = []
        self._figures: dict[str, list[str]] = {}
        self._place: list[str] = []
        self._signers: Signers | None = None
        if not self.faults:
            self._rows = record.rows()
            began = record.record.approved_at or datetime.now(UTC)
            self._signers = Signers.in_record(
                record.folder, record.fleet.content, record.fleet.plan, allowed_signers, began
            )
            self.faults += self._signers.faults()
        self._findings.add(None, self.faults)
        for row in self._rows:
            self._add(row, allowed_signers)

    def _add(self, row: ClusterRow, allowed_signers: Path | None) -> None:
        if row.record is None:
            faults = [RECORD_DAMAGED.finding(row.detail, variant=row.context)] if row.outcome == DAMAGED else []
            self.faults += faults
            self._findings.add(row.context, faults)
            return
        own = RecordReport.of(row.record, allowed_signers)
        self.faults += own.faults
        self._findings.add_report(row.context, own.report)
        if own.record and own.plan and not own.faults:
            self._figures[row.context] = [real for _, _, real in Comparison(own.record).figures()]
            answers = summary.answers(own.plan, is_past=True, also_unverified=own.doubts())
            self._merged.add(row.context, (one for one in answers if one.question != summary.PLACE))
            self._place = summary.ticket_and_window(own.plan)

    def _verdict(self) -> tuple[str, Tone]:
        if self.faults:
            return "The record cannot be trusted: see its findings.", "bad"
        report, applied = self._findings.report(), sum(row.outcome == RunStatus.APPLIED for row in self._rows)
        outcome = self._record.outcome(self._rows)
        if outcome is RunStatus.APPLIED:
            return (
                ("Applied in every cluster, with warnings.", "doubt")
                if report.findings
                else ("Applied in every cluster.", "good")
            )
        if outcome is RunStatus.ROLLED_BACK:
            return "Rolled back in every cluster that was changed.", "bad" if report.fails(Gate.ERROR) else "doubt"
        return f"Applied in {applied} of {pluralize(len(self._rows), 'cluster')}.", "bad"

    def _ending(self) -> Iterator[str]:
        contexts = defaultdict(list)
        for row in self._rows:
            contexts[row.state].append(row.context)
        yield from (f"{state[0].upper()}{state[1:]}: {join_names(own)}." for state, own in contexts.items())
        yield from [f"{row.context}: {row.detail}" for row in self._rows if row.detail][:_MOST_LINES]
        if retried := [one["context"] for one in self._record.journal.find("retry")]:
            yield f"An earlier attempt was rolled back in {join_names(dict.fromkeys(retried))}."

    def page(self) -> Page:
        verdict, tone = self._verdict()
        found = plan_report.findings((one.to_json() for one in self._findings.report().findings), most=20)
        if self._signers is None:
            return Page("Upgrade record", verdict, tone, [], [found])
        plan, unknown = self._record.fleet.plan, ["", "", "", ""]
        table = Table(
            ["Stage", "Cluster", "State", "Took", "Operator stopped", "Healthy objects", "Objects written"],
            [[str(row.stage), row.context, row.state, *self._figures.get(row.context, unknown)] for row in self._rows],
        )
        answers = [
            Answer("How did it end?", list(self._ending())),
            Answer(summary.PLACE, [_stages(plan), *self._place]),
        ]
        answers += [*self._merged.answers(3), self._signers.answer()]
        own = [f"{row.context}: `seatrial report {row.record}`" for row in self._rows if row.record]
        appendix = [Section(one.question, [Items(one.lines)]) for one in self._merged.answers(None)]
        appendix.append(Section("Each cluster's own record", [Items(own)]))
        sections = [Section(CLUSTERS, [table]), differences(plan), found, self._signers.section()]
        return Page(f"Upgrade {title(plan)}", verdict, tone, answers, sections, appendix)

    def to_json(self) -> Json:
        report = self._findings.report()
        report.extra = {"intact": not self.faults, "clusters": [row.to_json() for row in self._rows]}
        if self._signers:
            outcome = self._record.outcome(self._rows)
            if outcome not in (RunStatus.APPLIED, RunStatus.ROLLED_BACK):
                report.findings.insert(0, FLEET_STOPPED.finding(self._verdict()[0]))
            report.title = title(self._record.fleet.plan)
            report.extra |= {"outcome": outcome} | self._signers.to_json()
        return report.to_json()
