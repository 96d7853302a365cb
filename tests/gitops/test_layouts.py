"""Each way in which a repository can name an operator's version, with real git, helm and kustomize."""

import json
import shutil

import pytest

from tests.support.gitops import (
    LOSES_COLOUR,
    application,
    change_since,
    fields_of,
    flux_kustomization,
    helm_release,
    objects_of,
    operator_chart,
    resource,
    source,
    umbrella,
    warnings_of,
)
from tests.support.sources import NEW, OLD, widget, write_files

CRDS_ON = {"valuesObject": {"crds": True}}
OWN = "https://git.example.com/platform/fleet.git"


def layouts(url, registry):
    """The version 1.0.0 is in `bump`, or in the first file."""
    charts = {"sources/charts.yaml": source("HelmRepository", url=url)}
    published = {"repoURL": url, "chart": "widgets", "targetRevision": "1.0.0"}
    upstream = f"{url}/acme/widgets"
    patch = {"apiVersion": "helm.toolkit.fluxcd.io/v2", "kind": "HelmRelease"}
    patch |= {"metadata": helm_release()["metadata"], "spec": {"chart": {"spec": {"version": "1.0.0"}}}}
    template = application(published | {"targetRevision": "{{ .version }}", "helm": CRDS_ON})
    variables = {"substituteFrom": [{"kind": "ConfigMap", "name": "versions"}]}
    generator = {"name": "values", "files": ["values.yaml=../shared/values.yaml"]}
    generator |= {"options": {"disableNameSuffixHash": True}}
    from_git = {"chart": "./chart", "sourceRef": {"kind": "GitRepository", "name": "widgets"}}
    inflated = {"name": "widgets", "repo": url, "version": "1.0.0", "valuesInline": {"crds": True}}
    return {
        "flux": {"release.yaml": helm_release()} | charts,
        "flux, OCIRepository": {
            "source.yaml": source("OCIRepository", url=f"{registry}/widgets", ref={"tag": "1.0.0"}),
            "release.yaml": helm_release(chartRef={"kind": "OCIRepository", "name": "widgets"}),
        },
        "flux, version in an overlay's patch": {
            "prod/version.yaml": patch,
            "prod/kustomization.yaml": {"resources": ["../base"], "patches": [{"path": "version.yaml"}]},
            "base/kustomization.yaml": {"resources": ["release.yaml"]},
            "base/release.yaml": helm_release("1.1.0"),
        }
        | charts,
        "flux, version in a variable": {
            "clusters/prod/versions.yaml": resource("v1", "ConfigMap", "versions", data={"WIDGETS": "1.0.0"}),
            "clusters/prod/apps.yaml": flux_kustomization("./apps", postBuild=variables),
            "clusters/prod/sync.yaml": flux_kustomization("./clusters/prod", "flux-system"),
            "clusters/prod/shop.yaml": flux_kustomization("./shop", "shop"),
            "apps/release.yaml": helm_release("${WIDGETS}"),
        }
        | charts,
        "flux, values from a generated ConfigMap": {
            "app/release.yaml": helm_release(valuesFrom=[{"kind": "ConfigMap", "name": "values"}]),
            "app/kustomization.yaml": {"resources": ["release.yaml"], "configMapGenerator": [generator]},
            "shared/values.yaml": "crds: true\n",
        }
        | charts,
        "flux, CRDs from a git tag": {
            "source.yaml": source("GitRepository", url=upstream, ref={"tag": "v1.0.0"}),
            "crds.yaml": flux_kustomization("./crd", source="widgets"),
        },
        "flux, chart from a git tag": {
            "source.yaml": source("GitRepository", url=upstream, ref={"tag": "v1.0.0"}),
            "release.yaml": helm_release(chart={"spec": from_git}),
        },
        "argo, parameters": {
            "app.yaml": application(published | {"helm": {"parameters": [{"name": "crds", "value": "true"}]}})
        },
        "argo, registry and a values file in the chart": {
            "app.yaml": application(
                published | {"repoURL": registry.removeprefix("oci://"), "helm": {"valueFiles": ["with-crds.yaml"]}}
            )
        },
        "argo, values from a second source": {
            "app.yaml": application(
                published | {"helm": {"valueFiles": ["$fleet/values/widgets.yaml"]}}, {"repoURL": OWN, "ref": "fleet"}
            ),
            "values/widgets.yaml": "crds: true\n",
        },
        "argo, git tag": {"app.yaml": application({"repoURL": upstream, "path": "crd", "targetRevision": "v1.0.0"})},
        "argo, ApplicationSet": {
            "set.yaml": resource(
                "argoproj.io/v1alpha1",
                "ApplicationSet",
                spec={
                    "goTemplate": True,
                    "generators": [{"list": {"elements": [{"version": "1.0.0"}]}}],
                    "template": template,
                },
            )
        },
        "argo, app of apps": {
            "apps/values.yaml": "version: 1.0.0\n",
            "apps/Chart.yaml": "apiVersion: v2\nname: apps\nversion: 0.1.0\n",
            "apps/templates/app.yaml": json.dumps(template).replace(".version", ".Values.version"),
            "root.yaml": application({"repoURL": OWN, "path": "apps"}),
            "shop.yaml": application({"repoURL": OWN, "path": "shop"}, name="shop"),
        },
        "dependency": {"ops/Chart.yaml": umbrella(url), "ops/values-prod.yaml": "widgets: {crds: true}\n"},
        "dependency, locked": {
            "ops/Chart.lock": umbrella(url),
            "ops/Chart.yaml": umbrella(url, "*"),
            "ops/values.yaml": "widgets: {crds: true}\n",
        },
        "dependency, with a stale copy": {"ops/Chart.yaml": umbrella(url), "ops/values.yaml": "widgets: {crds: true}\n"}
        | operator_chart("ops/charts/widgets", "1.0.0", OLD),
        "kustomize, file": {"ops/kustomization.yaml": {"resources": [f"{url}/download/v1.0.0/crds.yaml"]}},
        "kustomize, git": {"ops/kustomization.yaml": {"resources": [f"{upstream}/crd?ref=v1.0.0"]}},
        "kustomize, chart": {"ops/kustomization.yaml": {"helmCharts": [inflated]}},
    }


