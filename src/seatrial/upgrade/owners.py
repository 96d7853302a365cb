"""Which owners manage what a run writes, and what `plan`, `apply` and `rollback` make of each."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, replace

from seatrial.kube.client import Client
from seatrial.kube.objects import ObjectClient, ref_of
from seatrial.kube.owners import Owner, OwnerIndex, OwnerKind, SyncMode
from seatrial.kube.response import ApiError
from seatrial.model.crd import API_VERSION, KIND
from seatrial.model.document import Json
from seatrial.model.findings import Finding, Severity
from seatrial.model.ledger import Ledger
from seatrial.model.rules.upgrade import WOULD_REVERT
from seatrial.model.text import join_names, pluralize
from seatrial.rewrite.crds import read_crd
from seatrial.rewrite.objects import collection_of, list_objects
from seatrial.upgrade.formats.plan import Action, Hop

CRDS, OPERATOR, OBJECTS = "CRD", "object of the operator", "object"
# A ledger knows the check by this name.
OWNERS = "gitOpsOwners"
# Only these two have inventories. An unread owner of another kind is found by its labels and annotations.
_WITH_INVENTORY: tuple[OwnerKind, ...] = (OwnerKind.APPLICATION, OwnerKind.KUSTOMIZATION)


@dataclass(frozen=True)
class Managed:
    # For each owner, this counts the things that it manages and the run writes, by their part in the upgrade.
    parts: dict[Owner, dict[str, int]]
    # For each parent, these are the owners whose syncing it would switch back on. The outermost comes first.
    children: dict[Owner, list[Owner]]
    unread: list[OwnerKind]

    @property
    def to_suspend(self) -> list[Owner]:
        """A parent comes before its children. One that does nothing today needs no suspending."""
        parents = [one for one in self.children if one.sync is not SyncMode.WHEN_ASKED]
        return list(dict.fromkeys([*parents, *self.parts]))


async def find_managed(client: Client, hops: Iterable[Hop]) -> Managed:
    index = await OwnerIndex.read(client)
    seen: dict[Owner, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for hop in hops:
        async for part, data in _written(client, hop):
            for owner in index.of(data):
                # Helm acts only when someone runs it.
                if owner.kind is not OwnerKind.HELM:
                    seen[owner][part].add(str(ref_of(data)))
    parts = {one: {part: len(names) for part, names in seen[one].items()} for one in sorted(seen, key=str)}
    children: dict[Owner, list[Owner]] = defaultdict(list)
    for owner in parts:
        for parent in index.parents(owner):
            children[parent].append(owner)
    unread = [one for one in index.unread if one in _WITH_INVENTORY]
    return Managed(parts, children, unread)


async def _written(client: Client, hop: Hop) -> AsyncIterator[tuple[str, Json]]:
    for route in hop.routes:
        if (crd := await read_crd(client, route.crd)) is None:
            continue
        if route.changes_crd:
            yield CRDS, crd.data | {"apiVersion": API_VERSION, "kind": KIND}
        if (route.moves or route.migrates_first) and not route.copies_to:
            # Behind a webhook that is down, nothing can be listed, and a rollback must still be possible.
            try:
                async for one in list_objects(collection_of(client, crd)):
                    yield OBJECTS, {"apiVersion": f"{crd.group}/", "kind": crd.kind, "metadata": one.metadata}
            except ApiError:
                if not crd.has_webhook:
                    raise
    for install_plan in hop.install_plans:
        resources = ObjectClient(client)
        is_ours = install_plan.by in ("helm", "manifests")
        stopped = install_plan.workloads if any(step.action is Action.STOP for step in hop.steps) else []
        for ref in [*install_plan.writes, *install_plan.removes, *install_plan.workloads] if is_ours else stopped:
            if live := await resources.get(ref):
                yield OPERATOR, live


def check_owners(managed: Managed, ledger: Ledger, assumes_suspended: bool = False) -> list[Finding]:
    """Reports the owners that would revert the run. One that cannot be read stays open, whoever vouches for it."""
    for kind in managed.unread:
        message = f"The {kind}s could not be listed, so one that has left no mark on an object would be missed."
        fix = "Let this user list them in every namespace."
        ledger.open(OWNERS, kind, WOULD_REVERT.finding(message, fix=fix, severity=Severity.WARNING, variant=kind))
    findings = []
    for owner in dict.fromkeys([*managed.children, *managed.parts]):
        fix = f"Suspend it until git holds the plan's changes: {owner.suspension}"
        if owner in managed.parts:
            role, harm = f"manages {_counted(managed.parts[owner])}", "revert the change"
        else:
            role, harm = f"manages {join_names(map(str, managed.children[owner]), 3)}", "switch syncing back on"
        subject = f"{str(owner)[0].upper()}{str(owner)[1:]} {role}"
        finding = WOULD_REVERT.finding(f"{subject}, and would {harm}.", fix=fix, variant=str(owner))
        doubt = "Its settings cannot be read from this cluster" if owner.is_gitops else "It has no switch to read"
        unread = replace(
            finding, message=f"{subject}. {doubt}, so it may {harm}.", fix=f"{fix}, then pass --assume-suspended."
        )
        if assumes_suspended:
            unread = replace(unread, severity=Severity.WARNING, fix="Keep it suspended until git matches the cluster.")
        ledger.open(OWNERS, owner, unread)
        if owner.sync is not SyncMode.UNKNOWN:
            ledger.close(OWNERS, owner)
        if owner.sync is SyncMode.ON_DRIFT:
            findings.append(finding)
        elif owner.sync is SyncMode.ON_COMMIT:
            message = f"{subject}. It does not heal drift, but any commit makes it sync."
            findings.append(replace(finding, message=message, severity=Severity.WARNING))
    return findings


def _counted(parts: dict[str, int]) -> str:
    plurals = {CRDS: "CRDs", OPERATOR: "objects of the operator", OBJECTS: "objects"}
    return ", ".join(pluralize(number, part, plurals[part]) for part, number in parts.items())
