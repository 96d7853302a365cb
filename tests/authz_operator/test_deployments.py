"""OPA as it is really deployed: behind users' own Services, with TLS, a key, a sidecar and a signed bundle."""

import base64
import ssl
import subprocess

import pytest

from tests.support import authz_opa, node_engines
from tests.support.certificates import issue
from tests.support.node_boot import PAUSE_IMAGE
from tests.support.roles import user_with_role

pytestmark = pytest.mark.long

AUDITORS = '\nallow if input.user.role == "auditor"\n'


def endpoints(shop, service):
    """The Deployments whose pods get the clients of a Service."""
    path = f"/apis/discovery.k8s.io/v1/namespaces/{shop.namespace}/endpointslices"
    slices = shop.cluster.request("GET", path, params={"labelSelector": f"kubernetes.io/service-name={service}"})
    found = [one for item in slices.body["items"] for one in item.get("endpoints") or [] if one["conditions"]["ready"]]
    return {one["targetRef"]["name"].rsplit("-", 2)[0] for one in found}


def test_own_services_reach_only_what_was_compared_and_a_rollback_stays(shop):
    ports = [{"port": 8181}]
    shop.put("Service", "mine", spec={"selector": {"app": "opa"}, "ports": ports})
    shop.put("Service", "eager", spec={"selector": {"team": "a"}, "ports": ports, "publishNotReadyAddresses": True})
    good = authz_opa.serve(shop, pod={"labels": {"app": "opa", "team": "a"}})["serving"]["deployment"]
    shop.cluster.add_namespace("shop")
    rollback = ("authz", "rollback", "authz", f"--as={user_with_role(shop.cluster, 'authz-rollback')}")
    refused = shop.command(*rollback, "--yes")
    assert (refused.returncode, "No earlier revision" in refused.stderr) == (1, True)

    expecting = {name: text.replace('"expect": false', '"expect": true') for name, text in authz_opa.REQUESTS.items()}
    with shop.at_once():
        shop.config_map("requests", expecting)
    assert shop.reaches("Held")["comparison"]["counts"] == {"expectation-unmet": 1}
    with shop.at_once():
        shop.config_map("requests", authz_opa.REQUESTS)
        shop.config_map("policy", {"authz.rego": authz_opa.WIDER["authz.rego"] + AUDITORS})
    held = shop.reaches("Held")
    (unreached,) = held["comparison"]["unreached"]
    assert (unreached["rule"], unreached["source"]) == ("policy-rule-unreached", "authz.rego:17")
    bad = held["rollout"]["candidate"]["deployment"]
    (candidate,) = (pod for pod in shop.engine_pods() if pod["metadata"]["name"].startswith(bad))
    assert candidate["metadata"]["labels"]["app"] == "opa"
    assert (endpoints(shop, "mine"), endpoints(shop, "eager")) == ({good}, {good})

    shop.change(promote=held["comparison"]["digest"])
    shop.operators[-1].await_log(": Promoted:")
    shop.operators[-1].kill()
    shop.forget_leader()
    shop.start()
    shop.reaches("Serving")
    shop.until(lambda: endpoints(shop, "mine") == endpoints(shop, "eager") == {bad})
    # So its pods become ready while no operator runs.
    assert "readinessGates" not in shop.get("Deployment", bad)["spec"]["template"]["spec"]

    result = shop.command(*rollback, "--yes", "-o", "json")
    assert (result.returncode, result.json()["rolledBack"]) == (0, True), shop.story()
    assert shop.get("Service", "authz")["spec"]["selector"] == {"seatrial.dev/pods": good}
    shop.until(lambda: endpoints(shop, "mine") == {good})
    # With these requests, it would pass the gate by itself.
    with shop.at_once():
        shop.config_map("requests", expecting)
    assert shop.reaches("Refused")["rollout"]["reason"] == "RolledBack"

    shop.change(replicas=0)
    shop.until(lambda: shop.verdict("Ready") == ("False", "NoReadyPods") and "NoReadyPods" in shop.events())
    assert "scaled to 0" in shop.condition("Ready")["message"]


def put_secret(shop, name, files):
    shop.put("Secret", name, data={key: base64.b64encode(content).decode() for key, content in files.items()})


def served_certificate(shop):
    address = shop.status["address"]

    async def fetch():
        try:
            return ssl.get_server_certificate((address, 8181), timeout=10).encode()
        except OSError:
            return None

    return shop.cluster.inside.run(fetch())


def signed_bundle(folder):
    (folder / "policy").mkdir()
    (folder / "policy/authz.rego").write_text(authz_opa.POLICY["authz.rego"])
    (folder / "policy/own.rego").write_text(
        "package system.authz\nallow if input.identity == opa.runtime().env.TOKEN\n"
    )
    command = [node_engines.opa("1.9.0"), "build", "--bundle", "policy", "--signing-alg=HS256", "--signing-key=signer"]
    subprocess.run(command, cwd=folder, check=True)
    return {"bundle.tar.gz": (folder / "bundle.tar.gz").read_bytes()}


def test_a_change_that_locks_clients_out_is_held_and_a_renewal_still_reaches_them(shop, tmp_path):
    authority, name = issue("ca"), f"authz.{shop.namespace}.svc"
    first, renewed = (issue("authz", name, by=authority, days=days).files(trusted=[authority]) for days in (1, 90))
    put_secret(shop, "tls", first)
    put_secret(shop, "policy", signed_bundle(tmp_path))
    for key in ("old", "new"):
        shop.secret(key, {"token": f"{key}-hunter2", "TOKEN": f"{key}-hunter2"})
    shop.config_map("signer", {"key": "signer"})
    shop.config_map("requests", authz_opa.REQUESTS)
    flags = ["--authentication=token", "--bundle", "--signing-alg=HS256", "--verification-key=/signer/key"]
    sidecar = {"name": "proxy", "image": PAUSE_IMAGE, "command": ["/busybox", "httpd", "-f", "-p", "9191"]}
    volume = {"name": "signer", "configMap": {"name": "signer"}, "mountPath": "/signer"}
    shop.start()
    shop.declare(
        engine="opa",
        version="1.9.0",
        image=authz_opa.image(shop),
        policy={"secret": "policy"},
        flags=flags,
        tls={"secret": "tls"},
        env={"secret": "old"},
        token={"secret": "old"},
        pod={"volumes": [volume], "sidecars": [sidecar]},
        service={"type": "NodePort", "ports": [{"name": "proxy", "port": 9191}]},
    )
    serving = shop.reaches("Serving")["serving"]["revision"]
    assert shop.get("Service", "authz")["spec"]["type"] == "NodePort"
    shop.until(lambda: shop.send("GET", shop.url(9191)))

    with shop.at_once():
        shop.change(env={"secret": "new"}, token={"secret": "new"}, pod={"sidecars": None})
        put_secret(shop, "tls", renewed)
    held = shop.reaches("Held")["comparison"]
    assert (held["reason"], bool(held["digest"])) == ("ClientsLockedOut", True)
    assert ["port 9191" in held["message"], "refuses a key" in held["message"]] == [True, True]
    assert "hunter2" not in shop.story()

    shop.until(lambda: served_certificate(shop) == renewed["tls.crt"], "the renewed certificate")
    assert (shop.status["phase"], shop.status["serving"]["revision"]) == ("Held", serving)

    with shop.at_once():
        shop.config_map("signer", {"key": "another"})
    assert "verify-bundle keeps exiting" in shop.reaches("Failed")["rollout"]["message"]
    assert "drift" not in shop.status
