"""Who must sign, and every reason for which `apply` refuses before it writes."""

import json
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from seatrial.kube.lease import LEASES
from tests.support.crds import INTEGER, STRING, obj, write
from tests.support.faults import Proxy
from tests.support.upgrades import NEW, OLD, REPLICATED, errors, rules, succeeded

pytestmark = pytest.mark.long


def refused(world, *flags, command="apply"):
    """The rules of its errors. It must exit 1, with nothing written."""
    proxy, direct = Proxy(world.server), world.kubeconfig
    world.kubeconfig = proxy.kubeconfig
    result = world.run(command, *flags)
    world.kubeconfig = direct
    assert result.returncode == 1, result.stdout + result.stderr
    assert [call for call in proxy.calls if call.method != "GET" and not call.is_question] == []
    assert command == "rollback" or not world.record.exists()
    return {rule for rule, *_ in errors(result)}


def test_plan_sends_nothing_but_reads(world):
    proxy = Proxy(world.server)
    world.install().describe().kubeconfig = proxy.kubeconfig
    succeeded(world.run("plan"))
    assert {call.method for call in proxy.calls} == {"GET"}


def test_each_owner_must_sign_and_an_unlisted_key_neither_counts_nor_blocks(world):
    world.install().describe(approvers=["change-board"])
    world.patch("w2", {"metadata": {"labels": {"team": "shop"}}}, OLD)
    planned = succeeded(world.run("plan")).json()
    assert (planned["coordinated"], planned["signers"]) == (True, ["change-board", "platform", "shop"])
    assert [share["objects"] for share in planned["owners"]] == [
        {world.name: ["shop/w1", "shop/w3"]},
        {world.name: ["shop/w2"]},
    ]

    world.approve("platform"), world.approve("change-board"), world.approve("stranger", is_allowed=False)
    Path(f"{world.plan_file}.junk.sig").write_text("not a signature")
    assert [one["signer"] for one in world.run("apply").json()["findings"]] == ["shop"]
    assert refused(world) == {"approval-missing"}

    world.approve("shop")
    assert refused(world, f"--revoked-keys={world.folder}/shop.key.pub") == {"approval-missing"}
    succeeded(world.run("apply"))


def test_a_signature_is_one_that_ssh_keygen_verifies_and_holds_for_those_bytes_alone(world):
    world.install().describe().planned()
    world.approve()
    (signature,) = world.folder.glob("*.sig")
    verify = [
        "ssh-keygen",
        "-Y",
        "verify",
        "-f",
        world.allowed,
        "-I",
        "platform",
        "-n",
        "plan-v1@seatrial.dev",
        "-s",
        signature,
    ]
    subprocess.run(verify, input=world.plan_file.read_bytes(), check=True, capture_output=True)
    world.plan_file.write_bytes(world.plan_file.read_bytes() + b"\n")
    assert refused(world) == {"approval-missing"}


def test_an_object_with_no_owner_is_an_error(world):
    world.install(sizes=[1]).describe(
        owners={"operator": "platform", "schema": "platform", "resources": {"label": "team"}}
    )
    assert errors(world.run("plan")) == {("object-unowned", "w1", None)}


def test_what_has_changed_since_the_plan_is_judged_again(world):
    world.install(world.crd({OLD: obj(size=INTEGER, note=STRING, extra=STRING)}))
    world.describe(world.crd({NEW: obj(replicas=INTEGER | {"maximum": 9}, note=STRING)})).planned()

    for change, undo, rule in (
        ({"spec": {"extra": "lost"}}, {"spec": {"extra": None}}, "object-loses-field"),
        ({"spec": {"size": 10}}, {"spec": {"size": 9}}, "object-invalid"),
        ({"metadata": {"labels": {"team": "billing"}}}, {"metadata": {"labels": None}}, "object-owner-changed"),
    ):
        world.patch("w1", change, OLD)
        assert refused(world) == {rule}
        world.patch("w1", undo, OLD)

    world.put("w4", {"size": 4})
    succeeded(world.run("apply"))
    assert [spec["replicas"] for _, spec in world.specs().values()] == [9, 2, 3, 4]


def test_another_crd_or_another_cluster_is_refused(world, cluster):
    world.install().describe().planned()
    world.has_roles = False
    assert errors(world.run("apply", f"--kubeconfig={cluster.kubeconfig}")) == {("cluster-differs", None, None)}
    world.install(world.crd({OLD: obj(size=INTEGER, note=STRING, added=STRING)}), sizes=[])
    assert refused(world) == {"cluster-differs"}


