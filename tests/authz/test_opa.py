"""Two real OPAs: 1.9.0 and 1.17.0, with policies that differ on purpose under `shop`."""

import gzip
import json
import socket
import urllib.request

import pytest

from tests.support.authz import EXAMPLES, compare, example, found, lines
from tests.support.engines import free_port, running_opa
from tests.support.waiting import eventually

SHOP = """package shop
allow if input.role in {%s}
limit := %d
big := %d
truthy := %s
deny contains "closed" if input.hour > %d
echo := {"allow": false, "because": [input.headers, %d]}
chance := rand.intn("n", 1000000000)
conflict := 1 if input.a
conflict := 2 if input.b
"""
MASK = 'package system.log\nmask contains "/input/password" if input.input.password\n'
ALLOWED = {"path": "shop/allow", "input": {"role": "admin"}}


@pytest.fixture(scope="module")
def servers():
    old = {"shop.rego": SHOP % ('"admin", "clerk"', 10, 2**70, "1", 18, 1)}
    new = {"shop.rego": SHOP % ('"admin", "guest"', 20, 2**70 + 1, "true", 22, 2)}
    with (
        running_opa("1.9.0", example("opa/policy") | old) as baseline,
        running_opa("1.17.0", example("opa/policy") | new) as candidate,
    ):
        yield baseline, candidate


@pytest.fixture
def ask(servers):
    (baseline, _), (candidate, _) = servers
    return lambda *arguments, **options: compare("opa", baseline, candidate, *arguments, **options)


def role(name, **more):
    return {"path": "shop/allow", "input": {"role": name}} | more


def test_a_healthy_upgrade_that_widens_access_is_caught_and_shown_without_its_credential(ask):
    result = ask(EXAMPLES / "opa/requests")
    assert (result.returncode, found(result)) == (1, [("access-widened", 4)])
    assert result.json()["findings"][0]["request"]["input"] == {
        "user": {"role": "guest", "token": "[redacted]"},
        "action": "publish",
        "version": "v1.2.3",
    }


def test_equal_decisions_pass(ask):
    result = ask(lines(ALLOWED, role("nobody")))
    assert (result.returncode, result.json()["verdict"]) == (0, "compatible")
    assert result.json()["coverage"]["judged"] == {"requests": 2, "allowedByBaseline": 1}


def test_each_kind_of_difference_has_its_rule(ask):
    requests = [
        role("guest"),
        {"path": "shop/deny", "input": {"hour": 20}},
        {"path": "shop/truthy"},
        role("clerk"),
        {"path": "shop/limit"},
        {"path": "shop/big"},
        {"path": "shop/chance"},
        {"path": "shop/conflict", "input": {"a": 1, "b": 1}},
    ]
    rules = ["access-widened"] * 3 + ["access-narrowed"] + ["decision-changed"] * 2
    rules += ["decision-unstable", "decision-failed"]
    assert found(ask(lines(*requests))) == [(rule, line) for line, rule in enumerate(rules, 1)]


def test_a_difference_passes_only_if_it_agrees_with_expect(ask):
    result = ask(lines(role("guest", expect=True), role("clerk", expect=False), {"path": "shop/limit", "expect": 20}))
    assert (result.returncode, len(result.json()["intended"])) == (0, 3)
    assert found(ask(lines(ALLOWED, role("guest", expect=False)))) == [("access-widened", 2)]
    assert found(ask(lines(ALLOWED, role("guest", expect=1)))) == [("access-widened", 2)]
    contradicted = lines(ALLOWED, role("guest", expect=True), role("guest", expect=False))
    assert found(ask(contradicted)) == [("access-widened", 2)]
    unmet = ask(lines(ALLOWED, role("nobody", expect=True)))
    assert (unmet.returncode, found(unmet)) == (1, [("expectation-unmet", 2)])


@pytest.mark.parametrize(
    "requests", ["", lines(role("nobody")), lines({"path": "shop/alow"}), lines(ALLOWED | {"erased": ["/input/x"]})]
)
def test_requests_that_prove_nothing_do_not_pass(ask, requests):
    result = ask(requests)
    assert (result.returncode, found(result)) == (1, [("nothing-allowed", None)])


def test_a_service_that_is_away_silent_or_not_opa_is_no_match(servers):
    (baseline, _), _ = servers
    with socket.create_server(("127.0.0.1", 0)) as silent:
        away = f"127.0.0.1:{free_port()}"
        cases = [(away, away), (baseline, away), (away, baseline), (baseline, f"{baseline}/elsewhere")]
        for sides in [*cases, (baseline, f"127.0.0.1:{silent.getsockname()[1]}")]:
            result = compare("opa", *sides, lines(ALLOWED | {"expect": True}), "--timeout=1s")
            assert (result.returncode, found(result)) == (1, [("decision-failed", 1)])


def test_opas_own_decision_log_is_read_as_it_is_and_masked_entries_are_passed_over(servers, tmp_path):
    files = {"shop.rego": SHOP % ('"admin", "clerk"', 10, 1, "1", 18, 1), "mask.rego": MASK}
    with running_opa("1.9.0", files, "--set=decision_logs.console=true", "--log-level=info") as (baseline, log):
        for asked in ({"role": "admin"}, {"role": "guest"}, {"role": "guest"}, {"role": "clerk", "password": "x"}):
            urllib.request.urlopen(f"{baseline}/v1/data/shop/allow", json.dumps({"input": asked}).encode()).close()
        eventually(lambda: log.read_text().count('"Decision Log"') == 4, "the log")
        (tmp_path / "opa.log.gz").write_bytes(gzip.compress(log.read_bytes().rpartition(b"\n")[0]))
        report = compare("opa", baseline, servers[1][0], tmp_path / "opa.log.gz").json()
    assert [(one["rule"], one.get("request"), one.get("unverified")) for one in report["findings"]] == [
        ("access-widened", role("guest"), None),
        ("comparison-incomplete", None, True),
    ]
    assert (report["coverage"]["judged"]["requests"], report["coverage"]["passedOver"]["maskedRequests"]) == (3, 1)


@pytest.mark.parametrize("output", ["text", "json", "markdown", "sarif", "junit", "github"])
def test_no_format_shows_a_credential_even_when_the_decision_repeats_it(ask, output):
    headers = {"Authorization": "Bearer abcdef-123456", "cookie": "sid=fedcba-654321", "accept": "text/plain"}
    result = ask(lines(ALLOWED, {"path": "shop/echo", "input": {"headers": headers}}), output=output)
    assert result.returncode == 1
    assert "text/plain" in result.stdout
    assert "123456" not in result.stdout + result.stderr
    assert "654321" not in result.stdout + result.stderr


def test_a_token_is_sent_and_a_refusal_is_no_match():
    files = example("opa/policy") | {"system.rego": 'package system.authz\nallow if input.identity == "sesame"\n'}
    files["system.rego"] += 'allow if input.path == ["health"]\n'
    with running_opa("1.9.0", files, "--authentication=token", "--authorization=basic") as (url, _):
        requests = EXAMPLES / "opa/requests"
        assert compare("opa", url, url, requests, env={"SEATRIAL_AUTHZ_TOKEN": "sesame"}).returncode == 0
        assert {rule for rule, _ in found(compare("opa", url, url, requests))} == {"decision-failed"}


def test_a_bad_line_ends_the_run_with_its_place(ask):
    result = ask(lines(ALLOWED, {"path": "shop/allow", "inptu": {}}))
    assert (result.returncode, result.stdout) == (2, "")
    assert "<stdin>:2: unknown key inptu" in result.stderr
