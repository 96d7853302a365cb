"""Converts the objects in one text, and proves by reading the result that it says what it should."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby

import yaml

from seatrial.conversion.changes import Put
from seatrial.conversion.reversal import AnyRules
from seatrial.conversion.rules import Converted
from seatrial.manifest_edit.editor import DocumentEditor
from seatrial.manifest_edit.embedded import DocumentConverter, PatchTarget, Tally
from seatrial.manifest_edit.spans import Span, SpanKind, is_json, read_spans
from seatrial.manifest_edit.tree import UneditableError
from seatrial.model.diff import same
from seatrial.model.document import Document, Location, ObjectRef
from seatrial.model.errors import InputError
from seatrial.model.findings import Finding
from seatrial.model.paths import ABSENT
from seatrial.model.reading import parse
from seatrial.model.rules.conversion import CONVERSION_SKIPPED

_SHARED = UneditableError(
    "A YAML anchor shares this part with another place, which the edit would change too, or miss",
    "Write the value out in place of the alias and run convert again, or edit this file by hand.",
)
_TWICE = UneditableError("A key is written twice in one mapping", "Remove the first, which kubectl ignores.")
_LONE_RETURN = UneditableError("A line ends in a carriage return alone", "Save it with LF or CRLF line endings.")
_UNKNOWN = UneditableError("Edited in place, the file would not read as the converted object")


@dataclass(frozen=True)
class LocatedDocument:
    document: Document
    # Where its text, less the indentation of its first line, starts in the file.
    offset: int
    converted: Converted
    # The rules changed the object itself, and not only something inside it.
    is_own_change: bool

    @property
    def is_converted(self) -> bool:
        return bool(self.converted.changes)


@dataclass(frozen=True)
class Splice:
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class RewrittenText:
    """With any finding there are no splices: a file is converted whole or not at all."""

    text: str
    splices: list[Splice] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    findings: list[Finding] = field(default_factory=list)
    # Every document of the old text.
    documents: list[LocatedDocument] = field(default_factory=list)


def rewrite(text: str, name: str, rules: AnyRules, target: PatchTarget | None = None) -> RewrittenText:
    """Raises InputError if the text does not parse. With a `target`, the text is a patch."""

    def convert_text(inner: str, own_target: PatchTarget | None) -> tuple[str, Tally]:
        result = rewrite(inner, "a string", rules, own_target)
        return result.text, replace(result.tally, failures=result.findings)

    documents = list(parse(text, name))
    jobs, tally = [], Tally()
    for document, offset in zip(documents, _offsets(text, documents), strict=True):
        converter = DocumentConverter(document, rules, convert_text)
        jobs.append(LocatedDocument(document, offset, converter.run(target), converter.is_converted))
        tally.add(converter.tally)
    changed = [job for job in jobs if job.is_converted]
    if tally.failures or not changed:
        return RewrittenText(text, tally=Tally(skipped=tally.skipped), findings=tally.failures)
    if "\r" in text.replace("\r\n", ""):
        return RewrittenText(text, findings=[_skipped(changed[0], _LONE_RETURN)])
    editors = []
    for offset, group in groupby(changed, lambda job: job.offset):
        same_text = list(group)
        try:
            editor = _edited(same_text, _newline(text, same_text[0]))
            editors.append((offset, same_text[0].document.origin.text, editor))
        except UneditableError as error:
            return RewrittenText(text, findings=[_skipped(same_text[0], error)])
    # A new | block reads best, but can swallow a comment, and parsers disagree on one that ends without a line break.
    for uses_literals in (True, False) if text.endswith("\n") else (False,):
        try:
            splices = sorted((_splice(*edit, uses_literals) for edit in editors), key=lambda splice: splice.start)
        except UneditableError as error:
            return RewrittenText(text, findings=[_skipped(changed[0], error)])
        result = _spliced(text, splices)
        if (wrong := _first_wrong(result, name, jobs)) is None:
            return RewrittenText(result, splices, tally, documents=jobs)
    failed_job = wrong if wrong and wrong.is_converted else changed[0]
    return RewrittenText(text, findings=[_diagnosis(failed_job)])


def _offsets(text: str, documents: list[Document]) -> Iterator[int]:
    line_starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    previous, offset = None, -1
    for origin in (document.origin for document in documents):
        if not (previous and origin.within and origin.start == previous.start and origin.text is previous.text):
            line_start = line_starts[min(origin.start.line or 1, len(line_starts)) - 1]
            # Several can share a line. A List comes after its items, though it starts before them.
            is_on_same_line = previous and previous.start == origin.start and not origin.within
            written, start = origin.text.lstrip(" "), offset + 1 if is_on_same_line else line_start
            # The reader adds a final line break, and removes a byte order mark from among the comments at the end.
            offset = text.find(_without_final_comments(written), start)
        previous = origin
        yield offset


def _without_final_comments(written: str) -> str:
    lines = written.split("\n")
    while len(lines) > 1 and lines[-1].lstrip()[:1] in ("", "#"):
        lines.pop()
    return "\n".join(lines)


def _newline(text: str, job: LocatedDocument) -> str:
    end = text.find("\n", job.offset, job.offset + len(job.document.origin.text) + 2)
    return "\r\n" if end > 0 and text[end - 1] == "\r" else "\n"


def _edited(jobs: list[LocatedDocument], newline: str) -> DocumentEditor:
    if jobs[0].offset < 0:
        raise _UNKNOWN
    try:
        editor = DocumentEditor(jobs[0].document.origin.text, newline)
    except yaml.YAMLError:
        raise _UNKNOWN from None
    for job in jobs:
        within = job.document.origin.within
        for change in job.converted.changes:
            editor.apply(change, within)
        if within and job.is_own_change:
            # kubectl implies the kind of a typed list's item only while it has no apiVersion either.
            editor.ensure(Put(("kind",), job.converted.data["kind"], ABSENT, ("apiVersion",)), within)
    return editor


def _splice(offset: int, written: str, editor: DocumentEditor, uses_literals: bool) -> Splice:
    padding = len(written) - len(written.lstrip(" "))
    start, end, text = editor.replacement(uses_literals)
    return Splice(offset + start - padding, offset + end - padding, text)


def _spliced(text: str, splices: list[Splice]) -> str:
    parts, position = [], 0
    for splice in splices:
        parts += [text[position : splice.start], splice.text]
        position = splice.end
    return "".join([*parts, text[position:]])


def _first_wrong(result: str, name: str, jobs: list[LocatedDocument]) -> LocatedDocument | None:
    """A document too many, or an error after the last one, is blamed on the last."""
    documents = parse(result, name)
    try:
        for job in jobs:
            document = next(documents, None)
            if document is None or not same(document.data, job.converted.data):
                return job
        return job if next(documents, None) else None
    except InputError:
        return job


def _diagnosis(job: LocatedDocument) -> Finding:
    text, start = job.document.origin.text, job.document.origin.start
    spans = list(read_spans(text, is_json(text)).walk())
    suspects = [(span, _SHARED) for span in spans if span.kind is SpanKind.ALIAS]
    suspects += [(key, _TWICE) for span in spans for key in _repeated_keys(span)]
    suspects += [(span, _SHARED) for span in spans if span.anchor]
    if not suspects:
        return _skipped(job, _UNKNOWN)
    span, error = suspects[0]
    return _skipped(job, error, Location(start.file, (start.line or 1) + text.count("\n", 0, span.start)))


def _repeated_keys(span: Span) -> Iterator[Span]:
    seen = set()
    for key in filter(None, (key for key, _ in span.members)):
        if key.text in seen:
            yield key
        seen.add(key.text)


def _skipped(job: LocatedDocument, error: UneditableError, location: Location | None = None) -> Finding:
    subject = ObjectRef.of(job.document.data) if job.document.is_manifest else None
    location = location or job.document.origin.locate()
    return CONVERSION_SKIPPED.finding(f"{error.cause}.", fix=error.fix, object=subject, location=location)
