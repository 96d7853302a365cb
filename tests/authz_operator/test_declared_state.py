"""What keeps a serving revision as it was compared: repair, immutable copies and closed write APIs."""

import hashlib
import io
import json
import subprocess
import tarfile

import pytest

from tests.support import authz_opa
from tests.support.web import Files
from tests.support.web import serving as web_server

pytestmark = pytest.mark.long


def test_drift_is_repaired_to_the_serving_revision_while_another_is_held(shop):
    serving = authz_opa.serve(shop)["serving"]["deployment"]
    with shop.at_once():
        shop.config_map("policy", authz_opa.WIDER)
    candidate = shop.reaches("Held")["rollout"]["candidate"]["deployment"]
    address = shop.url(8181)

    shop.patch("Service", "authz", {"spec": {"selector": {"seatrial.dev/pods": candidate}}}, "mallory")
    shop.until(lambda: shop.status.get("drift"))
    assert shop.status["drift"][0].items() >= {"object": "Service/authz", "by": "mallory"}.items()
    assert shop.get("Service", "authz")["spec"]["selector"] == {"seatrial.dev/pods": serving}

    for kind, name in [("Service", "authz"), ("Deployment", serving), ("PodDisruptionBudget", serving)]:
        shop.delete(kind, name)
    shop.until(lambda: len(shop.status["drift"]) == 4 and shop.verdict("Ready")[0] == "True")
    assert shop.url(8181) == address

    def has_only_serving_endpoints():
        slices = shop.cluster.request("GET", f"/apis/discovery.k8s.io/v1/namespaces/{shop.namespace}/endpointslices")
        pods = [one["targetRef"]["name"] for item in slices.body["items"] for one in item.get("endpoints") or []]
        return pods and all(pod.startswith(serving) for pod in pods)

    # Mallory's selector lives on in the endpoints, and then in the node's proxy, for a moment after it is repaired.
    shop.until(has_only_serving_endpoints)
    with authz_opa.clients(shop) as outcomes:
        shop.until(lambda: ("guest", False) in outcomes)
    # These are new pods, and the ConfigMap still holds the wider policy.
    with authz_opa.clients(shop) as outcomes:
        shop.until(lambda: outcomes.keys() >= authz_opa.RIGHT_ANSWERS)
    assert ("guest", True) not in outcomes
    shop.until(lambda: shop.metrics()["restore_seconds_count"])
    assert (shop.metrics()["drift_events_total"], shop.status["phase"]) == (4, "Held")

    # With the serving copy gone, the only policy in sight is the held one.
    shop.delete("Secret", serving)
    shop.until(lambda: shop.verdict("Degraded") == ("True", "RevisionLost"))
    assert shop.get("Service", "authz")["spec"]["selector"] == {"seatrial.dev/pods": serving}
    assert serving not in shop.names("Secret")
    shop.config_map("policy", authz_opa.POLICY)
    shop.until(lambda: shop.status["phase"] == "Serving")
    assert serving in shop.names("Secret")


def test_replicas_are_left_to_an_autoscaler_and_survive_a_rollout(shop):
    serving = authz_opa.serve(shop)["serving"]["deployment"]
    shop.patch("Deployment", serving, {"spec": {"replicas": 3}}, "autoscaler", "scale")
    shop.until(lambda: shop.status.get("readyReplicas") == 3)
    shop.change(version="0.70.0")
    assert shop.reaches("Serving").keys().isdisjoint(["drift"])
    assert shop.status["replicas"] == 3

    shop.cluster.kubectl("scale", "authz", "authz", "-n", shop.namespace, "--replicas=2")
    shop.until(lambda: shop.status["replicas"] == 2)
    assert shop.get("authz", None, "scale")["status"]["selector"] == shop.status["selector"]


def test_decisions_that_change_by_themselves_are_reported_and_cannot_be_promoted(shop):
    policy = {
        "authz.rego": 'package authz\nallow := {"allow": input.user.role == "admin", "n": rand.intn("n", 1000000000)}'
    }
    shop.start()
    authz_opa.declare(shop, policy=policy, rollout={"recheck": "1s"})
    # Not even a first revision serves against its requests' `expect`.
    assert shop.reaches("Held")["comparison"]["counts"] == {"expectation-unmet": 2}
    with shop.at_once():
        shop.config_map("requests", {"r.jsonl": '{"path": "authz/allow", "input": {"user": {"role": "admin"}}}'})
    shop.reaches("Serving")
    shop.until(lambda: "DecisionsDrifted" in shop.events())
    shop.change(version="1.17.0")
    assert shop.reaches("Held")["comparison"]["reason"] == "DecisionUnstable"
    assert shop.command("authz", "promote", "authz", "--yes").returncode == 1


def test_a_policy_cannot_be_written_through_opas_api(shop):
    authz_opa.serve(shop, policy=authz_opa.POLICY | {"own.rego": "package system.authz\nallow := true\n"})
    with authz_opa.clients(shop):
        for method, path in [("PUT", "policies/more"), ("DELETE", "policies/x"), ("PUT", "data/a"), ("PATCH", "data")]:
            assert shop.send(method, f"{shop.url(8181)}/v1/{path}", {})[0] == 401

    with shop.at_once():
        shop.config_map(
            "policy", authz_opa.POLICY | {"own.rego": 'package system.seatrial\nallow if input.method == "PUT"'}
        )
    shop.reaches("Serving")
    (pod,) = shop.until(lambda: len(pods := shop.engine_pods()) == 1 and pods)
    status, text = shop.send("PUT", f"http://{pod['status']['podIP']}:8181/v1/data/a", {})
    assert (status, "eval_conflict_error" in text) == (500, True)


def test_from_outside_the_cluster_it_runs_a_pinned_bundle_with_tls_and_follows_a_secret(shop, tmp_path):
    names = f"subjectAltName=DNS:authz.{shop.namespace}.svc"
    request = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=a -addext {names}"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    shop.secret("tls", {name: (tmp_path / name).read_text() for name in ("tls.crt", "tls.key")})
    shop.secret("env", {"ADMIN": "admin"})
    policy = authz_opa.POLICY["authz.rego"].replace('"admin"', "opa.runtime().env.ADMIN").encode()
    with tarfile.open(tmp_path / "bundle.tar.gz", "w:gz") as archive:
        entry = tarfile.TarInfo("/authz.rego")
        entry.size = len(policy)
        archive.addfile(entry, io.BytesIO(policy))
    digest = "sha256:" + hashlib.sha256((tmp_path / "bundle.tar.gz").read_bytes()).hexdigest()

    shop.install("--port-forward")
    shop.start(inside=False)
    with web_server(Files, folder=tmp_path) as server:
        bundle = {"url": f"{server.url}/bundle.tar.gz", "digest": "sha256:" + "0" * 64}
        shop.config_map("requests", authz_opa.REQUESTS)
        settings = {"tls": {"secret": "tls"}, "env": {"secret": "env"}, "image": authz_opa.image(shop)}
        shop.declare(engine="opa", version="1.9.0", policy={"bundle": bundle}, **settings)
        assert shop.reaches("Refused")["rollout"]["reason"] == "DigestMismatch"
        shop.change(policy={"bundle": {"digest": digest}})
        assert "allows 2" in shop.reaches("Serving")["comparison"]["message"]

        with shop.at_once():
            shop.secret("env", {"ADMIN": "nobody-hunter2"})
        # The request expects to be allowed, so the loss of access is not intended.
        assert shop.reaches("Held")["comparison"]["counts"] == {"access-narrowed": 1}
    assert "hunter2" not in shop.story() + json.dumps(shop.all("Event"))
