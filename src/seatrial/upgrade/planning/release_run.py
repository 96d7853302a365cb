"""Runs a plan's installers in the sandbox, from the live releases, as `check` does."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from seatrial.installers.deletes import identity
from seatrial.kube.helm_releases import ReleaseManifests
from seatrial.kube.target import Target
from seatrial.model.crd import Crd
from seatrial.model.document import Document, Location, Origin, is_built_in
from seatrial.model.findings import Finding
from seatrial.model.ledger import Ledger
from seatrial.model.progress import Progress
from seatrial.model.release import ChartInstall, CrdPolicy, ManifestInstall, Release
from seatrial.model.rules import crds as crd_rules
from seatrial.model.rules.releases import DELETES_DATA, UPGRADE_FAILS
from seatrial.rehearsal.observer import ReleaseRun
from seatrial.rehearsal.releases.run import open_run
from seatrial.rehearsal.reviews import reviews
from seatrial.rehearsal.scenario import ClusterState, ReleaseChange, Scenario
from seatrial.upgrade.planning.helm_release import InstalledRelease

# The plan's own steps install the CRDs, and protect what holds data.
_HANDLED_BY_STEPS = frozenset(
    rule.name
    for rule in (
        crd_rules.HELM_DELETES_CRD,
        crd_rules.HELM_SKIPS_CRD,
        crd_rules.HELM_CANNOT_ADOPT_CRD,
        crd_rules.REMOVED,
        DELETES_DATA,
    )
)


@dataclass(frozen=True)
class RehearsedReleases:
    # For each release, this is what its installer rendered, or None if it did not get as far as writing it.
    contents: list[ReleaseManifests | None]
    findings: list[Finding]


# It is `rehearse_releases`, or something that may know the result already.
ReleaseRehearser = Callable[
    [Target, str | None, Mapping[str, Crd], Sequence[Release], Progress], Awaitable[RehearsedReleases]
]


def by_helm(installed: InstalledRelease, release: Release, is_flux: bool = False) -> Release:
    """Flux takes over objects and fields that others own."""
    assert release.chart
    install = ChartInstall(release.chart, installed.namespace, installed.release, CrdPolicy.CREATE)
    install = replace(install, storage_namespace=installed.storage_namespace)
    return replace(release, install=replace(install, takes_ownership=is_flux, forces_conflicts=is_flux))


def by_manifests(release: Release, namespace: str) -> Release:
    manifests = [Document(data, Origin(Location(release.name))) for data in release.manifests]
    built_in = [one for one in manifests if is_built_in(one.data["apiVersion"])]
    return replace(release, install=ManifestInstall(built_in, namespace))


async def rehearse_releases(
    cluster: Target, version: str | None, crds: Mapping[str, Crd], releases: Sequence[Release], progress: Progress
) -> RehearsedReleases:
    """Upgrades the live releases in this order, each as `by_helm` or `by_manifests` says. `crds` are the cluster's."""
    ledger = Ledger()
    changes = [
        ReleaseChange(Release("the cluster", {name: crds[name] for name in one.crds if name in crds}), one)
        for one in releases
    ]
    scenario = Scenario(ClusterState(crds, None, version, cluster=cluster), changes, is_named=True)
    async with open_run(scenario, reviews(), ledger, progress) as run:
        await run.install()
        await run.upgrade()
        await run.roll_back()
    kinds = {(crd.group, crd.kind) for own in (crds, *(one.crds for one in releases)) for crd in own.values()}
    findings = [*run.findings, *ledger.findings()]
    kept = [_without_private_copy(one, releases[0].name) for one in findings if not _is_handled(one, kinds)]
    return RehearsedReleases(list(map(_contents, run.context.releases)), kept)


def _is_handled(finding: Finding, kinds: Collection[tuple[str, str]]) -> bool:
    """The steps convert the objects of these groups and kinds, and their rollback is not a plain `helm rollback`."""
    is_of_steps = bool(finding.crd or (finding.object and identity(finding.object)[:2] in kinds))
    if finding.rule == UPGRADE_FAILS.name:
        return is_of_steps
    if finding.rule == crd_rules.ROLLBACK_BLOCKED.name:
        return is_of_steps or finding.object is None
    return finding.rule in _HANDLED_BY_STEPS


def _without_private_copy(finding: Finding, name: str) -> Finding:
    """The chart's files are those of a copy that will be gone."""
    return replace(finding, location=Location(name)) if finding.location and finding.location.file else finding


def _contents(release: ReleaseRun) -> ReleaseManifests | None:
    if release.new.record is None:
        return None
    return ReleaseManifests([one.data for one in release.new.manifests], [one.data for one in release.new.hooks])
