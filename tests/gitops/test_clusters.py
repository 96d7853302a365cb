"""Which cluster gets what, and how little has to be rendered to know."""

import pytest

from seatrial.gitops.checking import distinct_upgrades
from seatrial.gitops.upgrades import batches
from tests.support.crds import manifest
from tests.support.gitops import (
    LOSES_COLOUR,
    change_since,
    fields_of,
    flux_kustomization,
    helm_release,
    objects_of,
    resource,
    source,
    warnings_of,
)
from tests.support.sources import NEW, OLD, widget, write_files

CLUSTERS = ("dev", "prod-eu", "prod-us")


def fleet(url, is_bootstrapped=True):
    files = {"archive/widget.yaml": widget("retired")}
    for name in CLUSTERS:
        files |= {
            f"clusters/{name}/apps.yaml": flux_kustomization(f"./apps/{name}", "apps"),
            f"apps/{name}/release.yaml": helm_release(),
            f"apps/{name}/charts.yaml": source("HelmRepository", url=url),
            f"apps/{name}/widget.yaml": widget(name),
        }
        if is_bootstrapped:
            files[f"clusters/{name}/sync.yaml"] = flux_kustomization(f"./clusters/{name}", "flux-system")
    return files


def many_releases(url, count=12):
    """Only the chart of the release `widgets` can be had."""
    files = {"cluster/charts.yaml": source("HelmRepository", url=url), "shop/widget.yaml": widget("basket")}
    files["cluster/shop.yaml"] = flux_kustomization("./shop", "shop")
    for name in ["widgets", *(f"app-{number}" for number in range(count))]:
        release = helm_release()
        release["metadata"]["name"] = release["spec"]["chart"]["spec"]["chart"] = name
        files |= {f"cluster/{name}.yaml": flux_kustomization(f"./{name}", name), f"{name}/release.yaml": release}
    return files


@pytest.mark.parametrize("is_bootstrapped", [True, False])
def test_a_bump_meets_only_the_objects_of_its_own_cluster(is_bootstrapped, site, repository):
    repository.commit(fleet(site.url, is_bootstrapped))
    repository.edit("apps/dev/release.yaml", "1.0.0", "2.0.0")
    change = change_since()
    assert (list(change.clusters), fields_of(change), warnings_of(change)) == (["dev"], LOSES_COLOUR, [])
    assert [one.data["metadata"]["name"] for one in objects_of(change)] == ["dev"]
    assert [bump.clusters for bump in change.bumps.values()] == [("dev",)]


def test_clusters_that_make_the_same_upgrade_share_it(site, repository):
    repository.commit(fleet(site.url))
    for name in CLUSTERS:
        repository.edit(f"apps/{name}/release.yaml", "1.0.0", "1.1.0" if name == "dev" else "2.0.0")
    upgrades, _ = distinct_upgrades(change_since(), has_resources=False)
    assert sorted([one.clusters for one in batch] for batch in batches(upgrades)) == [
        [["dev"]],
        [["prod-eu", "prod-us"]],
    ]


def test_a_cluster_that_is_renamed_or_retired_loses_nothing(site, repository):
    repository.commit(fleet(site.url))
    repository.git("mv", "clusters/dev", "clusters/test")
    repository.edit("clusters/test/sync.yaml", "clusters/dev", "clusters/test")
    renamed = change_since()
    repository.git("reset", "--hard")
    repository.git("rm", "-r", "clusters/dev")
    for change in (renamed, change_since()):
        assert (change.pairs, change.findings, warnings_of(change)) == ([], [], [])


def test_a_chart_is_fetched_only_if_the_change_can_affect_it(site, repository):
    repository.commit(many_releases(site.url))

    def unfetched():
        return [part for one in change_since().clusters.values() for part in one.objects.summary.unrendered]

    repository.edit("shop/widget.yaml", "size: 1", "size: 2")
    assert unfetched() == []
    repository.edit("widgets/release.yaml", "1.0.0", "1.1.0")
    assert unfetched() == []
    # Any chart may hold a Widget, and now that matters.
    repository.edit("widgets/release.yaml", "1.1.0", "2.0.0")
    assert [("`mirrors`" in part.remedy) for part in unfetched()] == [True] * 12


def test_a_release_is_found_through_a_source_or_values_that_change_in_another_folder(site, repository):
    reference = {
        "chartRef": {"kind": "OCIRepository", "name": "shared"},
        "valuesFrom": [{"kind": "ConfigMap", "name": "values"}],
    }
    files = {f"cluster/{name}.yaml": flux_kustomization(f"./{name}", name) for name in ("sources", "values", "app")}
    files |= {
        "sources/chart.yaml": source("OCIRepository", "shared", url=f"{site.registry}/widgets", ref={"tag": "1.0.0"}),
        "values/kustomization.yaml": {
            "namespace": "system",
            "configMapGenerator": [
                {"name": "values", "files": ["values.yaml"], "options": {"disableNameSuffixHash": True}}
            ],
        },
        "values/values.yaml": "crds: true\n",
        "app/release.yaml": helm_release(**reference),
    }
    repository.commit(files)
    repository.edit("sources/chart.yaml", "1.0.0", "2.0.0")
    assert fields_of(change_since()) == LOSES_COLOUR
    repository.git("checkout", ".")
    repository.edit("values/values.yaml", "true", "false")
    assert fields_of(change_since()) == [(["colour", "size"], None)]


