"""`authz compare` against a bare client that makes the engines' own bulk calls to the same two servers.

    python -m benchmarks.bench_authz [--checks N] [ENGINE]...

SpiceDB needs SEATRIAL_SPICEDB_DIR. OPA has no bulk call, so it gets a tenth of the checks.
"""

import argparse
import contextlib
import json
import os
import pickle
import resource
import sys
import tempfile
from pathlib import Path

from authzed.api import v1

from benchmarks.measuring import Targets, timed, timed_seatrial
from seatrial.programs.group import ProcessGroup
from tests.support import real_spicedb
from tests.support.authz import example, tokens
from tests.support.engines import KEY, SpiceDb, free_port, running_cerbos, running_opa

# Both are given finished bodies, keep both servers busy at once, and neither parse nor compare an answer.
BARE_HTTP = """
import asyncio, pickle, sys, aiohttp, yarl
file, key, concurrency, *urls = sys.argv[1:]
async def main():
    bodies = pickle.load(open(file, "rb"))
    async def work(url, left):
        for body in left:
            async with session.post(url, data=body) as response:
                await response.read()
                assert response.status == 200
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session:
        sides = [(yarl.URL(url), iter(bodies)) for url in urls]
        await asyncio.gather(*(work(*side) for side in sides for _ in range(int(concurrency))))
asyncio.run(main())
"""
BARE_GRPC = """
import asyncio, pickle, sys, grpc
file, key, concurrency, *addresses = sys.argv[1:]
async def main():
    bodies = pickle.load(open(file, "rb"))
    async def work(call, left):
        for body in left:
            await call(body, metadata=[("authorization", f"Bearer {key}")])
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    channels = [grpc.aio.insecure_channel(address, options) for address in addresses]
    method = "/authzed.api.v1.PermissionsService/CheckBulkPermissions"
    sides = [(one.unary_unary(method), iter(bodies)) for one in channels]
    await asyncio.gather(*(work(*side) for side in sides for _ in range(int(concurrency))))
asyncio.run(main())
"""
MODEL = """model
  schema 1.1
type user
type document
  relations
    define reader: [user]
    define banned: [user]
    define view: reader but not banned
"""
DOCUMENTS = 50
RELATIONSHIPS = [f"document:d{n % DOCUMENTS}#{'reader' if n % 7 else 'banned'}@user:u{n // 20}" for n in range(1000)]


def pairs(count):
    """Each user asks about every document."""
    return [(f"u{n // DOCUMENTS}", f"d{n % DOCUMENTS}") for n in range(count)]


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def encoded(calls):
    return [json.dumps(call, separators=(",", ":")).encode() for call in calls]


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(targets, engine, servers, lines, bare_client, bare_targets, shapes):
    """Each shape is the bodies of the calls, and how many are in flight for a server. The fastest one counts."""
    with tempfile.TemporaryDirectory() as folder:
        bodies, requests = Path(folder, "bodies"), Path(folder, "requests.jsonl")
        requests.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        flags = [f"--engine={engine}", f"--baseline={servers[0]}", f"--candidate={servers[1]}", "--output=json"]

        def bare(calls, concurrency):
            bodies.write_bytes(pickle.dumps(calls))
            return timed([sys.executable, "-c", bare_client, bodies, KEY, concurrency, *bare_targets]).seconds

        # The servers' first calls compile and allocate, which neither side should pay for.
        bare(shapes[0][0][:20], 2)
        bare_seconds = min(bare(*shape) for shape in shapes)
        before = children_cpu()
        run = timed_seatrial("authz", "compare", *flags, f"--requests={requests}", env=tokens(KEY), statuses=(0,))
        cpu = children_cpu() - before
    count, ratio = json.loads(run.stdout)["coverage"]["judged"]["requests"], run.seconds / bare_seconds
    figures = f"{ratio:.2f} times: {run.seconds:.1f} s against {bare_seconds:.1f} s, with {cpu:.1f} s of its own CPU"
    targets.show(f"authz compare, {engine}, {count:,} checks, at most 1.25 times a bare client", figures, ratio <= 1.25)
    targets.show(f"authz compare, {engine}, under 200 MB", f"{run.megabytes:.0f} MB", run.megabytes < 200)


