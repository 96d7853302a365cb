"""Reads the manifests of any source but a cluster, and tells them from templates, patches and other files."""

import contextlib
import functools
import posixpath
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from seatrial.model.crd import CrdDelivery
from seatrial.model.document import Document, Location, ObjectRef, as_dict, is_built_in, is_manifest
from seatrial.model.errors import EncodingError, InputError, LimitError
from seatrial.model.paths import ANY, FieldPath, find
from seatrial.model.reading import parse, read_stream
from seatrial.model.release import SourceSummary, Unrendered
from seatrial.model.source import ManifestSource, SourceForm, SourceOptions
from seatrial.sources.files import CHART, DATA_SUFFIXES, KUSTOMIZATIONS, File, Tree, disk_tree, download
from seatrial.sources.misspellings import misspelt_key
from seatrial.sources.templates import documents_of

# These are two values of `Unrendered.what`.
PATCH, EMBEDDED = "A kustomize patch", "An object inside other data"
PATCH_LISTS = ("patches", "patchesStrategicMerge", "patchesJson6902")
_KIND = re.compile(r"""(?<![\w.])kind["']?[ \t]*:[ \t]*["']?([A-Z]\w*)""")

_TEMPLATE_SUFFIXES = frozenset(
    {
        ".tpl",
        ".tmpl",
        ".gotmpl",
        ".j2",
        ".jinja",
        ".jinja2",
        ".jsonnet",
        ".libsonnet",
        ".cue",
        ".tftpl",
        ".erb",
        ".template",
    }
)
_READ_SUFFIXES = _TEMPLATE_SUFFIXES.union(DATA_SUFFIXES)
_TEMPLATE_MARK = re.compile(r"\{\{|\{%").search
# ytt's code is in comments, so its templates parse, with values missing.
_YTT_MARK = re.compile(r"^#@ ?(load\(|overlay/)|^ *[\w-]+: +#@ ", re.MULTILINE).search
_MANIFEST_KEY = re.compile(r"""(^|[{,])[ \t-]*["']?apiVersion["']?[ \t]*:|^kind:""", re.MULTILINE).search
_IS_HELM_TEST = re.compile(r"""helm\.sh/hook["']?: *["']?test""").search
# macOS and Emacs leave files with these prefixes beside a manifest.
_IGNORED_PREFIXES = ("._", ".#")
_PIPE_REMEDY = "Render it with the tool that deploys it, and pipe the result in as the source -."
_FLUX_REMEDY = "Render it with `flux build kustomization`, and pipe that in as the source -."
# Their values, or their own templates, can hold whole objects.
DEPLOYERS = frozenset({"HelmRelease", "Application", "ApplicationSet", "ResourceSet"})


@dataclass(frozen=True)
class Patch:
    written_at: Location
    kinds: frozenset[str]
    # A patch that is written inline has no file of its own.
    file: PurePosixPath | None = None


def read_manifests(
    source: ManifestSource, options: SourceOptions, summary: SourceSummary
) -> Iterator[tuple[Document, CrdDelivery]]:
    """What runs another program is imported only for a source that needs it, so that a plain `diff` starts fast."""
    source = source.through(options.mirrors)
    if source.form is SourceForm.HELM:
        from seatrial.sources.helm import render_chart

        return render_chart(source, options, summary)
    return ((document, CrdDelivery.UNKNOWN) for document in _plain_documents(source, summary))


def _plain_documents(source: ManifestSource, summary: SourceSummary) -> Iterator[Document]:
    if source.form is SourceForm.PATH:
        yield from manifests(disk_tree(source.target), summary)
    elif source.form is SourceForm.KUSTOMIZE:
        from seatrial.sources.kustomize import build_overlay

        yield from build_overlay(source)
    elif source.form is SourceForm.GIT:
        from seatrial.sources.files import git_tree

        with git_tree(source) as tree:
            yield from manifests(tree, summary)
    else:
        text = download(source.target) if source.form is SourceForm.URL else _read_once(sys.stdin.buffer, source.name)
        yield from manifests(Tree([File(source.name, PurePosixPath("-"), lambda: text)], [], is_one_file=True), summary)


