"""Stored versions, who depends on an old version, and what `migrate` and `retire` could not do."""

from seatrial.model.findings import Rule, Severity

OLD_VERSION_STORED = Rule(
    "storage-old-version",
    Severity.WARNING,
    "Objects may still be stored at a version other than the storage version. The server refuses any CRD that lacks a "
    "version in status.storedVersions, so this blocks the release that drops it.",
    "Run `seatrial migrate` on the CRD.",
)
BLOCKS_UPGRADE = Rule(
    "storage-blocks-upgrade",
    Severity.ERROR,
    "The next release drops a version at which objects may be stored, so the server will refuse its CRD. Or it serves "
    "no version that is served today, so no client can move beforehand.",
    "Make a version that both releases serve the storage version, and run `seatrial migrate`. If there is none, go "
    "through a release that serves both.",
)
TRIMMED_EARLY = Rule(
    "storage-trimmed-early",
    Severity.ERROR,
    "etcd holds objects at a version that status.storedVersions does not list. The server would let that version be "
    "removed, and could then no longer list the resource.",
    "Run `seatrial migrate --even-if-trimmed` on the CRD.",
)
STORED_AT_REMOVED = Rule(
    "storage-removed-version",
    Severity.ERROR,
    "An object is stored at a version that was removed from its CRD. Listing the resource fails with 500, and so does "
    "reading or deleting that object.",
    "Run `seatrial migrate` on the CRD: it puts the version back, rewrites the objects, and removes it again.",
)
MANAGED_AT_REMOVED = Rule(
    "storage-removed-version-managed",
    Severity.ERROR,
    "An object's managedFields name a version that was removed from its CRD. Every server-side apply to it fails with "
    "500, and any other write wipes its field ownership.",
    "Run `seatrial migrate` on the CRD: it relabels the entries.",
)
UNKNOWN_VERSION = Rule(
    "storage-unknown-version",
    Severity.ERROR,
    "etcd holds a built-in object at a version that this release of Kubernetes cannot decode. Reading it fails, and so "
    "does listing its resource.",
    "Run an API server that knows the version, and `seatrial migrate` the resource there. Or back up etcd, delete the "
    "object's key with etcdctl, and create the object again.",
)
RESOURCE_UNSERVED = Rule(
    "storage-unserved-resource",
    Severity.WARNING,
    "etcd holds objects of a resource that the server does not serve: its API was removed or is switched off. No "
    "client can read or delete them.",
    "Switch the API on if you need them. Otherwise back up etcd, and delete their keys with etcdctl.",
)
UNVERIFIED = Rule(
    "storage-unverified",
    Severity.WARNING,
    "A place where objects or dependants could be was not looked at, usually for lack of permission.",
    "Run the command as a user who may read it.",
    unverified=True,
)

