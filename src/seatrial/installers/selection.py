"""Chooses the installer for each hop of a plan."""

from collections.abc import Sequence

from seatrial.installers.helm import HelmInstaller
from seatrial.installers.installer import (
    GitOpsInstaller,
    InClusterInstaller,
    InstallContext,
    Installer,
    ManualInstaller,
)
from seatrial.installers.manifests import ManifestInstaller
from seatrial.installers.pinned_inputs import PinnedInputs
from seatrial.installers.sequence import ReleaseSequence
from seatrial.model.install_plan import InstallPlan

_INSTALLERS: dict[str, type[InClusterInstaller]] = {
    "helm": HelmInstaller,
    "manifests": ManifestInstaller,
    "gitops": GitOpsInstaller,
    "hand": ManualInstaller,
}


def step_name(run: str, hop: int) -> str:
    """It marks what the operator's step leaves in the cluster. Hops count from 1."""
    return f"{run[:8]}-{hop}"


def installers_for(
    plans: Sequence[InstallPlan | None], inputs: Sequence[PinnedInputs], context: InstallContext, run: str
) -> list[Installer]:
    return [
        _INSTALLERS[plan.by](context, plan, own, step_name(run, number)) if plan else Installer()
        for number, (plan, own) in enumerate(zip(plans, inputs, strict=True), 1)
    ]


def with_further_releases(installer: Installer, in_order: Sequence[InstallPlan]) -> Installer:
    """`in_order` has the plan of each of a hop's releases, and so also that of the operator's `installer`."""
    if len(in_order) < 2:
        return installer
    assert isinstance(installer, InClusterInstaller)
    place, context, name = in_order.index(installer.plan), installer.context, installer.name
    inputs = installer.inputs.further
    before, after = (
        [HelmInstaller(context, plan, inputs.get(plan.release_key, PinnedInputs()), name) for plan in plans]
        for plans in (in_order[:place], in_order[place + 1 :])
    )
    return ReleaseSequence(before, installer, after)
