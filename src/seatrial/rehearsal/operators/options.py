"""What `--run-operator` is told, and what it says if there is nothing to run. Every check imports this light module."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from seatrial.model.crd import KIND
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.model.ledger import Ledger
from seatrial.model.rules.operators import OPERATOR_UNVERIFIED
from seatrial.model.source import ManifestSource, SourceOptions
from seatrial.rehearsal.scenario import Scenario

# These name the ledger's checks: the run as a whole, and each object that an operator reconciles.
OPERATORS, RECONCILED = "operators", "reconciledObjects"
_IS_NAMESPACED_NAME = re.compile(r"[a-z0-9][a-z0-9-]*/[a-z0-9][a-z0-9.-]*").fullmatch


@dataclass(frozen=True)
class OperatorOptions:
    # The operators may have these Secrets, each as NAMESPACE/NAME.
    secrets: Sequence[str]
    reading: SourceOptions
    # The operators get the ConfigMaps in these files. A Secret is looked for here, and then in the others.
    resources: Sequence[ManifestSource] = ()
    others: Sequence[ManifestSource] = ()

    def __post_init__(self) -> None:
        for name in self.secrets:
            if not _IS_NAMESPACED_NAME(name):
                raise SeatrialError(f"--secret {name!r} is not a Secret's name; write NAMESPACE/NAME")


def is_operator_release(manifests: Iterable[Json]) -> bool:
    """Tells an operator from an application, which has no CRD, role or webhook."""
    kinds = {data["kind"] for data in manifests}
    has_marks = any(kind.endswith((KIND, "RoleBinding", "WebhookConfiguration")) for kind in kinds)
    return has_marks and not kinds.isdisjoint(("Deployment", "StatefulSet"))


def open_without_operator(scenario: Scenario, ledger: Ledger) -> None:
    """Nothing can be run. That matters unless this is a pull request that leaves every CRD as it is."""
    before, after = ({name: crd.spec for name, crd in side.crds.items()} for side in (scenario.before, scenario.after))
    if scenario.is_named or before != after:
        message = "No operator was run, since the release has no Deployment."
        fix = "Check the operator's chart or all of its manifests, and not its CRDs alone."
        ledger.open(OPERATORS, "run", OPERATOR_UNVERIFIED.finding(message, fix=fix, variant="none"))
