"""Reads OpenFGA's requests from JSON Lines, from its request log, and from the tests of store files (`.fga.yaml`).

A check has a `user` and an `object`. ListObjects has a `type` in place of the object, and ListUsers a `user_type` in
place of the user. A request's `contextual_tuples` are sent as they are.
Its `tuples` come from a store file, and stand for stored ones.
"""

import contextlib
import csv
import io
import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from seatrial.authz.decisions import ABSENT, NOT_A_DECISION, DecisionRequest, RequestEntry, SkippedRequest, parse_json
from seatrial.authz.request_files import RequestFile, RequestRecord
from seatrial.model.document import Json, as_dict
from seatrial.model.errors import InputError

TUPLE_KEY = ("user", "relation", "object")
_MOST_CONTEXTUAL_TUPLES = 100
_LOGGED_LIST, _TOO_MANY_TUPLES = SkippedRequest("loggedListQueries"), SkippedRequest("testsWithTooManyTuples")
_LIST_METHODS = ("ListObjects", "StreamedListObjects", "ListUsers")
_STORE_FILE_KEYS = {"tests", "model", "model_file", "tuple_file", "tuple_files", "tuples"}
_KEYS = {
    *TUPLE_KEY,
    "type",
    "user_type",
    "tuple_key",
    "checks",
    "context",
    "contextual_tuples",
    "store",
    "store_id",
    "expect",
}
_IGNORED = {"authorization_model_id", "consistency", "correlation_id", "trace", "name", "description", "comment"}
_TEST_KEYS = {"tuples", "tuple_file"}
_QUERY_KEYS = {
    "check": {"user", "users", "object", "objects", "context", "assertions"},
    "list_objects": {"user", "type", "context", "assertions"},
    "list_users": {"object", "user_filter", "context", "assertions"},
}
_EXAMPLES = {
    "user": "user:ann",
    "relation": "viewer",
    "object": "document:plan",
    "type": "document",
    "user_type": "user",
}
_SHAPE = 'expected a check such as {"user": "user:ann", "relation": "viewer", "object": "document:plan"}'
_OTHER_FILES = (".fga", "fga.mod", ".csv")


def read(file: RequestFile) -> Iterator[RequestEntry]:
    if file.name.endswith(_OTHER_FILES):
        return
    for record in file.records():
        data = record.data
        if not isinstance(data, dict):
            raise record.error(_SHAPE)
        if "level" in data:
            yield from _logged(record)
        elif is_store_file(data):
            yield from _tests(record, file)
        elif not (is_json_model(data) or _is_tuple(record)):
            if unknown := data.keys() - _KEYS - _IGNORED:
                raise record.error(f"unknown key {min(unknown)}; {_SHAPE}", min(unknown))
            yield from _requests(data, record)


def _is_tuple(record: RequestRecord) -> bool:
    """A plain tuple looks like a plain check, so only the name of its file tells them apart."""
    is_plain_tuple = record.data.keys() == set(TUPLE_KEY) and "tuple" in posixpath.basename(record.file).lower()
    return is_plain_tuple or record.data.keys() == {*TUPLE_KEY, "condition"}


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


def is_check(body: Json) -> bool:
    return "user" in body and "object" in body


class TupleIndex:
    def __init__(self, tuples: Iterable[Json]) -> None:
        self.by_object: dict[str, list[Json]] = defaultdict(list)
        for one in {tuple(one[key] for key in TUPLE_KEY): one for one in tuples}.values():
            self.by_object[one["object"]].append(one)

    def deciding(self, body: Json) -> list[Json]:
        """Returns the tuples that can decide a request, under any model."""
        if "object" in body:
            objects = [body["object"]]
        else:
            objects = [name for name in self.by_object if name.startswith(f"{body['type']}:")]
        found, seen, user = [], set(objects), object_of(body.get("user", ""))
        while objects:
            for one in self.by_object.get(objects.pop(), ()):
                subject = object_of(one["user"])
                if not user or subject == user or subject in self.by_object or subject.endswith(":*"):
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
            return list(_requests(request, record))
    # A real list may be cut off at the server's limit, and then differs from one call to the next.
    return [_LOGGED_LIST if method in _LIST_METHODS else NOT_A_DECISION]


