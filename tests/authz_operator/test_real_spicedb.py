"""The `spicedb` program on PostgreSQL, in pods. A trigger in the database stops a migration, or makes it do harm."""

import json
import re

import aiohttp
import grpc
import pytest
from authzed.api import v1

from seatrial.authz_operator.engines import spicedb_migrations
from seatrial.kube.pod_settings import CONTAINER_SECURITY, POD_SECURITY
from tests.support import real_spicedb
from tests.support.authz import example, lines
from tests.support.authz_holding import Phases, kill_at_each
from tests.support.engines import KEY, SpiceDb, stand_in_datastore, stand_in_program
from tests.support.postgres import PASSWORD, running_postgres
from tests.support.real_spicedb import HALFWAY, MEMBER, NEW, NEW_HEAD, OLD, OLD_HEAD, OUTCAST, TEMP, BusyClient
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, real_spicedb.needs_spicedb]

SCHEMA = example("spicedb/policy")["schema.zed"]
RELATIONSHIPS = [f"document:plan#{one}" for one in ("reader@user:member", "reader@user:outcast", "banned@user:outcast")]
RIGHT = {("member", True), ("outcast", False), ("own write", True)}


@pytest.fixture(scope="module")
def postgres(node):
    for version in (OLD, NEW):
        node.load_image(f"real/spicedb:{version}", {"/spicedb": real_spicedb.program(version)}, ["/spicedb"])
    with running_postgres(node) as server:
        yield server


def program(version, uri):
    return ["env", *real_spicedb.variables(uri), real_spicedb.program(version)]


def database_in_use(node, postgres, name, folder):
    """The old release has made it, and has written the schema and the relationships."""
    uri = postgres.create_database(name)
    assert real_spicedb.run(node, program(OLD, uri), "datastore", "migrate", "head").returncode == 0
    with real_spicedb.serving(node, program(OLD, uri), 50151, folder / "seed.log") as client:
        client.write_schema(SCHEMA)
        client.relate(*RELATIONSHIPS)
    return uri


def in_last_step(postgres, database, statement):
    """Runs `statement` in the transaction of the migration's last step."""
    function = f"create function extra() returns trigger language plpgsql as $$ begin {statement}; return new; end $$"
    when = f"before update on alembic_version for each row when (new.version_num = '{NEW_HEAD}')"
    postgres.sql(database, f"{function}; create trigger extra {when} execute function extra()")


def migration_of(postgres, database):
    return postgres.sql(database, "select version_num from alembic_version")


def declare(shop, uri, version, listed=(NEW, OLD), requests=(MEMBER, OUTCAST, TEMP), **spec):
    heads = {OLD: OLD_HEAD, NEW: NEW_HEAD}
    nodes = [{"id": one, "migration": heads[one]} for one in listed]
    channel = {"name": "stable", "metadata": {"datastore": "postgres", "default": "true"}, "nodes": nodes}
    channel["edges"] = {OLD: [NEW]} if NEW in listed else {}
    shop.start()
    shop.secret("spicedb", {"datastore_uri": uri, "preshared_key": KEY})
    shop.config_map("policy", {"schema.zed": SCHEMA})
    shop.config_map("requests", {"requests.jsonl": lines(*requests)})
    shop.config_map("graph", {"graph.yaml": json.dumps({"channels": [channel]})})
    settings = {"datastore": "postgres", "secret": "spicedb", "updateGraph": {"configMap": "graph"}}
    shop.declare(engine="spicedb", version=version, image="real/spicedb", spicedb=settings, **spec)


def service_client(shop):
    return SpiceDb(shop.cluster.expose(shop.get("Service", "authz")["spec"]["clusterIP"], 50051))


def serving_pods(shop):
    name = shop.status["serving"]["deployment"]
    return [pod for pod in shop.engine_pods() if pod["metadata"]["labels"]["seatrial.dev/pods"] == name]


def is_ready(pod):
    return any(one["type"] == "Ready" and one["status"] == "True" for one in pod["status"].get("conditions", []))


def differences(status):
    return [(one["rule"], json.loads(one["request"])["subject"]) for one in status["comparison"]["differences"]]


