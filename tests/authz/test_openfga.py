"""Real OpenFGA, in two releases, with its data in memory."""

import asyncio
import contextlib
import json

import pytest

from seatrial.authz import openfga
from seatrial.authz.datastore import SchemaRefusedError, TooLargeError
from seatrial.authz.decisions import DecisionRequest, exact_json
from seatrial.authz.engine import Endpoint, read_all
from seatrial.authz.http import JsonClient
from seatrial.authz.openfga_datastore import OpenFgaDatastore
from seatrial.authz.request_files import in_memory
from seatrial.model.errors import InputError
from tests.support import authz
from tests.support.authz import EXAMPLES, example, found, lines
from tests.support.engines import KEY
from tests.support.openfga import NEW, OLD, model_of, running_openfga, tuple_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.long

MODEL = example("openfga/policy")["model.fga"]
WIDER = MODEL.replace(" but not banned", "")
TUPLES = [f"document:plan#{one}" for one in ("reader@user:member", "reader@user:outcast", "banned@user:outcast")]
MEMBER, OUTCAST = tuple_of("document:plan#view@user:member"), tuple_of("document:plan#view@user:outcast")
FOLDERS = """model
  schema 1.1
type user
type team
  relations
    define member: [user, team#member]
type folder
  relations
    define viewer: [user, user:*, team#member, user with before]
type document
  relations
    define parent: [folder]
    define guest: [user]
    define view: viewer from parent
condition before(now: int, end: int) { now < end }
"""


@pytest.fixture(scope="module")
def old():
    with running_openfga(OLD, "--max-checks-per-batch-check=20") as server:
        server.store = server.create_store("documents", MODEL, *TUPLES)
        yield server


@pytest.fixture(scope="module")
def new():
    with running_openfga(NEW) as server:
        server.store = server.create_store("documents", MODEL, *TUPLES)
        server.first_model = server.call(f"/stores/{server.store}/authorization-models")["authorization_models"][0][
            "id"
        ]
        server.write_model(server.store, WIDER)
        yield server


def compare(baseline, candidate, requests, *flags):
    keys = {"SEATRIAL_AUTHZ_TOKEN": KEY, "SEATRIAL_AUTHZ_CANDIDATE_TOKEN": KEY}
    return authz.compare("openfga", baseline, candidate, requests, *flags, env=keys)


def asking(*bodies):
    return [DecisionRequest(tuple_of(body) if isinstance(body, str) else body, "requests", 1) for body in bodies]


@contextlib.asynccontextmanager
async def datastore(server, store):
    async with JsonClient.connect(Endpoint(server.url, KEY)) as http:
        yield OpenFgaDatastore(http, store)


def test_each_check_of_a_batch_gets_its_own_answer_or_error(old, new):
    banned = {"contextual_tuples": [tuple_of("document:plan#banned@user:member")]}
    requests = [OUTCAST if line == 37 else tuple_of(f"document:plan#view@user:u{line}") for line in range(1, 60)]
    requests += [MEMBER, {"tuple_key": MEMBER} | banned, MEMBER | {"object": "document:no spaces"}]
    result = compare(f"{old.url}/stores/documents", f"{new.url}/stores/{new.store}", lines(*requests))
    assert found(result) == [("access-widened", 37), ("access-widened", 61), ("decision-failed", 62)]


def test_the_tests_of_a_store_file_bring_their_tuples_to_two_models_of_one_store(new):
    newest = f"{new.url}/stores/documents"
    first, requests = f"{newest}/authorization-models/{new.first_model}", EXAMPLES / "openfga/requests"
    result = compare(first, newest, requests)
    assert (result.returncode, found(result)) == (1, [("access-widened", 17)])
    back = compare(newest, first, requests)
    assert (back.returncode, found(back), len(back.json()["intended"])) == (0, [], 1)


def test_a_wrong_key_or_store_is_no_match(old, new, tmp_path):
    flag = f"--candidate-token-file={tmp_path}/key"
    for candidate, key, cause in [("documents", "wrong", "HTTP 401"), ("typo", KEY, "there is no store named typo")]:
        (tmp_path / "key").write_text(key)
        result = compare(f"{old.url}/stores/documents", f"{new.url}/stores/{candidate}", lines(MEMBER), flag)
        assert (found(result), cause in result.stdout) == ([("decision-failed", 1)], True)


