"""The parts of a plan that say who depends on a version that goes away, and what each owner must change."""

import enum

from seatrial.model.install_plan import PlanModel, StoredRef


class DependantPolicy(enum.StrEnum):
    REFUSE = "refuse"
    WAIT = "wait"
    REPAIR = "repair"


class Dependant(PlanModel):
    """It is either a Helm release, as NAMESPACE/NAME, or an object with an owner reference."""

    release: str | None = None
    object: StoredRef | None = None
    crd: str
    version: str
    owner: str

    def __str__(self) -> str:
        return f"the Helm release {self.release}" if self.release else str(self.object)


class DependantsPlan(PlanModel):
    policy: DependantPolicy
    # These were there when the plan was made. The policy also covers those that come later.
    found: list[Dependant] = []


class ManifestChange(PlanModel):
    """Objects of one kind, whose manifests come from one place and need the same change."""

    kind: str
    # Both are apiVersions. They are the same where only fields change.
    old: str
    new: str
    fields: list[str] = []
    # It says who applies them, such as "the Helm release shop/storefront".
    applied_by: str
    objects: list[str]
    # The old release cannot take the changed manifests, so a rollback must change them back.
    is_undone_by_rollback: bool


class OwnerNotice(PlanModel):
    """What one owner is told before signing. None of it blocks the upgrade."""

    owner: str
    # These stop being served. Each is such as "Widget example.com/v1beta1".
    unserved: list[str] = []
    manifests: list[ManifestChange] = []
