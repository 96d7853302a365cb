"""The CRDs of a run: each change is journalled before it is made, and a change by anyone else is noticed."""

from collections.abc import Collection, Mapping

from seatrial.kube.client import Client
from seatrial.kube.objects import applier_of
from seatrial.model.crd import Crd
from seatrial.model.document import Json, as_dict, canonical, digest_of, release_of
from seatrial.model.findings import Finding
from seatrial.model.managed_fields import managed_entries
from seatrial.model.rules.upgrade import CLUSTER_DIFFERS, LEFT_BEHIND
from seatrial.model.stopped import UpgradeStoppedError, stop_on
from seatrial.model.text import shorten
from seatrial.rewrite.content import labels_and_annotations
from seatrial.rewrite.crd_install import BRIDGE_ANNOTATION, dry_run_update, install
from seatrial.rewrite.crds import read_crd, restore_field_owners, set_stored_versions
from seatrial.upgrade.formats.plan import Plan
from seatrial.upgrade.formats.record import Journal
from seatrial.upgrade.objects import bridge

# The journal has this in place of the key and the digest of a CRD that does not exist.
ABSENT = "absent"
_REVERTED = "Something else changed this CRD during the run, such as a GitOps tool that was not suspended."


class JournalledCrds:
    def __init__(self, client: Client, journal: Journal, names: Collection[str], warnings: list[Finding]) -> None:
        self._client, self._journal, self._names, self._warnings = client, journal, names, warnings
        # By name, these are the states that this process can account for.
        self._expected: dict[str, set[str]] = {}

    async def accept_present(self) -> None:
        self._expected = {name: {spec_digest(await read_crd(self._client, name))} for name in self._names}

    async def require_unchanged(self) -> None:
        found = {name: spec_digest(await read_crd(self._client, name)) for name in self._expected}
        changed = [name for name, digest in found.items() if digest not in self._expected[name]]
        stop_on(CLUSTER_DIFFERS.finding(_REVERTED, fix="Suspend it, and apply again.", crd=name) for name in changed)

    async def live(self, name: str) -> Crd:
        crd = await read_crd(self._client, name)
        if crd is None:
            raise UpgradeStoppedError(CLUSTER_DIFFERS.finding("This CRD was deleted during the run.", crd=name))
        return crd

    async def has(self, name: str, key: str | None) -> bool:
        """Whether this record has put that definition in place, and it is still there."""
        digests = {one["digest"] for one in self._journal.find("crd", name=name, key=key)}
        return bool(digests) and spec_digest(await read_crd(self._client, name)) in digests

    async def put(self, key: str, wanted: Json, saved: Mapping[str, Json], is_exact: bool = False) -> None:
        """`key` names the definition in the journal. `saved` holds the CRDs as they were when the hop began."""
        name = wanted["metadata"]["name"]
        own = [one for one in self._journal.events if one["event"] in ("crd", "installed") and one["name"] == name]
        if own and (own[-1]["event"], own[-1]["key"]) == ("installed", key) and await self.has(name, key):
            return

        if BRIDGE_ANNOTATION in as_dict(wanted["metadata"].get("annotations")):
            wanted, refused = await _without_refused_rules(self._client, await self.live(name), wanted)
            for rule in refused:
                message = f"The server refused this rule in the temporary CRD, so it did not hold: {shorten(rule, 200)}"
                fix = "Check the objects that others wrote during the run."
                self._warnings.append(LEFT_BEHIND.finding(message, fix=fix, crd=name, variant=rule))

        def announce(crd: Crd) -> None:
            self._journal.add("crd", name=name, key=key, digest=spec_digest(crd))
            self._expected[name].add(spec_digest(crd))

        owners = managed_entries(saved[name]) if name in saved else None
        applier = "helm" if release_of(wanted) else applier_of(*saved.values())
        crd = await install(self._client, wanted, applier=applier, owners=owners, is_exact=is_exact, announce=announce)
        self._expected[name] &= {spec_digest(crd)}
        self._journal.add("installed", name=name, key=key)

    async def release_ownership(self) -> None:
        """A run that was killed just after it wrote to a CRD still owns what it wrote."""
        for name in self._names:
            if crd := await read_crd(self._client, name):
                await restore_field_owners(self._client, crd, managed_entries(crd.data))

    def expect_absent(self, name: str) -> None:
        self._journal.add("crd", name=name, key=ABSENT, digest=ABSENT)
        self._expected[name].add(ABSENT)

    async def trim(self, crd: Crd) -> None:
        """`crd` is as it was before its objects were rewritten: any change since then is refused."""
        if (await self.live(crd.name)).data["status"]["storedVersions"] != [crd.storage_version]:
            self._journal.add("trim", name=crd.name, version=crd.storage_version)
            await set_stored_versions(self._client, crd, [crd.storage_version])


async def unexpected_crds(client: Client, plan: Plan, journal: Journal | None) -> list[Finding]:
    """Returns a finding for each CRD that is neither as it was planned for, nor as a journalled step left it."""
    findings = []
    planned = {route.crd: spec_digest(plan.crd(route.old)) for route in plan.hops[0].routes if route.old}
    for name in plan.crd_names:
        known = {planned.get(name, ABSENT)}
        if journal:
            known |= {event["digest"] for event in journal.find("crd", name=name)}
        digest = spec_digest(await read_crd(client, name))
        if digest in known:
            continue
        cause = "has changed" if name in planned else "has appeared"
        if digest == ABSENT:
            cause = "is gone"
        findings.append(CLUSTER_DIFFERS.finding(f"This CRD {cause} since the plan was made.", crd=name))
    return findings


def spec_digest(crd: Crd | None) -> str:
    """The CRD must come from a server, with defaults. Its webhook's address and CA are left out: operators set them."""
    if crd is None:
        return ABSENT
    return digest_of(canonical(crd.spec | {"conversion": crd.has_webhook}))


def changes_nothing(old: Crd, new: Crd) -> bool:
    """Returns False if in doubt: the server then finds that there is nothing to write."""
    before, after = labels_and_annotations(old.data), labels_and_annotations(new.data)
    return has_same_spec(old, new) and all(after[key].items() <= before[key].items() for key in after)


def has_same_spec(old: Crd, new: Crd) -> bool:
    return _defaulted(old) == _defaulted(new)


def _defaulted(crd: Crd) -> Json:
    names = {"singular": crd.kind.lower(), "listKind": f"{crd.kind}List"} | crd.spec["names"]
    return {"conversion": {"strategy": "None"}, "preserveUnknownFields": False} | crd.spec | {"names": names}


async def _without_refused_rules(client: Client, live: Crd, wanted: Json) -> tuple[Json, list[str]]:
    """A rule that suits each release may not compile for the fields of both, or cost too much beside the others."""
    refused: list[str] = []
    while True:
        reply = await dry_run_update(client, live, wanted)
        causes = reply.causes if reply.status == 422 else []
        wanted, rules = bridge.without_rules_at(wanted, (str(cause.get("field")) for cause in causes))
        if not rules:
            return wanted, list(dict.fromkeys(refused))
        refused += rules
