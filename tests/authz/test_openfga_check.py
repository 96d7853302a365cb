"""`authz check` with the real OpenFGA."""

import json
import shutil

import pytest

from tests.support.authz import example, found, lines, places
from tests.support.command import seatrial
from tests.support.openfga import NEW, OLD, model_of, openfga, tuple_of

pytestmark = pytest.mark.long

FILES = example("openfga/policy") | example("openfga/requests")
MODEL, TESTS = FILES["model.fga"], FILES["documents.fga.yaml"]


@pytest.fixture
def check(tmp_path):
    def run(old, new, baseline=NEW):
        for side, files in (("old", old), ("new", new)):
            shutil.rmtree(tmp_path / side, ignore_errors=True)
            (tmp_path / side).mkdir()
            for name, text in (FILES | files).items():
                (tmp_path / side / name).write_text(text)
        sides = [f"--baseline={tmp_path}/old", f"--candidate={tmp_path}/new"]
        programs = [f"--baseline-program={openfga(baseline)}", f"--candidate-program={openfga(NEW)}"]
        return seatrial("authz", "check", "--engine=openfga", *sides, *programs, "-o", "json")

    return run


def test_a_wider_model_passes_only_with_its_test(check):
    wider = {"model.fga": MODEL.replace(" but not banned", "")}
    log = {"checks.jsonl": lines(tuple_of("document:sample#view@user:outcast"))}
    result = check({}, wider | log)
    assert (result.returncode, found(result)) == (1, [("access-widened", 1), ("access-widened", 17)])
    tested = check({}, wider | {"documents.fga.yaml": TESTS.replace(", user:stranger]", "]").replace("false", "true")})
    assert (tested.returncode, found(tested), len(tested.json()["intended"])) == (0, [], 1)


def test_a_model_beside_the_one_that_runs_does_not_change_in_silence(check, tmp_path):
    def others(text):
        return {
            "model.json": json.dumps(model_of(text)),
            "inline.fga.yaml": json.dumps({"model": text}),
            ".b.fga": text,
        }

    wider, stale = MODEL.replace(" but not banned", ""), MODEL + "type old\n"
    old = others(MODEL) | {"stale.json": json.dumps(model_of(stale)), "copy.json": json.dumps(model_of(stale))}
    new = others(wider) | {
        "moved.json": json.dumps(model_of(stale), indent=1),
        "copy.json": json.dumps(model_of(MODEL)),
    }
    assert places(check(old, new)) == [
        ("comparison-incomplete", f"{tmp_path}/new/{name}:1") for name in sorted(others(wider))
    ]


def test_what_no_chain_of_tuples_leads_through_is_unreached(check):
    model = MODEL.replace("team#member]", "team#member, user:*, user with weekday]")
    model = model.replace("reader but not", "(reader or member from owner) but not")
    model = model.replace("member: [user]", "member: [user, team#member]")
    model += "    define owner: [team]\n    define list: view\ncondition weekday(day: int) { day < 6 }\n"
    nested = [tuple_of("team:writers#member@team:interns#member"), tuple_of("team:interns#member@user:intern")]
    test = {
        "tuples": nested,
        "check": [{"user": "user:intern", "object": "team:writers", "assertions": {"member": True}}],
    }
    result = check({}, {"model.fga": model, "teams.fga.yaml": json.dumps({"tests": [test]}, indent=1)})
    unreached = {one["policyRule"]: (one["location"]["line"], one.get("parts")) for one in result.json()["findings"]}
    assert unreached == {
        "document#reader": (12, ["[user with weekday]", "[user:*]"]),
        "document#view": (14, ["member from owner"]),
        "document#owner": (15, None),
        "document#list": (16, None),
        "condition weekday": (17, None),
    }


def test_access_that_stops_with_a_release_is_found(check):
    # The old release takes a condition that the model allows only for `user:*`.
    model = MODEL.replace("[user, team#member]", "[user, team#member, user:* with always]")
    guest = tuple_of("document:plan#reader@user:guest", condition={"name": "always", "context": {"x": 1}})
    files = {"model.fga": model + "condition always(x: int) { x > 0 }\n"}
    files["checks.jsonl"] = lines(tuple_of("document:plan#view@user:guest"))
    result = check(files | {"guests.fga.yaml": json.dumps({"tuples": [guest]}, indent=1)}, files, baseline=OLD)
    assert found(result) == [("access-narrowed", 1)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.fga": MODEL.replace("not banned", "not blocked")}, "new/model.fga:14: OpenFGA refuses the model"),
        ({"model.fga": MODEL.replace("team#member", "group#member")}, "new/model.fga:12: OpenFGA refuses the model"),
        ({"model.fga": MODEL + "    define team: [team]\n    define own: x from team\n"}, "new/model.fga:16: "),
        ({"model.fga": MODEL.replace("team#member]", "user with late]")}, "new/model.fga:12: "),
        ({"model.fga": MODEL + "condition late(x: int) { y > 1 }\n"}, "new/model.fga:15: OpenFGA refuses the model"),
        (
            {"documents.fga.yaml": TESTS.replace("relation: banned", "relation: baned")},
            "yaml:6: OpenFGA refuses a tuple",
        ),
    ],
)
def test_what_the_server_refuses_is_an_error_with_its_line(check, files, message):
    result = check({}, files)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
