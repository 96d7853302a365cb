"""Reads all that a plan is made from: the cluster, the releases and the conversion rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from seatrial.conversion.rules import Rules, parse_rules
from seatrial.installers.pinned_inputs import PinnedInputs, copy_chart, of_operator, pins_of, with_installed_values
from seatrial.kube.client import Client
from seatrial.kube.discovery import server_version
from seatrial.kube.helm_releases import hook_events
from seatrial.kube.objects import ObjectClient
from seatrial.model.crd import Crd
from seatrial.model.document import Document, Location, Origin, split_api_version
from seatrial.model.findings import Finding
from seatrial.model.install_plan import InstallPlan
from seatrial.model.progress import Progress
from seatrial.model.reading import read_file
from seatrial.model.release import Release, SourceSummary
from seatrial.model.rules.upgrade import CLUSTER_DIFFERS
from seatrial.model.source import ManifestSource, SourceForm, SourceOptions
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.model.text import join_names
from seatrial.rehearsal.snapshot import ClusterSnapshot, ObjectSpool
from seatrial.rewrite.crd_install import BRIDGE_ANNOTATION
from seatrial.schema.structural import outline
from seatrial.sources.cluster import read_crds
from seatrial.sources.helm import chart_metadata
from seatrial.sources.manifests import read_manifests
from seatrial.sources.release import release_of_documents
from seatrial.upgrade.formats.plan import ClusterIdentity, RulesText
from seatrial.upgrade.formats.upgrade_file import UpgradeFile
from seatrial.upgrade.planning.helm_release import (
    InstalledRelease,
    check_values,
    crds_of_other_releases,
    find_installed,
    require_same_purpose,
)
from seatrial.upgrade.planning.install_plans import InstallPlanner, usual_namespace


@dataclass(frozen=True)
class PlanInputs:
    cluster: ClusterIdentity
    state: ClusterSnapshot
    conversion: RulesText | None
    rules: Rules
    # These two describe the installed release: as far as `from` names a source for it, and as far as Helm knows it.
    before: Release | None
    installed: InstalledRelease | None
    # There is one of each for every hop.
    releases: list[Release]
    install_plans: list[InstallPlan | None]
    # The charts were rendered with these.
    options: SourceOptions
    findings: list[Finding]
    unverified: list[str]


async def read_inputs(
    request: UpgradeFile, client: Client, scratch: Path, progress: Progress, mirrors: Mapping[str, str]
) -> PlanInputs:
    spec, base = request.spec, request.path.parent
    conversion = RulesText(file=spec.conversion, text=read_file(base / spec.conversion)) if spec.conversion else None
    rules = parse_rules(conversion.text, str(base / conversion.file)) if conversion else Rules([])
    cluster = await identify_cluster(client)

    progress.stage("Reading the releases")
    first, *later = request.sources
    # The installed release, if it has a source, is read last.
    sources = later if first.form is SourceForm.CLUSTER else [*later, first]
    copies = [
        copy_chart(source.through(mirrors), scratch / f"release-{index}", base)
        if source.form is SourceForm.HELM
        else PinnedInputs()
        for index, source in enumerate(sources)
    ]
    chart = copies[0].chart
    chart_name = str(chart_metadata(chart, Path(chart.target))["name"]) if chart else None
    installed = await find_installed(client, request, chart_name) if chart_name else None
    findings = check_values(request, installed, copies[len(later) - 1]) if installed else []
    if installed and not spec.operator.reset_values and spec.operator.by != "manifests":
        copies = [
            replace(one, chart=one.chart and with_installed_values(one.chart, installed.record)) for one in copies
        ]
    release_name = installed.release if installed else spec.operator.release or chart_name
    given_namespace = installed.namespace if installed else spec.operator.namespace
    options = SourceOptions(kube_version=cluster.kubernetes, api_versions=await _api_versions(client), mirrors=mirrors)

    def render(namespace: str) -> tuple[SourceOptions, list[Release]]:
        own = replace(options, release=(namespace, release_name) if release_name else None)
        return own, [read_release(source, copy, own, base) for source, copy in zip(sources, copies, strict=True)]

    options, releases = render(given_namespace or client.target.namespace)
    namespace = given_namespace or usual_namespace(releases[0].manifests) or client.target.namespace
    if options.release and options.release[0] != namespace:
        options, releases = render(namespace)
    before = None if first.form is SourceForm.CLUSTER else releases.pop()
    crds = await _installed_crds(request, client, before, releases, rules)

    planner = InstallPlanner(ObjectClient(client), request, before, installed, options, namespace, progress)
    for release in releases:
        if installed and release.chart:
            require_same_purpose(request, installed, release)
            findings += crds_of_other_releases(installed, crds, release)
        await planner.add(release, crds)

    progress.stage("Reading the objects")
    objects = ObjectSpool(scratch / "objects", client.target.name)
    for crd in crds.values():
        await objects.read(client, crd, progress)
    return PlanInputs(
        cluster=cluster,
        state=ClusterSnapshot(crds, objects, cluster.kubernetes),
        conversion=conversion,
        rules=rules,
        before=before,
        installed=installed,
        releases=releases,
        install_plans=planner.plans,
        options=options,
        findings=findings + planner.findings,
        unverified=planner.unverified,
    )


async def identify_cluster(client: Client) -> ClusterIdentity:
    uid = (await client.get("/api/v1/namespaces/kube-system"))["metadata"]["uid"]
    return ClusterIdentity(uid=uid, context=client.target.name, kubernetes=await server_version(client))


async def _api_versions(client: Client) -> tuple[str, ...]:
    """A chart asks for them, and `helm upgrade` will answer from the cluster."""
    return tuple(one["groupVersion"] for group in (await client.get("/apis"))["groups"] for one in group["versions"])


def read_release(source: ManifestSource, copy: PinnedInputs, options: SourceOptions, base: Path) -> Release:
    """`copy` holds the private copy of a source that is a chart. `base` is the Upgrade file's folder."""
    name = source.name.removeprefix(f"{base}/") if source.form is SourceForm.PATH else source.name
    summary, source = SourceSummary(), copy.chart or source
    documents = list(read_manifests(source, options, summary))
    if copy.chart:
        # The files are those of the private copy, which will be gone.
        documents = [(Document(one.data, Origin(Location(name))), delivery) for one, delivery in documents]
    manifests = of_operator(one for one, _ in documents)
    pins = copy.pins if copy.chart else pins_of(source, manifests, base)
    return replace(
        release_of_documents(source, documents, options, summary),
        name=name,
        manifests=[one.data for one in manifests],
        hooks=[one.data for one, _ in documents if hook_events(one.data)],
        pins=pins,
    )


