"""The permissions, relations and caveats of a SpiceDB schema, and those that its debug trace of a check shows.

Each operand of a permission is a part of it, and is reached where it holds for the subject. Each subject type of a
relation is a part too, and is reached where a relationship of that type leads to the subject. A result from SpiceDB's
dispatch cache has no trace below it, so the cache should be off.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import grpc
from authzed.api import v1
from authzed.api.v1.debug_pb2 import CheckDebugTrace

from seatrial.authz import spicedb
from seatrial.authz.coverage import PolicyRule, RunningPolicy
from seatrial.authz.decisions import DecisionRequest, DecisionResult
from seatrial.authz.spicedb_schema import SpiceDbDatastore
from seatrial.model import limits
from seatrial.model.document import Location
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.reading import decode

_TOKEN = re.compile(r"""//.*|/\*[\s\S]*?\*/|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|\w+(?:/\w+)*|->|\S""")
_NAMES = re.compile(r"\w+").findall
# From the loosest to the tightest.
_OPERATORS = ("-", "&", "+")
_HOLDS = (
    CheckDebugTrace.PERMISSIONSHIP_HAS_PERMISSION,
    CheckDebugTrace.PERMISSIONSHIP_CONDITIONAL_PERMISSION,
)
_REQUEST_FAULTS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT)


class ValidationDatastores:
    """One test server, on which each validation file has a datastore. A request goes to that of its file."""

    def __init__(self, clients: Mapping[str, spicedb.SpiceDbClient]) -> None:
        # The key of the datastore for all other requests is empty.
        self._clients = clients

    def client_for(self, request: DecisionRequest) -> spicedb.SpiceDbClient:
        return self._clients.get(request.file) or self._clients[""]

    async def ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        answers = []
        for client, requests in itertools.groupby(batch, self.client_for):
            answers += await client.ask(list(requests))
        return answers


class _Hop(NamedTuple):
    """A relationship that a check has used, if it exists."""

    kind: str
    resource: str
    relation: str
    subject_kind: str
    subject: str


class _Operation(NamedTuple):
    operator: str
    operands: tuple["_Operation | str", ...]


def schema_rules(files: Mapping[str, bytes]) -> list[PolicyRule]:
    """SpiceDB has compiled the schema, so this only takes it apart."""
    return [rule for name, content in files.items() for rule in _SchemaReader(decode(content, name), name).rules()]


class _SchemaReader:
    def __init__(self, text: str, file: str) -> None:
        self._file, self._words, self._lines, self._at = file, list[str](), list[int](), 0
        line, end = 1, 0
        for found in _TOKEN.finditer(text):
            line, end = line + text.count("\n", end, found.start()), found.start()
            if not found[0].startswith(("//", "/*")):
                self._words.append(found[0])
                self._lines.append(line)

    def rules(self) -> Iterator[PolicyRule]:
        definition = ""
        while self._at < len(self._words):
            location = Location(self._file, self._lines[self._at])
            match self._take():
                case "definition" | "partial":
                    definition = self._take()
                case "caveat":
                    yield PolicyRule(f"caveat {self._take()}", self._block(), location)
                case "relation":
                    yield from self._relation(f"{definition}#{self._take()}", location)
                case "permission":
                    yield from self._permission(f"{definition}#{self._take()}", location)

    def _peek(self) -> str:
        return self._words[self._at] if self._at < len(self._words) else ""

    def _take(self) -> str:
        word, self._at = self._peek(), self._at + 1
        return word

    def _block(self) -> tuple[str, ...]:
        words, depth = [], 0
        while word := self._take():
            words.append(word)
            depth += (word == "{") - (word == "}")
            if word == "}" and not depth:
                break
        return tuple(words)

    def _relation(self, name: str, location: Location) -> Iterator[PolicyRule]:
        kinds: list[str] = []
        while self._peek() == ("|" if kinds else ":"):
            self._take()
            kind = self._take()
            while self._peek() in ("#", ":", "with", "and"):
                kind += f" {self._take()} {self._take()}"
            kinds.append(kind)
        yield PolicyRule(name, frozenset(kinds), location)
        for kind in kinds:
            yield PolicyRule(name, None, location, f"[{re.sub(' ([#:]) ', itemgetter(1), kind)}]")

    def _permission(self, name: str, location: Location) -> Iterator[PolicyRule]:
        while self._take() not in ("=", ""):
            pass
        expression = self._expression(0)
        yield PolicyRule(name, expression, location)
        for operand, context in _operands(expression, ""):
            if operand not in ("nil", "self"):
                yield PolicyRule(name, context, location, operand)

    def _expression(self, depth: int) -> _Operation | str:
        operator = _OPERATORS[depth % len(_OPERATORS)]
        operands: list[_Operation | str] = []
        while not operands or (self._peek() == operator and self._take()):
            operand = self._operand(depth) if operator == _OPERATORS[-1] else self._expression(depth + 1)
            is_same = isinstance(operand, _Operation) and operand.operator == operator
            if isinstance(operand, _Operation) and is_same and not (operator == "-" and operands):
                operands += operand.operands
            else:
                operands.append(operand)
        # Only the first operand of an exclusion has a fixed place.
        fixed = int(operator == "-")
        ordered = (*operands[:fixed], *sorted(operands[fixed:], key=str))
        return _Operation(operator, ordered) if len(operands) > 1 else operands[0]

    def _operand(self, depth: int) -> _Operation | str:
        if depth > limits.NESTING:
            raise InputError(self._file, self._lines[self._at - 1], limits.TOO_DEEP)
        word = self._take()
        if word == "(":
            inner = self._expression(depth + 1)
            self._take()
            return inner
        while self._peek() in ("->", "."):
            if self._take() == "->":
                word += f"->{self._take()}"
            else:
                function, _, target, _ = (self._take() for _ in range(4))
                word += f"->{target}" if function == "any" else f".{function}({target})"
        return word


