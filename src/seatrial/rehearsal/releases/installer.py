"""What the run asks of an installer, and what Helm and server-side apply share."""

from collections.abc import Iterable, Sequence

from seatrial.model import crd as crds
from seatrial.model.crd import Crd, CrdDelivery
from seatrial.model.document import Document, ObjectRef, group_and_kind, is_built_in
from seatrial.model.findings import Finding
from seatrial.model.rules.releases import UNVERIFIED
from seatrial.rehearsal.observer import ReleaseRun, RunContext
from seatrial.rehearsal.releases.live import LiveCluster
from seatrial.rehearsal.releases.refusals import Refusal, about, assumed_finding, namespace_finding, unserved_finding
from seatrial.rehearsal.releases.store import Store


class SandboxInstaller:
    """It works on one release, and fills in its `ReleaseRun`. A step that cannot be tried raises SeatrialError."""

    def __init__(self, run: RunContext, store: Store, release: ReleaseRun, cluster: LiveCluster | None) -> None:
        self.run, self.store, self.release, self.cluster = run, store, release, cluster
        self.findings: list[Finding] = []
        # The sandbox refused these of the old release.
        self.refused_before: list[Refusal] = []

    async def install(self) -> None:
        raise NotImplementedError

    async def upgrade(self) -> None:
        raise NotImplementedError

    async def roll_back(self) -> None:
        raise NotImplementedError

    async def uninstall(self) -> None:
        raise NotImplementedError

    async def require_namespaces(self) -> None:
        """The sandbox takes an object in any namespace, and the cluster does not."""
        if self.cluster is None:
            return
        sides = (side for one in self.run.releases for side in (one.old, one.new))
        shipped = {ObjectRef.of(one.data) for side in sides for one in side.manifests}
        known = {ref.name for ref in shipped if ref.kind == "Namespace"}
        known |= {ObjectRef.of(one.data).namespace for one in self.release.old.manifests}
        # A first install is given --create-namespace.
        known |= {None, self.release.namespace}
        for document in self.release.new.manifests:
            namespace = ObjectRef.of(document.data).namespace
            if namespace and namespace not in known and await self.cluster.lacks_namespace(namespace):
                self.findings.append(namespace_finding(document))
            known.add(namespace)

    async def unserved(self, documents: Iterable[Document]) -> list[Document]:
        served: dict[tuple[str, str], bool] = {}
        found = []
        for document in documents:
            key = document.data["apiVersion"], document.data["kind"]
            if key not in served:
                served[key] = await self.store.serves(*key)
            if not served[key]:
                found.append(document)
        return found

    async def unserved_finding(self, document: Document, is_installed: bool = False) -> Finding:
        """A cluster can have an alpha or beta API turned on, which the sandbox has not."""
        api_version, kind = document.data["apiVersion"], document.data["kind"]
        if self.cluster and is_built_in(api_version) and await self.cluster.objects.served(api_version, kind):
            message = f"The cluster serves {api_version} and the sandbox does not, so the upgrade was not tried."
            return about(UNVERIFIED, document, message, "Try the upgrade in a spare cluster.", variant="unserved")
        return unserved_finding(document, is_installed, self.run.kube_version)

    async def serve_other_kinds(self, documents: Sequence[Document], is_new: bool) -> bool:
        """Adds a stand-in for each kind that belongs to an operator out of sight. Returns whether it added one.

        The cluster must have what the old release uses. What only the new one needs is a finding.
        """
        sides = (side for one in self.run.releases for side in (one.old, one.new))
        known = {(crd.group, crd.kind) for side in sides for crd in side.crds.values()}
        known |= {
            (crd.group, crd.kind) for crd in (*self.run.scenario.state.crds.values(), *self.store.other_crds.values())
        }
        missing = [
            one
            for one in await self.unserved(documents)
            if not is_built_in(one.data["apiVersion"]) and group_and_kind(one.data) not in known
        ]
        if is_new and self.cluster:
            self.findings += [unserved_finding(one, False, self.run.kube_version) for one in missing]
        elif is_new:
            first = {group_and_kind(one.data): one for one in reversed(missing)}
            self.findings += map(assumed_finding, first.values())
        await self.store.add_stand_ins((one.data["apiVersion"], one.data["kind"]) for one in missing)
        return bool(missing)


def crds_in(documents: Iterable[Document], delivery: CrdDelivery = CrdDelivery.UNKNOWN) -> dict[str, Crd]:
    """Leaves out a CRD of v1beta1, which no server takes."""
    found = (one for one in documents if (one.data["apiVersion"], one.data["kind"]) == (crds.API_VERSION, crds.KIND))
    return {crd.name: crd for crd in (Crd.read(one, delivery) for one in found)}


def document_of(crd: Crd) -> Document:
    return Document(crd.data, crd.origin)
