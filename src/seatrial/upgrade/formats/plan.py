"""The plan: one JSON file that holds all that its signers accept.

It goes into git, so it holds names, CRDs and digests, and no value of an object or of a release.

Format 2 grows by optional keys. A new key defaults to None and is then left out of the file, so an earlier Seatrial
opens every plan that does not use it. It refuses a plan with a key, a choice or a `kind` that it does not know, since
it would otherwise carry out less than was signed. A key never changes its meaning.
"""

import codecs
import enum
import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from seatrial.model.crd import Crd
from seatrial.model.document import Document, Json, Location, Origin, as_dict
from seatrial.model.errors import InputError
from seatrial.model.findings import Severity
from seatrial.model.install_plan import InstallPlan, PlanModel
from seatrial.model.paths import format_path
from seatrial.model.settings import Exemption
from seatrial.model.text import shorten
from seatrial.upgrade.formats.dependants import DependantPolicy, DependantsPlan, OwnerNotice
from seatrial.upgrade.formats.upgrade_file import ApprovalPolicy, Owners, Waves, Window

FORMAT = 2
LARGEST_BYTES = 512 * 1024 * 1024


class ActiveCrd(enum.StrEnum):
    """The CRD that is in force while objects are converted."""

    NEW = "new"
    OLD = "old"
    BRIDGE = "bridge"


class CrdPlan(PlanModel):
    """How one CRD and its objects get to the next release. `old`, `new` and `bridge` are keys of `Plan.crds`."""

    crd: str
    old: str | None = None
    new: str | None = None
    bridge: str | None = None
    active_crd: ActiveCrd = Field(default=ActiveCrd.NEW, validation_alias="holder", serialization_alias="holder")
    # These are positions in the plan's compiled rules, in the order in which they apply.
    rules: list[int] = []
    # By NAMESPACE/NAME, these are the values that an exception gives up.
    dropped: dict[str, list[str]] = {}
    objects: int = 0
    # So many of them change their content, in these fields.
    reshaped: int = 0
    fields: list[str] = []
    # Objects are first rewritten under the old CRD, to leave versions that the new one lacks.
    migrates_first: bool = Field(default=False, validation_alias="tidies", serialization_alias="tidies")
    moves: bool = False
    # The new CRD's own webhook converts between the storage versions.
    by_webhook: bool = False
    copies_to: str | None = None

    @property
    def changes_crd(self) -> bool:
        return self.new not in (None, self.old)

    @property
    def while_moving(self) -> str | None:
        return {ActiveCrd.NEW: self.new, ActiveCrd.OLD: self.old, ActiveCrd.BRIDGE: self.bridge}[self.active_crd]


class Order(enum.StrEnum):
    OPERATOR_FIRST = "operator-first"
    OBJECTS_FIRST = "objects-first"
    STOPPED = "operator-stopped"
    NO_OPERATOR = "no-operator"


class Action(enum.StrEnum):
    MIGRATE_FIRST = "tidy"
    STOP = "stop"
    # Both wait for dependants or repair them: before any CRD changes, or once their new version is served.
    DEPENDANTS_FIRST = "dependants-first"
    DEPENDANTS = "dependants"
    INSTALL = "install"
    MOVE = "move"
    FINISH = "finish"
    STORE = "store"
    OPERATOR = "operator"
    VERIFY = "relabel"


class Step(PlanModel):
    action: Action
    text: str
    # This is how long it should take. None means that the rehearsal did not take the step.
    seconds: int | None = None


class Outcome(enum.StrEnum):
    RECONCILED = "reconciled"
    FAILED = "failed"
    UNVERIFIED = "unverified"


class Cell(PlanModel):
    operator: Literal["old", "new"]
    objects: Literal["old", "new"]
    result: Outcome
    detail: str = ""
    # By object, this says why it does not count as reconciled.
    failures: dict[str, str] = {}
    # Only format 1 holds lines of the operator's log.
    log: list[str] | None = None


