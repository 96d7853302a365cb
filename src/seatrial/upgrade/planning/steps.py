"""The orders in which a hop can be taken, the steps of each, and what must change in git along with them."""

from collections.abc import Iterator, Mapping, Sequence

from seatrial.conversion.rules import ObjectType
from seatrial.model.document import split_api_version
from seatrial.model.install_plan import InstallPlan
from seatrial.model.text import join_names, pluralize
from seatrial.upgrade import owners
from seatrial.upgrade.compiled_plan import CompiledPlan
from seatrial.upgrade.dependants.moves import Move, forward_moves
from seatrial.upgrade.formats.dependants import DependantPolicy
from seatrial.upgrade.formats.plan import Action, ActiveCrd, Cell, CrdPlan, Hop, Order, Outcome, Plan, Step


def compatibility_of(matrix: Sequence[Cell]) -> str:
    results = _results(matrix)
    if not results or Outcome.RECONCILED is not results["old", "old"] or Outcome.UNVERIFIED is results["new", "new"]:
        return "unverified"
    if results["new", "new"] is Outcome.FAILED:
        return "broken"
    backward, forward = (results[pair] is Outcome.RECONCILED for pair in (("new", "old"), ("old", "new")))
    if backward and forward:
        return "backward and forward compatible"
    if backward or forward:
        return "backward compatible" if backward else "forward compatible"
    return "needs conversion"


def orders_for(hop: Hop, plan: Plan) -> list[Order]:
    """Returns the best first. What was not rehearsed gets the order in which no operator can misread an object."""
    if hop.operator is None:
        return [Order.NO_OPERATOR]
    compatibility = hop.compatibility
    if compatibility == "broken":
        return []
    if any(route.by_webhook and _needs_new_webhook(route, plan) for route in hop.routes):
        is_misread = _results(hop.matrix).get(("new", "old")) is Outcome.FAILED and compatibility != "unverified"
        return [] if is_misread or not _can_go_first(hop) else [Order.OPERATOR_FIRST]
    if compatibility == "unverified":
        if any(route.reshaped or route.copies_to or route.active_crd is not ActiveCrd.NEW for route in hop.routes):
            return [Order.STOPPED]
        return [Order.OPERATOR_FIRST if _can_go_first(hop) else Order.OBJECTS_FIRST]
    orders = []
    if "backward" in compatibility and _can_go_first(hop):
        orders.append(Order.OPERATOR_FIRST)
    if "forward" in compatibility:
        orders.append(Order.OBJECTS_FIRST)
    # A stopped operator takes its conversion webhook with it.
    if not any(route.by_webhook for route in hop.routes):
        orders.append(Order.STOPPED)
    return orders


def why_no_order(hop: Hop) -> str:
    if hop.compatibility == "broken":
        return f"The operator of {hop.release} does not reconcile the objects even once they are converted."
    if not _can_go_first(hop):
        return (
            f"The operator of {hop.release} must go first, since it serves a conversion webhook. It cannot: it brings "
            "a CRD that cannot hold the objects until they are converted."
        )
    return f"The operator of {hop.release} must go first, for its conversion webhook, and fails on old objects."


def with_steps(hop: Hop, order: Order, plan: Plan) -> Hop:
    changing = [route for route in hop.routes if route.changes_crd]
    moving = [route for route in hop.routes if route.moves]
    # These get their new definition only once their objects are converted.
    held = [route for route in changing if route.active_crd is not ActiveCrd.NEW]
    steps = []

    def add(action: Action, text: str) -> None:
        steps.append(Step(action=action, text=text))

    if migrated := [route for route in hop.routes if route.migrates_first]:
        text = f"Rewrite the objects of {_names(migrated)} at the storage version, and trim storedVersions."
        add(Action.MIGRATE_FIRST, text)
    if order is Order.STOPPED:
        add(Action.STOP, "Stop the operator.")
    if any(route.active_crd is not ActiveCrd.OLD for route in changing):
        add(Action.INSTALL, _install_text(changing))
    if order is Order.OPERATOR_FIRST:
        add(Action.OPERATOR, _operator_text(hop))
    if moving:
        add(Action.MOVE, f"In waves: {'; '.join(_move_text(route, plan) for route in moving)}.")
    if moving or held:
        add(Action.FINISH, _finish_text(held))
    stored_later = [
        route
        for route in moving
        if route.active_crd is ActiveCrd.OLD
        and plan.crd(route.old).storage_version != plan.crd(route.new).storage_version
    ]
    if stored_later:
        add(Action.STORE, f"Store the objects of {_names(stored_later)} at the new version, and trim storedVersions.")
    if order in (Order.OBJECTS_FIRST, Order.STOPPED):
        add(Action.OPERATOR, _operator_text(hop))
    add(Action.VERIFY, "Verify the CRDs, and that no field manager names a removed version.")
    return hop.model_copy(update={"order": order, "steps": _with_dependant_steps(steps, hop, plan)})


