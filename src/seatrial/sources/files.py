"""Reads any source that is not a cluster."""

import sys
from collections.abc import Iterator
from pathlib import PurePosixPath

from seatrial.model.crd import Delivery
from seatrial.model.document import Document
from seatrial.model.reading import read_stream
from seatrial.model.release import Scan
from seatrial.sources.helm import render_chart
from seatrial.sources.kustomize import build_overlay
from seatrial.sources.repository import manifests
from seatrial.sources.spec import Form, Source, SourceOptions
from seatrial.sources.tree import File, Tree, disk_tree, git_tree
from seatrial.sources.web import download


def read_manifests(source: Source, options: SourceOptions, scan: Scan) -> Iterator[tuple[Document, Delivery]]:
    if source.form is Form.HELM:
        return render_chart(source, options)
    documents = build_overlay(source) if source.form is Form.KUSTOMIZE else manifests(_tree(source), scan)
    return ((document, Delivery.UNKNOWN) for document in documents)


def _tree(source: Source) -> Tree:
    if source.form is Form.PATH:
        return disk_tree(source.target)
    if source.form is Form.GIT:
        return git_tree(source)
    text = download(source.target) if source.form is Form.URL else read_stream(sys.stdin.buffer, source.name)
    return Tree([File(source.name, PurePosixPath("-"), lambda: text)], [], is_one_file=True)
