"""`authz check` on real Cerbos, and the rules that a plain server's answers show to be reached."""

import asyncio
import json
import socket

import pytest

from seatrial.authz import cerbos, cerbos_rules
from seatrial.authz.coverage import RunningPolicy, changed_rules, unreached_rules
from seatrial.authz.engine import Endpoint, read_all
from seatrial.authz.request_files import in_memory
from seatrial.model.errors import SeatrialError
from tests.support import node_engines
from tests.support.authz import check, lines, places, write
from tests.support.engines import running_cerbos

HEAD = "apiVersion: api.cerbos.dev/v1\n"
OLD = {
    "report.yaml": HEAD
    + """resourcePolicy:
  resource: report
  version: default
  importDerivedRoles: [roles]
  variables: {local: {small: request.resource.attr.amount < 100}}
  rules:
    - {actions: [view, print], effect: EFFECT_ALLOW, roles: [manager, auditor]}
    - {actions: [view], effect: EFFECT_ALLOW, roles: [employee], condition: {match: {expr: R.attr.state == "open"}}}
    - {actions: ["edit:*"], effect: EFFECT_ALLOW, derivedRoles: [owner]}
    - {actions: [approve], effect: EFFECT_ALLOW, roles: [manager], condition: {match: {expr: V.small}}}
    - {actions: [delete], effect: EFFECT_ALLOW, roles: [manager]}
    - {actions: [archive], effect: EFFECT_ALLOW, roles: [manager]}
""",
    "roles.yaml": HEAD
    + """derivedRoles:
  name: roles
  definitions: [{name: owner, parentRoles: [employee], condition: {match: {expr: R.attr.owner == P.id}}}]
""",
}
NEW = OLD | {
    "report.yaml": HEAD
    + """resourcePolicy:
  resource: report
  version: default
  importDerivedRoles: [roles]
  variables: {local: {small: R.attr.amount < 1000}}
  rules:
    - {actions: [approve], effect: EFFECT_ALLOW, roles: [manager], condition: {match: {expr: V.small}}}
    - {actions: [view], effect: EFFECT_ALLOW, roles: [employee], condition: {match: {expr: R.attr.public}}}
    - {actions: [view], effect: EFFECT_ALLOW, roles: [employee], condition: {match: {expr: P.id == "reader"}}}
    - {actions: ["edit:*"], effect: EFFECT_ALLOW, derivedRoles: [owner], condition: {match: {expr: R.attr.amount > 0}}}
    - {actions: [print], effect: EFFECT_ALLOW, roles: [auditor, manager, guest]}
    # These two only move, and change their layout.
    - {actions: [view], effect: EFFECT_ALLOW, roles: [auditor, manager], name: readers}
    - actions: [view]
      effect: EFFECT_ALLOW
      roles: [employee]
      condition: {match: {expr: "request.resource.attr.state=='open'"}}
""",
    "boss.yaml": HEAD
    + """principalPolicy:
  principal: boss
  version: default
  rules:
    - resource: report
      actions:
        - {action: sign, effect: EFFECT_ALLOW, condition: {match: {expr: request.aux_data.jwt.mfa}}}
        - {action: shred, effect: EFFECT_ALLOW}
""",
}


def suite(*tests):
    people = {name: {"id": name, "roles": ["employee"]} for name in ("ann", "reader")}
    fixtures = {
        "name": "reports",
        "principals": people | {"boss": {"id": "boss", "roles": ["manager"]}},
        "resources": {
            state: {"kind": "report", "id": state, "attr": {"state": state, "owner": "ann", "amount": 5000}}
            for state in ("open", "closed")
        },
        "auxData": {"strong": {"jwt": {"mfa": True}}},
    }
    text = "".join(f"{key}: {json.dumps(value)}\n" for key, value in fixtures.items()) + "tests:\n"
    for who, action, what, *token in tests:
        asked = {"principals": [who], "resources": [what], "actions": [action]} | dict.fromkeys(token, "strong")
        expected = [{"principal": who, "resource": what, "actions": {action: "EFFECT_ALLOW"}}]
        text += f"  - {json.dumps({'name': f'{who} {action}', 'input': asked, 'expected': expected})}\n"
    return text


KEPT = [("ann", "view", "open"), ("ann", "edit:title", "open")]
NEW_TESTS = suite(*KEPT, ("reader", "view", "closed"), ("boss", "sign", "open", "auxData"))
UNREACHED = ["boss.yaml:9", "report.yaml:8", "report.yaml:9", "report.yaml:12"]


