"""Lets the operators that are in place settle, and finds out which objects they reconcile.

Operators have settled when the audit log shows no progress, and their pods are idle or only repeat themselves.

A status outlives the operator that wrote it, and most operators write nothing while nothing changes. So where an
operator leaves an object alone, the object is probed: its status is removed, or else what it owns. If that comes back,
the operator reconciles the object. One that pays no heed to such a change is started again.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from seatrial.installers.deletes import holds_data
from seatrial.kube.client import MERGE_PATCH
from seatrial.kube.concurrency import for_each
from seatrial.kube.objects import is_secret
from seatrial.kube.waiting import SANDBOX_INTERVAL
from seatrial.pods.status import PodStatus
from seatrial.rehearsal.health import Health
from seatrial.rehearsal.operators.install import OperatorSandbox, Rollout
from seatrial.rehearsal.operators.objects import UserObject
from seatrial.rehearsal.operators.observation import (
    Activity,
    ObjectId,
    Observation,
    Owners,
    has_given_up,
    is_healthy,
    read_states,
    resource_of,
)

# All of these are seconds without progress. This is the shortest pause that counts as the end of an operator's work.
_QUIET = 1.0
# It waits this long for what the old operator might do, and this long for what a later one must do.
_PATIENCE, _PATIENCE_BEFORE_FAILING = 5.0, 15.0
# A pod that computes for this long without a request is not working on the objects.
_LONGEST_BUSY = 10.0
# Pods that use less than this many seconds of CPU in a quiet stretch are idle.
_IDLE_CPU = 0.04
# Operators that still make progress after this many seconds, and one more for each object, do not settle.
_LONGEST_RUN = 120.0

_log = logging.getLogger(__name__)


class OperatorWatch:
    def __init__(self, operators: OperatorSandbox) -> None:
        self._operators = operators
        self.checked: Mapping[ObjectId, UserObject] = {}
        self._mark = 0
        # These are the resources that anybody has written, which are all that can hold something of interest.
        self._resources: set[str] = set()
        self._known_uids: set[str] = set()

    async def start(self, rollout: Rollout) -> Observation:
        """Waits for the first work of the old operators, such as installing their CRDs."""
        seen = self._begin(rollout)
        await self._settle(seen, lambda: not seen.activity.read, _PATIENCE)
        return seen

    async def observe_old(self, seen: Observation) -> Observation:
        """Continues `seen` once the objects are loaded. Returns a second run, which is the control for all others."""
        health = Health({})
        may_get_status = {key for key, one in self.checked.items() if health.has_status(one.crd)}

        def is_pending() -> bool:
            reconciled = seen.with_status | seen.with_children
            resources = {key.resource for key in reconciled}
            return any(key.resource in resources or not resources for key in may_get_status - reconciled)

        await self._settle(seen, is_pending, _PATIENCE)
        if all(pod in seen.failed_pods for pod in seen.pods):
            return seen
        again = Observation(hooks=seen.hooks, refused=seen.refused, objects=seen.objects)
        await self._delete_children(again, seen.with_children - seen.with_status)
        # Operators that still ran would do all of their work again, only to be stopped.
        await self._operators.node.stop()
        if need_webhooks := await self._remove_statuses(again, seen.with_status):
            await self._operators.restart()
            await self._remove_statuses(again, need_webhooks)
        await self._operators.restart()

        def is_pending_again() -> bool:
            failing = (key for key in again.with_status if key in again.objects and again.objects[key].failing)
            return self._is_starting(again, seen) or bool(silent(again, seen)) or any(failing)

        await self._settle(again, is_pending_again, _PATIENCE)
        return again

    async def observe(self, rollout: Rollout, control: Observation, probes: bool = True) -> Observation:
        """Watches operators that have taken over from others."""
        seen = self._begin(rollout)
        await self._settle(seen, lambda: self._is_starting(seen, control), _PATIENCE_BEFORE_FAILING)

        def unproven() -> set[ObjectId]:
            return silent(seen, control) | newly_failing(seen, control).keys()

        def is_in_doubt() -> bool:
            return probes and bool(unproven()) and len(seen.failed_pods) <= len(control.failed_pods)

        if is_in_doubt() and (keys := silent(seen, control)):
            await self._delete_children(seen, keys - control.with_status)
            await self._remove_statuses(seen, keys & control.with_status)
            await self._settle(seen, lambda: False, _PATIENCE_BEFORE_FAILING)
        if is_in_doubt():
            await self._operators.restart()
            await self._settle(seen, lambda: bool(unproven()), _PATIENCE_BEFORE_FAILING)
        return seen

    def _is_starting(self, seen: Observation, control: Observation) -> bool:
        """The operators have not yet read every kind of the objects that the control read."""
        expected = {key.resource for key in self.checked} & control.activity.read
        return bool(expected - seen.activity.read) or (bool(control.activity.read) and not seen.activity.read)

    def _begin(self, rollout: Rollout) -> Observation:
        self._pass_over(rollout.mark)
        return Observation(hooks=rollout.hooks, refused=rollout.refused)

    def _pass_over(self, mark: int) -> None:
        """What was asked before `mark` is not these operators' work."""
        events = self._operators.sandbox.audit.since(self._mark)
        self._resources.update(resource_of(event) for event in events if event.is_write)
        self._mark = mark

    async def _delete_children(self, seen: Observation, keys: Collection[ObjectId]) -> None:
        """Probes objects that have no status. The operators must be running, since a delete may need their webhooks."""
        operators, owners = self._operators, Owners(seen.objects, self.checked)
        self._read_audit(Activity())

        async def delete(key: ObjectId) -> None:
            state = seen.objects[key]
            # A Secret may hold a password that would come back as another.
            if not is_secret(state.ref) and not await holds_data(operators.objects, state.ref):
                seen.probed[key] = state
                await operators.delete(state.ref)

        await for_each([key for key in seen.objects if next(owners.chain(key), None) in keys], delete)

    async def _remove_statuses(self, seen: Observation, keys: Collection[ObjectId]) -> list[ObjectId]:
        """Returns the objects for which the server refused that."""
        operators, refused = self._operators, []

        async def remove(key: ObjectId) -> None:
            one, ref = self.checked[key], seen.objects[key].ref
            # At its own version it is least likely to pass through a conversion, which is slow and may lose a field.
            own = replace(ref, api_version=one.resource.api_version)
            for candidate in dict.fromkeys([own, ref]):
                if path := await operators.objects.path(candidate):
                    path += "/status" if one.has_status_subresource else ""
                    reply = await operators.client.request("PATCH", path, {"status": None}, content_type=MERGE_PATCH)
                    if reply.ok:
                        seen.cleared.update([] if reply.body.get("status") else [key])
                        return
            refused.append(key)

        await for_each([key for key in keys if key in seen.objects], remove)
        return refused

    async def _settle(self, seen: Observation, is_pending: Callable[[], bool], patience: float) -> None:
        """Fills in `seen`. While something `is_pending`, the operators get `patience` seconds to make progress."""
        _log.info("wait for the operators to settle")
        node, clock = self._operators.node, time.monotonic
        deadline = clock() + _LONGEST_RUN + len(self.checked)
        progressed, is_looping, is_stale = clock(), False, True
        # These are the times at which the pods' CPU seconds were read. The first is at least one quiet stretch old.
        usage = deque([(clock(), node.cpu_seconds())])
        while clock() < deadline:
            requests = self._read_audit(seen.activity)
            is_stale |= bool(requests)
            if any(requests) or not node.is_idle:
                progressed, is_looping = clock(), False
            elif requests:
                is_looping = True
            usage.append((clock(), node.cpu_seconds()))
            while usage[-1][0] - usage[1][0] > _QUIET:
                usage.popleft()
            quiet, is_idle = clock() - progressed, usage[-1][1] - usage[0][1] <= _IDLE_CPU
            if quiet > _QUIET and (is_looping or is_idle or quiet > _LONGEST_BUSY):
                if is_stale:
                    await self._read_objects(seen)
                    # The server may have been too busy to answer the operators, so the log is read once more.
                    requests = self._read_audit(seen.activity)
                    if any(requests):
                        progressed, is_looping = clock(), False
                        continue
                    is_stale = bool(requests)
                seen.pods = node.pods()
                is_hopeless = all(has_given_up(pod) or pod.waiting for pod in seen.pods)
                is_restarting = any(_is_between_starts(pod) for pod in seen.pods)
                if is_hopeless or quiet > patience or not (is_pending() or is_restarting):
                    return
                await asyncio.sleep(_QUIET / 2)
            await asyncio.sleep(SANDBOX_INTERVAL)
        await self._read_objects(seen)
        seen.pods, seen.has_settled = node.pods(), False

    def _read_audit(self, activity: Activity) -> list[bool]:
        """Says of each new request of the operators whether it is progress."""
        events, self._mark = self._operators.sandbox.audit.read(self._mark)
        self._resources.update(resource_of(event) for event in events if event.is_write)
        users = {pod.user for pod in self._operators.node.pods()}
        requests = [activity.add(event) for event in events if event.user in users]
        return [is_progress for is_progress in requests if is_progress is not None]

    async def _read_objects(self, seen: Observation) -> None:
        resources = {key.resource for key in self.checked}
        seen.objects, seen.unreadable = await read_states(self._operators.client, self._resources, resources)
        activity, owners = seen.activity, Owners(seen.objects, self.checked)
        for key, one in self.checked.items():
            has_status = key in seen.objects and seen.objects[key].has_status
            written = activity.status_written if one.has_status_subresource else activity.written
            # A write can land just as its pod is stopped, and the audit log then has it as failed.
            if has_status and (key in written or key in seen.cleared):
                seen.with_status.add(key)
        for key, state in seen.objects.items():
            # The audit log has no name for an object that is created with generateName.
            is_generated = state.uid not in self._known_uids and key._replace(name="") in activity.written
            if (key in activity.written or is_generated) and (owner := owners.checked_owner(key)):
                seen.with_children.add(owner)
        self._known_uids = {state.uid for state in seen.objects.values()}


def silent(seen: Observation, control: Observation) -> set[ObjectId]:
    """Returns the objects that the control reconciled, and for which these operators did nothing of the kind."""
    without_status = control.with_children - control.with_status
    missing = (control.with_status - seen.with_status) | (without_status - seen.with_children - seen.with_status)
    return {key for key in missing if key in seen.objects and not seen.objects[key].is_terminating}


def newly_failing(seen: Observation, control: Observation) -> dict[ObjectId, dict[str, str]]:
    """Returns, by object, the conditions that fail now and did not fail under the control."""
    found = {}
    for key in seen.with_status & control.with_status & seen.objects.keys() & control.objects.keys():
        before, now = control.objects[key].failing, seen.objects[key].failing
        if failing := {name: reason for name, reason in now.items() if name not in before}:
            found[key] = failing
    return found


def _is_between_starts(pod: PodStatus) -> bool:
    """It has exited, and may yet recover or turn out to be in a crash loop."""
    return not (is_healthy(pod) or has_given_up(pod)) and any(container.exit_codes for container in pod.containers)
