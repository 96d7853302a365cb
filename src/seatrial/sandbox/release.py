"""A sandbox for whole releases: it has every API, RBAC and an audit log, and it calls no address."""

import contextlib
import ipaddress
from collections.abc import AsyncIterator, Iterable, Sequence

from seatrial.kube.resources import Resource
from seatrial.kube.waiting import SANDBOX_INTERVAL, WaitTimeoutError, wait_until
from seatrial.model.progress import Progress
from seatrial.sandbox.audit import AUDIT_FILES, AUDIT_FLAGS, AuditLog
from seatrial.sandbox.binaries import find_controller_manager
from seatrial.sandbox.control_plane import EVERY_API
from seatrial.sandbox.egress import EGRESS_FLAG
from seatrial.sandbox.session import SandboxSession, open_sandbox

CONTROLLERS = (
    "clusterrole-aggregation",
    "garbagecollector",
    "namespace",
    "root-ca-cert-publisher",
    "serviceaccount",
    "pvc-protection",
)

_FLAGS = (*EVERY_API, *AUDIT_FLAGS, EGRESS_FLAG, "--authorization-mode=RBAC", "--allow-privileged=true")
_WEBHOOK_PLUGINS = ("MutatingAdmissionWebhook", "ValidatingAdmissionWebhook")
_Network = ipaddress.IPv4Network | ipaddress.IPv6Network
# These hold the addresses of kubeadm and kind. They are the largest ranges that every version accepts.
_SERVICE_RANGES = (ipaddress.ip_network("10.96.0.0/12"), ipaddress.ip_network("fd00:10:96::/108"))
_SERVICE_CIDRS = Resource("networking.k8s.io", "v1", "servicecidrs")


class ReleaseSandbox(SandboxSession):
    def __init__(self, session: SandboxSession, service_ranges: Sequence[_Network]) -> None:
        super().__init__(session.plane, session.etcd, session.wanted)
        self.audit = AuditLog(session.plane.folder)
        self.egress = session.plane.egress
        self._service_ranges = list(service_ranges)

    async def allow_cluster_ips(self, addresses: Iterable[str]) -> None:
        """Lets Services have these addresses. Before Kubernetes 1.33 the ranges are fixed, and this does nothing."""
        for address in _parsed(addresses):
            if any(address in known for known in self._service_ranges):
                continue
            added = ipaddress.ip_network((address, address.max_prefixlen - 16), strict=False)
            cidr = {"metadata": {"name": self.unique_name()}, "spec": {"cidrs": [str(added)]}}
            if (await self.request("POST", _SERVICE_CIDRS.path(), cidr)).ok:
                self._service_ranges.append(added)
                await self._wait_for_range(str(address), f"IPv{address.version}")

    async def _wait_for_range(self, address: str, family: str) -> None:
        spec = {"clusterIP": address, "ipFamilies": [family], "ports": [{"port": 1}]}
        service = {"metadata": {"name": self.unique_name()}, "spec": spec}
        path = Resource("", "v1", "services").path("default")

        async def is_allowed() -> bool:
            # A dry run passes whatever the address is.
            created = await self.request("POST", path, service)
            if created.ok:
                await self.request("DELETE", f"{path}/{created.body['metadata']['name']}")
            return created.ok

        # Some addresses can never be had, such as the first of a range. The Service that wants one then says so.
        with contextlib.suppress(WaitTimeoutError):
            await wait_until(is_allowed, f"the sandbox to allow the address {address}", 10, SANDBOX_INTERVAL)

    async def start_controllers(
        self, controllers: Sequence[str] = CONTROLLERS, progress: Progress | None = None
    ) -> None:
        """Starts kube-controller-manager, once. Its garbage collector deletes each object whose owner is missing."""
        program = await find_controller_manager(self.plane.binaries, progress or Progress())
        await self.plane.start_controller_manager(program, controllers)


@contextlib.asynccontextmanager
async def open_release_sandbox(
    kube_version: str | None = None,
    progress: Progress | None = None,
    *,
    calls_webhooks: bool = False,
    cluster_ips: Iterable[str] = (),
) -> AsyncIterator[ReleaseSandbox]:
    """It is still starting when you get it. The service ranges are laid around the first of `cluster_ips`.

    With `calls_webhooks`, a write that an admission webhook matches fails until `egress` has a route to that webhook.
    """
    ranges = service_ranges(cluster_ips)
    # These would refuse an object until its Namespace is there, and a pod until a controller has made its account.
    disabled = ["NamespaceLifecycle", "ServiceAccount", *(() if calls_webhooks else _WEBHOOK_PLUGINS)]
    flags = [
        *_FLAGS,
        # Before Kubernetes 1.31, a pod whose role allows /logs could read this machine's /var/log.
        "--enable-logs-handler=false",
        f"--disable-admission-plugins={','.join(disabled)}",
        f"--service-cluster-ip-range={','.join(map(str, ranges))}",
    ]
    async with open_sandbox(kube_version, progress, flags, AUDIT_FILES) as session:
        yield ReleaseSandbox(session, ranges)


def service_ranges(cluster_ips: Iterable[str]) -> list[_Network]:
    """Returns a range for each IP family, so that a chart may ask for either."""
    addresses, ranges = _parsed(cluster_ips), []
    for usual in _SERVICE_RANGES:
        first = next((address for address in addresses if address.version == usual.version), None)
        ranges.append(ipaddress.ip_network((first, usual.prefixlen), strict=False) if first else usual)
    return ranges


def _parsed(addresses: Iterable[str]) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """Leaves out what is no address, such as the "None" of a headless Service."""
    parsed = []
    for address in addresses:
        with contextlib.suppress(ValueError):
            parsed.append(ipaddress.ip_address(address))
    return parsed