def _operands(expression: _Operation | str, context: str) -> Iterator[tuple[str, str]]:
    """The context says which intersections an operand is in, and which exclusions subtract it."""
    if isinstance(expression, str):
        yield expression, context
        return
    for index, operand in enumerate(expression.operands):
        is_marked = expression.operator == "&" or (expression.operator == "-" and index > 0)
        yield from _operands(operand, context + (expression.operator if is_marked else ""))


class _SpiceDbTracer:
    def __init__(self, policy: RunningPolicy) -> None:
        self._service: ValidationDatastores | SpiceDbDatastore = policy.service
        self.rules = schema_rules(policy.files)
        self._named: dict[str, list[PolicyRule]] = defaultdict(list)
        # A trace does not show a relationship. Each costs a call, so only changed subject types are looked for.
        self._subject_types: dict[str, dict[str, PolicyRule]] = defaultdict(dict)
        unchanged = {rule.key for rule in schema_rules(policy.other.files)} if policy.other else set()
        for rule in self.rules:
            if not rule.part.startswith("["):
                self._named[rule.name].append(rule)
            elif rule.key not in unchanged:
                self._subject_types[rule.name][rule.part] = rule

    async def reached(self, batch: Sequence[DecisionRequest]) -> set[PolicyRule]:
        reached: set[PolicyRule] = set()
        for request in batch:
            client = self._service.client_for(request)
            call = v1.CheckPermissionRequest(consistency=client.snapshot.consistency, with_tracing=True)
            spicedb.fill_check(call, request)
            try:
                reply = await client.permissions.CheckPermission(call, **client.options)
            except grpc.aio.AioRpcError as error:
                if error.code() in _REQUEST_FAULTS:  # The comparison reports a request that fails.
                    continue
                raise SeatrialError(f"SpiceDB gives no trace ({spicedb.failure(error).error})") from None
            if not reply.HasField("debug_trace"):
                raise SeatrialError("this release of SpiceDB gives no trace")
            reached.update(self._in_trace(reply.debug_trace.check, {request.body["permission"]}))
            for hop in dict.fromkeys(self._hops(reply.debug_trace.check) if self._subject_types else ()):
                waiting = self._subject_types.get(f"{hop.kind}#{hop.relation}", {})
                if any(_NAMES(part)[0] == _NAMES(hop.subject_kind)[0] for part in waiting):
                    stored = await _stored_types(client, hop)
                    reached.update(waiting.pop(part) for part in stored if part in waiting)
        return reached

    def _hops(self, step: Any) -> Iterator[_Hop]:
        """An arrow is not in the trace, so its relation comes from the permission's operands."""
        kind, holding = step.resource.object_type, [one for one in step.sub_problems.traces if one.result in _HOLDS]
        ends = []
        if step.permission_type == CheckDebugTrace.PERMISSION_TYPE_RELATION and step.result in _HOLDS:
            subject = step.subject.object
            ends += [(step.permission, subject.object_type, f"{subject.object_id},*")]
            ends += [(step.permission, one.resource.object_type, one.resource.object_id) for one in holding]
        for rule, one in itertools.product(self._rules(kind, step.permission), holding):
            if _NAMES(rule.part)[1:] and self._is_operand(rule.part, step.resource, one):
                ends.append((_NAMES(rule.part)[0], one.resource.object_type, one.resource.object_id))
        for relation, subject_kind, subjects in ends:
            for resource, name in itertools.product(step.resource.object_id.split(","), subjects.split(",")):
                yield _Hop(kind, resource, relation, subject_kind, name)
        for one in step.sub_problems.traces:
            yield from self._hops(one)

    def _in_trace(self, step: Any, asked: set[str]) -> Iterator[PolicyRule]:
        """`asked` holds the names by which the step above may have come to this one."""
        definition, below = step.resource.object_type, step.sub_problems.traces
        for name in asked:
            *aliases, target = self._aliases(definition, name)
            for alias in aliases if target == step.permission else []:
                yield from (rule for rule in self._rules(definition, alias) if not rule.part or step.result in _HOLDS)
        rules = self._rules(definition, step.permission)
        holding = [one for one in below if one.result in _HOLDS]
        for rule in rules:
            if not rule.part or any(self._is_operand(rule.part, step.resource, one) for one in holding):
                yield rule
                if _NAMES(rule.part)[1:]:  # An arrow also reaches the relation that it follows.
                    yield from self._rules(definition, _NAMES(rule.part)[0])
        subjects = self._subject_words(definition, step.permission)
        if step.result == CheckDebugTrace.PERMISSIONSHIP_CONDITIONAL_PERMISSION:
            # The trace names no caveat where it combines several.
            named = step.caveat_evaluation_info.caveat_name
            for caveat in [named] if named else subjects:
                yield from self._named.get(f"caveat {caveat}", ())
        for one in below:
            yield from self._in_trace(one, subjects.union(*(_NAMES(rule.part)[-1:] for rule in rules)))

    def _rules(self, definition: str, name: str) -> list[PolicyRule]:
        """The first is the rule as a whole."""
        return self._named.get(f"{definition}#{name}", [])

    def _aliases(self, definition: str, name: str) -> list[str]:
        """A permission may only name another. The trace then shows the last name of that chain, and no other."""
        chain = [name]
        while rules := self._rules(definition, chain[-1]):
            target = rules[0].meaning
            if not isinstance(target, str) or target in chain or not self._rules(definition, target):
                break
            chain.append(target)
        return chain

    def _is_operand(self, operand: str, resource: Any, below: Any) -> bool:
        """The trace of an arrow shows where it leads, and not the relation that it follows."""
        names = _NAMES(operand)
        if below.permission not in self._aliases(below.resource.object_type, names[-1]):
            return False
        is_same_object = below.resource.object_type == resource.object_type and set(
            below.resource.object_id.split(",")
        ).issubset(resource.object_id.split(","))
        if len(names) == 1:
            return is_same_object
        return not is_same_object and below.resource.object_type in self._subject_words(resource.object_type, names[0])

    def _subject_words(self, definition: str, relation: str) -> set[str]:
        """Returns the types and the caveats that a relation names."""
        meanings = (rule.meaning for rule in self._rules(definition, relation))
        return {word for kinds in meanings if isinstance(kinds, frozenset) for kind in kinds for word in kind.split()}


