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
    from seatrial.kube.client import Client
    from seatrial.model.progress import Progress
    from seatrial.upgrade.apply import Execution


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

    def execution(
        self, cluster: ClusterOptions, terminal: "Progress", client: "Client", folder: Path, progress: "Progress"
    ) -> "Execution":
        """Questions are asked on `terminal`. It is `progress` too, unless the cluster is one of a fleet."""
        from seatrial.rewrite.limiter import Limits
        from seatrial.upgrade.apply import Execution
        from seatrial.upgrade.execution.run import RunOptions

        lead = "" if terminal is progress else f"In {client.target.name}: "
        ask = asker(self.yes, terminal, "Is that done?")
        return Execution(
            client,
            folder,
            RunOptions(self.settle, self.timeout, Limits(self.concurrency, self.max_rate), self.discard_edits),
            progress,
            confirm=asker(self.yes, terminal, "", True),
            ask=lambda text: ask(lead + text),
            can_ask=self.yes or has_terminal(),
            assumes_suspended=self.assume_suspended,
            assumes_stopped=self.assume_stopped,
            is_interactive=has_terminal() and not self.yes,
            is_dry_run=self.dry_run,
            cluster_flags=cluster_flags(cluster, client.target.name),
            run_flags=self.words,
        )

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
        from seatrial.upgrade.reports.execution_report import report_of

        refuse_namespace(cluster)

        async def execute() -> "Execution":
            async with Client(resolve_target(cluster)) as client:
                with drawn_progress() as progress:
                    execution = self.execution(cluster, progress, client, folder, progress)
                    await work(execution)
                    return execution

        try:
            execution = run_async(execute())
        except BaseException:
            _say_where_it_stands(folder)
            raise
        report = report_of(execution)
        has_reached_goal = self.dry_run or (execution.record is not None and execution.record.status == goal)
        # No severity or exception lets a refusal or a rollback pass for success.
        has_failed = report.fails(Gate.ERROR) or not has_reached_goal
        return reporting.finish(report, uses_settings=False) or int(has_failed)


def cluster_flags(cluster: ClusterOptions, context: str | None = None) -> list[str]:
    """It names the context even if the user did not, since the current one may change."""
    flags = ["--kubeconfig", str(Path(cluster.kubeconfig).absolute())] if cluster.kubeconfig else []
    if context and cluster.kubeconfigs:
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
