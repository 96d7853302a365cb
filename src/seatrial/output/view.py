"""How a report is to be shown."""

from dataclasses import dataclass

from seatrial.model.findings import Severity


@dataclass(frozen=True)
class View:
    verbose: bool = False
    color: bool = False
    width: int = 120
    # None means that nothing fails the run.
    fail_on: Severity | None = Severity.ERROR
