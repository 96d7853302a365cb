"""One rehearsal of a repository's change: the upgrades that share a sandbox, with the objects of their clusters."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Hashable, Sequence
from dataclasses import replace

import orjson

from seatrial.gitops.change import RepositoryChange
from seatrial.gitops.comparison import NodePair
from seatrial.gitops.deployable import variables_remedy
from seatrial.gitops.objects import DeployedObject
from seatrial.gitops.upgrades import Upgrade
from seatrial.model.crd import Crd, CrdDelivery
from seatrial.model.document import Document, Location, ObjectRef, canonical, group_and_kind
from seatrial.model.findings import Finding, Severity
from seatrial.model.paths import value_at
from seatrial.model.release import CrdPolicy, SourceSummary
from seatrial.model.rules import releases
from seatrial.model.rules.crds import HELM_SKIPS_CRD
from seatrial.model.source import ManifestSource, SourceOptions
from seatrial.rehearsal.results import CheckResult
from seatrial.rehearsal.scenario import ClusterState, Scenario
from seatrial.sources.objects import ObjectRole, SourceObject
from seatrial.validation.findings import SCHEMA_CHANGES

_FLUX_MAY_SKIP = (
    "It changes, and lies in the chart's crds/ folder. Flux keeps the old one, unless it applies this release on the "
    "server."
)
_FLUX_FIX = (
    "Set spec.upgrade.crds: CreateReplace in the HelmRelease. If the CRDs come from somewhere else, upgrade them there "
    "first, and set crds: Skip under both install and upgrade."
)
_LIVE_FIX = "Check this release against its cluster: seatrial check cluster: helm:CHART@VERSION --values FILE"


class Batch:
    def __init__(
        self,
        change: RepositoryChange,
        upgrades: list[Upgrade],
        resources: Sequence[ManifestSource],
        only_edited: bool = False,
    ) -> None:
        self._change, self._upgrades, self._resources, self._only_edited = change, upgrades, resources, only_edited
        self._clusters = {name: change.clusters[name] for name in upgrades[0].clusters}
        self._pairs = {pair.name: pair for upgrade in upgrades for pair in upgrade.pairs}
        self._contents = {name: pair.content for name, pair in self._pairs.items()}
        self._run = {pair.new for one in upgrades if one.change and one.change.is_run for pair in one.sources}
        self._objects, self._object_clusters = self._distinct_objects()
        # These are the groups and kinds that the sandbox had a CRD for.
        self.types_seen: set[tuple[str, str]] = set()
        # The upgrade of each of these could not be run in full.
        self.incomplete: list[NodePair] = []

    def scenario(self, reading: SourceOptions) -> Scenario:
        installed = {name: _as_installed(pair.old) for name, pair in self._pairs.items() if pair.old}
        state = ClusterState.from_sources(installed, self._resources, reading)
        if not self._resources:
            clusters = self._clusters.values()
            parts = {
                (one.location, one.what): one for cluster in clusters for one in cluster.objects.summary.unrendered
            }
            summary = SourceSummary()
            if not self._only_edited and any(pair.is_change for pair in self._pairs.values()):
                summary = SourceSummary(next(iter(clusters)).objects.summary.skipped.copy(), list(parts.values()))
            state = replace(state, summary=summary, objects=self if self._may_have_objects(summary) else None)
        served = set.intersection(*(cluster.served for cluster in self._clusters.values()))
        nodes = (node for node in self._run if node)
        own = {crd.group for node in nodes for crd in node.crds.values()} | {
            name.partition(".")[2] for name in installed
        }
        asked = sorted(one for one in served if one.partition("/")[0] not in own and self._is_asked(one))
        existing = [document for upgrade in self._upgrades for document in upgrade.existing]
        state = replace(state, existing=existing, api_versions=[*reading.api_versions, *asked])
        return Scenario(state, [upgrade.change for upgrade in self._upgrades if upgrade.change])

    async def stream(self, scenario: Scenario) -> AsyncGenerator[SourceObject, None]:
        crds = {(crd.group, crd.kind): crd for side in (scenario.after, scenario.before) for crd in side.crds.values()}
        self.types_seen |= crds.keys()
        # Before the upgrades, the sandbox must not have what they are about to create.
        upcoming = set() if scenario.changes else self._run
        shipped = {name for node in self._run if node for name in node.crds}
        for one in self._objects:
            crd = crds.get(group_and_kind(one.document.data))
            if crd is None or (one.node in upcoming and one.node.deployable.has_chart):
                continue
            pair, own = self._pairs.get(crd.name), one.edited_under
            is_only_for_edits = self._only_edited or (pair and not pair.is_change and crd.name not in shipped)
            if own and own.content == self._contents.get(crd.name):
                yield SourceObject(one.document, crd, ObjectRole.EDITED)
            elif not is_only_for_edits and not (own and not own.is_change):
                yield SourceObject(one.document, crd, ObjectRole.MANIFEST)

    def is_users(self, finding: Finding) -> bool:
        """Says whether it is about an object that --resources names."""
        is_ours = finding.rule.startswith("release-") or finding.rule == releases.WEBHOOK_UNREACHABLE.name
        return bool(self._resources and finding.object and not is_ours)

    def settled(self, result: CheckResult) -> CheckResult:
        """Gives each finding its clusters and its place in the repository."""
        findings, checks = result.findings, result.checks
        if self._only_edited:
            # The hits of a schema change are counted among all the objects.
            findings = [one for one in findings if one.object or not one.crd]
            checks = {check: count for check, count in checks.items() if check != SCHEMA_CHANGES}
        # An object that its CRD refuses fails the upgrade too, which is the same cause.
        refused = {_name(one.object) for one in findings if one.object and one.crd and one.severity is Severity.ERROR}
        settled = [
            self._settled(one)
            for one in findings
            if not (one.rule == releases.UPGRADE_FAILS.name and one.object and _name(one.object) in refused)
            and not (one.rule == HELM_SKIPS_CRD.name and one.crd not in self._pairs)
        ]
        return replace(result, findings=settled, checks=checks)

    def _settled(self, finding: Finding) -> Finding:
        upgrade, document = self._subject(finding)
        rendered_by = str(finding.extra.get("renderedBy", ""))
        clusters = self._object_clusters.get((finding.object, finding.location and finding.location.file, rendered_by))
        finding = replace(finding, clusters=self._change.named(clusters or self._clusters))
        if not self.is_users(finding) and not (finding.location and finding.location.file in self._change.paths):
            finding = replace(finding, location=self._place(finding, upgrade, document))
        if upgrade is None or not upgrade.sources:
            return finding
        node = upgrade.sources[0].node
        if finding.rule == HELM_SKIPS_CRD.name and node.deployable.policy.tool == "Flux":
            is_create = node.deployable.policy.crds[1] is CrdPolicy.CREATE
            return replace(finding, message=_FLUX_MAY_SKIP if is_create else finding.message, fix=_FLUX_FIX)
        missing = next((one.remedy for one in node.deployable.missing_values), "")
        remedy = variables_remedy(node.unknown_variables) if node.unknown_variables else missing
        if finding.rule == releases.UPGRADE_FAILS.name and remedy:
            value = value_at(document.data, finding.path) if document and finding.path else None
            if not finding.object or b"${" in orjson.dumps(value):
                rule = releases.UNVERIFIED
                finding = replace(finding, rule=rule.name, severity=rule.severity, unverified=True)
        if finding.rule == releases.UNVERIFIED.name:
            self.incomplete += upgrade.sources
            if remedy or finding.fix == releases.UNVERIFIED.advice:
                return replace(finding, fix=remedy or _LIVE_FIX)
        return finding

    def _subject(self, finding: Finding) -> tuple[Upgrade | None, Document | None]:
        """Returns the upgrade that a finding is about, and the object as the repository renders it."""
        for upgrade in self._upgrades if finding.object else ():
            for node in (node for pair in upgrade.sources[:1] for node in reversed(pair.nodes)):
                for document in node.documents:
                    if finding.object and _name(ObjectRef.of(document.data)) == _name(finding.object):
                        return upgrade, document
        own = (
            upgrade
            for upgrade in self._upgrades
            if (finding.location and upgrade.where == finding.location)
            or any(finding.crd in node.crds for pair in upgrade.sources[:1] for node in pair.nodes)
        )
        return next(own, None), None

    def _place(self, finding: Finding, upgrade: Upgrade | None, document: Document | None) -> Location | None:
        """Helm knows only the copy of a chart that it was given."""
        pair = self._pairs.get(finding.crd or "")
        crd = pair and (pair.new or pair.old)
        origin = document.origin if document else crd.origin if crd else None
        if origin and origin.text:
            return origin.locate(finding.path if document else ())
        return upgrade.where if upgrade else next((one.where for one in self._upgrades if finding.location), None)

    def _is_asked(self, api_type: str) -> bool:
        charts = (node.rendering.chart for node in self._run if node and node.rendering.chart)
        return any(chart and (chart.asks_any_type or api_type in chart.asked_types) for chart in charts)

    def _may_have_objects(self, summary: SourceSummary) -> bool:
        """With no sign of an object of these CRDs, they are kept somewhere else, and a schema error stands."""
        pairs = [pair for pair in self._pairs.values() if pair.is_change and pair.can_affect_objects]
        groups = {pair.name.partition(".")[2] for pair in pairs}
        kinds = {pair.old.kind for pair in pairs if pair.old}
        is_seen = any(group_and_kind(one.document.data)[0] in groups or one.edited_under for one in self._objects)
        return not pairs or is_seen or any(part.is_any_kind or part.kinds & kinds for part in summary.unrendered)

    def _distinct_objects(self) -> tuple[list[DeployedObject], dict[Hashable, set[str]]]:
        """Returns each object once, and its clusters by what a finding says of it."""
        variants: dict[Hashable, dict[Hashable, tuple[DeployedObject, set[str]]]] = defaultdict(dict)
        for name, cluster in self._clusters.items():
            for one in cluster.objects.deployed:
                document = one.document
                alike = variants[ObjectRef.of(document.data), document.origin.start]
                alike.setdefault((canonical(document.data), bool(one.edited_under)), (one, set()))[1].add(name)
        objects: list[DeployedObject] = []
        clusters: dict[Hashable, set[str]] = defaultdict(set)
        for alike in variants.values():
            for one, names in alike.values():
                origin = one.document.origin
                # One file can give each cluster another object.
                if len(alike) > 1 and self._change.has_several_clusters:
                    origin = replace(origin, rendered_by=f"{one.node.name} in {', '.join(sorted(names))}")
                objects.append(replace(one, document=Document(one.document.data, origin)))
                clusters[ObjectRef.of(one.document.data), origin.start.file, origin.rendered_by] |= names
        return objects, clusters


def _name(ref: ObjectRef) -> tuple[str, str | None]:
    """A chart may leave out the namespace that the sandbox fills in."""
    return ref.kind, ref.name


def _as_installed(crd: Crd) -> Crd:
    """Flux takes over a CRD that its release does not own yet, which plain Helm refuses to do."""
    return replace(crd, delivery=CrdDelivery.UNKNOWN) if crd.delivery is CrdDelivery.CRDS_FOLDER else crd
