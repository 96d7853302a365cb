"""Finds the Argo CD or Flux object that manages what a run writes, and whether it would put it back."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field, replace

from seatrial.kube.client import Client
from seatrial.kube.reply import ApiError
from seatrial.kube.resources import Resource
from seatrial.model.crd import KIND
from seatrial.model.document import Json, mapping, split_api_version
from seatrial.model.findings import Finding, Severity
from seatrial.model.paths import value_at
from seatrial.model.rules.upgrade import WOULD_REVERT
from seatrial.model.text import count
from seatrial.storage.definitions import read_crd
from seatrial.storage.listing import collection_of, sightings
from seatrial.upgrade.formats.plan import Hop
from seatrial.upgrade.operators.resources import Resources, ref_of

CRDS, OPERATOR, OBJECTS = "CRD", "object of the operator", "object"
APPLICATION = "Application"
_GROUPS = {
    "Kustomization": "kustomize.toolkit.fluxcd.io",
    "HelmRelease": "helm.toolkit.fluxcd.io",
    APPLICATION: "argoproj.io",
}
_FLUX_OPT_OUTS = {
    ("kustomize.toolkit.fluxcd.io/reconcile", "disabled"),
    ("kustomize.toolkit.fluxcd.io/ssa", "ignore"),
    ("kustomize.toolkit.fluxcd.io/ssa", "ifnotpresent"),
}
# A group, a kind, a namespace and a name.
_Identity = tuple[str, str, str, str]


@dataclass(frozen=True)
class Keeper:
    kind: str
    namespace: str
    name: str
    # None if it cannot be seen from this cluster.
    data: Json | None = field(default=None, compare=False)

    def __str__(self) -> str:
        tool = "Argo CD" if self.kind == APPLICATION else "Flux"
        return f"{tool} {self.kind} {self.namespace + '/' if self.namespace else ''}{self.name}"

    @property
    def syncs_by_itself(self) -> bool:
        data = self.data or {}
        if self.kind != APPLICATION:
            return not value_at(data, ("spec", "suspend"))
        is_skipped = value_at(data, ("metadata", "annotations", "argocd.argoproj.io/skip-reconcile")) == "true"
        automated = value_at(data, ("spec", "syncPolicy", "automated"))
        return isinstance(automated, dict) and automated.get("enabled") is not False and not is_skipped

    @property
    def reverts(self) -> bool:
        heals = self.kind != APPLICATION or value_at(self.data, ("spec", "syncPolicy", "automated", "selfHeal"))
        return bool(self.syncs_by_itself and heals)

    @property
    def suspension(self) -> str:
        if self.kind == APPLICATION:
            return f"argocd app set {self.namespace + '/' if self.namespace else ''}{self.name} --sync-policy none"
        return f"flux suspend {self.kind.lower()} {self.name} --namespace {self.namespace}"

    @property
    def path(self) -> str:
        """In its repository."""
        return str(value_at(self.data, ("spec", "path")) or value_at(self.data, ("spec", "source", "path")) or "")


class Keepers:
    def __init__(self, found: dict[str, list[Keeper] | None]) -> None:
        """By kind. None means that the cluster lacks that kind, or will not list it."""
        self._found = found
        self._by_inventory = {
            item: one for keepers in found.values() for one in keepers or () for item in _inventory(one)
        }

    @classmethod
    async def read(cls, client: Client) -> "Keepers":
        found: dict[str, list[Keeper] | None] = dict.fromkeys(_GROUPS)
        for kind, group in _GROUPS.items():
            reply = await client.request("GET", f"/apis/{group}")
            with contextlib.suppress(ApiError):
                version = reply.require(f"look up {group}")["preferredVersion"]["version"]
                items = client.items(Resource(group, version, kind.lower() + "s").path())
                found[kind] = [
                    Keeper(kind, one["metadata"].get("namespace", ""), one["metadata"]["name"], one)
                    async for one in items
                ]
        return cls(found)

    def of(self, data: Json) -> set[Keeper]:
        """`data` needs only its type and its metadata."""
        metadata = data["metadata"]
        marks = mapping(metadata.get("labels")) | mapping(metadata.get("annotations"))
        group = split_api_version(data["apiVersion"])[0]
        identity = (group, data["kind"], metadata.get("namespace", ""), metadata["name"])
        keepers = {self._by_inventory.get(identity), self._application(marks, identity)}
        for kind in ("Kustomization", "HelmRelease"):
            if name := marks.get(f"{_GROUPS[kind]}/name"):
                keepers.add(self._named(kind, marks.get(f"{_GROUPS[kind]}/namespace", ""), name))
        is_opted_out = any((key, str(value).lower()) in _FLUX_OPT_OUTS for key, value in marks.items())
        return {one for one in keepers if one and not (is_opted_out and one.kind == "Kustomization")}

    def _application(self, marks: Json, identity: _Identity) -> Keeper | None:
        tracking = marks.get("argocd.argoproj.io/tracking-id", "")
        # Controllers copy the annotation to what they create. It counts only on the object that it names.
        tracked = tracking.partition(":")[0] if tracking.endswith(f"/{identity[3]}") else ""
        if name := tracked or marks.get("argocd.argoproj.io/instance"):
            return self._named(APPLICATION, *name.rpartition("_")[::2])
        # Argo CD 2 tracks by this label, which most charts set too.
        name = marks.get("app.kubernetes.io/instance", "")
        return self._named(APPLICATION, *name.rpartition("_")[::2]) if name and self._found[APPLICATION] else None

    def _named(self, kind: str, namespace: str, name: str) -> Keeper | None:
        if (keepers := self._found[kind]) is None:
            return Keeper(kind, namespace, name)
        return next((one for one in keepers if one.name == name and namespace in ("", one.namespace)), None)


def _inventory(keeper: Keeper) -> Iterable[_Identity]:
    """Argo CD puts no mark on a CRD."""
    for one in value_at(keeper.data, ("status", "resources")) or ():
        yield one.get("group", ""), one.get("kind", ""), one.get("namespace", ""), one.get("name", "")
    for one in value_at(keeper.data, ("status", "inventory", "entries")) or ():
        namespace, _, rest = str(one.get("id")).partition("_")
        name, group, kind = ("__" + rest).rsplit("_", 2)
        yield group, kind, namespace, name.removeprefix("__").replace("__", ":")


Kept = dict[Keeper, dict[str, int]]


async def find_kept(client: Client, hops: Iterable[Hop]) -> Kept:
    """For each owner, how many things it manages that these hops write, by their part in the upgrade."""
    keepers = await Keepers.read(client)
    seen: dict[Keeper, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for hop in hops:
        async for part, data in _written(client, hop):
            for keeper in keepers.of(data):
                seen[keeper][part].add(str(ref_of(data)))
    return {one: {part: len(names) for part, names in seen[one].items()} for one in sorted(seen, key=str)}


async def _written(client: Client, hop: Hop) -> AsyncIterator[tuple[str, Json]]:
    for route in hop.routes:
        if (crd := await read_crd(client, route.crd)) is None:
            continue
        if route.new not in (None, route.old):
            yield CRDS, crd.data | {"kind": KIND}
        if (route.moves or route.tidies) and not route.copies_to:
            # Behind a webhook that is down, nothing can be listed, and a rollback must still be possible.
            try:
                async for one in sightings(collection_of(client, crd)):
                    yield OBJECTS, {"apiVersion": f"{crd.group}/", "kind": crd.kind, "metadata": one.metadata}
            except ApiError:
                if not crd.has_webhook:
                    raise
    if delivery := hop.operator:
        resources = Resources(client)
        is_ours = delivery.by in ("helm", "manifests")
        stopped = delivery.workloads if any(step.action == "stop" for step in hop.steps) else []
        for ref in [*delivery.writes, *delivery.removes, *delivery.workloads] if is_ours else stopped:
            if live := await resources.get(ref):
                yield OPERATOR, live


def reversions(kept: Kept, assumes_suspended: bool = False) -> list[Finding]:
    findings = []
    for keeper, parts in kept.items():
        what = ", ".join(
            count(n, part, part.replace("object", "objects", 1) if "object" in part else "")
            for part, n in parts.items()
        )
        fix = f"Suspend it until git holds the plan's changes: {keeper.suspension}"
        if keeper.data is None:
            message = f"The {keeper} manages {what}. It cannot be seen from this cluster, so it may be active."
            finding = WOULD_REVERT.finding(message, fix=f"{fix}, then pass --assume-suspended.")
            findings.append(replace(finding, severity=Severity.WARNING) if assumes_suspended else finding)
        elif keeper.reverts:
            findings.append(WOULD_REVERT.finding(f"The {keeper} manages {what}, and would revert the change.", fix=fix))
        elif keeper.syncs_by_itself:
            message = f"The {keeper} manages {what}. It does not heal drift, but any commit makes it sync."
            findings.append(WOULD_REVERT.finding(message, fix=fix, severity=Severity.WARNING))
    return [replace(finding, variant=finding.message) for finding in findings]
