"""Installs, upgrades and rolls back a release of manifests in the sandbox, by server-side apply."""

from collections.abc import Sequence
from itertools import groupby

from seatrial.installers.deletes import identity
from seatrial.kube.concurrency import for_each
from seatrial.model import crd as crds
from seatrial.model.document import Document, ObjectRef
from seatrial.model.findings import Severity
from seatrial.model.release import ManifestInstall
from seatrial.rehearsal.observer import ReleaseContents, ReleaseRun
from seatrial.rehearsal.releases.installer import SandboxInstaller, crds_in
from seatrial.rehearsal.releases.refusals import Refusal, rollback_findings, upgrade_findings

_MANAGER = "kubectl"


class ManifestApplier(SandboxInstaller):
    async def install(self) -> None:
        old = self.release.old
        await self._read(old)
        await self.store.install_crds([crd.data for crd in old.crds.values()], _MANAGER)
        others = [one for one in old.manifests if one.data["kind"] != crds.KIND]
        await self.serve_other_kinds(others, is_new=False)
        self.refused_before = await self._apply(others, None)

    async def upgrade(self) -> None:
        release, new, cluster = self.release, self.release.new, self.cluster
        install = await self._read(new)
        release.is_rendered = True
        if cluster:
            copied = await cluster.copy_objects(self.store, (ObjectRef.of(one.data) for one in new.manifests))
            release.old.manifests += copied if not release.old.install else []
            await cluster.unmask_known(self.store, (release.namespace, release.name), new.manifests)
        await self.serve_other_kinds(new.manifests, is_new=True)
        refusals = await self._apply(new.manifests, install)
        self.findings += upgrade_findings(refusals, self.refused_before)
        refused = {one.ref.name for one in refusals if one.ref.kind == crds.KIND}
        of_refused = {(crd.group, crd.kind) for name, crd in new.crds.items() if name in refused}
        was_unserved = {ObjectRef.of(one.data) for one in release.old.manifests}
        for document in await self.unserved(new.manifests):
            ref = ObjectRef.of(document.data)
            # An object that stays at a version which its CRD drops has a finding among the objects.
            if identity(ref)[:2] not in of_refused and (ref not in was_unserved or not self._has_crd(ref)):
                self.findings.append(await self.unserved_finding(document))
        await self.require_namespaces()
        release.upgrades = not any(one.severity is Severity.ERROR for one in self.findings)
        release.deleted += await self._prune(release.old.manifests, new.manifests, install)

    async def roll_back(self) -> None:
        release, install = self.release, self.release.old.install
        if not isinstance(install, ManifestInstall):
            return
        known = {one.ref for one in self.refused_before}
        before = {identity(ObjectRef.of(one.data)): one.data for one in release.new.manifests}
        changed = [one for one in release.old.manifests if before.get(identity(ObjectRef.of(one.data))) != one.data]
        refusals = [one for one in await self._apply(changed, install) if one.ref not in known]
        self.findings += rollback_findings(refusals)
        release.rolls_back = not refusals
        await self._prune(release.new.manifests, release.old.manifests, install)

    async def uninstall(self) -> None:
        release = self.release
        assert isinstance(release.old.install, ManifestInstall)
        release.deleted += await self._prune(release.old.manifests, [], release.old.install)
        release.upgrades = release.is_rendered = True

    def _has_crd(self, ref: ObjectRef) -> bool:
        return identity(ref)[:2] in {(crd.group, crd.kind) for crd in self.release.old.crds.values()}

    async def _read(self, side: ReleaseContents) -> ManifestInstall:
        install = side.install
        assert isinstance(install, ManifestInstall)
        side.crds = crds_in(install.documents)
        documents = [one for one in install.documents if ObjectRef.of(one.data).name]
        documents = await self.store.with_namespaces(documents, install.namespace, side.crds.values())
        side.manifests = list({identity(ObjectRef.of(one.data)): one for one in documents}.values())
        return install

    async def _apply(self, documents: Sequence[Document], install: ManifestInstall | None) -> list[Refusal]:
        refusals = []

        async def apply(document: Document) -> None:
            ref, reply = ObjectRef.of(document.data), await self.store.apply(document.data, _MANAGER)
            if reply is None or reply.ok:
                return
            live = await self.store.get(ref)
            if live and reply.status == 422 and install and install.recreates and install.recreates(document.data):
                await self.store.delete(ref)
                self.release.deleted += [document] if install is self.release.new.install else []
                reply = await self.store.apply(document.data, _MANAGER)
            if reply and not reply.ok:
                refusals.append(Refusal(document, reply, live))

        for stage, group in groupby(sorted(documents, key=_stage), _stage):
            applied = list(group)
            await for_each(applied, apply)
            if stage == 0:
                refused = {one.ref.name for one in refusals}
                await self.store.await_served(crd.data for name, crd in crds_in(applied).items() if name not in refused)
        return refusals

    async def _prune(
        self, before: Sequence[Document], after: Sequence[Document], install: ManifestInstall
    ) -> list[Document]:
        """An object that moves to another release of the run is taken over there, and stays."""
        staying = [*after, *(one for other in self.run.releases if other is not self.release for one in _coming(other))]
        kept = {(*identity(ref)[:2], ref.name, ref.namespace) for ref in (ObjectRef.of(one.data) for one in staying)}
        pruned = []
        for document in before:
            ref = ObjectRef.of(document.data)
            is_kept = not kept.isdisjoint({(*identity(ref)[:2], ref.name, space) for space in (ref.namespace, None)})
            if not is_kept and install.prunes and install.prunes(document.data):
                await self.store.delete(ref)
                pruned.append(document)
        return pruned


def _coming(release: ReleaseRun) -> Sequence[Document]:
    install = release.new.install
    return release.new.manifests or (install.documents if isinstance(install, ManifestInstall) else ())


def _stage(document: Document) -> int:
    """CRDs come first. Admission policies come last, since they act only a moment after they are written."""
    kind = document.data["kind"]
    if kind == crds.KIND:
        return 0
    return 2 if "AdmissionPolicy" in kind else 1
