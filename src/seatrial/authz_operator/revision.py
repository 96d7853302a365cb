"""A revision, and its copy: two immutable Secrets that nothing a user edits can reach.

One holds the files and credentials that the pods use, and is named as their Deployment is. The other is the record:
the pods' finished template, the requests and a stored schema. Pods are always made from that stored template, so a
release of Seatrial that would render another one restarts nothing.
"""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson
from pydantic import Field

from seatrial.authz.decisions import DecisionRequest, RequestEntry, exact_json
from seatrial.authz.engine import engine_named, read_all
from seatrial.authz.request_files import in_memory
from seatrial.authz_operator.errors import BlockedError
from seatrial.authz_operator.names import short_digest
from seatrial.authz_operator.sources import Files, files_digest
from seatrial.authz_operator.status import StoredModel
from seatrial.model.redaction import SecretWordRedactor

REVISION_FORMAT = 1
# Keys of the pods' Secret that the operator itself reads.
TOKEN, CERTIFICATE, PRIVATE_KEY, CA_BUNDLE = "token", "tls.crt", "tls.key", "ca.crt"
# Every key that an engine takes from its clients, with commas between them.
CLIENT_KEYS = "keys"


class Release(StoredModel):
    """A version of an engine that has a datastore. It is also a node of SpiceDB's update graph."""

    id: str
    tag: str = ""
    digest: str = ""
    # The state of the datastore that it needs.
    migration: str = ""
    phase: str = ""

    @property
    def is_phase(self) -> bool:
        """It runs a release on a datastore that is not yet at that release's head."""
        return bool(self.phase) or self.tag not in ("", self.id)


class ServiceRevision(StoredModel):
    format: int
    engine: str
    version: str
    deployment: str
    files: str
    template: dict[str, Any]
    port: int
    request_files: list[str]
    # Whole objects that the pods need beside them.
    companions: list[dict[str, Any]] = Field(default=[])
    server_name: str = ""
    # The type, the ports and the annotations of the Service, where they are not the default.
    service: dict[str, Any] = Field(default={})
    # What came from Secrets: keys of the pods' Secret, and the words `requests` and `schema`.
    secrets: list[str] = Field(default=[])
    # The rest is only for an engine with a datastore.
    release: Release | None = Field(default=None, alias="node")
    settings: dict[str, Any] = Field(default={})
    job: dict[str, Any] = Field(default={})
    scratch: dict[str, Any] = Field(default={})
    scratch_limit: int = 0

    @property
    def has_datastore(self) -> bool:
        return self.release is not None


@dataclass(frozen=True, repr=False)
class RevisionData:
    revision: ServiceRevision
    files: Files
    requests: Files
    # None until the operator is in charge of the schema in the datastore.
    schema: str | None = None

    @cached_property
    def record(self) -> Files:
        record = {"revision.json": exact_json(self.revision.to_json())}
        for index, name in enumerate(self.revision.request_files):
            record[f"requests-{index}"] = zlib.compress(self.requests[name])
        return record | ({} if self.schema is None else {"schema": self.schema.encode()})

    @property
    def digest(self) -> str:
        return files_digest(self.record)

    @cached_property
    def entries(self) -> list[RequestEntry]:
        return list(read_all(engine_named(self.revision.engine), in_memory(self.requests)))

    @property
    def own_requests(self) -> list[DecisionRequest]:
        return [entry for entry in self.entries if isinstance(entry, DecisionRequest)]

    @property
    def secret_values(self) -> list[bytes]:
        others = {"requests": b"\n".join(self.requests.values()), "schema": (self.schema or "").encode()}
        return [(others | self.files)[name] for name in self.revision.secrets]

    def redact(self, text: str) -> str:
        return SecretWordRedactor(self.secret_values).text(text)


def record_name(service: str, digest: str) -> str:
    return f"{service}-revision-{short_digest(digest)}"


def read_revision(record: Files) -> ServiceRevision:
    data = orjson.loads(record["revision.json"])
    if data["format"] > REVISION_FORMAT:
        raise BlockedError("NewerFormat", "A later release of Seatrial made this revision. Run that release.")
    return ServiceRevision.model_validate(data)


def read_revision_data(record: Files, files: Files) -> RevisionData:
    revision = read_revision(record)
    requests = {name: zlib.decompress(record[f"requests-{at}"]) for at, name in enumerate(revision.request_files)}
    return RevisionData(revision, files, requests, record["schema"].decode() if "schema" in record else None)