def test_each_changed_file_has_a_status_and_one_that_does_not_parse_hides_no_other(site, repository):
    overlay = {"namespace": "prod", "resources": ["crd.yaml", "broken.yaml", "widget.yaml", f"{site.url}/absent.yaml"]}
    files = {
        "apps/crd.yaml": OLD,
        "apps/broken.yaml": resource("v1", "ConfigMap"),
        "apps/off.yaml": manifest({"size": 1}),
        "README.md": "a",
        "talos/versions.yaml": "version: 1.0.0\n",
        "tofu/main.tf": 'version = "1.0.0"\n',
    }
    repository.commit(
        files
        | {
            "cluster/apps.yaml": flux_kustomization("./apps"),
            "apps/kustomization.yaml": overlay,
            "apps/widget.yaml": widget("basket"),
        }
    )
    # A download that the change does not touch is no reason to doubt it.
    write_files({"apps/crd.yaml": NEW})
    assert warnings_of(change_since()) == []
    write_files(
        {
            "apps/broken.yaml": "apiVersion: v1\nkind: ConfigMap\ndata: a: b\n",
            "apps/off.yaml": manifest({}),
            "README.md": "b",
        }
    )
    for path in ("talos/versions.yaml", "tofu/main.tf"):
        repository.edit(path, "1.0.0", "2.0.0")
    change = change_since(ignore=("talos/**",))
    assert [str(one.location) for one in change.ledger.findings()] == ["apps/broken.yaml:3", "tofu/main.tf:1"]
    assert "`ignore`" in change.ledger.findings()[1].fix
    assert (fields_of(change), [one.data["metadata"]["namespace"] for one in objects_of(change)]) == (
        LOSES_COLOUR,
        ["prod"],
    )
    statuses = {file.path: file.status for file in change.files}
    assert [statuses[path] for path in files if "broken" not in path] == [
        "checked",
        "irrelevant",
        "irrelevant",
        "ignored",
        "unverified",
    ]


def test_references_to_a_version_that_goes_are_found_at_their_lines(repository):
    target = {"group": "example.com", "version": "v1", "kind": "Widget"}
    owned = resource("v1", "ConfigMap")
    owned["metadata"]["ownerReferences"] = [{"apiVersion": "example.com/v1", "kind": "Widget", "name": "a"}]
    checks = [{"apiVersion": f"example.com/{one}", "kind": "Widget", "name": one} for one in ("v1", "v2")]
    overlay = {
        "resources": ["crd.yaml", "owned.yaml"],
        "patches": [{"target": target, "patch": "[{op: remove, path: /a}]"}],
    }
    repository.commit(
        {
            "cluster/apps.yaml": flux_kustomization("./apps", healthChecks=checks),
            "apps/kustomization.yaml": overlay,
            "apps/crd.yaml": OLD,
            "apps/owned.yaml": owned,
        }
    )
    repository.edit("apps/crd.yaml", '"name": "v1"', '"name": "v2"')
    found = [(one.rule, one.location.file, one.fix) for one in change_since().findings]
    files = ("apps/kustomization.yaml", "apps/owned.yaml", "cluster/apps.yaml")
    assert sorted(found) == [("reference-unserved", file, "Name the version v2.") for file in files]


def test_the_top_of_another_source_is_not_the_top_of_this_repository(repository):
    upstream = source("OCIRepository", "manifests", url="oci://registry.example.com/flux", ref={"tag": "v2.4.0"})
    flux = flux_kustomization("./", "flux", sourceRef={"kind": "OCIRepository", "name": "manifests"})
    repository.commit(
        {
            "cluster/flux.yaml": [upstream, flux],
            "cluster/sync.yaml": flux_kustomization("./cluster", "cluster"),
            "cluster/apps.yaml": flux_kustomization("./apps", "apps"),
            "apps/basket.yaml": widget("basket"),
        }
    )
    repository.edit("apps/basket.yaml", "basket", "crate")
    assert [pair.node.name for pair in change_since().inputs] == ["Kustomization system/apps"]


@pytest.mark.parametrize(
    ("kind", "grant"),
    [
        ("ClusterRoleBinding", {"roleRef": {"kind": "ClusterRole", "name": "cluster-admin"}}),
        ("ClusterRole", {"rules": [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]}),
    ],
)
def test_an_operator_with_every_right_may_install_the_crds_that_are_named_like_it(kind, grant, repository):
    for name, api_version in (("Volume", "storehouse.io/v1"), ("Certificate", "cert-manager.io/v1")):
        write_files({f"{name}.yaml": resource(api_version, name)})
    pod = {"spec": {"containers": [{"name": "manager", "image": "acme/storehouse-manager:1.0.0"}]}}
    operator = resource("apps/v1", "Deployment", spec={"template": pod})
    repository.commit({"operator.yaml": [operator, resource("rbac.authorization.k8s.io/v1", kind, **grant)]})
    repository.edit("operator.yaml", "1.0.0", "2.0.0")
    [warning] = warnings_of(change_since())
    assert "may install the CRDs of Volume when it starts" in warning
