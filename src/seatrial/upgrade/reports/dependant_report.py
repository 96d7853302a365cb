"""What owners are told about their dependants and their manifests: before they sign, and after a rollback."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
            yield f"Their clients must stop using {_types(notice.unserved)}."
        for edit, manifests in _by_edit(notice.manifests):
            yield f"They must change {manifests}: {edit}."


def about_dependants(plan: Plan) -> Iterator[str]:
    if unserved := sorted({one for notice in plan.notices or [] for one in notice.unserved}):
        yield f"No longer served: {_types(unserved)}."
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
        lines.append(f"No longer served: {_types(gone)}. Change back every manifest that uses that.")
    for notice in plan.notices or []:
        for edit, manifests in _by_edit([one for one in notice.manifests if one.is_undone_by_rollback], is_back=True):
            lines.append(f"If {notice.owner} has changed {manifests}, they must change that back: {edit}.")
    if plan.conversion and lines:
        # The plan has the path from itself to the Upgrade file, which has that to the rules.
        rules = PurePath(plan.upgrade_file).parent / plan.conversion.file
        command = shlex.join(["seatrial", "convert", "--reverse", str(rules), "PATH", "--write"])
        lines.append(f"In the plan's folder, `{command}` does that.")
    if not lines and any(notice.manifests for notice in plan.notices or []):
        lines.append("The old release also takes the changed manifests, so nobody needs to change them back.")
    # The journal names a release before its write, which the server may then have refused.
    left = {one.get("dependant") for event in record.journal.find("warned") for one in event["findings"]}
    if releases := sorted({one["release"] for one in record.journal.find(REPAIR, phase=ROLLBACK)} - left):
        lines.append(f"Helm's records of these releases are back at the old version: {join_names(releases)}.")
    return lines


def _types(types: Sequence[str]) -> str:
    """Gives each apiVersion once, with its kinds."""
    kinds = defaultdict(list)
    for kind, api_version in map(str.split, types):
        kinds[api_version].append(kind)
    return join_names(f"{api_version} ({join_names(own)})" for api_version, own in kinds.items())


def _by_edit(changes: Sequence[ManifestChange], is_back: bool = False) -> Iterator[tuple[str, str]]:
    """Yields each edit once, with the manifests that need it."""
    grouped = defaultdict(list)
    for change in changes:
        before, after = (change.new, change.old) if is_back else (change.old, change.new)
        parts = [f"apiVersion from {before} to {after}"] if before != after else []
        if change.fields:
            parts.append(f"the fields {join_names(change.fields)}")
        grouped[", and ".join(parts)].append(change)
    for edit, own in grouped.items():
        objects = [f"{change.kind} {key}" for change in own for key in change.objects]
        appliers = join_names(dict.fromkeys(change.applied_by for change in own), _MOST_NAMES)
        yield edit, f"{pluralize(len(objects), 'manifest')} ({join_names(objects, _MOST_NAMES)}), applied by {appliers}"
