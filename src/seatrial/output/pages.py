"""Documents, such as a plan or a record: what they are made of, and their forms as text, Markdown and HTML."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Literal

from seatrial.output.escaping import in_log, markdown, markdown_code, terminal


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[str]]


class Grid(Table):
    """A small table whose cells are results, and are coloured by them."""


@dataclass(frozen=True)
class Bar:
    text: str
    # Both are in seconds.
    start: float
    seconds: float
    note: str
    # It is step, stopped (the operator is), failed or skipped.
    kind: str


@dataclass(frozen=True)
class Timeline:
    bars: list[Bar]

    def share(self, seconds: float) -> float:
        """Returns a percentage of the whole."""
        whole = max(bar.start + bar.seconds for bar in self.bars)
        return round(99 * seconds / whole, 2) if whole else 0


@dataclass(frozen=True)
class Items:
    lines: list[str]
    is_numbered: bool = False


@dataclass(frozen=True)
class Quote:
    """What another program printed."""

    lines: list[str]


Block = str | Table | Timeline | Items | Quote
# A change that is `open` has not run yet.
Tone = Literal["good", "doubt", "bad", "open"]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block] = field(default_factory=list)

    @property
    def anchor(self) -> str:
        return self.title.lower().replace(" ", "-")


@dataclass(frozen=True)
class Answer:
    question: str
    lines: list[str]


@dataclass(frozen=True)
class Page:
    title: str
    # The verdict is one line, and the tone says how it is coloured.
    verdict: str
    tone: Tone
    # With the verdict, these make the first page.
    answers: list[Answer]
    sections: list[Section]
    appendix: list[Section] = field(default_factory=list)


_LOG_LINES_SHOWN = 3
_WIDEST_TABLE = 100


def as_lines(sections: Iterable[Section]) -> list[str]:
    """The lines are not yet escaped, since they become a report's remarks."""
    lines = []
    for section in _filled(sections):
        heading = section.title if section.title.endswith("?") else f"{section.title}:"
        lines += [heading, *(f"  {line}" for block in section.blocks for line in _lines(block)), ""]
    return lines


def as_markdown(page: Page) -> str:
    parts = [f"# {markdown(page.title)}", f"**{markdown(page.verdict)}**"]
    for answer in page.answers:
        parts += [f"**{answer.question}**", "\n".join(_markdown(Items(answer.lines)))]
    for heading, sections in (("", page.sections), ("# Appendix", page.appendix)):
        parts += [heading] if sections else []
        for section in _filled(sections):
            parts += [f"## {section.title}", *("\n".join(_markdown(block)) for block in section.blocks)]
    return in_log("\n\n".join(filter(None, parts))) + "\n"


def as_html(page: Page) -> str:
    import jinja2

    def visible(value: object) -> object:
        # What a macro returns is markup, and has been through here already.
        return terminal(value) if type(value) is str else value

    environment = jinja2.Environment(
        autoescape=True, finalize=visible, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((files(__package__) / "page.html").read_text())
    template.globals.update(kind=lambda block: type(block).__name__, filled=_filled, spans=_spans)
    return template.render(page=page).lstrip() + "\n"


def _filled(sections: Iterable[Section]) -> list[Section]:
    return [section for section in sections if section.blocks]


def _spans(text: str) -> list[tuple[str, bool]]:
    """Splits a line at its backticks, and says of each part whether it is code."""
    parts = text.split("`")
    return [(part, index % 2 == 1) for index, part in enumerate(parts)] if len(parts) % 2 else [(text, False)]


def _as_items(timeline: Timeline) -> Items:
    return Items([f"{bar.text} ({bar.note})" for bar in timeline.bars], is_numbered=True)


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Table():
            widths = [max(map(len, column)) for column in zip(block.headers, *block.rows, strict=True)]
            if sum(widths) > _WIDEST_TABLE:
                yield from (f"{' '.join(filter(None, row[:-1]))}: {row[-1]}" for row in block.rows)
            else:
                yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (block.headers, *block.rows))
        case Timeline():
            yield from _lines(_as_items(block))
        case Items():
            yield from (
                f"{number}. {line}" if block.is_numbered else line for number, line in enumerate(block.lines, 1)
            )
        case Quote():
            yield from (f"  | {line}" for line in block.lines[-_LOG_LINES_SHOWN:])
        case _:
            yield block


def _markdown(block: Block) -> Iterator[str]:
    match block:
        case Table():
            header, *rows = (f"| {' | '.join(map(markdown, row))} |" for row in (block.headers, *block.rows))
            yield from (header, "|---" * len(block.headers) + "|", *rows)
        case Timeline():
            yield from _markdown(_as_items(block))
        case Items():
            for number, line in enumerate(block.lines, 1):
                marker = f"{number}." if block.is_numbered else "-"
                yield f"{marker} {markdown(line)}"
        case Quote():
            yield from (f"> {markdown_code(line)}  " for line in block.lines if line.strip())
        case _:
            yield markdown(block)