async def _installed_crds(
    request: UpgradeFile, client: Client, before: Release | None, releases: Sequence[Release], rules: Rules
) -> dict[str, Crd]:
    """Reads those that a release has or a rule converts, and without `before` also the others of their groups."""
    names = {name for release in (before, *releases) if release for name in release.crds}
    groups = {name.partition(".")[2] for name in names}
    converted = {(split_api_version(rule.source.api_version)[0], rule.source.kind) for rule in rules.all}
    wanted = groups | {group for group, _ in converted}
    crds = await read_crds(client, lambda name: name.partition(".")[2] in wanted)
    crds = {
        name: crd
        for name, crd in crds.items()
        if name in names or (crd.group, crd.kind) in converted or (not before and crd.group in groups)
    }
    if not crds:
        cause = f"cluster {client.target.name} has no CRD of {join_names(sorted(wanted))}: nothing to upgrade"
        raise request.mistake(cause, "from")
    for name, crd in crds.items():
        if BRIDGE_ANNOTATION in crd.annotations:
            message = "This is the bridge of an unfinished run."
            fix = "Finish that run with the same `apply` command, or roll it back."
            raise UpgradeStoppedError(CLUSTER_DIFFERS.finding(message, fix=fix, crd=name))
        if before and name in before.crds and _outline(before.crds[name]) != _outline(crd):
            message = f"The cluster's CRD has other versions or fields than the one in {before.name}."
            fix = "Name the installed release, or cluster:."
            raise UpgradeStoppedError(CLUSTER_DIFFERS.finding(message, fix=fix, crd=name))
    return crds


def _outline(crd: Crd) -> object:
    return crd.storage_version, {name: outline(crd.schema(name)) for name in crd.served_versions}
