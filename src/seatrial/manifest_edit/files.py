"""Converts the manifests below some paths, and reports the templates that it cannot convert.

Every file is read and converted before the first is written.
"""

import json
import re
import stat
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seatrial.conversion.reversal import AnyRules, Reversal
from seatrial.conversion.rules import ConversionRule, Converted, ObjectType
from seatrial.manifest_edit.diff import unified_diff
from seatrial.manifest_edit.embedded import PatchTarget, is_named
from seatrial.manifest_edit.history import earlier_objects
from seatrial.manifest_edit.rewriter import rewrite
from seatrial.manifest_edit.tree import UneditableError
from seatrial.model.document import Document, Json, Location, ObjectRef, split_api_version
from seatrial.model.durable import replace_if_unchanged
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.findings import Coverage, Finding, Report, Severity
from seatrial.model.paths import FieldPath, format_path
from seatrial.model.progress import Progress
from seatrial.model.reading import decode, read_file
from seatrial.model.release import SourceSummary, Unrendered
from seatrial.model.rules.conversion import CONVERSION_SKIPPED
from seatrial.model.text import join_names, pluralize
from seatrial.sources.files import DATA_SUFFIXES, KUSTOMIZATIONS, File, disk_tree
from seatrial.sources.manifests import EMBEDDED, PATCH, kinds_named, manifests
from seatrial.sources.misspellings import KnownTypes

_FIX = "Edit it by hand, then judge what it renders with `seatrial check`."


@dataclass(frozen=True)
class FileEdit:
    name: str
    before: bytes
    after: bytes
    # Each is here as it was, with what became of it.
    objects: list[tuple[Json, Converted]]
    references: int
    diff: str


@dataclass
class ConvertResult:
    edits: list[FileEdit] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    summary: SourceSummary = field(default_factory=SourceSummary)
    objects: int = 0
    is_written: bool = False
    is_reversed: bool = False
    # On the way back, the rules alone cannot tell what these fields held.
    guessed: list[FieldPath] = field(default_factory=list)
    # These have a version that the rules lead away from, but a kind that no rule names.
    without_rule: Counter[ObjectType] = field(default_factory=Counter)

    def report(self) -> Report:
        files = [
            {
                "file": edit.name,
                "objects": len(edit.objects),
                "references": edit.references,
                "written": self.is_written,
                "diff": edit.diff,
            }
            for edit in self.edits
        ]
        age = "old" if self.is_reversed else "new"
        unchecked = [f"whether the {age} CRDs accept the result, which `seatrial check` asks an API server"]
        passed_over = self.summary.skipped + Counter(kindsWithoutRule=len(self.without_rule))
        coverage = Coverage({"objects": self.objects}, dict(passed_over), unchecked)
        left = join_names(f"{what} ({pluralize(number, 'object')})" for what, number in self.without_rule.items())
        remarks = [self._summary(), *([f"No rule is for {left}."] if left else [])]
        if self.guessed and self.edits:
            fields = join_names(map(format_path, self.guessed))
            remarks.append(f"Git has no earlier form of some objects, and the rules cannot tell what {fields} held.")
        return Report(self.findings, coverage, {"files": files}, remarks)

    def _summary(self) -> str:
        counts = {
            "object": sum(len(edit.objects) for edit in self.edits),
            "reference": sum(edit.references for edit in self.edits),
        }
        things = " and ".join(pluralize(number, noun) for noun, number in counts.items() if number)
        what = f"{things} in {pluralize(len(self.edits), 'file')}"
        flagged = {finding.location.file for finding in self.findings if finding.location}
        left = len(flagged - {edit.name for edit in self.edits})
        rest = f" {pluralize(left, 'file is', 'files are')} left unconverted." if left else ""
        if self.edits:
            return f"Converted {what}.{rest}" if self.is_written else f"--write would convert {what}.{rest}"
        return rest.strip() or f"Nothing to convert in {pluralize(self.objects, 'object')}."


