"""The first page of a report: a change board's questions, answered in plain words from the plan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from seatrial.model.document import Json
from seatrial.model.text import format_duration, format_time, join_names, pluralize, shorten
from seatrial.output.pages import Answer
from seatrial.upgrade.formats.plan import Hop, OwnerScope, Plan
from seatrial.upgrade.reports import dependant_report, expectations, plan_report

PLACE = "Where and when?"
# The page must stay one page. The sections after it leave nothing out.
_MOST_LINES, _LONGEST_MESSAGE = 3, 150
_METHODS = {
    "helm": "Helm upgrades the operator",
    "manifests": "The operator's manifests are applied",
    "gitops": "The GitOps tool delivers the operator",
    "hand": "A person replaces the operator",
}


def answers(plan: Plan, is_past: bool = False, also_unverified: Sequence[str] = ()) -> list[Answer]:
    """A report on a run that `is_past` gives the real times itself."""
    times = [] if is_past else list(expectations.about_time(plan))
    cluster = f"In the cluster {plan.cluster.context}, on Kubernetes {plan.cluster.kubernetes}."
    teams = [_team(plan, share, is_past) for share in plan.shares]
    approvers = set(plan.signers) - {share.owner for share in plan.shares}
    teams += [f"{one} must sign." for one in sorted(approvers) if not is_past]
    return [
        Answer("What changes?", list(_changes(plan))),
        Answer(PLACE, [cluster, *ticket_and_window(plan), *times]),
        Answer("Who is affected, and what must they do?", _at_most(teams, plan_report.OWNERS)),
        Answer("What could go wrong?", list(_risks(plan))),
        Answer("What is unverified?", _unverified(plan, also_unverified)),
        Answer("How do we go back?", list(_way_back(plan))),
    ]


def _at_most(lines: list[str], section: str) -> list[str]:
    if len(lines) <= _MOST_LINES + 1:
        return lines
    return [*lines[:_MOST_LINES], f"There are {len(lines) - _MOST_LINES:,} more, under {section}."]


def _changes(plan: Plan) -> Iterator[str]:
    for hop in plan.hops:
        lead = f"For {hop.version or hop.release}: " if len(plan.hops) > 1 else ""
        parts = list(_changes_of_hop(plan, hop))
        yield from (f"{lead}{part}" for part in _at_most(parts, plan_report.STEPS))
        if removed := [str(ref) for one in hop.install_plans for ref in one.removes]:
            yield f"{lead}These are deleted: {join_names(removed)}."
    yield from dependant_report.about_dependants(plan)
    given_up = {key for hop in plan.hops for route in hop.routes for key in route.dropped}
    if given_up:
        yield f"Values are given up in {join_names(sorted(given_up))}. A rollback brings them back."


def _changes_of_hop(plan: Plan, hop: Hop) -> Iterator[str]:
    if hop.operator:
        start = f" from {hop.from_version}" if hop.from_version else ""
        goal = f"{start} to {hop.version}" if hop.version else ""
        yield f"{_METHODS[hop.operator.by]}{goal}, in the namespace {hop.operator.namespace}."
    for one in hop.further or []:
        when = "Before" if one.position < 0 else "After"
        yield f"{when} the operator, Helm upgrades {one.install.release_key} from {one.from_version} to {one.version}."
    if changed := [plan.crd(route.new).kind for route in hop.routes if route.changes_crd]:
        yield f"{pluralize(len(changed), 'CRD changes', 'CRDs change')}: {join_names(changed)}."
    for route in (one for one in hop.routes if one.objects and (one.moves or one.migrates_first)):
        old = plan.crd(route.old)
        objects = pluralize(route.objects, f"{old.kind} object is", f"{old.kind} objects are")
        if route.copies_to:
            yield f"{objects} copied to {route.copies_to}."
            continue
        goal = plan.crd(route.new or route.old).storage_version
        text = f"{objects} rewritten, " + (
            f"at {goal}" if goal == old.storage_version else f"from {old.storage_version} to {goal}"
        )
        yield text + (f". That changes {join_names(route.fields, 3)} in {route.reshaped:,}." if route.reshaped else ".")


def ticket_and_window(plan: Plan) -> list[str]:
    ticket = f"The ticket is {plan.ticket}." if plan.ticket else "No ticket is named."
    if plan.window:
        return [f"{ticket} The window is from {format_time(plan.window.start)} to {format_time(plan.window.end)}."]
    return [f"{ticket} No window is set, so it may run at any time."]


def _team(plan: Plan, share: OwnerScope, is_past: bool) -> str:
    tasks = ["They must sign."] if share.owner in plan.signers and not is_past else []
    tasks += dependant_report.tasks_of(plan, share.owner)
    return (
        f"{share.owner} owns {plan_report.owned(plan, share, 3)}. {' '.join(tasks) or 'The plan asks nothing of them.'}"
    )


def _risks(plan: Plan) -> Iterator[str]:
    yield plan_report.accepted_risks(plan)
    doubts = plan_report.unverified_findings(plan)
    warnings = [one for one in plan.findings if one["severity"] == "warning" and one not in doubts]
    excepted = [f"{one['owner']} accepts until {one['expires']}: {one['reason']}" for one in plan.exceptions]
    yield from _at_most([*causes(warnings), *excepted], f"{plan_report.FINDINGS} and {plan_report.EXCEPTIONS}")
    if expectations.stopped_steps(plan):
        yield "While the operator is stopped, nothing is reconciled, and its admission webhooks do not answer."
    yield from expectations.about_waves(plan)
    guards = "a step fails, or an object that was healthy does not become so again"
    if plan.own_checks:
        guards += f", or one of these checks fails: {join_names(check.name for check in plan.own_checks)}"
    yield f"Seatrial rolls back by itself if {guards}."


def causes(findings: Iterable[Json]) -> list[str]:
    """Gives each message once, with the things that it is about."""
    subjects: dict[str, list[str]] = defaultdict(list)
    for one in findings:
        subjects[shorten(one["message"], _LONGEST_MESSAGE)].append(plan_report.subject_of(one))
    return [
        ": ".join(filter(None, [join_names(filter(None, dict.fromkeys(own)), 2), message]))
        for message, own in subjects.items()
    ]


def _unverified(plan: Plan, also: Sequence[str]) -> list[str]:
    lines = _at_most([*also, *causes(plan_report.unverified_findings(plan))], plan_report.FINDINGS)
    if omitted := plan_report.not_checked(plan):
        lines.append(f"Not checked: {'; '.join(omitted)}.")
    return lines or ["Nothing."]


def _way_back(plan: Plan) -> Iterator[str]:
    seconds = plan.rehearsal and plan.rehearsal.rollback_seconds
    time = f" It should take about {format_duration(seconds)}." if seconds else ""
    yield f"With `seatrial rollback`, which needs no signature. It restores only what is in Kubernetes.{time}"
    yield plan_report.about_rollback_test(plan)
    yield expectations.easy_way_back(plan)
