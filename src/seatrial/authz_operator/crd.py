"""The AuthorizationService CRD, and the same schema for editors."""

from typing import Any

from seatrial.authz_operator.names import AUTHORIZATION_SERVICES, GROUP, KIND
from seatrial.authz_operator.spec import ServiceSpec
from seatrial.authz_operator.status import ServiceStatus
from seatrial.model.document import Json

# A Service's name, with room for what the names of revisions and Jobs add to it.
_NAME = {"type": "string", "pattern": "^[a-z]([-a-z0-9]*[a-z0-9])?$", "maxLength": 43}


def definition() -> Json:
    status = _structural(ServiceStatus.model_json_schema())
    status["properties"]["conditions"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    properties = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object", "properties": {"name": _NAME}},
        "spec": _structural(ServiceSpec.model_json_schema()),
        "status": status,
    }
    schema = {"description": "An authorization service whose changes are gated on its decisions.", "type": "object"}
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    version = {
        "name": AUTHORIZATION_SERVICES.version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema | {"required": ["spec"], "properties": properties}},
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": _columns(),
    }
    names = {"kind": KIND, "plural": AUTHORIZATION_SERVICES.plural, "singular": KIND.lower(), "shortNames": ["authz"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": AUTHORIZATION_SERVICES.name},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def json_schema() -> Json:
    spec = ServiceSpec.model_json_schema()
    properties = {
        "apiVersion": {"const": AUTHORIZATION_SERVICES.api_version},
        "kind": {"const": KIND},
        "metadata": {"type": "object", "properties": {"name": _NAME}},
        "spec": {key: value for key, value in spec.items() if key != "$defs"},
    }
    schema = {"$defs": spec["$defs"], "title": KIND, "type": "object", "required": list(properties)}
    return schema | {"properties": properties | {"status": {"type": "object"}}, "additionalProperties": False}


def _columns() -> list[Json]:
    def of_condition(name: str, field: str) -> str:
        return f'.status.conditions[?(@.type=="{name}")].{field}'

    paths = {
        "Engine": ".spec.engine",
        "Version": ".spec.version",
        "Serving": ".status.servingVersion",
        "Ready": of_condition("Ready", "status"),
        "Match": of_condition("DecisionsMatch", "status"),
        "Phase": ".status.phase",
        "Reason": of_condition("Progressing", "reason"),
    }
    return [
        *({"name": name, "type": "string", "jsonPath": path} for name, path in paths.items()),
        {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        {"name": "Message", "type": "string", "jsonPath": of_condition("Progressing", "message"), "priority": 1},
    ]


def _structural(schema: Json, definitions: Json | None = None) -> Json:
    """Removes references and nulls. Defaults go too, since stored ones would make revisions of their own."""
    definitions = schema.get("$defs", definitions) or {}
    node: dict[str, Any] = {key: value for key, value in schema.items() if key not in ("$defs", "title", "default")}
    if node.get("x-kubernetes-int-or-string"):
        del node["anyOf"]
    if "anyOf" in node:
        return _structural(node.pop("anyOf")[0] | node, definitions)
    if "$ref" in node:
        return _structural(definitions[node.pop("$ref").rpartition("/")[2]] | node, definitions)
    if "properties" in node:
        node["properties"] = {name: _structural(child, definitions) for name, child in node["properties"].items()}
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    others = node.pop("additionalProperties", False)
    if others is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif others:
        node["additionalProperties"] = _structural(others, definitions)
    return node
