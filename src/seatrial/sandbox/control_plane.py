"""Starts etcd and kube-apiserver, private to this user, and removes every trace of them afterwards."""

import asyncio
import contextlib
import secrets
import socket
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from seatrial.kube.client import NO_RETRIES, Client
from seatrial.kube.response import UnreachableError
from seatrial.kube.target import Target
from seatrial.kube.waiting import SANDBOX_INTERVAL, wait_until
from seatrial.model.errors import SeatrialError
from seatrial.programs.group import ProcessGroup
from seatrial.programs.scratch import folder_for_secrets
from seatrial.sandbox.binaries import Binaries
from seatrial.sandbox.egress import EGRESS_FLAG, EgressProxy, open_egress_proxy

# The audit log tells the two apart by these names.
USER, CONTROLLERS_USER = "seatrial", "seatrial-controllers"

# etcd wants a port even in the name of a Unix socket, which it makes in its working folder.
_ETCD_SOCKET, _PEER_SOCKET = "etcd:1", "peer:2"
_ETCD_FLAGS = (
    "--data-dir=etcd",
    f"--listen-client-urls=unix://{_ETCD_SOCKET}",
    f"--advertise-client-urls=unix://{_ETCD_SOCKET}",
    f"--listen-peer-urls=unix://{_PEER_SOCKET}",
    f"--initial-advertise-peer-urls=unix://{_PEER_SOCKET}",
    f"--initial-cluster=default=unix://{_PEER_SOCKET}",
    "--unsafe-no-fsync",
    "--heartbeat-interval=10",
    "--election-timeout=50",
    f"--quota-backend-bytes={8 * 1024**3}",
)
_SERVER_FLAGS = (
    f"--etcd-servers=unix://{_ETCD_SOCKET}",
    "--bind-address=127.0.0.1",
    "--advertise-address=127.0.0.1",
    "--endpoint-reconciler-type=none",
    "--service-cluster-ip-range=10.0.0.0/24",
    "--cert-dir=.",
    "--token-auth-file=tokens",
    "--anonymous-auth=false",
    "--profiling=false",
    "--service-account-issuer=seatrial",
    "--service-account-key-file=apiserver.key",
    "--service-account-signing-key-file=apiserver.key",
)
_CONTROLLER_MANAGER_FLAGS = (
    "--kubeconfig=controllers.kubeconfig",
    "--root-ca-file=apiserver.crt",
    "--leader-elect=false",
    "--secure-port=0",
    "--kube-api-qps=500",
    "--kube-api-burst=1000",
)
# The server's own controllers never become ready without these groups.
_NEEDED_GROUPS = ("apiextensions", "apiregistration", "coordination", "discovery", "networking", "node", "storage")
EVERY_API = ("--watch-cache=false", "--enable-priority-and-fairness=false")
# This halves the time to start. With no admission, a namespace need not exist.
CUSTOM_RESOURCES_ONLY = (
    "--runtime-config=api/all=false,api/v1=true," + ",".join(f"{group}.k8s.io/v1=true" for group in _NEEDED_GROUPS),
    "--admission-control=AlwaysAdmit",
    EGRESS_FLAG,
    *EVERY_API,
)
# Nothing of the user's environment reaches the servers: ETCD_* would reconfigure one, a proxy the other.
_ENVIRONMENT = {"GOGC": "400", "GOMEMLIMIT": "1536MiB"}
_PORT_ATTEMPTS = 5


