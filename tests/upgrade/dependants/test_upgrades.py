"""Upgrades that stop serving a version which Helm releases and owner references still name."""

import json
import os
import threading

import pytest

from seatrial.kube.roles import RBAC, role_manifests
from tests.support.command import in_process
from tests.support.crds import INTEGER, STRING, obj, write
from tests.support.dependants import ENCODED, PASSWORD, Application, Child
from tests.support.deployments import deployment
from tests.support.faults import Proxy
from tests.support.roles import user_with_role
from tests.support.tools import tool
from tests.support.upgrades import NEW, OLD, SIZED, errors, succeeded
from tests.support.waiting import eventually

pytestmark = pytest.mark.long

QUICK = {"soak": "0s"}


def said(result, rule):
    return [(one.get("dependant"), one.get("belongsTo")) for one in result.json()["findings"] if one["rule"] == rule]


def steps(result):
    return [step["action"] for step in result.json()["hops"][0]["steps"]]


def with_both_served(world, **spec):
    """The new version is stored already, and the release only stops serving the old one."""
    world.install(world.crd({OLD: SIZED, NEW: SIZED}), sizes=[])
    return world.describe(world.crd({NEW: SIZED}), steps=None, bridge=False, waves=QUICK, **spec)


def allow_repairs(world):
    for command in ("apply", "rollback"):
        (user,) = [one.removeprefix("--as=") for one in world.arguments(command) if one.startswith("--as=")]
        subject = {"kind": "User", "apiGroup": RBAC, "name": user}
        for data in role_manifests("repair", [world.name], f"{user}-repairs", subject):
            world.server.apply(data)
    # Roles take effect in the order in which they were made.
    user_with_role(world.server, "repair", world.name)


@pytest.mark.parametrize("major", [3, 4])
def test_a_repair_goes_there_and_back_and_helm_works_at_both_ends(world, major):
    world.install(sizes=[]).describe(dependants="repair", waves=QUICK)
    idle = Application(world, "idle", major).deploy(OLD, {"size": 1})
    busy = Application(world, "busy", major, "billing").deploy(OLD, {"size": 2, "note": "a"}).deploy(OLD, {"size": 3})
    child, before = Child(world, "idle", OLD), idle.records()
    uids = {name: data["metadata"]["uid"] for name, data in world.etcd().items()}

    results = [planned := world.planned()]
    assert steps(planned) == ["install", "move", "dependants", "finish", "relabel"]
    plan = json.loads(world.plan_file.read_text())
    found = {(one.get("release") or one["object"]["name"], one["owner"]) for one in plan["dependants"]["found"]}
    assert found == {(idle.key, "storefront"), (busy.key, "billing"), (child.name, "storefront")}
    assert any("owner references" in text for text in plan["rehearsal"]["rollback"])
    (billing,) = [one for one in plan["notices"] if one["owner"] == "billing"]
    assert billing["unserved"] == [f"Widget {world.group}/{OLD}"]
    assert [(one["objects"], one["appliedBy"], one["fields"]) for one in billing["manifests"]] == [
        (["shop/busy"], f"the Helm release {busy.key}", ["spec.replicas", "spec.size"])
    ]

    allow_repairs(world)
    results.append(succeeded(world.run("apply")))
    assert child.state == (NEW, ["controller"])
    assert child.apply(NEW).ok
    busy.helm("rollback", busy.release, "1")
    assert world.specs()["busy"] == (NEW, {"replicas": 2, "note": "a"})
    busy.deploy(NEW, {"replicas": 4})
    assert world.specs()["busy"] == (NEW, {"replicas": 4})
    late = Application(world, "late", major).deploy(NEW, {"replicas": 5, "note": "b"})
    late_child = Child(world, "late", NEW)

    results.append(rolled_back := succeeded(world.run("rollback", "--output=text")))
    assert "seatrial convert --reverse rules.yaml PATH --write" in rolled_back.stdout
    assert "If billing has changed 1 manifest (Widget shop/busy)" in rolled_back.stdout
    assert idle.records() == before
    assert child.state == late_child.state == (OLD, ["controller"])
    busy.deploy(OLD, {"size": 6})
    late.deploy(OLD, {"size": 7})
    assert world.specs() == {"idle": (OLD, {"size": 1}), "busy": (OLD, {"size": 6}), "late": (OLD, {"size": 7})}
    assert uids.items() <= {name: data["metadata"]["uid"] for name, data in world.etcd().items()}.items()

    results.append(succeeded(in_process("report", world.record, "-o", "json")))
    texts = [file.read_text() for file in (world.plan_file, *world.record.glob("*")) if file.is_file()]
    everything = "".join([*texts, *(one.stdout + one.stderr for one in results)])
    assert PASSWORD not in everything
    assert ENCODED not in everything


