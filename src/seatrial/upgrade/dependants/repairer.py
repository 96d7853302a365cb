"""Writes repairs to the cluster. Each can be repeated, and none overwrites another writer.

A Helm release is edited in place, in every revision, so that `helm rollback` works afterwards too. Helm reads a record
before it says that it is at work, and writes the same record back at its end. So the history is looked at before each
write and after the last, and the repair starts over if Helm has been there.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from seatrial.kube import helm_releases as records
from seatrial.kube.client import Client
from seatrial.kube.concurrency import for_each
from seatrial.kube.helm_releases import DamagedRecordError, Revision
from seatrial.kube.resources import Resource
from seatrial.kube.response import ApiError, Response
from seatrial.kube.waiting import WaitTimeoutError, retry_on_conflict, wait_until
from seatrial.model.document import Json
from seatrial.model.findings import Finding
from seatrial.model.managed_fields import MANAGER, managed_fields_patch
from seatrial.model.progress import Progress
from seatrial.model.rules.storage import HELM_RECORD_DAMAGED, HELM_UNDER_WAY, UNREPAIRABLE
from seatrial.model.stopped import UpgradeStoppedError
from seatrial.rewrite.limiter import AdaptiveLimiter, Limits
from seatrial.rewrite.objects import ObjectCollection, ObjectEditor, ObjectState
from seatrial.rewrite.passes import CONTENDED_MESSAGE, Missed, MissReason, run_transform
from seatrial.storage.dependants.stranded import Referrer, Stranded, are_references_ours
from seatrial.upgrade.dependants.moves import Moves, UnconvertibleError
from seatrial.upgrade.objects.ownership import handed_back

_HELM_INTERVAL = 1
_CAUSES = {403: "This user may not write it.", 413: "It would be too large.", 422: "It would be invalid or too large."}


@dataclass(frozen=True)
class StoredRelease:
    """Says where a release's records are."""

    driver: Resource
    namespace: str
    name: str

    @classmethod
    def of(cls, revision: Revision) -> "StoredRelease":
        return cls(revision.driver, revision.namespace, revision.release)

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class RepairLog:
    """Hears of each write before it is made. This base class remembers nothing."""

    def before_release(self, release: StoredRelease) -> None:
        pass

    async def before_references(self, referrer: Referrer, state: ObjectState) -> None:
        pass

    def versions_before_repair(self, uid: str) -> Mapping[str, str]:
        """Returns, by the owner's uid, the apiVersion that each reference of an object had."""
        return {}

    def entries_before_write(self, uid: str) -> list[Json]:
        return []