def _with_dependant_steps(steps: list[Step], hop: Hop, plan: Plan) -> list[Step]:
    """Dependants move as soon as their new version is served, and so before the old one goes wherever that can be."""
    policy, steps = plan.dependant_policy, list(steps)
    if policy is DependantPolicy.REFUSE:
        return steps
    routes = {route.crd: route for route in hop.routes}
    early: dict[ObjectType, Move] = {}
    late: dict[ObjectType, Move] = {}
    for source, move in forward_moves(CompiledPlan(plan), hop.routes).by_type.items():
        is_served = move.goal.version in plan.crd(routes[move.goal.crd.name].old).served_versions
        (early if is_served else late)[source] = move
    if late:
        active = {routes[move.goal.crd.name].active_crd for move in late.values()}
        # Under a bridge the objects are converted first. Otherwise it is the new CRD that serves their version.
        after = Action.FINISH if ActiveCrd.OLD in active else Action.INSTALL if ActiveCrd.NEW in active else Action.MOVE
        position = [step.action for step in steps].index(after) + 1
        steps.insert(position, Step(action=Action.DEPENDANTS, text=_dependants_text(late, plan)))
    if early:
        # A running operator would write its owner references again. A wait should keep no operator stopped.
        before = (Action.MIGRATE_FIRST, Action.STOP) if policy is DependantPolicy.REPAIR else ()
        position = sum(step.action in before for step in steps)
        steps.insert(position, Step(action=Action.DEPENDANTS_FIRST, text=_dependants_text(early, plan)))
    return steps


def _dependants_text(moves: Mapping[ObjectType, Move], plan: Plan) -> str:
    versions = {(move.goal.crd.name, split_api_version(one.api_version)[1]): move for one, move in moves.items()}
    ways = join_names(dict.fromkeys(f"from {old} to {move.goal.version}" for (_, old), move in versions.items()))
    found = [one for one in (plan.dependants.found if plan.dependants else []) if (one.crd, one.version) in versions]
    releases, objects = {one.release for one in found if one.release}, {one.object for one in found if one.object}
    today = sorted(releases) if len(releases) <= 3 else [pluralize(len(releases), "release")]
    if objects:
        today.append(f"the references of {pluralize(len(objects), 'object')}")
    verb = "Move" if plan.dependant_policy is DependantPolicy.REPAIR else "Wait until their owners have moved"
    return f"{verb} Helm releases and owner references {ways}. Today: {', '.join(today) or 'none'}."


def _results(matrix: Sequence[Cell]) -> dict[tuple[str, str], Outcome]:
    return {(cell.operator, cell.objects): cell.result for cell in matrix}


def _needs_new_webhook(route: CrdPlan, plan: Plan) -> bool:
    """The old release's webhook cannot be expected to know a version that its CRD lacks."""
    old = plan.crd(route.old)
    return not (old.has_webhook and plan.crd(route.new).storage_version in old.versions)


def _can_go_first(hop: Hop) -> bool:
    """Helm and GitOps tools bring the release's own CRDs with the operator."""
    assert hop.operator
    held = {route.crd for route in hop.routes if route.active_crd is not ActiveCrd.NEW}
    templated = {name for plan in hop.install_plans for name in plan.templated}
    return not (held if hop.operator.by == "gitops" else held & templated)


def _names(routes: Sequence[CrdPlan]) -> str:
    return join_names((route.crd for route in routes), most=3)


