"""A CRD as the sandbox gets it. It differs from the real one only in ways that change no answer.

- It is namespaced, so that every object has a namespace of its own and two with one name do not meet.
- It never names the real conversion webhook. Where that webhook does not run, objects are stored at a further version
  that keeps everything, so each served version is judged by its own schema alone.
- It has no descriptions, which are most of its size.
"""

import orjson

from seatrial.model.crd import API_VERSION, KIND, Crd
from seatrial.model.document import Json, mapping
from seatrial.schema import nodes

KEEPS_EVERYTHING = "v0seatrial"
# A larger CRD may be more than etcd takes, which the sandbox should find out.
_SURELY_FITS = 1024 * 1024


def mirror(crd: Crd, relay: Json | None = None, installed: Json | None = None) -> Json:
    """`relay` is the client configuration of a webhook that may be called. `installed` is the mirror it replaces."""
    is_small = len(orjson.dumps(crd.spec)) < _SURELY_FITS
    versions = [_without_prose(version) if is_small else version for version in crd.spec["versions"]]
    conversion: Json = {"strategy": "None"}
    if crd.has_webhook and relay:
        protocols = mapping(crd.conversion.get("webhook")).get("conversionReviewVersions") or ["v1"]
        conversion = {"strategy": "Webhook", "webhook": {"clientConfig": relay, "conversionReviewVersions": protocols}}
    elif crd.has_webhook:
        versions = [version | {"storage": False} for version in versions] + [_keeping_version(is_storage=True)]
    if installed and stores_everything(installed) and versions[-1]["name"] != KEEPS_EVERYTHING:
        versions.append(_keeping_version(is_storage=False))
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": crd.name, "annotations": _annotations(crd)},
        "spec": crd.spec | {"scope": "Namespaced", "versions": versions, "conversion": conversion},
    }


def stores_everything(mirrored: Json) -> bool:
    return bool(mirrored["spec"]["versions"][-1]["name"] == KEEPS_EVERYTHING)


def without_descriptions(node: Json) -> Json:
    """Those that the server forbids, in metadata and under allOf and the like, stay."""
    result = {key: value for key, value in node.items() if key != "description" or not isinstance(value, str)}
    if isinstance(node.get("properties"), dict):
        result["properties"] = {
            name: without_descriptions(child) if isinstance(child, dict) and name != "metadata" else child
            for name, child in node["properties"].items()
        }
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            result[key] = without_descriptions(node[key])
    return result


def _without_prose(version: Json) -> Json:
    schema = mapping(version.get("schema")).get("openAPIV3Schema")
    return (
        version | {"schema": {"openAPIV3Schema": without_descriptions(schema)}} if isinstance(schema, dict) else version
    )


def _keeping_version(is_storage: bool) -> Json:
    schema = {"openAPIV3Schema": {"type": "object", nodes.PRESERVE: True}}
    return {"name": KEEPS_EVERYTHING, "served": False, "storage": is_storage, "schema": schema}


def _annotations(crd: Crd) -> Json:
    return {key: value for key, value in crd.annotations.items() if not key.startswith("kubectl.kubernetes.io/")}
