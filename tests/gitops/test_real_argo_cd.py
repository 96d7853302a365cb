"""The real Argo CD deploys and deletes what Seatrial says it will, and is an owner that `apply` knows."""

import json
import threading

import pytest

from seatrial.kube.resources import CRDS
from seatrial.model.paths import value_at
from tests.support.argo_cd import IN_CLUSTER, argo_object, running_argo_cd
from tests.support.cluster import path_of
from tests.support.crds import INTEGER, crd, obj, simple_crd, version
from tests.support.deployments import DEPLOYMENTS, deployment
from tests.support.inventory import installer_of
from tests.support.rendering import compared, deleted, name_of
from tests.support.upgrades import NEW, OLD, REPLICATED, SIZED, World, errors, succeeded
from tests.support.waiting import eventually

pytestmark = pytest.mark.long

FINALIZERS = ["resources-finalizer.argocd.argoproj.io"]
OPTIONS = "argocd.argoproj.io/sync-options"
ECHO = """apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  values: {{ toJson .Values | quote }}
  namespace: {{ .Release.Namespace }}
  {{- if .Values.capabilities }}
  capabilities: {{ .Capabilities.KubeVersion.Minor }} {{ .Capabilities.APIVersions.Has "made.up/v1" }}
  {{- end }}
"""


@pytest.fixture(scope="module")
def argo(tmp_path_factory):
    with running_argo_cd(tmp_path_factory.mktemp("argo")) as running:
        yield running


def echo_chart(folder):
    return {f"{folder}/Chart.yaml": "apiVersion: v2\nname: echo\nversion: 1.0.0\n", f"{folder}/templates/a.yaml": ECHO}


def config_map(name, **annotations):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "annotations": annotations}}


def spec_of(argo, *sources, prune=True, options=(), destination=None):
    sources = [{"repoURL": argo.url, "targetRevision": "main"} | one for one in sources]
    return {
        "project": "default",
        "destination": (destination or {"server": IN_CLUSTER}) | {"namespace": "shop"},
        "syncPolicy": {"automated": {"prune": prune}, "syncOptions": list(options)},
    } | ({"source": sources[0]} if len(sources) == 1 else {"sources": sources})


def app(argo, name, *sources, finalizers=(), **more):
    return argo_object("Application", name, spec_of(argo, *sources, **more), finalizers=list(finalizers))


def app_set(argo, title, generators, name, values, destination=None, **more):
    spec = spec_of(argo, {"path": "echo", "helm": {"valuesObject": values}}, destination=destination)
    template = {"metadata": {"name": name}, "spec": spec}
    return argo_object("ApplicationSet", title, {"generators": generators, "template": template} | more)


def application_sets(argo):
    def git(**settings):
        return {"git": {"repoURL": argo.url, "revision": "main"} | settings}

    def elements(*each):
        return {"list": {"elements": list(each)}}

    folders = git(directories=[{"path": "teams/*"}, {"path": "teams/old*", "exclude": True}], values={"v": "{{path}}!"})
    old_style = {"a": "{{path[1]}} {{ values.v }} {{path.basenameNormalized}} {{absent}}", "{{path.basename}}": "key"}
    files = git(files=[{"path": "teams/*.json"}], pathParamPrefix="at")
    from_files = {"a": "{{size.most}} {{size.on}} {{list.1}} {{at.path}} {{at.path.filename}}"}
    clusters = {"clusters": {"selector": {"matchLabels": {"tier": "gold"}}, "values": {"v": "{{ .name | upper }}"}}}
    matrix = {"matrix": {"generators": [clusters, git(files=[{"path": "regions/{{ .metadata.labels.region }}.yaml"}])]}}
    go_style = {
        "a": "{{ .values.v }} {{ .replicas }} {{ .absent }} {{ .absent.deeper | default .path.filename }}",
        "b": "{{ normalize .title }} {{ .title | slugify }} {{ slugify 12 .title }}",
        "c": '{{ .title | slugify 12 false }} {{ "normalize .a.b" }}',
    }
    patch = "{{ if gt .replicas 1.0 }}\nspec: {source: {helm: {valuesObject: {big: true, a: null}}}}\n{{ end }}"
    base = elements({"id": "a", "v": {"x": "1", "z": "1"}}, {"id": "b", "v": {"x": "1"}}, {"id": "c", "v": {"x": "9"}})
    merge = {"merge": {"mergeKeys": ["id"], "generators": [base, elements({"id": "a", "v": {"z": "2"}}, {"id": "z"})]}}
    merge["selector"] = {"matchExpressions": [{"key": "v.x", "operator": "NotIn", "values": ["9"]}]}
    own = {"metadata": {}, "spec": {"project": "", "destination": {}, "source": {"repoURL": "", "path": "other-echo"}}}
    listed = {"list": {"elements": [], "elementsYaml": "[{id: d, v: {x: 3}}]", "template": own}}
    return [
        app_set(argo, "folders", [folders], "folder-{{path.basenameNormalized}}", old_style),
        app_set(argo, "files", [files], "file-{{id}}", from_files),
        app_set(argo, "all", [{"clusters": {}}], "on-{{name}}", {"a": "{{metadata.labels.tier}} {{server}}"}),
        app_set(
            argo,
            "matrix",
            [matrix],
            "{{ .name }}-{{ .id }}",
            go_style,
            destination={"server": "{{ .server }}"},
            goTemplate=True,
            templatePatch=patch,
        ),
        app_set(argo, "merge", [merge, listed], "merge-{{ .id }}", {"a": "{{ toJson .v }}"}, goTemplate=True),
    ]


