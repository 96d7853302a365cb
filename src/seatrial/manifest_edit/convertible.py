"""Tells which findings `convert` would remove with drafted rules, by trying that without a write."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

from seatrial.conversion.rules import Converted, ObjectType, Rules, parse_rules
from seatrial.conversion.suggest.releases import suggest
from seatrial.manifest_edit.files import ConvertResult, convert_paths
from seatrial.model.document import Json, ObjectRef
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding, Report, Severity
from seatrial.model.paths import is_within
from seatrial.model.progress import Progress
from seatrial.model.release import Release
from seatrial.model.rules import objects as rules_of_objects
from seatrial.model.rules.releases import REFERENCE_UNSERVED
from seatrial.schema.structural import StructuralSchema

_RULES_FILE = "seatrial-rules.yaml"
# A comment must have room for the command.
_LONGEST_COMMAND = 16_000
_CURED_BY_A_STEP = (rules_of_objects.LOSES_FIELD.name, rules_of_objects.INVALID.name, rules_of_objects.APPLY_FAILS.name)


def convertible(report: Report, old: Release, new: Release) -> Json:
    """Returns the report's key `convert`, or nothing. `old` and `new` have the CRDs that the change changes."""
    assert report.change
    by_object: dict[tuple[str, ObjectRef], list[Finding]] = defaultdict(list)
    for one in report.findings:
        if one.severity is Severity.ERROR and one.object and one.location and _is_editable(one.location.file):
            by_object[str(one.location.file), one.object].append(one)
    if not by_object:
        return {}
    try:
        rules = parse_rules(suggest(old, new).to_yaml(), _RULES_FILE)
    except SeatrialError:
        return {}
    files = sorted({file for file, _ in by_object})
    tried = {file: _tried(rules, [file]) for file in files}
    cured: dict[str, list[Finding]] = defaultdict(list)
    for (file, subject), findings in by_object.items():
        if (result := tried[file]) and _is_cured(subject, findings, result, new):
            cured[file] += findings
    if not cured:
        return {}
    for one in report.findings:
        named = one.location.file if one.location and one.rule == REFERENCE_UNSERVED.name else None
        if named and _is_editable(named) and _edits_references(_tried(rules, [named])):
            cured[named].append(one)
    paths = _paths(rules, sorted(cured), has_clusters=bool(report.change.clusters))
    ids = [one.id for file, own in cured.items() if _is_below(file, paths) for one in own]
    commands = [
        f"seatrial convert --suggest --changed-since {report.change.base[:12]} > {_RULES_FILE}",
        shlex.join(["seatrial", "convert", _RULES_FILE, *paths, "--write"]),
    ]
    return {"convert": {"findings": ids, "commands": commands}}


def _is_editable(file: str | None) -> bool:
    """A name that could pass for a flag, or that a terminal would change, cannot stand in a command."""
    return file is not None and file.isprintable() and not file.startswith("-") and Path(file).is_file()


def _tried(rules: Rules, paths: Sequence[str]) -> ConvertResult | None:
    """Returns None unless the command would succeed."""
    try:
        result = convert_paths(rules, paths, Progress())
    except SeatrialError:
        return None
    return None if any(one.severity is Severity.ERROR for one in result.findings) else result


def _edits_references(result: ConvertResult | None) -> bool:
    return result is not None and not result.findings and any(edit.references for edit in result.edits)


def _is_cured(subject: ObjectRef, findings: list[Finding], result: ConvertResult, new: Release) -> bool:
    """An overlay can add to an object's name, so each object of the file that could be the subject must be cured."""
    candidates = [
        converted
        for edit in result.edits
        for before, converted in edit.objects
        if ObjectType.of(before) == (subject.api_version, subject.kind)
        and (ObjectRef.of(before).name or "") in (subject.name or "")
    ]
    return bool(candidates) and all(
        _fits(converted.data, new) and all(_removes(converted, one, new) for one in findings)
        for converted in candidates
    )


def _removes(converted: Converted, finding: Finding, new: Release) -> bool:
    if finding.rule == rules_of_objects.UNSERVED.name:
        # Helm deletes the objects of a CRD that it deletes, whatever their manifests say.
        return finding.path == ("apiVersion",) or finding.crd not in new.crds
    edited = [converted.original_path(change.path) for change in converted.changes]
    return finding.rule in _CURED_BY_A_STEP and any(is_within(finding.path, path) for path in edited)


def _fits(data: Json, new: Release) -> bool:
    group, _, version = data["apiVersion"].rpartition("/")
    for crd in new.crds.values():
        if (crd.group, crd.kind) == (group, data["kind"]) and version in crd.served_versions:
            return not StructuralSchema.of(crd, version).fit(data).doubted
    return False


def _paths(rules: Rules, files: list[str], has_clusters: bool) -> list[str]:
    """Whole folders also hold the patches and the health checks, but may hold another cluster's objects too."""
    folders = sorted({PurePath(file).parts[0] for file in files})
    if not has_clusters and ".." not in folders and _tried(rules, folders):
        files = folders
    while len(shlex.join(files).encode()) > _LONGEST_COMMAND:
        files = files[: len(files) * 3 // 4]
    return files


def _is_below(file: str, paths: list[str]) -> bool:
    return file in paths or PurePath(file).parts[0] in paths
