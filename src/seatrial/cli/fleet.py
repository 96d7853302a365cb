"""`plan`, `apply`, `rollback` and `status` for a fleet: their flags, and what they print."""

import os
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING

import click

from seatrial.cli.reporting import Reporting
from seatrial.cli.upgrade_options import RunFlags, asker, cluster_flags, refuse_namespace
from seatrial.model.cluster_options import ClusterOptions

if TYPE_CHECKING:
    from seatrial.model.progress import Progress
    from seatrial.upgrade.fleet.rollout import Rollout
    from seatrial.upgrade.formats.upgrade_file import UpgradeFile
    from seatrial.upgrade.planner import PlanOptions

_DEFAULT_PARALLEL = 3
parallel_option = click.option(
    "--parallel",
    type=click.IntRange(1, 32),
    metavar="N",
    default=_DEFAULT_PARALLEL,
    help=f"In a fleet, at most N clusters at once. [default: {_DEFAULT_PARALLEL}]",
)
# `plan` writes to no cluster, so only this machine bounds it. A rehearsal waits for its server half of the time.
plan_parallel_option = click.option(
    "--parallel",
    type=click.IntRange(1, 32),
    metavar="N",
    default=lambda: min(3 * (os.cpu_count() or 1), 8),
    help="In a fleet, at most N clusters at once. [default: 3 for each core, and at most 8]",
)


def _refuse_context(cluster: ClusterOptions) -> None:
    refuse_namespace(cluster)
    if cluster.context:
        raise click.UsageError("--context does not apply: a fleet's contexts are those in spec.clusters")


def plan_fleet(
    request: "UpgradeFile", options_of: Callable[["Progress"], "PlanOptions"], parallel: int, reporting: Reporting
) -> int:
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.output.pages import as_lines
    from seatrial.upgrade.fleet.planner import FleetPlanner
    from seatrial.upgrade.fleet.report import FleetSigningReport

    with drawn_progress() as progress:
        options = options_of(progress)
        _refuse_context(options.cluster)
        report, fleet = run_async(FleetPlanner(request, options, parallel, progress).run())
    report.title, report.extra = request.name, {"written": fleet is not None}
    if fleet:
        shown, out = FleetSigningReport.of(fleet, None), options.out
        keys = ("name", "planDigest", "signers", "clusters", "differences")
        report.title = shown.title
        report.extra |= {"plan": str(out)} | {key: value for key, value in shown.to_json().items() if key in keys}
        folder = fleet.path_of(fleet.plan.clusters[0]).parent
        report.remarks = [
            *as_lines(shown.overview()),
            f"Wrote {out}, and each cluster's plan in {folder}. For those who sign: seatrial report {out} -o html",
            f"Next: seatrial approve {out} --key KEY",
        ]
    else:
        report.outcome, report.remarks = "no plan", ["No plan was written."]
    return reporting.finish(report, uses_settings=False) or int(fleet is None)


def run_fleet(
    folder: Path,
    flags: RunFlags,
    cluster: ClusterOptions,
    reporting: Reporting,
    parallel: int,
    work: Callable[["Rollout"], Coroutine[object, object, None]],
) -> int:
    import contextlib
    from functools import partial

    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.model.findings import Gate
    from seatrial.upgrade.fleet.report import status_lines, title
    from seatrial.upgrade.fleet.rollout import Rollout

    _refuse_context(cluster)
    try:
        with drawn_progress() as progress:
            confirm, execution_of = asker(flags.yes, progress, "", True), partial(flags.execution, cluster, progress)
            words = [*flags.words, *([f"--parallel={parallel}"] if parallel != _DEFAULT_PARALLEL else [])]
            rollout = Rollout(folder, cluster, execution_of, parallel, progress, confirm, cluster_flags(cluster), words)
            run_async(work(rollout))
    except KeyboardInterrupt:
        # Whatever goes wrong here must not hide the interruption.
        with contextlib.suppress(Exception):
            print_status(folder, "text", to_stderr=True)
        raise
    report, record = rollout.findings.report(), rollout.record
    has_failed = report.fails(Gate.ERROR)
    if flags.dry_run:
        outcome, report.remarks = (
            "would-refuse" if has_failed else "would-apply",
            ["This was a dry run. Nothing was changed."],
        )
    elif record is None or record.record.damage():
        outcome, report.remarks = "refused", ["Nothing was changed."]
    else:
        rows = record.rows()
        outcome, report.remarks = record.outcome(rows), status_lines(record, rows)
        report.title, report.extra = title(record.fleet.plan), {"clusters": [row.to_json() for row in rows]}
    report.outcome = outcome.replace("-", " ")
    report.extra |= {"outcome": outcome, "record": str(folder)}
    return reporting.finish(report, uses_settings=False) or int(has_failed)


def print_status(folder: Path, output: str, to_stderr: bool = False) -> int:
    from seatrial.model.stopped import stop_on
    from seatrial.output.escaping import terminal
    from seatrial.output.json import dump
    from seatrial.upgrade.fleet.record import FleetRecord
    from seatrial.upgrade.fleet.report import status_lines, title
    from seatrial.upgrade.formats.record import RunStatus, is_locked

    was_running, record = is_locked(folder), FleetRecord(folder)
    is_running = was_running or is_locked(folder)
    stop_on([] if is_running else record.record.damage())
    rows = record.rows()
    outcome, name = record.outcome(rows), title(record.fleet.plan)
    if output == "json":
        commands = [] if is_running else [one.words for one in record.next_commands(rows)]
        data = {"format": 1, "title": name, "outcome": outcome, "running": is_running, "next": commands}
        click.echo(dump(data | {"clusters": [row.to_json() for row in rows]}), nl=False)
    else:
        headline = "RUNNING" if is_running else outcome.replace("-", " ").upper()
        lines = [name, headline, "", *status_lines(record, rows, is_running)]
        click.echo("\n".join(map(terminal, lines)), err=to_stderr)
    return int(not is_running and outcome not in (RunStatus.APPLIED, RunStatus.ROLLED_BACK))
