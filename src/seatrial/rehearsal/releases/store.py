"""Puts into the sandbox what a cluster already has, and reads back what an installer left there."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace

from seatrial.kube.client import APPLY_PATCH, MERGE_PATCH
from seatrial.kube.concurrency import for_each
from seatrial.kube.discovery import kinds_at
from seatrial.kube.objects import ObjectClient, in_namespace
from seatrial.kube.resources import Resource
from seatrial.kube.response import Response
from seatrial.kube.waiting import SANDBOX_INTERVAL, wait_until
from seatrial.model import crd as crds
from seatrial.model.crd import Crd
from seatrial.model.document import (
    Document,
    Json,
    ObjectRef,
    as_dict,
    group_and_kind,
    is_built_in,
    metadata_of,
    split_api_version,
)
from seatrial.model.managed_fields import MANAGER
from seatrial.sandbox.audit import AuditEvent
from seatrial.sandbox.release import ReleaseSandbox
from seatrial.validation.sandbox_crd import store_crd

_NAMESPACES = Resource("", "v1", "namespaces")
# The server keeps a built-in object under its plural, except for these.
_ETCD_PREFIXES = {
    "services": "services/specs",
    "endpoints": "services/endpoints",
    "ingresses": "ingress",
    "nodes": "minions",
    "replicationcontrollers": "controllers",
    "apiservices": "apiregistration.k8s.io/apiservices",
}
_SET_BY_SERVER = ("uid", "resourceVersion", "managedFields", "creationTimestamp", "deletionTimestamp", "generation")


class Store:
    def __init__(self, sandbox: ReleaseSandbox, objects: ObjectClient) -> None:
        self.sandbox, self.objects, self.client = sandbox, objects, objects.client
        # These are there by name, and belong to no release of the run.
        self.other_crds: dict[str, Crd] = {}
        self._namespaces: set[str] = set()
        # For each group, these are the versions of each kind that only a stand-in serves.
        self._stand_ins: dict[tuple[str, str], list[str]] = {}

    async def serves(self, api_version: str, kind: str) -> bool:
        """Asks afresh, since an upgrade can take a version away."""
        return kind in await kinds_at(self.client, api_version)

    async def get(self, ref: ObjectRef) -> Json | None:
        """An object that cannot be read, as behind a conversion webhook, counts as absent."""
        path = await self.objects.path(ref)
        reply = await self.sandbox.request("GET", path) if path else None
        return reply.body if reply and reply.ok else None

    async def apply(self, data: Json, manager: str = MANAGER, is_dry_run: bool = False) -> Response | None:
        """Returns None if the kind is not served."""
        if (path := await self.objects.path(ObjectRef.of(data))) is None:
            return None
        params = {"fieldManager": manager, "force": "true"} | ({"dryRun": "All"} if is_dry_run else {})
        metadata = {key: value for key, value in metadata_of(data).items() if key not in _SET_BY_SERVER}
        body = data | {"metadata": metadata | {"name": ObjectRef.of(data).name}}
        return await self.sandbox.request("PATCH", path, body, params=params, content_type=APPLY_PATCH)

    async def create(self, data: Json, manager: str, is_dry_run: bool = False) -> Response | None:
        """Unlike an apply, it drops unknown fields. Returns None if the kind is not served."""
        if (path := await self.objects.path(ObjectRef.of(data))) is None:
            return None
        params = {"fieldManager": manager, "fieldValidation": "Ignore"} | ({"dryRun": "All"} if is_dry_run else {})
        return await self.sandbox.request("POST", path.rpartition("/")[0], data, params=params)

    async def patch(self, ref: ObjectRef, patch: Json, subresource: str = "") -> None:
        """The object may be gone by now, which is no error."""
        if path := await self.objects.path(ref):
            path = f"{path}/{subresource}" if subresource else path
            await self.sandbox.request("PATCH", path, patch, content_type=MERGE_PATCH)

    async def delete(self, ref: ObjectRef) -> None:
        """No controller runs here, so this also does what would let a deleted object go."""
        if path := await self.objects.path(ref):
            await self.sandbox.request("DELETE", path, {"propagationPolicy": "Background"})
            await self.finalize(ref)

    async def finalize(self, ref: ObjectRef) -> None:
        live = await self.get(ref)
        if live is None or "deletionTimestamp" not in live["metadata"]:
            return
        if ref.kind == "Namespace":
            self._namespaces.discard(str(ref.name))
            body = {"metadata": {"name": ref.name}, "spec": {"finalizers": []}}
            await self.sandbox.request("PUT", _NAMESPACES.path(None, ref.name, "finalize"), body)
        await self.patch(ref, {"metadata": {"finalizers": None}})

    async def restore(self, live: Json) -> None:
        """Stores a cluster's object as it is. A create would lose its field owners, and refuse its cluster IP."""
        if live["kind"] == crds.KIND:
            await self.restore_crds([live])
            return
        served = await self.objects.served(live["apiVersion"], live["kind"])
        if served is None:
            return
        prefix = _ETCD_PREFIXES.get(served["name"], served["name"])
        if not is_built_in(live["apiVersion"]):
            prefix = f"{group_and_kind(live)[0]}/{served['name']}"
        metadata = {key: value for key, value in live["metadata"].items() if key != "resourceVersion"}
        key = "/".join(filter(None, [prefix, served["namespaced"] and metadata.get("namespace"), metadata["name"]]))
        await self.sandbox.restore(key, live | {"metadata": {"uid": str(uuid.uuid4())} | metadata})

    async def restore_crds(self, definitions: Sequence[Json]) -> None:
        """Puts them in place as if they had been there for years, whatever today's server would say about them."""
        for data in definitions:
            stored = as_dict(data.get("status")).get("storedVersions") or ()
            metadata = {key: value for key, value in data["metadata"].items() if key != "resourceVersion"}
            await store_crd(self.sandbox, data | {"metadata": metadata}, stored)
        await self.await_served(definitions)

    async def install_crds(self, definitions: Sequence[Json], manager: str) -> None:
        """An apply gives the fields their owner. A cluster can also hold a CRD that today's server would refuse."""
        for data in definitions:
            reply = None if "uid" in data["metadata"] else await self.apply(data, manager)
            if not (reply and reply.ok):
                await self.restore_crds([data])
        await self.await_served(definitions)

    async def add_other_crds(self, others: Sequence[Crd]) -> None:
        """No webhook answers here, so their objects could not even be read with one."""
        self.other_crds |= {crd.name: crd for crd in others}
        await self.restore_crds(
            [crd.data | {"spec": crd.spec | {"conversion": {"strategy": "None"}}} for crd in others]
        )

    async def await_served(self, definitions: Iterable[Json]) -> None:
        """Waits until discovery has them, which is where Helm looks. One whose names are taken never gets there."""
        for data in definitions:
            spec, name = data["spec"], data["metadata"]["name"]
            versions = [f"{spec['group']}/{one['name']}" for one in spec["versions"] if one.get("served")]

            async def is_served(versions: list[str] = versions, name: str = name, spec: Json = spec) -> bool:
                listed = await self.api_versions()
                found = [
                    one in listed and spec["names"]["kind"] in await kinds_at(self.client, one) for one in versions
                ]
                return all(found) or await self._is_never_served(name)

            await wait_until(is_served, f"the sandbox to serve {name}", interval=SANDBOX_INTERVAL)

    async def _is_never_served(self, name: str) -> bool:
        live = await self.get(ObjectRef(crds.API_VERSION, crds.KIND, None, name))
        conditions = as_dict(live and live.get("status")).get("conditions") or []
        return not live or any(one["type"] == "NamesAccepted" and one["status"] == "False" for one in conditions)

    async def add_stand_ins(self, types: Iterable[tuple[str, str]]) -> None:
        """Serves each apiVersion and kind by a CRD that takes anything. An empty kind asks only for the version."""
        changed = {}
        for api_version, kind in types:
            known = await kinds_at(self.client, api_version)
            if is_built_in(api_version) or kind in known or (known and not kind):
                continue
            group, version = split_api_version(api_version)
            key = group, kind or "StandIn"
            versions = self._stand_ins.setdefault(key, [])
            if version not in versions:
                versions.append(version)
                changed[key] = _stand_in(*key, versions)
        await self.restore_crds(list(changed.values()))

    async def add_namespaces(self, names: Iterable[str | None]) -> None:
        for name in sorted(set(filter(None, names)) - self._namespaces):
            self._namespaces.add(name)
            await self.sandbox.request("POST", _NAMESPACES.path(), {"metadata": {"name": name}})

    async def add_existing(self, documents: Sequence[Document]) -> None:
        """What the server refuses of these is not the upgrade's fault, and is left out."""

        async def add(document: Document) -> None:
            await self.apply(document.data)

        await for_each(await self.with_namespaces(documents, "default"), add)

    async def api_versions(self) -> list[str]:
        groups = (await self.client.get("/apis"))["groups"]
        return ["v1", *(version["groupVersion"] for group in groups for version in group["versions"])]

    async def api_types(self) -> tuple[str, ...]:
        """Returns each GROUP/VERSION and GROUP/VERSION/KIND, as a chart is told of them."""
        types = []
        for version in await self.api_versions():
            # An APIService that a release ships has no server behind it here.
            reply = await self.client.request("GET", f"/apis/{version}" if "/" in version else "/api/v1")
            if reply.ok:
                kinds = (one["kind"] for one in reply.body["resources"] if "/" not in one["name"])
                types += [version, *(f"{version}/{kind}" for kind in kinds)]
        return tuple(types)

    async def with_namespaces(
        self, documents: Iterable[Document], namespace: str, coming: Iterable[Crd] = ()
    ) -> list[Document]:
        """Puts each in the namespace that it will have. A kind that nothing defines is taken to have one."""
        scopes, found = {(crd.group, crd.kind): crd.namespaced for crd in coming}, []
        for document in documents:
            data = document.data
            if (key := group_and_kind(data)) not in scopes:
                served = await self.objects.served(data["apiVersion"], data["kind"])
                scopes[key] = served["namespaced"] if served else _looks_namespaced(data["kind"])
            own = (ObjectRef.of(data).namespace or namespace) if scopes[key] else None
            found.append(replace(document, data=in_namespace(data, own)))
        return found

    async def ref_of_event(self, event: AuditEvent) -> ObjectRef | None:
        resource = Resource(event.group, event.version, event.resource)
        for kind, entry in (await kinds_at(self.client, resource.api_version)).items():
            if entry["name"] == event.resource:
                return ObjectRef(resource.api_version, kind, event.namespace or None, event.name or None)
        return None


def _looks_namespaced(kind: str) -> bool:
    return not (kind.startswith("Cluster") or kind.endswith("Class") or kind == "PodSecurityPolicy")


def _stand_in(group: str, kind: str, versions: Sequence[str]) -> Json:
    plural = kind.lower() + ("es" if kind.endswith("s") else "s")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "names": {"kind": kind, "plural": plural},
        "scope": "Namespaced" if _looks_namespaced(kind) else "Cluster",
        "versions": [
            {"name": one, "served": True, "storage": one == versions[0], "schema": schema} for one in versions
        ],
    }
    return {"apiVersion": crds.API_VERSION, "kind": crds.KIND, "metadata": {"name": f"{plural}.{group}"}, "spec": spec}
