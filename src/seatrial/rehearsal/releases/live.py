"""Copies a live release into the sandbox. The cluster is only read, and what is copied goes away with the sandbox."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable

from seatrial.kube.client import Client
from seatrial.kube.concurrency import for_each
from seatrial.kube.discovery import crd_names
from seatrial.kube.helm_releases import current_of, decode_release, encode_release, last_deployed, revisions
from seatrial.kube.objects import ObjectClient, in_namespace
from seatrial.kube.resources import CRDS, Resource
from seatrial.kube.response import ApiError
from seatrial.model import crd as crds
from seatrial.model.crd import Crd
from seatrial.model.document import Document, Json, Location, ObjectRef, Origin, is_built_in
from seatrial.model.release import ChartInstall
from seatrial.rehearsal.releases.secret_mask import SecretMask
from seatrial.rehearsal.releases.store import Store
from seatrial.sandbox.audit import AuditEvent

# A chart that lists a kind gets this many of its objects.
_MOST_LISTED = 500


class LiveCluster:
    def __init__(self, client: Client) -> None:
        self.client, self.objects = client, ObjectClient(client)
        self.origin = Origin(Location(cluster=client.target.name))
        # The user may not read these, so the sandbox lacks them.
        self.forbidden: list[str] = []
        self.copied: set[ObjectRef] = set()
        self.secrets = SecretMask()
        # For each release, by its namespace and name, these are the Secrets that hold its records.
        self._records: dict[tuple[str, str], list[Json]] = {}

    async def copy_apis(self, store: Store, text: str) -> None:
        """Copies the API groups that `text` names, since no chart can ask for another. The sandbox's CRDs stay."""
        groups = (await self.client.get("/apis"))["groups"]
        versions = [one["groupVersion"] for group in groups if group["name"] in text for one in group["versions"]]
        versions = [one for one in versions if not is_built_in(one)]
        wanted = {one.partition("/")[0] for one in versions}
        names = {name for name in await crd_names(self.client) if name.partition(".")[2] in wanted}
        names -= set(await crd_names(store.client))
        found = [Document(await self.client.get(CRDS.path(name=name)), self.origin) for name in sorted(names)]
        await store.add_other_crds([Crd.read(one) for one in found])
        # What is still missing is served by an aggregated API.
        await store.add_stand_ins((one, "") for one in versions)

    async def copy_records(self, store: Store, install: ChartInstall) -> Json | None:
        """Returns the record that an upgrade would start from, or None if there is no such release."""
        history = await revisions(self.client, install.storage_namespace or install.namespace, install.name)
        if not history or history[-1].status == "uninstalled":
            return None
        holders = [in_namespace(await self.client.get(one.path), install.namespace) for one in current_of(history)]
        self._records[install.namespace, install.name] = holders
        await self._restore_records(store, holders)
        return await (last_deployed(history) or history[-1]).read(self.client)

    async def _restore_records(self, store: Store, holders: Iterable[Json]) -> None:
        def masked(holder: Json) -> Json:
            return encode_release(holder, self.secrets.copy_of_record(decode_release(holder)))

        for holder in holders:
            await store.restore(await asyncio.to_thread(masked, holder))

    async def unmask_known(self, store: Store, release: tuple[str, str], rendered: Iterable[Document]) -> None:
        """Puts back each value of a Secret that the release writes by itself. Call it before the upgrade."""
        if changed := self.secrets.learn(one.data for one in rendered):
            await for_each(changed, store.restore)
            await self._restore_records(store, self._records.get(release, ()))

    @contextlib.asynccontextmanager
    async def real_secrets(self, store: Store) -> AsyncIterator[None]:
        """Nothing that a chart renders in this block may be shown, or be written to the sandbox."""
        masked = list(filter(None, [await store.get(ref) for ref in self.secrets.refs]))
        await for_each(map(self.secrets.unmasked, masked), store.restore)
        try:
            yield
        finally:
            await for_each(masked, store.restore)

    async def copy_objects(self, store: Store, refs: Iterable[ObjectRef]) -> list[Document]:
        """Returns those that the cluster has. No object is copied twice, since an installer may have changed it."""
        found = []

        async def copy(ref: ObjectRef) -> None:
            self.copied.add(ref)
            try:
                live = await self.objects.get(ref)
            except ApiError as error:
                if error.reply.status != 403:
                    raise
                self.forbidden.append(str(ref))
                return
            if live:
                await store.restore(self.secrets.copy_of(live))
                found.append(Document(live, self.origin))

        wanted = [ref for ref in dict.fromkeys(refs) if ref not in self.copied]
        for is_crd in (True, False):
            await for_each((ref for ref in wanted if (ref.kind == crds.KIND) == is_crd), copy)
        return found

    async def lacks_namespace(self, name: str) -> bool:
        return (await self.client.request("GET", Resource("", "v1", "namespaces").path(name=name))).status == 404

    async def copy_read(self, store: Store, events: Iterable[AuditEvent]) -> bool:
        """Copies what Helm looked for in the sandbox. Returns whether the cluster had any of it."""
        refs = []
        for event in events:
            ref = await store.ref_of_event(event)
            if ref and ref.name:
                refs.append(ref)
            elif ref and ref not in self.copied:
                self.copied.add(ref)
                refs += await self._listed(ref, Resource(event.group, event.version, event.resource))
        missing = [ref for ref in refs if ref not in self.copied and not await store.get(ref)]
        return bool(await self.copy_objects(store, missing))

    async def _listed(self, kind: ObjectRef, resource: Resource) -> list[ObjectRef]:
        reply = await self.client.request("GET", resource.path(kind.namespace), params={"limit": str(_MOST_LISTED)})
        if not reply.ok or reply.body["metadata"].get("continue"):
            self.forbidden.append(f"all {resource.name}")
        identity = {"apiVersion": kind.api_version, "kind": kind.kind}
        return [ObjectRef.of(item | identity) for item in reply.body.get("items") or []]
