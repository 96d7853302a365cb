"""The real SpiceDB engine, behind the stand-in for its command line."""

import asyncio

import pytest
from authzed.api import v1

from seatrial.authz import spicedb, spicedb_schema
from seatrial.authz.engine import Endpoint
from seatrial.authz.request_files import in_memory
from tests.support.authz import EXAMPLES, compare, example, found, lines, tokens
from tests.support.engines import KEY, running_spicedbs

SCHEMA = example("spicedb/policy")["schema.zed"]
RELATIONSHIPS = [
    f"document:plan#{rest}" for rest in ("reader@user:member", "reader@user:outcast", "banned@user:outcast")
]
ASSERTIONS = EXAMPLES / "spicedb/requests"


@pytest.fixture(scope="module")
def servers():
    with running_spicedbs(3) as (old, new, scratch):
        wider = SCHEMA.replace(" - banned", "\n\tpermission edit = reader")
        for server, schema in ((old, SCHEMA), (new, wider), (scratch, "definition user {}")):
            server.write_schema(schema)
        old.relate(*RELATIONSHIPS)
        new.relate(*RELATIONSHIPS)
        yield old, new, scratch


def ask(old, new, requests, *flags, key=KEY):
    return compare("spicedb", old.address, new.address, requests, *flags, env=tokens(key))


def connect(server):
    return spicedb.connect(Endpoint(server.address, KEY, timeout=120))


def test_a_schema_that_lets_a_banned_user_in_is_caught(servers):
    old, new, _ = servers
    result = ask(old, new, ASSERTIONS)
    assert (result.returncode, found(result)) == (1, [("access-widened", 5)])
    assert result.json()["findings"][0]["request"]["subject"] == "user:outcast"
    assert ask(old, old, ASSERTIONS, "--shared-datastore").returncode == 0


def test_each_answer_of_a_batch_belongs_to_its_own_check(servers):
    users = {1: "member", 700: "outcast", 1100: "member"}
    checks = [f"document:plan#view@user:{users.get(line, line)}" for line in range(1, 1201)]
    result = ask(*servers[:2], lines(*checks))
    assert found(result) == [("access-widened", 700)]
    assert result.json()["coverage"]["judged"] == {"requests": 1200, "allowedByBaseline": 2}


def test_a_new_permission_widens_access_a_removed_one_narrows_it_and_an_unknown_one_fails(servers):
    old, new, _ = servers
    requests = lines(*(f"document:{rest}@user:member" for rest in ("plan#view", "plan#edit", "plan#nope", "p!an#view")))
    assert found(ask(old, new, requests)) == [("access-widened", 2), ("decision-failed", 3), ("decision-failed", 4)]
    assert found(ask(new, old, requests)) == [("access-narrowed", 2), ("decision-failed", 3), ("decision-failed", 4)]


def test_a_wrong_key_is_no_match(servers):
    result = ask(servers[0], servers[0], ASSERTIONS, key="wrong")
    assert (result.returncode, {rule for rule, _ in found(result)}) == (1, {"decision-failed"})


def test_both_sides_read_one_snapshot_while_relationships_change(servers):
    server = servers[0]
    requests = list(spicedb.read(in_memory({"r.jsonl": b'"document:late#view@user:member"'})[0]))

    async def answers():
        async with connect(server) as first, connect(server) as second, connect(server) as later:
            second.snapshot = first.snapshot
            before = await first.ask(requests)
            server.relate("document:late#reader@user:member")
            return [answers[0].value for answers in (before, await second.ask(requests), await later.ask(requests))]

    assert asyncio.run(answers()) == [False, False, True]


def test_a_replay_ignores_later_writes_and_says_when_its_snapshot_is_gone(servers):
    server = servers[0]
    requests = list(spicedb.read(in_memory({"r.jsonl": b'"document:later#view@user:member"'})[0]))

    async def replays():
        async with connect(server) as first, connect(server) as second:
            mark = await spicedb_schema.SpiceDbDatastore(first).mark(requests[0])
            server.relate("document:later#reader@user:member")
            return [await spicedb_schema.SpiceDbDatastore(second).replay(one, requests) for one in (mark, "lost")]

    assert [(one.answered[0][1].value, one.is_exact) for one in asyncio.run(replays())] == [
        (False, True),
        (True, False),
    ]


def test_a_scratch_copy_has_every_relationship_and_none_from_the_last_copy(servers):
    old, _, scratch = servers
    many = [f"document:d{number}#reader@user:member" for number in range(1100)]
    old.relate(*many[:900])
    old.relate(*many[900:])

    async def copy(most=10_000):
        async with connect(old) as source, connect(scratch) as target:
            await spicedb_schema.copy_datastore(source, await spicedb_schema.read_schema(source), target, most)

    asyncio.run(copy())
    checks = lines(*(one.replace("#reader", "#view") for one in many))
    assert ask(scratch, old, checks).json()["coverage"]["judged"] == {"requests": 1100, "allowedByBaseline": 1100}
    old.relate(many[0], operation=v1.RelationshipUpdate.OPERATION_DELETE)
    asyncio.run(copy())
    assert not scratch.allows("document:d0#view@user:member")
    with pytest.raises(spicedb_schema.TooLargeError):
        asyncio.run(copy(most=1000))
