"""A finding about a CRD, with what `check` needs to count its hits and to look for a witness."""

from dataclasses import dataclass

from seatrial.model.findings import Finding
from seatrial.schema.claims import Change, Effect
from seatrial.schema.walk import NodeChange


@dataclass(frozen=True)
class Difference:
    finding: Finding
    effect: Effect = Effect.NOTHING
    # The version whose objects it concerns. None means all.
    old_version: str | None = None
    node: NodeChange | None = None
    change: Change | None = None
