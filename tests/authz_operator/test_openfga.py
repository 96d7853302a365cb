"""The real OpenFGA in pods, on a real PostgreSQL, with a client that asks and writes all the time."""

import asyncio
import collections
import contextlib
import json

import aiohttp
import pytest

from seatrial.kube.pod_settings import CONTAINER_SECURITY, POD_SECURITY
from tests.support.authz import example, lines
from tests.support.engines import KEY
from tests.support.node_programs import succeed
from tests.support.openfga import NEW, OLD, OpenFga, openfga, tuple_of
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.long

MODEL = example("openfga/policy")["model.fga"]
WIDER = MODEL.replace(" but not banned", "")
MEMBER, OUTCAST = "document:plan#view@user:member", "document:plan#view@user:outcast"
TUPLES = [f"document:plan#{one}" for one in ("reader@user:member", "reader@user:outcast", "banned@user:outcast")]
RIGHT_ANSWERS = {("write", None), ("written", True), ("member", True), ("outcast", False)}
_MOST_WRITES = 3000
_REVISION = "select max(version_id) from goose_db_version"
_IS_INDEX_VALID = "select indisvalid from pg_index where indexrelid = to_regclass('idx_user_lookup')"
# No real migration of PostgreSQL changes or breaks a decision, so a trigger does it as the last statement runs.
_WITH_THE_MIGRATION = """
    create function fault() returns event_trigger language plpgsql as $$ begin {}; end $$;
    create event trigger fault on ddl_command_end when tag in ('DROP INDEX') execute function fault()
"""


@pytest.fixture(scope="module")
def postgres(node):
    for version in (OLD, NEW):
        node.load_image(f"local/openfga:{version}", {"/openfga": openfga(version)}, ["/openfga"])
    with running_postgres(node) as running:
        yield running


@pytest.fixture
def sql(postgres, shop):
    """Runs statements in the service's own database."""
    shop.secret("openfga", {"datastore_uri": postgres.create_database(shop.namespace), "preshared_key": KEY})
    return lambda statements: postgres.sql(shop.namespace, statements)


def declare(shop, model=MODEL, checks=(MEMBER, OUTCAST), store="documents", migration=None, **spec):
    shop.start()
    shop.config_map("policy", {"model.fga": model})
    shop.config_map("requests", {"checks.jsonl": lines(*map(tuple_of, checks))})
    settings = {"datastore": "postgres", "secret": "openfga", "store": store, "migration": migration or {}}
    timing = {"watch": "1s", "drain": "1s", "recheck": "2s"}
    # On a busy machine, a check can take more than the usual three seconds.
    pods = {"version": OLD, "image": "local/openfga", "replicas": 1, "flags": ["--request-timeout=60s"]}
    shop.declare(engine="openfga", openfga=settings, rollout=timing, **pods | spec)


def serving_store(shop, *tuples):
    """Returns a client of the Service, and the id of the store that the operator has made."""
    shop.reaches("Serving")
    service = OpenFga(shop.cluster.expose(shop.get("Service", "authz")["spec"]["clusterIP"], 8080))
    shop.until(service.is_up, "the Service")
    (store,) = service.call("/stores")["stores"]
    service.write(store["id"], *TUPLES, *tuples)
    return service, store["id"]


def declare_model(shop, model):
    with shop.at_once():
        shop.config_map("policy", {"model.fga": model})


def differences(status):
    return sorted((one["rule"], json.loads(one["request"])["user"]) for one in status["comparison"]["differences"])


@contextlib.contextmanager
def busy_client(shop, store, sql):
    """Asks and writes on new connections, with no retry. Yields a count of outcomes, then looks for its writes."""
    outcomes, url, stop = collections.Counter(), f"{shop.url(8080)}/stores/{store}", []

    async def call(session, name, action, body):
        try:
            async with session.post(f"{url}/{action}", json=body, raise_for_status=True) as response:
                outcomes[name, (await response.json()).get("allowed")] += 1
        except (aiohttp.ClientError, TimeoutError) as error:
            outcomes[name, repr(error)] += 1

    async def work():
        headers = {"Authorization": f"Bearer {KEY}"}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True), headers=headers) as session:
            for number in range(_MOST_WRITES):
                written = tuple_of(f"document:plan#reader@user:new{number}")
                await call(session, "write", "write", {"writes": {"tuple_keys": [written]}})
                await call(session, "written", "check", {"tuple_key": written | {"relation": "view"}})
                await call(session, "member", "check", {"tuple_key": tuple_of(MEMBER)})
                await call(session, "outcast", "check", {"tuple_key": tuple_of(OUTCAST)})
                if stop:
                    return
                await asyncio.sleep(0.2)

    async def start():
        return asyncio.create_task(work())

    task = shop.cluster.inside.run(start())
    try:
        yield outcomes
    finally:
        stop.append(True)
        shop.cluster.inside.run(asyncio.wait([task]))
    task.result()
    assert int(sql("select count(*) from tuple where _user like 'user:new%'")) == outcomes["write", None] > 0


