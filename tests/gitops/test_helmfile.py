"""The real helmfile gives the releases, and a pull request gets nothing else out of it."""

import json

import pytest

from seatrial.model.source import HelmfileOptions
from seatrial.programs import landlock
from tests.support.command import seatrial
from tests.support.gitops import LOSES_COLOUR, change_since, fields_of, helm_release, objects_of, source, warnings_of
from tests.support.rendering import deployed
from tests.support.sources import widget, write_files
from tests.support.tools import path_with
from tests.support.web import Files, serving

OWN = "https://git.example.com/fleet"
ECHO = {
    "echo/Chart.yaml": "apiVersion: v2\nname: echo\nversion: 1.0.0\n",
    "echo/templates/a.yaml": "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n"
    "data: {a: {{ toJson .Values | quote }}}\n",
}
FLEET = """environments:
  staging:
    values: [staging.yaml]
  prod:
    values: [prod.yaml]
---
repositories:
- {name: acme, url: "REGISTRY", oci: true}
helmfiles:
- path: shop/helmfile.yaml
  values: [{stage: {{ .Environment.Name }} }]
releases:
- name: widgets
  namespace: ops
  chart: acme/widgets
  version: {{ .Values.pin }}
  values: [widgets.yaml.gotmpl]
- {name: spare, chart: acme/absent, condition: spare.enabled}
"""
RELEASES = """releases:
- name: plain
  chart: ./echo
  values: [{a: 1, b: 1}, values.yaml]
  set: [{name: c, value: "x,y"}, {name: d, values: [1, 2]}, {name: e, file: values.yaml}]
- {name: secret, chart: ./echo, values: [{a: {b: "ref+file://values.yaml"}}], secrets: [sealed.yaml, ../elsewhere.yaml]}
- {name: exec, chart: ./echo, values: [exec.yaml.gotmpl]}
- {name: variable, chart: ./echo, values: [variable.yaml.gotmpl]}
- {name: hook, chart: ./echo, hooks: [{events: [prepare], command: "false"}]}
- {name: patched, chart: ./echo, strategicMergePatches: [{kind: ConfigMap}]}
"""


@pytest.fixture(autouse=True)
def helmfile(repository, monkeypatch):
    monkeypatch.setenv("PATH", path_with("helm", "helmfile", "kustomize"))


def test_a_release_that_only_repeats_the_bump_of_flux_is_left_to_flux(site, repository):
    def files(version):
        def release(name, **more):
            spec = {"name": name, "namespace": "system", "chart": "acme/widgets", "version": version}
            return json.dumps(spec | {"postRenderer": "yq"} | more)

        listed = {
            "a": release("widgets"),
            "b": release("other"),
            "c": release("edited", values=[{"size": version[2]}]),
            "d": release("elsewhere", kubeContext="prod"),
        }
        flux = [helm_release(version) for _ in range(3)]
        for one, name in zip(flux, ("widgets", "edited", "elsewhere"), strict=True):
            one["metadata"]["name"] = name
        top = f"repositories:\n- {{name: acme, url: {site.url}}}\nreleases:\n"
        return {f"{folder}/helmfile.yaml": f"{top}- {line}\n" for folder, line in listed.items()} | {"flux.yaml": flux}

    repository.commit(files("1.0.0") | {"charts.yaml": source("HelmRepository", url=site.url)})
    write_files(files("1.1.0"))
    change = change_since()
    assert change.not_checked == ["a first install by helmfile release system/widgets, which Flux upgrades"]
    warned = " ".join(warnings_of(change))
    assert [name for name in ("widgets", "other", "edited", "elsewhere") if f"system/{name}" not in warned] == [
        "widgets"
    ]


def values_of(node):
    return json.loads(node.documents[0].data["data"]["a"])


def test_a_bump_in_one_environment_is_a_helm_upgrade_that_meets_its_own_objects(site, repository):
    repository.commit(
        {
            "helmfile.yaml.gotmpl": FLEET.replace("REGISTRY", site.registry.removeprefix("oci://")),
            "staging.yaml": "spare: {enabled: false}\npin: 1.0.0\n",
            "prod.yaml": "spare: {enabled: false}\npin: 1.0.0\n",
            "widgets.yaml.gotmpl": 'crds: {{ readFile "switch.txt" }}\n',
            "switch.txt": "true",
            # It is a template, as each helmfile was before version 1.
            "shop/helmfile.yaml": "releases:\n- name: shop\n  chart: ./{{ .Values.stage }}\n{{ if false }}{{ end }}\n",
            "shop/staging/a.yaml": widget("staging"),
            "shop/prod/a.yaml": widget("prod"),
        }
    )
    edited = repository.edit("staging.yaml", "1.0.0", "2.0.0")
    change = change_since()
    assert (fields_of(change), warnings_of(change), list(change.clusters)) == (LOSES_COLOUR, [], ["staging"])
    assert [one.data["metadata"]["name"] for one in objects_of(change)] == ["staging"]
    assert [str(bump.location) for bump in change.bumps.values()] == [edited]
    (upgrade,) = change.clusters["staging"].upgrades
    assert (upgrade.change.new.install.namespace, upgrade.change.new.install.name) == ("ops", "widgets")


