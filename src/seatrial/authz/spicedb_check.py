"""SpiceDB for `authz check`: its test server, which can listen on loopback and can connect nowhere.

A validation file's checks are asked of both schemas, each time with that file's relationships.
"""

import asyncio
import contextlib
import itertools
import posixpath
import re
from collections.abc import AsyncIterator, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import grpc
import orjson
from authzed.api import v1
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]

from seatrial.authz import spicedb
from seatrial.authz.compare import requests_of_both
from seatrial.authz.coverage import RunningPolicy
from seatrial.authz.decisions import ABSENT, DecisionRequest, RequestEntry
from seatrial.authz.engine import Endpoint, read_all
from seatrial.authz.launch import TIMEOUT, EngineLaunch, StartedEngines, together
from seatrial.authz.policy_source import PolicySource, is_request_log
from seatrial.authz.request_files import RequestFile, RequestRecord
from seatrial.authz.spicedb_rules import ValidationDatastores, schema_rules
from seatrial.authz.unread import changed_unread, unread_finding, unread_mapping
from seatrial.model.document import Location, as_dict
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.findings import Finding
from seatrial.sandbox.control_plane import free_port

PROGRAM, PACKAGE = "spicedb", None
INSTALL = "Get the binary from SpiceDB's releases, and put it on PATH or name it with --baseline-program."
VERSION_ARGUMENTS = ("version",)
_YAML = (".yaml", ".yml", ".zaml")
_VALIDATION_KEYS = frozenset({"schema", "schemaFile", "relationships", "assertions", "validation"})
_RELATIONSHIP = re.compile(
    r"([\w/]+):([^\s#]+)#(\w+)@([\w/]+):([^\s#\[]+)(?:#([\w.]+))?"
    r"(?:\[(?!expiration:)([\w/]+)(?::(\{.*\}))?\])?(?:\[expiration:([^\]]+)\])?"
).fullmatch
_LISTED = re.compile(r"\s*\[([\w/]+:[^\s#\[\]]+(?:#\w+)?)(?:#\.\.\.)?(\[)?").match
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION)
_WRITE_BATCH = 500


class _Schema(NamedTuple):
    file: str
    # One that is written inside a validation file starts with empty lines, so that its lines are the file's.
    text: str


@dataclass
class _ValidationFile:
    name: str
    # Each is the text of one, with its place.
    relationships: dict[str, Location] = field(default_factory=dict)
    entries: list[RequestEntry] = field(default_factory=list)
    records: list[RequestRecord] = field(default_factory=list)


def is_input(path: str) -> bool:
    return path.endswith((".zed", *_YAML))


@contextlib.asynccontextmanager
async def start(
    baseline: EngineLaunch, candidate: EngineLaunch, requests: Sequence[RequestFile]
) -> AsyncIterator[StartedEngines]:
    launches = baseline, candidate
    old, new = (_validation_files(launch.source.request_files()) for launch in launches)
    schemas = _schema(baseline.source, old), _schema(candidate.source, new)
    given = _validation_files([file for file in requests if file.may_hold_requests])
    given = [file for file in given if file.relationships]
    plain = [file for file in requests if file.name not in {one.name for one in given}]
    others = _ValidationFile("", {text: at for file in [*new, *given] for text, at in file.relationships.items()})
    if not candidate.uses_tests:
        old, new = [], []
    datastores = {file.name: file for file in [others, *old, *new, *given]}
    async with contextlib.AsyncExitStack() as stack:
        addresses = await together(*map(_serve, launches))
        policies, refused = [], list[dict[Location, str]]()
        # The candidate comes first, so that a fault which both have is shown in the file that the user can edit.
        for address, schema, own in zip(addresses[::-1], schemas[::-1], ([*new, *given], old), strict=True):
            clients = {}
            refused.append({})
            for number, file in enumerate(datastores.values()):
                endpoint = Endpoint(address, f"datastore-{number}", timeout=TIMEOUT)
                clients[file.name] = client = await stack.enter_async_context(spicedb.connect(endpoint))
                await _write_schema(client, schema)
                refused[-1] |= await _write_relationships(client, list(file.relationships.items()))
            for location, cause in refused[-1].items():
                if any(location.file == file.name for file in own):
                    raise location.error(cause)
            policies.append(RunningPolicy({schema.file: schema.text.encode()}, ValidationDatastores(clients)))
        entries = itertools.chain(
            _tests(baseline, old, candidate, new, is_old_data_valid=not refused[0]),
            (entry for file in given for entry in file.entries),
            read_all(spicedb, plain),
        )
        unchecked = ["the stored relationships, of which the new schema refuses some in the old tests"]
        hidden = list(_hidden_schemas(baseline.source, candidate.source, schemas[1]))
        yield StartedEngines(policies[1], policies[0], entries, hidden, unchecked if refused[0] else [])