class ControlPlane:
    """The processes are starting when you get one, so do other work first, and then await `client`."""

    def __init__(
        self,
        binaries: Binaries,
        flags: Sequence[str],
        folder: Path,
        group: ProcessGroup,
        stack: contextlib.AsyncExitStack,
        egress: EgressProxy,
    ) -> None:
        self.folder, self.binaries = folder, binaries
        # Only a server with `EGRESS_FLAG` goes through it.
        self.egress = egress
        self.certificate, self.key = folder / "apiserver.crt", folder / "apiserver.key"
        self.etcd_socket = folder / _ETCD_SOCKET
        self._flags, self._group, self._stack = flags, group, stack
        self._token, self._controllers_token = secrets.token_hex(), secrets.token_hex()
        self._client: Client | None = None
        self._connecting = asyncio.Lock()
        (folder / "tokens").write_text(
            f"{self._token},{USER},1,system:masters\n{self._controllers_token},{CONTROLLERS_USER},2,system:masters\n"
        )
        self._etcd = self._start(binaries.etcd, _ETCD_FLAGS)
        self._start_server()

    async def client(self) -> Client:
        """Waits until the server is ready."""
        async with self._connecting:
            if self._client is None:
                attempts = 1
                while (client := await self._await_server()) is None:
                    if attempts == _PORT_ATTEMPTS:
                        raise self._failure(self.binaries.apiserver)
                    attempts += 1
                    self._start_server()
                self._client = client
        return self._client

    def write_kubeconfig(self) -> Path:
        """Writes a kubeconfig for other programs into the private folder."""
        path = self.folder / "kubeconfig"
        path.write_bytes(self.target.kubeconfig())
        return path

    async def start_controller_manager(self, program: Path, controllers: Sequence[str]) -> None:
        """Returns once the controllers are at work."""
        client = await self.client()
        target = Target.with_token("sandbox", self.target.server, self._controllers_token, self.certificate)
        (self.folder / "controllers.kubeconfig").write_bytes(target.kubeconfig())
        # The ConfigMap that the publisher makes is the sign of life.
        names = ",".join(dict.fromkeys([*controllers, "root-ca-cert-publisher"]))
        process = self._start(program, [*_CONTROLLER_MANAGER_FLAGS, f"--controllers={names}"])

        async def is_at_work() -> bool:
            if process.poll() is not None:
                raise self._failure(program)
            return (await client.request("GET", "/api/v1/namespaces/default/configmaps/kube-root-ca.crt")).ok

        await wait_until(is_at_work, "the sandbox's controllers to start", interval=SANDBOX_INTERVAL)

    def _start(self, program: Path, flags: Sequence[str]) -> subprocess.Popen[bytes]:
        self._log(program).write_bytes(b"")
        return self._group.start([program, *flags], cwd=self.folder, log=self._log(program), env=_ENVIRONMENT)

    def _start_server(self) -> None:
        port = free_port()
        self.target = Target.with_token("sandbox", f"https://127.0.0.1:{port}", self._token, self.certificate)
        self._server = self._start(self.binaries.apiserver, [*_SERVER_FLAGS, *self._flags, f"--secure-port={port}"])

    async def _await_server(self) -> Client | None:
        """None means that another program took the port between our choosing it and the server's binding it."""
        client = await self._stack.enter_async_context(Client(self.target))

        async def is_ready_or_gone() -> bool:
            if self._etcd.poll() is not None:
                raise self._failure(self.binaries.etcd)
            if self._server.poll() is not None:
                return True
            # The key is written after the certificate, so the certificate is whole once the key is there.
            if not self.key.exists():
                return False
            with contextlib.suppress(UnreachableError):
                return (await client.request("GET", "/readyz", retries=NO_RETRIES)).ok
            return False

        await wait_until(is_ready_or_gone, "the sandbox to start", interval=SANDBOX_INTERVAL)
        if self._server.poll() is None:
            return client
        if "address already in use" in self._log(self.binaries.apiserver).read_text(errors="replace"):
            return None
        raise self._failure(self.binaries.apiserver)

    def _log(self, program: Path) -> Path:
        return self.folder / f"{program.name}.log"

    def _failure(self, program: Path) -> SeatrialError:
        last_lines = self._log(program).read_text(errors="replace").strip().splitlines()[-5:]
        return SeatrialError(f"the sandbox did not start: {program} exited, saying:\n" + "\n".join(last_lines))


@contextlib.asynccontextmanager
async def control_plane(
    binaries: Binaries, flags: Sequence[str] = CUSTOM_RESOURCES_ONLY, files: Mapping[str, bytes] | None = None
) -> AsyncIterator[ControlPlane]:
    """With `flags=()` the server has every built-in API and the usual admission plugins. Flags may name `files`."""
    with folder_for_secrets() as folder:
        for name, content in (files or {}).items():
            (folder / name).write_bytes(content)
        # The proxy closes last, when no server is left to connect to it.
        async with open_egress_proxy(folder) as egress, contextlib.AsyncExitStack() as stack:
            group = stack.enter_context(ProcessGroup())
            yield ControlPlane(binaries, flags, folder, group, stack, egress)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
