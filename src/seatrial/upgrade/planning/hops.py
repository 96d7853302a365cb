"""Works out how each CRD and its objects get from one release to the next, before any step is rehearsed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from seatrial.conversion.rules import ObjectType, Rules
from seatrial.kube.helm_releases import with_release_metadata
from seatrial.model.crd import Crd
from seatrial.model.diff import Diff, same
from seatrial.model.document import Json, split_api_version
from seatrial.model.findings import CheckCount, Finding
from seatrial.model.install_plan import InstallPlan
from seatrial.model.managed_fields import managed_entries, version_of
from seatrial.model.paths import FieldPath, format_path, without_indexes
from seatrial.model.progress import Progress
from seatrial.model.release import Release
from seatrial.model.rules.objects import LOSES_FIELD
from seatrial.model.rules.upgrade import BRIDGE_NEEDED, LEFT_BEHIND, WEBHOOK_NEEDED
from seatrial.model.settings import Settings
from seatrial.model.stopped import object_finding
from seatrial.model.text import join_names
from seatrial.rehearsal.results import total_checks
from seatrial.rehearsal.snapshot import ClusterSnapshot, ObjectSpool
from seatrial.rewrite.content import content_of, has_same_content, status_of
from seatrial.rewrite.crd_install import without_server_fields
from seatrial.rewrite.crds import old_stored_versions
from seatrial.sandbox.webhook_proxy import Webhook
from seatrial.upgrade.execution.crds import changes_nothing, has_same_spec
from seatrial.upgrade.formats.plan import ActiveCrd, CrdPlan, FurtherRelease, Hop
from seatrial.upgrade.objects.bridge import bridge_between
from seatrial.upgrade.objects.converter import Converter, SchemaFit
from seatrial.upgrade.planning.hop_check import RuleChain, blocks_plan, chain_for, check_hop
from seatrial.validation.sandbox_crd import without_descriptions

# The values that an exception gives up are listed by the NAMESPACE/NAME of their object.
_AcceptedLosses = dict[str, list[FieldPath]]


class HopPlanner:
    """Call `add` for each release in turn."""

    def __init__(
        self,
        state: ClusterSnapshot,
        rules: Rules,
        may_bridge: bool,
        settings: Settings | None,
        webhook: Webhook | None,
        progress: Progress,
    ) -> None:
        self._rules, self._may_bridge, self._settings = rules, may_bridge, settings
        self._webhook, self._progress = webhook, progress
        # The cluster has one state for each release, and the first is today's.
        self.states = [state]
        self.hops: list[Hop] = []
        # The plan embeds these definitions, by key.
        self.crds: dict[str, Json] = {}
        self.findings: list[Finding] = []
        self.unverified: list[str] = []
        self.checks: dict[str, CheckCount] = {}
        # This maps each CRD's name to the key of its latest definition.
        self._latest_keys: dict[str, str] = {}

    async def add(
        self, new: Release, operator: InstallPlan | None, further: list[FurtherRelease], is_last: bool
    ) -> bool:
        """Returns False if an error stands in the way. `new` also has the CRDs of the further releases."""
        state, hop = self.states[-1], Hop(release=new.name, routes=[], operator=operator, further=further or None)
        install_plans = hop.install_plans
        chains = {name: chain_for(crd, new.crds, self._rules, is_last) for name, crd in state.crds.items()}
        result = await check_hop(state, new, chains, self._rules, self._webhook, self._progress)
        self.checks = total_checks([self.checks, result.checks])
        self.findings += result.findings
        if blocks_plan(result.findings, self._settings):
            return False
        converted, losses = state.objects.for_next_release(), _accepted_losses(result.findings)
        known_findings = len(self.findings)
        routes = [
            self._plan_crd(crd, new.crds.get(name), chains[name], losses[name], install_plans, converted)
            for name, crd in state.crds.items()
        ]
        routes += [
            CrdPlan(crd=name, new=self._embed(crd, install_plans))
            for name, crd in new.crds.items()
            if name not in state.crds
        ]
        migrated = _to_migrate(state.crds, new, install_plans)
        routes = [one.model_copy(update={"migrates_first": True}) if one.crd in migrated else one for one in routes]
        self.hops.append(hop.model_copy(update={"routes": routes}))
        if self.findings[known_findings:]:
            return False
        crds = dict(new.crds)
        for route in routes:
            # Where no object is rewritten, the CRD keeps its storedVersions.
            if route.old and route.new and not (route.moves or route.migrates_first):
                crd = crds[route.crd]
                crds[route.crd] = replace(crd, data=crd.data | status_of(state.crds[route.crd].data))
        self.states.append(ClusterSnapshot(crds, converted, state.version))
        return True

    def unused_rules(self) -> list[Finding]:
        """Reports those that change the group or the kind, since objects are copied only where their CRD goes."""
        used = {position for hop in self.hops for route in hop.routes for position in route.rules}
        kinds = {(crd["spec"]["group"], crd["spec"]["names"]["kind"]) for crd in self.crds.values()}

        def kind_of(one: ObjectType) -> tuple[str, str]:
            return split_api_version(one.api_version)[0], one.kind

        message = "The upgrade does not use {}: objects are copied only from a CRD that the new release lacks."
        return [
            LEFT_BEHIND.finding(message.format(rule.label), location=rule.written_at, variant=rule.label)
            for position, rule in enumerate(self._rules.all)
            if position not in used and kind_of(rule.source) in kinds and kind_of(rule.source) != kind_of(rule.target)
        ]

    def _plan_crd(
        self,
        old: Crd,
        new: Crd | None,
        chain: RuleChain,
        losses: _AcceptedLosses,
        install_plans: Sequence[InstallPlan],
        converted: ObjectSpool,
    ) -> CrdPlan:
        """It also adds the CRD's objects to `converted`, as the next release has them."""
        objects = self.states[-1].objects
        if old.name not in self._latest_keys:
            self._latest_keys[old.name] = f"{old.name}@0"
            self.crds[f"{old.name}@0"] = without_server_fields(old)
        route = CrdPlan(crd=old.name, old=self._latest_keys[old.name], objects=objects.counts.get(old.name, 0))
        if not (goal := chain.copies_to or new):
            return route
        converter = Converter(old, goal, chain.rules, self._rules, losses, chain.by_webhook)
        summary = _summarize(converter, objects.of(old.name))
        self._convert_objects(converter, objects, converted)
        route = route.model_copy(
            update={
                "rules": [self._rules.all.index(rule) for rule in chain.rules],
                "dropped": {key: list(map(format_path, paths)) for key, paths in losses.items()},
                "reshaped": summary.reshaped,
                "fields": sorted(summary.fields),
                "moves": bool(chain.copies_to) or _needs_rewrite(converter),
                "by_webhook": chain.by_webhook,
                "copies_to": chain.copies_to and chain.copies_to.name,
            }
        )
        if new is None:
            return route
        is_unchanged = changes_nothing(old, as_installed(new, install_plans))
        changes: Json = {
            "new": route.old if is_unchanged else self._embed(new, install_plans),
            "migrates_first": _must_migrate_first(converter, summary),
        }
        active = _choose_active_crd(converter, summary, self._may_bridge)
        self.findings += summary.retyped
        if active:
            changes["active_crd"] = active
        elif not summary.retyped:
            self.findings.append(_bridge_needed(converter, summary))
        if active is ActiveCrd.BRIDGE:
            key = f"{old.name}@bridge-{len(self.hops) + 1}"
            self.crds[key] = bridge_between(converter, new.storage_version)
            changes |= {"bridge": key, "moves": True}
        return route.model_copy(update=changes)

    def _embed(self, crd: Crd, install_plans: Sequence[InstallPlan]) -> str:
        key = self._latest_keys[crd.name] = f"{crd.name}@{len(self.hops) + 1}"
        self.crds[key] = as_installed(crd, install_plans).data
        return key

    def _convert_objects(self, converter: Converter, before: ObjectSpool, after: ObjectSpool) -> None:
        source, goal = converter.old.crd.name, converter.new.crd.name
        if source in before.unknown:
            self.unverified.append(f"the objects of {source} in later releases, which only a webhook can tell")
        if source in before.unknown or (converter.by_webhook and before.counts.get(source)):
            after.unknown.add(goal)
            return
        for data in before.of(source):
            after.add(goal, converter.new.defaulted(converter.convert(data).data))


