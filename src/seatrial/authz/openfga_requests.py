"""Reads OpenFGA's checks from JSON Lines, from its request log, and from the tests of store files (`.fga.yaml`).

A check's `contextual_tuples` are sent as they are. Its `tuples` come from a store file, and stand for stored ones.
"""

import contextlib
import csv
import io
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from seatrial.authz.decisions import ABSENT, NOT_A_DECISION, DecisionRequest, RequestEntry, SkippedRequest, parse_json
from seatrial.authz.request_files import RequestFile, RequestRecord
from seatrial.model.document import Json, as_dict
from seatrial.model.errors import InputError

TUPLE_KEY = ("user", "relation", "object")
_LIST_QUERY = SkippedRequest("listQueries")
_LIST_METHODS = ("ListObjects", "StreamedListObjects", "ListUsers")
_STORE_FILE_KEYS = {"tests", "model", "model_file", "tuple_file", "tuple_files", "tuples"}
_KEYS = {*TUPLE_KEY, "tuple_key", "checks", "context", "contextual_tuples", "store", "store_id", "expect"}
_IGNORED = {"authorization_model_id", "consistency", "correlation_id", "trace", "name", "description", "comment"}
_TEST_KEYS = {"name", "description", "tuples", "tuple_file", "check", "list_objects", "list_users"}
_CHECK_KEYS = {"user", "users", "object", "objects", "context", "assertions"}
_SHAPE = 'expected a check such as {"user": "user:ann", "relation": "viewer", "object": "document:plan"}'
# A file of tuples looks like a file of checks, so only its name tells them apart.
_HOLDS_NO_CHECKS = re.compile(r"(\.fga|\.mod|\.csv|tuples?[^/]*(?<!\.fga)\.(jsonl?|ya?ml))$", re.IGNORECASE).search


def read(file: RequestFile) -> Iterator[RequestEntry]:
    if _HOLDS_NO_CHECKS(file.name):
        return
    for record in file.records():
        data = record.data
        if not isinstance(data, dict):
            raise record.error(_SHAPE)
        if "level" in data:
            yield from _logged(record)
        elif is_store_file(data):
            yield from _tests(record, file)
        elif not (is_json_model(data) or "condition" in data):
            if unknown := data.keys() - _KEYS - _IGNORED:
                raise record.error(f"unknown key {min(unknown)}; {_SHAPE}", min(unknown))
            yield from _checks(data, record)


def is_store_file(data: Json) -> bool:
    return not _STORE_FILE_KEYS.isdisjoint(data) and "relation" not in data


def is_json_model(data: Json) -> bool:
    return "type_definitions" in data or "typeDefinitions" in data or "authorization_model" in data


def referenced_file(file: RequestFile, name: Any, record: RequestRecord, *path: str | int) -> RequestFile:
    """A ConfigMap has no folders, so the file may also lie beside the one that names it."""
    if not isinstance(name, str) or posixpath.isabs(name):
        raise record.error("expected a path from this file's folder", *path)
    if not (found := file.sibling(posixpath.normpath(name)) or file.sibling(posixpath.basename(name))):
        raise record.error(f"there is no file {name}", *path)
    return found


def tuples_of(record: RequestRecord, file: RequestFile, data: Json, *path: str | int) -> list[Json]:
    """Returns the tuples that `data` lists or names: a store file, or its test at `path`."""
    listed = _items(data, "tuples", record, *path)
    tuples = [_tuple(item, record, *path, "tuples", index) for index, item in enumerate(listed)]
    names = [("tuple_files", name) for name in _items(data, "tuple_files", record, *path)]
    if data.get("tuple_file"):
        names.append(("tuple_file", data["tuple_file"]))
    for key, name in names:
        other = referenced_file(file, name, record, *path, key)
        rows = _csv_records(other) if other.name.endswith(".csv") else other.records()
        tuples += [_tuple(row.data, row) for row in rows]
    return tuples


def object_of(user: str) -> str:
    return user.partition("#")[0]


class TupleIndex:
    def __init__(self, tuples: Iterable[Json]) -> None:
        self.by_object: dict[str, list[Json]] = defaultdict(list)
        for one in {tuple(one[key] for key in TUPLE_KEY): one for one in tuples}.values():
            self.by_object[one["object"]].append(one)

    def deciding(self, user: str, target: str) -> list[Json]:
        """Returns the tuples that can decide a check, under any model. OpenFGA takes only 100 with a request."""
        found, objects, seen = [], [target], {target}
        while objects:
            for one in self.by_object.get(objects.pop(), ()):
                subject = object_of(one["user"])
                if subject in self.by_object or subject == object_of(user) or subject.endswith(":*"):
                    found.append(one)
                    if subject not in seen:
                        seen.add(subject)
                        objects.append(subject)
        return found


def _logged(record: RequestRecord) -> list[RequestEntry]:
    method, request = record.data.get("grpc_method"), record.data.get("raw_request")
    # A call that failed would fail on both sides, and hold every change.
    if method in ("Check", "BatchCheck") and isinstance(request, dict) and not record.data.get("grpc_code"):
        # The health service has a method of the same name.
        with contextlib.suppress(InputError):
            return list(_checks(request, record))
    return [_LIST_QUERY if method in _LIST_METHODS else NOT_A_DECISION]


