"""Creates, repairs and deletes the objects of one AuthorizationService, and never one that it does not own."""

import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

from seatrial.authz.decisions import json_digest
from seatrial.authz_operator.context import ControllerContext
from seatrial.authz_operator.errors import BlockedError, RefusedError, StaleError
from seatrial.authz_operator.health import owner_uids
from seatrial.authz_operator.names import (
    AUTHORIZATION_SERVICES,
    FIELD_MANAGER,
    GROUP,
    KIND,
    OWNED,
    OWNER_LABEL,
    RESOURCES,
    SERVICE_LABEL,
    WRITTEN,
    short_digest,
)
from seatrial.authz_operator.planner import ServiceIdentity
from seatrial.kube.informer import Informer
from seatrial.kube.response import Response
from seatrial.kube.waiting import WaitTimeoutError, wait_until
from seatrial.model.document import Json
from seatrial.model.managed_fields import owns_field
from seatrial.model.paths import FieldPath, format_path, value_at
from seatrial.model.text import join_names

UNKNOWN_MANAGER = "unknown; see the API server's audit log"
_RESTARTED = "kubectl.kubernetes.io/restartedAt"
_TEMPLATE_ANNOTATIONS = ("spec", "template", "metadata", "annotations")
# What Kubernetes allocates to a Service, and would refuse to lose.
_ALLOCATED = ("clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy")
_ADDRESS_RELEASE_SECONDS = 3
KindAndName = tuple[str, str]
_WRITE = {"fieldManager": FIELD_MANAGER}
_DRY_RUN = _WRITE | {"dryRun": "All"}


