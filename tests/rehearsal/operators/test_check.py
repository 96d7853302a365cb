"""`check --run-operator` with a real controller-runtime operator. A run is dear, so each has many things to find."""

import json

import pytest

from seatrial import api
from tests.support.cluster import running_cluster
from tests.support.command import in_process
from tests.support.crds import INTEGER, crd, manifest, obj, version, write
from tests.support.gitops import Repository
from tests.support.image_operator import NAME, NAMESPACE, secret, widget
from tests.support.tools import run_helm
from tests.support.upgrades import succeeded

pytestmark = pytest.mark.long

RELEASE = f"--release={NAMESPACE}/{NAME}"
OWN_SECRET = secret(NAMESPACE, "of-the-release", "battery-staple")


def by_subject(result):
    """Returns the findings above a note, by their rule and the kind and the name of their object."""
    found = [one for one in result.json()["findings"] if one["severity"] != "info"]
    return {(one["rule"], *(one.get("object", {}).get(key) for key in ("kind", "name"))): one for one in found}


def test_a_harmless_bump_of_a_noisy_operator_has_no_finding(releases, tmp_path):
    # Both releases lose the note in conversion, so the upgrade is not the cause.
    usual = {"IsNoisy": True, "ConversionDrops": "note"}
    old = releases.chart(tmp_path / "old", "1.0.0", **usual)
    new = releases.chart(tmp_path / "new", "1.1.0", Labels={"example.com/managed": "true"}, **usual)
    objects = [widget("basket", storage="1Gi"), widget("search", "v2"), widget("noted", "v2", note="kept?")]
    write(tmp_path / "apps" / "widgets.yaml", *objects)

    report = api.check(old, new, tmp_path / "apps", release=f"{NAMESPACE}/{NAME}", run_operator=True)

    assert (report.verdict, report.findings) == ("compatible", ()), str(report)
    data = report.to_json()
    assert data["operator"] == {"reconciled": 3, "restarts": 0, "rollsBack": True, "rollbackRestarts": 0}
    assert data["coverage"]["checks"]["objects"] == {"checked": 3, "unverified": 0}
    assert "the operator's behaviour" not in data["coverage"]["notChecked"]
    assert len(str(report).splitlines()) < 12


def test_all_that_a_new_operator_does_to_the_objects_is_reported(releases, tmp_path):
    faults = {
        "Env": {"LOG_FORMAT": "hunter-two"},
        "SkipsTier": "legacy",
        "FailsTier": "bronze",
        "DeletesStorage": True,
        "MaxReplicas": 5,
        "ConversionDrops": "note",
    }
    old = releases.chart(tmp_path / "old", "1.0.0", IsNoisy=True)
    new = releases.chart(tmp_path / "new", "2.0.0", IsNoisy=True, **faults)
    objects = [
        widget("skipped", tier="legacy"),
        widget("failing", tier="bronze"),
        widget("stored", storage="1Gi"),
        widget("large", size=9),
        widget("noted", "v2", note="kept"),
        widget("stalls", tier="clustered"),
        widget("locked", secret="unnamed"),
        widget("unlocked", secret="named"),
    ]
    secrets = [secret("shop", name, "correct-horse") for name in ("named", "unnamed")]
    apps = write(tmp_path / "apps" / "all.yaml", *objects, *secrets)

    result = in_process("check", old, new, "-r", apps, RELEASE, "--run-operator", "--secret=shop/named", "-o", "json")

    found = by_subject(result)
    restarted = ("stored", "large", "noted", "stalls", "unlocked")
    assert set(found) == {
        *(("operator-restarts-workload", "StatefulSet", name) for name in restarted),
        ("operator-fails", "Widget", "skipped"),
        ("operator-fails", "Widget", "failing"),
        ("operator-deletes-object", "PersistentVolumeClaim", "stored"),
        ("operator-deletes-object", "ConfigMap", "stored"),
        ("object-denied", "Widget", "large"),
        ("object-loses-field", "Widget", "noted"),
        ("operator-unverified", "Widget", "stalls"),
        ("operator-unverified", "Widget", "locked"),
    }
    restart = found["operator-restarts-workload", "StatefulSet", "large"]
    assert (restart["fields"], restart["owner"]["name"]) == (["containers[widget].env[LOG_FORMAT] is added"], "large")
    assert restart["path"] == "spec.template.spec.containers[0].env[0]"
    assert len({found["operator-restarts-workload", "StatefulSet", name]["message"] for name in restarted}) == 1
    assert "no longer supported" in found["operator-fails", "Widget", "skipped"]["log"][0]
    assert "not Ready (UnknownTier)" in found["operator-fails", "Widget", "failing"]["message"]
    assert found["operator-deletes-object", "PersistentVolumeClaim", "stored"]["severity"] == "error"
    assert found["operator-deletes-object", "ConfigMap", "stored"]["severity"] == "warning"
    assert "at most 5 replicas" in found["object-denied", "Widget", "large"]["message"]
    assert found["object-loses-field", "Widget", "noted"]["path"] == "spec.note"
    assert "stalls on a pod" in found["operator-unverified", "Widget", "stalls"]["message"]
    assert "--secret shop/unnamed" in found["operator-unverified", "Widget", "locked"]["fix"]
    assert (result.returncode, result.json()["operator"]["rollbackRestarts"]) == (1, len(restarted))
    assert "hunter-two" not in result.stdout


