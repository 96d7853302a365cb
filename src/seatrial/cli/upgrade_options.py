"""The flags, the questions and the ending that `plan`, `apply` and `rollback` share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from seatrial.cli.options import bundle, concurrency_option, duration, has_terminal, max_rate_option, settle_option
from seatrial.cli.reporting import Reporting
from seatrial.model.cluster_options import ClusterOptions

if TYPE_CHECKING:
    from seatrial.model.progress import Progress
    from seatrial.upgrade.applying import Execution

_ENDINGS = {
    None: "Nothing was changed.",
    "applied": "Applied. `seatrial report {0}` shows the evidence, and `seatrial rollback {0}` undoes it.",
    "partly-applied": "Partly applied. Run `apply` again to go on, or `seatrial rollback {0}` to undo it.",
    "partly-rolled-back": "Partly rolled back. Remove the cause, and run `seatrial rollback {0}` again.",
    "rolled-back": "Rolled back. `seatrial report {0}` shows the evidence.",
}


def asker(
    yes: bool, progress: "Progress", question: str, is_optional: bool = False
) -> Callable[[str], Awaitable[None]]:
    """Without a terminal or --yes it refuses, unless the question `is_optional`."""

    async def ask(text: str) -> None:
        from seatrial.cli.progress import answer
        from seatrial.model.rules.upgrade import CONSENT_NEEDED
        from seatrial.upgrade.halting import HaltError

        if yes or (is_optional and not has_terminal()):
            if not is_optional:
                progress.note(f"{text} Going on, as --yes says.")
        elif not has_terminal():
            raise HaltError(CONSENT_NEEDED.finding(text))
        elif not await answer(progress, f"{text} {question}".strip()):
            raise HaltError(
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
    yes: bool
    discard_edits: bool = False

    def run(
        self,
        folder: Path,
        cluster: ClusterOptions,
        reporting: Reporting,
        goal: str,
        work: Callable[["Execution"], Awaitable[None]],
    ) -> int:
        from seatrial.cli.progress import drawn_progress
        from seatrial.cli.running import run_async
        from seatrial.kube.client import Client
        from seatrial.kube.kubeconfig import connect
        from seatrial.model.findings import Report, Severity
        from seatrial.storage.pacing import Limits
        from seatrial.upgrade.applying import Execution
        from seatrial.upgrade.execution.run import RunOptions

        refuse_namespace(cluster)
        options = RunOptions(self.settle, self.timeout, Limits(self.concurrency, self.max_rate), self.discard_edits)

        async def execute() -> Execution:
            async with Client(connect(cluster)) as client:
                with drawn_progress() as progress:
                    confirm, ask = asker(self.yes, progress, "", True), asker(self.yes, progress, "Is that done?")
                    execution = Execution(
                        client,
                        cluster,
                        folder,
                        options,
                        progress,
                        confirm,
                        ask,
                        self.yes or has_terminal(),
                        self.assume_suspended,
                    )
                    await work(execution)
                    return execution

        execution = run_async(execute())
        standing = execution.record.standing if execution.record else None
        is_refused = any(finding.severity is Severity.ERROR for finding in execution.findings)
        ending = (
            "The upgrade is still in place."
            if standing == "applied" and is_refused
            else _ENDINGS[standing].format(folder)
        )
        report = Report(
            execution.findings, extra={"outcome": standing or "refused", "record": str(folder)}, remarks=[ending]
        )
        # No severity or exception lets a refusal or a rollback pass for success.
        return reporting.finish(report, uses_settings=False) or int(is_refused or standing != goal)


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
    click.option("--assume-suspended", is_flag=True, help="A GitOps owner that lives in another cluster is suspended."),
    click.option("--yes", "-y", is_flag=True, help="Do not ask, and take a step that needs a person as done."),
)
