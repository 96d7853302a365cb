"""The broken states that an earlier, careless migration leaves behind."""

from collections import Counter
from collections.abc import Iterator

from seatrial.model.crd import Crd
from seatrial.model.findings import Finding
from seatrial.model.rules import storage
from seatrial.model.text import count
from seatrial.storage.census import Census
from seatrial.storage.dependants.evidence import Evidence, Leaving
from seatrial.storage.notes import Notes
from seatrial.storage.stored_counts import is_version


def examine(crd: Crd, census: Census, in_etcd: Counter[str] | None, evidence: Evidence) -> None:
    evidence.findings += _broken(crd, census, in_etcd or Counter())
    if census.objects is None:
        message = (
            f"The objects of {crd.name} could not be listed, so their field managers are unknown: {census.failure}"
        )
        fix = "Repair it first." if census.stored_at_removed else "Run it again once this user can list them."
        evidence.unverified(f"the objects of {crd.name}", message, fix)
    if unreadable := sum(number for label, number in (in_etcd or {}).items() if not is_version(label)):
        message = f"etcd holds {count(unreadable, 'object')} of {crd.name} in a form that does not show the version."
        evidence.unverified(f"stored versions of {crd.name} in etcd", message, "Rely on status.storedVersions.")


def _broken(crd: Crd, census: Census, in_etcd: Counter[str]) -> Iterator[Finding]:
    repair = f"Run `seatrial migrate {crd.name}`, which repairs it."
    removed = {label for label in in_etcd if is_version(label)} | {census.stored_at_removed or crd.storage_version}
    for version in sorted(removed - crd.versions.keys()):
        message = f"An object is stored at {version}, which the CRD no longer has. Listing {crd.plural} fails with 500."
        yield Leaving(crd, version).finding(storage.STORED_AT_REMOVED, "", message, repair)
    for version in Notes.of(crd).restored:
        message = f"`migrate` put {version} back to reach the objects stored at it, and has not finished."
        yield Leaving(crd, version).finding(storage.STORED_AT_REMOVED, "", message, repair)
    for version in sorted(census.labelled.keys() - crd.versions.keys()):
        number = census.labelled[version]
        message = f"{version} was removed, and the managedFields of {count(number, 'object')} still name it. "
        message += "Server-side apply to them fails with 500."
        yield Leaving(crd, version).finding(storage.MANAGED_AT_REMOVED, "", message, repair, objects=number)
    for version in sorted((in_etcd.keys() & crd.versions.keys()) - set(crd.stored_versions)):
        message = f"etcd holds {count(in_etcd[version], 'object')} at {version}, which storedVersions does not list."
        fix = f"Run `seatrial migrate {crd.name} --even-if-trimmed` before anything removes {version}."
        yield Leaving(crd, version).finding(storage.TRIMMED_EARLY, "", message, fix, objects=in_etcd[version])
