"""Takes the requests out of Rego tests by running them.

A copy of each test prints the values of its `with` modifiers, so fixtures, helpers and loops all work. What a test
asserts is not read. If it passes on the candidate and not on the baseline, it approves the candidate's decisions.
"""

import base64
import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seatrial.authz import compare, opa, rego
from seatrial.authz.decisions import (
    ABSENT,
    SKIPPED,
    UNIT_TEST,
    DecisionRequest,
    DecisionResult,
    RequestEntry,
    SkippedRequest,
)
from seatrial.authz.launch import TIMEOUT, EngineExitedError, EngineLaunch, together
from seatrial.authz.opa_rules import CompiledRule, meaning_of, steps_of
from seatrial.authz.report import finding_about
from seatrial.model.document import Json, Location, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.rules.authz import EXPECTATION_UNMET
from seatrial.model.text import shorten

_MARK = "seatrial-request"
_MOCKS_A_FUNCTION = SkippedRequest("testsThatReplaceFunctions")
_STARTS = ("\n", ";", "if", "|", "else")
_ENDS = ("\n", ";", "with", "else")
_SYNTAX_FLAGS = ("--v0-compatible", "--v1-compatible", "--bundle", "-b")


class ServedPolicy(NamedTuple):
    launch: EngineLaunch
    client: opa.OpaClient
    rules: list[CompiledRule]

    def test_files(self) -> dict[str, bytes]:
        served = {self.path_of(rule.module) for rule in self.rules if not rule.is_test}
        files = self.launch.source.files
        return {path: content for path, content in files.items() if rego.is_test_file(path) and path not in served}

    def shown(self, rule: CompiledRule) -> str:
        return self.launch.source.shown(self.path_of(rule.module))

    def path_of(self, module: str) -> str:
        """OPA puts the folder before a file's path, and for a bundle it may do so twice."""
        steps = module.split("/")
        paths = ("/".join(steps[start:]) for start in range(1, len(steps)))
        return next((path for path in paths if path in self.launch.source.files), module)


@dataclass
class TestRequests:
    old: list[RequestEntry] = field(default_factory=list)
    new: list[RequestEntry] = field(default_factory=list)
    failures: list[Finding] = field(default_factory=list)


class _Statement(NamedTuple):
    decisions: list[rego.Path]
    # What each `with` replaces. It is empty if one puts a function in place, which no request can carry.
    targets: list[rego.Path]


class _TestRun(NamedTuple):
    name: str
    location: Location
    # It is empty if the test passed.
    failure: str
    entries: list[RequestEntry]


def bundle_flag(launch: EngineLaunch) -> list[str]:
    return ["--bundle"] if ".manifest" in launch.source.files else []


async def requests_of_tests(baseline: ServedPolicy, candidate: ServedPolicy) -> TestRequests:
    old, new = await together(_run_tests(baseline), _run_tests(candidate))
    passing_before = await _passing_on_baseline(baseline, candidate)
    if passing_before is None:
        # The baseline's own run then speaks for the tests that stay as they are.
        kept = {name for name, _ in _meanings(baseline) & _meanings(candidate)}
        passing_before = {test.name for test in old if not test.failure and test.name.partition("#")[0] in kept}
    requests = [entry for test in new for entry in test.entries if isinstance(entry, DecisionRequest)]
    answers = [await compare.ask_all(opa, side.client, requests, opa.CONCURRENCY) for side in (baseline, candidate)]
    before, after = ({request.key: answer for request, answer in answered} for answered in answers)
    found = TestRequests([entry for test in old for entry in test.entries])
    for test in new:
        if test.failure:
            fix = "Correct the policy or the test. `opa test --verbose` shows where it fails."
            found.failures.append(
                finding_about(
                    test.name, EXPECTATION_UNMET, test.failure, fix, location=test.location, variant=test.name
                )
            )
        for entry in test.entries:
            if isinstance(entry, DecisionRequest) and not test.failure:
                expect = _approved(before[entry.key], after[entry.key], test.name in passing_before)
                found.new.append(entry._replace(expect=expect))
            else:
                found.new.append(entry)
    return found


def _approved(baseline: DecisionResult, candidate: DecisionResult, passes_on_baseline: bool) -> Any:
    """Returns the `expect` of a request whose test passes on the candidate."""
    # A test cannot tell a denial from a rule that is not there yet.
    is_new_denial = baseline.value is ABSENT and not candidate.allows
    if candidate.error or (passes_on_baseline and not is_new_denial):
        return ABSENT
    return False if candidate.value is ABSENT else candidate.value


def _meanings(policy: ServedPolicy) -> set[tuple[str, bytes]]:
    return {(".".join(("data", *rule.path)), meaning_of(rule.ast)) for rule in policy.rules if rule.is_test}


