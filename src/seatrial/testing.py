"""The sandbox behind the pytest fixture: a real API server, for tests that do not await."""

import asyncio
import contextlib
import os
import tempfile
import threading
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from seatrial.kube.client import APPLY_PATCH, Client
from seatrial.kube.crd_readiness import await_mark, marked
from seatrial.kube.discovery import kinds_at
from seatrial.kube.resources import CRDS, Resource
from seatrial.model.document import Json, ObjectRef, split_api_version
from seatrial.model.errors import SeatrialError
from seatrial.model.source import ChartValues, parse_release, parse_source
from seatrial.sandbox.binaries import find_binaries, parse_minor
from seatrial.sandbox.control_plane import EVERY_API, control_plane
from seatrial.sources.helm import fetch_chart
from seatrial.sources.helm_cli import HelmCommand
from seatrial.sources.release import load_release

Result = TypeVar("Result")
_File = str | os.PathLike[str]

# No controller runs here to make a namespace's service account, and a test need not make the namespace.
_FLAGS = (*EVERY_API, "--disable-admission-plugins=NamespaceLifecycle,ServiceAccount")
_APPLYING = {"fieldManager": "seatrial", "force": "true"}


class Sandbox:
    """Each method raises SeatrialError, with the server's own words, if the server refuses."""

    def __init__(self, loop: asyncio.AbstractEventLoop, client: Client, kubeconfig: Path) -> None:
        self._loop, self._client = loop, client
        self.kubeconfig = kubeconfig

    def install(self, source: str | os.PathLike[str]) -> None:
        """Applies the CRDs of a source over any that are there, and waits until the server acts on them."""
        _run(self._loop, self._install(os.fspath(source)))

    def helm_upgrade(self, release: str, chart: _File, values: Sequence[_File] = (), set: Sequence[str] = ()) -> None:
        """Installs or upgrades the release NAMESPACE/NAME with your own Helm. No pod runs, so its hooks are skipped."""
        given = ChartValues(tuple(os.fspath(file) for file in values), tuple(set))
        with tempfile.TemporaryDirectory(prefix="seatrial-chart-") as scratch:
            path = fetch_chart(parse_source(f"helm:{os.fspath(chart)}"), Path(scratch))
            self._helm(HelmCommand("upgrade", ["--install", "--create-namespace"], (), path, given), release)

    def helm_rollback(self, release: str) -> None:
        """Takes the release NAMESPACE/NAME back to its previous revision."""
        self._helm(HelmCommand("rollback"), release)

    def _helm(self, command: HelmCommand, release: str) -> None:
        namespace, name = parse_release(release)
        flags = [*command.flags, "--no-hooks", f"--namespace={namespace}"]
        env = {"KUBECACHEDIR": str(self.kubeconfig.parent / "cache")}
        _run(
            self._loop, replace(command, flags=flags, arguments=[name], target=self._client.target, env=env).run_async()
        )

    def apply(self, manifest: Json) -> Json:
        """Server-side apply. Returns the object as the server has it."""
        path = _run(self._loop, self._path(ObjectRef.of(manifest)))
        return self._ask("PATCH", path, manifest, params=_APPLYING, content_type=APPLY_PATCH)

    def get(self, api_version: str, kind: str, name: str, namespace: str = "default") -> Json:
        return self._ask("GET", _run(self._loop, self._path(ObjectRef(api_version, kind, namespace, name))))

    def _ask(self, method: str, path: str, body: Json | None = None, **more: Any) -> Json:
        return dict(_run(self._loop, self._client.request(method, path, body, **more)).require(f"{method} {path}"))

    async def _install(self, source: str) -> None:
        for crd in (await load_release(source)).crds.values():
            # `Established` stays true through an update, so only a mark shows which definition is in force.
            with_mark, mark = marked(crd.data)
            for data, is_marked in ((with_mark, True), (crd.data, False)):
                path = CRDS.path(name=crd.name)
                reply = await self._client.request("PATCH", path, data, params=_APPLYING, content_type=APPLY_PATCH)
                reply.require(f"install {crd.name}")
                for version in crd.served_versions[:1]:
                    await await_mark(self._client, Resource.of(crd, version), mark, is_marked)

    async def _path(self, ref: ObjectRef) -> str:
        served = (await kinds_at(self._client, ref.api_version)).get(ref.kind)
        if served is None:
            raise SeatrialError(f"the sandbox serves no {ref.kind} at {ref.api_version}; install its CRD first")
        namespace = (ref.namespace or "default") if served["namespaced"] else None
        return Resource(*split_api_version(ref.api_version), served["name"]).path(namespace, ref.name)


@contextlib.contextmanager
def running_sandbox(kube_version: str | None = None) -> Iterator[Sandbox]:
    """Its event loop has a thread of its own, so that it also serves tests that run a loop themselves."""
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        binaries = _run(loop, find_binaries(parse_minor(kube_version) if kube_version else None))
        plane = _run(loop, stack.enter_async_context(control_plane(binaries, _FLAGS)))
        client = _run(loop, plane.client())
        yield Sandbox(loop, client, plane.write_kubeconfig())
    finally:
        _run(loop, stack.aclose())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _run(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Result]) -> Result:
    return asyncio.run_coroutine_threadsafe(work, loop).result()
