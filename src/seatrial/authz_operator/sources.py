"""Reads what a spec refers to, and says in one digest what has been declared."""

import base64
import hashlib
import io
import posixpath
import tarfile
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp

from seatrial.authz.decisions import json_digest
from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.names import RESOURCES
from seatrial.authz_operator.spec import Bundle, ServiceSpec, Source
from seatrial.kube.client import JSON, METADATA_ONLY, Client
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.model.limits import MIB

Files = dict[str, bytes]
UNPACKED_BYTES = 32 * MIB
# A change of these fields takes effect at once, with no new revision.
_NOT_OF_A_REVISION = {"replicas", "promote", "adopt", "paused", "rollout"}


class SourceRef(NamedTuple):
    kind: str
    name: str


class SourceContent(NamedTuple):
    files: Files
    # Goes into the digest of a Secret, so that nobody who cannot read the Secret can test a guess against it.
    salt: str = ""

    @property
    def digest(self) -> str:
        return json_digest([self.salt, files_digest(self.files)])


def files_digest(files: Files) -> str:
    return json_digest({name: hashlib.sha256(content).hexdigest() for name, content in files.items()})


def files_of(data: Json, kind: str) -> Files:
    if kind == "Secret":
        return {name: base64.b64decode(value) for name, value in (data.get("data") or {}).items()}
    binary = {name: base64.b64decode(value) for name, value in (data.get("binaryData") or {}).items()}
    return {name: text.encode() for name, text in (data.get("data") or {}).items()} | binary


def credentials(spec: ServiceSpec) -> list[SourceRef]:
    """Returns the Secrets that pods and the operator use."""
    return [SourceRef("Secret", part.secret) for part in (spec.env, spec.token, spec.tls, spec.datastore) if part]


def copied_volumes(spec: ServiceSpec) -> dict[str, SourceRef]:
    """Returns the ConfigMaps and Secrets that are copied into a revision, by the names of their volumes.

    OPA and Cerbos decide by the files that they read, so an edit must not reach them without a comparison. The other
    engines decide by their datastore, and their volumes stay live, so that its certificates can be renewed.
    """
    mounted = {mount.name for mount in spec.pod.mounts} if spec.engine in ("opa", "cerbos") else set()
    copied = {}
    for volume in spec.pod.volumes:
        if volume.name in mounted and volume.config_map:
            copied[volume.name] = SourceRef("ConfigMap", volume.config_map.name)
        elif volume.name in mounted and volume.secret:
            copied[volume.name] = SourceRef("Secret", volume.secret.secret_name)
    return copied


def references(spec: ServiceSpec) -> list[SourceRef]:
    sources = [spec.policy, spec.decisions, *([spec.spicedb.update_graph] if spec.spicedb else [])]
    found = [*credentials(spec), *filter(None, [*map(_reference, sources), _migration_secret(spec)])]
    return list(dict.fromkeys([*found, *copied_volumes(spec).values()]))


def _reference(source: Source) -> SourceRef | None:
    if source.config_map:
        return SourceRef("ConfigMap", source.config_map)
    secret = source.bundle.secret if source.bundle else source.secret
    return SourceRef("Secret", secret) if secret else None


def _migration_secret(spec: ServiceSpec) -> SourceRef | None:
    secret = spec.datastore and spec.datastore.migration.secret
    return SourceRef("Secret", secret) if secret else None