@dataclass
class Repairer:
    client: Client
    moves: Moves
    # Helm may be at work on a release for this many seconds.
    timeout: float
    limits: Limits
    progress: Progress
    log: RepairLog = field(default_factory=RepairLog)
    # The run's own Helm was cut short on these releases, so what it left pending is not under way.
    ours: Collection[str] = ()
    # These name what was left as it is.
    findings: list[Finding] = field(default_factory=list)
    releases: set[str] = field(default_factory=set)
    referrers: list[Referrer] = field(default_factory=list)

    async def repair(self, found: Stranded) -> None:
        await self.repair_releases([StoredRelease.of(one.newest) for one in found.releases])
        await self.repair_references([*found.referrers, *found.half_repaired])

    async def repair_releases(self, releases: Sequence[StoredRelease]) -> None:
        if releases:
            self.progress.stage("Repairing Helm releases", len(releases), "releases")
        for release in releases:
            try:
                await self._repair_release(release)
            except UpgradeStoppedError as error:
                self.findings += error.findings
            self.progress.advance()

    async def repair_references(self, referrers: Sequence[Referrer]) -> None:
        limiter = AdaptiveLimiter(self.limits, self.client.retries)

        async def repair(referrer: Referrer) -> None:
            collection = ObjectCollection(self.client, referrer.resource, reads_content=False)
            editor = ObjectEditor(collection, limiter, ObjectState(referrer.ref.to_json() | {"resourceVersion": ""}))
            result = await run_transform(partial(self._repoint, referrer, []), editor)
            if isinstance(result, Missed) and result.cause is not MissReason.DELETED:
                result = _cause(result.reply) if result.reply else CONTENDED_MESSAGE
            if isinstance(result, str):
                message = f"Its owner reference could not be changed. {result}"
                self.findings.append(UNREPAIRABLE.finding(message, object=referrer.ref))
            self.progress.advance()

        if referrers:
            self.progress.stage("Repairing owner references", len(referrers))
            await for_each(referrers, repair, self.limits.concurrency)

    async def _repoint(self, referrer: Referrer, entries: list[Json], editor: ObjectEditor) -> str | None:
        """Returns why the server refused. `entries` carries the managedFields over to a later attempt."""
        await editor.refresh()
        state, version = editor.state, referrer.resource.version
        references, uid = state.metadata.get("ownerReferences") or [], state.metadata["uid"]
        earlier = self.log.versions_before_repair(uid)
        wanted = [self.moves.reference(one, earlier.get(one["uid"])) for one in references]
        if wanted != references:
            await self.log.before_references(referrer, state)
            entries[:] = state.managed_entries
            reply = await editor.patch(version, {"metadata": {"ownerReferences": wanted}})
            if not reply.ok:
                return _cause(reply)
            self.referrers.append(referrer)
        # The write took the reference from its field manager, whose next server-side apply would conflict with us.
        if are_references_ours(editor.state.managed_entries):
            given_back = handed_back(editor.state.managed_entries, entries or self.log.entries_before_write(uid))
            reply = await editor.patch(version, managed_fields_patch(given_back))
            if not reply.ok:
                return _cause(reply)
        return None

    async def _repair_release(self, release: StoredRelease) -> None:
        async for _ in retry_on_conflict():
            history = await self.await_helm(release)
            if await self._repair_history(release, history) and await self._history(release) == history:
                return
        raise UpgradeStoppedError(under_way_finding(release.key, "being changed again and again"))

    async def _repair_history(self, release: StoredRelease, history: list[Revision]) -> bool:
        """Returns False if another writer got in between. The current revisions go last.

        So a search still finds the release after a kill. They are also tried first, to write nothing if they fail.
        """
        current = records.current_of(history)
        for revision in current:
            await self._repaired(revision, is_current=True)
        for revision in sorted(history, key=lambda one: one in current):
            holder = await self._repaired(revision, revision in current)
            if holder is None:
                continue
            if await self._history(release) != history:
                return False
            self.log.before_release(release)
            params = {"fieldManager": MANAGER}
            reply = await self.client.request("PUT", revision.path, holder, params=params, idempotent=True)
            if reply.is_conflict or reply.status == 404:
                return False
            if not reply.ok:
                raise UpgradeStoppedError(unrepairable_finding(release.key, _cause(reply)))
            self.releases.add(release.key)
        return True

    async def _repaired(self, revision: Revision, is_current: bool) -> Json | None:
        """Returns the Secret or ConfigMap to write, if any. An earlier revision that cannot be moved stays as it is."""
        reply = await self.client.request("GET", revision.path)
        if reply.status == 404:
            return None
        try:
            record = records.decode_release(reply.require(f"read the Helm release {revision.key}"))
            moved = self.moves.record(record)
        except (DamagedRecordError, UnconvertibleError) as error:
            if not is_current:
                return None
            if isinstance(error, DamagedRecordError):
                raise UpgradeStoppedError(damaged_finding(revision)) from None
            raise UpgradeStoppedError(unconvertible_finding(revision.key, error)) from None
        return None if moved == record else records.encode_release(reply.body, moved)

    async def await_helm(self, release: StoredRelease) -> list[Revision]:
        """Returns the history once Helm is not at work on it. Raises UpgradeStoppedError if that takes too long."""
        history = await self._history(release)

        async def is_idle() -> bool:
            history[:] = await self._history(release)
            return not (history and history[-1].is_under_way)

        if history and history[-1].is_under_way and release.key not in self.ours:
            self.progress.note(f"Waiting for Helm, since the release {release.key} is {history[-1].status}.")
            try:
                await wait_until(is_idle, f"Helm to end its work on {release.key}", self.timeout, _HELM_INTERVAL)
            except WaitTimeoutError:
                raise UpgradeStoppedError(under_way_finding(release.key, history[-1].status)) from None
        return history

    async def _history(self, release: StoredRelease) -> list[Revision]:
        return await records.revisions(self.client, release.namespace, release.name, release.driver)


def damaged_finding(revision: Revision) -> Finding:
    message = f"It holds revision {revision.number} of the Helm release {revision.key}, and cannot be decoded."
    return HELM_RECORD_DAMAGED.finding(message, object=revision.ref)


def under_way_finding(release: str, status: str) -> Finding:
    message = f"The Helm release {release} is {status}, so its record cannot be repaired now."
    return HELM_UNDER_WAY.finding(message, variant=release, extra={"dependant": release})


def unconvertible_finding(release: str, error: UnconvertibleError) -> Finding:
    fix = "Give conversion rules that cover it, or upgrade the release to a chart that uses the new version."
    return unrepairable_finding(release, f"Its {error}.", fix)


def unrepairable_finding(release: str, cause: str, fix: str = "") -> Finding:
    message = f"The Helm release {release} cannot be repaired. {cause}"
    return UNREPAIRABLE.finding(message, fix=fix, variant=release, extra={"dependant": release})


def _cause(reply: Response) -> str:
    """The words of a refusal can quote the object, which may be a Secret. A fault that may pass is raised."""
    if reply.is_transient or reply.status in (401, 429):
        raise ApiError(f"could not repair a dependant: HTTP {reply.status}", reply)
    if reply.denier:
        return f"It was refused by {reply.denier}."
    return _CAUSES.get(reply.status, f"The server answered HTTP {reply.status}.")
