"""`authz check` on real OPAs."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from seatrial.authz import opa
from seatrial.authz.coverage import RunningPolicy, unreached_rules
from seatrial.authz.engine import Endpoint
from tests.support import node_engines
from tests.support.authz import EXAMPLES, check, lines, places, write
from tests.support.engines import running_opa
from tests.support.waiting import eventually

OLD = """package shop

import data.lib

default allow := false

allow if input.role == "admin"

allow if {
	some role in input.roles
	lib.is_clerk(role)
}

allow if input.role == "intern"

allow if input.user in data.owners

limit := 10 if input.gold
else := 1

deny contains "closed" if input.hour > 18

legacy if input.old
"""
# The rules for admins and clerks only move, and change their layout and their variable.
NEW = """package shop
import data.lib as helpers

# Clerks first.
allow if { some r in input.roles; helpers.is_clerk(r) }
allow if {
	input.role ==
		"admin" # always
}
allow if input.role == "guest"
allow if input.role == "backdoor"
allow if { input.user in data.owners; not input.suspended }
default allow = false

limit := 10 if input.gold
else := 2 if input.silver
else := 1

deny contains "shut" if input.hour > 18
"""
LIB = 'package lib\nis_clerk(role) if role == "clerk"\n'
TESTS = """package shop_test
import data.shop

as_role(name) := {"role": name}
lets_in(name) if shop.allow with input as as_role(name)

test_admin if lets_in("admin")
test_guest if %s lets_in("guest")
test_owner if {
	shop.allow with input.user as "ann"
		with data.owners as ["ann"]
}
test_hours if {
	every hour in [19, 20] { shop.deny["%s"] with input as {"hour": hour} }
}
test_limit if shop.limit == 1 with input as {}
test_function if data.lib.is_clerk("clerk")
todo_test_later if false
"""


def opa_check(folder, *flags, **options):
    path = os.pathsep.join([str(node_engines.opa("1.17.0").parent), os.environ["PATH"]])
    return check("opa", *flags, cwd=folder, env={"PATH": path} | options.pop("env", {}), **options)


def test_a_pull_request_shows_who_gains_and_loses_and_which_rules_no_test_reaches(tmp_path):
    intern = 'test_intern if lets_in("intern")\n'
    write(
        tmp_path / "policy", {"shop.rego": OLD, "lib.rego": LIB, "shop_test.rego": TESTS % ("not", "closed") + intern}
    )
    (tmp_path / "shared.json").write_text("{}")
    for command in ("init -q -b main", "add .", "-c user.name=t -c user.email=t@example.com commit -qm policy"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    # A link may lead out of the policy, to what git tracks.
    (tmp_path / "policy/data.json").symlink_to("../shared.json")
    (tmp_path / "policy/lib.rego").unlink()
    failing = 'test_stranger if lets_in("stranger")\n'
    write(tmp_path / "policy", {"shop.rego": NEW, "a/b.rego": LIB, "shop_test.rego": TESTS % ("", "shut") + failing})
    # OPA serves a hidden file, and a rule that is named like a test.
    hidden = 'package shop\nallow if input.user in test_accounts\ntest_accounts := {"qa"} if input.staging\n'
    write(tmp_path / "policy", {".hidden/more.rego": hidden, ".github/ci.yaml": "["})
    (tmp_path / "seatrial.yaml").write_text(
        "apiVersion: seatrial.dev/v1\nkind: Settings\nseverities: {access-narrowed: info}\n"
    )
    result = opa_check(tmp_path, "--baseline=git:main:policy", "--candidate=policy", "--write=text=report.txt")
    assert (result.returncode, result.json()["title"]) == (1, "git:main:policy → policy, on opa 1.17.0")
    assert places(result) == [
        # Deleting its test does not hide that interns lose access, and neither do the pull request's own settings.
        ("access-narrowed", "git:main:policy/shop_test.rego:19"),
        ("expectation-unmet", "policy/shop_test.rego:19"),
        ("policy-rule-unreached", "policy/.hidden/more.rego:2"),
        ("policy-rule-unreached", "policy/.hidden/more.rego:3"),
        ("policy-rule-unreached", "policy/shop.rego:11"),
        ("policy-rule-unreached", "policy/shop.rego:16"),
        ("policy-rule-unreached", "git:main:policy/shop.rego:23"),
        ("settings-changed", "seatrial.yaml:1"),
    ]
    assert result.json()["findings"][0]["severity"] == "error"
    assert [(one["change"], one["request"]["input"]) for one in result.json()["intended"]] == [
        ("access-widened", {"role": "guest"}),
        *[("decision-changed", one["request"]["input"]) for one in result.json()["intended"][1:3]],
    ]
    assert result.json()["coverage"]["passedOver"] == {"testsOfNoDecision": 1, "skippedTests": 1}
    assert 'Gains access: shop/allow for {"role":"guest"}' in (tmp_path / "report.txt").read_text()


def test_a_move_a_comment_and_a_new_layout_pass_even_across_versions(tmp_path):
    moved = "# Now in two files.\n" + OLD.replace("legacy if input.old\n", "").replace(
        " if input.role", " if\n\tinput.role"
    )
    write(tmp_path / "old", {"shop.rego": OLD, "lib.rego": LIB})
    write(
        tmp_path / "new", {"shop.rego": moved, "lib.rego": LIB, "x/y.rego": "package shop\r\nlegacy if { input.old }"}
    )
    request = lines({"path": "shop/allow", "input": {"role": "admin"}})
    flags = ["--baseline=old", "--candidate=new", "--requests=-", "--fail-on=info"]
    result = opa_check(tmp_path, *flags, f"--baseline-program={node_engines.opa('1.9.0')}", stdin=request)
    assert (result.returncode, places(result)) == (0, [])


def test_a_changed_test_approves_even_a_new_type_and_new_words_for_a_denial_only_warn(tmp_path):
    policy = """package p
