"""The real SpiceDB engine in pods. Its command line and its migrations are those of tests/support/authz_spicedb.py."""

import base64
import itertools
import json
import re

import pytest

from tests.support.authz import example
from tests.support.authz_holding import Phases, kill_at_each
from tests.support.authz_node import load_spicedb
from tests.support.authz_spicedb import FAILING, HALFWAY, SKIPPED
from tests.support.engines import KEY, SpiceDb, stand_in_datastore
from tests.support.node_isolation import ADDRESS

pytestmark = pytest.mark.long

SCHEMA = example("spicedb/policy")["schema.zed"]
WIDER = SCHEMA.replace(" - banned", "")
MEMBER, OUTCAST = "document:plan#view@user:member", "document:plan#view@user:outcast"
NODES = [
    {"id": "v1.56.0", "migration": FAILING},
    {"id": "v1.55.0", "migration": SKIPPED},
    {"id": "v1.54.0", "migration": "populate-schema-tables"},
    {"id": "v1.52.0", "migration": "add-index-for-transaction-gc"},
    {"id": "v1.14.0", "migration": "drop-bigserial-ids"},
    {"id": "v1.14.0-phase2", "tag": "v1.14.0", "migration": "add-xid-constraints", "phase": "write-both-read-new"},
    {"id": "v1.14.0-phase1", "tag": "v1.14.0", "migration": "add-xid-columns", "phase": "write-both-read-old"},
    {"id": "v1.13.0", "migration": "add-ns-config-id"},
]
EDGES = {old["id"]: [new["id"]] for new, old in itertools.pairwise(NODES)} | {"v1.54.0": ["v1.55.0", "v1.56.0"]}
CHANNEL = {"name": "stable", "metadata": {"datastore": "postgres", "default": "true"}, "nodes": NODES, "edges": EDGES}
_PORTS = itertools.count(15432)


@pytest.fixture(scope="module", autouse=True)
def images(node):
    phased = " ".join(one["migration"] for one in NODES if "phase" in one)
    for one in NODES:
        if "phase" not in one:
            load_spicedb(
                node, one["id"], one["migration"], phased, has_engine=one["id"] in ("v1.13.0", "v1.14.0", "v1.52.0")
            )


@pytest.fixture
def datastore(node, shop):
    port = next(_PORTS)
    shop.secret("owner", {"datastore_uri": f"postgres://owner:ownerpassword@{ADDRESS}:{port}"})
    with stand_in_datastore(node, port) as uri, SpiceDb(node.expose(ADDRESS, port)) as host:
        shop.secret("spicedb", {"datastore_uri": uri, "preshared_key": KEY})
        yield host


def declare(shop, version, schema=SCHEMA):
    shop.start()
    shop.config_map("policy", {"schema.zed": schema})
    shop.config_map("requests", example("spicedb/requests"))
    shop.config_map("graph", {"graph.yaml": json.dumps({"channels": [CHANNEL]})})
    settings = {"datastore": "postgres", "secret": "spicedb", "updateGraph": {"configMap": "graph"}}
    settings["migration"] = {"secret": "owner"}
    timing = {"watch": "1s", "drain": "1s", "recheck": "1s"}
    shop.declare(engine="spicedb", version=version, image="local/spicedb", spicedb=settings, rollout=timing)


def serve(shop, datastore, version):
    declare(shop, version)
    shop.reaches("Serving")
    relate(datastore)


def relate(datastore):
    datastore.relate(
        *(f"document:plan#{one}" for one in ("reader@user:member", "reader@user:outcast", "banned@user:outcast"))
    )


def client(shop):
    return SpiceDb(shop.cluster.expose(shop.get("Service", "authz")["spec"]["clusterIP"], 50051))


def declare_schema(shop, schema):
    with shop.at_once():
        shop.config_map("policy", {"schema.zed": schema})


