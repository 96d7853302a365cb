"""The reasons for which `apply` refuses, such as an object that changed after the plan. It only reads the cluster."""

import os
from collections.abc import Mapping
from datetime import UTC, date, datetime
from pathlib import Path

from seatrial.conversion.errors import ConversionError
from seatrial.installers.helm import HelmCli, deletes_of
from seatrial.installers.pinned_inputs import PinnedInputs, copy_chart, of_operator, pins_of, with_installed_values
from seatrial.kube.client import Client
from seatrial.kube.durations import parse_duration
from seatrial.kube.helm_releases import fingerprint, last_deployed, manifests_of, revisions
from seatrial.kube.objects import ObjectClient, in_namespace, is_secret, ref_of
from seatrial.model.crd import Crd
from seatrial.model.document import Json, digest_of, key_of
from seatrial.model.errors import InputError
from seatrial.model.findings import Finding, Report, Severity
from seatrial.model.install_plan import InstallPlan
from seatrial.model.progress import Progress
from seatrial.model.release import Release, SourceSummary
from seatrial.model.rules import rule_named
from seatrial.model.rules.objects import KUBERNETES_SUBSTITUTED, LOSES_FIELD
from seatrial.model.rules.upgrade import (
    CLUSTER_DIFFERS,
    HELM_VALUES_DROPPED,
    OUTSIDE_WINDOW,
    OWNER_CHANGED,
    PIN_CHANGED,
    WEBHOOK_NEEDED,
)
from seatrial.model.settings import Settings
from seatrial.model.source import ManifestSource, SourceForm, SourceOptions
from seatrial.model.stopped import UpgradeStoppedError, object_finding, stop_on
from seatrial.model.text import join_names
from seatrial.rehearsal.health import Health, await_reconciled, unreconciled_finding
from seatrial.rehearsal.snapshot import ClusterSnapshot, ObjectSpool
from seatrial.rewrite.content import content_of
from seatrial.rewrite.crds import read_crd
from seatrial.sources.helm_cli import helm_program
from seatrial.sources.manifests import read_manifests
from seatrial.upgrade.compiled_plan import CompiledPlan
from seatrial.upgrade.execution.run import HopSnapshot, objects_of
from seatrial.upgrade.formats.plan import ActiveCrd, CrdPlan, Hop, Order, Plan
from seatrial.upgrade.formats.record import Record
from seatrial.upgrade.formats.upgrade_file import UpgradeFile
from seatrial.upgrade.objects.converter import SchemaFit
from seatrial.upgrade.planning.helm_release import values_not_given
from seatrial.upgrade.planning.hop_check import DESTRUCTIVE_RULES, RuleChain, check_hop, with_settings
from seatrial.upgrade.planning.inputs import identify_cluster
from seatrial.upgrade.planning.signers import ObjectOwners
from seatrial.upgrade.reports.plan_report import subject_of

_AGAIN = "Take the change back, or plan and approve again."


def check_dates(plan: Plan) -> list[Finding]:
    now, window = datetime.now(UTC), plan.window
    causes = []
    if window and not window.start <= now < window.end:
        causes.append(f"The window is from {window.start.isoformat()} to {window.end.isoformat()}.")
    expired = [one for one in plan.exceptions if date.fromisoformat(one["expires"]) < now.date()]
    causes += [f"An exception by {one['owner']} expired on {one['expires']}." for one in expired]
    return [OUTSIDE_WINDOW.finding(cause, variant=cause) for cause in causes]


async def require_cluster(client: Client, plan: Plan) -> None:
    if (await identify_cluster(client)).uid != plan.cluster.uid:
        message = f"{client.target.name} is not the cluster that the plan knows as {plan.cluster.context}."
        raise UpgradeStoppedError(CLUSTER_DIFFERS.finding(message))