async def _stored_types(client: spicedb.SpiceDbClient, hop: _Hop) -> list[str]:
    """Returns the subject type of each such relationship, as the part of a rule."""
    wanted = v1.RelationshipFilter(
        resource_type=hop.kind,
        optional_resource_id=hop.resource,
        optional_relation=hop.relation,
        optional_subject_filter=v1.SubjectFilter(subject_type=hop.subject_kind, optional_subject_id=hop.subject),
    )
    call = v1.ReadRelationshipsRequest(consistency=client.snapshot.consistency, relationship_filter=wanted)
    try:
        found = [reply.relationship async for reply in client.permissions.ReadRelationships(call, **client.options)]
    except grpc.aio.AioRpcError as error:
        raise SeatrialError(f"SpiceDB gives no relationships ({spicedb.failure(error).error})") from None
    return list(map(_subject_type, found))


def _subject_type(relationship: Any) -> str:
    subject = relationship.subject
    text = subject.object.object_type + (":*" if subject.object.object_id == "*" else "")
    text += f"#{subject.optional_relation}" if subject.optional_relation else ""
    traits = [relationship.optional_caveat.caveat_name] if relationship.optional_caveat.caveat_name else []
    traits += ["expiration"] if relationship.HasField("optional_expires_at") else []
    return f"[{text} with {' and '.join(traits)}]" if traits else f"[{text}]"


async def tracer(policy: RunningPolicy) -> _SpiceDbTracer:
    return _SpiceDbTracer(policy)
