"""The plan, the signatures and the record of format 1, and `report` on them."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from seatrial.output.pages import as_html, as_markdown
from seatrial.upgrade.formats.plan import decode_plan
from seatrial.upgrade.formats.record import Journal
from seatrial.upgrade.formats.signatures import Trust, approvals, read_signatures
from seatrial.upgrade.reports.record_report import RecordReport
from tests.support.command import in_process
from tests.support.deployments import DEPLOYMENTS, deployment
from tests.support.upgrades import OLD, World, make_key, rules, succeeded
from tests.support.waiting import eventually

GOLDEN = Path(__file__).with_name("golden")
CONTROLS = {"CM-2", "CM-3", "PR.PS-01", "ID.IM-01", "PR.IP-1", "PR.IP-3", "RC.IM-1", "CIS Control 4"}


@pytest.fixture
def record(tmp_path):
    return Path(shutil.copytree(GOLDEN / "record-1", tmp_path / "record"))


def test_the_golden_plan_opens_whole():
    content = (GOLDEN / "record-1" / "plan.json").read_bytes()
    assert decode_plan(content, "plan.json").encode() == content


def test_the_golden_record_is_reported(record):
    report = succeeded(in_process("report", record, "-o", "json")).json()

    assert (report["outcome"], report["intact"], report["coordinated"]) == ("applied", True, True)
    assert [(one["signer"], one["verified"]) for one in report["approvals"]] == [("platform", True), ("shop", True)]
    steps = [one["step"] for one in report["timeline"] if one["event"] == "step"]
    assert steps == ["stop", "install", "move", "finish", "operator", "relabel"]
    assert {one["id"] for one in report["controls"]} == CONTROLS
    page = succeeded(in_process("report", record)).stdout
    assert [title for one in report["controls"] for title in one["evidence"] if f"## {title}\n" not in page] == []


def test_the_golden_record_still_rolls_back(target, record, tmp_path, monkeypatch):
    async def is_the_cluster(*_):
        """kube-system cannot be given the uid that it had."""

    monkeypatch.setattr("seatrial.upgrade.preflight.require_cluster", is_the_cluster)
    world, stored = (
        World(target, "golden.upgrade.test", tmp_path),
        json.loads((GOLDEN / "cluster-after-record-1.json").read_text()),
    )
    keys = {f"{world.group}/widgets/shop/{name}": data for name, data in stored["objects"].items()}
    for key, data in (keys | {f"apiextensions.k8s.io/customresourcedefinitions/{world.name}": stored["crd"]}).items():
        target.site.etcdctl("put", f"/registry/{key}", json.dumps(data))
    eventually(lambda: target.request("GET", f"/apis/{world.group}/v1/widgets").ok, "the CRD")
    target.apply(deployment("golden", "2"))

    succeeded(world.run("rollback"))

    assert world.specs() == {f"w{n}": (OLD, {"size": n, "note": f"note {n}"}) for n in (1, 2)}
    assert b"local/widgets:1" in target.request("GET", DEPLOYMENTS.path("shop", "golden")).content


def without_line(number):
    def change(content):
        lines = content.splitlines(keepends=True)
        del lines[number]
        return b"".join(lines)

    return change


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("journal.jsonl", lambda content: content.replace(b'"admin"', b'"nobody"')),
        ("journal.jsonl", lambda content: content.replace(b'"event":"applied"', b'"event":"rolled-back"')),
        ("journal.jsonl", without_line(5)),
        ("journal.jsonl", without_line(-1)),
        ("journal.jsonl", lambda content: content[:-20]),
        ("journal.jsonl", lambda content: content + b"garbage\n"),
        ("journal.jsonl", None),
        ("journal.head", None),
        ("snapshot.jsonl", without_line(0)),
        ("objects.jsonl", without_line(0)),
        ("state-1.json", None),
        ("plan.json", lambda content: content.replace(b'"shop"', b'"other"')),
        ("plan.json", None),
        ("record.json", lambda content: content[:-9]),
        ("allowed_signers", None),
        ("approval-1.sig", None),
    ],
)
def test_damage_to_any_file_is_noticed_in_every_format(record, file, change):
    (record / file).write_bytes(change((record / file).read_bytes())) if change else (record / file).unlink()
    assert "record-damaged" in rules(in_process("report", record, "-o", "json"))
    for form in ("markdown", "html"):
        result = in_process("report", record, "-o", form)
        assert result.returncode == 1 and "record-damaged" in result.stdout


def test_an_auditor_can_verify_against_keys_of_their_own(record, tmp_path):
    make_key(tmp_path / "key")
    (tmp_path / "signers").write_text("platform,shop " + (tmp_path / "key.pub").read_text())
    result = in_process("report", record, "-o", "json", "--allowed-signers", tmp_path / "signers")
    assert (result.returncode, rules(result)) == (1, {"approval-missing"})


def test_a_report_says_whose_signers_it_trusts_and_claims_no_more_than_format_1_shows(record):
    own = succeeded(in_process("report", record, "-o", "json"))
    given = succeeded(in_process("report", record, "-o", "json", "--allowed-signers", record / "allowed_signers"))

    assert (own.json()["allowedSigners"]["from"], given.json()["allowedSigners"]["from"]) == ("record", "reader")
    assert (rules(own) - rules(given), given.json()["verdict"]) == ({"signers-unverified"}, "review")
    assert "operator-unverified" in rules(given)
    head = in_process("report", record).stdout.partition("\n## ")[0]
    assert "the record's own allowed signers" in head and "The new operator is unverified." in head


def test_signers_and_signatures_count_however_they_were_saved(record):
    for file in (record / "allowed_signers", *record.glob("*.sig")):
        file.write_bytes(b"\xef\xbb\xbf" * (file.suffix == "") + file.read_bytes().replace(b"\n", b"\r\n"))
    plan, signers = record / "plan.json", ["platform", "shop"]
    signatures = read_signatures(plan.read_bytes(), list(record.glob("*.sig")))
    approved = approvals(plan.read_bytes(), signers, signatures, Trust(record / "allowed_signers"))
    assert sorted(one.signer for one in approved) == signers
    plan.write_bytes(plan.read_bytes().replace(b"\n", b"\r\n"))
    assert "line ends" in in_process("approve", plan, "--key", record / "allowed_signers").stderr


def test_a_later_format_is_refused_by_name(record):
    for name, command in (
        ("plan.json", ["approve", record / "plan.json", "--key", __file__]),
        ("record.json", ["report", record]),
    ):
        (record / name).write_text(json.dumps(json.loads((record / name).read_text()) | {"format": 3}))
        result = in_process(*command)
        assert result.returncode == 2 and "from a later Seatrial" in result.stderr


def test_a_line_that_a_kill_tore_is_no_damage(tmp_path):
    Journal(tmp_path, "seed").add("one")
    head = (tmp_path / "journal.head").read_bytes()
    Journal(tmp_path, "seed").add("two")
    (tmp_path / "journal.head").write_bytes(head)
    (tmp_path / "journal.jsonl").write_bytes((tmp_path / "journal.jsonl").read_bytes()[:-9])

    Journal(tmp_path, "seed").add("three")

    journal = Journal(tmp_path, "seed")
    assert ([one["event"] for one in journal.events], journal.damage) == (["one", "three"], "")


def test_users_text_stays_text_and_the_page_loads_nothing(record):
    hostile = '<script src="//x">|[a](b)\x1b[2J\n# heading'
    plan = json.loads((record / "plan.json").read_text())
    plan["name"] = plan["exceptions"][0]["reason"] = plan["hops"][0]["release"] = plan["unverified"][0] = hostile
    plan["hops"][0]["matrix"][1] |= {"result": "failed", "log": [hostile], "failures": {hostile: hostile}}
    (record / "plan.json").write_text(json.dumps(plan))
    page, tags = RecordReport.of(record).page(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))

    parser.feed(as_html(page))

    assert not [tag for tag, own in tags if tag in ("script", "link", "img") or own.get("href", "#")[0] != "#"]
    signed = in_process("approve", record / "plan.json", "--key", make_key(record / "key")).stdout
    for text in (as_html(page), as_markdown(page), signed):
        assert "heading" in text and "\x1b" not in text and "\n# heading" not in text
