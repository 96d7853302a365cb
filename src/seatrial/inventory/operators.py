"""Sorts a cluster's CRDs into operators, and says who installs each and at which version. It does no I/O.

Kubernetes has no object for an operator. Here it is the CRDs of one chart or OLM package, or else those of one product
that have the same installer.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from seatrial.inventory.crds import CrdShape, CrdSummary
from seatrial.inventory.installers import HelmRecord, Installers, Key, ServiceVersion, Workload
from seatrial.kube.owners import Owner, OwnerKind
from seatrial.model.paths import value_at

# Of several owners, the first here is the one that is nearest to the object.
INSTALLERS = {
    OwnerKind.OLM: "OLM",
    OwnerKind.HELM_RELEASE: "Flux",
    OwnerKind.APPLICATION: "Argo CD",
    OwnerKind.KUSTOMIZATION: "Flux",
    OwnerKind.HELM: "Helm",
}
NOBODY = "nobody known"
# Unrelated projects have API groups under these.
_SHARED_DOMAINS = ("k8s.io", "x-k8s.io", "coreos.com", "openshift.io", "github.io", "github.com", "google.com")
_CHART_LABEL = re.compile(r"(.+?)-(v?\d+\.\d+\.\d+.*)").fullmatch
_VERSION = "app.kubernetes.io/version"
_VERSION_KEYS = (_VERSION, "operator.prometheus.io/version", "gateway.networking.k8s.io/bundle-version")


@dataclass(frozen=True, slots=True)
class Operator:
    """A row of the report. What is unknown is empty. Clusters that agree share one."""

    name: str
    version: str
    chart: str
    installer: str
    owner: str
    crds: tuple[CrdShape, ...]


@dataclass
class Installation:
    """An operator, with all that is known of it while its cluster is read."""

    owner: Owner | None
    product: str
    crds: list[CrdSummary] = field(default_factory=list)
    workload: Workload | None = None
    release: HelmRecord | None = None
    service_version: ServiceVersion | None = None

    def row(self) -> Operator:
        owner, workload = self.owner, self.workload
        chart, chart_version = self._chart()
        name = chart or (owner.name if owner and _is_one_operator(owner) else self.product)
        versions = [self.service_version.version if self.service_version else ""]
        versions.append(self.release.app_version if self.release else "")
        running = str(workload.labels.get(_VERSION) or _tag(workload.image)) if workload else ""
        marked = _agreed(crd.marks.get(key) for crd in self.crds for key in _VERSION_KEYS)
        # A CRD's label goes stale if nothing upgrades it. But somebody else's controller has versions of its own.
        versions += [running, marked] if self._owns_workload else [marked, running]
        return Operator(
            name,
            next(filter(None, versions), ""),
            f"{chart}-{chart_version}" if chart_version else "",
            INSTALLERS[owner.kind] if owner else NOBODY,
            _describe(owner) if owner and owner.name else "",
            tuple(crd.shape for crd in self.crds),
        )

    @property
    def _owns_workload(self) -> bool:
        return self.workload is not None and _nearest(self.workload.owners) == self.owner

    def _chart(self) -> tuple[str, str]:
        if self.release and self.release.chart:
            return self.release.chart, self.release.chart_version
        label = _agreed(crd.marks.get("helm.sh/chart") for crd in self.crds)
        if self.workload and self._owns_workload:
            label = self.workload.labels.get("helm.sh/chart") or label
        found = _CHART_LABEL(label)
        # A label cannot hold the + of a version.
        return (found[1], found[2].replace("_", "+")) if found else ("", "")


def find_installations(crds: Sequence[CrdSummary], installers: Installers) -> list[Installation]:
    by_product: dict[tuple[Owner | None, str], list[CrdSummary]] = defaultdict(list)
    for crd in sorted(crds, key=lambda one: one.name):
        by_product[_owner_of(crd, installers), _product_of(crd)].append(crd)
    found: dict[tuple[Owner | None, str], Installation] = {}
    for (marked, product), members in by_product.items():
        owner = marked
        if not (marked and marked.name) and (workload := _controller_of(members, None, installers.workloads)):
            deployer = _existing(_nearest(workload.owners), installers)
            if deployer and (marked is None or deployer.kind is marked.kind):
                owner = deployer
        key = owner, "" if owner and _is_one_operator(owner) else product
        found.setdefault(key, Installation(owner, product)).crds += members
    for one in found.values():
        one.workload = _controller_of(one.crds, one.owner, installers.workloads)
        one.service_version = installers.service_versions.get(one.crds[0].name)
        if key_of_release := _release_of(one):
            one.release = installers.releases.get(key_of_release)
    return list(found.values())


def _owner_of(crd: CrdSummary, installers: Installers) -> Owner | None:
    owner = _existing(_nearest(crd.owners), installers)
    if owner and owner.kind is OwnerKind.OLM:
        return _olm_package(crd, installers.service_versions.get(crd.name))
    if owner or crd.release:
        return owner
    holders = [key for key, release in installers.releases.items() if crd.name in release.in_crds_folder]
    if len(holders) == 1:
        return Owner(OwnerKind.HELM, *holders[0])
    return Owner(OwnerKind.HELM) if "helm" in crd.writers else None


def _nearest(owners: Iterable[Owner]) -> Owner | None:
    """Helm's label alone is no sign of Helm, since `helm template` writes it too."""
    known = [one for one in owners if one.kind in INSTALLERS and (one.name or one.kind is not OwnerKind.HELM)]
    owner = min(known, key=lambda one: (list(INSTALLERS).index(one.kind), not one.name, str(one)), default=None)
    return owner and Owner(owner.kind, owner.namespace, owner.name, data=owner.data)


