"""Writes an inventory as a table, JSON, Markdown or CSV, piece by piece, so that the whole text is never in memory."""

import csv
import io
import json
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from seatrial.inventory.clusters import Cluster
from seatrial.inventory.operators import Operator
from seatrial.model.document import Json
from seatrial.model.findings import Finding, Gate, Report, Severity
from seatrial.model.text import join_names, pluralize
from seatrial.output.entries import closing_lines, severity_counts
from seatrial.output.escaping import in_log, markdown, markdown_code, terminal

_RISKS_SHOWN, _COMMANDS_SHOWN, _WIDTH = 12, 3, 120
_OPERATOR_HEADERS = ("CLUSTER", "OPERATOR", "VERSION", "CHART", "INSTALLER", "CRDS", "OBJECTS", "RISKS")
_CRD_HEADERS = ("CLUSTER", "OPERATOR", "CRD", "OBJECTS", "SERVED", "STORED", "SCHEMA")
_CSV_COLUMNS = (
    *("type", "cluster", "operator", "version", "chart", "installer", "owner", "crd", "objects"),
    *("storageVersion", "storedVersions", "schemaDigest", "severity", "rule", "message", "fix", "command"),
)
# A spreadsheet runs a formula, and turns 1.10, 1e5 and 3-4 into numbers and dates.
_IS_NOT_TEXT = re.compile(
    r"\s*(?:[=+\-@\uff1d\uff0b\uff0d\uff20']|(?:\d*\.?\d+(?:e[+-]?\d+)?|\d+(?:[-/:]\d+)+|true|false)\s*$)", re.I
).match


def render(output: str, report: Report, clusters: Sequence[Cluster], verbose: bool) -> Iterator[str]:
    match output:
        case "json":
            data = report.to_json() | {"clusters": [one.name for one in clusters], "inventory": list(clusters)}
            yield from map(in_log, json.JSONEncoder(indent=2, default=_as_json).iterencode(data))
            yield "\n"
        case "csv":
            yield from map(in_log, _csv(report, clusters))
        case "markdown":
            yield from (in_log(line) + "\n" for line in _markdown(report, clusters))
        case _:
            yield from (in_log(terminal(line)) + "\n" for line in _text(report, clusters, verbose))


def _as_json(cluster: Cluster) -> Json:
    operators = [_operator_json(row) | {"crds": list(_crds_json(cluster, row))} for row in cluster.operators]
    head = {"cluster": cluster.name, "kubernetes": cluster.kubernetes or None, "listed": cluster.is_listed}
    return head | {"operators": operators}


def _operator_json(row: Operator) -> Json:
    fields = {"name": row.name, "version": row.version, "chart": row.chart, "installer": row.installer}
    return {key: value or None for key, value in (fields | {"owner": row.owner}).items()}


def _crds_json(cluster: Cluster, row: Operator) -> Iterator[Json]:
    for crd in row.crds:
        yield {
            "name": crd.name,
            "objects": cluster.objects[crd.name],
            "servedVersions": crd.served,
            "storageVersion": crd.storage,
            "storedVersions": crd.stored,
            "deprecatedVersions": crd.deprecated,
            "schemaDigest": crd.digest,
        }


def _csv(report: Report, clusters: Sequence[Cluster]) -> Iterator[str]:
    yield ",".join(_CSV_COLUMNS) + "\n"
    for finding in report.findings:
        fields = finding.to_json() | {"type": "unverified" if finding.unverified else "risk"}
        crds = " ".join(finding.extra.get("crds", ()))
        yield from (_csv_line(fields | {"cluster": name, "crd": crds}) for name in finding.clusters)
    for cluster in clusters:
        for row in cluster.operators:
            head = _operator_json(row) | {"type": "crd", "cluster": cluster.name, "operator": row.name}
            for crd in _crds_json(cluster, row):
                yield _csv_line(head | crd | {"crd": crd["name"], "storedVersions": " ".join(crd["storedVersions"])})


def _csv_line(fields: Json) -> str:
    line = io.StringIO()
    cells = (fields.get(column) for column in _CSV_COLUMNS)
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in cells])
    return line.getvalue()


def _as_text(cell: str) -> str:
    text = terminal(cell)
    return f"'{text}" if _IS_NOT_TEXT(text) else text


