"""`check cluster: CHART` starts from the live release, and agrees with what Helm then does to that cluster."""

import json
import os
import shlex
import subprocess

import pytest

from seatrial import api
from seatrial.kube.client import MERGE_PATCH
from tests.support.chart_folders import config_map, write_chart
from tests.support.command import seatrial
from tests.support.deployments import DEPLOYMENTS, deployment
from tests.support.tools import tool

PASSWORD = "made-up-password-222"
SERVICE = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": {"ports": [{"port": 80}]}}


def chart(folder, name, version, label, *more):
    web = deployment("web", version, namespace=name)
    web["spec"]["selector"]["matchLabels"]["tier"] = label
    templates = [web, SERVICE, config_map("login", password='{{ required "Set it" .Values.password }}'), *more]
    files = {f"templates/{number}.yaml": one for number, one in enumerate(templates)}
    return write_chart(folder / version, files, name=name, version=version)


@pytest.mark.parametrize("major", [3, 4])
def test_the_live_values_owners_and_lookups_count_and_the_next_steps_work(cluster, tmp_path, major):
    name = f"live-release-{major}"
    programs = [str(tool("helm", major).parent), str(tool("kubectl").parent), os.environ["PATH"]]
    (tmp_path / "tmp").mkdir()
    env = {"PATH": os.pathsep.join(programs), "KUBECONFIG": str(cluster.kubeconfig), "TMPDIR": str(tmp_path / "tmp")}
    env["KUBECACHEDIR"] = str(tmp_path / "cache")

    def run(*command):
        return subprocess.run(list(map(str, command)), env=os.environ | env, capture_output=True, text=True)

    if_switched = f'{{{{ if lookup "v1" "ConfigMap" "{name}" "switch" }}}}\n{config_map("taken", a="b")}{{{{ end }}}}'
    old, new = chart(tmp_path, name, "1.0.0", "a"), chart(tmp_path, name, "2.0.0", "b", if_switched)
    installed = run("helm", "install", "web", old, "-n", name, "--create-namespace", f"--set=password={PASSWORD}")
    assert installed.returncode == 0, installed.stderr
    for one in ("switch", "taken"):
        cluster.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": one, "namespace": name}})

    def state():
        items = json.loads(run("kubectl", "get", "secrets,configmaps,deployments", "-n", name, "-o", "json").stdout)
        return [one["metadata"]["resourceVersion"] for one in items["items"]]

    before = state()
    result = seatrial("check", "cluster:", new, "-o", "json", env=env)
    report = result.json()
    assert all("object" in one for one in report["findings"]), result.stdout
    found = {(one["object"]["name"], one.get("path")): one for one in report["findings"]}

    assert (result.returncode, report["title"]) == (1, f"{name} 1.0.0 → 2.0.0")
    assert found.keys() == {("taken", None), ("web", "spec.selector")}
    assert [one["name"] for one in report["releases"]] == [f"{name}/web"]
    assert PASSWORD not in result.stdout + result.stderr
    assert state() == before and not list((tmp_path / "tmp").iterdir())
    upgrade = ["helm", "upgrade", "web", new, "-n", name]
    flags = found["taken", None]["fix"].removeprefix("Upgrade with ").partition(",")[0].split()
    assert run(*upgrade).returncode and run(*upgrade, *flags).returncode
    assert run(*shlex.split(found["web", "spec.selector"]["fix"].partition(": ")[2])).returncode == 0
    assert run(*upgrade, *flags).returncode == 0


