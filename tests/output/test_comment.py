"""The comment on a pull request: its layout, its limits, and how it is kept up to date."""

import json
import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from seatrial.model.change_summary import Bump, ChangeSummary
from seatrial.model.document import Location, ObjectRef
from seatrial.model.findings import Coverage, Report, Severity
from seatrial.model.rules import rule_named
from seatrial.output import RenderOptions, render
from tests.output.test_formats import HOSTILE, change, hostile
from tests.support.command import in_process
from tests.support.findings import loss
from tests.support.forge import PERSON, TOKEN, Forge
from tests.support.schemas import validate_sarif
from tests.support.web import serving

BUMP = Bump("HelmRelease system/widgets", "1.4.0", "2.0.0", Location("infra/widgets.yaml", 9), (), True, ())
COMMANDS = ["seatrial convert --suggest --changed-since abc > rules.yaml", "seatrial convert rules.yaml apps --write"]


def bump(findings, **extra):
    coverage = Coverage({"objects": 43}, not_checked=["the operator's behaviour"])
    summary = ChangeSummary("abc", (BUMP,), ("prod",))
    return Report(findings, coverage, extra, title="widgets 1.4.0 → 2.0.0", change=summary)


def shown(output, report):
    return render(output, report, RenderOptions())


def test_the_comment_leads_with_the_verdict_and_sets_apart_what_convert_can_do():
    unserved = [
        replace(loss(f"w{number}", message="Not v1beta1."), rule="object-unserved", path=()) for number in range(40)
    ]
    gone = rule_named("version-unserved").finding(
        "It is removed.", severity=Severity.WARNING, version="v1beta1", is_counted=True, hits=40
    )
    by_hand = [
        replace(loss(f"x{number}", line=number + 1), rule="object-invalid", clusters=("prod",)) for number in range(3)
    ]
    convert = {"findings": [one.id for one in unserved], "commands": COMMANDS}
    report = bump([*unserved, *by_hand, gone], convert=convert, rollback={"blockedBy": ["widgets.example.com"]})
    blocks = shown("markdown", report).split("\n\n")
    assert blocks[0] == "**Do not merge: widgets 1.4.0 → 2.0.0 stops serving v1beta1** (clusters: prod)."
    assert (blocks[1], len(blocks[2].splitlines())) == ("**3 objects need a person.**", 3)
    assert ("apps/shop.yaml:3 Widget shop/x2" in blocks[2], "shop/w" in blocks[2]) == (True, False)
    assert blocks[3].startswith("**40 objects convert by themselves.**")
    assert blocks[4].splitlines()[1:-1] == COMMANDS
    assert blocks[5].startswith("**`git revert` will not undo this.**")
    assert blocks[6] == "Not checked: the operator's behaviour."
    assert all(f"\n  {command}\n" in shown("text", report) for command in COMMANDS)
    assert len(shown("github", report).splitlines()) == 1 + len(json.loads(shown("gitlab", report))) == 3


def test_a_harmless_bump_is_one_line_that_hides_no_exception():
    report = bump([change(number, severity=Severity.INFO, is_counted=True, hits=0) for number in range(12)])
    line = "**No harm found: widgets 1.4.0 → 2.0.0** (clusters: prod). {}Not checked: the operator's behaviour.\n"
    assert shown("markdown", report) == line.format("")
    assert shown("markdown", replace(report, excepted=[(loss(), "")])) == line.format("Exceptions cover 1 finding. ")


def test_hostile_text_adds_no_element_no_cell_and_no_quick_action():
    report = replace(hostile(), change=ChangeSummary("abc", clusters=(HOSTILE,)), remarks=["/merge", HOSTILE])
    page = MarkdownIt("js-default", {"html": True}).render(shown("markdown", report))
    ours = {"p", "strong", "table", "thead", "tbody", "tr", "th", "td", "br", "code", "details", "summary", "ul", "li"}
    assert set(re.findall(r"<(\w+)", page)) == ours
    assert all("forged" in cell for cell in re.findall("<td>(.*)</td>", page))
    assert not re.search(r"@team|http://|www\.example", page)
    for one in (report, replace(report, change=None)):
        assert not re.search(r"^\s*/", shown("markdown", one), re.MULTILINE)


