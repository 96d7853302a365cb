"""A plan, as those who sign it see it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from seatrial.model.document import Json, as_dict
from seatrial.model.install_plan import InstallPlan
from seatrial.model.rules.upgrade import REHEARSAL_UNVERIFIED
from seatrial.model.text import format_time, join_names, pluralize
from seatrial.output.pages import Block, Grid, Items, Quote, Section, Table
from seatrial.upgrade.formats.plan import Cell, Hop, OwnerScope, Plan
from seatrial.upgrade.reports import expectations
from seatrial.upgrade.reports.dependant_report import tasks_of

OWNERS, FINDINGS, MATRIX, STEPS, ROLLBACK_TEST = "Owners", "Findings", "Compatibility", "Steps", "Rollback test"
EXCEPTIONS, SCOPE = "Exceptions", "Scope"
OBJECTS = "Objects in the plan"
# In a document, a finding names so many objects. The plan's own file has them all.
_MOST_SUBJECTS = 50


def title(plan: Plan) -> str:
    """An example is "widgets-2: 1.4.2 → 2.0.0". Where no release has a known version, the storage versions tell."""
    first = plan.hops[0]
    start = first.from_version or _labelled_version(plan, [route.old for route in first.routes])
    goals = [hop.version or _labelled_version(plan, [route.new for route in hop.routes]) for hop in plan.hops]
    names = [goal or hop.release for goal, hop in zip(goals, plan.hops, strict=True)]
    text = f"{plan.name}: {' → '.join([start or 'the installed release', *names])}"
    moves = [] if start and all(goals) else list(dict.fromkeys(_storage_changes(plan)))
    return f"{text} ({join_names(moves, 2)})" if moves else text


def _labelled_version(plan: Plan, keys: list[str | None]) -> str | None:
    for key in filter(None, keys):
        metadata = plan.crds[key]["metadata"]
        for name, value in (as_dict(metadata.get("labels")) | as_dict(metadata.get("annotations"))).items():
            # controller-gen gives its own version in the same way.
            if name.endswith(("/version", "/bundle-version")) and not name.startswith("controller-gen."):
                return str(value)
    return None


def _storage_changes(plan: Plan) -> Iterator[str]:
    for route in (route for hop in plan.hops for route in hop.routes if route.old and route.new):
        old, new = plan.crd(route.old), plan.crd(route.new)
        if old.storage_version != new.storage_version:
            yield f"{old.kind} {old.storage_version} → {new.storage_version}"


def unverified_findings(plan: Plan) -> list[Json]:
    """Returns the findings which say that something could not be checked. Format 1 did not mark them."""
    return [one for one in plan.findings if one.get("unverified") or one["rule"].endswith("-unverified")]


def accepted_risks(plan: Plan) -> str:
    """Says in one sentence what the signers accept."""
    parts = {"warning": sum(one["severity"] == "warning" for one in plan.findings), "exception": len(plan.exceptions)}
    accepted = " and ".join(pluralize(number, noun) for noun, number in parts.items() if number)
    text = f"The plan has {accepted or 'no warning and no exception'}."
    if unverified := unverified_findings(plan):
        text += f" {pluralize(len(unverified), 'finding is', 'findings are')} unverified."
    return text


def summary_of(plan: Plan) -> Json:
    """Returns what JSON output says of a plan. The plan's own file has the rest."""
    keys = {"name", "cluster", "window", "ticket", "signers", "rehearsal", "checks", "unverified", "git"}
    keys |= {"dependants", "notices"}
    data = plan.model_dump(mode="json", by_alias=True, exclude_none=True, include=keys)
    parts = {"release", "from_version", "version", "matrix", "compatibility", "order", "steps"}
    hops = [
        hop.model_dump(mode="json", by_alias=True, include=parts if hop.steps else parts - {"order"})
        for hop in plan.hops
    ]
    for cell in (cell for hop in hops for cell in hop["matrix"]):
        cell["log"] = cell["log"] or []
    return data | {
        "title": title(plan),
        "coordinated": plan.is_coordinated,
        "owners": [share.model_dump() for share in plan.shares],
        "hops": hops,
    }


def body(plan: Plan) -> list[Section]:
    """Returns the sections that follow the first page of a report."""
    return [
        steps(plan),
        matrix(plan),
        owners(plan, 10),
        findings(plan.findings, most=_MOST_SUBJECTS),
        exceptions(plan, _MOST_SUBJECTS),
        git(plan),
    ]


