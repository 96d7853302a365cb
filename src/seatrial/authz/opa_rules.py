"""The rules of a running OPA as it compiled them, and those whose body succeeds in its trace of a request."""

import bisect
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from seatrial.authz import rego
from seatrial.authz.coverage import PolicyRule, RuleTerms, RunningPolicy
from seatrial.authz.decisions import DecisionRequest, exact_json
from seatrial.authz.http import CallError
from seatrial.authz.opa import ALLOWING, OpaClient
from seatrial.model.document import Json, Location, as_dict
from seatrial.model.errors import SeatrialError

_EXPLAIN = {"explain": "full", "pretty": "true"}
_RULE_EXIT = re.compile(r"(.+?):(\d+) +(?:\| )+Exit (data\S+)(?: early)?").fullmatch
_STEPS = re.compile(r'[^."\[\]]+').findall
# The compiler numbers its variables across all modules, so an edit anywhere changes them.
_GENERATED_NAME = re.compile(rb'(?<="type":"var","value":")(__local\w+__|\$\d+)')
_LAYOUT_KEYS = frozenset({"annotations", "assign", "else", "generated", "index", "location", "name"})


class CompiledRule(NamedTuple):
    # It starts below `data`.
    path: rego.Path
    ast: Json
    module: str
    # The line of the rule, and that of each `else`.
    lines: list[int]
    is_test: bool

    @property
    def is_function(self) -> bool:
        return bool(self.ast["head"].get("args"))

    def references(self) -> Iterator[rego.Path]:
        """Yields the fixed steps of each reference in the rule, such as ("data", "authz", "allow")."""
        return map(_fixed_steps, _values(self.ast, "ref"))


def _values(ast: Any, kind: str) -> Iterator[Any]:
    """Yields the value of each term of a kind."""
    pending = [ast]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and node.get("type") == kind:
            yield node["value"]
        if isinstance(node, dict | list):
            pending += node.values() if isinstance(node, dict) else node


async def read_modules(service: OpaClient) -> list[Json]:
    try:
        modules = (await service.call("GET", "/v1/policies")).get("result")
    except CallError as error:
        raise SeatrialError(f"OPA does not list its policies ({error.answer.error})") from None
    if not isinstance(modules, list) or not all(as_dict(module).keys() >= {"id", "raw", "ast"} for module in modules):
        raise SeatrialError("OPA's list of policies is not understood")
    # They come in no fixed order.
    return sorted(modules, key=lambda module: module["id"])


def compiled_rules(modules: Sequence[Json]) -> list[CompiledRule]:
    rules = [rule for module in modules for rule in _rules_of(module)]
    # OPA serves a file of tests like any other, so what it adds to a rule of the policy is policy.
    served = {rule.path for rule in rules if not rule.is_test}
    # So is what the policy refers to, whatever its name and its file.
    pending = [rule for rule in rules if rule.path in served]
    while pending:
        references = {found[1:] for rule in pending for found in rule.references() if found[0] == "data"}
        used = {found[:end] for found in references for end in range(1, len(found) + 1)} - served
        pending = [rule for rule in rules if rule.path in used]
        served.update(rule.path for rule in pending)
    return [rule._replace(is_test=rule.path not in served) for rule in rules]


def _rules_of(module: Json) -> list[CompiledRule]:
    """OPA gives the rules in the order of the file, with no lines."""
    package = _fixed_steps(module["ast"]["package"]["path"])[1:]
    written: dict[str, list[list[int]]] = defaultdict(list)
    for name, lines in rego.top_level(rego.joined_lines(module["raw"])):
        written[name].append(lines)
    by_name: dict[str, list[tuple[rego.Path, Json]]] = defaultdict(list)
    for ast in module["ast"].get("rules") or []:
        steps = _fixed_steps(ast["head"]["ref"]) if "ref" in ast["head"] else (ast["head"]["name"],)
        by_name[steps[0]].append((steps, ast))
    rules = []
    for name, named in by_name.items():
        # One head can have several bodies. All the rules of that name then count as one place.
        places = written[name] if len(written[name]) == len(named) else (written[name][:1] or [[1]]) * len(named)
        for (steps, ast), lines in zip(named, places, strict=True):
            is_test = any(step.startswith(rego.TEST_PREFIXES) for step in steps)
            rules.append(CompiledRule(package + steps, ast, module["id"], lines, is_test))
    return [rule._replace(is_test=True) for rule in rules] if _is_test_code(module["id"], rules) else rules


