"""Many releases go through one run, on Helm 3 and on Helm 4. Each test then looks at one of them."""

import asyncio
import json
import os

import pytest

from seatrial.model.document import Document, Location, Origin
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import format_path
from seatrial.model.progress import Progress
from seatrial.model.release import ChartInstall, CrdPolicy, ManifestInstall, Release
from seatrial.model.source import ChartValues, SourceOptions, parse_source
from seatrial.rehearsal.engine import RehearsalOptions, rehearse
from seatrial.rehearsal.scenario import ClusterState, ReleaseChange, Scenario
from tests.support.chart_folders import config_map, write_chart
from tests.support.crds import INTEGER, STRING, manifest, obj, simple_crd, write
from tests.support.deployments import deployment
from tests.support.tools import tool

pytestmark = pytest.mark.long

PASSWORD = "madeuppassword"
CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
CRD_API = "apiextensions.k8s.io/v1"


def thing(kind, name, api_version="v1", hook=None, **rest):
    metadata = {"name": name} | ({"annotations": {"helm.sh/hook": hook}} if hook else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata} | rest


def workload(name, tag="1", selector=None, **spec):
    data = deployment(name, tag)
    del data["metadata"]["namespace"]
    labels = selector or {"app": name}
    data["spec"] |= {"selector": {"matchLabels": labels}} | spec
    data["spec"]["template"]["metadata"]["labels"] = labels
    return data


def job(name, hook, *command):
    pod = {"restartPolicy": "Never", "containers": [{"name": "work", "image": "local/work", "command": list(command)}]}
    return thing("Job", name, "batch/v1", hook, spec={"template": {"spec": pod}})


def definition(group, **fields):
    return simple_crd(obj(size=INTEGER, **fields), group=f"{group}.example.com")


def unless_present(data):
    lookup = f'lookup "{CRD_API}" "{data["kind"]}" "" "{data["metadata"]["name"]}"'
    return f"{{{{ if not ({lookup}) }}}}\n{json.dumps(data)}\n{{{{ end }}}}"


def refuse_to_render(_):
    raise SeatrialError("the patch names no object")


def chart(folder, name, version, templates, files=None, **install):
    files = {f"templates/{number}.yaml": one for number, one in enumerate(templates)} | (files or {})
    path = write_chart(folder / f"{name}-{version}", files, name=name, version=version)
    source = parse_source(f"helm:{path}", ChartValues(assignments=(f"password={PASSWORD}",)))
    return Release(source.name, {}, install=ChartInstall(source, name, name, **install))


def manifests(name, objects):
    documents = [Document(data, Origin(Location(f"{name}.yaml", 1))) for data in objects]
    return Release(name, {}, install=ManifestInstall(documents, name, prunes=lambda _: True))