def test_a_schema_is_tried_on_a_copy_and_written_only_when_it_may_be(shop, datastore):
    serve(shop, datastore, "v1.52.0")
    with client(shop) as service:
        assert (service.allows(MEMBER), service.allows(OUTCAST)) == (True, False)

        datastore.write_schema(WIDER)
        shop.until(lambda: shop.status.get("drift"))
        assert (shop.status["drift"][0]["object"], service.allows(OUTCAST)) == ("SpiceDB's schema", False)

        declare_schema(shop, WIDER.replace("\trelation banned: user\n", ""))
        assert shop.reaches("Failed")["rollout"]["reason"] == "SchemaRefused"

        declare_schema(shop, WIDER)
        comparison = shop.reaches("Held")["comparison"]
        (difference,) = comparison["differences"]
        assert not comparison.get("unreached"), "the outcast's request reaches the ban that is removed"
        assert (difference["rule"], json.loads(difference["request"])["subject"]) == ("access-widened", "user:outcast")
        assert not service.allows(OUTCAST)

        assert shop.command("authz", "promote", "authz", "--yes").returncode == 0
        shop.reaches("Serving")
        assert service.allows(OUTCAST)
    shop.until(lambda: len(shop.all("Deployment")) == 1)


def test_a_phased_upgrade_goes_hop_by_hop_and_cannot_be_undone(shop, datastore):
    """The datastore is in use, and the declared schema is held, so the pods are compared on the stored one."""
    datastore.write_schema(SCHEMA)
    relate(datastore)
    declare(shop, "v1.13.0", WIDER)
    shop.reaches("Held")
    with shop.at_once():
        shop.config_map("policy", {"schema.zed": SCHEMA})
        shop.change(version="v1.14.0")
    assert shop.reaches("Serving")["servingVersion"] == "v1.14.0"
    assert shop.events().count("Serving") <= 1
    assert shop.events().count("Matched") == 3
    assert datastore.migrations() == [(one["migration"], "owner") for one in reversed(NODES[-4:])]
    served = [event["message"].split()[3] for event in shop.all("Event") if event["reason"] == "Switching"]
    assert served[:4] == ["v1.13.0", "v1.14.0-phase1", "v1.14.0-phase2", "v1.14.0"]

    shop.change(version="v1.13.0")
    assert shop.reaches("Refused")["rollout"]["reason"] == "DowngradeRefused"


def test_a_migration_runs_once_is_verified_and_leaves_the_old_pods_restartable(shop, datastore):
    serve(shop, datastore, "v1.52.0")
    phases = Phases(shop)
    phases.allow("Serving", "Checking")
    shop.change(version="v1.54.0")
    phases.until_done_with("Migrating")
    (old,) = [pod for pod in shop.engine_pods() if pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet"]
    assert "authz-migration" in shop.names("ServiceAccount")
    shop.delete("Pod", old["metadata"]["name"])
    shop.until(lambda: any(pod["status"].get("containerStatuses", [{}])[0].get("ready") for pod in shop.engine_pods()))

    kill_at_each(shop, phases, "Migrating")
    phases.release()
    assert shop.reaches("Serving")["servingVersion"] == "v1.54.0"
    shop.until(lambda: not shop.all("Job") and "authz-migration" not in shop.names("ServiceAccount"))
    shop.until_drained()
    rings = [pod["spec"]["containers"][0]["args"][-1] for pod in (old, shop.engine_pods()[0])]
    assert len({ring.partition("--dispatch-upstream-addr=")[2] for ring in rings}) == 2

    shop.change(version="v1.56.0")
    assert shop.reaches("Failed")["rollout"]["reason"] == "MigrationFailed"
    assert "the datastore never" in shop.condition("Degraded")["message"]
    # Only the Job's log has the name of its first step.
    assert shop.status["datastore"]["attempted"] == [HALFWAY, FAILING]
    assert "authz-baseline" in shop.names("Secret")

    shop.change(version="v1.55.0")
    shop.reaches("Starting")
    shop.change(rollout={"startTimeout": "5s"})
    assert "is not confirmed" in shop.reaches("Failed")["rollout"]["message"]

    assert [run[0] for run in datastore.migrations()] == [NODES[index]["migration"] for index in (3, 2, 0, 1)]
    assert (shop.status["servingVersion"], shop.verdict("Ready")[0]) == ("v1.54.0", "True")
    copies = [secret for secret in shop.all("Secret") if secret["metadata"]["name"].startswith("authz-")]
    assert not any(b"ownerpassword" in base64.b64decode(text) for one in copies for text in one["data"].values())
    assert not re.search(f"password|{KEY}", shop.story() + json.dumps(shop.all("Event")))