@dataclass(frozen=True, repr=False)
class DeclaredSources:
    spec: ServiceSpec
    # The content is None for a source that does not exist.
    contents: dict[SourceRef, SourceContent | None]
    # `download` fills this, by digest.
    archives: dict[str, bytes]

    @property
    def declared(self) -> str:
        """The digest must be the same in every release, or upgrading Seatrial would start a rollout."""
        return self._digest(_NOT_OF_A_REVISION, [])

    @property
    def lasting(self) -> str:
        """This stays the same when only the requests change, or the certificate is renewed."""
        spec = self.spec
        requests = None if spec.decisions == spec.policy else _reference(spec.decisions)
        certificate = SourceRef("Secret", spec.tls.secret) if spec.tls else None
        return self._digest(_NOT_OF_A_REVISION | {"decisions"}, [requests, certificate])

    def _digest(self, without_fields: set[str], without_sources: list[SourceRef | None]) -> str:
        spec = self.spec.model_dump(by_alias=True, exclude_defaults=True, exclude=without_fields)
        kept = {key: content for key, content in self.contents.items() if key not in without_sources}
        contents = {"/".join(key): content and content.digest for key, content in kept.items()}
        return json_digest({"format": 1, "spec": spec, "sources": contents})

    def content(self, reference: SourceRef) -> SourceContent:
        if (content := self.contents[reference]) is None:
            raise RefusedError("SourceMissing", f"{reference.kind} {reference.name} does not exist.")
        return content

    def value(self, secret: str, key: str) -> bytes:
        if not (value := self.content(SourceRef("Secret", secret)).files.get(key)):
            raise RefusedError("SourceMissing", f"Secret {secret} has no {key}.")
        return value

    def files(self, source: Source) -> Files:
        if source.bundle:
            return _unpacked(self.archives[source.bundle.digest], source.bundle.url)
        return self.content(_reference(source) or SourceRef("", "")).files

    async def download(self) -> None:
        spec = self.spec
        for source in (spec.policy, spec.decisions, spec.spicedb and spec.spicedb.update_graph):
            if source and (bundle := source.bundle) and bundle.digest not in self.archives:
                token = self.value(bundle.secret, "token").decode(errors="replace").strip() if bundle.secret else ""
                self.archives[bundle.digest] = await _download(bundle, token)


async def read_sources(client: Client, namespace: str, spec: ServiceSpec) -> DeclaredSources:
    contents: dict[SourceRef, SourceContent | None] = {}
    for reference in references(spec):
        # The operator never reads a migration's credentials. It only notices that they changed.
        is_metadata_only = reference == _migration_secret(spec) and reference not in credentials(spec)
        path = RESOURCES[reference.kind].path(namespace, reference.name)
        reply = await client.request("GET", path, accept=METADATA_ONLY if is_metadata_only else JSON)
        if reply.status == 404:
            contents[reference] = None
            continue
        data = reply.require(f"read {reference.kind} {reference.name}")
        salt = data["metadata"]["resourceVersion" if is_metadata_only else "uid"] if reference.kind == "Secret" else ""
        contents[reference] = SourceContent(files_of(data, reference.kind), salt)
    return DeclaredSources(spec, contents, {})


async def _download(bundle: Bundle, token: str) -> bytes:
    content, headers = bytearray(), {"Authorization": f"Bearer {token}"} if token else {}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(60), auto_decompress=False, trust_env=True) as session,
            session.get(bundle.url, headers=headers | {"Accept-Encoding": "identity"}) as response,
        ):
            if response.status != 200:
                raise SeatrialError(f"could not download {bundle.url}: HTTP {response.status}")
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > MIB:
                    raise RefusedError("TooLarge", f"{bundle.url} is larger than 1 MiB, which a revision can hold.")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise SeatrialError(f"could not download {bundle.url}: {type(error).__name__}") from None
    if (found := json_digest(bytes(content))) != bundle.digest:
        raise RefusedError("DigestMismatch", f"{bundle.url} has the digest {found}, not {bundle.digest}.")
    return bytes(content)


def gunzipped(content: bytes, name: str) -> bytes:
    try:
        plain = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(content, UNPACKED_BYTES + 1)
    except zlib.error:
        raise RefusedError("InvalidSource", f"{name} is not compressed with gzip.") from None
    if len(plain) > UNPACKED_BYTES:
        raise RefusedError("TooLarge", f"{name} unpacks to more than {UNPACKED_BYTES // MIB} MiB.")
    return plain


def _unpacked(archive: bytes, url: str) -> Files:
    files = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(gunzipped(archive, url)), mode="r:") as members:
            for member in members:
                name = posixpath.normpath(member.name).lstrip("/")
                if name.startswith("..") or member.issparse() or not (member.isfile() or member.isdir()):
                    raise RefusedError("InvalidSource", f"{url} holds {name}, which is not a file inside the bundle.")
                if stream := members.extractfile(member):
                    files[name] = stream.read()
    except tarfile.TarError:
        raise RefusedError("InvalidSource", f"{url} is not a .tar.gz archive.") from None
    return files