class OwnedObjects:
    def __init__(
        self, context: ControllerContext, identity: ServiceIdentity, repaired: Callable[[str, str, str], None]
    ) -> None:
        """`repaired` gets the object, what had changed, and by whom."""
        self._context, self._identity, self._repaired = context, identity, repaired
        # What was wanted and what the server made of it, so that a reconcile with nothing to do sends nothing.
        self._confirmed: dict[KindAndName, tuple[str, str]] = {}

    def informer(self, kind: str) -> Informer:
        return self._context.sources[kind] if kind == "Secret" else self._context.labelled[kind]

    def cached(self, kind: str, name: str) -> Json | None:
        return self.informer(kind).get(self._identity.namespace, name)

    def list_cached(self, kind: str) -> list[Json]:
        return self.informer(kind).group(self._identity.namespace, self._identity.name)

    def owns(self, live: Json) -> bool:
        """The owner reference or the label will do, so that removing one is drift and not a change of owner."""
        uid = self._identity.uid
        return uid in owner_uids(live) or live["metadata"].get("labels", {}).get(OWNER_LABEL) == uid

    async def fetch(self, kind: str, name: str) -> Json | None:
        reply = await self._context.client.request("GET", self._path(kind, name))
        return None if reply.status == 404 else reply.require(f"read {kind} {name}")

    async def find(self, kind: str, name: str) -> Json | None:
        """Also finds an object that lacks the operator's label, and so is in no informer."""
        return self.cached(kind, name) or await self.fetch(kind, name)

    async def ensure(self, unlabelled: Json, *, has_existed: bool = False, on_create: Json | None = None) -> None:
        """Creates or repairs an object. `on_create` holds fields of the spec that only its creation sets."""
        wanted = self._labelled(unlabelled)
        key = kind, name = wanted["kind"], wanted["metadata"]["name"]
        has_existed = has_existed or key in self._confirmed
        if (live := await self.find(kind, name)) is None:
            self._confirm(wanted, await self._create(wanted, on_create))
            if has_existed:
                self._repaired(f"{kind}/{name}", "deleted", UNKNOWN_MANAGER)
        elif not self.owns(live):
            raise not_owned(kind, name)
        elif "deletionTimestamp" in live["metadata"]:
            raise BlockedError("BeingDeleted", f"{kind} {name} is being deleted, and is made again once it is gone.")
        elif self._confirmed.get(key) != _state(wanted, live):
            await self._repair(wanted, live)

    async def take_over(self, unlabelled: Json, live: Json) -> None:
        wanted = self._labelled(unlabelled)
        self._confirm(wanted, await self._put(_replacement(wanted, live), _WRITE))

    async def release(self, live: Json, spec: Json) -> None:
        """Undoes `take_over`, for a Service."""
        metadata = {key: value for key, value in live["metadata"].items() if key != "managedFields"}
        for part, own_keys in (("labels", (SERVICE_LABEL, OWNER_LABEL)), ("annotations", (WRITTEN,))):
            metadata[part] = {key: value for key, value in metadata.get(part, {}).items() if key not in own_keys}
        metadata["ownerReferences"] = [o for o in metadata.get("ownerReferences", []) if o["uid"] != self._identity.uid]
        await self._put({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}, _WRITE)
        self._confirmed.pop(("Service", metadata["name"]), None)

    async def create(self, unlabelled: Json) -> Json:
        return await self._create(self._labelled(unlabelled))

    async def dry_run(self, unlabelled: Json) -> None:
        """Raises RefusedError if the API server would not take the object."""
        wanted = self._labelled(unlabelled)
        params = _DRY_RUN | {"fieldValidation": "Strict"}
        # A second Service could not have the address and the node ports of the first.
        if wanted["kind"] == "Service" and (live := await self.fetch("Service", wanted["metadata"]["name"])):
            path = self._path("Service", wanted["metadata"]["name"])
            reply = await self._context.client.request("PUT", path, _replacement(wanted, live), params=params)
        else:
            reply = await self._post(wanted, params)
        if reply.status in (400, 403, 422):
            raise RefusedError("ObjectRefused", f"The API server refuses its {wanted['kind']}: {reply.message}")

    async def delete(self, kind: str, live: Json) -> None:
        metadata = live["metadata"]
        options = {"propagationPolicy": "Background", "preconditions": {"uid": metadata["uid"]}}
        path = self._path(kind, metadata["name"])
        reply = await self._context.client.request("DELETE", path, options, idempotent=True)
        if reply.status not in (404, 409):
            reply.require(f"delete {kind} {metadata['name']}")
        self.informer(kind).forget((self._identity.namespace, metadata["name"]))

    async def prune(self, needed: Collection[KindAndName]) -> None:
        self._confirmed = {key: state for key, state in self._confirmed.items() if key in needed}
        for kind in (*reversed(OWNED), "Secret"):
            for live in self.list_cached(kind):
                metadata = live["metadata"]
                # Kubernetes copies labels to what it derives, and people copy whole objects.
                is_ours = self._identity.uid in owner_uids(live)
                if is_ours and (kind, metadata["name"]) not in needed and "deletionTimestamp" not in metadata:
                    await self.delete(kind, live)

    async def _repair(self, wanted: Json, live: Json) -> None:
        replacement = _replacement(wanted, live)
        # Only the server knows its defaults, and what admission adds.
        expected = await self._put(replacement, _DRY_RUN)
        if paths := list(_changed_paths(_managed_part(live), _managed_part(expected))):
            expected = await self._put(replacement, _WRITE)
            written, key = wanted["metadata"]["annotations"][WRITTEN], (wanted["kind"], wanted["metadata"]["name"])
            annotated = live["metadata"].get("annotations", {}).get(WRITTEN)
            last = self._confirmed[key][0] if key in self._confirmed else annotated
            if last in (written, None):
                self._repaired("/".join(key), join_names(map(format_path, paths)), _last_manager(live, paths))
        self._confirm(wanted, expected)

    async def _create(self, wanted: Json, on_create: Json | None = None) -> Json:
        reply = await self._post_preferred(wanted | {"spec": on_create | wanted["spec"]}) if on_create else None
        if reply is None:
            reply = await self._post(wanted, _WRITE)
        return self._accepted(reply, wanted, is_stored=True)

    async def _post_preferred(self, wanted: Json) -> Response | None:
        """Returns None if the server keeps refusing. It frees a deleted Service's address a moment late."""
        replies: list[Response] = []

        async def is_free() -> bool:
            replies.append(await self._post(wanted, _WRITE))
            return replies[-1].status != 422

        try:
            await wait_until(is_free, "the Service's address to be free", _ADDRESS_RELEASE_SECONDS)
        except WaitTimeoutError:
            return None
        return replies[-1]

    async def _post(self, wanted: Json, params: dict[str, str]) -> Response:
        return await self._context.client.request("POST", self._path(wanted["kind"]), wanted, params=params)

    async def _put(self, data: Json, params: dict[str, str]) -> Json:
        path = self._path(data["kind"], data["metadata"]["name"])
        reply = await self._context.client.request("PUT", path, data, params=params)
        return self._accepted(reply, data, is_stored=params is _WRITE)

    def _accepted(self, reply: Response, sent: Json, is_stored: bool) -> Json:
        if reply.status == 409 or (reply.status == 404 and "resourceVersion" in sent["metadata"]):
            raise StaleError
        stored = reply.require(f"write {sent['kind']} {sent['metadata']['name']}")
        if is_stored:
            self.informer(sent["kind"]).remember(stored)
        return stored

    def _confirm(self, wanted: Json, live: Json) -> None:
        self._confirmed[wanted["kind"], wanted["metadata"]["name"]] = _state(wanted, live)

    def _labelled(self, unlabelled: Json) -> Json:
        namespace, name, uid = self._identity
        owner = {"apiVersion": AUTHORIZATION_SERVICES.api_version, "kind": KIND, "name": name, "uid": uid}
        metadata = unlabelled["metadata"] | {
            "namespace": namespace,
            "labels": {SERVICE_LABEL: name, OWNER_LABEL: uid},
            "annotations": unlabelled["metadata"].get("annotations", {})
            | {WRITTEN: short_digest(json_digest(unlabelled))},
            "ownerReferences": [owner | {"controller": True}],
        }
        return {"apiVersion": RESOURCES[unlabelled["kind"]].api_version} | unlabelled | {"metadata": metadata}

    def _path(self, kind: str, name: str | None = None) -> str:
        return RESOURCES[kind].path(self._identity.namespace, name)