WRITTEN = Rule(
    "dependant-writer",
    Severity.WARNING,
    "A field manager last wrote objects at an old version. It gets 404 once that version is no longer served.",
    "Upgrade that client. If it is gone, `seatrial migrate` relabels what it left behind.",
)
APPLIED = Rule(
    "dependant-applier",
    Severity.WARNING,
    "A field manager applies manifests of an old version. It stays a dependant after `migrate` has relabelled its "
    "entries, because its manifests still hold that version.",
    "Move the manifests to the new version, and show them to `seatrial retire --resources SOURCE`.",
)
REQUESTED = Rule(
    "dependant-requests",
    Severity.WARNING,
    "Requests for an old version reached the API server while Seatrial watched its metrics.",
    "Find the client in the audit log, by the version in objectRef.apiVersion, and upgrade it.",
)
REQUESTED_EARLIER = Rule(
    "past-requests",
    Severity.INFO,
    "The API server has answered requests for an old version since it started. They include those of `seatrial "
    "migrate` and of clients that are gone, so they block nothing.",
    "`--observe DURATION` shows whether they still come.",
)
WATCHED = Rule(
    "dependant-watch",
    Severity.WARNING,
    "A client has a watch open on an old version. It is most often the operator itself, before its upgrade.",
    "Upgrade or stop the client; the audit log names it.",
)
IN_ADMISSION = Rule(
    "dependant-admission",
    Severity.WARNING,
    "An admission webhook or policy matches only an old version. Once that is no longer served it stops running, "
    "with no error.",
    "Add the new version to its rules, once it can handle that version.",
)
IN_OWNER_REFERENCE = Rule(
    "dependant-owner-reference",
    Severity.WARNING,
    "Objects name their owner at an old version. Once that is no longer served, the garbage collector cannot find the "
    "owner, and leaves them behind when it is deleted.",
    "Let the upgraded operator reconcile them, or run `seatrial repair` on the CRD.",
)
IN_HELM_RELEASE = Rule(
    "dependant-helm-release",
    Severity.WARNING,
    "The stored manifest of a Helm release contains an old version. Once that is no longer served, `helm upgrade` of "
    "the release fails.",
    "Upgrade the release to a chart that uses the new version first, or run `seatrial repair` on the CRD.",
)
UNREPAIRABLE = Rule(
    "dependant-unrepairable",
    Severity.ERROR,
    "A Helm release or an owner reference could not be moved to a served version, and was left as it is.",
    "Remove the cause, or have its owner move it.",
)
HELM_UNDER_WAY = Rule(
    "helm-operation-under-way",
    Severity.ERROR,
    "Helm is installing, upgrading, rolling back or removing a release whose record must be repaired. Seatrial does "
    "not write to that record meanwhile.",
    "Wait for Helm to end, and run the command again. If Helm was killed, `helm rollback` ends its operation.",
)
HELM_RECORD_DAMAGED = Rule(
    "helm-record-damaged",
    Severity.ERROR,
    "The Secret or ConfigMap with a Helm release's current record cannot be decoded. So nothing shows whether the "
    "release needs the version that goes away. Seatrial never writes to such a record.",
    "Restore it from a backup. Or save a copy and delete it: Helm cannot read it either.",
    "is a damaged Helm record",
    unverified=True,
)
IN_MANIFEST = Rule(
    "dependant-manifest",
    Severity.ERROR,
    "A manifest given to `retire --resources` is still written in the version that is to be retired.",
    "Move it to the new version; `seatrial convert` can edit it.",
    "is still written in the old version",
)

LOSS_UNVERIFIED = Rule(
    "migrate-loss-unverified",
    Severity.ERROR,
    "A write may erase a value: one that no served version can show, or one that equals an old default and that "
    "someone may have chosen. That counts as a loss, so the object was left untouched.",
    "Serve a version whose schema has the field and run `migrate` again, or accept the loss with --allow-loss.",
    "may lose a value at {path}",
    unverified=True,
)
LOSS_ALLOWED = Rule(
    "migrate-loss-allowed",
    Severity.WARNING,
    "The object was saved to a file and then rewritten, although that lost, or may have lost, a value.",
    "Keep the file until you are sure that nobody needs the value.",
    "gives up a value at {path}",
)
REFUSED = Rule(
    "migrate-refused",
    Severity.ERROR,
    "An admission webhook, a policy or a missing permission refused every write to the object. It may still be stored "
    "at an old version.",
    "Correct the object, or exempt it from what refuses it, and run the command again.",
    "was refused",
)
FAILED = Rule(
    "migrate-failed",
    Severity.ERROR,
    "The server kept failing on the object, or other writers kept getting in first. It may still be stored at an old "
    "version.",
    "Run the command again once the cause is gone.",
    "could not be rewritten",
)
OWNERSHIP_INCOMPLETE = Rule(
    "migrate-ownership-incomplete",
    Severity.WARNING,
    "The object was rewritten with all its values, but its field ownership needs attention.",
    "Apply its manifest at the new version.",
    "needs its owner's attention at {path}",
)
NOT_TRIMMED = Rule(
    "migrate-incomplete",
    Severity.ERROR,
    "It is not proved that every object is stored at the storage version, so status.storedVersions was left as it is.",
    "Deal with the cause, and run `migrate` again.",
    unverified=True,
)

RETIRE_REFUSED = Rule(
    "retire-refused",
    Severity.ERROR,
    "The version cannot be removed: objects may be stored at it, or the CRD cannot do without it. --force does not "
    "override this.",
    "Run `seatrial migrate` on the CRD first.",
)
COMES_BACK = Rule(
    "retire-will-be-reverted",
    Severity.WARNING,
    "Helm or a GitOps tool manages the CRD, and will put the version back from its own copy.",
    "Remove the version from the chart or the manifest too, or move to a release that lacks it.",
)
