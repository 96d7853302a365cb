"""Builds an overlay with the user's own kustomize, or with the one inside kubectl."""

import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import orjson

from seatrial.model.document import Document, Location, Origin, as_dict, metadata_of
from seatrial.model.errors import SeatrialError
from seatrial.model.reading import decode, parse, read_file
from seatrial.model.source import ManifestSource
from seatrial.programs.run import run
from seatrial.sources.files import KUSTOMIZATIONS
from seatrial.sources.templates import origin_in_file

_ORIGIN = "config.kubernetes.io/origin"


def build_overlay(source: ManifestSource, inside: Path | None = None) -> Iterator[Document]:
    """An object can carry an origin of its own making. If `inside` is given, none is believed that leads out of it."""
    kustomization = next((path for name in KUSTOMIZATIONS if (path := Path(source.target, name)).is_file()), None)
    if kustomization is None:
        raise SeatrialError(f"{source}: {source.target} is not a folder with a kustomization.yaml")
    with tempfile.TemporaryDirectory(prefix="seatrial-overlay-") as scratch:
        # An overlay of ours around the user's asks for origins, and leaves their files as they are.
        wrapper = Path(scratch).resolve()
        resources = [os.path.relpath(kustomization.parent.resolve(), wrapper)]
        settings = {"resources": resources, "buildMetadata": ["originAnnotations"]}
        (wrapper / "kustomization.yaml").write_bytes(orjson.dumps(settings))
        output = run(*kustomize_command(), str(wrapper), doing=f"build {source}")
    read = functools.lru_cache(maxsize=1)(read_file)
    for document in parse(decode(output, source.name), source.name):
        file = _take_origin(document, wrapper)
        if file is None or (inside and not file.is_relative_to(inside)):
            yield Document(document.data, Origin(Location(str(kustomization), 1), rendered_by=source.name))
        else:
            name = str(file) if kustomization.is_absolute() else os.path.relpath(file)
            yield Document(document.data, origin_in_file(read(file), name, document.data, source.name))


def kustomize_command() -> tuple[str, str]:
    has_only_kubectl = shutil.which("kubectl") and not shutil.which("kustomize")
    return ("kubectl", "kustomize") if has_only_kubectl else ("kustomize", "build")


def _take_origin(document: Document, wrapper: Path) -> Path | None:
    """Returns the local file that an object came from. A generated or remote object has none."""
    annotations = as_dict(metadata_of(document.data).get("annotations"))
    for origin in parse(str(annotations.pop(_ORIGIN, "")), "an origin annotation"):
        described = as_dict(origin.data)
        file = Path(os.path.normpath(wrapper / str(described.get("path"))))
        if "repo" not in described and file.is_file():
            return file
    return None