@pytest.mark.parametrize("layout", layouts("", ""))
def test_a_bump_is_found_at_the_line_that_was_edited(layout, site, repository):
    files = layouts(site.url, site.registry)[layout]
    repository.commit(files | {"shop/widget.yaml": widget("basket")})
    edited = repository.edit(next(iter(files)), "1.0.0", "2.0.0")
    change = change_since()
    assert warnings_of(change) == []
    assert fields_of(change) == LOSES_COLOUR
    assert str(change.pairs[0].new.origin.start) == edited
    assert [str(one.origin.locate(("spec", "colour"))) for one in objects_of(change)] == ["shop/widget.yaml:7"]


def test_each_side_is_rendered_with_its_own_values(site, repository):
    repository.commit(layouts(site.url, "")["flux, values from a generated ConfigMap"])
    repository.edit("shared/values.yaml", "true", "false")
    assert fields_of(change_since()) == [(["colour", "size"], None)]


def test_a_chart_that_did_not_change_is_not_downloaded(site, repository):
    repository.commit({"a/" + name: data for name, data in layouts(site.url, "")["flux"].items()})
    write_files({"shop/ingress.yaml": resource("networking.k8s.io/v1", "Ingress")})
    site.requests.clear()
    change = change_since()
    assert (len(change.files), change.pairs, change.ledger.findings(), site.requests) == (1, [], [], [])


def test_vendored_crds_are_paired_although_their_file_moves(repository):
    repository.commit({"vendor/v1/crds.yaml": OLD})
    repository.git("mv", "vendor/v1", "vendor/v2")
    assert fields_of(change_since()) == []
    write_files({"vendor/v2/crds.yaml": NEW})
    assert fields_of(change_since()) == LOSES_COLOUR
    shutil.rmtree("vendor")
    assert fields_of(change_since()) == [(["colour", "size"], None)]


def test_a_cluster_that_catches_up_with_another_is_an_upgrade(site, repository):
    files = {"charts.yaml": source("HelmRepository", url=site.url)}
    repository.commit(files | {"staging/release.yaml": helm_release("2.0.0"), "prod/release.yaml": helm_release()})
    repository.edit("prod/release.yaml", "1.0.0", "2.0.0")
    assert fields_of(change_since()) == LOSES_COLOUR


def test_a_second_installer_is_compared_with_the_crd_that_it_overwrites(site, repository):
    repository.commit(layouts(site.url, "")["flux"])
    write_files({"crds.yaml": NEW})
    assert fields_of(change_since()) == LOSES_COLOUR


