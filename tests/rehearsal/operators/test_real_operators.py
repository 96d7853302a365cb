"""Operators that others wrote, each at two versions with its own chart.

SEATRIAL_OPERATORS names a folder with one subfolder for each operator:

    old/, new/      the two charts
    values.yaml     the values for both
    objects/        the objects to check
    images/*.tar    the images of both, as `crane pull` writes them
    expected.json   the `release` as NAMESPACE/NAME, the `verdict`, the number of objects `reconciled`, and the rule,
                    kind and name of each of the `findings` about an object
    node/           if it is also to run on a real node: `values.yaml`, further keys of the Upgrade file in
                    `spec.json`, and the workloads' own `images/*.tar`
"""

import json
import os
import tarfile
import time
from pathlib import Path

import pytest

from seatrial.model.rules.operators import RESTARTS_WORKLOAD
from seatrial.rehearsal.operators.pod_templates import template_changes
from tests.support.command import in_process
from tests.support.crds import write
from tests.support.node import running_node
from tests.support.tools import run_helm
from tests.support.upgrades import make_key, succeeded
from tests.support.waiting import eventually

POLL_SECONDS = 1
FOLDER = os.environ.get("SEATRIAL_OPERATORS")
pytestmark = [pytest.mark.long, pytest.mark.skipif(not FOLDER, reason="SEATRIAL_OPERATORS names no real operators")]


def operators(having):
    found = sorted(Path(FOLDER).glob(f"*/{having}")) if FOLDER else []
    return pytest.mark.parametrize("folder", [path.parent for path in found], ids=[path.parent.name for path in found])


def mirrored(folder, registry, scratch):
    """Pushes the operator's images, and returns the flag for settings that find them there."""
    mirrors = {}
    for archive in sorted((folder / "images").glob("*.tar")):
        with tarfile.open(archive) as opened:
            host, _, name = json.load(opened.extractfile("manifest.json"))[0]["RepoTags"][0].partition("/")
        registry.crane("push", archive, f"{registry.address}/{name}")
        mirrors[host] = registry.address
    settings = {"apiVersion": "seatrial.dev/v1", "kind": "Settings", "mirrors": mirrors}
    return f"--settings={write(scratch / 'settings.yaml', settings)}"


@operators("expected.json")
def test_a_real_operator_goes_through_the_check_unchanged(folder, registry, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    charts = [f"helm:{folder / side}" for side in ("old", "new")]
    flags = [f"--values={folder / 'values.yaml'}", f"--release={expected['release']}", "-r", folder / "objects"]

    result = in_process("check", *charts, *flags, mirrored(folder, registry, tmp_path), "--run-operator", "-o", "json")

    report = result.json()
    found = [
        [one["rule"], one["object"]["kind"], one["object"]["name"]] for one in report["findings"] if "object" in one
    ]
    assert {*map(tuple, found)} == {*map(tuple, expected["findings"])}, result.stdout
    assert (report["verdict"], report["operator"]["reconciled"]) == (expected["verdict"], expected["reconciled"])
    assert report["operator"]["rollsBack"]


def settled_stateful_sets(node, namespace):
    """Returns, by name, the pod template and the pods of each StatefulSet, once all of them are rolled out."""

    def read():
        time.sleep(POLL_SECONDS)
        sets = node.request("GET", f"/apis/apps/v1/namespaces/{namespace}/statefulsets").body["items"]
        pods = node.request("GET", f"/api/v1/namespaces/{namespace}/pods").body["items"]
        found = {}
        for one in sets:
            status, metadata = one["status"], one["metadata"]
            counts = {status.get(key) for key in ("readyReplicas", "updatedReplicas")}
            if status.get("observedGeneration") != metadata["generation"] or counts != {one["spec"]["replicas"]}:
                return None
            own = [pod["metadata"] for pod in pods if metadata["uid"] in str(pod["metadata"].get("ownerReferences"))]
            found[metadata["name"]] = one["spec"]["template"], {pod["uid"] for pod in own}
        return found

    return eventually(read, "the StatefulSets to be rolled out", timeout=600)


@operators("node")
def test_on_a_real_node_the_workloads_that_the_plan_names_restart(folder, registry, tmp_path):
    namespace, name = json.loads((folder / "expected.json").read_text())["release"].split("/")
    owners = {"operator": "platform", "schema": "platform", "resources": {"default": "platform"}}
    spec = {"from": "cluster:", "to": f"helm:{folder / 'new'}", "owners": owners, "operator": {"timeout": "10m"}}
    spec |= json.loads((folder / "node" / "spec.json").read_text())
    upgrade = {"apiVersion": "seatrial.dev/v1", "kind": "Upgrade", "metadata": {"name": name}, "spec": spec}
    plan, record, key = tmp_path / "plan.json", tmp_path / "record", make_key(tmp_path / "key")
    (tmp_path / "signers").write_text(f"platform {(tmp_path / 'key.pub').read_text()}")
    settings = mirrored(folder, registry, tmp_path)
    with running_node() as node:
        for archive in (*folder.glob("images/*.tar"), *folder.glob("node/images/*.tar")):
            node.load_archive(archive.read_bytes())
        node.add_namespace(namespace)
        run_helm(node, namespace, "install", name, folder / "old", f"--values={folder / 'node' / 'values.yaml'}")
        before = settled_stateful_sets(node, namespace)
        cluster = f"--kubeconfig={node.kubeconfig}"

        succeeded(in_process("plan", write(tmp_path / "upgrade.yaml", upgrade), f"--out={plan}", settings, cluster))
        succeeded(in_process("approve", plan, "--key", key))
        signers = f"--allowed-signers={tmp_path / 'signers'}"
        succeeded(in_process("apply", plan, signers, f"--record={record}", "--settle=0s", cluster))
        upgraded = settled_stateful_sets(node, namespace)
        succeeded(in_process("rollback", record, "--settle=0s", cluster))
        restored = settled_stateful_sets(node, namespace)

    planned = json.loads(plan.read_text())
    assert planned["rehearsal"]["ranOperator"]
    foreseen = {
        one["object"]["name"]: one["fields"] for one in planned["findings"] if one["rule"] == RESTARTS_WORKLOAD.name
    }
    happened = {
        name: list(map(str, template_changes(*(json.dumps(state[name][0]).encode() for state in (before, upgraded)))))
        for name, (_, pods) in before.items()
        if pods.isdisjoint(upgraded[name][1])
    }
    assert foreseen and foreseen == happened
    assert {name: template for name, (template, _) in restored.items()} == {
        name: template for name, (template, _) in before.items()
    }
