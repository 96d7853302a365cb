"""Stops and starts the Deployments, StatefulSets and DaemonSets that make up an operator."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from seatrial.kube.resources import Resource
from seatrial.model.document import Json, mapping
from seatrial.model.rules.upgrade import STEP_FAILED
from seatrial.upgrade.formats.plan import Ref
from seatrial.upgrade.halting import HaltError
from seatrial.upgrade.operators.resources import Resources

KINDS = ("Deployment", "StatefulSet", "DaemonSet")
PODS = Resource("", "v1", "pods")
# Holds the number of replicas to go back to. A DaemonSet is stopped by a node selector of this name.
STOPPED = "seatrial.dev/stopped"
_PAUSE = 0.25


def images_of(workload: Json) -> list[str]:
    containers = mapping(mapping(mapping(workload.get("spec")).get("template")).get("spec")).get("containers")
    return sorted(str(mapping(container).get("image")) for container in containers or [])


class Workloads:
    def __init__(self, resources: Resources, refs: Sequence[Ref], timeout: float) -> None:
        self._resources, self._refs, self._timeout = resources, refs, timeout

    async def present(self) -> list[Json]:
        return [live for ref in self._refs if (live := await self._resources.get(ref))]

    async def stop(self) -> None:
        for ref in self._refs:
            await self._resources.edit(ref, _stopping)

        async def what_runs() -> str:
            return next((f"the pod {pod['metadata']['name']} still runs" for pod in await self.pods()), "")

        await self.wait("The operator did not stop", what_runs)

    async def resume(self) -> None:
        for ref in self._refs:
            await self._resources.edit(ref, _resuming)

        async def what_lags() -> str:
            lagging = [f"{one['kind']} {one['metadata']['name']}" for one in await self.present() if not _is_out(one)]
            return f"{lagging[0]} is not ready{_trouble(await self.pods())}" if lagging else ""

        if await self._resources.has_nodes():
            await self.wait("The operator did not start", what_lags)

    async def pods(self) -> list[Json]:
        """Those that can still act."""
        found = []
        for workload in await self.present():
            path, selector = PODS.path(workload["metadata"]["namespace"]), _selector(workload["spec"]["selector"])
            found += [pod async for pod in self._resources.client.items(path, params={"labelSelector": selector})]
        return [pod for pod in found if mapping(pod.get("status")).get("phase") not in ("Succeeded", "Failed")]

    async def wait(self, failure: str, obstacle: Callable[[], Awaitable[str]]) -> None:
        deadline = time.monotonic() + self._timeout
        while found := await obstacle():
            if time.monotonic() > deadline:
                raise HaltError(STEP_FAILED.finding(f"{failure} within {self._timeout:.0f} s: {found}."))
            await asyncio.sleep(_PAUSE)


def _stopping(live: Json) -> Json | None:
    if live["kind"] == "DaemonSet":
        return None if STOPPED in _node_selector(live) else _selecting("true")
    replicas = live["spec"].get("replicas", 1)
    return {"metadata": {"annotations": {STOPPED: str(replicas)}}, "spec": {"replicas": 0}} if replicas else None


def _resuming(live: Json) -> Json | None:
    """A release that says how many replicas it wants has started itself."""
    if live["kind"] == "DaemonSet":
        return _selecting(None) if STOPPED in _node_selector(live) else None
    if not (before := mapping(live["metadata"].get("annotations")).get(STOPPED)):
        return None
    return {"metadata": {"annotations": {STOPPED: None}}, "spec": {"replicas": live["spec"]["replicas"] or int(before)}}


def _node_selector(live: Json) -> Json:
    return mapping(live["spec"]["template"]["spec"].get("nodeSelector"))


def _selecting(value: str | None) -> Json:
    return {"spec": {"template": {"spec": {"nodeSelector": {STOPPED: value}}}}}


def _is_out(live: Json) -> bool:
    """Every pod is of the current template and ready, and no old one is left."""
    status = mapping(live.get("status"))
    if live["kind"] == "DaemonSet":
        wanted, counts = status.get("desiredNumberScheduled", 0), ["updatedNumberScheduled", "numberAvailable"]
    else:
        wanted, counts = live["spec"]["replicas"], ["replicas", "updatedReplicas", "availableReplicas"]
    is_seen = status.get("observedGeneration", 0) >= live["metadata"]["generation"]
    return is_seen and all(status.get(name, 0) == wanted for name in counts)


def _trouble(pods: list[Json]) -> str:
    states = (one.get("state") for pod in pods for one in mapping(pod.get("status")).get("containerStatuses") or [])
    reasons = (mapping(mapping(state).get("waiting")).get("reason") for state in states)
    return next((f" ({reason})" for reason in reasons if reason), "")


def _selector(selector: Json) -> str:
    forms = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}
    terms = [f"{key}={value}" for key, value in mapping(selector.get("matchLabels")).items()]
    for one in selector.get("matchExpressions") or []:
        terms.append(forms[one["operator"]].format(one["key"], ",".join(one.get("values") or [])))
    return ",".join(terms)