def _checks(data: Json, record: RequestRecord) -> Iterator[DecisionRequest]:
    store = data.get("store") or data.get("store_id")
    for check in map(as_dict, _items(data, "checks", record) if "checks" in data else [data]):
        body = _tuple_key(check.get("tuple_key", check), record) | _context(check, record)
        holder, key = check, "contextual_tuples"
        if isinstance(check.get(key), dict):
            holder, key = check[key], "tuple_keys"
        if contextual := _items(holder, key, record):
            body["contextual_tuples"] = [_tuple(item, record, "contextual_tuples") for item in contextual]
        if store:
            body["store"] = str(store)
        expect = check.get("expect", data.get("expect", ABSENT))
        if expect is not ABSENT and not isinstance(expect, bool):
            raise record.error("expect is true or false", "expect")
        yield DecisionRequest(body, record.file, record.line, expect)


def _tests(record: RequestRecord, file: RequestFile) -> Iterator[RequestEntry]:
    shared = tuples_of(record, file, record.data)
    for number, test in enumerate(_items(record.data, "tests", record)):
        path = ("tests", number)
        _require_keys(test, _TEST_KEYS, record, *path)
        index = TupleIndex([*shared, *tuples_of(record, file, test, *path)])
        for position, check in enumerate(_items(test, "check", record, *path)):
            yield from _assertions(check, index, record, *path, "check", position)
        for query in _items(test, "list_objects", record, *path) + _items(test, "list_users", record, *path):
            yield from [_LIST_QUERY] * len(as_dict(as_dict(query).get("assertions")))


def _assertions(check: Any, index: TupleIndex, record: RequestRecord, *path: str | int) -> Iterator[DecisionRequest]:
    _require_keys(check, _CHECK_KEYS, record, *path)
    users, objects = (
        [*filter(None, [check.get(key)]), *_items(check, f"{key}s", record, *path)] for key in ("user", "object")
    )
    if not (users and objects and isinstance(check.get("assertions"), dict)):
        raise record.error("a check needs a user, an object and assertions", *path)
    for user, target, (relation, expect) in itertools.product(users, objects, check["assertions"].items()):
        if not isinstance(expect, bool):
            raise record.error("an assertion is true or false", *path, "assertions", relation)
        body = _tuple_key({"user": user, "relation": relation, "object": target}, record, *path)
        body |= _context(check, record, *path)
        if index.by_object:
            body["tuples"] = index.deciding(user, target)
        yield DecisionRequest(body, record.file, record.line_of(*path, "assertions", relation), expect)


def _csv_records(file: RequestFile) -> Iterator[RequestRecord]:
    rows = csv.DictReader(io.StringIO(file.text()), restval="")
    try:
        for row in rows:
            user = f"{row['user_type']}:{row['user_id']}#{row.get('user_relation', '')}".removesuffix("#")
            data: Json = {
                "user": user,
                "relation": row["relation"],
                "object": f"{row['object_type']}:{row['object_id']}",
            }
            if name := row.get("condition_name"):
                data["condition"] = {
                    "name": name,
                    "context": parse_json((row.get("condition_context") or "{}").encode()),
                }
            yield RequestRecord(data, file.name, rows.line_num)
    except KeyError as error:
        raise RequestRecord(None, file.name, 1).error(f"there is no column {error.args[0]}") from None
    except (ValueError, csv.Error):
        raise RequestRecord(None, file.name, rows.line_num).error("not a tuple with its context in JSON") from None


def _tuple(data: Any, record: RequestRecord, *path: str | int) -> Json:
    found = _tuple_key(data, record, *path)
    if condition := data.get("condition"):
        if not isinstance(as_dict(condition).get("name"), str):
            raise record.error("a condition needs a name", *path, "condition")
        found["condition"] = {"name": condition["name"]} | _context(condition, record, *path, "condition")
    return found


def _tuple_key(data: Any, record: RequestRecord, *path: str | int) -> Json:
    found = {key: as_dict(data).get(key) for key in TUPLE_KEY}
    for key, value in found.items():
        if not isinstance(value, str) or not value or (key != "relation" and ":" not in value):
            example = {"user": "user:ann", "relation": "viewer", "object": "document:plan"}[key]
            raise record.error(f"expected `{key}` with a value such as {example}", *path)
    return found


def _context(data: Json, record: RequestRecord, *path: str | int) -> Json:
    if not isinstance(context := data.get("context") or {}, dict):
        raise record.error("a context is a mapping", *path, "context")
    return {"context": context} if context else {}


def _items(data: Json, key: str, record: RequestRecord, *path: str | int) -> list[Any]:
    if not isinstance(items := data.get(key) or [], list):
        raise record.error(f"{key} must be a list", *path, key)
    return items


def _require_keys(data: Any, known: set[str], record: RequestRecord, *path: str | int) -> None:
    """A misspelt key would leave a test out in silence."""
    if not isinstance(data, dict):
        raise record.error("expected a mapping", *path)
    if unknown := data.keys() - known - {"name", "description"}:
        raise record.error(f"unknown key {min(unknown)}; expected {', '.join(sorted(known))}", *path, min(unknown))
