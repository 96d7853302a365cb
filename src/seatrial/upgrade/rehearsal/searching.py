"""Finds the best order that survives its rehearsal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from seatrial.model.findings import Finding, Severity
from seatrial.model.rules.upgrade import NO_ORDER
from seatrial.upgrade.course import Course
from seatrial.upgrade.formats.plan import Order, Outcome, Plan, Rehearsed
from seatrial.upgrade.planning.ordering import compatibility_of, in_order, orders_for, why_no_order
from seatrial.upgrade.planning.stock import Stock
from seatrial.upgrade.rehearsal.matrix import Matrices, unverified_matrix
from seatrial.upgrade.rehearsal.sequence import Setback, rehearse
from seatrial.upgrade.rehearsal.watching import Watch


@dataclass
class Search:
    plan: Plan
    stocks: Sequence[Stock]
    # By CRD, as the real cluster has them.
    stored_versions: Mapping[str, Sequence[str]]
    findings: list[Finding] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)

    async def run(self, with_operator: Watch | None, without: Watch) -> bool:
        """Fills in the plan's matrices, orders and rehearsal. False if no order works."""
        course, hops = Course(self.plan.crds, self.plan.conversion), list(self.plan.hops)
        matrices = with_operator and Matrices(with_operator, course, self.stocks)
        for index, hop in enumerate(hops):
            matrix = await matrices.of(index, hop) if matrices else unverified_matrix("There is no rehearsal section.")
            hops[index] = hop.model_copy(update={"matrix": matrix, "compatibility": compatibility_of(matrix)})
        self.plan = self.plan.model_copy(update={"hops": hops})
        orders = [orders_for(hop, course) for hop in hops]
        failures = matrices.failures if matrices else {}
        for index, hop in enumerate(hops):
            if not orders[index]:
                causes = failures.get((index, "new", "new")) or failures.get((index, "new", "old")) or []
                self.findings += [NO_ORDER.finding(why_no_order(hop)), *causes]
                return False
            if hop.compatibility == "unverified":
                cell = next(cell for cell in hop.matrix if cell.result is not Outcome.RECONCILED)
                why = (
                    "the old operator fails on the old objects"
                    if cell.result is Outcome.FAILED
                    else cell.detail.rstrip(".")
                )
                self.unverified.append(f"the operator of {hop.release} ({why[0].lower()}{why[1:]})")
                self.findings += [
                    replace(one, severity=Severity.WARNING) for one in failures.get((index, "old", "old"), [])
                ]
        baselines = [hop.matrix[0].result for hop in hops]
        is_sound = baselines[0] is Outcome.RECONCILED and Outcome.FAILED not in baselines
        return await self._try(with_operator if with_operator and is_sound else without, orders, course)

    async def _try(self, watch: Watch, orders: list[list[Order]], course: Course) -> bool:
        setbacks: list[Finding] = []
        while True:
            hops = [in_order(hop, own[0], course) for hop, own in zip(self.plan.hops, orders, strict=True)]
            plan = self.plan.model_copy(update={"hops": hops})
            watch.progress.note(
                f"Rehearsing the whole upgrade and its rollback: {', '.join(own[0] for own in orders)}."
            )
            result = await rehearse(watch, self._for_stage(plan, watch, course), self.stocks[0], self.stored_versions)
            if isinstance(result, Rehearsed):
                self.plan = plan.model_copy(update={"rehearsal": result})
                self.findings += [replace(one, severity=Severity.INFO) for one in setbacks if one.rule == NO_ORDER.name]
                return True
            order = orders[result.hop].pop(0)
            setbacks += [_said(result, order), *(replace(one, variant=order) for one in result.findings)]
            if not (orders[result.hop] and watch.stage.runs_operator):
                self.findings += setbacks
                return False

    def _for_stage(self, plan: Plan, watch: Watch, course: Course) -> Plan:
        """Without what cannot run there."""
        if watch.stage.runs_operator:
            return plan
        hooked = {
            route.crd for hop in plan.hops for route in hop.routes if route.by_webhook and not watch.stage.converts
        }
        self.unverified += [f"converting and migrating {name}, which needs its webhook" for name in sorted(hooked)]
        kept = [
            hop.model_copy(update={"operator": None, "routes": [one for one in hop.routes if one.crd not in hooked]})
            for hop in plan.hops
        ]
        return plan.model_copy(update={"hops": [in_order(hop, Order.NO_OPERATOR, course) for hop in kept]})


def _said(setback: Setback, order: Order) -> Finding:
    first = setback.findings[0]
    cause = f"{first.headline}: {first.message}" if first.headline else first.message
    return NO_ORDER.finding(
        f"The order {order} failed at this step: {setback.doing} {cause}", variant=f"{setback.hop} {order}"
    )
