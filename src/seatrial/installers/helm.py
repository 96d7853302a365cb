"""Upgrades and rolls back an operator that is a Helm release.

Helm deletes whatever its stored manifest has and the next one lacks. So the step first asks Helm for the next manifest,
protects what holds data, and refuses to delete anything else that the plan does not name.
"""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from seatrial.installers.deletes import (
    KEEP_POLICY,
    Identity,
    finding_about,
    has_keep_policy,
    holds_data,
    identity,
    left_by_rollback,
    without,
)
from seatrial.installers.installer import InClusterInstaller
from seatrial.installers.pinned_inputs import with_installed_values
from seatrial.kube import helm_releases as records
from seatrial.kube.durations import parse_duration
from seatrial.kube.helm_releases import ReleaseManifests, Revision, manifests_of
from seatrial.kube.objects import ObjectClient, ref_of, with_namespaces
from seatrial.kube.target import Target
from seatrial.model import crd as crds
from seatrial.model.document import Json, ObjectRef, as_dict
from seatrial.model.findings import Finding
from seatrial.model.install_plan import InstallPlan
from seatrial.model.rules.upgrade import LEFT_BEHIND, STEP_FAILED, UNPLANNED_DELETE
from seatrial.model.source import ChartValues, ManifestSource
from seatrial.model.stopped import UpgradeStoppedError, stop_on
from seatrial.sources.helm_cli import HelmCommand, HelmError, HelmLimitError

UPGRADE_EVENTS = ("pre-upgrade", "post-upgrade")
# This annotation says that it was Seatrial that set Helm's keep policy.
_KEPT = "seatrial.dev/kept"
_BASELINE = "Seatrial: what a rollback may change"


