"""Rehearses one hop's CRDs against the objects, and leaves out what the plan's own steps take care of.

It also picks the conversion rules of the hop, and says which findings the user's settings may lower.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from seatrial.conversion.errors import ConversionError
from seatrial.conversion.rules import ConversionRule, ObjectType, Rules
from seatrial.model.crd import Crd
from seatrial.model.document import Json, Location
from seatrial.model.findings import Finding, Gate, Report, Severity
from seatrial.model.managed_fields import managed_entries, version_of
from seatrial.model.progress import Progress
from seatrial.model.release import Release
from seatrial.model.rules import crds as crd_rules
from seatrial.model.rules.conversion import CONVERSION_FAILED
from seatrial.model.rules.objects import LOSES_FIELD, UNSERVED
from seatrial.model.rules.upgrade import DELETES_DATA
from seatrial.model.settings import Settings
from seatrial.model.stopped import object_finding
from seatrial.rehearsal.engine import RehearsalOptions, rehearse
from seatrial.rehearsal.results import CheckResult
from seatrial.rehearsal.scenario import ClusterState, ReleaseChange, Scenario
from seatrial.rehearsal.snapshot import ClusterSnapshot, ObjectSpool
from seatrial.sandbox.webhook_proxy import Webhook
from seatrial.sources.objects import ObjectRole, SourceObject
from seatrial.upgrade.objects.converter import Converter

# A run that goes ahead with one of these destroys something. That takes an exception, which has an owner and a reason.
DESTRUCTIVE_RULES = frozenset(
    rule.name for rule in (LOSES_FIELD, CONVERSION_FAILED, DELETES_DATA, crd_rules.HELM_DELETES_CRD)
)
_HANDLED_BY_STEPS = frozenset(rule.name for rule in (crd_rules.ROLLBACK_BLOCKED, crd_rules.STORAGE_VERSION_CHANGED))


@dataclass(frozen=True)
class RuleChain:
    """The conversion rules that take one CRD's objects to the next release, in the order in which they apply."""

    rules: list[ConversionRule]
    by_webhook: bool = False
    copies_to: Crd | None = None


async def check_hop(
    state: ClusterSnapshot,
    new: Release,
    chains: Mapping[str, RuleChain],
    rules: Rules,
    webhook: Webhook | None,
    progress: Progress,
) -> CheckResult:
    """There is a chain for each CRD of `state`."""
    crds = {name: _with_trimmed_versions(crd, new.crds.get(name)) for name, crd in state.crds.items()}
    # The plan's steps install the CRDs, so no installer is run here.
    change = ReleaseChange(Release("the cluster", crds), replace(new, applies_on_server=True))
    scenario = Scenario(ClusterState(crds, _MigratedManagers(state.objects), state.version), [change])
    conversion = _rules_to_check_by(chains, crds, new.crds, rules)
    options = RehearsalOptions(webhook=webhook, conversion=conversion, converts_stored=True)
    result = await rehearse(scenario, options, progress)
    findings = [finding for finding in result.findings if not _is_handled(finding, chains, new.crds)]
    converters = [
        Converter(crds[name], goal, chain.rules, rules, {}, chain.by_webhook)
        for name, chain in chains.items()
        if (goal := chain.copies_to or new.crds.get(name))
    ]
    return replace(result, findings=_with_converter_losses(findings, converters, state.objects))


def _with_trimmed_versions(old: Crd, new: Crd | None) -> Crd:
    """Returns the CRD as the plan's first step leaves it. If its update were refused, no object could be checked."""
    kept = [one for one in old.stored_versions if one == old.storage_version or not new or one in new.versions]
    if kept == list(old.stored_versions):
        return old
    return replace(old, data=old.data | {"status": old.data["status"] | {"storedVersions": kept}})


@dataclass(frozen=True)
class _MigratedManagers:
    """The objects as they are by the time that a version goes: no field manager names that version."""

    objects: ObjectSpool

    async def stream(self, scenario: Scenario) -> AsyncGenerator[SourceObject, None]:
        async for found in self.objects.stream(scenario):
            data, new = found.document.data, scenario.after.crds.get(found.crd.name)
            if found.role is ObjectRole.LIVE and new and (entries := managed_entries(data)):
                own_version = {"apiVersion": data["apiVersion"]}
                entries = [one if version_of(one) in new.versions else one | own_version for one in entries]
                data = data | {"metadata": data["metadata"] | {"managedFields": entries}}
                found = replace(found, document=replace(found.document, data=data))
            yield found


def _is_handled(finding: Finding, chains: Mapping[str, RuleChain], kept: Collection[str]) -> bool:
    chain = chains.get(finding.crd or "")
    is_stored_version = finding.rule == crd_rules.UPDATE_REFUSED.name and finding.variant == "versions"
    is_copied = finding.rule == crd_rules.REMOVED.name and bool(chain and chain.copies_to)
    # Its manifest's new apiVersion is among the plan's changes for git.
    is_api_version = finding.rule == UNSERVED.name and finding.path == ("apiVersion",) and finding.crd in kept
    # A schema change that hits no object is `check`'s advice, and nothing for a signer to weigh.
    return finding.rule in _HANDLED_BY_STEPS or is_stored_version or is_copied or is_api_version or finding.hits == 0


