"""What Argo CD's objects mean for a check. test_real_argo_cd.py holds the rendering to the real controllers."""

import base64

import pytest

from seatrial.gitops import globs
from seatrial.gitops.argo_sync import sync_policy
from seatrial.model.source import ArgoCluster
from tests.support.argo_cd import argo_object
from tests.support.gitops import (
    LOSES_COLOUR,
    change_since,
    fields_of,
    objects_of,
    operator_chart,
    umbrella,
    warnings_of,
)
from tests.support.rendering import deployed
from tests.support.sources import NEW, OLD, widget, write_files

OWN = "https://git.example.com/fleet"
CLUSTER = {"argocd.argoproj.io/secret-type": "cluster"}
FINALIZERS = ["resources-finalizer.argocd.argoproj.io/background"]
NAMESPACE = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}}


@pytest.fixture(autouse=True)
def remote(repository):
    repository.git("remote", "add", "origin", OWN)


def spec_of(source, **destination):
    return {"source": {"repoURL": OWN} | source, "destination": destination}


def app_set(name, generators, spec, title="{{name}}", **more):
    template = {"metadata": {"name": title}, "spec": spec}
    return argo_object("ApplicationSet", name, {"generators": generators, "template": template} | more)


def secret(name, labels, **rest):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "labels": CLUSTER | labels}} | rest


def operators(site, generator):
    chart = {"repoURL": site.url, "chart": "widgets", "targetRevision": "{{values.pin}}"}
    return app_set("ops", [generator], spec_of(chart | {"helm": {"values": "crds: true"}}, server="{{server}}"))


def test_a_bump_meets_the_objects_of_the_clusters_that_its_selector_finds(site, repository):
    staging = {"clusters": {"selector": {"matchLabels": {"stage": "early"}}, "values": {"pin": "1.0.0"}}}
    data = {key: base64.b64encode(text).decode() for key, text in (("name", b"staging"), ("server", b"https://s"))}
    files = {"ops.yaml": operators(site, staging), "staging.yaml": secret("one", {"stage": "early"}, data=data)}
    for name in ("staging", "prod"):
        files[f"{name}/a.yaml"] = widget(name)
        files[f"{name}-app.yaml"] = argo_object("Application", name, spec_of({"path": name}, name=name))
    repository.commit(files)
    repository.edit("ops.yaml", "1.0.0", "2.0.0")

    def names(**settings):
        change = change_since(**settings)
        assert (fields_of(change), warnings_of(change)) == (LOSES_COLOUR, [])
        return {one.data["metadata"]["name"] for one in objects_of(change)}

    assert names() == {"staging"}
    assert names(argo_clusters=(ArgoCluster("prod", "", {"stage": "early"}),)) == {"staging", "prod"}
    # With no cluster that is known to fit, any may.
    repository.git("rm", "staging.yaml")
    repository.git("commit", "--message=forget")
    assert names() == {"staging", "prod"}


def test_what_cannot_be_expanded_says_why_and_hides_no_other_generator(repository):
    folder, one = spec_of({"path": "a"}), {"list": {"elements": [{"name": "x"}]}}
    sealed = secret("sealed", {"is": "sealed"}, stringData={"name": "ENC[x]", "server": "ENC[x]"}, sops={"mac": "x"})
    unknown = {"clusters": {"selector": {"matchLabels": {"is": "absent"}}}}
    many = {"list": {"elements": [{"a": str(number)} for number in range(100)]}}
    go = {"goTemplate": True}
    sets = {
        "its pullRequest generator asks a git host": ([{"pullRequest": {}}, one], folder, {}),
        "does not know the generator newer": ([{"newer": {}}], folder, {}),
        "depends on clusters": ([unknown], spec_of({"path": "{{metadata.labels.folder}}"}), {}),
        "on clusters that": (
            [{"clusters": {"selector": {"matchLabels": {"is": "sealed"}}}}],
            spec_of({"path": "{{name}}"}),
            {},
        ),
        "clusters that are registered": (
            [{"merge": {"mergeKeys": ["name"], "generators": [unknown, one]}}],
            folder,
            {},
        ),
        "a parameter with no value": ([one], spec_of({"path": "{{absent}}"}), {}),
        "both generators of its matrix set name": (
            [{"matrix": {"generators": [one, {"list": {"elements": [{"name": "y"}]}}]}}],
            folder,
            {},
        ),
        "limit of 5,000 Applications": (
            [{"matrix": {"generators": [many, {"list": {"elements": [{"b": "1"}] * 100}}]}}],
            folder,
            {},
        ),
        "are not unique": ([{"merge": {"mergeKeys": ["b"], "generators": [many, one]}}], folder, {}),
        'function "nothing" not defined': ([one], spec_of({"path": "{{ nothing .name }}"}), go),
        "a parameter is missing in {{ .absent }}": (
            [one],
            spec_of({"path": "{{ .absent }}"}),
            go | {"goTemplateOptions": ["missingkey=error"]},
        ),
        "sets both helm and directory": (
            [one],
            spec_of({"path": "a", "helm": {"skipCrds": True}, "directory": {"recurse": True}}),
            {},
        ),
        "Jsonnet is not rendered": ([one], spec_of({"path": "jsonnet"}), {}),
    }
    files = {
        f"{n}.yaml": app_set(f"s{n}", each, spec, "x", **more) for n, (each, spec, more) in enumerate(sets.values())
    }
    repository.commit(files | {"sealed.yaml": sealed, "a/a.yaml": widget("a"), "jsonnet/a.jsonnet": "{}"})
    nodes = deployed(OWN)
    for number, expected in enumerate(sets):
        name = f"ApplicationSet argocd/s{number}"
        assert expected in (nodes.get(name) or nodes[f"{name} (x)"]).rendering.failure
    assert len(nodes["ApplicationSet argocd/s0 (x)"].documents) == 1
    assert "argocd.clusters" in nodes["ApplicationSet argocd/s2"].deployable.remedy


