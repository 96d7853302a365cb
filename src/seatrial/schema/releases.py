"""Every difference between two releases that can be told from their CRDs alone."""

from collections.abc import Iterator

from seatrial.model.crd import Crd
from seatrial.model.release import Release
from seatrial.model.rules.crds import REMOVED
from seatrial.schema.claims import Effect
from seatrial.schema.contents import compare_schemas
from seatrial.schema.definition import compare_definitions
from seatrial.schema.difference import Difference
from seatrial.schema.helm import helm_traps
from seatrial.schema.refusals import refusals
from seatrial.schema.rollback import rollback_blockers


def compare_releases(old: Release, new: Release) -> Iterator[Difference]:
    for name in sorted(old.crds.keys() | new.crds.keys()):
        before, after = old.crds.get(name), new.crds.get(name)
        if after:
            yield from map(Difference, refusals(before, after))
        if before and after:
            yield from compare_definitions(before, after)
            yield from compare_schemas(before, after)
            yield from rollback_blockers(before, after)
        elif before:
            yield _removed(before, new)
    yield from helm_traps(old, new)


def namesake(removed: Crd, new: Release) -> Crd | None:
    """The CRD that has the same kind under another name, as after a renamed API group."""
    return next((crd for crd in new.crds.values() if crd.kind == removed.kind and crd.name != removed.name), None)


def _removed(crd: Crd, new: Release) -> Difference:
    message = "The new release does not have this CRD."
    if successor := namesake(crd, new):
        message += f" It has the same kind in the API group {successor.group}, to which no object moves by itself."
    return Difference(REMOVED.finding(message, crd=crd.name, location=crd.origin.start), Effect.UNSERVES)
