"""How two authorization services, or the same one in several clusters, can differ."""

from seatrial.model.findings import Rule, Severity

_IF_INTENDED = "If that is intended, give the request an `expect` with the new decision."

ACCESS_WIDENED = Rule(
    "access-widened",
    Severity.ERROR,
    meaning="The candidate allows a request that the baseline does not allow.",
    advice=_IF_INTENDED,
)

ACCESS_NARROWED = Rule(
    "access-narrowed",
    Severity.ERROR,
    meaning="The candidate does not allow a request that the baseline allows, or no longer has its permission.",
    advice=_IF_INTENDED,
)

DECISION_CHANGED = Rule(
    "decision-changed",
    Severity.ERROR,
    meaning=(
        "The two services answer differently, though neither allows what the other denies: a value, an output or a "
        "condition changed, or a decision became undefined. Clients may act on that."
    ),
    advice=_IF_INTENDED,
)

DECISION_FAILED = Rule(
    "decision-failed",
    Severity.ERROR,
    meaning="A service gave an error, or no answer in time. That is no match, even when both fail alike.",
    advice=(
        "Repair the service, the policy or the request. If only the baseline's policy fails on it, give the request "
        "an `expect` that the candidate meets."
    ),
    unverified=True,
)

DECISION_UNSTABLE = Rule(
    "decision-unstable",
    Severity.ERROR,
    meaning=(
        "The services differed, so the baseline was asked again, and it disagreed with itself. The decision depends "
        "on the time, on chance or on outside data, or the baseline's replicas are not alike."
    ),
    advice="Put what the decision depends on into the request, or leave the request out.",
    unverified=True,
)

NOTHING_ALLOWED = Rule(
    "nothing-allowed",
    Severity.ERROR,
    meaning=(
        "The baseline allows none of the requests, or there were none to ask. A service with no policy at all would "
        "match it, so the comparison proves nothing."
    ),
    advice="Add requests that are allowed today, and check that the paths and names in the others exist.",
    unverified=True,
)

COMPARISON_INCOMPLETE = Rule(
    "comparison-incomplete",
    Severity.WARNING,
    meaning=(
        "Some of the requests in the files could not be asked, such as those with masked input and tests that need "
        "Rego, a changed file of the policy was not compared, or the baseline and the candidate are one service. "
        "A change of those decisions would not show."
    ),
    advice="Write those requests out as JSON Lines, or leave them out of the files.",
    unverified=True,
)

EXPECTATION_UNMET = Rule(
    "expectation-unmet",
    Severity.ERROR,
    meaning=(
        "The candidate's decision is not the request's `expect`, and the baseline gives the same. A change that was "
        "meant to grant or revoke this access does not do so."
    ),
    advice="Correct the policy or the `expect`.",
)

POLICY_RULE_UNREACHED = Rule(
    "policy-rule-unreached",
    Severity.WARNING,
    meaning=(
        "A rule of the policy is new, changed or removed, and it takes effect for none of the requests. The decisions "
        "can match and still say nothing about whom that rule lets in or keeps out."
    ),
    advice="Add a test or a request for which the rule takes effect.",
    unverified=True,
)

FLEET_DIVERGED = Rule(
    "fleet-diverged",
    Severity.ERROR,
    meaning=(
        "Clusters serve different versions, configuration, policy or decisions under one AuthorizationService's "
        "name, or some of them do not serve it."
    ),
    advice="`kubectl get authz` in each cluster shows whether a rollout is held or has failed there.",
    predicate="differs between clusters",
)

FLEET_UNVERIFIED = Rule(
    "fleet-unverified",
    Severity.ERROR,
    meaning=(
        "A cluster could not be read, or the operator there cannot vouch for what a service serves. It may or may "
        "not agree with the others."
    ),
    advice="Restore access to the cluster, or look at the service's conditions.",
    predicate="is not verified",
    unverified=True,
)
