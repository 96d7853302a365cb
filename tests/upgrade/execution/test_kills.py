"""`apply` and `rollback` are killed after every write that changes something, and run again."""

import re
import subprocess

import pytest

from seatrial.kube.helm_releases import decode_release
from seatrial.kube.resources import CRDS, Resource
from tests.support.command import SEATRIAL, in_process
from tests.support.crds import INTEGER, STRING, obj, write
from tests.support.dependants import SECRETS, Application, Child
from tests.support.deployments import DEPLOYMENTS, deployment
from tests.support.faults import Proxy, status
from tests.support.forked import Forked
from tests.support.hooks import Webhooks
from tests.support.upgrades import NEW, OLD, RENAME, REPLICATED, SIZED, STATUS, succeeded

pytestmark = pytest.mark.long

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
            self._process = Forked(*arguments)
            code, output = self._process.run()
            if code != -9:
                assert code == 0, output
                return
            self.kills += 1
        raise AssertionError("it makes no progress")

    def _versions(self):
        world = self._world
        objects = [world.server.request("GET", DEPLOYMENTS.path("shop", world.group)).body]
        for group in (world.group, f"next.{world.group}"):
            objects.append(crd := world.server.request("GET", CRDS.path(name=f"widgets.{group}")).body)
            for version in [one["name"] for one in crd.get("spec", {}).get("versions", []) if one["storage"]]:
                objects += world.server.request("GET", Resource(group, version, "widgets").path()).body.get("items", [])
        objects += dependants_of(world)
        return [data["metadata"].get("resourceVersion") for data in objects]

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


def dependants_of(world):
    """Returns the Secrets that hold this world's Helm records, or that its Widgets own."""
    secrets = world.server.request("GET", SECRETS).body["items"]
    secrets = [one for one in secrets if one["metadata"]["name"].startswith(("sh.helm.", "of-"))]
    return [one for one in secrets if world.group.partition(".")[0] in re.split(r"[.-]", one["metadata"]["name"])]


def through_a_bridge(world):
    status = STATUS | {"properties": {"total": {"type": "integer"}}}
    steps = [*RENAME, {"move": {"from": "status.count", "to": "status.total"}}]
    world.install(sizes=[1, 2]).describe(
        world.crd({NEW: REPLICATED}, status=status), deployment(world.group, "2"), steps=steps
    )
    world.server.apply(deployment(world.group, "1"))
    world.patch("w1", {"status": {"count": 1}}, OLD, "status", "operator")
    assert world.planned().json()["hops"][0]["order"] == "operator-stopped"


def from_an_even_older_version(world):
    """A rollback does not send objects back there, so this returns what does."""

    def leave_one_behind():
        world.install(world.crd({OLD: SIZED, NEW: SIZED}, storage=OLD), sizes=[1])
        world.install(world.crd({OLD: SIZED, NEW: SIZED}), sizes=[2])

    leave_one_behind()
    world.describe(world.crd({NEW: SIZED}), steps=None, bridge=False).planned()
    return leave_one_behind


def with_repairs(world):
    """No object changes its content, so most writes are those of the repair."""
    world.install(world.crd({OLD: SIZED, NEW: SIZED}), sizes=[])
    Application(world, "basket").deploy(OLD, {"size": 1}).deploy(OLD, {"size": 2})
    Child(world, "basket", OLD)
    # A rollback does not send field managers back to a version that is not stored.
    succeeded(in_process("migrate", world.name, "--settle=0s", f"--kubeconfig={world.kubeconfig}"))
    world.has_roles = False
    world.describe(world.crd({NEW: SIZED}), steps=None, bridge=False, dependants="repair").planned()


def by_way_of_another_release(world):
    both = obj(size=INTEGER, replicas=INTEGER, note=STRING)
    write(world.folder / "middle" / "crd.yaml", world.crd({OLD: both, NEW: both}))
    world.install(sizes=[1]).describe(via=["middle"], bridge=False).planned()


def into_another_group(world):
    world.install(sizes=[1, 2]).describe(world.crd({NEW: REPLICATED}, group=f"next.{world.group}"), bridge=False)
    world.write_rules({"from": f"{world.group}/{OLD}", "to": f"next.{world.group}/{NEW}", "steps": RENAME})
    world.planned()


def through_a_webhook(world):
    def convert(data, version):
        data["spec"]["size"] = (str if version == NEW else int)(data["spec"]["size"])

    conversion = Webhooks(world.server.site).conversion(convert)
    release = world.crd({OLD: SIZED, NEW: obj(size=STRING, note=STRING)}, conversion=conversion)
    world.install(sizes=[1, 2]).describe(release, steps=None).planned()


@pytest.mark.parametrize(
    ("prepare", "least_kills"),
    [
        (through_a_bridge, 12),
        (from_an_even_older_version, 2),
        (with_repairs, 5),
        (by_way_of_another_release, 6),
        (into_another_group, 2),
        (through_a_webhook, 4),
    ],
)
def test_the_end_state_is_that_of_a_run_that_was_never_killed(world, prepare, least_kills):
    def state():
        operator = world.server.request("GET", DEPLOYMENTS.path("shop", world.group)).body
        # A copy gets another uid each time.
        copies = {
            name: (data["spec"], data["metadata"]["annotations"])
            for name, data in world.etcd(f"next.{world.group}").items()
        }
        dependants = [
            (one["metadata"]["ownerReferences"], one["metadata"]["managedFields"])
            if "ownerReferences" in one["metadata"]
            else decode_release(one | {"kind": "Secret"})
            for one in dependants_of(world)
        ]
        return world.state(), operator.get("spec"), operator["metadata"].get("annotations"), copies, dependants

    start_over = prepare(world)
    before = state()
    succeeded(world.run("apply", f"--record={world.folder}/unkilled"))
    upgraded = state()
    succeeded(in_process("rollback", world.folder / "unkilled", "--settle=0s", f"--kubeconfig={world.kubeconfig}"))
    rolled_back = state()
    assert rolled_back != upgraded
    if start_over:
        start_over()
    else:
        assert rolled_back == before

    killer = Killer(world)
    killer.run_until_it_ends("apply")
    assert state() == upgraded
    assert (world.record / "journal.jsonl").read_text().count('"snapshot.jsonl"') == 1
    kills = killer.kills

    killer.run_until_it_ends("rollback")
    assert state() == rolled_back
    assert min(kills, killer.kills - kills) >= least_kills
    succeeded(in_process("report", world.record))


def test_a_rollback_knows_its_own_unanswered_write_where_the_new_crd_holds_both_shapes(world):
    both = obj(size=INTEGER, replicas=INTEGER, note=STRING)
    before = world.install(sizes=[1]).state()
    world.describe(world.crd({OLD: both, NEW: both}), bridge=False).upgraded()
    proxy = Proxy(world.server)
    arguments = world.arguments("rollback", f"--kubeconfig={proxy.kubeconfig}")
    with subprocess.Popen([*SEATRIAL, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        proxy.afterwards = lambda call: call.is_write and call.name == "w1" and process.kill()
    assert (process.returncode, world.specs()["w1"][1]) == (-9, {"size": 1, "note": "note 1"})

    succeeded(world.run("rollback"))
    assert world.state() == before
