"""A pull request passes the gate for bots when all that could matter was checked, and only then."""

import json

import pytest

from tests.support.command import seatrial
from tests.support.crds import INTEGER, STRING, crd, manifest, obj, simple_crd, version
from tests.support.deployments import deployment
from tests.support.gitops import (
    application,
    change_since,
    flux_kustomization,
    helm_release,
    resource,
    source,
    warnings_of,
)
from tests.support.sources import write_files

pytestmark = pytest.mark.long

SPEC = obj(size=INTEGER)
BOTH = crd(version("v1", SPEC), version("v1beta1", SPEC, storage=False))
ONLY_V1 = crd(version("v1", SPEC), version("v1beta1", SPEC, storage=False, served=False))
BETA = "example.com/v1beta1"
SOPS = {"mac": "ENC[AES256_GCM,data:x]"}
SECRET = {"kind": "Secret", "name": "absent"}
NO_SANDBOX = {"SEATRIAL_BIN_DIR": "/nonexistent"}
EXTRA_OBJECTS = "{{- range .Values.extraObjects }}\n---\n{{ toYaml . }}\n{{- end }}\n"
CONFIG_MAP = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\ndata:\n  a: {{ .Values.a | quote }}\n"
OPTIONAL_WIDGET = "{{- if .Values.widget }}\napiVersion: example.com/v1beta1\nkind: Widget\n{{- end }}\n"


def gate(**options):
    result = seatrial("check", "--changed-since=HEAD", "--fail-on=unverified", "-o", "json", **options)
    return result.returncode, result.json()


def named(report, **wanted):
    """The rule and the file of each finding that has these values."""
    found = (one for one in report["findings"] if wanted.items() <= one.items())
    return {(one["rule"], one["location"]["file"]) for one in found}


def own_release(name, files, sops=None, chart_version="1.0.0", **spec):
    """A chart of this repository, and the HelmRelease that installs it."""
    chart = {"chart": f"charts/{name}", "sourceRef": {"kind": "GitRepository", "name": "flux-system"}}
    release = resource("helm.toolkit.fluxcd.io/v2", "HelmRelease", name, spec={"chart": {"spec": chart}} | spec)
    release |= {"sops": sops} if sops else {}
    files = files | {"Chart.yaml": f"apiVersion: v2\nname: {name}\nversion: {chart_version}\n"}
    return {f"{name}.yaml": release} | {f"charts/{name}/{path}": text for path, text in files.items()}


def application_set(folder):
    url = "https://git.example.com/fleet"
    spec = {"generators": [{"git": {"repoURL": url, "directories": [{"path": f"{folder}/*"}]}}]}
    spec |= {"template": application({"repoURL": url, "path": "{{path}}"})}
    return resource("argoproj.io/v1alpha1", "ApplicationSet", folder, spec=spec)


def cannot_hide_widgets():
    patch = {"target": {"kind": "Widget"}, "patch": "- {op: replace, path: /spec/size, value: 5}"}
    return (
        {
            "crds.yaml": BOTH,
            "apps/basket.yaml": manifest({"size": 1}),
            "sync.yaml": flux_kustomization("./apps", patches=[patch]),
            "secret.yaml": resource("v1", "Secret", sops=SOPS),
            "sealed.yaml": manifest({"size": "ENC[x]"}, name="sealed", sops=SOPS),
            "olm.yaml": resource("operators.coreos.com/v1alpha1", "Subscription", spec={"name": "other"}),
            "set.yaml": application_set("apps"),
            "broken.yaml": "apiVersion: v1\nkind: ConfigMap\ndata: [\n",
        }
        | own_release("plain", {"templates/a.yaml": CONFIG_MAP}, valuesFrom=[SECRET])
        | own_release("password", {"templates/a.yaml": EXTRA_OBJECTS}, valuesFrom=[SECRET | {"targetPath": "a"}])
    )


def may_hide_widgets():
    return (
        {"gone.yaml": helm_release(), "foreign.yaml": application_set("elsewhere")}
        | own_release("extra", {"templates/a.yaml": EXTRA_OBJECTS}, valuesFrom=[SECRET])
        | own_release("sealed-values", {"templates/a.yaml": EXTRA_OBJECTS}, values={"a": "ENC[x]"}, sops=SOPS)
        | own_release("switch", {"templates/a.yaml": OPTIONAL_WIDGET}, valuesFrom=[SECRET | {"targetPath": "widget"}])
    )


