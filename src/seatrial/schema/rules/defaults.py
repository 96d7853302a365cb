"""Defaults, which the server fills in on every read."""

from collections.abc import Iterator

from seatrial.model.findings import Severity
from seatrial.model.rules.schema import DEFAULT_CHANGED
from seatrial.model.text import literal
from seatrial.schema import nodes
from seatrial.schema.claims import Change, Effect, claims
from seatrial.schema.walk import NodeChange


@claims("default")
def default_changed(node: NodeChange) -> Iterator[Change]:
    before, after = node.old.get("default"), node.new.get("default")
    was_always_set = before is None and node.parent and node.path[-1] in nodes.required(node.parent.old)
    if not was_always_set:
        words = ["none" if value is None else literal(value) for value in (before, after)]
        # Operators read a missing text as an empty one. Every embedded Kubernetes reference has gained this default.
        severity = None if before not in (None, "") or after not in (None, "") else Severity.INFO
        message = "The default changes from {} to {}.".format(*words)
        yield Change(DEFAULT_CHANGED, message, Effect.DEFAULTS, "default", severity=severity)


@claims()
def new_field_has_default(node: NodeChange) -> Iterator[Change]:
    if node.is_added and node.new.get("default") is not None:
        message = f"The field is new, and existing objects get its default, {literal(node.new['default'])}."
        # They had no value to lose, and the old operator never read it.
        yield Change(DEFAULT_CHANGED, message, Effect.DEFAULTS, "default", severity=Severity.INFO)
