"""`seatrial migrate` against a bare loop of patches, `kubectl get | kubectl replace` and `flux migrate`.

Every measurement gets a CRD of its own, whose objects were applied at an old version that has a field which the new
one lacks. Afterwards etcd is read, to confirm that each object moved.

    python -m benchmarks.bench_migrate [small] [large] [new-default]
"""

import asyncio
import base64
import itertools
import json
import os
import shlex
import sys
import time
from collections import Counter
from uuid import uuid4

import aiohttp

from benchmarks.measuring import Targets, medians, timed, timed_seatrial
from seatrial.kube.client import APPLY_PATCH, MERGE_PATCH, TABLE
from seatrial.kube.resources import CRDS, Resource
from seatrial.kube.waiting import wait_until
from seatrial.storage.etcd import read_etcd, stored_version
from seatrial.storage.etcd_options import EtcdOptions
from tests.support.crds import INTEGER, STRING, array, crd, manifest, obj, version
from tests.support.servers import Server, running_site
from tests.support.tools import tool

SMALL, LARGE, SAMPLE, IN_FLIGHT, ROUNDS = 3_000, 100_000, 6_000, 32, int(os.environ.get("ROUNDS", 3))
PUTS_AT_ONCE, ORIGINAL = 125, "original.example.com"
PART = obj(name=STRING, image=STRING, weight=INTEGER)
FIELDS = {"size": INTEGER, "description": STRING, "parts": array(PART)}
OLD, NEW = obj(**FIELDS, legacy=STRING), obj(**FIELDS)
NEW_WITH_DEFAULT = obj(**FIELDS, mode=STRING | {"default": "auto"})


class Bench:
    def __init__(self, site, new=NEW):
        self.site, self.server, self.new = site, Server(site), new
        self.server.add_namespace("shop")
        self.environment = {"KUBECONFIG": str(self.server.kubeconfig), "HOME": str(site.folder)}
        self.megabytes, self._sizes = 0, {}
        self._groups = (f"b{number}.example.com" for number in itertools.count())
        self._original = self._apply_original()

    def prepare(self, size, is_switched=True):
        """A fresh CRD, whose storage version has just changed or is about to. Returns its group."""
        group = next(self._groups)
        self._sizes[group] = size
        self.server.run(self._prepare(group, is_switched), timeout=3600)
        return group

    def measure(self, method, group):
        seconds, size = method(group), self._sizes[group]
        print(f"  {method.__name__}: {seconds:.2f} s, {size / seconds:.0f} objects/s", flush=True)
        stored = self.server.run(self._stored(group), timeout=3600)
        assert stored == {"v1": size}, f"{method.__name__} left {stored}"
        return seconds

    def measured(self, method, size=SMALL):
        def once():
            seconds = self.measure(method, group := self.prepare(size))
            self._discard(group)
            return seconds

        return once

    def bare_loop(self, group):
        """Its patch throws the field owners away, which spares the server more work than an empty patch does."""
        return self._patch_all(group, [{}])

    def bare_loop_with_owners(self, group):
        """It moves the field owners to the new version, as a migration must. So the server has to track fields."""
        entries = json.loads(self._original)["metadata"]["managedFields"]
        return self._patch_all(group, [entry | {"apiVersion": f"{group}/v1"} for entry in entries])

    def _patch_all(self, group, entries):
        """Sends requests that are bytes already over open connections, and parses no answer. It lists nothing."""
        body = json.dumps({"metadata": {"managedFields": entries}}, separators=(",", ":"))
        head = f"Host: test\r\nAuthorization: Bearer {self.site.tokens['admin']}\r\nContent-Type: {MERGE_PATCH}\r\n"
        # An answer this small has a Content-Length.
        head += f"Accept: {TABLE}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        paths = (Resource(group, "v1", "widgets").path("shop", f"w{index}") for index in range(self._sizes[group]))
        requests = iter([f"PATCH {path}?includeObject=None HTTP/1.1\r\n{head}".encode() for path in paths])

        async def work(reader, writer):
            for request in requests:
                writer.write(request)
                answer = await reader.readuntil(b"\r\n\r\n")
                assert answer.startswith(b"HTTP/1.1 200"), answer
                await reader.readexactly(int(answer.partition(b"Content-Length: ")[2].partition(b"\r")[0]))
            writer.close()

        async def run():
            tls = self.site.client_tls()
            connections = [
                await asyncio.open_connection("127.0.0.1", self.server.port, ssl=tls) for _ in range(IN_FLIGHT)
            ]
            started = time.perf_counter()
            await asyncio.gather(*(work(*connection) for connection in connections))
            return time.perf_counter() - started

        return self.server.run(run(), timeout=3600)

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

    async def _prepare(self, group, is_switched):
        """Applying 100,000 objects takes longer than migrating them, so copies of one applied object go into etcd."""
        tls, size = self.site.client_tls(), self._sizes[group]
        tls.load_cert_chain(self.site.certificate, self.site.key)
        async with aiohttp.ClientSession() as session:
            for start in range(0, size, PUTS_AT_ONCE):
                puts = [self._put(group, index) for index in range(start, min(start + PUTS_AT_ONCE, size))]
                async with session.post(f"{self.site.endpoint}/v3/kv/txn", json={"success": puts}, ssl=tls) as reply:
                    assert reply.ok, await reply.text()
        for storage in ("v1alpha1", "v1")[: 1 + is_switched]:
            await self._install(group, storage)

        async def is_cached():
            """Only a watch cache that has filled answers this."""
            query = {"resourceVersion": "0", "fieldSelector": "metadata.name=none"}
            paths = [Resource(group, name, "widgets").path() for name in ("v1alpha1", "v1")]
            return all([(await self.server.client.request("GET", path, params=query)).ok for path in paths])

        await wait_until(is_cached, "the CRD to be served", timeout=600)

    async def _install(self, group, storage):
        versions = [
            version(name, spec, storage=name == storage) for name, spec in (("v1alpha1", OLD), ("v1", self.new))
        ]
        data = crd(*versions, group=group)
        data["metadata"]["labels"] = {"app.kubernetes.io/part-of": "flux"}
        path, params = CRDS.path(name=f"widgets.{group}"), {"fieldManager": "installer"}
        (await self.server.client.request("PATCH", path, data, params=params, content_type=APPLY_PATCH)).require(
            "apply"
        )
        await asyncio.sleep(0.5)

    def _apply_original(self):
        self.server.run(self._install(ORIGINAL, "v1alpha1"))
        self.server.run(wait_until(self._serves_original, "the CRD to be served"))
        parts = [{"name": f"part-{n}", "image": f"images.example/part:1.{n}", "weight": n} for n in range(8)]
        spec = {"size": 3, "description": "A widget. " * 45, "parts": parts}
        applied = self.server.apply(manifest(spec, name="w-original", api_version=f"{ORIGINAL}/v1alpha1"))
        stored = self.site.raw(f"{ORIGINAL}/widgets")["w-original"].decode()
        self._discard(ORIGINAL)
        return stored.replace(applied["metadata"]["uid"], "UID")

    async def _serves_original(self):
        return (
            await self.server.client.request("GET", Resource(ORIGINAL, "v1", "widgets").path(), params={"limit": "1"})
        ).ok

    def _put(self, group, index):
        value = self._original.replace(ORIGINAL, group).replace("w-original", f"w{index}").replace("UID", str(uuid4()))
        pair = {"key": f"/registry/{group}/widgets/shop/w{index}", "value": value}
        return {"requestPut": {part: base64.b64encode(text.encode()).decode() for part, text in pair.items()}}

    async def _stored(self, group):
        site = self.site
        etcd = EtcdOptions(site.endpoint, str(site.certificate), str(site.certificate), str(site.key))
        return Counter([stored_version(value)[1] async for _, value in read_etcd(etcd, f"/registry/{group}/")])

    def _discard(self, group):
        """Through etcd, since the server would delete the objects one by one during the next measurement."""
        self.site.etcdctl("del", f"/registry/{CRDS.group}/{CRDS.plural}/widgets.{group}")
        self.site.etcdctl("del", "--prefix", f"/registry/{group}/")
        time.sleep(2)


