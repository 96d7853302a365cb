"""What `check --changed-since` could not see through."""

from seatrial.model.findings import Rule, Severity

UNCHECKED = Rule(
    "change-unchecked",
    Severity.WARNING,
    "Something changed that may upgrade or delete CRDs, and it could not be compared in full. It may be a chart that "
    "does not render, values that only the cluster has, or a file for a tool that Seatrial does not read.",
    "Remove the cause, or check this upgrade by itself: seatrial check OLD NEW --resources PATH",
    unverified=True,
)
SETTINGS_CHANGED = Rule(
    "settings-changed",
    Severity.WARNING,
    "The change edits Seatrial's own settings. It is judged by those of its base, so that it cannot weaken its own "
    "gate. The new settings apply to every change after the merge.",
    "Review the new settings. If this change needs them, merge them first, in a pull request of their own.",
)
