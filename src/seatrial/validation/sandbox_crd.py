"""Makes and installs the sandbox's copy of a CRD. It differs from the real one only in ways that change no result.

- It is namespaced, so that every object has a namespace of its own and two with one name do not meet.
- It never names the real conversion webhook. Where that webhook does not run, objects are stored at a further version
  that keeps everything, so each served version is checked by its own schema alone.
- It has no descriptions, which are most of its size.

An `IsolatedCrd` also has an API group of its own, so that the old and the new CRD can be tried side by side.
"""

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

import orjson

from seatrial.kube.causes import Cause, causes, unknown_fields
from seatrial.kube.client import JSON_PATCH, TABLE
from seatrial.kube.crd_readiness import marked, shows_mark
from seatrial.kube.resources import CRDS, Resource
from seatrial.kube.response import Response
from seatrial.kube.waiting import SANDBOX_INTERVAL, wait_until
from seatrial.model.crd import API_VERSION, KIND, Crd
from seatrial.model.document import Json, as_dict, metadata_of
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import FieldPath
from seatrial.sandbox.session import LARGEST_WRITE, SandboxSession
from seatrial.schema import nodes
from seatrial.validation.sandbox_object import SandboxObject

_KEEPING_VERSION = "v0seatrial"
# A larger CRD may be more than etcd takes, which the sandbox should find out.
_SURELY_FITS = 1024 * 1024
_LONG_AGO = "2020-01-01T00:00:00Z"
LABEL = "seatrial-rule-"


class UnusableCrdError(SeatrialError):
    """The server holds the CRD, but cannot serve its objects."""


def sandbox_crd(crd: Crd, client_config: Json | None = None, installed: Json | None = None) -> Json:
    """`client_config` names a webhook that may be called. `installed` is the copy that this one replaces."""
    is_small = len(orjson.dumps(crd.spec)) < _SURELY_FITS
    versions = [version_without_descriptions(version) if is_small else version for version in crd.spec["versions"]]
    conversion: Json = {"strategy": "None"}
    if crd.has_webhook and client_config:
        protocols = as_dict(crd.conversion.get("webhook")).get("conversionReviewVersions") or ["v1"]
        webhook = {"clientConfig": client_config, "conversionReviewVersions": protocols}
        conversion = {"strategy": "Webhook", "webhook": webhook}
    elif crd.has_webhook:
        versions = [version | {"storage": False} for version in versions] + [_keeping_version(is_storage=True)]
    if installed and _keeps_everything(installed["spec"]["versions"]) and not _keeps_everything(versions):
        versions.append(_keeping_version(is_storage=False))
    annotations = {key: value for key, value in crd.annotations.items() if not key.startswith("kubectl.kubernetes.io/")}
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": crd.name, "annotations": annotations},
        "spec": crd.spec | {"scope": "Namespaced", "versions": versions, "conversion": conversion},
    }


async def try_create(sandbox: SandboxSession, crd: Json) -> Response:
    """Returns what the server would say on an empty cluster. Nothing is installed."""
    reply = await sandbox.request("POST", CRDS.path(), crd, params=_params(crd, is_dry_run=True))
    return Response(201, b"{}") if reply.status == 409 else reply


async def restore_crd(sandbox: SandboxSession, crd: Json, stored_versions: Sequence[str] = ()) -> None:
    """Stores a CRD, and waits until the server serves it."""
    crd, mark = marked(crd)
    await store_crd(sandbox, crd, stored_versions)
    await _wait_for(sandbox, crd, mark)


async def store_crd(sandbox: SandboxSession, crd: Json, stored_versions: Sequence[str] = ()) -> None:
    """Puts a CRD in place as if it had been there for years. The server must be able to decode it."""
    storage = next(version["name"] for version in crd["spec"]["versions"] if version.get("storage"))
    # The server holds every create back for two seconds while a CRD is newly established.
    conditions = [
        {"type": name, "status": "True", "lastTransitionTime": _LONG_AGO, "reason": reason, "message": message}
        for name, reason, message in (
            ("NamesAccepted", "NoConflicts", "no conflicts found"),
            ("Established", "InitialNamesAccepted", "the initial names have been accepted"),
        )
    ]
    kind = crd["spec"]["names"]["kind"]
    status = {
        "acceptedNames": {"singular": kind.lower(), "listKind": f"{kind}List"} | crd["spec"]["names"],
        "conditions": conditions,
        "storedVersions": list(dict.fromkeys([*stored_versions, storage])),
    }
    metadata = crd["metadata"] | {"uid": str(uuid.uuid4()), "generation": 1, "creationTimestamp": _LONG_AGO}
    key = f"{CRDS.group}/{CRDS.plural}/{metadata['name']}"
    await sandbox.restore(key, crd | {"metadata": metadata, "status": status})


