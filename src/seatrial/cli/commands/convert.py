import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from seatrial.cli.options import SourceFlags, cluster_options, old_and_new_options
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.model.cluster_options import ClusterOptions

if TYPE_CHECKING:
    from seatrial.conversion.reversal import AnyRules

_DIFF_COLORS = {"+": "green", "-": "red", "@": "cyan"}


@click.command()
@click.argument("arguments", nargs=-1, metavar="RULES PATH... | --suggest OLD NEW")
@click.option("--write", "-w", is_flag=True, help="Edit the files, in place of showing a diff.")
@click.option("--suggest", is_flag=True, help="Draft rules from the releases OLD and NEW, which are any sources.")
@click.option("--changed-since", metavar="REF", help="With --suggest: draft them from this repository's upgrades.")
@click.option("--reverse", is_flag=True, help="Take manifests back to the old version, after a rollback.")
@click.option("--to", metavar="GROUP/VERSION", multiple=True, help="With --reverse: which of several old versions.")
@reporting_options
@old_and_new_options
@cluster_options
def convert(
    arguments: tuple[str, ...],
    write: bool,
    suggest: bool,
    changed_since: str | None,
    reverse: bool,
    to: tuple[str, ...],
    reporting: Reporting,
    flags: SourceFlags,
    cluster: ClusterOptions,
) -> int:
    """Move manifests to a new schema, by the rules in a Conversion file.

    \b
    seatrial convert --suggest old/ new/ > rules.yaml    draft the rules
    seatrial convert rules.yaml apps/                    show the diff
    seatrial convert rules.yaml apps/ --write            edit the files
    seatrial convert rules.yaml apps/ --write --reverse  take them back

    Every byte that the rules do not touch stays. A file that cannot be converted whole is left as it was, and the
    exit status is 1.
    """
    if (to and not reverse) or (changed_since is not None and not suggest):
        raise click.UsageError("--to needs --reverse, and --changed-since needs --suggest")
    if suggest:
        sources = 2 if changed_since is None else 0
        if len(arguments) != sources or write or reverse or reporting.output not in ("text", "json"):
            raise click.UsageError(
                "--suggest takes OLD and NEW or --changed-since, and prints the rules as text or json"
            )
        return _suggest(arguments, changed_since, reporting, flags, cluster)
    if len(arguments) < 2:
        raise click.UsageError("give the rules file, and at least one file or folder")
    if "-" in arguments or flags != SourceFlags() or cluster != ClusterOptions():
        raise click.UsageError("convert edits files and folders; other sources and their flags are for --suggest")
    from seatrial.conversion.reversal import Reversal
    from seatrial.conversion.rules import load_rules

    rules = load_rules(Path(arguments[0]))
    return _convert(Reversal(rules, to) if reverse else rules, arguments[1:], write, reporting)


def _convert(rules: "AnyRules", paths: tuple[str, ...], write: bool, reporting: Reporting) -> int:
    from seatrial.cli.progress import drawn_progress
    from seatrial.manifest_edit.files import convert_paths
    from seatrial.output.escaping import terminal

    with drawn_progress() as progress:
        outcome = convert_paths(rules, paths, progress, write=write)
    report = outcome.report()
    if reporting.output == "text":
        for edit in outcome.edits:
            if write:
                click.echo(terminal(edit.name))
            else:
                _show(edit.diff)
        if outcome.edits:
            click.echo()
        if not report.findings:
            # "Compatible" would claim more than was looked at.
            click.echo("\n".join(map(terminal, report.remarks)))
            return 0
    return reporting.finish(report)


def _show(diff: str) -> None:
    """Into a pipe it goes byte for byte, so that it applies."""
    import os

    from seatrial.output.escaping import terminal

    if not sys.stdout.isatty():
        click.echo(diff.encode(), nl=False)
        return
    for line in diff.removesuffix("\n").split("\n"):
        color = None if os.environ.get("NO_COLOR") else _DIFF_COLORS.get(line[0])
        text = terminal(line.removesuffix("\r").expandtabs(4))
        click.echo(click.style(text, fg=color) if color else text)


def _suggest(
    sources: tuple[str, ...], reference: str | None, reporting: Reporting, flags: SourceFlags, cluster: ClusterOptions
) -> int:
    from seatrial.cli.signals import run_async
    from seatrial.conversion.suggest.releases import suggest
    from seatrial.model.text import pluralize
    from seatrial.output.json import dump
    from seatrial.sources.release import load_upgrade

    if reference is None:
        before, after, _ = flags.upgrade(sources[0], sources[1])
        suggestion = suggest(*run_async(load_upgrade(before, after, reporting.reading(flags.options(cluster)))))
    else:
        from seatrial.cli.progress import drawn_progress
        from seatrial.gitops.change import open_change

        reading = reporting.of_base(reference).reading(flags.options(cluster))
        with drawn_progress() as progress, open_change(reference, reading, progress) as change:
            suggestion = suggest(*change.crd_releases())
    click.echo(dump(suggestion.to_json()) if reporting.output == "json" else suggestion.to_yaml(), nl=False)
    click.echo(
        f"Drafted {pluralize(len(suggestion.rules), 'rule')}, with {pluralize(suggestion.gaps, 'gap')}.", err=True
    )
    return 0
