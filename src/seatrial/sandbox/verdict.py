"""One answer about one object, before it is tied to the places where that object is written."""

from dataclasses import dataclass

from seatrial.model.findings import Rule
from seatrial.model.paths import FieldPath


@dataclass(frozen=True, slots=True)
class Verdict:
    rule: Rule
    # It names neither the object nor the field, so that all with one cause can share an entry.
    message: str
    path: FieldPath = ()
    fix: str = ""
    # Tells apart two causes at one field.
    variant: str = ""
    # Where it is not the object's own.
    version: str | None = None
