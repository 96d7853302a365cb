import click

from seatrial.cli.commands.storage import check_etcd_flags, etcd_options
from seatrial.cli.options import (
    SOURCE_HELP,
    SourceFlags,
    cluster_options,
    confirm,
    default_save_file,
    duration,
    release_options,
    yes_option,
)
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.model.cluster_options import ClusterOptions
from seatrial.storage.etcd_options import EtcdOptions


@click.command(epilog=SOURCE_HELP)
@click.argument("crd")
@click.argument("version")
@click.option("--resources", metavar="SOURCE", multiple=True, help="Manifests, to show that they have moved on.")
@click.option("--force", is_flag=True, help="Go ahead although clients depend on it. Stored objects still refuse.")
@click.option("--allow-loss", is_flag=True, help="Also rewrite objects that lose a value, after saving them to a file.")
@click.option("--dry-run", is_flag=True, help="Say whether it could be retired, and write nothing.")
@click.option("--observe", type=duration, default="5s", help="Watch the metrics this long for requests. [default: 5s]")
@yes_option
@etcd_options
@release_options
@cluster_options
@reporting_options
def retire(
    crd: str,
    version: str,
    resources: tuple[str, ...],
    force: bool,
    allow_loss: bool,
    dry_run: bool,
    observe: float,
    yes: bool,
    etcd: EtcdOptions,
    flags: SourceFlags,
    cluster: ClusterOptions,
    reporting: Reporting,
) -> int:
    """Stop serving an old version of a CRD, then remove it.

    It refuses while objects may be stored at VERSION, or a client still depends on it.
    """
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.kube.client import Client
    from seatrial.kube.kubeconfig import resolve_target
    from seatrial.rewrite.migrator import WriteOptions
    from seatrial.rewrite.saved_objects import SavedObjects
    from seatrial.storage import retire as retiring

    check_etcd_flags(etcd)
    if cluster.namespace:
        raise click.UsageError("a version is retired for the whole cluster, so --namespace does not apply")
    sources = [flags.source(text) for text in resources]
    version = version.rpartition("/")[2]
    write_options = WriteOptions(SavedObjects(default_save_file()), dry_run, allow_loss)
    reading = reporting.reading(flags.options(cluster))
    request = retiring.RetireOptions(crd, version, write_options, sources, reading, etcd, observe, force)

    async def work() -> retiring.RetireResult:
        async with Client(resolve_target(cluster)) as client:
            confirm(f"Retire {version} of {crd} in cluster {client.target.name}, if it is unused?", yes or dry_run)
            with drawn_progress() as progress:
                return await retiring.retire(client, request, progress)

    result = run_async(work())
    return reporting.finish(result.report) or int(result.is_refused)
