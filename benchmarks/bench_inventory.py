"""`seatrial inventory` against `kubectl get` for the same objects, and its memory over more and more contexts.

    BENCH_CRDS=500 BENCH_OBJECTS=50000 BENCH_CONTEXTS=20 BENCH_ROUNDS=3 python -m benchmarks.bench_inventory

Every context names the same server. Every tenth CRD has a deprecated version in use, so its objects' metadata is read.
"""

import base64
import json
import os
from uuid import uuid4

import aiohttp

from benchmarks.measuring import Targets, medians, timed, timed_seatrial
from seatrial.inventory.clusters import CLUSTERS_AT_ONCE
from seatrial.kube.concurrency import for_each
from seatrial.kube.resources import CRDS, Resource
from seatrial.kube.waiting import wait_until
from tests.support.crds import INTEGER, STRING, array, crd, manifest, obj, version
from tests.support.servers import server_with_a_shop
from tests.support.tools import tool

DEFAULTS = {"CRDS": 500, "OBJECTS": 50_000, "CONTEXTS": 20, "ROUNDS": 3}
CRD_COUNT, OBJECTS, CONTEXTS, ROUNDS = (int(os.environ.get(f"BENCH_{key}", usual)) for key, usual in DEFAULTS.items())
PUTS_AT_ONCE, CRDS_OF_AN_OPERATOR = 125, 10
# That makes a schema of about 30 KB.
FIELDS = {f"field{number}": STRING | {"description": "What this field does. " * 12} for number in range(100)}
SPEC = obj(size=INTEGER, description=STRING, parts=array(obj(name=STRING, image=STRING)), **FIELDS)


def type_of(index):
    return f"operator{index // CRDS_OF_AN_OPERATOR}.example", f"Widget{index % CRDS_OF_AN_OPERATOR}"


def resource_of(index):
    group, kind = type_of(index)
    return Resource(group, "v1", f"{kind.lower()}s")


def put(index):
    group, kind = type_of(index % CRD_COUNT)
    parts = [{"name": f"part-{n}", "image": f"images.example/part:1.{n}"} for n in range(8)]
    owned = {"f:spec": {"f:size": {}, "f:description": {}, "f:parts": {}}}
    entry = {"manager": "gitops", "operation": "Apply", "apiVersion": f"{group}/v1", "fieldsType": "FieldsV1"}
    metadata = {"uid": str(uuid4()), "creationTimestamp": "2026-01-01T00:00:00Z", "generation": 1}
    metadata["managedFields"] = [entry | {"fieldsV1": owned}]
    spec = {"size": 3, "description": "A widget. " * 45, "parts": parts}
    data = manifest(spec, name=f"w{index}", kind=kind, api_version=f"{group}/v1", metadata=metadata)
    pair = {"key": f"/registry/{group}/{kind.lower()}s/shop/w{index}", "value": json.dumps(data)}
    return {"requestPut": {part: base64.b64encode(text.encode()).decode() for part, text in pair.items()}}


async def fill(server):
    """Applying the objects would take far longer than the measurement, so they go straight into etcd."""
    site, tls = server.site, server.site.client_tls()
    tls.load_cert_chain(site.certificate, site.key)
    async with aiohttp.ClientSession() as session:
        for start in range(0, OBJECTS, PUTS_AT_ONCE):
            puts = [put(index) for index in range(start, min(start + PUTS_AT_ONCE, OBJECTS))]
            async with session.post(f"{site.endpoint}/v3/kv/txn", json={"success": puts}, ssl=tls) as reply:
                assert reply.ok, await reply.text()

    async def create(index):
        group, kind = type_of(index)
        data = crd(version("v1", SPEC, deprecated=index % 10 == 0), kind=kind, group=group)
        (await server.client.request("POST", CRDS.path(), data)).require("create a CRD")

    async def wait_for_cache(index):
        async def is_cached():
            query = {"resourceVersion": "0", "fieldSelector": "metadata.name=none"}
            return (await server.client.request("GET", resource_of(index).path(), params=query)).ok

        await wait_until(is_cached, "the CRD to be served", timeout=600)

    await for_each(range(CRD_COUNT), create)
    await for_each(range(CRD_COUNT), wait_for_cache)


def main():
    targets, peaks = Targets(), {}
    with server_with_a_shop() as server:
        server.run(fill(server), timeout=3600)
        config = json.loads(server.kubeconfig.read_text())
        config["contexts"] += [config["contexts"][0] | {"name": f"c{number}"} for number in range(CONTEXTS)]
        server.kubeconfig.write_text(json.dumps(config))
        env = {"KUBECONFIG": str(server.kubeconfig), "HOME": str(server.site.folder)}

        def inventory(contexts=1):
            flags = [f"--context=c{number}" for number in range(contexts)]
            run = timed_seatrial("inventory", *flags, "-o", "json", "--fail-on", "unverified", env=env, statuses=(0,))
            judged = json.loads(run.stdout)["coverage"]["judged"]
            assert (judged["crds"], judged["objects"]) == (contexts * CRD_COUNT, contexts * OBJECTS), judged
            peaks[contexts] = max(peaks.get(contexts, 0), run.megabytes)
            return run.seconds

        def kubectl():
            names = ",".join(resource_of(index).name for index in range(CRD_COUNT))
            run = timed([tool("kubectl"), "get", names, "--all-namespaces", "--no-headers"], env=env)
            assert run.stdout.count(b"\nshop ") + 1 == OBJECTS
            return run.seconds

        ours, theirs = medians(ROUNDS, inventory, kubectl)
        few = min(CLUSTERS_AT_ONCE, CONTEXTS)
        inventory(few)
        seconds = inventory(CONTEXTS)
    size = f"{CRD_COUNT:,} CRDs and {OBJECTS:,} objects"
    figures = f"{ours:.1f} s against {theirs:.1f} s, {ours / theirs:.2f} times"
    targets.show(f"{size}, at most the time of kubectl get", figures, ours <= theirs)
    targets.show(f"{size}, under 200 MB", f"{peaks[1]:.0f} MB", peaks[1] < 200)
    figures = f"{peaks[CONTEXTS]:.0f} MB against {peaks[few]:.0f} MB, in {seconds:.1f} s"
    what = f"{CONTEXTS} contexts, under 200 MB and at most 1.2 times the memory of {few}"
    targets.show(what, figures, peaks[CONTEXTS] < min(200, 1.2 * peaks[few]))
    targets.exit()


if __name__ == "__main__":
    main()
