"""Why an object could not be converted. No message holds a value of the object, which may be a secret."""

from seatrial.model.document import Document, Location, ObjectRef
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.paths import FieldPath, format_path
from seatrial.model.rules.conversion import CONVERSION_FAILED


class StepError(Exception):
    """Raised inside a step, which does not know its rule. `path` is in the object as that step sees it."""

    def __init__(self, path: FieldPath, cause: str) -> None:
        super().__init__(cause)
        self.path, self.cause = path, cause


class MissingFieldError(StepError):
    """An expression reads a field that the object does not have."""


class ConversionError(SeatrialError):
    """`path` is in the object as it was given, and `written_at` is the line of the step in the rules file."""

    def __init__(self, rule: str, step: str, written_at: Location, path: FieldPath, cause: str) -> None:
        self.rule, self.step, self.written_at, self.path, self.cause = rule, step, written_at, path, cause
        # Without the path, so that objects with one cause fold into one entry of a report.
        self.summary = f"{', '.join(filter(None, [rule, step]))} at {written_at}: {cause}"
        super().__init__(f"{format_path(path)}: {self.summary}" if path else self.summary)

    def finding(self, original: Document, crd: str | None = None) -> Finding:
        return CONVERSION_FAILED.finding(
            f"{self.summary}.",
            crd=crd,
            path=self.path,
            object=ObjectRef.of(original.data),
            location=original.origin.locate(self.path),
            extra={"conversion": {"rule": self.rule, "step": self.step, "location": self.written_at.to_json()}},
        )
