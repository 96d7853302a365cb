"""Puts rendered releases into the operators' sandbox, and runs their pods and hooks there."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from seatrial.installers.deletes import Identity, has_keep_policy, holds_data, identity, without
from seatrial.installers.manifests import in_apply_order
from seatrial.kube.client import APPLY_PATCH, MERGE_PATCH, METADATA_LIST
from seatrial.kube.concurrency import for_each
from seatrial.kube.crd_readiness import await_in_force
from seatrial.kube.helm_releases import hook_events
from seatrial.kube.objects import ObjectClient, is_secret, ref_of
from seatrial.kube.resources import CRDS
from seatrial.kube.waiting import WaitTimeoutError, wait_until
from seatrial.model.crd import KIND, Crd
from seatrial.model.document import Json, Location, ObjectRef, Origin, as_dict, is_built_in, metadata_of, scalars_in
from seatrial.model.managed_fields import managed_entries
from seatrial.model.paths import value_at
from seatrial.model.progress import Progress
from seatrial.pods.node import Node, open_node
from seatrial.pods.status import NODE_LABEL, PodStatus
from seatrial.rehearsal.operators.observation import has_given_up, is_healthy
from seatrial.rewrite.crd_install import ca_bundle_of, without_server_fields
from seatrial.sandbox.release import ReleaseSandbox, open_release_sandbox
from seatrial.schema.structural import outline
from seatrial.validation.sandbox_crd import version_without_descriptions

Action = Literal["install", "upgrade", "rollback"]

# Some operators look for what Helm manages by this name.
_HELM = "helm"
_MANAGER = {"fieldManager": _HELM}
# A CA bundle that is shorter than any certificate is a placeholder for the one that is injected.
_SHORTEST_CA_BUNDLE = 100
_START_SECONDS = 90
_NAME = re.compile(r"[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?")


@dataclass(frozen=True)
class RenderedRelease:
    """One version of one release. Each manifest and hook names its namespace."""

    namespace: str
    name: str
    crds: Mapping[str, Crd]
    manifests: Sequence[Json] = field(repr=False)
    hooks: Sequence[Json] = field(default=(), repr=False)
    # These are its Secrets that the operators do not get.
    withheld: Sequence[Json] = field(default=(), repr=False)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def everything(self) -> list[Json]:
        return [*self.manifests, *self.hooks, *self.withheld]

    def with_secrets_withheld(self, is_live: bool, named: Collection[str]) -> "RenderedRelease":
        """Keeps a Secret that is empty, that the user has `named`, or that the release itself refers to.

        What a live release holds is the user's, whoever refers to it.
        """
        everything = self.everything
        others = [] if is_live else [one for one in everything if not is_secret(ref_of(one))]
        # A name may stand in a flag, or after its namespace. A part of a longer name refers to nothing.
        words = {word for text in scalars_in(others) for word in _NAME.findall(str(text))}

        def is_kept(data: Json) -> bool:
            ref = ref_of(data)
            if not (is_secret(ref) and (data.get("data") or data.get("stringData"))):
                return True
            return f"{ref.namespace}/{ref.name}" in named or ref.name in words

        return replace(
            self,
            manifests=list(filter(is_kept, self.manifests)),
            hooks=list(filter(is_kept, self.hooks)),
            withheld=[one for one in everything if not is_kept(one)],
        )


@dataclass
class Rollout:
    """How putting releases in place went."""

    # The server's reason for each manifest that it refused. It may quote the manifest.
    refused: dict[ObjectRef, str] = field(default_factory=dict, repr=False)
    hooks: list[PodStatus] = field(default_factory=list)
    # The releases' own pods began to run at this place in the audit log.
    mark: int = 0


class OperatorSandbox:
    def __init__(self, sandbox: ReleaseSandbox, objects: ObjectClient, node: Node) -> None:
        self.sandbox, self.objects, self.client, self.node = sandbox, objects, objects.client, node
        self.releases: Sequence[RenderedRelease] = ()
        self._crds: dict[str, Json] = {}
        self._namespaces: set[str] = set()
        # A workload that has not become ready in any start so far is not waited for again.
        self._never_ready: set[Identity] = set()
        self._were_ready: set[Identity] = set()

    async def prepare(self, releases: Iterable[RenderedRelease]) -> None:
        """Pulls their images. Raises CannotRunError if one cannot be had."""
        for release in releases:
            # By its CRDs the node can tell that a release is cert-manager, and needs no certificates from it.
            await self.node.prepare([*(crd.data for crd in release.crds.values()), *release.everything])

    async def roll_out(self, releases: Sequence[RenderedRelease], action: Action) -> Rollout:
        """Replaces whichever releases are in place. Their operators go on running until the new ones start."""
        rollout = Rollout()
        rollout.refused = await self.apply_crds(crd for release in releases for crd in release.crds.values())
        # The old operator would only show again that it cannot read what the new CRD has stored.
        if rollout.refused and action == "rollback":
            return rollout
        await self.apply(releases, action, rollout)
        await self.start(action, rollout)
        return rollout

    async def apply(self, releases: Sequence[RenderedRelease], action: Action, rollout: Rollout) -> None:
        """Runs the first hooks, and writes the manifests. No CRD, Namespace or volume claim is deleted."""
        before, self.releases = _manifests_of(self.releases), releases
        await self._run_hooks(f"pre-{action}", rollout)
        wanted = _manifests_of(releases)
        for data in in_apply_order(wanted):
            if reason := await self.write(data):
                rollout.refused[ref_of(data)] = reason
        for ref in without((ref_of(one) for one in before if not has_keep_policy(one)), map(ref_of, wanted)):
            if not (is_built_in(ref.api_version) and await holds_data(self.objects, ref)):
                await self.delete(ref)

    async def start(self, action: Action, rollout: Rollout) -> None:
        """Starts the pods, writes again what may have needed their webhooks, and runs the last hooks."""
        rollout.mark = await self.restart()
        refused = len(rollout.refused)
        for data in _manifests_of(self.releases):
            if rollout.refused.pop(ref_of(data), None) and (reason := await self.write(data)):
                rollout.refused[ref_of(data)] = reason
        if len(rollout.refused) < refused:
            # A pod may have waited for one of those, such as for a Certificate.
            self._never_ready.clear()
            await self._wait_for_pods()
        if all(map(is_healthy, self.node.pods())):
            await self._run_hooks(f"post-{action}", rollout)

    async def restart(self) -> int:
        """Returns the place in the audit log at which the new pods began, once they are ready or have failed."""
        await self.node.stop()
        mark = self.sandbox.audit.mark()
        for release in self.releases:
            await self.node.start(release.manifests, release.namespace, release=str(release))
        await self._wait_for_pods()
        return mark

    async def _wait_for_pods(self) -> None:
        async def is_decided() -> bool:
            if await self.node.wait_ready(1):
                return True
            pods = self.node.pods()
            starting = {identity(pod.workload) for pod in pods if not (is_healthy(pod) or has_given_up(pod))}
            is_stuck = self.node.is_idle and all(pod.waiting for pod in pods)
            return is_stuck or starting <= self._never_ready - self._were_ready

        with contextlib.suppress(WaitTimeoutError):
            await wait_until(is_decided, "the operator's pods", _START_SECONDS)
        for pod in self.node.pods():
            (self._were_ready if is_healthy(pod) else self._never_ready).add(identity(pod.workload))

    async def apply_crds(self, crds: Iterable[Crd]) -> dict[ObjectRef, str]:
        """Returns the server's reason for each that it refused."""
        refused, applied = {}, []

        async def apply(crd: Crd) -> None:
            data = _crd_manifest(crd)
            if self._crds.get(crd.name) == data:
                return
            if reason := await self.write(data):
                refused[ref_of(data)] = reason
            else:
                self._crds[crd.name] = data
                applied.append(crd)

        await for_each(crds, apply)
        await asyncio.gather(*(await_in_force(self.client, crd, None) for crd in applied))
        return refused

    async def crds_of_operators(self) -> dict[str, Crd]:
        """Returns the CRDs that a pod or a hook has installed, or whose versions it has changed."""
        found = {}
        async for item in self.client.items(CRDS.path(), accept=METADATA_LIST):
            name, metadata = item["metadata"]["name"], item["metadata"]
            managers = {entry.get("manager") for entry in managed_entries(item) if not entry.get("subresource")}
            if NODE_LABEL in as_dict(metadata.get("labels")) or (name in self._crds and managers == {_HELM}):
                continue
            crd = Crd(await self.client.get(CRDS.path(name=name)), Origin(Location("the operator")))
            if name not in self._crds or _versions(crd) != _versions(Crd(self._crds[name], crd.origin)):
                found[name] = replace(crd, data=without_server_fields(crd))
        return found

    async def write(self, data: Json) -> str:
        """Returns why the server refused it, if it did. An object of a kind that nothing here serves is left out."""
        ref = ref_of(data)
        path = await self.objects.path(ref)
        if path is None:
            return ""
        await self.create_namespace(ref.namespace)
        request, forced = self.client.request, _MANAGER | {"force": "true"}
        reply = await request("PATCH", path, data, params=forced, content_type=APPLY_PATCH)
        if reply.status == 422 and not await holds_data(self.objects, ref):
            # A field cannot change. The run of the installer has reported that, unless the installer replaces objects.
            await self.delete(ref)
            reply = await request("PATCH", path, data, params=forced, content_type=APPLY_PATCH)
        if reply.status in (400, 500):
            # Helm 3 and kubectl pass over an unknown field, which fails an apply.
            reply = await request("POST", path.rpartition("/")[0], data, params=_MANAGER)
            if reply.status == 409:
                reply = await request("PATCH", path, data, params=_MANAGER, content_type=MERGE_PATCH)
        return "" if reply.ok else reply.message

    async def delete(self, ref: ObjectRef) -> None:
        """A webhook may refuse. What then stays does no harm here."""
        if path := await self.objects.path(ref):
            await self.client.request("DELETE", path, {"propagationPolicy": "Background"})

    async def create_namespace(self, name: str | None) -> None:
        if name and name not in self._namespaces:
            await self.client.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
            self._namespaces.add(name)

    async def _run_hooks(self, event: str, rollout: Rollout) -> None:
        for release in self.releases:
            hooks = [one for one in release.hooks if event in hook_events(one) and one["kind"] != KIND]
            for hook in sorted(hooks, key=_hook_order):
                if not await holds_data(self.objects, ref_of(hook)):
                    await self.delete(ref_of(hook))
                if reason := await self.write(hook):
                    rollout.refused[ref_of(hook)] = reason
                elif hook["kind"] in ("Job", "Pod"):
                    rollout.hooks.append(await self.node.run_job(hook, release.namespace, release=str(release)))
            for hook in hooks:
                if "hook-succeeded" in _annotation(hook, "helm.sh/hook-delete-policy"):
                    await self.delete(ref_of(hook))


