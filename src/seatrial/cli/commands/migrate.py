import gc
from pathlib import Path

import click

from seatrial.cli.options import cluster_options
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.cli.storage_options import confirm, default_save_file, duration, yes_option
from seatrial.model.cluster_options import ClusterOptions


@click.command()
@click.argument("resources", metavar="[RESOURCE]...", nargs=-1)
@click.option("--all", "every_crd", is_flag=True, help="Every CRD of the cluster.")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and write nothing.")
@click.option("--allow-loss", is_flag=True, help="Also rewrite objects that lose a value, after saving them to a file.")
@click.option(
    "--save-to",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="The file that they are added to. [default: seatrial-saved-TIME.jsonl]",
)
@click.option(
    "--settle", type=duration, help="How long late writes get to land. [default: the server's request timeout]"
)
@click.option("--max-rate", type=click.FloatRange(min=0.001), metavar="N", help="At most N requests a second.")
@click.option(
    "--concurrency", type=click.IntRange(1, 100), metavar="N", default=32, help="At most N at once. [default: 32]"
)
@click.option("--even-if-trimmed", is_flag=True, help="Rewrite a CRD's objects whatever its storedVersions say.")
@yes_option
@cluster_options
@reporting_options
def migrate(
    resources: tuple[str, ...],
    every_crd: bool,
    dry_run: bool,
    allow_loss: bool,
    save_to: Path | None,
    settle: float | None,
    max_rate: float | None,
    concurrency: int,
    even_if_trimmed: bool,
    yes: bool,
    cluster: ClusterOptions,
    reporting: Reporting,
) -> int:
    """Rewrite stored objects at the storage version, without loss.

    A RESOURCE is a CRD, such as widgets.example.com, or a built-in resource, such as secrets. Once every object of a
    CRD is proved to be rewritten, its status.storedVersions is trimmed. It can be killed and run again.
    """
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.running import run_async
    from seatrial.kube.client import PATIENT, Client
    from seatrial.kube.kubeconfig import connect
    from seatrial.model.findings import Report
    from seatrial.model.text import listing
    from seatrial.storage import migrate as migrating
    from seatrial.storage.carrying import Permissions
    from seatrial.storage.migration import Options
    from seatrial.storage.pacing import Limits
    from seatrial.storage.saving import SavedObjects

    if not (resources or every_crd):
        raise click.UsageError("name the resources to migrate, or pass --all; `seatrial storage` shows which need it")
    permissions = Permissions(SavedObjects(save_to or default_save_file()), dry_run, allow_loss)
    options = Options(permissions, Limits(concurrency, max_rate), settle, cluster.namespace, even_if_trimmed)

    async def work() -> Report:
        async with Client(connect(cluster)) as client:
            targets = await migrating.find_targets(client, resources, every_crd)
            names = listing(target.resource.name for target in targets)
            confirm(
                f"Rewrite the objects of {names} in cluster {client.connection.name}?", yes or dry_run or not targets
            )
            # The cluster has answered, so from here on silence is more likely a restart than a mistake.
            client.retries = PATIENT
            with drawn_progress() as progress:
                return await migrating.migrate(client, targets, options, progress)

    # Pages of objects hold no cycles, and the collector would walk each of them again and again.
    gc.set_threshold(100_000)
    report = run_async(work())
    # No severity or exception makes a partial migration whole.
    return reporting.finish(report) or int(not report.extra["complete"])
