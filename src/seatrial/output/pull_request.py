"""Lays out the comment on a pull request: the bump and the verdict, what needs a person, and what `convert` can do."""

import re
from collections.abc import Iterator

from seatrial.model.findings import Finding, Gate, Report, Severity
from seatrial.model.rules import crds, objects, releases
from seatrial.model.text import join_names, pluralize, shorten
from seatrial.output import RenderOptions
from seatrial.output.entries import (
    Entry,
    annotated_entries,
    closing_lines,
    convertible_ids,
    count_objects,
    left_out,
    log_of,
)
from seatrial.output.escaping import markdown, markdown_code

# A change that has no bump and no finding opens with these words, and starts no new comment.
NOTHING_TO_SAY = "**No upgrade in this change, and no harm found.**"
PLACES_SHOWN, _CRDS_SHOWN = 10, 3
# GitHub refuses a comment of more than 65,536 characters. The heading and the last lines get what is left.
CLOSING_BYTES, _BODY_BYTES = 8_000, 45_000
_LONGEST_TEXT = 1_000
_COMMAND = re.compile(r"(?<!\S)`((?:seatrial|helm|kubectl) [^`|]*)`(?!`)")
_VERDICTS = {"breaking": "Do not merge", "review": "Review before you merge", "compatible": "No harm found"}
# The first of these rules that has an error ends the heading.
_HARMS = {
    crds.HELM_DELETES_CRD.name: "deletes a CRD with its objects",
    releases.DELETES_DATA.name: "deletes data",
    releases.REINSTALLED.name: "is installed anew, which deletes data",
    releases.UPGRADE_FAILS.name: "fails to install",
    objects.LOSES_FIELD.name: "erases values",
}


class Room:
    """Counts the bytes of a comment. With `--verbose` there is room for everything."""

    def __init__(self, options: RenderOptions, size: int = _BODY_BYTES) -> None:
        self._left, self._is_endless = size, options.verbose

    def takes(self, text: str) -> bool:
        size = len(text.encode()) + 4
        if size > self._left and not self._is_endless:
            return False
        self._left -= size
        return True

    def first_of(self, lines: list[str]) -> list[str]:
        """Returns the lines that fit, and one that counts the others."""
        kept = [line for line in lines if self.takes(line)]
        if len(kept) < len(lines):
            kept.append(f"And {pluralize(len(lines) - len(kept), 'more line')}, which `--verbose` shows.")
        return kept


def clipped(text: str, options: RenderOptions, width: int = _LONGEST_TEXT) -> str:
    """Returns a user's text as Markdown, so short that it cannot use up a comment."""
    return markdown(text if options.verbose else shorten(text, width))


def comment(report: Report, options: RenderOptions) -> list[str]:
    """Returns the paragraphs."""
    opening = " ".join([_heading(report, options), *_effects_of_settings(report)])
    not_checked = "; ".join(report.coverage.not_checked)
    limits = [f"Not checked: {clipped(not_checked, options, 400)}."] if not_checked else []
    if report.verdict == "compatible" and not (options.verbose or report.fails(Gate(options.fail_on))):
        return [" ".join([opening, *limits])]
    room = Room(options)
    converting = list(_converting(report))
    room.takes("\n\n".join(converting))
    causes, hidden = annotated_entries(report, options.verbose, without=convertible_ids(report))
    errors = [one for one in causes if one.severity is Severity.ERROR]
    doubts = [one for one in causes if one.severity is not Severity.ERROR and one.effects[0].unverified]
    others = [one for one in causes if one.severity is not Severity.ERROR and not one.effects[0].unverified]
    warnings = [one for one in others if one.severity is Severity.WARNING]
    notes = [one for one in others if one.severity is Severity.INFO]

    def table(caption: str, rows: list[Entry]) -> list[str]:
        lines = []
        for entry in rows:
            if room.takes(line := _row(entry, options)):
                lines.append(line)
            else:
                hidden.append(entry)
        grid = ["\n".join(["| Where | What happens | What to do |", "|---|---|---|", *lines])] if lines else []
        return [f"**{caption}.**", *grid] if rows else []

    blocks = [opening, *table(_needs_a_person(errors), errors), *converting]
    blocks += table(f"{pluralize(len(doubts), 'thing')} could not be checked", doubts)
    blocks += table(pluralize(len(warnings), "warning"), warnings)
    if report.extra.get("rollback", {}).get("blockedBy"):
        blocks.append("**`git revert` will not undo this.** Roll it out with `seatrial plan`.")
    folded = table(pluralize(len(notes), "note"), notes)
    lines = [left_out(hidden), *(line for line in closing_lines(report) if not line.startswith("Not checked"))]
    listed = Room(options, CLOSING_BYTES).first_of([clipped(line, options) for line in lines if line])
    folded.append("\n".join(f"- {line}" for line in listed))
    return [*blocks, *limits, "<details><summary>Notes, and what was checked</summary>", *folded, "</details>"]


