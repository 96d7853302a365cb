"""The reviews of a release, in a real run. One pair of charts holds many faults, since a run takes seconds."""

import json
import os
import subprocess

import pytest

from seatrial.model.document import Document, Location, Origin
from seatrial.rehearsal.observer import ReleaseContents
from seatrial.rehearsal.reviews.permissions import Roles, added_rights
from tests.support.chart_folders import config_map, write_chart
from tests.support.command import in_process
from tests.support.crds import INTEGER, manifest, obj, simple_crd, write
from tests.support.tools import tool

GROUP, RBAC = "reviews.example.com", "rbac.authorization.k8s.io"
ADMISSION = "admissionregistration.k8s.io/v1"
READ = ["get", "list", "watch"]


def resource(api_version, kind, name, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {}) | fields.pop("metadata", {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata} | fields


def rule(group, resources, verbs, **more):
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs} | more


def role(name, *rules, namespace=None, **more):
    return resource(f"{RBAC}/v1", "Role" if namespace else "ClusterRole", name, namespace, rules=list(rules), **more)


def binding(name, namespace=None, kind="ClusterRole"):
    return resource(
        f"{RBAC}/v1",
        "RoleBinding" if namespace else "ClusterRoleBinding",
        name,
        namespace,
        roleRef={"apiGroup": RBAC, "kind": kind, "name": name},
        subjects=[{"kind": "ServiceAccount", "name": "operator", "namespace": "default"}],
    )


def service(name, **spec):
    return resource("v1", "Service", name, spec={"ports": [{"port": 443}]} | spec)


def webhook(name, port=443, **more):
    client = {"service": {"namespace": "default", "name": name, "port": port}}
    hook = {"name": "a.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"], "clientConfig": client}
    return resource(ADMISSION, "ValidatingWebhookConfiguration", f"{name}-{port}", webhooks=[hook | more])


def policy(name, validation, group=GROUP, plural="widgets", operations=("CREATE", "UPDATE"), action="Deny"):
    matching = {"apiGroups": [group], "apiVersions": ["*"], "operations": operations, "resources": [plural]}
    spec = {"matchConstraints": {"resourceRules": [matching]}, "validations": [validation]}
    bound = {"policyName": name, "validationActions": [action]}
    return [
        resource(ADMISSION, "ValidatingAdmissionPolicy", name, spec=spec),
        resource(ADMISSION, "ValidatingAdmissionPolicyBinding", name, spec=bound),
    ]


def crd(kind="Widget", bundle="1"):
    return simple_crd(obj(size=INTEGER), kind=kind, group=GROUP, annotations={"bundle": bundle})


def chart(folder, version, objects, key, is_with_crds=False):
    files = {f"templates/{number}.yaml": json.dumps(data, indent=1) for number, data in enumerate(objects)}
    files["templates/config.yaml"] = config_map("reviewed", password=f"{{{{ .Values.{key} | quote }}}}")
    if is_with_crds:
        files["crds/part.yaml"] = json.dumps(crd("Part", bundle=version[0]), indent=1)
    files["values.yaml"] = {"password": ""} if key == "password" else {"login": {"password": ""}}
    return write_chart(folder, files, name="reviewed", version=version)


def found(report, name):
    """Maps the object, CRD or value of each finding of a rule to that finding."""
    findings = [one for one in report["findings"] if one["rule"] == name]
    return {one.get("object", {}).get("name") or one.get("crd") or one.get("path"): one for one in findings}


def use_helm(monkeypatch, major):
    monkeypatch.setenv("PATH", f"{tool('helm', major).parent}{os.pathsep}{os.environ['PATH']}")


