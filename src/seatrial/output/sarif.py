"""SARIF 2.1.0, for code scanning."""

from urllib.parse import quote

from seatrial.model.document import Json, Location
from seatrial.model.findings import Finding, Report, Rule, Severity
from seatrial.model.rules import all_rules
from seatrial.model.text import shorten
from seatrial.output import RenderOptions
from seatrial.output.entries import FileLocator, in_full
from seatrial.output.json import dump

_LEVELS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.INFO: "note"}
# GitHub shows 5,000 results of a run, and takes 10 MB. A rule's description may have 1,024 characters.
_MOST_RESULTS, _LONGEST_TEXT = 5_000, 1_024


def render(report: Report, options: RenderOptions) -> str:
    """What an exception covers is left out, since GitHub ignores `suppressions`."""
    findings, locator = sorted(report.findings, key=lambda finding: finding.severity.rank), FileLocator(report)
    results = [_result(finding, locator) for finding in findings[:_MOST_RESULTS]]
    used = {result["ruleId"] for result in results}
    run: Json = {
        "tool": {"driver": {"name": "Seatrial", "rules": [_rule(r) for r in all_rules().values() if r.name in used]}},
        "results": results,
        "properties": {"verdict": report.verdict, "coverage": report.coverage.to_json(), "remarks": report.remarks},
    }
    if len(results) < len(findings):
        run["properties"]["resultsLeftOut"] = len(findings) - len(results)
    if report.title:
        run["properties"]["title"] = report.title
    return dump({"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]})


def _rule(rule: Rule) -> Json:
    return {
        "id": rule.name,
        "shortDescription": {"text": rule.meaning.partition(". ")[0]},
        "fullDescription": {"text": shorten(rule.meaning, _LONGEST_TEXT)},
        "help": {"text": rule.advice},
        "defaultConfiguration": {"level": _LEVELS[rule.severity]},
    }


def _result(finding: Finding, locator: FileLocator) -> Json:
    # In a SARIF message, square brackets start a link.
    text = shorten(in_full(finding), _LONGEST_TEXT).replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")
    return {
        "ruleId": finding.rule,
        "level": _LEVELS[finding.severity],
        "message": {"text": text},
        "locations": [_location(finding, locator.always_of(finding))],
        "partialFingerprints": {"seatrial/v1": finding.id},
        **({"properties": {"unverified": True}} if finding.unverified else {}),
    }


def _location(finding: Finding, line: Location) -> Json:
    """GitHub refuses the whole upload if one result has no file."""
    artifact = {"uri": quote(str(line.file), errors="surrogateescape")}
    location: Json = {"physicalLocation": {"artifactLocation": artifact, "region": {"startLine": line.line or 1}}}
    if finding.location and finding.location.file is None:
        name = f"{finding.location} {finding.object or finding.crd or ''}".strip()
        location["logicalLocations"] = [{"fullyQualifiedName": name, "kind": "resource"}]
    return location
