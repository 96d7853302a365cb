import click

from seatrial.cli.options import cluster_options
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.cli.source_options import SOURCE_HELP, SourceFlags, upgrade_options
from seatrial.model.cluster_options import ClusterOptions


@click.command(epilog=SOURCE_HELP)
@click.argument("old")
@click.argument("new")
@click.option("--kube-version", metavar="1.MINOR", help="The Kubernetes version that charts are rendered for.")
@upgrade_options
@reporting_options
@cluster_options
def diff(
    old: str, new: str, kube_version: str | None, flags: SourceFlags, reporting: Reporting, cluster: ClusterOptions
) -> int:
    """Say what changed in the CRDs, and what that could break."""
    from seatrial.check.diff import diff as compare
    from seatrial.cli.running import run_async
    from seatrial.sources.release import load_upgrade, release_from_files
    from seatrial.sources.spec import Form

    before, after, _ = flags.upgrade(old, new)
    options = flags.options(cluster, kube_version)
    if Form.CLUSTER in (before.form, after.form):
        return reporting.finish(compare(*run_async(load_upgrade(before, after, options))))
    return reporting.finish(compare(release_from_files(before, options), release_from_files(after, options)))
