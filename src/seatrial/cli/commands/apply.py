from pathlib import Path

import click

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
@run_options
@cluster_options
@reporting_options
def apply(
    plan: Path,
    allowed_signers: Path,
    revoked_keys: Path | None,
    record: Path,
    flags: RunFlags,
    cluster: ClusterOptions,
    reporting: Reporting,
) -> int:
    """Carry out a signed plan, and roll back if it fails.

    It refuses before any write unless all is as it was signed. Killed at any point, the same command resumes.
    """
    from seatrial.upgrade.formats.signatures import Trust

    trust = Trust(allowed_signers, revoked_keys)
    return flags.run(record, cluster, reporting, "applied", lambda execution: execution.apply(plan, trust))