def applications(argo, site):
    parameters = [
        {"name": "list", "value": "a,b $ARGOCD_APP_NAME $UNSET $$"},
        {"name": "text", "value": "1", "forceString": True},
    ]
    helm = {
        "valueFiles": ["$own/values/last.yaml", "/values/*.yaml", "absent.yaml"],
        "ignoreMissingValueFiles": True,
        "values": "ignored: true",
        "valuesObject": {"capabilities": True},
        "parameters": parameters,
        "fileParameters": [{"name": "from.file", "path": "../values/last.yaml"}],
        "kubeVersion": "v1.29.3+k3s1",
        "apiVersions": ["made.up/v1"],
        "releaseName": "renamed",
    }
    published = {"repoURL": site.url, "chart": "widgets", "targetRevision": "1.0.0"}
    published["helm"] = {"valueFiles": ["with-crds.yaml"]}
    edits = {"namePrefix": "p-", "commonLabels": {"app": "$ARGOCD_APP_NAME"}, "images": ["local/widgets=other/w:3"]}
    edits |= {"replicas": [{"name": "edited", "count": 5}], "components": ["../part"], "commonAnnotations": {"a": "b"}}
    directory = {"recurse": True, "include": "{*.yaml,*.json}", "exclude": "*/not-*"}
    return [
        app(argo, "sources", {"path": "echo", "helm": helm}, {"ref": "own"}, published),
        app(argo, "overridden", {"path": "both"}),
        app(argo, "edited", {"path": "overlay", "kustomize": edits}),
        app(argo, "plain", {"path": "plain", "directory": directory}),
        app(argo, "cascades", {"path": "cascades"}, finalizers=FINALIZERS),
        app(argo, "orphans", {"path": "orphans"}),
    ]


