"""Tells the manifests of a repository from its templates, patches and other files."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from seatrial.model.document import Document, Location, mapping
from seatrial.model.errors import EncodingError, InputError, LimitError
from seatrial.model.reading import parse
from seatrial.model.release import Scan, Unrendered
from seatrial.sources.patches import Patch, flux_patches, kinds_named, kustomization_patches
from seatrial.sources.tree import CHART, KUSTOMIZATIONS, File, Tree

_DATA_SUFFIXES = frozenset({".yaml", ".yml", ".json"})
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
_READ_SUFFIXES = _DATA_SUFFIXES | _TEMPLATE_SUFFIXES
_TEMPLATE_MARK = re.compile(r"\{\{|\{%").search
# ytt's code is in comments, so its templates parse, with values missing.
_YTT_MARK = re.compile(r"^#@ ?(load\(|overlay/)|^ *[\w-]+: +#@ ", re.MULTILINE).search
_MANIFEST_KEY = re.compile(r"""(^|[{,])[ \t-]*["']?apiVersion["']?[ \t]*:|^kind:""", re.MULTILINE).search
# What macOS and Emacs leave beside a file.
_DEBRIS = ("._", ".#")
_PIPE_IT = "Render it with the tool that deploys it, and pipe the result in as the source -."


def manifests(tree: Tree, scan: Scan) -> Iterator[Document]:
    """Yields each Kubernetes object. All else is counted in `scan`."""
    reader = _Reader(tree, scan)
    scan.passed_over.update(tree.left_out)
    for file in tree.files:
        try:
            yield from reader.read(file)
        except EncodingError as error:
            if tree.is_one_file or b"apiVersion" in error.content:
                raise
            scan.passed_over["notManifests"] += 1


class _Reader:
    def __init__(self, tree: Tree, scan: Scan) -> None:
        self._scan, self._is_one_file, self._revision = scan, tree.is_one_file, tree.revision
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
            self._pass_over("patches", file, file.read(), "A kustomize patch", remedy, targets)
        elif file.place.name.startswith(_DEBRIS) or not (suffix in _READ_SUFFIXES or self._is_one_file):
            self._scan.passed_over["notManifests"] += 1
        elif suffix in _TEMPLATE_SUFFIXES and not chart:
            self._pass_over("templates", file, file.read(), "A template", _PIPE_IT)
        else:
            text = file.read()
            if chart and "{{" in text:
                remedy = f"Give the chart as the source helm:{self._folder(chart)}, with its values."
                self._pass_over("templates", file, text, "A Helm template", remedy)
            elif "#@" in text and _YTT_MARK(text):
                self._pass_over("templates", file, text, "A ytt template", _PIPE_IT)
            elif not (self._is_one_file or "apiVersion" in text or "kind:" in text):
                self._scan.passed_over["notManifests"] += 1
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
                self._pass_over("templates", file, text, "A template", _PIPE_IT)
            elif self._is_one_file or _MANIFEST_KEY(text):
                raise error from None
            else:
                self._scan.passed_over["notManifests"] += 1

    def _is_whole_object(self, document: Document) -> bool:
        data = mapping(document.data)
        if document.is_manifest and "mac" in mapping(data.get("sops")):
            what, remedy = "A manifest encrypted with SOPS", "Pipe in what `sops --decrypt` prints, as the source -."
            self._scan.passed_over["encrypted"] += 1
            self._scan.unrendered.append(Unrendered(document.origin.start, frozenset([data["kind"]]), what, remedy))
            return False
        if document.is_manifest and "$patch" not in data:
            for patch in flux_patches(document):
                self._inline_patch(
                    patch, "Render it with `flux build kustomization`, and pipe that in as the source -."
                )
            return True
        self._scan.passed_over["patches" if "$patch" in data else "notManifests"] += 1
        if isinstance(data.get("kind"), str) and "metadata" in data:
            what, remedy = "A document with no apiVersion", "Add the apiVersion, or render what it is part of."
            if "$patch" in data:
                what, remedy = "A kustomize patch", "Give its overlay as the source kustomize:DIR."
            self._scan.unrendered.append(Unrendered(document.origin.start, frozenset([data["kind"]]), what, remedy))
        return False

    def _folder(self, file: File) -> str:
        if self._revision:
            return f"{file.place.parent} in a checkout of {self._revision}"
        return file.name.rpartition("/")[0] or "."

    def _inline_patch(self, patch: Patch, remedy: str) -> None:
        self._scan.passed_over["patches"] += 1
        self._scan.unrendered.append(Unrendered(patch.written_at, patch.kinds, "A kustomize patch", remedy))

    def _pass_over(
        self, count: str, file: File, text: str, what: str, remedy: str, targets: frozenset[str] = frozenset()
    ) -> None:
        self._scan.passed_over[count] += 1
        line = text.count("\n", 0, max(text.find("kind:"), 0)) + 1
        self._scan.unrendered.append(Unrendered(Location(file.name, line), targets or kinds_named(text), what, remedy))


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
