"""Which signatures count: their times, their expiry, and distinct keys."""

import json
import os
import pty
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from seatrial.upgrade.consent import consent_to
from seatrial.upgrade.formats.plan import decode_plan
from seatrial.upgrade.formats.signatures import NAMESPACE, Approval, Signature, read_signatures, sign
from seatrial.upgrade.formats.upgrade_file import ApprovalPolicy
from tests.support.command import SEATRIAL
from tests.support.upgrades import make_key

GOLDEN = Path(__file__).with_name("formats") / "golden"
PLAN = decode_plan((GOLDEN / "plan-2.json").read_bytes(), "plan.json")
NOW = PLAN.created + timedelta(hours=100)


def consent(policy, *given):
    """Each of `given` is a signer, a key, and the hours since it signed."""
    plan = PLAN.model_copy(update={"signers": ["a", "b"], "approvals": ApprovalPolicy.model_validate(policy)})
    approvals = [
        Approval(signer, Signature(key, Path(key), None if age is None else NOW - timedelta(hours=age)))
        for signer, key, age in given
    ]
    return consent_to(plan, approvals, len(given), NOW)


@pytest.mark.parametrize(
    ("policy", "given", "missing", "shared"),
    [
        ({}, [("a", "k1", 1), ("b", "k1", 1)], {}, {"k1": ["a", "b"]}),
        ({}, [("a", "k1", 1), ("b", "k1", 1), ("a", "k2", 1)], {}, {}),
        ({"distinct": True}, [("a", "k1", 1), ("b", "k1", 1)], {"b": "already counts for a"}, {}),
        # The first key that suits a is the only one that suits b.
        ({"distinct": True}, [("a", "k1", 1), ("a", "k2", 1), ("b", "k1", 1)], {}, {}),
        ({"validFor": "48h"}, [("a", "k1", 47), ("b", "k2", 49)], {"b": "expired"}, {}),
        ({"validFor": "48h"}, [("a", "k1", 49), ("a", "k3", 1), ("b", "k2", 1)], {}, {}),
        ({"validFor": "48h"}, [("a", "k1", None), ("b", "k2", -24)], {"a": "expired", "b": "expired"}, {}),
        ({"validFor": "101h"}, [("a", "k1", None), ("b", "k2", 1)], {}, {}),
        ({"distinct": True, "validFor": "2h"}, [("a", "k1", 1), ("b", "k1", 1), ("b", "k2", 3)], {"b": "counts"}, {}),
    ],
)
def test_which_signatures_count(policy, given, missing, shared):
    result = consent(policy, *given)
    assert (result.missing.keys(), result.shared_keys) == (missing.keys(), shared)
    assert all(words in result.missing[signer] for signer, words in missing.items())


def test_a_run_that_has_begun_takes_a_signature_that_has_expired_since_and_one_that_was_made_again():
    plan = PLAN.model_copy(update={"signers": ["a", "b"], "approvals": ApprovalPolicy(validFor="10h")})
    given = [
        Approval(signer, Signature(signer, Path(signer), NOW - timedelta(hours=age)))
        for signer, age in (("a", 25), ("b", 1))
    ]
    assert consent_to(plan, given, 2, NOW, began=NOW - timedelta(hours=20)).missing == {}
    assert list(consent_to(plan, given, 2, NOW).missing) == ["a"]


def test_a_time_counts_only_if_the_same_key_signed_it_for_this_plan(tmp_path):
    plan, other = tmp_path / "plan.json", tmp_path / "other.json"
    first, second = make_key(tmp_path / "first"), make_key(tmp_path / "second")
    signature = sign(b"plan", plan, first)
    assert abs(signature.made - datetime.now(UTC)) < timedelta(minutes=5)
    assert read_signatures(b"plan", [signature.file]) == [signature]
    assert read_signatures(b"another plan", [signature.file]) == []

    (tmp_path / "signers").write_text(f"team {Path(f'{first}.pub').read_text()}")
    verify = ["ssh-keygen", "-Y", "verify", "-n", NAMESPACE, "-f", tmp_path / "signers", "-I", "team", "-s"]
    subprocess.run([*verify, signature.file], input=b"plan", check=True, capture_output=True)

    def parts(file):
        head, brace, rest = file.read_bytes().partition(b"{")
        return head, brace + rest

    head, time = parts(signature.file)
    of_another_key, of_another_plan = (
        parts(sign(*one).file)[1] for one in [(b"plan", plan, second), (b"", other, first)]
    )
    for forged in (b"", time.replace(b'"time":"2', b'"time":"3'), of_another_key, of_another_plan):
        signature.file.write_bytes(head + forged)
        assert [one.made for one in read_signatures(b"plan", [signature.file])] == [None]


def test_the_golden_signature_has_its_time():
    (signature,) = read_signatures((GOLDEN / "plan-2.json").read_bytes(), [GOLDEN / "signature-2.sig"])
    stated = next(line for line in signature.file.read_text().splitlines() if line.startswith("{"))
    assert signature.made == datetime.fromisoformat(json.loads(stated)["time"])


@pytest.mark.parametrize(("answer", "status", "signatures"), [(b"n\n", 1, 0), (b"y\n", 0, 1)])
def test_on_a_terminal_approve_asks_before_it_signs(tmp_path, answer, status, signatures):
    (tmp_path / "plan.json").write_bytes((GOLDEN / "plan-2.json").read_bytes())
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    command = [*SEATRIAL, "approve", tmp_path / "plan.json", "--key", make_key(tmp_path / "key")]
    result = subprocess.run(command, stdin=terminal, stderr=terminal, stdout=subprocess.PIPE, text=True, timeout=120)
    os.close(terminal)
    os.close(keyboard)
    assert (result.returncode, len(list(tmp_path.glob("*.sig")))) == (status, signatures)
    assert "How do we go back?" in result.stdout
