"""The user's objects in the operators' sandbox: loading them, and asking the admission webhooks about them."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from seatrial.kube import server_errors
from seatrial.kube.admission import read_admission
from seatrial.kube.client import MERGE_PATCH, NO_RETRIES, Client
from seatrial.kube.concurrency import for_each
from seatrial.kube.objects import ObjectClient, as_manifest, in_namespace
from seatrial.kube.resources import Resource
from seatrial.kube.response import Response
from seatrial.model.crd import Crd
from seatrial.model.diff import Diff
from seatrial.model.document import Document, Json, ObjectRef, as_dict, group_and_kind, metadata_of, split_api_version
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding, Rule
from seatrial.model.managed_fields import version_of
from seatrial.model.paths import FieldPath, overlaps
from seatrial.model.release import SourceSummary, unrendered_finding
from seatrial.model.source import ManifestSource, SourceForm
from seatrial.rehearsal.operators.install import OperatorSandbox
from seatrial.rehearsal.operators.observation import Denial, ObjectId
from seatrial.rehearsal.operators.options import OperatorOptions
from seatrial.rehearsal.scenario import ClusterState, Scenario
from seatrial.rewrite.content import content_of
from seatrial.sources.cluster import client_for
from seatrial.sources.manifests import read_manifests, skip_encrypted
from seatrial.sources.objects import ObjectRole, SourceObject
from seatrial.validation.checked_object import Grouping
from seatrial.validation.sandbox_object import as_create_request, without_status

_DRY_RUN = {"dryRun": "All"}
_TOUCH = {"metadata": {"annotations": {"seatrial.dev/probe": "true"}}}


@dataclass(frozen=True)
class UserObject:
    """A custom resource that the operators are expected to reconcile. A release may ship it."""

    document: Document = field(repr=False)
    crd: Crd = field(repr=False)
    # This is as it is created: with a namespace, and without a status or owners.
    manifest: Json = field(repr=False)
    # This is its team under `--group-by`.
    group: str = ""

    @classmethod
    def of(cls, document: Document, crd: Crd, grouping: Grouping | None = None) -> "UserObject":
        namespace = str(metadata_of(document.data).get("namespace") or "default") if crd.namespaced else None
        manifest = in_namespace(without_status(as_create_request(document.data, crd)), namespace)
        # The garbage collector would delete an object whose owner is not here.
        manifest["metadata"].pop("ownerReferences", None)
        return cls(document, crd, manifest, grouping.group_of(document.data) if grouping else "")

    @property
    def key(self) -> ObjectId:
        metadata = self.manifest["metadata"]
        return ObjectId(self.crd.name, metadata.get("namespace", ""), str(metadata.get("name")))

    @property
    def ref(self) -> ObjectRef:
        return ObjectRef.of(self.document.data)

    @property
    def resource(self) -> Resource:
        return Resource.of(self.crd, version_of(self.manifest))

    @property
    def has_status_subresource(self) -> bool:
        return any("status" in self.crd.subresources(version) for version in self.crd.served_versions)

    def finding(self, rule: Rule, message: str, fix: str = "") -> Finding:
        crd, version, location = self.crd.name, self.resource.version, self.document.origin.start
        return rule.finding(
            message, fix=fix, crd=crd, version=version, object=self.ref, location=location, group=self.group
        )


@dataclass
class FoundObjects:
    # The releases write these themselves.
    shipped: list[UserObject] = field(default_factory=list)
    given: list[UserObject] = field(default_factory=list)
    # There is one for each template or encrypted file that holds more of them.
    unrendered: list[Finding] = field(default_factory=list)


async def read_user_objects(
    state: ClusterState, shipped: Iterable[Document], grouping: Grouping | None
) -> FoundObjects:
    """Reads the objects that the CRDs of `state` serve today."""
    by_kind = {(crd.group, crd.kind): crd for crd in state.crds.values()}
    found, summary = FoundObjects(), SourceSummary()
    contents: dict[ObjectId, list[Json]] = defaultdict(list)

    def parse(document: Document) -> UserObject | None:
        crd = by_kind.get(group_and_kind(document.data))
        is_served = crd and version_of(document.data) in crd.served_versions
        return UserObject.of(document, crd, grouping) if crd and is_served and metadata_of(document.data) else None

    found.shipped = list(filter(None, map(parse, shipped)))
    shipped_keys, groups = {one.key for one in found.shipped}, {group for group, _ in by_kind}
    # What cannot be read is reported when the objects are checked.
    with contextlib.suppress(SeatrialError):
        if state.objects is not None:
            async for source in state.objects.stream(Scenario(replace(state, summary=summary), [])):
                one = parse(source.document) if _is_to_be_created(source, groups) else None
                if one is None or one.key in shipped_keys or content_of(one.manifest) in contents[one.key]:
                    continue
                versions = contents[one.key]
                versions.append(content_of(one.manifest))
                # Two overlays can hold one object in two forms, which one server can only hold under two names.
                if len(versions) > 1:
                    one.manifest["metadata"]["name"] = f"{one.key.name}-{len(versions)}"
                found.given.append(one)
    numbers: Counter[str | None] = Counter()
    for part in (*state.summary.unrendered, *summary.unrendered):
        if kinds := sorted(part.kinds & {kind for _, kind in by_kind}):
            numbers[part.location.file] += 1
            found.unrendered.append(unrendered_finding(part, kinds, numbers[part.location.file]))
    return found


def _is_to_be_created(source: SourceObject, groups: Collection[str]) -> bool:
    is_view = source.role in (ObjectRole.OWNER_VIEW, ObjectRole.LAST_APPLIED)
    data = source.document.data
    return not (is_view or metadata_of(data).get("deletionTimestamp") or _is_made_by_operator(data, groups))


def _is_made_by_operator(data: Json, groups: Collection[str]) -> bool:
    """The operators make such an object again themselves, once its owner is there."""
    owners = map(as_dict, metadata_of(data).get("ownerReferences") or [])
    return any(one.get("controller") and split_api_version(str(one.get("apiVersion")))[0] in groups for one in owners)


async def load_objects(operators: OperatorSandbox, objects: Sequence[UserObject]) -> dict[ObjectId, str]:
    """Creates each through the old webhooks, and returns the server's reason for each that it refused."""
    for namespace in sorted({one.key.namespace for one in objects}):
        await operators.create_namespace(namespace)
    refused: dict[ObjectId, str] = {}

    async def create(one: UserObject) -> None:
        path = one.resource.path(one.key.namespace)
        reply = await operators.client.request("POST", path, one.manifest, params={"fieldManager": "kubectl"})
        if reply.ok or reply.status == 409:
            refused.pop(one.key, None)
        else:
            refused[one.key] = reply.message

    # A webhook may refuse an object until another, to which it refers, is there.
    while objects:
        await for_each(objects, create)
        objects = [one for one in objects if one.key in refused] if len(refused) < len(objects) else []
    return refused


