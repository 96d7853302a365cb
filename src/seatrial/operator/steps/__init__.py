"""One step for each phase. A step looks, starts what is missing, and returns the next status; it never waits."""

from collections.abc import Awaitable, Callable

from seatrial.model.errors import SeatrialError
from seatrial.operator import sequence
from seatrial.operator.errors import BlockedError, FailedError, RefusedError
from seatrial.operator.instance import Instance
from seatrial.operator.status import Phase, Status
from seatrial.operator.steps.check import check
from seatrial.operator.steps.compare import compare
from seatrial.operator.steps.migrate import migrate
from seatrial.operator.steps.start import start
from seatrial.operator.steps.switch import drain, roll_back, switch, watch

_STEPS: dict[Phase | None, Callable[[Instance], Awaitable[Status]]] = {
    Phase.CHECKING: check,
    Phase.REFUSED: check,
    Phase.MIGRATING: migrate,
    Phase.STARTING: start,
    Phase.COMPARING: compare,
    Phase.HELD: compare,
    Phase.SWITCHING: switch,
    Phase.WATCHING: watch,
    Phase.DRAINING: drain,
    Phase.ROLLING_BACK: roll_back,
}


async def take_step(it: Instance) -> Status:
    if (step := _STEPS.get(it.status.rollout_phase)) is None:
        it.step.cancel()
        return it.status
    try:
        return await step(it)
    except RefusedError as error:
        return sequence.enter(it.status, Phase.REFUSED, it.now, error.reason, str(error))
    except FailedError as error:
        return sequence.fail(it.status, error.reason, str(error), it.now)
    except BlockedError:
        raise
    except SeatrialError as error:
        it.look_again_in(5)
        return sequence.wait(it.status, f"Trying again: {error}")