def _existing(owner: Owner | None, installers: Installers) -> Owner | None:
    """A CRD that was kept has the marks of a release that is gone."""
    if owner and owner.kind is OwnerKind.HELM and installers.has_all_releases:
        return owner if (owner.namespace, owner.name) in installers.releases else None
    return owner


def _olm_package(crd: CrdSummary, owning: ServiceVersion | None) -> Owner:
    """OLM also labels a CRD with each package that only requires it."""
    prefix = "operators.coreos.com/"
    labels = sorted(key.removeprefix(prefix) for key in crd.marks if key.startswith(prefix))
    if owning:
        package = owning.name.partition(".")[0]
        if len(labels) != 1:
            return Owner(OwnerKind.OLM, owning.namespace, package)
    if labels:
        package, _, namespace = labels[0].rpartition(".")
        return Owner(OwnerKind.OLM, namespace, package)
    return Owner(OwnerKind.OLM, name=crd.marks.get("olm.operatorframework.io/owner-name", ""))


def _product_of(crd: CrdSummary) -> str:
    parts = crd.shape.group.split(".")
    domain = ".".join(parts[-2:])
    family = ".".join(parts[-3:]) if domain in _SHARED_DOMAINS else domain
    part_of = crd.marks.get("app.kubernetes.io/part-of")
    return str(part_of or family)


def _is_one_operator(owner: Owner) -> bool:
    """A Kustomization, or an Application of a folder, often holds several."""
    if owner.kind is OwnerKind.APPLICATION:
        return bool(value_at(owner.data, ("spec", "source", "chart")))
    return bool(owner.name) and owner.kind is not OwnerKind.KUSTOMIZATION


def _controller_of(crds: Sequence[CrdSummary], owner: Owner | None, workloads: Sequence[Workload]) -> Workload | None:
    """Prefers a workload of the same installer, and then the one that writes the status of most of the CRDs."""
    names, releases = {crd.name for crd in crds}, {crd.release for crd in crds if crd.release}
    candidates = [one for one in workloads if one.controls & names or one.release in releases]

    def fit(one: Workload) -> tuple[bool, int, int]:
        is_own = owner is not None and _nearest(one.owners) == owner
        # One that may write the status of much else is a tool for backups or the like.
        return is_own, len(one.controls & names), -len(one.controls - names)

    return max(candidates, key=fit, default=None)


def _release_of(one: Installation) -> Key | None:
    owner = one.owner
    if owner and owner.kind is OwnerKind.HELM:
        return owner.namespace, owner.name
    if owner and owner.kind is OwnerKind.HELM_RELEASE:
        # Flux may keep the record in another namespace than the release's objects.
        for entry in value_at(owner.data, ("status", "history")) or ():
            return value_at(owner.data, ("status", "storageNamespace")) or owner.namespace, entry.get("name", "")
        return next((crd.release for crd in one.crds if crd.release), None)
    return None


def _describe(owner: Owner) -> str:
    noun = "package" if owner.kind is OwnerKind.OLM else owner.kind.split()[-1]
    return f"{noun} {'/'.join(filter(None, [owner.namespace, owner.name]))}"


def _agreed(values: Iterable[object]) -> str:
    given = {str(value) for value in values if value}
    return given.pop() if len(given) == 1 else ""


def _tag(image: str) -> str:
    return image.partition("@")[0].rpartition("/")[2].partition(":")[2]
