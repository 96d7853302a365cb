"""A real API server that plays the user's cluster."""

import asyncio
import contextlib
import threading

from seatrial.kube.client import APPLY_PATCH
from seatrial.kube.resources import CRDS, Resource
from seatrial.kube.waiting import wait_until
from seatrial.sandbox.binaries import find_binaries
from seatrial.sandbox.control_plane import control_plane


class Background:
    """An event loop in a thread, so that plain tests can keep async servers running."""

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.stack = contextlib.AsyncExitStack()
        return self

    def __exit__(self, *_):
        self.run(self.stack.aclose())
        self.run(_end_other_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, coroutine, timeout=300):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout)

    def enter(self, manager):
        return self.run(self.stack.enter_async_context(manager))


async def _end_other_tasks():
    """Such as a proxy's watch, whose client was killed."""
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=5)


class Cluster:
    def __init__(self, background, flags):
        self.run = background.run
        self.plane = background.enter(control_plane(self.run(find_binaries()), flags))
        self.client = self.run(self.plane.client())
        self.kubeconfig = self.plane.write_kubeconfig()

    def request(self, *arguments, **keywords):
        return self.run(self.client.request(*arguments, **keywords))

    def install(self, crd):
        """Creates a CRD, and waits until it is served."""
        self.request("POST", CRDS.path(), crd).require("create the CRD")
        spec = crd["spec"]
        served = next(version["name"] for version in spec["versions"] if version["served"])
        path = Resource(spec["group"], served, spec["names"]["plural"]).path()

        async def is_served():
            return (await self.client.request("GET", path)).ok

        self.run(wait_until(is_served, path))

    def apply(self, manifest, manager="gitops", subresource=None):
        """Server-side apply, which unlike a create does not sleep on a new CRD. The plural is the kind plus s."""
        params = {"fieldManager": manager, "force": "true"}
        reply = self.request("PATCH", path_of(manifest, subresource), manifest, params=params, content_type=APPLY_PATCH)
        return reply.require("apply")


def path_of(manifest, subresource=None):
    group, _, version = manifest["apiVersion"].rpartition("/")
    resource = Resource(group, version, manifest["kind"].lower() + "s")
    return resource.path(manifest["metadata"].get("namespace"), manifest["metadata"]["name"], subresource)


@contextlib.contextmanager
def running_cluster(flags=("--authorization-mode=RBAC", "--disable-admission-plugins=NamespaceLifecycle")):
    with Background() as background:
        yield Cluster(background, flags)