async def update_crd(sandbox: SandboxSession, crd: Json, is_dry_run: bool = False) -> Response:
    crd, mark = marked(crd)
    patch = [
        {"op": "replace", "path": "/spec", "value": crd["spec"]},
        {"op": "add", "path": "/metadata/annotations", "value": crd["metadata"]["annotations"]},
    ]
    params = _params(crd, is_dry_run)
    path = CRDS.path(name=crd["metadata"]["name"])
    reply = await sandbox.request("PATCH", path, patch, params=params, content_type=JSON_PATCH)
    if reply.ok and not is_dry_run:
        await _wait_for(sandbox, crd, mark)
    return reply


def _params(crd: Json, is_dry_run: bool) -> dict[str, str]:
    """A dry run never reaches etcd. So a CRD that etcd cannot take is sent for real, and the server says no."""
    is_dry_run = is_dry_run and len(orjson.dumps(crd)) <= LARGEST_WRITE
    return {"fieldValidation": "Ignore"} | ({"dryRun": "All"} if is_dry_run else {})


async def _wait_for(sandbox: SandboxSession, crd: Json, mark: str) -> None:
    """Waits until the server acts on the CRD. `Established` comes too early to tell."""
    spec = crd["spec"]
    served = [version["name"] for version in spec["versions"] if version.get("served")]

    async def is_in_force() -> bool:
        path = Resource(spec["group"], served[0], spec["names"]["plural"]).path("seatrial-empty")
        reply = await sandbox.request("GET", path, accept=TABLE)
        if reply.status == 500:
            raise UnusableCrdError(reply.message)
        return shows_mark(reply, mark)

    if served:
        await wait_until(is_in_force, f"the sandbox to serve {crd['metadata']['name']}", interval=SANDBOX_INTERVAL)


def _keeps_everything(versions: list[Json]) -> bool:
    return bool(versions[-1]["name"] == _KEEPING_VERSION)


def without_descriptions(node: Json) -> Json:
    """Keeps those that the server forbids, in metadata and under allOf and the like, so that it still refuses them."""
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


def version_without_descriptions(version: Json) -> Json:
    schema = as_dict(version.get("schema")).get("openAPIV3Schema")
    if not isinstance(schema, dict):
        return version
    return version | {"schema": {"openAPIV3Schema": without_descriptions(schema)}}


def _keeping_version(is_storage: bool) -> Json:
    schema = {"openAPIV3Schema": {"type": "object", nodes.PRESERVE: True}}
    return {"name": _KEEPING_VERSION, "served": False, "storage": is_storage, "schema": schema}


@dataclass(frozen=True)
class CreateResult:
    causes: list[Cause]
    unknown: list[FieldPath]
    # This is the object as it would be stored. It is empty if the object was refused.
    state: Json


@dataclass(frozen=True)
class IsolatedCrd:
    sandbox: SandboxSession
    crd: Crd

    @classmethod
    async def install(cls, sandbox: SandboxSession, crd: Crd) -> "IsolatedCrd | None":
        """Returns None if the server refuses the CRD."""
        copied = sandbox_crd(crd)
        if not (await try_create(sandbox, copied)).ok:
            return None
        group = f"{sandbox.unique_name()}.seatrial.dev"
        spec = copied["spec"] | {"group": group, "versions": list(map(_labelled, copied["spec"]["versions"]))}
        renamed = copied | {"metadata": {"name": f"{crd.plural}.{group}"}, "spec": spec}
        await restore_crd(sandbox, renamed)
        return cls(sandbox, replace(crd, data=renamed))

    async def create(self, content: Json, version: str, is_updated: bool = False) -> CreateResult:
        """Status, where it is a subresource, is written afterwards. An object that `is_updated` then gets a label."""
        manifest = content | {"apiVersion": f"{self.crd.group}/{version}", "kind": self.crd.kind}
        name = str(metadata_of(manifest).get("name"))
        sandbox_object = SandboxObject(self.sandbox, self.crd, self.sandbox.unique_name(), name)
        has_status = "status" in manifest and "status" in self.crd.subresources(version)
        reply = created = await sandbox_object.create(manifest, is_dry_run=not (has_status or is_updated))
        if has_status and created.ok:
            reply = await sandbox_object.replace_status(created.body | {"status": manifest["status"]})
        if is_updated and reply.ok:
            reply = await sandbox_object.label(version, is_dry_run=True)
        found = causes(reply, manifest, public=None)
        return CreateResult(found, unknown_fields(created, manifest) or [], reply.body if reply.ok else {})


def label_of(rule: str) -> str:
    """Returns a text that is in each refusal that this CEL rule causes."""
    return f"{LABEL}{hashlib.sha256(rule.encode()).hexdigest()[:16]}"


def _labelled(version: Json) -> Json:
    """Also serves the version, since the schema of an unserved one still prunes what is stored at it."""
    schema = _with_labels(as_dict(version["schema"]["openAPIV3Schema"]))
    return version | {"served": True, "schema": {"openAPIV3Schema": schema}}


def _with_labels(node: Json) -> Json:
    result = nodes.map_children(node, _with_labels)
    if rules := nodes.cel_rules(node):
        kept = [{key: rule[key] for key in ("rule", "optionalOldSelf") if key in rule} for rule in rules]
        result[nodes.VALIDATIONS] = [rule | {"message": label_of(rule["rule"])} for rule in kept]
    return result
