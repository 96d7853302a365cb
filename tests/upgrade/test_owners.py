import threading

import pytest

from tests.support.deployments import DEPLOYMENTS, deployment
from tests.support.faults import Proxy
from tests.support.upgrades import NEW, OLD, REPLICATED, SIZED, errors, succeeded
from tests.support.waiting import eventually
from tests.upgrade.reverters import Reverter, flux_marks

pytestmark = pytest.mark.long

WOULD_REVERT = {("owner-would-revert", None, None)}


def test_apply_and_rollback_refuse_until_flux_is_suspended(world):
    world.install(sizes=[]).describe()
    reverter = Reverter(world.server, "Kustomization", world.group)
    with reverter.reverting(world.manifest("one", {"size": 1}, metadata=flux_marks("Kustomization", world.group))):
        eventually(world.etcd, "the object")
        changes = world.planned().json()["git"]
        command = f"flux suspend kustomization {world.group} --namespace shop"
        assert command in changes[0] and "(./apps)" in changes[1] and "seatrial convert rules.yaml" in changes[1]

        refused = world.run("apply")
        assert (refused.returncode, errors(refused)) == (1, WOULD_REVERT)
        assert refused.json()["findings"][0]["fix"].endswith(command)
        reverter.suspend()
        succeeded(world.run("apply"))

        reverter.resume()
        assert errors(world.run("rollback")) == WOULD_REVERT
        reverter.suspend()
        succeeded(world.run("rollback"))


def test_an_owner_in_another_cluster_must_be_vouched_for(world):
    world.install().describe(world.crd({NEW: REPLICATED}), deployment(world.group, "2"))
    world.server.apply(deployment(world.group, "1", **flux_marks("HelmRelease", "hub")))
    world.planned()
    assert errors(world.run("apply")) == WOULD_REVERT
    succeeded(world.run("apply", "--assume-suspended"))


def test_a_crd_that_is_put_back_during_the_run_is_noticed(world):
    old = world.crd({OLD: SIZED, NEW: SIZED}, storage=OLD)
    before = world.install(old).describe(world.crd({OLD: SIZED, NEW: SIZED}), steps=None).specs()
    world.planned()
    once = threading.Semaphore()

    def revert(call):
        if call.is_write and call.name == "w1" and once.acquire(blocking=False):
            world.server.apply(old, "installer")

    world.kubeconfig = Proxy(world.server, revert).kubeconfig
    result = world.run("apply")
    assert errors(result) == {("cluster-differs", None, None), ("upgrade-rolled-back", None, None)}
    assert world.specs() == before


def test_the_operator_step_can_wait_for_the_gitops_tool(world):
    world.install().describe(world.crd({NEW: REPLICATED}), deployment(world.group, "2"), operator={"by": "gitops"})
    world.server.apply(deployment(world.group, "1"))
    world.planned()

    def deliver():
        journal = world.record / "journal.jsonl"
        eventually(lambda: journal.exists() and '"step":"operator"' in journal.read_text(), "the operator's step")
        world.server.apply(deployment(world.group, "2"))

    tool = threading.Thread(target=deliver)
    tool.start()
    succeeded(world.run("apply"))
    tool.join()
    assert world.server.request("GET", DEPLOYMENTS.path("shop", world.group)).body["spec"]["replicas"] == 2
    assert "did not deliver the old release" in world.run("rollback", "--timeout=1s").stdout


@pytest.mark.parametrize(
    ("manager", "labels", "named"),
    [("argocd-controller", {}, "Argo CD"), ("catalog", {"olm.managed": "true"}, "Operator Lifecycle Manager")],
)
def test_an_owner_that_left_only_a_trace_is_unverified(world, manager, labels, named):
    definition = world.crd({OLD: SIZED})
    definition["metadata"]["labels"] = labels
    world.server.apply(definition, manager)
    world.install(sizes=[]).describe()
    (finding,) = [one for one in world.planned().json()["findings"] if one["rule"] == "owner-would-revert"]
    assert finding["unverified"] and named in finding["message"]
    assert errors(world.run("apply")) == WOULD_REVERT