def _requests(data: Json, record: RequestRecord) -> Iterator[DecisionRequest]:
    store = data.get("store") or data.get("store_id")
    for check in map(as_dict, _items(data, "checks", record) if "checks" in data else [data]):
        body = _question(as_dict(check.get("tuple_key", check)), record) | _context(check, record)
        holder, key = check, "contextual_tuples"
        if isinstance(check.get(key), dict):
            holder, key = check[key], "tuple_keys"
        if contextual := _items(holder, key, record):
            body["contextual_tuples"] = [_tuple(item, record, "contextual_tuples") for item in contextual]
        if store:
            body["store"] = str(store)
        expect = check.get("expect", data.get("expect", ABSENT))
        if expect is not ABSENT:
            expect = _expected(body, expect, record, "expect")
        yield DecisionRequest(body, record.file, record.line, expect)


def _tests(record: RequestRecord, file: RequestFile) -> Iterator[RequestEntry]:
    shared = tuples_of(record, file, record.data)
    for number, test in enumerate(_items(record.data, "tests", record)):
        path = ("tests", number)
        _require_keys(test, {*_TEST_KEYS, *_QUERY_KEYS}, record, *path)
        index = TupleIndex([*shared, *tuples_of(record, file, test, *path)])
        for kind in _QUERY_KEYS:
            for position, query in enumerate(_items(test, kind, record, *path)):
                yield from _assertions(kind, query, index, record, *path, kind, position)


def _assertions(
    kind: str, query: Any, index: TupleIndex, record: RequestRecord, *path: str | int
) -> Iterator[RequestEntry]:
    _require_keys(query, _QUERY_KEYS[kind], record, *path)
    subjects = _subjects(kind, query, record, *path)
    if not (subjects and isinstance(query.get("assertions"), dict)):
        raise record.error("a check needs a user, an object and assertions", *path)
    for subject, (relation, expect) in itertools.product(subjects, query["assertions"].items()):
        place = (*path, "assertions", relation)
        body = _question(subject | {"relation": relation}, record, *path) | _context(query, record, *path)
        expected = _expected(body, as_dict(expect).get("users") if kind == "list_users" else expect, record, *place)
        if index.by_object:
            body["tuples"] = index.deciding(body)
        if len(body.get("tuples", ())) > _MOST_CONTEXTUAL_TUPLES:
            yield _TOO_MANY_TUPLES
        else:
            yield DecisionRequest(body, record.file, record.line_of(*place), expected)


def _subjects(kind: str, query: Json, record: RequestRecord, *path: str | int) -> list[Json]:
    """Returns all of each request but its relation."""
    if kind == "list_objects":
        return [{"user": query.get("user"), "type": query.get("type")}]
    if kind == "list_users":
        if len(filters := _items(query, "user_filter", record, *path)) != 1:
            raise record.error("user_filter must have one entry", *path)
        user_type = "#".join(
            str(as_dict(filters[0])[key]) for key in ("type", "relation") if as_dict(filters[0]).get(key)
        )
        return [{"object": query.get("object"), "user_type": user_type}]
    users, objects = (
        [*filter(None, [query.get(key)]), *_items(query, f"{key}s", record, *path)] for key in ("user", "object")
    )
    return [{"user": user, "object": target} for user, target in itertools.product(users, objects)]


def _expected(body: Json, expect: Any, record: RequestRecord, *path: str | int) -> bool | list[str]:
    if is_check(body):
        if not isinstance(expect, bool):
            raise record.error("a check expects true or false", *path)
        return expect
    if not isinstance(expect or [], list):
        raise record.error("a list query expects a list", *path)
    return sorted(set(map(str, expect or [])))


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
    found = _fields(data, TUPLE_KEY, record, *path)
    if condition := data.get("condition"):
        if not isinstance(as_dict(condition).get("name"), str):
            raise record.error("a condition needs a name", *path, "condition")
        found["condition"] = {"name": condition["name"]} | _context(condition, record, *path, "condition")
    return found


def _question(data: Json, record: RequestRecord, *path: str | int) -> Json:
    keys = ("user_type" if "user_type" in data else "user", "relation", "type" if "type" in data else "object")
    return _fields(data, TUPLE_KEY if {"user_type", "type"} <= set(keys) else keys, record, *path)


def _fields(data: Any, keys: Sequence[str], record: RequestRecord, *path: str | int) -> Json:
    found = {key: as_dict(data).get(key) for key in keys}
    for key, value in found.items():
        if not isinstance(value, str) or not value or (":" in value) != (":" in _EXAMPLES[key]):
            raise record.error(f"expected `{key}` with a value such as {_EXAMPLES[key]}", *path)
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
