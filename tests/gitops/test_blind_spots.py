"""What cannot be seen through is a warning, and a pull request cannot reach past its repository."""

import json
import shutil
from pathlib import Path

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
from tests.support.malformed import malformed
from tests.support.sources import NEW, OLD, widget, write_files
from tests.support.web import Files, serving

SECRET = [{"kind": "Secret", "name": "values"}]


def unseen(url):
    """The first file holds 1.0.0, which becomes 2.0.0."""
    charts = {"charts.yaml": source("HelmRepository", url=url)}
    generated = application({"repoURL": url, "chart": "{{ chart }}", "targetRevision": "1.0.0"})
    return {
        "could not be rendered as it is after": {"a.yaml": helm_release("1.0.0-gone")} | charts,
        "HelmRepository widgets, is not in the repository": {"a.yaml": helm_release()},
        "without the values of Secret values": {"a.yaml": helm_release(valuesFrom=SECRET)} | charts,
        "does not say what is installed": {"a.yaml": helm_release(">=1.0.0")} | charts,
        "defined in more than one way": {"a.yaml": helm_release(), "b.yaml": source("HelmRepository", url="x")}
        | charts,
        "its plugin is not run": {"a.yaml": application({"path": "x", "plugin": {}, "targetRevision": "1.0.0"})},
        "its scmProvider generator asks a git host": {
            "a.yaml": resource(
                "argoproj.io/v1alpha1",
                "ApplicationSet",
                spec={"generators": [{"scmProvider": {}}], "template": generated},
            )
        },
        "Subscription system/widgets changed": {
            "a.yaml": resource("operators.coreos.com/v1alpha1", "Subscription", spec={"startingCSV": "w.v1.0.0"})
        },
        "HelmChart system/widgets changed": {
            "a.yaml": resource("helm.cattle.io/v1", "HelmChart", spec={"chart": "w", "version": "1.0.0"})
        },
        "nothing was rendered from this source": {"a.yaml": source("OCIRepository", url="x", ref={"tag": "1.0.0"})},
        "in no repository that the helmfile lists": {
            "helmfile.yaml": "releases:\n- {name: w, chart: acme/widgets, version: 1.0.0}\n"
        },
        "main.tf:2 This file": {"main.tf": 'resource "helm_release" "w" {\n  version = "1.0.0"\n}\n'},
        "install.sh:1 This file": {"install.sh": "V=1.0.0\nhelm upgrade w acme/widgets --version $V\n"},
        "versions.yaml:1 This file": {"versions.yaml": "widgets: 1.0.0\n"},
        "crd.yaml:3 This file": {"crd.yaml": "kind: CustomResourceDefinition\n{{ if .x }}\na: 1.0.0\n{{ end }}\n"},
        "a.yaml:3": {"a.yaml": "apiVersion: v1\nkind: [1.0.0\n"},
    }


@pytest.mark.parametrize("expected", unseen(""))
def test_a_change_that_may_hide_crds_is_never_a_quiet_pass(expected, site, repository):
    files = unseen(site.url)[expected]
    repository.commit(files)
    repository.edit(next(iter(files)), "1.0.0", "2.0.0")
    change = change_since()
    assert change.pairs == []
    assert [expected in warning for warning in warnings_of(change)] == [True], warnings_of(change)


def test_changes_that_cannot_bear_on_crds_are_quiet(repository):
    files = {
        "README.md": "helm upgrade --version 1.0.0\n",
        ".github/workflows/ci.yaml": "version: 1.0.0\n",
        "package.json": '{"version": "1.0.0"}',
        "app.yaml": resource("apps/v1", "Deployment", spec={"image": "app:1.0.0"}),
    }
    repository.commit(files | {"broken.yaml": helm_release()})
    for file in files:
        repository.edit(file, "1.0.0", "2.0.0")
    assert warnings_of(change_since()) == []


def test_a_side_that_does_not_render_is_no_removal(site, repository):
    repository.commit({"a.yaml": helm_release(), "charts.yaml": source("HelmRepository", url=site.url)})
    edited = repository.edit("a.yaml", "1.0.0", "9.0.0")
    change = change_since()
    assert (change.pairs, [str(one.location) for one in change.ledger.findings()]) == ([], [edited])
    assert [bump.is_complete for bump in change.bumps.values()] == [False]


def test_an_overlay_that_does_not_build_is_read_as_written_and_warned_of(repository):
    overlay = {"resources": ["crds.yaml", "missing.yaml"]}
    repository.commit({"ops/crds.yaml": OLD, "ops/kustomization.yaml": overlay, "release.yaml": helm_release()})
    write_files({"ops/crds.yaml": NEW})
    change = change_since()
    assert fields_of(change) == LOSES_COLOUR
    assert [one.rule for one in change.ledger.findings()] == ["change-unchecked"]
    assert {str(part.location) for part in change.clusters[""].objects.summary.unrendered if part.is_any_kind} == {
        "ops/kustomization.yaml:1",
        "release.yaml:1",
    }