def changes(folder):
    def bump(name, old, new, old_files=None, new_files=None, **install):
        return ReleaseChange(
            chart(folder, name, "1.0.0", old, old_files), chart(folder, name, "2.0.0", new, new_files, **install)
        )

    random = "apiVersion: v1\nkind: Secret\nmetadata: {name: login}\nstringData: {a: {{ randAlpha 9 }}}"
    monitor = thing("ServiceMonitor", "metrics", "monitoring.example.com/v1")
    steady = [random, monitor, job("tidy", "pre-upgrade,post-install,pre-rollback", "tidy")]
    secret_port = thing("Service", "first", spec={"ports": [{"port": 80, "name": "{{ .Values.password }}_"}]})
    data = [thing("Namespace", "records"), thing("PersistentVolumeClaim", "ledger", spec=CLAIM)]
    kept = thing("PersistentVolumeClaim", "kept", spec=CLAIM)
    kept["metadata"]["annotations"] = {"helm.sh/resource-policy": "keep"}
    scratch = thing("PersistentVolumeClaim", "scratch", hook="post-install,pre-upgrade", spec=CLAIM)
    budget = thing("PodDisruptionBudget", "budget", "policy/v1beta1", spec={"minAvailable": 1})
    outside = (
        '{{ if lookup "v1" "ConfigMap" "kube-system" "outside" }}\n' + json.dumps(workload("extra")) + "\n{{ end }}"
    )
    schema = {"properties": {"password": {"maxLength": 3}}}
    return [
        bump(
            "harmless",
            [*steady, workload("web"), config_map("gone", a="b")],
            [*steady, workload("web", "2"), config_map("added", a="b")],
            {"crds/a.yaml": definition("replaced")},
            {"crds/a.yaml": definition("replaced", note=STRING)},
            crds=CrdPolicy.REPLACE,
            post_renderer=lambda text: text.replace(b"added", b"patched"),
        ),
        bump(
            "refused",
            [workload("web"), thing("PersistentVolumeClaim", "later", spec=CLAIM)],
            [workload("web", selector={"tier": "a"}), secret_port, thing("Service", "second", spec={})],
        ),
        bump("recreate", [workload("web")], [workload("web", strategy={"type": "Recreate"})]),
        bump("deletes", [definition("looked"), *data, kept, scratch], [unless_present(definition("looked")), scratch]),
        bump(
            "adopts",
            [config_map("a", a="b")],
            [definition("moved"), thing("Namespace", "adopts")],
            {"crds/a.yaml": definition("moved"), "crds/b.yaml": definition("skipped")},
            {"crds/b.yaml": definition("skipped", note=STRING)},
        ),
        bump("removed-api", [budget], [budget | {"apiVersion": "policy/v1"}]),
        bump(
            "unknown", [], [outside, job("migrate", "pre-upgrade", "migrate"), thing("Probe", "p", "x.example.com/v1")]
        ),
        bump("schema", [], [], None, {"values.schema.json": schema}),
        bump("unrunnable", [], [config_map("a", a="b")], post_renderer=refuse_to_render),
        ReleaseChange(chart(folder, "uninstalled", "1.0.0", [definition("uninstalled")]), Release("nothing", {})),
        ReleaseChange(Release("nothing", {}), chart(folder, "first", "1.0.0", [definition("first"), workload("web")])),
        ReleaseChange(
            manifests("plain", [workload("api"), thing("Namespace", "pruned")]),
            manifests("plain", [workload("api", selector={"tier": "a"})]),
        ),
    ]


class Outcome:
    def __init__(self, result, major):
        self.result, self.major = result, major
        self.releases = {one.name.rpartition("/")[2]: one for one in result.releases}

    def of(self, name):
        """Returns the findings about one release, each with its rule, its subject and its path."""
        found = {}
        for one in self.result.findings:
            file = (one.location and one.location.file) or ""
            if f"/{name}-" in file or file == f"{name}.yaml" or one.extra.get("release") == f"{name}/{name}":
                subject = one.object.name if one.object else one.crd and one.crd.split(".")[1]
                found[one.rule, subject, format_path(one.path)] = one
        return found


