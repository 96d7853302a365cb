from pathlib import Path

import click

from seatrial.cli.options import FILE, cluster_options, concurrency_option, duration, max_rate_option, yes_option
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.model.cluster_options import ClusterOptions


@click.command()
@click.argument("crds", metavar="CRD...", nargs=-1, required=True)
@click.option("--conversion", type=FILE, metavar="RULES", help="Convert the objects in Helm's records by these rules.")
@click.option("--from", "sources", metavar="VERSION", multiple=True, help="Leave this version. [default: old ones]")
@click.option("--to", "goal", metavar="VERSION", help="Move to this served version. [default: the storage version]")
@click.option("--dry-run", is_flag=True, help="Say what would move, and write nothing.")
@click.option("--timeout", type=duration, default="2m", help="How long to wait for a running Helm. [default: 2m]")
@max_rate_option
@concurrency_option
@yes_option
@cluster_options
@reporting_options
def repair(
    crds: tuple[str, ...],
    conversion: Path | None,
    sources: tuple[str, ...],
    goal: str | None,
    dry_run: bool,
    timeout: float,
    max_rate: float | None,
    concurrency: int,
    yes: bool,
    cluster: ClusterOptions,
    reporting: Reporting,
) -> int:
    """Move Helm releases and owner references to a served version.

    It converts the objects in Helm's records, so that `helm upgrade` works once their old version is gone. It can be
    killed and run again.
    """
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.cli.upgrade_options import asker
    from seatrial.conversion.rules import Rules, load_rules
    from seatrial.kube.client import Client
    from seatrial.kube.kubeconfig import resolve_target
    from seatrial.model.findings import Gate, Report
    from seatrial.model.stopped import UpgradeStoppedError
    from seatrial.rewrite.limiter import Limits
    from seatrial.upgrade import repair as repairing

    rules = load_rules(conversion) if conversion else Rules([])

    async def work() -> Report:
        async with Client(resolve_target(cluster)) as client:
            with drawn_progress() as progress:
                options = repairing.RepairOptions(
                    crds,
                    asker(yes, progress, "", is_optional=True),
                    rules,
                    [version.rpartition("/")[2] for version in sources],
                    goal and goal.rpartition("/")[2],
                    cluster.namespace,
                    dry_run,
                    timeout,
                    Limits(concurrency, max_rate),
                )
                try:
                    return await repairing.repair(client, options, progress)
                except UpgradeStoppedError as error:
                    return Report(error.findings, outcome="refused")

    report = run_async(work())
    # No severity or exception lets a dependant that is still stranded pass for repaired.
    return reporting.finish(report) or int(report.fails(Gate.ERROR))
