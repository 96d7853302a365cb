"""Knows which objects deploy other objects, and which module reads each of them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from seatrial.gitops import argo, argo_sets, flux, flux_helm
from seatrial.gitops.deployable import Deployable, unrenderable
from seatrial.gitops.flux_sources import SOURCES
from seatrial.gitops.folders import NoSuchFolderError
from seatrial.gitops.helmfile import helmfile_releases
from seatrial.gitops.lookup import Lookup, Repository, content_of
from seatrial.gitops.render_command import rendered_by_command
from seatrial.model.document import Document, ObjectRef, as_dict, group_and_kind
from seatrial.model.errors import SeatrialError

# A deployer is an object that deploys other objects. To support another kind, add a reader to this table.
_READERS: dict[tuple[str, str], Callable[[Document, Lookup], Iterator[Deployable]]] = {
    ("helm.toolkit.fluxcd.io", "HelmRelease"): flux_helm.helm_release,
    ("kustomize.toolkit.fluxcd.io", "Kustomization"): flux.kustomization,
    ("argoproj.io", "Application"): argo.application,
    ("argoproj.io", "ApplicationSet"): argo_sets.application_set,
}
# These tools start at a file, not at an object. Each function yields its deployables, each with the file it starts at.
FILE_READERS: list[Callable[[Repository], Iterator[tuple[str, Deployable]]]] = [helmfile_releases, rendered_by_command]
# These can deploy anything, in ways that only their controllers can render.
_OTHER_DEPLOYERS = frozenset(
    {
        "fleet.cattle.io/GitRepo",
        "fluxcd.controlplane.io/ResourceSet",
        "helm.cattle.io/HelmChartConfig",
        "kappctrl.k14s.io/App",
        "kro.run/ResourceGraphDefinition",
        "packaging.carvel.dev/PackageInstall",
    }
)
# These install CRDs and their operators in such ways, but none of the user's objects.
_INSTALLERS = frozenset(
    {
        "apiextensions.crossplane.io/CompositeResourceDefinition",
        "fluxcd.controlplane.io/FluxInstance",
        "install.istio.io/IstioOperator",
        "olm.operatorframework.io/ClusterExtension",
        "operators.coreos.com/CatalogSource",
        "operators.coreos.com/Subscription",
        "templates.gatekeeper.sh/ConstraintTemplate",
    }
)
_INSTALLING_GROUPS = frozenset({"pkg.crossplane.io", "operator.cluster.x-k8s.io"})
_IS_ABOUT_CHARTS = re.compile(r"(helm)?chart(s|name|ref|version)?|repourl", re.IGNORECASE).fullmatch


def is_deployer(document: Document) -> bool:
    group, kind = group_and_kind(document.data)
    if (group, kind) in _READERS or f"{group}/{kind}" in _OTHER_DEPLOYERS or _only_installs(document):
        return True
    spec = as_dict(document.data.get("spec"))
    keys = [*spec, *(key for member in spec.values() for key in as_dict(member))]
    return group != SOURCES and any(map(_IS_ABOUT_CHARTS, keys))


def is_of_gitops_tool(document: Document) -> bool:
    """Flux and Argo CD are there before any chart, so their CRDs are seldom in the repository."""
    group, kind = group_and_kind(document.data)
    return group.endswith(".fluxcd.io") or kind == "AppProject" or is_deployer(document)


def may_name_folders(document: Document) -> bool:
    group, kind = group_and_kind(document.data)
    return kind in ("Kustomization", "Application", "ApplicationSet") or f"{group}/{kind}" in _OTHER_DEPLOYERS


def reading_order(document: Document) -> int:
    """A deployer that refers to other objects is read late, when more of those are known."""
    kind, spec = document.data["kind"], as_dict(document.data.get("spec"))
    return {"HelmRelease": 3, "ApplicationSet": 2}.get(kind, int("substituteFrom" in as_dict(spec.get("postBuild"))))


def deployables_of(document: Document, lookup: Lookup) -> list[Deployable]:
    name, where, (group, kind) = str(ObjectRef.of(document.data)), document.origin.start, group_and_kind(document.data)
    try:
        if (group, kind) not in _READERS:
            raise SeatrialError("it can install CRDs, and only its own controller can render it")
        return list(_READERS[group, kind](document, lookup))
    except SeatrialError as error:
        deployable = unrenderable(name, where, str(error), [content_of(one) for one in (document, *lookup.seen)])
        may_hold_objects = not (_only_installs(document) or isinstance(error, NoSuchFolderError))
        return [replace(deployable, may_hold_objects=may_hold_objects)]


def _only_installs(document: Document) -> bool:
    group, kind = group_and_kind(document.data)
    return f"{group}/{kind}" in _INSTALLERS or group in _INSTALLING_GROUPS
