"""Who manages a CRD from a copy of its own, and would undo an edit."""

from seatrial.model.crd import Crd
from seatrial.model.document import mapping, metadata_of
from seatrial.model.ownership import managed_entries


def reverter_of(crd: Crd) -> str | None:
    metadata = metadata_of(crd.data)
    marks = mapping(metadata.get("labels")) | crd.annotations
    managers = {entry.get("manager") for entry in managed_entries(crd.data)}
    for prefix, kind in (("helm.toolkit.fluxcd.io", "HelmRelease"), ("kustomize.toolkit.fluxcd.io", "Kustomization")):
        if name := marks.get(f"{prefix}/name"):
            return f"The Flux {kind} {marks.get(f'{prefix}/namespace', '')}/{name}"
    if tracking := marks.get("argocd.argoproj.io/tracking-id") or marks.get("argocd.argoproj.io/instance"):
        return f"The Argo CD application {tracking.partition(':')[0]}"
    if name := marks.get("meta.helm.sh/release-name"):
        return f"The Helm release {marks.get('meta.helm.sh/release-namespace', '')}/{name}"
    if marks.get("olm.managed") == "true" or any(key.startswith("operators.coreos.com/") for key in marks):
        return "The Operator Lifecycle Manager"
    if managers & {"argocd-controller", "argocd-application-controller"}:
        return "Argo CD"
    if managers & {"kustomize-controller", "helm-controller"}:
        return "Flux"
    return "Helm" if "helm" in managers or marks.get("app.kubernetes.io/managed-by") == "Helm" else None