def test_only_the_release_that_needs_more_than_is_allowed_is_in_doubt(repository, monkeypatch):
    monkeypatch.setenv("TOKEN", "of the user")
    files = {
        "helmfile.yaml": RELEASES,
        "values.yaml": "b: 2",
        "sealed.yaml": "password: ENC[AES256_GCM,data:x]\nsops: {mac: x}\n",
        "exec.yaml.gotmpl": 'a: {{ exec "/bin/sh" (list "-c" "echo ran $TOKEN") }}',
        "variable.yaml.gotmpl": 'a: {{ requiredEnv "STAGE" }}\nb: {{ env "TOKEN" | quote }}',
    }
    repository.commit(ECHO | files)
    nodes = {name.split()[-1]: node for name, node in deployed(OWN, variables={"STAGE": "prod"}).items()}
    assert values_of(nodes["plain"]) == {"a": 1, "b": 2, "c": "x,y", "d": [1, 2], "e": "b: 2"}
    assert nodes["plain"].deployable.missing_values == ()
    assert [one.target for one in nodes["secret"].deployable.missing_values] == ["", "a.b", "password"]
    assert "it needs exec" in nodes["exec"].rendering.failure
    assert "helmfile.allow" in nodes["exec"].deployable.remedy
    assert values_of(nodes["variable"]) == {"a": "prod", "b": ""}
    assert "TOKEN" in nodes["variable"].deployable.missing_values[0].cause
    assert nodes["hook"].deployable.caveat == "its hooks were not run"
    assert "strategicMergePatches" in nodes["patched"].rendering.failure

    lines = RELEASES.splitlines()
    repository.commit({"helmfile.yaml": "\n".join([lines[0], lines[6], lines[5].partition(", secrets")[0] + "}"])})
    assert values_of(deployed(OWN, helmfile=HelmfileOptions(allows_exec=True))["helmfile release exec"]) == {"a": "ran"}
    nodes = deployed(OWN, helmfile=HelmfileOptions(allows_exec=True, allows_secrets=True))
    assert values_of(nodes["helmfile release secret"]) == {"a": {"b": "b: 2"}}


def test_a_pull_request_reaches_no_file_variable_program_or_server_through_helmfile(repository, tmp_path):
    private, ran = tmp_path / "private.yaml", tmp_path / "ran"
    private.write_text("name: not-for-the-report\n")

    def named(template):
        return f"releases:\n- name: a\n  chart: absent/{template}\n"

    with serving(Files, folder=tmp_path) as server:
        address = server.url.removeprefix("http://")
        attempts = [
            named(f'{{{{ readFile "{private}" | b64enc }}}}'),
            named(f'{{{{ printf "ref%sfile://{private}#/name" "+" | fetchSecretValue }}}}'),
            named(
                f'{{{{ printf "ref%shttpjson://{address}/private.yaml?insecure=true#/name" "+" | fetchSecretValue }}}}'
            ),
            f"values: [{private}]\n---\n" + named("{{ .Values.name }}"),
            named('x{{ env "TOKEN" }}'),
            f"helmfiles: [{server.url}/private.yaml]\n",
            named("a") + f'hooks: [{{"events": [prepare], command: /usr/bin/touch, args: [{ran}]}}]\n',
        ]
        repository.commit({})
        repository.commit({f"{number}/helmfile.yaml.gotmpl": text for number, text in enumerate(attempts)})
        result = seatrial("check", "--changed-since=HEAD~", "-o", "json", env={"TOKEN": "not-for-the-report"})
        assert server.requests == []
    findings = result.json()["findings"]
    assert {one["location"]["file"][0] for one in findings if one["unverified"]} == set("0123456"), findings
    assert "not-for-the-report" not in result.stdout + result.stderr
    assert "permission denied" in findings[0]["message"]
    assert not ran.exists()


def test_a_folder_of_helmfiles_below_the_top_is_one_helmfile(repository):
    files = {f"bootstrap/helmfile.d/{name}.yaml": f"releases: [{{name: {name}, chart: ../../echo}}]" for name in "ab"}
    repository.commit(ECHO | files)
    assert {name: len(node.documents) for name, node in deployed(OWN).items()} == {
        f"helmfile release {name}": 1 for name in "ab"
    }


def test_without_landlock_helmfile_is_not_run(repository, monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    repository.commit(ECHO | {"helmfile.yaml": "releases: [{name: a, chart: ./echo}]\n"})
    repository.edit("helmfile.yaml", "name: a", "name: b")
    (warning,) = warnings_of(change_since())
    assert "only on Linux with Landlock" in warning


def test_a_release_is_uninstalled_by_installed_false_and_not_by_leaving_the_file(repository):
    releases = "releases:\n- {name: a, chart: ./a, installed: true}\n"
    files = {"helmfile.yaml": releases + "- {name: b, chart: ./b}\n"}
    for name in "ab":
        files[f"{name}/Chart.yaml"] = f"apiVersion: v2\nname: {name}\nversion: 1.0.0\n"
        files[f"{name}/templates/a.yaml"] = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
    repository.commit(files)
    (repository.root / "helmfile.yaml").write_text(releases.replace("true", "false"))
    assert [(one.rule, one.object.name) for one in change_since().findings] == [("release-deletes-data", "a")]


def test_a_bump_does_not_name_the_other_releases_that_cannot_be_rendered(repository):
    values = """['{{ requiredEnv "TOP" }}/values.yaml']"""
    releases = [f"- {{name: {name}, chart: ./echo, version: 1.0.{n}, values: {values}}}" for n, name in enumerate("ab")]
    repository.commit(ECHO | {"helmfile.yaml.gotmpl": "\n".join(["releases:", *releases])})
    repository.edit("helmfile.yaml.gotmpl", "1.0.1", "2.0.0")
    (warning,) = warnings_of(change_since())
    assert "helmfile release b changed" in warning
    assert "it needs the variables TOP" in warning
