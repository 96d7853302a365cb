"""OPA for `authz check`. It can listen on loopback, and can connect nowhere."""

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import replace

from seatrial.authz import opa, opa_data, opa_tests, rego
from seatrial.authz.compare import requests_of_both
from seatrial.authz.coverage import RunningPolicy
from seatrial.authz.decisions import DecisionRequest, RequestEntry
from seatrial.authz.engine import Endpoint, read_all
from seatrial.authz.launch import (
    POLICY,
    TIMEOUT,
    EngineExitedError,
    EngineLaunch,
    StartedEngines,
    answers_at,
    together,
)
from seatrial.authz.opa_rules import CompiledRule, compiled_rules, read_modules, steps_of
from seatrial.authz.policy_source import is_request_log
from seatrial.authz.report import finding_about
from seatrial.authz.request_files import RequestFile
from seatrial.model.document import Location
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.findings import Finding, Severity
from seatrial.model.rules.authz import COMPARISON_INCOMPLETE, DECISION_CHANGED
from seatrial.model.text import join_names, pluralize, shorten
from seatrial.sandbox.control_plane import free_port

PROGRAM, PACKAGE, INSTALL = "opa", "opa", ""
VERSION_ARGUMENTS = ("version",)
_FAULT = re.compile(rf"(?:^|(?<=\s))/?{POLICY}/(.+?\.(?:rego|json|ya?ml))(?::(\d+))?: (.*)", re.MULTILINE)
# Where these fail or find nothing, a rule is undefined on both sides alike.
_OUTSIDE = frozenset({("http", "send"), ("net", "lookup_ip_addr"), ("opa", "runtime")})


def is_input(path: str) -> bool:
    return path.endswith((".rego", ".manifest", ".tar.gz", *opa_data.SUFFIXES))


@contextlib.asynccontextmanager
async def start(
    baseline: EngineLaunch, candidate: EngineLaunch, requests: Sequence[RequestFile]
) -> AsyncIterator[StartedEngines]:
    async with contextlib.AsyncExitStack() as stack:
        old, new = await together(_serve(baseline, stack), _serve(candidate, stack))
        entries: Iterator[RequestEntry] = read_all(opa, requests)
        findings, review = list(opa_data.unread_changes(old, new)), _Review(new)
        if candidate.uses_tests:
            tests = await opa_tests.requests_of_tests(old, new)
            logs = [read_all(opa, side.source.request_files(is_request_log)) for side in (baseline, candidate)]
            own = requests_of_both(itertools.chain(tests.old, logs[0]), itertools.chain(tests.new, logs[1]))
            entries = itertools.chain(own, entries)
            findings += tests.failures
        policies = (RunningPolicy(side.launch.source.by_shown_name(), side.client) for side in (old, new))
        data = functools.partial(opa_data.unreached_data, old, new)
        yield StartedEngines(
            next(policies), next(policies), review.noting(entries), findings, [], review.findings, data
        )


async def _serve(launch: EngineLaunch, stack: contextlib.AsyncExitStack) -> opa_tests.ServedPolicy:
    address = f"127.0.0.1:{free_port()}"
    ours = ["--server", f"--addr={address}", "--skip-version-check", "--log-level=error"]
    process = launch.start(["run", *launch.flags, *ours, *opa_tests.bundle_flag(launch), POLICY], "listen")
    client = await stack.enter_async_context(opa.connect(Endpoint(address, timeout=TIMEOUT)))
    try:
        await launch.wait(process, lambda: answers_at(client, "/health"))
    except EngineExitedError as error:
        raise _load_error(launch, error) from None
    return opa_tests.ServedPolicy(launch, client, compiled_rules(await read_modules(client)))


def _load_error(launch: EngineLaunch, error: EngineExitedError) -> SeatrialError:
    faults = _FAULT.findall(error.log)
    if not faults:
        return error
    path, line, cause = faults[0]
    more = f" (and {pluralize(len(faults) - 1, 'more error')})" if faults[1:] else ""
    advice = ""
    if "keyword is required" in cause:
        advice = "; for Rego from before OPA 1.0, add --flag=--v0-compatible"
    elif not path.endswith(".rego"):
        advice = "; OPA loads each JSON and YAML file as data, so --ignore those that are none"
    return InputError(launch.source.shown(path), int(line) if line else None, shorten(cause, 400) + more + advice)


class _Review:
    def __init__(self, policy: opa_tests.ServedPolicy) -> None:
        self._policy = policy
        # Each is a decision's path, and the names that its request replaces.
        self._asked: set[tuple[str, tuple[str, ...]]] = set()

    def noting(self, entries: Iterable[RequestEntry]) -> Iterator[RequestEntry]:
        for entry in entries:
            if isinstance(entry, DecisionRequest):
                self._asked.add((entry.body["path"], tuple(entry.body.get("with", ()))))
            yield entry

    def findings(self, compared: list[Finding]) -> list[Finding]:
        reworded: dict[str, list[Finding]] = defaultdict(list)
        kept: list[Finding] = []
        for finding in compared:
            (reworded[finding.extra["request"]["path"]] if _is_reworded(finding) else kept).append(finding)
        for path, (first, *others) in reworded.items():
            tests = pluralize(len(others) + 1, "request")
            message = f"It denies {tests} of the tests as before, in other words. {first.message}"
            fix = "Check that no client reads these texts."
            merged = finding_about(path, DECISION_CHANGED, message, fix, location=first.location, variant=path)
            kept.append(replace(merged, severity=Severity.WARNING))
        return kept + list(self._outside_calls())

    def _outside_calls(self) -> Iterator[Finding]:
        rules = [(rule, set(rule.references())) for rule in self._policy.rules if not rule.is_test]
        if all(_OUTSIDE.isdisjoint(used) for _, used in rules):
            return
        calls = {call for path, mocks in self._asked for call in _calls_below(rules, path, set(map(steps_of, mocks)))}
        if calls:
            first, functions = rules[min(calls)[0]][0], sorted({".".join(function) for _, function in calls})
            yield finding_about(
                ".".join(("data", *first.path)),
                COMPARISON_INCOMPLETE,
                f"Some requests depend on {join_names(functions)}, which get nothing from outside here.",
                "Replace what they fetch in the tests, or compare two running services with `seatrial authz compare`.",
                location=Location(self._policy.shown(first), first.lines[0]),
                variant="outside",
            )


def _calls_below(
    rules: list[tuple[CompiledRule, set[rego.Path]]], path: str, mocks: set[rego.Path]
) -> Iterator[tuple[int, rego.Path]]:
    """Yields each function that looks outside and that a decision depends on, with the place of its caller."""
    pending, seen = [("data", *path.split("/"))], set[rego.Path]()
    while pending:
        reference = pending.pop()
        if reference in seen or any(reference[: len(mock)] == mock for mock in mocks):
            continue
        seen.add(reference)
        for index, (rule, used) in enumerate(rules):
            if all(ours == theirs for ours, theirs in zip(rule.path, reference[1:], strict=False)):
                yield from ((index, function) for function in used & _OUTSIDE - mocks)
                pending += (found for found in used if found[0] == "data")


def _is_reworded(finding: Finding) -> bool:
    """A test that counts the reasons for a denial passes whatever they say, so it has no way to approve new words."""
    if finding.rule != DECISION_CHANGED.name or not str(finding.location and finding.location.file).endswith(".rego"):
        return False
    old, new = (finding.extra[side].get("decision") for side in ("baseline", "candidate"))
    is_denial = finding.extra["request"]["path"].rpartition("/")[2] in opa.DENYING
    return is_denial and isinstance(old, list) and isinstance(new, list) and len(old) == len(new)