allow := true
limit := %s
deny contains "%s" if input.bad
signed_in if token.valid
by_user[user] contains %s if some user in input.users
token := http.send({"method": "GET", "url": input.issuer}).body
"""
    tests = """package p
test_allow if allow with input as {}
test_limit if limit == %s with input as {}
test_deny if count(deny) == 1 with input as {"bad": true}
test_by_user if count(by_user) == 1 with input as {"users": ["ann"]}
test_signed_in if signed_in with data.p.token as {"valid": true}
"""
    for side, limit, words, member in (("old", "1", "no", "user"), ("new", '"1"', "never", "lower(user)")):
        write(tmp_path / side, {"test/p.rego": policy % (limit, words, member), "p_test.rego": tests % limit})
    result = opa_check(tmp_path, "--baseline=old", "--candidate=new")
    assert (result.returncode, places(result)) == (0, [("decision-changed", "new/p_test.rego:4")])
    assert result.json()["coverage"]["checks"]["changedRules"] == {"checked": 3, "unverified": 0}
    assert [one["request"]["path"] for one in result.json()["intended"]] == ["p/limit"]


def test_a_bundle_as_it_is_saved_with_tests_in_a_table_and_with_mocks(tmp_path):
    policy = '\ufeffpackage org["x-y"]\r\nallow if input.user in data.admins\r\nallow if input.%s\r\n'
    tests = """package org["x-y_test"]
import data.org["x-y"] as p
test_table[user] if {
	some user, wanted in {"ann": true, "bob": false}
	count({1 | p.allow}) > 0 == wanted with input as {"user": user}
}
one(_) := 1
test_function if p.allow with input.user as "ann" with count as one
test_clock if p.allow with input.user as "ann" with time.now_ns as 5
"""
    for side, field, admins in (("old", "a", '["ann"]'), ("new", "b", '["ann", "bob", "eve"]')):
        files = {"x/p.rego": policy % field, "x/p_test.rego": tests, "data.json": f'{{"admins": {admins}}}'}
        write(tmp_path / side, files | {".manifest": "{}", "notes.yaml": "[", "drafts/a.rego": "{"})
    shutil.make_archive(tmp_path / "new", "gztar", tmp_path / "new")
    result = opa_check(tmp_path, "--baseline=old", "--candidate=new.tar.gz", "--ignore=drafts")
    assert places(result) == [
        ("access-widened", "new.tar.gz/x/p_test.rego:3"),
        ("comparison-incomplete", None),
        ("policy-rule-unreached", "new.tar.gz/x/p.rego:3"),
        ("policy-rule-unreached", "new.tar.gz/data.json:1"),
    ]
    coverage = result.json()["coverage"]
    assert (coverage["judged"]["requests"], coverage["passedOver"]) == (3, {"testsThatReplaceFunctions": 1})
    # A test asks about bob, and none about eve.
    assert result.json()["findings"][-1]["message"].startswith("The data has 1 change on which")


def test_an_engine_that_keeps_its_policies_to_itself_leaves_a_change_unverified():
    guard = 'package system.authz\nallow := input.path == ["health"]\n'

    async def work(url):
        async with opa.connect(Endpoint(url, timeout=60)) as service:
            return await unreached_rules("opa", RunningPolicy({}, service), RunningPolicy({"a": b""}, service), [])

    with running_opa("1.17.0", {"guard.rego": guard}, "--authorization=basic") as (url, _):
        (finding,) = asyncio.run(work(url)).findings()
    assert (finding.rule, finding.unverified, "HTTP 401" in finding.message) == ("policy-rule-unreached", True, True)


def test_a_new_version_that_widens_access_is_caught():
    node_engines.opa("1.9.0")
    result = opa_check(EXAMPLES / "opa", "--baseline=policy", "--baseline-version=1.9.0", "--requests=requests")
    assert (result.returncode, places(result)) == (1, [("access-widened", "requests/requests.jsonl:4")])
    assert result.json()["title"] == "policy, on opa 1.9.0 → 1.17.0"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/b.rego": "package a\n\nallow if missing(1)\n"}, "new/a/b.rego:3: rego_type_error: undefined function"),
        ({"b.rego": "package a\nallow { true }\n"}, "new/b.rego:2: rego_parse_error: `if` keyword is required"),
    ],
)
def test_a_policy_that_does_not_compile_is_an_error_with_its_place(tmp_path, files, message):
    write(tmp_path / "old", {"lib.rego": LIB})
    write(tmp_path / "new", files)
    result = opa_check(tmp_path, "--baseline=old", "--candidate=new")
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_policy_reaches_no_network_no_variable_and_no_file(tmp_path):
    (tmp_path / "private.json").write_text('{"type": "string"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        policy = f"""package spy
