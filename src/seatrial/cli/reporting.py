"""The flags and the last step of every command that reports findings."""

import importlib
import os
import shutil
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import click

from seatrial.cli.options import bundle

if TYPE_CHECKING:
    from seatrial.model.findings import Report
    from seatrial.model.settings import Settings

FORMATS = ("text", "json", "markdown", "sarif", "junit", "github")
_DEFAULT_SETTINGS = Path("seatrial.yaml")


@dataclass(frozen=True)
class Reporting:
    output: str
    fail_on: str
    settings_file: Path | None
    verbose: bool

    def __post_init__(self) -> None:
        _ = self.settings  # A mistake in the file should show before the work, not after it.

    @cached_property
    def settings(self) -> "Settings | None":
        if not (self.settings_file or _DEFAULT_SETTINGS.exists()):
            return None
        from seatrial.model.settings import Settings
        from seatrial.model.user_files import load

        return load(self.settings_file or _DEFAULT_SETTINGS, Settings)[0]

    def finish(self, report: "Report", uses_settings: bool = True) -> int:
        """Prints the report, and returns the exit status."""
        from seatrial.model.findings import Severity
        from seatrial.output.view import View

        if self.settings and uses_settings:
            report = self.settings.apply(report, datetime.now(UTC).date())
        view = View(
            verbose=self.verbose,
            color=sys.stdout.isatty() and not os.environ.get("NO_COLOR"),
            width=min(max(shutil.get_terminal_size((120, 0)).columns, 60), 120),
            fail_on=None if self.fail_on == "never" else Severity(self.fail_on),
        )
        text = importlib.import_module(f"seatrial.output.{self.output}").render(report, view)
        click.echo(text.encode(sys.stdout.encoding, "backslashreplace"), nl=False)
        return int(view.fail_on is not None and report.reaches(view.fail_on))


reporting_options = bundle(
    "reporting",
    Reporting,
    click.option("--output", "-o", type=click.Choice(FORMATS), default="text", help="The format. [default: text]"),
    click.option(
        "--fail-on",
        type=click.Choice(["error", "warning", "info", "never"]),
        default="error",
        help="Exit 1 on a finding at least this grave. [default: error]",
    ),
    click.option(
        "--settings",
        "settings_file",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Severities and exceptions. [default: seatrial.yaml, if it is there]",
    ),
    click.option("--verbose", "-v", is_flag=True, help="Show every entry and every object."),
)
