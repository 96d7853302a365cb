"""Installs, upgrades and rolls back a chart in the sandbox, with the user's own Helm.

Helm stops at the first thing in its way. So after a refusal this names every obstacle, clears those that it can, and
runs Helm again to see what lies behind them.
"""

import asyncio
from collections.abc import Sequence

from seatrial.installers.deletes import has_keep_policy, identity
from seatrial.kube import helm_releases as records
from seatrial.kube.causes import is_conversion_failure
from seatrial.kube.helm_releases import hook_events, with_release_metadata
from seatrial.model.crd import KIND, CrdDelivery
from seatrial.model.document import Document, Json, ObjectRef, as_dict, metadata_of, release_of
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Rule, Severity
from seatrial.model.release import CrdPolicy
from seatrial.model.rules.crds import ROLLBACK_BLOCKED
from seatrial.model.rules.releases import UNVERIFIED, UPGRADE_FAILS
from seatrial.model.text import join_names
from seatrial.rehearsal.observer import ReleaseContents
from seatrial.rehearsal.releases.chart import LocalChart
from seatrial.rehearsal.releases.helm_calls import Attempt, SandboxHelm, next_step
from seatrial.rehearsal.releases.installer import SandboxInstaller, crds_in, document_of
from seatrial.rehearsal.releases.live import LiveCluster
from seatrial.rehearsal.releases.refusals import (
    Refusal,
    rollback_findings,
    unowned_finding,
    upgrade_findings,
)
from seatrial.rehearsal.releases.secret_mask import decisive_differences
from seatrial.sources.chart_schemas import incomplete_schemas

# A lookup can depend on what an earlier one found.
_MOST_DRY_RUNS = 4
_NEEDS_SECRETS = (
    "What the chart renders depends on the values of a Secret that it looks up. It could give them away in the report, "
    "so its upgrade was not tried."
)
_DRY_RUN_FIX = "If you trust the chart, run `helm upgrade --dry-run=server`, or try the upgrade in a spare cluster."


