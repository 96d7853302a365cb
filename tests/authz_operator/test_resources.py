"""The operator against a bare API server, where its objects exist and no pod ever runs."""

import asyncio
import contextlib
import copy
import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from seatrial.authz_operator import crd
from tests.support import authz_opa
from tests.support.authz import EXAMPLES
from tests.support.authz_operator import Operator, Tenant, install, read_metrics
from tests.support.cluster import path_of, running_cluster
from tests.support.command import SEATRIAL, seatrial
from tests.support.engines import free_port
from tests.support.faults import Proxy, status
from tests.support.roles import user_with_role
from tests.support.servers import server_with_a_shop

pytestmark = pytest.mark.long

GOLDEN = Path(__file__).parent / "golden"
OWNED = ("Service", "Deployment", "PodDisruptionBudget", "Secret")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_cluster() as running:
        result = seatrial("operator", "run", "--kubeconfig", running.kubeconfig)
        assert (result.returncode, "seatrial operator manifests" in result.stderr) == (2, True)
        install(running, tmp_path_factory.mktemp("first"), "-n", "first")
        yield running


@pytest.fixture
def tenant(server, namespace, tmp_path):
    tenant = Tenant(server, namespace)
    server.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
    kubeconfig = install(server, tmp_path, "-n", namespace)
    tenant.start = lambda *flags: tenant.start_operator(kubeconfig, tmp_path, *flags)
    yield tenant
    tenant.close()


def submit(tenant):
    tenant.config_map("policy", authz_opa.POLICY)
    tenant.config_map("requests", authz_opa.REQUESTS)
    tenant.declare(engine="opa", version="1.9.0")


def declare(tenant):
    """Returns the name of its Deployment."""
    submit(tenant)
    tenant.until(lambda: "Waiting" in tenant.status.get("rollout", {}).get("message", ""))
    return tenant.status["rollout"]["candidate"]["deployment"]


def test_the_crd_and_the_published_schema_take_the_examples_and_the_stored_format(tenant):
    published = json.loads((EXAMPLES.parents[1] / "docs/schemas/authorization-service.json").read_text())
    assert published == crd.json_schema()
    stored = json.loads((GOLDEN / "service-v1.json").read_text())
    for data in [stored, *(yaml.safe_load(file.read_text()) for file in EXAMPLES.glob("*/service.yaml"))]:
        jsonschema.validate(data, published)
        params = {"dryRun": "All", "fieldValidation": "Strict"}
        reply = tenant.cluster.request("POST", tenant.path().removesuffix("/authz"), data, params=params)
        assert reply.require("create")["spec"] == data["spec"]
    assert store(tenant, stored)["status"] == stored["status"] | {"observedGeneration": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"engine": "cerbos"}, "cannot be changed"),
        ({"policy": {"secret": "both"}}, "give one of configMap, secret and bundle"),
        ({"policy": {"configMap": None, "bundle": {"url": "https://example.com/b.tar.gz"}}}, "digest: Required"),
        ({"rollout": {"watch": "soon"}}, "spec.rollout.watch"),
    ],
)
def test_the_api_server_refuses_a_spec_that_cannot_be_run(server, change, message):
    tenant = Tenant(server, "first")
    tenant.declare(engine="opa", version="1.9.0")
    with pytest.raises(Exception, match=message):
        tenant.change(**change)


def test_what_was_added_changed_or_removed_is_repaired_unless_it_is_paused(tenant):
    tenant.start()
    name = declare(tenant)
    proper = tenant.get("Deployment", name)["spec"]
    containers = [*proper["template"]["spec"]["containers"], {"name": "more", "image": "more"}]
    changes = [
        ("Deployment", name, {"spec": {"template": {"spec": {"containers": containers}}}}),
        ("Deployment", name, {"spec": {"paused": True}}),
        ("Service", "authz", {"spec": {"selector": {"seatrial.dev/pods": name}}}),
        ("Service", "authz", {"spec": {"type": "NodePort"}}),
        ("PodDisruptionBudget", name, {"metadata": {"labels": None}}),
    ]
    for count, (kind, target, change) in enumerate(changes, 1):
        before = tenant.get(kind, target)
        tenant.patch(kind, target, change, "mallory")
        tenant.until(lambda count=count: len(tenant.status.get("drift", [])) == count)
        after = tenant.get(kind, target)
        assert (after["spec"], after["metadata"]["labels"]) == (before["spec"], before["metadata"]["labels"])
    assert [drift["by"] for drift in tenant.status["drift"]][1:] == ["mallory"] * 4

    with tenant.at_once():
        tenant.delete("Deployment", name)
        tenant.change(replicas=1)
        tenant.reaches("Paused")
        assert tenant.get("Deployment", name) is None
    assert tenant.until(lambda: tenant.get("Deployment", name))["spec"] == proper


