"""Renders a report for a terminal: the verdict first, and about one screen unless asked for more."""

import textwrap
from collections.abc import Iterator

from seatrial.model.findings import Report, Severity
from seatrial.model.text import pluralize, shorten
from seatrial.output import RenderOptions
from seatrial.output.entries import (
    Entry,
    closing_lines,
    convertible_ids,
    count_objects,
    label,
    left_out,
    log_of,
    places_of,
    result_word,
    sections,
    severity_counts,
    witness_of,
)
from seatrial.output.escaping import in_log, terminal

_SCREEN_LINES = 36
# Notes get less room, so that a harmless upgrade fits a small terminal.
_NOTE_LINES = 12
_PLACES_SHOWN, _VALUES_SHOWN = 3, 10
_RED, _YELLOW, _GREEN, _DIM, _BOLD = "1;31", "1;33", "1;32", "2", "1"
_COLORS = {"breaking": _RED, "error": _RED, "review": _YELLOW, "warning": _YELLOW, "compatible": _GREEN, "info": _DIM}


def render(report: Report, options: RenderOptions) -> str:
    # An outcome such as "rolled back" is no good news, though nothing is wrong with it.
    color = _BOLD if report.outcome and report.verdict == "compatible" else _COLORS[report.verdict]
    banner = _paint(result_word(report).upper(), color, options)
    lines = [*_wrap(report.title, options, first=""), f"{banner}: {severity_counts(report)}"]
    grouped = sections(report.findings)
    for name, entries in grouped.items():
        if any(grouped):
            lines += ["", _paint(f"== {terminal(name) or 'Everyone'} ==", _BOLD, options)]
        lines += _section(entries, options)
    lines += [*_converting(report), ""]
    for line in closing_lines(report):
        lines += _wrap(line, options, first="", rest=" " * (len(line) - len(line.lstrip()) + 2)) or [""]
    return in_log("\n".join(lines)) + "\n"


def _converting(report: Report) -> list[str]:
    """The commands are not wrapped, so that they can be pasted."""
    if not (ids := convertible_ids(report)):
        return []
    objects = count_objects(one for one in report.findings if one.id in ids)
    commands = (f"  {terminal(command)}" for command in report.extra["convert"]["commands"])
    return ["", f"`convert` can edit {pluralize(objects, 'object')}. Read its rules and the diff:", *commands]


def _section(entries: list[Entry], options: RenderOptions) -> list[str]:
    lines: list[str] = []
    hidden: list[Entry] = []
    is_full = False
    for entry in entries:
        if not options.verbose and (is_full or entry.is_harmless or (lines and entry.repeats_others)):
            hidden.append(entry)
            continue
        block = ["", *_entry(entry, options)]
        room = _NOTE_LINES if entry.severity is Severity.INFO else _SCREEN_LINES
        is_full = bool(lines) and not options.verbose and len(lines) + len(block) > room
        if is_full:
            hidden.append(entry)
        else:
            lines += block
    if hidden:
        lines += ["", *_wrap(f"{left_out(hidden)} --verbose shows them.", options, first="")]
    return lines


def _entry(entry: Entry, options: RenderOptions) -> Iterator[str]:
    location = entry.places[0].location if len(entry.places) == 1 else None
    if heading := "  ".join(filter(None, [str(location or ""), entry.headline])):
        yield _paint(terminal(heading), _BOLD, options)
    for effect in entry.effects:
        name = label(effect)
        for line in _wrap(f"{name}: {effect.message}", options, rest="    "):
            yield line.replace(name, _paint(name, _COLORS[effect.severity], options), 1)
    if entry.effects[0].fix:
        yield from _wrap(entry.effects[0].fix, options)
    for line in log_of(entry.places[0]):
        yield "    | " + shorten(terminal(line), options.width - 6)
    if witness := witness_of(entry.places[0]):
        yield "  " + terminal(f"{entry.witness_label}: {witness}")
    if len(entry.places) > 1:
        most = _VALUES_SHOWN if entry.is_about_values else _PLACES_SHOWN
        for place in places_of(entry, None if options.verbose else most):
            yield "    " + terminal(place)


def _wrap(text: str, options: RenderOptions, first: str = "  ", rest: str = "  ") -> list[str]:
    return textwrap.wrap(
        terminal(text),
        options.width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _paint(text: str, color: str, options: RenderOptions) -> str:
    return f"\x1b[{color}m{text}\x1b[0m" if options.color else text
