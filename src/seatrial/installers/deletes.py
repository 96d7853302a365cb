"""What leaves a release, and whether it may be deleted. The same rules hold for Helm and for manifests."""

from collections.abc import Iterable

from seatrial.kube.objects import ObjectClient
from seatrial.model import crd as crds
from seatrial.model.document import Json, ObjectRef, as_dict, is_built_in, metadata_of, split_api_version
from seatrial.model.findings import Finding, Rule
from seatrial.model.rules.upgrade import LEFT_BEHIND

KEEP_POLICY = "helm.sh/resource-policy"
# Deleting one of these would take more with it than the release brought.
NEVER_DELETED = ("Namespace", "PersistentVolumeClaim", "PersistentVolume")
# It holds a group, a kind, a namespace and a name, since an object is the same one at every version.
Identity = tuple[str, str, str | None, str | None]


def identity(ref: ObjectRef) -> Identity:
    return split_api_version(ref.api_version)[0], ref.kind, ref.namespace, ref.name


def without(refs: Iterable[ObjectRef], others: Iterable[ObjectRef]) -> list[ObjectRef]:
    unwanted = set(map(identity, others))
    return [ref for ref in refs if identity(ref) not in unwanted]


def has_keep_policy(data: Json) -> bool:
    """Helm asks the live object, and not its manifest."""
    return as_dict(metadata_of(data).get("annotations")).get(KEEP_POLICY) == "keep"


def may_hold_data(ref: ObjectRef) -> bool:
    """Is `holds_data` where no server can be asked. It takes every kind that is not built in for a custom resource."""
    return ref.kind in (crds.KIND, *NEVER_DELETED) or not is_built_in(ref.api_version)


async def holds_data(objects: ObjectClient, ref: ObjectRef) -> bool:
    """No rollback could bring back the content of a CRD, a Namespace, a volume, its claim or a custom resource."""
    if ref.kind in (crds.KIND, *NEVER_DELETED):
        return True
    served = await objects.served(ref.api_version, ref.kind)
    if served is None:
        return True
    group = split_api_version(ref.api_version)[0]
    name = f"{served['name']}.{group}"
    # The group of a CRD has a dot.
    return "." in group and bool(await objects.get(ObjectRef(crds.API_VERSION, crds.KIND, None, name)))


def finding_about(rule: Rule, ref: ObjectRef, message: str, fix: str = "") -> Finding:
    if ref.kind == crds.KIND:
        return rule.finding(message, fix=fix, crd=ref.name)
    return rule.finding(message, fix=fix, object=ref)


def left_by_rollback(ref: ObjectRef) -> Finding:
    message = "The old release lacks it. It stays, since it may hold data or the plan does not name it."
    return finding_about(LEFT_BEHIND, ref, message)
