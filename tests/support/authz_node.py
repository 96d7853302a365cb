"""Authorization services on a real node: images of the engines, a tenant with its operator, and clients."""

import asyncio
import collections
import contextlib
import functools
import time

import aiohttp

from seatrial.authz_operator.manifests import NAME
from tests.support import authz_spicedb, node_engines
from tests.support.authz_operator import Tenant, read_metrics
from tests.support.command import seatrial

_LONGEST_LOAD = 900


@functools.cache
def load_engine(node, engine, *versions):
    """Returns the image, as spec.image takes it."""
    for version in versions:
        program = getattr(node_engines, engine)(version)
        node.load_image(f"local/{engine}:{version}", {"/engine": program}, ["/engine"], {"CERBOS_NO_TELEMETRY": 1})
    return f"local/{engine}"


def load_spicedb(node, tag, head, phased="", has_engine=False):
    """Only a scratch copy needs the engine in its image. Other pods use the one that plays their datastore."""
    files = {"/engine.so": node_engines.spicedb_library()} if has_engine else {}
    variables = {"HEAD_MIGRATION": head, "PHASED_MIGRATIONS": phased, "SPICEDB_LIBRARY": "/engine.so"}
    variables |= {"LACKS_BULK_CHECKS": 1, "LACKS_DATASTORE_COMMAND": 1} if tag < "v1.30" else {}
    node.load_python_image(f"local/spicedb:{tag}", "-m", authz_spicedb.__name__, files=files, env=variables)


class NodeTenant(Tenant):
    """Its namespace enforces the restricted Pod Security level, and has the operator's manifests."""

    def __init__(self, node, namespace, folder, *manifest_flags):
        super().__init__(node, namespace)
        self._folder = folder
        node.add_namespace(namespace, {"pod-security.kubernetes.io/enforce": "restricted"})
        self.install(*manifest_flags)

    def install(self, *flags):
        manifests = seatrial("operator", "manifests", "-n", self.namespace, *flags).stdout
        self.cluster.kubectl("apply", "-f", "-", stdin=manifests)
        self.until_served()

    def until_served(self):
        self.until(lambda: self.cluster.request("GET", self.path().removesuffix("/authz")).ok, "the CRD")

    def start(self, *flags, inside=True):
        node = self.cluster
        kubeconfig = node.write_kubeconfig(f"{self.namespace}/{NAME}", inner=inside)
        return self.start_operator(kubeconfig, self._folder, *flags, **({"wrap": node.in_network} if inside else {}))

    def metrics(self):
        """Of the newest operator, which must run inside."""

        async def read():
            return read_metrics(self.operators[-1].port)

        return self.cluster.inside.run(read())

    def url(self, port):
        return f"http://{self.get('Service', 'authz')['spec']['clusterIP']}:{port}"

    def engine_pods(self):
        return [pod for pod in self.all("Pod") if "seatrial.dev/service" in pod["metadata"]["labels"]]

    def send(self, method, url, body=None):
        """The status and the text, or None if nothing answered."""

        async def call():
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with aiohttp.request(method, url, json=body, timeout=aiohttp.ClientTimeout(10)) as response:
                    return response.status, await response.text()
            return None

        return self.cluster.inside.run(call())

    @contextlib.contextmanager
    def clients(self, url, bodies, decision, keep_alive=False):
        """Asks each of `bodies` in turn, on new connections, with no retry. Yields a count of the outcomes.

        An outcome is a body's name and `decision(answer)`, or its name and what went wrong. Clients that `keep_alive`
        ask once more if a connection was closed while they were not using it, as HTTP requires of them.
        """
        outcomes, ending = collections.Counter(), time.monotonic() + _LONGEST_LOAD

        async def ask(session, name, may_retry):
            try:
                async with session.post(url, json=bodies[name], raise_for_status=True) as response:
                    return name, decision(await response.json())
            except (aiohttp.ClientError, TimeoutError) as error:
                is_closed = isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError)
                return await ask(session, name, False) if may_retry and is_closed else (name, repr(error))

        async def keep_asking():
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=not keep_alive)) as session:
                while time.monotonic() < ending:
                    outcomes.update(await asyncio.gather(*(ask(session, name, keep_alive) for name in bodies)))
                    await asyncio.sleep(0.03)

        async def start():
            return asyncio.create_task(keep_asking())

        # A new Service takes a moment to reach the node's proxy.
        self.until(lambda: self.send("POST", url, next(iter(bodies.values()))), "the Service")
        task = self.cluster.inside.run(start())
        try:
            yield outcomes
        finally:
            ending = 0
            self.cluster.inside.run(asyncio.wait([task]))
        task.result()

    def until_drained(self):
        """Until only the serving revision has pods, and the others' have really ended."""
        serving = self.status["serving"]["deployment"]

        def is_drained():
            labels = [pod["metadata"]["labels"].get("seatrial.dev/pods") for pod in self.get("Pod")["items"]]
            return set(labels) - {None} == {serving}

        self.until(is_drained, "the old pods to end")