def _hidden_schemas(baseline: PolicySource, candidate: PolicySource, running: _Schema) -> Iterator[Finding]:
    def text(source: PolicySource, path: str) -> str:
        if path.endswith(".zed"):
            return source.unread.get(path, b"").decode(errors="replace")
        return str(unread_mapping(source, path).get("schema", ""))

    for path in changed_unread(baseline, candidate):
        new = _meaning(text(candidate, path))
        if new and new not in (_meaning(text(baseline, path)), _meaning(running.text)):
            cause = "it is a hidden file with a schema that differs from the one that was run"
            yield unread_finding(baseline, candidate, path, cause, "Give this file as the source")


def _meaning(schema: str) -> set[Hashable]:
    return {rule.key for rule in schema_rules({"": schema.encode()})}


def _tests(
    baseline: EngineLaunch,
    old: list[_ValidationFile],
    candidate: EngineLaunch,
    new: list[_ValidationFile],
    is_old_data_valid: bool,
) -> Iterator[RequestEntry]:
    def entries(launch: EngineLaunch, files: list[_ValidationFile]) -> Iterator[RequestEntry]:
        for file in files:
            # Two files can ask the same of different relationships.
            apart = {"file": file.name.removeprefix(launch.source.prefix)} if old[1:] or new[1:] else {}
            for entry in file.entries:
                yield entry._replace(body=entry.body | apart) if isinstance(entry, DecisionRequest) else entry
        yield from read_all(spicedb, launch.source.request_files(is_request_log) if launch.uses_tests else [])

    is_same_data = [file.relationships.keys() for file in old] == [file.relationships.keys() for file in new]
    if is_same_data or not is_old_data_valid:
        return requests_of_both(entries(baseline, old), entries(candidate, new))
    # Deleting a relationship would hide a change, as deleting a check would.
    return itertools.chain(entries(candidate, new), requests_of_both(entries(baseline, old), []))


def _validation_files(files: Sequence[RequestFile]) -> list[_ValidationFile]:
    found = []
    for file in (file for file in files if file.name.endswith(_YAML)):
        read = _ValidationFile(file.name)
        for record in file.records():
            if _VALIDATION_KEYS.intersection(as_dict(record.data)):
                read.records.append(record)
                read.relationships |= _relationships(record)
        if read.records:
            read.entries += spicedb.read(file)
            for record in read.records:
                read.entries += _expected_subjects(record, read.relationships)
            found.append(read)
    return found


def _text_at(record: RequestRecord, key: str) -> str:
    """Returns a value with as many empty lines before it as the file has lines before it."""
    text, line = record.data.get(key) or "", record.line_of(key) or 1
    if not isinstance(text, str):
        raise record.error(f"{key} must be text", key)
    return "\n" * (line if "\n" in text else line - 1) + text


def _relationships(record: RequestRecord) -> dict[str, Location]:
    lines = enumerate(map(str.strip, _text_at(record, "relationships").split("\n")), 1)
    return {text: Location(record.file, line) for line, text in lines if text and not text.startswith("//")}


def _expected_subjects(record: RequestRecord, relationships: Iterable[str]) -> Iterator[DecisionRequest]:
    """`validation` lists all who have a permission, so nobody else of the relationships may have it."""
    parts = filter(None, map(_RELATIONSHIP, relationships))
    everybody = dict.fromkeys(f"{found[4]}:{found[5]}" for found in parts if not found[6] and found[5] != "*")
    for key, texts in as_dict(record.data.get("validation")).items():
        resource, _, permission = str(key).partition("#")
        listed = [found for text in (texts if isinstance(texts, list) else []) if (found := _LISTED(str(text)))]
        # A wildcard lets anybody in, and the answer for a subject with a caveat depends on its context.
        expects = dict.fromkeys(everybody, ABSENT if any(found[1].endswith("*") for found in listed) else False)
        expects |= {found[1]: ABSENT if found[2] else True for found in listed if not found[1].endswith("*")}
        line = record.line_of("validation", key)
        for subject, expect in expects.items():
            if expect is not ABSENT:
                body = {"resource": resource, "permission": permission, "subject": subject}
                yield DecisionRequest(body, record.file, line, expect)


