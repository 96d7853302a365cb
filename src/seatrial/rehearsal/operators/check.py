"""`check --run-operator`: the old operators settle on the objects, then the new ones, and then the old ones again."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from dataclasses import dataclass, replace

from seatrial.installers.deletes import identity
from seatrial.kube.concurrency import cancel
from seatrial.model.crd import KIND, Crd
from seatrial.model.document import Json, ObjectRef, as_dict, key_of
from seatrial.model.findings import Finding
from seatrial.model.paths import ANY, value_at
from seatrial.model.progress import Progress
from seatrial.model.release import Release
from seatrial.model.rules.objects import LOSES_FIELD, VALUE_CHANGES
from seatrial.model.rules.operators import OPERATOR_UNVERIFIED, RESTARTS_WORKLOAD, ROLLBACK_FAILS
from seatrial.model.text import join_names, pluralize
from seatrial.pods.release import running_workloads
from seatrial.pods.status import CannotRunError
from seatrial.rehearsal.logs import LogRedactor
from seatrial.rehearsal.observer import ReleaseContents, ReleaseRun, RunContext
from seatrial.rehearsal.operators.changes import ChangeReview, Noise
from seatrial.rehearsal.operators.failures import FailureReview
from seatrial.rehearsal.operators.install import (
    OperatorSandbox,
    RenderedRelease,
    cluster_ips_of,
    open_operator_sandbox,
    shipped_by,
)
from seatrial.rehearsal.operators.objects import (
    AlteredFields,
    altered_fields,
    ask_webhooks,
    load_objects,
    read_config,
    read_user_objects,
)
from seatrial.rehearsal.operators.observation import ObjectId, Observation
from seatrial.rehearsal.operators.options import (
    OPERATORS,
    RECONCILED,
    OperatorOptions,
    is_operator_release,
    open_without_operator,
)
from seatrial.rehearsal.operators.settling import OperatorWatch
from seatrial.rehearsal.releases.hooks import HOOKS
from seatrial.rehearsal.results import OperatorResult
from seatrial.rehearsal.scenario import ReleaseChange, Scenario
from seatrial.sandbox.webhook_proxy import PodWebhooks
from seatrial.validation.checked_object import Grouping


@dataclass
class _Upgrade:
    """What is known once the new operators have settled."""

    operators: OperatorSandbox
    watch: OperatorWatch
    failures: FailureReview
    changes: ChangeReview
    seen: Observation


@contextlib.asynccontextmanager
async def starting_sandbox(
    scenario: Scenario, options: OperatorOptions, progress: Progress
) -> AsyncIterator[Awaitable[OperatorSandbox]]:
    """Starts the operators' sandbox while the installers work. Awaiting it may raise CannotRunError."""
    async with contextlib.AsyncExitStack() as stack:
        sandbox = open_operator_sandbox(scenario.state.version, options.reading.mirrors, progress, scenario.cluster_ips)
        starting = asyncio.create_task(stack.enter_async_context(sandbox))
        try:
            yield starting
        finally:
            await cancel(starting)


