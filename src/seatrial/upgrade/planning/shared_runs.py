"""Runs the installers once for all the clusters of a fleet that would give the same result.

A run depends on the releases, and on what it reads from the cluster. So the reads of one run are noted, and another
cluster takes its result only if it answers every one of them alike.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from seatrial.kube.client import Client
from seatrial.kube.helm_releases import decode_release, fingerprint
from seatrial.kube.response import Response
from seatrial.kube.target import Read, Target
from seatrial.model.crd import Crd
from seatrial.model.document import Json, as_dict, canonical, digest_of
from seatrial.model.progress import Progress
from seatrial.model.release import ChartInstall, Release
from seatrial.upgrade.planning.release_run import RehearsedReleases, rehearse_releases

# This many results are kept, so that memory does not grow with the number of clusters.
_MOST_KEPT = 4
# Each cluster has its own value of these, whatever is installed in it.
_OWN_TO_CLUSTER = frozenset({"uid", "resourceVersion", "creationTimestamp", "generation"})
_HELM_LABELS = ("name", "owner", "status", "version")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Noted:
    inputs: str
    answers: dict[Read, str]
    result: RehearsedReleases


class SharedReleaseRuns:
    def __init__(self) -> None:
        self._noted: list[_Noted] = []
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def rehearse(
        self,
        cluster: Target,
        version: str | None,
        crds: Mapping[str, Crd],
        releases: Sequence[Release],
        progress: Progress,
    ) -> RehearsedReleases:
        described = [
            version,
            {name: _comparable(crd.data) for name, crd in crds.items()},
            list(map(_inputs_of, releases)),
        ]
        inputs = digest_of(canonical(described))

        # Clusters with the same inputs take turns, since each will most likely take an earlier one's result.
        async with self._turns[inputs]:
            for noted in (one for one in self._noted if one.inputs == inputs):
                if await _answers_alike(cluster, noted.answers):
                    progress.note("Its releases are as in another cluster, so that run of their installers counts.")
                    return noted.result
            answers: dict[Read, str] = {}

            def note(read: Read, reply: Response) -> None:
                answers[read] = _digest(reply)

            result = await rehearse_releases(replace(cluster, on_read=note), version, crds, releases, progress)
            self._noted = [_Noted(inputs, answers, result), *self._noted][:_MOST_KEPT]
            return result


def _inputs_of(release: Release) -> Any:
    install = release.install
    if isinstance(install, ChartInstall):
        place = [install.namespace, install.name, install.storage_namespace, install.takes_ownership]
        return [release.name, release.pins, place, install.chart.values.installed.decode()]
    return [release.name, release.pins, install and install.namespace, release.manifests]


async def _answers_alike(cluster: Target, answers: Mapping[Read, str]) -> bool:
    async with Client(cluster) as client:
        for read, digest in answers.items():
            if _digest(await client.request("GET", read.path, params=dict(read.params), accept=read.accept)) != digest:
                _log.debug("cluster %s differs at %s", cluster.name, read.path)
                return False
    return True


def _digest(reply: Response) -> str:
    body = reply.body if reply.ok else {}
    has_more = bool(as_dict(body.get("metadata")).get("continue"))
    if isinstance(body.get("items"), list):
        return digest_of(canonical([has_more, list(map(_comparable, body["items"]))]))
    return digest_of(canonical([reply.status, _comparable(body)]))


def _comparable(data: Json) -> Json:
    """Leaves out identities, times and addresses. Field owners stay, since Helm 4 can conflict with them."""
    metadata = {key: value for key, value in as_dict(data.get("metadata")).items() if key not in _OWN_TO_CLUSTER}
    metadata["managedFields"] = [entry | {"time": None} for entry in metadata.get("managedFields") or []]
    data = data | {"metadata": metadata, "status": _without_times(data.get("status"))}
    if as_dict(metadata.get("labels")).get("owner") == "helm":
        labels = {name: metadata["labels"].get(name) for name in _HELM_LABELS}
        record = decode_release(data) if "kind" in data and "release" in as_dict(data.get("data")) else {}
        content = [
            fingerprint(record),
            record.get("chart"),
            record.get("hooks") and _hooks(record),
            record.get("apply_method"),
        ]
        return {"name": metadata.get("name"), "labels": labels, "record": content if record else data.get("data")}
    if data.get("kind") == "Service" and data["spec"].get("clusterIP") != "None":
        data["spec"] = {key: value for key, value in data["spec"].items() if not key.startswith("clusterIP")}
    return data


def _hooks(record: Json) -> list[Any]:
    return [hook.get("manifest") for hook in record["hooks"]]


def _without_times(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_times(member) for key, member in value.items() if not key.endswith("Time")}
    return list(map(_without_times, value)) if isinstance(value, list) else value
