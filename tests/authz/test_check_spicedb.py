"""`authz check` on the real SpiceDB, and which changes of a schema count as one."""

import pytest

from seatrial.authz.coverage import changed_rules
from seatrial.authz.spicedb_rules import schema_rules
from tests.support import real_spicedb
from tests.support.authz import check, places, write

OLD = """definition user {}
definition folder {
    relation reader: user
    permission view = reader
}
definition document {
    relation folder: folder
    relation reader: user | user with weekday
    relation writer: user
    relation banned: user
    permission view = reader - banned
    permission edit = writer
    permission share = writer
}
caveat weekday(day int) { day < 6 }
"""
NEW = OLD.replace("reader - banned", "reader + writer + folder->view").replace("share =", "publish =").replace("6", "7")
NEW = NEW.replace("edit = writer", "edit = writer + folder->view")
TESTS = """schemaFile: ../schema.zed
relationships: |-
  // People
  document:plan#reader@user:member
  document:plan#reader@user:temp[weekday:{"day": 1}]
  document:plan#writer@user:author
  document:plan#folder@folder:team
  folder:team#reader@user:colleague
  %s
assertions:
  assertTrue:
    - document:plan#view@user:temp
    - document:plan#%s
  assertFalse:
    - document:plan#view@user:outcast
validation:
  document:plan#edit: ["[user:author] is <document:plan#writer>"]
"""
OUTCAST = "document:plan#reader@user:outcast\n  document:plan#banned@user:outcast"


def spicedb_check(folder):
    programs = [f"--baseline-program={real_spicedb.program(real_spicedb.OLD)}"]
    programs += [f"--candidate-program={real_spicedb.program(real_spicedb.NEW)}"]
    return check("spicedb", "--baseline=old", "--candidate=new", *programs, cwd=folder)


@real_spicedb.needs_spicedb
def test_a_schema_is_compared_on_the_relationships_and_checks_of_both_sides(tmp_path):
    write(tmp_path / "old", {"schema.zed": OLD, "tests/plan.yaml": TESTS % (OUTCAST, "share@user:author")})
    write(tmp_path / "new", {"schema.zed": NEW, "tests/plan.yaml": TESTS % ("", "view@user:colleague")})
    result = spicedb_check(tmp_path)
    assert places(result) == [
        # `validation` lists nobody but the author.
        ("access-widened", "new/tests/plan.yaml:17"),
        # Deleting the outcast's relationships hides nothing.
        ("access-widened", "old/tests/plan.yaml:16"),
        ("access-narrowed", "old/tests/plan.yaml:14"),
        ("policy-rule-unreached", "new/schema.zed:11"),
        ("policy-rule-unreached", "new/schema.zed:13"),
    ]
    assert result.json()["findings"][3]["parts"] == ["writer"]
    assert [one["request"]["subject"] for one in result.json()["intended"]] == ["user:colleague"]


@real_spicedb.needs_spicedb
@pytest.mark.parametrize(
    ("schema", "relationship", "message"),
    [
        (OLD.replace("edit = writer", "edit = writer +"), "", "new/schema.zed:13: "),
        (OLD.replace("edit = writer", "edit = wrter"), "", "new/schema.zed:12: relation/permission `wrter` not found"),
        (OLD, "document:plan#writer@folder:team", "new/tests/plan.yaml:9: subjects of type `folder` are not allowed"),
    ],
)
def test_what_spicedb_refuses_is_an_error_with_its_place(tmp_path, schema, relationship, message):
    write(tmp_path / "old", {"schema.zed": OLD})
    write(tmp_path / "new", {"schema.zed": schema, "tests/plan.yaml": TESTS % (relationship, "edit@user:author")})
    result = spicedb_check(tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("old", "new", "added", "removed"),
    [
        ("a + b - c", "/* why */ (b +\n a) - c // no change", [], []),
        ("a + (b + c->d)", "c.any(d) + b + a", [], []),
        ("a - b - c", "(a - c) - b", [], []),
        ("a - b", "b - a", ["", "b", "a"], []),
        ("a - (b - c)", "a - b - c", ["", "c"], []),
        ("a + b", "a + b + c.all(d)", ["", "c.all(d)"], []),
        ("a + b - c", "a + b", [""], ["c"]),
        ("a + b & c", "a + (b & c)", ["", "a"], []),
    ],
)
def test_which_operands_of_a_permission_change(old, new, added, removed):
    rules = (schema_rules({"s.zed": f"definition t {{ permission p = {text}\n}}".encode()}) for text in (old, new))
    assert [[rule.part for rule in found] for found in changed_rules(*rules)] == [added, removed]


def test_each_subject_type_of_a_relation_is_a_part():
    texts = (f"definition t {{ relation r: {kinds} }}" for kinds in ("a | b#c", "b#c | a:* with d | a"))
    added, removed = changed_rules(*(schema_rules({"s.zed": text.encode()}) for text in texts))
    assert ([rule.part for rule in added], removed) == (["", "[a:* with d]"], [])


@real_spicedb.needs_spicedb
def test_a_new_subject_type_needs_a_check_through_a_relationship_of_that_type(tmp_path):
    old = OLD.replace("reader - banned", "reader + writer + folder->view")
    new = old.replace("writer: user", "writer: user | user:* | folder#reader | user with weekday")
    new = new.replace("folder: folder", "folder: folder | document").replace(
        "user | user with", "user:* | user | user with"
    )
    used = ["sub#folder@document:plan", "sub#writer@folder:team#reader", "open#reader@user:*"]
    used += ['sub#writer@user:temp[weekday:{"day": 1}]', "unasked#writer@user:*"]
    checks = ["sub#view@user:member", "sub#edit@user:colleague", "sub#edit@user:temp", "open#view@user:anybody"]
    tests = TESTS % ("", "edit@user:author")
    more = TESTS % (
        "\n  ".join(f"document:{one}" for one in used),
        "\n    - document:".join(["edit@user:author", *checks]),
    )
    write(tmp_path / "old", {"schema.zed": old, "tests/plan.yaml": tests})
    write(tmp_path / "new", {"schema.zed": new, "tests/plan.yaml": more, ".next.zed": OLD, ".copy.zed": new})
    result = spicedb_check(tmp_path)
    assert places(result) == [
        ("comparison-incomplete", "new/.next.zed:1"),
        ("policy-rule-unreached", "new/schema.zed:9"),
    ]
    assert result.json()["findings"][1]["parts"] == ["[user:*]"]