async def no_longer_reconciled(client: Client, record: Record, timeout: float | None) -> list[Finding]:
    """Returns the objects of an applied run that were reconciled before its last hop, and do not become so now."""
    plan, hop = record.plan, record.plan.hops[-1]
    before, expected = HopSnapshot.load(record, len(plan.hops) - 1), {}
    for route in (one for one in hop.routes if one.new or one.copies_to):
        keys = before.healthy.get(route.crd) if before else None
        if keys and (crd := await read_crd(client, route.copies_to or route.crd)):
            expected[crd.name] = (crd, set(keys))
    failures = await await_reconciled(
        client,
        expected,
        Health(plan.reconciled),
        parse_duration(plan.waves.timeout) if timeout is None else timeout,
        counts=lambda not_ready: hop.order is not Order.NO_OPERATOR or not_ready.is_reported,
    )
    return [unreconciled_finding(expected[name][0], key, str(why)) for (name, key), why in failures.items()]


async def changed_release(client: Client, plan: Plan, pinned: PinnedInputs) -> list[Finding]:
    """`pinned` is the first hop's. What Helm would delete in later ones is known only just before their steps."""
    hop = plan.hops[0]
    findings = await _changed_release(client, hop.operator, pinned)
    for further in (one.install for one in hop.further or []):
        findings += await _changed_release(client, further, pinned.further.get(further.release_key, PinnedInputs()))
    return findings


async def _changed_release(client: Client, install_plan: InstallPlan | None, pinned: PinnedInputs) -> list[Finding]:
    if not (install_plan and install_plan.installed):
        return []
    namespace = install_plan.storage_namespace or install_plan.namespace
    history = await revisions(client, namespace, install_plan.release)
    current, name = last_deployed(history), f"The Helm release {namespace}/{install_plan.release}"
    if history and history[-1].is_pending:
        fix = "Wait for that to end. If it was killed, `helm rollback` ends it."
        return [CLUSTER_DIFFERS.finding(f"{name} is {history[-1].status}.", fix=fix)]
    record = await current.read(client) if current else {}
    if fingerprint(record) != install_plan.installed:
        return [CLUSTER_DIFFERS.finding(f"{name} has changed since the plan was made.")]
    if not pinned.chart:
        return []
    if install_plan.reset_values is None and (paths := values_not_given(record, pinned)):
        message = f"This plan of format 1 would reset values of the release: {join_names(paths, most=10)}."
        fix = "Plan again, which keeps them unless operator.resetValues is set."
        return [HELM_VALUES_DROPPED.finding(message, fix=fix, severity=Severity.ERROR)]
    chart = with_installed_values(pinned.chart, record) if install_plan.reset_values is False else pinned.chart
    try:
        coming = await HelmCli(client.target, install_plan).dry_run(chart)
    except UpgradeStoppedError:
        # The chart may need what an earlier step brings. The step asks again, and does not go on without an answer.
        return []
    return (await deletes_of(ObjectClient(client), install_plan, manifests_of(record), coming)).refusals


def read_pinned_inputs(plan: Plan, path: Path, scratch: Path) -> list[PinnedInputs]:
    """Reads them for each hop, and raises UpgradeStoppedError unless they are what was signed."""
    found = [PinnedInputs(manifests=(hop.operator and hop.operator.manifests) or []) for hop in plan.hops]
    if not any(one.pins for hop in plan.hops for one in hop.install_plans):
        return found
    request = pinned_upgrade_file(plan, path)

    def read(release: str, install_plan: InstallPlan, source: ManifestSource, folder: str) -> PinnedInputs:
        try:
            return _read_again(plan, release, install_plan, source, scratch / folder, request.path.parent)
        except InputError as error:
            raise UpgradeStoppedError(PIN_CHANGED.finding(f"What {release} pins cannot be read: {error}")) from None

    for index, (hop, source) in enumerate(zip(plan.hops, request.sources[1:], strict=True)):
        if hop.operator and hop.operator.pins:
            found[index] = read(hop.release, hop.operator, source, f"release-{index}")
    for index, (one, source) in enumerate(zip(plan.hops[0].further or [], request.further_sources, strict=True)):
        found[0].further[one.install.release_key] = read(one.release, one.install, source, f"further-{index}")
    return found


