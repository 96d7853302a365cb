"""Loads a cluster's state into a runner, and then watches the operator or runs a plan's steps."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from seatrial.kube.client import APPLY_PATCH, MERGE_PATCH
from seatrial.kube.concurrency import for_each
from seatrial.kube.objects import applier_of
from seatrial.kube.resources import Resource
from seatrial.model.crd import Crd
from seatrial.model.document import Json, Location, Origin, as_dict, key_of
from seatrial.model.findings import Finding
from seatrial.model.managed_fields import managed_entries, version_of
from seatrial.model.progress import Progress
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.rehearsal.health import Health, ObjectKey, await_reconciled, read_by_keys, unreconciled_finding
from seatrial.rehearsal.logs import relevant_lines
from seatrial.rehearsal.runner import OperatorRunner, SandboxRunner
from seatrial.rehearsal.snapshot import ClusterSnapshot
from seatrial.rewrite.content import content_of
from seatrial.rewrite.crd_install import install, without_server_fields, without_validation
from seatrial.rewrite.crds import set_stored_versions
from seatrial.rewrite.transient import retry_transient
from seatrial.sandbox.session import SandboxSession

_COPIED_METADATA = ("name", "namespace", "labels", "annotations", "finalizers")
# Steps get the CRDs as the runner's server has them. They raise UpgradeStoppedError if one of them fails.
Steps = Callable[[Mapping[str, Crd]], Awaitable[None]]
_LOG_LINES_KEPT = 10
_LOG_WITHHELD = "(The log is not shown, since the operator was given Secrets, values or an environment.)"


@dataclass(frozen=True)
class Observation:
    """What one release's operator made of one state."""

    crds: dict[str, Crd]
    # The operator was expected to reconcile this many objects.
    expected: int = 0
    failures: list[Finding] = field(default_factory=list)
    statuses: dict[ObjectKey, Json] = field(default_factory=dict)
    log: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class OperatorProbe:
    runner: OperatorRunner
    health: Health
    timeout: float
    # The operator writes no status for these kinds.
    passive_kinds: Collection[str]
    # These objects fail in the real cluster too, so nothing is expected of them.
    failing_uids: Collection[str]
    progress: Progress

    async def run_steps(self, state: ClusterSnapshot, steps: Steps) -> list[Finding]:
        """Returns why it failed. The steps begin only once the installed release has reconciled the state."""
        start = await self.observe(0, state, (), keeps_history=True)
        if start.failures:
            return start.failures
        try:
            await steps(start.crds)
        except UpgradeStoppedError as error:
            log = await self._log_excerpt(error.findings)
            return [replace(one, extra={"log": log} if log else {}) for one in error.findings]
        return []

    async def observe(
        self, release: int, state: ClusterSnapshot, sample: Collection[ObjectKey], keeps_history: bool = False
    ) -> Observation:
        """Waits until that release's operator has reconciled the state, and keeps each status in `sample`."""
        runner = self.runner
        crds: dict[str, Crd] = {}

        async def set_up() -> None:
            await runner.reset(release)
            crds.update(await _StateLoader(runner, state, keeps_history, self.progress).load())
            await runner.start()

        try:
            await retry_transient(set_up)
        except UpgradeStoppedError as error:
            self.progress.note(f"The rehearsal could not be set up: {error}")
            return Observation(crds, failures=error.findings, log=await self._log_excerpt(error.findings))
        if not runner.runs_operator:
            return Observation(crds)
        self.progress.stage("Waiting for the operator")
        expected = {
            name: (crd, self._expected_keys(state, name))
            for name, crd in crds.items()
            if self.health.has_status(crd) and crd.kind not in self.passive_kinds
        }
        not_ready = await await_reconciled(
            runner.client, expected, self.health, self.timeout, has_exited=runner.has_exited
        )
        failures = [unreconciled_finding(crds[name], key, one.reason) for (name, key), one in not_ready.items()]
        statuses = {}
        if not failures:
            for name in expected:
                async for data in read_by_keys(runner.client, crds[name], {key for crd, key in sample if crd == name}):
                    statuses[name, key_of(data["metadata"])] = as_dict(data.get("status"))
        count = sum(len(keys) for _, keys in expected.values())
        return Observation(crds, count, failures, statuses, await self._log_excerpt(failures))

    def _expected_keys(self, state: ClusterSnapshot, crd: str) -> set[str]:
        return {
            key_of(metadata)
            for metadata in (data["metadata"] for data in state.objects.of(crd))
            if metadata["uid"] not in self.failing_uids and not metadata.get("deletionTimestamp")
        }

    async def _log_excerpt(self, failures: Sequence[Finding]) -> list[str]:
        """Returns the lines that say most about the failures. They stay out of a plan."""
        if self.runner.has_secrets:
            return [_LOG_WITHHELD]
        names = [one.object.name for one in failures if one.object and one.object.name]
        return list(map(self.runner.redact, relevant_lines(await self.runner.log(), names, _LOG_LINES_KEPT)))


