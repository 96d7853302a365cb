"""`check`: what an upgrade does to the user's objects."""

from collections.abc import Sequence
from dataclasses import replace

from seatrial.check.report import report_of
from seatrial.kube.target import Target
from seatrial.model.findings import Report
from seatrial.model.progress import Progress
from seatrial.model.release import Release
from seatrial.model.source import ManifestSource, SourceForm, SourceOptions
from seatrial.programs.scratch import private_folder
from seatrial.rehearsal.engine import RehearsalOptions, rehearse
from seatrial.rehearsal.scenario import ClusterState, ReleaseChange, Scenario
from seatrial.sources.release import with_cluster_version
from seatrial.sources.upgrade import read_upgrade


async def check_sources(
    old: ManifestSource,
    new: ManifestSource,
    resources: Sequence[ManifestSource],
    reading: SourceOptions,
    options: RehearsalOptions,
    progress: Progress | None = None,
) -> Report:
    """With no `resources`, the objects are those of `old` if it is a cluster."""
    progress = progress or Progress()
    progress.stage("Reading the releases")
    resources = resources or ([old] if old.form is SourceForm.CLUSTER else [])
    reading = await with_cluster_version([old, new, *resources], reading)
    if options.operators:
        clusters = [old] if old.form is SourceForm.CLUSTER else []
        options = replace(options, operators=replace(options.operators, resources=resources, others=clusters))
    with private_folder() as scratch:
        upgrade = await read_upgrade(old, new, reading, scratch)
        return await check(upgrade.old, upgrade.new, resources, reading, options, progress, upgrade.cluster)


async def check(
    old: Release,
    new: Release,
    resources: Sequence[ManifestSource],
    reading: SourceOptions | None = None,
    options: RehearsalOptions | None = None,
    progress: Progress | None = None,
    cluster: Target | None = None,
) -> Report:
    """The new release is installed over what `cluster` holds, if one is given."""
    reading, version = reading or SourceOptions(), old.cluster_version or new.cluster_version
    if version is None:
        reading = await with_cluster_version(resources, reading)
    state = ClusterState.from_sources(old.crds, resources, reading, version)
    state = replace(state, api_versions=reading.api_versions, cluster=cluster)
    scenario = Scenario(state, [ReleaseChange(old, new)], reading.groups, is_named=True)
    result = await rehearse(scenario, options or RehearsalOptions(), progress or Progress())
    return report_of(old, new, result)
