"""Seatrial from Python. The names in `__all__` are a public contract; the rest of the package is not."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, cast

from seatrial.check.diff import diff as _diff
from seatrial.model import findings as model
from seatrial.model import source as spec
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.errors import SeatrialError, first_of
from seatrial.model.paths import format_path
from seatrial.model.settings import Settings
from seatrial.model.user_files import load
from seatrial.output import RenderOptions, render
from seatrial.sources.release import load_upgrade

__all__ = ["Chart", "Finding", "Report", "SeatrialError", "Source", "check", "diff"]

_File = str | os.PathLike[str]


@dataclass(frozen=True)
class Chart:
    """A Helm chart with its values. `chart` is what follows `helm:` on the command line."""

    chart: _File
    values: Sequence[_File] = ()
    set: Sequence[str] = ()


# Text is read as on the command line. A path is always a file or a folder.
Source = str | os.PathLike[str] | Chart


@dataclass(frozen=True)
class Finding:
    """What does not apply is None."""

    id: str
    rule: str
    severity: Literal["error", "warning", "info"]
    message: str
    fix: str
    crd: str | None
    version: str | None
    path: str | None
    kind: str | None
    namespace: str | None
    name: str | None
    file: str | None
    line: int | None
    # It says that something could not be checked.
    unverified: bool = False


@dataclass(frozen=True)
class Report:
    verdict: Literal["breaking", "review", "compatible"]
    findings: tuple[Finding, ...]
    _whole: model.Report = field(repr=False)

    @property
    def releases(self) -> list[dict[str, Any]]:
        """What the installer did to each release, as the JSON has it. It is empty where none was run."""
        return list(self._whole.extra.get("releases", []))

    def fails(self, fail_on: Literal["error", "unverified", "warning", "info", "never"] = "error") -> bool:
        """Whether the command would exit 1 with this `--fail-on`."""
        return self._whole.fails(model.Gate(fail_on))

    def to_json(self) -> dict[str, Any]:
        """What `-o json` prints."""
        return self._whole.to_json()

    def render(self, output: Literal["text", "json", "markdown", "sarif", "junit", "github", "gitlab"] = "text") -> str:
        return render(output, self._whole, RenderOptions())

    def __str__(self) -> str:
        return self.render()


def diff(
    old: Source,
    new: Source,
    *,
    groups: Sequence[str] = (),
    kube_version: str | None = None,
    kubeconfig: _File | None = None,
    settings: _File | None = None,
) -> Report:
    """What changed in the CRDs, and what that could break. Raises SeatrialError if it cannot tell."""
    loaded = _settings(settings)
    reading = _options(groups, kube_version, kubeconfig, loaded)
    return _report(_diff(*asyncio.run(load_upgrade(_source(old), _source(new), reading))), loaded)


def check(
    old: Source,
    new: Source,
    resources: Source | Sequence[Source] = (),
    *,
    conversion: _File | None = None,
    release: str | None = None,
    run_operator: bool = False,
    secrets: Sequence[str] = (),
    api_versions: Sequence[str] = (),
    groups: Sequence[str] = (),
    kube_version: str | None = None,
    kubeconfig: _File | None = None,
    settings: _File | None = None,
) -> Report:
    """What the upgrade does to the objects in `resources`, asked of a sandbox. Raises SeatrialError if it cannot."""
    from seatrial.check.check import check_sources
    from seatrial.conversion.rules import load_rules
    from seatrial.rehearsal.engine import RehearsalOptions
    from seatrial.rehearsal.operators.options import OperatorOptions
    from seatrial.sources.upgrade import is_chart_path

    loaded = _settings(settings)
    before, after = (
        _source(Chart(one) if not isinstance(one, Chart) and is_chart_path(os.fspath(one)) else one)
        for one in (old, new)
    )
    reading = replace(
        _options(groups, kube_version, kubeconfig, loaded),
        release=spec.parse_release(release) if release else None,
        api_versions=(api_versions,) if isinstance(api_versions, str) else tuple(api_versions),
    )
    named = [resources] if isinstance(resources, str | os.PathLike | Chart) else resources
    objects = [_source(one) for one in named]
    if secrets and not run_operator:
        raise SeatrialError("secrets needs run_operator=True")
    operators = OperatorOptions((secrets,) if isinstance(secrets, str) else secrets, reading)
    rules = load_rules(Path(conversion)) if conversion else None
    options = RehearsalOptions(conversion=rules, operators=operators if run_operator else None)

    try:
        return _report(asyncio.run(check_sources(before, after, objects, reading, options)), loaded)
    except* SeatrialError as group:
        error = first_of(group)
    raise error


def _source(source: Source) -> spec.ManifestSource:
    if isinstance(source, Chart):
        values = spec.ChartValues(tuple(os.fspath(file) for file in source.values), tuple(source.set))
        return spec.parse_source(f"helm:{os.fspath(source.chart)}", values)
    if isinstance(source, str):
        return spec.parse_source(source)
    return spec.ManifestSource(spec.SourceForm.PATH, os.fspath(source), os.fspath(source))


def _options(
    groups: Sequence[str], kube_version: str | None, kubeconfig: _File | None, settings: Settings | None
) -> spec.SourceOptions:
    cluster = ClusterOptions(kubeconfig=os.fspath(kubeconfig) if kubeconfig else None)
    options = spec.SourceOptions(cluster, (groups,) if isinstance(groups, str) else tuple(groups), kube_version)
    return settings.reading(options) if settings else options


def _settings(file: _File | None) -> Settings | None:
    return load(Path(file), Settings)[0] if file else None


def _report(report: model.Report, settings: Settings | None) -> Report:
    if settings:
        report = settings.apply(report, datetime.now(UTC).date())
    return Report(cast(Any, report.verdict), tuple(map(_finding, report.findings)), report)


def _finding(finding: model.Finding) -> Finding:
    subject, location = finding.object, finding.location
    return Finding(
        id=finding.id,
        rule=finding.rule,
        severity=cast(Any, finding.severity.value),
        message=finding.message,
        fix=finding.fix,
        crd=finding.crd,
        version=finding.version,
        path=format_path(finding.path) or None,
        kind=subject.kind if subject else None,
        namespace=subject.namespace if subject else None,
        name=subject.name if subject else None,
        file=location.file if location else None,
        line=location.line if location else None,
        unverified=finding.unverified,
    )
