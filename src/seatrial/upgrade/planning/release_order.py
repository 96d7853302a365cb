"""Finds an order in which the real Helm takes the releases of one upgrade, and rolls them back."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from seatrial.kube.helm_releases import ReleaseManifests
from seatrial.kube.target import Target
from seatrial.model.crd import Crd
from seatrial.model.findings import Finding, Severity
from seatrial.model.progress import Progress
from seatrial.model.release import Release
from seatrial.model.rules.upgrade import NO_ORDER
from seatrial.model.text import join_names
from seatrial.upgrade.planning.release_run import ReleaseRehearser

# Each order costs a sandbox. These are all orders of three releases.
_MOST_ORDERS = 6


@dataclass(frozen=True)
class ReleaseOrder:
    # These are positions among the releases, in the order in which they are upgraded.
    order: Sequence[int]
    # By position, this is what the release's installer rendered, if it got that far.
    contents: Mapping[int, ReleaseManifests | None]
    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return [one for one in self.findings if one.severity is Severity.ERROR]

    @property
    def faults(self) -> tuple[int, int]:
        return len(self.errors), sum(one is None for one in self.contents.values())


async def find_release_order(
    cluster: Target,
    version: str,
    crds: Mapping[str, Crd],
    releases: Sequence[Release],
    progress: Progress,
    rehearse: ReleaseRehearser,
) -> ReleaseOrder:
    """The operator's release is the first. One with no `install` cannot be run, and keeps its usual place.

    Returns the first order that works, or else the one with the fewest faults. `crds` are the cluster's.
    """
    # Further releases with CRDs usually go before the operator, and the others after it.
    usual = sorted(range(len(releases)), key=lambda index: 1 if index == 0 else 0 if releases[index].crds else 2)
    runnable = [index for index in usual if releases[index].install]
    if not runnable:
        return ReleaseOrder(usual, {}, [])
    tried: list[ReleaseOrder] = []
    for candidate in itertools.islice(itertools.permutations(runnable), _MOST_ORDERS):
        if len(releases) > 1:
            progress.note(f"Rehearsing the releases in this order: {_names(releases, candidate)}.")
        rehearsed = await rehearse(cluster, version, crds, [releases[one] for one in candidate], progress)
        places = iter(candidate)
        order = [next(places) if index in runnable else index for index in usual]
        tried.append(ReleaseOrder(order, dict(zip(candidate, rehearsed.contents, strict=True)), rehearsed.findings))
        if tried[-1].faults == (0, 0):
            break
    best = min(tried, key=lambda one: one.faults)
    failed = [_failure(releases, one) for one in tried if one.faults > best.faults]
    return replace(best, findings=best.findings + failed)


def _failure(releases: Sequence[Release], tried: ReleaseOrder) -> Finding:
    """It goes into the plan, so it leaves out what Helm said."""
    names, cause = _names(releases, tried.order), join_names(dict.fromkeys(one.rule for one in tried.errors))
    message = f"The releases cannot go in this order: {names} ({cause or 'Helm refuses one of them'})."
    return NO_ORDER.finding(message, fix="The plan has another order.", severity=Severity.INFO, variant=names)


def _names(releases: Sequence[Release], order: Sequence[int]) -> str:
    return ", ".join(releases[index].chart_name or releases[index].name for index in order)