def test_crds_that_an_overlay_lets_go_of_are_warned_of_although_their_file_stays(repository):
    overlay = {"resources": ["shop.yaml", "crds.yaml"]}
    repository.commit({"crds.yaml": OLD, "shop.yaml": widget("basket"), "kustomization.yaml": overlay})
    write_files({"kustomization.yaml": {"resources": ["shop.yaml"]}})
    [warning] = warnings_of(change_since())
    assert "may delete widgets.example.com" in warning


def test_a_changed_submodule_is_warned_of(repository):
    repository.commit({})
    for commit in "12":
        repository.git("update-index", "--add", "--cacheinfo", f"160000,{commit * 40},vendor")
        repository.git("commit", "--quiet", "--message=submodule")
    Path("vendor").mkdir()
    [warning] = warnings_of(change_since("HEAD~"))
    assert "submodule" in warning


def test_a_link_inside_the_repository_is_followed(repository):
    write_files({"vendor/crds.txt": OLD})
    Path("crds.yaml").symlink_to("vendor/crds.txt")
    Path("loop").symlink_to(".")
    repository.commit({})
    write_files({"vendor/crds.txt": NEW})
    assert fields_of(change_since()) == LOSES_COLOUR


def reaching(outside):
    far = "../" * 20 + str(outside)
    chart = {"apiVersion": "v2", "name": "a", "version": "0.1.0"}
    plugin = resource("example.com/v1", "Run")
    plugin["metadata"]["annotations"] = {"config.kubernetes.io/function": f"exec: {{path: {outside}/run}}"}
    return [
        {"kustomization.yaml": {"resources": [far]}},
        {"kustomization.yaml": {"Resources": [far]}},
        {"kustomization.yaml": {"resources": [f"{outside}/crds.yaml"]}},
        {"kustomization.yaml": {"resources": [f"file://{outside}//?ref=main"]}},
        {"kustomization.yaml": {"configMapGenerator": [{"name": "a", "files": [f"{far}/crds.yaml"]}]}},
        {"kustomization.yaml": {"generators": ["run.yaml"]}, "run.yaml": plugin},
        {"a/Chart.yaml": umbrella(f"file://{outside}/chart")},
        {"a/Chart.yaml": umbrella(f"file://{far}/chart")},
        {"a.yaml": flux_kustomization(far)},
        {"a.yaml": flux_kustomization("b", components=[far]), "b/c.yaml": widget("a")},
        {"a.yaml": application({"repoURL": f"file://{outside}", "path": ".", "targetRevision": "v1.0.0"})},
        {"a.yaml": application({"repoURL": f"ext::{outside}/run", "path": ".", "targetRevision": "v1.0.0"})},
        {"a.yaml": application({"repoURL": "http://127.0.0.1:1/a", "targetRevision": f"--upload-pack={outside}/run"})},
        {"a.yaml": application({"path": "b", "helm": {"valueFiles": [f"{far}/crds.yaml"]}}), "b/Chart.yaml": chart},
        {"a.yaml": helm_release(), "b.yaml": source("HelmRepository", url=str(outside))},
    ]


def test_kustomize_fetches_nothing_that_a_plugin_names(repository, tmp_path):
    def builtin(kind, name, **settings):
        local = {"config.kubernetes.io/local-config": "true"}
        return {"apiVersion": "builtin", "kind": kind, "metadata": {"name": name, "annotations": local}} | settings

    def patch(name, address):
        return builtin("PatchTransformer", name, Path=address, target={"kind": "Widget"})

    fields = ("file", "inline", "built", "download")
    patches = {f"{name}.json": [{"op": "add", "path": f"/spec/{name}", "value": 1}] for name in fields}
    with serving(Files, folder=tmp_path) as named, serving(Files, folder=tmp_path) as mirror:
        write_files(patches | {"plugin.yaml": patch("download", f"{named.url}/download.json")}, tmp_path)
        readdress = [{"op": "replace", "path": "/Path", "value": f"{named.url}/built.json"}]
        inline = json.dumps(patch("inline", f"{named.url}/inline.json"), indent=1)
        files = {
            "a/kustomization.yaml": {
                "resources": ["widget.yaml"],
                "generators": ["generator.yaml"],
                "transformers": ["file.yaml", inline, "plugins", f"{named.url}/plugin.yaml"],
            },
            "a/widget.yaml": widget("basket"),
            "a/generator.yaml": builtin("ConfigMapGenerator", "a", files=[f"a={named.url}/file.json"]),
            "a/file.yaml": patch("file", f"{named.url}/file.json"),
            "a/plugins/kustomization.yaml": {
                "resources": ["built.yaml"],
                "patches": [{"patch": json.dumps(readdress), "target": {"name": "built"}}],
            },
            "a/plugins/built.yaml": patch("built", "harmless.json"),
        }
        repository.commit({})
        write_files(files | {"sync.yaml": flux_kustomization("a")})
        change = change_since(mirrors={named.url: mirror.url})
    assert (warnings_of(change), named.requests) == ([], [])
    assert [one.data["spec"].keys() >= set(fields) for one in objects_of(change)] == [True]


