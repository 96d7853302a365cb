"""The status is the operator's whole memory: it records an intent here before it acts on it."""

import enum
from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from seatrial.authz_operator.names import short_digest
from seatrial.model.document import Json

STATUS_FORMAT = 1


class StoredModel(BaseModel):
    """Unknown keys are ignored, since a later release may have written them."""

    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, populate_by_name=True, use_attribute_docstrings=True
    )

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class Phase(enum.StrEnum):
    CHECKING = "Checking"
    MIGRATING = "Migrating"
    STARTING = "Starting"
    COMPARING = "Comparing"
    SWITCHING = "Switching"
    WATCHING = "Watching"
    DRAINING = "Draining"
    HELD = "Held"
    ROLLING_BACK = "RollingBack"
    REFUSED = "Refused"
    FAILED = "Failed"


class Inspection(StoredModel):
    migration: str = ""
    """The one that the datastore is at. There is none if it is empty."""
    head: str = ""
    """The one that the release needs."""


class Datastore(StoredModel):
    migration: str = ""
    """The last one that a pod has confirmed."""
    attempted: list[str] = []
    """Later ones that may have been applied."""
    baseline: str = ""
    """The digest of the answers from before a migration, until new pods have been compared with them."""

    def as_found(self, inspection: Inspection | None) -> "Datastore":
        if inspection is None or inspection.migration in self.attempted:
            return self
        if inspection.migration == self.migration:
            return self.replace(attempted=[])
        # Someone else has migrated it, or has restored a backup.
        return Datastore(migration=inspection.migration)


class RevisionRef(StoredModel):
    revision: str
    """The digest of the revision's copy."""
    deployment: str
    version: str
    configuration: str
    policy: str
    requests: str
    credentials: str = ""
    declared: str = ""
    """The digest of the spec and the sources that it fulfils. A step on the way there has none."""
    decisions: str = ""
    """A fingerprint of its answers to its own requests, as last asked."""
    stored_schema: str = ""
    admitted: str = ""
    """How it passed the gate."""
    problem: str = ""
    """Why its decisions or its schema could not be confirmed."""
    datastore: Datastore | None = None
    """The state of its datastore, once a later revision names another."""
    service: dict[str, Any] = {}
    """The type, the ports and the annotations of the Service, where they are not the default."""
    tls_secret: str = ""
    """The Secret that its certificate came from."""
    renewal: str = ""
    """The digest of its files with a renewed certificate, if its pods use those."""

    @property
    def label(self) -> str:
        return f"{self.version} (revision {short_digest(self.revision)})"


class DifferenceStatus(StoredModel):
    rule: str
    source: str
    request: str = ""
    message: str


class ComparisonStatus(StoredModel):
    reason: str
    message: str
    digest: str = ""
    """What spec.promote must be to accept it. There is none if it cannot be promoted."""
    requests: int = 0
    passed_over: int = 0
    intended: int = 0
    counts: dict[str, int] = {}
    differences: list[DifferenceStatus] = []
    unreached: list[DifferenceStatus] = []
    """Changed rules that no request reaches. They hold no rollout."""


class Rollout(StoredModel):
    phase: Phase
    since: datetime
    started: datetime
    declared: str
    retry: str = ""
    candidate: RevisionRef | None = None
    reason: str = ""
    message: str = ""
    migration: str = ""
    job: str = ""
    """The Job that inspects or migrates the datastore, once it has been made."""
    inspection: Inspection | None = None
    """What the engine's program said about the datastore."""
    restarts: int = 0
    has_differed: bool = False
    is_rollback: bool = False
    """The candidate is the previous revision, and is not compared."""
    earlier: RevisionRef | None = None
    """What was the previous revision until the switch."""


class RollbackRequest(StoredModel):
    request: str
    """The last value of the annotation seatrial.dev/rollback that was answered."""
    refusal: str = ""


class RolledBack(StoredModel):
    left: RevisionRef
    """The revision that is not rolled out again."""
    declared: str
    lasting: str = ""
    """The digest of its spec and its sources, but for the requests and the certificate."""
    retry: str = ""


class Adopted(StoredModel):
    spec: dict[str, Any]
    """The Service as it was found."""
    replicas: int = 0


class Drift(StoredModel):
    object: str
    change: str
    by: str
    time: datetime


class Condition(StoredModel):
    type: str
    status: str
    reason: str
    message: str
    last_transition_time: datetime
    observed_generation: int


class ServiceStatus(StoredModel):
    format: int = 0
    observed_generation: int = 0
    phase: str = ""
    serving_version: str = ""
    conditions: list[Condition] = []
    serving: RevisionRef | None = None
    previous: RevisionRef | None = None
    """The last known-good revision before the serving one."""
    rollout: Rollout | None = None
    comparison: ComparisonStatus | None = None
    datastore: Datastore = Datastore()
    adopted: Adopted | None = None
    rollback_request: RollbackRequest | None = None
    rolled_back: RolledBack | None = None
    drift: list[Drift] = []
    """The latest repairs."""
    address: str = ""
    replicas: int = 0
    ready_replicas: int = 0
    selector: str = ""

    @property
    def rollout_phase(self) -> Phase | None:
        return self.rollout.phase if self.rollout else None

    def datastore_of(self, ref: RevisionRef | None) -> Datastore:
        return (ref and ref.datastore) or self.datastore

    def condition(self, name: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == name), None)