class OperatorCheck:
    """Call `upgrade`, check the objects of `scenario` through `webhooks`, and then call `finish`."""

    def __init__(
        self,
        context: RunContext,
        scenario: Scenario,
        options: OperatorOptions,
        grouping: Grouping | None,
        stack: contextlib.AsyncExitStack,
    ) -> None:
        """The installers of `context` have upgraded their releases. The operators run until `stack` closes."""
        self.scenario = scenario
        # These are the conversion webhooks of the new releases.
        self.webhooks: PodWebhooks | None = None
        self._releases, self._ledger, self._progress = context.releases, context.ledger, context.progress
        self._options, self._grouping, self._stack = options, grouping, stack
        runs = [run for run in self._releases if run.is_rendered or run.old.manifests]
        self._old = [self._rendered(run, run.old) for run in runs]
        # A release that could not be rendered has its error already, and stays as it is.
        self._new = [self._rendered(run, run.new if run.is_rendered else run.old) for run in runs]
        if len(runs) > 1:
            for index, pair in enumerate(zip(self._old, self._new, strict=True)):
                # Another release may need an operator's CRDs or roles, but not an application's pods.
                if running_workloads(pair[1].everything) and not any(map(_runs_pods_of_an_operator, pair)):
                    self._leave_out(index)
        self._findings: list[Finding] = []
        self._not_checked: list[str] = []
        self._altered: dict[ObjectId, AlteredFields] = {}
        self._upgrade: _Upgrade | None = None

    async def upgrade(self, starting: Awaitable[OperatorSandbox]) -> None:
        """Adds the CRDs that the operators install themselves to `scenario`."""
        if not self._has_workloads():
            open_without_operator(self.scenario, self._ledger)
            return
        manifests = [data for release in (*self._old, *self._new) for data in release.manifests]
        known = [*(one.data for one in self.scenario.state.existing), *manifests]
        config = await read_config(self._options, [data for data in known if data["kind"] == "Secret"])
        try:
            operators, addresses = await starting, cluster_ips_of((*self._old, *self._new))
            if set(addresses) - {"None", *self.scenario.cluster_ips}:
                # Only the render has shown these, and a server takes none outside the range that it started with.
                version, mirrors = self.scenario.state.version, self._options.reading.mirrors
                sandbox = open_operator_sandbox(version, mirrors, self._progress, addresses)
                operators = await self._stack.enter_async_context(sandbox)
            await self._furnish(operators, config)
            await self._pull_images(operators)
            if self._has_workloads():
                self._upgrade = await self._run(operators, config)
        except CannotRunError as error:
            self._cannot_run("run", error)

    async def finish(self, findings: Iterable[Finding]) -> tuple[list[Finding], OperatorResult | None]:
        """Rolls back. Returns the operators' findings, after those of `findings` that the control does not share."""
        upgrade = self._upgrade
        if upgrade is None:
            return list(findings), None
        self._progress.stage("Waiting for the old operator, after the rollback")
        control, rolls_back, restarts = upgrade.failures.control, None, []
        try:
            rollout = await upgrade.operators.roll_out(self._old, "rollback")
        except CannotRunError as error:
            self._cannot_run("rollback", error)
            rollout = None
        if rollout and upgrade.operators.releases is self._old:
            back = await upgrade.watch.observe(rollout, control)
            failures = upgrade.failures.after_rollback(back)
            changes = upgrade.changes.after_rollback(control, upgrade.seen, back)
            restarts = [one.object for one in changes if one.rule == RESTARTS_WORKLOAD.name]
            reported = {(one.rule, one.object) for one in self._findings}
            self._report([*failures, *(one for one in changes if (one.rule, one.object) not in reported)])
            if any(one.rule == ROLLBACK_FAILS.name for one in failures):
                rolls_back = False
            elif not (failures or control.failed_pods):
                rolls_back = True
        result = OperatorResult(
            reconciled=self._ledger.count(RECONCILED).checked,
            restarts=sum(one.rule == RESTARTS_WORKLOAD.name and not one.variant for one in self._findings),
            rolls_back=rolls_back,
            is_complete=not (control.failed_pods or upgrade.seen.failed_pods),
            rollback_restarts=len(restarts),
            not_checked=self._not_checked,
        )
        return [*(one for one in findings if not self._is_altered_before(one)), *self._findings], result

    async def _run(self, operators: OperatorSandbox, config: list[Json]) -> _Upgrade:
        self._progress.stage("Starting the old operator")
        watch = OperatorWatch(operators)
        first = await watch.start(await operators.roll_out(self._old, "install"))
        own_crds = await operators.crds_of_operators()
        crds = self.scenario.before.crds | own_crds
        state = replace(self.scenario.state, crds=crds)
        shipped = (one for run in self._releases for one in run.old.manifests)
        found = await read_user_objects(state, shipped, self._grouping)
        watch.checked = {one.key: one for one in (*found.shipped, *found.given)}
        self._progress.stage("Waiting for the old operator")
        refused = await load_objects(operators, found.given)
        control = await watch.observe_old(first)
        control.denied = await ask_webhooks(operators.client, watch.checked.values())
        self._altered = await altered_fields(operators.client, watch.checked.values())
        # An operator may install a CRD only once it meets an object.
        own_crds = await operators.crds_of_operators()

        self._progress.stage("Waiting for the new operator")
        # The check of the objects reports a kind that goes, and no operator is expected to reconcile that.
        leaving = self.scenario.before.crds.keys() - self.scenario.after.crds.keys() - own_crds.keys()
        watch.checked = {key: one for key, one in watch.checked.items() if key.resource not in leaving}
        seen = await watch.observe(await operators.roll_out(self._new, "upgrade"), control)
        seen.denied = await ask_webhooks(operators.client, watch.checked.values())
        self._add_crds(own_crds, await operators.crds_of_operators())
        self.webhooks = await _conversion_webhooks(operators, self.scenario.after.crds.values())

        withheld = {key_of(data["metadata"]) for release in (*self._old, *self._new) for data in release.withheld}
        failures = FailureReview(watch.checked, first, control, withheld, self._redactor(config, watch))
        old, new = shipped_by(self._old), shipped_by(self._new)
        changes = ChangeReview(watch.checked, old | new, old ^ new, Noise.between(first, control))
        self._report([*failures.of_control(), *failures.after_upgrade(seen), *changes.after_upgrade(control, seen)])
        self._account(failures, seen, refused)
        for finding in found.unrendered:
            self._ledger.open(RECONCILED, finding.id, finding)
        return _Upgrade(operators, watch, failures, changes, seen)

    async def _pull_images(self, operators: OperatorSandbox) -> None:
        for index, (old, new) in enumerate(zip(self._old, self._new, strict=True)):
            try:
                await operators.prepare([old, new])
            except CannotRunError as error:
                self._cannot_run(str(new), error)
                self._leave_out(index)

    async def _furnish(self, operators: OperatorSandbox, config: Sequence[Json]) -> None:
        """Writes what the cluster has apart from the releases."""
        state = self.scenario.state
        crds = {name: crd for name, crd in state.crds.items() if not any(name in one.crds for one in self._old)}
        others = (Crd(one.data, one.origin) for one in state.existing if one.data["kind"] == KIND)
        await operators.apply_crds(({crd.name: crd for crd in others} | crds).values())
        for data in (*(one.data for one in state.existing if one.data["kind"] in ("Namespace", "ConfigMap")), *config):
            await operators.write(data)

    def _account(self, failures: FailureReview, seen: Observation, refused: dict[ObjectId, str]) -> None:
        """Says in the ledger which objects the run has shown something about."""
        control, checked = failures.control, failures.checked
        reconciled = (control.with_status | control.with_children) & checked.keys()
        unverified = dict(failures.unverified_objects(refused))
        cause = next((one for one in failures.of_control() if one.object), None) if control.failed_pods else None
        if cause:
            # A pod that does not run explains every object that is not reconciled.
            unverified = dict.fromkeys(unverified.keys() | (checked.keys() - reconciled), cause)
        for key, finding in unverified.items():
            self._ledger.open(RECONCILED, key, finding)
        for key in reconciled - unverified.keys():
            self._ledger.open(RECONCILED, key, checked[key].finding(OPERATOR_UNVERIFIED, "No check ran on it."))
            self._ledger.close(RECONCILED, key)
        passive = [one for key, one in checked.items() if key not in reconciled and key not in unverified]
        kinds = join_names(sorted({one.crd.kind for one in passive}))
        if passive and not reconciled and not {one.crd.name for one in passive} & control.activity.read:
            message = f"The old operator did not even read your {pluralize(len(passive), 'object')} ({kinds})."
            fix = "Check that the release's values let it watch their namespaces."
            self._report([OPERATOR_UNVERIFIED.finding(message, fix=fix, variant="idle")])
        elif passive:
            self._not_checked.append(f"what the operator makes of {kinds} objects for which it writes nothing")
        self._ledger.open(OPERATORS, "run", OPERATOR_UNVERIFIED.finding("No operator was run."))
        self._ledger.close(OPERATORS, "run")
        for release in self._new:
            for hook in seen.hooks:
                if hook not in seen.failed_hooks and identity(hook.workload) in shipped_by([release]):
                    self._ledger.close(HOOKS, (str(release), hook.workload.name))

    def _report(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.unverified:
                self._ledger.open(OPERATORS, finding.id, finding)
            else:
                self._findings.append(finding)

    def _cannot_run(self, subject: str, error: CannotRunError) -> None:
        message = f"The operator could not be run: {str(error).removesuffix('.')}."
        self._ledger.open(OPERATORS, subject, OPERATOR_UNVERIFIED.finding(message, fix=error.fix, variant=subject))

    def _rendered(self, run: ReleaseRun, side: ReleaseContents) -> RenderedRelease:
        manifests, hooks = ([one.data for one in documents] for documents in (side.manifests, side.hooks))
        release = RenderedRelease(run.namespace, run.name, side.crds, manifests, hooks)
        # Manifests start from copies of the cluster's objects too.
        is_copied = bool(self.scenario.state.cluster and not run.old.install)
        return release.with_secrets_withheld(run.is_live or is_copied, self._options.secrets)

    def _has_workloads(self) -> bool:
        return any(running_workloads(release.everything) for release in self._new)

    def _leave_out(self, index: int) -> None:
        """Only the CRDs of that release are installed, since the others' operators may need them."""
        for releases in (self._old, self._new):
            releases[index] = replace(releases[index], manifests=[], hooks=[], withheld=[])

    def _add_crds(self, old: dict[str, Crd], new: dict[str, Crd]) -> None:
        if old or new:
            state = replace(self.scenario.state, crds=old | dict(self.scenario.state.crds))
            change = ReleaseChange(Release("the old operator", old), Release("the new operator", new))
            self.scenario = replace(self.scenario, state=state, changes=[*self.scenario.changes, change])

    def _redactor(self, config: Sequence[Json], watch: OperatorWatch) -> LogRedactor:
        shipped = [data for release in (*self._old, *self._new) for data in release.everything]
        values = [as_dict(side.record).get("config") for run in self._releases for side in (run.old, run.new)]
        return LogRedactor(config, shipped, [*values, *(one.manifest.get("spec") for one in watch.checked.values())])

    def _is_altered_before(self, finding: Finding) -> bool:
        """The old conversion webhook does the same to that field, so the upgrade is not the cause."""
        if finding.rule not in (LOSES_FIELD.name, VALUE_CHANGES.name) or not (finding.object and finding.crd):
            return False
        for namespace in (finding.object.namespace or "default", ""):
            altered = self._altered.get(ObjectId(finding.crd, namespace, str(finding.object.name)))
            if altered and altered.explains(finding.path, is_loss=finding.rule == LOSES_FIELD.name):
                return True
        return False


def _runs_pods_of_an_operator(release: RenderedRelease) -> bool:
    return is_operator_release([*release.manifests, *(crd.data for crd in release.crds.values())])


async def _conversion_webhooks(operators: OperatorSandbox, crds: Iterable[Crd]) -> PodWebhooks | None:
    """Leaves out one whose pod is not ready. That has a finding of its own, and says nothing about any object."""
    sockets, paths = {}, {}
    for crd in crds:
        service = as_dict(value_at(crd.conversion, ("webhook", "clientConfig", "service")))
        namespace, name = str(service.get("namespace")), str(service.get("name"))
        socket = operators.node.service_socket(namespace, name, service.get("port", 443))
        endpoints = socket and await operators.objects.get(ObjectRef("v1", "Endpoints", namespace, name))
        if socket and value_at(endpoints, ("subsets", ANY, "addresses")):
            sockets[crd.name], paths[crd.name] = socket, service.get("path", "")
    return PodWebhooks(sockets, paths) if sockets else None
