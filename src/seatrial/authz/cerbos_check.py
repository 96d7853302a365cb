"""Cerbos for `authz check`. Its HTTP side connects to its gRPC side, so it gets Unix sockets, and no others."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from seatrial.authz import cerbos
from seatrial.authz.cerbos_rules import MarkedService, marked
from seatrial.authz.compare import ask_all, requests_of_both
from seatrial.authz.coverage import RunningPolicy
from seatrial.authz.decisions import DecisionRequest, RequestEntry, exact_json
from seatrial.authz.engine import DecisionService, Endpoint
from seatrial.authz.launch import POLICY, TIMEOUT, EngineLaunch, StartedEngines, answers_at, changed_files, together
from seatrial.authz.policy_source import is_request_log
from seatrial.authz.report import finding_about
from seatrial.authz.request_files import RequestFile
from seatrial.model.document import Json, Location, as_dict
from seatrial.model.errors import InputError
from seatrial.model.findings import Finding
from seatrial.model.rules.authz import EXPECTATION_UNMET, POLICY_RULE_UNREACHED
from seatrial.model.text import join_names, pluralize, shorten
from seatrial.programs.scratch import short_socket_path

PROGRAM, PACKAGE = "cerbos", None
INSTALL = "Get the binary from Cerbos's releases, and put it on PATH or name it with --baseline-program."
VERSION_ARGUMENTS = ("--version",)
_ENVIRONMENT = {"CERBOS_NO_TELEMETRY": "1", "NO_COLOR": "1"}
_IS_SUITE = re.compile(r"_test\.(ya?ml|json)$", re.IGNORECASE).search
_TESTS_FAILED, _FAILURES = 4, ("RESULT_FAILED", "RESULT_ERRORED")
_REMARKS = ("title", "description", "$comment")
_IGNORES_SCHEMAS = "--set=schema.enforcement=none"


def is_input(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml", ".json"))


@contextlib.asynccontextmanager
async def start(
    baseline: EngineLaunch, candidate: EngineLaunch, requests: Sequence[RequestFile]
) -> AsyncIterator[StartedEngines]:
    _, tested = await together(_compile(baseline, runs_tests=False), _compile(candidate, candidate.uses_tests))
    is_changed = baseline.source.files != candidate.source.files
    async with contextlib.AsyncExitStack() as stack:
        old, new = await together(*(_policy(launch, is_changed, stack) for launch in (baseline, candidate)))
        entries = itertools.chain(requests_of_both(_tests(baseline), _tests(candidate)), _read(requests))
        schemas = functools.partial(_unreached_schemas, baseline, candidate, old, new)
        yield StartedEngines(old, new, entries, list(_failed_tests(candidate, tested)), unreached_data=schemas)


def _changed_schemas(baseline: EngineLaunch, candidate: EngineLaunch) -> list[str]:
    """A schema that comes or goes changes the policy that names it."""
    old, new = baseline.source.files, candidate.source.files
    changed = changed_files(baseline.source, candidate.source, lambda path: path.startswith("_schemas/"))
    return [
        path
        for path in changed
        if _IGNORES_SCHEMAS not in candidate.flags
        and path in old.keys() & new.keys()
        and _constraints(old[path]) != _constraints(new[path])
    ]


def _constraints(schema: bytes) -> bytes:
    def without_remarks(pairs: list[tuple[str, Any]]) -> Json:
        return {key: value for key, value in pairs if not (key in _REMARKS and isinstance(value, str))}

    try:
        return exact_json(json.loads(schema, object_pairs_hook=without_remarks))
    except (ValueError, RecursionError):
        return schema


async def _unreached_schemas(
    baseline: EngineLaunch,
    candidate: EngineLaunch,
    old: RunningPolicy,
    new: RunningPolicy,
    requests: Sequence[DecisionRequest],
) -> list[Finding]:
    """A validation error does not name its schema. So each schema is taken back in turn, on a server of its own."""
    if not (paths := _changed_schemas(baseline, candidate)):
        return []
    before, after = [await _validation_errors(side.service, requests) for side in (old, new)]
    differing = [request for request in requests if before[request.key] != after[request.key]]
    # An old schema may refer to one that is gone.
    schemas = {path: content for path, content in baseline.source.files.items() if path.startswith("_schemas/")}
    findings = []
    for number, path in enumerate(paths):
        if differing:
            candidate.write(f"schema{number}", {**schemas, **candidate.source.files, path: schemas[path]})
            async with contextlib.AsyncExitStack() as stack:
                errors = await _validation_errors(await _serve(candidate, f"schema{number}", stack), differing)
            if any(found != after[key] for key, found in errors.items()):
                continue
        message = "The schema is changed, and it refuses the same requests as before."
        fix = "Add a test or a request that only one version of the schema refuses."
        location = Location(candidate.source.shown(path))
        findings.append(
            finding_about("The schema", POLICY_RULE_UNREACHED, message, fix, location=location, variant="schema")
        )
    return findings


async def _validation_errors(service: DecisionService, requests: Sequence[DecisionRequest]) -> dict[bytes, Any]:
    answered = await ask_all(cerbos, service, requests, cerbos.CONCURRENCY)
    return {request.key: as_dict(answer.detail).get("validationErrors") for request, answer in answered}


def _tests(launch: EngineLaunch) -> Iterator[RequestEntry]:
    files = launch.source.request_files(lambda path: bool(_IS_SUITE(path)) or is_request_log(path))
    return _read(files if launch.uses_tests else [])


def _read(files: Sequence[RequestFile]) -> Iterator[RequestEntry]:
    return (entry for file in files if file.may_hold_requests for entry in cerbos.read(file, is_own_server=True))


async def _compile(launch: EngineLaunch, runs_tests: bool) -> Json:
    """Returns the results of the tests, if some fail. A server would only log what does not compile."""
    flags = ["--ignore-schemas"] if _IGNORES_SCHEMAS in launch.flags else []
    flags += ["--test-output=json"] if runs_tests else ["--skip-tests"]
    process = await launch.run(["compile", "--output=json", *flags, POLICY], _ENVIRONMENT)
    if not process.returncode:
        return {}
    faults: list[tuple[str, Json]] = []
    with contextlib.suppress(ValueError):
        printed = as_dict(json.loads(launch.output(process)))
        if process.returncode == _TESTS_FAILED:
            return printed
        groups = printed.values()
        faults = [(kind, as_dict(one)) for group in groups for kind, listed in as_dict(group).items() for one in listed]
    faults = [(kind, fault) for kind, fault in faults if fault and not kind.startswith("disabled")]
    if not faults:
        raise launch.failure(process)
    raise _compile_error(launch, *faults[0], len(faults) - 1)


def _failed_tests(launch: EngineLaunch, results: Json) -> Iterator[Finding]:
    """Cerbos's own run also knows a test's clock, its token and the outputs that it expects."""
    for suite in results.get("suites", []):
        name = launch.source.shown(suite["file"])
        if error := suite.get("error"):
            raise InputError(name, None, shorten(" ".join(error.split()), 400))
        for test in suite.get("testCases", []):
            failed = [
                f"{action['name']} on {resource['name']} by {principal['name']}"
                for principal in test.get("principals", [])
                for resource in principal.get("resources", [])
                for action in resource.get("actions", [])
                if as_dict(action.get("details")).get("result") in _FAILURES
            ]
            if failed:
                yield finding_about(
                    test["name"],
                    EXPECTATION_UNMET,
                    f"The test fails on the candidate, for {join_names(failed, 3)}.",
                    "Correct the policy or the test. `cerbos compile --verbose` shows why it fails.",
                    location=Location(name, _line_of_test(launch, suite["file"], test["name"])),
                    variant=test["name"],
                )


def _line_of_test(launch: EngineLaunch, path: str, name: str) -> int | None:
    records = (record for file in launch.source.request_files(path.__eq__) for record in file.records())
    for record in records:
        for index, test in enumerate(as_dict(record.data).get("tests", [])):
            if as_dict(test).get("name") == name:
                return record.line_of("tests", index)
    return None


def _compile_error(launch: EngineLaunch, kind: str, fault: Json, others: int) -> InputError:
    def field(*names: str) -> Any:
        spellings = (fault.get(one) for name in names for one in (name, re.sub("_(.)", lambda m: m[1].upper(), name)))
        return next(filter(None, spellings), None)

    path = field("file", "importing_file")
    position = as_dict(field("position") or as_dict(field("error_details")).get("position"))
    cause = field("description", "desc", "error") or f"{kind.replace('_', ' ')}: {exact_json(fault).decode()}"
    if other := field("other_file"):
        cause = f"{field('policy')} is also defined in {launch.source.shown(other)}"
    cause = shorten(" ".join(cause.split()), 400) + (f" (and {pluralize(others, 'more error')})" if others else "")
    if re.search(r'schema "(https?|file):', cause):
        cause += (
            f"; a policy under test can load only its own _schemas/, so copy it there or add --flag={_IGNORES_SCHEMAS}"
        )
    elif b"apiVersion" not in launch.source.files.get(path, b"apiVersion"):
        cause += "; if the file is no policy, --ignore it"
    return InputError(launch.source.shown(path) if path else launch.source.name, position.get("line"), cause)


async def _policy(launch: EngineLaunch, is_traced: bool, stack: contextlib.AsyncExitStack) -> RunningPolicy:
    files = launch.source.by_shown_name()
    if not (is_traced and (marks := marked(launch.source.files))):
        return RunningPolicy(files, await _serve(launch, POLICY, stack))
    launch.write("marked", {**launch.source.files, **marks})
    clients = await together(_serve(launch, POLICY, stack), _serve(launch, "marked", stack))
    return RunningPolicy(files, MarkedService(*clients))


async def _serve(launch: EngineLaunch, folder: str, stack: contextlib.AsyncExitStack) -> cerbos.CerbosClient:
    config = {
        "server": {"httpListenAddr": f"unix:{folder}.http", "grpcListenAddr": f"unix:{folder}.grpc"},
        "storage": {"driver": "disk", "disk": {"directory": folder, "watchForChanges": False}},
        "telemetry": {"disabled": True},
        # These two are as in a run of Cerbos's own tests.
        "schema": {"enforcement": "reject"},
        "auxData": {"jwt": {"disableVerification": True}},
    }
    (launch.folder / f"{folder}.yaml").write_bytes(exact_json(config))
    arguments = ["server", "--log-level=error", *launch.flags, f"--config={folder}.yaml"]
    process = launch.start(arguments, "unix", _ENVIRONMENT)
    stack.callback(process.kill)
    socket = stack.enter_context(short_socket_path(launch.folder / f"{folder}.http"))
    client = await stack.enter_async_context(cerbos.connect(Endpoint("localhost", timeout=TIMEOUT, socket=socket)))
    await launch.wait(process, lambda: answers_at(client, "/_cerbos/health"))
    return client