def test_by_default_a_dependant_is_refused_whenever_it_comes(world):
    with_both_served(world).planned()
    app = Application(world, "basket").deploy(OLD, {"size": 1})
    child, before = Child(world, "basket", OLD), world.state()
    for command in ("apply", "plan"):
        refused = world.run(command)
        assert refused.returncode == 1
        assert said(refused, "dependant-helm-release") == [(app.key, "storefront")]
        assert said(refused, "dependant-owner-reference") == [(f"Secret shop/{child.name}", "storefront")]
    assert f"The Helm release {app.key} belongs to storefront" in world.run("apply", "--output=text").stdout
    assert (world.state(), world.record.exists()) == (before, False)

    app.deploy(NEW, {"size": 1})
    child.apply(NEW).require("move the reference")
    world.planned()
    proxy = Proxy(world.server)
    proxy.afterwards = lambda call: call.is_write and call.name == world.name and child.apply(OLD)
    late = world.run("apply", f"--kubeconfig={proxy.kubeconfig}")
    assert late.json()["outcome"] == "rolled-back"
    assert ("dependant-owner-reference", child.name, None) in errors(late)


def test_with_wait_it_writes_nothing_until_the_owner_has_moved(world):
    with_both_served(world, dependants="wait")
    app = Application(world, "basket").deploy(OLD, {"size": 1})
    planned, before = world.planned(), world.state()
    assert (steps(planned)[0], said(planned, "dependant-helm-release")) == (
        "dependants-first",
        [(app.key, "storefront")],
    )

    timed_out = world.run("apply", "--timeout=0s")
    assert (timed_out.returncode, said(timed_out, "dependant-helm-release")) == (1, [(app.key, "storefront")])
    assert (world.state(), world.record.exists()) == (before, False)

    proxy, once = Proxy(world.server), threading.Lock()
    # The owner acts only after the run has read the record.
    proxy.afterwards = lambda call: app.release in call.path and once.acquire(False) and app.deploy(NEW, {"size": 2})
    waited = succeeded(world.run("apply", f"--kubeconfig={proxy.kubeconfig}"))
    assert f"the Helm release {app.key} (storefront)" in waited.stderr
    assert "Seatrial" not in json.dumps(app.records())


def test_a_repair_is_refused_without_rights_for_a_damaged_record_and_while_helm_works(world):
    with_both_served(world, dependants="repair")
    app = Application(world, "basket", 3).deploy(OLD, {"size": 1})
    assert steps(world.planned())[:2] == ["tidy", "dependants-first"]
    (sound,), before = app.holders(), world.state()
    world.server.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "elsewhere"}})
    owner = {"apiVersion": f"{world.group}/{OLD}", "kind": "Widget", "name": "basket", "uid": "1"}
    metadata = {"name": world.group, "namespace": "elsewhere", "ownerReferences": [owner]}
    world.server.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
    (finding,) = [one for one in world.run("apply").json()["findings"] if one["severity"] == "error"]
    assert "may not patch serviceaccounts in elsewhere" in finding["message"]

    allow_repairs(world)
    app.set_status("pending-upgrade")
    assert errors(world.run("apply")) == {("helm-operation-under-way", None, None)}
    app.put(sound | {"data": {"release": ENCODED}})
    try:
        for command in ("apply", "plan"):
            assert errors(world.run(command)) == {("helm-record-damaged", sound["metadata"]["name"], None)}
        assert app.holders()[0]["data"] == {"release": ENCODED}
    finally:
        app.put(sound)
    assert (world.state(), world.record.exists()) == (before, False)

    # Helm begins once the run has found the release, and ends after the run has looked at it three times more.
    proxy, looks = Proxy(world.server), []

    def act_as_helm(call):
        if call.query.get("labelSelector") == f"owner=helm,name={app.release}":
            looks.append(call)
            if len(looks) in (1, 4):
                app.set_status("pending-upgrade" if len(looks) == 1 else "deployed")

    proxy.afterwards = act_as_helm
    succeeded(world.run("apply", f"--kubeconfig={proxy.kubeconfig}"))
    writes = [number for number, call in enumerate(proxy.calls) if call.is_write and app.release in call.path]
    assert len(writes) == 1
    assert sum(call in looks for call in proxy.calls[: writes[0]]) > 4
    repaired = app.records()

    app.set_status("pending-upgrade")
    held = world.run("rollback", "--timeout=0s")
    assert (held.json()["outcome"], errors(held)) == ("applied", {("helm-operation-under-way", None, None)})
    app.set_status("deployed")
    assert app.records() == repaired
    succeeded(world.run("rollback"))
    assert "Seatrial" not in json.dumps(app.records())


