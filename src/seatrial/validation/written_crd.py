"""Asks the server about the parts of a CRD that the sandbox's copy of it lacks.

That copy has the real schemas, but other metadata, another conversion, and names that nobody had to accept. Here the
server gets the rest as it is really written, without the schemas: those take nearly all of its time. The API group gets
a prefix, so that this never meets the copy. No object is stored, so no webhook is called.
"""

import base64
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import orjson

from seatrial.kube.causes import causes
from seatrial.kube.client import JSON_PATCH
from seatrial.kube.concurrency import for_each
from seatrial.kube.resources import CRDS
from seatrial.kube.response import Response
from seatrial.kube.waiting import SANDBOX_INTERVAL, WaitTimeoutError, wait_until
from seatrial.model.crd import API_VERSION, KIND, Crd, CrdDelivery
from seatrial.model.document import Json, as_dict, copy, metadata_of
from seatrial.model.findings import Finding, Severity
from seatrial.model.managed_fields import LAST_APPLIED, applies_manifest, last_applied, managed_entries
from seatrial.model.paths import ANY, find, value_at
from seatrial.model.release import Release
from seatrial.model.rules.releases import CRD_NAME_CONFLICT, CRD_TOO_LARGE_TO_APPLY
from seatrial.sandbox.session import SandboxSession
from seatrial.schema import nodes
from seatrial.validation.crd_upgrade import CrdUpgrade
from seatrial.validation.sandbox_crd import store_crd

_CLIENT_CONFIG = ("spec", "conversion", "webhook", "clientConfig")
_CA_BUNDLE = (*_CLIENT_CONFIG, "caBundle")
_ANY_OBJECT = {"openAPIV3Schema": {"type": "object", nodes.PRESERVE: True}}
_PARAMS = {"fieldValidation": "Ignore"}
# A name that moves from one CRD to another is in conflict until the server has seen both. This is in seconds.
_TIME_TO_MOVE = 1
_ANNOTATION_BYTES = 256 * 1024
_SYNC_OPTIONS = "argocd.argoproj.io/sync-options"
_FLUX_LABEL = "kustomize.toolkit.fluxcd.io/name"


async def check_written_crds(upgrades: Sequence[CrdUpgrade]) -> list[Finding]:
    """Returns the conflicts of names, and sets the `refusal` of each upgrade. Call it when the copies are done."""
    groups = defaultdict(list)
    for upgrade in upgrades:
        if crd := upgrade.new or upgrade.old:
            groups[crd.group].append(upgrade)
    findings: list[Finding] = []

    async def check(group: list[CrdUpgrade]) -> None:
        findings.extend(await _WrittenGroup(group[0].sandbox, group).check())

    await for_each(groups.values(), check)
    return findings


