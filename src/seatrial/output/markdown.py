"""Renders a report as Markdown that fits into a comment. The check of a pull request has a layout of its own."""

from collections.abc import Iterator

from seatrial.model.findings import Report
from seatrial.output import RenderOptions
from seatrial.output.entries import (
    Entry,
    closing_lines,
    left_out,
    level,
    log_of,
    result_word,
    sections,
    severity_counts,
    witness_of,
)
from seatrial.output.escaping import in_log, markdown, markdown_code
from seatrial.output.pull_request import CLOSING_BYTES, PLACES_SHOWN, Room, clipped, comment


def render(report: Report, options: RenderOptions) -> str:
    blocks = comment(report, options) if report.change else _blocks(report, options)
    return in_log("\n\n".join(blocks)) + "\n"


def _blocks(report: Report, options: RenderOptions) -> list[str]:
    heading = f"{clipped(report.title, options) or 'Seatrial'}: {result_word(report)}"
    blocks = [f"## {heading}", f"{severity_counts(report).capitalize()}."]
    hidden: list[Entry] = []
    room = Room(options)
    grouped = sections(report.findings)
    shown: dict[str, list[str]] = {name: [] for name in grouped}
    # The room goes to the most severe entries, whichever group they are in.
    everything = [(name, entry) for name, entries in grouped.items() for entry in entries]
    for name, entry in sorted(everything, key=lambda pair: pair[1].severity.rank):
        block = "\n".join(_entry(entry, options))
        if (options.verbose or not entry.is_harmless) and room.takes(f"{block}### {clipped(name, options)}"):
            shown[name].append(block)
        else:
            hidden.append(entry)
    for name, written in shown.items():
        if written and any(grouped):
            blocks.append(f"### {clipped(name, options) or 'Everyone'}")
        blocks += written
    if hidden:
        blocks.append(f"{markdown(left_out(hidden))} `--verbose` shows them.")
    closing = Room(options, CLOSING_BYTES).first_of([clipped(line, options) for line in closing_lines(report)])
    return [*blocks, "---", *closing]


def _entry(entry: Entry, options: RenderOptions) -> Iterator[str]:
    yield f"- **{clipped(entry.headline or entry.effects[0].rule, options)}**"
    for effect in entry.effects:
        yield f"  - {level(effect)} `{effect.rule}`: {clipped(effect.message, options)}"
    if entry.effects[0].fix:
        yield f"  - Next: {clipped(entry.effects[0].fix, options)}"
    for line in log_of(entry.places[0]):
        yield f"  - Log: {markdown_code(line)}"
    if witness := witness_of(entry.places[0]):
        yield f"  - {entry.witness_label}: {markdown_code(witness)}"
    shown = entry.places if options.verbose else entry.places[:PLACES_SHOWN]
    for place in shown:
        where = markdown_code(str(place.location)) if place.location else ""
        subject = clipped(entry.describe(place), options) if len(entry.places) > 1 else ""
        if where or subject:
            yield f"  - {' '.join(filter(None, [where, subject]))}"
    if len(shown) < len(entry.places):
        yield f"  - and {len(entry.places) - len(shown):,} more"