def cerbos_check(folder, *flags):
    programs = [f"--baseline-program={node_engines.cerbos('0.51.0')}"]
    programs += [f"--candidate-program={node_engines.cerbos('0.55.0')}"]
    return check("cerbos", "--baseline=old", "--candidate=new", *programs, *flags, cwd=folder)


def test_a_pull_request_shows_who_gains_and_loses_and_which_rules_no_test_reaches(tmp_path):
    write(tmp_path / "old", OLD | {"tests/report_test.yaml": suite(*KEPT, ("boss", "delete", "open"))})
    # Only Cerbos's own run of a test can give it a clock.
    dated = suite(("ann", "sign", "open")) + "options: {now: '2020-01-01T00:00:00Z'}\n"
    write(tmp_path / "new", NEW | {"tests/report_test.yaml": NEW_TESTS, "dated_test.yaml": dated})
    write(tmp_path / "old/_schemas", {"loose.json": '{"required": ["a"]}', "same.json": '{"title": "a"}'})
    write(tmp_path / "new/_schemas", {"loose.json": "{}", "same.json": '{ "title": "b" }'})
    result = cerbos_check(tmp_path)
    assert places(result) == [
        ("access-narrowed", "old/tests/report_test.yaml:8"),
        ("expectation-unmet", "new/dated_test.yaml:6"),
        *(("policy-rule-unreached", f"new/{place}") for place in UNREACHED),
        ("policy-rule-unreached", "old/report.yaml:13"),
        ("policy-rule-unreached", "new/_schemas/loose.json:1"),
    ]
    assert result.json()["findings"][5]["parts"] == ["print by guest"]
    assert [one["request"]["principal"]["id"] for one in result.json()["intended"]] == ["reader", "boss"]
    assert result.json()["title"] == "old → new, on cerbos 0.51.0 → 0.55.0"


def test_a_plain_server_shows_fewer_rules_and_its_errors_of_outputs_and_schemas_are_compared():
    note = HEAD + "resourcePolicy: {resource: note, version: default, %s rules: [{actions: [a], roles: [r], %s}]}"
    rule = "effect: EFFECT_ALLOW, output: {when: {ruleActivated: '%s'}}"
    schema = "schemas: {resourceSchema: {ref: 'cerbos:///note.json'}},"
    old_files = OLD | {"note.yaml": note % ("", rule % "null")}
    new_files = NEW | {"note.yaml": note % (schema, rule % "R.attr.missing")}
    new_files["_schemas/note.json"] = '{"type": "object", "required": ["title"]}'
    noted = json.dumps(
        {"principal": {"id": "p", "roles": ["r"]}, "resource": {"kind": "note", "id": "n"}, "action": "a"}
    )
    requests = list(read_all(cerbos, in_memory({"a.jsonl": noted.encode(), "b_test.yaml": NEW_TESTS.encode()})))

    async def work(old_url, new_url):
        async with (
            cerbos.connect(Endpoint(old_url, timeout=60)) as old,
            cerbos.connect(Endpoint(new_url, timeout=60)) as new,
        ):
            sides = [
                RunningPolicy({f"testdata/{name}": text.encode() for name, text in sorted(files.items())}, service)
                for files, service in ((old_files, old), (new_files, new))
            ]
            return await unreached_rules("cerbos", *sides, requests), await new.ask(requests[:1])

    with (
        running_cerbos("0.55.0", old_files) as (old_url, _),
        running_cerbos("0.55.0", new_files, schema={"enforcement": "warn"}) as (new_url, _),
    ):
        found, (answer,) = asyncio.run(work(old_url, new_url))
    # It takes no test's token, and does not say which of the two new rules for employees lets the reader in.
    unsure = {"boss.yaml:8", "report.yaml:10"}
    assert {str(rule.location).removeprefix("testdata/") for rule in found.unreached if not rule.is_removed} == {
        *UNREACHED,
        *unsure,
    }
    output, invalid = answer.detail.values()
    assert ("missing" in output["error"], "title" in invalid[0]["message"]) == (True, True)


def test_a_policy_that_does_not_compile_or_wants_a_remote_schema_is_an_error_with_its_place(tmp_path):
    write(tmp_path / "old", OLD)
    write(tmp_path / "new", OLD | {"report.yaml": OLD["report.yaml"].replace("V.small", "V.small &&")})
    result = cerbos_check(tmp_path)
    assert (result.returncode, "new/report.yaml:11: Invalid expression" in result.stderr) == (2, True), result.stderr
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = f"  schemas: {{resourceSchema: {{ref: 'http://127.0.0.1:{server.getsockname()[1]}/a.json'}}}}\n"
        write(tmp_path / "new", {"report.yaml": OLD["report.yaml"] + remote})
        result = cerbos_check(tmp_path)
    assert "new/report.yaml:14: " in result.stderr
    assert "operation not permitted" in result.stderr
    assert "can load only its own _schemas/" in result.stderr