def test_what_cannot_hide_an_affected_object_is_silent(repository):
    repository.commit(cannot_hide_widgets())
    write_files({"crds.yaml": ONLY_V1})
    status, report = gate()
    assert (status, report["verdict"], report["title"]) == (0, "compatible", "the CRDs of example.com"), report
    assert named(report, hits=0) == {("version-unserved", "crds.yaml")}


def test_what_can_hide_one_is_unverified_unless_the_change_affects_no_object(repository):
    repository.commit(cannot_hide_widgets() | may_hide_widgets())
    write_files({"crds.yaml": ONLY_V1})
    status, report = gate()
    hiding = {("source-unrendered", f"{name}.yaml") for name in ("gone", "foreign", "extra", "sealed-values", "switch")}
    assert named(report, unverified=True) == hiding | {("version-unserved", "crds.yaml")}
    assert (status, named(report, hits=0), named(report, severity="error")) == (1, set(), set())
    wider = obj(size=INTEGER, shape=STRING)
    write_files({"crds.yaml": crd(version("v1", wider), version("v1beta1", wider, storage=False))})
    status, report = gate()
    assert (status, report["findings"]) == (0, [])


def test_an_encrypted_object_at_a_removed_version_is_an_error_also_through_an_overlay(repository):
    sealed = manifest({"size": "ENC[x]"}, api_version=BETA, sops=SOPS)
    overlay = {"resources": ["sealed.yaml"], "namespace": "prod"}
    repository.commit(
        {"crds.yaml": BOTH, "sealed.yaml": sealed, "prod/sealed.yaml": sealed, "prod/kustomization.yaml": overlay}
    )
    write_files({"crds.yaml": ONLY_V1})
    errors = named(gate()[1], severity="error")
    assert errors == {("object-unserved", "sealed.yaml"), ("object-unserved", "prod/sealed.yaml")}


def test_an_added_or_edited_object_has_to_fit_a_crd_that_does_not_change(site, repository):
    invalid = manifest({"size": "large"}, name="old")
    charts = {"charts.yaml": source("HelmRepository", url=site.url), "release.yaml": helm_release()}
    repository.commit(charts | {"untouched.yaml": invalid, "from.yaml": manifest({"sise": 1}), "b.yaml": manifest({})})
    repository.git("mv", "from.yaml", "moved.yaml")
    edits = {
        "b.yaml": manifest({"size": "large"}),
        "misspelt.yaml": manifest({"sise": 1}, name="misspelt"),
        "beta.yaml": manifest({}, name="beta", api_version=BETA),
        "fine.yaml": manifest({"size": 1}, name="fine"),
        "variable.yaml": manifest({"size": "${SIZE}"}, name="variable"),
        "sealed.yaml": manifest({"size": "ENC[x]"}, name="sealed", sops=SOPS),
        "sealed-beta.yaml": manifest({"size": "ENC[x]"}, name="sealed", api_version=BETA, sops=SOPS),
        "kind.yaml": manifest({}, kind="widget"),
        "foreign.yaml": manifest({}, api_version="example.org/v1"),
    }
    write_files(edits)
    status, report = gate()
    assert named(report, severity="error") == {
        ("object-invalid", "b.yaml"),
        ("object-loses-field", "misspelt.yaml"),
        ("object-unserved", "beta.yaml"),
        ("object-unserved", "sealed-beta.yaml"),
    }
    assert {file for _, file in named(report, unverified=True)} == {"variable.yaml", "sealed.yaml", "kind.yaml"}
    assert "1 edited object whose CRD is not in the repository" in report["coverage"]["notChecked"]
    assert (status, len(report["findings"])) == (1, 7)


@pytest.mark.parametrize("new", [BOTH, ONLY_V1], ids=["same CRD", "changed CRD"])
def test_an_edited_object_is_checked_though_other_objects_are_named(new, repository):
    others = {"live.yaml": manifest({"size": 1}), "unnamed.yaml": manifest({}, name="unnamed", api_version=BETA)}
    repository.commit(others | {"crds.yaml": BOTH, "b.yaml": manifest({}, name="b")})
    write_files({"crds.yaml": new, "b.yaml": manifest({"size": "large"}, name="b")})
    report = seatrial("check", "--changed-since=HEAD", "--resources=live.yaml", "-o", "json").json()
    assert named(report, severity="error") == {("object-invalid", "b.yaml")}
    assert named(report, severity="warning") == set()