def test_an_object_of_someone_elses_is_never_overwritten(tenant):
    tenant.start()
    name = declare(tenant)
    with tenant.at_once():
        tenant.delete("PodDisruptionBudget", name)
        theirs = tenant.put("PodDisruptionBudget", name, spec={"minAvailable": 7})
    tenant.reaches("Blocked")
    assert tenant.verdict("Degraded") == ("True", "PodDisruptionBudgetNotOwned")
    assert tenant.get("PodDisruptionBudget", name) == theirs


def test_a_write_that_keeps_failing_shows_in_the_status_until_it_works(tenant):
    rule = {"apiGroups": ["policy"], "apiVersions": ["v1"], "resources": ["*"], "operations": ["CREATE"]}
    hook = {"name": "down.example.com", "rules": [rule], "sideEffects": "None", "admissionReviewVersions": ["v1"]}
    hook["clientConfig"] = {"url": f"https://127.0.0.1:{free_port()}"}
    hook["namespaceSelector"] = {"matchLabels": {"kubernetes.io/metadata.name": tenant.namespace}}
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
    tenant.cluster.apply(configuration := kind | {"metadata": {"name": "down"}, "webhooks": [hook]})
    tenant.start()
    submit(tenant)
    tenant.reaches("Blocked")
    assert "down.example.com" in tenant.condition("Degraded")["message"]
    tenant.cluster.request("DELETE", path_of(configuration))
    tenant.until(lambda: tenant.status["phase"] == "Starting")


def test_a_candidate_whose_copy_is_lost_does_not_hold_up_the_next_attempt(tenant):
    tenant.start()
    tenant.delete("Secret", name := declare(tenant))
    tenant.until(lambda: tenant.status["phase"] == "Failed")
    assert tenant.verdict("Degraded") == ("True", "RevisionLost")
    tenant.patch("authz", "authz", {"metadata": {"annotations": {"seatrial.dev/retry": "1"}}})
    tenant.until(lambda: tenant.status["phase"] == "Starting" and tenant.get("Secret", name))


def test_the_status_of_a_new_generation_knows_earlier_edits_of_a_source_whose_watch_lags(tmp_path):
    async def stall(call):
        if call.name == "configmaps" and "watch" in call.query:
            await asyncio.sleep(600)

    with server_with_a_shop() as server, contextlib.closing(Tenant(server, "shop")) as tenant:
        install(server, tmp_path, "-n", "shop")
        tenant.start_operator(Proxy(server, stall).kubeconfig, tmp_path)
        declare(tenant)
        before = tenant.status["rollout"]["declared"]
        with tenant.at_once():
            tenant.config_map("policy", authz_opa.WIDER)
        assert tenant.reaches("Starting")["rollout"]["declared"] != before


def test_a_deleted_service_gets_its_address_back_though_the_server_frees_it_late(tmp_path):
    refusals = []

    def refuse(call):
        return refusals.pop() if refusals and (call.method, call.name) == ("POST", "services") else None

    with server_with_a_shop() as server, contextlib.closing(Tenant(server, "shop")) as tenant:
        install(server, tmp_path, "-n", "shop")
        tenant.start_operator(Proxy(server, refuse).kubeconfig, tmp_path)
        declare(tenant)
        address = tenant.until(lambda: tenant.status.get("address"))
        refusals.append(status(422))
        tenant.delete("Service", "authz")
        assert tenant.until(lambda: tenant.get("Service", "authz"))["spec"]["clusterIP"] == address
        assert not refusals


def test_one_process_leads_and_the_next_takes_over_without_changing_anything(tenant):
    def versions():
        return {(kind, one["metadata"]["resourceVersion"]) for kind in OWNED for one in tenant.all(kind)}

    leader = tenant.start()
    declare(tenant)
    standby = tenant.start()
    standby.await_log("Standing by")
    assert (read_metrics(leader.port)["leader"], read_metrics(standby.port)["leader"]) == (1, 0)
    before = versions()
    leader.process.terminate()
    assert leader.process.wait(120) == 0
    standby.await_log("Leading")
    tenant.change(adopt=True)
    tenant.reaches("Starting")
    assert versions() == before

    standby.kill()
    tenant.start().await_log("Leading")


