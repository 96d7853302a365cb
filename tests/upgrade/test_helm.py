"""Helm releases on a plain API server: what an upgrade and a rollback delete, keep, and tell."""

import base64
import hashlib
import json
import os
import subprocess
import sys

import pytest

from tests.support.command import SEATRIAL, in_process
from tests.support.crds import INTEGER, STRING, obj, write
from tests.support.deployments import deployment
from tests.support.faults import Proxy, status
from tests.support.tools import tool
from tests.support.upgrades import OLD, errors, rules, succeeded

pytestmark = pytest.mark.long

PASSWORD = "made-up-password-222"
KEEP = "helm.sh/resource-policy"
HELM_MARKS = ("meta.helm.sh/release-name", "meta.helm.sh/release-namespace")
CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
_PLURALS = {"ConfigMap": "configmaps", "PersistentVolumeClaim": "persistentvolumeclaims", "Secret": "secrets"}


def thing(kind, name, annotations=None, **rest):
    metadata = {"name": name} | ({"annotations": annotations} if annotations else {})
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata} | rest


def unless_present(data, api_version, kind, namespace, name):
    return (
        f'{{{{ if not (lookup "{api_version}" "{kind}" "{namespace}" "{name}") }}}}\n{json.dumps(data)}\n{{{{ end }}}}'
    )


def with_password(crd, key):
    return crd | {"metadata": crd["metadata"] | {"annotations": {f"example.com/{key}": "{{ .Values.password }}"}}}


def names(refs):
    return {ref["name"] for ref in refs or []}


def about(result, rule):
    found = [one for one in result.json()["findings"] if one["rule"] == rule]
    return {one["object"]["name"] if "object" in one else one["crd"] for one in found}