@pytest.mark.parametrize("days", [-2, 1])
def test_the_window_must_be_open(world, days):
    start = datetime.now(UTC) + timedelta(days=days)
    world.install(sizes=[]).describe(
        window={"start": start.isoformat(), "end": (start + timedelta(days=1)).isoformat()}
    )
    world.planned()
    assert refused(world) == {"outside-window"}


def test_two_runs_cannot_overlap(world):
    world.install().describe().planned()
    spec = {
        "holderIdentity": "elsewhere",
        "leaseDurationSeconds": 600,
        "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
    }
    metadata = {"name": "seatrial-upgrade", "namespace": "kube-system"}
    world.server.apply({"apiVersion": LEASES.api_version, "kind": "Lease", "metadata": metadata, "spec": spec})
    try:
        assert refused(world) == {"upgrade-in-progress"}
    finally:
        world.server.request("DELETE", LEASES.path("kube-system", "seatrial-upgrade"))


def test_a_manifest_with_a_secret_is_pinned_and_neither_planned_nor_recorded(world):
    def secret(value):
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": world.group, "namespace": "shop"},
            "stringData": {"key": value},
        }

    def live():
        return world.server.request("GET", f"/api/v1/namespaces/shop/secrets/{world.group}").body["data"]

    before = world.server.apply(secret("the old value"))["data"]
    world.install().describe(world.crd({NEW: REPLICATED}))
    write(world.folder / "new" / "secret.yaml", secret("the new value"))
    world.planned()

    write(world.folder / "new" / "secret.yaml", secret("another value"))
    assert refused(world) == {"pinned-file-changed"}
    write(world.folder / "new" / "secret.yaml", secret("the new value"))
    succeeded(world.run("apply"))
    after = live()
    succeeded(world.run("rollback"))

    assert after != before == live()
    kept = "".join(file.read_text() for file in (world.plan_file, *world.record.iterdir()))
    assert not [text for text in ("the old value", "the new value", before["key"], after["key"]) if text in kept]


def test_a_record_is_private_and_serves_one_attempt_at_one_plan(world):
    world.install().describe().upgraded()
    assert {file.stat().st_mode & 0o077 for file in (world.record, *world.record.iterdir())} == {0}
    journal = (world.record / "journal.jsonl").read_bytes()
    assert succeeded(world.run("apply")).json()["outcome"] == "applied"
    assert (world.record / "journal.jsonl").read_bytes() == journal

    succeeded(world.run("rollback"))
    succeeded(world.run("rollback"))
    assert rules(world.run("apply")) == {"upgrade-rolled-back"}
    succeeded(world.run("apply", f"--record={world.folder}/second"))

    world.plan_file.write_text(json.dumps(json.loads(world.plan_file.read_text()) | {"name": "other"}))
    assert "the record of another plan" in world.run("apply").stderr


def test_a_rollback_refuses_a_crd_that_it_does_not_know_and_a_damaged_record(world):
    world.install().describe().upgraded()
    snapshot = (world.record / "snapshot.jsonl").read_text()
    (world.record / "snapshot.jsonl").write_text(snapshot.replace("note 1", "note 9"))
    assert refused(world, command="rollback") == {"record-damaged"}
    (world.record / "snapshot.jsonl").write_text(snapshot)
    world.install(world.crd({NEW: obj(replicas=INTEGER, note=STRING, later=STRING)}), sizes=[])
    assert refused(world, command="rollback") == {"cluster-differs"}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"brigde": True}, "unknown key spec.brigde"),
        ({"to": "missing"}, "missing"),
        ({"to": "cluster:"}, "cannot be a release here"),
        ({"waves": {"sizes": ["0%"]}}, "write a number of objects"),
        ({"reconciled": {"Widget": "self.("}}, "spec.reconciled.Widget"),
        ({"rehearsal": {}}, "give either context"),
        ({"operator": {"workloads": ["Deployment/shop/none"]}}, "neither the cluster nor the release has"),
    ],
)
def test_a_mistake_in_the_upgrade_file_is_named(world, change, said):
    result = world.install(sizes=[]).describe(**change).run("plan")
    assert (result.returncode, result.stdout) == (2, "") and said in result.stderr
