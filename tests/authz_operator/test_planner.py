"""From a spec to a revision, and the stored formats. No cluster is needed."""

import json
from pathlib import Path

import pytest

from seatrial.authz_operator import update_graph
from seatrial.authz_operator.errors import BlockedError, RefusedError
from seatrial.authz_operator.planner import PlannerInput, ServiceIdentity, plan_revision
from seatrial.authz_operator.revision import read_revision_data
from seatrial.authz_operator.sources import (
    DeclaredSources,
    SourceContent,
    SourceRef,
    files_digest,
    files_of,
    references,
)
from seatrial.authz_operator.spec import ServiceSpec
from seatrial.authz_operator.status import Datastore, Inspection, ServiceStatus
from tests.support.authz import example

GOLDEN = Path(__file__).parent / "golden"
IDENTITY = ServiceIdentity("shop", "authz", "uid")
GRAPH = """
channels:
  - {name: stable, metadata: {datastore: memory, default: "true"}, nodes: [{id: v4}]}
  - name: stable
    metadata: {datastore: postgres, default: "true"}
    nodes:
      - {id: v5, migration: d}
      - {id: v4, migration: c}
      - {id: v3, migration: c}
      - {id: v3-phase1, tag: v3, migration: b, phase: write-both}
      - {id: v2, migration: a}
      - {id: v1, migration: a}
    edges: {v1: [v2, v3-phase1], v2: [v3-phase1], v3-phase1: [v3], v3: [v4]}
"""
SPICEDB = {"datastore": "postgres", "secret": "spicedb", "updateGraph": {"configMap": "graph"}}


def sources(engine="opa", objects=None, **fields):
    usual = {"version": "1.9.0", "policy": {"configMap": "policy"}, "decisions": {"configMap": "requests"}}
    usual |= {"version": "v4", "spicedb": SPICEDB} if engine == "spicedb" else {}
    spec = ServiceSpec.model_validate({"engine": engine} | usual | fields)
    found = {"policy": example(f"{engine}/policy"), "requests": example(f"{engine}/requests"), "graph": {"g": GRAPH}}
    found |= {"spicedb": {"datastore_uri": "postgres://db", "preshared_key": "key"}} | (objects or {})
    files = {name: {key: text.encode() for key, text in data.items()} for name, data in found.items()}
    return DeclaredSources(
        spec, {one: SourceContent(files[one.name]) if one.name in files else None for one in references(spec)}, {}
    )


def planned(*arguments, **fields):
    return plan_revision(PlannerInput(IDENTITY, sources(*arguments, **fields), inspection=Inspection()))


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        ("opa", {"config": {"bundles": {"main": {"service": "store"}}}}),
        ("opa", {"config": {"discovery": {"resource": "/x"}}}),
        ("opa", {"flags": ["--set=a=1,bundles.main.service=store"]}),
        ("opa", {"flags": ["--set-file=bundles.main.resource=/x"]}),
        ("opa", {"flags": ["--set", "bundles.main.service=store"]}),
        ("opa", {"flags": ["--watch"]}),
        ("opa", {"flags": ["-w"]}),
        ("opa", {"flags": ["--authorization=off"]}),
        ("opa", {"flags": ["--set=$(SETTING)=store"]}),
        ("opa", {"config": {"${KEY}": {"main": {"service": "store"}}}}),
        ("opa", {"env": {"secret": "env"}, "objects": {"env": {"OPA_RUN_WATCH": "true"}}}),
        *(
            ("opa", {"pod": {"volumes": [{"name": "more", "emptyDir": {}, "mountPath": path}]}})
            for path in ("/etc/seatrial/policy/more", "//etc/x/../seatrial/", "etc", "/", "/scratch/db")
        ),
        ("opa", {"pod": {"volumes": [{"name": "revision", "emptyDir": {}}]}}),
        ("opa", {"pod": {"volumes": [{"name": "db"}]}, "config": {"storage": {"disk": {"directory": "/db"}}}}),
        (
            "opa",
            {
                "pod": {
                    "sidecars": [{"name": "a", "image": "a", "volumeMounts": [{"name": "scratch", "mountPath": "/s"}]}]
                }
            },
        ),
        ("cerbos", {"config": {"storage": {"driver": "git"}}}),
        ("cerbos", {"config": {"server": {"adminAPI": {"enabled": True}}}}),
        ("cerbos", {"flags": ["--set=server.adminAPI.enabled=true"]}),
        ("cerbos", {"flags": ["--hub-bundle=latest"]}),
        ("spicedb", {"flags": ["--datastore-bootstrap-files=/x"]}),
        ("spicedb", {"flags": ["--dispatch-upstream-addr=kubernetes:///other:dispatch"]}),
    ],
)
def test_a_setting_that_could_change_policy_around_the_gate_is_refused(engine, fields):
    with pytest.raises(RefusedError) as refusal:
        planned(engine, **fields)
    assert refusal.value.reason == "SettingRefused"


