"""Says to which version each stranded type moves, and converts Helm's records and owner references. It is pure."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from seatrial.conversion import yaml_text
from seatrial.conversion.changes import Draft, path_before
from seatrial.conversion.errors import ConversionError, MissingFieldError
from seatrial.conversion.rules import ConversionRule, ObjectType, Rules
from seatrial.kube import helm_releases as records
from seatrial.model.crd import Crd
from seatrial.model.document import Json, ObjectRef, copy, key_of, metadata_of, split_api_version
from seatrial.model.paths import ABSENT, FieldPath, at, format_path, parse_path
from seatrial.model.text import join_names
from seatrial.rewrite.content import VersionSchema, content_of
from seatrial.storage.dependants.stranded import may_hold, stored_parts
from seatrial.upgrade.compiled_plan import CompiledPlan
from seatrial.upgrade.formats.plan import CrdPlan, Plan


class UnconvertibleError(Exception):
    """The text names the object and the field, and never a value."""


@dataclass(frozen=True)
class Move:
    """How the manifests of one type get to a version that is served."""

    goal: VersionSchema
    # Each rule comes with whether it is taken forward.
    rules: Sequence[tuple[ConversionRule, bool]] = ()
    # It is None for a version that the CRD no longer has.
    source: VersionSchema | None = None
    # By NAMESPACE/NAME, these are the values that an exception gives up.
    dropped: Mapping[str, Sequence[FieldPath]] = field(default_factory=dict)
    # A rollback has already decided what becomes of a value that the old version lacks, so its manifest just loses it.
    drops_unknown: bool = False

    def convert(self, data: Json, namespace: str) -> Json:
        """`namespace` is the release's. Raises UnconvertibleError."""
        draft = Draft(data)
        for path in reversed(self.dropped.get(live_key(data, self.goal.crd, namespace), ())):
            if at(draft.data, path) is not ABSENT:
                draft.remove(path)
        try:
            for rule, is_forward in self.rules:
                if is_forward:
                    # A manifest lacks the defaults that an expression finds in the live object.
                    rule.apply(draft, MissingFieldError)
                else:
                    rule.undo(draft)
        except ConversionError as error:
            raise UnconvertibleError(f"{ObjectRef.of(data)} fails {error.summary}") from None
        lost = self._lost_paths(data, draft)
        if lost and not self.drops_unknown:
            paths = join_names(format_path(path_before(draft.changes, path)) for path in lost)
            raise UnconvertibleError(f"{ObjectRef.of(data)} has {paths}, which {self.goal.version} cannot hold")
        for path in reversed(lost):
            draft.remove(path)
        return dict(draft.data | self.goal.identity)

    def _lost_paths(self, original: Json, draft: Draft) -> list[FieldPath]:
        """Leaves out what the server has always dropped from this manifest: a null, or a misspelt field."""
        ignored = self.source.pruned_paths(content_of(original)) if self.source else []
        pruned = self.goal.pruned_paths(content_of(draft.data))
        return [
            path
            for path in pruned
            if at(draft.data, path) is not None and path_before(draft.changes, path) not in ignored
        ]


@dataclass(frozen=True)
class Moves:
    by_type: Mapping[ObjectType, Move] = field(default_factory=dict)
    # What a repair has moved away from one of these types gets back exactly what it had. Each comes with its CRD.
    restored: Mapping[ObjectType, Crd] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.by_type or self.restored)

    def __contains__(self, object_type: ObjectType) -> bool:
        return object_type in self.by_type

    @property
    def crds(self) -> dict[str, Crd]:
        crds = [*(move.goal.crd for move in self.by_type.values()), *self.restored.values()]
        return {crd.name: crd for crd in crds}

    def possible_under(self, live: Collection[Crd]) -> "Moves":
        """The garbage collector can take an owner at a version that is not served for one that was deleted."""
        served = {one for crd in live for one in served_types(crd)}
        return Moves(
            {one: move for one, move in self.by_type.items() if ObjectType.of(move.goal.identity) in served},
            {one: crd for one, crd in self.restored.items() if one in served},
        )

    def record(self, record: Json) -> Json:
        """Returns Helm's record with its objects moved. Raises UnconvertibleError and DamagedRecordError."""
        moved: Json = copy(record)
        crds = self.crds.values()
        for part in stored_parts(moved):
            documents = records.parts_of(part["manifest"])
            part["manifest"] = "".join(self._document(one, record) if may_hold(one, crds) else one for one in documents)
        return moved

    def objects(self, objects: Sequence[Json], namespace: str) -> list[Json]:
        """Raises UnconvertibleError."""
        return [
            move.convert(data, namespace) if (move := self.by_type.get(ObjectType.of(data))) else data
            for data in objects
        ]

    def reference(self, reference: Json, before_repair: str | None) -> Json:
        """`before_repair` is the apiVersion that it had then."""
        if before_repair and ObjectType(before_repair, reference["kind"]) in self.restored:
            return reference | {"apiVersion": before_repair}
        move = self.by_type.get(ObjectType.of(reference))
        return reference | move.goal.identity if move else reference

    def _document(self, document: str, record: Json) -> str:
        while (earlier := records.before_repair(document)) and self._is_restored(earlier, document, record):
            document = earlier
        objects = records.objects_in(document, record)
        moved = self.objects(objects, str(record.get("namespace")))
        if moved == objects:
            return document
        whole = moved[0] if len(moved) == 1 else {"apiVersion": "v1", "kind": "List", "items": moved}
        return records.as_repaired(document, yaml_text.document(whole))

    def _is_restored(self, earlier: str, document: str, record: Json) -> bool:
        before, after = (set(map(ObjectType.of, records.objects_in(text, record))) for text in (earlier, document))
        return bool((before - after) & self.restored.keys())


