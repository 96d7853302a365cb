"""Which objects a change of schema can reach at all. The others need no more than a look at whether they are valid.

It errs only toward asking: `check --exhaustive` leaves it out, and a property test holds the two to the same findings.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from seatrial.model.crd import Crd
from seatrial.model.document import Json
from seatrial.model.ownership import managed_entries, version_of
from seatrial.model.paths import ANY, FieldPath, Step
from seatrial.schema import nodes
from seatrial.schema.cel_reading import reads_old_self
from seatrial.schema.rules.descriptions import PROSE
from seatrial.schema.walk import NodeChange, changes

_UNTOUCHED, _VALIDATED, _RESHAPED = range(3)
# An object that a create accepts under these is unaffected by them in every other way too.
_ONLY_VALIDATING = frozenset(
    {
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
        *("enum", "pattern", "format", "required", nodes.VALIDATIONS, *nodes.COMBINATIONS),
    }
)


@dataclass
class _Touches:
    depth: int = _UNTOUCHED
    children: dict[Step, "_Touches"] = field(default_factory=dict)

    def add(self, path: FieldPath, depth: int) -> None:
        node = self
        for step in path:
            node = node.children.setdefault(step, _Touches())
        node.depth = max(node.depth, depth)

    def depth_of(self, value: Any) -> int:
        depth = self.depth
        for step, child in self.children.items():
            if step is ANY:
                members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
                depth = max(depth, max(map(child.depth_of, members), default=_UNTOUCHED))
            elif isinstance(value, dict) and step in value:
                depth = max(depth, child.depth_of(value[step]))
        return depth


class Reach:
    def __init__(self, old: Crd, new: Crd | None) -> None:
        self._old, self._new = old, new
        self._touches: dict[tuple[str, bool, str], _Touches] = {}

    def versions_to_validate(self, data: Json) -> list[str] | None:
        """The object is unaffected if a create at each of these new versions accepts it. None: ask everything."""
        old, new, version = self._old, self._new, version_of(data)
        if new is None:
            return []
        written = {version, new.storage_version, *new.served_versions[:1]}
        tracked = set(map(version_of, managed_entries(data)))
        if not tracked <= new.versions.keys() or any(crd.spec.get("preserveUnknownFields") for crd in (old, new)):
            return None
        if self._depth(data, old, old.storage_version) == _RESHAPED:
            return None
        validated = []
        for other in sorted(new.versions.keys() & {*written, *tracked, old.storage_version}):
            depth = self._depth(data, new, other)
            if depth == _RESHAPED or (other in written and self._behaves_otherwise(version, other)):
                return None
            if depth == _VALIDATED and other in written:
                validated.append(other)
        return validated

    def _behaves_otherwise(self, version: str, other: str) -> bool:
        assert self._new
        return self._old.subresources(version) != self._new.subresources(other)

    def _depth(self, data: Json, crd: Crd, other: str) -> int:
        key = version_of(data), crd is self._old, other
        if key not in self._touches:
            self._touches[key] = _Touches()
            for node in changes(self._old.schema(key[0]), crd.schema(other)):
                if depth := _depth_of_change(node):
                    self._touches[key].add(_place(node), depth)
        return self._touches[key].depth_of(data)


def _depth_of_change(node: NodeChange) -> int:
    keywords = node.keywords - PROSE
    # A manifest may already hold a field that is new, which then starts to count.
    if node.is_added or node.is_removed or keywords - _ONLY_VALIDATING:
        return _RESHAPED
    before, after = nodes.cel_rules(node.old), nodes.cel_rules(node.new)
    if before != after and any(reads_old_self(rule["rule"]) for rule in after):
        return _RESHAPED
    return _VALIDATED if keywords else _UNTOUCHED


def _place(node: NodeChange) -> FieldPath:
    """A field with a default is in every object that has its parent."""
    defaulted = [one.path[:-1] for one in _lineage(node) if "default" in one.old or "default" in one.new]
    return defaulted[-1] if defaulted else node.path


def _lineage(node: NodeChange | None) -> Iterator[NodeChange]:
    while node:
        yield node
        node = node.parent
