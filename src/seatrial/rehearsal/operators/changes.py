"""The workloads that operators restart, and the objects that they delete.

Whatever also differs between two runs of the old operators is noise, and no finding.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from seatrial.installers.deletes import NEVER_DELETED, Identity, identity, may_hold_data
from seatrial.model.findings import Finding, Severity
from seatrial.model.rules.operators import DELETES_OBJECT, RESTARTS_WORKLOAD
from seatrial.model.text import join_names
from seatrial.rehearsal.operators.objects import UserObject
from seatrial.rehearsal.operators.observation import ObjectId, ObjectState, Observation, Owners
from seatrial.rehearsal.operators.pod_templates import TemplateChange, template_changes

_FIELDS_NAMED = 4
_BACK_UP = "Back up what it holds before you upgrade, and look in the upgrade notes for a way to keep it."


@dataclass
class Noise:
    # By the family of a workload, these are the places of its pod template that change by themselves.
    places: dict[object, set[str]] = field(default_factory=lambda: defaultdict(set))
    # The objects of these families are replaced or deleted whenever the operator starts.
    families: set[object] = field(default_factory=set)

    @classmethod
    def between(cls, first: Observation, second: Observation) -> "Noise":
        noise = cls()
        for key, before, after in _successors(first.objects, second):
            if key not in second.probed and not (after and after.uid == before.uid):
                noise.families.add(before.family)
            if after and before.template:
                noise.places[before.family].update(
                    one.place for one in template_changes(before.template, after.template)
                )
        return noise


@dataclass(frozen=True)
class ChangeReview:
    checked: Mapping[ObjectId, UserObject]
    # The releases write these themselves. What becomes of them is the installer's doing, and not the operators'.
    shipped: Collection[Identity]
    # These are those of them that only one version has, and that the installer therefore deletes.
    pruned: Collection[Identity]
    noise: Noise

    def after_upgrade(self, old: Observation, new: Observation) -> list[Finding]:
        return list(self._findings(old, new, "The new operator"))

    def after_rollback(self, old: Observation, new: Observation, back: Observation) -> list[Finding]:
        """What only the new operators made may go again. Nothing is an error, since the upgrade does not cause it."""
        existed = {state.ref for state in old.objects.values()}
        return [
            replace(one, severity=Severity.WARNING, variant="rollback")
            for one in self._findings(new, back, "After a rollback, the old operator")
            if one.object in existed
        ]

    def _findings(self, earlier: Observation, later: Observation, actor: str) -> Iterator[Finding]:
        owners = Owners(earlier.objects, self.checked)
        # What a probe deleted is judged as it was before that. The operator may never have updated it.
        in_place = replace(later, objects=later.objects | later.probed)
        successors = {key: after for key, _, after in _successors(earlier.objects, in_place)}
        gone = {key for key, after in successors.items() if not (after and after.uid == earlier.objects[key].uid)}
        restarted = set()
        for key, after in sorted(successors.items(), key=lambda item: (item[0].resource == "pods", item[0])):
            before, chain = earlier.objects[key], list(owners.chain(key))
            if any(identity(earlier.objects[one].ref) in self.pruned for one in (key, *chain)):
                continue
            # It goes with its pod at every restart, as an operator's report on itself does.
            is_of_pod = before.is_owned_by_pod or (after and after.is_owned_by_pod)
            if is_of_pod and not (before.template or before.ref.kind in NEVER_DELETED or key in later.activity.deleted):
                continue
            is_replaced = key in gone and before.family not in self.noise.families
            finding = None
            if before.ref.kind == "Pod" and before.is_of_node:
                if key in later.activity.deleted and chain and chain[0] not in restarted:
                    key, chain = chain[0], chain[1:]
                    finding = RESTARTS_WORKLOAD.finding(f"{actor} deletes its pods.", object=earlier.objects[key].ref)
            elif after and (before.template or before.ref.kind == "Pod"):
                if identity(before.ref) not in self.shipped:
                    finding = self._restart(before, after, is_replaced, actor)
            elif is_replaced and may_hold_data(before.ref):
                message = f"{actor} deletes it, with the data that it holds."
                finding = DELETES_OBJECT.finding(message, fix=_BACK_UP, severity=Severity.ERROR, object=before.ref)
            elif is_replaced and not after and not gone.intersection(chain) and not later.probed.keys() & set(chain):
                finding = DELETES_OBJECT.finding(f"{actor} deletes it.", object=before.ref)
            if finding:
                restarted.add(key)
                yield self._with_owner(finding, key, chain, earlier)

    def _restart(self, before: ObjectState, after: ObjectState, is_replaced: bool, actor: str) -> Finding | None:
        noisy = self.noise.places.get(before.family, ())
        changes = [one for one in template_changes(before.template, after.template) if one.place not in noisy]
        # The shortest names are those of whole volumes, containers and images, which say most.
        fields = join_names(map(str, sorted(changes, key=lambda one: len(one.field))), _FIELDS_NAMED)
        if before.replicas == 0:
            return None
        if is_replaced:
            message = f"{actor} deletes it and creates it again" + (f": {fields}." if changes else ".")
        elif changes and after.waits_for_deletion:
            message = f"{actor} changes its pod template, which each pod gets when it is next deleted: {fields}."
        elif changes:
            message = f"{actor} changes its pod template, so every pod is replaced: {fields}."
        elif (after.replicas or 0) < (before.replicas or 0):
            message = f"{actor} scales it down."
            changes = [TemplateChange(("spec", "replicas"), "replicas", "changes")]
        else:
            return None
        path, extra = changes[0].path if changes else (), {"fields": list(map(str, changes))}
        return RESTARTS_WORKLOAD.finding(message, object=before.ref, path=path, extra=extra)

    def _with_owner(self, finding: Finding, key: ObjectId, chain: list[ObjectId], seen: Observation) -> Finding:
        """The finding points at the manifest of the object, or else of its owner."""
        if source := next((self.checked[one] for one in (key, *chain) if one in self.checked), None):
            finding = replace(finding, location=source.document.origin.start, group=source.group)
        owner = next((one for one in chain if one in self.checked), chain[-1] if chain else None)
        if owner is None:
            return finding
        ref = self.checked[owner].ref if owner in self.checked else seen.objects[owner].ref
        return replace(finding, extra=finding.extra | {"owner": ref.to_json()})


def _successors(
    earlier: Mapping[ObjectId, ObjectState], later: Observation
) -> Iterator[tuple[ObjectId, ObjectState, ObjectState | None]]:
    """Yields each earlier object with the one that has its name now, or that took its place under a random name."""
    alive = {key: state for key, state in later.objects.items() if not state.is_terminating}
    added = {state.family: state for key, state in alive.items() if key not in earlier}
    for key, before in earlier.items():
        if not (before.is_terminating or key.resource in later.unreadable):
            yield key, before, alive.get(key) or added.get(before.family)