def forward_moves(compiled: CompiledPlan, routes: Sequence[CrdPlan]) -> Moves:
    moves: dict[ObjectType, Move] = {}
    for route, old, new in _replaced(compiled.plan, routes):
        chain = [(compiled.rules.all[position], True) for position in route.rules]
        dropped = {key: list(map(parse_path, paths)) for key, paths in route.dropped.items()}
        moves |= {one: replace(move, dropped=dropped) for one, move in _moves(old, new, chain, compiled.rules)}
    return Moves(moves)


def backward_moves(compiled: CompiledPlan, routes: Sequence[CrdPlan]) -> Moves:
    moves: dict[ObjectType, Move] = {}
    restored: dict[ObjectType, Crd] = {}
    for route, old, new in _replaced(compiled.plan, routes):
        chain = [(compiled.rules.all[position], False) for position in reversed(route.rules)]
        moves |= {one: replace(move, drops_unknown=True) for one, move in _moves(new, old, chain, compiled.rules)}
        restored |= dict.fromkeys(served_types(old) - served_types(new), old)
    return Moves(moves, restored)


def move_within(crd: Crd, source: ObjectType, version: str, rules: Rules) -> Move:
    """Returns the move to another version of the same CRD."""
    goal, old = VersionSchema(crd, version), split_api_version(source.api_version)[1]
    route = rules.route(source, ObjectType.of(goal.identity)) or []
    return Move(goal, route, VersionSchema(crd, old) if old in crd.versions else None)


def served_types(crd: Crd) -> set[ObjectType]:
    return {ObjectType(f"{crd.group}/{version}", crd.kind) for version in crd.served_versions}


def live_key(data: Json, crd: Crd, namespace: str) -> str:
    """Returns the key of the object that a manifest in a release of this namespace stands for."""
    metadata = metadata_of(data)
    own = (metadata.get("namespace") or namespace) if crd.namespaced else None
    return key_of({"namespace": own, "name": metadata.get("name")})


def _replaced(plan: Plan, routes: Sequence[CrdPlan]) -> list[tuple[CrdPlan, Crd, Crd]]:
    """A CRD that the new release lacks stays in the cluster, so it strands nothing."""
    return [(one, plan.crd(one.old), plan.crd(one.new)) for one in routes if one.old and one.changes_crd]


def _moves(
    before: Crd, after: Crd, chain: Sequence[tuple[ConversionRule, bool]], rules: Rules
) -> Iterator[tuple[ObjectType, Move]]:
    """`chain` leads from the reading version of one CRD to that of the other.

    The goal is a version that both serve, if there is one, since dependants can then move before the CRD changes.
    """
    version = next((one for one in after.served_versions if one in before.served_versions), after.reading_version)
    leaving = [one for one in before.served_versions if one not in after.served_versions]
    for old in leaving:
        source, goal = VersionSchema(before, old), VersionSchema(after, version)
        route = rules.route(ObjectType.of(source.identity), ObjectType.of(goal.identity))
        # Where no rule names a version, it has the shape of the reading version.
        takes_chain = chain and version == after.reading_version and (old == before.reading_version or route is None)
        yield ObjectType.of(source.identity), Move(goal, chain if takes_chain else route or [], source)
