"""Turns a change of status into Events, lines of the log, and metrics."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from seatrial.kube.client import NO_RETRIES
from seatrial.kube.reply import UnreachableError
from seatrial.model.text import shorten
from seatrial.operator import names
from seatrial.operator.instance import Instance
from seatrial.operator.status import Phase, Status

_WARNINGS = (Phase.HELD, Phase.REFUSED, Phase.FAILED, Phase.ROLLING_BACK, "Blocked")


class News(NamedTuple):
    reason: str
    message: str
    is_warning: bool = False


async def announce(it: Instance, old: Status, new: Status, repairs: int) -> None:
    """`repairs` is how many of the latest entries of the drift are new."""
    _count(it, old, new)
    for news in _news(it, old, new, repairs):
        it.world.log.note(f"{it.namespace}/{it.name}: {news.reason}: {news.message}")
        await _record(it, news)


def _news(it: Instance, old: Status, new: Status, repairs: int) -> Iterator[News]:
    for drift in new.drift[:repairs]:
        yield News("DriftRepaired", f"{drift.object}: {drift.change}. By {drift.by}.", True)
    match = new.condition("DecisionsMatch")
    if match and new.rollout_phase is Phase.SWITCHING and old.rollout_phase is not Phase.SWITCHING:
        yield News(match.reason, match.message)
    before, now = old.condition("Progressing"), new.condition("Progressing")
    if now and (not before or (old.phase, before.reason) != (new.phase, now.reason)):
        yield News(new.phase, now.message, new.phase in _WARNINGS)
    # SpiceDB's decisions change with its relationships.
    was, serves = (old.serving, new.serving) if it.spec.engine != "spicedb" else (None, None)
    if was and serves and was.revision == serves.revision and was.decisions != serves.decisions:
        yield News("DecisionsDrifted", "The serving revision now answers its requests differently.", True)
    is_drained = old.rollout_phase is Phase.DRAINING and new.rollout_phase is not Phase.DRAINING
    if is_drained and new.adopted and new.previous is None:
        yield News("Adopted", f"Service {it.name} no longer leads to the pods that it had. You can remove them.")


def _count(it: Instance, old: Status, new: Status) -> None:
    metrics, before, now = it.world.metrics, old.rollout_phase, new.rollout_phase
    if now is before:
        return
    if now is Phase.HELD:
        metrics.held.labels(*it.key).inc()
    elif now in (Phase.FAILED, Phase.ROLLING_BACK) and before is not Phase.ROLLING_BACK:
        metrics.failed.labels(*it.key).inc()
        if before is not Phase.MIGRATING:
            metrics.rollbacks.labels(*it.key).inc()
        if now is Phase.ROLLING_BACK:
            it.disturbed["rollback"] = time.monotonic()


async def _record(it: Instance, news: News) -> None:
    """An Event is only a copy of what the status says, so one that is lost is not sent again."""
    subject = {"apiVersion": names.AUTHORIZATION_SERVICES.api_version, "kind": names.KIND} | it.identity._asdict()
    moment = f"{it.now:%Y-%m-%dT%H:%M:%SZ}"
    event = {
        "metadata": {"name": f"{it.name}.{time.time_ns():x}"},
        "involvedObject": subject,
        "type": "Warning" if news.is_warning else "Normal",
        "reason": news.reason,
        "message": shorten(news.message, 1000),
        "source": {"component": names.FIELD_MANAGER},
        "firstTimestamp": moment,
        "lastTimestamp": moment,
        "count": 1,
    }
    with contextlib.suppress(UnreachableError):
        await it.world.client.request("POST", names.RESOURCES["Event"].path(it.namespace), event, retries=NO_RETRIES)
