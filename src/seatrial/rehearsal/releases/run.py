"""The order of a run: every old release is installed, the objects are loaded, and each release is upgraded."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from seatrial.installers.deletes import Identity
from seatrial.kube.client import NO_RETRIES, Client
from seatrial.kube.concurrency import cancel, for_each
from seatrial.kube.objects import ObjectClient, in_namespace
from seatrial.model import crd as crds
from seatrial.model.crd import Crd, CrdDelivery
from seatrial.model.document import ObjectRef
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding, Severity
from seatrial.model.ledger import Ledger
from seatrial.model.paths import FieldPath
from seatrial.model.progress import Progress
from seatrial.model.release import ChartInstall, CrdPolicy, ManifestInstall, SourceSummary
from seatrial.model.rules.crds import REMOVED
from seatrial.model.rules.releases import UNVERIFIED
from seatrial.model.text import join_names
from seatrial.programs.scratch import private_folder
from seatrial.rehearsal.observer import LoadedObject, Observer, ReleaseContents, ReleaseRun, RunContext
from seatrial.rehearsal.releases.chart import LocalChart
from seatrial.rehearsal.releases.helm import HelmRunner
from seatrial.rehearsal.releases.hooks import account_for_hooks
from seatrial.rehearsal.releases.installer import SandboxInstaller, crds_in
from seatrial.rehearsal.releases.live import LiveCluster
from seatrial.rehearsal.releases.manifests import ManifestApplier
from seatrial.rehearsal.releases.outcome import changes_of, deletion_findings, differing_paths, result_of_run
from seatrial.rehearsal.releases.store import Store
from seatrial.rehearsal.results import RELEASES, ReleaseResult
from seatrial.rehearsal.scenario import ReleaseChange, Scenario
from seatrial.sandbox.binaries import DEFAULT_MINOR
from seatrial.sandbox.release import open_release_sandbox
from seatrial.schema.compare import has_same_content, skipped_crd_finding
from seatrial.sources.objects import ObjectRole, SourceObject

# Only an admission policy needs every object. These are enough to show that a chart collides with one.
_SAMPLE_OF_OBJECTS = 1000
_LOADED_AT_ONCE = 200


@contextlib.asynccontextmanager
async def open_run(
    scenario: Scenario, observers: Sequence[Observer], ledger: Ledger, progress: Progress
) -> AsyncIterator["Run"]:
    """Writes to nothing but a sandbox, which is gone at the end with all that was copied into it."""
    async with contextlib.AsyncExitStack() as stack:
        sandbox = await stack.enter_async_context(
            open_release_sandbox(scenario.state.version, progress, cluster_ips=scenario.cluster_ips)
        )
        cluster = None
        if scenario.state.cluster:
            cluster = LiveCluster(await stack.enter_async_context(Client(scenario.state.cluster)))
        releases = [_release_run(change) for change in scenario.changes if change.is_run]
        context = RunContext(sandbox, scenario, ledger, progress, releases)
        yield Run(context, observers, cluster, stack.enter_context(private_folder()), stack)


def _release_run(change: ReleaseChange) -> ReleaseRun:
    install = change.new.install or change.old.install
    assert install
    # A chart on either side names the release.
    chart = next((one for one in (install, change.old.install) if isinstance(one, ChartInstall)), None)
    name = chart.name if chart else (change.new if change.new.install else change.old).name
    old = ReleaseContents(change.old.install, crds={} if change.old.install else dict(change.old.crds))
    return ReleaseRun(change, (chart or install).namespace, name, old, ReleaseContents(change.new.install))


class Run:
    """Call `install`, `upgrade` and `roll_back` in this order."""

    _store: Store

    def __init__(
        self,
        context: RunContext,
        observers: Sequence[Observer],
        cluster: LiveCluster | None,
        scratch: Path,
        stack: contextlib.AsyncExitStack,
    ) -> None:
        self.context, self._observers, self._cluster = context, observers, cluster
        self._scratch, self._stack = scratch, stack
        self.findings: list[Finding] = []
        self._charts: dict[int, LocalChart] = {}
        self._helm: dict[int, HelmRunner] = {}
        self._appliers: dict[int, ManifestApplier] = {}
        # Nothing more is tried on a release once one of its steps could not be run.
        self._broken: set[int] = set()

    async def install(self) -> None:
        context = self.context
        context.progress.stage("Starting the sandbox")
        for release in context.releases:
            context.ledger.open(RELEASES, id(release), release.finding(UNVERIFIED, "Its installer was not run."))
            async with self._step(release):
                await self._fetch(release)
        reading = asyncio.create_task(self._read_ahead())
        self._stack.push_async_callback(cancel, reading)
        context.kube_version = await context.sandbox.version()
        client = await self._stack.enter_async_context(Client(context.sandbox.plane.target, NO_RETRIES))
        self._store = Store(context.sandbox, ObjectClient(client))
        await self._add_what_exists()
        for observer in self._observers:
            self.findings += await observer.prepare(context)
        for release in self._each(context.releases, "Installing"):
            async with self._step(release):
                await self._install(release)
                await self._store.add_namespaces(ObjectRef.of(one.data).namespace for one in release.old.manifests)
            for observer in self._observers:
                self.findings += await observer.installed(context, release)
        context.api_versions = await self._store.api_types()
        await self._load_objects()
        for observer in self._observers:
            self.findings += await observer.loaded(context)

    async def upgrade(self) -> None:
        context = self.context
        for release in self._each(context.releases, "Upgrading"):
            async with self._step(release):
                installer = self._installer(release, release.new if release.new.install else release.old)
                await (installer.upgrade() if release.new.install else installer.uninstall())
                self._account_for(release)
                await self._store.await_served(crd.data for crd in await self._written_crds(release))
            for observer in self._observers:
                self.findings += await observer.upgraded(context, release)
        for release in context.releases:
            await self._settle_crds(release)
        for observer in self._observers:
            self.findings += await observer.all_upgraded(context)
        if self._cluster:
            # Helm is done with the new charts. A password that one has only passed on is no change.
            unmasked = self._cluster.secrets.unmasked
            for new in (release.new for release in context.releases if release.is_live):
                new.manifests = [replace(one, data=unmasked(one.data)) for one in new.manifests]

    async def roll_back(self) -> list[ReleaseResult]:
        context = self.context
        for release in context.releases[::-1]:
            if id(release) not in self._broken and release.new.install:
                async with self._step(release):
                    await self._installer(release, release.new).roll_back()
            for observer in self._observers:
                self.findings += await observer.rolled_back(context, release)
        for installer in (*self._helm.values(), *self._appliers.values()):
            self._take_findings(installer)
        if self._cluster and self._cluster.forbidden:
            message = f"You may not read {join_names(self._cluster.forbidden, 3)}, so the sandbox lacks that."
            finding = context.releases[0].finding(UNVERIFIED, message, "Run this as a user who may.", "forbidden")
            context.ledger.open(RELEASES, finding.id, finding)
        return [result_of_run(release, await self._changed(release)) for release in context.releases]

    def scenario(self) -> Scenario:
        """Returns the scenario with the CRDs that the releases really have."""
        scenario = self.context.scenario
        runs = {id(release.change): release for release in self.context.releases}
        installed, changes = dict(scenario.state.crds), []
        for change in scenario.changes:
            if release := runs.get(id(change)):
                old, new = (self._selected(side.crds) for side in (release.old, release.new))
                installed |= {
                    name: crd for name, crd in old.items() if name not in installed or not installed[name].is_live
                }
                change = ReleaseChange(replace(change.old, crds=old), replace(change.new, crds=new))
            changes.append(change)
        return replace(scenario, state=replace(scenario.state, crds=installed), changes=changes)

    def _selected(self, found: dict[str, Crd]) -> dict[str, Crd]:
        groups = self.context.scenario.groups or ["*"]
        return {name: crd for name, crd in found.items() if any(fnmatchcase(crd.group, one) for one in groups)}

    def _each(self, releases: Sequence[ReleaseRun], doing: str) -> Iterator[ReleaseRun]:
        for number, release in enumerate(releases, 1):
            if id(release) not in self._broken:
                count = f" ({number} of {len(releases)})" if len(releases) > 1 else ""
                self.context.progress.stage(f"{doing} {release.name} in the sandbox{count}")
                yield release

    @contextlib.asynccontextmanager
    async def _step(self, release: ReleaseRun) -> AsyncIterator[None]:
        """One release that cannot be run must not keep the others of a repository from being checked."""
        try:
            yield
        except SeatrialError as error:
            if self.context.scenario.is_named:
                raise
            self._broken.add(id(release))
            finding = release.finding(
                UNVERIFIED, f"Its installer could not be run: {error}", "Correct that, and check again."
            )
            self.context.ledger.open(RELEASES, id(release), finding)

    async def _fetch(self, release: ReleaseRun) -> None:
        for side in (release.old, release.new):
            if isinstance(side.install, ChartInstall):
                chart = await asyncio.to_thread(LocalChart, side.install, self._scratch / str(len(self._charts)))
                self._charts[id(side)], side.install = chart, chart.install

    async def _read_ahead(self) -> None:
        """Reads each crds/ folder while the server and Helm work. What fails here is tried again in its turn."""
        state = self.context.scenario.state
        sides = [*(one.old for one in self.context.releases), *(one.new for one in self.context.releases)]
        for chart in filter(None, (self._charts.get(id(side)) for side in sides)):
            with contextlib.suppress(SeatrialError):
                await chart.read_crds_folder(state.version or f"1.{DEFAULT_MINOR}.0", tuple(state.api_versions))

    def _installer(self, release: ReleaseRun, side: ReleaseContents) -> SandboxInstaller:
        arguments = self.context, self._store, release, self._cluster
        if isinstance(side.install, ManifestInstall):
            return self._appliers.setdefault(id(release), ManifestApplier(*arguments))
        return self._helm_of(release)

    def _helm_of(self, release: ReleaseRun) -> HelmRunner:
        helm = self._helm.setdefault(id(release), HelmRunner(self.context, self._store, release, self._cluster))
        helm.old_chart, helm.new_chart = self._charts.get(id(release.old)), self._charts.get(id(release.new))
        return helm

    def _text(self) -> str:
        """Returns a text that names each API group and kind that a release could use."""
        texts = {chart.text for chart in self._charts.values()}
        for side in (side for release in self.context.releases for side in (release.old, release.new)):
            documents = side.install.documents if isinstance(side.install, ManifestInstall) else side.manifests
            texts |= {f"{one.data['apiVersion']} {one.data['kind']}" for one in documents}
        return "\n".join(texts)

    async def _add_what_exists(self) -> None:
        state, store, text = self.context.scenario.state, self._store, self._text()
        brought = {name for release in self.context.releases if release.old.install for name in release.change.old.crds}
        await store.restore_crds([crd.data for name, crd in state.crds.items() if name not in brought])
        if self._cluster:
            await self._cluster.copy_apis(store, text)
        others = [crd for name, crd in crds_in(state.existing).items() if name not in state.crds and crd.group in text]
        await store.add_other_crds(others)
        await store.add_stand_ins(map(_api_type, state.api_versions))
        await store.add_existing([one for one in state.existing if one.data["kind"] != crds.KIND])

    async def _install(self, release: ReleaseRun) -> None:
        is_there = bool(release.old.install or release.old.crds)
        if release.old.install:
            await self._installer(release, release.old).install()
        if isinstance(release.new.install, ChartInstall) and not isinstance(release.old.install, ChartInstall):
            helm = self._helm_of(release)
            if self._cluster:
                await helm.start_from_cluster()
            elif is_there:
                await helm.start_from_objects()
        if is_there and not self._cluster:
            await self._store.add_namespaces([release.namespace])

    async def _load_objects(self) -> None:
        context, real = self.context, self.scenario()
        if real.state.objects is None or not real.state.crds:
            return
        context.progress.stage("Loading the objects")
        # What cannot be read is reported when the objects are checked.
        before = Scenario(replace(real.state, summary=SourceSummary()), [])
        most = None if "AdmissionPolicy" in self._text() else _SAMPLE_OF_OBJECTS
        batch: list[SourceObject] = []
        with contextlib.suppress(SeatrialError):
            async with contextlib.aclosing(real.state.objects.stream(before)) as stream:
                async for found in stream:
                    if found.role not in (ObjectRole.OWNER_VIEW, ObjectRole.LAST_APPLIED):
                        batch.append(found)
                    if len(batch) == _LOADED_AT_ONCE:
                        await for_each(batch, self._load)
                        batch.clear()
                    if most and len(context.objects) >= most:
                        break
        await for_each(batch, self._load)
        if not self._cluster:
            await self._store.add_namespaces(one.ref.namespace for one in context.objects)

    async def _load(self, found: SourceObject) -> None:
        data = found.document.data
        data = in_namespace(data, (ObjectRef.of(data).namespace or "default") if found.crd.namespaced else None)
        ref = ObjectRef.of(data)
        # An object that a release ships is there already, and belongs to it.
        if not await self._store.get(ref):
            if found.role is ObjectRole.LIVE and ref.name:
                await self._store.restore(data)
            elif not ((reply := await self._store.apply(data)) and reply.ok):
                return
        self.context.objects.append(LoadedObject(ref, found.crd.name, found.document))
        self.context.progress.advance()

    def _account_for(self, release: ReleaseRun) -> None:
        ledger = self.context.ledger
        if release.is_rendered:
            ledger.close(RELEASES, id(release))
        elif release.not_tried:
            ledger.open(RELEASES, id(release), release.not_tried)
        else:
            message = "The new release could not be rendered, so its CRDs and your objects were not checked."
            ledger.open(
                RELEASES, id(release), release.finding(UNVERIFIED, message, "Check again once it renders.", "CRDs")
            )
        self.findings += deletion_findings(release)

    async def _written_crds(self, release: ReleaseRun) -> list[Crd]:
        """The next release may need them, and a cluster would have had time to serve them."""
        return list(crds_in(release.new.manifests).values()) if release.upgrades else []

    async def _settle_crds(self, release: ReleaseRun) -> None:
        """Holds the CRDs of the release against what the sandbox has now."""
        old, new, change = release.old, release.new, release.change
        if id(release) in self._broken or not release.is_rendered:
            old.crds = old.crds or dict(change.old.crds)
            new.crds = dict(change.new.crds or old.crds)
            return
        chart = self._charts.get(id(new))
        if chart is None:
            return
        is_hooked = chart.install.runs_hooks and account_for_hooks(release, self.context.ledger)
        written = {name for other in self.context.releases for name in crds_in(other.new.manifests)}
        for name, crd in list(new.crds.items()):
            if crd.delivery is CrdDelivery.TEMPLATE:
                continue
            # Another release, or something out of sight, provides the CRD that counts.
            if name in written or (name in self._store.other_crds and name not in old.crds):
                del new.crds[name]
                continue
            live = await self._store.get(ObjectRef.of(crd.data))
            is_skipped = not live or not has_same_content(Crd(live, crd.origin), crd)
            if is_skipped and not is_hooked and chart.install.crds is not CrdPolicy.REPLACE:
                self.findings.append(skipped_crd_finding(crd))
        deleted = {ObjectRef.of(one.data).name for one in release.deleted if one.data["kind"] == crds.KIND}
        for name in old.crds.keys() - new.crds.keys() - written - deleted:
            # The chart still has it, but behind a value or a lookup. So its operator still uses it.
            if f"name: {name}" in chart.text:
                new.crds[name] = old.crds[name]
                message = (
                    "The release no longer manages this CRD. It stays in the cluster as it is, and gets no update."
                )
                fix = "Set the value that installs the CRDs, unless something else now does that."
                where = {"crd": name, "location": old.crds[name].origin.start}
                self.findings.append(REMOVED.finding(message, fix=fix, severity=Severity.WARNING, **where))

    def _take_findings(self, installer: SandboxInstaller) -> None:
        for finding in installer.findings:
            if finding.unverified:
                self.context.ledger.open(RELEASES, finding.id, finding)
            else:
                self.findings.append(finding)

    async def _changed(self, release: ReleaseRun) -> list[Identity]:
        """A field that differs between two renders of one chart is random, such as a password, and is no change."""
        changes, chart = changes_of(release), self._charts.get(id(release.new))
        unsure = [paths for paths in changes.values() if not any(path[:2] == ("metadata", "labels") for path in paths)]
        if not (chart and chart.is_random and any(map(_may_be_random, unsure))):
            return list(changes)
        renders = []
        with contextlib.suppress(SeatrialError):
            for _ in range(2):
                rendered = await chart.render(self.context.kube_version, self.context.api_versions)
                renders.append(await self._store.with_namespaces((one for one, _ in rendered), release.namespace))
        random = differing_paths(*renders) if len(renders) == 2 else {}
        return [key for key, paths in changes.items() if not set(paths) <= set(random.get(key, ()))]


def _may_be_random(paths: Sequence[FieldPath]) -> bool:
    """This spares two renders for an object that has plainly changed."""
    return not any(path[-1] == "image" or path[:2] == ("spec", "versions") for path in paths)


def _api_type(text: str) -> tuple[str, str]:
    """Splits GROUP/VERSION[/KIND]."""
    api_version, _, kind = text.rpartition("/")
    return (api_version, kind) if kind[:1].isupper() else (text, "")
