"""One real API server holds operators that are installed in every way, each with a risk of its own."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from seatrial.kube.client import MERGE_PATCH
from seatrial.kube.resources import CRDS
from seatrial.kube.roles import RBAC, grants_for, role_and_binding
from seatrial.sandbox.control_plane import free_port
from tests.support.chart_folders import write_chart
from tests.support.command import in_process
from tests.support.crds import INTEGER, crd, manifest, obj, version
from tests.support.roles import user_with_role
from tests.support.servers import server_with_a_shop
from tests.support.tools import path_with, run_helm

SECRET = "correct-horse-battery"
SPEC = obj(size=INTEGER)
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
KEEP = {"helm.sh/resource-policy": "keep"}
FLUX = {"kustomize.toolkit.fluxcd.io/name": "infra", "kustomize.toolkit.fluxcd.io/namespace": "shop"}
ODD_NAME = "=1+1 | <b>it's"


def widgets(group, *versions, labels=None, **more):
    data = crd(*(versions or [version("v1", SPEC)]), group=group, **more)
    data["metadata"]["labels"] = labels or {}
    return data


def foreign(group, kind, api_version):
    schema = {"openAPIV3Schema": ANYTHING}
    return crd({"name": api_version, "served": True, "storage": True, "schema": schema}, kind=kind, group=group)


def controller(name, group, tag):
    pod = {"serviceAccountName": name, "containers": [{"name": "manager", "image": f"images.example/{name}:{tag}"}]}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    role, binding = role_and_binding({"name": name}, [], {"kind": "ServiceAccount", "name": name, "namespace": "shop"})
    role["rules"] = [{"apiGroups": [group], "resources": ["widgets/status"], "verbs": ["update"]}]
    return [manifest(spec, name=name, kind="Deployment", api_version="apps/v1"), role, binding]


def install_charts(server, folder):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"}, "stringData": {"key": SECRET}}
    charts = {
        "templated": {"templates/crd.yaml": widgets("templated.test"), "templates/secret.yaml": secret},
        "kept": {"templates/crd.yaml": widgets("kept.test", annotations=KEEP)},
        "folder": {"crds/crd.yaml": widgets("folder.test")},
    }
    for name, files in charts.items():
        workload = {f"templates/{n}.yaml": one for n, one in enumerate(controller(name, f"{name}.test", "2.0"))}
        chart = write_chart(folder / name, files | workload, name=name, appVersion="2.0")
        run_helm(server, "shop", "install", name, chart, f"--set=password={SECRET}")
    refused = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": f"{SECRET}!"}}
    chart = write_chart(folder / "kept", charts["kept"] | {"templates/bad.yaml": refused}, name="kept", version="9.0.0")
    with pytest.raises(AssertionError, match="UPGRADE FAILED"):
        run_helm(server, "shop", "upgrade", "kept", chart)


def install_manifests(server):
    old, new = version("v1beta1", SPEC, deprecated=True), version("v1", SPEC, storage=False)
    tracking = {
        "argocd.argoproj.io/tracking-id": "app:apiextensions.k8s.io/CustomResourceDefinition:/widgets.argo.test"
    }
    flux_helm = {"helm.toolkit.fluxcd.io/name": "chart", "helm.toolkit.fluxcd.io/namespace": "shop"}
    for data in (
        foreign("kustomize.toolkit.fluxcd.io", "Kustomization", "v1"),
        foreign("helm.toolkit.fluxcd.io", "HelmRelease", "v2"),
        foreign("argoproj.io", "Application", "v1alpha1"),
        foreign("operators.coreos.com", "ClusterServiceVersion", "v1alpha1"),
        widgets("plain.test", old, new),
        widgets("dead.test", version("v1beta1", SPEC), new),
        widgets("idle.test", version("v1beta1", SPEC), new),
        widgets("one.test", labels=FLUX | {"app.kubernetes.io/version": "1.10"}),
        widgets("two.test", labels=FLUX),
        widgets("argo.test", annotations=tracking),
        widgets("olm.test", labels={"operators.coreos.com/package.shop": ""}),
    ):
        server.install(data)
    server.apply(widgets("chart.test", labels=flux_helm), manager="helm-controller")
    failed = {"status": {"operationState": {"phase": "Failed", "message": SECRET}}}
    owned = {"version": "0.5.0", "customresourcedefinitions": {"owned": [{"name": "widgets.olm.test"}]}}
    for data in (
        *controller("plain", "plain.test", "v3.1.4"),
        *(manifest({}, name=f"w{n}", api_version="plain.test/v1beta1") for n in range(3)),
        manifest({}, api_version="dead.test/v1beta1"),
        manifest({}, api_version="templated.test/v1"),
        manifest({}, name="infra", kind="Kustomization", api_version="kustomize.toolkit.fluxcd.io/v1"),
        manifest({}, name="chart", kind="HelmRelease", api_version="helm.toolkit.fluxcd.io/v2"),
        manifest({}, name="app", kind="Application", api_version="argoproj.io/v1alpha1", **failed),
        manifest(owned, name="package.v0", kind="ClusterServiceVersion", api_version="operators.coreos.com/v1alpha1"),
    ):
        server.apply(data)
    webhook = {"conversionReviewVersions": ["v1"], "clientConfig": {"service": {"namespace": "shop", "name": "gone"}}}
    conversion = {"conversion": {"strategy": "Webhook", "webhook": webhook}}
    switched = {"versions": [old | {"storage": False}, new | {"storage": True}]}
    for group, spec in (("dead", conversion), ("idle", conversion), ("plain", switched)):
        path = CRDS.path(name=f"widgets.{group}.test")
        server.request("PATCH", path, {"spec": spec}, content_type=MERGE_PATCH).require("edit the CRD")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with server_with_a_shop() as running:
        install_charts(running, tmp_path_factory.mktemp("charts"))
        install_manifests(running)
        grants = [grant for grant in grants_for("inventory", ["*.*"]) if grant.group not in ("*", "")]
        role, binding = role_and_binding(
            {"name": "reader"}, grants, {"kind": "User", "apiGroup": RBAC, "name": "reader"}
        )
        groups = [f"{name}.test" for name in ("templated", "kept", "folder", "plain", "dead", "idle")]
        role["rules"] += [{"apiGroups": groups, "resources": ["*"], "verbs": ["list"]}]
        for data in (role, binding):
            running.apply(data)
        running.inventory_user = user_with_role(running, "inventory", "*.*")
        config = json.loads(running.kubeconfig.read_text())
        config["clusters"] += [{"name": "gone", "cluster": {"server": f"https://127.0.0.1:{free_port()}"}}]
        config["contexts"] += [
            {"name": ODD_NAME, "context": {"cluster": "test", "user": "admin"}},
            {"name": "gone", "context": {"cluster": "gone", "user": "admin"}},
        ]
        running.kubeconfig.write_text(json.dumps(config))
        yield running


def inventory(server, *flags, output="json"):
    result = in_process("inventory", "--kubeconfig", server.kubeconfig, "-o", output, *flags)
    assert SECRET not in result.stdout + result.stderr
    return result


def operators(report):
    """They are keyed by the first word of their API groups."""
    return {row["crds"][0]["name"].split(".")[1]: row for row in report["inventory"][0]["operators"]}


def risks(report):
    found = [one for one in report["findings"] if not one.get("unverified")]
    return [(one["severity"], one["rule"].removeprefix("inventory-"), one["operator"]) for one in found]


def test_its_role_is_enough_to_list_each_operator_with_its_risks_and_the_worst_comes_first(server):
    result = inventory(server, "--as", server.inventory_user)
    report = result.json()
    rows = operators(report)
    assert (result.returncode, report["format"], report["coverage"]["notChecked"]) == (1, 1, [])
    assert {key: (row["version"], row["installer"], row["owner"]) for key, row in rows.items()}.items() >= {
        "templated": ("2.0", "Helm", "release shop/templated"),
        "kept": ("2.0", "Helm", "release shop/kept"),
        "folder": ("2.0", "Helm", "release shop/folder"),
        "one": ("1.10", "Flux", "Kustomization shop/infra"),
        "two": (None, "Flux", "Kustomization shop/infra"),
        "chart": (None, "Flux", "HelmRelease shop/chart"),
        "argo": (None, "Argo CD", "Application shop/app"),
        "olm": ("0.5.0", "OLM", "package shop/package"),
        "plain": ("v3.1.4", "nobody known", None),
    }.items()
    assert rows["kept"]["chart"] == "kept-1.0.0"
    assert [rows[key]["crds"][0]["objects"] for key in ("plain", "templated", "kept", "dead")] == [3, 1, 0, 1]
    assert risks(report) == [
        ("error", "webhook-dead", "dead.test"),
        ("error", "release-failed", "argo.test"),
        ("error", "release-failed", "kept"),
        ("warning", "webhook-dead", "idle.test"),
        ("warning", "uninstall-deletes-crds", "templated"),
        ("warning", "storage-old-version", "plain.test"),
        ("warning", "crds-not-upgraded", "chart"),
        ("warning", "crds-not-upgraded", "folder"),
        ("warning", "deprecated-in-use", "plain.test"),
    ]
    assert len({one["id"] for one in report["findings"]}) == len(report["findings"])


def test_without_secrets_the_rest_is_still_reported(server):
    report = inventory(server, "--as", "reader").json()
    rows = operators(report)
    for name in ("templated", "kept", "folder"):
        assert (rows[name]["version"], rows[name]["owner"]) == ("2.0", f"release shop/{name}")
    assert [rows[key]["crds"][0]["objects"] for key in ("plain", "one")] == [3, None]
    assert {"Helm's records in secrets", "the objects of some CRDs"} < set(report["coverage"]["notChecked"])
    assert {("warning", "uninstall-deletes-crds", "templated"), ("warning", "crds-not-upgraded", "folder")} < set(
        risks(report)
    )
    assert not [one for one in risks(report) if one[2] in ("kept", "idle.test")]


def test_a_cluster_that_is_gone_is_unverified_and_names_stay_text(server):
    rows = list(csv.DictReader(io.StringIO(inventory(server, "--all-contexts", output="csv").stdout)))
    assert {row["cluster"] for row in rows} == {"test", f"'{ODD_NAME}", "gone"}
    assert [row["type"] for row in rows if row["cluster"] == "gone"] == ["unverified"]
    assert {row["version"] for row in rows if row["operator"] == "one.test"} == {"'1.10"}
    assert not [row for row in rows if "differ" in row["rule"]]
    page = inventory(server, "--context", ODD_NAME, "--fail-on", "never", output="markdown")
    assert page.returncode == 0
    assert r"| \=1+1 \| \<b\>it's | plain.test | v3.1.4 |" in page.stdout
    alone = inventory(server, "--context", "gone", output="table")
    assert (alone.returncode, alone.stdout.splitlines()[1]) == (2, "NOT FULLY CHECKED: 1 warning; 1 unverified")
    misspelt = inventory(server, "--context", "tset")
    assert (misspelt.returncode, misspelt.stdout) == (2, "")


def test_the_commands_work_as_printed(server, tmp_path):
    """It comes last, since it changes the cluster."""
    path = os.pathsep.join([str(Path(sys.executable).parent), path_with("helm", "kubectl")])
    chart = write_chart(tmp_path / "next", {"crds/crd.yaml": widgets("folder.test")})
    env = os.environ | {"PATH": path, "CHART": str(chart), "VERSION": "1.0.0", "KUBECACHEDIR": str(tmp_path)}
    before = inventory(server, "--context", ODD_NAME).json()
    for finding in before["findings"]:
        # Left alone, `migrate` waits a minute for late writes.
        command = finding["command"] + (" --settle 0s" if " migrate " in finding["command"] else "")
        result = subprocess.run(["bash", "-o", "pipefail", "-c", command], env=env, capture_output=True, text=True)
        assert result.returncode == 0, (command, result.stdout, result.stderr)
    after = inventory(server).json()
    assert set(risks(before)) - set(risks(after)) == {
        ("error", "release-failed", "kept"),
        ("warning", "storage-old-version", "plain.test"),
        ("warning", "crds-not-upgraded", "chart"),
    }
    # The annotation stops an upgrade from deleting the CRD. The risk rightly stays, since an uninstall ignores it.
    assert any("Uninstall ignores the live" in one["fix"] for one in after["findings"])
    run_helm(server, "shop", "uninstall", "templated", "kept", "--wait")
    rows = operators(inventory(server).json())
    assert ("templated" in rows, rows["kept"]["installer"]) == (False, "nobody known")
