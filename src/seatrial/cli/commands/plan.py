from pathlib import Path

import click

from seatrial.cli.fleet import plan_fleet, plan_parallel_option
from seatrial.cli.options import FILE, cluster_options
from seatrial.cli.release_option import release_name_option
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.cli.upgrade_options import asker, refuse_namespace
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.progress import Progress


@click.command()
@click.argument("upgrade", type=click.Path(path_type=Path))
@click.option(
    "--out", required=True, type=click.Path(dir_okay=False, path_type=Path), metavar="PLAN", help="Where to write it."
)
@release_name_option
@click.option("--conversion-webhook", metavar="URL", help="In the sandbox, convert through this webhook.")
@click.option("--conversion-webhook-ca", type=FILE, metavar="FILE", help="The authority of its certificate.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before an operator is started.")
@plan_parallel_option
@cluster_options
@reporting_options
def plan(
    upgrade: Path,
    out: Path,
    release: tuple[str, str] | None,
    conversion_webhook: str | None,
    conversion_webhook_ca: Path | None,
    yes: bool,
    parallel: int,
    cluster: ClusterOptions,
    reporting: Reporting,
) -> int:
    """Find an order that works, and write it down for signing.

    UPGRADE is a file of kind Upgrade. It is rehearsed, with its rollback, on a mirror: your cluster is only read.
    """
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.model.document import digest_of
    from seatrial.model.durable import write_atomically
    from seatrial.output.pages import Section, as_lines
    from seatrial.sandbox.webhook_proxy import Webhook
    from seatrial.upgrade.formats.upgrade_file import UpgradeFile
    from seatrial.upgrade.planner import PlanOptions, make_plan
    from seatrial.upgrade.planning.helm_release import with_release
    from seatrial.upgrade.reports import plan_report

    refuse_namespace(cluster)
    if not out.absolute().parent.is_dir() or out.resolve() == upgrade.resolve():
        raise click.UsageError(f"--out: {out} is the Upgrade file itself, or its folder does not exist")
    upgrade_file = UpgradeFile.load(upgrade)
    if release:
        upgrade_file = with_release(upgrade_file, *release)
    webhook = Webhook(conversion_webhook, conversion_webhook_ca) if conversion_webhook else None

    def options_of(progress: Progress) -> PlanOptions:
        return PlanOptions(cluster, out, asker(yes, progress, "Go ahead?"), reporting.settings, webhook)

    if upgrade_file.spec.clusters:
        return plan_fleet(upgrade_file, options_of, parallel, reporting)
    with drawn_progress() as progress:
        planned = run_async(make_plan(upgrade_file, options_of(progress), progress))
    report, made = planned.report(reporting.settings), planned.plan
    report.title = plan_report.title(made) if made else upgrade_file.name
    report.extra |= {"written": planned.is_whole} | (plan_report.summary_of(made) if made else {})
    if made and planned.is_whole:
        content = planned.encode()
        write_atomically(out, content, 0o644)
        report.extra |= {"plan": str(out), "planDigest": digest_of(content)}
        sections = [
            plan_report.matrix(made),
            plan_report.steps(made),
            Section(plan_report.ROLLBACK_TEST, [plan_report.about_rollback_test(made)]),
            plan_report.owners(made, 3),
            plan_report.git(made),
        ]
        remarks = [*as_lines(sections), f"Wrote {out}. For those who sign: seatrial report {out} -o html"]
        remarks.append(f"Next: seatrial approve {out} --key KEY")
    else:
        report.outcome = "no plan"
        remarks = [*as_lines([plan_report.matrix(made)] if made else []), "No plan was written."]
    report.remarks = remarks + report.remarks
    return reporting.finish(report, uses_settings=False) or int(not planned.is_whole)
