import sys
from datetime import UTC, datetime

import click

from seatrial.cli.options import bundle, impersonation_options, kubeconfig_option
from seatrial.cli.reporting import Reporting, reporting_options_for
from seatrial.model.cluster_options import ClusterOptions


@click.command()
@click.option(
    "--context", "contexts", metavar="NAME", multiple=True, help="A kubeconfig context. [default: the current one]"
)
@click.option("--all-contexts", is_flag=True, help="Read every context of the kubeconfig.")
@bundle("cluster", ClusterOptions, kubeconfig_option, *impersonation_options)
@reporting_options_for("text", "table", "json", "markdown", "csv")
def inventory(contexts: tuple[str, ...], all_contexts: bool, cluster: ClusterOptions, reporting: Reporting) -> int:
    """List the operators of each cluster, and what will hurt at their next upgrade. It only reads."""
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.inventory.clusters import Cluster, report_of, take_inventory
    from seatrial.inventory.formats import render
    from seatrial.kube.kubeconfig import context_names
    from seatrial.model.errors import SeatrialError
    from seatrial.model.findings import Gate

    if contexts and all_contexts:
        raise click.UsageError("give --context or --all-contexts, not both")

    async def work() -> list[Cluster]:
        with drawn_progress() as progress:
            return await take_inventory(cluster, context_names(cluster) if all_contexts else contexts, progress)

    clusters = run_async(work())
    report = report_of(clusters, cluster)
    if reporting.settings:
        report = reporting.settings.apply(report, datetime.now(UTC).date())
    for text in render(reporting.output, report, clusters, reporting.verbose):
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()
    if not any(one.is_listed for one in clusters):
        raise SeatrialError("the CRDs of no cluster could be listed; the report says why")
    return int(report.fails(Gate(reporting.fail_on)))
