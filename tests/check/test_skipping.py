"""Whatever `check` skips to save time makes no difference to what it finds."""

import os
import random

import pytest

from seatrial.check import sieve
from seatrial.sandbox.session import Sandbox
from tests.check.random_upgrades import upgrade
from tests.check.running import about_objects, run_check
from tests.support.command import seatrial
from tests.support.crds import INTEGER, STRING, cel, manifest, obj, simple_crd, write

# SEATRIAL_SEEDS=100 tries more.
SEEDS = range(int(os.environ.get("SEATRIAL_SEEDS", 2)))


@pytest.fixture
def requests(monkeypatch):
    """Records each request to the sandbox."""
    sent, ask = [], Sandbox.ask

    async def recorded(self, method, path, *arguments, **keywords):
        sent.append(path)
        return await ask(self, method, path, *arguments, **keywords)

    monkeypatch.setattr(Sandbox, "ask", recorded)
    return sent


def as_dumped(chance, data):
    """As `kubectl get` would show it, with an owner that applies or updates it."""
    entry = {
        "manager": "gitops",
        "operation": chance.choice(["Apply", "Update"]),
        "apiVersion": data["apiVersion"][:-1] + chance.choice("112"),
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:spec": {f"f:{name}": {} for name in data["spec"] or {}}},
    }
    server = {"uid": "0", "resourceVersion": "1", "creationTimestamp": "2030-01-01T00:00:00Z", "managedFields": [entry]}
    return data | {"metadata": data["metadata"] | server}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_upgrades_give_the_findings_of_an_exhaustive_check(tmp_path, monkeypatch, requests, seed):
    monkeypatch.setattr(sieve, "BATCH", 4)
    chance = random.Random(seed)
    old, new, groups = zip(*(upgrade(chance, f"g{number}.example.com", 10) for number in range(40)), strict=True)
    objects = [as_dumped(chance, data) if chance.random() < 0.2 else data for group in groups for data in group]
    new = list(filter(None, new))

    quick = run_check(tmp_path, old, new, objects)
    assert any("batches" in path for path in requests)
    exhaustive = run_check(tmp_path, old, new, objects, is_exhaustive=True)

    assert {one["id"]: one for one in quick["findings"]} == {one["id"]: one for one in exhaustive["findings"]}
    assert len({rule for rule, _ in about_objects(quick)}) >= 6


def test_objects_that_pass_together_cost_no_request_each(tmp_path, requests):
    old = simple_crd(obj(size=INTEGER | {"minimum": 0}, note=STRING))
    new = simple_crd(obj(size=cel(INTEGER | {"minimum": 0}, "self != 500"), note=STRING))
    objects = [manifest({"size": number}, name=f"n{number}") for number in range(-1, 999)]

    report = run_check(tmp_path, [old], [new], objects)

    found = {(one["object"]["name"], one["rule"]) for one in report["findings"] if "object" in one}
    assert found == {("n500", "object-invalid"), ("n-1", "object-already-invalid")}
    assert report["coverage"]["judged"]["objects"] == 1000
    assert len([path for path in requests if "seatrial-empty" not in path]) < 50


def test_equal_objects_are_asked_about_once_and_reported_each(tmp_path, requests):
    objects = [manifest({"gone": "x"}, name=f"n{number}") for number in range(50)]

    report = run_check(tmp_path, [simple_crd(obj(gone=STRING))], [simple_crd(obj(size=INTEGER))], objects)

    assert len([one for one in report["findings"] if one["rule"] == "object-loses-field"]) == 50
    assert len([path for path in requests if "/widgets/n" in path]) < 10


def test_objects_that_differ_only_in_name_are_told_apart_by_a_rule_on_names(tmp_path):
    new = simple_crd(obj(size=INTEGER))
    schema = new["spec"]["versions"][0]["schema"]
    schema["openAPIV3Schema"] = cel(schema["openAPIV3Schema"], "self.metadata.name == 'only'")
    objects = [manifest({}, name=name) for name in ("only", "other")]

    report = run_check(tmp_path, [simple_crd(obj(size=INTEGER))], [new], objects)

    assert {one["object"]["name"] for one in report["findings"] if "object" in one} == {"other"}


def test_a_broken_file_ends_the_run_cleanly_while_a_batch_is_under_way(tmp_path):
    for side, most in (("old", 9), ("new", 5)):
        write(tmp_path / f"{side}.yaml", simple_crd(obj(size=INTEGER | {"maximum": most})))
    write(tmp_path / "apps" / "a.yaml", *(manifest({"size": 1}, name=f"n{n}") for n in range(sieve.BATCH + 20)))
    (tmp_path / "broken.yaml").write_text("kind: [")

    result = seatrial("check", "old.yaml", "new.yaml", "--resources=apps", "--resources=broken.yaml", cwd=tmp_path)

    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("seatrial: broken.yaml:2: not valid YAML") and result.stderr.count("\n") == 1