def _is_test_code(module: str, rules: list[CompiledRule]) -> bool:
    """A folder named `test` may also hold the policy of a test environment. Fixtures read no input."""
    if not rego.is_test_file(module):
        return False
    reads_input = any(found[0] == "input" for rule in rules for found in rule.references())
    return module.endswith("_test.rego") or any(rule.is_test for rule in rules) or not reads_input


def _fixed_steps(terms: list[Json]) -> rego.Path:
    fixed = itertools.takewhile(lambda term: term["type"] == "string", terms[1:])
    return str(terms[0]["value"]), *(term["value"] for term in fixed)


class _OpaTracer:
    def __init__(self, policy: RunningPolicy, modules: list[Json]) -> None:
        self._service: OpaClient = policy.service
        files = {(posixpath.basename(name), content): name for name, content in policy.files.items()}
        shown: dict[str, Any] = {
            module["id"]: files.get((posixpath.basename(module["id"]), module["raw"].encode()), module["id"])
            for module in modules
        }
        self.rules: list[PolicyRule] = []
        # By name and module, in the order of their lines.
        self._placed: dict[rego.Path, dict[str, list[PolicyRule]]] = defaultdict(lambda: defaultdict(list))
        for compiled in compiled_rules(modules):
            for rule in [] if compiled.is_test else _branches(compiled, shown[compiled.module]):
                self.rules.append(rule)
                bisect.insort(self._placed[steps_of(rule.name)][compiled.module], rule, key=_line)

    async def reached(self, batch: Sequence[DecisionRequest]) -> list[PolicyRule]:
        exits: set[tuple[str, ...]] = set()
        for request in batch:
            try:
                trace = (await self._service.evaluate(request.body, _EXPLAIN)).get("explanation")
            except CallError as error:
                if error.status in (400, 500):  # The comparison reports a request that fails.
                    continue
                raise SeatrialError(f"OPA gives no trace ({error.answer.error})") from None
            exits.update(found.groups() for line in trace or [] if (found := _RULE_EXIT(str(line))))
        return [rule for file, line, name in exits for rule in self._at(file, int(line), name)]

    def _at(self, file: str, line: int, name: str) -> Iterator[PolicyRule]:
        # The trace shortens a long path, and leaves out the folder or the archive of a bundle.
        is_module = re.compile("(.*/)?" + ".*".join(map(re.escape, file.lstrip("/").split("...")))).fullmatch
        # The name goes on with the variables of the rule's head, if it has any.
        steps = steps_of(name)
        names = (steps[:end] for end in range(len(steps), 0, -1))
        for module, rules in itertools.chain.from_iterable(self._placed.get(one, {}).items() for one in names):
            if is_module(module):
                start = max((_line(rule) for rule in rules if _line(rule) <= line), default=None)
                yield from (rule for rule in rules if _line(rule) == start)


async def tracer(policy: RunningPolicy) -> _OpaTracer:
    return _OpaTracer(policy, await read_modules(policy.service))


def _branches(compiled: CompiledRule, file: str) -> Iterator[PolicyRule]:
    """Each `else` is a rule of its own, which also depends on those before it."""
    name, branch, meaning = ".".join(("data", *compiled.path)), compiled.ast, b""
    lines = itertools.chain(compiled.lines, itertools.repeat(compiled.lines[-1]))
    while branch:
        meaning += meaning_of(branch)
        terms = None if compiled.path[-1] in ALLOWING else _terms(branch.get("body"))
        yield PolicyRule(name, meaning, Location(file, next(lines)), terms=terms)
        branch = branch.get("else", {})


def _terms(body: Any) -> RuleTerms:
    fields = (path for path in map(_fixed_steps, _values(body, "ref")) if path[0] in ("input", "data"))
    return RuleTerms(frozenset(fields), frozenset(_values(body, "string")))


def meaning_of(ast: Json) -> bytes:
    numbers: dict[bytes, int] = {}
    text = exact_json(_without_layout(ast))
    return _GENERATED_NAME.sub(lambda found: b"$%d" % numbers.setdefault(found[0], len(numbers)), text)


def _without_layout(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_without_layout, node))
    if not isinstance(node, dict):
        return node
    return {key: _without_layout(value) for key, value in node.items() if key not in _LAYOUT_KEYS}


def steps_of(name: str) -> rego.Path:
    """Takes `data.a["b-c"]` and `data.a.b-c` alike."""
    return tuple(_STEPS(name))


def _line(rule: PolicyRule) -> int:
    return rule.location.line or 0
