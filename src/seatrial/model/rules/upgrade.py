"""These rules say what keeps an upgrade from being planned, applied or rolled back, and what it does to a release."""

from seatrial.model.findings import Rule, Severity

BRIDGE_NEEDED = Rule(
    "bridge-needed",
    Severity.ERROR,
    "Neither release's CRD can hold the objects both before and after they are converted.",
    "Set spec.bridge: true to allow a temporary CRD, or name in spec.via a release that has both.",
)
WEBHOOK_NEEDED = Rule(
    "webhook-needed",
    Severity.ERROR,
    "A field changes its type. A temporary CRD would show clients values that they cannot decode.",
    "Serve both versions with a conversion webhook: `seatrial webhook` serves the same rules.",
    predicate="changes type at {path}",
)
UNOWNED = Rule(
    "object-unowned",
    Severity.ERROR,
    "The upgrade affects this object, and nobody is named as its owner, so nobody can approve for it.",
    "Label the object, or set spec.owners.resources.default.",
    predicate="has no owner",
)
UNRECONCILED = Rule(
    "object-unreconciled",
    Severity.ERROR,
    "The operator did not reconcile this object: by default, it did not report the condition Ready as True.",
    "Read the operator's log. If this kind shows health in another way, say how in spec.reconciled.",
    predicate="was not reconciled",
)
NO_ORDER = Rule(
    "no-order-works",
    Severity.ERROR,
    "The rehearsal failed in every order of the steps, or its rollback did, so no plan was written.",
    "Remove the cause that the other findings name, and plan again.",
)
REHEARSAL_UNVERIFIED = Rule(
    "rehearsal-unverified",
    Severity.WARNING,
    "Part of the upgrade was not rehearsed, or its rehearsal proves nothing. Those who sign the plan accept that.",
    "Give the rehearsal what it lacks, and plan again.",
    unverified=True,
)
HELM_VALUES_DROPPED = Rule(
    "helm-values-dropped",
    Severity.WARNING,
    "The installed Helm release has values that the Upgrade file does not give, and the plan resets them.",
    "Add them to the chart's values in the Upgrade file, or remove operator.resetValues, unless they are meant to go.",
)
OPERATOR_UNVERIFIED = Rule(
    "operator-unverified",
    Severity.WARNING,
    "Nothing showed that the new operator arrived, or that it works. A Ready condition outlives the operator that "
    "wrote it, so only a status that has changed since the upgrade counts.",
    "Check that the new operator runs: edit one object, and see that it reacts.",
    unverified=True,
)
SIGNERS_UNVERIFIED = Rule(
    "signers-unverified",
    Severity.WARNING,
    "The signatures were checked against the record's own list of allowed signers. Whoever ran `apply` chose that "
    "list, and could have put a key of their own in it.",
    "Pass a list that you trust with --allowed-signers FILE.",
    unverified=True,
)
WOULD_REVERT = Rule(
    "owner-would-revert",
    Severity.ERROR,
    "Argo CD, Flux or OLM manages something that the upgrade writes, and would put it back. `plan` only warns.",
    "Suspend it until git holds the plan's changes.",
)
APPROVAL_MISSING = Rule(
    "approval-missing",
    Severity.ERROR,
    "No signature beside the plan is by this signer, for exactly these bytes, with an allowed key. Or it has "
    "expired, or its key counts for another signer where the plan asks for distinct keys.",
    "Have them run `seatrial approve PLAN --key KEY`. A plan that was edited must be signed again.",
)
CHECK_FAILED = Rule(
    "check-failed",
    Severity.ERROR,
    "One of the Upgrade file's own checks failed. Before the change, `apply` refuses. Later, it rolls back.",
    "Run the check by hand, and remove the cause.",
)
RIGHT_MISSING = Rule(
    "right-missing",
    Severity.ERROR,
    "This user may not do something that the upgrade or its rollback needs, so the run would stop halfway.",
    "Grant it, or run as another user. `seatrial doctor --print-role --for apply --resource CRD` prints a role.",
)
PIN_CHANGED = Rule(
    "pinned-file-changed",
    Severity.ERROR,
    "A chart, a values file, a manifest or a check no longer has the digest that was signed.",
    "Put it back, or plan and approve again.",
)
CLUSTER_DIFFERS = Rule(
    "cluster-differs",
    Severity.ERROR,
    "This is not the cluster that the plan is for, or its CRDs or its operator are not in a state that the plan knows.",
    "Choose the right context, or plan and approve again.",
)
OWNER_CHANGED = Rule(
    "object-owner-changed",
    Severity.ERROR,
    "Since the plan was made, this object has come to belong to someone who is not among its signers.",
    "Plan and approve again.",
    predicate="has a new owner",
)
OUTSIDE_WINDOW = Rule(
    "outside-window",
    Severity.ERROR,
    "The plan's change window is not open, or one of its exceptions has expired. A rollback needs no window.",
    "Wait for the window, or plan and approve again.",
)
IN_PROGRESS = Rule(
    "upgrade-in-progress",
    Severity.ERROR,
    "Another run holds the cluster's Lease, kube-system/seatrial-upgrade, or has the record open.",
    "Wait for it to end. The Lease of a run that was killed expires within a minute.",
)
CONSENT_NEEDED = Rule(
    "consent-needed",
    Severity.ERROR,
    "The command would start an operator, or needs a person to take a step, and there is no terminal to ask on.",
    "Run it in a terminal, or pass --yes. That somebody has stopped the operator takes --assume-stopped.",
)
STEP_FAILED = Rule(
    "step-failed",
    Severity.ERROR,
    "A step could not be completed. `apply` then rolls back; `rollback` stops, and can be run again.",
    "Remove the cause. `seatrial report` shows what was done.",
    predicate="could not be rewritten at {path}",
)
ROLLED_BACK = Rule(
    "upgrade-rolled-back",
    Severity.ERROR,
    "The upgrade was undone. Its record stays as evidence, and cannot be used for another attempt.",
    "To try again, apply the plan with a new --record folder.",
)
EDIT_BLOCKS_ROLLBACK = Rule(
    "edit-blocks-rollback",
    Severity.ERROR,
    "The object was edited or created since the upgrade, and the old release cannot hold the result.",
    "Take the edit back, or pass --discard-edits: the record then keeps the object as it is now.",
    predicate="cannot go back with its edit at {path}",
)
EDIT_DISCARDED = Rule(
    "edit-discarded",
    Severity.WARNING,
    "`rollback --discard-edits` took back an edit that was made since the upgrade. Only the record has the value now.",
    "Read the value in the record, and set it again if the old release has a field for it.",
    predicate="lost its edit at {path}",
)
VALUE_REMOVED = Rule(
    "value-removed-meanwhile",
    Severity.WARNING,
    "During the upgrade, another writer removed a converted value, as a client does that does not know the field.",
    "If nobody meant to remove it, set it again: the record has the object as it was before.",
    predicate="no longer has {path}",
)
LEFT_BEHIND = Rule(
    "left-behind",
    Severity.WARNING,
    "The run is complete, but for something that is safer left to a person.",
    "Look at it, and correct or remove it by hand.",
)
RECORD_DAMAGED = Rule(
    "record-damaged",
    Severity.ERROR,
    "A file of the record is missing, or is not as its journal says, so it is neither evidence nor a safe way back.",
    "Restore the record's folder from a copy.",
)
DELETES_DATA = Rule(
    "release-deletes-data",
    Severity.ERROR,
    "The upgrade deletes a Namespace, a volume claim or a custom resource. No rollback brings back what it held.",
    "Protect the object, or add an exception if it may go.",
    predicate="would be deleted",
)
DATA_KEPT = Rule(
    "release-data-kept",
    Severity.WARNING,
    "A CRD, a Namespace, a volume claim or a custom resource leaves the release. Seatrial keeps it in the cluster.",
    "No release manages it afterwards. Delete it by hand once you no longer need it.",
    predicate="is kept",
)
UNPLANNED_DELETE = Rule(
    "delete-not-planned",
    Severity.ERROR,
    "Asked against the cluster as it is now, Helm would delete an object that the signed plan does not name.",
    "Plan and approve again, so that the plan names it. To keep it, annotate it with helm.sh/resource-policy=keep.",
    predicate="would be deleted",
)
HELM_VALUES_KEPT = Rule(
    "helm-values-kept",
    Severity.INFO,
    "The installed Helm release has values that the Upgrade file does not give. They stay, under the file's values.",
    "To drop one, set it to null in the file's values. To drop them all, set spec.operator.resetValues.",
)
