"""Upgrades of CRDs and objects, there and back, as etcd sees them."""

import json

import pytest

from seatrial.model.managed_fields import LAST_APPLIED
from tests.support.crds import INTEGER, STRING, array, obj, write
from tests.support.hooks import Webhooks
from tests.support.upgrades import NEW, OLD, RENAME, REPLICATED, SIZED, errors, rules, succeeded

pytestmark = pytest.mark.long


def test_a_rename_through_a_bridge_keeps_uids_status_finalizers_and_owners_and_can_be_undone(world):
    world.install().describe(dependants="repair")
    owner = world.etcd()["w1"]["metadata"]
    reference = {"apiVersion": f"{world.group}/{OLD}", "kind": "Widget", "name": "w1", "uid": owner["uid"]}
    world.patch("w2", {"metadata": {"finalizers": ["test/keep"], "ownerReferences": [reference]}}, OLD)
    world.patch("w2", {"status": {"count": 2}}, OLD, "status", "operator")
    before = world.state()

    world.planned()
    assert world.state() == before
    succeeded(world.run("apply"))

    after = world.state()
    assert world.specs() == {f"w{n}": (NEW, {"replicas": n, "note": f"note {n}"}) for n in (1, 2, 3)}
    for key in ("uid", "finalizers", "creationTimestamp"):
        assert after["w2"]["metadata"][key] == before["w2"]["metadata"][key]
    assert after["w2"]["metadata"]["ownerReferences"] == [reference | {"apiVersion": f"{world.group}/{NEW}"}]
    assert (after["w2"]["status"], after["w2"]["metadata"].get("annotations")) == ({"count": 2}, None)
    assert [one["name"] for one in after["crd"]["spec"]["versions"]] == after["crd"]["status"] == [NEW]
    assert [one["manager"] for one in after["crd"]["metadata"]["managedFields"]] == ["installer"]
    assert [one["manager"] for one in after["w2"]["metadata"]["managedFields"]] == ["gitops", "operator", "someone"]
    assert world.try_apply("w1", {"replicas": 9}, NEW, manager="rival").status == 409

    succeeded(world.run("rollback"))
    assert world.state() == before
    assert world.try_apply("w1", {"size": 9}, OLD).ok


def test_without_leave_to_bridge_there_is_no_plan(world):
    result = world.install().describe(bridge=False).run("plan")
    assert (result.returncode, errors(result)) == (1, {("bridge-needed", None, None)})
    assert not world.plan_file.exists()


def test_a_value_that_no_rule_converts_is_named_and_there_is_no_plan(world):
    result = world.install(sizes=[1]).describe(steps=None).run("plan")
    assert (result.returncode, errors(result)) == (1, {("object-loses-field", "w1", "spec.size")})


def test_an_old_default_is_a_loss_unless_it_is_proved_that_nobody_set_it(world):
    world.install(world.crd({OLD: obj(size=INTEGER, note=STRING, legacy=STRING | {"default": "off"})}), sizes=[1])
    for name in ("chosen", "unknown"):
        world.put(name, {"size": 2, "legacy": "off"})
    world.patch("unknown", {"metadata": {"managedFields": [{}]}}, OLD)
    lost = {("object-loses-field", name, "spec.legacy") for name in ("chosen", "unknown")}
    assert errors(world.describe().run("plan")) == lost

    for name in ("chosen", "unknown"):
        world.delete(name, OLD)
    assert world.upgraded().specs() == {"w1": (NEW, {"replicas": 1, "note": "note 1"})}


def test_a_field_that_changes_type_needs_the_webhook(world):
    world.install(sizes=[1])
    world.describe(
        world.crd({NEW: obj(size=STRING, note=STRING)}),
        steps=[{"set": {"path": "spec.size", "value": "string(self.spec.size)"}}],
    )
    assert errors(world.run("plan")) == {("webhook-needed", "w1", "spec.size")}


