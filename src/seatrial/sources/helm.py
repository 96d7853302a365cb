"""Renders charts with the user's own helm, which contacts no cluster for that."""

import hashlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from seatrial.model.crd import KIND, CrdDelivery
from seatrial.model.document import Document, Json, ObjectRef, as_dict, metadata_of
from seatrial.model.errors import SeatrialError
from seatrial.model.reading import decode, parse, read_file
from seatrial.model.release import SourceSummary
from seatrial.model.source import ManifestSource, SourceOptions
from seatrial.sources.chart_download import DIGEST, download_chart
from seatrial.sources.helm_cli import HelmCommand, HelmError
from seatrial.sources.templates import origin_in_file

_HEADER = re.compile(r"^---\r?\n# Source: [^/\n]*/(.*)\n", re.MULTILINE)


def render_chart(
    source: ManifestSource, options: SourceOptions, summary: SourceSummary | None = None
) -> Iterator[tuple[Document, CrdDelivery]]:
    flags = ["--skip-tests", *(f"--api-versions={version}" for version in options.api_versions)]
    if options.kube_version:
        flags.append(f"--kube-version={options.kube_version}")
    if options.release:
        namespace, release = options.release
        flags += [f"--namespace={namespace}", f"--name-template={release}"]
    with tempfile.TemporaryDirectory(prefix="seatrial-chart-") as scratch:
        chart = fetch_chart(source, Path(scratch))
        # Files in crds/ often carry `# Source:` comments of their own, so only a second run tells the two apart.
        templated, everything = (
            decode(_helm(source, HelmCommand("template", [*flags, *more], (), chart, source.values)), source.name)
            for more in ([], ["--include-crds"])
        )
        if summary:
            metadata = chart_metadata(source, chart)
            summary.chart = str(metadata["name"]), str(metadata["version"])
    managed = set()
    for document in rendered_documents(templated, source, chart):
        managed.add(ObjectRef.of(document.data))
        is_hook = "helm.sh/hook" in as_dict(metadata_of(document.data).get("annotations"))
        yield document, CrdDelivery.UNKNOWN if is_hook else CrdDelivery.TEMPLATE
    for document in rendered_documents(everything, source, chart, only_crds_folder=True):
        if document.data["kind"] == KIND and ObjectRef.of(document.data) not in managed:
            yield document, CrdDelivery.CRDS_FOLDER


def rendered_documents(
    output: str, source: ManifestSource, chart: Path, only_crds_folder: bool = False
) -> Iterator[Document]:
    _, *parts = _HEADER.split(output)
    file = ""
    # Only the author of a published chart can add the --- that it lacks.
    is_published = not Path(source.target).is_dir()
    for named, text in zip(parts[::2], parts[1::2], strict=True):
        if not only_crds_folder or "crds/" in named:
            file = named
        for document in parse(text, f"{source}/{file or named}", allow_joined=is_published):
            if not document.is_manifest:
                continue
            origin = replace(document.origin, rendered_by=source.name)
            # A template can print a header of its own, which names any file.
            if {"", ".."}.isdisjoint(file.split("/")) and (chart / file).is_file():
                origin = origin_in_file(read_file(chart / file), str(chart / file), document.data, source.name)
            yield Document(document.data, origin)


def chart_metadata(source: ManifestSource, chart: Path) -> Json:
    """Returns the Chart.yaml of a chart's folder or archive."""
    output = _helm(source, HelmCommand("show chart", chart=chart))
    return as_dict(next(parse(output.decode(), source.name)).data)


def fetch_chart(source: ManifestSource, scratch: Path) -> Path:
    """Returns the chart's folder or archive. A published chart is downloaded into `scratch`."""
    digest = source.version if source.version.startswith(DIGEST) else ""
    if source.target.startswith("oci://"):
        return download_chart(source, scratch)
    chart = Path(source.target)
    if "://" not in source.target and chart.exists():
        if source.version and not (digest and chart.is_file()):
            _require_version(source, chart)
    elif source.target.startswith((".", "/")) or "/" not in source.target:
        raise SeatrialError(f"{source}: no such chart on disk; a published one is repo/name, https://... or oci://...")
    else:
        chart = download_chart(source, scratch)
        if source.target.endswith(".tgz") and source.version and not digest:
            _require_version(source, chart)
    if digest and DIGEST + hashlib.sha256(chart.read_bytes()).hexdigest() != digest:
        raise SeatrialError(f"{source}: the chart's archive does not have this digest")
    return chart


def _require_version(source: ManifestSource, chart: Path) -> None:
    """Helm ignores --version for a folder or an archive, and would render one that the user did not ask for."""
    version = chart_metadata(source, chart)["version"]
    if str(version).removeprefix("v") != source.version.removeprefix("v"):
        raise SeatrialError(f"{source}: the chart is version {version}")


def _helm(source: ManifestSource, command: HelmCommand) -> bytes:
    try:
        return command.run()
    except HelmError as error:
        raise SeatrialError(f"could not render {source}: helm said: {error.cause}") from None
    except SeatrialError as error:
        raise SeatrialError(f"could not render {source}: {error}") from None
