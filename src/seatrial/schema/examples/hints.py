"""Which fields a node's CEL rules and combinations look at, and which values they compare them with."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from seatrial.model.document import Json, mapping
from seatrial.model.paths import ANY, FieldPath
from seatrial.schema import nodes
from seatrial.schema.cel_reading import Mention, is_loop, mentions, path_of

_LOGIC = frozenset({"&&", "||", "?", "!"})


@dataclass
class Hints:
    """Paths are from the root of the object."""

    constants: dict[FieldPath, list[Any]] = field(default_factory=lambda: defaultdict(list))
    patterns: dict[FieldPath, list[str]] = field(default_factory=lambda: defaultdict(list))

    def __contains__(self, path: FieldPath) -> bool:
        return path in self.constants

    def mention(self, path: FieldPath, constants: Iterable[Any] = ()) -> None:
        for length in range(len(path)):
            self.constants[path[:length]]
        self.constants[path] += constants

    def add_rule(self, rule: str, at: FieldPath) -> None:
        for one in mentions(rule):
            if one.path is not None:
                self.mention(at + one.path)
            elif one.expression.form not in _LOGIC and not is_loop(one.expression):
                self._add_operation(one, at)

    def add_combinations(self, schema: Json, at: FieldPath, is_branch: bool = False) -> None:
        if is_branch:
            limits = [value for key, value in schema.items() if key.startswith(("min", "max"))]
            self.mention(at, [*nodes.sequence(schema.get("enum")), *limits])
            self.patterns[at] += [str(schema["pattern"])] if "pattern" in schema else []
            for name in nodes.required(schema):
                self.mention((*at, name))
            for keys, child in nodes.declared_children(schema):
                self.add_combinations(child, (*at, keys[1] if keys[0] == "properties" else ANY), is_branch=True)
        for keyword in nodes.COMBINATIONS:
            for branch in nodes.sequence(schema.get(keyword)) or [schema.get(keyword)]:
                if branch:
                    self.add_combinations(mapping(branch), at, is_branch=True)

    def _add_operation(self, operation: Mention, at: FieldPath) -> None:
        """Pairs the constants of one comparison or call with the fields in it."""
        constants, paths, waiting = [], [], list(operation.expression.parts)
        while waiting:
            part = waiting.pop()
            if (path := path_of(part, operation.scope)) is not None:
                paths.append(at + path)
            elif part.form == "constant":
                constants.append(part.value)
            else:
                waiting += part.parts[:1] if is_loop(part) else part.parts
        for path in paths:
            if operation.expression.value == "matches":
                self.patterns[path] += [one for one in constants if isinstance(one, str)]
            else:
                self.mention(path, constants)
