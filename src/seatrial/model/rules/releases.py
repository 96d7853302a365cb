"""What an upgrade does to a release as a whole, as its installer carries it out."""

from seatrial.model.findings import Rule, Severity

CRD_NAME_CONFLICT = Rule(
    "crd-name-conflict",
    Severity.ERROR,
    "A name, short name or kind of the CRD is taken. The server stores the CRD, but does not accept its names. A new "
    "CRD is then never established, and one that exists keeps its old names.",
    "Remove the name from one of the two CRDs, or report it to the operator's authors.",
)
CRD_TOO_LARGE_TO_APPLY = Rule(
    "crd-too-large-to-apply",
    Severity.WARNING,
    "The CRD outgrows client-side apply, which keeps a copy of it in an annotation of at most 256 KiB. A plain "
    "`kubectl apply` and Argo CD's default sync then fail, and nothing shows that it is applied another way.",
    "Apply it with `kubectl apply --server-side`. In Argo CD, set the sync option ServerSideApply=true.",
)
UPGRADE_FAILS = Rule(
    "release-upgrade-fails",
    Severity.ERROR,
    "The installer refuses the upgrade, or fails halfway. The cause may be an immutable field, the chart's schema for "
    "its values, its kubeVersion, an object that another release owns, the release's size, or an API that is gone.",
    "Remove the cause before you upgrade. The chart's upgrade notes often say how.",
)
DELETES_DATA = Rule(
    "release-deletes-data",
    Severity.ERROR,
    "The upgrade deletes a Namespace, a volume claim or a custom resource, and with it what that holds.",
    "Before you upgrade, give it the annotation helm.sh/resource-policy=keep, or set the value that keeps it.",
    predicate="is deleted",
)
REINSTALLED = Rule(
    "release-reinstalled",
    Severity.WARNING,
    "Flux or Argo CD will remove the release and install it again, or may do so in a race. It is an error if that "
    "deletes data.",
    "Keep the release's name and namespace, or turn off pruning for the old object before you merge.",
)
UNVERIFIED = Rule(
    "release-unverified",
    Severity.WARNING,
    "The installer could not be run in full, or its result depends on something that is not known, such as the work "
    "of a hook or an object that only the cluster has.",
    "Give cluster: as OLD, so that the check starts from the live release.",
    unverified=True,
)
VALUE_IGNORED = Rule(
    "value-ignored",
    Severity.WARNING,
    "A value that you set had an effect in the old chart, and has none in the new one. Helm says nothing about it, "
    "and the chart's default takes its place.",
    "Look for its new name in the chart's upgrade notes or its values.yaml, or remove it.",
)
PERMISSION_ADDED = Rule(
    "release-permission-added",
    Severity.WARNING,
    "The release newly reads Secrets, or gains a wildcard or one of the verbs escalate, bind and impersonate.",
    "Make sure that the operator needs it. If it does not, look for a value that turns it off.",
)
PERMISSION_MISSING = Rule(
    "release-permission-missing",
    Severity.WARNING,
    "The release's service accounts cannot watch a CRD that it ships, or one of its bindings names a role that is "
    "gone. An operator that cannot watch one of its kinds often does not start at all.",
    "Grant it with a role of your own before you upgrade, and report it to the chart's authors.",
)
WEBHOOK_UNREACHABLE = Rule(
    "webhook-unreachable",
    Severity.ERROR,
    "A webhook names a Service that neither the release nor the cluster has, so the requests that it matches fail. It "
    "is a warning if there is no cluster to ask.",
    "Set the value that names the Service or its namespace, or report it to the chart's authors.",
)
OBJECT_DENIED = Rule(
    "object-denied",
    Severity.ERROR,
    "An admission policy or a webhook of the new release refuses an object that works today.",
    "Change the object before you upgrade, or look for a value that turns the policy off.",
    predicate="is denied",
)
REFERENCE_UNSERVED = Rule(
    "reference-unserved",
    Severity.WARNING,
    "A health check, a patch target or an owner reference names a version that goes away. It then matches nothing.",
    "Name a version that both releases serve.",
)