def test_a_new_storage_version_needs_neither_rules_nor_a_bridge(world):
    world.install().describe(world.crd({OLD: SIZED, NEW: SIZED}), steps=None, bridge=False)
    before = world.state()
    world.upgraded()
    assert {version for version, _ in world.specs().values()} == set(world.state()["crd"]["status"]) == {NEW}
    succeeded(world.run("rollback"))
    assert world.state() == before


def test_a_field_is_moved_under_the_old_crd_if_that_has_both(world):
    world.install(world.crd({OLD: obj(size=INTEGER, replicas=INTEGER, note=STRING)}))
    world.describe(world.crd({OLD: REPLICATED}), bridge=False)
    world.write_rules({"from": f"{world.group}/{OLD}", "to": f"{world.group}/{OLD}", "steps": RENAME})
    before = world.state()
    world.upgraded()
    assert world.specs()["w2"] == (OLD, {"replicas": 2, "note": "note 2"})
    succeeded(world.run("rollback"))
    assert world.state() == before


def test_a_rule_that_keeps_the_version_also_applies_to_objects_that_leave_it(world):
    both = obj(size=INTEGER, replicas=INTEGER, note=STRING)
    world.install(sizes=[1]).describe(world.crd({OLD: both, NEW: both}))
    world.write_rules({"from": f"{world.group}/{OLD}", "to": f"{world.group}/{OLD}", "steps": RENAME})
    assert world.upgraded().specs() == {"w1": (NEW, {"replicas": 1, "note": "note 1"})}


def test_objects_left_at_an_even_older_version_are_rewritten_first(world):
    world.install(world.crd({OLD: SIZED, NEW: SIZED}, storage=OLD), sizes=[1])
    world.install(world.crd({OLD: SIZED, NEW: SIZED}), sizes=[2])
    world.describe(world.crd({NEW: SIZED}), steps=None, bridge=False).upgraded()
    assert world.specs() == {f"w{n}": (NEW, {"size": n, "note": f"note {n}"}) for n in (1, 2)}
    assert world.try_apply("w1", {"size": 5}, NEW).ok


def test_there_is_no_plan_for_an_object_that_gets_stuck_though_an_old_stored_version_hides_that(world):
    world.install(world.crd({OLD: SIZED, NEW: SIZED}, storage=OLD), sizes=[1])
    world.install(world.crd({OLD: SIZED, NEW: SIZED}), sizes=[])
    growing = SIZED | {"x-kubernetes-validations": [{"rule": "self.size > oldSelf.size"}]}
    result = world.describe(world.crd({NEW: growing}), steps=None, bridge=False).run("plan")
    assert errors(result) == {("object-stuck", "w1", "spec"), ("object-apply-fails", "w1", "spec")}


def test_each_release_in_via_is_passed_through_and_back(world):
    world.install()
    both = obj(size=INTEGER, replicas=INTEGER, note=STRING)
    write(world.folder / "middle" / "crd.yaml", world.crd({OLD: both, NEW: both}))
    world.describe(via=["middle"], bridge=False)
    before = world.state()

    hops = world.planned().json()["hops"]
    succeeded(world.run("apply"))

    assert [hop["release"] for hop in hops] == ["middle", "new"]
    assert world.specs()["w3"] == (NEW, {"replicas": 3, "note": "note 3"})
    assert "bridge" not in "".join(json.loads(world.plan_file.read_text())["crds"])
    succeeded(world.run("rollback"))
    assert world.state() == before


