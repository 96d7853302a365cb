"""The rules of an OpenFGA model that a check reaches. OpenFGA has no trace, so they follow from its stored tuples.

A rule takes effect if it lies on a chain of tuples from the check's object to its user. That also holds for what
`but not` takes away. A chain counts even if a condition, `and` or `but not` then denies the check.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from seatrial.authz.coverage import PolicyRule, RunningPolicy
from seatrial.authz.decisions import DecisionRequest, exact_json
from seatrial.authz.openfga import OpenFgaClient, Store
from seatrial.authz.openfga_datastore import MOST_READ, calling, read_reachable, sent_with
from seatrial.authz.openfga_model import COMPUTED, FROM, Model, operands, read_model, relation_of, type_of, user_type_of
from seatrial.authz.openfga_requests import TupleIndex, is_check
from seatrial.authz.request_files import in_memory
from seatrial.model.document import Json, Location
from seatrial.model.errors import SeatrialError

# A rule's name, and one of its parts.
_Part = tuple[str, str]


class _Step(NamedTuple):
    # A userset such as `team:writers#member`, or a user.
    to: str
    parts: list[_Part]


@dataclass(frozen=True)
class _Tracer:
    client: OpenFgaClient
    model: Model
    by_part: dict[_Part, PolicyRule]

    @property
    def rules(self) -> Sequence[PolicyRule]:
        return list(self.by_part.values())

    async def reached(self, batch: Sequence[DecisionRequest]) -> list[PolicyRule]:
        parts: set[_Part] = set()
        with calling("read the tuples"):
            for name, indexes in self.client.by_store(batch).items():
                store, requests = await self.client.pinned(name), [batch[index] for index in indexes]
                if store.model.digest != self.model.digest:
                    continue
                requests = await _as_checks(store, requests)
                stored = TupleIndex(await read_reachable(store, [self.model], requests, MOST_READ))
                for request in requests:
                    parts |= _reached(self.model, [stored, TupleIndex(sent_with([request]))], request.body)
        return [self.by_part[part] for part in parts & self.by_part.keys()]


async def tracer(policy: RunningPolicy) -> _Tracer:
    client: OpenFgaClient = policy.service
    with calling("read the model"):
        model = (await client.pinned(client.store)).model
    source = Model({}, next(iter(policy.files), ""))
    with contextlib.suppress(SeatrialError):
        source = read_model(in_memory(policy.files), "the policy")
    rules = {}
    for name, rule in model.rules.items():
        location = source.locations.get(name, Location(source.file))
        # A type decides nothing by itself.
        if rule:
            rules[name, ""] = PolicyRule(name, exact_json(rule), location)
        for part, contexts in parts_of(rule).items():
            rules[name, part] = PolicyRule(name, frozenset(contexts), location, part)
    return _Tracer(client, model, rules)


async def _as_checks(store: Store, requests: list[DecisionRequest]) -> list[DecisionRequest]:
    """A list query stands for a check of each name in its answer."""
    checks = [request for request in requests if is_check(request.body)]
    for query in (request for request in requests if not is_check(request.body)):
        answer, key = await store.ask_one(query), "object" if "type" in query.body else "user"
        body = {name: value for name, value in query.body.items() if name not in ("type", "user_type")}
        checks += [query._replace(body=body | {key: name}) for name in (answer.value if answer.allows else [])]
    return checks


def parts_of(rule: Json) -> dict[str, set[str]]:
    """Returns each type and each operand of a relation, with the contexts in which it stands."""
    parts: dict[str, set[str]] = {f"[{user_type}]": set() for user_type in rule.get("users", ())}
    for operand, context in _in_context(rule.get("rewrite", {}), ""):
        parts.setdefault(operand, set()).add(context)
    return parts


def _in_context(rewrite: Json, context: str) -> Iterator[tuple[str, str]]:
    """The context says which `and` an operand is in, and which `but not` takes it away."""
    for kind, content in rewrite.items():
        if kind in (COMPUTED, FROM):
            yield _operand_name(kind, content), context
        elif kind == "difference":
            yield from _in_context(content["base"], context)
            yield from _in_context(content["subtract"], f"{context}-")
        elif kind in ("union", "intersection"):
            for child in content["child"]:
                yield from _in_context(child, context if kind == "union" else f"{context}&")


def _operand_name(kind: str, leaf: Json) -> str:
    return f"{leaf[COMPUTED]['relation']} from {leaf['tupleset']['relation']}" if kind == FROM else leaf["relation"]


def _reached(model: Model, tuples: list[TupleIndex], check: Json) -> set[_Part]:
    """Walks from the object as far as tuples lead, and then back from the user."""
    arrivals: dict[str, list[tuple[str, _Step]]] = defaultdict(list)
    pending = [start := f"{check['object']}#{check['relation']}"]
    while pending:
        userset = pending.pop()
        for step in _steps(model, tuples, userset):
            if "#" in step.to and step.to != start and step.to not in arrivals:
                pending.append(step.to)
            arrivals[step.to].append((userset, step))
    parts: set[_Part] = set()
    pending = [check["user"]] if "#" in check["user"] else [check["user"], f"{type_of(check['user'])}:*"]
    while pending:
        for userset, step in arrivals.pop(pending.pop(), ()):
            parts.update(step.parts)
            pending.append(userset)
    return parts


def _steps(model: Model, tuples: list[TupleIndex], userset: str) -> Iterator[_Step]:
    target, _, relation = userset.partition("#")
    name = f"{type_of(target)}#{relation}"
    own = [one for index in tuples for one in index.by_object.get(target, ()) if model.admits(one)]
    for kind, leaf in operands(model.rules.get(name, {}).get("rewrite", {})):
        if kind == COMPUTED:
            yield _Step(f"{target}#{leaf['relation']}", [(name, ""), (name, _operand_name(kind, leaf))])
        elif kind == FROM:
            for one in own:
                if one["relation"] == leaf["tupleset"]["relation"]:
                    parts = [(name, ""), (name, _operand_name(kind, leaf)), *_parts_of_tuple(one)]
                    yield _Step(f"{one['user']}#{leaf[COMPUTED]['relation']}", parts)
        else:
            yield from (_Step(one["user"], _parts_of_tuple(one)) for one in own if one["relation"] == relation)


def _parts_of_tuple(relationship: Json) -> list[_Part]:
    name = relation_of(relationship)
    parts = [(name, ""), (name, f"[{user_type_of(relationship)}]")]
    if condition := relationship.get("condition"):
        parts.append((f"condition {condition['name']}", ""))
    return parts