@contextlib.asynccontextmanager
async def open_operator_sandbox(
    kube_version: str | None, mirrors: Mapping[str, str], progress: Progress, cluster_ips: Iterable[str] = ()
) -> AsyncIterator[OperatorSandbox]:
    """Raises CannotRunError where images cannot be confined."""
    async with (
        open_release_sandbox(kube_version, progress, calls_webhooks=True, cluster_ips=cluster_ips) as sandbox,
        open_node(sandbox, mirrors, progress) as node,
    ):
        await sandbox.start_controllers(progress=progress)
        yield OperatorSandbox(sandbox, ObjectClient(await sandbox.plane.client()), node)


def cluster_ips_of(releases: Iterable[RenderedRelease]) -> list[str]:
    services = (data for data in _manifests_of(releases) if data["kind"] == "Service")
    return [str(address) for data in services if (address := value_at(data, ("spec", "clusterIP")))]


def shipped_by(releases: Iterable[RenderedRelease]) -> set[Identity]:
    """Returns the identities of the objects that the releases write themselves."""
    return {identity(ref_of(data)) for release in releases for data in (*release.manifests, *release.hooks)}


def _manifests_of(releases: Iterable[RenderedRelease]) -> list[Json]:
    return [data for release in releases for data in release.manifests if data["kind"] != KIND]


def _crd_manifest(crd: Crd) -> Json:
    """Descriptions are most of a CRD's size, and no operator reads them."""
    data = without_server_fields(crd, keeps_ca_bundle=len(ca_bundle_of(crd.spec) or "") >= _SHORTEST_CA_BUNDLE)
    return data | {"spec": data["spec"] | {"versions": list(map(version_without_descriptions, crd.spec["versions"]))}}


def _versions(crd: Crd) -> object:
    return crd.storage_version, {name: outline(crd.schema(name)) for name in crd.served_versions}


def _hook_order(hook: Json) -> tuple[int, bool, str]:
    """Helm goes by weight. A Job comes after the accounts and roles of its own weight, which its pod would wait for."""
    weight = _annotation(hook, "helm.sh/hook-weight").strip()
    number = int(weight) if weight.removeprefix("-").isdecimal() else 0
    return number, hook["kind"] in ("Job", "Pod"), str(ref_of(hook).name)


def _annotation(data: Json, name: str) -> str:
    return str(as_dict(metadata_of(data).get("annotations")).get(name, ""))
