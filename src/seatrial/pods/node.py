"""The sandbox's one node. It runs a release's own pods, and does what a cluster would do around them."""

import asyncio
import contextlib
import functools
import itertools
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from seatrial.kube.client import Retries
from seatrial.kube.helm_releases import hook_events
from seatrial.kube.informer import StreamingClient
from seatrial.kube.response import ApiError
from seatrial.kube.waiting import SANDBOX_INTERVAL, WaitTimeoutError, wait_until
from seatrial.model.document import Json, ObjectRef, as_dict, metadata_of
from seatrial.model.paths import value_at
from seatrial.model.progress import Progress
from seatrial.pods import objects
from seatrial.pods.controllers import Controllers
from seatrial.pods.images import ImageStore
from seatrial.pods.machine import find_bwrap
from seatrial.pods.namespaces import open_namespaces
from seatrial.pods.network import open_network
from seatrial.pods.objects import RESOURCES, NodeClient
from seatrial.pods.pod import Pod, Runtime
from seatrial.pods.release import images_in, running_workloads
from seatrial.pods.services import API_SERVICE
from seatrial.pods.status import NODE_NAME, CannotRunError, Limits, PodStatus
from seatrial.programs.scratch import private_folder, short_socket_path
from seatrial.sandbox.release import ReleaseSandbox

_MOST_JOB_ATTEMPTS = 3


@dataclass
class _Started:
    pod: Pod
    # These are the workload, and the objects between it and the pod.
    workload: Json
    replica_set: Json | None
    # This is the Pod as the server last returned it.
    stored: Json | None = None
    task: asyncio.Task[None] | None = None
    reporting: asyncio.Lock = field(default_factory=asyncio.Lock)


