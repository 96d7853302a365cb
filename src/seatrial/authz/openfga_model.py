"""OpenFGA's authorization model: how it is found among a user's files, and what it defines."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from seatrial.authz.decisions import exact_json, json_digest
from seatrial.authz.openfga_dsl import ModelFile, parse_dsl
from seatrial.authz.openfga_requests import is_json_model, is_store_file, referenced_file
from seatrial.authz.request_files import RequestFile, RequestRecord
from seatrial.model.document import Json, Location, as_dict
from seatrial.model.errors import InputError

_DOCUMENTS = (".json", ".yaml", ".yml")
COMPUTED, FROM = "computedUserset", "tupleToUserset"


@dataclass(frozen=True)
class Model:
    """`data` is the API's JSON. Only a model that a server returned is sure to have the form that `rules` reads."""

    data: Json
    file: str = ""
    # The keys are those of `rules`.
    locations: dict[str, Location] = field(default_factory=dict)

    @cached_property
    def rules(self) -> dict[str, Json]:
        """Returns all that can decide a check, by `type`, `type#relation` and `condition NAME`."""
        rules: dict[str, Json] = {}
        for definition in self.data.get("type_definitions") or []:
            name, metadata = definition["type"], as_dict(as_dict(definition.get("metadata")).get("relations"))
            rules[name] = {}
            for relation, rewrite in as_dict(definition.get("relations")).items():
                user_types = as_dict(metadata.get(relation)).get("directly_related_user_types") or []
                users = sorted(map(_user_type, user_types))
                rules[f"{name}#{relation}"] = {"rewrite": _without_defaults(rewrite), "users": users}
        for name, condition in as_dict(self.data.get("conditions")).items():
            parameters = {key: _without_defaults(value) for key, value in as_dict(condition.get("parameters")).items()}
            rules[f"condition {name}"] = {"expression": condition["expression"].strip(), "parameters": parameters}
        return rules

    @property
    def digest(self) -> str:
        return json_digest(self.rules)

    def admits(self, relationship: Json) -> bool:
        """OpenFGA ignores a stored tuple that the model has no place for, and refuses to be given one."""
        rule = self.rules.get(relation_of(relationship))
        return rule is not None and user_type_of(relationship) in rule["users"]

    def is_parent(self, relationship: Json) -> bool:
        """Tells whether a check can go on to the tuple's user, through `RELATION from PARENT`."""
        return relation_of(relationship) in self._parent_relations

    @cached_property
    def _parent_relations(self) -> set[str]:
        return {
            f"{name.partition('#')[0]}#{leaf['tupleset']['relation']}"
            for name, rule in self.rules.items()
            for kind, leaf in operands(rule.get("rewrite", {}))
            if kind == FROM
        }

    def error(self, message: str) -> InputError:
        """Places a server's complaint, which has no line, at the definition that it names."""
        words = re.findall(r"[\w./#-]+", message)
        quoted = re.findall(r"'([^']+)'", message)
        names = [f"{kind}#{relation}" for relation in quoted for kind in quoted]
        names += [f"condition {word}" for word in words if "condition" in words]
        # Often it names only what is undefined, and not the relation that uses it.
        names += [name for name in self.locations if not set(self._undefined_in(name)).isdisjoint(words)]
        location = next((self.locations[name] for name in [*names, *quoted] if name in self.locations), None)
        return (location or Location(self.file)).error(message)

    def _undefined_in(self, name: str) -> Iterator[str]:
        rule, kind = self.rules.get(name, {}), name.partition("#")[0]
        for condition in (user_type.partition(" with ")[2] for user_type in rule.get("users", ())):
            if condition and f"condition {condition}" not in self.rules:
                yield condition
        for form, leaf in operands(rule.get("rewrite", {})):
            if form not in (COMPUTED, FROM):
                continue
            own = f"{kind}#{leaf.get('tupleset', leaf)['relation']}"
            if own not in self.rules:
                yield own
            elif form == FROM:
                relation, parents = leaf[COMPUTED]["relation"], self.rules[own]["users"]
                if not any(f"{parent.partition(' ')[0]}#{relation}" in self.rules for parent in parents):
                    yield relation


def type_of(name: str) -> str:
    return name.partition(":")[0]


def relation_of(relationship: Json) -> str:
    return f"{type_of(relationship['object'])}#{relationship['relation']}"


def user_type_of(relationship: Json) -> str:
    subject, _, relation = relationship["user"].partition("#")
    condition = as_dict(relationship.get("condition")).get("name")
    wildcard: Json | None = {} if subject.endswith(":*") else None
    return _user_type({"type": type_of(subject), "relation": relation, "wildcard": wildcard, "condition": condition})


def read_model(files: Sequence[RequestFile], where: str) -> Model:
    """Takes the first of these that `files` have: fga.mod, a .fga file, a store file's own model, a model in JSON."""
    for reader in (_modular_models, _dsl_models, _inline_models, _json_models):
        models = list({exact_json(model.data): model for model in reader(files)}.values())
        if len(models) > 1:
            raise InputError(models[1].file, None, f"is a second model, beside {models[0].file}; a store has only one")
        if models:
            return models[0]
    raise InputError(where, None, "holds no OpenFGA model: a .fga file, an fga.mod, a store file or a model in JSON")


