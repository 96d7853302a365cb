"""Reports each value that the user sets, and that loses its effect with the upgrade. Only keys are ever printed."""

import base64
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import orjson

from seatrial.model.document import Json, Location, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.paths import ABSENT, at, format_path, has
from seatrial.model.reading import parse, read_file
from seatrial.model.release import ChartInstall, ManifestInstall
from seatrial.model.rules.releases import UNVERIFIED, VALUE_IGNORED
from seatrial.model.text import join_names
from seatrial.programs.scratch import private_folder
from seatrial.rehearsal.observer import Observer, ReleaseContents, ReleaseRun, RunContext
from seatrial.rehearsal.reviews.contents import mappings, shipped
from seatrial.rehearsal.reviews.value_keys import ChartKeys, ValuePath, successors
from seatrial.rehearsal.reviews.value_search import ChartSide, find_ignored_values
from seatrial.sources.chart_files import chart_files
from seatrial.sources.helm_cli import HelmCommand, HelmLimitError

VALUES = "values"
_MOST_SUGGESTIONS = 4


class ValueReview(Observer):
    async def upgraded(self, run: RunContext, release: ReleaseRun) -> Iterable[Finding]:
        install = _chart_of(release.new)
        if not (install and _values_of(release.old) and _values_of(release.new)):
            return ()
        run.progress.stage(f"Looking for values that {release} no longer reads")
        run.ledger.open(VALUES, str(release), _unverified(release, install, "your values"))
        with contextlib.ExitStack() as stack:
            if installed := _chart_of(release.old):
                old = _side(run, release, release.old, Path(installed.chart.target))
            else:
                old = _live_side(run, release, stack.enter_context(private_folder()))
            new = _side(run, release, release.new, Path(install.chart.target))
            try:
                result = await find_ignored_values(old, new)
            except HelmLimitError:
                return ()
        if result.untried:
            keys = join_names(map(format_path, result.untried), 3)
            run.not_checked.append(f"whether {release} still reads {keys} (its new chart names them)")
        if result.undecided:
            keys = join_names(map(format_path, result.undecided), 10)
            run.ledger.open(VALUES, str(release), _unverified(release, install, keys))
        else:
            run.ledger.close(VALUES, str(release))
        return list(ignored_findings(str(release), install, old, new, result.ignored))


def _chart_of(contents: ReleaseContents) -> ChartInstall | None:
    return contents.install.rendered_from if isinstance(contents.install, ManifestInstall) else contents.install


def _values_of(contents: ReleaseContents) -> Json:
    if isinstance(contents.install, ManifestInstall) and contents.install.rendered_from:
        return as_dict(orjson.loads(contents.install.rendered_from.chart.values.installed))
    return as_dict(as_dict(contents.record).get("config"))


def _side(run: RunContext, release: ReleaseRun, contents: ReleaseContents, chart: Path) -> ChartSide:
    # A schema can demand a value that no template reads.
    flags = ["--skip-tests", "--skip-schema-validation", f"--namespace={release.namespace}"]
    flags += [f"--api-versions={version}" for version in run.api_versions]
    if run.kube_version:
        flags.append(f"--kube-version={run.kube_version}")
    manifests = [document.data for document in shipped(contents)]
    install = _chart_of(contents)
    command = HelmCommand("template", flags, [install.name if install else release.name], chart)
    return ChartSide(ChartKeys(chart_files(chart)), _values_of(contents), manifests, command)


def _live_side(run: RunContext, release: ReleaseRun, folder: Path) -> ChartSide:
    """Helm's record holds the chart of a live release, but for its subcharts."""
    chart = as_dict(as_dict(release.old.record).get("chart"))
    files = {
        PurePosixPath(str(file.get("name"))): base64.b64decode(file.get("data") or "")
        for file in (*mappings(chart.get("templates")), *mappings(chart.get("files")))
    }
    metadata = dict(as_dict(chart.get("metadata")))
    subcharts = {str(one.get("alias") or one.get("name")) for one in mappings(metadata.pop("dependencies", None))}
    files[PurePosixPath("Chart.yaml")] = orjson.dumps(metadata)
    files[PurePosixPath("values.yaml")] = orjson.dumps(as_dict(chart.get("values")))
    for name, content in files.items():
        is_inside = not name.is_absolute() and ".." not in name.parts
        if is_inside and not name.name.startswith(("requirements.", ".helmignore")):
            with contextlib.suppress(OSError, ValueError):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
    return replace(_side(run, release, release.old, folder), missing_subcharts=subcharts)


def _unverified(release: ReleaseRun, install: ChartInstall, keys: str) -> Finding:
    return UNVERIFIED.finding(
        f"The new chart of {release} may no longer read {keys}, and that could not be tried.",
        fix="Look for them in the new chart's values.yaml, and remove those that it lacks.",
        location=install.location,
        variant=f"{VALUES} {release}",
    )


def ignored_findings(
    release: str, install: ChartInstall, old: ChartSide, new: ChartSide, paths: Iterable[ValuePath]
) -> Iterator[Finding]:
    new_keys = new.keys.new_keys(old.keys)
    for path in paths:
        moved, found = successors(path, new.keys, new_keys)
        # Values that suit both charts set the old key and the new one.
        if any(at(new.values, (*key, *path[len(moved) :])) is not ABSENT for key in found):
            continue
        fix = ""
        if len(found) == 1:
            fix = f"Move {format_path(moved)} to {format_path(found[0])}."
        elif 1 < len(found) <= _MOST_SUGGESTIONS:
            fix = f"Move {format_path(moved)} to those that you mean of {join_names(map(format_path, found))}."
        elif new.keys.listed_depth(path) >= max(old.keys.listed_depth(path), 1) and new.keys.mentions(path) >= (
            old.keys.mentions(path)
        ):
            fix = "The chart still has this key. Look for a value that now switches that part on, or remove it."
        yield VALUE_IGNORED.finding(
            f"This value had an effect on {release}, and has none in the new chart.",
            fix=fix,
            path=path,
            location=install.location or _location(install, path),
            variant=release,
        )


def _location(install: ChartInstall, path: ValuePath) -> Location | None:
    """Of several files that set a value, the last counts."""
    for file in reversed(install.chart.values.files):
        with contextlib.suppress(SeatrialError):
            for document in parse(read_file(Path(file)), file):
                if has(document.data, path):
                    return document.origin.locate(path)
    return None