class Node:
    """Pods start only when `start` or `run_job` says so, and only from the images that its manifests name.

    An operator can edit workloads in the sandbox. If the node followed those edits, an image could make Seatrial call
    any registry with the user's logins.
    """

    def __init__(self, runtime: Runtime, client: StreamingClient, images: ImageStore) -> None:
        self._runtime, self._client, self._images = runtime, NodeClient(client), images
        self._controllers = Controllers(client, runtime.network, self._live_pods)
        self._queue, self.services = self._controllers.queue, self._controllers.services
        self._started: list[_Started] = []
        self._serials, self._earlier_cpu_seconds = itertools.count(1), 0.0

    async def __aenter__(self) -> Self:
        try:
            await self.services.expose_api_server(self._runtime.api_address)
            await self._controllers.start()
        except BaseException:
            await _cancel(self._controllers.tasks)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await _cancel([*(started.task for started in self._started if started.task), *self._controllers.tasks])

    @property
    def is_idle(self) -> bool:
        """Says that the node has no write of its own left to make."""
        return self._queue.is_idle

    def pods(self) -> list[PodStatus]:
        """A pod that has stopped stays in the list until its release starts again."""
        return [started.pod.status() for started in self._started]

    def cpu_seconds(self) -> float:
        return self._earlier_cpu_seconds + sum(started.pod.cpu_seconds for started in self._started)

    async def prepare(self, manifests: Sequence[Json]) -> None:
        """Pulls a release's images, and stands in for cert-manager if it needs that. Call it before the install."""
        for workload in running_workloads(manifests):
            for image in images_in(workload):
                await self._images.pull(image)
        await self._controllers.stand_in_for_cert_manager(manifests)

    async def start(self, manifests: Sequence[Json], namespace: str, release: str = "") -> None:
        """Replaces the release's pods by one for each of its workloads, as the server has them now."""
        await self.prepare(manifests)
        await self.stop(release)
        for ended in [started for started in self._started if started.pod.release == release]:
            self._started.remove(ended)
            self._earlier_cpu_seconds += ended.pod.cpu_seconds
        fresh = []
        for manifest in running_workloads(manifests):
            if hook_events(manifest) or not (workload := await self._live(manifest, namespace)):
                continue
            if workload["kind"] != "Job" or not self._has_run(workload):
                fresh.append(await self._add(release, manifest, workload))
        await self._launch(fresh)

    async def run_job(self, manifest: Json, namespace: str, release: str = "", timeout: float = 120) -> PodStatus:
        """Runs a Job or a Pod that the server has to its end, and writes the result into its status."""
        workload = await self._live(manifest, namespace)
        if workload is None:
            raise CannotRunError(f"{ObjectRef.of(manifest)} is not in the sandbox")
        started = await self._add(release, manifest, workload)
        await self._launch([started])
        assert started.task
        await asyncio.wait([started.task], timeout=timeout)
        await self._end(started)
        if started.pod.phase != "Succeeded":
            started.pod.phase = "Failed"
        with contextlib.suppress(ApiError):
            await self._report(started)
        self._started.remove(started)
        self._earlier_cpu_seconds += started.pod.cpu_seconds
        return started.pod.status()

    async def wait_ready(self, timeout: float = 120) -> bool:
        """Returns False as soon as it is clear that some pod will not be ready. `pods` says why."""

        def statuses() -> list[PodStatus]:
            return [pod.status() for pod in self._live_pods()]

        def are_ready() -> bool:
            return all(pod.ready or pod.phase == "Succeeded" for pod in statuses())

        async def is_decided() -> bool:
            pods = statuses()
            if any(pod.phase == "Failed" or pod.is_crash_looping for pod in pods):
                return True
            # What a pod waits for can still come while another pod is running.
            return self.is_idle and (are_ready() or all(pod.waiting for pod in pods))

        with contextlib.suppress(WaitTimeoutError):
            await self._controllers.catch_up_on_certificates()
            await wait_until(is_decided, "the release's pods", timeout, SANDBOX_INTERVAL)
        return are_ready() and not any(pod.is_crash_looping for pod in statuses())

    async def stop(self, release: str | None = None) -> None:
        """Kills the pods of one release, or of all. Their Leases go too, so that the next leader need not wait."""
        ending = [one for one in self._started if release in (None, one.pod.release) and not one.pod.is_stopped]
        for started in ending:
            await self._end(started)
        for started in ending:
            # A webhook that these pods served may refuse it.
            with contextlib.suppress(ApiError):
                await self._report(started)
        if not ending:
            return
        running = [pod.name for pod in self._live_pods()]
        params = {"labelSelector": "!apiserver.kubernetes.io/identity"}
        async for lease in self._client.client.items(RESOURCES["Lease"].path(), params=params):
            if not any(name in value_at(lease, ("spec", "holderIdentity"), "") for name in running):
                with contextlib.suppress(ApiError):
                    await self._client.delete("Lease", lease)

    def service_socket(self, namespace: str, name: str, port: int) -> Path | None:
        """Returns a Unix socket that leads to the Service, if a pod of this node has been behind that port."""
        if not self.services.has_port((namespace, name), port):
            return None
        path = self._runtime.folder / f"{objects.short_hash([namespace, name, port])}.sock"
        if not path.exists():
            listener = socket.socket(socket.AF_UNIX)
            with short_socket_path(path) as short:
                listener.bind(short)
            listener.listen()
            self._runtime.network.serve(listener, lambda: self.services.dial((namespace, name), port))
        return path

    async def _live(self, manifest: Json, namespace: str) -> Json | None:
        metadata = metadata_of(manifest)
        if not metadata.get("name"):
            return None
        return await self._client.get(manifest["kind"], metadata.get("namespace") or namespace, metadata["name"])

    def _has_run(self, job: Json) -> bool:
        key = ("Job", job["metadata"]["namespace"], job["metadata"]["name"])
        return key in self._controllers.statuses.real and bool(as_dict(job.get("status")).get("succeeded"))

    def _live_pods(self) -> list[Pod]:
        return [started.pod for started in self._started if not started.pod.is_stopped]

    async def _add(self, release: str, manifest: Json, workload: Json) -> _Started:
        ref, kind = ObjectRef.of(workload), workload["kind"]
        if not set(images_in(workload)) <= set(images_in(manifest)):
            raise CannotRunError(f"something in the sandbox gave {ref} an image that the release does not name")
        images = {image: await self._images.pull(image) for image in images_in(workload)}
        replica_set, attempts, suffix = None, None, f"{next(self._serials):05}"
        if kind == "Deployment":
            replica_set = objects.replica_set_of(workload)
            described = objects.pod_of(replica_set, f"{replica_set['metadata']['name']}-{suffix}")
        elif kind == "StatefulSet":
            described, _ = objects.stateful_pod_of(workload, 0)
        elif kind == "Job":
            described = objects.pod_of(workload, f"{workload['metadata']['name'][:57].rstrip('.-')}-{suffix}")
            attempts = min(workload["spec"].get("backoffLimit", 6) + 1, _MOST_JOB_ATTEMPTS)
        else:
            described = workload | {"spec": workload["spec"] | {"nodeName": NODE_NAME}}
            attempts = 1 if workload["spec"]["restartPolicy"] == "Never" else _MOST_JOB_ATTEMPTS
        described["status"] = objects.pod_addresses(self._runtime.network.new_address())
        pod = Pod(self._runtime, release, ref, described, images, attempts, self._pod_changed)
        started = _Started(pod, workload, replica_set, workload if kind == "Pod" else None)
        self._controllers.statuses.real[kind, pod.namespace, workload["metadata"]["name"]] = False
        return started

    async def _launch(self, fresh: Sequence[_Started]) -> None:
        """A pod's Services have their names before its first container starts."""
        self._started += fresh
        await self._controllers.route_services()
        for started in fresh:
            self.services.write_hosts(started.pod)
            # The pod runs even if a webhook refuses its object: that webhook may be waiting for this very pod.
            with contextlib.suppress(ApiError):
                await self._report(started)
            started.task = asyncio.create_task(started.pod.run())
            self._pod_changed(started.pod)

    async def _end(self, started: _Started) -> None:
        started.pod.is_stopped = True
        if started.task:
            await _cancel([started.task])
        self._pod_changed(started.pod)

    def _pod_changed(self, pod: Pod) -> None:
        started = next(started for started in self._started if started.pod is pod)
        key = (pod.workload.kind, pod.namespace, started.workload["metadata"]["name"])
        self._controllers.statuses.real[key] = pod.is_ready
        if pod.workload.kind != "Pod":
            self._controllers.workload_changed(key[0], key[1:])
        self._queue.add(("pod", pod.address), functools.partial(self._report, started))
        for service in self.services.selecting(pod):
            self._controllers.service_changed(service)
        if pod.is_ready:
            self._queue.retry_now()

    async def _report(self, started: _Started) -> None:
        """Brings the Pod object, and a Job's status, up to date."""
        pod, client = started.pod, self._client
        async with started.reporting:
            if pod.workload.kind == "Job" and pod.phase in ("Succeeded", "Failed"):
                job = await self._live(started.workload, pod.namespace)
                if job and not as_dict(job.get("status")).get("conditions"):
                    await client.set_status(RESOURCES["Job"], job, objects.job_status(job, pod.phase == "Succeeded"))
            if pod.is_stopped and pod.workload.kind != "Pod":
                if started.stored:
                    await client.delete("Pod", started.stored)
                    started.stored = None
                return
            if started.stored is None:
                started.stored = await self._create_pod(started)
                pod.manifest["metadata"]["uid"] = started.stored["metadata"]["uid"]
            names = {container["name"] for container in pod.manifest["spec"]["containers"]}
            containers = [container for container in pod.status().containers if container.name in names]
            status = objects.pod_status(pod.address, pod.phase, pod.is_ready, containers)
            started.stored = await client.set_status(RESOURCES["Pod"], started.stored, status)

    async def _create_pod(self, started: _Started) -> Json:
        pod = started.pod
        described = {key: value for key, value in pod.manifest.items() if key != "status"}
        if started.replica_set:
            described = objects.pod_of(await self._client.apply(started.replica_set), pod.name)
        # A StatefulSet's pod has the name of the one before it.
        elif earlier := await self._client.get("Pod", pod.namespace, pod.name):
            await self._client.delete("Pod", earlier)
        return await self._client.apply(described)


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    """A task that failed by itself has met a bug, which must not go unseen."""
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(result, Exception):
            raise result