def convert_paths(rules: AnyRules, paths: Sequence[str], progress: Progress, *, write: bool = False) -> ConvertResult:
    result = ConvertResult(is_written=write, is_reversed=isinstance(rules, Reversal))
    with_objects, mentioning = _files_to_convert(rules, paths, result, progress)
    unrendered = dict.fromkeys(result.summary.unrendered)
    if not (result.objects or unrendered or mentioning):
        raise SeatrialError(f"no Kubernetes objects found in {join_names(paths)}")
    others = [part for part in unrendered if part.what not in (PATCH, EMBEDDED)]
    templates = {part.location.file for part in others}
    patches = {part.location.file: PatchTarget(part.kinds) for part in unrendered if part.is_patch_file}
    names = [name for name in mentioning if name in with_objects or name not in templates]
    converted = set()
    progress.stage("Converting", len(names), "files")
    for name in names:
        try:
            _convert_file(name, rules, patches.get(name), result)
            converted.add(name)
        except InputError:
            if (
                name in with_objects and name not in templates
            ):  # Whole objects can come before a template's first action.
                raise
            if name in with_objects:
                result.findings.append(_skipped(name, UneditableError("Part of this file is a template")))
        progress.advance()
    for part in unrendered:
        is_handled = part.what in (PATCH, EMBEDDED) and part.location.file in converted
        if part.kinds and not is_handled:
            finding = _unrendered_finding(part, read_file(Path(str(part.location.file))), rules)
            result.findings += [finding] if finding else []
    if isinstance(rules, Reversal):
        result.guessed = list(rules.guessed)
    if write:
        _write(result, progress)
    return result


def _files_to_convert(
    rules: AnyRules, paths: Sequence[str], result: ConvertResult, progress: Progress
) -> tuple[set[str], list[str]]:
    """Returns the files with a whole object to convert, and those that may hold anything to convert.

    A file that is named twice, or through a link, counts once.
    """
    progress.stage("Reading", None, "objects")
    seen: set[Path] = set()
    with_objects: set[str] = set()
    mentioning: list[str] = []
    left_behind = {rule.source.api_version for rule in rules.all if rule.source.api_version != rule.target.api_version}
    known = KnownTypes(rules.types)
    for path in paths:
        tree, files = disk_tree(path), {}
        for file in tree.files:
            if (real := Path(file.name).resolve()) not in seen:
                seen.add(real)
                files[file.name] = file
        for document in manifests(tree, result.summary):
            progress.advance()
            name, found = str(document.origin.start.file), ObjectType.of(document.data)
            if name not in files:
                continue
            result.objects += 1
            if rules.chain(found):
                with_objects.add(name)
            elif found in rules.types:
                continue
            elif part := known.misspelt(document):
                result.summary.unrendered.append(part)
            elif versions := known.versions(split_api_version(found.api_version)[0], found.kind):
                result.findings.append(_at_unknown_version(document, versions))
            elif found.api_version in left_behind:
                result.without_rule[found] += 1
        # A JSON patch need not name its kind.
        patches = {part.location.file for part in result.summary.unrendered if part.is_patch_file}
        mentioning += [
            name for name, file in files.items() if name in with_objects or name in patches or _mentions(file, rules)
        ]
    return with_objects, mentioning


def _mentions(file: File, rules: AnyRules) -> bool:
    if file.place.suffix.lower() not in DATA_SUFFIXES and file.place.name not in KUSTOMIZATIONS:
        return False
    try:
        text = file.read()
    except InputError:
        return False
    return any(rule.source.kind in text or split_api_version(rule.source.api_version)[0] in text for rule in rules.all)


def _at_unknown_version(document: Document, versions: list[str]) -> Finding:
    return CONVERSION_SKIPPED.finding(
        f"No rule is for {document.data['apiVersion']}. The rules for this kind name {join_names(versions)}.",
        fix="Correct the version if it is misspelt, or add a rule that leads from it.",
        severity=Severity.WARNING,
        unverified=True,
        object=ObjectRef.of(document.data),
        path=("apiVersion",),
        location=document.origin.locate(("apiVersion",)),
    )