def not_owned(kind: str, name: str) -> BlockedError:
    message = f"{kind} {name} exists, and is not this AuthorizationService's, so it is left alone."
    return BlockedError(f"{kind}NotOwned", message)


def _state(wanted: Json, live: Json) -> tuple[str, str]:
    return wanted["metadata"]["annotations"][WRITTEN], json_digest(_managed_part(live))


def _replacement(wanted: Json, live: Json) -> Json:
    """Returns a whole object, since a patch would leave in what someone added. Others' metadata stays."""
    ours, theirs = wanted["metadata"], live["metadata"]
    metadata = {key: value for key, value in theirs.items() if key != "managedFields"}
    metadata |= {key: theirs.get(key, {}) | ours[key] for key in ("labels", "annotations")}
    owner = ours["ownerReferences"][0]
    others = [other for other in theirs.get("ownerReferences", []) if other["uid"] != owner["uid"]]
    # Platforms add pull secrets to every ServiceAccount.
    result = copy.deepcopy(live | wanted if wanted["kind"] == "ServiceAccount" else wanted)
    result["metadata"] = metadata | {"ownerReferences": [*others, owner]}
    if wanted["kind"] == "Deployment":
        result["spec"].setdefault("replicas", live["spec"]["replicas"])
        if restarted := value_at(live, (*_TEMPLATE_ANNOTATIONS, _RESTARTED)):
            result["spec"]["template"]["metadata"].setdefault("annotations", {})[_RESTARTED] = restarted
    elif wanted["kind"] == "Service":
        result["spec"] |= {key: live["spec"][key] for key in _ALLOCATED if key in live["spec"]}
        # A cloud's webhook sets it once, and it cannot be changed.
        if result["spec"].get("type") == "LoadBalancer" and "loadBalancerClass" in live["spec"]:
            result["spec"].setdefault("loadBalancerClass", live["spec"]["loadBalancerClass"])
    return result


def _managed_part(data: Json) -> Json:
    metadata = data["metadata"]
    own_metadata = {
        part: {key: value for key, value in metadata.get(part, {}).items() if key.startswith(f"{GROUP}/")}
        for part in ("labels", "annotations")
    }
    content = {key: value for key, value in data.items() if key not in ("apiVersion", "kind", "status")}
    return content | {"metadata": own_metadata | {"ownerReferences": sorted(owner_uids(data))}}


def _changed_paths(first: Any, second: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """A list counts as one field."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in sorted(first.keys() | second.keys()):
            yield from _changed_paths(first.get(key), second.get(key), (*path, key))
    elif first != second:
        yield path


def _last_manager(live: Json, paths: list[FieldPath]) -> str:
    """Names the latest manager of these fields. Kubernetes records nobody for a field that was only removed."""
    managers = [
        entry
        for entry in live["metadata"].get("managedFields", [])
        if entry["manager"] != FIELD_MANAGER and any(owns_field(entry, path) for path in paths)
    ]
    return str(max(managers, key=lambda entry: entry.get("time", ""))["manager"]) if managers else UNKNOWN_MANAGER
