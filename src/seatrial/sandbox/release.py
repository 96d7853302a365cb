"""A sandbox for whole releases: it has every API, RBAC and an audit log, and it calls no address."""

import contextlib
import ipaddress
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from functools import partial
from typing import Any

from seatrial.kube.resources import Resource
from seatrial.kube.response import Response
from seatrial.kube.waiting import SANDBOX_INTERVAL, wait_until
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
_NAMESPACES = Resource("", "v1", "namespaces")
_IS_NAMESPACE = re.compile(r"/api/v1/namespaces/[^/]+(/status|/finalize)?").fullmatch
_WEBHOOK_PLUGINS = ("MutatingAdmissionWebhook", "ValidatingAdmissionWebhook")
_Network = ipaddress.IPv4Network | ipaddress.IPv6Network
# These hold the addresses of kubeadm and kind. They are the largest ranges that every version accepts.
_SERVICE_RANGES = (ipaddress.ip_network("10.96.0.0/12"), ipaddress.ip_network("fd00:10:96::/108"))


class ReleaseSandbox(SandboxSession):
    def __init__(self, session: SandboxSession) -> None:
        super().__init__(session.plane, session.etcd, session.wanted)
        self.audit = AuditLog(session.plane.folder)
        self.egress = session.plane.egress

    async def request(self, method: str, path: str, body: Any = None, **options: Any) -> Response:
        """A policy reads the Namespace of each object that it matches. So one that is missing is made first."""
        send = partial(super().request, method, path, body, **options)
        reply = await send()
        namespace = _missing_namespace(reply)
        if not namespace or _IS_NAMESPACE(path):
            return reply

        async def is_known() -> bool:
            nonlocal reply
            reply = await send()
            return not _missing_namespace(reply)

        created = await super().request("POST", _NAMESPACES.path(), {"metadata": {"name": namespace}})
        if created.ok or created.status == 409:
            await wait_until(is_known, f"the sandbox to see the namespace {namespace}", interval=SANDBOX_INTERVAL)
        return reply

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

    With `calls_webhooks`, a write that an admission webhook matches fails until `egress` can dial that webhook.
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
        yield ReleaseSandbox(session)


def _missing_namespace(reply: Response) -> str | None:
    return reply.details.get("name") if reply.status == 404 and reply.details.get("kind") == "namespaces" else None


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