class WithheldCrds(PlanModel):
    """The new CRDs whose labels, annotations and webhook URL `apply` reads from the release again, and how."""

    crds: list[str]
    # These are the digests of a chart and its values, or else of each CRD.
    pins: dict[str, str]
    # A chart is rendered with these, and as the release of this namespace and name.
    api_versions: list[str] = []
    release: tuple[str, str] | None = None
    # This is a digest of the Helm release whose values are kept, and where its records are.
    installed: str | None = None
    storage_namespace: str | None = None


class FurtherRelease(PlanModel):
    """A Helm release that the operator's step upgrades too. The hop's routes include its CRDs."""

    release: str
    from_version: str | None = None
    version: str | None = None
    # The releases go in the order of this number, which is 0 for the operator's.
    position: int
    install: InstallPlan
    withheld: WithheldCrds | None = None


class Hop(PlanModel):
    """The part of an upgrade that leads from one release to the next."""

    release: str
    # These are the charts' versions, where they are known.
    from_version: str | None = None
    version: str | None = None
    routes: list[CrdPlan]
    operator: InstallPlan | None = None
    withheld: WithheldCrds | None = None
    # They are listed as in the Upgrade file's `with`.
    further: list[FurtherRelease] | None = None
    matrix: list[Cell] = []
    compatibility: str = "unverified"
    order: Order = Order.NO_OPERATOR
    steps: list[Step] = []

    @property
    def install_plans(self) -> list[InstallPlan]:
        """Returns the operator's and those of the further releases, in the order in which they are carried out."""
        plans = {0: self.operator} | {one.position: one.install for one in self.further or []}
        return [plan for _, plan in sorted(plans.items()) if plan]

    @property
    def withholds_crds(self) -> bool:
        return bool(self.withheld) or any(one.withheld for one in self.further or [])


class ClusterIdentity(PlanModel):
    # It is the uid of the namespace kube-system. The rest is for people, and may differ between kubeconfigs.
    uid: str
    context: str
    kubernetes: str


class OwnerScope(PlanModel):
    """What one principal owns. `objects` names them, by CRD."""

    owner: str
    operator: bool = False
    crds: bool = False
    objects: dict[str, list[str]] = {}


class Rehearsed(PlanModel):
    place: Literal["sandbox", "cluster"]
    ran_operator: bool
    objects: int
    # These are the steps that the rehearsal and its rollback took.
    steps: list[str]
    rollback: list[str]
    rollback_seconds: int | None = None


class PinnedCheck(PlanModel):
    """One of the team's own checks. Its arguments may hold a token, so they stay in the pinned Upgrade file."""

    name: str
    program: str
    # By name, these are the digests of the files that its command names.
    pins: dict[str, str]


class RulesText(PlanModel):
    file: str
    text: str


class _StoredObject(BaseModel):
    kind: str
    namespace: str | None = None
    name: str | None = None


class _StoredFinding(BaseModel):
    """These are the keys that are read. A finding may have others."""

    id: str
    rule: str
    severity: Severity
    message: str
    crd: str | None = None
    path: str | None = None
    object: _StoredObject | None = None


class _StoredException(Exemption):
    status: str = ""
    findings: list[_StoredFinding]


def _shaped_like(model: type[BaseModel]) -> AfterValidator:
    """The data stays as it is written, since reports print it."""

    def check(data: Json) -> Json:
        model.model_validate(data)
        return data

    return AfterValidator(check)