class _WrittenGroup:
    """Names can conflict only within one API group."""

    def __init__(self, sandbox: SandboxSession, upgrades: list[CrdUpgrade]) -> None:
        self._sandbox, self._upgrades = sandbox, upgrades
        self._prefix = f"{sandbox.unique_name()}."

    async def check(self) -> list[Finding]:
        changed = [one for one in self._upgrades if one.new and not one.refusal and _differs(one.old, one.new)]
        renamed = [one for one in changed if one.new and (not one.old or _names(one.old) != _names(one.new))]
        for upgrade in self._upgrades if renamed else changed:
            if upgrade.old and not _is_deleted(upgrade):
                await self._store(upgrade.old, upgrade.new)
        written = [upgrade for upgrade in changed if await self._write(upgrade)]
        return await self._conflicts([one.new for one in renamed if one.new and one in written])

    def _outline(self, crd: Crd) -> Json:
        group = self._prefix + crd.group
        metadata = {key: metadata_of(crd.data).get(key) or {} for key in ("labels", "annotations")}
        versions = [
            {"name": name, "served": False, "storage": name == crd.storage_version, "schema": _ANY_OBJECT}
            for name in crd.versions
        ]
        spec = {"group": group, "scope": crd.spec["scope"], "names": crd.spec["names"], "versions": versions}
        outline: Json = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": metadata | {"name": f"{crd.plural}.{group}"},
            "spec": spec | {"conversion": copy(crd.conversion) or {"strategy": "None"}},
        }
        # No server ever sees a bundle such as ${CA_BUNDLE}: something fills it in first.
        if not _is_base64(value_at(outline, _CA_BUNDLE, "")):
            del value_at(outline, _CLIENT_CONFIG)["caBundle"]
        return outline

    async def _store(self, old: Crd, new: Crd | None) -> None:
        """etcd must hold only what the server can decode. So the old CRD keeps just what an update is compared with."""
        outline = self._outline(old)
        annotations = {key: str(value) for key, value in old.annotations.items() if key != LAST_APPLIED}
        outline["metadata"] = {"name": outline["metadata"]["name"], "annotations": annotations}
        if not (await self._create(outline, is_dry_run=True)).ok:
            outline["spec"] |= {"conversion": {"strategy": "None"}, "names": {"plural": old.plural, "kind": old.kind}}
        if new:
            outline["spec"]["versions"] = self._outline(new)["spec"]["versions"]
        await store_crd(self._sandbox, outline)

    async def _write(self, upgrade: CrdUpgrade) -> bool:
        old, new = upgrade.old, upgrade.new
        assert new
        outline = self._outline(new)
        if old is None:
            reply = await self._create(outline)
        else:
            if _keeps_ca_bundle(old, new):
                value_at(outline, _CLIENT_CONFIG)["caBundle"] = value_at(old.data, _CA_BUNDLE)
            reply = await self._update(outline)
        # A policy or a webhook of the release has a finding of its own.
        if reply.ok or reply.denier or reply.status == 500 or (old and await self._refuses_old_alike(old, reply, new)):
            return reply.ok
        upgrade.refusal = replace(reply, content=reply.content.replace(self._prefix.encode(), b""))
        return False

    async def _refuses_old_alike(self, old: Crd, reply: Response, new: Crd) -> bool:
        """Then something mends the file on its way to the cluster, as a kustomize patch does."""
        before = causes(await self._create(self._outline(old), is_dry_run=True), old.data, public=None)
        return set(causes(reply, new.data, public=None)) <= set(before)

    async def _create(self, outline: Json, is_dry_run: bool = False) -> Response:
        params = _PARAMS | ({"dryRun": "All"} if is_dry_run else {})
        return await self._sandbox.request("POST", CRDS.path(), outline, params=params)

    async def _update(self, outline: Json) -> Response:
        patch = [{"op": "replace", "path": "/spec", "value": outline["spec"]}]
        for key in ("labels", "annotations"):
            patch.append({"op": "add", "path": f"/metadata/{key}", "value": outline["metadata"][key]})
        path = CRDS.path(name=outline["metadata"]["name"])
        return await self._sandbox.request("PATCH", path, patch, params=_PARAMS, content_type=JSON_PATCH)

    async def _conflicts(self, crds: list[Crd]) -> list[Finding]:
        refusals: dict[str, str] = {}

        async def has_answered() -> bool:
            refusals.clear()
            for crd in crds:
                path = CRDS.path(name=f"{crd.plural}.{self._prefix}{crd.group}")
                live = (await self._sandbox.request("GET", path)).require(f"read {crd.name} in the sandbox")
                if refusal := _refusal_of_names(live):
                    refusals[crd.name] = refusal
                elif value_at(live, ("status", "acceptedNames")) != live["spec"]["names"]:
                    return False
            return True

        async def has_accepted() -> bool:
            return await has_answered() and not refusals

        if crds:
            await wait_until(has_answered, "the sandbox to accept the CRDs' names", interval=SANDBOX_INTERVAL)
        if refusals:
            with contextlib.suppress(WaitTimeoutError):
                await wait_until(has_accepted, "a name to move", _TIME_TO_MOVE, SANDBOX_INTERVAL)
            await wait_until(has_answered, "the sandbox to accept the CRDs' names", interval=SANDBOX_INTERVAL)
        return [self._conflict(crd, refusals[crd.name]) for crd in crds if crd.name in refusals]

    def _conflict(self, crd: Crd, refusal: str) -> Finding:
        is_new = any(one.new is crd and not one.old for one in self._upgrades)
        effect = "It is never established, so no object of it can be made" if is_new else "It keeps its old names"
        message, fix, severity = f"The server does not accept its names: {refusal}. {effect}.", "", None
        for one in self._upgrades:
            other = one.new or one.old
            if other and other is not crd and not _is_deleted(one) and any(f'"{n}"' in refusal for n in _all(other)):
                message += f" {other.name} has that name."
                if not one.new:
                    # Whether a CRD that leaves the release is deleted depends on who applies it.
                    fix, severity = (
                        f"Delete {other.name} when you upgrade, once its objects are moved.",
                        Severity.WARNING,
                    )
        location = crd.locate("spec", "names")
        return CRD_NAME_CONFLICT.finding(message, fix=fix, severity=severity, crd=crd.name, location=location)


