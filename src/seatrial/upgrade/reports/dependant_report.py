"""What owners are told about their dependants and their manifests: before they sign, and after a rollback."""

import shlex
from collections.abc import Iterator
from pathlib import PurePath

from seatrial.model.document import key_of
from seatrial.model.text import join_names, pluralize
from seatrial.upgrade.compiled_plan import CompiledPlan
from seatrial.upgrade.dependants.moves import backward_moves
from seatrial.upgrade.execution.dependant_steps import REFERENCES, REPAIR
from seatrial.upgrade.execution.run import ROLLBACK
from seatrial.upgrade.formats.dependants import DependantPolicy, ManifestChange
from seatrial.upgrade.formats.object_log import OBJECTS_FILE, read_lines
from seatrial.upgrade.formats.plan import Plan
from seatrial.upgrade.formats.record import Record

_MOST_NAMES = 3


def tasks_of(plan: Plan, owner: str) -> Iterator[str]:
    found = [one for one in plan.dependants.found if one.owner == owner] if plan.dependants else []
    if found and plan.dependant_policy is DependantPolicy.WAIT:
        yield f"The run waits until they have moved {join_names(dict.fromkeys(map(str, found)), _MOST_NAMES)}."
    for notice in (one for one in plan.notices or [] if one.owner == owner):
        if notice.unserved:
            yield f"Their clients must stop using {join_names(notice.unserved, _MOST_NAMES)}."
        for change in notice.manifests:
            yield f"They must change {_manifests(change)}: {_edit(change, change.old, change.new)}."


def about_dependants(plan: Plan) -> Iterator[str]:
    if unserved := sorted({one for notice in plan.notices or [] for one in notice.unserved}):
        yield f"No longer served: {join_names(unserved, _MOST_NAMES)}."
    if not (plan.dependants and plan.dependant_policy is DependantPolicy.REPAIR):
        return
    if releases := sorted({one.release for one in plan.dependants.found if one.release}):
        yield f"Helm's records of these releases are converted: {join_names(releases)}."
    if objects := dict.fromkeys(str(one.object) for one in plan.dependants.found if one.object):
        yield f"Owner references are updated in {join_names(objects, _MOST_NAMES)}."


def repaired(record: Record) -> list[str]:
    """Names each dependant that the run or its rollback set out to write."""
    releases = sorted({one["release"] for one in record.journal.find(REPAIR)})
    notes = (line for line in read_lines(record.folder, OBJECTS_FILE) if line["shelf"].startswith(REFERENCES))
    objects = sorted({f"{one['data']['object']['kind']} {key_of(one['data']['object'])}" for one in notes})
    return [f"Helm release {one}" for one in releases] + objects


def after_rollback(record: Record) -> list[str]:
    """Says which manifests to change back, if their owners have changed them."""
    plan, lines = record.plan, []
    if not record.journal.find("step"):
        return []
    compiled = CompiledPlan(plan)
    if gone := sorted({str(one) for hop in plan.hops for one in backward_moves(compiled, hop.routes).by_type}):
        lines.append(f"No longer served: {join_names(gone)}. Change back every manifest that uses that.")
    for notice in plan.notices or []:
        for change in (one for one in notice.manifests if one.is_undone_by_rollback):
            edit = _edit(change, change.new, change.old)
            lines.append(f"If {notice.owner} has changed {_manifests(change)}, they must change that back: {edit}.")
    if plan.conversion and lines:
        # The plan has the path from itself to the Upgrade file, which has that to the rules.
        rules = PurePath(plan.upgrade_file).parent / plan.conversion.file
        command = shlex.join(["seatrial", "convert", "--reverse", str(rules), "PATH", "--write"])
        lines.append(f"In the plan's folder, `{command}` does that.")
    if releases := sorted({one["release"] for one in record.journal.find(REPAIR, phase=ROLLBACK)}):
        lines.append(f"Helm's records of these releases are back at the old version: {join_names(releases)}.")
    return lines


def _manifests(change: ManifestChange) -> str:
    manifests = pluralize(len(change.objects), f"{change.kind} manifest")
    return f"{manifests} ({join_names(change.objects, _MOST_NAMES)}), applied by {change.applied_by}"


def _edit(change: ManifestChange, before: str, after: str) -> str:
    parts = [f"apiVersion from {before} to {after}"] if before != after else []
    if change.fields:
        parts.append(f"the fields {join_names(change.fields)}")
    return ", and ".join(parts)
