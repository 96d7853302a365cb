"""Who owns the operator, the schema and each object, and so who must sign."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from seatrial.kube.client import METADATA_LIST, Client
from seatrial.model.crd import Crd
from seatrial.model.document import Json, as_dict, key_of
from seatrial.model.findings import Finding
from seatrial.model.rules.upgrade import UNOWNED
from seatrial.model.stopped import object_finding
from seatrial.upgrade.formats.plan import OwnerScope
from seatrial.upgrade.formats.upgrade_file import Owners


@dataclass(frozen=True)
class ObjectOwners:
    owners: Owners
    # By namespace, this is the value of its label, if it has the one that the Upgrade file names.
    of_namespaces: dict[str, str]

    @classmethod
    async def read(cls, client: Client, owners: Owners) -> Self:
        found = {}
        if label := owners.resources.namespace_label:
            async for namespace in client.items("/api/v1/namespaces", accept=METADATA_LIST):
                if owner := as_dict(namespace["metadata"].get("labels")).get(label):
                    found[namespace["metadata"]["name"]] = owner
        return cls(owners, found)

    def of(self, data: Json) -> str | None:
        resources, metadata = self.owners.resources, data["metadata"]
        own = as_dict(metadata.get("labels")).get(resources.label or "")
        return own or self.of_namespaces.get(metadata.get("namespace")) or resources.default

    def unowned_finding(self, crd: Crd, data: Json) -> Finding:
        resources, causes = self.owners.resources, []
        if resources.label:
            causes.append(f"it has no label {resources.label}")
        if resources.namespace_label:
            causes.append(f"it is in no namespace with the label {resources.namespace_label}")
        cause = (
            f"There is no default owner, and {' and '.join(causes)}." if causes else "No owner is named for objects."
        )
        return object_finding(UNOWNED, crd, data, cause)


def owner_scopes(objects: Iterable[tuple[Crd, Json]], known: ObjectOwners) -> tuple[list[OwnerScope], list[Finding]]:
    owners = known.owners
    owned: dict[str, dict[str, list[str]]] = {owners.operator: defaultdict(list), owners.crds: defaultdict(list)}
    findings = []
    for crd, data in objects:
        if owner := known.of(data):
            owned.setdefault(owner, defaultdict(list))[crd.name].append(key_of(data["metadata"]))
        else:
            findings.append(known.unowned_finding(crd, data))
    scopes = [
        OwnerScope(owner=owner, operator=owner == owners.operator, crds=owner == owners.crds, objects=owned[owner])
        for owner in sorted(owned)
    ]
    return scopes, findings


def signers_of(scopes: Sequence[OwnerScope], approvers: Sequence[str]) -> list[str]:
    """A sole owner signs only where nobody else is named to."""
    owners = [scope.owner for scope in scopes] if len(scopes) > 1 or not approvers else []
    return sorted({*owners, *approvers})