def _schema(source: PolicySource, files: list[_ValidationFile]) -> _Schema:
    schemas = [
        _Schema(source.shown(path), text.decode()) for path, text in source.files.items() if path.endswith(".zed")
    ]
    for record in (record for file in files for record in file.records):
        if record.data.get("schema"):
            schemas.append(_Schema(record.file, _text_at(record, "schema")))
        elif named := record.data.get("schemaFile"):
            path = posixpath.join(posixpath.dirname(record.file.removeprefix(source.prefix)), str(named))
            if posixpath.normpath(path) not in source.files:
                raise record.error(f"{named} is not in {source.name}; give a folder that holds both", "schemaFile")
    if not schemas:
        raise SeatrialError(f"{source.name} has no schema: no .zed file, and no validation file with `schema`")
    for other in schemas[1:]:
        if _meaning(other.text) != _meaning(schemas[0].text):
            raise InputError(other.file, None, f"its schema is not that of {schemas[0].file}; --ignore one of them")
    return schemas[0]


async def _serve(launch: EngineLaunch) -> str:
    port = free_port()
    ours = [f"--grpc-addr=127.0.0.1:{port}", "--readonly-grpc-enabled=false", "--skip-release-check"]
    process = launch.start(["serve-testing", "--log-level=error", *launch.flags, *ours], "listen")

    async def is_listening() -> bool:
        try:
            _, writer = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            return False
        writer.close()
        return True

    await launch.wait(process, is_listening)
    return f"127.0.0.1:{port}"


async def _write_schema(client: spicedb.SpiceDbClient, schema: _Schema) -> None:
    try:
        await client.schemas.WriteSchema(v1.WriteSchemaRequest(schema=schema.text), **client.options)
    except grpc.aio.AioRpcError as error:
        if error.code() not in _REFUSALS:
            raise SeatrialError(f"could not write the schema: {spicedb.failure(error).error}") from None
        cause = re.sub(r"^parse error in `\w+`, line \d+, column \d+: ", "", error.details() or "")
        raise InputError(schema.file, _line_of(error, schema), cause) from None


def _line_of(error: Any, schema: _Schema) -> int | None:
    status = status_pb2.Status.FromString(dict(tuple(error.trailing_metadata())).get("grpc-status-details-bin", b""))
    details: dict[str, str] = {}
    for packed in status.details:
        if packed.Unpack(info := error_details_pb2.ErrorInfo()):
            details |= info.metadata
    if "start_line_number" in details:
        return int(details["start_line_number"]) + 1
    # An error of types has no line, and names what is missing or wrong.
    lines = [line.partition("//")[0] for line in schema.text.split("\n")]
    names = re.findall(r"`([\w/]+)`", error.details() or "")
    inside = next(
        (at for at, line in enumerate(lines) if line.split()[:2] == ["definition", details.get("definition_name")]), 0
    )
    places = (at + 1 for name in names for at in range(inside, len(lines)) if re.search(rf"\b{name}\b", lines[at]))
    return next(places, None)


async def _write_relationships(client: spicedb.SpiceDbClient, lines: list[tuple[str, Location]]) -> dict[Location, str]:
    """Returns why the schema refuses each of those that it refuses."""
    if not lines:
        return {}
    if len(lines) <= _WRITE_BATCH:
        try:
            call = v1.WriteRelationshipsRequest(updates=[_update(*line) for line in lines])
            await client.permissions.WriteRelationships(call, **client.options)
        except grpc.aio.AioRpcError as error:
            if error.code() not in _REFUSALS:
                raise SeatrialError(f"could not write the relationships: {spicedb.failure(error).error}") from None
            if len(lines) == 1:
                return {lines[0][1]: error.details() or "the schema refuses it"}
        else:
            return {}
    half = len(lines) // 2
    return await _write_relationships(client, lines[:half]) | await _write_relationships(client, lines[half:])


def _update(text: str, location: Location) -> Any:
    if not (found := _RELATIONSHIP(text)):
        raise location.error("expected a relationship such as document:plan#reader@user:ann")
    kind, name, relation, subject_kind, subject, subject_relation, caveat, context, expiry = found.groups("")
    relationship = v1.Relationship(
        resource=v1.ObjectReference(object_type=kind, object_id=name),
        relation=relation,
        subject=v1.SubjectReference(
            object=v1.ObjectReference(object_type=subject_kind, object_id=subject),
            optional_relation=subject_relation.removeprefix("..."),
        ),
    )
    try:
        if caveat:
            relationship.optional_caveat.caveat_name = caveat
            relationship.optional_caveat.context.update(orjson.loads(context or "{}"))
        if expiry:
            relationship.optional_expires_at.FromDatetime(datetime.fromisoformat(expiry))
    except (ValueError, RecursionError):
        raise location.error("the caveat's context is not JSON, or the expiration is not a time") from None
    return v1.RelationshipUpdate(operation=v1.RelationshipUpdate.OPERATION_TOUCH, relationship=relationship)