def _text(report: Report, clusters: Sequence[Cluster], verbose: bool) -> Iterator[str]:
    yield from (report.title, f"{_outcome(report).upper()}: {severity_counts(report)}")
    entries = _entries(report.findings)
    risks = [same for same in entries if not same[0].unverified]
    shown = risks if verbose else risks[:_RISKS_SHOWN]
    for same in [*shown, *(same for same in entries if same[0].unverified)]:
        first = same[0]
        yield from ("", _heading(same))
        yield from _wrap(f"{_level(first)} {first.rule}: {first.message}")
        yield from _wrap(first.fix)
        # The commands are not wrapped, so that they can be pasted.
        yield from (f"    {one.extra['command']}" for one in (same if verbose else same[:_COMMANDS_SHOWN]))
        if not verbose and len(same) > _COMMANDS_SHOWN:
            yield f"  --verbose shows the commands for {len(same) - _COMMANDS_SHOWN} more."
    if len(shown) < len(risks):
        yield from ("", f"--verbose shows {pluralize(len(risks) - len(shown), 'more risk')}.")
    if any(cluster.operators for cluster in clusters):
        yield from _table(_OPERATOR_HEADERS, _operator_rows(report, clusters))
        if verbose:
            for cluster in clusters:
                yield from _table(_CRD_HEADERS, _crd_rows(cluster))
        else:
            yield from ("", "--verbose lists each CRD.")
    yield from ("", *closing_lines(report))


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(
        terminal(text),
        _WIDTH,
        initial_indent="  ",
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    cells = [list(map(terminal, row)) for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if len(cells) > 1:
        yield from ("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def _markdown(report: Report, clusters: Sequence[Cluster]) -> Iterator[str]:
    yield from (f"# {markdown(report.title)}: {_outcome(report)}", "", f"{severity_counts(report).capitalize()}.", "")
    for same in _entries(report.findings):
        first = same[0]
        yield f"- **{markdown(_heading(same))}**"
        yield f"  - {_level(first)} `{first.rule}`: {markdown(first.message)}"
        yield f"  - Next: {markdown(first.fix)}"
        yield from (f"  - {markdown_code(one.extra['command'])}" for one in same)
    crds = (row for cluster in clusters for row in _crd_rows(cluster))
    for title, headers, rows in (
        ("Operators", _OPERATOR_HEADERS, _operator_rows(report, clusters)),
        ("CRDs", _CRD_HEADERS, crds),
    ):
        yield from ("", f"## {title}", "", f"| {' | '.join(headers)} |", "|---" * len(headers) + "|")
        yield from (f"| {' | '.join(map(markdown, row))} |" for row in rows)
    for line in closing_lines(report):
        yield from ("", markdown(line))


def _outcome(report: Report) -> str:
    if report.fails(Gate.ERROR):
        return "broken"
    if report.fails(Gate.UNVERIFIED):
        return "not fully checked"
    return "at risk" if report.fails(Gate.WARNING) else "ready"


def _level(finding: Finding) -> str:
    return "unverified" if finding.unverified else finding.severity.value


def _entries(findings: Iterable[Finding]) -> list[list[Finding]]:
    """One cause is given once, with a command for each cluster that has it."""
    entries: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for one in findings:
        entries[one.rule, one.severity, one.extra.get("operator"), one.message, one.fix].append(one)
    return list(entries.values())


def _heading(same: list[Finding]) -> str:
    where = join_names(name for one in same for name in one.clusters)
    return f"{same[0].extra['operator']} in {where}" if "operator" in same[0].extra else where


def _operator_rows(report: Report, clusters: Sequence[Cluster]) -> Iterator[list[str]]:
    """The operators come in the order of their worst findings."""
    worst: dict[tuple[str, str], int] = {}
    levels: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for place, finding in enumerate(report.findings):
        for name in finding.clusters:
            key = name, finding.extra.get("operator", "")
            worst.setdefault(key, place)
            levels[key]["note" if finding.severity is Severity.INFO else finding.severity.value] += 1
    pairs = [(cluster, row) for cluster in clusters for row in cluster.operators]
    pairs.sort(key=lambda pair: worst.get((pair[0].name, pair[1].name), len(report.findings)))
    for cluster, row in pairs:
        counts = [cluster.objects[crd.name] for crd in row.crds]
        total = sum(number or 0 for number in counts)
        objects = f"{total:,}" if None not in counts else f"{total:,}+" if total else "?"
        risks = ", ".join(pluralize(number, noun) for noun, number in levels.get((cluster.name, row.name), {}).items())
        installer = f"{row.installer} {row.owner}".strip()
        yield [cluster.name, row.name, row.version or "?", row.chart, installer, str(len(counts)), objects, risks]


def _crd_rows(cluster: Cluster) -> Iterator[list[str]]:
    for row in cluster.operators:
        for crd in row.crds:
            number = cluster.objects[crd.name]
            served = ", ".join(f"{name} (deprecated)" if name in crd.deprecated else name for name in crd.served)
            objects = "?" if number is None else f"{number:,}"
            yield [cluster.name, row.name, crd.name, objects, served, ", ".join(crd.stored), crd.digest]
