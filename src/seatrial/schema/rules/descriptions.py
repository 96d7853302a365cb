"""Words for people. They break nothing, but they can be the only sign that a field stopped working."""

from collections.abc import Iterator

from seatrial.model.rules.schema import FIELD_DEPRECATED
from seatrial.schema.claims import Change, Effect, claims
from seatrial.schema.deprecation import new_notice
from seatrial.schema.walk import NodeChange

PROSE = frozenset({"description", "title", "example", "externalDocs"})


@claims(*PROSE)
def field_deprecated(node: NodeChange) -> Iterator[Change]:
    if notice := new_notice(node):
        yield Change(FIELD_DEPRECATED, f'Its description now says: "{notice}"', Effect.DEPRECATES, "description")