def test_a_rename_deletes_data_only_with_a_finalizer(repository):
    generator = {"list": {"elements": [{"name": "generated"}]}}
    kept = {"syncPolicy": {"preserveResourcesOnDeletion": True}}
    files = {
        "cascades": argo_object("Application", "old-a", spec_of({"path": "cascades"}), finalizers=FINALIZERS),
        "orphans": argo_object("Application", "old-b", spec_of({"path": "orphans"})),
        "generated": app_set("c", [generator], spec_of({"path": "generated"}), "old-c"),
        "preserved": app_set("d", [generator], spec_of({"path": "preserved"}), "old-d", **kept),
        "set": app_set("old-e", [generator], spec_of({"path": "set"}), "e"),
        "grows": argo_object(
            "Application", "f", {"sources": [{"repoURL": OWN, "path": "grows"}]}, finalizers=FINALIZERS
        ),
    }
    repository.commit(
        {f"{name}.yaml": data for name, data in files.items()}
        | {f"{name}/a.yaml": NAMESPACE | {"metadata": {"name": name}} for name in files}
    )
    for name in files.keys() - {"grows"}:
        repository.edit(f"{name}.yaml", "old-", "new-")
    files["grows"]["spec"]["sources"].append({"repoURL": OWN, "path": "more"})
    write_files({"grows.yaml": files["grows"], "more/a.yaml": widget("a")})
    found = {(one.rule, one.severity, one.location.file) for one in change_since().findings}
    assert found == {("release-reinstalled", "error", f"{name}.yaml") for name in ("cascades", "generated", "set")}


def test_data_that_moves_to_another_application_may_be_pruned_first(repository):
    def app(name, *paths):
        sources = [{"repoURL": OWN, "path": path} for path in paths]
        return argo_object("Application", name, {"sources": sources, "syncPolicy": {"automated": {"prune": True}}})

    files = {f"{path}/a.yaml": widget(path) for path in "abc"} | {
        "1.yaml": app("one", "a", "b"),
        "2.yaml": app("two", "c"),
    }
    repository.commit(files | {"a/namespace.yaml": NAMESPACE})
    repository.git("mv", "a/namespace.yaml", "b")
    assert change_since().findings == []
    repository.git("mv", "b/namespace.yaml", "c")
    (finding,) = change_since().findings
    assert (finding.rule, finding.message[:22]) == ("release-reinstalled", "Argo CD may delete it ")


def test_a_chart_that_holds_applications_leads_to_them_and_its_hooks_are_no_objects(repository):
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "a", "annotations": {"helm.sh/hook": "pre-upgrade"}},
    }
    other = argo_object("Application", "other", spec_of({"repoURL": "unknown://other", "path": "."}))
    repository.commit(
        {"root/Chart.yaml": "apiVersion: v2\nname: root\nversion: 1.0.0\n", "root/templates/hook.yaml": job}
        | {"root/templates/apps.yaml": "{{ toYaml .Values.app }}", "shop/a.yaml": widget("a")}
        | {"root/values.yaml": {"app": argo_object("Application", "shop", spec_of({"path": "shop"}))}}
        | {"apps/own.yaml": argo_object("Application", "own", spec_of({"path": "own"})), "own/a.yaml": widget("b")}
        | {"apps/other.yaml": other}
    )
    nodes = deployed(OWN)
    assert [one.data["kind"] for one in nodes["helm:root"].documents] == ["Application"]
    assert {name: node.cluster for name, node in nodes.items() if name.startswith("Application")} == {
        f"Application argocd/{name}": "in-cluster" for name in ("shop", "own", "other")
    }