async def _passing_on_baseline(baseline: ServedPolicy, candidate: ServedPolicy) -> set[str] | None:
    """Runs the candidate's tests on the baseline's policy. Returns None if they are the same, or do not compile."""
    old, old_tests = baseline.launch.source.files, baseline.test_files()
    mixed = {path: content for path, content in old.items() if path not in old_tests} | candidate.test_files()
    if mixed == old:
        return None
    try:
        return {_name(result) for result in await _opa_test(baseline.launch, "mixed", mixed) if not _failure(result)}
    except EngineExitedError:
        return None


async def _opa_test(launch: EngineLaunch, folder: str, files: Mapping[str, bytes]) -> list[Json]:
    launch.write(folder, files)
    flags = [flag for flag in launch.flags if flag.partition("=")[0] in _SYNTAX_FLAGS]
    process = await launch.run(["test", "--format=json", f"--timeout={TIMEOUT}s", *flags, *bundle_flag(launch), folder])
    try:
        return list(map(as_dict, json.loads(launch.output(process)) or []))
    except ValueError:
        raise launch.failure(process) from None


async def _run_tests(policy: ServedPolicy) -> list[_TestRun]:
    launch, statements = policy.launch, list[_Statement]()
    if not any(step.startswith(rego.TEST_PREFIXES) for rule in policy.rules for step in rule.path):
        return []
    files, names = dict(launch.source.files), _RuleNames(policy.rules)
    for path in sorted({policy.path_of(rule.module) for rule in policy.rules if rule.is_test}):
        files[path] = _TestFile(files[path].decode(), names).printing(statements).encode()
    try:
        results = await _opa_test(launch, "printing", files)
    except EngineExitedError as error:
        raise SeatrialError(f"{error}; to leave the tests out, give --requests and --no-tests") from None
    # OPA also runs a rule of the policy that is only named like a test.
    served = {".".join(("data", *rule.path)) for rule in policy.rules if not rule.is_test}
    runs = []
    for result in sorted((result for result in results if _name(result) not in served), key=_name):
        place = as_dict(result.get("location"))
        location = Location(launch.source.shown(policy.path_of(place.get("file", ""))), place.get("row"))
        printed = base64.b64decode(result.get("output") or "").decode(errors="replace")
        entries = list(_entries(printed, statements, location)) or [SKIPPED if result.get("skip") else UNIT_TEST]
        runs.append(_TestRun(_name(result), location, _failure(result), entries))
    return runs


def _name(result: Json) -> str:
    return ".".join(steps_of(f"{result.get('package')}.{result.get('name')}"))


def _failure(result: Json) -> str:
    if error := result.get("error"):
        return f"The test fails on the candidate: {shorten(str(as_dict(error).get('message', error)), 300)}."
    return "The test fails on the candidate." if result.get("fail") else ""


def _entries(printed: str, statements: Sequence[_Statement], location: Location) -> Iterator[RequestEntry]:
    values: dict[int, dict[int, Any]] = defaultdict(dict)
    for line in printed.split("\n"):
        match line.split(" ", 3):
            case [mark, number, slot, text] if mark == _MARK and text != "<undefined>":
                statement, given = statements[int(number)], values[int(number)]
                given[int(slot)] = json.loads(text)
            case _:
                continue
        if not statement.targets:
            yield _MOCKS_A_FUNCTION
        elif int(slot) == len(statement.targets) - 1 and len(given) == len(statement.targets):
            body = _body(statement.targets, given)
            for path in statement.decisions:
                yield DecisionRequest({"path": "/".join(path)} | body, location.file or "", location.line)


def _body(targets: Sequence[rego.Path], values: Mapping[int, Any]) -> Json:
    body: Json = {}
    for slot, (first, *steps) in enumerate(targets):
        if first == "input":
            body["input"] = _replaced(body.get("input"), steps, values[slot])
        else:
            name = first + "".join(f".{step}" if step.isidentifier() else f"[{json.dumps(step)}]" for step in steps)
            body.setdefault("with", {})[name] = values[slot]
    return body


def _replaced(document: Any, steps: Sequence[str], value: Any) -> Any:
    if not steps:
        return value
    members = as_dict(document)
    return members | {steps[0]: _replaced(members.get(steps[0]), steps[1:], value)}