def as_installed(crd: Crd, plans: Sequence[InstallPlan]) -> Crd:
    """A chart may make up a CA each time it is rendered, so Helm is left to bring the caBundle."""
    if plan := next((one for one in plans if one.by == "helm" and crd.name in one.templated), None):
        data = without_server_fields(crd, keeps_ca_bundle=False)
        return replace(crd, data=with_release_metadata(data, plan.namespace, str(plan.release)))
    return replace(crd, data=without_server_fields(crd))


def _to_migrate(installed: Mapping[str, Crd], new: Release, install_plans: Sequence[InstallPlan]) -> set[str]:
    """A plan to a CRD that is installed already is its migration.

    An operator's release that changes other CRDs has another purpose, and rewrites no more objects than it must.
    """
    same = {name for name, crd in new.crds.items() if name in installed and has_same_spec(installed[name], crd)}
    if install_plans and same != new.crds.keys():
        return set()
    return {name for name in same if old_stored_versions(installed[name])}


def _accepted_losses(findings: Sequence[Finding]) -> defaultdict[str, _AcceptedLosses]:
    """Returns them by CRD. Each loss that did not block the plan has been accepted by an exception."""
    losses: defaultdict[str, _AcceptedLosses] = defaultdict(dict)
    for one in findings:
        if one.rule == LOSES_FIELD.name and one.object and one.crd and one.path:
            key = "/".join(filter(None, [one.object.namespace, one.object.name]))
            losses[one.crd][key] = sorted({*losses[one.crd].get(key, ()), one.path}, key=_path_order)
    return losses