@pytest.fixture(scope="module", params=[3, 4])
def outcome(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    write(folder / "objects.yaml", manifest({"size": 1}, name="basket", api_version="looked.example.com/v1"))
    state = ClusterState.from_sources({}, [parse_source(str(folder / "objects.yaml"))], SourceOptions())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{tool('helm', request.param).parent}{os.pathsep}{os.environ['PATH']}")
        result = asyncio.run(rehearse(Scenario(state, changes(folder)), RehearsalOptions(), Progress()))
    return Outcome(result, request.param)


def names(refs):
    return [ref.name for ref in refs]


def test_a_harmless_upgrade_has_no_finding_and_its_random_password_is_no_change(outcome):
    release = outcome.releases["harmless"]
    assert outcome.of("harmless") == {}
    assert (names(release.added), names(release.changed), names(release.removed)) == (["patched"], ["web"], ["gone"])
    assert (release.old, release.new, release.upgrades, release.rolls_back) == ("1.0.0", "2.0.0", True, True)
    assert release.installer.startswith(f"Helm {outcome.major}.")


def test_every_refused_field_is_named_without_its_value_and_so_is_what_goes_afterwards(outcome):
    found = outcome.of("refused")
    assert found.keys() == {
        ("release-upgrade-fails", "first", "spec.ports[0].name"),
        ("release-upgrade-fails", "second", "spec.ports"),
        ("release-upgrade-fails", "web", "spec.selector"),
        ("release-deletes-data", "later", ""),
        # Helm 3 cannot roll back to an object that the failed revision lacks and the cluster still has.
        *([("rollback-blocked", None, "")] if outcome.major == 3 else []),
    }
    assert found["release-upgrade-fails", "web", "spec.selector"].fix.endswith(
        "delete deployment web --namespace refused"
    )
    assert PASSWORD not in json.dumps([one.to_json() for one in outcome.result.findings])
    assert outcome.releases["refused"].upgrades is False


def test_only_helm_4_keeps_the_default_that_a_new_strategy_refuses(outcome):
    refused = {("release-upgrade-fails", "web", "spec.strategy.rollingUpdate")}
    assert outcome.of("recreate").keys() == (refused if outcome.major == 4 else set())


def test_what_holds_data_is_reported_if_helm_deletes_it(outcome):
    found = {key[:2] for key in outcome.of("deletes") if key[0] != "rollback-blocked"}
    assert found == {
        ("helm-deletes-crd", "looked"),
        ("crd-removed", "looked"),
        *(("release-deletes-data", name) for name in ("records", "ledger", "scratch")),
    }
    assert names(outcome.releases["deletes"].kept) == ["kept"]
    assert [one.object.name for one in outcome.result.findings if one.rule == "object-unserved"] == ["basket"]


def test_every_object_that_the_release_does_not_own_is_named_and_so_is_a_skipped_crd(outcome):
    found = outcome.of("adopts")
    assert {key[:2]: one.severity for key, one in found.items() if key[0] != "rollback-blocked"} == {
        ("helm-cannot-adopt-crd", "moved"): "error",
        ("release-upgrade-fails", "adopts"): "error",
        ("helm-skips-crd", "skipped"): "warning",
    }
    assert ("--force-conflicts" in found["helm-cannot-adopt-crd", "moved", ""].fix) == (outcome.major == 4)


def test_helm_cannot_read_a_release_that_holds_a_removed_api(outcome):
    (finding,) = outcome.of("removed-api").values()
    assert (finding.rule, finding.object.name) == ("release-upgrade-fails", "budget")
    assert "policy/v1beta1" in finding.message and "mapkubeapis" in finding.fix


def test_a_new_hook_a_lookup_and_an_unknown_api_are_unverified(outcome):
    found = outcome.of("unknown")
    assert found.keys() == {("release-unverified", subject, "") for subject in ("migrate", "p", None)}
    assert "ConfigMap kube-system/outside" in found["release-unverified", None, ""].message
    assert outcome.releases["unknown"].upgrades


def test_a_release_that_cannot_be_rendered_is_never_counted_as_checked(outcome):
    assert {key[0] for key in outcome.of("schema")} == {"release-upgrade-fails", "release-unverified"}
    assert "values.schema.json" in outcome.of("schema")["release-upgrade-fails", None, ""].fix
    (finding,) = outcome.of("unrunnable").values()
    assert finding.unverified and "the patch names no object" in finding.message
    assert outcome.releases["unrunnable"].upgrades is None


def test_an_uninstall_deletes_its_crd_and_a_first_install_only_adds(outcome):
    assert ("helm-deletes-crd", "uninstalled", "") in outcome.of("uninstalled")
    first = outcome.releases["first"]
    assert (first.old, len(first.added), first.upgrades) == (None, 2, True)
    assert not [one for one in outcome.of("first").values() if one.severity == "error"]


def test_manifests_are_applied_on_the_server_and_pruned(outcome):
    assert outcome.of("plain").keys() == {
        ("release-upgrade-fails", "api", "spec.selector"),
        ("release-deletes-data", "pruned", ""),
    }
    assert outcome.releases["plain"].installer == "server-side apply"
