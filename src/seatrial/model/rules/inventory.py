"""What `inventory` finds in a running cluster, and between clusters."""

from seatrial.model.findings import Rule, Severity

WEBHOOK_DEAD = Rule(
    "inventory-webhook-dead",
    Severity.ERROR,
    "A CRD's conversion webhook fails, so its objects cannot be read or written at some version, and cannot be "
    "migrated. It is a warning if the webhook has no ready pod and no request was seen to fail.",
    "Bring the webhook back before you upgrade. Look at its Service, its pods and the CRD's caBundle.",
)
RELEASE_FAILED = Rule(
    "inventory-release-failed",
    Severity.ERROR,
    "The last install or upgrade of an operator failed or has not ended, according to Helm, Flux, Argo CD or OLM. The "
    "cluster may hold parts of two releases.",
    "Remove the cause, or roll back, before the next upgrade.",
)
DEPRECATED_IN_USE = Rule(
    "inventory-deprecated-in-use",
    Severity.WARNING,
    "Objects are applied, written or stored at a version that their CRD marks as deprecated. A later release will "
    "stop serving it.",
    "Move those clients and manifests to a version that stays. `seatrial storage` names all that depends on it.",
)
UNINSTALL_DELETES_CRDS = Rule(
    "inventory-uninstall-deletes-crds",
    Severity.WARNING,
    "CRDs are among a Helm release's templates, without helm.sh/resource-policy: keep. `helm uninstall` deletes them "
    "with all their objects, and so does an upgrade to a chart that lacks them. It is a note if they have no objects.",
    "An annotation on the live CRD stops only the upgrade from deleting it. To stop an uninstall too, have the chart "
    "set it, by a value or a post-renderer.",
)
CRDS_NOT_UPGRADED = Rule(
    "inventory-crds-not-upgraded",
    Severity.WARNING,
    "Helm installs the operator, but its CRDs came from a crds/ folder or from kubectl. An upgrade leaves them as they "
    "are, so the new operator runs against old CRDs.",
    "Apply the next release's CRDs before each upgrade.",
)
SCHEMAS_DIFFER = Rule(
    "inventory-schemas-differ",
    Severity.WARNING,
    "An operator's CRDs differ between clusters in more than descriptions, so an upgrade that works in one proves "
    "little about the others. It is a note unless two of them run the same version of the operator.",
    "See what differs, and check the next upgrade against each of them.",
)
VERSIONS_DIFFER = Rule(
    "inventory-versions-differ",
    Severity.INFO,
    "Clusters run different versions of an operator, or of its chart.",
    "See what the oldest must still go through.",
)
UNVERIFIED = Rule(
    "inventory-unverified",
    Severity.WARNING,
    "A cluster, or something in it, could not be read. Operators, versions or risks may be missing from the inventory.",
    "See what this user can reach and read, and run it again.",
    unverified=True,
)