async def ask_webhooks(client: Client, objects: Iterable[UserObject]) -> dict[ObjectId, Denial]:
    """Tries to edit each object and to create it again. Returns what a webhook said to each that it refused."""
    webhooks = [hook for hook in (await read_admission(client)).hooks if hook.kind.endswith("WebhookConfiguration")]
    denied: dict[ObjectId, Denial] = {}

    async def ask(one: UserObject) -> None:
        namespace, name = one.key.namespace, one.key.name
        path = one.resource.path(namespace, name)
        reply = await client.request("PATCH", path, _TOUCH, params=_DRY_RUN, content_type=MERGE_PATCH)
        is_of_edit = _is_from_webhook(reply)
        if not is_of_edit:
            # Admission comes before the server finds that the name is taken.
            reply = await client.request("POST", one.resource.path(namespace), one.manifest, params=_DRY_RUN)
        if _is_from_webhook(reply):
            denied[one.key] = Denial(reply.message, is_of_edit)

    await for_each((one for one in objects if any(hook.rules_for(one.resource) for hook in webhooks)), ask)
    return denied


def _is_from_webhook(reply: Response) -> bool:
    return not reply.ok and server_errors.is_from_admission_webhook(reply.message)


class AlteredFields(NamedTuple):
    lost: list[FieldPath]
    changed: list[FieldPath]

    def explains(self, path: FieldPath, is_loss: bool) -> bool:
        """A value that is only changed today, as by a mutating webhook, is still there to be lost."""
        altered = self.lost if is_loss else [*self.lost, *self.changed]
        return any(overlaps(one, path) and len(one) <= len(path) for one in altered)


async def altered_fields(client: Client, objects: Iterable[UserObject]) -> dict[ObjectId, AlteredFields]:
    """Returns the fields that do not read back as they were written, for each object behind a conversion webhook."""
    altered = {}

    async def compare(one: UserObject) -> None:
        reply = await client.request("GET", one.resource.path(one.key.namespace, one.key.name), retries=NO_RETRIES)
        if reply.ok and (diff := Diff(one.manifest, reply.body)).removed_or_changed:
            altered[one.key] = AlteredFields(diff.removed, diff.changed)

    await for_each((one for one in objects if one.crd.has_webhook), compare)
    return altered


async def read_config(options: OperatorOptions, known: Iterable[Json]) -> list[Json]:
    """Returns the ConfigMaps in the user's files, and the Secrets that the user names, which may be among `known`."""
    found: dict[ObjectRef, Json] = {}
    wanted = [ObjectRef("v1", "Secret", *name.split("/")) for name in options.secrets]

    def take(data: Json, takes_config_maps: bool = False) -> None:
        data = in_namespace(data, metadata_of(data).get("namespace") or "default")
        ref = ObjectRef.of(data)
        if ref in wanted or (takes_config_maps and (ref.api_version, ref.kind) == ("v1", "ConfigMap") and ref.name):
            found.setdefault(ref, as_manifest(data))

    async def search(source: ManifestSource, takes_config_maps: bool) -> None:
        if source.form is not SourceForm.CLUSTER:
            for document, _ in read_manifests(source, options.reading, SourceSummary()):
                if not skip_encrypted(document, SourceSummary()):
                    take(document.data, takes_config_maps)
            return
        async with client_for(source, options.reading) as client:
            for ref in wanted:
                if ref not in found and (live := await ObjectClient(client).get(ref)):
                    take(live)

    for source in options.resources:
        await search(source, takes_config_maps=True)
    for data in known:
        take(data)
    for source in options.others:
        if set(wanted) - found.keys():
            await search(source, takes_config_maps=False)
    if missing := [ref for ref in wanted if ref not in found]:
        fix = "give its unencrypted manifest, or its cluster, with --resources"
        raise SeatrialError(f"--secret names the {missing[0]}, which no source has; {fix}")
    return list(found.values())