@pytest.mark.parametrize(
    ("fields", "reason", "message"),
    [
        ({"policy": {"configMap": "typo"}}, "SourceMissing", "ConfigMap typo does not exist"),
        ({"objects": {"policy": {}}}, "InvalidSource", "holds no file"),
        ({"objects": {"requests": {"r.jsonl": ""}}}, "NoRequests", "nothing is proved"),
        ({"objects": {"requests": {"r.jsonl": '\n{"hunter2": 1}'}}}, "InvalidSource", "r.jsonl:2: unknown key"),
        (
            {"decisions": {"secret": "requests"}, "objects": {"requests": {"r.jsonl": '{"hunter2": 1}'}}},
            "InvalidSource",
            "r.jsonl:1: cannot be used$",
        ),
        ({"objects": {"policy": {"big.rego": "#" * 2**20}}}, "TooLarge", "1 MiB"),
    ],
)
def test_a_source_that_cannot_be_used_is_refused_with_its_cause(fields, reason, message):
    with pytest.raises(RefusedError, match=message) as refusal:
        planned(**fields)
    assert refusal.value.reason == reason


POD = {
    "volumes": [{"name": "ca", "secret": {"secretName": "ca", "defaultMode": 288}, "mountPath": "/ca"}],
    "sidecars": [{"name": "proxy", "image": "proxy", "args": ["--port=5432"]}],
    "ports": [{"name": "metrics", "containerPort": 9191}],
}


def test_the_job_has_the_volumes_and_the_sidecars_of_the_pods_and_can_still_end():
    revision = planned("spicedb", pod=POD).data.revision
    for pod in (revision.template["spec"], revision.job["template"]["spec"]):
        assert {"name": "ca", "secret": {"secretName": "ca", "defaultMode": 288}} in pod["volumes"]
        ((engine,), (proxy,)) = pod["containers"], pod["initContainers"]
        assert {"name": "ca", "mountPath": "/ca"} in engine["volumeMounts"]
        assert (proxy["args"], proxy["restartPolicy"]) == (["--port=5432"], "Always")
    assert revision.template["spec"]["containers"][0]["ports"][-1] == POD["ports"][0]


def test_a_volume_that_opa_reads_is_a_copy_so_that_an_edit_is_a_new_revision():
    first, second = (planned(pod=POD, objects={"ca": {"keys.json": text}}).data for text in ("first", "second"))
    copy = first.revision.template["spec"]["volumes"][-1]["secret"]
    (item,) = copy["items"]
    assert (copy["secretName"], copy["defaultMode"], item["path"]) == (first.revision.deployment, 288, "keys.json")
    assert (first.files[item["key"]], first.secret_values) == (b"first", [b"first"])
    assert first.revision.deployment != second.revision.deployment


