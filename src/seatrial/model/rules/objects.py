"""What an upgrade does to one object. The sandbox gives each of these answers."""

from seatrial.model.findings import Rule, Severity

UNSERVED = Rule(
    "object-unserved",
    Severity.ERROR,
    "The object's apiVersion or kind is gone. Applying its manifest fails with 404, and a Helm release that contains "
    "it cannot be upgraded.",
    "Move the manifest to a version that both releases serve before you upgrade; `seatrial convert` can edit it.",
    "is no longer served",
)
INVALID = Rule(
    "object-invalid",
    Severity.ERROR,
    "The object could not be created again. The stored one may go on working, so this shows late: in a restore, on a "
    "new cluster, or when someone edits the field.",
    "Change the value to one that both releases accept before you upgrade.",
    "is refused at {path}",
)
STUCK = Rule(
    "object-stuck",
    Severity.ERROR,
    "Even a label or finalizer change is refused. The operator cannot finish deleting the object, and its namespace "
    "cannot be deleted.",
    "Correct the object before you upgrade, while the old CRD still lets you write it.",
    "gets stuck at {path}",
)
LOSES_FIELD = Rule(
    "object-loses-field",
    Severity.ERROR,
    "A value is dropped, on read or at the next write. The server gives no error, and after that write no rollback "
    "brings the value back.",
    "Move the value to a field that the new release has, or remove it, before you upgrade.",
    "loses {path}",
)
APPLY_FAILS = Rule(
    "object-apply-fails",
    Severity.ERROR,
    "Server-side apply worked and now breaks, or field ownership is wiped. Flux, Argo CD, Helm 4 and most operators "
    "write that way, and a corrected manifest may fail too.",
    "Correct or remove the stored value before you upgrade.",
    "breaks server-side apply at {path}",
)
DEFAULT_CHANGES = Rule(
    "object-default-changes",
    Severity.WARNING,
    "A value changes although nobody edited it. The server fills in defaults on every read, with no new "
    "resourceVersion or generation.",
    "Set the field in the manifest if the old behaviour matters.",
    "gets another default for {path}",
)
USES_DEPRECATED = Rule(
    "object-uses-deprecated",
    Severity.WARNING,
    "The object uses a version, or sets a field, that is newly described as deprecated, ignored or unsupported. The "
    "server still accepts it, but the operator may no longer act on it.",
    "Read the release's upgrade notes, and move to what replaces it.",
    "uses the deprecated {path}",
)
UNVERIFIED = Rule(
    "object-unverified",
    Severity.WARNING,
    "One answer depends on something that did not run, such as the new conversion webhook, a CEL rule behind another "
    "fault, or conversion rules on a stored object. The other answers are still given.",
    "Add --run-operator, or run the new release's conversion webhook and name it with --conversion-webhook URL.",
    "is not fully checked",
    unverified=True,
)
ALREADY_INVALID = Rule(
    "object-already-invalid",
    Severity.INFO,
    "The old CRD would not let the object be created either. That is not this upgrade's fault. Any new harm that the "
    "upgrade does to it is a finding of its own.",
    "Correct the object, unless the rule is meant only for new ones.",
    "is already invalid at {path}",
)
NOT_READY = Rule(
    "object-not-ready",
    Severity.WARNING,
    "The object is written for the new release, which refuses it or drops one of its fields. The old release does not "
    "serve it, so nothing that runs today breaks.",
    "Correct the manifest before you apply it.",
    "does not fit the new release at {path}",
)
OWNERSHIP_AT_RISK = Rule(
    "object-ownership-at-risk",
    Severity.WARNING,
    "A write at the new storage version wipes the object's managedFields. Its owner's applies go on working, but no "
    "longer remove a field that was taken out of the manifest.",
    "Run `seatrial migrate` right after the CRD is applied, or apply the manifest again after the operator's upgrade.",
    "can lose its field ownership",
)
REFUSED_AT_STORAGE_VERSION = Rule(
    "object-refused-at-storage-version",
    Severity.WARNING,
    "The object can be written at its own version, but at the new storage version even a label or finalizer change is "
    "refused. An operator usually writes at that version.",
    "Correct the object before you upgrade.",
    "is refused by the new storage version at {path}",
)
VALUE_CHANGES = Rule(
    "object-value-changes",
    Severity.WARNING,
    "A value comes back different after the conversion webhook has taken the object to another version and back.",
    "If the two values do not mean the same, report it to the operator's authors.",
    "gets another value for {path}",
)
UNRENDERED = Rule(
    "source-unrendered",
    Severity.WARNING,
    "A change could affect a template, a patch, an encrypted manifest, or a value that is still a placeholder. That "
    "is only part of a manifest, so it was not judged.",
    "Give the rendered objects as a source.",
    "holds a placeholder at {path}",
    unverified=True,
)
KUBERNETES_SUBSTITUTED = Rule(
    "kubernetes-version-substituted",
    Severity.WARNING,
    "The sandbox is not the minor version of Kubernetes that you asked for, or that the cluster runs. Minor versions "
    "differ in which CRDs they accept, and in what they forgive a stored object.",
    "Set SEATRIAL_BIN_DIR to a folder with the kube-apiserver of that version and an etcd.",
    unverified=True,
)