def appendix(plan: Plan) -> list[Section]:
    blocks: list[Block] = []
    for share in (one for one in plan.shares if one.objects):
        blocks += [f"Owned by {share.owner}:", object_names(share.objects)]
    return [rollback_test(plan), Section(OBJECTS, blocks)]


def object_names(keys: Mapping[str, Sequence[str]]) -> Table:
    """`keys` are by CRD. One row for each namespace keeps thousands of names on a few pages."""
    names = defaultdict(list)
    for crd, own in keys.items():
        for namespace, _, name in (key.rpartition("/") for key in own):
            names[crd, namespace].append(name)
    return Table(["CRD", "Namespace", "Names"], [[*place, ", ".join(own)] for place, own in sorted(names.items())])


def scope(plan: Plan, digest: str) -> Section:
    lines = [
        f"Plan: {digest}, made on {format_time(plan.created)}",
        f"Upgrade: {plan.name}, to {' and then '.join(hop.release for hop in plan.hops)}",
        f"Cluster: {plan.cluster.context} (Kubernetes {plan.cluster.kubernetes}, kube-system {plan.cluster.uid})",
    ]
    if plan.conversion:
        lines.append(f"Rules: {plan.conversion.file}, embedded")
    for hop in plan.hops:
        if hop.operator:
            lines += [f"Pinned: {name} of {hop.release}, {digest}" for name, digest in hop.operator.pins.items()]
        for one in hop.further or []:
            lines += [f"Pinned: {name} of {one.release}, {digest}" for name, digest in one.install.pins.items()]
    for check in plan.own_checks or ():
        lines.append(f"Check: {check.name}, which runs {check.program}")
        lines += [f"Pinned: {name} of the check {check.name}, {digest}" for name, digest in check.pins.items()]
    return Section(SCOPE, [Items(lines)])


def owners(plan: Plan, most: int) -> Section:
    kind = f"A coordinated migration, with {len(plan.shares)} owners." if plan.is_coordinated else "One owner."
    rows = [[one.owner, owned(plan, one, most), " ".join(tasks_of(plan, one.owner))] for one in plan.shares]
    signers = join_names(plan.signers, len(plan.signers))
    return Section(OWNERS, [f"{kind} To be signed by: {signers}.", Table(["Owner", "Owns", "Must do"], rows)])


def matrix(plan: Plan) -> Section:
    return Section(MATRIX, [block for hop in plan.hops for block in _matrix(hop)])


def steps(plan: Plan) -> Section:
    hops = [hop for hop in plan.hops if hop.steps]
    if not hops:
        return Section(STEPS)
    blocks: list[Block] = [f"To {hop.release}, {hop.order}. {expectations.why_this_order(hop)}" for hop in hops]
    blocks += [expectations.timeline(plan), *expectations.about_time(plan), *expectations.about_waves(plan)]
    blocks.append(expectations.easy_way_back(plan))
    if plan.own_checks:
        names = join_names(f"{check.name} ({check.program})" for check in plan.own_checks)
        blocks.append(f"These checks must pass before the change, after each wave and at the end: {names}.")
    install_plans = [one for hop in hops for one in hop.install_plans]
    if helm := next((one.helm for one in install_plans if one.helm), None):
        blocks.append(f"The plan was made with Helm {helm}.")
    for install_plan in install_plans:
        blocks += _deletions(install_plan)
    given_up = [
        f"{route.crd} {key}: {join_names(paths)}"
        for hop in plan.hops
        for route in hop.routes
        for key, paths in route.dropped.items()
    ]
    if given_up:
        blocks += ["These values are given up. The snapshot keeps them.", Items(given_up)]
    return Section(STEPS, blocks)


def _deletions(install_plan: InstallPlan) -> Iterator[Block]:
    if install_plan.reset_values:
        yield "The values of the installed Helm release are dropped: only those of the Upgrade file count."
    for text, refs in (
        ("The operator's step deletes:", install_plan.removes),
        ("These leave the release, and stay in the cluster:", install_plan.keeps),
        ("Helm runs these hooks:", install_plan.hooks),
    ):
        if refs:
            yield from (text, Items(list(map(str, refs))))


def rollback_test(plan: Plan) -> Section:
    steps = [Items(plan.rehearsal.rollback, True)] if plan.rehearsal else []
    return Section(ROLLBACK_TEST, [about_rollback_test(plan), *steps])


