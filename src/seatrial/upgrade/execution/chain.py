"""The chain of steps by which a run takes each hop of a plan, and by which it takes the hop back.

    Step                            Its undo                        Both are in
    stop_operator, replace_operator restore_operator                operator_steps.py
    install_crds, finish_crds       restore_crds                    crd_steps.py
    migrate_first, move, store      restore_objects                 object_steps.py
    move, behind a webhook          restore_via_webhook, before it  webhook_steps.py
    move, to another group or kind  delete_copies                   copy_steps.py
    move_dependants                 restore_dependants              dependant_steps.py
    verify_upgrade                  verify_rollback                 crd_steps.py

The plan gives the order of an upgrade. The states in rollback_states.py give that of a rollback. Each step works out
from the cluster what is left to do, so a killed run can repeat it.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from seatrial.model.rules.upgrade import EDIT_BLOCKS_ROLLBACK
from seatrial.model.stopped import UpgradeStoppedError, stop_on
from seatrial.model.text import join_names
from seatrial.rewrite.transient import retry_transient
from seatrial.upgrade.execution import (
    copy_steps,
    crd_steps,
    dependant_steps,
    object_steps,
    operator_steps,
    webhook_steps,
)
from seatrial.upgrade.execution.crds import unexpected_crds
from seatrial.upgrade.execution.hops import HopApply, HopRollback
from seatrial.upgrade.execution.own_checks import AFTER
from seatrial.upgrade.execution.rollback_checks import inspect_hop
from seatrial.upgrade.execution.rollback_states import HopRollbackState, RollbackStep, hop_rollback_state
from seatrial.upgrade.execution.run import APPLY, ROLLBACK, HopSnapshot, Run, take_hop_snapshot, take_snapshot
from seatrial.upgrade.formats.plan import Action
from seatrial.upgrade.formats.record import RunStatus
from seatrial.upgrade.objects.history import History

_APPLY_STEPS: dict[Action, Callable[[HopApply], Awaitable[None]]] = {
    Action.MIGRATE_FIRST: object_steps.migrate_first,
    Action.STOP: operator_steps.stop_operator,
    Action.DEPENDANTS_FIRST: dependant_steps.move_dependants,
    Action.DEPENDANTS: dependant_steps.move_dependants,
    Action.INSTALL: crd_steps.install_crds,
    Action.MOVE: object_steps.move,
    Action.FINISH: crd_steps.finish_crds,
    Action.STORE: object_steps.store,
    Action.OPERATOR: operator_steps.replace_operator,
    Action.VERIFY: crd_steps.verify_upgrade,
}
_ROLLBACK_STEPS: dict[RollbackStep, Callable[[HopRollback], Awaitable[None]]] = {
    RollbackStep.WEBHOOK: webhook_steps.restore_via_webhook,
    RollbackStep.STOP: operator_steps.stop_operator,
    RollbackStep.OBJECTS: object_steps.restore_objects,
    RollbackStep.COPIES: copy_steps.delete_copies,
    RollbackStep.DEPENDANTS: dependant_steps.restore_dependants,
    RollbackStep.CRDS: crd_steps.restore_crds,
    RollbackStep.OPERATOR: operator_steps.restore_operator,
    RollbackStep.VERIFY: crd_steps.verify_rollback,
}


async def run_apply(run: Run) -> None:
    """Raises UpgradeStoppedError, after which the caller rolls back."""
    await run.crds.accept_present()
    await take_snapshot(run)
    for index, planned in enumerate(run.plan.hops):
        if not run.journal.has_done(APPLY, index, planned.steps[-1].action):
            snapshot = HopSnapshot.load(run.record, index) or await take_hop_snapshot(run, index)
            await _apply_hop(HopApply(run, index, snapshot))
    await run.require_own_checks(AFTER)
    await retry_transient(run.crds.require_unchanged)
    run.journal.add("applied", ready=await run.count_ready(), **run.object_log.seal())


async def _apply_hop(hop: HopApply) -> None:
    for step in hop.plan.steps:
        # Between two runs, someone may have started the operator again.
        is_repeated = step.action is Action.STOP and not hop.is_operator_touched
        if is_repeated or not hop.run.journal.has_done(APPLY, hop.index, step.action):
            await hop.run.step(APPLY, hop.index, step.action, step.text, partial(_APPLY_STEPS[step.action], hop))


async def run_rollback(run: Run, reason: str) -> None:
    """Raises UpgradeStoppedError. If edits are the cause, the objects have not been touched."""
    stop_on(await unexpected_crds(run.client, run.plan, run.journal))
    await run.crds.accept_present()
    indexes = range(len(run.plan.hops))
    hops = [
        HopRollback(run, index, snapshot)
        for index in reversed(indexes)
        if hop_rollback_state(run.journal, index) is not HopRollbackState.ROLLED_BACK
        and (snapshot := HopSnapshot.load(run.record, index))
    ]
    try:
        for position, hop in enumerate(hops):
            await retry_transient(partial(dependant_steps.await_helm, hop))
            await inspect_hop(hop, earlier=hops[position + 1 :])
            if run.record.status is not RunStatus.PARTLY_ROLLED_BACK:
                run.journal.add("rollback", reason=reason, discardsEdits=run.options.discards_edits)
            await _roll_back_hop(hop)
    finally:
        run.warnings += [finding for index in indexes for finding in History(run.object_log, index).discarded()]
    run.journal.add("rolled-back", ready=await run.count_ready(), **run.object_log.seal())


async def _roll_back_hop(hop: HopRollback) -> None:
    state = hop_rollback_state(hop.run.journal, hop.index)
    if state is HopRollbackState.OBJECTS_DUE:
        await _roll_back_objects_and_crds(hop)
    if hop.plan.operator and state is not HopRollbackState.VERIFY_DUE:
        await _undo(hop, RollbackStep.OPERATOR, "Put the old operator back, and wait until it runs.")
    await _undo(hop, RollbackStep.VERIFY, "Verify field ownership, and that the objects reconcile.")


async def _roll_back_objects_and_crds(hop: HopRollback) -> None:
    await retry_transient(hop.installer.bypass_admission)
    try:
        if hop.via_webhook:
            await _undo(hop, RollbackStep.WEBHOOK, "Store the objects at the old version, through the webhook.")
        if hop.plan.operator and hop.must_stop_operator:
            await _undo(hop, RollbackStep.STOP, "Stop the operator.")
        if hop.pending:
            names = join_names(route.crd for route in hop.pending)
            text = f"Take the objects of {names} back, under a temporary CRD where they need one."
            await _undo(hop, RollbackStep.OBJECTS, text)
    except UpgradeStoppedError as error:
        if error.findings[0].rule == EDIT_BLOCKS_ROLLBACK.name:
            await webhook_steps.cancel_rollback(hop)
        raise
    if hop.copied:
        await _undo(hop, RollbackStep.COPIES, "Carry edits back to the originals, and delete the copies.")
    await _roll_back_dependants(hop)
    if hop.changed or hop.added:
        await _undo(hop, RollbackStep.CRDS, "Put the old CRDs back.")
        await _roll_back_dependants(hop)


async def _roll_back_dependants(hop: HopRollback) -> None:
    if await dependant_steps.are_due_back(hop):
        await _undo(hop, RollbackStep.DEPENDANTS, "Take Helm releases and owner references back to the old version.")


async def _undo(hop: HopRollback, step: RollbackStep, text: str) -> None:
    await hop.run.step(ROLLBACK, hop.index, step, text, partial(_ROLLBACK_STEPS[step], hop))
