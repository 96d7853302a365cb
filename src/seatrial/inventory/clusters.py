"""Takes the inventory of each cluster, a few at a time, and says where they differ."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from seatrial.inventory.crds import CrdReader, CrdShape
from seatrial.inventory.installers import read_installers
from seatrial.inventory.operators import Operator, find_installations
from seatrial.inventory.risks import Risks
from seatrial.inventory.scan import Scan, command_line
from seatrial.kube.client import Client, Retries
from seatrial.kube.concurrency import for_each
from seatrial.kube.discovery import server_version
from seatrial.kube.kubeconfig import context_names, resolve_target
from seatrial.kube.owners import OwnerIndex
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import CheckCount, Coverage, Finding, Report, Rule, Severity
from seatrial.model.progress import Progress
from seatrial.model.rules import inventory, storage
from seatrial.model.text import join_names, pluralize

CLUSTERS_AT_ONCE = 4
# A dead webhook or cluster is a result here, and must not hold up the rest.
_RETRIES = Retries(attempts=3)
# Within one severity, what is broken comes before what can lose data, and that before what only blocks an upgrade.
_ORDER = [
    rule.name
    for rule in (
        storage.STORED_AT_REMOVED,
        inventory.WEBHOOK_DEAD,
        inventory.RELEASE_FAILED,
        inventory.UNINSTALL_DELETES_CRDS,
        storage.OLD_VERSION_STORED,
        inventory.CRDS_NOT_UPGRADED,
        inventory.DEPRECATED_IN_USE,
        inventory.SCHEMAS_DIFFER,
        inventory.VERSIONS_DIFFER,
        inventory.UNVERIFIED,
    )
]


@dataclass
class Cluster:
    name: str
    kubernetes: str = ""
    # All its CRDs were listed.
    is_listed: bool = False
    operators: list[Operator] = field(default_factory=list)
    # It has every CRD's name. The number is None if the objects could not be counted.
    objects: dict[str, int | None] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    checks: dict[str, CheckCount] = field(default_factory=dict)


async def take_inventory(options: ClusterOptions, contexts: Sequence[str], progress: Progress) -> list[Cluster]:
    """With no `contexts` it reads the current one. A name that the kubeconfig lacks is an error."""
    known = context_names(options)
    if unknown := [name for name in contexts if name not in known]:
        raise SeatrialError(f"the kubeconfig has no context named {unknown[0]!r} (it has: {join_names(known, 10)})")
    clusters = [Cluster(name) for name in dict.fromkeys(contexts or [resolve_target(options).name])]
    shared: dict[Operator, Operator] = {}
    shapes: dict[CrdShape, CrdShape] = {}

    async def read(cluster: Cluster) -> None:
        # In a pod there is no context to name.
        scan = Scan(cluster.name, replace(options, context=cluster.name if cluster.name in known else None))
        with scan.reading("clusters", "the cluster", "nothing is known of it"):
            async with Client(resolve_target(scan.options), _RETRIES) as scan.client:
                cluster.kubernetes = await server_version(scan.client)
                await _read_cluster(scan, cluster)
        rows = [replace(row, crds=tuple(shapes.setdefault(crd, crd) for crd in row.crds)) for row in cluster.operators]
        cluster.operators = [shared.setdefault(row, row) for row in rows]
        cluster.findings += scan.ledger.findings()
        cluster.checks = scan.ledger.counts()
        progress.advance()

    progress.stage("Reading clusters", len(clusters), "clusters")
    await for_each(clusters, read, CLUSTERS_AT_ONCE)
    return clusters


async def _read_cluster(scan: Scan, cluster: Cluster) -> None:
    owners = OwnerIndex({})
    with scan.reading("installers", "the objects of Flux and Argo CD", "a failed sync or a skipped CRD would not show"):
        owners = await OwnerIndex.read(scan.client)
        if owners.unread:
            raise SeatrialError(f"no list of {join_names(owners.unread)}")
    reader = CrdReader(scan, owners)
    with scan.reading("crds", "the list of CRDs", "operators are missing"):
        await reader.read()
        cluster.is_listed = True
    if not reader.found:
        return
    cluster.objects = {sys.intern(crd.name): crd.objects for crd in reader.found}
    installers = await read_installers(scan, reader.found, owners)
    for installation in find_installations(reader.found, installers):
        row = installation.row()
        cluster.operators.append(row)
        cluster.findings += Risks(scan, installers, installation, row.name).findings()
    cluster.operators.sort(key=lambda row: (row.name, row.owner))


def report_of(clusters: Sequence[Cluster], options: ClusterOptions) -> Report:
    findings = [finding for cluster in clusters for finding in cluster.findings]
    findings += _differences(clusters, options)
    findings.sort(key=lambda one: (one.severity.rank, _ORDER.index(one.rule), -one.extra.get("objects", 0)))
    judged = {
        "clusters": sum(cluster.is_listed for cluster in clusters),
        "operators": sum(len(cluster.operators) for cluster in clusters),
        "crds": sum(len(cluster.objects) for cluster in clusters),
        "objects": sum(number or 0 for cluster in clusters for number in cluster.objects.values()),
    }
    checked: Counter[str] = Counter()
    unverified: Counter[str] = Counter()
    for cluster in clusters:
        checked.update({check: count.checked for check, count in cluster.checks.items()})
        unverified.update({check: count.unverified for check, count in cluster.checks.items()})
    checks = {check: CheckCount(number, unverified[check]) for check, number in checked.items()}
    not_checked = list(dict.fromkeys(str(one.extra["what"]) for one in findings if one.unverified))
    where = f"cluster {clusters[0].name}" if len(clusters) == 1 else pluralize(len(clusters), "cluster")
    return Report(findings, Coverage(judged, not_checked=not_checked, checks=checks), title=f"Operators in {where}")


def _differences(clusters: Sequence[Cluster], options: ClusterOptions) -> Iterator[Finding]:
    """An operator's name depends on its installer, so it is recognized in another cluster by its CRDs."""
    first_with: dict[str, Operator] = {}
    everywhere: dict[Operator, list[tuple[Cluster, Operator]]] = defaultdict(list)
    for cluster in clusters:
        for row in cluster.operators:
            first = next((first_with[crd.name] for crd in row.crds if crd.name in first_with), row)
            for crd in row.crds:
                first_with.setdefault(crd.name, first)
            everywhere[first].append((cluster, row))
    for first, found in everywhere.items():
        comparison = _Comparison(first.name, found, replace(options, context=None))
        yield from comparison.versions()
        yield from comparison.schemas()


