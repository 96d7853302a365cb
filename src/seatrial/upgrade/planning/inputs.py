"""Reads all that a plan is made from: the cluster, the releases and the conversion rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from seatrial.conversion.rules import Rules, parse_rules
from seatrial.installers.pinned_inputs import PinnedInputs, copy_chart, of_operator, pins_of, with_installed_values
from seatrial.kube.client import Client
from seatrial.kube.discovery import server_version
from seatrial.kube.helm_releases import hook_events, revisions
from seatrial.kube.objects import ObjectClient
from seatrial.model.crd import Crd
from seatrial.model.document import Document, Location, Origin, split_api_version
from seatrial.model.findings import Finding
from seatrial.model.install_plan import InstallPlan
from seatrial.model.paths import value_at
from seatrial.model.progress import Progress
from seatrial.model.reading import read_file
from seatrial.model.release import ChartInstall, Release, SourceSummary
from seatrial.model.rules.upgrade import CLUSTER_DIFFERS, HELM_VALUES_KEPT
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
from seatrial.upgrade.formats.plan import ClusterIdentity, FurtherRelease, RulesText
from seatrial.upgrade.formats.upgrade_file import OperatorSpec, UpgradeFile
from seatrial.upgrade.planning.helm_release import (
    InstalledRelease,
    check_values,
    crds_of_other_releases,
    find_installed,
    require_same_purpose,
    values_not_given,
)
from seatrial.upgrade.planning.install_plans import InstallPlanner, usual_namespace
from seatrial.upgrade.planning.release_order import ReleaseOrder, find_release_order
from seatrial.upgrade.planning.release_run import ReleaseRehearser


@dataclass(frozen=True)
class FurtherInput:
    """One release of the Upgrade file's `with`."""

    installed: InstalledRelease
    release: Release
    options: SourceOptions
    findings: list[Finding]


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
    # These two are of the only hop, and in the same order.
    further: list[FurtherInput]
    further_plans: list[FurtherRelease]


async def read_inputs(
    request: UpgradeFile,
    client: Client,
    scratch: Path,
    progress: Progress,
    mirrors: Mapping[str, str],
    rehearse: ReleaseRehearser,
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
        pairs = zip(sources, copies, strict=True)
        return own, [read_release(source, copy, own, base, needs_crds=not spec.further) for source, copy in pairs]

    options, releases = render(given_namespace or client.target.namespace)
    namespace = given_namespace or usual_namespace(releases[0].manifests) or client.target.namespace
    if options.release and options.release[0] != namespace:
        options, releases = render(namespace)
    before = None if first.form is SourceForm.CLUSTER else releases.pop()
    further = [await _read_further(request, index, client, scratch, options) for index in range(len(spec.further))]
    _require_distinct(request, installed, releases[0], further)
    crds = await _installed_crds(request, client, before, [*releases, *(one.release for one in further)], rules)
    for release in releases:
        if installed and release.chart:
            require_same_purpose(request, installed, release)
            findings += crds_of_other_releases(installed, crds, release)

    resources, coming = ObjectClient(client), with_further_crds(releases[0], further).crds.values()
    planners = [InstallPlanner(resources, request, before, installed, options, namespace, coming)]
    by_helm = OperatorSpec(by="helm", timeout=spec.operator.timeout)
    for one in further:
        own = replace(request, spec=spec.model_copy(update={"operator": by_helm}))
        planners.append(
            InstallPlanner(resources, own, None, one.installed, one.options, one.installed.namespace, coming)
        )
        findings += [*one.findings, *crds_of_other_releases(one.installed, crds, one.release)]
    # Only the first hop starts from the cluster as it is, so only that is run in the sandbox.
    firsts = [releases[0], *(one.release for one in further)]
    to_run = [await planner.for_sandbox(release) for planner, release in zip(planners, firsts, strict=True)]
    proven = await find_release_order(client.target, cluster.kubernetes, crds, to_run, progress, rehearse)
    for index, (planner, release) in enumerate(zip(planners, firsts, strict=True)):
        await planner.add(release, proven.contents.get(index))
    for release in releases[1:]:
        await planners[0].add(release)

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
        install_plans=planners[0].plans,
        options=options,
        findings=[*findings, *proven.findings, *(one for planner in planners for one in planner.findings)],
        unverified=list(_unverified(to_run, proven)),
        further=further,
        further_plans=_further_plans(request, further, [one.plans[0] for one in planners], proven.order),
    )


