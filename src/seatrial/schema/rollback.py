"""Whether the old CRDs could be applied again after the upgrade."""

from collections.abc import Iterator

from seatrial.model.crd import Crd
from seatrial.model.rules.crds import ROLLBACK_BLOCKED
from seatrial.schema.difference import Difference


def rollback_blockers(old: Crd, new: Crd) -> Iterator[Difference]:
    if new.storage_version not in old.versions:
        message = f"{new.storage_version} becomes the storage version, and the old CRD lacks it: it would be refused."
        location = new.origin.locate((*new.version_path(new.storage_version), "storage"))
    elif (old.kind, old.namespaced) != (new.kind, new.namespaced):
        message, location = "The kind or the scope cannot be changed back in place either.", new.locate("spec", "scope")
    else:
        return
    yield Difference(ROLLBACK_BLOCKED.finding(message, crd=new.name, location=location))
