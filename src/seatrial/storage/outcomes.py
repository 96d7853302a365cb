"""What became of one object in a migration."""

import enum
from dataclasses import dataclass

from seatrial.model.paths import FieldPath


class State(enum.StrEnum):
    """The values are keys of the JSON report."""

    REWRITTEN = "rewritten"
    # The write changed nothing, so the object was already stored as it should be.
    CURRENT = "alreadyCurrent"
    DELETED = "deleted"
    HELD_BACK = "heldBack"
    REFUSED = "refused"
    STUCK = "stuck"
    FAILED = "failed"

    @property
    def is_done(self) -> bool:
        return self in (State.REWRITTEN, State.CURRENT, State.DELETED)


class Harm(enum.Enum):
    LOSS = enum.auto()
    UNVERIFIED = enum.auto()
    OWNERSHIP = enum.auto()


@dataclass(frozen=True, slots=True)
class Risk:
    """Something that a write would destroy. `reason` suits every object with the same cause, and holds no value."""

    harm: Harm
    path: FieldPath
    reason: str


@dataclass(frozen=True, slots=True)
class Caveat:
    """Something that the owner of a rewritten object should know."""

    path: FieldPath
    message: str
    fix: str


@dataclass(frozen=True, slots=True)
class Outcome:
    state: State
    # Why it was held back; or, if it was rewritten, what --allow-loss gave up.
    risks: tuple[Risk, ...] = ()
    # What the write destroyed although nothing had said that it would.
    surprises: tuple[Risk, ...] = ()
    caveats: tuple[Caveat, ...] = ()
    # The server's words for a refusal or a failure, and the field that it named.
    said: str = ""
    path: FieldPath = ()
    through_status: bool = False
