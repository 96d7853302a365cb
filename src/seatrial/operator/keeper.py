"""Writes the objects of one AuthorizationService, and never one that is someone else's."""

from collections.abc import Callable, Collection

from seatrial.authz.decisions import digest
from seatrial.kube.mirror import Mirror
from seatrial.kube.reply import Reply
from seatrial.model.document import Json
from seatrial.model.paths import format_path
from seatrial.model.text import listing
from seatrial.operator import drift, names
from seatrial.operator.errors import BlockedError, RefusedError, StaleError
from seatrial.operator.names import OWNER_LABEL, RESOURCES, SERVICE_LABEL, WRITTEN
from seatrial.operator.planning import Identity
from seatrial.operator.world import World

Named = tuple[str, str]
_WRITING = {"fieldManager": names.FIELD_MANAGER}
_TRYING = _WRITING | {"dryRun": "All"}


class Keeper:
    def __init__(self, world: World, identity: Identity, repaired: Callable[[str, str, str], None]) -> None:
        """`repaired` gets the object, what had changed, and by whom."""
        self._world, self._identity, self._repaired = world, identity, repaired
        # What was wanted and what the server made of it, so that a pass with nothing to do sends nothing.
        self._confirmed: dict[Named, tuple[str, str]] = {}

    def mirror(self, kind: str) -> Mirror:
        return self._world.sources[kind] if kind == "Secret" else self._world.labelled[kind]

    def cached(self, kind: str, name: str) -> Json | None:
        return self.mirror(kind).get(self._identity.namespace, name)

    def members(self, kind: str) -> list[Json]:
        return self.mirror(kind).group(self._identity.namespace, self._identity.name)

    def owns(self, live: Json) -> bool:
        return drift.is_owned(live, self._identity.uid)

    async def fetch(self, kind: str, name: str) -> Json | None:
        reply = await self._world.client.request("GET", self._path(kind, name))
        return None if reply.status == 404 else reply.require(f"read {kind} {name}")

    async def find(self, kind: str, name: str) -> Json | None:
        """Also one that lacks the operator's label."""
        return self.cached(kind, name) or await self.fetch(kind, name)

    async def keep(self, bare: Json, *, has_existed: bool = False, at_first: Json | None = None) -> None:
        """Makes or repairs an object. `at_first` are fields of the spec that only its creation sets."""
        wanted = self._marked(bare)
        key = kind, name = wanted["kind"], wanted["metadata"]["name"]
        has_existed = has_existed or key in self._confirmed
        if (live := await self.find(kind, name)) is None:
            self._confirm(wanted, await self._create(wanted, at_first))
            if has_existed:
                self._repaired(f"{kind}/{name}", "deleted", drift.UNKNOWN)
        elif not self.owns(live):
            raise not_owned(kind, name)
        elif "deletionTimestamp" in live["metadata"]:
            raise BlockedError("BeingDeleted", f"{kind} {name} is being deleted, and is made again once it is gone.")
        elif self._confirmed.get(key) != _state(wanted, live):
            await self._repair(wanted, live)

    async def take_over(self, bare: Json, live: Json) -> None:
        wanted = self._marked(bare)
        self._confirm(wanted, await self._put(drift.replacement(wanted, live), _WRITING))

    async def give_back(self, live: Json, spec: Json) -> None:
        """Undoes `take_over`, for a Service."""
        metadata = {key: value for key, value in live["metadata"].items() if key != "managedFields"}
        for part, marks in (("labels", (SERVICE_LABEL, OWNER_LABEL)), ("annotations", (WRITTEN,))):
            metadata[part] = {key: value for key, value in metadata.get(part, {}).items() if key not in marks}
        metadata["ownerReferences"] = [o for o in metadata.get("ownerReferences", []) if o["uid"] != self._identity.uid]
        await self._put({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}, _WRITING)
        self._confirmed.pop(("Service", metadata["name"]), None)

    async def create(self, bare: Json) -> Json:
        return await self._create(self._marked(bare))

    async def try_out(self, bare: Json) -> None:
        """Raises RefusedError if the API server would not take the object."""
        wanted = self._marked(bare)
        reply = await self._post(wanted, _TRYING | {"fieldValidation": "Strict"})
        if reply.status in (400, 403, 422):
            raise RefusedError("ObjectRefused", f"The API server refuses its {wanted['kind']}: {reply.message}")

    async def delete(self, kind: str, live: Json) -> None:
        metadata = live["metadata"]
        options = {"propagationPolicy": "Background", "preconditions": {"uid": metadata["uid"]}}
        reply = await self._world.client.request("DELETE", self._path(kind, metadata["name"]), options, idempotent=True)
        if reply.status not in (404, 409):
            reply.require(f"delete {kind} {metadata['name']}")
        self.mirror(kind).forget((self._identity.namespace, metadata["name"]))

    async def remove_all_but(self, needed: Collection[Named]) -> None:
        self._confirmed = {key: state for key, state in self._confirmed.items() if key in needed}
        for kind in (*reversed(names.OWNED), "Secret"):
            for live in self.members(kind):
                metadata = live["metadata"]
                # Kubernetes copies labels to what it derives, and people copy whole objects.
                is_ours = any(owner["uid"] == self._identity.uid for owner in metadata.get("ownerReferences", []))
                if is_ours and (kind, metadata["name"]) not in needed and "deletionTimestamp" not in metadata:
                    await self.delete(kind, live)

    async def _repair(self, wanted: Json, live: Json) -> None:
        replacement = drift.replacement(wanted, live)
        # Only the server knows its defaults, and what admission adds.
        proper = await self._put(replacement, _TRYING)
        if paths := list(drift.changed_paths(drift.essence(live), drift.essence(proper))):
            proper = await self._put(replacement, _WRITING)
            written, key = wanted["metadata"]["annotations"][WRITTEN], (wanted["kind"], wanted["metadata"]["name"])
            last = (
                self._confirmed[key][0]
                if key in self._confirmed
                else live["metadata"].get("annotations", {}).get(WRITTEN)
            )
            if last in (written, None):
                self._repaired("/".join(key), listing(map(format_path, paths)), drift.culprit(live, paths))
        self._confirm(wanted, proper)

    async def _create(self, wanted: Json, at_first: Json | None = None) -> Json:
        reply = await self._post(wanted | {"spec": at_first | wanted["spec"]} if at_first else wanted, _WRITING)
        if at_first and reply.status == 422:
            reply = await self._post(wanted, _WRITING)
        return self._accepted(reply, wanted, is_stored=True)

    async def _post(self, wanted: Json, params: dict[str, str]) -> Reply:
        return await self._world.client.request("POST", self._path(wanted["kind"]), wanted, params=params)

    async def _put(self, data: Json, params: dict[str, str]) -> Json:
        reply = await self._world.client.request(
            "PUT", self._path(data["kind"], data["metadata"]["name"]), data, params=params
        )
        return self._accepted(reply, data, is_stored=params is _WRITING)

    def _accepted(self, reply: Reply, sent: Json, is_stored: bool) -> Json:
        if reply.status == 409 or (reply.status == 404 and "resourceVersion" in sent["metadata"]):
            raise StaleError
        stored = reply.require(f"write {sent['kind']} {sent['metadata']['name']}")
        if is_stored:
            self.mirror(sent["kind"]).remember(stored)
        return stored

    def _confirm(self, wanted: Json, live: Json) -> None:
        self._confirmed[wanted["kind"], wanted["metadata"]["name"]] = _state(wanted, live)

    def _marked(self, bare: Json) -> Json:
        namespace, name, uid = self._identity
        owner = {"apiVersion": names.AUTHORIZATION_SERVICES.api_version, "kind": names.KIND, "name": name, "uid": uid}
        metadata = bare["metadata"] | {
            "namespace": namespace,
            "labels": {SERVICE_LABEL: name, OWNER_LABEL: uid},
            "annotations": bare["metadata"].get("annotations", {}) | {WRITTEN: names.short(digest(bare))},
            "ownerReferences": [owner | {"controller": True}],
        }
        return {"apiVersion": RESOURCES[bare["kind"]].api_version} | bare | {"metadata": metadata}

    def _path(self, kind: str, name: str | None = None) -> str:
        return RESOURCES[kind].path(self._identity.namespace, name)


def not_owned(kind: str, name: str) -> BlockedError:
    said = f"{kind} {name} exists, and is not this AuthorizationService's, so it is left alone."
    return BlockedError(f"{kind}NotOwned", said)


def _state(wanted: Json, live: Json) -> tuple[str, str]:
    return wanted["metadata"]["annotations"][WRITTEN], digest(drift.essence(live))