def test_only_a_client_side_apply_takes_a_null_for_an_absent_field(repository):
    files = {"a/a.yaml": widget("a") + "  parts:\n"}
    for name, options in (("client", []), ("server", ["ServerSideApply=true"])):
        files[f"{name}.yaml"] = argo_object(
            "Application", name, spec_of({"path": "a"}) | {"syncPolicy": {"syncOptions": options}}
        )
    repository.commit(files)
    nodes = deployed(OWN)
    specs = (nodes[f"Application argocd/{name}"].documents[0].data["spec"] for name in ("client", "server"))
    assert ["parts" in spec for spec in specs] == [False, True]


def test_a_vendored_dependency_outranks_the_range_that_names_it(site, repository):
    repository.commit(
        {"app.yaml": argo_object("Application", "ops", spec_of({"path": "ops"}))}
        | {"ops/Chart.yaml": umbrella(site.url, ">=1.0.0"), "ops/values.yaml": "widgets: {crds: true}\n"}
        | operator_chart("ops/charts/widgets", "1.0.0", OLD)
    )
    write_files(operator_chart("ops/charts/widgets", "1.1.0", NEW))
    change = change_since()
    assert (fields_of(change), warnings_of(change)) == (LOSES_COLOUR, [])
    assert [(one.old, one.new) for one in change.bumps.values()] == [("1.0.0", "1.1.0")]


def test_values_come_from_another_repository_and_from_an_address(site, repository):
    upstream = {"repoURL": f"{site.url}/acme/widgets", "targetRevision": "v1.0.0", "ref": "up"}
    files = {"a": "$up/chart/with-crds.yaml", "b": f"{site.url}/acme/widgets/chart/with-crds.yaml"}
    for name, file in files.items():
        chart = {"repoURL": site.url, "chart": "widgets", "targetRevision": "1.0.0", "helm": {"valueFiles": [file]}}
        repository.commit({f"{name}.yaml": argo_object("Application", name, {"sources": [chart, upstream]})})
    nodes = deployed(OWN)
    assert [list(nodes[f"Application argocd/{name}"].crds) for name in files] == [["widgets.example.com"]] * 2


@pytest.mark.parametrize(
    ("options", "annotation", "recreates", "on_server"),
    [
        ([], "", False, False),
        (["Force=true", "Replace=true"], "", False, True),
        ([], "Force=true", True, False),
        (["ServerSideApply=true"], "Force=true", False, True),
        (["ServerSideApply=true"], "Force=true, Replace=true", True, True),
        (["ServerSideApply=true"], "ServerSideApply=false", False, False),
    ],
)
def test_sync_options_say_how_an_object_is_applied(options, annotation, recreates, on_server):
    policy = sync_policy({"spec": {"syncPolicy": {"syncOptions": options}}})
    job = {"kind": "Job", "metadata": {"annotations": {"argocd.argoproj.io/sync-options": annotation}}}
    assert (policy.recreates(job), policy.applies_on_server(job)) == (recreates, on_server)


def test_only_an_automated_prune_deletes_and_only_a_crd_that_is_tracked():
    for automated, prunes in (
        (None, False),
        ({}, False),
        ({"prune": True, "enabled": False}, False),
        ({"prune": True}, True),
    ):
        policy = sync_policy({"metadata": {"name": "ops"}, "spec": {"syncPolicy": {"automated": automated}}})
        assert policy.prunes is prunes
    labelled = OLD | {"metadata": {"labels": {"app.kubernetes.io/instance": "ops"}}}
    assert (policy.spares_from_pruning(OLD), policy.spares_from_pruning(labelled)) == (True, False)


@pytest.mark.parametrize(
    ("matches", "pattern", "fitting", "other"),
    [
        (globs.matches_path, "apps/*", "apps/a", "apps/a/b"),
        (globs.matches_path, "apps/[^b]?", "apps/ab", "apps/bb"),
        (globs.matches_tree, "v/**/*.{yaml,yml}", "v/a.yml", "v/a.json"),
        (globs.matches_text, "{a/*,b}.yaml", "a/b/c.yaml", "c.yaml"),
        (globs.matches_pathspec, "apps/**/config.json", "apps/a/b/config.json", "apps/config.json"),
        (globs.matches_pathspec, "./apps", "apps/a/b", "apps2/a"),
    ],
)
def test_each_kind_of_pattern(matches, pattern, fitting, other):
    assert (matches(pattern, fitting), matches(pattern, other)) == (True, False)