def test_its_log_is_read_and_unknown_names_are_told_from_other_errors(old, new):
    async def ask(server, requests):
        async with openfga.connect(Endpoint(f"{server.url}/stores/documents", KEY)) as client:
            store = await client.pinned("documents")
            singly = [await store.ask_one(request) for request in requests]
            return [
                [(one.allows, bool(one.error), one.is_unknown) for one in way]
                for way in (await client.ask(requests), singly)
            ]

    bad_tuple = MEMBER | {"contextual_tuples": [tuple_of("document:plan#gone@user:member")]}
    requests = asking(MEMBER, "document:plan#gone@user:member", "gone:plan#view@user:member", bad_tuple)
    for server in (old, new):
        expected = [(True, False, False), (False, True, True), (False, True, True), (False, True, False)]
        assert asyncio.run(ask(server, requests)) == [expected, expected]
        assert not server.allows(server.store, "document:logged#view@user:member")
        eventually(lambda log=server.log: "document:logged" in log.read_text(), "the log")
        entries = read_all(openfga, in_memory({"openfga.log": server.log.read_bytes()}))
        bodies = [entry.body for entry in entries if isinstance(entry, DecisionRequest)]
        assert bodies[-1] == tuple_of("document:logged#view@user:member", store=server.store)


def test_a_copy_holds_the_tuples_that_decide_under_either_model(old, new):
    until = {"condition": {"name": "before", "context": {"end": 5}}}
    tuples = ["document:a#parent@folder:f", "folder:f#viewer@team:t#member", "team:t#member@team:inner#member"]
    tuples += ["team:inner#member@user:nested", tuple_of("folder:f#viewer@user:timed", **until)]
    tuples += ["document:b#parent@folder:open", "folder:open#viewer@user:*", "document:a#guest@user:former"]
    tuples += [f"folder:f#viewer@user:other{number}" for number in range(250)]
    store = old.create_store("folders", FOLDERS, *tuples)
    # The guest's tuple stays behind, and a later model gives it a meaning.
    old.write_model(store, FOLDERS.replace("    define guest: [user]\n", ""))
    declared = exact_json(model_of(FOLDERS.replace("from parent", "from parent or guest"))).decode()
    timed = [tuple_of("document:a#view@user:timed", context={"now": now}) for now in (1, 9)]
    through_context = tuple_of(
        "document:c#view@user:nested", contextual_tuples=[tuple_of("document:c#parent@folder:f")]
    )
    requests = asking("document:a#view@user:former", "document:a#view@user:nested", "document:b#view@user:any", *timed)
    requests += asking(
        through_context, MEMBER | {"store": "documents"}, tuple_of("document:b#view@user:any", store=store)
    )

    async def run():
        async with datastore(old, store) as live, datastore(new, store) as scratch:
            schema, expected = await live.read_schema(), await live.ask(requests)
            assert [one.allows for one in expected] == [False, True, True, True, False, True, True, True]
            with pytest.raises(TooLargeError):
                await live.copy_to(scratch, schema, declared, requests, 7)
            baseline = await live.copy_to(scratch, schema, declared, requests, 8)
            assert await scratch.write_schema(schema) == live.schema_digest(schema)
            assert await scratch.write_schema(declared) != live.schema_digest(schema)
            assert await baseline.ask(requests) == expected
            assert await scratch.ask(requests) == [expected[1], *expected[1:]]
            with pytest.raises(SchemaRefusedError, match="'document#nothing' relation is undefined"):
                await scratch.write_schema(json.dumps(model_of(FOLDERS.replace("viewer from parent", "nothing"))))

    asyncio.run(run())


