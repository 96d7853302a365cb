"""Startup, readiness and liveness probes."""

import asyncio
import contextlib
import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from seatrial.model.addresses import is_loopback
from seatrial.model.document import Json
from seatrial.pods.namespaces import Namespaces
from seatrial.pods.network import connect

# A probe's own timeout assumes a node that keeps CPU for the pod.
_SHORTEST_TIMEOUT = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5


def port_number(port: int | str, containers: Sequence[Json]) -> int | None:
    if isinstance(port, int):
        return port
    named = (one for container in containers for one in container.get("ports", []) if one.get("name") == port)
    return next((one["containerPort"] for one in named), None)


@dataclass(frozen=True)
class Prober:
    container: Json
    pod: Namespaces
    address: str
    # This runs a command with the container's files and variables, and returns its exit code.
    execute: Callable[[Sequence[str]], Awaitable[int]]

    async def until_passing(self, kind: str) -> None:
        """It ignores the probe's delay and period, which would only make the run longer."""
        pause = _FIRST_PAUSE
        while kind in self.container and not await self._passes(self.container[kind]):
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_PAUSE)

    async def until_failing(self, kind: str) -> None:
        """It keeps to the probe's delay, period and threshold. Without such a probe, it never returns."""
        if kind not in self.container:
            await asyncio.Event().wait()
        probe, failures = self.container[kind], 0
        await asyncio.sleep(probe.get("initialDelaySeconds", 0))
        while failures < probe.get("failureThreshold", 3):
            await asyncio.sleep(probe.get("periodSeconds", 10))
            failures = 0 if await self._passes(probe) else failures + 1

    async def _passes(self, probe: Json) -> bool:
        with contextlib.suppress(OSError, ValueError):
            async with asyncio.timeout(max(probe.get("timeoutSeconds", 1), _SHORTEST_TIMEOUT)):
                if "exec" in probe:
                    return await self.execute(probe["exec"].get("command", [])) == 0
                return await self._answers(probe)
        return False

    async def _answers(self, probe: Json) -> bool:
        """A gRPC probe passes once its port is open."""
        action = probe.get("httpGet") or probe.get("tcpSocket") or probe["grpc"]
        port = port_number(action["port"], [self.container])
        if port is None:
            return False
        host = "127.0.0.1" if is_loopback(action.get("host")) else self.address
        reader, writer = await connect(self.pod, host, port)
        try:
            if "httpGet" not in probe:
                return True
            if action.get("scheme") == "HTTPS":
                # The kubelet does not verify the certificate either.
                tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
                await writer.start_tls(tls)
            headers = {"Host": f"{host}:{port}", "User-Agent": "kube-probe", "Connection": "close"}
            headers |= {one["name"].title(): one["value"] for one in action.get("httpHeaders", [])}
            lines = [f"GET /{action.get('path', '').lstrip('/')} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
            writer.write("\r\n".join(lines).encode())
            _, status, *_ = (await reader.readline()).split()
            return 200 <= int(status) < 400
        finally:
            writer.transport.abort()
