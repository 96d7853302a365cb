"""Runs OpenFGA for `authz check`: in memory, with one store that holds the tuples of the policy's store files."""

import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator, Iterable, Sequence

from seatrial.authz import openfga
from seatrial.authz.compare import requests_of_both
from seatrial.authz.coverage import RunningPolicy
from seatrial.authz.datastore import SchemaRefusedError
from seatrial.authz.decisions import DecisionRequest
from seatrial.authz.engine import Endpoint, read_all
from seatrial.authz.http import JsonClient
from seatrial.authz.launch import TIMEOUT, EngineLaunch, StartedEngines, answers_at
from seatrial.authz.openfga import OpenFgaClient
from seatrial.authz.openfga_datastore import calling, create_store, write_model, write_tuples
from seatrial.authz.openfga_model import Model, models_in, read_model, store_files
from seatrial.authz.openfga_requests import TUPLE_KEY, tuples_of
from seatrial.authz.policy_source import PolicySource, is_request_log
from seatrial.authz.request_files import RequestFile, in_memory
from seatrial.authz.unread import unread_finding
from seatrial.model.errors import InputError
from seatrial.model.findings import Finding
from seatrial.sandbox.control_plane import free_port

PROGRAM, PACKAGE = "openfga", None
INSTALL = "Get it from OpenFGA's releases, or with `go install github.com/openfga/openfga/cmd/openfga@VERSION`."
VERSION_ARGUMENTS = ["version"]
_WITH_TUPLES, _EMPTY = "tuples", "tests"


def is_input(path: str) -> bool:
    return path.endswith((".fga", "fga.mod", ".json", ".yaml", ".yml", ".csv"))


class _LocalClient(OpenFgaClient):
    def store_of(self, request: DecisionRequest) -> str:
        """A test brings its own tuples, and must not meet those of another file. A log's stores do not exist here."""
        return _EMPTY if "tuples" in request.body else _WITH_TUPLES


@contextlib.asynccontextmanager
async def start(
    baseline: EngineLaunch, candidate: EngineLaunch, requests: Sequence[RequestFile]
) -> AsyncIterator[StartedEngines]:
    # The candidate comes first, so that a fault which both have is shown in the file that the user can edit.
    async with _running(candidate, requests, is_candidate=True) as new, _running(baseline, requests) as old:
        entries = read_all(openfga, requests)
        if candidate.uses_tests:
            old_tests, new_tests = (read_all(openfga, _tests(side)) for side in (baseline, candidate))
            entries = requests_of_both(old_tests, itertools.chain(entries, new_tests))
        yield StartedEngines(old, new, entries, await _other_models(baseline.source, candidate.source, new.service))


async def _other_models(baseline: PolicySource, candidate: PolicySource, client: OpenFgaClient) -> list[Finding]:
    """Only one model of a source runs. Another may be the one that is deployed, so it must not change on its own."""
    old, new = ({**side.files, **side.unread} for side in (baseline, candidate))
    old_files = {file.name: file for file in in_memory(old)}
    running = {(await client.pinned(client.store)).model.digest}
    findings = []
    with calling(f"load {candidate.name}"):
        for file in in_memory(new):
            # A module changes the model of an fga.mod that stays as it is.
            if old.get(file.name) == new[file.name] and not file.name.endswith("fga.mod"):
                continue
            if not (digests := await _digests(client, [file]) - running):
                continue
            # A new file may only have moved.
            before = [old_files[file.name]] if file.name in old else old_files.values()
            if digests - await _digests(client, before):
                cause = "it holds a model that differs from the one that was run"
                fix = "Make the models alike, or give this file as the source"
                findings.append(unread_finding(baseline, candidate, file.name, cause, fix))
    return findings


async def _digests(client: OpenFgaClient, files: Iterable[RequestFile]) -> set[str]:
    """The server brings each spelling of a model into one form. What it cannot load lets nobody in."""
    digests = set()
    for file in files:
        with contextlib.suppress(InputError):
            for model in models_in(file):
                with contextlib.suppress(SchemaRefusedError):
                    store = await write_model(client, await create_store(client.http, "other"), model)
                    digests.add(store.model.digest)
    return digests


def _tests(launch: EngineLaunch) -> list[RequestFile]:
    stores = {file.name: file for _, file in store_files(launch.source.request_files())}
    return [*stores.values(), *launch.source.request_files(is_request_log)]


@contextlib.asynccontextmanager
async def _running(
    launch: EngineLaunch, requests: Sequence[RequestFile], is_candidate: bool = False
) -> AsyncIterator[RunningPolicy]:
    model = read_model(launch.source.request_files(), launch.source.name)
    address, key = f"127.0.0.1:{free_port()}", secrets.token_hex()
    # A busy machine must not fail a check.
    arguments = ["run", "--log-level=error", f"--request-timeout={TIMEOUT}s", *launch.flags]
    arguments += [f"--{part}-enabled=false" for part in ("playground", "metrics", "profiler", "trace")]
    arguments += [f"--http-addr={address}", f"--grpc-addr=127.0.0.1:{free_port()}"]
    arguments += ["--datastore-engine=memory", "--authn-method=preshared"]
    # Its HTTP server connects to its own gRPC server. A model cannot do any I/O.
    process = launch.start(arguments, "network", {"OPENFGA_AUTHN_PRESHARED_KEYS": key})
    async with JsonClient.connect(Endpoint(f"http://{address}", key, timeout=TIMEOUT)) as http:
        await launch.wait(process, lambda: answers_at(http, "/healthz"))
        client = _LocalClient(http, _WITH_TUPLES)
        with calling(f"load {launch.source.name}"):
            await _load_model(client, model)
            await _load_tuples(client, _tests(launch), requests, is_candidate)
        yield RunningPolicy(launch.source.by_shown_name(), client)


async def _load_model(client: OpenFgaClient, model: Model) -> None:
    for name in (_WITH_TUPLES, _EMPTY):
        try:
            client.stores[name] = await write_model(client, await create_store(client.http, name), model)
        except SchemaRefusedError as error:
            raise model.error(str(error)) from None


async def _load_tuples(
    client: OpenFgaClient, own: Sequence[RequestFile], requests: Sequence[RequestFile], is_candidate: bool
) -> None:
    """The baseline may have no place for a new tuple. On the candidate that is a mistake, which would blunt a test."""
    written: set[tuple[str, ...]] = set()
    for record, file in store_files([*own, *requests]):
        keyed = {tuple(one[key] for key in TUPLE_KEY): one for one in tuples_of(record, file, record.data)}
        fresh = [one for key, one in keyed.items() if key not in written]
        refused = await write_tuples(client.stores[_WITH_TUPLES], fresh)
        written.update(keyed)
        if refused and is_candidate and file in own:
            relationship, cause = refused[0]
            listed = [[one.get(key) for key in TUPLE_KEY] for one in record.data.get("tuples") or []]
            wanted = [relationship[key] for key in TUPLE_KEY]
            path = ("tuples", listed.index(wanted)) if wanted in listed else ()
            raise record.error(f"OpenFGA refuses a tuple: {cause}", *path)
