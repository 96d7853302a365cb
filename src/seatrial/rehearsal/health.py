"""Whether an operator has reconciled an object, and waiting until it has."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass

from seatrial.conversion.errors import StepError
from seatrial.conversion.expressions import CelProgram
from seatrial.kube.client import Client
from seatrial.kube.resources import Resource
from seatrial.kube.response import ApiError
from seatrial.model.crd import Crd
from seatrial.model.document import Json, as_dict, key_of, split_key
from seatrial.model.findings import Finding
from seatrial.model.rules.upgrade import UNRECONCILED
from seatrial.model.stopped import object_finding
from seatrial.model.text import shorten

# An object is known by the name of its CRD and by its own NAMESPACE/NAME.
ObjectKey = tuple[str, str]

# For more objects than this, one list is cheaper than a request for each.
READ_ONE_BY_ONE = 20
_SHORTEST_PAUSE = 0.2
# Only these types of condition are known to be good or bad news. `Progressing` or `Paused` could be either.
_GOOD_IF_TRUE = frozenset({"Ready", "Available", "Reconciled", "Synced", "Healthy", "Accepted", "Programmed", "Valid"})
_BAD_IF_TRUE = frozenset({"Degraded", "Failed", "Error", "ReconcileError", "Stalled", "NotReady", "Invalid"})
_IS_FAILED_PHASE = re.compile(r"fail|error|invalid|degraded", re.IGNORECASE).search


@dataclass(frozen=True)
class NotReady:
    reason: str
    # The operator says so, as opposed to having said nothing yet.
    is_reported: bool
    # These are the words of the operator or of a webhook. They could be anything, so they stay out of a plan.
    quote: str = ""

    def __str__(self) -> str:
        return f"{self.reason.removesuffix('.')} ({self.quote})." if self.quote else self.reason


class Health:
    """An object is reconciled if its Ready condition is true, or if the CEL expression for its kind is."""

    def __init__(self, expressions: Mapping[str, str]) -> None:
        self._programs = {kind: CelProgram(source) for kind, source in expressions.items()}

    def has_status(self, crd: Crd) -> bool:
        schema = crd.schema(crd.reading_version)
        return "status" in as_dict(schema.get("properties")) or bool(schema.get("x-kubernetes-preserve-unknown-fields"))

    def not_ready(self, data: Json) -> NotReady | None:
        """Returns why the object is not reconciled, or None if it is."""
        status = as_dict(data.get("status"))
        if not status:
            return NotReady("The operator wrote no status.", False)
        ready, observed = _ready_condition(status), observed_generation(data)
        if observed is not None and observed < data["metadata"]["generation"]:
            return NotReady("Its status is about an earlier generation.", False)
        if program := self._programs.get(data["kind"]):
            return _by_expression(program, data)
        if not ready:
            return NotReady("Its status has no Ready condition.", False)
        if ready.get("status") == "True":
            return None
        # A condition's message often quotes the object, so only its reason is taken.
        return NotReady("Ready is not True.", True, shorten(str(ready.get("reason") or ""), 80))


def failing_conditions(data: Json) -> dict[str, str]:
    """Returns what the status says is wrong, such as "not Ready" or "Degraded", each with the operator's reason."""
    status, failing = as_dict(data.get("status")), {}
    for condition in _conditions(status):
        name, is_true = str(condition.get("type")), condition.get("status") == "True"
        if name in (_BAD_IF_TRUE if is_true else _GOOD_IF_TRUE):
            failing[name if is_true else f"not {name}"] = shorten(str(condition.get("reason") or ""), 80)
    for name in ("phase", "state"):
        if isinstance(status.get(name), str) and _IS_FAILED_PHASE(status[name]):
            failing[f"in a failed {name}"] = shorten(status[name], 80)
    return failing


def observed_generation(data: Json) -> int | None:
    status = as_dict(data.get("status"))
    observed = _ready_condition(status).get("observedGeneration", status.get("observedGeneration"))
    return observed if isinstance(observed, int) else None


def _ready_condition(status: Json) -> Json:
    return next((one for one in _conditions(status) if one.get("type") == "Ready"), {})


def _conditions(status: Json) -> list[Json]:
    conditions = status.get("conditions")
    return list(map(as_dict, conditions)) if isinstance(conditions, list) else []


def _by_expression(program: CelProgram, data: Json) -> NotReady | None:
    try:
        answer = program.run({"self": data})
    except StepError as error:
        return NotReady(f"In spec.reconciled, {error.cause}.", False)
    return None if answer is True else NotReady("Its expression in spec.reconciled is not true.", True)


async def await_reconciled(
    client: Client,
    expected: Mapping[str, tuple[Crd, Collection[str]]],
    health: Health,
    timeout: float,
    *,
    counts: Callable[[NotReady], bool] = lambda _: True,
    has_exited: Callable[[], bool] = lambda: False,
) -> dict[ObjectKey, NotReady]:
    """Returns the objects that are not reconciled, once none has recovered for `timeout` seconds.

    `expected` has a CRD and the keys of its objects for each CRD's name. A deleted object is no failure.
    """
    fewest, deadline = None, 0.0
    while True:
        started, gives_up = time.monotonic(), has_exited()
        waiting: dict[ObjectKey, NotReady] = {}
        for name, (crd, keys) in expected.items():
            async for key, not_ready in _not_ready_objects(client, crd, keys, health):
                if counts(not_ready):
                    waiting[name, key] = not_ready
        if fewest is None or len(waiting) < fewest:
            fewest, deadline = len(waiting), time.monotonic() + timeout
        if not waiting or gives_up or started > deadline:
            return waiting
        await asyncio.sleep(max(_SHORTEST_PAUSE, 2 * (time.monotonic() - started)))


async def _not_ready_objects(
    client: Client, crd: Crd, keys: Collection[str], health: Health
) -> AsyncIterator[tuple[str, NotReady]]:
    try:
        async for data in read_by_keys(client, crd, keys):
            if not data["metadata"].get("deletionTimestamp") and (not_ready := health.not_ready(data)):
                yield key_of(data["metadata"]), not_ready
    except ApiError as error:
        if not error.reply.is_transient:
            raise
        for key in keys:
            yield key, NotReady("It cannot be read.", True, shorten(error.reply.message, 300))


async def read_by_keys(client: Client, crd: Crd, keys: Collection[str]) -> AsyncIterator[Json]:
    resource = Resource.of(crd, crd.reading_version)
    if len(keys) > READ_ONE_BY_ONE:
        async for data in client.items(resource.path()):
            if key_of(data["metadata"]) in keys:
                yield data
        return
    for key in keys:
        namespace, name = split_key(key)
        reply = await client.request("GET", resource.path(namespace, name))
        if reply.status != 404 or not reply.details.get("name"):
            yield reply.require(f"read the {crd.kind} {key}")


def unreconciled_finding(crd: Crd, key: str, message: str) -> Finding:
    namespace, name = split_key(key)
    return object_finding(UNRECONCILED, crd, {"metadata": {"namespace": namespace, "name": name}}, message)
