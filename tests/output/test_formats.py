import json
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from seatrial.model.document import Location, ObjectRef
from seatrial.model.findings import Coverage, Gate, Report, Severity
from seatrial.model.paths import ANY
from seatrial.model.rules import rule_named
from seatrial.output import RenderOptions, github, gitlab, junit, markdown, sarif, text
from seatrial.output import json as json_format
from tests.support.findings import loss
from tests.support.schemas import validate_sarif

HOSTILE = (
    "<img src=x> </failure> ]]> &amp; [link](http://example.com) ![a](b) *b* _c_ `d` ``e`` @team www.example.com | %0A,"
    "\x1b[2J\x9b\x07\x00\u202e\ufffe é\r\n::error::forged\n# heading\n ##[error]forged "
)


def ordinary():
    removed = rule_named("field-removed").finding(
        "The field is gone.",
        fix="Move its values.",
        severity=Severity.WARNING,
        crd="widgets.example.com",
        version="v1",
        path=("spec", "parts", ANY, "colour"),
        location=Location("new/widgets.yaml", 53),
        is_counted=True,
        hits=2,
    )
    live = loss("search", key="example.com/colour", location=Location(cluster="prod"), group="storefront")
    coverage = Coverage({"crds": 1, "objects": 4}, {"otherKinds": 2}, ["the operator's behaviour"])
    return Report([loss(), live, removed], coverage, {"rollback": {"possible": True, "blockedBy": []}})


def hostile():
    one = loss(HOSTILE, HOSTILE + "\udcff", key=HOSTILE, message=HOSTILE, fix=HOSTILE, group=HOSTILE)
    several = [replace(one, message="Another.", location=Location(f"::{HOSTILE}{number}", 1)) for number in range(2)]
    coverage = Coverage(not_checked=[HOSTILE])
    return Report([one, *several], coverage, remarks=[HOSTILE], excepted=[(one, HOSTILE)], title=HOSTILE)


def test_the_json_format_is_the_published_one():
    assert (
        json_format.render(ordinary(), RenderOptions())
        == (Path(__file__).parent / "golden" / "report.json").read_text()
    )


def test_an_id_survives_a_moved_line_and_new_wording_but_tells_files_and_objects_apart():
    assert loss().id == loss(line=99, message="Other words.", severity=Severity.INFO).id
    assert len({one.id for one in (loss(), loss(file="b.yaml"), loss(name="other"), loss(key="size"))}) == 4


@pytest.mark.parametrize(
    "module", [text, json_format, markdown, sarif, junit, github, gitlab], ids=lambda one: one.__name__
)
def test_no_format_lets_a_users_text_drive_a_terminal_or_a_ci_runner(module):
    output = module.render(hostile(), RenderOptions(verbose=True))
    assert "forged" in output
    assert output.replace("\n", "").isprintable()
    if module is not github:
        assert not re.search(r"^\s*::|##\[", output, re.MULTILINE)


def test_json_and_sarif_carry_hostile_text_unchanged():
    assert json.loads(json_format.render(hostile(), RenderOptions()))["findings"][0]["message"] == HOSTILE
    result = json.loads(sarif.render(hostile(), RenderOptions()))["runs"][0]["results"][0]
    assert HOSTILE in re.sub(r"\\(.)", r"\1", result["message"]["text"])
    assert not re.search(r"(?<!\\)\[link", result["message"]["text"])
    uri = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    assert unquote(uri, errors="surrogateescape") == HOSTILE + "\udcff"


def test_hostile_text_adds_no_element_to_the_rendered_markdown():
    page = MarkdownIt("js-default", {"html": True}).render(markdown.render(hostile(), RenderOptions()))
    assert set(re.findall(r"<(\w+)", page)) == {"h2", "h3", "p", "ul", "li", "strong", "code", "hr"}
    prose = re.sub("<code>.*?</code>", "", page)
    assert "&lt;img src=x&gt;" in prose
    assert not re.search(r"@team|http://|www\.example", prose)


def test_each_github_line_is_one_command_with_its_own_properties():
    lines = github.render(hostile(), RenderOptions()).splitlines()
    commands = [re.fullmatch(r"::(\w+) ([^:]*)::(.*)", line).groups() for line in lines]
    assert [(name, len(properties.split(","))) for name, properties, _ in commands] == [
        ("notice", 1),
        ("error", 3),
        ("error", 3),
    ]
    assert github.render(Report([loss()]), RenderOptions()).splitlines()[1] == (
        "::error file=apps/shop.yaml,line=13,title=object-loses-field::"
        "Widget shop/basket loses spec.parts[0].colour%0AThe next write erases it.%0AMove it."
    )


@pytest.mark.parametrize(("fail_on", "failures"), [(Gate.ERROR, 2), (Gate.WARNING, 3), (Gate.NEVER, 0)])
def test_junit_fails_exactly_the_findings_that_fail_the_run(fail_on, failures):
    suite = ElementTree.fromstring(junit.render(ordinary(), RenderOptions(fail_on=fail_on)))[0]
    assert (suite.get("tests"), suite.get("failures")) == ("4", str(failures))
    assert len(suite.findall("testcase/failure")) == failures


def test_junit_with_hostile_text_is_well_formed_and_skips_what_is_excepted():
    suite = ElementTree.fromstring(junit.render(hostile(), RenderOptions()))[0]
    assert [case[0].tag for case in suite] == ["system-out", "failure", "failure", "failure", "skipped"]
    assert "</failure> ]]> &amp;" in suite[1][0].text


