"""The states by which a rollback decides what to do with a hop and with a CRD.

Each is a pure function of what the journal and the cluster show. The state of one object is in objects/restore.py.
"""

import enum

from seatrial.model.crd import Crd
from seatrial.rewrite.crd_install import BRIDGE_ANNOTATION
from seatrial.upgrade.execution.run import APPLY, ROLLBACK
from seatrial.upgrade.formats.plan import Action
from seatrial.upgrade.formats.record import Journal


class RollbackStep(enum.StrEnum):
    """The steps of a rollback in their order, with the names that the journal stores."""

    WEBHOOK = "unhook"
    STOP = "stop"
    OBJECTS = "objects"
    COPIES = "copies"
    # It comes again after the CRDs, for the versions that only those serve.
    DEPENDANTS = "dependants"
    CRDS = "crds"
    OPERATOR = "operator"
    VERIFY = "verify"


class HopUpgradeState(enum.Enum):
    """How far the upgrade got with the CRDs and objects of a hop. A step that has begun may have written anything."""

    UNTOUCHED = enum.auto()
    CRDS_TOUCHED = enum.auto()
    OBJECTS_TOUCHED = enum.auto()


def hop_upgrade_state(journal: Journal, hop: int) -> HopUpgradeState:
    if journal.has_begun(APPLY, hop, Action.MOVE):
        return HopUpgradeState.OBJECTS_TOUCHED
    if journal.has_begun(APPLY, hop, Action.INSTALL):
        return HopUpgradeState.CRDS_TOUCHED
    return HopUpgradeState.UNTOUCHED


class HopRollbackState(enum.Enum):
    """Where the rollback of a hop goes on."""

    # The steps for objects and CRDs are repeated together, since a client may have written between two runs.
    OBJECTS_DUE = enum.auto()
    OPERATOR_DUE = enum.auto()
    VERIFY_DUE = enum.auto()
    ROLLED_BACK = enum.auto()


def hop_rollback_state(journal: Journal, hop: int) -> HopRollbackState:
    if journal.has_done(ROLLBACK, hop, RollbackStep.VERIFY):
        return HopRollbackState.ROLLED_BACK
    if journal.has_done(ROLLBACK, hop, RollbackStep.OPERATOR):
        return HopRollbackState.VERIFY_DUE
    if journal.has_begun(ROLLBACK, hop, RollbackStep.OPERATOR):
        return HopRollbackState.OPERATOR_DUE
    return HopRollbackState.OBJECTS_DUE


class CrdRollbackState(enum.Enum):
    """How the objects of a CRD get back to the old release."""

    # The old CRD is in place again, so nothing is left to do.
    RESTORED = enum.auto()
    # No webhook is needed: the conversion rules are undone, if there are any.
    BY_RULES = enum.auto()
    # The webhook converts them to the old storage version first.
    VIA_WEBHOOK = enum.auto()
    # The webhook is gone or does not answer, so their content comes from the record.
    FROM_RECORD = enum.auto()


def webhook_crd_state(live: Crd, old: Crd) -> CrdRollbackState:
    """Decides for a CRD whose objects a webhook converted. VIA_WEBHOOK holds only if the webhook then answers."""
    if live.stored_versions == [old.storage_version]:
        return CrdRollbackState.BY_RULES
    return CrdRollbackState.VIA_WEBHOOK if live.has_webhook else CrdRollbackState.FROM_RECORD


def needs_return_bridge(live: Crd, old: Crd, *, has_changed_objects: bool, has_rules: bool) -> bool:
    """Whether the objects must be rewritten under a bridge before the old CRD can take the place of the live one."""
    if live.storage_version != old.storage_version or not set(live.stored_versions) <= set(old.stored_versions):
        return True
    if has_changed_objects or BRIDGE_ANNOTATION in live.annotations:
        return True
    # An edit that comes later may need converting, though no object does now.
    return has_rules and not live.has_webhook