def _differs(old: Crd | None, new: Crd) -> bool:
    def written(crd: Crd) -> list[object]:
        return [_names(crd), crd.conversion, metadata_of(crd.data).get("labels"), crd.annotations]

    return old is None or written(old) != written(new)


def _names(crd: Crd) -> Json:
    """The server fills in these two. Categories never conflict."""
    names = {"singular": crd.kind.lower(), "listKind": f"{crd.kind}List"} | as_dict(crd.spec["names"])
    return {key: value for key, value in names.items() if value and key != "categories"}


def _all(crd: Crd) -> list[object]:
    return [name for value in _names(crd).values() for name in (value if isinstance(value, list) else [value])]


def _is_deleted(upgrade: CrdUpgrade) -> bool:
    return bool(upgrade.old and not upgrade.new and upgrade.old.delivery is CrdDelivery.TEMPLATE)


def _is_base64(text: object) -> bool:
    try:
        base64.b64decode("".join(str(text or "").split()), validate=True)
    except ValueError:
        return False
    return True


def _keeps_ca_bundle(old: Crd, new: Crd) -> bool:
    """Client-side apply sends only what differs from the last time. What Helm sends, the run of Helm has shown."""
    written, installed = value_at(new.data, _CA_BUNDLE), value_at(old.data, _CA_BUNDLE)
    is_unsent = new.delivery is CrdDelivery.TEMPLATE or value_at(last_applied(old.data), _CA_BUNDLE) == written
    return bool(written and installed and is_unsent and _is_base64(installed))


def _refusal_of_names(live: Json) -> str:
    for _, condition in find(live, ("status", "conditions", ANY)):
        if (condition["type"], condition["status"]) == ("NamesAccepted", "False"):
            return str(condition["message"])
    return ""


def too_large_to_apply(old: Release, new: Release) -> Iterator[Finding]:
    """Client-side apply keeps the whole manifest in an annotation, and the server limits those."""
    if new.applies_on_server:
        return
    large = [crd for crd in new.crds.values() if crd.delivery is CrdDelivery.UNKNOWN and _is_too_large(crd)]
    for crd in large:
        earlier = [old.crds[crd.name]] if crd.name in old.crds else list(old.crds.values())
        is_client_side = any(last_applied(one.data) is not None for one in earlier)
        # An old CRD that was too large already did not come by client-side apply, and neither did those beside it.
        is_other_way = any(map(_shows_other_way, earlier)) or (
            not is_client_side and any(map(_is_too_large, old.crds.values()))
        )
        if earlier and not (is_other_way or _shows_other_way(crd)):
            message = "It is too large for the annotation in which client-side apply keeps a copy, so that apply fails."
            yield CRD_TOO_LARGE_TO_APPLY.finding(message, crd=crd.name, location=crd.origin.start)


def _is_too_large(crd: Crd) -> bool:
    annotations = {key: value for key, value in crd.annotations.items() if key != LAST_APPLIED}
    metadata = {key: metadata_of(crd.data)[key] for key in ("name", "labels") if key in metadata_of(crd.data)}
    content = orjson.dumps(crd.data | {"metadata": metadata | {"annotations": annotations}})
    # Go writes each of these characters as six.
    escapes = 5 * sum(map(content.count, b"<>&"))
    others = sum(len(key) + len(str(value).encode()) for key, value in annotations.items())
    return len(LAST_APPLIED) + len(content) + len("\n") + escapes + others > _ANNOTATION_BYTES


def _shows_other_way(crd: Crd) -> bool:
    options = str(crd.annotations.get(_SYNC_OPTIONS))
    if "ServerSideApply=true" in options or "Replace=true" in options or crd.delivery is not CrdDelivery.UNKNOWN:
        return True
    if _FLUX_LABEL in as_dict(metadata_of(crd.data).get("labels")):
        return True
    # A CRD from a cluster that lacks the annotation was not applied from the client's side.
    return any(map(applies_manifest, managed_entries(crd.data))) or (
        crd.is_live and LAST_APPLIED not in crd.annotations
    )