class HelmInstaller(InClusterInstaller):
    @property
    def helm(self) -> "HelmCli":
        return HelmCli(self.context.client.target, self.plan, self.timeout)

    async def capture(self) -> Json:
        history = await self._history()
        current = records.last_deployed(history)
        if current is None:
            raise _failed(f"The Helm release {self.plan.namespace}/{self.plan.release} is not deployed.")
        stored = await self._objects_of(await current.read(self.context.client))
        # Helm takes these over, and a rollback must not delete them as if the upgrade had made them.
        adopted = [str(ref) for ref in self.plan.writes if identity(ref) not in stored and await self.objects.get(ref)]
        return {"revision": current.number, "last": history[-1].number, "adopted": adopted}

    async def upgrade(self, saved: Json) -> None:
        client, description = self.context.client, f"Seatrial {self.name}"
        await self._fail_pending(saved)
        history = await self._history()
        if not await self._ends_with(history, description):
            stored = manifests_of(await (records.last_deployed(history) or history[-1]).read(client))
            chart = await self._chart(history)
            coming = await self.helm.dry_run(chart)
            deletes = await deletes_of(self.objects, self.plan, stored, coming)
            if not self.context.is_disposable:
                stop_on(deletes.refusals)
            for ref in deletes.to_protect:
                await self.objects.edit(ref, _keep_patch)
            private = [coming.manifests, coming.hooks, stored.manifests]
            # Pruned history could take the revision to go back to with it.
            await self.helm.upgrade(chart, "--history-max=0", f"--description={description}", private=private)
            history = await self._history()
        await self._unprotect(await history[-1].read(client))

    async def restore(self, saved: Json) -> None:
        client = self.context.client
        await self._fail_pending(saved)
        history = await self._history()
        old_revision = next((one for one in history if one.number == saved["revision"]), None)
        if old_revision is None:
            message = f"Helm no longer has revision {saved['revision']}, which is the old release."
            raise _failed(message, fix="Install the old chart with `helm upgrade`.")
        old_record, later = await old_revision.read(client), _since(history, saved)
        if later and not await self._ends_with(history, f"Rollback to {old_revision.number}"):
            await self._roll_back(old_record, later, saved)
        for revision in _since(await self._history(), saved):
            if records.description_of(await revision.read(client)) == _BASELINE:
                await self.objects.delete(revision.ref)
        await self._unprotect(old_record)

    async def _roll_back(self, old_record: Json, later: list[Revision], saved: Json) -> None:
        """Helm goes from its last record, which after a failure or a kill does not say what is in the cluster.

        It would also delete all that the old release lacks, and Helm 3 stops at an object that was kept. So where it
        must, this first adds a record of exactly the objects that Helm is to change or delete.
        """
        client, wanted = self.context.client, await self._objects_of(old_record)
        tried: dict[Identity, Json] = {}
        for revision in later:
            record = await revision.read(client)
            if record.get("manifest") != old_record.get("manifest"):
                tried |= await self._objects_of(record)
        baseline = {}
        for key, data in (wanted | tried).items():
            if key in wanted:
                # Early releases of Helm 4 would delete an object whose apiVersion changes.
                baseline[key] = data | {"apiVersion": wanted[key]["apiVersion"]}
            elif await self._may_delete(ref_of(data), saved):
                baseline[key] = data
        last = await later[-1].read(client)
        is_whole = len(manifests_of(last).manifests) == len(baseline)
        if not is_whole or baseline != await self._objects_of(last):
            manifest = "".join(f"---\n{orjson.dumps(data).decode()}\n" for data in baseline.values())
            await records.add_failed(client, later[-1], manifest, _BASELINE)
        private = [old_record.get("config"), list(wanted.values()), list(tried.values())]
        flags = ["--history-max=0", *await self._hook_flags(old_record)]
        await self.helm.run("rollback", *flags, revision=saved["revision"], private=private)

    async def _may_delete(self, ref: ObjectRef, saved: Json) -> bool:
        """A rollback deletes only what the plan has added, and nothing that holds data."""
        if str(ref) in saved.get("adopted", ()) or ref.kind == crds.KIND:
            return False
        is_planned = not without([ref], self.plan.writes)
        if is_planned and not await holds_data(self.objects, ref):
            return True
        if await self.objects.get(ref):
            self.warnings.append(left_by_rollback(ref))
        return False

    async def _hook_flags(self, old_record: Json) -> list[str]:
        hooks = manifests_of(old_record).hooks_at("pre-rollback", "post-rollback")
        for ref in map(ref_of, await with_namespaces(self.objects, hooks, self.plan.namespace)):
            if await self.objects.get(ref) and await holds_data(self.objects, ref):
                message = "Helm would delete it to run it as a hook, so the chart's rollback hooks were not run."
                self.warnings.append(finding_about(LEFT_BEHIND, ref, message))
                return ["--no-hooks"]
        return []

    async def _chart(self, history: list[Revision]) -> ManifestSource:
        """Returns the chart, with the values of the release that the plan starts from if they are to stay."""
        chart = self.inputs.chart
        assert chart
        if self.plan.reset_values is not False or chart.values.installed:
            return chart
        for revision in reversed(history):
            record = await revision.read(self.context.client)
            if records.fingerprint(record) == self.plan.installed:
                return with_installed_values(chart, record)
        raise _failed("Helm no longer has the revision whose values the plan keeps.")

    async def _history(self) -> list[Revision]:
        return await records.revisions(self.context.client, self.plan.namespace, self.plan.release)

    async def _ends_with(self, history: list[Revision], description: str) -> bool:
        if not history:
            raise _failed(f"The Helm release {self.plan.namespace}/{self.plan.release} is gone.")
        last = history[-1]
        return last.status == "deployed" and records.description_of(await last.read(self.context.client)) == description

    async def _fail_pending(self, saved: Json) -> None:
        """A killed Helm leaves its revision pending, and refuses every later upgrade."""
        for revision in _since(await self._history(), saved):
            if revision.is_pending:
                await records.mark_failed(self.context.client, revision)

    async def _objects_of(self, record: Json) -> dict[Identity, Json]:
        """Leaves out the kinds that the cluster does not serve."""
        manifests = await with_namespaces(self.objects, manifests_of(record).manifests, self.plan.namespace)
        return {identity(ref_of(data)): data for data in manifests}

    async def _unprotect(self, record: Json) -> None:
        """What is in the release again needs no protection."""
        for data in (await self._objects_of(record)).values():
            await self.objects.edit(ref_of(data), partial(_unkeep_patch, data))


def _since(history: list[Revision], saved: Json) -> list[Revision]:
    """Records of format 1 lack `last`."""
    last: int = saved.get("last") or saved["revision"]
    return [one for one in history if one.number > last]