def test_a_release_that_upgrades_is_still_reviewed(tmp_path, monkeypatch, kubernetes_minor):
    if kubernetes_minor < 30:
        pytest.skip("admission policies came with Kubernetes 1.30")
    use_helm(monkeypatch, 4)
    selector = {"clusterRoleSelectors": [{"matchLabels": {"part-of": "operator"}}]}
    both = [
        role("operator", aggregationRule=selector) | {"rules": None},
        role("part", rule(GROUP, "widgets", READ), metadata={"labels": {"part-of": "operator"}}),
        binding("operator"),
        binding("leaving"),
        service("served"),
        webhook("served"),
        webhook("removed"),
        webhook("outside"),
        *policy("known", {"expression": "object.spec.size != 7"}),
    ]
    old = [*both, crd(), role("leaving", rule("", "pods", READ)), service("removed")]
    is_newer = f"object.spec.group != '{GROUP}' || object.metadata.annotations.bundle == '2'"
    new = [
        *both,
        crd(bundle="2"),
        crd("Gadget", bundle="2"),
        binding("cluster-admin", "default") | {"subjects": [{"kind": "User", "name": "somebody"}]},
        webhook("served", 8443),
        *policy(
            "size", {"expression": "object.spec.size > 1", "messageExpression": "string(object.metadata.labels.note)"}
        ),
        *policy("fresh", {"expression": "object.spec.size != 5", "message": "five is retired"}, operations=["CREATE"]),
        *policy("advice", {"expression": "false"}, action="Warn"),
        *policy("who", {"expression": "request.userInfo.username != ''"}),
        *policy("onward", {"expression": is_newer}, "apiextensions.k8s.io", "customresourcedefinitions"),
    ]
    labels = {"labels": {"note": "zebra"}}
    sizes = {"small": 1, "fine": 3, "retired": 5, "refused-today": 7}
    widgets = [
        manifest({"size": size}, name=name, api_version=f"{GROUP}/v1", metadata=labels) for name, size in sizes.items()
    ]
    (tmp_path / "values.yaml").write_text("unused: 1\npassword: zebra\n")
    result = in_process(
        "check",
        f"helm:{chart(tmp_path / 'old', '1.0.0', old, 'password', True)}",
        f"helm:{chart(tmp_path / 'new', '2.0.0', new, 'login.password', True)}",
        *("--values", tmp_path / "values.yaml", "-r", write(tmp_path / "widgets.yaml", *widgets), "-o", "json"),
    )
    report = result.json()
    assert "zebra" not in result.stdout + result.stderr

    ignored = found(report, "value-ignored")
    assert {key: (one["fix"], one["location"]["line"]) for key, one in ignored.items()} == {
        "password": ("Move password to login.password.", 2)
    }
    assert set(found(report, "release-permission-added")) == {"cluster-admin"}
    assert set(found(report, "release-permission-missing")) == {"leaving", f"gadgets.{GROUP}"}
    unreachable = found(report, "webhook-unreachable")
    assert {key: one["severity"] for key, one in unreachable.items()} == {
        "removed-443": "warning",
        "served-8443": "warning",
    }
    denied = found(report, "object-denied")
    assert set(denied) == {"small", "retired"}
    assert "every update" in denied["small"]["message"]
    assert "creating it again" in denied["retired"]["message"]
    assert "five is retired" in denied["retired"]["message"]
    assert set(found(report, "release-unverified")) == {"who"}
    blocked = [one for one in report["findings"] if one["rule"] == "rollback-blocked"]
    fix = "Before you roll back: kubectl delete validatingadmissionpolicy onward"
    assert sorted((one["crd"], one["fix"]) for one in blocked) == [
        (f"{name}.{GROUP}", fix) for name in ("parts", "widgets")
    ]
    assert report["rollback"]["possible"] is False


def test_a_live_release_is_reviewed_against_its_cluster(tmp_path, monkeypatch, cluster):
    use_helm(monkeypatch, 3)
    helm = [tool("helm", 3), f"--kubeconfig={cluster.kubeconfig}", "--namespace=default"]
    old = chart(tmp_path / "old", "1.0.0", [], "password")
    hooks = [webhook("in-cluster"), webhook("nowhere"), webhook("optional", failurePolicy="Ignore")]
    new = chart(tmp_path / "new", "2.0.0", [*hooks, binding("no-such-role")], "login.password")
    cluster.apply(service("in-cluster") | {"metadata": {"name": "in-cluster", "namespace": "default"}})
    subprocess.run([*helm, "install", "reviewed", old, "--set=password=zebra"], check=True, capture_output=True)
    try:
        flags = ("--kubeconfig", cluster.kubeconfig, "--release", "default/reviewed", "-o", "json")
        report = in_process("check", "cluster:", f"helm:{new}", *flags).json()
    finally:
        subprocess.run([*helm, "uninstall", "reviewed"], check=True, capture_output=True)
    assert set(found(report, "value-ignored")) == {"password"}
    assert set(found(report, "release-permission-missing")) == {"no-such-role"}
    unreachable = found(report, "webhook-unreachable")
    assert {key: one["severity"] for key, one in unreachable.items()} == {
        "nowhere-443": "error",
        "optional-443": "warning",
    }


SECRETS = rule("", "secrets", ["get"])


@pytest.mark.parametrize(
    ("old", "new", "gain"),
    [
        ([], [(None, SECRETS)], "read Secrets"),
        ([("shop", SECRETS)], [(None, SECRETS)], "read Secrets"),
        ([(None, SECRETS | {"resourceNames": ["a"]})], [(None, SECRETS)], "read Secrets"),
        ([], [(None, rule("apps", "deployments", ["*"]))], "do anything to deployments.apps"),
        ([], [("shop", rule("*", "*", ["get"]))], "get every resource"),
        ([], [(None, rule(RBAC, "clusterroles", ["bind", "escalate"]))], "; escalate clusterroles"),
        ([], [(None, rule("", "serviceaccounts", ["impersonate"]))], "impersonate serviceaccounts"),
        ([(None, SECRETS)], [("shop", SECRETS)], None),
        ([(None, SECRETS)], [(None, rule("", "secrets", READ))], None),
        ([(None, rule("*", "*", ["*"]))], [(None, rule("apps", "*", ["*"])), (None, SECRETS)], None),
        ([], [("shop", SECRETS | {"resourceNames": ["own-certificate"]})], None),
        ([], [(None, rule(GROUP, "*", ["*"]))], None),
        ([], [(None, rule("apps", "deployments", ["create", "delete"]))], None),
    ],
)
def test_only_a_dangerous_right_that_the_release_lacked_is_reported(old, new, gain):
    def bindings(prefix, grants):
        objects = []
        for number, (namespace, granted) in enumerate(grants):
            objects += [role(f"{prefix}-{number}", granted), binding(f"{prefix}-{number}", namespace)]
        documents = [Document(data, Origin(Location())) for data in objects]
        return Roles(objects[::2]).bindings_of(ReleaseContents(manifests=documents))

    messages = [one.message for one in added_rights(bindings("old", old), bindings("new", new), {GROUP}, "shop")]
    assert [gain in message for message in messages] == ([True] if gain else [])