@functools.lru_cache(1)
def _read_once(stream: BinaryIO, name: str) -> str:
    """A rehearsal goes through the objects more than once, and a pipe cannot be read again."""
    return read_stream(stream, name)


def manifests(tree: Tree, summary: SourceSummary) -> Iterator[Document]:
    """Yields each Kubernetes object that can be read whole. All else is counted in `summary`."""
    return (document for document in manifests_and_encrypted(tree, summary) if not skip_encrypted(document, summary))


def manifests_and_encrypted(tree: Tree, summary: SourceSummary) -> Iterator[Document]:
    reader = _Reader(tree, summary)
    summary.skipped.update(tree.left_out)
    for file in tree.files:
        try:
            yield from reader.read(file)
        except EncodingError as error:
            if tree.is_one_file or b"apiVersion" in error.content:
                raise
            summary.skipped["notManifests"] += 1


def is_encrypted(document: Document) -> bool:
    return "mac" in as_dict(document.data.get("sops"))


def skip_encrypted(document: Document, summary: SourceSummary) -> bool:
    """Returns whether SOPS has encrypted the manifest. If so, it is counted in `summary`."""
    if is_encrypted(document):
        summary.skipped["encrypted"] += 1
        summary.unrendered.append(_as_unrendered(document))
    return is_encrypted(document)


def _as_unrendered(document: Document) -> Unrendered:
    """SOPS usually leaves the apiVersion and the kind readable."""
    data = document.data
    what, remedy = "A manifest encrypted with SOPS", "Pipe in what `sops --decrypt` prints, as the source -."
    where = document.origin.locate(("apiVersion",))
    ref = ObjectRef.of(data)
    if _is_ciphertext(ref.kind):
        # Its keys are readable, and a Secret has no spec.
        return Unrendered(where, frozenset(), what, remedy, is_any_kind="spec" in data)
    namespace, name = (None if _is_ciphertext(text) else text for text in (ref.namespace, ref.name))
    plain = None if _is_ciphertext(ref.api_version) else ObjectRef(ref.api_version, ref.kind, namespace, name)
    return Unrendered(where, frozenset([ref.kind]), what, remedy, plain)


def embedded(document: Document) -> Iterator[Unrendered]:
    """Yields the custom objects that are written inside something else, such as a chart's values."""
    what, remedy = EMBEDDED, "Give the chart that renders it as a helm: source, with its values."
    for path, data in _objects_inside(document.data, ()):
        ref, where = ObjectRef.of(data), document.origin.locate((*path, "apiVersion"))
        yield Unrendered(
            where, frozenset([ref.kind]), what, remedy, ref, is_conditional=True, is_in_deployer=document.is_manifest
        )


