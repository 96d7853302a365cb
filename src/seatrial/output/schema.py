"""The JSON Schema of `-o json`. It allows further keys, since readers must ignore those that they do not know."""

from seatrial.model.change_summary import FileStatus
from seatrial.model.document import Json
from seatrial.model.findings import REPORT_FORMAT, Severity

_TEXT, _COUNT, _FLAG = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "boolean"}


def report_schema() -> Json:
    severity = {"enum": [one.value for one in Severity]}
    location = {"oneOf": [_object({"file": _TEXT, "line": _COUNT}), _object({"cluster": _TEXT})]}
    ref = _object({"apiVersion": _TEXT, "kind": _TEXT}, namespace=_TEXT, name=_TEXT)
    finding = _object(
        {"id": _TEXT, "rule": _TEXT, "severity": severity, "message": _TEXT},
        **dict.fromkeys(["fix", "crd", "version", "fromVersion", "path", "group", "renderedBy"], _TEXT),
        object=ref,
        owner=ref,
        release=_TEXT,
        log=_list(_TEXT),
        fields=_list(_TEXT),
        location=location,
        hits=_COUNT,
        clusters=_list(_TEXT),
        witness={"type": "object"},
        confirmed=_FLAG,
        unverified=_FLAG,
    )
    findings = _list({"$ref": "#/$defs/finding"})
    coverage = _object(
        {"judged": _map(_COUNT), "passedOver": _map(_COUNT), "notChecked": _list(_TEXT)},
        kubernetes=_TEXT,
        checks=_map(_object({"checked": _COUNT, "unverified": _COUNT})),
    )
    bump = {"name": _TEXT, "location": location, "crds": _list(_TEXT), "complete": _FLAG}
    exception = dict.fromkeys(["owner", "reason", "expires"], _TEXT)
    selectors = dict.fromkeys(["id", "rule", "crd", "kind", "namespace", "name", "path"], _TEXT)
    status = {"enum": ["used", "unused", "expired"]}
    # An outcome is null if it could not be tried.
    outcome = {"type": ["boolean", "null"]}
    release = _object(
        dict.fromkeys(["name", "from", "to", "installer"], _TEXT)
        | dict.fromkeys(["upgrades", "rollsBack"], outcome)
        | dict.fromkeys(["added", "changed", "removed", "kept"], _list(ref))
    )
    operator = _object(dict.fromkeys(["reconciled", "restarts", "rollbackRestarts"], _COUNT) | {"rollsBack": outcome})
    verdict = {"enum": ["breaking", "review", "compatible"]}
    report = _object(
        {"format": {"const": REPORT_FORMAT}, "verdict": verdict, "coverage": coverage, "findings": findings},
        title=_TEXT,
        rollback=_object({"possible": _FLAG, "blockedBy": _list(_TEXT)}, unverified=_FLAG),
        convert=_object({"findings": _list(_TEXT), "commands": _list(_TEXT)}),
        releases=_list(release),
        operator=operator,
        severities=_map(severity),
        exceptions=_list(_object(exception | {"status": status, "findings": findings}, **selectors)),
        base=_TEXT,
        bumps=_list(_object(bump, **dict.fromkeys(["from", "to"], _TEXT), clusters=_list(_TEXT))),
        clusters=_list(_TEXT),
        files=_list(_object({"file": _TEXT, "status": {"enum": [one.value for one in FileStatus]}}, reason=_TEXT)),
    )
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Report"}
    return head | report | {"$defs": {"finding": finding}}


def _object(required: Json, **optional: object) -> Json:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _list(items: object) -> Json:
    return {"type": "array", "items": items}


def _map(values: object) -> Json:
    return {"type": "object", "additionalProperties": values}