def test_items_of_lists_status_defaults_and_the_last_applied_manifest_are_converted(world):
    def parts(colour):
        keyed = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
        return array(obj(["name"], name=STRING, **{colour: STRING}), **keyed)

    old = obj(parts=parts("colour"), legacy=STRING | {"default": "off"})
    world.install(world.crd({OLD: old}, status=obj(seen=INTEGER)), sizes=[])
    spec = {"parts": [{"name": "a", "colour": "red"}]}
    applied = json.dumps(world.manifest("one", spec), sort_keys=True, separators=(",", ":")) + "\n"
    world.put("one", spec, metadata={"annotations": {LAST_APPLIED: applied}})
    world.put("one", {"parts": [{"name": "b", "colour": "blue"}]}, manager="painter")
    world.patch("one", {"status": {"seen": 2}}, OLD, "status", "operator")
    steps = [
        {"move": {"from": "spec.parts[*].colour", "to": "spec.parts[*].color"}},
        {"move": {"from": "status.seen", "to": "status.count"}},
        {"drop": "spec.legacy"},
    ]
    new = obj(parts=parts("color"), mode=STRING | {"default": "auto"})
    before = world.describe(world.crd({NEW: new}, status=obj(count=INTEGER)), steps=steps).state()

    one = world.upgraded().etcd()["one"]

    assert one["spec"] == {"parts": [{"name": "a", "color": "red"}, {"name": "b", "color": "blue"}]}
    assert one["status"] == {"count": 2}
    assert json.loads(one["metadata"]["annotations"][LAST_APPLIED])["spec"] == {
        "parts": [{"name": "a", "color": "red"}]
    }
    assert world.try_apply("one", {"parts": [{"name": "b", "color": "green"}]}, NEW).status == 409
    succeeded(world.run("rollback"))
    assert world.state() == before


def test_an_exception_gives_up_one_value_and_the_rollback_brings_it_back(world):
    world.install(sizes=[1]).describe(world.crd({NEW: obj(replicas=INTEGER)}))
    exception = {
        "rule": "object-loses-field",
        "path": "spec.note",
        "owner": "shop",
        "reason": "unused",
        "expires": "2999-01-01",
    }
    write(
        world.folder / "seatrial.yaml", {"apiVersion": "seatrial.dev/v1", "kind": "Settings", "exceptions": [exception]}
    )
    before = world.state()
    world.planned()
    assert "spec.note" in world.approve().stdout

    world.put("later", {"size": 7, "note": "not signed for"})
    assert errors(world.run("apply")) == {("object-loses-field", "later", "spec.note")}
    world.delete("later", OLD)

    succeeded(world.run("apply"))
    assert world.specs() == {"w1": (NEW, {"replicas": 1})}
    succeeded(world.run("rollback"))
    assert world.state() == before


def test_edits_are_converted_back_status_is_no_edit_and_the_deleted_stay_deleted(world):
    world.install().describe(world.crd({NEW: REPLICATED}, status=obj(phase=STRING))).upgraded()
    world.put("w1", {"replicas": 10, "note": "note 1"}, NEW)
    world.patch("w2", {"status": {"phase": "new"}}, NEW, "status")
    world.delete("w3", NEW)
    world.put("w4", {"replicas": 4}, NEW)
    uids = {name: data["metadata"]["uid"] for name, data in world.etcd().items()}

    succeeded(world.run("rollback"))

    assert world.specs() == {
        "w1": (OLD, {"size": 10, "note": "note 1"}),
        "w2": (OLD, {"size": 2, "note": "note 2"}),
        "w4": (OLD, {"size": 4}),
    }
    assert {name: data["metadata"]["uid"] for name, data in world.etcd().items()} == uids
    assert world.try_apply("w4", {"size": 5}, OLD).ok


def test_edits_that_cannot_go_back_are_named_and_nothing_is_written(world):
    world.install(world.crd({OLD: obj(size=INTEGER | {"maximum": 5}, note=STRING)})).describe().upgraded()
    world.patch("w1", {"spec": {"mode": "only in v1", "note": "goes with it"}}, NEW)
    world.patch("w2", {"spec": {"replicas": 50}}, NEW)
    upgraded = world.state()

    refused = world.run("rollback")

    assert (refused.returncode, refused.json()["outcome"], world.state()) == (1, "applied", upgraded)
    assert errors(refused) == {("edit-blocks-rollback", "w1", "spec.mode"), ("edit-blocks-rollback", "w2", "spec.size")}
    discarded = succeeded(world.run("rollback", "--discard-edits"))
    named = [one for one in discarded.json()["findings"] if one["rule"] == "edit-discarded"]
    paths = {(one["object"]["name"], one["path"]) for one in named}
    assert paths == {("w1", "spec.mode"), ("w1", "spec.note"), ("w2", "spec.replicas")}
    assert str(world.record / "objects.jsonl") in named[0]["message"] and "only in v1" not in discarded.stdout
    assert world.specs() == {f"w{n}": (OLD, {"size": n, "note": f"note {n}"}) for n in (1, 2, 3)}
    kept = (world.record / "objects.jsonl").read_text().splitlines()
    assert any('"shelf":"discarded-1"' in line and "only in v1" in line for line in kept)


