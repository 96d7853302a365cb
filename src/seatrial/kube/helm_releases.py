"""Reads and writes Helm's own records of a release. They hold its values, so nothing of them is kept or shown."""

import base64
import gzip
import io
import json
import re
import zlib
from dataclasses import dataclass, field

import orjson

from seatrial.kube.client import METADATA_LIST, Client
from seatrial.kube.resources import Resource
from seatrial.model import crd as crds
from seatrial.model import limits
from seatrial.model.document import (
    RELEASE_NAME,
    RELEASE_NAMESPACE,
    Json,
    ObjectRef,
    as_dict,
    canonical,
    digest_of,
    metadata_of,
)
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.reading import parse

SECRETS = Resource("", "v1", "secrets")
# Helm keeps its records in one of these. Only a release that is kept in Secrets can be upgraded.
DRIVERS = (SECRETS, Resource("", "v1", "configmaps"))
_SEPARATOR = re.compile(r"^(---[ \t]*(?:#.*)?\r?\n)", re.MULTILINE)
_LEADING_COMMENTS = re.compile(r"(?:#.*\n)*")
# A repaired document keeps its earlier text in this comment. So that text never leaves Helm's record, and goes along
# when Helm copies the record for a rollback.
_ORIGINAL = "# Repaired by Seatrial. It was: "
_ORIGINAL_LINE = re.compile(rf'^{re.escape(_ORIGINAL)}(".*")\n', re.MULTILINE)


class DamagedRecordError(SeatrialError):
    """It never says what is wrong, since a parser's words can quote the record."""

    def __init__(self, record: str) -> None:
        super().__init__(f"Helm's record {record} cannot be decoded; restore it from a backup, or delete it")


@dataclass(frozen=True)
class Revision:
    namespace: str
    release: str
    number: int
    status: str
    # These say which object holds the record.
    name: str
    driver: Resource

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.release}"

    @property
    def is_pending(self) -> bool:
        return self.status.startswith("pending")

    @property
    def is_under_way(self) -> bool:
        """Helm is working on the release, or was killed while it did."""
        return self.is_pending or self.status == "uninstalling"

    @property
    def ref(self) -> ObjectRef:
        return ObjectRef("v1", "Secret" if self.driver == SECRETS else "ConfigMap", self.namespace, self.name)

    @property
    def path(self) -> str:
        return self.driver.path(self.namespace, self.name)

    async def read(self, client: Client) -> Json:
        return decode_release(await client.get(self.path))


@dataclass(frozen=True)
class ReleaseManifests:
    """What a release consists of, with the CRDs that Helm manages. It may hold Secrets."""

    manifests: list[Json] = field(default_factory=list, repr=False)
    hooks: list[Json] = field(default_factory=list, repr=False)

    def hooks_at(self, *events: str) -> list[Json]:
        """Helm deletes each of them before it creates it, but never a CRD."""
        return [one for one in self.hooks if one["kind"] != crds.KIND and set(events) & hook_events(one)]


async def revisions(
    client: Client, namespace: str | None, release: str | None, driver: Resource = SECRETS
) -> list[Revision]:
    """Returns a release's history, oldest first. With no `release`, it returns the deployed revision of each."""
    found = await _list(client, driver, namespace, f"name={release}" if release else "status=deployed")
    return sorted(found, key=lambda revision: revision.number)


async def current_revisions(client: Client, driver: Resource, namespace: str | None) -> list[list[Revision]]:
    """Returns the current revisions of each release that is installed."""
    histories: dict[str, list[Revision]] = {}
    for revision in sorted(await _list(client, driver, namespace, "status!=superseded"), key=lambda one: one.number):
        histories.setdefault(revision.key, []).append(revision)
    return [current_of(history) for _, history in sorted(histories.items()) if history[-1].status != "uninstalled"]


def current_of(history: list[Revision]) -> list[Revision]:
    """Returns the deployed revision and the newest, since an upgrade starts from one of them."""
    return [one for one in history if one is history[-1] or one.status == "deployed"]


async def _list(client: Client, driver: Resource, namespace: str | None, selector: str) -> list[Revision]:
    found, params = [], {"labelSelector": f"owner=helm,{selector}"}
    async for item in client.items(driver.path(namespace), params=params, accept=METADATA_LIST):
        metadata, labels = item["metadata"], item["metadata"]["labels"]
        if "name" in labels and labels.get("version", "").isdecimal():
            number, status = int(labels["version"]), labels.get("status", "")
            found.append(Revision(metadata["namespace"], labels["name"], number, status, metadata["name"], driver))
    return found


def last_deployed(history: list[Revision]) -> Revision | None:
    return next((one for one in reversed(history) if one.status == "deployed"), None)