def pinned_upgrade_file(plan: Plan, path: Path) -> UpgradeFile:
    file = Path(os.path.normpath(path.parent / plan.upgrade_file))
    if not file.is_file() or digest_of(file.read_bytes()) != plan.upgrade_digest:
        raise UpgradeStoppedError(PIN_CHANGED.finding(f"{file}, which names what is pinned, has changed or is gone."))
    return UpgradeFile.load(file)


def _read_again(
    plan: Plan, release: str, install_plan: InstallPlan, source: ManifestSource, scratch: Path, base: Path
) -> PinnedInputs:
    source = source.through(plan.mirrors or {})
    if source.form is SourceForm.HELM:
        helm_program()
        copy = copy_chart(source, scratch, base)
        require_pinned(release, install_plan.pins, copy.pins)
        if install_plan.by == "helm":
            return copy
        source = copy.chart or source
    options = SourceOptions(
        kube_version=plan.cluster.kubernetes,
        api_versions=tuple(install_plan.api_versions or ()),
        release=(install_plan.namespace, install_plan.release) if install_plan.release else None,
    )
    documents = of_operator(document for document, _ in read_manifests(source, options, SourceSummary()))
    if install_plan.manifests is not None:
        # Format 1 embeds all but the Secrets.
        documents = [one for one in documents if is_secret(ref_of(one.data))]
    if source.form is not SourceForm.HELM:
        require_pinned(release, install_plan.pins, pins_of(source, documents, base))
    manifests = [_as_planned(one.data, install_plan) for one in documents]
    return PinnedInputs(manifests=manifests + (install_plan.manifests or []))


def require_pinned(release: str, signed: Mapping[str, str], found: Mapping[str, str]) -> None:
    changed = sorted(name for name in {*signed, *found} if signed.get(name) != found.get(name))
    stop_on(PIN_CHANGED.finding(f"In {release}, {name} is not what was signed.", variant=name) for name in changed)


def _as_planned(data: Json, install_plan: InstallPlan) -> Json:
    """Puts the manifest in the namespace that the plan names for it."""
    for namespace in (ref_of(data).namespace or install_plan.namespace, None):
        if ref_of(placed := in_namespace(data, namespace)) in install_plan.writes:
            return placed
    raise UpgradeStoppedError(PIN_CHANGED.finding(f"The release now has {ref_of(data)}, which the plan does not name."))


async def recheck(client: Client, plan: Plan, scratch: Path, progress: Progress) -> list[Finding]:
    """Checks the objects changed since the plan. Returns errors not accepted, and what is unverified."""
    compiled, findings = CompiledPlan(plan), []
    spool = ObjectSpool(scratch / "changed", client.target.name)
    owners = {(crd, key): share.owner for share in plan.shares for crd, keys in share.objects.items() for key in keys}
    known = await ObjectOwners.read(client, plan.owners)
    progress.stage("Looking for objects that have changed", len(plan.inventory) or None)
    for route in plan.hops[0].routes:
        if not route.old:
            continue
        crd = plan.crd(route.old)
        async for data in objects_of(client, crd):
            progress.advance()
            if plan.inventory.get(data["metadata"]["uid"]) != data["metadata"]["resourceVersion"]:
                spool.add(crd.name, data)
            # An object that has not changed can get a new owner too, by the label of its namespace.
            findings += _check_owner(plan, known, crd, data, owners.get((crd.name, key_of(data["metadata"]))))
    for hop in plan.hops:
        if spool.counts:
            findings += await _check_hop_again(compiled, hop, spool, progress)
            following = spool.for_next_release()
            for route in hop.routes:
                findings += _check_against_plan(compiled, hop, route, spool, following)
            spool = following
    exceptions = [
        {key: value for key, value in one.items() if key not in ("status", "findings")} for one in plan.exceptions
    ]
    settings = Settings.model_validate(
        {"apiVersion": "seatrial.dev/v1", "kind": "Settings", "severities": plan.severities, "exceptions": exceptions}
    )
    # An exception covers a loss only for the objects that the plan names: no other may lose a value.
    report = with_settings(Report(findings), settings)
    kept = [one for one in report.findings if one.severity is Severity.ERROR or one.unverified]
    kept += [one for one in findings if one.fix == _AGAIN]
    return list({one.id: one for one in (*kept, *_losses_without_exception(plan))}.values())


