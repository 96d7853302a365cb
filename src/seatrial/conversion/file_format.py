"""The `Conversion` file, as users write it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StringConstraints, model_validator

from seatrial.model.paths import ANY, parse_path
from seatrial.model.user_files import Strict

ACTIONS = ("move", "set", "drop", "map", "wrap", "unwrap", "refuse")


def _field_path(text: str) -> str:
    path = parse_path(text)
    if not path or not isinstance(path[0], str):
        raise ValueError("a path starts with a field's name, as in spec.size")
    if path[0] == "self":
        raise ValueError("only expressions start with self; write the path as in spec.size")
    if path[0] in ("apiVersion", "kind"):
        raise ValueError("a step cannot change apiVersion or kind; the rule's to and toKind do")
    if path[0] == "metadata" and not (len(path) == 3 and path[1] in ("labels", "annotations") and path[2] is not ANY):
        raise ValueError('of metadata, a step can change only one label or annotation, as in metadata.labels["a/b"]')
    return text


def _api_version(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*/[a-z][a-z0-9-]*", text):
        raise ValueError("write the group and the version, as in example.com/v1")
    return text


def _kind(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", text):
        raise ValueError("write one kind, as in Widget, or a list of them")
    return text


def _expression(value: Any) -> Any:
    """YAML has read `true` or `3` as a value, and both are also CEL."""
    if isinstance(value, dict | list):
        raise ValueError("a CEL expression is text; put it in quotes")
    return str(value).lower() if isinstance(value, int | float) else value


def _pairs(value: Any) -> Any:
    return [{"from": old, "to": new} for old, new in value.items()] if isinstance(value, dict) else value


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _reverse(value: Any) -> Any:
    return value if value is None or isinstance(value, dict) else {"value": value}


Path = Annotated[str, AfterValidator(_field_path)]
ApiVersion = Annotated[str, AfterValidator(_api_version)]
Kind = Annotated[str, AfterValidator(_kind)]
Cel = Annotated[str, BeforeValidator(_expression, json_schema_input_type=str | bool | float)]
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Scalar = str | StrictBool | int | float


class MoveSpec(Strict):
    source: Path = Field(alias="from")
    to: Path


class ReverseSpec(Strict):
    path: Path | None = None
    value: Cel


class SetSpec(Strict):
    path: Path
    value: Cel
    overwrite: StrictBool = False
    reverse: Annotated[ReverseSpec | None, BeforeValidator(_reverse, json_schema_input_type=ReverseSpec | str)] = None


class PairSpec(Strict):
    source: Scalar = Field(alias="from")
    to: Scalar


class MapSpec(Strict):
    path: Path
    values: Annotated[
        list[PairSpec],
        Field(min_length=1),
        BeforeValidator(_pairs, json_schema_input_type=dict[str, Scalar] | list[PairSpec]),
    ]


class WrapSpec(Strict):
    """Without a key, the wrapper is a list."""

    path: Path
    key: Words | None = None


class RefuseSpec(Strict):
    path: Path
    because: Words


class StepSpec(Strict):
    move: MoveSpec | None = None
    set: SetSpec | None = None
    drop: Path | None = None
    map: MapSpec | None = None
    wrap: WrapSpec | None = None
    unwrap: WrapSpec | None = None
    refuse: RefuseSpec | None = None
    when: Cel | None = None

    @property
    def actions(self) -> list[str]:
        return [name for name in ACTIONS if getattr(self, name) is not None]

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if len(self.actions) != 1:
            raise ValueError(f"a step has exactly one of {', '.join(ACTIONS)}; start each step with a dash")
        if self.when is None and "when" in self.model_fields_set:
            raise ValueError("when is empty")
        return self


class RuleSpec(Strict):
    name: Words | None = None
    kind: Annotated[
        list[Kind], Field(min_length=1), BeforeValidator(_one_or_more, json_schema_input_type=str | list[str])
    ]
    source: ApiVersion = Field(alias="from")
    to: ApiVersion
    to_kind: Kind | None = None
    steps: list[StepSpec] | None = None


class Conversion(Strict):
    api_version: Literal["seatrial.dev/v1"]
    kind: Literal["Conversion"]
    metadata: dict[str, Any] | None = None
    rules: list[RuleSpec]