def models_in(file: RequestFile) -> list[Model]:
    """Returns the whole models of one file, whether or not `read_model` would take them. A module is none."""
    if file.name.endswith(".fga"):
        parsed = parse_dsl(file.text(), file.name)
        return [] if parsed.module else [_whole_model(parsed, file.name)]
    files = [replace(file, may_hold_requests=True)]
    return [*_modular_models(files), *_inline_models(files), *_json_models(files)]


def store_files(files: Iterable[RequestFile]) -> Iterator[tuple[RequestRecord, RequestFile]]:
    return ((record, file) for record, file in _documents(files) if is_store_file(record.data))


def operands(rewrite: Json) -> Iterator[tuple[str, Json]]:
    """Yields the kind and the content of all that `or`, `and` and `but not` combine."""
    for kind, content in rewrite.items():
        if kind in ("union", "intersection", "difference"):
            for child in content.get("child") or content.values():
                yield from operands(child)
        else:
            yield kind, content


def _user_type(reference: Json) -> str:
    """Returns it as the modelling language writes it."""
    text = reference["type"] + (":*" if reference.get("wildcard") is not None else "")
    text += f"#{reference['relation']}" if reference.get("relation") else ""
    return str(text + (f" with {reference['condition']}" if reference.get("condition") else ""))


def _without_defaults(value: Any) -> Any:
    """A server spells out empty fields, and a release may add some."""
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items() if item not in ("", None, [])}
    return [_without_defaults(item) for item in value] if isinstance(value, list) else value


def _documents(files: Iterable[RequestFile]) -> Iterator[tuple[RequestRecord, RequestFile]]:
    for file in files:
        if file.name.endswith(_DOCUMENTS) and file.may_hold_requests:
            yield from ((record, file) for record in file.records() if isinstance(record.data, dict))


def _json_models(files: Sequence[RequestFile]) -> Iterator[Model]:
    for record, file in _documents(files):
        if is_json_model(record.data):
            # A server's answer has the model inside, with its id.
            data = as_dict(record.data.get("authorization_model", record.data))
            yield Model({key: value for key, value in data.items() if key != "id"}, file.name)


def _inline_models(files: Sequence[RequestFile]) -> Iterator[Model]:
    for record, file in store_files(files):
        if isinstance(text := record.data.get("model"), str) and text:
            yield _whole_model(parse_dsl(text, file.name, (record.line_of("model") or 0) + 1), file.name)


def _dsl_models(files: Sequence[RequestFile]) -> Iterator[Model]:
    return (_whole_model(parse_dsl(file.text(), file.name), file.name) for file in files if file.name.endswith(".fga"))


def _whole_model(parsed: ModelFile, file: str) -> Model:
    if parsed.module:
        raise InputError(file, None, "is a module, and there is no fga.mod that lists it")
    return _joined([parsed], parsed.schema_version, file)


def _modular_models(files: Sequence[RequestFile]) -> Iterator[Model]:
    for file in files:
        if posixpath.basename(file.name) != "fga.mod":
            continue
        record = next(file.records(), RequestRecord(None, file.name, None))
        schema, contents = (as_dict(record.data).get(key) for key in ("schema", "contents"))
        if not (schema and contents and isinstance(contents, list)):
            raise record.error("expected `schema` and `contents`, a list of files")
        modules = []
        for index, name in enumerate(contents):
            source = referenced_file(file, name, record, "contents", index)
            modules.append(module := parse_dsl(source.text(), source.name))
            if not module.module:
                raise InputError(source.name, None, "is listed in fga.mod, so it must start with `module NAME`")
            _label(module, name)
        yield _joined(modules, str(schema), file.name)


def _label(module: ModelFile, file: str) -> None:
    """OpenFGA's own access control grants writes by module, and `fga model get` prints the modules again."""
    label = {"module": module.module, "source_info": {"file": file}}
    for definition, is_extension in module.types:
        for metadata in definition["metadata"]["relations"].values() if is_extension else [definition["metadata"]]:
            metadata.update(label)
    for condition in module.conditions.values():
        condition["metadata"] = label


def _joined(parts: list[ModelFile], schema_version: str, file: str) -> Model:
    locations: dict[str, Location] = {}
    for name, location in (item for part in parts for item in part.locations.items()):
        if name in locations and not name.startswith("extension of "):
            raise location.error(f"{name} is defined twice, also at {locations[name]}")
        locations[name] = location
    definitions = [definition for part in parts for definition in part.types]
    types = {data["type"]: data for data, is_extension in definitions if not is_extension}
    for extension in (data for data, is_extension in definitions if is_extension):
        if (name := extension["type"]) not in types:
            raise locations[f"extension of {name}"].error(f"no module defines the type {name}")
        types[name]["relations"] |= extension["relations"]
        types[name]["metadata"]["relations"] |= extension["metadata"]["relations"]
    conditions = {name: condition for part in parts for name, condition in part.conditions.items()}
    data = {"schema_version": schema_version, "type_definitions": list(types.values()), "conditions": conditions}
    return Model(data, file, locations)
