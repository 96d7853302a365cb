"""`seatrial migrate` against the server's own limit, `kubectl get | kubectl replace` and `flux migrate`.

Every measurement gets a CRD of its own, whose objects were applied at an old version that has a field which the new
one lacks. Afterwards etcd is read, to confirm that each object moved.

    python -m benchmarks.bench_migrate [small] [large] [new-default]
"""

import asyncio
import itertools
import json
import shlex
import sys
import time

from benchmarks.measuring import Targets, medians, timed, timed_seatrial
from seatrial.kube.client import APPLY_PATCH, MERGE_PATCH
from seatrial.kube.resources import CRDS, Resource
from seatrial.kube.waiting import wait_until
from seatrial.model.progress import Progress
from seatrial.storage.etcd_options import EtcdOptions
from seatrial.storage.stored_counts import count_stored
from tests.support.crds import INTEGER, STRING, array, crd, manifest, obj, version
from tests.support.servers import Server, running_site
from tests.support.tools import tool

SMALL, LARGE, IN_FLIGHT, ROUNDS = 3_000, 100_000, 32, 3
PART = obj(name=STRING, image=STRING, weight=INTEGER)
FIELDS = {"size": INTEGER, "description": STRING, "parts": array(PART)}
OLD, NEW = obj(**FIELDS, legacy=STRING), obj(**FIELDS)
NEW_WITH_DEFAULT = obj(**FIELDS, mode=STRING | {"default": "auto"})


class Bench:
    def __init__(self, site, size, new=NEW):
        self.site, self.server, self.size, self.new = site, Server(site), size, new
        self.server.add_namespace("shop")
        self.environment = {"KUBECONFIG": str(self.server.kubeconfig), "HOME": str(site.folder)}
        self.megabytes = 0
        self._groups = (f"b{number}.example.com" for number in itertools.count())

    def measured(self, method):
        """A function that sets up a fresh CRD, times `method` on it, and checks the result."""

        def measure():
            group = next(self._groups)
            self.server.run(self._prepare(group), timeout=3600)
            seconds = method(group)
            assert self._stored(group) == {"v1": self.size}, f"{method.__name__} did not move every object"
            print(f"  {method.__name__}: {seconds:.2f} s, {self.size / seconds:.0f} objects/s", flush=True)
            self._discard(group)
            return seconds

        return measure

    def limit(self, group):
        async def patch(index):
            path = Resource(group, "v1", "widgets").path("shop", f"w{index}")
            reply = await self.server.client.request("PATCH", path, b"{}", content_type=MERGE_PATCH)
            assert reply.ok, reply.message

        started = time.perf_counter()
        self.server.run(self._each(patch), timeout=3600)
        return time.perf_counter() - started

    def seatrial(self, group):
        arguments = ("migrate", f"widgets.{group}", "--settle", "0s", "--yes", "-o", "json")
        run = timed_seatrial(*arguments, env=self.environment, statuses=(0,))
        assert json.loads(run.stdout)["resources"][0]["trimmed"]
        self.megabytes = max(self.megabytes, run.megabytes)
        return run.seconds

    def kubectl(self, group):
        kubectl = shlex.quote(str(tool("kubectl")))
        pipeline = f"{kubectl} get widgets.v1.{group} -A -o json | {kubectl} replace -f -"
        return timed(["bash", "-o", "pipefail", "-c", pipeline], env=self.environment).seconds

    def flux(self, group):
        return timed([tool("flux"), "migrate", "--timeout=30m"], env=self.environment).seconds

    async def _prepare(self, group):
        client, params = self.server.client, {"fieldManager": "gitops"}

        async def install(storage):
            versions = [
                version(name, spec, storage=name == storage) for name, spec in (("v1alpha1", OLD), ("v1", self.new))
            ]
            data = crd(*versions, group=group)
            data["metadata"]["labels"] = {"app.kubernetes.io/part-of": "flux"}
            path = CRDS.path(name=f"widgets.{group}")
            (await client.request("PATCH", path, data, params=params, content_type=APPLY_PATCH)).require("install")
            await asyncio.sleep(0.5)
            await wait_until(is_cached, "the CRD to be served")

        async def is_cached():
            """Only a watch cache that has filled answers this."""
            query = {"resourceVersion": "0", "fieldSelector": "metadata.name=none"}
            paths = [Resource(group, name, "widgets").path() for name in ("v1alpha1", "v1")]
            return all([(await client.request("GET", path, params=query)).ok for path in paths])

        async def apply(index):
            parts = [{"name": f"part-{n}", "image": f"images.example/part:{index}.{n}", "weight": n} for n in range(8)]
            spec = {"size": index, "description": "A widget. " * 45, "parts": parts}
            data = manifest(spec, name=f"w{index}", api_version=f"{group}/v1alpha1")
            path = Resource(group, "v1alpha1", "widgets").path("shop", f"w{index}")
            (await client.request("PATCH", path, data, params=params, content_type=APPLY_PATCH)).require("apply")

        await install("v1alpha1")
        await self._each(apply)
        await install("v1")

    async def _each(self, action):
        indexes = iter(range(self.size))

        async def work():
            for index in indexes:
                await action(index)

        await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))

    def _stored(self, group):
        site = self.site
        etcd = EtcdOptions(site.endpoint, str(site.certificate), str(site.certificate), str(site.key))
        return self.server.run(count_stored(etcd, [], Progress(), everything=True))[f"widgets.{group}"]

    def _discard(self, group):
        """Through etcd, since the server would delete the objects one by one during the next measurement."""
        self.site.etcdctl("del", f"/registry/{CRDS.group}/{CRDS.plural}/widgets.{group}")
        self.site.etcdctl("del", "--prefix", f"/registry/{group}/")
        time.sleep(2)