def decode_release(holder: Json) -> Json:
    """Returns the record in a Secret or a ConfigMap of Helm's. Raises DamagedRecordError."""
    damaged = DamagedRecordError(f"in the {ObjectRef.of({'apiVersion': 'v1'} | holder)}")
    try:
        packed = base64.b64decode(holder["data"]["release"])
        if holder["kind"] == "Secret":
            packed = base64.b64decode(packed)
        if packed[:2] == b"\x1f\x8b":
            packed = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(limits.FILE_BYTES)
        record = orjson.loads(packed)
        texts = [part.get("manifest") or "" for part in (record, *(record.get("hooks") or []))]
    except (ValueError, KeyError, TypeError, AttributeError, OSError, EOFError, zlib.error):
        raise damaged from None
    if not all(isinstance(text, str) for text in texts):
        raise damaged
    return dict(record)


def encode_release(holder: Json, record: Json) -> Json:
    """Returns the Secret or the ConfigMap with this record in it."""
    content = base64.b64encode(gzip.compress(orjson.dumps(record)))
    # Helm encodes its record, and a Secret encodes that again.
    if holder["kind"] == "Secret":
        content = base64.b64encode(content)
    return holder | {"data": as_dict(holder.get("data")) | {"release": content.decode()}}


def hook_events(data: Json) -> set[str]:
    written = as_dict(metadata_of(data).get("annotations")).get("helm.sh/hook")
    return {event.strip().lower() for event in str(written).split(",")} if written else set()


def description_of(record: Json) -> str:
    return str(as_dict(record.get("info")).get("description"))


def manifests_of(record: Json) -> ReleaseManifests:
    hooks = [data for hook in record.get("hooks") or [] for data in objects_in(hook.get("manifest") or "", record)]
    return ReleaseManifests(objects_in(record.get("manifest") or "", record), hooks)


def objects_in(text: str, record: Json) -> list[Json]:
    """`text` is any part of the record's manifests. Raises DamagedRecordError."""
    try:
        return [document.data for document in parse(text, "Helm", allow_joined=True) if document.is_manifest]
    except InputError:
        raise DamagedRecordError(f"of revision {record.get('version')} of the release {record.get('name')}") from None


def parts_of(manifest: str) -> list[str]:
    """Returns its documents and the lines between them, which together are the manifest again."""
    return _SEPARATOR.split(manifest)


def as_repaired(document: str, text: str) -> str:
    """Returns `text` as the document that takes the place of this one. Tools read Helm's comment on the first line."""
    comments = _LEADING_COMMENTS.match(_ORIGINAL_LINE.sub("", document))
    return f"{comments[0] if comments else ''}{_ORIGINAL}{json.dumps(document)}\n{text}"


def before_repair(document: str) -> str | None:
    """Returns the document as it was before its last repair, if it has had one."""
    found = _ORIGINAL_LINE.search(document)
    try:
        return str(json.loads(found[1])) if found else None
    except ValueError:
        return None


def fingerprint(record: Json) -> str:
    """Returns a digest that is the same for a revision, for a rollback to it, and after a repair of it."""
    manifest = record.get("manifest") and "".join(map(_as_rendered, parts_of(record["manifest"])))
    return digest_of(canonical([manifest, as_dict(record.get("config"))]))


def _as_rendered(document: str) -> str:
    while (earlier := before_repair(document)) is not None:
        document = earlier
    return document


def with_release_metadata(data: Json, namespace: str, release: str) -> Json:
    """Adds the label and the annotations without which Helm refuses to take an object over."""
    metadata = data["metadata"]
    labels = as_dict(metadata.get("labels")) | {"app.kubernetes.io/managed-by": "Helm"}
    annotations = as_dict(metadata.get("annotations")) | {RELEASE_NAME: release, RELEASE_NAMESPACE: namespace}
    return data | {"metadata": metadata | {"labels": labels, "annotations": annotations}}


async def mark_failed(client: Client, revision: Revision) -> None:
    secret = await client.get(revision.path)
    failed = _as_failed(secret, decode_release(secret), "Interrupted")
    (await client.request("PUT", revision.path, failed, idempotent=True)).require(f"edit {revision.ref}")


async def add_failed(client: Client, last: Revision, manifest: str, description: str) -> None:
    """Adds a revision that is like `last`, but for its manifest."""
    secret, number = await client.get(last.path), last.number + 1
    labels = secret["metadata"]["labels"] | {"version": str(number)}
    metadata = {"name": f"{last.name.rpartition('.')[0]}.v{number}", "labels": labels}
    record = decode_release(secret) | {"version": number, "manifest": manifest}
    added = _as_failed(secret | {"metadata": metadata}, record, description)
    (await client.request("POST", SECRETS.path(last.namespace), added)).require(f"add a revision to {last.release}")


def _as_failed(secret: Json, record: Json, description: str) -> Json:
    record = record | {"info": record["info"] | {"status": "failed", "description": description}}
    metadata = secret["metadata"] | {"labels": secret["metadata"]["labels"] | {"status": "failed"}}
    return encode_release(secret | {"metadata": metadata}, record)
