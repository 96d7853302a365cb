"""What an upgrade did to a release: the data that it deleted, the CRDs that it left, and the objects that changed."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from seatrial.installers.deletes import KEEP_POLICY, Identity, identity, may_hold_data
from seatrial.kube.helm_releases import hook_events
from seatrial.model import crd as crds
from seatrial.model.diff import Diff
from seatrial.model.document import Document, ObjectRef
from seatrial.model.findings import Finding, Severity
from seatrial.model.paths import FieldPath, value_at
from seatrial.model.release import ChartInstall, ManifestInstall, Release
from seatrial.model.rules.crds import HELM_DELETES_CRD
from seatrial.model.rules.releases import DELETES_DATA
from seatrial.rehearsal.observer import ReleaseContents, ReleaseRun
from seatrial.rehearsal.releases.refusals import about, kubectl_name
from seatrial.rehearsal.results import ReleaseResult
from seatrial.sources.helm_cli import helm_version

_CONTENTS = {
    crds.KIND: "all of its objects",
    "Namespace": "all that is in it",
    "PersistentVolumeClaim": "its volume",
    "PersistentVolume": "what it stores",
}
_PRUNE_OPT_OUTS = "kustomize.toolkit.fluxcd.io/prune=disabled for Flux, or argocd.argoproj.io/sync-options=Prune=false"


def _by_identity(documents: Sequence[Document]) -> dict[Identity, Document]:
    return {identity(ObjectRef.of(one.data)): one for one in documents}


def deletion_findings(release: ReleaseRun) -> Iterator[Finding]:
    install, coming = release.new.install or release.old.install, _by_identity(release.new.manifests)
    for document in release.deleted:
        ref = ObjectRef.of(document.data)
        if not may_hold_data(ref):
            continue
        fix = f"Before you upgrade: kubectl annotate {kubectl_name(ref)} {KEEP_POLICY}=keep"
        if isinstance(install, ManifestInstall) and identity(ref) in coming:
            cause, fix = "It cannot be updated, so it is replaced", "Keep its fixed fields as they are."
        elif isinstance(install, ManifestInstall):
            cause, fix = "It leaves the release, so it is pruned", f"First merge the annotation {_PRUNE_OPT_OUTS}."
        elif hook_events(document.data):
            cause = "The chart has it as a hook, so Helm first deletes it"
            fix = "Turn the hook off in the chart's values, or add an exception if it may go."
        elif release.new.install is None:
            cause = "The release is uninstalled, so Helm deletes it"
            fix = f"First upgrade to a release that gives it the annotation {KEEP_POLICY}=keep."
        else:
            cause = "It leaves the chart's templates, so `helm upgrade` deletes it"
        message = f"{cause} with {_CONTENTS.get(ref.kind, 'what its operator made for it')}."
        if ref.kind == crds.KIND:
            finding = about(HELM_DELETES_CRD, document, message, fix)
            moved = release.new.crds.get(str(ref.name))
            yield replace(finding, location=moved.origin.start) if moved else finding
        else:
            yield about(DELETES_DATA, document, message, fix)
    if isinstance(install, ManifestInstall) and not install.is_pruning_known:
        for document in _kept(release):
            ref = ObjectRef.of(document.data)
            if may_hold_data(ref) and ref.kind != crds.KIND:
                message = "It leaves the release, so an installer that prunes deletes it."
                fix = f"If yours prunes, first give it the annotation {_PRUNE_OPT_OUTS}."
                yield about(DELETES_DATA, document, message, fix, severity=Severity.WARNING)


def _kept(release: ReleaseRun) -> list[Document]:
    accounted = _by_identity([*release.new.manifests, *release.deleted])
    return [one for key, one in _by_identity(release.old.manifests).items() if key not in accounted]


def changes_of(release: ReleaseRun) -> dict[Identity, list[FieldPath]]:
    """Returns the paths at which each object that both releases have differs."""
    return differing_paths(release.old.manifests, release.new.manifests)


def differing_paths(before: Sequence[Document], after: Sequence[Document]) -> dict[Identity, list[FieldPath]]:
    old, found = _by_identity(before), {}
    for key, document in _by_identity(after).items():
        if key in old and old[key].data != document.data:
            # A Diff leaves out the metadata of what it is given.
            found[key] = [path[1:] for path in Diff({"": old[key].data}, {"": document.data}).paths]
    return found


def result_of_run(release: ReleaseRun, changed: Collection[Identity]) -> ReleaseResult:
    old, new = _by_identity(release.old.manifests), _by_identity(release.new.manifests)
    is_chart = isinstance(release.new.install or release.old.install, ChartInstall)

    def refs(documents: Collection[Document]) -> list[ObjectRef]:
        return sorted((ObjectRef.of(one.data) for one in documents), key=str) if release.is_rendered else []

    return ReleaseResult(
        name=str(release) if is_chart else release.name,
        old=None if value_at(release.new.record, ("version",)) == 1 else _version(release.old, release.change.old),
        new=_version(release.new, release.change.new) if release.new.install else None,
        installer=f"Helm {helm_version()}" if is_chart else "server-side apply",
        added=refs([one for key, one in new.items() if key not in old]),
        changed=refs([new[key] for key in changed]),
        removed=refs([one for one in release.deleted if not hook_events(one.data)]),
        kept=refs(_kept(release)),
        upgrades=release.upgrades,
        rolls_back=release.rolls_back,
    )


def _version(side: ReleaseContents, release: Release) -> str | None:
    version = value_at(side.record, ("chart", "metadata", "version")) or release.chart_version
    return str(version) if version else (release.name if side.install or side.crds else None)