def test_with_no_namespace_it_serves_them_all(server, tmp_path):
    command = [*SEATRIAL, "operator", "run", "--kubeconfig", install(server, tmp_path)]
    tenants, operator = [Tenant(server, name) for name in ("east", "west")], Operator(command, tmp_path / "log")
    with contextlib.closing(tenants[0]):
        for tenant in tenants:
            tenant.operators.append(operator)
            declare(tenant)
    east, west = (tenant.status["rollout"]["candidate"] for tenant in tenants)
    assert [east[key] == west[key] for key in ("configuration", "policy", "requests")] == [True] * 3


def store(tenant, data):
    """With its status, as the operator left it."""
    created = tenant.cluster.apply(data | {"metadata": {"name": "authz", "namespace": tenant.namespace}})
    status = data["status"] | {"observedGeneration": created["metadata"]["generation"]}
    path = tenant.path(subresource="status")
    return tenant.cluster.request("PUT", path, created | {"status": status}).require("write the status")


def test_promote_shows_the_differences_and_sets_the_digest_unless_a_request_failed(tenant):
    promote = ("authz", "promote", "authz", f"--as={user_with_role(tenant.cluster, 'authz-promote')}")
    held = json.loads((GOLDEN / "service-v1.json").read_text())
    digest = store(tenant, held)["status"]["comparison"]["digest"]
    review = tenant.command(*promote, "--dry-run", "-o", "json")
    assert (review.json()["digest"], "access-widened" in review.stderr) == (digest, True)
    assert "promote" not in tenant.get()["spec"]

    tenant.patch("authz", "authz", {"status": {"comparison": {"digest": None}}}, subresource="status")
    assert tenant.command(*promote, "--yes").returncode == 1
    assert "promote" not in tenant.get()["spec"]

    tenant.patch("authz", "authz", {"status": {"comparison": {"digest": digest}}}, subresource="status")
    unasked = tenant.command(*promote, "-o", "json")
    assert (unasked.returncode, unasked.json()["promoted"], "add --yes" in unasked.stderr) == (1, False, True)
    assert "promote" not in tenant.get()["spec"]

    assert tenant.command(*promote, "--yes").returncode == 0
    assert tenant.get()["spec"]["promote"] == digest


def test_fleet_exits_1_when_clusters_diverge_or_one_cannot_be_read(tenant, tmp_path):
    def fleet():
        result = seatrial("authz", "fleet", "--kubeconfig", tmp_path / "fleet", "-n", tenant.namespace, "-o", "json")
        for finding in result.json()["findings"]:
            assert finding.get("unverified", False) == (finding["rule"] == "fleet-unverified")
        return result.returncode, [finding.get("aspect", finding["rule"]) for finding in result.json()["findings"]]

    stored = json.loads((GOLDEN / "service-v1.json").read_text())
    store(tenant, stored)
    with running_cluster() as second:
        install(second, tmp_path, "-n", tenant.namespace)
        merged = {"contexts": [], "clusters": [], "users": []}
        for name, cluster in (("east", tenant.cluster), ("west", second)):
            config = json.loads(cluster.kubeconfig.read_text())
            config["users"][0]["user"]["as"] = user_with_role(cluster, "authz-fleet")
            config["contexts"][0]["context"] = {"cluster": name, "user": name}
            merged = {key: [*entries, config[key][0] | {"name": name}] for key, entries in merged.items()}
        (tmp_path / "fleet").write_text(json.dumps(merged))

        assert fleet() == (1, ["presence"])
        store(Tenant(second, tenant.namespace), stored)
        assert fleet() == (0, [])
        other = copy.deepcopy(stored)
        other["status"]["serving"] |= {"version": "1.17.0", "decisions": "sha256:0"}
        store(Tenant(second, tenant.namespace), other)
        assert fleet() == (1, ["version", "decisions"])
        certificate = second.plane.certificate.read_bytes()
    (tmp_path / "gone.crt").write_bytes(certificate)
    merged["clusters"][1]["cluster"]["certificate-authority"] = str(tmp_path / "gone.crt")
    (tmp_path / "fleet").write_text(json.dumps(merged))
    assert fleet() == (1, ["fleet-unverified"])
    merged["contexts"][1]["context"] = merged["contexts"][0]["context"]
    (tmp_path / "fleet").write_text(json.dumps(merged))
    assert fleet() == (1, ["fleet-unverified"])