def _path_order(path: FieldPath) -> list[str]:
    return [f"{step:09}" if isinstance(step, int) else str(step) for step in path]


@dataclass
class _ConversionSummary:
    """What converting all objects of one CRD comes to."""

    reshaped: int = 0
    fields: set[str] = field(default_factory=set)
    not_in_new: set[FieldPath] = field(default_factory=set)
    not_in_old: set[FieldPath] = field(default_factory=set)
    retyped: list[Finding] = field(default_factory=list)
    # The objects' managedFields name these versions.
    managed_versions: set[str] = field(default_factory=set)


def _summarize(converter: Converter, objects: Iterable[Json]) -> _ConversionSummary:
    summary, fit, crd = _ConversionSummary(), SchemaFit(converter), converter.old.crd
    message = "No one CRD can hold the value both before and after it is converted."
    for data in objects:
        converted = converter.convert(data).data
        summary.managed_versions.update(map(version_of, managed_entries(data)))
        summary.not_in_new.update(map(without_indexes, fit.not_in_new(data)))
        if converter.may_reshape and not has_same_content(converted, data):
            before, after = (content_of(one) | status_of(one) for one in (data, converted))
            if not same(before, after):
                summary.reshaped += 1
            summary.fields.update(format_path(without_indexes(path)) for path in Diff(before, after).paths)
            summary.not_in_old.update(map(without_indexes, fit.not_in_old(converted)))
            summary.retyped += (
                object_finding(WEBHOOK_NEEDED, crd, data, message, path) for path in fit.retyped(data, converted)
            )
    return summary


def _choose_active_crd(converter: Converter, summary: _ConversionSummary, may_bridge: bool) -> ActiveCrd | None:
    """Returns the CRD under which the objects can be converted with no loss, or None if there is none."""
    keeps_storage = _can_read_stored(converter)
    if keeps_storage and not summary.not_in_new:
        return ActiveCrd.NEW
    if may_bridge and not converter.by_webhook:
        return ActiveCrd.BRIDGE
    if keeps_storage and not summary.not_in_old:
        return ActiveCrd.OLD
    return None


def _bridge_needed(converter: Converter, summary: _ConversionSummary) -> Finding:
    old = converter.old.crd
    if _can_read_stored(converter):
        before, after = (
            join_names(sorted(map(format_path, paths)), most=3) for paths in (summary.not_in_new, summary.not_in_old)
        )
        message = f"The new CRD cannot hold {before} until it is converted, and the old one cannot hold {after}."
    else:
        message = f"Objects are stored at {old.storage_version}, which the new CRD does not serve."
    return BRIDGE_NEEDED.finding(message, crd=old.name)


def _can_read_stored(converter: Converter) -> bool:
    """Whether the new CRD shows all that is stored at the old storage version."""
    new, version = converter.new.crd, converter.old.crd.storage_version
    if version not in new.versions or version in new.served_versions:
        return version in new.versions
    hidden, shown = (without_descriptions(new.schema(name)) for name in (version, new.storage_version))
    return hidden == shown and not new.has_webhook


def _needs_rewrite(converter: Converter) -> bool:
    return converter.may_reshape or converter.old.crd.storage_version != converter.new.crd.storage_version


def _must_migrate_first(converter: Converter, summary: _ConversionSummary) -> bool:
    """Whether the objects must first leave versions older than the stored one, while the old CRD is in force."""
    old, new = converter.old.crd, converter.new.crd
    stored = set(old_stored_versions(old))
    leaving = (stored | summary.managed_versions) - {old.storage_version} - set(new.served_versions)
    return bool(leaving & old.versions.keys() or (stored and _needs_rewrite(converter)))