class _StateLoader:
    """Objects are written under a CRD that takes anything, since their own may refuse them by now."""

    def __init__(self, runner: OperatorRunner, state: ClusterSnapshot, keeps_history: bool, progress: Progress) -> None:
        """If it `keeps_history`, storedVersions and managedFields are copied too: a plan's steps depend on them."""
        self._runner, self._state, self._keeps_history, self._progress = runner, state, keeps_history, progress
        self._crds = {
            name: Crd(runner.adapt_crd(without_server_fields(crd), is_initial=True), Origin(Location()))
            for name, crd in state.crds.items()
        }
        self._versions = {name: self._version_to_store(crd) for name, crd in self._crds.items()}
        self._installed: dict[str, Crd] = {}
        # This maps the uid of each original to that of its copy.
        self._uids: dict[str, str] = {}

    async def load(self) -> dict[str, Crd]:
        """Returns the CRDs as the server then has them."""
        self._progress.stage("Mirroring", sum(self._state.objects.counts.get(name, 0) for name in self._crds) or None)
        if self._runner.runs_operator:
            await self._runner.create_namespaces({data["metadata"].get("namespace") for _, data in self._objects()})
        if isinstance(runner := self._runner, SandboxRunner) and not runner.runs_operator:
            # No controller watches, so the objects can go into etcd as they are. That saves two writes for each.
            await for_each(self._objects(), partial(self._restore, runner.sandbox))
        else:
            await for_each(self._crds.values(), self._install_permissive_crd)
            await for_each(self._objects(), self._create)
            await for_each(self._objects(), self._restore_owners)
        await for_each(self._crds.values(), self._install_crd)
        return self._installed

    def _objects(self) -> Iterator[tuple[Crd, Json]]:
        for name, crd in self._crds.items():
            for data in self._state.objects.of(name):
                if not data["metadata"].get("deletionTimestamp"):
                    yield crd, data

    def _version_to_store(self, crd: Crd) -> str:
        version = next(map(version_of, self._state.objects.of(crd.name)), None)
        return version if version and version in crd.versions else crd.storage_version

    async def _install_permissive_crd(self, crd: Crd) -> None:
        permissive = without_validation(crd, self._versions[crd.name])
        await install(self._runner.client, permissive, applier=applier_of(crd.data))

    async def _restore(self, sandbox: SandboxSession, entry: tuple[Crd, Json]) -> None:
        crd, data = entry
        metadata = {key: value for key, value in data["metadata"].items() if key != "resourceVersion"}
        await sandbox.restore(f"{crd.group}/{crd.plural}/{key_of(metadata)}", data | {"metadata": metadata})
        self._progress.advance()

    async def _create(self, entry: tuple[Crd, Json]) -> None:
        crd, data = entry
        metadata = {key: value for key, value in data["metadata"].items() if key in _COPIED_METADATA}
        body = {"apiVersion": f"{crd.group}/{self._versions[crd.name]}", "kind": crd.kind, "metadata": metadata}
        body |= content_of(data)
        # The status is left out, since only one that the operator writes here counts.
        created = await self._patch(crd, data, body, APPLY_PATCH)
        self._uids[data["metadata"]["uid"]] = created["metadata"]["uid"]
        self._progress.advance()

    async def _restore_owners(self, entry: tuple[Crd, Json]) -> None:
        crd, data = entry
        references = [
            reference | {"uid": self._uids.get(reference["uid"], reference["uid"])}
            for reference in data["metadata"].get("ownerReferences") or []
            if reference["uid"] in self._uids or await self._runner.keeps_owner(reference)
        ]
        if references:
            await self._patch(crd, data, {"metadata": {"ownerReferences": references}}, MERGE_PATCH)
        if self._keeps_history:
            await self._patch(crd, data, {"metadata": {"managedFields": managed_entries(data) or [{}]}}, MERGE_PATCH)

    async def _install_crd(self, crd: Crd) -> None:
        installed = await install(self._runner.client, crd.data, applier=applier_of(crd.data))
        stored = list(self._state.crds[crd.name].stored_versions)
        if self._keeps_history and len(stored) > 1:
            installed = await set_stored_versions(self._runner.client, installed, stored)
        self._installed[crd.name] = installed

    async def _patch(self, crd: Crd, data: Json, body: Json, content_type: str) -> Json:
        metadata = data["metadata"]
        path = Resource.of(crd, self._versions[crd.name]).path(metadata.get("namespace"), metadata["name"])
        reply = await self._runner.client.request(
            "PATCH", path, body, params={"fieldManager": "mirror"}, content_type=content_type, idempotent=True
        )
        return reply.require(f"mirror a {crd.kind}")