def _heading(report: Report, options: RenderOptions) -> str:
    assert report.change
    if not (report.title or report.findings or report.excepted):
        return NOTHING_TO_SAY
    subject = " ".join(filter(None, [report.title or "this change", _harm(report.findings)]))
    clusters = join_names(report.change.clusters)
    where = f" (clusters: {clipped(clusters, options, 200)})" if clusters else ""
    return f"**{_VERDICTS[report.verdict]}: {clipped(subject.strip(), options, 300)}**{where}."


def _harm(findings: list[Finding]) -> str:
    errors = [one for one in findings if one.severity is Severity.ERROR]
    rules = {one.rule for one in errors}
    if harm := next((harm for rule, harm in _HARMS.items() if rule in rules), ""):
        return harm
    unserved = {one.version for one in findings if one.rule == crds.VERSION_UNSERVED.name and one.hits != 0}
    if unserved and rules & {objects.UNSERVED.name, crds.VERSION_UNSERVED.name}:
        return f"stops serving {join_names(sorted(map(str, unserved)), 3)}"
    broken = count_objects(errors)
    return f"breaks {pluralize(broken, 'object')}" if broken else ""


def _effects_of_settings(report: Report) -> Iterator[str]:
    """These stand beside the verdict, which they may have turned."""
    if report.excepted:
        yield f"Exceptions cover {pluralize(len(report.excepted), 'finding')}."
    if severities := report.extra.get("severities"):
        yield f"Settings make {join_names(f'{rule} {severity}' for rule, severity in severities.items())}."


def _needs_a_person(errors: list[Entry]) -> str:
    places = [place for entry in errors for place in entry.places]
    if all(place.object for place in places):
        return f"{pluralize(count_objects(places), 'object needs', 'objects need')} a person"
    return f"{pluralize(len(errors), 'problem needs', 'problems need')} a person"


def _converting(report: Report) -> Iterator[str]:
    if not (ids := convertible_ids(report)):
        return
    counted = pluralize(
        count_objects(one for one in report.findings if one.id in ids),
        "object converts by itself",
        "objects convert by themselves",
    )
    yield f"**{counted}.** Run this on the branch, and read the drafted rules and the diff before you commit:"
    script = "\n".join(report.extra["convert"]["commands"])
    fence = "`" * max([2, *map(len, re.findall("`+", script))]) + "`"
    yield f"{fence}sh\n{script}\n{fence}"


def _with_commands(text: str, options: RenderOptions) -> str:
    """Shows the commands in a next step as code."""
    parts = _COMMAND.split(text if options.verbose else shorten(text, _LONGEST_TEXT))
    return "".join(markdown_code(part) if index % 2 else markdown(part) for index, part in enumerate(parts))


def _row(entry: Entry, options: RenderOptions) -> str:
    first = entry.effects[0]
    # Each object or value is a place to edit. The CRDs of a chart are only examples.
    most = PLACES_SHOWN if first.object or entry.is_about_values else _CRDS_SHOWN
    shown = entry.places if options.verbose else entry.places[:most]
    where = [f"**{clipped(first.group, options, 100)}**"] if first.group else []
    shares_line = len({place.location for place in entry.places}) == 1
    if shares_line:
        where.append(clipped(str(first.location or ""), options, 300))
    for place in shown if len(entry.places) > 1 else ():
        location = "" if shares_line else place.location or ""
        where.append(clipped(f"{location} {entry.describe(place)}".strip(), options, 300))
    if len(shown) < len(entry.places):
        where.append(f"and {len(entry.places) - len(shown):,} more")
    what = [f"**{clipped(entry.headline, options)}**"] if entry.headline else []
    what += [f"{clipped(effect.message, options)} {markdown_code(effect.rule)}" for effect in entry.effects]
    what += [f"Log: {clipped(line, options, 300)}" for line in log_of(entry.places[0])]
    cells = ["<br>".join(filter(None, lines)) for lines in (where, what, [_with_commands(first.fix, options)])]
    # Not every parser takes a backslash before a bar in a table, and each takes the entity.
    return "| " + " | ".join(cell.replace("\\|", "&#124;") for cell in cells) + " |"