@contextlib.asynccontextmanager
async def open_node(
    sandbox: ReleaseSandbox,
    mirrors: Mapping[str, str] | None = None,
    progress: Progress | None = None,
    limits: Limits | None = None,
) -> AsyncIterator[Node]:
    """Raises CannotRunError if images cannot be confined on this machine. Nothing is ever run unconfined."""
    progress, limits = progress or Progress(), limits or Limits()
    bwrap = await find_bwrap(progress)
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(private_folder())
        gateway = await stack.enter_async_context(open_namespaces(bwrap, limits, {}))
        network = await stack.enter_async_context(open_network(gateway))
        await sandbox.plane.client()
        client = await stack.enter_async_context(StreamingClient(sandbox.plane.target, Retries(attempts=2)))
        api_address, ca_bundle = await _api_address(NodeClient(client)), sandbox.plane.certificate.read_bytes()
        runtime = Runtime(client, network, bwrap, limits, folder, ca_bundle, api_address)
        node = await stack.enter_async_context(Node(runtime, client, ImageStore(mirrors or {}, progress)))
        sandbox.egress.dialer = node.services.dial_for_api_server
        stack.callback(setattr, sandbox.egress, "dialer", None)
        yield node


async def _api_address(client: NodeClient) -> str:
    async def exists() -> bool:
        return await client.get("Service", *API_SERVICE) is not None

    await wait_until(exists, "the sandbox's own Service", interval=SANDBOX_INTERVAL)
    return str(value_at(await client.get("Service", *API_SERVICE), ("spec", "clusterIP")))
