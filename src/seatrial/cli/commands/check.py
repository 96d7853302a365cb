import re
from dataclasses import replace
from pathlib import Path

import click

from seatrial.cli.options import SOURCE_HELP, SourceFlags, cluster_options, old_and_new_options
from seatrial.cli.release_option import release_name_option
from seatrial.cli.reporting import Reporting, copies_option, reporting_options
from seatrial.model.cluster_options import ClusterOptions

_FILE = click.Path(path_type=Path)


def _api_versions(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    """As with Helm, one flag may hold several, with commas."""
    names = tuple(name for text in given for name in text.split(","))
    for name in names:
        if not re.fullmatch(r"([a-z0-9][a-z0-9.-]*/)?v[0-9][a-z0-9]*(/[A-Z][A-Za-z0-9]*)?", name):
            raise click.BadParameter(f"write {name!r} as example.com/v1 or example.com/v1/Widget")
    return names


@click.command(epilog=SOURCE_HELP)
@click.argument("old", required=False)
@click.argument("new", required=False)
@click.option("--changed-since", metavar="REF", help="In place of OLD and NEW: find the upgrades in this repository.")
@click.option("--render", metavar="COMMAND", help="With --changed-since: your own renderer, which prints manifests.")
@click.option(
    "--resources", "-r", metavar="SOURCE", multiple=True, help="Your objects. [default: OLD, if it is a cluster]"
)
@click.option("--group-by", metavar="namespace|label:KEY", help="Give each namespace or team its own list.")
@click.option("--kube-version", metavar="1.MINOR", help="The sandbox's version. [default: the cluster's, or 1.34]")
@release_name_option
@click.option(
    "--api-versions",
    metavar="GROUP/VERSION[/KIND]",
    multiple=True,
    callback=_api_versions,
    help="An API that a chart may assume, when no cluster says so.",
)
@click.option("--run-operator", is_flag=True, help="Also run both releases' operators and webhooks, from their images.")
@click.option("--secret", "secrets", metavar="NAMESPACE/NAME", multiple=True, help="A Secret that they may have.")
@click.option("--conversion", type=_FILE, metavar="RULES", help="Judge the objects as these rules would convert them.")
@click.option("--conversion-webhook", metavar="URL", help="Convert through this webhook, and try round trips.")
@click.option("--conversion-webhook-ca", type=_FILE, metavar="FILE", help="The authority of its certificate.")
@click.option("--exhaustive", is_flag=True, help="Ask everything about every object, even where no change reaches.")
@click.option("--write-upgrade", type=_FILE, metavar="FILE", help="Also write a first Upgrade file, for `plan`.")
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
    render: str | None,
    resources: tuple[str, ...],
    group_by: str | None,
    kube_version: str | None,
    release: tuple[str, str] | None,
    api_versions: tuple[str, ...],
    run_operator: bool,
    secrets: tuple[str, ...],
    conversion: Path | None,
    conversion_webhook: str | None,
    conversion_webhook_ca: Path | None,
    exhaustive: bool,
    write_upgrade: Path | None,
    flags: SourceFlags,
    reporting: Reporting,
    copies: list[tuple[str, Path]],
    cluster: ClusterOptions,
) -> int:
    """Say what an upgrade does to your objects.

    A private kube-apiserver gets OLD and your objects. Your own Helm, or server-side apply, then upgrades it to NEW and
    rolls it back. No cluster is written to.

    In a GitOps repository, --changed-since origin/main finds OLD, NEW and your objects by itself.
    """
    from seatrial.check import first_upgrade
    from seatrial.check.check import check_sources
    from seatrial.cli.progress import drawn_progress
    from seatrial.cli.signals import run_async
    from seatrial.model.rules.crds import ROLLBACK_BLOCKED
    from seatrial.rehearsal.engine import RehearsalOptions
    from seatrial.rehearsal.operators.options import OperatorOptions
    from seatrial.sandbox.webhook_proxy import Webhook
    from seatrial.sources.upgrade import is_chart_path
    from seatrial.validation.checked_object import Grouping

    if render is not None and (changed_since is None or not render.strip()):
        raise click.UsageError("--render needs --changed-since, and a command")
    if changed_since is not None and release:
        raise click.UsageError("--changed-since finds the releases and their names; give no --release")
    if changed_since is not None and write_upgrade:
        raise click.UsageError("--write-upgrade needs OLD and NEW")
    if secrets and not run_operator:
        raise click.UsageError("--secret needs --run-operator")
    if conversion_webhook_ca and not conversion_webhook:
        raise click.UsageError("--conversion-webhook-ca needs --conversion-webhook")
    if changed_since is not None and (old is not None or flags != SourceFlags()):
        raise click.UsageError("--changed-since finds the releases and their values; give no OLD, NEW or flag for them")
    if changed_since is not None:
        reporting = reporting.of_base(changed_since)
    reading = reporting.reading(flags.options(cluster, kube_version))
    rules = None
    reading = replace(reading, release=release, api_versions=api_versions, render_command=render or "")
    if conversion:
        from seatrial.conversion.rules import load_rules

        rules = load_rules(conversion)
    options = RehearsalOptions(
        is_exhaustive=exhaustive,
        grouping=Grouping.parse(group_by) if group_by else None,
        webhook=Webhook(conversion_webhook, conversion_webhook_ca) if conversion_webhook else None,
        conversion=rules,
        operators=OperatorOptions(secrets, reading) if run_operator else None,
    )

    if changed_since is not None:
        from seatrial.gitops.change import open_change
        from seatrial.gitops.checking import check_change
        from seatrial.manifest_edit.convertible import convertible

        named = [flags.source(text) for text in resources]
        with (
            drawn_progress() as progress,
            open_change(changed_since, reading, progress, run_operator) as change,
        ):
            report = run_async(check_change(change, named, reading, options, progress))
        if not (resources or rules or render):
            report.extra |= convertible(report, *change.crd_releases())
        return reporting.finish(report, copies=copies)
    if old is None or new is None:
        raise click.UsageError("give OLD and NEW, or --changed-since REF")
    old, new = (f"helm:{text}" if is_chart_path(text) else text for text in (old, new))
    before, after, objects = flags.upgrade(old, new, resources)
    if write_upgrade:
        first_upgrade.require_writable(write_upgrade, after)
    with drawn_progress() as progress:
        report = run_async(check_sources(before, after, objects, reading, options, progress))
    if write_upgrade:
        first_upgrade.write_upgrade(write_upgrade, report.title, after, release, conversion)
        report.remarks.append(
            f"Wrote {write_upgrade}. Name its owners, then: seatrial plan {write_upgrade} --out plan.json"
        )
    elif any(finding.rule == ROLLBACK_BLOCKED.name for finding in report.findings):
        report.remarks.append("`seatrial plan` rehearses a way there and back. --write-upgrade FILE writes its input.")
    return reporting.finish(report, copies=copies)