def small(targets):
    with running_site() as site:
        bench = Bench(site, SMALL)
        methods = (bench.limit, bench.seatrial, bench.kubectl, bench.flux)
        limit, ours, kubectl, flux = medians(ROUNDS, *map(bench.measured, methods))
    size = f"{SMALL:,} objects"
    targets.show(f"{size}, at most 1.5 times the limit", _ratio(ours, limit), ours <= 1.5 * limit)
    targets.show(f"{size}, kubectl takes twice as long", _ratio(kubectl, ours), kubectl >= 2 * ours)
    targets.show(f"{size}, flux takes five times as long", _ratio(flux, ours), flux >= 5 * ours)


def new_default(targets):
    with running_site() as site:
        bench = Bench(site, SMALL, NEW_WITH_DEFAULT)
        limit, ours = medians(ROUNDS, bench.measured(bench.limit), bench.measured(bench.seatrial))
    what = f"{SMALL:,} objects that gain a default, at most 1.5 times the limit"
    targets.show(what, _ratio(ours, limit), ours <= 1.5 * limit)


def large(targets):
    """Each side gets a new server and etcd, so that neither inherits the other's heap and history."""
    seconds = {}
    for method in ("limit", "seatrial"):
        with running_site() as site:
            bench = Bench(site, LARGE)
            seconds[method] = bench.measured(getattr(bench, method))()
    ours, limit = seconds["seatrial"], seconds["limit"]
    targets.show(f"{LARGE:,} objects, at most 1.2 times the limit", _ratio(ours, limit), ours <= 1.2 * limit)
    targets.show(f"{LARGE:,} objects, under 250 MB", f"{bench.megabytes:.0f} MB", bench.megabytes < 250)


def _ratio(seconds, against):
    return f"{seconds:.1f} s against {against:.1f} s, {seconds / against:.2f} times"


if __name__ == "__main__":
    parts, results = {"small": small, "new-default": new_default, "large": large}, Targets()
    for part in sys.argv[1:] or parts:
        parts[part](results)
    results.exit()
