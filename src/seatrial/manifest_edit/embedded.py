"""Converts one document, with what is written inside it: objects in values, references, and patches.

What names an old version, and cannot be edited for certain, is reported with its line.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from seatrial.conversion.changes import Draft, FieldChange, Moved, Put
from seatrial.conversion.errors import ConversionError
from seatrial.conversion.reversal import AnyRules
from seatrial.conversion.rules import ConversionRule, Converted, ObjectType
from seatrial.conversion.steps import Set
from seatrial.model.crd import KIND
from seatrial.model.document import Document, Json, as_dict, is_manifest, split_api_version
from seatrial.model.errors import InputError
from seatrial.model.findings import Finding, Severity
from seatrial.model.paths import ANY, FieldPath, at, format_path, overlaps
from seatrial.model.rules.conversion import CONVERSION_SKIPPED
from seatrial.sources.manifests import DEPLOYERS, PATCH_LISTS, is_encrypted

# These deploy an embedded object as it is written. Other kinds may patch it by the names of its fields.
_HOLDS_VALUES = DEPLOYERS | {"HelmChart", "HelmChartConfig", "ConfigMap", "Kustomization", "Component"}
_IS_REFERENCE_KEY = re.compile(r"healthChecks|healthCheckExprs|ownerReferences|objref|.*Ref(erence)?s?").fullmatch
_SELECTOR_KEYS = ("target", "select", "source", "reject")
_IDENTITY = (("apiVersion",), ("kind",), ("metadata", "name"), ("metadata", "namespace"))
_BY_HAND = "Edit it by hand, then judge what it renders with `seatrial check`."


@dataclass
class Tally:
    """It says what a conversion did in a document or a file."""

    # Each object is here as it was, with what became of it.
    objects: list[tuple[Json, Converted]] = field(default_factory=list)
    # Patches count as references.
    references: int = 0
    # These are about what was left as it is. The rest is converted all the same.
    skipped: list[Finding] = field(default_factory=list)
    # With one of these, nothing is converted.
    failures: list[Finding] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.objects += other.objects
        self.references += other.references
        self.skipped += other.skipped
        self.failures += other.failures


class PatchTarget(NamedTuple):
    """A patch is for these kinds. An empty `version` means any."""

    kinds: frozenset[str]
    version: str = ""


# It converts YAML that is written as a string, and returns the new text. It raises InputError.
TextConverter = Callable[[str, PatchTarget | None], tuple[str, Tally]]


class DocumentConverter:
    def __init__(self, document: Document, rules: AnyRules, convert_text: TextConverter) -> None:
        self._document, self._rules, self._convert_text = document, rules, convert_text
        self._draft = Draft({"document": document.data})
        self.tally = Tally()
        # The document is itself an object that the rules changed.
        self.is_converted = False

    def run(self, target: PatchTarget | None) -> Converted:
        """With a `target`, the document is a patch."""
        data, root = self._document.data, ("document",)
        fields = as_dict(data)
        is_own = str(fields.get("apiVersion")).startswith("seatrial.dev/")
        if is_own or fields.get("kind") == KIND:
            return Converted(data)
        if fields and is_encrypted(self._document):
            if named := self._type_named_in(self._document.origin.text):
                self._skip(root, f"This names {named}, and only sops can edit it without breaking its checksum.")
        elif target or "$patch" in fields:
            self._patch(root, target or PatchTarget(frozenset()))
        elif is_manifest(data):
            self.is_converted = self._object(root)
            self._members(root, data["kind"] in _HOLDS_VALUES)
        else:
            # JSON that is no manifest is more often a report or a record than a chart's values.
            self._members(root, not str(self._document.origin.start.file).endswith(".json"))
        changes = [_rooted(change, lambda path: path[1:]) for change in self._draft.changes]
        return Converted(self._draft.data["document"], changes)

    def _members(self, path: FieldPath, is_in_values: bool) -> None:
        value = at(self._draft.data, path)
        for key, member in list(value.items() if isinstance(value, dict) else enumerate(_as_list(value))):
            # The rest of an object's metadata, and its status, are records of the past.
            if key in ("metadata", "status") and is_manifest(value):
                if "ownerReferences" in as_dict(member):
                    self._members((*path, key, "ownerReferences"), False)
            elif path[-1] in PATCH_LISTS and isinstance(key, int):
                self._patch_entry((*path, key), member)
            elif isinstance(member, str):
                self._text((*path, key), member, is_in_values)
            elif isinstance(member, dict):
                self._mapping((*path, key), member, is_in_values)
            elif isinstance(member, list):
                self._members((*path, key), is_in_values)

    def _mapping(self, path: FieldPath, value: Json, is_in_values: bool) -> None:
        key = next(step for step in reversed(path) if isinstance(step, str))
        if is_manifest(value) and (chain := self._rules.chain(found := ObjectType.of(value))):
            is_flat = not any(isinstance(member, dict | list) for member in value.values())
            if is_flat and (_IS_REFERENCE_KEY(key) or not _fields_of(chain)):
                self._retype(path, chain[-1].target)
            elif is_in_values and ("metadata" in value or "spec" in value):
                self._object(path)
            elif found != chain[-1].target:
                self._skip(path, f"This names {found}, and only what reads it knows which fields go with it.")
        elif key in _SELECTOR_KEYS and ("group" in value or "version" in value):
            self._selector(path, value)
        elif "kind" not in value and (version := value.get("apiVersion")) in self._old_versions():
            self._skip(path, f"This names {version} without a kind, so no rule is for it.")
        elif "group" in value and (written := f"{value['group']}/{value.get('version')}") in self._old_versions():
            self._skip(path, f"This names {written}, and only what reads it knows which fields go with it.")
        self._members(path, is_in_values)

    def _object(self, path: FieldPath) -> bool:
        data = at(self._draft.data, path)
        try:
            converted = self._rules.convert(data)
        except ConversionError as error:
            origin = self._document.origin
            self.tally.failures.append(error.finding(Document(data, replace(origin, within=origin.within + path[1:]))))
            return False
        if converted.changes:
            at(self._draft.data, path[:-1])[path[-1]] = converted.data
            self._draft.changes += [_rooted(change, lambda inner: path + inner) for change in converted.changes]
            self.tally.objects.append((data, converted))
        return bool(converted.changes)

    def _retype(self, path: FieldPath, to: ObjectType) -> None:
        self._rename(path, {"apiVersion": to.api_version, "kind": to.kind})

    def _rename(self, path: FieldPath, fields: dict[str, str]) -> None:
        """Changes only the fields that are written."""
        before = len(self._draft.changes)
        for key in [key for key in fields if key in at(self._draft.data, path)]:
            self._draft.put((*path, key), fields[key])
        self.tally.references += len(self._draft.changes) > before

    def _selector(self, path: FieldPath, value: Json) -> None:
        """kustomize selects by a group, a version and a kind, each of which may be left out."""
        sources = [rule.source for rule in self._rules.all if _selects(value, rule.source)]
        goals = {_as_selector(self._rules.chain(source)[-1].target) for source in sources}
        written = {tuple((key, name) for key, name in goal if key in value) for goal in goals}
        if all(value[key] == name for goal in written for key, name in goal):
            return
        if len(written) == 1 and "kind" in value:
            self._rename(path, dict(written.pop()))
        elif "kind" in value or "group" in value:
            self._skip(path, "This selects objects that the rules move, and may select others that stay.")

    def _text(self, path: FieldPath, text: str, may_edit: bool, target: PatchTarget | None = None) -> None:
        named = self._type_named_in(text)
        if not (named or target):
            return
        if not may_edit:
            self._skip(path, f"This text names {named}, and only what reads it knows which fields go with it.")
            return
        try:
            converted, inner = self._convert_text(text, target)
        except InputError:
            if named:
                self._skip(path, f"This text holds {named}, but is a template, or not valid YAML.", is_certain=True)
            return
        # Lines inside a string are not those of the file.
        location = self._document.origin.locate(path[1:])
        for findings in (inner.skipped, inner.failures):
            findings[:] = [replace(one, location=location, variant=format_path(path)) for one in findings]
        self.tally.add(inner)
        self._draft.put(path, converted)
        if not (inner.skipped or inner.failures) and (named := self._type_named_in(converted)):
            self._skip(path, f"This text names {named} in a form that the rules cannot edit.")

    def _patch_entry(self, path: FieldPath, entry: Any) -> None:
        selector = as_dict(as_dict(entry).get("target"))
        kinds = frozenset(re.findall(r"[A-Z]\w*", str(selector.get("kind", ""))))
        target = PatchTarget(kinds, str(selector.get("version", "")))
        if selector:
            self._selector((*path, "target"), selector)
        if "patch" in as_dict(entry):
            path, entry = (*path, "patch"), entry["patch"]
        if isinstance(entry, str):
            self._text(path, entry, True, target)
        elif isinstance(entry, list) or is_manifest(entry):
            self._patch(path, target)

    def _patch(self, path: FieldPath, target: PatchTarget) -> None:
        """A rule is written for whole objects. So a patch is converted only if no step concerns its fields."""
        patch = at(self._draft.data, path)
        own = self._rules.chain(ObjectType.of(patch)) if is_manifest(patch) else []
        if own or (is_manifest(patch) and ObjectType.of(patch) in self._rules.types):
            chain = own
        else:
            selected = (rule for rule in self._rules.all if rule.source.kind in target.kinds)
            chain = [rule for rule in selected if target.version in ("", split_api_version(rule.source.api_version)[1])]
        stepped = _fields_of(chain)
        if touched := next((one for one in _patched_fields(patch) if any(overlaps(one, two) for two in stepped)), None):
            message = (
                f"This patch for {chain[0].source.kind} sets {format_path(touched)}, which a rule's step concerns."
            )
            self._skip(path, message, is_certain=bool(own) and own[0].source != own[-1].target)
        elif own:
            self._retype(path, own[-1].target)
        # A patch of a HelmRelease can add whole objects to its values.
        self._members(path, not is_manifest(patch) or patch["kind"] in _HOLDS_VALUES)

    def _old_versions(self) -> list[str]:
        return [rule.source.api_version for rule in self._rules.all if rule.source != rule.target]

    def _type_named_in(self, text: str) -> ObjectType | None:
        sources = (rule.source for rule in self._rules.all if rule.source != rule.target and rule.source.kind in text)
        return next((source for source in sources if is_named(source, text)), None)

    def _skip(self, path: FieldPath, message: str, is_certain: bool = False) -> None:
        finding = CONVERSION_SKIPPED.finding(
            message,
            fix=_BY_HAND,
            severity=Severity.ERROR if is_certain else Severity.WARNING,
            unverified=not is_certain,
            location=self._document.origin.locate(path[1:]),
            variant=format_path(path),
        )
        self.tally.skipped.append(finding)


def is_named(wanted: ObjectType, text: str) -> bool:
    return all(re.search(rf"(?<![\w.-]){re.escape(word)}(?![\w-])", text) for word in wanted)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _as_selector(found: ObjectType) -> tuple[tuple[str, str], ...]:
    group, version = split_api_version(found.api_version)
    return ("group", group), ("version", version), ("kind", found.kind)


def _selects(selector: Json, found: ObjectType) -> bool:
    """A selector's value may be a regular expression. In practice, that is a few names joined by |."""
    return all(name in str(selector.get(key, name)).strip("()").split("|") for key, name in _as_selector(found))


