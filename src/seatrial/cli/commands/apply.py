from pathlib import Path

import click

from seatrial.cli.fleet import parallel_option, run_fleet
from seatrial.cli.options import FILE, cluster_options
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.cli.upgrade_options import RunFlags, run_options
from seatrial.model.cluster_options import ClusterOptions


@click.command()
@click.argument("plan", type=click.Path(path_type=Path))
@click.option("--allowed-signers", required=True, type=FILE, help="Whose keys count, in ssh-keygen's format.")
@click.option("--revoked-keys", type=FILE, help="Keys that no longer count, in ssh-keygen's format.")
@click.option(
    "--record", required=True, type=click.Path(path_type=Path), metavar="DIR", help="For the snapshot and the journal."
)
@click.option("--dry-run", is_flag=True, help="Give every refusal that `apply` would give now, and write nothing.")
@parallel_option
@click.option("--retry", is_flag=True, help="In a fleet, make a further attempt in each cluster that was rolled back.")
@run_options
@cluster_options
@reporting_options
def apply(
    plan: Path,
    allowed_signers: Path,
    revoked_keys: Path | None,
    record: Path,
    parallel: int,
    retry: bool,
    flags: RunFlags,
    cluster: ClusterOptions,
    reporting: Reporting,
) -> int:
    """Carry out a signed plan, and roll back if it fails.

    It refuses before any write unless all is as it was signed. Killed at any point, the same command resumes.
    """
    from seatrial.upgrade.formats.fleet_plan import FleetFile
    from seatrial.upgrade.formats.signatures import Trust

    trust = Trust(allowed_signers, revoked_keys)
    if fleet := FleetFile.read(plan):
        return run_fleet(
            record,
            flags,
            cluster,
            reporting,
            parallel,
            lambda rollout: rollout.apply(fleet, trust, flags.dry_run, retry),
        )
    if retry:
        raise click.UsageError("--retry is for a fleet; to try one cluster again, name a new --record folder")
    return flags.run(record, cluster, reporting, "applied", lambda execution: execution.apply(plan, trust))