def test_scopes_and_role_policies_are_reached_only_where_they_decide(tmp_path):
    def policy(scope, action):
        rule = {"actions": [action], "effect": "EFFECT_ALLOW", "roles": ["employee"]}
        body = {"resource": "report", "version": "default", "scope": scope, "rules": [rule]}
        return json.dumps({"apiVersion": "api.cerbos.dev/v1", "resourcePolicy": body})

    def role(name):
        rules = [{"resource": "report", "allowActions": ["view"]}]
        body = {"role": name, "scope": "eu", "parentRoles": ["employee"], "rules": rules}
        return json.dumps({"apiVersion": "api.cerbos.dev/v1", "rolePolicy": body})

    def request(role, scope, action):
        resource = {"kind": "report", "id": "r", "scope": scope}
        return {"principal": {"id": "p", "roles": [role]}, "resource": resource, "action": action, "expect": True}

    old = {"top.json": policy("", "view")}
    new = old | {f"{scope}.json": policy(scope, "print") for scope in ("eu", "us")}
    new |= {f"{name}.json": role(name) for name in ("intern", "temp")}
    asked = [
        ("employee", "", "view"),
        ("employee", "us", "view"),
        ("employee", "eu", "print"),
        ("intern", "eu", "view"),
    ]
    write(tmp_path / "old", old)
    write(tmp_path / "new", new | {"requests.jsonl": lines(*(request(*one) for one in asked))})
    assert places(cerbos_check(tmp_path)) == [
        ("policy-rule-unreached", f"new/{name}.json:1") for name in ("temp", "us")
    ]


def test_another_set_of_derived_roles_changes_a_rule_and_no_spelling_hides_one():
    def rules(text):
        sets = "derivedRoles: {name: %s, definitions: [{name: owner, parentRoles: [%s]}]}"
        texts = {"a.yaml": HEAD + sets % ("few", "boss"), "b.yaml": HEAD + sets % ("many", "user"), "p.yaml": text}
        policy = RunningPolicy({name: text.encode() for name, text in texts.items()}, None)
        return asyncio.run(cerbos_rules.tracer(policy)).rules

    policy = HEAD + "resourcePolicy:\n  resource: doc\n  importDerivedRoles: [few]\n  rules:\n"
    policy += "  - {actions: [edit], effect: EFFECT_ALLOW, derivedRoles: [owner]}\n"
    added, removed = changed_rules(rules(policy), rules(policy.replace("few", "many")))
    assert ([rule.part for rule in added], removed) == (["edit by owner"], [])
    for camel, snake in (("apiVersion", "api_version"), ("derivedRoles", "derived_roles")):
        with pytest.raises(SeatrialError, match=f"p.yaml:1: the key {snake}"):
            rules(policy.replace(camel, snake))


def test_each_schema_and_each_replaced_denial_needs_its_own_request(tmp_path):
    policy = """resourcePolicy:
  resource: doc
  version: default
  schemas: {resourceSchema: {ref: "cerbos:///doc.json"}, principalSchema: {ref: "cerbos:///person.json"}}
  rules:
    - {actions: [view], effect: EFFECT_ALLOW, roles: [user]}
    - {actions: [view], effect: EFFECT_DENY, roles: [user], condition: {match: {expr: has(R.attr.%s)}}}
"""
    for side, field, schema in (("old", "secret", '{"required": ["a"]}'), ("new", "draft", "{}")):
        schemas = {"_schemas/doc.json": schema, "_schemas/person.json": schema}
        write(tmp_path / side, schemas | {"doc.yaml": HEAD + policy % field})
    caller = {"principal": {"id": "p", "roles": ["user"], "attr": {"a": 1}}, "action": "view"}
    asked = [({"a": 1}, True), ({"b": 1}, True), ({"a": 1, "draft": 1}, False)]
    requests = (caller | {"resource": {"kind": "doc", "id": "d", "attr": attr}, "expect": to} for attr, to in asked)
    write(tmp_path / "new", {"requests.jsonl": lines(*requests)})
    assert places(cerbos_check(tmp_path)) == [
        ("policy-rule-unreached", place) for place in ("old/doc.yaml:8", "new/_schemas/person.json:1")
    ]