def _fields_of(chain: list[ConversionRule]) -> list[FieldPath]:
    """Returns the fields that the steps change or read."""
    fields = []
    for step in (step for rule in chain for step in rule.steps):
        fields += [step.action.path, *(step.condition.reads if step.condition else ())]
        if isinstance(step.action, Set):
            fields += step.action.value.reads
    return fields


def _patched_fields(patch: Any) -> Iterator[FieldPath]:
    """It is a strategic merge patch, or the operations of a JSON patch."""
    if not isinstance(patch, list):
        yield from (path for path in _leaves(patch, ()) if path not in _IDENTITY)
    for operation in map(as_dict, _as_list(patch)):
        for pointer in (str(operation[key]) for key in ("path", "from") if key in operation):
            names = [part.replace("~1", "/").replace("~0", "~") for part in pointer.split("/")[1:]]
            start = tuple(ANY if name == "-" or name.isdecimal() else name for name in names)
            yield from _leaves(operation.get("value"), start)


def _leaves(value: Any, path: FieldPath) -> Iterator[FieldPath]:
    if not (value and isinstance(value, dict | list)):
        yield path
        return
    for key, member in value.items() if isinstance(value, dict) else ((ANY, item) for item in value):
        yield from _leaves(member, (*path, key))


def _rooted(change: FieldChange, moved: Callable[[FieldPath], FieldPath]) -> FieldChange:
    """Returns the change with each of its paths moved."""
    if isinstance(change, Moved):
        return Moved(moved(change.source), moved(change.path))
    if isinstance(change, Put) and change.derived_from:
        return replace(change, path=moved(change.path), derived_from=moved(change.derived_from))
    return replace(change, path=moved(change.path))