def _keep_patch(live: Json) -> Json | None:
    return None if has_keep_policy(live) else {"metadata": {"annotations": {KEEP_POLICY: "keep", _KEPT: "true"}}}


def _unkeep_patch(manifest: Json, live: Json) -> Json | None:
    if _KEPT not in as_dict(live["metadata"].get("annotations")):
        return None
    return {"metadata": {"annotations": {_KEPT: None} | ({} if has_keep_policy(manifest) else {KEEP_POLICY: None})}}


@dataclass(frozen=True)
class HelmDeletes:
    """What Helm would delete now is either protected first, or a reason to refuse."""

    to_protect: list[ObjectRef] = field(default_factory=list)
    refusals: list[Finding] = field(default_factory=list)


async def deletes_of(
    objects: ObjectClient, plan: InstallPlan, stored: ReleaseManifests, coming: ReleaseManifests
) -> HelmDeletes:
    async def refs(manifests: list[Json]) -> list[ObjectRef]:
        return list(map(ref_of, await with_namespaces(objects, manifests, plan.namespace)))

    found, before, after = HelmDeletes(), await refs(stored.manifests), await refs(coming.manifests)
    leaving, unplanned = without(before, after), without(before, plan.removes)
    for ref in (one for one in before if one not in after):
        live = await objects.get(ref)
        if live is None or has_keep_policy(live):
            continue
        # Early releases of Helm 4 also delete an object whose apiVersion changes.
        if ref not in leaving or await holds_data(objects, ref):
            found.to_protect.append(ref)
        elif ref in unplanned:
            message = "`helm upgrade` would delete it, and the plan does not name that."
            found.refusals.append(finding_about(UNPLANNED_DELETE, ref, message))
    for ref in without(await refs(coming.hooks_at(*UPGRADE_EVENTS)), plan.hooks or []):
        if await objects.get(ref):
            message = "`helm upgrade` would delete it to run it as a hook, and the plan does not name that."
            found.refusals.append(finding_about(UNPLANNED_DELETE, ref, message))
    return found


@dataclass(frozen=True)
class HelmCli:
    """Runs Helm on one release of a Target. Each method raises UpgradeStoppedError if Helm fails.

    `private` holds what its errors must not quote, beside the values.
    """

    target: Target
    plan: InstallPlan
    # These seconds replace the plan's timeout.
    timeout: float | None = None

    async def dry_run(self, chart: ManifestSource) -> ReleaseManifests:
        """Unlike `helm template`, it answers `lookup` and `.Capabilities` from the cluster. It writes nothing."""
        output = await self.upgrade(chart, "--dry-run=server", "--output=json")
        try:
            return manifests_of(orjson.loads(output))
        except orjson.JSONDecodeError:
            raise _failed("`helm upgrade --dry-run=server` did not print JSON.") from None

    async def upgrade(self, chart: ManifestSource, *flags: str, private: Any = None) -> bytes:
        # The installed values that are to stay are among the chart's, so Helm must not add any by itself.
        return await self.run("upgrade", "--reset-values", *flags, chart=chart, private=private)

    async def run(
        self,
        verb: str,
        *flags: str,
        chart: ManifestSource | None = None,
        revision: int | None = None,
        private: Any = None,
    ) -> bytes:
        """Helm ends with Seatrial, so that a resumed run never races it."""
        plan = self.plan
        timeout = self.timeout or parse_duration(plan.timeout)
        named = [f"{ref.api_version} {ref}" for ref in (*plan.writes, *plan.removes, *(plan.hooks or []))]
        command = HelmCommand(
            verb,
            [f"--namespace={plan.namespace}", f"--timeout={timeout:.0f}s", *flags],
            [str(one) for one in (plan.release, revision) if one],
            Path(chart.target) if chart else None,
            chart.values if chart else ChartValues(),
            self.target,
            timeout=None,
            public=named,
            private=private,
        )
        try:
            return await command.run_async()
        except (HelmError, HelmLimitError) as error:
            raise _failed(f"{str(error).rstrip('.')}.") from None


def _failed(message: str, fix: str = "") -> UpgradeStoppedError:
    return UpgradeStoppedError(STEP_FAILED.finding(message, fix=fix))
