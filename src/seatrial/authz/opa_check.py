"""OPA for `authz check`. It can listen on loopback, and can connect nowhere."""

import contextlib
import itertools
import re
from collections.abc import AsyncIterator, Iterator, Sequence

from seatrial.authz import opa, opa_tests
from seatrial.authz.compare import requests_of_both
from seatrial.authz.coverage import RunningPolicy
from seatrial.authz.decisions import RequestEntry
from seatrial.authz.engine import Endpoint, read_all
from seatrial.authz.launch import (
    POLICY,
    TIMEOUT,
    EngineExitedError,
    EngineLaunch,
    StartedEngines,
    answers_at,
    changed_data,
    together,
)
from seatrial.authz.opa_rules import compiled_rules, read_modules
from seatrial.authz.policy_source import is_request_log
from seatrial.authz.report import finding_about
from seatrial.authz.request_files import RequestFile
from seatrial.model.document import Location
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.rules.authz import COMPARISON_INCOMPLETE
from seatrial.model.text import pluralize, shorten

PROGRAM, PACKAGE, INSTALL = "opa", "opa", ""
VERSION_ARGUMENTS = ("version",)
_DATA = (".json", ".yaml", ".yml")
_FAULT = re.compile(rf"(?:^|(?<=\s))/?{POLICY}/(.+?\.(?:rego|json|ya?ml))(?::(\d+))?: (.*)", re.MULTILINE)
# Where these fail or find nothing, a rule is undefined on both sides alike.
_OUTSIDE = frozenset({("http", "send"), ("net", "lookup_ip_addr"), ("opa", "runtime")})


def is_input(path: str) -> bool:
    return path.endswith((".rego", ".manifest", *_DATA))


@contextlib.asynccontextmanager
async def start(
    baseline: EngineLaunch, candidate: EngineLaunch, requests: Sequence[RequestFile]
) -> AsyncIterator[StartedEngines]:
    async with contextlib.AsyncExitStack() as stack:
        old, new = await together(_serve(baseline, stack), _serve(candidate, stack))
        entries: Iterator[RequestEntry] = read_all(opa, requests)
        findings = list(_outside_calls(new))
        if candidate.uses_tests:
            tests = await opa_tests.requests_of_tests(old, new)
            logs = [read_all(opa, side.source.request_files(is_request_log)) for side in (baseline, candidate)]
            own = requests_of_both(itertools.chain(tests.old, logs[0]), itertools.chain(tests.new, logs[1]))
            entries = itertools.chain(own, entries)
            findings += tests.failures
        policies = (RunningPolicy(side.launch.source.by_shown_name(), side.client) for side in (old, new))
        data = changed_data(baseline.source, candidate.source, lambda path: path.endswith(_DATA))
        yield StartedEngines(next(policies), next(policies), entries, findings, data)


async def _serve(launch: EngineLaunch, stack: contextlib.AsyncExitStack) -> opa_tests.ServedPolicy:
    address = f"127.0.0.1:{launch.port()}"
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


def _outside_calls(policy: opa_tests.ServedPolicy) -> Iterator[Finding]:
    for rule in policy.rules:
        for function in [] if rule.is_test else sorted(_OUTSIDE.intersection(rule.references())):
            name = ".".join(("data", *rule.path))
            yield finding_about(
                name,
                COMPARISON_INCOMPLETE,
                f"It calls {'.'.join(function)}, which reaches nothing here, so it may decide otherwise in use.",
                "Compare two running services with `seatrial authz compare`.",
                location=Location(policy.shown(rule), rule.lines[0]),
                variant=f"{name} {function} {rule.lines[0]}",
            )
