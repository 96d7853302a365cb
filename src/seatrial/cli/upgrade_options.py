"""The flags, the questions and the ending that `plan`, `apply` and `rollback` share."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from seatrial.cli.options import (
    DEFAULT_CONCURRENCY,
    bundle,
    concurrency_option,
    duration,
    has_terminal,
    max_rate_option,
    settle_option,
)
from seatrial.cli.reporting import Reporting
from seatrial.model.cluster_options import ClusterOptions

if TYPE_CHECKING:
    from seatrial.model.findings import Report
    from seatrial.model.progress import Progress
    from seatrial.upgrade.apply import Execution

_ENDINGS = {
    "applied": "`seatrial report {0}` shows the evidence, and `seatrial rollback {0}` undoes it.",
    "rolled-back": "`seatrial report {0}` shows the evidence.",
}


def asker(
    yes: bool, progress: "Progress", question: str, is_optional: bool = False
) -> Callable[[str], Awaitable[None]]:
    """Without a terminal or --yes it refuses, unless the question `is_optional`."""

    async def ask(text: str) -> None:
        from seatrial.cli.progress import answer
        from seatrial.model.rules.upgrade import CONSENT_NEEDED
        from seatrial.model.stopped import UpgradeStoppedError

        if yes or (is_optional and not has_terminal()):
            if not is_optional:
                progress.note(f"{text} Going on, as --yes says.")
        elif not has_terminal():
            raise UpgradeStoppedError(CONSENT_NEEDED.finding(text))
        elif not await answer(progress, f"{text} {question}".strip()):
            raise UpgradeStoppedError(
                CONSENT_NEEDED.finding(f"The answer was no. {text}", fix="Run it again when you are ready.")
            )

    return ask


@dataclass(frozen=True)
class RunFlags:
    settle: float | None
    timeout: float | None
    max_rate: float | None
    concurrency: int
    assume_suspended: bool
    assume_stopped: bool
    yes: bool
    discard_edits: bool = False
    dry_run: bool = False

    @property
    def words(self) -> list[str]:
        """A resumed run needs these again. --yes is left out, since whoever resumes may want to be asked."""
        seconds = {"settle": self.settle, "timeout": self.timeout}
        words = [f"--{name}={value:g}s" for name, value in seconds.items() if value is not None]
        if self.max_rate:
            words.append(f"--max-rate={self.max_rate:g}")
        if self.concurrency != DEFAULT_CONCURRENCY:
            words.append(f"--concurrency={self.concurrency}")
        if self.assume_suspended:
            words.append("--assume-suspended")
        if self.assume_stopped:
            words.append("--assume-stopped")
        return words

    def run(
        self,
        folder: Path,
        cluster: ClusterOptions,
        reporting: Reporting,
        goal: str,
        work: Callable[["Execution"], Awaitable[None]],
    ) -> int:
        from seatrial.cli.progress import drawn_progress
        from seatrial.cli.signals import run_async
        from seatrial.kube.client import Client
        from seatrial.kube.kubeconfig import resolve_target
        from seatrial.model.findings import Gate
        from seatrial.rewrite.limiter import Limits
        from seatrial.upgrade.apply import Execution
        from seatrial.upgrade.execution.run import RunOptions

        refuse_namespace(cluster)
        options = RunOptions(self.settle, self.timeout, Limits(self.concurrency, self.max_rate), self.discard_edits)

        async def execute() -> Execution:
            async with Client(resolve_target(cluster)) as client:
                with drawn_progress() as progress:
                    confirm, ask = asker(self.yes, progress, "", True), asker(self.yes, progress, "Is that done?")
                    execution = Execution(
                        client,
                        folder,
                        options,
                        progress,
                        confirm,
                        ask,
                        self.yes or has_terminal(),
                        self.assume_suspended,
                        self.assume_stopped,
                        is_interactive=has_terminal() and not self.yes,
                        is_dry_run=self.dry_run,
                        cluster_flags=_cluster_flags(cluster, client.target.name),
                        run_flags=self.words,
                    )
                    await work(execution)
                    return execution

        try:
            execution = run_async(execute())
        except BaseException:
            _say_where_it_stands(folder)
            raise
        if self.dry_run:
            report = _dry_run_report(execution)
            return reporting.finish(report, uses_settings=False) or int(report.fails(Gate.ERROR))
        report = _report(execution)
        has_reached_goal = execution.record is not None and execution.record.status == goal
        # No severity or exception lets a refusal or a rollback pass for success.
        has_failed = report.fails(Gate.ERROR) or not has_reached_goal
        return reporting.finish(report, uses_settings=False) or int(has_failed)


def _cluster_flags(cluster: ClusterOptions, context: str) -> list[str]:
    """It names the context even if the user did not, since the current one may change."""
    flags = ["--kubeconfig", str(Path(cluster.kubeconfig).absolute())] if cluster.kubeconfig else []
    if cluster.context or cluster.kubeconfigs:
        flags += ["--context", context]
    if cluster.impersonate_user:
        flags += ["--as", cluster.impersonate_user]
    return flags + [f"--as-group={group}" for group in cluster.impersonate_groups]


def _say_where_it_stands(folder: Path) -> None:
    """A run was interrupted, or lost its cluster. Whatever goes wrong here must not hide that cause."""
    from seatrial.output.escaping import terminal
    from seatrial.upgrade.formats.record import Record, RunStatus, is_locked
    from seatrial.upgrade.reports.run_status import RunState

    with contextlib.suppress(Exception):
        state = RunState(Record(folder), is_locked(folder))
        if state.record.status in (RunStatus.PARTLY_APPLIED, RunStatus.PARTLY_ROLLED_BACK):
            click.echo("\n".join(map(terminal, ["", *state.lines()])), err=True)


def _dry_run_report(execution: "Execution") -> "Report":
    from seatrial.model.findings import Coverage, Gate, Report
    from seatrial.upgrade.reports import plan_report

    assert execution.plan
    coverage = Coverage(not_checked=execution.not_checked, checks=execution.ledger.counts())
    findings = list({one.id: one for one in execution.findings}.values())
    report = Report(findings, coverage, title=plan_report.title(execution.plan))
    outcome = "would-refuse" if report.fails(Gate.ERROR) else "would-apply"
    if execution.record and execution.record.status == "applied" and outcome == "would-apply":
        outcome = "applied"
    report.outcome, report.extra = outcome.replace("-", " "), {"outcome": outcome, "dryRun": True}
    report.remarks = ["This was a dry run. Nothing was changed."]
    return report


def _report(execution: "Execution") -> "Report":
    from seatrial.model.findings import Coverage, Gate, Report
    from seatrial.upgrade.reports import dependant_report, plan_report, run_report
    from seatrial.upgrade.reports.run_status import RunState

    plan, record, folder = execution.plan, execution.record, execution.folder
    report = Report(execution.findings, Coverage(checks=execution.ledger.counts()), outcome="refused")
    report.title = plan_report.title(plan) if plan else ""
    report.extra = {"outcome": record.status if record else "refused", "record": str(folder)}
    if not record:
        report.remarks = ["Nothing was changed."]
    elif record.status == "applied" and report.fails(Gate.ERROR):
        report.remarks = ["The upgrade is still in place."]
    else:
        ledger, attested = run_report.ledger_of(record), run_report.attestations(record)
        report.outcome = record.status.replace("-", " ")
        report.findings = report.findings + ledger.findings()
        report.coverage.checks |= ledger.counts()
        report.coverage.not_checked = run_report.not_checked(record)
        report.extra["attested"] = attested
        report.remarks = [*run_report.about_operator(ledger.counts()), *attested]
        if record.status == "applied" and plan_report.unverified_findings(record.plan):
            report.remarks.append(plan_report.accepted_risks(record.plan))
        if record.status == "applied":
            report.remarks += run_report.secrets_in_cluster(record)
        if record.status == "rolled-back":
            report.remarks += dependant_report.after_rollback(record)
        if record.status in _ENDINGS:
            report.remarks.append(_ENDINGS[record.status].format(folder))
        else:
            state = RunState(record)
            report.remarks += [*state.warnings(), *map(str, state.next_commands())]
    return report


def refuse_namespace(cluster: ClusterOptions) -> None:
    if cluster.namespace:
        raise click.UsageError(
            "--namespace does not apply: a CRD is for the whole cluster, and the operator has spec.operator.namespace"
        )


run_options = bundle(
    "flags",
    RunFlags,
    settle_option,
    click.option("--timeout", type=duration, help="How long the operator may make no progress. [default: the plan's]"),
    max_rate_option,
    concurrency_option,
    click.option("--assume-suspended", is_flag=True, help="Attest that an owner which cannot be read is suspended."),
    click.option(
        "--assume-stopped", is_flag=True, help="Attest that an operator which Seatrial cannot stop is stopped."
    ),
    click.option("--yes", "-y", is_flag=True, help="Do not ask. It does not attest that the operator is stopped."),
)