def running_jobs(shop):
    pods = shop.engine_pods()
    return [pod for pod in pods if (pod["spec"]["restartPolicy"], pod["status"]["phase"]) == ("Never", "Running")]


def restart_a_serving_pod(shop):
    deployment = shop.status["serving"]["deployment"]

    def ready():
        pods = [pod for pod in shop.engine_pods() if pod["metadata"]["labels"]["seatrial.dev/pods"] == deployment]
        return {pod["metadata"]["name"] for pod in pods if pod["status"].get("containerStatuses", [{}])[0].get("ready")}

    before = shop.until(lambda: len(names := ready()) == 2 and names, "both pods")
    shop.delete("Pod", min(before))
    shop.until(lambda: ready() - before, "an old pod to start on the half-migrated datastore")


def test_a_model_and_a_killed_migration_cost_no_answer_and_no_write(node, shop, postgres, sql):
    declare(shop, replicas=2)
    service, store = serving_store(shop)
    assert (sql(_REVISION), shop.send("GET", f"{shop.url(8080)}/stores")[0]) == ("5", 401)
    address = shop.engine_pods()[-1]["status"]["podIP"]
    assert [shop.send("GET", f"http://{address}:{port}/") for port in (2112, 3000, 3001)] == [None] * 3

    service.write_model(store, WIDER)
    (drift,) = shop.until(lambda: shop.status.get("drift"))
    assert (drift["object"], service.allows(store, OUTCAST)) == ("OpenFGA model", False)
    models = sql("select count(*) from authorization_model")

    with busy_client(shop, store, sql) as outcomes:
        declare_model(shop, MODEL.replace("not banned", "not blocked"))
        assert shop.reaches("Failed")["rollout"]["reason"] == "SchemaRefused"
        declare_model(shop, WIDER + "    define owner: [user]\n")
        held = shop.reaches("Held")
        assert differences(held) == [("access-widened", "user:outcast")]
        (unreached,) = held["comparison"]["unreached"]
        assert "document#owner" in json.dumps(unreached)
        declare_model(shop, MODEL)
        shop.reaches("Serving")
        assert sql("select count(*) from authorization_model") == models

        # The new index waits for this transaction, and clients do not.
        with postgres.transaction(shop.namespace, "lock table tuple in row exclusive mode"):
            shop.change(version=NEW)
            shop.until(lambda: sql(_IS_INDEX_VALID) == "f", "the migration to be half done")
            (job,) = shop.until(lambda: running_jobs(shop), "the Job's pod to be reported")
            node.kill_container(job)
            sql("select pg_terminate_backend(pid, 60000) from pg_stat_activity where query like 'CREATE INDEX%'")
        failed = shop.reaches("Failed")["rollout"]
        assert (failed["reason"], "INVALID index" in failed["message"], sql(_REVISION)) == (
            "MigrationFailed",
            True,
            "5",
        )
        restart_a_serving_pod(shop)

        sql("drop index concurrently idx_user_lookup")
        with shop.at_once():
            shop.patch("authz", "authz", {"metadata": {"annotations": {"seatrial.dev/retry": "1"}}})
        assert shop.reaches("Serving")["servingVersion"] == NEW
        assert (sql(_REVISION), sql(_IS_INDEX_VALID)) == ("6", "t")
        shop.until_drained()
    assert set(outcomes) == RIGHT_ANSWERS

    declare_model(shop, WIDER)
    shop.reaches("Held")
    assert shop.command("authz", "promote", "authz", "--yes").returncode == 0
    shop.reaches("Serving")
    assert service.allows(store, OUTCAST)
    assert shop.command("authz", "rollback", "authz", "--yes").returncode == 0
    shop.until(lambda: not service.allows(store, OUTCAST), "the previous model")


