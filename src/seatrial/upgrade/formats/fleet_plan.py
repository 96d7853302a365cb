"""The plan of a fleet: a list of single-cluster plans by their digests. A signature of the list covers them all.

Each cluster's plan is a file of its own, so that only a few are in memory at once.
"""

import contextlib
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self

import orjson
from pydantic import Field, ValidationError

from seatrial.model.document import as_dict, digest_of
from seatrial.model.errors import InputError
from seatrial.model.install_plan import PlanModel
from seatrial.model.paths import format_path
from seatrial.upgrade.formats.plan import Plan, decode_plan, encode_for_signing, read_plan_bytes, require_exact_bytes
from seatrial.upgrade.formats.upgrade_file import ApprovalPolicy

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"


class FleetCluster(PlanModel):
    context: str
    # The path is relative to the fleet's plan. The plan in it is bound to the cluster's identity.
    plan: str = Field(pattern=rf"^{_PART}/{_PART}\.json$")
    digest: str

    @property
    def folder_name(self) -> str:
        return Path(self.plan).stem


class Difference(PlanModel):
    subject: str
    # By each of its values, these are the contexts that have it.
    values: dict[str, list[str]]


class FleetPlan(PlanModel):
    format: Literal[1] = 1
    kind: Literal["FleetPlan"] = "FleetPlan"
    written_by: str
    name: str
    created: datetime
    signers: Annotated[list[str], Field(min_length=1)]
    approvals: ApprovalPolicy | None = None
    stages: Annotated[list[Annotated[list[FleetCluster], Field(min_length=1)]], Field(min_length=1)]
    differences: list[Difference] = []

    @property
    def clusters(self) -> list[FleetCluster]:
        return [cluster for stage in self.stages for cluster in stage]

    def encode(self) -> bytes:
        return encode_for_signing(self.model_dump(mode="json", by_alias=True, exclude_none=True))


@dataclass(frozen=True)
class FleetFile:
    path: Path
    content: bytes
    plan: FleetPlan

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Returns None if the file is anything else, such as the plan of one cluster."""
        content, data = read_plan_bytes(path), {}
        require_exact_bytes(content, str(path))
        with contextlib.suppress(orjson.JSONDecodeError):
            data = as_dict(orjson.loads(content))
        if data.get("kind") != "FleetPlan":
            return None
        try:
            return cls(path, content, FleetPlan.model_validate(data))
        except ValidationError as error:
            where = format_path(error.errors()[0]["loc"])
            cause = f"the plan was edited at {where}, or is from a later Seatrial; plan again, or run that version"
            raise InputError(str(path), None, cause) from None

    def path_of(self, cluster: FleetCluster) -> Path:
        return self.path.parent / cluster.plan

    def plan_of(self, cluster: FleetCluster) -> Plan:
        path = self.path_of(cluster)
        content = read_plan_bytes(path)
        self.require_listed(content, path)
        return decode_plan(content, str(path))

    def lists(self, content: bytes) -> bool:
        return digest_of(content) in {cluster.digest for cluster in self.plan.clusters}

    def require_listed(self, content: bytes, path: Path) -> None:
        if {one.digest for one in self.plan.clusters if self.path_of(one) == path} != {digest_of(content)}:
            raise InputError(str(path), None, f"is not the plan that {self.path.name} lists; plan and approve again")