def _install_text(changing: Sequence[CrdPlan]) -> str:
    parts = []
    if plain := [route for route in changing if route.active_crd is ActiveCrd.NEW]:
        parts.append(f"the new definition of {_names(plain)}")
    if bridged := [route for route in changing if route.active_crd is ActiveCrd.BRIDGE]:
        parts.append(f"a temporary bridge for {_names(bridged)}")
    return f"Apply {', and '.join(parts)}."


def _move_text(route: CrdPlan, plan: Plan) -> str:
    old = plan.crd(route.old)
    objects = pluralize(route.objects, f"{old.kind} object")
    if route.copies_to:
        return f"copy {objects} to {route.copies_to}"
    new_version = plan.crd(route.while_moving).storage_version
    versions = f" from {old.storage_version} to {new_version}" if new_version != old.storage_version else ""
    changed = f", changing {join_names(route.fields, most=4)} in {route.reshaped:,}" if route.reshaped else ""
    return f"rewrite {objects}{versions}{changed}"


def _finish_text(held: Sequence[CrdPlan]) -> str:
    last = f" Then apply the new definition of {_names(held)}." if held else ""
    return f"Wait for late writes, verify every object, and trim storedVersions.{last}"


def _operator_text(hop: Hop) -> str:
    first, *later = map(_release_text, hop.install_plans)
    return " ".join([first, *(f"Then {one[0].lower()}{one[1:]}" for one in later)])


def _release_text(plan: InstallPlan) -> str:
    until = ", and wait until it runs." if plan.workloads else "."
    return {
        "helm": f"Run `helm upgrade` on {plan.namespace}/{plan.release}{until}",
        "manifests": f"Apply {pluralize(len(plan.writes), 'manifest')} of the operator{until}",
        "gitops": "Wait until the GitOps tool has delivered the new operator.",
        "hand": "Have someone replace the operator, since the release has no manifests.",
    }[plan.by]


def git_changes(plan: Plan, managed: owners.Managed) -> list[str]:
    compiled = CompiledPlan(plan)
    changes = [f"Before `apply`, suspend {owner}: {owner.suspension}" for owner in managed.to_suspend]
    for hop in plan.hops:
        for step in hop.steps:
            for part, change in _git_changes_of_step(hop, step.action, compiled):
                managers = [one for one, parts in managed.parts.items() if part in parts]
                places = [f"{one} ({one.path})" if one.path else str(one) for one in managers]
                # Objects are mostly kept in some file, whether or not a tool applies it.
                if places or part == owners.OBJECTS:
                    changes.append(f"In {' and '.join(places) or 'your manifests'}: {change}")
    if managed.to_suspend:
        changes.append(f"Once that is merged, resume {join_names(map(str, reversed(managed.to_suspend)))}.")
    return changes


def _git_changes_of_step(hop: Hop, action: Action, compiled: CompiledPlan) -> Iterator[tuple[str, str]]:
    changing = [route for route in hop.routes if route.changes_crd]
    if action in (Action.INSTALL, Action.FINISH):
        if names := [one.crd for one in changing if (one.active_crd is ActiveCrd.NEW) == (action is Action.INSTALL)]:
            yield owners.CRDS, f"take the CRDs {join_names(names)} from {hop.release}."
    elif action is Action.OPERATOR and hop.operator:
        yield owners.OPERATOR, f"take the operator from {hop.release}."
        for one in hop.further or []:
            yield owners.OPERATOR, f"take the release {one.install.release_key} from {one.release}."
    elif action in (Action.MIGRATE_FIRST, Action.MOVE):
        routes = [
            one for one in hop.routes if (one.moves if action is Action.MOVE else one.migrates_first and not one.moves)
        ]
        for route in (one for one in routes if one.objects):
            converter = compiled.converter(hop, route)
            old, new = converter.old.crd, converter.new.crd
            how = ""
            if compiled.plan.conversion and route.rules:
                how = f" `seatrial convert {compiled.plan.conversion.file} PATH --write` does that."
            yield owners.OBJECTS, f"move each {old.kind} to {new.group}/{new.storage_version}.{how}"
