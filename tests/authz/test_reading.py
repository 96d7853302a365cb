"""Files of requests as people and engines write them."""

import gzip
import json
import subprocess

import pytest

from seatrial.authz import cerbos, opa, openfga, spicedb
from seatrial.authz.decisions import ABSENT, DecisionRequest
from seatrial.authz.engine import read_all
from seatrial.authz.request_files import in_memory, on_disk
from seatrial.model.errors import InputError
from tests.support.authz import lines, write

REQUESTS = [{"path": "authz/allow", "input": {"user": "é"}}, {"path": "authz/allow", "input": {"n": 2**70}}]
CLEAN = lines(*REQUESTS)


def entries(engine, content, name="requests.jsonl"):
    return list(read_all(engine, in_memory({name: content if isinstance(content, bytes) else content.encode()})))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.jsonl", CLEAN.encode("utf-8-sig")),
        ("r.jsonl", CLEAN.encode("utf-16")),
        ("r.jsonl", CLEAN.replace("\n", "\r\n\r\n").rstrip()),
        ("r.txt", "# from the shop\n\n" + CLEAN),
        ("r.jsonl.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("r.json", json.dumps(REQUESTS)),
        ("r.json", json.dumps(REQUESTS, indent=2)),
        ("r.json", "\n".join(json.dumps(request, indent=2) for request in REQUESTS)),
        ("r.jsonl", CLEAN.replace("authz/allow", "data.authz.allow")),
        ("r.jsonl", CLEAN.replace("authz/allow", "/v1/data/authz/allow")),
    ],
)
def test_a_file_gives_the_same_requests_however_it_was_saved(name, content):
    assert [entry.body for entry in entries(opa, content, name)] == REQUESTS


