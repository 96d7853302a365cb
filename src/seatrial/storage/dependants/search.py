"""Looks in every place where a dependant can show."""

from collections.abc import Mapping, Sequence

from seatrial.kube.client import Client
from seatrial.model.progress import Progress
from seatrial.storage.census import Census
from seatrial.storage.dependants.evidence import Evidence, Leaving
from seatrial.storage.dependants.helm_releases import helm_releases
from seatrial.storage.dependants.hooks import hooks
from seatrial.storage.dependants.managers import managers
from seatrial.storage.dependants.owners import owners
from seatrial.storage.dependants.traffic import traffic

# What no search can see.
BLIND_SPOTS = ["the metrics of any other API server", "clients that only read, and were idle"]


async def find_dependants(
    client: Client,
    leaving: Sequence[Leaving],
    censuses: Mapping[str, Census],
    evidence: Evidence,
    *,
    namespace: str | None,
    observe: float,
    progress: Progress,
) -> None:
    if not leaving:
        return
    before = len(evidence.findings)
    for one in leaving:
        evidence.findings += managers(one, censuses[one.crd.name])
    await hooks(client, leaving, evidence)
    await helm_releases(client, leaving, evidence, namespace)
    await owners(client, leaving, evidence, namespace, progress)
    await traffic(client, leaving, evidence, observe, progress)
    found = evidence.findings[before:]
    evidence.findings[before:] = sorted(
        found, key=lambda one: (one.crd or "", one.version or "", one.rule, one.variant)
    )