def test_what_the_base_branch_did_since_is_not_part_of_the_change(repository):
    repository.commit({"crds.yaml": OLD})
    repository.git("branch", "topic")
    repository.commit({"crds.yaml": NEW})
    repository.git("switch", "--quiet", "topic")
    repository.commit({"shop.yaml": widget("basket")})
    assert (len(change_since("main").files), change_since("main").pairs) == (1, [])


def test_objects_come_rendered_from_overlays_and_charts_and_point_at_their_files(repository):
    patch = {"target": {"kind": "Widget"}, "patch": "- {op: replace, path: /spec/size, value: 5}"}
    repository.commit(
        {
            "crds.yaml": OLD,
            "base/widget.yaml": widget("patched"),
            "base/kustomization.yaml": {"resources": ["widget.yaml"]},
            "sync.yaml": flux_kustomization("./base", patches=[patch]),
            "chart/Chart.yaml": "apiVersion: v2\nname: shop\nversion: 0.1.0\n",
            "chart/templates/widget.yaml": widget("templated").replace("size: 1", "size: {{ .Values.size }}"),
            "app.yaml": application({"repoURL": OWN, "path": "chart", "helm": {"values": "size: 7"}}),
        }
    )
    write_files({"crds.yaml": NEW})
    found = [
        (str(one.origin.locate(("spec", "colour"))), one.data["spec"]["size"]) for one in objects_of(change_since())
    ]
    assert sorted(found) == [("base/widget.yaml:7", 5), ("chart/templates/widget.yaml:7", 7)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_are_read_however_they_are_saved(encoding, site, repository):
    def saved(data):
        return f"# A comment\n---\n---\n{json.dumps(data, indent=1)}\n".replace("\n", "\r\n").encode(encoding)

    repository.commit({"charts.yaml": saved(source("HelmRepository", url=site.url)), "a.yaml": saved(helm_release())})
    write_files({"a.yaml": saved(helm_release("2.0.0"))})
    assert fields_of(change_since()) == LOSES_COLOUR


def test_kustomizations_that_each_name_the_whole_repository_are_followed_once(repository):
    repository.commit({"crds.yaml": OLD})
    repository.commit({"sync.yaml": [flux_kustomization("./", f"tenant-{number}") for number in range(12)]})
    write_files({"crds.yaml": NEW})
    assert {str(one) for one in fields_of(change_since())} == {str(LOSES_COLOUR[0])}


def test_the_folder_of_a_release_that_is_no_longer_used_is_no_downgrade(repository):
    repository.commit({"v1/crds.yaml": OLD, "v2/crds.yaml": NEW, "sync.yaml": flux_kustomization("./v1")})
    repository.edit("sync.yaml", "./v1", "./v2")
    assert fields_of(change_since()) == LOSES_COLOUR


def test_a_kustomization_is_followed_through_an_artifact_to_the_folder_that_it_copies(repository):
    artifact = {"name": "shop", "copy": [{"from": "@fleet/apps/**", "to": "@artifact/"}]}
    spec = {"sources": [{"alias": "fleet", "kind": "GitRepository", "name": "flux-system"}], "artifacts": [artifact]}
    reference = {"kind": "ExternalArtifact", "name": "shop"}
    repository.commit(
        {
            "crds.yaml": OLD,
            "apps/shop/widget.yaml": widget("basket"),
            "artifacts.yaml": resource("source.extensions.fluxcd.io/v1beta1", "ArtifactGenerator", spec=spec),
            "sync.yaml": flux_kustomization("./shop", sourceRef=reference, targetNamespace="store"),
        }
    )
    write_files({"crds.yaml": NEW})
    change = change_since()
    assert warnings_of(change) == []
    assert "store" in [one.data["metadata"].get("namespace") for one in objects_of(change)]


def test_a_source_that_each_cluster_defines_is_taken_from_the_nearest_folder(site, repository):
    for cluster, url in (("prod", site.url), ("staging", f"{site.url}/other")):
        write_files({f"clusters/{cluster}/charts.yaml": source("HelmRepository", url=url)})
    repository.commit({"clusters/prod/release.yaml": helm_release()})
    repository.edit("clusters/prod/release.yaml", "1.0.0", "2.0.0")
    change = change_since()
    assert (warnings_of(change), fields_of(change)) == ([], LOSES_COLOUR)