def _losses_without_exception(plan: Plan) -> list[Finding]:
    """A plan of format 1 could be made with a lowered severity, and would give those values up."""
    message = "The plan gives up a value of {}, and no exception covers that."
    fix = "Keep the value, or add an exception for it. Then plan and approve again."
    return [
        rule_named(one["rule"]).finding(message.format(subject_of(one)), fix=fix, variant=one["id"])
        for one in plan.findings
        if one["rule"] in DESTRUCTIVE_RULES and one["rule"] in plan.severities
    ]


def _check_owner(plan: Plan, known: ObjectOwners, crd: Crd, data: Json, before: str | None) -> list[Finding]:
    owner = known.of(data)
    if owner is None:
        return [known.unowned_finding(crd, data)]
    if owner == before or owner in plan.signers or [owner] == [share.owner for share in plan.shares]:
        return []
    return [object_finding(OWNER_CHANGED, crd, data, f"It now belongs to {owner}, who has not signed.")]


async def _check_hop_again(compiled: CompiledPlan, hop: Hop, spool: ObjectSpool, progress: Progress) -> list[Finding]:
    plan, routes = compiled.plan, [route for route in hop.routes if spool.counts.get(route.crd)]
    wanted = {name for route in routes for name in (route.crd, route.copies_to)}
    new = {route.crd: plan.crd(route.new) for route in hop.routes if route.new and route.crd in wanted}
    state = ClusterSnapshot({route.crd: plan.crd(route.old) for route in routes}, spool, plan.cluster.kubernetes)
    chains = {
        route.crd: RuleChain(
            [compiled.rules.all[n] for n in route.rules], route.by_webhook, new.get(route.copies_to or "")
        )
        for route in routes
    }
    result = await check_hop(state, Release(hop.release, new), chains, compiled.rules, None, progress)
    return [one for one in result.findings if one.object or one.rule == KUBERNETES_SUBSTITUTED.name]


def _check_against_plan(
    compiled: CompiledPlan, hop: Hop, route: CrdPlan, spool: ObjectSpool, following: ObjectSpool
) -> list[Finding]:
    """The plan chose its CRDs for the objects that there were."""
    if not (spool.counts.get(route.crd) and (route.new or route.copies_to)):
        return []
    converter, findings = compiled.converter(hop, route), []
    fit, crd = SchemaFit(converter), converter.old.crd
    for data in spool.of(route.crd):
        try:
            converted = converter.convert(data)
        except ConversionError:
            continue
        paths = list(map(converted.original_path, converter.new.pruned_paths(content_of(converted.data))))
        if route.new and route.active_crd is ActiveCrd.NEW:
            paths += fit.not_in_new(data)
        elif route.new and route.active_crd is ActiveCrd.OLD:
            paths += fit.not_in_old(converted.data)
        message = "It was written after the plan was made, and the plan's steps would erase this value."
        findings += [object_finding(LOSES_FIELD, crd, data, message, path, _AGAIN) for path in dict.fromkeys(paths)]
        message = "It was written after the plan was made, and no one CRD can hold this value before and after."
        retyped = fit.retyped(data, converted.data) if route.new else []
        findings += [object_finding(WEBHOOK_NEEDED, crd, data, message, path, _AGAIN) for path in retyped]
        if not route.by_webhook:
            following.add(converter.new.crd.name, converter.new.defaulted(converted.data))
    return findings