def fleet(argo, site):
    def kept(folder):
        options = {"plain": {}, "no-prune": {OPTIONS: "Prune=false"}, "no-delete": {OPTIONS: "Delete=false"}}
        options["keep"] = {"helm.sh/resource-policy": "keep"}
        files = {f"{folder}/kept/{name}.json": config_map(f"{folder}-{name}", **one) for name, one in options.items()}
        return files | {f"{folder}/kept/crd.json": simple_crd(obj(size=INTEGER), group=f"{folder}.test")}

    deployers = [*application_sets(argo), *applications(argo, site)]
    files = {f"argocd/{one['kind']}-{one['metadata']['name']}.json": one for one in deployers}
    files |= {path.replace("/kept", ""): one for path, one in (kept("cascades") | kept("orphans")).items()}
    return (
        files
        | kept("plain")
        | echo_chart("echo")
        | echo_chart("other-echo")
        | echo_chart("both")
        | {
            "root.json": app(argo, "root", {"path": "argocd"}),
            "argocd/cluster.json": argo.cluster_secret("prod", tier="gold", region="eu"),
            "other-echo/values.yaml": "other: true\n",
            "teams/Big_Shop/deep/a.json": {"id": "one", "size": {"most": 2500000, "on": True}, "list": ["x", 1.5]},
            "teams/gone/b.json": [{"id": "two"}],
            "teams/older/README": "",
            "teams/.hidden/README": "",
            "regions/eu.yaml": "- {id: a, replicas: 1, title: Hello_Big.World of  shops}\n"
            "- {id: b, replicas: 2, title: x}",
            "values/a.yaml": "order: a\n",
            "values/last.yaml": "order: last\n",
            "both/kustomization.yaml": "resources: []\n",
            "both/.argocd-source.yaml": "path: echo\nhelm: {valuesObject: {a: 1, b: 1}}\n",
            "both/.argocd-source-overridden.yaml": "helm: {valuesObject: {a: null, c: 2}}\n",
            "overlay/kustomization.yaml": "namePrefix: own-\nresources: [a.json]\n",
            "overlay/a.json": deployment("edited", "1"),
            "part/kustomization.yaml": "apiVersion: kustomize.config.k8s.io/v1alpha1\n"
            "kind: Component\nresources: [a.json]",
            "part/a.json": config_map("part"),
            "plain/stays.json": config_map("stays"),
            "plain/a.yml": config_map("not-included"),
            "plain/deep/not-this.yaml": config_map("excluded"),
            "plain/marked.yaml": f"# +argocd:skip-file-rendering\n{json.dumps(config_map('marked'))}",
            "plain/skipped.yaml": config_map("skipped", **{"argocd.argoproj.io/hook": "Skip"}),
            "plain/test.yaml": config_map("test", **{"helm.sh/hook": "test"}),
        }
    )


def live(argo, data):
    if data["kind"] == "CustomResourceDefinition":
        return argo.server.request("GET", CRDS.path(name=data["metadata"]["name"]))
    return argo.server.request("GET", path_of(data | {"metadata": {"namespace": "shop"} | data["metadata"]}))


