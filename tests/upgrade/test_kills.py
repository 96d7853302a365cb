"""`apply` and `rollback` are killed after every write that changes something, and run again."""

import os
import subprocess

from seatrial.kube.resources import CRDS, Resource
from tests.storage.widgets import in_process
from tests.support.command import SEATRIAL
from tests.support.faults import Proxy, status
from tests.upgrade.deployments import DEPLOYMENTS, deployment
from tests.upgrade.world import NEW, OLD, RENAME, REPLICATED, STATUS, succeeded

_MOST_RUNS = 100


class Killer:
    """Alternately before and after the run has heard that its write succeeded."""

    def __init__(self, world):
        self._world, self.kills = world, 0
        self._proxy = Proxy(world.server, self._before)
        self._proxy.afterwards = self._after

    def run_until_it_ends(self, command):
        world = self._world
        arguments = world.arguments(command, f"--kubeconfig={self._proxy.kubeconfig}", "--concurrency=1")
        for _ in range(_MOST_RUNS):
            self._seen, self._is_due = self._versions(), False
            self._process = subprocess.Popen(
                [*SEATRIAL, *arguments], env=os.environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            output = self._process.communicate(timeout=240)[0].decode()
            if self._process.returncode != -9:
                assert self._process.returncode == 0, output
                return
            self.kills += 1
        raise AssertionError("it makes no progress")

    def _versions(self):
        world = self._world
        paths = CRDS.path(name=world.name), DEPLOYMENTS.path("shop", world.group)
        objects = [world.server.request("GET", path).body for path in paths]
        resource = Resource(world.group, objects[0]["spec"]["versions"][-1]["name"], "widgets")
        objects += world.server.request("GET", resource.path()).body.get("items", [])
        return [data["metadata"]["resourceVersion"] for data in objects]

    def _before(self, _):
        if not self._is_due:
            return None
        self._process.kill()
        return status(503)

    def _after(self, call):
        if call.is_write and "/leases" not in call.path and self._versions() != self._seen:
            self._is_due = True
            if self.kills % 2:
                self._process.kill()


def test_the_end_state_is_that_of_a_run_that_was_never_killed(world):
    def operator():
        live = world.server.request("GET", DEPLOYMENTS.path("shop", world.group)).body
        return live["spec"], live["metadata"].get("annotations")

    status = STATUS | {"properties": {"total": {"type": "integer"}}}
    steps = [*RENAME, {"move": {"from": "status.count", "to": "status.total"}}]
    world.install(sizes=[1, 2]).describe(
        world.crd({NEW: REPLICATED}, status=status), deployment(world.group, "2"), steps=steps
    )
    world.server.apply(deployment(world.group, "1"))
    world.patch("w1", {"status": {"count": 1}}, OLD, "status", "operator")
    before = world.state(), operator()
    assert world.planned().json()["hops"][0]["order"] == "operator-stopped"
    succeeded(world.run("apply", f"--record={world.folder}/unkilled"))
    upgraded = world.state(), operator()
    succeeded(in_process("rollback", world.folder / "unkilled", "--settle=0s", f"--kubeconfig={world.kubeconfig}"))
    assert (world.state(), operator()) == before != upgraded

    killer = Killer(world)
    killer.run_until_it_ends("apply")
    assert (world.state(), operator()) == upgraded
    assert (world.record / "journal.jsonl").read_text().count('"snapshot.jsonl"') == 1
    kills = killer.kills

    killer.run_until_it_ends("rollback")
    assert (world.state(), operator()) == before
    assert min(kills, killer.kills - kills) >= 12
    succeeded(in_process("report", world.record))