def test_an_upgrade_survives_a_migration_that_is_killed_halfway(node, postgres, shop):
    declare(shop, postgres.create_database("upgrade"), OLD, replicas=2, pod={"labels": {"app": "spicedb"}})
    shop.reaches("Serving")
    with service_client(shop) as service:
        service.relate(*RELATIONSHIPS)
    in_last_step(postgres, "upgrade", "perform pg_advisory_xact_lock(1)")

    with BusyClient(shop) as client:
        with postgres.transaction("upgrade", "select pg_advisory_xact_lock(1)"):
            shop.change(version=NEW)
            shop.until(lambda: migration_of(postgres, "upgrade") == HALFWAY, "the first step")
            # The old pods need no operator to restart.
            shop.operators[-1].kill()
            for old in serving_pods(shop):
                shop.delete("Pod", old["metadata"]["name"])
                shop.until(lambda: sum(map(is_ready, serving_pods(shop))) == 2, "an old pod to restart")
            (job,) = [pod for pod in shop.engine_pods() if "-migrate-" in pod["metadata"]["name"]]
            node.kill_container(job)
            shop.forget_leader()
            shop.start()
            status = shop.reaches("Failed")
        assert (status["rollout"]["reason"], status["servingVersion"]) == ("MigrationFailed", OLD)
        assert (migration_of(postgres, "upgrade"), status["datastore"]["attempted"]) == (HALFWAY, [HALFWAY, NEW_HEAD])

        # The answer to TEMP keeps changing, which is no fault of the migration.
        shop.patch("authz", "authz", {"metadata": {"annotations": {"seatrial.dev/retry": "1"}}})
        shop.until(lambda: shop.status["phase"] != "Failed")
        status = shop.reaches("Serving")
        assert (status["servingVersion"], status["datastore"]) == (NEW, {"migration": NEW_HEAD})
        assert shop.verdict("DecisionsMatch") == ("True", "Matched")
        shop.until_drained()

        shop.change(version=OLD)
        assert shop.reaches("Refused")["rollout"]["reason"] == "DowngradeRefused"

        rolled_back = shop.command("authz", "rollback", "authz", "--yes")
        assert rolled_back.returncode == 0, rolled_back.stderr
        shop.until(lambda: (shop.status["phase"], shop.status["servingVersion"]) == ("Serving", OLD))
        shop.until_drained()
    assert (set(client.outcomes), client.lost_writes()) == (RIGHT, [])
    assert not re.search(f"{PASSWORD}|{KEY}", shop.story() + json.dumps(shop.all("Event")))


def test_a_migration_that_changes_a_decision_is_held_and_a_backup_leads_back(node, postgres, shop, tmp_path):
    """The datastore is older than the first revision, whose release is newer than the graph."""
    uri = database_in_use(node, postgres, "harmed", tmp_path)
    backup = postgres.create_database("backup", template="harmed")
    in_last_step(postgres, "harmed", "delete from relation_tuple where relation = 'banned'")
    declare(shop, uri, NEW, listed=[OLD], paused=True)
    shop.reaches("Paused")
    phases = Phases(shop)
    phases.allow("Paused", "Checking", "Starting", "Comparing", "Switching")
    shop.change(paused=False)
    shop.until(lambda: shop.status.get("servingVersion") == OLD, "the release that the datastore is at")

    kill_at_each(shop, phases, "Migrating")
    phases.release()
    status = shop.reaches("Held")
    assert (differences(status), migration_of(postgres, "harmed")) == ([("access-widened", "user:outcast")], NEW_HEAD)
    assert "1 request had another answer before the migration. The datastore" in status["comparison"]["message"]

    with BusyClient(shop) as client:
        # A new rollout has no migration of its own, and must not forget that one.
        shop.change(flags=["--log-level=warn"])
        assert differences(shop.reaches("Held")) == [("access-widened", "user:outcast")]
    assert (set(client.outcomes) - RIGHT, client.lost_writes()) == ({("outcast", True)}, [])

    with shop.at_once():
        shop.secret("spicedb", {"datastore_uri": backup, "preshared_key": KEY})
        shop.config_map("requests", {"r.jsonl": lines(MEMBER, {"check": OUTCAST, "expect": False})})
        shop.change(version=OLD)
        with service_client(shop) as service:
            service.relate(TEMP.replace("#view", "#reader"), operation=v1.RelationshipUpdate.OPERATION_DELETE)
    status = shop.reaches("Serving")
    assert (status["servingVersion"], status["datastore"]) == (OLD, {"migration": OLD_HEAD})
    shop.until_drained()
    with service_client(shop) as service:
        assert (service.allows(MEMBER), service.allows(OUTCAST)) == (True, False)


def test_a_wider_schema_is_held_and_a_permission_can_be_renamed(node, postgres, shop):
    """The database has a certificate of its own authority, and the server's limits are below the size of a page."""
    files = {"ssl_cert_file": node.certificate, "ssl_key_file": node.folder / "node.key", "ssl": "on"}
    postgres.sql("postgres", "".join(f"alter system set {key} = '{value}';" for key, value in files.items()))
    postgres.sql("postgres", "select pg_reload_conf()")
    uri = postgres.create_database("schemas").replace("=disable", "=verify-full&sslrootcert=/ca/ca.crt")
    shop.secret("database-ca", {"ca.crt": node.certificate.read_text()})
    pod = {"volumes": [{"name": "ca", "mountPath": "/ca", "secret": {"secretName": "database-ca"}}]}
    limits = ["--max-read-relationships-limit=7", "--write-relationships-max-updates-per-call=3"]
    declare(shop, uri, NEW, pod=pod, flags=limits)
    shop.reaches("Serving")
    with service_client(shop) as service:
        for relationship in [*(f"document:a{number}#reader@user:member" for number in range(20)), *RELATIONSHIPS]:
            service.relate(relationship)

    with BusyClient(shop) as client:
        with shop.at_once():
            shop.config_map("policy", {"schema.zed": SCHEMA.replace(" - banned", "")})
        assert differences(shop.reaches("Held")) == [("access-widened", "user:outcast")]
        shop.until(lambda: len(shop.all("Deployment")) == 1, "the scratch pod to go")
    assert (set(client.outcomes), client.lost_writes()) == (RIGHT, [])

    with shop.at_once():
        shop.config_map("policy", {"schema.zed": SCHEMA.replace("view", "read")})
        shop.config_map("requests", {"r.jsonl": lines(MEMBER.replace("view", "read"))})
    held = shop.reaches("Held")
    assert {("access-widened", "user:member"), ("access-narrowed", "user:member")} <= set(differences(held))
    assert shop.command("authz", "promote", "authz", "--yes").returncode == 0
    shop.reaches("Serving")
    with service_client(shop) as service:
        assert [service.allows(check.replace("view", "read")) for check in (MEMBER, OUTCAST)] == [True, False]