def small(targets):
    with running_site() as site:
        bench = Bench(site)
        methods = (bench.bare_loop, bench.bare_loop_with_owners, bench.seatrial, bench.kubectl, bench.flux)
        bare, with_owners, ours, kubectl, flux = medians(ROUNDS, *map(bench.measured, methods))
    size = f"{SMALL:,} objects"
    targets.show(f"{size}, at most 1.2 times the bare loop", _ratio(ours, bare), ours <= 1.2 * bare)
    print(f"        keeping the field owners alone costs: {_ratio(with_owners, bare)}")
    print(f"        against the loop that keeps them: {_ratio(ours, with_owners)}")
    targets.show(f"{size}, kubectl takes twice as long", _ratio(kubectl, ours), kubectl >= 2 * ours)
    targets.show(f"{size}, flux takes five times as long", _ratio(flux, ours), flux >= 5 * ours)


def new_default(targets):
    with running_site() as site:
        bench = Bench(site, NEW_WITH_DEFAULT)
        bare, ours = medians(ROUNDS, bench.measured(bench.bare_loop), bench.measured(bench.seatrial))
    what = f"{SMALL:,} objects that gain a default, at most 1.2 times the bare loop"
    targets.show(what, _ratio(ours, bare), ours <= 1.2 * bare)


def large(targets):
    """The bare loop's rate is sampled just before and just after, while the server holds all the objects."""
    with running_site() as site:
        bench = Bench(site)
        group, sample = bench.prepare(LARGE), bench.measured(bench.bare_loop, SAMPLE)
        before, ours, after = sample(), bench.measure(bench.seatrial, group), sample()
    bare = (before + after) / (2 * SAMPLE) * LARGE
    targets.show(f"{LARGE:,} objects, at most 1.2 times the bare loop", _ratio(ours, bare), ours <= 1.2 * bare)
    targets.show(f"{LARGE:,} objects, under 150 MB", f"{bench.megabytes:.0f} MB", bench.megabytes < 150)


def _ratio(seconds, against):
    return f"{seconds:.1f} s against {against:.1f} s, {seconds / against:.2f} times"


if __name__ == "__main__":
    parts, results = {"small": small, "new-default": new_default, "large": large}, Targets()
    for part in sys.argv[1:] or parts:
        parts[part](results)
    results.exit()
