"""A document as a tree that keeps its text. A collection is taken apart only when an edit reaches into it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from seatrial.convert.spans import Span


class UneditableError(Exception):
    """The text cannot be changed to say what the converted object says."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix


@dataclass(slots=True)
class Written:
    """A value as it stands in the file."""

    span: Span
    text: str
    # The indentation of its entry, against which its later lines are indented.
    column: int
    # Of a block collection: the anchor or tag on its entry's line.
    properties: str = ""


@dataclass(slots=True)
class Scalar:
    """A new value."""

    value: Any
    quote: str = ""
    anchor: str | None = None


@dataclass(slots=True)
class Entry:
    """A key with its value, or an item of a list. What is None is up to the document's habits."""

    key: str | None
    value: "Node"
    key_text: str | None = None
    # Blank lines and comments above it that stay where they are, and the comments that belong to it. In a block,
    # each of their lines starts with its line break.
    above: str = ""
    heading: str = ""
    # The line break before it. In a flow collection, all the white space before it.
    opener: str | None = None
    # From the key to the colon, from there to the value, and in a flow collection from the value to the comma.
    colon: str = ":"
    gap: str | None = None
    padding: str = ""
    # The rest of its line.
    comment: str = ""
    column: int = 0
    # A removed entry still marks a place, and prints the comments that it leaves behind.
    is_removed: bool = False
    followers: list["Entry"] = field(default_factory=list)


@dataclass(slots=True)
class Brackets:
    """The text of a flow collection that belongs to no entry."""

    opening: str
    closing: str
    has_final_comma: bool
    column: int


@dataclass(slots=True)
class Collection:
    is_list: bool
    # In the order of the text, removed ones included. Their followers come in between.
    rows: list[Entry] = field(default_factory=list)
    # Those that count, by key or by index.
    fields: dict[str, Entry] = field(default_factory=dict)
    items: list[Entry] = field(default_factory=list)
    brackets: Brackets | None = None
    # Of a block: how far it is indented against its entry, and whether it starts on that entry's line.
    offset: int | None = None
    is_compact: bool = True
    properties: str = ""

    def append(self, entry: Entry) -> None:
        self.rows.append(entry)
        if entry.key is None:
            self.items.append(entry)
        else:
            self.fields[entry.key] = entry

    def in_order(self) -> Iterator[Entry]:
        pending = self.rows[::-1]
        while pending:
            yield (entry := pending.pop())
            pending += reversed(entry.followers)


Node = Written | Scalar | Collection


def new_node(value: Any) -> Scalar | Collection:
    if not isinstance(value, dict | list):
        return Scalar(value)
    collection = Collection(isinstance(value, list))
    for key, member in value.items() if isinstance(value, dict) else ((None, item) for item in value):
        collection.append(Entry(key, new_node(member)))
    return collection
