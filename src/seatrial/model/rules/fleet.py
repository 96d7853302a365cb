"""These rules are about an upgrade of several clusters."""

from seatrial.model.findings import Rule, Severity

CLUSTER_UNREACHABLE = Rule(
    "cluster-unreachable",
    Severity.ERROR,
    "A cluster of the fleet could not be reached, or gave an error that ended its work. It is not counted as done.",
    "Restore access to it, and run the same command again.",
    unverified=True,
)
CLUSTER_REPEATED = Rule(
    "cluster-repeated",
    Severity.ERROR,
    "Two contexts lead to the same cluster, so it would be upgraded twice.",
    "Remove one of them from spec.clusters.",
)
FLEET_STOPPED = Rule(
    "fleet-stopped",
    Severity.ERROR,
    "A cluster failed, or an earlier stage is not healthy, so no further cluster was begun. Finished ones stay.",
    "Remove the cause, and run `apply` again. Add --retry for a cluster that was rolled back.",
)
