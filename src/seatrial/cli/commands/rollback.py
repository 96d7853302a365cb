from pathlib import Path

import click

from seatrial.cli.fleet import parallel_option, run_fleet
from seatrial.cli.options import cluster_options
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.cli.upgrade_options import RunFlags, run_options
from seatrial.model.cluster_options import ClusterOptions


@click.command()
@click.argument("record", metavar="DIR", type=click.Path(path_type=Path))
@run_options
@click.option("--discard-edits", is_flag=True, help="Give up edits that cannot go back. The record keeps them.")
@click.option("--cluster", "only", metavar="NAME", help="Take back only this cluster of a fleet.")
@parallel_option
@cluster_options
@reporting_options
def rollback(
    record: Path, flags: RunFlags, only: str | None, parallel: int, cluster: ClusterOptions, reporting: Reporting
) -> int:
    """Restore the operator, the CRDs and the objects from a record.

    Edits made since the upgrade are converted back. It can be killed and run again.
    """
    from seatrial.upgrade.fleet.record import FleetRecord

    if FleetRecord.is_in(record):
        return run_fleet(record, flags, cluster, reporting, parallel, lambda rollout: rollout.roll_back(only))
    if only is not None:
        raise click.UsageError("--cluster is for the record of a fleet; choose one cluster with --context")
    return flags.run(record, cluster, reporting, "rolled-back", lambda execution: execution.roll_back())