@pytest.fixture(scope="module")
def installed(releases, tmp_path_factory):
    """A cluster with the old release, and a Secret of its own. No pod runs there, so no webhook is called."""
    folder = tmp_path_factory.mktemp("installed")
    releases.chart(folder, "1.0.0", OWN_SECRET)
    with running_cluster(("--disable-admission-plugins=NamespaceLifecycle,ValidatingAdmissionWebhook",)) as cluster:
        for kind in ("Issuer", "Certificate"):
            anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
            cluster.install(crd(version("v1", anything), kind=kind, group="cert-manager.io"))
        run_helm(cluster, NAMESPACE, "install", NAME, folder, "--create-namespace")
        cluster.apply(widget("basket"))
        for name in ("named", "unnamed"):
            cluster.apply(secret("shop", name, "correct-horse"))
        yield f"--kubeconfig={cluster.kubeconfig}"


def test_an_operator_that_reads_every_secret_finds_only_those_that_were_named(releases, installed, tmp_path):
    new = releases.chart(tmp_path, "2.0.0", OWN_SECRET, PrintsSecrets=True, Crash="the licence has expired")

    result = in_process("check", "cluster:", new, "--run-operator", "--secret=shop/named", installed, "-o", "json")

    assert set(by_subject(result)) == {("operator-fails", "Deployment", NAME)}, result.stdout
    (crash,) = by_subject(result).values()
    assert "crashes with exit code 1" in crash["message"]
    readable, cause = crash["log"]
    assert f'names="[shop/named {NAMESPACE}/webhook-tls]" values=[[redacted]]' in readable
    assert "the licence has expired" in cause
    assert not [word for word in ("horse", "staple") if word in result.stdout + result.stderr]


def test_a_pull_request_that_bumps_an_image_is_checked_against_the_crd_that_the_operator_installs(
    releases, tmp_path, monkeypatch
):
    def gadgets(**limit):
        return crd(version("v1", obj(teeth=INTEGER | limit)), kind="Gadget")

    releases.chart(tmp_path / "old", "1.0.0", CRD=gadgets())
    releases.chart(tmp_path / "new", "2.0.0", CRD=gadgets(maximum=10), lacks=["patch statefulsets"])
    repository = Repository(tmp_path / "repository")
    objects = [widget("basket"), manifest({"teeth": 12}, name="cog", kind="Gadget")]
    files = {
        "operator/kustomization.yaml": "resources: [all.yaml]\n",
        "apps/objects.yaml": "\n---\n".join(map(json.dumps, objects)),
    }
    for side in ("old", "new"):
        repository.commit(files | {"operator/all.yaml": (tmp_path / side / "templates" / "all.yaml").read_text()})
    monkeypatch.chdir(repository.root)

    result = in_process("check", "--changed-since=HEAD~", "--run-operator", "-o", "json")

    found = by_subject(result)
    assert set(found) >= {("object-invalid", "Gadget", "cog"), ("operator-fails", "Deployment", NAME)}, result.stdout
    assert found["object-invalid", "Gadget", "cog"]["location"]["file"] == "apps/objects.yaml"
    forbidden = found["operator-fails", "Deployment", NAME]
    assert (
        forbidden["message"]
        == "The new operator is forbidden to patch statefulsets.apps. It no longer reconciles 1 object."
    )
    assert "is forbidden" in forbidden["log"][0]
    assert [key for key in found if key[0].startswith("operator-")] == [("operator-fails", "Deployment", NAME)]
    assert not [line for line in result.json()["coverage"]["notChecked"] if "installs" in line]


def test_a_plan_gets_its_order_and_its_restarts_from_the_images(releases, installed, tmp_path):
    new = releases.chart(tmp_path / "new", "2.0.0", OWN_SECRET, Env={"LOG_FORMAT": "json"})
    spec = {"from": "cluster:", "to": new, "rehearsal": {"images": True}, "waves": {"soak": "0s"}}
    spec["owners"] = dict.fromkeys(("operator", "schema"), "platform") | {"resources": {"default": "platform"}}
    upgrade = {"apiVersion": "seatrial.dev/v1", "kind": "Upgrade", "metadata": {"name": "widgets-2"}, "spec": spec}
    flags = [installed, f"--out={tmp_path / 'plan.json'}", "-o", "json"]

    result = succeeded(in_process("plan", write(tmp_path / "upgrade.yaml", upgrade), *flags))

    (hop,) = result.json()["hops"]
    assert ([cell["result"] for cell in hop["matrix"]], hop["order"]) == (["reconciled"] * 4, "operator-first"), hop
    assert result.json()["rehearsal"]["ranOperator"]
    signed = json.loads((tmp_path / "plan.json").read_text())["findings"]
    restarts = [one["object"]["name"] for one in signed if one["rule"] == "operator-restarts-workload"]
    assert restarts == ["basket"]


def test_an_image_that_cannot_be_had_is_unverified(releases, registry, tmp_path):
    old, new = releases.chart(tmp_path / "old", "1.0.0"), releases.chart(tmp_path / "new", "2.0.0")
    file = tmp_path / "new" / "templates" / "all.yaml"
    file.write_text(file.read_text().replace(f"{registry.address}/{NAME}:", f"{registry.address}/missing:"))

    result = in_process("check", old, new, RELEASE, "--run-operator", "--fail-on=unverified", "-o", "json")

    (finding,) = by_subject(result).values()
    assert (result.returncode, finding["rule"]) == (1, "operator-unverified")
    assert f"{registry.address}/missing" in finding["message"]
    assert "operator" not in result.json()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--secret=shop/named"], "--secret needs --run-operator"),
        (["--run-operator", "--secret=named"], "write NAMESPACE/NAME"),
    ],
)
def test_a_secret_is_named_in_full_and_only_for_an_operator(flags, said):
    result = in_process("check", "old", "new", *flags)
    assert (result.returncode, said in result.stderr) == (2, True)
