"""The plan: one JSON file that holds all that its signers accept. It holds no Secret, and no value of an object."""

import codecs
import enum
import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from pydantic import ConfigDict, Field, ValidationError

from seatrial.model.document import Json, mapping
from seatrial.model.errors import InputError
from seatrial.model.user_files import Strict
from seatrial.upgrade.formats.request import Owners, Waves, Window

FORMAT = 1
LARGEST_BYTES = 512 * 1024 * 1024


class Part(Strict):
    model_config = ConfigDict(populate_by_name=True)


class Holder(enum.StrEnum):
    """The CRD that is in force while objects are converted."""

    NEW = "new"
    OLD = "old"
    BRIDGE = "bridge"


class Route(Part):
    """How one CRD and its objects get to the next release. `old`, `new` and `bridge` are keys of `Plan.crds`."""

    crd: str
    old: str | None = None
    new: str | None = None
    bridge: str | None = None
    holder: Holder = Holder.NEW
    # Positions in the plan's compiled rules, in the order in which they apply.
    rules: list[int] = []
    # By NAMESPACE/NAME, the values that an exception gives up.
    dropped: dict[str, list[str]] = {}
    objects: int = 0
    # How many of them change their content, and in which fields.
    reshaped: int = 0
    fields: list[str] = []
    # Objects are first rewritten under the old CRD, to leave versions that the new one lacks.
    tidies: bool = False
    moves: bool = False
    # The new CRD's own webhook converts between the storage versions.
    by_webhook: bool = False
    copies_to: str | None = None

    @property
    def while_moving(self) -> str | None:
        return {Holder.NEW: self.new, Holder.OLD: self.old, Holder.BRIDGE: self.bridge}[self.holder]


class Order(enum.StrEnum):
    OPERATOR_FIRST = "operator-first"
    OBJECTS_FIRST = "objects-first"
    STOPPED = "operator-stopped"
    NO_OPERATOR = "no-operator"


class Action(enum.StrEnum):
    TIDY = "tidy"
    STOP = "stop"
    INSTALL = "install"
    MOVE = "move"
    FINISH = "finish"
    STORE = "store"
    OPERATOR = "operator"
    RELABEL = "relabel"


class Step(Part):
    action: Action
    text: str


class Outcome(enum.StrEnum):
    RECONCILED = "reconciled"
    FAILED = "failed"
    UNVERIFIED = "unverified"


class Cell(Part):
    operator: Literal["old", "new"]
    objects: Literal["old", "new"]
    result: Outcome
    detail: str = ""
    # By object, why it does not count as reconciled.
    failures: dict[str, str] = {}
    log: list[str] = []


class Ref(Part):
    api_version: str
    kind: str
    namespace: str | None = None
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace + '/' if self.namespace else ''}{self.name}"


class Delivery(Part):
    """How a release's operator gets into the cluster. `hand` means that Seatrial has no way of its own."""

    by: Literal["helm", "manifests", "gitops", "hand"]
    namespace: str
    release: str | None = None
    # A digest of the Helm release that the plan starts from.
    installed: str | None = None
    timeout: str = "5m"
    # Of both releases.
    workloads: list[Ref] = []
    writes: list[Ref] = []
    removes: list[Ref] = []
    # Unless they come from a chart. Secrets are left out, and pinned.
    manifests: list[Json] = []
    # By workload.
    images: dict[str, list[str]] = {}
    # By what is pinned, its digest.
    pins: dict[str, str] = {}
    # The CRDs that the chart has in its templates.
    templated: list[str] = []


class Hop(Part):
    """From one release to the next."""

    release: str
    routes: list[Route]
    operator: Delivery | None = None
    matrix: list[Cell] = []
    compatibility: str = "unverified"
    order: Order = Order.NO_OPERATOR
    steps: list[Step] = []


class ClusterIdentity(Part):
    # Of the namespace kube-system. The rest is for people, and may differ from one kubeconfig to the next.
    uid: str
    context: str
    kubernetes: str


class Share(Part):
    """What one principal owns. `objects` names them, by CRD."""

    owner: str
    operator: bool = False
    crds: bool = False
    objects: dict[str, list[str]] = {}


class Rehearsed(Part):
    place: Literal["sandbox", "cluster"]
    ran_operator: bool
    objects: int
    # What the rehearsal and its rollback did, step by step.
    steps: list[str]
    rollback: list[str]


class RulesText(Part):
    file: str
    text: str


class Plan(Part):
    format: Literal[1] = 1
    kind: Literal["Plan"] = "Plan"
    name: str
    created: datetime
    cluster: ClusterIdentity
    window: Window | None = None
    signers: Annotated[list[str], Field(min_length=1)]
    owners: Owners
    shares: list[Share]
    hops: Annotated[list[Hop], Field(min_length=1)]
    rehearsal: Rehearsed | None = None
    unverified: list[str] = []
    findings: list[Json] = []
    exceptions: list[Json] = []
    severities: dict[str, str] = {}
    git: list[str] = []
    waves: Waves
    reconciled: dict[str, str] = {}
    conversion: RulesText | None = None
    # Relative to the plan. It is read again only for what is pinned.
    upgrade_file: str
    upgrade_digest: str
    # By uid, the resourceVersion at which each object was judged.
    inventory: dict[str, str]
    crds: dict[str, dict[str, Any]]

    @property
    def is_coordinated(self) -> bool:
        return len(self.shares) > 1

    @property
    def crd_names(self) -> list[str]:
        return sorted({route.crd for hop in self.hops for route in hop.routes})

    def encode(self) -> bytes:
        """ASCII, so that a terminal or a diff shows exactly what is signed."""
        data = self.model_dump(mode="json", by_alias=True, exclude={"crds"}, exclude_none=True) | {"crds": self.crds}
        return json.dumps(data, indent=1).encode() + b"\n"


def read_plan_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > LARGEST_BYTES:
            raise InputError(str(path), None, f"larger than the limit of {LARGEST_BYTES // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(str(path), None, f"cannot be read: {error.strerror}") from None


def decode_plan(content: bytes, name: str) -> Plan:
    if content.startswith(codecs.BOM_UTF8) or b"\r\n" in content:
        cause = "an editor or git has changed its line ends or its encoding, and signatures are of its exact bytes"
        raise InputError(name, None, f"{cause}; mark it -text in .gitattributes")
    try:
        data = mapping(orjson.loads(content))
    except orjson.JSONDecodeError as error:
        raise InputError(name, error.lineno, "not a plan as `seatrial plan --out` writes it") from None
    if data.get("kind") != "Plan":
        raise InputError(name, None, "not a plan as `seatrial plan --out` writes it")
    if data.get("format") != FORMAT:
        raise InputError(name, None, "the plan is from a later Seatrial; run that version")
    try:
        return Plan.model_validate(data)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(name, None, f"the plan was edited at {where}; plan again") from None


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