def test_from_python_a_field_that_kubectl_scaled_conflicts_under_helm_4(cluster, tmp_path, monkeypatch):
    name = "live-release-scaled"
    monkeypatch.setenv("PATH", f"{tool('helm', 4).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
    old, new = (chart(tmp_path, name, version, "a") for version in ("1.0.0", "2.0.0"))
    install = ["helm", "install", "web", old, "-n", name, f"--kubeconfig={cluster.kubeconfig}", "--set=password=a"]
    subprocess.run(install, check=True, capture_output=True)
    patch, params = {"spec": {"replicas": 5}}, {"fieldManager": "kubectl"}
    cluster.request("PATCH", DEPLOYMENTS.path(name, "web"), patch, params=params, content_type=MERGE_PATCH).require(
        "scale"
    )

    report = api.check("cluster:", new, release=f"{name}/web", kubeconfig=cluster.kubeconfig)

    (finding,) = [one for one in report.findings if one.severity == "error"]
    assert (finding.rule, finding.path) == ("release-upgrade-fails", "spec.replicas")
    assert "kubectl" in finding.message and "--force-conflicts" in finding.fix
    assert [(one["from"], one["to"], one["upgrades"]) for one in report.releases] == [("1.0.0", "2.0.0", False)]


KEEPS_ITS_SECRETS = """
{{- $login := (lookup "v1" "Secret" .Release.Namespace "login").data | default dict }}
{{- $password := $login.password | default (randAlpha 20 | b64enc) }}
{{- $found := (lookup "v1" "Secret" .Release.Namespace "authority").data }}
{{- $authority := genCAWithKey "web" 1 (genPrivateKey "ecdsa") }}
{{- if $found }}{{ $authority = buildCustomCert (index $found "ca.crt") (index $found "ca.key") }}{{ end }}
{{- $_ := genSignedCertWithKey "web" nil nil 1 $authority (genPrivateKey "ecdsa") }}
apiVersion: v1
kind: Secret
metadata: {name: login, annotations: {checksum: {{ sha256sum $password | quote }} }}
immutable: true
data: {password: {{ $password }}, address: {{ printf "db://%s@db" .Values.password | b64enc }} }
---
apiVersion: v1
kind: Secret
metadata: {name: authority}
data: {ca.crt: {{ b64enc $authority.Cert }}, ca.key: {{ b64enc $authority.Key }} }
"""
SPELLS_A_SECRET = """
{{- $name := lookup "v1" "Secret" .Release.Namespace "other" | dig "data" "password" "" | b64dec | printf "%x" }}
apiVersion: v1
kind: ConfigMap
metadata: {name: "a{{ $name }}RANDOM"}
"""


@pytest.mark.parametrize("major", [3, 4])
def test_a_chart_keeps_its_own_passwords_and_cannot_print_any(cluster, tmp_path, monkeypatch, major):
    name = f"live-secrets-{major}"
    monkeypatch.setenv("PATH", f"{tool('helm', major).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
    old = chart(tmp_path, name, "1.0.0", "a", KEEPS_ITS_SECRETS)
    install = ["helm", "install", "web", old, "-n", name, f"--kubeconfig={cluster.kubeconfig}", "--create-namespace"]
    subprocess.run([*install, "--set=password=abc"], check=True, capture_output=True)
    metadata = {"name": "other", "namespace": name}
    cluster.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"password": PASSWORD}})

    def check(version, *more):
        new = chart(tmp_path, name, version, "a", KEEPS_ITS_SECRETS, *more)
        report = api.check("cluster:", new, release=f"{name}/web", kubeconfig=cluster.kubeconfig)
        assert PASSWORD.encode().hex() not in json.dumps(report.to_json())
        return report

    # A name that is random anyway hides from every comparison that it also spells the Secret.
    report = check("2.0.0", SPELLS_A_SECRET.replace("RANDOM", "{{ randNumeric 9 }}"))
    (release,) = report.releases
    assert (report.findings, release["upgrades"], release["rollsBack"]) == ((), True, True), str(report)
    assert ([one["kind"] for one in release["changed"]], len(release["added"])) == (["Deployment"], 1)
    if major == 4:
        (finding,) = check("3.0.0", SPELLS_A_SECRET.replace("RANDOM", "")).findings
        assert finding.rule == "release-unverified" and "values of a Secret" in finding.message


@pytest.mark.parametrize("flag", [["--release", "web"], ["--release", "a/b c"], ["--api-versions", "Widget"]])
def test_a_name_that_is_written_wrongly_is_refused_at_once(flag):
    result = seatrial("check", "old", "new", *flag)
    assert result.returncode == 2 and flag[0] in result.stderr
