"""The schema as declared state. It lives in the datastore, which all pods share, so writing it is the switch."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from seatrial.authz.datastore import DatastoreService, SchemaRefusedError, TooLargeError
from seatrial.authz_operator import gate
from seatrial.authz_operator.comparison import CandidateComparison, ComparisonResult, RevisionClient
from seatrial.authz_operator.errors import FailedError
from seatrial.model.errors import SeatrialError

# Each copy stays in the scratch pod's memory, so it is tried only this often. These are the seconds before each try.
_PAUSES = (0, 2, 10)


async def write(client: RevisionClient) -> str:
    """Returns the digest of what is then stored."""
    with _redacted_errors(client):
        async with client.connect() as service:
            return str(await service.write_schema(client.data.schema or ""))


async def restore(serving: RevisionClient, recorded: str, repaired: Callable[[], None]) -> str:
    """Writes the serving schema again if another is stored, and returns the digest of what is stored."""
    with _redacted_errors(serving):
        async with serving.connect() as service:
            found: str = service.schema_digest(await service.read_schema())
    if found == recorded:
        return found
    # A new release may only have formatted it differently.
    if (written := await write(serving)) != found:
        repaired()
    return written


async def compare_on_scratch(comparison: CandidateComparison, live: RevisionClient) -> ComparisonResult:
    """Compares the stored schema with the declared one, on a scratch copy of the relationships."""
    for pause in _PAUSES:
        await asyncio.sleep(pause)
        try:
            with _redacted_errors(comparison.candidate):
                return await _copy_and_compare(comparison, live)
        except FailedError:
            raise
        except SeatrialError as error:
            cause = str(error).rstrip(".")
    raise FailedError("CopyFailed", f"The schema could not be tried on a copy, in {len(_PAUSES)} tries: {cause}.")


async def _copy_and_compare(comparison: CandidateComparison, live: RevisionClient) -> ComparisonResult:
    old: DatastoreService
    new: DatastoreService
    data = comparison.candidate.data
    declared = data.schema or ""
    async with live.connect() as old, comparison.candidate.connect() as new:
        if not (schema := await old.read_schema()):
            await new.write_schema(declared)
            return await comparison.alone(gate.FIRST_REVISION, new)
        requests = [*data.own_requests, *live.data.own_requests]
        await old.mark(requests[0])
        baseline = await old.copy_to(new, schema, declared, requests, data.revision.scratch_limit)
        if await new.write_schema(declared) == old.schema_digest(schema):
            return await comparison.alone(gate.UNCHANGED, new)
        return await comparison.between(baseline, new)


@contextlib.contextmanager
def _redacted_errors(client: RevisionClient) -> Iterator[None]:
    try:
        yield
    except SchemaRefusedError as error:
        raise FailedError("SchemaRefused", f"{client.data.redact(str(error))}.") from None
    except TooLargeError as error:
        raise FailedError("TooLarge", f"{client.data.redact(str(error))}.") from None
    except SeatrialError as error:
        raise SeatrialError(client.data.redact(str(error))) from None