def _objects_inside(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    # A reference to an object has an apiVersion and a kind too, but no spec.
    if path and is_manifest(value) and "spec" in value:
        if not is_built_in(value["apiVersion"]):
            yield path, value
    elif isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _objects_inside(member, (*path, key))


def _is_ciphertext(text: str | None) -> bool:
    return text is not None and text.startswith("ENC[")


class _Reader:
    def __init__(self, tree: Tree, summary: SourceSummary) -> None:
        self._summary, self._is_one_file, self._revision = summary, tree.is_one_file, tree.revision
        known = tree.surroundings + tree.files
        self._chart_templates = {file.place.parent / "templates": file for file in known if file.place.name == CHART}
        self._patch_files: dict[PurePosixPath, tuple[frozenset[str], str]] = {}
        for files, is_inside in ((tree.surroundings, False), (tree.files, True)):
            for file in (file for file in files if file.place.name in KUSTOMIZATIONS):
                remedy = f"Give the overlay as the source kustomize:{self._folder(file)}."
                for patch in kustomization_patches(file):
                    if patch.file:
                        self._patch_files[patch.file] = patch.kinds, remedy
                    elif is_inside:
                        self._inline_patch(patch, remedy)

    def read(self, file: File) -> Iterator[Document]:
        suffix = file.place.suffix.lower()
        chart = next(filter(None, map(self._chart_templates.get, file.place.parents)), None)
        if file.place in self._patch_files:
            targets, remedy = self._patch_files[file.place]
            self._summary.skipped["patches"] += 1
            self._note_kinds(file, file.read(), PATCH, remedy, targets)
        elif file.place.name.startswith(_IGNORED_PREFIXES) or not (suffix in _READ_SUFFIXES or self._is_one_file):
            self._summary.skipped["notManifests"] += 1
        elif suffix in _TEMPLATE_SUFFIXES and not chart:
            self._template(file, file.read(), "A template", _PIPE_REMEDY)
        else:
            text = file.read()
            if chart and "{{" in text:
                remedy = f"Give the chart as the source helm:{self._folder(chart)}, with its values."
                self._template(file, text, "A Helm template", remedy, self._may_be_left_out(file, chart, text))
            elif "#@" in text and _YTT_MARK(text):
                self._template(file, text, "A ytt template", _PIPE_REMEDY)
            elif not (self._is_one_file or "kind:" in text or "apiversion" in text.lower()):
                self._summary.skipped["notManifests"] += 1
            else:
                yield from self._documents(file, text)

    def _documents(self, file: File, text: str) -> Iterator[Document]:
        try:
            for document in parse(text, file.name):
                if self._is_whole_object(document):
                    yield document
        except LimitError:
            raise
        except InputError as error:
            if _has_bare_template_mark(text):
                self._template(file, text, "A template", _PIPE_REMEDY)
            elif self._is_one_file or _MANIFEST_KEY(text):
                raise error from None
            else:
                self._summary.skipped["notManifests"] += 1

    def _is_whole_object(self, document: Document) -> bool:
        data = as_dict(document.data)
        if not document.is_manifest or data["kind"] in DEPLOYERS:
            self._summary.unrendered += embedded(document)
        if document.is_manifest and "$patch" not in data:
            for patch in flux_patches(document):
                remedy = _FLUX_REMEDY if data["kind"] == "Kustomization" else _PIPE_REMEDY
                self._inline_patch(patch, remedy, is_in_deployer=True)
            return True
        self._summary.skipped["patches" if "$patch" in data else "notManifests"] += 1
        if part := misspelt_key(document):
            self._summary.unrendered.append(part)
        elif isinstance(data.get("kind"), str) and "metadata" in data:
            what, remedy = "A document with no apiVersion", "Add the apiVersion, or render what it is part of."
            if "$patch" in data:
                what, remedy = PATCH, "Give its overlay as the source kustomize:DIR."
            self._summary.unrendered.append(Unrendered(document.origin.start, frozenset([data["kind"]]), what, remedy))
        return False

    def _may_be_left_out(self, template: File, chart: File, text: str) -> bool:
        """Helm installs no partial and no test, and a parent chart can switch a subchart off."""
        folder = chart.place.parent
        is_subchart = folder.parent.name == "charts" and folder.parent.parent / "templates" in self._chart_templates
        return is_subchart or template.place.name.startswith("_") or bool(_IS_HELM_TEST(text))

    def _folder(self, file: File) -> str:
        if self._revision:
            return f"{file.place.parent} in a checkout of {self._revision}"
        return file.name.rpartition("/")[0] or "."

    def _inline_patch(self, patch: Patch, remedy: str, is_in_deployer: bool = False) -> None:
        self._summary.skipped["patches"] += 1
        part = Unrendered(patch.written_at, patch.kinds, PATCH, remedy, is_in_deployer=is_in_deployer)
        self._summary.unrendered.append(part)

    def _template(self, file: File, text: str, what: str, remedy: str, may_be_left_out: bool = False) -> None:
        self._summary.skipped["templates"] += 1
        # What an action prints whole is written somewhere else, and is found there.
        documents = [one for one in documents_of(text) if one.has_kind]
        # A ytt overlay is a patch, and a List holds objects of other kinds.
        if not documents or "@overlay/" in text or any(one.kind == "List" for one in documents):
            self._note_kinds(file, text, what, remedy)
            return
        for one in documents:
            where, kinds = Location(file.name, one.line), frozenset([one.kind] if one.kind else [])
            is_conditional = one.is_conditional or may_be_left_out
            part = Unrendered(where, kinds, what, remedy, one.ref, is_conditional, is_any_kind=one.is_any_kind)
            self._summary.unrendered.append(part)

    def _note_kinds(self, file: File, text: str, what: str, remedy: str, targets: frozenset[str] = frozenset()) -> None:
        line = text.count("\n", 0, max(text.find("kind:"), 0)) + 1
        self._summary.unrendered.append(
            Unrendered(
                Location(file.name, line), targets or kinds_named(text), what, remedy, is_patch_file=what == PATCH
            )
        )


def _has_bare_template_mark(text: str) -> bool:
    """Marks inside quotes and block scalars are an object's own text, as in an alert rule, and break no parser."""
    block_indent = None
    for line in text.splitlines():
        indent = len(line) - len(line.lstrip())
        if block_indent is not None and (indent > block_indent or not line.strip()):
            continue
        block_indent = indent if line.rstrip().endswith(("|", "|-", "|+", ">", ">-", ">+")) else None
        mark = _TEMPLATE_MARK(line)
        if mark and not re.search("[\"'#]", line[: mark.start()]):
            return True
    return False


def kustomization_patches(file: File) -> Iterator[Patch]:
    # A kustomization that does not parse is refused, or skipped as a template, when its own turn comes.
    with contextlib.suppress(InputError):
        for document in parse(file.read(), file.name):
            yield from _patches(document, (), file.place.parent)


def flux_patches(document: Document) -> Iterator[Patch]:
    if document.data["apiVersion"].startswith("kustomize.toolkit.fluxcd.io/"):
        yield from _patches(document, ("spec",), None)
    elif document.data["apiVersion"].startswith("helm.toolkit.fluxcd.io/"):
        yield from _patches(document, ("spec", "postRenderers", ANY, "kustomize"), None)


def _patches(document: Document, parent: FieldPath, folder: PurePosixPath | None) -> Iterator[Patch]:
    for key in PATCH_LISTS:
        for path, entry in find(document.data, (*parent, key, ANY)):
            file, inline = _file_and_text(entry)
            # A target's kind is a regular expression; in practice, a name or a few joined by |.
            kinds = frozenset(re.findall(r"[A-Z]\w*", str(as_dict(as_dict(entry).get("target")).get("kind", ""))))
            place = PurePosixPath(posixpath.normpath(folder / file)) if file and folder is not None else None
            yield Patch(document.origin.locate(path), kinds or kinds_named(inline), place)


def _file_and_text(entry: Any) -> tuple[str, str]:
    """A patch has either the name of a file or an inline text."""
    if isinstance(entry, str):
        return ("", entry) if "\n" in entry else (entry, "")
    fields = as_dict(entry)
    return str(fields.get("path") or ""), str(fields.get("patch") or f"kind: {fields.get('kind', '')}")


def kinds_named(text: str) -> frozenset[str]:
    """Returns the kinds of the objects in a text that may not parse. Deeper `kind` keys are only references."""
    by_indent: dict[int, set[str]] = {}
    for line in text.splitlines():
        if match := _KIND.search(line):
            by_indent.setdefault(match.start(), set()).add(match[1])
    if not by_indent:
        return frozenset()
    if 0 in by_indent and "List" not in by_indent[0]:
        return frozenset(by_indent[0])
    return frozenset(_KIND.findall(text))
