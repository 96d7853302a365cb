"""Steps for a field that stays, while its type or its allowed values change."""

import json
import re
from collections.abc import Iterator

from seatrial.convert.suggest.drafts import DraftStep, gap
from seatrial.convert.suggest.likeness import Field
from seatrial.model.paths import format_path
from seatrial.model.text import listing

_WIDER = {("integer", "number"), ("integer", "int-or-string"), ("string", "int-or-string")}
_IN_CEL = {
    "string": "string",
    "integer": "int",
    "number": "double",
    "boolean": "bool",
    "array": "list",
    "object": "map",
}


def holds_type(old: Field, new: Field) -> bool:
    return old.type == new.type or "any" in (old.type, new.type) or (old.type, new.type) in _WIDER


def wrapping(old: Field, new: Field) -> tuple[DraftStep, str | None] | None:
    """A wrap or an unwrap that gives the new type, with the wrapper's key."""
    path = format_path(new.path)
    for action, bare, wrapper in (("wrap", old, new), ("unwrap", new, old)):
        tense = "is now" if action == "wrap" else "was"
        if wrapper.type == "array" and wrapper.item.type == bare.type:
            return DraftStep({action: {"path": path}}, f"It {tense} a list of the same type ({bare.type})."), None
        required = wrapper.schema.get("required") or list(wrapper.children)
        if len(required) == 1 and (only := wrapper.children.get(required[0])) and only.type == bare.type:
            reason = f"It {tense} an object, whose one essential field has the same type ({bare.type})."
            return DraftStep({action: {"path": path, "key": only.name}}, reason), only.name
    return None


def type_gap(old: Field, new: Field) -> DraftStep:
    if old.type == "int-or-string" and new.type in _IN_CEL:
        when = f"type(value) != {_IN_CEL[new.type]}"
    else:
        when = f"type(value) == {_IN_CEL[old.type]}" if old.type in _IN_CEL else ""
    hint = "Compute the new value with set, as in string(value). A unit may be needed, which no schema tells."
    return gap(new.path, f"its type changes from {old.type} to {new.type}", hint, when)


def enum_steps(old: Field, new: Field) -> Iterator[DraftStep]:
    before, after = old.schema.get("enum"), new.schema.get("enum")
    if not (isinstance(before, list) and isinstance(after, list)):
        return
    added = [value for value in after if value not in before]
    respelt, unmatched = {}, []
    for value in (value for value in before if value not in after):
        twins = [other for other in after if isinstance(value, str) and _letters(other) == _letters(value)]
        if len(twins) == 1:
            respelt[value] = twins[0]
        else:
            unmatched.append(value)
    if respelt:
        step = {"map": {"path": format_path(new.path), "values": respelt}}
        yield DraftStep(step, "The same values, spelt another way.")
    if unmatched:
        free = listing(str(value) for value in added if value not in respelt.values())
        hint = f"Translate them with map. New values: {free}." if free else "No value was added that could stand in."
        problem = f"no longer allowed: {listing(map(str, unmatched))}"
        yield gap(new.path, problem, hint, f"value in {json.dumps(unmatched)}")


def _letters(value: object) -> str:
    return re.sub(r"[\s_-]", "", str(value)).lower()