@pytest.mark.parametrize("major", [3, 4])
def test_the_operators_own_release_is_repaired_for_its_upgrade_and_restored_for_its_rollback(world, major, monkeypatch):
    monkeypatch.setenv("PATH", f"{tool('helm', major).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("KUBECACHEDIR", str(world.folder / "kube-cache"))
    own, world.has_roles = Application(world, "operator", major), False
    for tag, at in (("1", OLD), ("2", NEW)):
        workload = deployment(own.release, tag)
        workload["spec"]["replicas"] = 0
        write(world.folder / tag / "Chart.yaml", {"apiVersion": "v2", "name": own.release, "version": f"{tag}.0.0"})
        write(world.folder / tag / "crds" / "crd.yaml", world.crd({at: SIZED}))
        write(world.folder / tag / "templates" / "all.yaml", workload, world.manifest("own", {"size": int(tag)}, at))
    world.install(sizes=[])
    own.helm("install", own.release, world.folder / "1", "--skip-crds", "--set=kept=yes")
    uid, (before,) = world.etcd()["own"]["metadata"]["uid"], own.records()

    world.describe(to={"helm": "2"}, steps=None, waves=QUICK, dependants="repair").upgraded()
    assert (world.specs(), own.records()[-1]["config"]) == ({"own": (NEW, {"size": 2})}, {"kept": "yes"})
    succeeded(world.run("rollback"))
    assert (world.specs(), world.etcd()["own"]["metadata"]["uid"]) == ({"own": (OLD, {"size": 1})}, uid)
    assert own.records()[-1]["manifest"] == before["manifest"]
    own.helm("upgrade", own.release, world.folder / "1")


def test_the_command_frees_what_someone_else_has_stranded(world):
    def repair(*flags):
        user = user_with_role(world.server, "repair", world.name)
        return in_process("repair", world.name, f"--kubeconfig={world.kubeconfig}", f"--as={user}", "-ojson", *flags)

    world.install(world.crd({OLD: SIZED, NEW: SIZED}), sizes=[])
    app = Application(world, "basket").deploy(OLD, {"size": 1, "note": "a"})
    child, before = Child(world, "basket", OLD), app.records()
    assert (repair("--dry-run").json()["releases"], app.records()) == ([app.key], before)
    assert succeeded(repair()).json()["objects"][0]["name"] == child.name
    succeeded(repair("--from", NEW, "--to", OLD))
    assert (app.records(), child.state) == (before, (OLD, ["controller"]))

    world.install(world.crd({NEW: SIZED}), sizes=[])
    eventually(lambda: world.server.request("GET", f"/apis/{world.group}/{OLD}").status == 404, "the version to go")
    assert succeeded(repair()).json()["releases"] == [app.key]
    app.deploy(NEW, {"size": 2})
    assert (world.specs(), child.state) == ({"basket": (NEW, {"size": 2})}, (NEW, ["controller"]))
    assert succeeded(repair()).json()["releases"] == []


def test_a_plan_to_the_installed_crd_migrates_and_trims_and_gives_up_no_value(world):
    versions = {OLD: obj(size=INTEGER, note=STRING, legacy=STRING), NEW: SIZED}
    world.install(world.crd(versions, storage=OLD), sizes=[1]).put("lossy", {"legacy": "x"})
    world.install(installed := world.crd(versions), sizes=[]).describe(installed, steps=None, bridge=False, waves=QUICK)
    assert errors(world.run("plan")) == {("object-loses-field", "lossy", "spec.legacy")}

    world.delete("lossy", OLD)
    assert steps(world.planned()) == ["tidy", "relabel"]
    succeeded(world.run("apply"))
    assert world.specs() == {"w1": (NEW, {"size": 1, "note": "note 1"})}
    assert world.live_crd["status"]["storedVersions"] == [NEW]