def test_whatever_reaches_a_pod_makes_new_pods_and_nothing_else_does():
    env = {"env": {"secret": "env"}}
    changes = [
        {},
        {"version": "1.17.0"},
        {"image": "mirror/opa"},
        {"flags": ["--v0-compatible"]},
        {"config": {"labels": {"a": "b"}}},
        {"resources": {"limits": {"memory": "1Gi"}}},
        {"pod": {"nodeSelector": {"a": "b"}}},
        {"objects": {"policy": {"a.rego": "package a"}}},
        env | {"objects": {"env": {"A": "1"}}},
        env | {"objects": {"env": {"A": "2"}}},
    ]
    assert len({planned(**change).ref.deployment for change in changes}) == len(changes)
    assert len({sources(**change).declared for change in changes}) == len(changes)
    assert planned(replicas=5, promote="x", adopt=True, rollout={"watch": "1h"}).ref == planned().ref
    requests = planned(objects={"requests": {"r.jsonl": '{"path": "a"}'}}).ref
    assert (requests.deployment == planned().ref.deployment, requests.revision == planned().ref.revision) == (
        True,
        False,
    )


@pytest.mark.parametrize(
    ("serving", "datastore", "target", "outcome"),
    [
        (None, "", "v4", ("v4", True)),
        ("v1", "a", "v2", ("v2", False)),
        ("v1", "a", "v4", ("v3-phase1", True)),
        ("v3-phase1", "b", "v4", ("v3", True)),
        ("v3", "c", "4", ("v4", False)),
        ("v4", "c", "v3", ("v3", False)),
        # After a rollback the datastore is ahead of the pods.
        ("v2", "b", "v4", ("v3-phase1", False)),
        ("v1", "b", "v2", "DowngradeRefused"),
        ("v3", "c", "v2", "DowngradeRefused"),
        (None, "c", "v2", "DowngradeRefused"),
        ("v1", "a", "v5", "NoUpgradePath"),
        ("v1", "a", "v9", "NotInGraph"),
    ],
)
def test_the_next_hop_follows_the_graph(serving, datastore, target, outcome):
    channel = update_graph.read_graph({"graph": GRAPH.encode()}).channel("postgres", None)
    try:
        hop = update_graph.next_step(channel, serving and channel.node(serving), target, Datastore(migration=datastore))
        assert (hop.node.id, hop.needs_migration) == outcome
    except RefusedError as refusal:
        assert refusal.reason == outcome


def test_a_hop_with_the_same_image_and_flags_still_gets_pods_that_can_confirm_its_migration():
    graph = {"graph": {"g": GRAPH.replace(", phase: write-both", "")}}
    serving = planned("spicedb", graph, version="v3-phase1").data
    situation = PlannerInput(IDENTITY, sources("spicedb", graph, version="v3"), serving, Datastore(migration="b"))
    assert (
        plan_revision(situation).migrations,
        plan_revision(situation).ref.deployment == serving.revision.deployment,
    ) == (("c",), False)


def test_a_stored_status_and_revision_are_read_as_they_were_written_and_start_no_rollout():
    service = json.loads((GOLDEN / "service-v1.json").read_text())
    record, files = (files_of(secret, "Secret") for secret in json.loads((GOLDEN / "revision-v1.json").read_text()))
    status, copy = ServiceStatus.model_validate(service["status"]), read_revision_data(record, files)
    assert status.to_json() == service["status"]
    assert (files_digest(record), files_digest(files)) == (status.serving.revision, copy.revision.files)
    assert copy.revision.to_json() == json.loads(record["revision.json"])

    contents = {SourceRef("ConfigMap", "requests"): SourceContent(copy.requests)}
    contents[SourceRef("ConfigMap", "policy")] = SourceContent({"authz.rego": files["policy-0"]})
    assert (
        DeclaredSources(ServiceSpec.model_validate(service["spec"]), contents, {}).declared == status.rollout.declared
    )
    with pytest.raises(BlockedError, match="later release"):
        read_revision_data({"revision.json": b'{"format": 2}'}, files)