def test_an_edited_object_whose_crd_may_be_in_a_chart_that_is_gone_is_unverified(repository):
    repository.commit({"release.yaml": helm_release()})
    write_files({"basket.yaml": manifest({})})
    status, report = gate(env=NO_SANDBOX)
    assert (status, named(report, unverified=True)) == (1, {("object-unverified", "basket.yaml")})


def test_an_edited_object_meets_the_crd_of_its_own_cluster(repository):
    repository.commit({"staging/crds.yaml": simple_crd(obj(shape=STRING)), "prod/crds.yaml": simple_crd(SPEC)})
    write_files({f"{cluster}/basket.yaml": manifest({"shape": "round"}) for cluster in ("staging", "prod")})
    assert named(gate()[1]) == {("object-loses-field", "prod/basket.yaml")}


def test_an_edited_object_meets_the_crd_that_flux_leaves_in_the_cluster(repository):
    """Create is the default. It adds a CRD and replaces none, and a first install or a hook applies all."""
    role = resource("rbac.authorization.k8s.io/v1", "ClusterRole")
    role["metadata"]["annotations"] = {"helm.sh/hook": "pre-install,pre-upgrade"}
    del role["metadata"]["namespace"]
    role["rules"] = [
        {
            "apiGroups": ["apiextensions.k8s.io"],
            "resources": ["customresourcedefinitions"],
            "verbs": ["create", "patch"],
        }
    ]
    policies = {
        "Skip": {"upgrade": {"crds": "Skip"}},
        "Hook": {},
        "Create": {},
        "Replace": {"upgrade": {"crds": "CreateReplace"}},
    }

    def releases(spec, *kinds):
        files = {}
        for name, policy in policies.items():
            crds = {f"crds/{kind}.yaml": simple_crd(spec, kind=kind, group=f"{name.lower()}.test") for kind in kinds}
            hook = {"templates/role.yaml": role} if name == "Hook" else {}
            files |= own_release(name.lower(), crds | hook, chart_version=f"{len(kinds)}.0.0", **policy)
        return files

    repository.commit(releases(SPEC, "Widget"))
    policies["First"] = {}
    write_files(releases(obj(size=INTEGER, shape=STRING), "Widget", "Gadget"))
    for name in map(str.lower, policies):
        for kind in ("Widget", "Gadget"):
            write_files({f"{name}/{kind}.yaml": manifest({"shape": "round"}, kind=kind, api_version=f"{name}.test/v1")})
    errors = {file for _, file in named(gate()[1], severity="error")}
    assert errors == {"skip/Widget.yaml", "skip/Gadget.yaml", "create/Widget.yaml"}


def test_a_crds_folder_that_flux_may_apply_on_the_server_is_never_passed_over(repository):
    skips = {"install": {"crds": "Skip"}}
    policies = {
        "skipped": skips,
        "shared": {},
        "level": {},
        "client": {"upgrade": {"serverSideApply": "disabled"}},
        "never": skips | {"upgrade": {"crds": "Skip"}},
    }
    firsts = {"first": {}, "first-skipped": skips}

    def definition(name, limit):
        return simple_crd(obj(size=INTEGER | {"maximum": limit}), group=f"{name}.test")

    def releases(policies, limit):
        files = {}
        for name, policy in policies.items():
            crds = {"crds/a.yaml": definition(name, limit)}
            files |= own_release(name, crds, chart_version=f"{10 - limit}.0.0", **policy)
            files[f"cluster/{name}.yaml"] = files.pop(f"{name}.yaml")
        return files

    names = [*policies, *firsts]
    elsewhere = {f"cluster/{name}/crd.yaml": definition(name, 9) for name in names if name != "skipped"}
    repository.commit(releases(policies, 9) | elsewhere | {"sync.yaml": flux_kustomization("cluster")})
    write_files(releases(policies | firsts, 5) | {"cluster/level/crd.yaml": definition("level", 5)})

    pairs = change_since().pairs

    assert sorted(pair.name.split(".")[1] for pair in pairs) == ["first", "level", "shared", "skipped"]
    assert all(pair.can_affect_objects for pair in pairs)