def test_list_queries_are_compared_on_a_copy_too(old, new):
    tuples = ["document:a#parent@folder:f", "folder:f#viewer@team:t#member", "team:t#member@user:member"]
    tuples += ["document:b#parent@folder:open", "folder:open#viewer@user:*", "document:c#guest@user:member"]
    old.create_store("lists", FOLDERS, *tuples, "document:d#guest@user:other")
    declared = json.dumps(model_of(FOLDERS.replace("from parent", "from parent or guest")))
    queries = [{"user": "user:member", "relation": "view", "type": "document"}]
    for name, user_type in [("a", "user"), ("a", "team#member"), ("b", "user"), ("d", "user")]:
        queries.append({"user_type": user_type, "relation": "view", "object": f"document:{name}"})
    requests = list(read_all(openfga, in_memory({"lists.jsonl": lines(*queries).encode()})))

    async def run(asked):
        async with datastore(old, "lists") as live, datastore(new, "lists") as scratch:
            baseline = await live.copy_to(scratch, await live.read_schema(), declared, asked, 100)
            await scratch.write_schema(declared)
            return [[one.value for one in await service.ask(asked)] for service in (live, baseline, scratch)]

    objects = ["document:a", "document:b"]
    assert asyncio.run(run(requests[:1])) == [[objects], [objects], [[*objects, "document:c"]]]
    users = [["user:member"], ["team:t#member"], ["user:*"]]
    assert asyncio.run(run(requests[1:])) == [[*users, []], [*users, []], [*users, ["user:other"]]]


def test_a_replay_leaves_out_only_what_clients_can_have_changed(new):
    tuples = [f"document:{name}#parent@folder:{name}" for name in "abc"]
    store = new.create_store("busy", FOLDERS, *tuples, "folder:a#viewer@team:t#member", "team:t#member@user:old")
    checks = [f"document:{name}#view@user:{user}" for name in "abc" for user in ("old", "new")]

    async def run():
        async with datastore(new, "busy") as service:
            mark = await service.mark(asking(MEMBER)[0])
            new.write(store, "team:t#member@user:new", *(f"folder:b#viewer@user:u{number}" for number in range(150)))
            new.write(store, "document:c#parent@folder:c", action="deletes")
            new.write(store, "folder:c#viewer@user:*")
            return await service.replay(mark, asking(*checks))

    replay = asyncio.run(run())
    kept = [request.body for request, _ in replay.answered]
    assert (kept, replay.is_exact) == ([tuple_of(checks[index]) for index in (0, 2, 3)], True)


def test_a_store_file_gives_each_check_the_tuples_that_can_decide_it():
    store_file = {
        "tuple_files": ["./data/tuples.csv", "tuples.jsonl"],
        "tests": [
            {
                "tuples": [tuple_of("team:t#member@user:a"), tuple_of("team:t#member@user:unasked")],
                "check": [{"user": "user:a", "objects": ["doc:1", "doc:2"], "assertions": {"view": True}}],
                "list_objects": [{"user": "user:a", "type": "doc", "assertions": {"view": ["doc:1"]}}],
            }
        ],
    }
    columns = "user_type,user_id,user_relation,relation,object_type,object_id,condition_name,condition_context"
    files = {
        "store.fga.yaml": json.dumps(store_file, indent=1),
        "tuples.csv": f'{columns}\r\nteam,t,member,view,doc,1,before,"{{""end"": 5}}"\r\n',
        "tuples.jsonl": lines(tuple_of("doc:2#view@user:*")),
    }
    first, second, listed = read_all(openfga, in_memory({name: text.encode() for name, text in files.items()}))
    conditional = tuple_of("doc:1#view@team:t#member", condition={"name": "before", "context": {"end": 5}})
    assert first.body["tuples"] == [conditional, tuple_of("team:t#member@user:a")]
    assert second.body["tuples"] == [tuple_of("doc:2#view@user:*")]
    assert (len(listed.body["tuples"]), listed.expect) == (3, ["doc:1"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"user": "ann", "relation": "view", "object": "doc:1"}', ":1: expected `user` with a value such as user:ann"),
        (lines(MEMBER, MEMBER | {"expected": True}), ":2: unknown key expected"),
        (lines(MEMBER | {"condition": {}, "expect": True}), ":1: unknown key condition"),
        (lines(MEMBER | {"expect": "yes"}), ":1: a check expects true or false"),
        ("tests:\n- name: a\n  checks: []\n", ":3: unknown key checks"),
        ("name: a\ntuple_file: gone.yaml\n", ":2: there is no file gone.yaml"),
        (
            "tests:\n- check:\n  - user: user:a\n    assertions: {}\n",
            ":3: a check needs a user, an object and assertions",
        ),
    ],
)
def test_a_bad_request_is_refused_with_its_line(text, message):
    with pytest.raises(InputError, match=message):
        list(read_all(openfga, in_memory({"requests.yaml": text.encode()})))
