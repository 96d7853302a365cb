"""Reads all that a plan is made from: the cluster, the releases and the rules."""

from dataclasses import dataclass, replace
from pathlib import Path

from seatrial.conversion.rules import Rules, parse_rules
from seatrial.conversion.shapes import outline
from seatrial.kube.asking import server_version
from seatrial.kube.client import Client
from seatrial.model.crd import Crd
from seatrial.model.document import split_api_version
from seatrial.model.findings import Finding
from seatrial.model.progress import Progress
from seatrial.model.reading import read_file
from seatrial.model.release import Release
from seatrial.model.rules.upgrade import CLUSTER_DIFFERS
from seatrial.model.text import listing
from seatrial.sources.cluster import read_crds
from seatrial.sources.spec import Form, SourceOptions
from seatrial.upgrade.formats.plan import ClusterIdentity, Delivery, RulesText
from seatrial.upgrade.formats.request import Request
from seatrial.upgrade.halting import HaltError
from seatrial.upgrade.objects import bridge
from seatrial.upgrade.operators.resources import Resources
from seatrial.upgrade.planning.delivering import choose_means, delivery_of, usual_namespace
from seatrial.upgrade.planning.helm_release import Installed, dropped_values, find_installed
from seatrial.upgrade.planning.shipments import Shipment, read_shipment
from seatrial.upgrade.planning.stock import Stock


@dataclass(frozen=True)
class Inputs:
    cluster: ClusterIdentity
    live: Release
    stock: Stock
    conversion: RulesText | None
    rules: Rules
    # The installed release, as far as `from` names a source for it, and as far as Helm knows it.
    before: Shipment | None
    installed: Installed | None
    # One of each for every hop.
    shipments: list[Shipment]
    deliveries: list[Delivery | None]
    findings: list[Finding]


async def identify(client: Client) -> ClusterIdentity:
    uid = (await client.get("/api/v1/namespaces/kube-system"))["metadata"]["uid"]
    return ClusterIdentity(uid=uid, context=client.connection.name, kubernetes=await server_version(client))


async def gather(request: Request, client: Client, scratch: Path, progress: Progress) -> Inputs:
    spec, base, resources = request.spec, request.path.parent, Resources(client)
    conversion = RulesText(file=spec.conversion, text=read_file(base / spec.conversion)) if spec.conversion else None
    rules = parse_rules(conversion.text, str(base / conversion.file)) if conversion else Rules([])
    cluster = await identify(client)
    progress.stage("Reading the releases")
    options = SourceOptions(kube_version=cluster.kubernetes, api_versions=await _api_versions(client))
    first, *sources = request.sources
    shipments = [read_shipment(one, options, scratch / f"release-{n}", base) for n, one in enumerate(sources, 1)]
    before = None if first.form is Form.CLUSTER else read_shipment(first, options, scratch / "release-0", base)
    live = await _installed_crds(request, client, cluster, [*filter(None, [before]), *shipments], rules, before)

    chart = shipments[0].chart_name
    installed = await find_installed(resources, request, live, chart) if chart else None
    namespace = installed.namespace if installed else spec.operator.namespace
    namespace = namespace or usual_namespace(shipments[0].manifests) or client.connection.namespace
    release = installed.release if installed else spec.operator.release or chart
    if release:
        options = replace(options, release=(namespace, release))
        shipments, before = [one.rendered(options) for one in shipments], before and before.rendered(options)
    deliveries: list[Delivery | None] = []
    earlier = installed.manifests if installed else before.manifests if before else []
    for shipment in shipments:
        by = await choose_means(resources, request, shipment, installed, namespace)
        deliveries.append(by and await delivery_of(resources, request, by, earlier, shipment, (namespace, release)))
        earlier = shipment.manifests
    findings = []
    if installed and deliveries[0] and deliveries[0].by == "helm":
        deliveries[0] = deliveries[0].model_copy(update={"installed": installed.fingerprint})
        findings = dropped_values(installed, shipments[-1].materials)

    progress.stage("Reading the objects")
    stock = Stock(scratch / "stock-0")
    for crd in live.crds.values():
        await stock.read(client, crd, progress)
    return Inputs(cluster, live, stock, conversion, rules, before, installed, shipments, deliveries, findings)


async def _api_versions(client: Client) -> tuple[str, ...]:
    """A chart asks for them, and `helm upgrade` will answer from the cluster."""
    return tuple(one["groupVersion"] for group in (await client.get("/apis"))["groups"] for one in group["versions"])


async def _installed_crds(
    request: Request,
    client: Client,
    cluster: ClusterIdentity,
    shipments: list[Shipment],
    rules: Rules,
    before: Shipment | None,
) -> Release:
    """Those that a release has or a rule converts. Without a source for `from`, also the others of their groups."""
    names = {name for one in shipments for name in one.release.crds}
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
        raise request.mistake(
            f"cluster {cluster.context} has no CRD of {listing(sorted(wanted))}: nothing to upgrade", "from"
        )
    for name, crd in crds.items():
        if bridge.ANNOTATION in crd.annotations:
            fix = "Finish that run with the same `apply` command, or roll it back."
            raise HaltError(CLUSTER_DIFFERS.finding("This is the bridge of an unfinished run.", fix=fix, crd=name))
        if before and name in before.release.crds and _outline(before.release.crds[name]) != _outline(crd):
            message = f"The cluster's CRD has other versions or fields than the one in {before.name}."
            raise HaltError(CLUSTER_DIFFERS.finding(message, fix="Name the installed release, or cluster:.", crd=name))
    return Release(f"cluster:{cluster.context}", crds, cluster_version=cluster.kubernetes)


def _outline(crd: Crd) -> object:
    return crd.storage_version, {name: outline(crd.schema(name)) for name in crd.served_versions}