def about_rollback_test(plan: Plan) -> str:
    if not (done := plan.rehearsal):
        return "The rollback was not tested."
    place = "a disposable cluster" if done.place == "cluster" else "the sandbox"
    operator = "with the real operators" if done.ran_operator else "with no operator"
    if not done.objects:
        text = f"The rehearsal in {place} had no object, so it shows nothing about values or their way back."
    else:
        text = f"A mirror of {pluralize(done.objects, 'object')} was upgraded and rolled back in {place}, {operator}."
        if (left_out := len(plan.inventory) - done.objects) > 0:
            text += f" Their values came back. It left out {pluralize(left_out, 'other object')}."
        elif (plan.checks or {}).get("rehearsal", {}).get("unverified"):
            text += " Their values came back, but part of the upgrade was left out."
        else:
            text += " Every value came back."
    return text


def findings(found: Iterable[Json], title: str = FINDINGS, most: int = 5) -> Section:
    subjects: dict[tuple[str, str, str], Counter[str]] = {}
    for one in found:
        subjects.setdefault((one["severity"], one["rule"], one["message"]), Counter())[subject_of(one)] += 1
    rows = [[severity, rule, join_names(own, most), message] for (severity, rule, message), own in subjects.items()]
    return Section(title, [Table(["Severity", "Rule", "About", "Message"], rows) if rows else "None."])


def exceptions(plan: Plan, most: int) -> Section:
    rows = []
    for one in plan.exceptions:
        covers = join_names((f"{found['rule']}: {subject_of(found)}" for found in one["findings"]), most)
        rows.append([one["owner"], one["expires"], one["reason"], covers])
    changed = [f"Settings make {rule} {severity}." for rule, severity in plan.severities.items()]
    return Section(EXCEPTIONS, [Table(["Owner", "Expires", "Reason", "Covers"], rows) if rows else "None.", *changed])


def not_checked(plan: Plan) -> list[str]:
    """Returns what the plan does not cover, less what its findings already say."""
    said = {one["message"] for one in plan.findings if one["rule"] == REHEARSAL_UNVERIFIED.name}
    return [part for part in plan.unverified if not any(part in message for message in said)]


def git(plan: Plan) -> Section:
    return Section("Changes for git", [Items(plan.git, True)] if plan.git else [])


def subject_of(finding: Json) -> str:
    ref = as_dict(finding.get("object"))
    name = finding.get("crd")
    if ref:
        name = f"{ref['kind']} {'/'.join(filter(None, [ref.get('namespace'), ref.get('name')]))}"
    clusters = f"(in {join_names(finding['clusters'], 3)})" if finding.get("clusters") else None
    return " ".join(filter(None, [name, finding.get("path"), clusters]))


def owned(plan: Plan, share: OwnerScope, most: int) -> str:
    parts = [name for name, is_owned in (("the operator", share.operator), ("the schema", share.crds)) if is_owned]
    kinds = {route.crd: plan.crd(route.old).kind for route in plan.hops[0].routes if route.old}
    for crd, keys in share.objects.items():
        parts.append(f"{pluralize(len(keys), f'{kinds.get(crd, crd)} object')} ({join_names(keys, most)})")
    return join_names(parts, most + 2)


def _matrix(hop: Hop) -> Iterator[Block]:
    if all(cell.result == "unverified" for cell in hop.matrix):
        reasons = " ".join(dict.fromkeys(cell.detail for cell in hop.matrix))
        yield f"{hop.release}: nothing is known about its operator. {reasons}"
        return
    yield f"{hop.release}: {hop.compatibility}."
    cells: dict[tuple[str, str], Cell] = {(cell.operator, cell.objects): cell for cell in hop.matrix}
    rows = [
        [f"{side} operator", *(cells[side, objects].result for objects in ("old", "new"))] for side in ("old", "new")
    ]
    yield Grid(["", "old objects", "new objects"], rows)
    yield from dict.fromkeys(cell.detail for cell in hop.matrix if cell.result == "unverified")
    for cell in (cell for cell in hop.matrix if cell.result == "failed"):
        first = next((f" {name}: {why}" for name, why in cell.failures.items()), "")
        yield f"The {cell.operator} operator on {cell.objects} objects failed: {cell.detail.rstrip('.')}.{first}"
        if cell.log:
            yield Quote(cell.log)