def test_an_adopted_service_keeps_its_ports_and_is_migrated_only_afterwards(node, postgres, shop, tmp_path):
    uri, labels = database_in_use(node, postgres, "adopted", tmp_path), {"app": "spicedb"}
    flags = [f"--datastore-conn-uri={uri}", f"--grpc-preshared-key={KEY}", "--datastore-engine=postgres"]
    container = {
        "name": "spicedb",
        "image": f"real/spicedb:{OLD}",
        "args": ["serve", *flags, "--http-enabled", "--telemetry-endpoint=", "--skip-release-check"],
        "readinessProbe": {"grpc": {"port": 50051}, "periodSeconds": 1, "timeoutSeconds": 5},
        "securityContext": CONTAINER_SECURITY,
    }
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container], "securityContext": POD_SECURITY}}
    shop.put("Deployment", "own", spec={"selector": {"matchLabels": labels}, "template": template})
    ports = [{"name": "grpc", "port": 50051}, {"name": "http", "port": 80, "targetPort": 8443}]
    shop.put("Service", "authz", spec={"selector": labels, "ports": ports})

    with BusyClient(shop) as client:
        declare(shop, uri, NEW, adopt=True)
        assert shop.reaches("Serving")["servingVersion"] == NEW
        shop.until_drained()
    assert (set(client.outcomes), client.lost_writes()) == (RIGHT, [])
    assert shop.events().index("Adopted") < shop.events().index("Migrating")

    async def schema_over_http():
        async with aiohttp.request("POST", url, json={}, headers={"Authorization": f"Bearer {KEY}"}) as response:
            return (await response.json())["schemaText"]

    url = f"{shop.url(80)}/v1/schema/read"
    assert "reader - banned" in node.inside.run(schema_over_http())


def behaviour(node, old, new, log):
    """Returns all that the operator relies on, of a program's command line. The datastore is empty at first."""
    seen = {}

    def migrate(name, command, *arguments):
        result = real_spicedb.run(node, command, "datastore", "migrate", *arguments)
        steps = spicedb_migrations.migrations_begun(result.stderr)
        seen[name] = result.returncode, steps[-1:] if name == "first" else steps

    def serve(name, command, *flags):
        def told():
            return inspector.read(f"{head}\n{log.read_text()}", client.is_healthy())

        head = real_spicedb.run(node, command, "datastore", "head").stdout
        inspector = spicedb_migrations.SpiceDbInspector("postgres", None)
        with real_spicedb.serving(node, command, 50152, log, "--datastore-readonly", *flags) as client:
            seen[name] = eventually(told, log.read_text), client.is_healthy()
            with SpiceDb(client.port, key="wrong") as stranger, pytest.raises(grpc.RpcError) as refusal:
                stranger.read_schema()
            seen[f"{name}, wrong key"] = refusal.value.code()

    serve("empty", new)
    migrate("first", old, OLD_HEAD)
    serve("at its head", old)
    serve("behind", new)
    migrate("with a flag of serve", new, NEW_HEAD, "--http-enabled")
    migrate("onward", new, NEW_HEAD, "--datastore-mysql-table-prefix=unused")
    migrate("again", new, NEW_HEAD)
    migrate("back", new, OLD_HEAD)
    serve("ahead", old, f"--datastore-allowed-migrations={HALFWAY}")
    serve("ahead and allowed", old, "--datastore-allowed-migrations=none", f"--datastore-allowed-migrations={NEW_HEAD}")
    return seen


def test_the_stand_in_and_the_list_of_migrations_agree_with_the_program(node, postgres, tmp_path):
    uri = postgres.create_database("real")
    real = behaviour(node, program(OLD, uri), program(NEW, uri), tmp_path / "log")
    with stand_in_datastore(node, 15431) as uri:
        old, new = (stand_in_program(head, uri) for head in (OLD_HEAD, NEW_HEAD))
        assert behaviour(node, old, new, tmp_path / "log") == real
    assert (real["onward"], real["back"], real["empty"][0].head) == ((0, [HALFWAY, NEW_HEAD]), (1, []), NEW_HEAD)

    whole = real_spicedb.run(node, program(NEW, postgres.create_database("whole")), "datastore", "migrate", "head")
    known = spicedb_migrations.MIGRATIONS["postgres"]
    assert spicedb_migrations.migrations_begun(whole.stderr)[-len(known) :] == list(known)