def test_sarif_describes_its_rules_and_leaves_out_what_is_excepted():
    run = json.loads(sarif.render(replace(ordinary(), excepted=[(loss("old"), "Agreed.")]), RenderOptions()))["runs"][0]
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == ["field-removed", "object-loses-field"]
    assert [result["level"] for result in run["results"]] == ["error", "error", "warning"]
    assert run["results"][0]["locations"] == [
        {"physicalLocation": {"artifactLocation": {"uri": "apps/shop.yaml"}, "region": {"startLine": 13}}}
    ]
    [live] = run["results"][1]["locations"]
    assert live["physicalLocation"]["artifactLocation"]["uri"] == "new/widgets.yaml"
    assert live["logicalLocations"][0]["fullyQualifiedName"] == "cluster:prod Widget shop/search"
    for report in (ordinary(), hostile()):
        validate_sarif(json.loads(sarif.render(report, RenderOptions())))


def test_text_leads_with_the_verdict_and_makes_one_entry_of_one_cause():
    report = Report([loss(f"w{number}", line=number + 1) for number in range(500)])
    assert text.render(report, RenderOptions()).splitlines() == [
        "BREAKING: 500 errors",
        "",
        "Each of 500 Widget objects loses spec.parts[*].colour",
        "  error object-loses-field: The next write erases it.",
        "  Move it.",
        *(f"    apps/shop.yaml:{number + 1}  Widget shop/w{number}" for number in range(3)),
        "    and 497 more",
        "",
    ]
    assert text.render(report, RenderOptions(verbose=True)).count("apps/shop.yaml") == 500


def test_many_causes_fit_a_screen_or_a_comment_and_the_rest_is_counted():
    report = Report([loss(key=f"key{number}") for number in range(2000)])
    screen, comment = text.render(report, RenderOptions()), markdown.render(report, RenderOptions())
    assert len(screen.splitlines()) < 50
    assert len(comment) < 65_536
    for output in (screen, comment):
        hidden = int(re.search(r"([\d,]+) more entries", output)[1].replace(",", ""))
        assert output.count("Widget shop/basket loses") + hidden == 2000


def test_a_long_list_of_warnings_for_one_team_never_hides_another_teams_error():
    noise = [loss(key=f"key{n}", severity=Severity.WARNING, group="a") for n in range(2000)]
    report = Report([*noise, loss("grave", group="b")])
    assert all("shop/grave" in module.render(report, RenderOptions()) for module in (text, markdown))


def test_a_clean_report_still_says_what_was_not_checked():
    report = replace(ordinary(), findings=[])
    for module in (text, markdown, junit, github, sarif, json_format):
        output = module.render(report, RenderOptions()).lower()
        assert "compatible" in output
        assert "the operator's behaviour" in output


def change(number, **more):
    fields = {"crd": "widgets.example.com", "version": "v1", "path": ("spec", f"field{number}")}
    return rule_named("field-removed").finding(f"Field {number} is gone.", **fields, **more)


def test_a_harmless_upgrade_opens_with_its_versions_and_counts_its_schema_changes_in_one_line():
    changes = [change(number, severity=Severity.INFO, is_counted=True, hits=0) for number in range(300)]
    report = Report(changes, title="widgets 1.4.0 → 2.0.0")
    assert text.render(report, RenderOptions()).splitlines() == [
        "widgets 1.4.0 → 2.0.0",
        "COMPATIBLE: 300 notes",
        "",
        "300 schema changes affect none of your objects. --verbose shows them.",
        "",
    ]
    for module in (markdown, github):
        output = module.render(report, RenderOptions())
        assert "widgets 1.4.0 → 2.0.0" in output.splitlines()[0]
        assert "300 schema changes affect none" in output
        assert "is gone" not in output
        assert module.render(report, RenderOptions(verbose=True)).count("is gone") == 300


def test_one_reason_for_many_unchecked_objects_is_said_once_and_before_other_warnings():
    unchecked = [
        rule_named("object-unverified").finding(
            "The webhook did not run.",
            crd=f"kind{number % 4}s.example.com",
            object=ObjectRef("example.com/v1", f"Kind{number % 4}", "shop", f"w{number}"),
            location=Location("apps.yaml", number + 1),
        )
        for number in range(3000)
    ]
    changes = [change(number, severity=Severity.WARNING, unverified=True, is_counted=True) for number in range(500)]
    report = Report([loss(severity=Severity.WARNING), *changes, *unchecked])
    screen = text.render(report, RenderOptions())
    assert screen.startswith("REVIEW: 3,501 warnings; 3,500 unverified\n\nEach of 3,000 objects of 4 kinds")
    assert "shop/basket loses" in screen
    assert "500 field-removed (unverified)" in screen
    assert len(screen.splitlines()) < 24
    for module in (text, markdown, github):
        assert module.render(report, RenderOptions()).count("The webhook did not run.") == 1


@pytest.mark.parametrize("module", [text, markdown, junit, github], ids=lambda one: one.__name__)
def test_a_command_that_acts_says_how_it_ended_and_not_that_it_is_compatible(module):
    output = module.render(Report([], outcome="rolled back"), RenderOptions()).lower()
    assert "rolled back" in output
    assert "compatible" not in output