class _RuleNames:
    def __init__(self, rules: Sequence[CompiledRule]) -> None:
        self._rules: dict[rego.Path, list[CompiledRule]] = defaultdict(list)
        for rule in rules:
            self._rules[rule.path].append(rule)
        self._above = {rule.path[:end] for rule in rules for end in range(1, len(rule.path))}
        self._above_policy = {rule.path[:end] for rule in rules if not rule.is_test for end in range(1, len(rule.path))}
        self.decisions = functools.cache(self._decisions)

    def at(self, path: rego.Path) -> list[CompiledRule]:
        """Returns the rules that define `path`, or a document that holds it."""
        return next((self._rules[path[:end]] for end in range(len(path), 0, -1) if path[:end] in self._rules), [])

    def exists(self, path: rego.Path) -> bool:
        return path in self._rules or path in self._above

    def _decisions(self, path: rego.Path) -> list[rego.Path]:
        """A client can ask for no function, and for no helper of the tests. A helper stands for what it asks."""
        rules = self.at(path)
        if not rules:
            return [path] if path in self._above_policy else []
        if not rules[0].is_test:
            return [] if rules[0].is_function else [path]
        used = {found[1:] for rule in rules for found in rule.references() if found[0] == "data"}
        return [decision for other in sorted(used) if self.at(other) is not rules for decision in self.decisions(other)]


class _TestFile:
    def __init__(self, text: str, names: _RuleNames) -> None:
        self._text, self._names, self._tokens = text, names, rego.joined_lines(text)
        self._words = words = [token.text for token in self._tokens] + ["\n"] * 4
        self._package = rego.reference(words, words.index("package") + 1)[0]
        self._imports: dict[str, rego.Path] = {}
        for at in (at for at, word in enumerate(words) if word == "import"):
            path, end = rego.reference(words, at + 1)
            if path[0] in ("data", "input"):
                self._imports[words[end + 1] if words[end] == "as" else path[-1]] = path

    def printing(self, statements: list[_Statement]) -> str:
        """Returns the text with a print around each value of a `with`, and adds what they belong to."""
        inserts, seen = [], set[int]()
        for at, word in enumerate(self._words):
            if word != "with" or at in seen:
                continue
            modifiers = list(self._modifiers(at))
            seen.update(end for _, _, end in modifiers)
            if not modifiers or not (decisions := self._decisions(at)):
                continue
            values = [(start, end) for _, start, end in modifiers if not self._is_function(start, end)]
            targets = [target for target, _, _ in modifiers] if len(values) == len(modifiers) else []
            for slot, (start, end) in enumerate(values):
                name, last = f"seatrial_{len(statements)}_{slot}", self._tokens[end - 1]
                shown = f'print("{_MARK} {len(statements)} {slot}", json.marshal({name}))'
                inserts.append((self._tokens[start].offset, f"[{name} | {name} := "))
                inserts.append((last.offset + len(last.text), f"; {shown}][_]"))
            statements.append(_Statement(decisions, targets))
        pieces, done = [], 0
        for offset, inserted in sorted(inserts):
            pieces += [self._text[done:offset], inserted]
            done = offset
        return "".join([*pieces, self._text[done:]])

    def _modifiers(self, at: int) -> Iterator[tuple[rego.Path, int, int]]:
        """Yields the target of each `with` of a statement, and where its value starts and ends."""
        words = self._words
        while words[at] == "with":
            target, start = rego.reference(words, at + 1)
            if words[start] != "as":
                return
            at, depth = start + 1, 0
            while at < len(self._tokens) and (depth or words[at] not in (*_ENDS, *rego.CLOSING)):
                depth += (words[at] in rego.OPENING) - (words[at] in rego.CLOSING)
                at += 1
            yield target if target[0] == "input" else self._resolved(target), start + 1, at

    def _decisions(self, end: int) -> list[rego.Path]:
        words, start, depth = self._words, end, 0
        while start and (depth or words[start - 1] not in (*_STARTS, *rego.OPENING)):
            start -= 1
            depth += (words[start] in rego.CLOSING) - (words[start] in rego.OPENING)
        named = [at for at in range(start, end) if rego.is_name(words[at]) and words[at - 1] != "."]
        paths = [self._resolved(rego.reference(words, at)[0]) for at in named if words[at + 1] != ":="]
        decisions = (decision for path in paths if path[0] == "data" for decision in self._askable(path[1:]))
        return list(dict.fromkeys(decisions))

    def _askable(self, path: rego.Path) -> Iterator[rego.Path]:
        """A test may look into a result, as with `deny["text"]`. A client asks for the whole of it."""
        for decision in self._names.decisions(path):
            rules = self._names.at(decision)
            yield rules[0].path if rules else decision

    def _resolved(self, path: rego.Path) -> rego.Path:
        if path[0] in self._imports:
            return self._imports[path[0]] + path[1:]
        return ("data", *self._package, *path) if self._names.exists((*self._package, path[0])) else path

    def _is_function(self, start: int, end: int) -> bool:
        path, after = rego.reference(self._words, start)
        if after != end or not rego.is_name(self._words[start]):
            return False
        first, *steps = self._resolved(path)
        if first == "data":
            return any(rule.is_function for rule in self._names.at(tuple(steps)))
        # A name that the file uses nowhere else is that of a built-in function.
        is_literal = first in ("true", "false", "null", "input")
        return not is_literal and sum(word.partition(".")[0] == first for word in self._words) == 1
