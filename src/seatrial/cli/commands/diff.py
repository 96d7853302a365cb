import click

from seatrial.cli.options import SOURCE_HELP, SourceFlags, cluster_options, old_and_new_options
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.model.cluster_options import ClusterOptions


@click.command(epilog=SOURCE_HELP)
@click.argument("old")
@click.argument("new")
@click.option("--witness", is_flag=True, help="Prove each breaking change with an object, on a private API server.")
@click.option("--kube-version", metavar="1.MINOR", help="The version of that server, and the one charts are told.")
@old_and_new_options
@reporting_options
@cluster_options
def diff(
    old: str,
    new: str,
    witness: bool,
    kube_version: str | None,
    flags: SourceFlags,
    reporting: Reporting,
    cluster: ClusterOptions,
) -> int:
    """Say what changed in the CRDs, and what that could break."""
    from seatrial.check.diff import diff as compare
    from seatrial.cli.signals import run_async
    from seatrial.model.source import SourceForm
    from seatrial.sources.release import load_upgrade, release_from_files

    before, after, _ = flags.upgrade(old, new)
    options = reporting.reading(flags.options(cluster, kube_version))
    if SourceForm.CLUSTER in (before.form, after.form):
        releases = run_async(load_upgrade(before, after, options))
    else:
        releases = release_from_files(before, options), release_from_files(after, options)
    if not witness:
        return reporting.finish(compare(*releases))

    from seatrial.check.witness import diff_with_witnesses
    from seatrial.cli.progress import drawn_progress

    with drawn_progress() as progress:
        report = run_async(diff_with_witnesses(*releases, kube_version, progress))
    return reporting.finish(report)