class Release:
    """In a namespace of its own. Its chart and its release have that name too."""

    def __init__(self, world, major, monkeypatch):
        self.world, self.server, self.name = world, world.server, world.group.replace(".", "-")
        self.program = tool("helm", major)
        monkeypatch.setenv("PATH", f"{self.program.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("KUBECACHEDIR", str(world.folder / "kube-cache"))
        self.server.add_namespace(self.name)
        world.has_roles = False
        self.old_crd = world.crd({OLD: obj(size=INTEGER)})
        self.new_crd = world.crd({OLD: obj(size=INTEGER, note=STRING)})

    def operator(self, tag, *settings):
        data = deployment("operator", tag, namespace="{{ .Release.Namespace }}")
        data["spec"]["replicas"] = 0
        variables = [{"name": one.upper(), "value": f"{{{{ .Values.{one} }}}}"} for one in settings]
        data["spec"]["template"]["spec"]["containers"][0]["env"] = variables
        return data

    def chart(self, folder, *templates, crds=(), name=None):
        root = self.world.folder / folder
        write(root / "Chart.yaml", {"apiVersion": "v2", "name": name or self.name, "version": "1.0.0"})
        write(root / "values.yaml", {"policy": "Delete", "password": "none", "colour": "red"})
        for number, data in enumerate(crds):
            write(root / "crds" / f"{number}.yaml", data)
        (root / "templates").mkdir()
        for number, one in enumerate(templates):
            (root / "templates" / f"{number}.yaml").write_text(one if isinstance(one, str) else json.dumps(one))
        return root

    def helm(self, *arguments):
        command = [self.program, f"--kubeconfig={self.server.kubeconfig}", f"--namespace={self.name}", *arguments]
        return succeeded(subprocess.run(command, capture_output=True, text=True)).stdout

    def describe(self, values=(), **operator):
        self.world.describe(
            to={"helm": "two", "set": list(values)}, steps=None, waves={"soak": "0s"}, operator=operator
        )

    def path(self, kind, name=""):
        return f"/api/v1/namespaces/{self.name}/{_PLURALS[kind]}/{name}".removesuffix("/")

    def put(self, data):
        self.server.request("POST", self.path(data["kind"]), data).require("create")

    def delete(self, kind, name):
        self.server.request("DELETE", self.path(kind, name)).require("delete")

    def present(self, kind):
        """By name, the metadata of those that are not on their way out."""
        items = self.server.request("GET", self.path(kind)).body["items"]
        return {one["metadata"]["name"]: one["metadata"] for one in items if "deletionTimestamp" not in one["metadata"]}

    def running(self):
        live = self.server.request("GET", f"/apis/apps/v1/namespaces/{self.name}/deployments/operator").body
        container = live["spec"]["template"]["spec"]["containers"][0]
        return container["image"][-1], {one["name"]: one["value"] for one in container.get("env", [])}

    def crd_annotations(self):
        path = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{self.world.name}"
        return self.server.request("GET", path).body["metadata"].get("annotations", {})

    def statuses(self):
        return [one["status"] for one in json.loads(self.helm("history", self.name, "--output=json"))]

    @property
    def delivery(self):
        return json.loads(self.world.plan_file.read_text())["hops"][0]["operator"]

    def everything_written(self):
        files = [self.world.plan_file, *self.world.record.glob("*")]
        return "".join(file.read_text() for file in files if not file.name.startswith("state-"))


@pytest.fixture
def release(world, monkeypatch, request):
    return Release(world, getattr(request, "param", 4), monkeypatch)


def killed_at(world, command, is_due):
    """Runs the command until it, or its Helm, is about to make a certain request."""

    is_killed = False

    def interfere(call):
        nonlocal is_killed
        # Helm outlives the kill by a moment, in which it must not get to record a failure.
        is_killed = is_killed or is_due(call)
        if not is_killed:
            return None
        process.kill()
        return status(503)

    arguments = world.arguments(command, f"--kubeconfig={Proxy(world.server, interfere).kubeconfig}")
    scratch = world.folder / "tmp"
    scratch.mkdir(exist_ok=True)
    env = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        [*SEATRIAL, *arguments], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        output = process.communicate()[0]
    assert process.returncode == -9, output
    return b"".join(file.read_bytes() for file in scratch.rglob("*") if file.is_file()).decode(errors="replace")


@pytest.mark.parametrize("release", [3, 4], indirect=True)
def test_helm_deletes_only_what_the_plan_names_even_if_it_is_killed(release):
    world, name = release.world, release.name
    world.install(release.old_crd, sizes=[])
    space = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": f"{name}-data"}}
    data = [world.manifest("basket", {"size": 1}), thing("PersistentVolumeClaim", "ledger", spec=CLAIM), space]
    maps = [thing("ConfigMap", one) for one in ("obsolete", "optional", "pinned")]
    old_crd, new_crd = with_password(release.old_crd, "old"), with_password(release.new_crd, "new")
    one = release.chart("one", old_crd, release.operator("1", "policy", "password"), *data, *maps)
    release.chart(
        "two",
        unless_present(new_crd, "apiextensions.k8s.io/v1", "CustomResourceDefinition", "", world.name),
        unless_present(maps[1], "v1", "ConfigMap", name, "switch"),
        release.operator("2", "policy", "password", "colour"),
        thing("ConfigMap", "added"),
        thing("PersistentVolumeClaim", "cache", spec=CLAIM),
    )
    release.helm("install", name, one, "--take-ownership", "--set=policy=Retain", f"--set=password={PASSWORD}")
    # Helm goes by the live object's policy, and by its own manifest whatever marks the object has.
    for path, annotations in (
        (release.path("ConfigMap", "pinned"), {KEEP: "keep"}),
        (f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{world.name}", dict.fromkeys(HELM_MARKS)),
    ):
        patch = {"metadata": {"annotations": annotations}}
        release.server.request("PATCH", path, patch, content_type="application/merge-patch+json").require("patch")

    def data_uids():
        found = [release.server.request("GET", f"/api/v1/namespaces/{name}-data").body, world.etcd()["basket"]]
        metadata = [*(one["metadata"] for one in found), release.present("PersistentVolumeClaim")["ledger"]]
        return [(one["uid"], one.get("deletionTimestamp")) for one in metadata]

    def assert_upgraded():
        assert release.crd_annotations()["example.com/new"] == PASSWORD
        assert release.running() == ("2", {"POLICY": "Retain", "PASSWORD": PASSWORD, "COLOUR": "blue"})
        assert (set(release.present("ConfigMap")), data_uids()) == ({"added", "optional", "pinned"}, uids)

    def assert_as_before():
        assert release.crd_annotations()["example.com/old"] == PASSWORD
        assert "example.com/new" not in release.crd_annotations()
        assert (release.running(), data_uids()) == (("1", {"POLICY": "Retain", "PASSWORD": PASSWORD}), uids)
        assert set(release.present("ConfigMap")) - {"switch"} == {"obsolete", "optional", "pinned"}
        assert KEEP not in release.present("PersistentVolumeClaim")["ledger"]["annotations"]
        statuses = release.statuses()
        assert statuses[-1] == "deployed" and not [one for one in statuses if one.startswith("pending")]

    uids = data_uids()
    release.describe(["colour=blue"])
    planned = world.planned()
    assert names(release.delivery["removes"]) == {"obsolete"}
    assert about(planned, "release-data-kept") == {"basket", "ledger", f"{name}-data", world.name}
    assert names(release.delivery["keeps"]) == about(planned, "release-data-kept") | {"pinned"}
    assert "helm-values-kept" in rules(planned)
    assert release.delivery["helm"] in release.helm("version", "--short")

    release.put(thing("ConfigMap", "switch"))
    assert errors(world.run("apply")) == {("delete-not-planned", "optional", None)}
    assert not world.record.exists()
    release.delete("ConfigMap", "switch")

    def switch_late(call):
        if call.is_write and "/leases" in call.path and "switch" not in release.present("ConfigMap"):
            release.put(thing("ConfigMap", "switch"))

    late = world.run("apply", f"--kubeconfig={Proxy(world.server, switch_late).kubeconfig}")
    assert errors(late) == {("delete-not-planned", "optional", None), ("upgrade-rolled-back", None, None)}
    assert_as_before()
    release.delete("ConfigMap", "switch")

    world.record = world.folder / "resumed"
    left = killed_at(world, "apply", lambda call: call.method == "DELETE" and call.name == "obsolete")
    assert release.statuses()[-1] == "pending-upgrade"
    assert PASSWORD not in left and world.server.site.tokens["admin"] not in left
    applied = succeeded(world.run("apply"))
    assert_upgraded()
    assert PASSWORD not in release.everything_written() + planned.stdout + applied.stdout + applied.stderr
    undone = succeeded(world.run("rollback"))
    assert about(undone, "left-behind") == {"cache"} and "cache" in release.present("PersistentVolumeClaim")
    assert_as_before()

    world.record = world.folder / "undone"
    killed_at(world, "apply", lambda call: call.method == "DELETE" and call.name == "obsolete")
    killed_at(world, "rollback", lambda call: call.method == "DELETE" and call.name == "added")
    assert release.statuses()[-1] == "pending-rollback"
    succeeded(world.run("rollback"))
    assert_as_before()


def test_helm_gets_the_cluster_and_the_user_that_the_run_began_with(release, monkeypatch):
    world, server = release.world, release.server
    one = release.chart("one", release.operator("1", "policy"), crds=[release.old_crd])
    release.helm("install", release.name, one, "--set=policy=Retain")
    release.chart("two", release.operator("2", "policy"), crds=[release.new_crd])
    release.describe(resetValues=True)
    assert "helm-values-dropped" in rules(world.planned())

    # The guest logs in by a plugin, and may do nothing but impersonate.
    rbac, metadata = "rbac.authorization.k8s.io", {"name": release.name}
    role = {"apiVersion": f"{rbac}/v1", "kind": "ClusterRole", "metadata": metadata}
    server.apply(role | {"rules": [{"apiGroups": [""], "resources": ["users", "groups"], "verbs": ["impersonate"]}]})
    binding = {"roleRef": {"apiGroup": rbac, "kind": "ClusterRole"} | metadata}
    server.apply(role | binding | {"kind": "ClusterRoleBinding", "subjects": [{"kind": "User", "name": "guest"}]})
    head = {"apiVersion": "client.authentication.k8s.io/v1"}
    login = json.dumps(head | {"kind": "ExecCredential", "status": {"token": server.site.tokens["guest"]}})
    plugin = head | {"command": sys.executable, "args": ["-Sc", f"print({login!r})"], "interactiveMode": "Never"}
    config = json.loads(server.kubeconfig.read_text())
    config["users"][0]["user"] = {"exec": plugin}
    own, other = world.folder / "kubeconfig", Proxy(server, lambda _: status(403))
    monkeypatch.setenv("HELM_KUBEAPISERVER", other.address)
    world.kubeconfig = own

    def switch(_):
        own.write_text(other.kubeconfig.read_text())

    config["clusters"][0]["cluster"]["server"] = Proxy(server, switch).address
    own.write_text(json.dumps(config))
    succeeded(world.run("apply", "--as=someone", "--as-group=system:masters"))

    assert (release.running(), other.calls) == (("2", {"POLICY": "Delete"}), [])


def test_a_helm_plan_of_format_1_resets_no_value_and_deletes_only_what_it_lists(release):
    world = release.world
    one = release.chart("one", release.old_crd, release.operator("1", "policy"), thing("ConfigMap", "obsolete"))
    release.helm("install", release.name, one, "--set=policy=Retain")
    release.chart("two", release.operator("2", "policy"), crds=[release.new_crd])
    release.describe(["policy=Orphan"])
    world.planned()
    world.put("basket", {"size": 1})
    plan = json.loads(world.plan_file.read_text())
    later = ("resetValues", "keeps", "imagePins")
    delivery = {key: value for key, value in release.delivery.items() if key not in later}

    def as_format_1(**changes):
        plan["hops"][0]["operator"] = delivery | {"manifests": [], "images": {}} | changes
        plan["upgradeDigest"] = "sha256:" + hashlib.sha256((world.folder / "upgrade.yaml").read_bytes()).hexdigest()
        world.plan_file.write_text(json.dumps(plan | {"format": 1}))
        world.approve()
        return world.run("apply")

    assert errors(as_format_1(removes=[])) == {("delete-not-planned", "obsolete", None)}
    release.describe()
    assert errors(as_format_1()) == {("helm-values-dropped", None, None)}
    release.describe(["policy=Orphan"])
    succeeded(as_format_1())
    assert (release.running(), set(world.etcd())) == (("2", {"POLICY": "Orphan"}), {"basket"})


def test_plan_finds_the_operators_own_release_or_refuses(release):
    world, name = release.world, release.name
    claim = thing("PersistentVolumeClaim", "scratch", {"helm.sh/hook": "post-install,pre-upgrade"}, spec=CLAIM)
    release.helm("install", "crds", release.chart("definitions", release.old_crd, name="widget-crds"))
    release.chart("two", release.operator("2"), release.new_crd, claim)

    def refusal(**operator):
        release.describe(**operator)
        result = world.run("plan")
        assert result.returncode == 2 and not world.plan_file.exists()
        return result.stderr

    assert "no Helm release of this chart" in refusal()
    assert "runs no operator" in refusal(release="crds", namespace=name)

    one = release.chart("one", release.operator("1", "policy"), thing("PersistentVolumeClaim", "ledger", spec=CLAIM))
    release.helm("install", name, one, "--set=policy=Retain")
    release.put(claim)
    release.describe()
    assert errors(world.run("plan")) == {
        ("helm-cannot-adopt-crd", None, None),
        ("release-deletes-data", "scratch", None),
    }
    assert "manifests cannot keep the values" in refusal(by="manifests")

    # Flux can keep the record in one namespace, and the objects in another.
    record = release.server.request("GET", release.path("Secret", f"sh.helm.release.v1.{name}.v1")).body
    release.delete("Secret", record["metadata"]["name"])
    moved = record | {"metadata": {key: record["metadata"][key] for key in ("name", "labels")}}
    release.server.request("POST", "/api/v1/namespaces/shop/secrets", moved).require("move the record")
    for operator in ({}, {"by": "helm", "namespace": name}):
        assert f"shop/{name} has its objects in {name}" in refusal(**operator)
    release.describe(by="gitops")
    assert about(world.run("plan"), "release-deletes-data") == {"ledger", "scratch"}


def test_manifests_are_pinned_keep_data_and_say_where_secrets_are_copied(release):
    world, name = release.world, release.name
    ledger, login = (
        thing("PersistentVolumeClaim", "ledger", spec=CLAIM),
        thing("Secret", "login", stringData={"a": "b"}),
    )
    basket, obsolete = world.manifest("basket", {"size": 1}), thing("ConfigMap", "obsolete")
    world.install(release.old_crd, sizes=[]).server.apply(basket)
    for data in (ledger, login, obsolete):
        release.put(data)
    write(world.folder / "one" / "all.yaml", release.old_crd, ledger, login, obsolete, basket)
    fresh = thing("Secret", "login", stringData={"a": "{{ randAlphaNum 20 }}"})
    added = world.manifest("sample", {"size": 2})
    release.chart("two", release.operator("2", "password"), fresh, added, with_password(release.new_crd, "new"))
    to, operator = {"helm": "two", "set": [f"password={PASSWORD}"]}, {"by": "manifests", "namespace": name}
    world.describe(**{"from": "one"}, to=to, steps=None, waves={"soak": "0s"}, operator=operator)

    assert about(world.planned(), "release-data-kept") == {"ledger", "basket"}
    succeeded(world.run("apply"))

    assert (release.running(), release.present("ConfigMap")) == (("2", {"PASSWORD": PASSWORD}), {})
    assert "ledger" in release.present("PersistentVolumeClaim")
    assert release.crd_annotations()["example.com/new"] == PASSWORD
    assert PASSWORD not in release.everything_written() and "local/widgets" not in world.plan_file.read_text()
    in_record, in_cluster = in_process("report", world.record, "-o", "json").json()["secretCopies"]
    assert str(world.record) in in_record and f"kubectl delete secret --namespace {name} --selector" in in_cluster
    selected = release.server.request("GET", release.path("Secret"), params={"labelSelector": in_cluster.split()[-1]})
    assert [one["data"] for one in selected.body["items"]] == [{"a": "Yg=="}]

    assert about(succeeded(world.run("rollback")), "left-behind") == {"sample"}
    assert (set(release.present("Secret")), set(world.etcd())) == ({"login"}, {"basket", "sample"})
    assert set(release.present("ConfigMap")) == {"obsolete"}


@pytest.mark.parametrize("release", [3, 4], indirect=True)
def test_a_failed_helm_upgrade_is_undone_and_its_error_quotes_no_value(release):
    world = release.world
    one = release.chart("one", release.operator("1"), thing("ConfigMap", "obsolete"), crds=[release.old_crd])
    release.helm("install", release.name, one, f"--set=password={PASSWORD}")
    refused = release.operator("2", "password")
    refused["spec"]["template"]["spec"]["serviceAccountName"] = "{{ b64enc .Values.password }}"
    release.chart("two", refused, thing("ConfigMap", "added"), crds=[release.new_crd])
    release.chart("between", release.operator("3", "password"), thing("ConfigMap", "passing"), crds=[release.old_crd])
    world.describe(via=[{"helm": "between"}], to={"helm": "two"}, steps=None, waves={"soak": "0s"})
    world.planned()

    result = world.run("apply")

    assert errors(result) == {("step-failed", None, None), ("upgrade-rolled-back", None, None)}
    said = result.stdout + result.stderr + release.everything_written()
    assert "serviceAccountName" in result.stdout, result.stdout
    assert "made-up" not in said and base64.b64encode(PASSWORD.encode()).decode()[:8] not in said
    assert (release.running(), set(release.present("ConfigMap"))) == (("1", {}), {"obsolete"})
    assert release.statuses()[-1] == "deployed"


def test_plan_refuses_an_upgrade_that_only_a_real_helm_upgrade_shows_to_fail(release):
    world, moved = release.world, release.operator("2")
    release.helm("install", "other-name", release.chart("one", release.operator("1"), crds=[release.old_crd]))
    moved["spec"]["selector"]["matchLabels"]["tier"] = "platform"
    release.chart("two", moved, crds=[release.new_crd], name="renamed")
    release.describe()

    result = world.run("plan", f"--release={release.name}/other-name")

    assert errors(result) == {("release-upgrade-fails", "operator", "spec.selector")}
    assert not world.plan_file.exists() and "seatrial-sandbox" not in result.stdout