@dataclass(frozen=True)
class _Comparison:
    operator: str
    found: list[tuple[Cluster, Operator]]
    options: ClusterOptions

    def versions(self) -> Iterator[Finding]:
        versions = {cluster.name: row.version.removeprefix("v") for cluster, row in self.found if row.version}
        if len(set(versions.values())) < 2:
            versions = {cluster.name: row.chart for cluster, row in self.found if row.chart}
        holders: dict[str, list[str]] = defaultdict(list)
        for name, version in sorted(versions.items(), key=lambda pair: list(map(int, re.findall(r"\d+", pair[1])))):
            holders[version].append(name)
        if len(holders) > 1:
            message = "; ".join(f"{version} in {join_names(names)}" for version, names in holders.items())
            yield self._finding(inventory.VERSIONS_DIFFER, f"It runs {message}.", list(holders.values()), None, [])

    def schemas(self) -> Iterator[Finding]:
        names = sorted({crd.name for _, row in self.found for crd in row.crds})
        holders: dict[tuple[str | None, ...], list[str]] = defaultdict(list)
        by_version: dict[str, set[tuple[str | None, ...]]] = defaultdict(set)
        for cluster, row in {cluster.name: (cluster, row) for cluster, row in self.found if cluster.is_listed}.values():
            digests = {crd.name: crd.digest for one in cluster.operators for crd in one.crds}
            variant = tuple(map(digests.get, names))
            holders[variant].append(cluster.name)
            by_version[row.version.removeprefix("v")].add(variant)
        if len(holders) < 2:
            return
        differing = [name for name, *digests in zip(names, *holders, strict=True) if len(set(digests)) > 1]
        has_drifted = any(version and len(variants) > 1 for version, variants in by_version.items())
        groups = " | ".join(map(join_names, holders.values()))
        message = f"These clusters differ in {join_names(differing, 3)}: {groups}."
        if has_drifted:
            message += " Some differ although they run the same version."
        severity = None if has_drifted else Severity.INFO
        yield self._finding(inventory.SCHEMAS_DIFFER, message, list(holders.values()), severity, differing)

    def _finding(
        self, rule: Rule, message: str, holders: list[list[str]], severity: Severity | None, crds: list[str]
    ) -> Finding:
        groups = sorted({crd.group for _, row in self.found for crd in row.crds})
        sources = f"cluster:{holders[0][0]}", f"cluster:{holders[-1][0]}"
        command = command_line(self.options, "seatrial", "diff", *sources, *(f"--group={group}" for group in groups))
        return rule.finding(
            message,
            severity=severity,
            variant=f"{self.operator} {groups[0]}",
            clusters=tuple(name for names in holders for name in names),
            extra={"operator": self.operator, "crds": crds, "alike": holders, "command": command},
        )
