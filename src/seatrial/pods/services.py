"""The Services in front of the running pods: their names, their endpoints, and where a call to one goes."""

import asyncio
import ipaddress
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from seatrial.kube.informer import NamespacedName
from seatrial.model.document import Json
from seatrial.pods.network import Network
from seatrial.pods.objects import NodeClient, new_object
from seatrial.pods.pod import Pod
from seatrial.pods.probes import port_number
from seatrial.pods.status import NODE_NAME
from seatrial.sandbox.egress import Streams

API_SERVICE = ("default", "kubernetes")


class Services:
    """A Service belongs to the release whose pods it selects. Only that release, and the API server, reach it."""

    def __init__(self, client: NodeClient, network: Network, pods: Callable[[], Sequence[Pod]]) -> None:
        self._client, self._network, self._pods = client, network, pods
        self._api_address = ""
        # These are the Services that have selected a pod, each with the address that pods call it at.
        self._known: dict[NamespacedName, Json] = {}
        self._addresses: dict[NamespacedName, str] = {}
        self._published: dict[NamespacedName, list[Json]] = {}

    async def expose_api_server(self, address: str) -> None:
        server = urlsplit(self._client.client.target.server)
        self._api_address = address
        await self._network.listen(address, 443, lambda *_: asyncio.open_connection(server.hostname, server.port))

    def concerns(self, key: NamespacedName, service: Json | None) -> bool:
        return key in self._known or (service is not None and bool(self._selected(service)))

    def selecting(self, pod: Pod) -> list[NamespacedName]:
        return [key for key, service in self._known.items() if _selects(service, pod)]

    async def route(self, key: NamespacedName, service: Json | None) -> None:
        """Lets pods reach the Service, by address and by name."""
        if service is None:
            self._known.pop(key, None)
            self._published.pop(key, None)
        else:
            self._known[key] = service
            addresses = [one for one in service["spec"].get("clusterIPs", []) if one != "None"]
            # Pods have only IPv4, and no link to each other, so every other Service gets an address of ours.
            own = next((one for one in addresses if ipaddress.ip_address(one).version == 4), None)
            self._addresses[key] = own or self._addresses.get(key) or self._network.new_address()
            for port in _tcp_ports(service):
                await self._network.listen(self._addresses[key], port["port"], self._dial_for_pod)
        for pod in self._pods():
            self.write_hosts(pod)

    def write_hosts(self, pod: Pod) -> None:
        addresses = {API_SERVICE: self._api_address}
        for key, service in self._known.items():
            if any(selected.release == pod.release for selected in self._selected(service)):
                addresses[key] = self._addresses[key]
        lines = []
        for (namespace, name), address in addresses.items():
            names = [f"{name}.{namespace}{end}" for end in (".svc.cluster.local", ".svc.cluster.local.", ".svc", "")]
            lines.append(" ".join([address, *names, name] if namespace == pod.namespace else [address, *names]))
        pod.write_hosts(lines)

    async def publish_endpoints(self, key: NamespacedName) -> None:
        if (service := self._known.get(key)) is None:
            return
        service = service | {"apiVersion": "v1", "kind": "Service"}
        pods = self._selected(service)
        wanted = [_endpoints(service, pods), _endpoint_slice(service, pods)]
        if wanted != self._published.get(key):
            for data in wanted:
                await self._client.apply(data)
            self._published[key] = wanted

    async def dial_for_api_server(self, host: str, port: int) -> Streams | None:
        """The server asks for a cluster IP, or for the host of a webhook's `url`."""
        for (namespace, name), service in self._known.items():
            names = [f"{name}.{namespace}{end}" for end in (".svc.cluster.local", ".svc", "")]
            if host in names or host in service["spec"].get("clusterIPs", []):
                return await self.dial((namespace, name), port)
        return None

    async def _dial_for_pod(self, release: str, address: str, port: int) -> Streams | None:
        key = next((key for key in self._known if self._addresses[key] == address), None)
        return await self.dial(key, port, release) if key else None

    def has_port(self, key: NamespacedName, port: int) -> bool:
        return key in self._known and any(one["port"] == port for one in _tcp_ports(self._known[key]))

    async def dial(self, key: NamespacedName, port: int, release: str | None = None) -> Streams | None:
        if not self.has_port(key, port):
            return None
        service = self._known[key]
        described = next(one for one in _tcp_ports(service) if one["port"] == port)
        for pod in self._selected(service):
            if _is_serving(service, pod) and release in (None, pod.release) and (target := _target(described, pod)):
                return await pod.connect(target)
        return None

    def _selected(self, service: Json) -> list[Pod]:
        return [pod for pod in self._pods() if _selects(service, pod)]


def _selects(service: Json, pod: Pod) -> bool:
    selector, labels = service["spec"].get("selector"), pod.manifest["metadata"].get("labels", {})
    return bool(selector) and service["metadata"]["namespace"] == pod.namespace and selector.items() <= labels.items()


def _is_serving(service: Json, pod: Pod) -> bool:
    return pod.is_ready or bool(service["spec"].get("publishNotReadyAddresses"))


def _tcp_ports(service: Json) -> list[Json]:
    return [port for port in service["spec"].get("ports", []) if port.get("protocol", "TCP") == "TCP"]


def _target(port: Json, pod: Pod) -> int | None:
    spec = pod.manifest["spec"]
    return port_number(port.get("targetPort") or port["port"], [*spec["containers"], *spec.get("initContainers", [])])


def _endpoint_ports(service: Json, pod: Pod) -> list[Json]:
    ports = [(port, _target(port, pod)) for port in service["spec"].get("ports", [])]
    return [{"name": one.get("name", ""), "protocol": one["protocol"], "port": to} for one, to in ports if to]


def _reference(pod: Pod) -> Json:
    return {"nodeName": NODE_NAME, "targetRef": {"kind": "Pod", "namespace": pod.namespace, "name": pod.name}}


def _endpoints(service: Json, pods: Sequence[Pod]) -> Json:
    subsets = []
    for pod in pods:
        state = "addresses" if _is_serving(service, pod) else "notReadyAddresses"
        subsets.append({state: [{"ip": pod.address} | _reference(pod)], "ports": _endpoint_ports(service, pod)})
    metadata = service["metadata"]
    labelled = {"metadata": {"labels": metadata.get("labels")}}
    return new_object("Endpoints", metadata["namespace"], metadata["name"], labelled, service) | {"subsets": subsets}


def _endpoint_slice(service: Json, pods: Sequence[Pod]) -> Json:
    metadata = service["metadata"]
    labelled = {"metadata": {"labels": metadata.get("labels", {}) | {"kubernetes.io/service-name": metadata["name"]}}}
    endpoints = []
    for pod in pods:
        conditions = {"ready": _is_serving(service, pod), "serving": pod.is_ready, "terminating": False}
        endpoints.append({"addresses": [pod.address], "conditions": conditions} | _reference(pod))
    content = {
        "addressType": "IPv4",
        "endpoints": endpoints,
        "ports": _endpoint_ports(service, pods[0]) if pods else [],
    }
    return new_object("EndpointSlice", metadata["namespace"], f"{metadata['name']}-pods", labelled, service) | content
