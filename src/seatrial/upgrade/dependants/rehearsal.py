"""Gives a rehearsal copies of the dependants, so that its steps repair them and take the repair back.

The copy of a Helm release has only the objects that must move, and no value or Secret of the real one.
"""

import contextlib
from collections.abc import AsyncIterator

from seatrial.conversion import yaml_text
from seatrial.kube import helm_releases as records
from seatrial.kube.client import METADATA_LIST, Client
from seatrial.kube.concurrency import for_each
from seatrial.model.document import Json
from seatrial.model.rules.upgrade import STEP_FAILED
from seatrial.model.stopped import stop_on
from seatrial.storage.dependants.stranded import HelmDependant, Referrer, Stranded

_NAMESPACE = "default"
_LABEL = "seatrial.dev/rehearsed-dependant"
_SECRETS, _CONFIG_MAPS = (driver.path(_NAMESPACE) for driver in records.DRIVERS)


@contextlib.asynccontextmanager
async def copies_of(client: Client, found: Stranded) -> AsyncIterator[None]:
    """Raises UpgradeStoppedError at its end, unless the copies are as they were."""
    releases = {f"rehearsed-{number}": one for number, one in enumerate(found.releases)}
    referrers = {f"rehearsed-{number}": one for number, one in enumerate(found.referrers)}

    async def create(data: Json) -> None:
        path = _SECRETS if data["kind"] == "Secret" else _CONFIG_MAPS
        (await client.request("POST", path, data)).require("copy a dependant for the rehearsal")

    if not found.has_dependants:
        yield
        return
    try:
        await for_each((_release(name, one) for name, one in releases.items()), create)
        await for_each((_referrer(name, one) for name, one in referrers.items()), create)
        yield
        changed = await _changed(client, releases, referrers)
        stop_on(STEP_FAILED.finding(f"The rollback did not bring {one} back.", variant=one) for one in changed)
    finally:
        for path in (_SECRETS, _CONFIG_MAPS):
            await client.request("DELETE", path, params={"labelSelector": _LABEL}, idempotent=True)


async def _changed(client: Client, releases: dict[str, HelmDependant], referrers: dict[str, Referrer]) -> list[str]:
    """A garbage collector may have deleted the copy of a referrer, whose owner is in another cluster."""
    changed, params = [], {"labelSelector": _LABEL}
    async for secret in client.items(_SECRETS, params=params):
        release = releases[secret["metadata"]["labels"]["name"]]
        if records.decode_release(secret | {"kind": "Secret"})["manifest"] != _manifest(release):
            changed.append(f"the Helm release {release.key}")
    async for config_map in client.items(_CONFIG_MAPS, params=params, accept=METADATA_LIST):
        referrer = referrers[config_map["metadata"]["name"]]
        if config_map["metadata"].get("ownerReferences") != referrer.references:
            changed.append(f"the owner reference of {referrer.ref}")
    return changed


def _release(name: str, release: HelmDependant) -> Json:
    labels = {"owner": "helm", "name": name, "version": "1", "status": "deployed", _LABEL: "true"}
    metadata = {"name": f"sh.helm.release.v1.{name}.v1", "labels": labels}
    record = {"name": name, "namespace": release.namespace, "version": 1, "manifest": _manifest(release)}
    return records.encode_release({"apiVersion": "v1", "kind": "Secret", "metadata": metadata}, record)


def _manifest(release: HelmDependant) -> str:
    return "".join(f"---\n{yaml_text.document(data)}" for data in release.objects)


def _referrer(name: str, referrer: Referrer) -> Json:
    metadata = {"name": name, "labels": {_LABEL: "true"}, "ownerReferences": referrer.references}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
