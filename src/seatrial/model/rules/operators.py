"""What the releases' own operators do when they are run in the sandbox."""

from seatrial.model.findings import Rule, Severity

OPERATOR_FAILS = Rule(
    "operator-fails",
    Severity.ERROR,
    "The new operator crashes, is forbidden something, or no longer reconciles an object that the old one did. A hook "
    "of the new release that fails counts too.",
    "Read the operator's log lines and the release's upgrade notes before you upgrade.",
    "fails after the upgrade",
)
RESTARTS_WORKLOAD = Rule(
    "operator-restarts-workload",
    Severity.WARNING,
    "The new operator changes the pod template of a workload that it manages, or replaces the workload. Its pods "
    "restart as soon as the operator is upgraded, although nobody edited the object that owns them.",
    "Upgrade at a time when these pods may restart, or pause their owners and resume them one by one.",
    "restarts",
)
DELETES_OBJECT = Rule(
    "operator-deletes-object",
    Severity.WARNING,
    "The operator deletes an object that was there under the old one. It is an error for a CRD, a Namespace, a volume, "
    "its claim or a custom resource, since no rollback brings back what those hold.",
    "Check that nothing else depends on it.",
    "is deleted",
)
ROLLBACK_FAILS = Rule(
    "operator-rollback-fails",
    Severity.WARNING,
    "After the new operator has run, the old one crashes, is forbidden something, or no longer reconciles an object "
    "that it did before.",
    "Do not count on a rollback. Back up the objects before you upgrade.",
    "fails after a rollback",
)
OPERATOR_UNVERIFIED = Rule(
    "operator-unverified",
    Severity.WARNING,
    "An image cannot be had or run, or the old operator does not work in the sandbox either. There it has no network, "
    "no workload's pod, and only the Secrets that you name.",
    "If it needs a Secret, name it with --secret NAMESPACE/NAME. Otherwise rehearse in a disposable cluster.",
    "is not verified with the operator",
    unverified=True,
)