class HelmRunner(SandboxInstaller):
    """Set `old_chart` and `new_chart` first, for each side that is a chart."""

    old_chart: LocalChart | None = None
    new_chart: LocalChart | None = None
    # The old release looked these up too.
    _known_lookups: frozenset[str] = frozenset()
    # The sandbox holds the old release as Helm really recorded it, so a rollback means something.
    _has_real_start = False
    _has_new_record = False

    @property
    def _helm(self) -> SandboxHelm:
        return SandboxHelm(self.store, self.release.namespace, self.release.name)

    async def install(self) -> None:
        chart, old = self.old_chart, self.release.old
        assert chart
        self._has_real_start = True
        flags = ["--disable-openapi-validation", "--skip-crds"]
        await self._apply_crds_folder(chart, old, chart.install.crds or CrdPolicy.CREATE)
        attempt = await self._helm.change("install", chart, flags)
        if not attempt.record:
            await self._render(chart, old)
            await self._clear_the_way(chart, old, is_new=False)
            attempt = await self._helm.change("install", chart, flags, forces_conflicts=True)
        if attempt.record:
            await self._read(chart, old, attempt.record)
        self._known_lookups = frozenset(await self._lookups(attempt))
        if attempt.error:
            await self._install_without_helm(attempt)

    async def _install_without_helm(self, attempt: Attempt) -> None:
        """The cluster has the release although Helm cannot install it today, as when an API has gone since."""
        assert attempt.error and self.old_chart
        old = self.release.old
        if not await self.unserved(old.manifests):
            message = f"The old release was put into the sandbox without Helm, which refuses it: {attempt.cause}"
            self._report(UNVERIFIED, message, variant="old release")
        for document in old.manifests:
            reply = await self.store.create(self._marked(document.data), "helm")
            if reply and reply.status not in (201, 409):
                self.refused_before.append(Refusal(document, reply))
        await self.store.await_served(crd.data for crd in crds_in(old.manifests).values())
        await self._helm.write_record([one.data for one in old.manifests])
        old.record = {"config": as_dict(old.record).get("config")}

    async def start_from_cluster(self) -> None:
        """Copies the live release. If the cluster has none of this name, the new one is a first install."""
        release, cluster = self.release, self.cluster
        assert self.new_chart
        record = cluster and await cluster.copy_records(self.store, self.new_chart.install)
        if not (cluster and record):
            return
        self._has_real_start = release.is_live = True
        old, contents = release.old, records.manifests_of(record)
        old.record = record
        await cluster.copy_apis(
            self.store, " ".join({one["apiVersion"] for one in (*contents.manifests, *contents.hooks)})
        )
        old.manifests, old.hooks = [
            await self.store.with_namespaces((Document(data, cluster.origin) for data in part), release.namespace)
            for part in (contents.manifests, contents.hooks)
        ]
        await cluster.copy_objects(self.store, (ObjectRef.of(one.data) for one in (*old.manifests, *old.hooks)))

    async def start_from_objects(self) -> None:
        """The old side is no chart. What a dump marks as this release's goes into a record, which Helm starts from."""
        release = self.release
        if release.change.old.cluster_version:
            message = "No Helm release of this chart could be found or read in the cluster, so only its CRDs are known."
            fix = "Name it with --release NAMESPACE/NAME, as a user who may read the Secrets there."
            self._report(UNVERIFIED, message, fix, "not found")
        documents = release.old.manifests or [document_of(crd) for crd in release.old.crds.values()]
        own = [one for one in documents if release_of(one.data) == (release.namespace, release.name)]
        # A file says nothing of who owns the object in the cluster.
        for document in (one for one in documents if "uid" not in metadata_of(one.data)):
            await self._adopt(document)
        release.old.manifests = documents
        await self._helm.write_record([_as_written(one.data) for one in own])

    async def upgrade(self) -> None:
        chart, release, new = self.new_chart, self.release, self.release.new
        assert chart
        is_upgrade = await self._helm.has_record()
        verb = "upgrade" if is_upgrade else "install"
        policy = chart.install.crds or (CrdPolicy.SKIP if is_upgrade else CrdPolicy.CREATE)
        flags = ["--reset-values"] if is_upgrade else ["--skip-crds"]
        flags += self._helm.replace_flags if chart.install.replaces and is_upgrade else []
        # Only a live release says who owns each field.
        forces = chart.install.forces_conflicts or not self._has_real_start
        unread = None
        try:
            await self._apply_crds_folder(chart, new, policy)
        except SeatrialError as error:
            unread = error
        if self.cluster and not await self._prepare_from(self.cluster, verb, chart, flags):
            release.not_tried = release.finding(UNVERIFIED, _NEEDS_SECRETS, _DRY_RUN_FIX, "secrets")
            return
        attempt = await self._helm.change(verb, chart, flags, forces)
        if not attempt.record and await self._clear_the_way_for_new(chart, attempt, flags):
            attempt = await self._helm.change(verb, chart, flags, forces_conflicts=True)
        if attempt.record:
            await self._read(chart, new, attempt.record)
            release.is_rendered = True
        await self._explain(attempt, chart)
        await self.require_namespaces()
        if unread and attempt.record:
            self._report(UNVERIFIED, f"The CRDs in its crds/ folder were not checked: {unread}", variant="crds")
        if any(one.severity is Severity.ERROR for one in self.findings):
            release.upgrades = False
        elif attempt.error is None:
            release.upgrades = True
        # A failure that is only the sandbox's says nothing about the rollback.
        self._has_new_record = attempt.record is not None and release.upgrades is not None
        release.deleted += await attempt.deleted([*new.hooks, *release.old.hooks, *release.old.manifests])
        if attempt.error and release.is_rendered and self._has_real_start:
            release.deleted += await self._left_to_delete()

    async def roll_back(self) -> None:
        release = self.release
        if not (self._has_real_start and self._has_new_record):
            return
        chart = self.new_chart
        assert chart
        attempt = await self._helm.roll_back(as_dict(release.old.record), chart, self._recorded())
        release.rolls_back = attempt.error is None
        if attempt.error:
            refusals = await attempt.refusals([*release.old.manifests, *release.old.hooks])
            certain = [one for one in refusals if not is_conversion_failure(one.reply)]
            self.findings += rollback_findings(certain)
            if refusals and not certain:
                release.rolls_back = None
                message = "`helm rollback` needs a conversion webhook, and none runs in the sandbox."
                self._report(UNVERIFIED, message, "Try the rollback in a spare cluster.", "rollback")
            elif not refusals:
                fix = "To go back, run `helm upgrade` with the old chart and its values."
                self._report(ROLLBACK_BLOCKED, f"`helm rollback` fails: {attempt.cause}", fix)

    async def uninstall(self) -> None:
        release = self.release
        assert self.old_chart
        attempt = await self._helm.uninstall(self.old_chart, self._recorded())
        release.upgrades, release.is_rendered = attempt.error is None, True
        release.deleted += await attempt.deleted([*release.old.hooks, *release.old.manifests])
        if attempt.error:
            self._report(UPGRADE_FAILS, f"`helm uninstall` fails: {attempt.cause}")

    def _recorded(self) -> list[object]:
        """Returns the values and the manifests of both sides, which no message may quote."""
        sides = self.release.old, self.release.new
        manifests = [one.data for side in sides for one in (*side.manifests, *side.hooks)]
        # A CRD's descriptions would hide every word.
        return [
            *(as_dict(side.record).get("config") for side in sides),
            *(data for data in manifests if data["kind"] != KIND),
        ]

    async def _apply_crds_folder(self, chart: LocalChart, side: ReleaseContents, policy: CrdPolicy) -> None:
        """Helm would do this itself at an install, but then sleeps for seconds. Flux does it by itself too."""
        documents = await chart.read_crds_folder(self.run.kube_version, await self.store.api_types())
        folder = crds_in(documents, CrdDelivery.CRDS_FOLDER)
        is_new, was_installed = side is self.release.new, self.release.old.crds.keys() & folder.keys()
        # A release that never installs them gets its CRDs from elsewhere.
        if chart.install.crds is CrdPolicy.SKIP and not (is_new and (was_installed or self._installs_crds())):
            return
        side.crds |= folder
        if policy is CrdPolicy.SKIP:
            return
        present = {name for name, crd in folder.items() if await self.store.get(ObjectRef.of(crd.data))}
        wanted = [crd for name, crd in folder.items() if policy is CrdPolicy.REPLACE or name not in present]
        if not is_new:
            await self.store.restore_crds([crd.data for crd in wanted])
            return
        replies = [(crd, await self.store.apply(crd.data, "helm")) for crd in wanted]
        self.findings += upgrade_findings(Refusal(document_of(crd), one) for crd, one in replies if one and not one.ok)
        await self.store.await_served(crd.data for crd, reply in replies if reply and reply.ok)

    def _installs_crds(self) -> bool:
        return bool(self.old_chart and self.old_chart.install.crds is not CrdPolicy.SKIP)

    async def _prepare_from(self, cluster: LiveCluster, verb: str, chart: LocalChart, flags: Sequence[str]) -> bool:
        """Copies what Helm reads. Returns False if the chart needs the real values of a Secret.

        A dry run shows what `lookup` asks for, and which of the new objects Helm expects not to exist.
        """
        namespace = self.release.namespace
        for _ in range(_MOST_DRY_RUNS):
            attempt = await self._helm.dry_run(verb, chart, flags)
            hooks = chart.documents_of({"hooks": attempt.record.get("hooks")})[1] if attempt.record else []
            hooks = await self.store.with_namespaces(hooks, namespace)
            await cluster.copy_objects(self.store, (ObjectRef.of(one.data) for one in hooks))
            if not await cluster.copy_read(self.store, attempt.misses):
                break
        if not cluster.secrets.refs:
            return True
        if attempt.names_unowned_object:
            flags = [*flags, "--take-ownership"]
            attempt = await self._helm.dry_run(verb, chart, flags)
        if attempt.record:
            manifests = (await asyncio.to_thread(chart.documents_of, attempt.record))[0]
            rendered = await self.store.with_namespaces([*manifests, *hooks], namespace)
            await cluster.unmask_known(self.store, (namespace, self.release.name), rendered)
        return not attempt.reads_secrets or await self._does_without_secrets(cluster, attempt, chart, flags)

    async def _does_without_secrets(
        self, cluster: LiveCluster, masked: Attempt, chart: LocalChart, flags: Sequence[str]
    ) -> bool:
        """This answer is all that leaves the one render which sees the real values."""
        async with cluster.real_secrets(self.store):
            real = await self._helm.dry_run(masked.verb, chart, flags)
        if not (real.record and masked.record):
            return not (real.record or masked.record)
        expected = records.manifests_of(masked.record)
        differences = decisive_differences(expected, records.manifests_of(real.record))
        if differences and (again := (await self._helm.dry_run(masked.verb, chart, flags)).record):
            # What is random differs anyway.
            differences -= decisive_differences(expected, records.manifests_of(again))
        return not differences

    async def _render(self, chart: LocalChart, side: ReleaseContents) -> None:
        """Fills in a side for which Helm wrote no record."""
        rendered = await chart.render(self.run.kube_version, await self.store.api_types())
        documents = [one for one, delivery in rendered if delivery is not CrdDelivery.CRDS_FOLDER]
        manifests = [one for one in documents if not hook_events(one.data)]
        if chart.install.post_renderer:
            manifests = await asyncio.to_thread(chart.post_rendered, manifests)
        await self._fill(side, manifests, [one for one in documents if hook_events(one.data)])

    async def _read(self, chart: LocalChart, side: ReleaseContents, record: Json) -> None:
        # The chart's files are most of a record, and twenty records must fit into memory.
        side.record = record | {"chart": {key: record["chart"].get(key) for key in ("metadata", "values")}}
        await self._fill(side, *await asyncio.to_thread(chart.documents_of, record))

    async def _fill(self, side: ReleaseContents, manifests: list[Document], hooks: list[Document]) -> None:
        folder = {name: crd for name, crd in side.crds.items() if crd.delivery is CrdDelivery.CRDS_FOLDER}
        side.crds = folder | crds_in(hooks) | crds_in(manifests, CrdDelivery.TEMPLATE)
        side.manifests = await self.store.with_namespaces(manifests, self.release.namespace, side.crds.values())
        side.hooks = await self.store.with_namespaces(hooks, self.release.namespace, side.crds.values())

    async def _clear_the_way_for_new(self, chart: LocalChart, attempt: Attempt, flags: Sequence[str]) -> bool:
        # Unlike a render with no server, this one answers `lookup`. Helm before 3.17 lacks the flag.
        if attempt.names_unowned_object:
            attempt = await self._helm.dry_run(attempt.verb, chart, [*flags, "--take-ownership"])
        if attempt.record:
            await self._fill(self.release.new, *await asyncio.to_thread(chart.documents_of, attempt.record))
        else:
            try:
                await self._render(chart, self.release.new)
            except SeatrialError:
                return False
        self.release.is_rendered = True
        if self.cluster:
            refs = [ObjectRef.of(one.data) for one in self.release.new.manifests]
            await self.cluster.copy_objects(self.store, [ref for ref in refs if not await self.store.get(ref)])
        return await self._clear_the_way(chart, self.release.new, is_new=True)

    async def _clear_the_way(self, chart: LocalChart, side: ReleaseContents, is_new: bool) -> bool:
        """Serves the kinds that are missing, and hands over what others own. Returns whether it changed anything."""
        hooks = [one for one in side.hooks if "test" not in hook_events(one.data)]
        is_changed = await self.serve_other_kinds([*side.manifests, *hooks], is_new)
        unserved = await self.unserved(side.manifests)
        if is_new:
            gone = await self.unserved(self.release.old.manifests) if self._has_real_start else []
            self.findings += [await self.unserved_finding(one, is_installed=True) for one in gone]
            self.findings += [await self.unserved_finding(one) for one in unserved]
        # Helm cannot write an object in the same step as its CRD.
        kinds = {identity(ObjectRef.of(one.data))[:2] for one in unserved}
        if needed := [crd for crd in side.crds.values() if (crd.group, crd.kind) in kinds]:
            await self.store.install_crds([self._marked(crd.data) for crd in needed], "helm")
            is_changed = True
        installed = {ObjectRef.of(one.data) for one in self.release.old.manifests if is_new and self._has_real_start}
        flags = " ".join(["--take-ownership", *await self._helm.conflict_flags()])
        for document in side.manifests:
            ref = ObjectRef.of(document.data)
            live = None if ref in installed else await self.store.get(ref)
            if live and live != self._marked(live):
                if is_new and not chart.install.takes_ownership:
                    is_certain = self._has_real_start or not chart.install.is_name_assumed
                    self.findings.append(unowned_finding(document, live, flags, is_certain))
                await self._adopt(document)
                is_changed = True
        return is_changed

    def _marked(self, data: Json) -> Json:
        return with_release_metadata(data, self.release.namespace, self.release.name)

    async def _adopt(self, document: Document) -> None:
        await self.store.patch(ObjectRef.of(document.data), self._marked({"metadata": {}}))

    async def _explain(self, attempt: Attempt, chart: LocalChart) -> None:
        """Reports why Helm failed, and what its result rests on that is not known."""
        lookups = await self._lookups(attempt)
        # What the old chart asked for too has the same effect as before, unless it now guards data in another way.
        if self.old_chart and chart.guards_of_data <= self.old_chart.guards_of_data:
            lookups = [one for one in lookups if one not in self._known_lookups]
        if lookups and chart.lookups_matter:
            message = f"The chart looks up {join_names(lookups, 3)}, which only your cluster can answer."
            self._report(UNVERIFIED, message, variant="lookup")
        # The defaults of a chart in a folder may be edited, and nobody has installed them yet.
        has_own_values = chart.values or chart.values.installed or chart.path.is_dir()
        schemas = join_names(await asyncio.to_thread(incomplete_schemas, chart.path), 2)
        if schemas and has_own_values:
            message = f"{schemas} may refer to a file or an address, and the values were not held to that part."
            self._report(UNVERIFIED, message, "If you trust the chart, run `helm template` with your values.", "schema")
        elif schemas:
            self.run.not_checked.append(f"the defaults of {self.release} against all that {schemas} refers to")
        if attempt.error is None:
            return
        if attempt.record:
            refusals = await attempt.refusals([*self.release.new.hooks, *self.release.new.manifests])
            if refusals:
                refusals += await attempt.later_refusals(self.release.new.manifests)
                self.findings += upgrade_findings(refusals, self.refused_before)
                return
        elif attempt.names_unserved_kind and any("unserved" in one.variant for one in self.findings):
            return
        message = f"`helm {attempt.verb}` fails: {attempt.cause}"
        is_uncertain = not self.release.is_rendered and (lookups or "error calling lookup" in attempt.error.stderr)
        if is_uncertain and self.cluster is None:
            self.findings = [one for one in self.findings if one.variant != f"{self.release} lookup"]
            self._report(UNVERIFIED, f"{message.rstrip('.')}. That may be for want of what it looks up in a cluster.")
        else:
            self._report(UPGRADE_FAILS, message, next_step(attempt.error.stderr, self.release, bool(self.cluster)))

    async def _lookups(self, attempt: Attempt) -> list[str]:
        """Returns what the chart asked for, beside its own objects, and the sandbox could not answer."""
        if self.cluster:
            return []
        sides = (self.release.old, self.release.new)
        own = {identity(ObjectRef.of(one.data)) for side in sides for one in (*side.manifests, *side.hooks)}
        found = []
        for event in attempt.misses:
            if (ref := await self.store.ref_of_event(event)) and identity(ref) not in own:
                found.append(str(ref) if ref.name else f"all {event.resource}")
        return list(dict.fromkeys(found))

    async def _left_to_delete(self) -> list[Document]:
        """A failed upgrade deletes nothing. These go once its cause is removed, and must not come as a surprise."""
        staying = {identity(ObjectRef.of(one.data)) for one in (*self.release.new.manifests, *self.release.deleted)}
        found = []
        for document in self.release.old.manifests:
            ref = ObjectRef.of(document.data)
            live = None if identity(ref) in staying else await self.store.get(ref)
            if live and not has_keep_policy(live):
                found.append(document)
        return found

    def _report(self, rule: Rule, message: str, fix: str = "", variant: str = "") -> None:
        self.findings.append(self.release.finding(rule, message, fix, variant))


def _as_written(live: Json) -> Json:
    metadata = {key: value for key, value in live["metadata"].items() if key in ("name", "namespace")}
    return {key: value for key, value in live.items() if key != "status"} | {"metadata": metadata}
