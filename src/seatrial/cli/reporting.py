"""Prints what a command found or made, by the flags that choose the format and the exit status."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from seatrial.cli.options import Command, bundle, output_option
from seatrial.output import FORMATS, RenderOptions, render

if TYPE_CHECKING:
    from seatrial.model.findings import Finding, Report
    from seatrial.model.settings import Settings
    from seatrial.model.source import SourceOptions

_DEFAULT_SETTINGS = Path("seatrial.yaml")


@dataclass(frozen=True)
class Reporting:
    output: str
    fail_on: str
    settings_file: Path | None
    verbose: bool
    # In the check of a pull request, these are the base's settings, and the findings about its changes to them.
    base: "tuple[Settings | None, list[Finding]] | None" = None

    def __post_init__(self) -> None:
        _ = self.settings  # A mistake in the file should show before the work, not after it.

    @cached_property
    def settings(self) -> "Settings | None":
        return self.base[0] if self.base else load_settings(self.settings_file)

    def of_base(self, reference: str) -> "Reporting":
        from seatrial.gitops.base_settings import base_settings

        return replace(self, base=base_settings(reference, self.settings_file or _DEFAULT_SETTINGS, self.settings))

    def reading(self, options: "SourceOptions") -> "SourceOptions":
        return self.settings.reading(options) if self.settings else options

    def finish(self, report: "Report", uses_settings: bool = True, copies: Sequence[tuple[str, Path]] = ()) -> int:
        """Prints the report, writes it to each of `copies` in that one's format, and returns the exit status."""
        from seatrial.model.findings import Gate

        if self.base:
            report = replace(report, findings=report.findings + self.base[1])
        if self.settings and uses_settings:
            report = self.settings.apply(report, datetime.now(UTC).date())
        options = RenderOptions(
            verbose=self.verbose,
            color=sys.stdout.isatty() and not os.environ.get("NO_COLOR"),
            width=min(max(shutil.get_terminal_size((120, 0)).columns, 60), 120),
            fail_on=self.fail_on,
        )
        click.echo(render(self.output, report, options).encode(sys.stdout.encoding, "backslashreplace"), nl=False)
        for output, file in copies:
            file.write_text(render(output, report, replace(options, color=False)), "utf-8", "backslashreplace")
        return int(report.fails(Gate(self.fail_on)))


def load_settings(file: Path | None = None) -> "Settings | None":
    if not (file or _DEFAULT_SETTINGS.exists()):
        return None
    if not (file or _DEFAULT_SETTINGS.resolve().is_relative_to(Path.cwd())):
        # A pull request can add the link, and a mistake in the file is quoted.
        raise click.UsageError(f"{_DEFAULT_SETTINGS} leads out of this folder; to use it, name it with --settings")
    from seatrial.model.settings import Settings
    from seatrial.model.user_files import load

    return load(file or _DEFAULT_SETTINGS, Settings)[0]


def print_manifests(objects: list[dict[str, Any]], output: str) -> None:
    """Prints objects for `kubectl apply`."""
    from seatrial.conversion import yaml_text
    from seatrial.output.json import dump

    as_list = {"apiVersion": "v1", "kind": "List", "items": objects}
    click.echo(dump(as_list) if output == "json" else "---\n".join(map(yaml_text.document, objects)), nl=False)


def _copies(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[tuple[str, Path]]:
    copies = [(output, Path(file)) for output, _, file in (text.partition("=") for text in given)]
    if not all(output in FORMATS and not file.is_dir() and file.parent.is_dir() for output, file in copies):
        raise click.BadParameter(f"write FORMAT=FILE, with one of {', '.join(FORMATS)}, and a folder that exists")
    return copies


copies_option = click.option(
    "--write", "copies", metavar="FORMAT=FILE", multiple=True, callback=_copies, help="Also write the report to a file."
)
_REPORTING_OPTIONS = (
    click.option(
        "--fail-on",
        type=click.Choice(["error", "unverified", "warning", "info", "never"]),
        default="error",
        help="Exit 1 on a finding at least this grave; `unverified` adds to errors what could not be checked. "
        "[default: error]",
    ),
    click.option(
        "--settings",
        "settings_file",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Severities, exceptions and mirrors. [default: seatrial.yaml, if it is there]",
    ),
    click.option("--verbose", "-v", is_flag=True, help="Show every entry and every object."),
)


def reporting_options_for(*formats: str) -> Callable[[Command], Command]:
    return bundle("reporting", Reporting, output_option(*formats), *_REPORTING_OPTIONS)


reporting_options = reporting_options_for(*FORMATS)
