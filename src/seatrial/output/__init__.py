"""One module for each format of a report. `--help` imports this one, so it imports none of them."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seatrial.model.findings import Report
    from seatrial.output.view import View

FORMATS = ("text", "json", "markdown", "sarif", "junit", "github")


def render(name: str, report: "Report", view: "View") -> str:
    return str(importlib.import_module(f"{__name__}.{name}").render(report, view))
