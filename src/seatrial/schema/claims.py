"""Each schema rule claims the keywords that it understands. A difference that none claims is reported as such."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from seatrial.model.findings import Rule, Severity
from seatrial.model.paths import FieldPath
from seatrial.model.rules.schema import VALIDATION_LOOSENED
from seatrial.schema.walk import NodeChange


class Effect(enum.Enum):
    """What a change does to an object that it hits."""

    REFUSES = enum.auto()
    DROPS = enum.auto()
    DEFAULTS = enum.auto()
    DEPRECATES = enum.auto()
    UNSERVES = enum.auto()
    NOTHING = enum.auto()


@dataclass(frozen=True)
class Change:
    rule: Rule
    message: str
    effect: Effect
    keyword: str = ""
    # Leads from the node to the field that the change is about, as for a required field.
    below: FieldPath = ()
    # Tells apart several changes of one keyword: the text of a CEL rule.
    detail: str = ""
    severity: Severity | None = None


Judge = Callable[[NodeChange], Iterator[Change]]


@dataclass(frozen=True)
class SchemaRule:
    keywords: frozenset[str]
    judge: Judge


def claims(*keywords: str) -> Callable[[Judge], SchemaRule]:
    """The rule is asked when one of `keywords` differs. With none, it is asked about fields that come and go."""
    return lambda judge: SchemaRule(frozenset(keywords), judge)


def loosened(message: str, keyword: str) -> Change:
    return Change(VALIDATION_LOOSENED, message, Effect.NOTHING, keyword)
