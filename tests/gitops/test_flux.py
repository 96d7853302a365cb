"""What Flux does with a change, as far as that is known without a server."""

import pytest

from seatrial.gitops.patterns import Patterns
from seatrial.model.crd import CrdDelivery
from tests.gitops import flux_fleet as fleet
from tests.support.gitops import change_since, flux_kustomization, helm_release, resource, source, warnings_of
from tests.support.sources import NEW, OLD, write_files
from tests.support.web import Files, serving

URL = "https://git.example.com/platform/fleet"


def test_seatrial_predicts_what_the_real_controllers_do(repository, tmp_path):
    fleet.publish(tmp_path / "site")
    repository.git("remote", "add", "origin", URL)
    with serving(Files, folder=tmp_path / "site") as site:
        repository.commit({})
        write_files(fleet.fleet(URL, site.url, is_changed=False))
        first = change_since()
        repository.commit({})
        fleet.replace_files(repository, fleet.fleet(URL, site.url, is_changed=True))
        second = change_since()
    assert (warnings_of(first), first.findings) == ([], [])
    [warning] = warnings_of(second)
    assert "same-version changed, and Flux will not deploy the edits to charts/edited" in warning

    documents = (one for change in (first, second) for pair in change.inputs if pair.new for one in pair.new.documents)
    maps = {
        one.data["metadata"]["name"]: fleet.data_of(one.data) for one in documents if one.data["kind"] == "ConfigMap"
    }
    assert {name: maps[name] for name in fleet.CONFIG_MAPS} == fleet.CONFIG_MAPS
    reinstalled = {one.variant.partition("/")[2] for one in second.findings if one.rule == "release-reinstalled"}
    assert reinstalled == fleet.REINSTALLED - {"object-name"} | {"new-name"}
    assert {one.object.name for one in second.findings if one.rule == "release-deletes-data"} == fleet.DELETED_CLAIMS
    crds = {}
    for pair in second.pairs:
        if crd := pair.old if pair.new.delivery is CrdDelivery.CRDS_FOLDER else pair.new:
            fields = sorted(crd.schema("v1")["properties"]["spec"]["properties"])
            crds.setdefault(crd.group.partition(".")[0], {})[crd.kind] = fields
    # Only the cluster knows whether a release is applied on the server. One that Flux 2.8 installed is.
    assert crds == fleet.CRD_FIELDS | {"default": fleet.CRD_FIELDS["create"]}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [({}, [("release-reinstalled", "error")] * 2), ({"prune": False}, []), ({"suspend": True}, [])],
)
def test_what_moves_to_another_kustomization_may_be_deleted_first(spec, expected, site, repository):
    def sync(name):
        return {"cluster/infra.yaml": fleet.sync("./infra", name, **spec)}

    files = {"infra/release.yaml": helm_release(), "infra/charts.yaml": source("HelmRepository", url=site.url)}
    repository.commit(
        files
        | sync("old")
        | {"infra/claim.yaml": fleet.claim("data"), "cluster/sync.yaml": fleet.sync("./cluster", "flux-system")}
    )
    write_files(sync("new"))
    change = change_since()
    assert [(one.rule, one.severity) for one in change.findings] == expected
    assert (warnings_of(change), change.pairs) == ([], [])


def test_a_variable_that_only_the_cluster_knows_is_unverified_until_the_settings_give_it(site, repository):
    def secret(version, password):
        data = {"VERSION": f"ENC[{version}]", "PASSWORD": f"ENC[{password}]"}
        return {"cluster/secret.yaml": resource("v1", "Secret", "hidden", stringData=data, sops={"mac": "x"})}

    variables = {"substituteFrom": [{"kind": "Secret", "name": "hidden"}]}
    files = {
        "cluster/apps.yaml": flux_kustomization("./apps", postBuild=variables),
        "apps/release.yaml": helm_release("${VERSION:=1.0.0}"),
        "apps/charts.yaml": source("HelmRepository", url=site.url),
        "apps/login.yaml": resource("v1", "Secret", "login", stringData={"password": "${PASSWORD}"}),
    }
    repository.commit(files | secret("a", "a"))
    write_files(secret("a", "b"))
    assert warnings_of(change_since()) == []
    write_files(secret("b", "b"))
    [finding] = change_since().ledger.findings()
    assert finding.fix == "Give a stand-in for VERSION under `variables` in the settings."
    assert warnings_of(change_since(variables={"VERSION": "1.0.0"})) == []


def test_a_source_is_this_repository_only_if_its_address_says_so(site, repository):
    repository.git("remote", "add", "origin", "git@git.example.com:platform/fleet.git")
    own = {
        "cluster/git.yaml": source("GitRepository", "flux-system", url=URL),
        "cluster/sync.yaml": fleet.sync("./cluster", "flux-system"),
    }
    other = source("GitRepository", "upstream", url=f"{site.url}/acme/widgets", ref={"branch": "main"})
    repository.commit(
        own
        | {
            "cluster/other.yaml": other,
            "cluster/crds.yaml": fleet.sync("./crd", "crds", source="upstream"),
            "crd/widgets.yaml": OLD,
        }
    )
    write_files({"crd/widgets.yaml": OLD | {"spec": OLD["spec"] | {"scope": "Cluster"}}})
    change = change_since()
    assert (change.pairs, [file.reason for file in change.files]) == ([], ["nothing deploys it"])


@pytest.mark.parametrize(
    ("text", "ignored"),
    [
        ("/*\n!/apps", {"a.yaml", "docs/crds/a.yaml"}),
        ("crds/\n# apps", {"apps/crds/a.yaml", "docs/crds/a.yaml"}),
        ("apps/**\n!apps/a.yaml\r\n\\", {"apps/crds/a.yaml"}),
        ("/a.yaml", {"a.yaml"}),
    ],
)
def test_the_last_pattern_that_matches_a_file_or_its_folder_decides(text, ignored):
    paths = {"a.yaml", "apps/a.yaml", "apps/crds/a.yaml", "docs/crds/a.yaml"}
    assert set(filter(Patterns([(".", text)]).match, paths)) == ignored


@pytest.mark.parametrize(("is_disabled", "delivery"), [(False, CrdDelivery.UNKNOWN), (True, CrdDelivery.CRDS_FOLDER)])
def test_a_hook_that_is_switched_off_replaces_no_crd(is_disabled, delivery, repository):
    rules = [{"resources": ["customresourcedefinitions"], "verbs": ["create", "patch"]}]
    role = resource("rbac.authorization.k8s.io/v1", "ClusterRole", rules=rules)
    role["metadata"]["annotations"] = {"helm.sh/hook": "pre-upgrade"}
    release = fleet.release("widgets", "charts/widgets", upgrade={"disableHooks": is_disabled})
    repository.commit(release | fleet.chart("charts/widgets", **{"crds/a.yaml": OLD, "templates/role.yaml": role}))
    write_files(fleet.chart("charts/widgets", version="2.0.0", **{"crds/a.yaml": NEW}))
    assert [pair.new.delivery for pair in change_since().pairs] == [delivery]
