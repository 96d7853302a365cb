import click

from seatrial.cli.options import cluster_options, full_resource_names
from seatrial.cli.reporting import Reporting, print_manifests, reporting_options
from seatrial.kube.roles import ROLES
from seatrial.model.cluster_options import ClusterOptions


@click.command()
@click.option(
    "--for",
    "commands",
    type=click.Choice(list(ROLES)),
    multiple=True,
    help="Fail unless this command can run on the cluster.",
)
@click.option(
    "--resource",
    "resources",
    metavar="NAME",
    multiple=True,
    callback=full_resource_names,
    help="What it is to run on, as widgets.example.com or '*.example.com'. [default: everything]",
)
@click.option("--print-role", is_flag=True, help="Print the least-privilege role of each command in --for.")
@click.option(
    "--fill-cache", is_flag=True, help="Download the sandbox's programs now, as for a machine with no network."
)
@click.option("--kube-version", "versions", metavar="1.MINOR", multiple=True, help="For --fill-cache. [default: 1.34]")
@cluster_options
@reporting_options
def doctor(
    commands: tuple[str, ...],
    resources: tuple[str, ...],
    print_role: bool,
    fill_cache: bool,
    versions: tuple[str, ...],
    cluster: ClusterOptions,
    reporting: Reporting,
) -> int:
    """Say what is missing here, and how to get it: programs, reach and permissions."""
    from seatrial import doctor as checks
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.kube.roles import role_manifests
    from seatrial.model.findings import Report

    if versions and not fill_cache:
        raise click.UsageError("--kube-version is for --fill-cache")
    if print_role:
        if not commands or not (resources or all(one.startswith(("authz", "diff")) for one in commands)):
            raise click.UsageError("--print-role needs --for COMMAND, and --resource for what it is to run on")
        print_manifests(
            [data for one in commands for data in role_manifests(one, resources, f"seatrial-{one}")], reporting.output
        )
        return 0
    report = Report([])

    async def work() -> None:
        with drawn_progress() as progress:
            if fill_cache:
                await checks.fill_cache(versions, report, progress)
                return
            report.findings += checks.missing_programs()
            if not commands or {"check", "plan", "apply"}.intersection(commands):
                await checks.check_sandbox(report, progress)
            if not commands or {"check", "plan"}.intersection(commands):
                await checks.check_confinement(report)
            await checks.check_cluster(cluster, commands, resources or ("*.*",), report)

    run_async(work())
    return reporting.finish(report)
