"""How each engine runs in a pod. An engine is one module here, which is a StatelessEngine or a DatastoreEngine."""

import importlib
from typing import TYPE_CHECKING, Protocol, cast

from seatrial.model.document import Json

if TYPE_CHECKING:
    from seatrial.authz_operator.engines.datastore import DatastoreEngine
    from seatrial.authz_operator.engines.pods import PodBuilder


class StatelessEngine(Protocol):
    """Its policy is in the files of its pods."""

    IMAGE: str
    PORTS: dict[str, int]

    def container(self, builder: "PodBuilder") -> Json: ...


def stateless_engine(name: str) -> StatelessEngine:
    return cast(StatelessEngine, importlib.import_module(f"{__name__}.{name}"))


def datastore_engine(name: str) -> "DatastoreEngine":
    return cast("DatastoreEngine", importlib.import_module(f"{__name__}.{name}"))


def ports_of(engine: str) -> dict[str, int]:
    """Returns the ports of the engine's Service, by name. The operator asks on the first."""
    return dict(importlib.import_module(f"{__name__}.{engine}").PORTS)