class Plan(PlanModel):
    format: Literal[1, 2] = 2
    kind: Literal["Plan"] = "Plan"
    # It holds the version of Seatrial, so that an earlier one can say which is needed.
    written_by: str | None = None
    name: str
    created: datetime
    cluster: ClusterIdentity
    window: Window | None = None
    ticket: str | None = None
    approvals: ApprovalPolicy | None = None
    signers: Annotated[list[str], Field(min_length=1)]
    owners: Owners
    shares: list[OwnerScope]
    hops: Annotated[list[Hop], Field(min_length=1)]
    rehearsal: Rehearsed | None = None
    # These are the ledger's counts, by check.
    checks: dict[str, dict[str, int]] | None = None
    unverified: list[str] = []
    findings: list[Annotated[Json, _shaped_like(_StoredFinding)]] = []
    exceptions: list[Annotated[Json, _shaped_like(_StoredException)]] = []
    severities: dict[str, str] = {}
    # What is pinned is fetched through these again.
    mirrors: dict[str, str] | None = None
    dependants: DependantsPlan | None = None
    notices: list[OwnerNotice] | None = None
    git: list[str] = []
    waves: Waves
    own_checks: list[PinnedCheck] | None = None
    # So many objects were reconciled when the plan was made.
    ready: int | None = None
    reconciled: dict[str, str] = {}
    conversion: RulesText | None = None
    # The path is relative to the plan. The file is read again only for what is pinned.
    upgrade_file: str
    upgrade_digest: str
    # By uid, this is the resourceVersion at which each object was checked.
    inventory: dict[str, str]
    crds: dict[str, dict[str, Any]]

    @property
    def is_coordinated(self) -> bool:
        return len(self.shares) > 1

    @property
    def dependant_policy(self) -> DependantPolicy:
        return self.dependants.policy if self.dependants else DependantPolicy.REFUSE

    @property
    def crd_names(self) -> list[str]:
        return sorted({route.crd for hop in self.hops for route in hop.routes})

    def crd(self, key: str | None) -> Crd:
        assert key
        return Crd.read(Document(self.crds[key], Origin(Location(key))))

    def encode(self) -> bytes:
        data = self.model_dump(mode="json", by_alias=True, exclude={"crds"}, exclude_none=True) | {"crds": self.crds}
        return encode_for_signing(data)


def encode_for_signing(data: Json) -> bytes:
    """The bytes are ASCII, so that a terminal or a diff shows exactly what is signed."""
    return json.dumps(data, indent=1).encode() + b"\n"


def read_plan_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > LARGEST_BYTES:
            raise InputError(str(path), None, f"larger than the limit of {LARGEST_BYTES // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(str(path), None, f"cannot be read: {error.strerror}") from None


def require_exact_bytes(content: bytes, name: str) -> None:
    if content.startswith(codecs.BOM_UTF8) or b"\r\n" in content:
        cause = "an editor or git has changed its line ends or its encoding, and signatures are of its exact bytes"
        raise InputError(name, None, f"{cause}; mark it -text in .gitattributes")


def decode_plan(content: bytes, name: str) -> Plan:
    require_exact_bytes(content, name)
    try:
        data = as_dict(orjson.loads(content))
    except orjson.JSONDecodeError as error:
        raise InputError(name, error.lineno, "not a plan as `seatrial plan --out` writes it") from None
    # Every plan of another kind, such as one for several clusters, says who wrote it.
    if data.get("kind") != "Plan" and "writtenBy" not in data:
        raise InputError(name, None, "not a plan as `seatrial plan --out` writes it")
    needed = f"run Seatrial {shorten(str(data['writtenBy']), 40)}" if "writtenBy" in data else "run that version"
    if data.get("format") not in range(1, FORMAT + 1):
        raise InputError(name, None, f"the plan is from a later Seatrial; {needed}")
    try:
        return Plan.model_validate(data)
    except ValidationError as error:
        problems = error.errors()
        unknown = [one for one in problems if one["type"] in ("extra_forbidden", "literal_error", "enum")]
        where = format_path((unknown or problems)[0]["loc"])
        if unknown and data["format"] == FORMAT:
            cause = f"this Seatrial does not know what the plan says at {where}, so it cannot do all that is signed"
            cause += f"; the plan is from a later Seatrial, or was edited: {needed}"
        else:
            cause = f"the plan was edited at {where}; plan again"
        raise InputError(name, None, cause) from None
