"""What the steps of one hop share, on the way forward and on the way back."""

import enum
import time
from typing import NamedTuple

from seatrial.conversion.rules import ObjectType
from seatrial.model.crd import Crd
from seatrial.model.document import Json
from seatrial.rewrite.crds import as_crd
from seatrial.upgrade.execution.rollback_states import CrdRollbackState, HopUpgradeState, hop_upgrade_state
from seatrial.upgrade.execution.run import APPLY, HopSnapshot, Run
from seatrial.upgrade.formats.plan import Action, CrdPlan
from seatrial.upgrade.objects.converter import Converter
from seatrial.upgrade.objects.history import History
from seatrial.upgrade.objects.migrate import MigrateTransform
from seatrial.upgrade.objects.passes import Passes
from seatrial.upgrade.objects.restore import RollbackRule


class CrdStage(enum.StrEnum):
    """The definitions that a run derives, and that the plan therefore has no key for. The journal stores the values."""

    # It refuses writes of what the new CRD lacks.
    CLOSED = "vacating"
    # It stores the old version again, and still has its webhook.
    OLD_STORAGE = "unhooking"
    RETURN_BRIDGE = "return"
    # It refuses writes of what the old CRD lacks.
    CLOSED_FOR_ROLLBACK = "vacating-back"
    RESTORED = "restored"


class CrdRewrite(NamedTuple):
    passes: Passes
    # It is None for objects that are copied, since their CRD's storedVersions are not trimmed.
    migrate: MigrateTransform | None


class HopRun:
    def __init__(self, run: Run, index: int, snapshot: HopSnapshot) -> None:
        self.run, self.index, self.snapshot = run, index, snapshot
        self.plan, self.installer = run.plan.hops[index], run.installers[index]
        self.history = History(run.object_log, index)

    @property
    def is_operator_touched(self) -> bool:
        """Whether the upgrade has begun to replace the operator."""
        return self.run.journal.has_begun(APPLY, self.index, Action.OPERATOR)

    def converter(self, route: CrdPlan) -> Converter:
        return self.run.compiled.converter(self.plan, route)

    def key(self, route: CrdPlan, stage: CrdStage) -> str:
        return f"{route.crd}@{stage}-{self.index + 1}"

    async def is_at(self, route: CrdPlan, stage: CrdStage) -> bool:
        return await self.run.crds.has(route.crd, self.key(route, stage))

    async def put_crd(self, key: str, wanted: Json, is_exact: bool = False) -> None:
        await self.run.crds.put(key, wanted, self.snapshot.crds, is_exact)


class HopApply(HopRun):
    def __init__(self, run: Run, index: int, snapshot: HopSnapshot) -> None:
        super().__init__(run, index, snapshot)
        self.changing = [route for route in self.plan.routes if route.changes_crd]
        self.moving = [route for route in self.plan.routes if route.moves]
        # By CRD, these are the passes that move its objects. They remember which objects need no second visit.
        self.rewrites: dict[str, CrdRewrite] = {}
        self.installed_at = time.monotonic()
        # By CRD and object, this is a hash of the status as it was first seen after the old operator had gone.
        self.first_statuses: dict[str, dict[str, int]] = {}

    async def put_planned_crd(self, route: CrdPlan, key: str | None) -> None:
        if key and key != route.old:
            await self.put_crd(key, self.run.plan.crds[key])


class HopRollback(HopRun):
    def __init__(self, run: Run, index: int, snapshot: HopSnapshot) -> None:
        super().__init__(run, index, snapshot)
        state = hop_upgrade_state(run.journal, index)
        routes = [] if state is HopUpgradeState.UNTOUCHED else self.plan.routes
        self.changed = [
            route for route in routes if route.old and route.new and (route.old != route.new or route.moves)
        ]
        self.copied = [route for route in routes if route.copies_to and state is HopUpgradeState.OBJECTS_TOUCHED]
        self.added = [route for route in routes if not route.old]
        self.rules = {route.crd: self._rule(route) for route in (*self.changed, *self.copied)}
        # `inspect_hop` finds these two out before the first step.
        self.states: dict[str, CrdRollbackState] = {}
        self.has_changed_objects = False
        # By CRD, these are the passes that have taken its objects back.
        self.passes: dict[str, Passes] = {}
        # This process has taken the dependants back that name these types, or named them before their repair.
        self.types_back: set[ObjectType] = set()

    @property
    def pending(self) -> list[CrdPlan]:
        return [route for route in self.changed if self.states[route.crd] is not CrdRollbackState.RESTORED]

    @property
    def via_webhook(self) -> list[CrdPlan]:
        return [route for route in self.changed if self.states[route.crd] is CrdRollbackState.VIA_WEBHOOK]

    @property
    def must_stop_operator(self) -> bool:
        """The new operator must not act on objects whose content is being taken back."""
        return bool(self.copied) or self.has_changed_objects or CrdRollbackState.FROM_RECORD in self.states.values()

    def old_crd(self, route: CrdPlan) -> Crd:
        return as_crd(self.run.client, self.snapshot.crds[route.crd])

    def _rule(self, route: CrdPlan) -> RollbackRule:
        is_complete = self.run.journal.has_done(APPLY, self.index, Action.FINISH if route.moves else Action.INSTALL)
        return RollbackRule(self.converter(route), self.history, is_complete, self.run.options.discards_edits)