@pytest.mark.parametrize("case", range(len(reaching(""))))
def test_a_pull_request_neither_reads_outside_the_repository_nor_runs_a_program(case, repository, tmp_path):
    outside = type(repository)(tmp_path / "outside")
    files = {"crds.yaml": OLD, "kustomization.yaml": {"resources": ["crds.yaml"]}, "run": '#!/bin/sh\ntouch "$0.ran"\n'}
    outside.commit(files | operator_chart("chart", "1.0.0", OLD) | operator_chart("widgets", "1.0.0", OLD))
    outside.git("tag", "v1.0.0")
    (outside.root / "run").chmod(0o755)
    repository.commit({})
    write_files(reaching(outside.root)[case])
    change = change_since()
    assert (change.pairs, (outside.root / "run.ran").exists()) == ([], False)
    assert any("could not be rendered" in warning for warning in warnings_of(change))


def test_a_link_out_of_the_repository_is_not_followed(repository, tmp_path):
    write_files({"outside/crds.yaml": OLD}, tmp_path)
    repository.commit({"folder/crds.yaml": "a: b\n"})
    shutil.rmtree("folder")
    Path("folder").symlink_to(tmp_path / "outside")
    Path("file.yaml").symlink_to("../outside/crds.yaml")
    change = change_since()
    assert (change.pairs, [one.location.file for one in change.ledger.findings()]) == ([], ["file.yaml", "folder"])


def test_names_and_versions_with_a_leading_dash_reach_helm_as_text(site, repository):
    repository.commit({})
    chart = {"repoURL": site.url, "chart": "--help", "targetRevision": "--help", "helm": {"releaseName": "--help"}}
    own = {"path": "--help", "helm": {"parameters": [{"name": "--help", "value": "a,b"}, {"name": "crds", "value": 1}]}}
    write_files({"a.yaml": application(chart), "-b.yaml": application(own)} | operator_chart("--help", "1.0.0", OLD))
    change = change_since()
    assert fields_of(change) == [(None, ["colour", "size"])]
    assert ["could not be rendered" in warning for warning in warnings_of(change)] == [True]


def test_no_malformed_deployer_crashes_the_search(repository, monkeypatch, tmp_path):
    # With git alone on PATH, whatever would be rendered fails at once, so hundreds of cases fit in one run.
    (tmp_path / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path))
    helm = {"valueFiles": ["$r/a"], "values": "a", "parameters": [{"name": "a", "value": "b"}]}
    folder = application({"repoURL": "a", "path": "a", "ref": "r", "helm": helm, "directory": {"include": "*"}})
    post_build = {"substitute": {"a": "b"}, "substituteFrom": SECRET}
    generators = [{"list": {"elements": [{"a": "b"}]}}]
    sound = [
        helm_release(valuesFrom=SECRET),
        helm_release(chartRef={"kind": "OCIRepository", "name": "widgets"}),
        flux_kustomization("a", source="other", components=["b"], postBuild=post_build),
        folder,
        resource("argoproj.io/v1alpha1", "ApplicationSet", spec={"generators": generators, "template": folder}),
    ]
    overlay = {"resources": ["a"], "patches": [{"path": "a"}], "helmCharts": [{"name": "a", "valuesFile": "a"}]}
    spoilt = [one for data in sound for one in malformed(data, (None, -1, [[]]))]
    repository.commit({"a/b.yaml": widget("a")})
    write_files({f"{number}.yaml": one for number, one in enumerate(spoilt)})
    write_files(
        {f"k{number}/kustomization.yaml": one for number, one in enumerate(malformed(overlay, (None, -1, [[]])))}
    )
    write_files({f"c{number}/Chart.yaml": one for number, one in enumerate(malformed(umbrella("file://../a")))})
    assert change_since().ledger.count("changes").unverified > len(spoilt) / 2


def test_a_file_is_found_however_its_key_is_spelt(repository):
    patch = {"Path": "patch.yaml", "target": {"kind": "ConfigMap"}}
    files = {"a.yaml": resource("v1", "ConfigMap"), "patch.yaml": "- {op: add, path: /data, value: {a: old}}\n"}
    repository.commit(files | {"kustomization.yaml": {"resources": ["a.yaml"], "patches": [patch]}})
    repository.edit("patch.yaml", "old", "new")
    change = change_since()
    assert warnings_of(change) == []
    assert [one.data["data"] for pair in change.inputs for one in pair.new.documents] == [{"a": "new"}]
