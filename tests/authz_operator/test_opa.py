"""Real OPA releases in real pods, with clients that never retry."""

import json

import pytest

from tests.support import authz_opa

pytestmark = pytest.mark.long

OLD_SYNTAX = {"authz.rego": 'package authz\ndefault allow = false\nallow { input.user.role == "admin" }\n'}


def test_an_upgrade_rolls_out_and_one_that_widens_access_serves_only_after_promotion(shop):
    authz_opa.serve(shop, "0.70.0", replicas=2)
    with authz_opa.clients(shop) as outcomes:
        shop.change(version="1.9.0")
        assert shop.reaches("Serving")["servingVersion"] == "1.9.0"
        assert shop.verdict("DecisionsMatch") == ("True", "Matched")
        shop.until_drained()
        assert authz_opa.version_that_answers(shop) == "1.9.0"
        phases = ["Checking", "Starting", "Comparing", "Matched", "Switching", "Watching", "Draining", "Serving"]
        assert shop.events()[-8:] == phases

        shop.change(version="1.17.0")
        held = shop.reaches("Held")
        assert (held["servingVersion"], held["comparison"]["counts"]) == ("1.9.0", {"access-widened": 1})
        assert (shop.verdict("Ready")[0], shop.verdict("DecisionsMatch")) == ("True", ("False", "DecisionsDiffer"))
        columns = shop.cluster.kubectl("get", "authz", "-n", shop.namespace, "--no-headers").split()
        assert columns[1:8] == ["opa", "1.17.0", "1.9.0", "True", "False", "Held", "DecisionsDiffer"]

        # Neither deleting the request that differs, nor the digest of another change, opens the gate.
        with shop.at_once():
            shop.config_map("requests", {"requests.jsonl": authz_opa.REQUESTS["requests.jsonl"].splitlines()[0]})
            shop.change(promote=held["comparison"]["digest"])
        assert shop.reaches("Held")["comparison"]["differences"][0]["source"] == "requests.jsonl (serving):4"
        review = shop.command("authz", "promote", "authz", "--dry-run")
        assert "v1.2.3" in review.stdout
        assert "s3cr3t" not in review.stdout + shop.story() + json.dumps(shop.all("Event"))
    assert set(outcomes) == authz_opa.RIGHT_ANSWERS

    with authz_opa.clients(shop) as outcomes, authz_opa.clients(shop, keep_alive=True) as of_open_connections:
        assert shop.command("authz", "promote", "authz", "--yes").returncode == 0
        assert shop.reaches("Serving")["servingVersion"] == "1.17.0"
        shop.until(lambda: ("prefixed", True) in outcomes and ("prefixed", True) in of_open_connections)
    assert set(outcomes) | set(of_open_connections) <= authz_opa.RIGHT_ANSWERS | {("prefixed", True)}
    assert shop.verdict("DecisionsMatch") == ("True", "Promoted")
    shop.until(lambda: shop.events()[-1] == "Serving")
    assert shop.events()[-7:] == ["Held", "Comparing", "Promoted", "Switching", "Watching", "Draining", "Serving"]
    assert shop.metrics()["held_changes_total"] == 2


def test_old_syntax_on_a_new_release_fails_without_harming_clients(shop):
    authz_opa.serve(shop, "0.70.0", OLD_SYNTAX)
    with authz_opa.clients(shop) as outcomes:
        shop.change(version="1.17.0")
        assert shop.reaches("Failed")["servingVersion"] == "0.70.0"
        assert "rego_parse_error" in shop.condition("Degraded")["message"]
        shop.until(lambda: len(shop.all("Deployment")) == 1)
        shop.change(flags=["--v0-compatible"])
        assert shop.reaches("Serving")["servingVersion"] == "1.17.0"
    assert set(outcomes) == authz_opa.RIGHT_ANSWERS
    metrics = shop.metrics()
    assert (metrics["failed_upgrades_total"], metrics["rollbacks_total"]) == (1, 1)


def deploy_by_hand(shop, *further_ports):
    """Returns its Service. Like most such pods, it does not meet the restricted level."""
    shop.cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": shop.namespace}})
    shop.config_map("by-hand", authz_opa.POLICY)
    container = {
        "name": "opa",
        "image": "local/opa:0.70.0",
        "args": [
            "run",
            "--server",
            "--skip-version-check",
            "--addr=:9000",
            "--diagnostic-addr=:9191",
            "/policy/authz.rego",
        ],
        "ports": [{"name": "api", "containerPort": 9000}],
        "volumeMounts": [{"name": "policy", "mountPath": "/policy"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "policy", "configMap": {"name": "by-hand"}}]}
    template = {"metadata": {"labels": {"app": "opa"}}, "spec": pod | {"terminationGracePeriodSeconds": 1}}
    shop.put("Deployment", "by-hand", spec={"selector": {"matchLabels": {"app": "opa"}}, "template": template})
    ports = [{"name": "http", "port": 80, "targetPort": "api"}, *further_ports]
    return shop.put("Service", "authz", spec={"selector": {"app": "opa"}, "ports": ports})


def test_an_adopted_service_is_given_back_if_the_candidate_fails_after_the_switch(shop):
    authz_opa.declare(shop, adopt=True, rollout={"watch": "1h", "drain": "1s"})
    service = deploy_by_hand(shop)
    shop.until(lambda: authz_opa.version_that_answers(shop, 80))
    shop.start()
    shop.reaches("Watching")
    shop.cluster.kill_container(shop.engine_pods()[0])
    shop.until(lambda: shop.status["phase"] == "Failed")
    returned = shop.get("Service", "authz")
    assert (returned["spec"], "ownerReferences" in returned["metadata"]) == (service["spec"], False)
    shop.until(lambda: authz_opa.version_that_answers(shop, 80) == "0.70.0")


def test_an_opa_that_was_deployed_by_hand_is_compared_and_then_adopted_under_load(shop):
    # It has the labels that the Service selects, and still gets no client before it has passed.
    authz_opa.declare(shop, policy=authz_opa.WIDER, pod={"labels": {"app": "opa"}})
    service = deploy_by_hand(shop, {"name": "health", "port": 9191})
    shop.start()
    with authz_opa.clients(shop, 80) as outcomes:
        shop.reaches("Blocked")
        assert shop.verdict("Ready") == ("False", "ServiceNotOwned")
        shop.change(adopt=True)
        assert shop.reaches("Held")["comparison"]["counts"] == {"access-widened": 1, "adoption-incomplete": 1}
        assert "Add {containerPort: 9191} to spec.pod.ports" in shop.condition("Progressing")["message"]
        assert shop.get("Service", "authz") == service

        with shop.at_once():
            shop.config_map("policy", authz_opa.POLICY)
            shop.change(flags=["--diagnostic-addr=:9191"], pod={"ports": [{"containerPort": 9191}]})
        shop.reaches("Serving")
        shop.until(lambda: {authz_opa.version_that_answers(shop, 80) for _ in range(5)} == {"1.9.0"})
        assert [port["targetPort"] for port in shop.get("Service", "authz")["spec"]["ports"]] == [8181, 9191]
        assert shop.send("GET", f"{shop.url(9191)}/health")[0] == 200
        assert "by-hand" in shop.names("Deployment")
        shop.until(lambda: "Adopted" in shop.events())
        shop.delete("Deployment", "by-hand")
        shop.until(lambda: len(shop.get("Pod")["items"]) == 1)
    assert set(outcomes) == authz_opa.RIGHT_ANSWERS
    assert shop.get("Service", "authz")["spec"]["clusterIP"] == service["spec"]["clusterIP"]