def _convert_file(name: str, rules: AnyRules, target: PatchTarget | None, result: ConvertResult) -> None:
    if not Path(name).is_file():
        raise InputError(name, None, "not a regular file; convert edits files and folders")
    before = Path(name).read_bytes()
    text, encoding = decode(before, name), json.detect_encoding(before)
    if isinstance(rules, Reversal):
        rules.remember(earlier_objects(name, rules))
    rewritten = rewrite(text, name, rules, target)
    tally = rewritten.tally
    result.findings += rewritten.findings + tally.skipped
    if rewritten.splices and text.encode(encoding) != before:
        result.findings.append(_skipped(name, UneditableError("Its encoding cannot be kept", "Save it as UTF-8.")))
    elif rewritten.splices:
        old_label, new_label = _diff_labels(name)
        diff = unified_diff(text, rewritten, old_label, new_label, "\ufeff" if encoding == "utf-8-sig" else "")
        result.edits.append(
            FileEdit(name, before, rewritten.text.encode(encoding), tally.objects, tally.references, diff)
        )


def _diff_labels(name: str) -> tuple[str, str]:
    """Spells a file's name as git does in a diff, where a tab ends a name that has a space."""
    label = f"{name}\t" if " " in name else name
    if not name.isprintable():
        label = json.dumps(name)
    return (label, label) if label.startswith(("/", '"')) else (f"a/{label}", f"b/{label}")


def _write(result: ConvertResult, progress: Progress) -> None:
    progress.stage("Writing", len(result.edits), "files")
    planned, result.edits = result.edits, []
    for edit in planned:
        try:
            replace_file(Path(edit.name), edit.before, edit.after)
            result.edits.append(edit)
        except UneditableError as error:
            result.findings.append(_skipped(edit.name, error))
        progress.advance()


def replace_file(path: Path, before: bytes, after: bytes) -> None:
    try:
        if not path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
            raise UneditableError("The file is read-only", "Make it writable, and run convert again.")
        if not replace_if_unchanged(path, before, after):
            raise UneditableError("The file changed while it was being converted", "Run convert again.")
    except OSError as error:
        raise UneditableError(
            f"The file cannot be written: {error.strerror}", "Remove the cause, and run convert again."
        ) from None


def _skipped(name: str, error: UneditableError) -> Finding:
    return CONVERSION_SKIPPED.finding(f"{error.cause}.", fix=error.fix, location=Location(name, 1))


def _unrendered_finding(part: Unrendered, text: str, rules: AnyRules) -> Finding | None:
    """`text` is that of the part's file."""
    relevant = [rule for rule in rules.all if rule.source.kind in part.kinds]
    if part.is_misspelt and relevant:
        return CONVERSION_SKIPPED.finding(f"{part.what} is not converted.", fix=part.remedy, location=part.location)
    documents = re.split(r"^---", text, flags=re.MULTILINE)
    moving = [rule for rule in relevant if rule.source != rule.target]
    certain = [rule for rule in moving if any(is_named(rule.source, document) for document in documents)]
    if certain:
        held = join_names(dict.fromkeys(str(rule.source) for rule in certain))
        message = f"{part.what} holds {held}. Only whole manifests can be converted."
        return CONVERSION_SKIPPED.finding(message, fix=_FIX, location=part.location)
    possible = [rule for rule in relevant if not _is_done(rule, rules, documents)]
    if not possible:
        return None
    kinds = join_names(dict.fromkeys(rule.source.kind for rule in possible))
    message = f"{part.what} for {kinds} may need the same change. Only whole manifests can be converted."
    return CONVERSION_SKIPPED.finding(
        message, fix=_FIX, location=part.location, severity=Severity.WARNING, unverified=True
    )


def _is_done(rule: ConversionRule, rules: AnyRules, documents: list[str]) -> bool:
    last = rules.chain(rule.source)[-1]
    of_kind = [document for document in documents if rule.source.kind in kinds_named(document)] or documents
    return last.source != last.target and all(is_named(last.target, document) for document in of_kind)