def test_access_that_a_release_or_its_migration_changes_is_held(shop, postgres, sql):
    # The old release takes a condition that the model allows only for `user:*`, and the new one ignores such a tuple.
    model = MODEL.replace("[user, team#member]", "[user, user:* with always]") + "condition always(x: int) { x > 0 }\n"
    guest = "document:plan#view@user:guest"
    declare(shop, model, (MEMBER, OUTCAST, guest))
    conditional = tuple_of("document:plan#reader@user:guest", condition={"name": "always", "context": {"x": 1}})
    service, store = serving_store(shop, conditional)
    sql(_WITH_THE_MIGRATION.format("delete from tuple where relation = 'banned'"))
    with busy_client(shop, store, sql):
        # The operator cannot tell that this is the same database.
        with shop.at_once():
            uri = f"{postgres.uri(shop.namespace)}&search_path=public"
            shop.secret("openfga", {"datastore_uri": uri, "preshared_key": KEY})
            shop.change(version=NEW)
        status = shop.reaches("Held")
    assert differences(status) == [("access-narrowed", "user:guest"), ("access-widened", "user:outcast")]
    assert (status["servingVersion"], service.allows(store, guest), sql(_REVISION)) == (OLD, True, "6")


def test_a_job_that_succeeds_and_pods_that_are_ready_prove_no_migration(node, shop, postgres, sql):
    # The Job migrates another database than the pods use. Theirs is at the oldest revision that /healthz accepts.
    shop.secret("owner", {"datastore_uri": postgres.create_database("mistaken")})
    flags = ["--datastore-engine=postgres", f"--datastore-uri={postgres.uri(shop.namespace)}"]
    succeed(*node.in_network(openfga(OLD), "migrate", *flags, "--version=4"))
    declare(shop, migration={"secret": "owner"})
    shop.until(lambda: "HTTP 500" in shop.status.get("rollout", {}).get("message", ""), "a failed check")
    assert (postgres.sql("mistaken", _REVISION), shop.status["phase"]) == ("5", "Starting")
    assert (shop.condition("Ready")["status"], shop.status.get("datastore", {}).get("migration")) == ("False", None)

    succeed(*node.in_network(openfga(OLD), "migrate", *flags))
    serving_store(shop)
    sql(_WITH_THE_MIGRATION.format("alter table tuple rename condition_name to lost"))
    shop.change(version=NEW, openfga={"migration": None})
    status = shop.reaches("Failed")
    assert (status["rollout"]["reason"], status["servingVersion"], sql(_REVISION)) == ("NoDecision", OLD, "6")
    assert status["datastore"]["migration"] == OLD


def test_a_store_in_use_is_adopted_and_upgraded_once_its_clients_have_a_key(node, shop, postgres, sql):
    datastore = ["--datastore-engine=postgres", f"--datastore-uri={postgres.uri(shop.namespace)}"]
    succeed(*node.in_network(openfga(OLD), "migrate", *datastore))
    flags = ["--playground-enabled=false", "--metrics-enabled=false", "--request-timeout=60s"]
    container = {"name": "openfga", "image": f"local/openfga:{OLD}", "args": ["run", *datastore, *flags]}
    pod = {"containers": [container | {"securityContext": CONTAINER_SECURITY}], "securityContext": POD_SECURITY}
    labels = {"app": "openfga"}
    shop.put(
        "Deployment",
        "by-hand",
        spec={"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    )
    address = shop.put("Service", "authz", spec={"selector": labels, "ports": [{"port": 8080}]})["spec"]["clusterIP"]
    service = OpenFga(node.expose(address, 8080))
    shop.until(service.is_up, "the Service")
    store = service.create_store("documents", MODEL, *TUPLES)
    with busy_client(shop, store, sql) as outcomes:
        declare(shop, store=store, version=NEW, adopt=True)
        assert shop.reaches("Held")["comparison"]["counts"] == {"clients-locked-out": 1}
        assert shop.command("authz", "promote", "authz", "--yes").returncode == 0
        status = shop.reaches("Serving")
    assert set(outcomes) == RIGHT_ANSWERS
    assert (status["comparison"]["reason"], sql(_REVISION), sql("select id from store")) == (
        "DecisionsUnchanged",
        "6",
        store,
    )
