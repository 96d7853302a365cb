"""The interface of an engine's module, and how one is loaded by name."""

import importlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol, cast

from seatrial.authz.decisions import DecisionRequest, DecisionResult, RequestEntry
from seatrial.authz.request_files import RequestFile
from seatrial.model.errors import SeatrialError


@dataclass(frozen=True, repr=False)
class Endpoint:
    url: str
    token: str | None = None
    # Certificates to trust, in PEM, in place of the system's.
    ca_bundle: str | None = None
    server_name: str | None = None
    timeout: float = 10
    # HTTP goes through this Unix socket, whatever host the address names.
    socket: str | None = None


class DecisionService(Protocol):
    async def ask(self, batch: Sequence[DecisionRequest]) -> list[DecisionResult]:
        """Returns one answer for each request, in order. A failure is an answer too, so this does not raise."""


class Engine(Protocol):
    # How many calls to have in flight, unless the user says. The more a call carries, the fewer.
    CONCURRENCY: int

    def read(self, file: RequestFile) -> Iterator[RequestEntry]: ...

    def batches(self, requests: Iterable[DecisionRequest]) -> Iterator[Sequence[DecisionRequest]]:
        """Groups requests that one call can carry."""

    def connect(self, endpoint: Endpoint) -> AbstractAsyncContextManager[DecisionService]: ...

    def describe(self, request: DecisionRequest) -> str:
        """Returns the request in a line. It is given one whose credentials are already removed."""


def engine_named(name: str) -> Engine:
    try:
        return cast(Engine, importlib.import_module(f"seatrial.authz.{name}"))
    except ModuleNotFoundError:
        raise SeatrialError(f"{name} needs an extra: install Seatrial with `pip install '.[{name}]'`") from None


def read_all(engine: Engine, files: Iterable[RequestFile]) -> Iterator[RequestEntry]:
    for file in files:
        if file.may_hold_requests:
            yield from engine.read(file)