def contains(whole, part):
    if isinstance(part, dict):
        return all(contains((whole or {}).get(key), value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole or []) == len(part) and all(map(contains, whole or [], part))
    return whole == part


def wait_for_sync(argo, nodes, *changed):
    """Waits until Argo CD has just the Applications of `nodes`, and has synced the last commit of those `changed`."""
    commit = argo.repository.git("rev-parse", "HEAD").decode().strip()
    names = {dict(node.deployable.policy.identity)["name"] for node in nodes}

    def behind():
        states = {name: value_at(one, ("status", "operationState"), {}) for name, one in argo.applications().items()}
        unsynced = {name: state.get("message") for name, state in states.items() if state.get("phase") != "Succeeded"}
        stale = {name for name in changed if value_at(states, (name, "syncResult", "revision")) != commit}
        return unsynced or stale or names.symmetric_difference(states)

    argo.wait(lambda: not behind(), behind)


def test_argo_cd_deploys_and_then_deletes_what_is_predicted(argo, site, monkeypatch):
    repository, files = argo.repository, fleet(argo, site)
    monkeypatch.chdir(repository.root)
    argo.reach(site.url)
    repository.commit(files)
    removed = ["teams/gone", "plain/kept", "argocd/Application-cascades.json", "argocd/Application-orphans.json"]
    repository.git("rm", "-r", *removed)
    comparison = compared(argo.url)
    predicted, left = (
        [one for one in side.nodes.values() if one.deployable.policy.tool]
        for side in (comparison.before, comparison.after)
    )
    assert [node.rendering.failure for node in predicted if node.rendering.failure] == []
    assert {node.name for node in predicted if node.cluster == "prod"} == {
        f"ApplicationSet argocd/matrix (prod-{name})" for name in "ab"
    }
    objects = {name_of(one.data): one.data for node in predicted for one in node.documents}

    argo.server.apply(files["root.json"])
    wait_for_sync(argo, predicted)
    synced = [one for found in argo.applications().values() for one in found["status"]["resources"]]
    skipped = {("ConfigMap", "skipped")}
    assert {(one["kind"], one["name"]) for one in synced if not one.get("hook")} - skipped == set(objects)
    assert not live(argo, config_map("skipped")).ok
    assert not live(argo, config_map("test")).ok
    for data in (one for one in objects.values() if one["kind"] != "Secret"):
        assert contains(live(argo, data).body, data), (data, live(argo, data).body)

    repository.commit({})
    argo.refresh("root", "plain")
    refresh = {"metadata": {"annotations": {"argocd.argoproj.io/application-set-refresh": "true"}}}
    for name in ("folders", "files"):
        argo.patch("ApplicationSet", name, refresh)
    wait_for_sync(argo, left, "root", "plain")
    doomed = deleted(comparison)
    assert {name for name, data in objects.items() if not live(argo, data).ok} == doomed
    assert {("ConfigMap", "folder-gone"), ("ConfigMap", "cascades-no-prune"), ("ConfigMap", "plain-keep")} <= doomed


def test_apply_refuses_until_argo_cd_and_its_parents_are_suspended_and_then_waits_for_it(argo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    world, healing = World(argo.server, "owned.upgrade.test", tmp_path), {"automated": {"selfHeal": True}}
    # The group now prefers a version that Applications lack.
    argo.server.apply(crd(version("v2", SIZED), kind="ArgoCD", group="argoproj.io"))
    template = {"metadata": {"name": "{{id}}"}, "spec": spec_of(argo, {"path": "operator"}) | {"syncPolicy": healing}}
    spec = {"generators": [{"list": {"elements": [{"id": "widgets"}]}}], "template": template}
    argo.repository.commit(
        {
            "hub/set.json": argo_object("ApplicationSet", "operators", spec),
            "operator/crd.json": world.crd({OLD: SIZED}),
            "operator/deployment.json": deployment("operator", "1"),
        }
    )
    argo.server.apply(argo_object("Application", "hub", spec_of(argo, {"path": "hub"}) | {"syncPolicy": healing}))
    argo.wait(lambda: value_at(argo.applications(), ("widgets", "status", "sync", "status")) == "Synced")
    # A hub also lists what it deploys to other clusters, under the same names.
    spoke = spec_of(argo, {"path": "operator"}, destination={"name": "spoke"}) | {"syncPolicy": healing}
    spoke = argo_object("Application", "spoke", spoke)
    argo.server.apply(spoke | {"status": {"resources": argo.applications()["widgets"]["status"]["resources"]}})

    assert installer_of(argo.server, world.name) == ("Argo CD", "argocd/widgets")

    world.fill([1, 2]).describe(world.crd({NEW: REPLICATED}), deployment("operator", "2"))
    changes = world.planned().json()["git"]
    assert [line.partition(": ")[0].split()[-1] for line in changes[:3]] == [
        f"argocd/{name}" for name in ("hub", "operators", "widgets")
    ]
    assert "spoke" not in str(changes)
    refused = world.run("apply")
    assert errors(refused) == {("owner-would-revert", None, None)}
    assert "argocd app set argocd/widgets --sync-policy none" in refused.stdout

    manual = {"spec": {"syncPolicy": {"automated": None}}}
    argo.patch("Application", "hub", manual)
    assert "switch syncing back on" in world.run("apply").stdout
    argo.patch(
        "ApplicationSet",
        "operators",
        {"spec": {"ignoreApplicationDifferences": [{"jsonPointers": ["/spec/syncPolicy"]}]}},
    )
    argo.patch("Application", "widgets", manual)

    def deliver():
        journal = world.record / "journal.jsonl"
        eventually(lambda: journal.exists() and '"step":"operator"' in journal.read_text(), "the operator's step")
        argo.repository.commit({"operator/deployment.json": deployment("operator", "2")})
        commit = argo.repository.git("rev-parse", "HEAD").decode().strip()
        only = [{"group": "apps", "kind": "Deployment", "name": "operator", "namespace": "shop"}]
        argo.patch("Application", "widgets", {"operation": {"sync": {"revision": commit, "resources": only}}})
        argo.wait(lambda: "operation" not in argo.applications()["widgets"])

    person = threading.Thread(target=deliver)
    person.start()
    succeeded(world.run("apply"))
    person.join()
    arrived = argo.server.request("GET", DEPLOYMENTS.path("shop", "operator")).body
    assert arrived["spec"]["template"]["spec"]["containers"][0]["image"] == "local/widgets:2"
    assert "argocd-controller" in {entry["manager"] for entry in arrived["metadata"]["managedFields"]}
