"""Watches the sandbox, and keeps up what a cluster would: statuses, endpoints, volumes and certificates."""

import asyncio
import functools
from collections.abc import Callable, Sequence

from seatrial.kube.informer import Informer, NamespacedName, StreamingClient
from seatrial.kube.resources import Resource
from seatrial.model.document import Json
from seatrial.model.progress import Progress
from seatrial.pods.certificates import CERTIFICATES, INJECTED, Certificates, expects_cert_manager, is_cert_manager
from seatrial.pods.network import Network
from seatrial.pods.objects import RESOURCES, NodeClient
from seatrial.pods.pod import Pod
from seatrial.pods.services import Services
from seatrial.pods.work_queue import WORKERS, WorkQueue
from seatrial.pods.workloads import KINDS, WorkloadStatuses


class Controllers:
    """`pods` returns the pods that have not been stopped."""

    def __init__(self, client: StreamingClient, network: Network, pods: Callable[[], Sequence[Pod]]) -> None:
        self._client, self._pods = client, pods
        self._informers: dict[Resource, Informer] = {}
        self.queue = WorkQueue()
        self.statuses = WorkloadStatuses(NodeClient(client), self._informers, network.new_address)
        self.services = Services(NodeClient(client), network, pods)
        self.tasks: list[asyncio.Task[None]] = []
        self._certificates = Certificates(NodeClient(client))
        self._has_cert_manager = False
        self._service_keys: set[NamespacedName] = set()

    async def start(self) -> None:
        self.tasks += [asyncio.create_task(self.queue.run_worker()) for _ in range(WORKERS)]
        for kind in KINDS:
            await self._watch(RESOURCES[kind], functools.partial(self.workload_changed, kind))
        for kind in ("Secret", "ConfigMap"):
            await self._watch(RESOURCES[kind], functools.partial(self._input_changed, kind), metadata_only=True)
        await self._watch(RESOURCES["Service"], self.service_changed)

    async def stand_in_for_cert_manager(self, manifests: Sequence[Json]) -> None:
        """It does nothing once any release is cert-manager itself."""
        self._has_cert_manager = self._has_cert_manager or is_cert_manager(manifests)
        if self._has_cert_manager or CERTIFICATES in self._informers:
            return
        if expects_cert_manager(manifests):
            await self._certificates.install_crds()
        if await self._certificates.are_served():
            await self._watch(CERTIFICATES, self._certificate_changed)
            for resource in INJECTED:
                await self._watch(resource, functools.partial(self._inject, resource), metadata_only=True)

    async def catch_up_on_certificates(self) -> None:
        """A watch may not have heard yet of what was last written."""
        for resource in self._informers.keys() & {CERTIFICATES, *INJECTED}:
            await self._informers[resource].load(self._client, None)

    async def route_services(self) -> None:
        """When it returns, the pods can reach every Service that selects one of them."""
        informer = self._informers[RESOURCES["Service"]]
        await informer.load(self._client, None)
        for key in sorted(self._service_keys):
            if self.services.concerns(key, service := informer.get(*key)):
                await self.services.route(key, service)

    def workload_changed(self, kind: str, key: NamespacedName) -> None:
        self.queue.add((kind, *key), functools.partial(self.statuses.sync, kind, *key))
        if kind == "Pod" and self._get(kind, key) is None:
            # A StatefulSet makes its pod again.
            self.workload_changed("StatefulSet", (key[0], key[1].rpartition("-")[0]))

    def service_changed(self, key: NamespacedName) -> None:
        async def sync() -> None:
            await self.services.route(key, self._get("Service", key))
            await self.services.publish_endpoints(key)

        self._service_keys.add(key)
        if self.services.concerns(key, self._get("Service", key)):
            self.queue.add(("Service", *key), sync)

    def _input_changed(self, kind: str, key: NamespacedName) -> None:
        for pod in self._pods():
            if pod.namespace == key[0] and (kind, key[1]) in pod.inputs.references:
                self.queue.add(("volumes", pod.address), pod.refresh_volumes)
        self._inject_from(key)

    def _certificate_changed(self, key: NamespacedName) -> None:
        async def issue() -> None:
            if certificate := self._informers[CERTIFICATES].get(*key):
                await self._certificates.issue(certificate)
                self._inject_from(key)

        if not self._has_cert_manager:
            self.queue.add(("Certificate", *key), issue)

    def _inject_from(self, source: NamespacedName) -> None:
        for (resource, name), sources in self._certificates.sources.items():
            if source in sources:
                self._inject(resource, ("", name))

    def _inject(self, resource: Resource, key: NamespacedName) -> None:
        if not self._has_cert_manager:
            self.queue.add((resource.name, *key), functools.partial(self._certificates.inject, resource, key[1]))

    def _get(self, kind: str, key: NamespacedName) -> Json | None:
        return self._informers[RESOURCES[kind]].get(*key)

    async def _watch(
        self, resource: Resource, changed: Callable[[NamespacedName], None], metadata_only: bool = False
    ) -> None:
        informer = Informer(resource, lambda key, _: changed(key), metadata_only=metadata_only)
        self._informers[resource] = informer
        await informer.load(self._client, None)
        self.tasks.append(asyncio.create_task(informer.run(self._client, None, Progress())))
