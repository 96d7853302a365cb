"""One operator, under its own RBAC: with 500 services and no pods, and with a held change on a node."""

import contextlib
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.measuring import Targets
from tests.support import authz_opa
from tests.support.authz import example
from tests.support.authz_node import NodeTenant
from tests.support.authz_operator import Tenant, install
from tests.support.cluster import running_cluster
from tests.support.node import running_node
from tests.support.waiting import eventually

FLAGS = ("--authorization-mode=RBAC", "--service-cluster-ip-range=10.0.0.0/20")
SERVICES, DRIFTS, IDLE_SECONDS = 500, 400, 65
WRITES = ("POST", "PUT", "PATCH", "APPLY", "DELETE")
ITS_OWN = ("authorizationservices", "deployments", "poddisruptionbudgets", "services", "secrets", "configmaps")


def declare_all(tenant):
    policy, requests = example("opa/policy"), example("opa/requests")
    for name in (f"authz-{number}" for number in range(SERVICES)):
        tenant.config_map(f"{name}-policy", policy)
        tenant.config_map(f"{name}-requests", requests)
        sources = {"policy": {"configMap": f"{name}-policy"}, "decisions": {"configMap": f"{name}-requests"}}
        manifest = tenant.manifest(engine="opa", version="1.9.0", replicas=2, **sources)
        tenant.cluster.apply(manifest | {"metadata": {"name": name, "namespace": tenant.namespace}})


def await_all(tenant):
    def are_waiting_for_pods():
        time.sleep(3)
        services = tenant.cluster.request("GET", tenant.path().removesuffix("/authz")).body["items"]
        return all("Waiting" in one.get("status", {}).get("rollout", {}).get("message", "") for one in services)

    eventually(are_waiting_for_pods, "every service's objects")


def count(metrics, sample, is_counted):
    samples = (one for family in text_string_to_metric_families(metrics) for one in family.samples)
    return sum(one.value for one in samples if one.name == sample and is_counted(one.labels))


def api_requests(cluster, is_counted):
    metrics = cluster.request("GET", "/metrics", accept="text/plain").content.decode()
    return count(metrics, "apiserver_request_total", is_counted)


def writes(cluster):
    """As the API server counts them, by anyone, dry runs included. Leases are renewed by design."""
    return api_requests(cluster, lambda labels: labels["verb"] in WRITES and labels["resource"] != "leases")


def is_operators_call(labels):
    """The API server reads its own Service every ten seconds."""
    verb, resource = labels["verb"], labels["resource"]
    return resource in ITS_OWN and verb != "WATCH" and (verb, resource) != ("GET", "services")


def costs(tenant):
    """Decisions as the engines count them, and calls for the operator's objects as the API server does."""
    pages = [tenant.send("GET", f"http://{pod['status']['podIP']}:8181/metrics")[1] for pod in tenant.engine_pods()]
    sample = "http_request_duration_seconds_count"
    decisions = sum(count(page, sample, lambda labels: labels["handler"] == "v1/data") for page in pages)
    calls = api_requests(tenant.cluster, is_operators_call)
    return decisions, calls


def show_held_change(targets, folder):
    """The requests allow nobody. No promotion ends such a hold, so it is the kind that could be asked again."""
    with running_node() as node, contextlib.closing(NodeTenant(node, "held", folder)) as tenant:
        tenant.start()
        tenant.config_map("policy", authz_opa.POLICY)
        tenant.config_map("requests", {"requests.jsonl": '{"path": "authz/allow", "input": {}}'})
        spec = {"image": authz_opa.image(tenant), "pod": {"labels": {"app": "opa"}}, "rollout": {"recheck": "1h"}}
        tenant.declare(engine="opa", version="1.9.0", **spec)
        tenant.reaches("Serving")
        tenant.change(version="1.17.0")
        tenant.reaches("Held")
        # The garbage collector looks for new kinds every 30 s, and then reads their objects once.
        time.sleep(35)
        before = costs(tenant)
        time.sleep(IDLE_SECONDS)
        decisions, calls = (now - then for now, then in zip(costs(tenant), before, strict=True))
    figures = (
        f"{decisions:.0f} decisions and {calls:.0f} API calls in {IDLE_SECONDS} s, after {before[0]:.0f} decisions"
    )
    targets.show("a held change costs nothing while it waits", figures, before[0] and not (decisions or calls))


def time_repair(tenant, kind, name, change):
    """From sending the change, or the deletion, until a read shows the spec as it was."""
    proper, started = tenant.get(kind, name)["spec"], time.perf_counter()
    if change:
        assert tenant.patch(kind, name, {"spec": change})["spec"] != proper
    else:
        tenant.delete(kind, name)
    while (tenant.get(kind, name) or {}).get("spec") != proper:
        assert time.perf_counter() < started + 60, f"{kind} {name} was not repaired"
        time.sleep(0.005)
    return time.perf_counter() - started


def repair_times(tenant):
    changes = [
        ("Deployment", {"template": {"spec": {"containers": [{"name": "opa", "image": "other"}]}}}),
        ("Deployment", {"replicas": 0}),
        ("Deployment", None),
        ("Service", {"selector": {"app": "other"}}),
        ("Service", None),
        ("PodDisruptionBudget", {"maxUnavailable": 2}),
        ("PodDisruptionBudget", None),
    ]
    names, chance = {kind: sorted(tenant.names(kind)) for kind, _ in changes}, random.Random(0)
    return [
        time_repair(tenant, kind, chance.choice(names[kind]), change)
        for kind, change in chance.choices(changes, k=DRIFTS)
    ]


def main():
    targets = Targets()
    with running_cluster(FLAGS) as cluster, tempfile.TemporaryDirectory() as folder:
        tenant = Tenant(cluster, "bench")
        cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "bench"}})
        kubeconfig = install(cluster, Path(folder), "-n", "bench")
        declare_all(tenant)
        started, operator = time.perf_counter(), tenant.start_operator(kubeconfig, Path(folder))
        try:
            await_all(tenant)
            print(f"        {SERVICES} new services had their objects after {time.perf_counter() - started:.0f} s")
            time.sleep(2)
            before = writes(cluster)
            time.sleep(IDLE_SECONDS)
            idle = writes(cluster) - before
            targets.show("no writes while idle", f"{idle:.0f} in {IDLE_SECONDS} s, and {before:,.0f} before", not idle)

            times = repair_times(tenant)
            worst = statistics.quantiles(times, n=100, method="inclusive")[98]
            figures = f"{worst:.2f} s; median {statistics.median(times):.2f} s, longest {max(times):.2f} s, of {DRIFTS}"
            targets.show("drift repaired within 2 s at the 99th percentile", figures, worst <= 2)

            status = Path(f"/proc/{operator.process.pid}/status").read_text()
            megabytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
            targets.show(f"{SERVICES} services in under 200 MB", f"{megabytes:.0f} MB at the peak", megabytes < 200)
        finally:
            tenant.close()
    with tempfile.TemporaryDirectory() as folder:
        show_held_change(targets, Path(folder))
    targets.exit()


if __name__ == "__main__":
    main()