def _with_converter_losses(
    findings: Sequence[Finding], converters: Sequence[Converter], objects: ObjectSpool
) -> list[Finding]:
    """Adds what a run's own converter would drop, even from an object that the sandbox could not check."""
    by_object: dict[tuple[str | None, ...], list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.object:
            by_object[finding.crd, finding.object.namespace, finding.object.name].append(finding)
    added: list[Finding] = []
    # A run drops an old default that no client set, which loses nobody's value.
    old_defaults: set[str] = set()
    for converter in converters:
        name = converter.old.crd.name
        for data in objects.of(name):
            own = by_object.get((name, data["metadata"].get("namespace"), data["metadata"]["name"]), [])
            old_defaults.update(
                one.id for one in own if one.rule == LOSES_FIELD.name and converter.is_old_default(data, one.path)
            )
            reported = {one.path for one in own if one.severity is Severity.ERROR}
            losses = [one for one in _losses(converter, data) if one.path not in reported]
            added += [replace(one, location=objects.location) for one in losses]
    return [finding for finding in (*findings, *added) if finding.id not in old_defaults]


def _losses(converter: Converter, data: Json) -> Iterator[Finding]:
    crd = converter.old.crd
    try:
        converted = converter.convert(data)
    except ConversionError as error:
        yield object_finding(CONVERSION_FAILED, crd, data, f"{error.summary}.", error.path)
        return
    message = "The new CRD cannot hold this value, and no rule converts it."
    for path in converter.new.pruned_paths(converted.data):
        yield object_finding(LOSES_FIELD, crd, data, message, converted.original_path(path))


def chain_for(old: Crd, new_crds: Mapping[str, Crd], rules: Rules, is_last: bool) -> RuleChain:
    """A rule that keeps the type is for the last release, unless objects leave that type on the way."""
    new, start = new_crds.get(old.name), _type_at(old, old.reading_version)
    whole = rules.chain(start)
    if new is None:
        goals = {_type_at(crd, crd.reading_version): crd for crd in new_crds.values()}
        ends = [position for position, rule in enumerate(whole) if rule.target in goals]
        if not ends:
            return RuleChain([])
        return RuleChain(whole[: ends[-1] + 1], copies_to=goals[whole[ends[-1]].target])
    if new.has_webhook and new.storage_version != old.storage_version and old.storage_version in new.served_versions:
        return RuleChain([], by_webhook=True)
    goal = _type_at(new, new.reading_version)
    length = next((count for count, rule in enumerate(whole, 1) if rule.target == goal and rule.source != goal), 0)
    chain = whole[:length]
    # Where no rule leads to the goal, objects change only the name of their version.
    if not chain and start != goal:
        chain = _in_place(rules, start)
    if is_last:
        chain = chain + _in_place(rules, goal)
    return RuleChain(chain)


def _rules_to_check_by(
    chains: Mapping[str, RuleChain], old: Mapping[str, Crd], new: Mapping[str, Crd], rules: Rules
) -> Rules:
    """They also cover manifests at other versions. A version that goes, and that no rule leaves, is only renamed."""
    chosen: dict[tuple[ObjectType, ObjectType], ConversionRule] = {}
    for name, chain in chains.items():
        goal = chain.copies_to or new.get(name)
        if goal is None or chain.by_webhook:
            continue
        end = _type_at(goal, goal.reading_version)
        chosen |= {(rule.source, rule.target): rule for rule in chain.rules}
        for version in old[name].versions:
            start = _type_at(old[name], version)
            route = rules.route(start, end) or []
            if route and all(is_forward for _, is_forward in route):
                chosen |= {(rule.source, rule.target): rule for rule, _ in route}
            elif start != end and (chain.copies_to or version not in goal.served_versions):
                chosen[start, end] = ConversionRule("the change of version", Location(name), start, end, ())
    return Rules(chosen.values())


def _type_at(crd: Crd, version: str) -> ObjectType:
    return ObjectType(f"{crd.group}/{version}", crd.kind)


def _in_place(rules: Rules, at: ObjectType) -> list[ConversionRule]:
    return [rule for rule in rules.all if rule.source == rule.target == at]


def blocks_plan(findings: Sequence[Finding], settings: Settings | None) -> bool:
    return with_settings(Report(list(findings)), settings).fails(Gate.ERROR)


def with_settings(report: Report, settings: Settings | None) -> Report:
    """Applies the settings as a plan does, where they cannot lower a destructive rule."""
    if not settings:
        return report
    severities = severities_in_force(settings)
    ignored = ((settings.severities or {}).keys() - severities.keys()) & {one.rule for one in report.findings}
    remarks = [f"Settings cannot lower {rule} here: only an exception gives up a value." for rule in sorted(ignored)]
    settings = settings.model_copy(update={"severities": severities})
    return settings.apply(replace(report, remarks=report.remarks + remarks), datetime.now(UTC).date())


def severities_in_force(settings: Settings | None) -> dict[str, Severity]:
    severities = (settings.severities if settings else None) or {}
    return {rule: one for rule, one in severities.items() if rule not in DESTRUCTIVE_RULES or one is Severity.ERROR}
