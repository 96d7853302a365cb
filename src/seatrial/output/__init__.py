"""There is one module for each format of a report. A command's `--help` imports this one, so it imports none."""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seatrial.model.findings import Report

FORMATS = ("text", "json", "markdown", "sarif", "junit", "github", "gitlab")


@dataclass(frozen=True)
class RenderOptions:
    verbose: bool = False
    color: bool = False
    width: int = 120
    # This is the value of `--fail-on`.
    fail_on: str = "error"


def render(name: str, report: "Report", options: RenderOptions) -> str:
    return str(importlib.import_module(f"{__name__}.{name}").render(report, options))