async def _read_further(
    request: UpgradeFile, index: int, client: Client, scratch: Path, options: SourceOptions
) -> FurtherInput:
    written, source, base = request.spec.further[index], request.further_sources[index], request.path.parent
    deployed = [one for one in await revisions(client, written.namespace, written.release) if one.status == "deployed"]
    if len({one.namespace for one in deployed}) != 1:
        cause = "is in several namespaces; set namespace" if deployed else "is not deployed; install it first"
        raise request.mistake(f"the Helm release {written.release} {cause}", "with", index, "release")
    installed = InstalledRelease(deployed[-1].namespace, written.release, await deployed[-1].read(client))
    if installed.namespace != installed.storage_namespace:
        cause = f"the Helm release {installed} has its objects in {installed.namespace}, so only Flux can upgrade it"
        raise request.mistake(cause, "with", index, "release")
    copy = copy_chart(source.through(options.mirrors), scratch / f"further-{index}", base)
    assert copy.chart
    kept = join_names(values_not_given(installed.record, copy), most=10)
    findings = [
        HELM_VALUES_KEPT.finding(f"The upgrade keeps these values of {installed}: {kept}.", variant=str(installed))
    ]
    copy = replace(copy, chart=with_installed_values(copy.chart, installed.record))
    options = replace(options, release=(installed.namespace, installed.release))
    return FurtherInput(installed, read_release(source, copy, options, base), options, findings if kept else [])


def _require_distinct(
    request: UpgradeFile, installed: InstalledRelease | None, release: Release, further: Sequence[FurtherInput]
) -> None:
    names, templated = {str(installed)}, set(release.templated_crds)
    for index, one in enumerate(further):
        if str(one.installed) in names:
            raise request.mistake(f"the Helm release {one.installed} is named twice", "with", index, "release")
        if shared := templated.intersection(one.release.templated_crds):
            cause = f"two releases have {join_names(sorted(shared))} in their templates; turn the CRDs off in one"
            raise request.mistake(cause, "with", index)
        names.add(str(one.installed))
        templated.update(one.release.templated_crds)


def with_further_crds(release: Release, further: Sequence[FurtherInput]) -> Release:
    """Where two releases have a CRD, the one in a chart's templates counts, since Helm will write that."""
    crds = dict(release.crds)
    for other in (one.release for one in further):
        crds = other.crds | crds | {name: other.crds[name] for name in other.templated_crds}
    return replace(release, crds=crds) if further else release


def _unverified(releases: Sequence[Release], proven: ReleaseOrder) -> Iterator[str]:
    for index, release in enumerate(releases):
        if isinstance(release.install, ChartInstall) and not proven.contents[index]:
            upgrade = f"the upgrade to {release.name}" if index else "the upgrade"
            yield f"whether Helm takes {upgrade}, and what it deletes, since it refuses it today"
    if len(releases) > 1 and not releases[0].install:
        yield "the operator's place among the releases, since the sandbox cannot install it"


def _further_plans(
    request: UpgradeFile, further: Sequence[FurtherInput], plans: Sequence[InstallPlan | None], order: Sequence[int]
) -> list[FurtherRelease]:
    """`plans` and `order` count the operator's release first."""
    operator, *others = plans
    has_workloads = any(one and one.workloads for one in others)
    if further and not (operator and (operator.workloads or not has_workloads)):
        cause = "only the workloads of this release are stopped; name the operator's here, and the others in with"
        raise request.mistake(cause, "to")
    return [
        FurtherRelease(
            release=one.release.name,
            from_version=value_at(one.installed.record, ("chart", "metadata", "version")),
            version=one.release.chart_version,
            position=order.index(number) - order.index(0),
            install=plan,
        )
        for number, (one, plan) in enumerate(zip(further, others, strict=True), 1)
        if plan
    ]


async def identify_cluster(client: Client) -> ClusterIdentity:
    uid = (await client.get("/api/v1/namespaces/kube-system"))["metadata"]["uid"]
    return ClusterIdentity(uid=uid, context=client.target.name, kubernetes=await server_version(client))


async def _api_versions(client: Client) -> tuple[str, ...]:
    """A chart asks for them, and `helm upgrade` will answer from the cluster."""
    return tuple(one["groupVersion"] for group in (await client.get("/apis"))["groups"] for one in group["versions"])


def read_release(
    source: ManifestSource, copy: PinnedInputs, options: SourceOptions, base: Path, needs_crds: bool = False
) -> Release:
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
        release_of_documents(source, documents, options, summary, needs_crds),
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
    if not names:
        raise request.mistake("none of the releases has a CRD; a chart may need a value for them", "with")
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
