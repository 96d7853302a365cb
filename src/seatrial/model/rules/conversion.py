"""What can go wrong when conversion rules meet objects and files."""

from seatrial.model.findings import Rule, Severity

CONVERSION_FAILED = Rule(
    "conversion-failed",
    Severity.ERROR,
    meaning=(
        "A conversion rule fails on this object: a step would overwrite a value, an expression has no result, or "
        "the rule refuses a field that has no equivalent. The object is not converted, and its file is not edited."
    ),
    advice="Correct the object, or change the step: `when` limits it to the objects that it suits.",
    predicate="cannot be converted at {path}",
)

CONVERSION_SKIPPED = Rule(
    "conversion-skipped",
    Severity.ERROR,
    meaning=(
        "A file holds something to convert, and Seatrial cannot edit it safely: it is a template or a patch, the "
        "field is shared through a YAML anchor, or the file cannot be written. The file is left as it was. This is a "
        "warning where Seatrial cannot tell whether a template or a patch needs the change."
    ),
    advice="Edit this file by hand.",
    predicate="is not converted at {path}",
)