@pytest.mark.parametrize(("new", "status"), [("1.1.0", 0), ("9.0.0", 1)])
def test_releases_that_share_a_chart_share_a_line_and_a_finding(new, status, site, repository):
    releases = [helm_release(chartRef={"kind": "OCIRepository", "name": "widgets"}) for _ in range(5)]
    for number, release in enumerate(releases):
        release["metadata"]["name"] = f"team-{number}"
    chart = source("OCIRepository", url=f"{site.registry}/widgets", ref={"tag": "1.0.0"})
    repository.commit({"chart.yaml": chart, "releases.yaml": releases})
    repository.edit("chart.yaml", "1.0.0", new)
    found, report = gate(env=NO_SANDBOX if status else None)
    assert (found, len(report["findings"]), report["title"]) == (status, status, f"widgets 1.0.0 → {new}")
    assert report["coverage"]["checks"]["changes"]["unverified"] == 5 * status


def test_the_same_bump_in_a_file_for_another_tool_is_checked_with_it_and_another_bump_is_not(site, repository):
    pins = "releases:\n- chart: acme/widgets\n  version: 1.0.0\n\n\n- chart: acme/gadgets\n  version: 1.0.0 # pin\n"
    charts = {"charts.yaml": source("HelmRepository", url=site.url), "release.yaml": helm_release()}
    repository.commit(charts | {"ansible.yaml": pins})
    repository.edit("release.yaml", "1.0.0", "1.1.0")
    repository.edit("ansible.yaml", "1.0.0\n", "1.1.0\n")
    assert warnings_of(change_since()) == []
    repository.edit("ansible.yaml", "1.0.0", "1.1.0")
    assert [one.location.file for one in change_since().ledger.findings()] == ["ansible.yaml"]


def test_each_release_is_upgraded_for_real_and_each_finding_names_its_clusters(repository):
    """One sandbox takes a chart, a post-renderer, manifests and an operator that installs its own CRD."""
    selected = json.dumps(deployment("web", "1")).replace('"app": "web"', '"app": "{{ .Values.label }}"')
    patch = {"target": {"kind": "Deployment"}, "patch": "- {op: replace, path: /metadata/name, value: patched}"}
    rules = [{"apiGroups": ["apiextensions.k8s.io", "own.test"], "resources": ["*"], "verbs": ["create"]}]
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "own"}}

    def fleet(label, image):
        renderers = [{"kustomize": {"patches": [patch]}}]
        releases = own_release("web", {"templates/a.yaml": selected}, values={"label": label}, postRenderers=renderers)
        operator = [role | {"rules": rules}, deployment("operator", image)]
        files = {f"base/{path}" if "/" not in path else path: data for path, data in releases.items()}
        files |= {"base/operator.yaml": operator, "base/own.yaml": manifest({}, api_version="own.test/v1")}
        files["base/fixed.yaml"] = resource("v1", "ConfigMap", "fixed", immutable=True, data={"a": label})
        files["base/skaffold.yaml"] = resource("skaffold/v4", "Config", build={"image": image})
        for name in ("eu", "us", "lab"):
            files[f"clusters/{name}/sync.yaml"] = flux_kustomization("./lab" if name == "lab" else "./base", "apps")
        return files | {"lab/a.yaml": resource("v1", "ConfigMap")}

    repository.commit(fleet("old", "1"))
    write_files(fleet("new", "2"))
    status, report = gate()
    found = {(one["rule"], one.get("object", {}).get("name"), one["location"]["file"]) for one in report["findings"]}
    assert found == {
        ("release-upgrade-fails", "patched", "base/web.yaml"),
        ("release-upgrade-fails", "fixed", "base/fixed.yaml"),
        ("change-unchecked", None, "clusters/eu/sync.yaml"),
        ("change-unchecked", None, "clusters/us/sync.yaml"),
    }
    assert [one["clusters"] for one in report["findings"] if one["severity"] == "error"] == [["eu", "us"]] * 2
    assert (status, report["clusters"], len(report["releases"])) == (1, ["eu", "us"], 2)


def test_absent_values_do_not_hold_up_a_chart_that_has_no_crds(repository):
    repository.commit(own_release("plain", {"templates/a.yaml": CONFIG_MAP}, valuesFrom=[SECRET]))
    repository.edit("charts/plain/Chart.yaml", "1.0.0", "2.0.0")
    status, report = gate()
    assert (status, report["findings"]) == (0, [])