def bench_opa(targets, count):
    policy, roles = example("opa/policy"), ("admin", "guest", "clerk")
    calls = [{"input": {"user": {"id": n, "role": roles[n % 3]}, "action": "delete"}} for n in range(count // 10)]
    lines = [call | {"path": "authz/allow"} for call in calls]
    with running_opa("1.9.0", policy) as (old, _), running_opa("1.17.0", policy) as (new, _):
        urls = [f"{url}/v1/data/authz/allow" for url in (old, new)]
        measure(targets, "opa", (old, new), lines, BARE_HTTP, urls, [(encoded(calls), 8), (encoded(calls), 16)])


def bench_cerbos(targets, count):
    policy, roles = example("cerbos/policy"), ("manager", "employee")
    lines = [
        {
            "principal": {"id": user, "roles": [roles[int(user[1:]) % 2]]},
            "resource": {"kind": "report", "id": document},
            "actions": ["approve"],
        }
        for user, document in pairs(count)
    ]
    calls = encoded(
        {
            "principal": chunk[0]["principal"],
            "resources": [{k: one[k] for k in ("resource", "actions")} for one in chunk],
        }
        for chunk in chunks(lines, DOCUMENTS)
    )
    with running_cerbos("0.51.0", policy) as (old, _), running_cerbos("0.55.0", policy) as (new, _):
        urls = [f"{url}/api/check/resources" for url in (old, new)]
        measure(targets, "cerbos", (old, new), lines, BARE_HTTP, urls, [(calls, 4), (calls, 16)])


@contextlib.contextmanager
def running_spicedb(version):
    """Its cache is off, so that a later round is no faster than the first."""
    port = free_port()
    command = [real_spicedb.program(version), "serve", f"--grpc-addr=127.0.0.1:{port}", f"--grpc-preshared-key={KEY}"]
    command += ["--metrics-enabled=false", "--telemetry-endpoint=", "--skip-release-check", "--log-level=error"]
    with tempfile.TemporaryDirectory() as folder, ProcessGroup() as group, SpiceDb(port) as server:
        group.start([*command, "--dispatch-cache-enabled=false"], cwd=Path(folder), log=Path(folder, "log"), env={})
        server.write_schema(example("spicedb/policy")["schema.zed"])
        server.relate(*RELATIONSHIPS)
        yield server.address


def bench_spicedb(targets, count):
    if not os.environ.get("SEATRIAL_SPICEDB_DIR"):
        print("skipped  authz compare, spicedb: SEATRIAL_SPICEDB_DIR is not set")
        return
    lines = [{"check": f"document:{document}#view@user:{user}"} for user, document in pairs(count)]
    items = [
        v1.CheckBulkPermissionsRequestItem(
            resource=v1.ObjectReference(object_type="document", object_id=document),
            permission="view",
            subject=v1.SubjectReference(object=v1.ObjectReference(object_type="user", object_id=user)),
        )
        for user, document in pairs(count)
    ]

    def calls(size):
        newest = v1.Consistency(fully_consistent=True)
        requests = (v1.CheckBulkPermissionsRequest(consistency=newest, items=chunk) for chunk in chunks(items, size))
        return [request.SerializeToString() for request in requests]

    with running_spicedb(real_spicedb.OLD) as old, running_spicedb(real_spicedb.NEW) as new:
        shapes = [(calls(500), 4), (calls(2000), 2), (calls(10_000), 2)]
        measure(targets, "spicedb", (old, new), lines, BARE_GRPC, (old, new), shapes)


def bench_openfga(targets, count):
    from tests.support import openfga

    lines = [{"user": f"user:{user}", "relation": "view", "object": f"document:{name}"} for user, name in pairs(count)]
    calls = encoded(
        {"checks": [{"tuple_key": one, "correlation_id": str(n)} for n, one in enumerate(chunk)]}
        for chunk in chunks(lines, 50)
    )
    with contextlib.ExitStack() as stack:
        versions = (openfga.OLD, openfga.NEW)
        servers = [stack.enter_context(openfga.running_openfga(one, "--log-level=error")) for one in versions]
        # Its memory datastore scans every tuple for each check, so many would only measure that.
        stores = [server.create_store("bench", MODEL, *RELATIONSHIPS[:20]) for server in servers]
        urls = [f"{server.url}/stores/{store}/batch-check" for server, store in zip(servers, stores, strict=True)]
        measure(targets, "openfga", [server.url for server in servers], lines, BARE_HTTP, urls, [(calls, 4)])


def main():
    benchmarks = {"opa": bench_opa, "cerbos": bench_cerbos, "spicedb": bench_spicedb, "openfga": bench_openfga}
    parser = argparse.ArgumentParser()
    parser.add_argument("engines", nargs="*", metavar="ENGINE", default=list(benchmarks))
    parser.add_argument("--checks", type=int, default=100_000)
    arguments, targets = parser.parse_args(), Targets()
    for engine in arguments.engines:
        benchmarks[engine](targets, arguments.checks)
    targets.exit()


if __name__ == "__main__":
    main()