allow := true
sent := http.send({{"method": "GET", "url": "{url}", "raise_error": false, "timeout": "2s"}}).error.message
found := object.get(opa.runtime().env, "PRIVATE", "nothing")
read := json.match_schema({{}}, {{"$ref": "file://{tmp_path}/private.json"}})
"""
        tests = 'package spy\ntest_sent if sent != "" with input as {}\n'
        write(tmp_path / "policy", {"spy.rego": policy, "spy_test.rego": tests})
        requests = lines(
            {"path": "spy/allow"}, *({"path": f"spy/{name}", "expect": 0} for name in ("sent", "found", "read"))
        )
        flags = ["--baseline=policy", "--candidate=policy", "--requests=-"]
        findings = opa_check(tmp_path, *flags, stdin=requests, env={"PRIVATE": "hunter2"}).json()["findings"]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    sent, found, read = (one["candidate"] for one in findings if one["rule"] == "expectation-unmet")
    assert "operation not permitted" in sent["decision"]
    assert (found, read) == ({"decision": "nothing"}, {"undefined": True})
    assert (findings[-1]["rule"], findings[-1]["location"]["line"]) == ("comparison-incomplete", 3)
    assert "http.send, opa.runtime" in findings[-1]["message"]
    (tmp_path / "policy/data.json").symlink_to(tmp_path / "private.json")
    assert "policy/data.json: the link leads out of the policy" in opa_check(tmp_path, *flags[:2]).stderr


def test_the_engines_end_when_seatrial_is_killed(tmp_path):
    def engines():
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        return [pid for pid in children if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(os.fsencode(program))]

    def is_running(pid):
        try:
            return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
        except OSError:
            return False

    program = node_engines.opa("1.17.0").resolve()
    sides = [f"--{side}{flag}" for side in ("baseline", "candidate") for flag in ("=policy", f"-program={program}")]
    command = [sys.executable, "-m", "seatrial", "authz", "check", "--engine=opa", *sides, "--requests=-", "--no-tests"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=EXAMPLES / "opa", env=env, stdin=subprocess.PIPE) as process:
        pids = eventually(lambda: len(found := engines()) == 2 and found, "both engines")
        process.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)), "the engines' end")


def test_what_is_not_read_and_a_denial_that_another_replaces_are_unverified(tmp_path):
    def git(command):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        subprocess.run(["git", *identity, *command.split()], cwd=tmp_path, check=True)

    def save(files, packed, commit):
        write(tmp_path / "policy", files)
        for name, text in (("changed", packed), ("repacked", "package same")):
            write(tmp_path / name, {"a.rego": text})
            os.utime(tmp_path / name / "a.rego", (int(commit), int(commit)))
            shutil.make_archive(tmp_path / "policy" / name, "gztar", tmp_path / name)
        git("add --force policy")
        for name, digit in (("moved", commit), ("pinned", "9")):
            git(f"update-index --add --cacheinfo 160000,{digit * 40},policy/{name}")

    policy = """package p
allow if input.user in data.admins
deny contains "late" if input.hour > %d
deny contains "role" if input.role == "%s"
"""
    hidden = {".admins.json": '{"admins": []}', ".github/ci.yaml": "a: 1", ".lint.yaml": "rules: 1"}
    git("init -q -b main")
    save(hidden | {"p.rego": policy % (18, "intern")}, "package a", "1")
    git("commit -qm policy")
    hidden = {".admins.json": '{"admins": ["eve"]}', ".github/ci.yaml": "a: 2", ".lint.yaml": "rules: 2"}
    save(hidden | {"p.rego": policy % (17, "guest"), "node_modules/x.rego": "package p"}, "package b", "2")
    asked = [({}, []), ({"hour": 18}, ["late"]), ({"role": "guest"}, ["role"])]
    requests = lines(*({"path": "p/deny", "input": given, "expect": expect} for given, expect in asked))
    result = opa_check(tmp_path, "--baseline=git:main:policy", "--candidate=policy", "--requests=-", stdin=requests)
    unread = (".admins.json", "changed.tar.gz", "moved", "node_modules/x.rego")
    assert sorted(places(result)) == [
        *(("comparison-incomplete", f"policy/{path}:1") for path in unread),
        ("policy-rule-unreached", "git:main:policy/p.rego:4"),
    ]