def test_a_changed_group_is_copied_and_the_originals_stay(world):
    world.install()
    owner = {
        "apiVersion": f"{world.group}/{OLD}",
        "kind": "Widget",
        "name": "w1",
        "uid": world.etcd()["w1"]["metadata"]["uid"],
    }
    world.patch("w2", {"metadata": {"ownerReferences": [owner]}}, OLD)
    other = f"next.{world.group}"
    world.describe(world.crd({NEW: REPLICATED}, group=other), bridge=False)
    world.write_rules({"from": f"{world.group}/{OLD}", "to": f"{other}/{NEW}", "steps": RENAME})
    before = world.state()

    copies = world.upgraded().etcd(other)

    assert world.state() == before
    assert world.specs(group=other) == {f"w{n}": (NEW, {"replicas": n, "note": f"note {n}"}) for n in (1, 2, 3)}
    assert copies["w2"]["metadata"]["ownerReferences"][0]["uid"] == copies["w1"]["metadata"]["uid"]

    world.put("w3", {"replicas": 30, "note": "note 3"}, api_version=f"{other}/{NEW}")
    succeeded(world.run("rollback"))
    assert (world.etcd(other), world.specs()["w3"]) == ({}, (OLD, {"size": 30, "note": "note 3"}))
    assert world.state()["w2"] == before["w2"]


class Converting:
    def __init__(self):
        self.is_down = False

    def __call__(self, data, version):
        assert not self.is_down
        spec = data["spec"]
        if version == NEW:
            spec["size"] = str(spec["size"])
        else:
            spec["size"] = int(spec["size"])


@pytest.fixture
def hooked(world):
    converting = Converting()
    conversion = Webhooks(world.server.site).conversion(converting)
    world.install().describe(
        world.crd({OLD: SIZED, NEW: obj(size=STRING, note=STRING, mode=STRING)}, conversion=conversion), steps=None
    )
    return converting, conversion["webhook"]["clientConfig"]["url"]


def test_a_webhook_changes_a_type_and_takes_edits_back(world, hooked):
    assert world.planned(f"--conversion-webhook={hooked[1]}").json()["rehearsal"]["objects"] == 3
    succeeded(world.run("apply"))
    assert world.specs()["w1"] == (NEW, {"size": "1", "note": "note 1"})

    world.patch("w1", {"spec": {"size": "11", "mode": "only in v1"}}, NEW)
    refused = world.run("rollback")
    assert (errors(refused), refused.json()["outcome"]) == ({("edit-blocks-rollback", "w1", "spec.mode")}, "applied")
    assert world.patch("w1", {"metadata": {"labels": {"still": "new"}}}, NEW)["spec"]["mode"] == "only in v1"

    world.patch("w1", {"spec": {"mode": None}}, NEW)
    succeeded(world.run("rollback"))
    assert world.specs() == {
        f"w{n}": (OLD, {"size": size, "note": f"note {n}"}) for n, size in ((1, 11), (2, 2), (3, 3))
    }


def test_objects_come_back_from_the_record_when_the_webhook_is_down(world, hooked, monkeypatch):
    monkeypatch.setattr("seatrial.upgrade.execution.webhook_steps._WAIT_FOR_WEBHOOK", 2)
    before = world.state()
    assert "rehearsal-unverified" in rules(world.planned())
    succeeded(world.run("apply"))
    hooked[0].is_down = True
    succeeded(world.run("rollback"))
    assert world.state() == before
