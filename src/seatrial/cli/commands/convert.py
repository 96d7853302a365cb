import sys
from pathlib import Path

import click

from seatrial.cli.options import SourceFlags, cluster_options, old_and_new_options
from seatrial.cli.reporting import Reporting, reporting_options
from seatrial.model.cluster_options import ClusterOptions

_DIFF_COLORS = {"+": "green", "-": "red", "@": "cyan"}


@click.command()
@click.argument("arguments", nargs=-1, metavar="RULES PATH... | --suggest OLD NEW")
@click.option("--write", "-w", is_flag=True, help="Edit the files, in place of showing a diff.")
@click.option("--suggest", is_flag=True, help="Draft rules from the releases OLD and NEW, which are any sources.")
@reporting_options
@old_and_new_options
@cluster_options
def convert(
    arguments: tuple[str, ...],
    write: bool,
    suggest: bool,
    reporting: Reporting,
    flags: SourceFlags,
    cluster: ClusterOptions,
) -> int:
    """Move manifests to a new schema, by the rules in a Conversion file.

    \b
    seatrial convert --suggest old/ new/ > rules.yaml    draft the rules
    seatrial convert rules.yaml apps/                    show the diff
    seatrial convert rules.yaml apps/ --write            edit the files

    Every byte that the rules do not touch stays. A file that cannot be converted whole is left as it was, and the
    exit status is 1.
    """
    if suggest:
        if len(arguments) != 2 or write or reporting.output not in ("text", "json"):
            raise click.UsageError("--suggest takes OLD and NEW, and prints the rules as text or json")
        return _suggest(arguments[0], arguments[1], reporting, flags, cluster)
    if len(arguments) < 2:
        raise click.UsageError("give the rules file, and at least one file or folder")
    if "-" in arguments or flags != SourceFlags() or cluster != ClusterOptions():
        raise click.UsageError("convert edits files and folders; other sources and their flags are for --suggest")
    return _convert(Path(arguments[0]), arguments[1:], write, reporting)


def _convert(rules: Path, paths: tuple[str, ...], write: bool, reporting: Reporting) -> int:
    from seatrial.cli.progress import drawn_progress
    from seatrial.conversion.rules import load_rules
    from seatrial.manifest_edit.files import convert_paths
    from seatrial.output.escaping import terminal

    with drawn_progress() as progress:
        outcome = convert_paths(load_rules(rules), paths, progress, write=write)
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


def _suggest(old: str, new: str, reporting: Reporting, flags: SourceFlags, cluster: ClusterOptions) -> int:
    from seatrial.cli.signals import run_async
    from seatrial.conversion.suggest.releases import suggest
    from seatrial.model.text import pluralize
    from seatrial.output.json import dump
    from seatrial.sources.release import load_upgrade

    before, after, _ = flags.upgrade(old, new)
    suggestion = suggest(*run_async(load_upgrade(before, after, reporting.reading(flags.options(cluster)))))
    click.echo(dump(suggestion.to_json()) if reporting.output == "json" else suggestion.to_yaml(), nl=False)
    click.echo(
        f"Drafted {pluralize(len(suggestion.rules), 'rule')}, with {pluralize(suggestion.gaps, 'gap')}.", err=True
    )
    return 0
