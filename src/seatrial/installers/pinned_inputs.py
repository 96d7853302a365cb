"""What a plan cannot embed, because it holds Secrets or may: a chart, its values, and manifests."""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import orjson

from seatrial.kube.helm_releases import hook_events
from seatrial.kube.objects import ref_of
from seatrial.model.crd import KIND
from seatrial.model.document import Document, Json, as_dict, canonical, digest_of
from seatrial.model.errors import InputError
from seatrial.model.reading import parse, read_file
from seatrial.model.source import ChartValues, ManifestSource, SourceForm
from seatrial.sources.helm import fetch_chart


@dataclass(frozen=True)
class PinnedInputs:
    # The chart and its values are private copies, so that what is used is what was pinned.
    chart: ManifestSource | None = None
    # Seatrial applies these itself.
    manifests: list[Json] = field(default_factory=list, repr=False)
    pins: dict[str, str] = field(default_factory=dict)
    # These are the charts of the hop's further releases, by NAMESPACE/NAME.
    further: dict[str, "PinnedInputs"] = field(default_factory=dict)


def copy_chart(source: ManifestSource, scratch: Path, base: Path) -> PinnedInputs:
    """Pins are named from `base`, the Upgrade file's folder."""
    (scratch / "pulled").mkdir(parents=True)
    found = fetch_chart(source, scratch / "pulled")
    if found.is_dir():
        chart = Path(shutil.copytree(found, scratch / "chart", ignore=shutil.ignore_patterns(".git")))
        files = {str(file.relative_to(chart)): file for file in sorted(chart.rglob("*")) if file.is_file()}
        content = orjson.dumps({name: digest_of(file.read_bytes()) for name, file in files.items()})
    else:
        chart = Path(shutil.copyfile(found, scratch / "chart.tgz"))
        content = chart.read_bytes()
    pins, copies = {"the chart": digest_of(content)}, []
    for index, file in enumerate(source.values.files):
        try:
            copies.append(str(shutil.copyfile(file, scratch / f"values-{index}.yaml")))
        except OSError as error:
            raise InputError(file, None, f"cannot be read: {error.strerror}") from None
        pins[os.path.relpath(file, base)] = digest_of(Path(copies[-1]).read_bytes())
    values = ChartValues(tuple(copies), source.values.assignments)
    return PinnedInputs(replace(source, target=str(chart), version="", values=values), pins=pins)


def with_installed_values(chart: ManifestSource, record: Json) -> ManifestSource:
    """`record` is Helm's, of the installed release."""
    return replace(chart, values=replace(chart.values, installed=orjson.dumps(as_dict(record.get("config")))))


def of_operator(documents: Iterable[Document]) -> list[Document]:
    """Leaves out the CRDs, which the plan embeds, and a chart's hooks."""
    return [one for one in documents if one.data["kind"] != KIND and not hook_events(one.data)]


def pins_of(source: ManifestSource, documents: Sequence[Document], base: Path) -> dict[str, str]:
    if source.form is SourceForm.PATH:
        files = {str(document.origin.start.file) for document in documents}
        return {os.path.relpath(file, base): digest_of(Path(file).read_bytes()) for file in sorted(files)}
    return {str(ref_of(one.data)): digest_of(canonical(one.data)) for one in documents}


def values_of(inputs: PinnedInputs) -> list[Json]:
    """Returns one mapping for each values file, and one for each assignment."""
    if inputs.chart is None:
        return []
    values = inputs.chart.values
    found = [as_dict(document.data) for file in values.files for document in parse(read_file(Path(file)), file)]
    for assignment in (one for text in values.assignments for one in text.split(",")):
        path, _, value = assignment.partition("=")
        nested: Any = value
        for key in reversed(path.partition("[")[0].split(".")):
            nested = {key: nested}
        found.append(nested)
    return found