@pytest.mark.parametrize(
    ("engine", "content", "message"),
    [
        (opa, CLEAN + '{"path": "a", \n', ":3: not one JSON value"),
        (opa, '{"input": {}}', ":1: a request needs a path"),
        (opa, '{"path": "../../health"}', ":1: a request needs a path"),
        (opa, '{"path": "a", "expcet": true}', ":1: unknown key expcet"),
        (opa, CLEAN + "7", ":3: expected a request"),
        (opa, '{"path": "a", "input": ' + "[" * 300 + "]" * 300 + "}", ":1: .*deep"),
        (opa, '{"path": "a", "input": ' + "[" * 100_000 + "]" * 100_000 + "}", ":1: "),
        (opa, '{"path": "caf\xe9"}'.encode("latin-1"), "save it as UTF-8"),
        (opa, gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot be read"),
        (cerbos, '{"principal": {}, "resource": {}}', ":1: expected a request"),
        (cerbos, '{"principal": {}, "resource": {}, "action": "a", "expect": "yes"}', ":1: expect is"),
        (spicedb, '"document:plan#view"', ":1: expected a check"),
        (spicedb, '{"check": "a:b#c@d:e", "expect": "maybe"}', ":1: expect is"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_place_and_its_cause(engine, content, message):
    with pytest.raises(InputError, match=message):
        entries(engine, content)


def test_json_lines_are_streamed(tmp_path):
    (tmp_path / "r.jsonl").write_text(CLEAN + "not JSON")
    assert next(read_all(opa, on_disk([str(tmp_path)]))).body == REQUESTS[0]


def test_a_link_or_a_tuple_file_leads_only_into_the_given_folders_or_to_what_git_tracks(tmp_path):
    def read(path, *policies):
        return list(read_all(openfga, on_disk([str(tmp_path / path)], [tmp_path / one for one in policies])))

    write(tmp_path, {"private.yaml": "[]", "policy/tuples.yaml": "[]", "linked/a.md": ""})
    write(tmp_path, {"policy/tests/a.fga.yaml": "tuple_file: ../tuples.yaml"})
    write(tmp_path, {"climbing/a.fga.yaml": "tuple_file: ../private.yaml"})
    (tmp_path / "linked/a.yaml").symlink_to("../private.yaml")
    (tmp_path / "named.yaml").symlink_to("private.yaml")
    assert read("policy") == read("policy/tests", "policy") == read("named.yaml") == []
    for command in ("init -q", "add policy named.yaml"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    assert read("policy/tests/a.fga.yaml") == []
    for path in ("linked", "climbing", "climbing/a.fga.yaml", "named.yaml"):
        with pytest.raises(InputError, match="to what git does not track"):
            read(path)


def test_rego_tests_give_their_literal_requests_and_count_the_rest():
    text = """package authz_test
import data.authz

admin := {"role": "admin"}

test_admin if authz.allow with input as admin
test_guest if {
    not authz.allow with input as {"role": "guest", "tags": [1, null],}
    data.authz.limit == 10 with input as {}
}
test_mocked if { authz.allow with input as admin with data.roles as {} }
test_computed if { authz.allow with input as object.union(admin, {}) }
todo_test_later if { authz.allow with input as admin }
"""
    read = entries(opa, text, "authz_test.rego")
    assert [
        (*one.body.values(), one.line, one.expect) if isinstance(one, DecisionRequest) else one.reason for one in read
    ] == [
        ("authz/allow", {"role": "admin"}, 6, True),
        ("authz/allow", {"role": "guest", "tags": [1, None]}, 8, False),
        ("authz/limit", {}, 9, 10),
        "testsThatNeedRego",
        "testsThatNeedRego",
        "skippedTests",
    ]


@pytest.mark.parametrize(
    "statement",
    [
        'authz.allow with data.roles as {} with input as {"a": 1}',
        'authz.allow\n with data.roles as {}\n with input as {"a": 1}',
        "authz.allow with input.a as 1",
        'authz.allow with input as {"a", "b"}',
    ],
)
def test_a_rego_test_that_a_server_cannot_repeat_gives_no_expectation(statement):
    read = entries(opa, f"package t\nimport data.authz\ntest_it if {{\n {statement}\n}}\n", "t_test.rego")
    assert [entry.reason for entry in read] == ["testsThatNeedRego"]


def test_a_folder_of_cerbos_policies_gives_its_tests_with_their_shared_fixtures(tmp_path):
    (tmp_path / "testdata").mkdir()
    (tmp_path / "testdata/principals.yaml").write_text("principals: {boss: {id: boss, roles: [manager]}}")
    (tmp_path / "report.yaml").write_text("apiVersion: api.cerbos.dev/v1\nresourcePolicy: {}")
    test = {"input": {"principals": ["boss"], "resources": ["r"], "actions": ["view", "burn"]}}
    test["expected"] = [{"principal": "boss", "resource": "r", "actions": {"view": "EFFECT_ALLOW"}}]
    (tmp_path / "report_test.json").write_text(json.dumps({"resources": {"r": {"kind": "report"}}, "tests": [test]}))
    read = list(read_all(cerbos, on_disk([str(tmp_path)])))
    assert [(one.body["principal"]["id"], one.body["action"], one.expect) for one in read] == [
        ("boss", "view", "EFFECT_ALLOW"),
        ("boss", "burn", "EFFECT_DENY"),
    ]


def test_spicedb_checks_mean_the_same_in_every_spelling():
    body = {"resource": "doc:a", "permission": "view", "subject": "team:b#member", "context": {"ip": 1}}
    subject = {"object": {"objectType": "team", "objectId": "b"}, "optionalRelation": "member"}
    api = body | {"resource": {"object_type": "doc", "object_id": "a"}, "subject": subject}
    logged = {"level": "debug", "grpc.method": "CheckPermission", "grpc.request.content": api}
    text = 'doc:a#view@team:b#member with {"ip": 1}'
    read = entries(spicedb, lines(body, api, logged, text, {"assertions": {"assertCaveated": [text]}}))
    assert [(one.body, one.expect) for one in read] == [(body, ABSENT)] * 4 + [(body, "conditional")]


def test_a_file_in_memory_finds_one_in_its_parent_folder():
    test, _ = in_memory({"tests/a.fga.yaml": b"", "tuples.yaml": b"[]"})
    assert test.sibling("../tuples.yaml").text() == "[]"
