import click

from seatrial.cli.options import (
    SOURCE_HELP,
    SourceFlags,
    bundle,
    cluster_options,
    duration,
    release_options,
)
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.model.cluster_options import ClusterOptions
from seatrial.storage.etcd_options import EtcdOptions

_CERTIFICATE_FILE = click.Path(exists=True, dir_okay=False)


def check_etcd_flags(etcd: EtcdOptions) -> None:
    if etcd.endpoints is not None and not etcd.endpoints.strip():
        raise click.UsageError("--etcd-endpoints is empty; is a variable in the command not set?")
    if (etcd.cacert or etcd.cert or etcd.key) and not etcd.endpoints:
        raise click.UsageError("--cacert, --cert and --key are for etcd, and need --etcd-endpoints")
    if etcd.key and not etcd.cert:
        raise click.UsageError("--key needs --cert")


etcd_options = bundle(
    "etcd",
    EtcdOptions,
    click.option("--etcd-endpoints", "endpoints", metavar="URLS", help="Read etcd itself, for exact counts."),
    click.option("--cacert", type=_CERTIFICATE_FILE, help="The authority of etcd's certificate."),
    click.option("--cert", type=_CERTIFICATE_FILE, help="A client certificate for etcd."),
    click.option("--key", type=_CERTIFICATE_FILE, help="Its key."),
    click.option(
        "--etcd-prefix", "prefix", metavar="PATH", default="/registry", help="The API server's. [default: /registry]"
    ),
)


@click.command(epilog=SOURCE_HELP)
@click.argument("resources", metavar="[CRD]...", nargs=-1)
@click.option("--for", "new", metavar="NEW", help="The next release, as a source. Exit 1 if storage blocks it.")
@click.option("--observe", type=duration, default="0s", help="Watch the metrics this long for requests. [default: 0s]")
@etcd_options
@release_options
@cluster_options
@reporting_options
def storage(
    resources: tuple[str, ...],
    new: str | None,
    observe: float,
    etcd: EtcdOptions,
    flags: SourceFlags,
    cluster: ClusterOptions,
    reporting: Reporting,
) -> int:
    """Show what is stored at which version, and who still uses an old one. It only reads."""
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.kube.client import Client
    from seatrial.kube.kubeconfig import resolve_target
    from seatrial.model.findings import Report
    from seatrial.sources.release import load_release
    from seatrial.storage.stored_versions import StorageQuery, report_storage

    check_etcd_flags(etcd)
    reading = reporting.reading(flags.options(cluster))

    async def work() -> Report:
        target = resolve_target(cluster)
        release = None if new is None else await load_release(flags.source(new), reading)
        query = StorageQuery(resources, flags.groups, release, etcd, cluster.namespace, observe, reporting.verbose)
        async with Client(target) as client:
            with drawn_progress() as progress:
                return await report_storage(client, query, progress)

    return reporting.finish(run_async(work()))
