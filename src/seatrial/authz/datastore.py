"""What the client of an engine with a datastore can do, besides asking.

The *schema* is the policy that the datastore holds: SpiceDB's schema, or OpenFGA's newest authorization model.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from seatrial.authz.decisions import DecisionRequest, DecisionResult
from seatrial.authz.engine import DecisionService
from seatrial.model.errors import SeatrialError


class SchemaRefusedError(SeatrialError):
    """It does not compile, or relationships use something that it removes."""


class TooLargeError(SeatrialError):
    """The copy would not fit."""


class Replay(NamedTuple):
    answered: list[tuple[DecisionRequest, DecisionResult]]
    # False if a client's write could still be why one of these answers has changed.
    is_exact: bool


class DatastoreService(DecisionService, Protocol):
    """Every method but `ask` raises SeatrialError if the engine fails."""

    async def read_schema(self) -> str:
        """Returns the schema that clients' checks use, or an empty string if there is none."""

    async def write_schema(self, text: str) -> str:
        """Returns the `schema_digest` of what is then stored. Raises SchemaRefusedError."""

    def schema_digest(self, stored: str) -> str:
        """Takes what `read_schema` returned. Schemas that decide alike should get one digest."""

    def share_snapshot(self, other: Self) -> None:
        """Makes this client read the same data as `other`, which uses the same datastore, as far as the engine can."""

    async def mark(self, request: DecisionRequest) -> str:
        """Returns a name for the data as it is now: a snapshot, or a position in the log of changes.

        `request` is one that may be asked to find out. Later checks of this client read that data, if they can.
        """

    async def replay(self, mark: str, requests: Sequence[DecisionRequest]) -> Replay:
        """Asks again what another client asked after `mark`, so that only a migration can have changed the answers.

        It reads the data of that time, or leaves out the requests that clients' writes since then can affect.
        """

    async def copy_to(
        self, scratch: Self, schema: str, declared: str, requests: Sequence[DecisionRequest], most: int
    ) -> DecisionService:
        """Replaces all that `scratch` holds by `schema` and the relationships as of `mark`, which was just called.

        Returns a service that answers from `schema` and those relationships, also once `scratch` has `declared`.
        It may leave out what `requests` cannot reach. Raises TooLargeError if there are more than `most`.
        """
