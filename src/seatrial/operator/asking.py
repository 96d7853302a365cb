"""Asks the pods of a revision, directly and never through the Service."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from seatrial.authz import compare
from seatrial.authz.decisions import Answer, Request
from seatrial.authz.engine import Endpoint, Engine, engine_named
from seatrial.authz.redaction import Redactor
from seatrial.model.text import shorten
from seatrial.operator.health import Pod
from seatrial.operator.revision import AUTHORITY, CERTIFICATE, TOKEN, Copy
from seatrial.operator.scrubbing import Scrubber
from seatrial.operator.world import World

# These are pods that serve clients, too.
CONCURRENCY = 4
_PROBES = 20


class Survey(NamedTuple):
    fingerprint: str = ""
    failure: str = ""
    is_silent: bool = False


@dataclass(frozen=True, repr=False)
class Side:
    world: World
    namespace: str
    copy: Copy
    pods: Sequence[Pod]
    # For pods that the operator did not make.
    port: int | None = None

    @property
    def engine(self) -> Engine:
        return engine_named(self.copy.revision.engine)

    @contextlib.asynccontextmanager
    async def connect(self, pod: Pod | None = None) -> AsyncIterator[Any]:
        revision, text = (
            self.copy.revision,
            {key: self.copy.files.get(key, b"") for key in (TOKEN, CERTIFICATE, AUTHORITY)},
        )
        async with self.world.reach(self.namespace, pod or self.pods[0], self.port or revision.port) as address:
            endpoint = Endpoint(
                f"{'https' if revision.server_name else 'http'}://{address}",
                token=text[TOKEN].decode(errors="replace") or None,
                authority=(text[AUTHORITY] + b"\n" + text[CERTIFICATE]).decode(errors="replace").strip() or None,
                server_name=revision.server_name or None,
                timeout=30,
            )
            async with self.engine.connect(endpoint) as service:
                yield service

    async def answers(self, requests: list[Request], pod: Pod | None = None) -> list[tuple[Request, Answer]]:
        async with self.connect(pod) as service:
            return await compare.answers_of(self.engine, service, requests, CONCURRENCY)

    def is_failure(self, answer: Answer) -> bool:
        """Until SpiceDB has the declared schema, not knowing a name is a real answer from its datastore."""
        return bool(answer.error) and not (answer.is_unknown and self.copy.schema is None)

    async def probe(self, is_schema_written: bool = True) -> Survey:
        """Whether every pod gives a real decision. Being ready only means that it listens."""
        for pod in self.pods:
            answered = await self.answers(self.copy.own_requests[:_PROBES], pod)
            if all(self.is_failure(one) and (is_schema_written or not one.is_unknown) for _, one in answered):
                return self._failed(*answered[0])
        return Survey()

    async def survey(self) -> Survey:
        if not self.pods:
            return Survey(failure="no pod is ready", is_silent=True)
        if (probed := await self.probe()).failure:
            return probed
        answered = await self.answers(self.copy.own_requests)
        failed = (self._failed(request, answer) for request, answer in answered if self.is_failure(answer))
        return next(failed, None) or Survey(compare.fingerprint(answered))

    def _failed(self, request: Request, answer: Answer) -> Survey:
        said = Scrubber(self.copy.secret_values).text(Redactor(request.body).clean(answer.error))
        return Survey(
            failure=f"the request at {request.location} fails: {shorten(said, 400)}", is_silent=answer.is_silent
        )
