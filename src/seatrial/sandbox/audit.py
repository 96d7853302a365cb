"""Reads the sandbox's audit log: who wrote, deleted or was forbidden what."""

from dataclasses import dataclass, field
from pathlib import Path

import orjson

from seatrial.model.document import Json, as_dict
from seatrial.sandbox.control_plane import CONTROLLERS_USER

_LOG, _POLICY = "audit.log", "audit-policy.json"
# The size is in MiB. A log that was rotated would lose its marks.
AUDIT_FLAGS = (f"--audit-log-path={_LOG}", f"--audit-policy-file={_POLICY}", "--audit-log-maxsize=1000000")
_DELETES = ("delete", "deletecollection")
_WRITES = ("create", "update", "patch", *_DELETES)
# No level above Metadata is used, since those would put the content of Secrets into the log.
_RULES = [
    {"level": "None", "users": ["system:apiserver"]},
    {"level": "None", "nonResourceURLs": ["*"]},
    {"level": "None", "users": [CONTROLLERS_USER], "verbs": ["get", "list", "watch"]},
    # A watch is logged when it starts, since it may never end.
    {"level": "Metadata", "verbs": ["watch"], "omitStages": ["ResponseComplete"]},
    {"level": "Metadata"},
]
AUDIT_FILES = {
    _POLICY: orjson.dumps(
        {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": _RULES}
    )
}


@dataclass(frozen=True, slots=True)
class AuditEvent:
    """One request and its answer. What a request does not name, such as the name in a list, is empty."""

    user: str
    user_agent: str
    verb: str
    group: str
    version: str
    # This is the plural, such as `deployments`.
    resource: str
    subresource: str
    namespace: str
    name: str
    request_uri: str
    code: int
    # This is when the server answered, in RFC 3339.
    time: str
    is_dry_run: bool
    # RBAC refused it. A refusal by admission can have the same code.
    is_forbidden: bool
    # This is the server's Status, with `message` and `details.causes` for a refusal. It can quote any value.
    status: Json = field(repr=False, compare=False)

    @property
    def is_write(self) -> bool:
        """It was carried out. That includes a delete, and a write that changed nothing."""
        return self.verb in _WRITES and self.code < 300 and not self.is_dry_run

    @property
    def is_delete(self) -> bool:
        return self.is_write and self.verb in _DELETES


class AuditLog:
    """Holds every request for a resource, but for the server's own and the reads of its controllers."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _LOG

    def mark(self) -> int:
        """Returns the present end of the log. A request that has been answered lies before it."""
        return self._path.stat().st_size if self._path.exists() else 0

    def since(self, mark: int) -> list[AuditEvent]:
        return self.read(mark)[0]

    def read(self, mark: int) -> tuple[list[AuditEvent], int]:
        """Returns the events after `mark`, and the mark from which to go on."""
        if not self._path.exists():
            return [], mark
        events = []
        with self._path.open("rb") as log:
            # A mark that was taken during a write lies inside a line, which is then passed over.
            if mark:
                log.seek(mark - 1)
                log.readline()
            position = log.tell()
            for line in log:
                if not line.endswith(b"\n"):
                    break
                position += len(line)
                events.append(_event(orjson.loads(line)))
        return events, position


def _event(entry: Json) -> AuditEvent:
    target, status = as_dict(entry.get("objectRef")), as_dict(entry.get("responseStatus"))
    return AuditEvent(
        user=as_dict(entry.get("impersonatedUser") or entry.get("user")).get("username", ""),
        user_agent=entry.get("userAgent", ""),
        verb=entry["verb"],
        group=target.get("apiGroup", ""),
        version=target.get("apiVersion", ""),
        resource=target.get("resource", ""),
        subresource=target.get("subresource", ""),
        namespace=target.get("namespace", "") if target.get("resource") != "namespaces" else "",
        name=target.get("name", ""),
        request_uri=entry["requestURI"],
        code=status.get("code", 0),
        time=entry["stageTimestamp"],
        is_dry_run="dryRun=All" in entry["requestURI"].partition("?")[2].split("&"),
        is_forbidden=as_dict(entry.get("annotations")).get("authorization.k8s.io/decision") == "forbid",
        status=status,
    )
