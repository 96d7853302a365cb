"""SpiceDB's checks as people write them: in JSON Lines, in its request logs and in validation files."""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from seatrial.authz.decisions import ABSENT, NOT_A_DECISION, Entry, Request
from seatrial.authz.files import Record
from seatrial.model.document import Json, mapping
from seatrial.model.nesting import is_deeper

CONDITIONAL = "conditional"
_ASSERTIONS = {"assertTrue": True, "assertFalse": False, "assertCaveated": CONDITIONAL}
_EXPECTS = {
    "PERMISSIONSHIP_HAS_PERMISSION": True,
    "PERMISSIONSHIP_NO_PERMISSION": False,
    "PERMISSIONSHIP_CONDITIONAL_PERMISSION": CONDITIONAL,
    CONDITIONAL: CONDITIONAL,
}
_KEYS = {"check", "resource", "permission", "subject", "context", "expect", "items"}
_IGNORED = {"consistency", "withTracing", "name", "description", "comment"}
_OBJECT = r"[a-z0-9_/]+:[^\s#@:]+"
_CHECK = re.compile(rf"({_OBJECT})#(\w+)@({_OBJECT}(?:#[\w.]+)?)(?:\s+with\s+(.*))?", re.DOTALL | re.ASCII).fullmatch
_SHAPE = "expected a check such as document:plan#view@user:ann"
_PARTS = ("Type", "Id")


def read(record: Record) -> Iterator[Entry]:
    data = record.data
    if isinstance(data, str):
        yield Request(_parsed(data, record), record.file, record.line)
    elif not isinstance(data, dict):
        raise record.error(_SHAPE)
    elif not {"assertions", "schema", "schemaFile", "relationships"}.isdisjoint(data):
        yield from _assertions(record)
    elif "level" in data:
        content = mapping(data.get("grpc.request.content"))
        is_check = data.get("grpc.method") in ("CheckPermission", "CheckBulkPermissions") and content
        yield from _requests(content, record) if is_check else [NOT_A_DECISION]
    elif unknown := data.keys() - _KEYS - _IGNORED:
        raise record.error(f"unknown key {min(unknown)}; a check has resource, permission, subject, context and expect")
    else:
        yield from _requests(data, record)


def _assertions(record: Record) -> Iterator[Request]:
    assertions = record.data.get("assertions") or {}
    if not isinstance(assertions, dict):
        raise record.error("assertions must be a mapping", "assertions")
    for key, checks in assertions.items():
        if key not in _ASSERTIONS or not isinstance(checks or [], list):
            raise record.error(f"assertions has lists named {', '.join(_ASSERTIONS)}", "assertions", key)
        for index, check in enumerate(checks or []):
            path = ("assertions", key, index)
            yield Request(_parsed(check, record, *path), record.file, record.line_of(*path), _ASSERTIONS[key])


def _requests(data: Json, record: Record) -> Iterator[Request]:
    items = data.get("items", [data])
    for item in map(mapping, items if isinstance(items, list) else [None]):
        text = item.get("check") or f"{_name(item.get('resource'))}#{item.get('permission', '')}@{_subject(item)}"
        body = _parsed(text, record)
        if context := item.get("context"):
            body["context"] = _context(context, record)
        expect = item.get("expect", ABSENT)
        if not (expect is ABSENT or isinstance(expect, bool) or (expect := _EXPECTS.get(str(expect))) is not None):
            raise record.error(f"expect is true, false or {CONDITIONAL}", "expect")
        yield Request(body, record.file, record.line, expect)


def _name(reference: Any) -> str:
    """The API's JSON has two spellings."""
    if not isinstance(reference, dict):
        return str(reference)
    return ":".join(str(reference.get(f"object{key}") or reference.get(f"object_{key.lower()}", "")) for key in _PARTS)


def _subject(item: Json) -> str:
    subject = item.get("subject")
    if not isinstance(subject, dict):
        return str(subject)
    relation = subject.get("optionalRelation") or subject.get("optional_relation")
    return _name(subject.get("object")) + (f"#{relation}" if relation else "")


def _parsed(text: Any, record: Record, *path: str | int) -> Json:
    if not (match := _CHECK(str(text).strip())):
        raise record.error(_SHAPE, *path)
    body: Json = {"resource": match[1], "permission": match[2], "subject": match[3].removesuffix("#...")}
    try:
        if context := match[4] and orjson.loads(match[4]):
            body["context"] = _context(context, record, *path)
    except orjson.JSONDecodeError:
        raise record.error("the context after `with` is not JSON", *path) from None
    return body


def _context(context: Any, record: Record, *path: str | int) -> Json:
    # Protocol buffers take 100 levels, and each of JSON's needs three.
    if not isinstance(context, dict) or is_deeper(context, 30):
        raise record.error("a context is a JSON object of at most 30 levels", *path)
    return context