def test_every_format_stays_within_githubs_limits_whatever_the_report_holds():
    long = "@é|" * 500
    findings = [loss(f"w{number}", key=f"key{number}") for number in range(5100)]
    findings += [
        loss(f"{long}{number}", key=long, message=long * 50 + str(number), severity=Severity.INFO)
        for number in range(12)
    ]
    report = replace(bump(findings[::-1]), title=long * 50, remarks=[long] * 100)
    for one in (report, replace(report, change=None, findings=findings[5000:])):
        assert len(shown("markdown", one).encode()) < 65_000
    lines = shown("github", report).splitlines()
    assert [sum(line.startswith(f"::{level}") for line in lines) for level in ("error", "notice")] == [10, 10]
    assert max(map(len, lines)) < 5000
    [run] = json.loads(shown("sarif", report))["runs"]
    assert ([one["level"] for one in run["results"]], run["properties"]["resultsLeftOut"]) == (["error"] * 5000, 112)


def test_findings_about_a_release_read_well_and_get_the_line_of_the_bump():
    values = [rule_named("value-ignored").finding("No effect now.", path=("old", f"key{n}")) for n in range(22)]
    values[2] = replace(values[2], fix="Move it to new.key2.")
    values.insert(0, values.pop(2))
    owner = {"owner": {"kind": "Widget", "namespace": "shop", "name": "basket"}, "log": ["panic: no size"]}
    workload = ObjectRef("apps/v1", "StatefulSet", "shop", "db")
    failure = rule_named("release-upgrade-fails").finding("It is immutable.", object=workload, extra=owner)
    report = bump([failure, *values])
    for output in ("text", "markdown", "github"):
        page = shown(output, report)
        assert (page.count("No effect now."), "22 values" in page, "old.key2: Move it to new.key2." in page) == (
            1,
            True,
            True,
        )
        assert "StatefulSet shop/db (of Widget shop/basket)" in page
        assert "panic: no size" in page
    assert shown("github", report).count(" file=infra/widgets.yaml,line=9,") == 2
    for one, file in ((report, "infra/widgets.yaml"), (replace(report, change=None), "seatrial.yaml")):
        log = json.loads(shown("sarif", one))
        validate_sarif(log)
        places = [result["locations"][0]["physicalLocation"] for result in log["runs"][0]["results"]]
        assert {place["artifactLocation"]["uri"] for place in places} == {file}


def test_many_warnings_of_one_rule_are_one_entry_and_errors_never_are():
    rule = rule_named("lookup-removed")
    warnings = [rule.finding(f"No short name w{n}.", crd=f"w{n}.example.com", location=BUMP.location) for n in range(9)]
    for output in ("text", "markdown", "github"):
        page = shown(output, bump(warnings))
        assert (page.count(rule.advice), "w2.example.com: No short name w2." in page) == (1, True)
    errors = [replace(one, severity=Severity.ERROR) for one in warnings]
    assert shown("markdown", bump(errors)).count("No short name") == 9


@pytest.mark.parametrize("author", ["user", "author"], ids=["github", "gitlab"])
def test_one_comment_is_kept_up_to_date_and_nobody_elses_is_touched(author, tmp_path, monkeypatch):
    others = [{"id": number, "body": "<!-- seatrial:check --> planted", author: PERSON} for number in range(150)]
    file, quiet = tmp_path / "report.md", shown("markdown", Report([], change=ChangeSummary("abc")))

    def posted(text, *flags):
        file.unlink(missing_ok=True)
        if text:
            file.write_text(text)
        result = in_process("comment", file, "--number=7", *flags)
        return result.stderr or [one["body"].partition("\n\n")[2] for one in forge.comments[150:]]

    with serving(Forge, comments=json.loads(json.dumps(others))) as forge:
        variables = {"GITHUB_API_URL": forge.url, "GITHUB_REPOSITORY": "acme/fleet", "GITLAB_CI": ""}
        if author == "author":
            variables = {
                "CI_API_V4_URL": f"{forge.url}/api/v4",
                "CI_MERGE_REQUEST_PROJECT_ID": "3",
                "GITLAB_CI": "true",
            }
        for name, value in (variables | {"GITHUB_TOKEN": TOKEN, "GITLAB_TOKEN": TOKEN}).items():
            monkeypatch.setenv(name, value)
        assert [posted(quiet), posted("First"), posted("Second")] == [[], ["First"], ["Second"]]
        assert "could not run" in posted(None)[0]
        assert posted(quiet) == [quiet.strip()]
        assert posted("Staging", "--key=staging") == [quiet.strip(), "Staging"]
        assert forge.comments[:150] == others
        for name in ("GITHUB_TOKEN", "GITLAB_TOKEN"):
            monkeypatch.setenv(name, "expired")
        assert re.fullmatch(
            r"seatrial: could not comment: GET \S+ got 401 Unauthorized; .* needs .*\n", posted("Third")
        )
