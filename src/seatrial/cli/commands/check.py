from pathlib import Path
from typing import TYPE_CHECKING

import click

from seatrial.cli.options import SOURCE_HELP, SourceFlags, cluster_options, old_and_new_options
from seatrial.cli.reporting import Reporting, copies_option, reporting_options
from seatrial.model.cluster_options import ClusterOptions

if TYPE_CHECKING:
    from seatrial.model.findings import Report

_FILE = click.Path(path_type=Path)


@click.command(epilog=SOURCE_HELP)
@click.argument("old", required=False)
@click.argument("new", required=False)
@click.option("--changed-since", metavar="REF", help="In place of OLD and NEW: find the upgrades in this repository.")
@click.option(
    "--resources", "-r", metavar="SOURCE", multiple=True, help="Your objects. [default: OLD, if it is a cluster]"
)
@click.option("--group-by", metavar="namespace|label:KEY", help="Give each namespace or team its own list.")
@click.option("--kube-version", metavar="1.MINOR", help="The sandbox's version. [default: the cluster's, or 1.34]")
@click.option("--conversion", type=_FILE, metavar="RULES", help="Judge the objects as these rules would convert them.")
@click.option("--conversion-webhook", metavar="URL", help="Convert through this webhook, and try round trips.")
@click.option("--conversion-webhook-ca", type=_FILE, metavar="FILE", help="The authority of its certificate.")
@click.option("--exhaustive", is_flag=True, help="Ask everything about every object, even where no change reaches.")
@old_and_new_options
@click.option(
    "--resources-values", metavar="FILE", multiple=True, help="For charts in --resources, in place of --values."
)
@reporting_options
@copies_option
@cluster_options
def check(
    old: str | None,
    new: str | None,
    changed_since: str | None,
    resources: tuple[str, ...],
    group_by: str | None,
    kube_version: str | None,
    conversion: Path | None,
    conversion_webhook: str | None,
    conversion_webhook_ca: Path | None,
    exhaustive: bool,
    flags: SourceFlags,
    reporting: Reporting,
    copies: list[tuple[str, Path]],
    cluster: ClusterOptions,
) -> int:
    """Say what an upgrade does to your objects.

    A private kube-apiserver gets the CRDs of OLD, your objects, and then the CRDs of NEW. No cluster is written to.

    In a GitOps repository, --changed-since origin/main finds OLD, NEW and your objects by itself.
    """
    from seatrial.check import check as checking
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.model.source import SourceForm
    from seatrial.rehearsal.engine import RehearsalOptions
    from seatrial.sandbox.webhook_proxy import Webhook
    from seatrial.sources.release import load_upgrade
    from seatrial.validation.checked_object import Grouping

    if conversion_webhook_ca and not conversion_webhook:
        raise click.UsageError("--conversion-webhook-ca needs --conversion-webhook")
    if changed_since is not None and (old is not None or flags != SourceFlags()):
        raise click.UsageError("--changed-since finds the releases and their values; give no OLD, NEW or flag for them")
    if changed_since is not None:
        reporting = reporting.of_base(changed_since)
    reading = reporting.reading(flags.options(cluster, kube_version))
    rules = None
    if conversion:
        from seatrial.conversion.rules import load_rules

        rules = load_rules(conversion)
    options = RehearsalOptions(
        is_exhaustive=exhaustive,
        grouping=Grouping.parse(group_by) if group_by else None,
        webhook=Webhook(conversion_webhook, conversion_webhook_ca) if conversion_webhook else None,
        conversion=rules,
    )

    if changed_since is not None:
        from seatrial.gitops.change import find_change
        from seatrial.gitops.checking import check_change
        from seatrial.gitops.crd_releases import crd_releases
        from seatrial.manifest_edit.convertible import convertible

        named = [flags.source(text) for text in resources]
        with drawn_progress() as progress:
            change = find_change(changed_since, reading, progress)
            report = run_async(check_change(change, named, reading, options, progress))
        if not (resources or rules):
            report.extra |= convertible(report, *crd_releases(change))
        return reporting.finish(report, copies=copies)
    if old is None or new is None:
        raise click.UsageError("give OLD and NEW, or --changed-since REF")
    before, after, objects = flags.upgrade(old, new, resources)
    objects = objects or ([before] if before.form is SourceForm.CLUSTER else [])

    async def run() -> "Report":
        with drawn_progress() as progress:
            return await checking.check(
                *await load_upgrade(before, after, reading), objects, reading, options, progress
            )

    return reporting.finish(run_async(run()), copies=copies)
