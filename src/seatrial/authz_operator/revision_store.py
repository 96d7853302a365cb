"""Stores revisions in Secrets, and trusts one only if it has the digest that the status names."""

import base64

from seatrial.authz_operator.desired import named
from seatrial.authz_operator.errors import BlockedError
from seatrial.authz_operator.names import baseline_name, renewal_name
from seatrial.authz_operator.owned_objects import OwnedObjects, not_owned
from seatrial.authz_operator.revision import (
    RevisionData,
    ServiceRevision,
    read_revision,
    read_revision_data,
    record_name,
)
from seatrial.authz_operator.sources import Files, files_digest, files_of
from seatrial.authz_operator.status import RevisionRef


class RevisionLostError(BlockedError):
    def __init__(self, ref: RevisionRef, secret: str) -> None:
        super().__init__(
            "RevisionLost",
            f"Secret {secret}, a copy of {ref.label}, is gone or was "
            "replaced. Its pods are left as they are, and nothing is rolled out. "
            "Restore the Secret, or declare that revision again.",
        )
        self.revision = ref.revision


class RevisionStore:
    """Only templates stay in memory. Policy, requests and credentials are read when they are needed."""

    def __init__(self, objects: OwnedObjects, service: str) -> None:
        self._objects, self._service = objects, service
        self._verified: dict[str, tuple[list[str], ServiceRevision]] = {}

    def names(self, ref: RevisionRef) -> tuple[str, str]:
        return record_name(self._service, ref.revision), ref.deployment

    async def revision(self, ref: RevisionRef) -> ServiceRevision:
        cached = [self._objects.cached("Secret", name) for name in self.names(ref)]
        versions = [secret["metadata"]["resourceVersion"] if secret else "" for secret in cached]
        if ref.revision not in self._verified or self._verified[ref.revision][0] != versions:
            self._verified[ref.revision] = versions, (await self.read(ref)).revision
        return self._verified[ref.revision][1]

    async def read(self, ref: RevisionRef) -> RevisionData:
        record_secret, files_secret = self.names(ref)
        if (record := await self._intact(record_secret, ref.revision)) is None:
            raise RevisionLostError(ref, record_secret)
        if (files := await self._intact(files_secret, read_revision(record).files)) is None:
            raise RevisionLostError(ref, files_secret)
        renewed = await self._intact(renewal_name(self._service, ref.renewal), ref.renewal) if ref.renewal else None
        return read_revision_data(record, renewed or files)

    async def store(self, data: RevisionData) -> None:
        await self._store(data.revision.deployment, data.files)
        await self._store(record_name(self._service, data.digest), data.record)

    async def store_renewal(self, ref: RevisionRef, files: Files) -> str:
        """Returns the digest of `files`, or nothing if they are the revision's own."""
        if (digest := files_digest(files)) == (await self.revision(ref)).files:
            return ""
        await self._store(renewal_name(self._service, digest), files)
        return digest

    async def store_baseline(self, files: Files) -> str:
        """Replaces the answers from before a migration, and returns their digest."""
        await self._store(baseline_name(self._service), files)
        return files_digest(files)

    async def read_baseline(self, digest: str) -> Files | None:
        return await self._intact(baseline_name(self._service), digest)

    async def restore(self, ref: RevisionRef, data: RevisionData) -> list[str]:
        """Puts back those Secrets of `ref` that `data` has exactly, and returns their names."""
        record_secret, files_secret = self.names(ref)
        exact = {files_secret: data.files} if data.revision.deployment == ref.deployment else {}
        exact |= {record_secret: data.record} if data.digest == ref.revision else {}
        return [name for name, files in exact.items() if await self._store(name, files)]

    def keep_only(self, refs: list[RevisionRef]) -> None:
        self._verified = {ref.revision: self._verified[ref.revision] for ref in refs if ref.revision in self._verified}

    async def _intact(self, name: str, digest: str) -> Files | None:
        secret = await self._objects.fetch("Secret", name)
        if secret is None:
            return None
        if files_digest(files := files_of(secret, "Secret")) == digest:
            return files
        # A pod that restarted would load it.
        if self._objects.owns(secret):
            await self._objects.delete("Secret", secret)
        return None

    async def _store(self, name: str, files: Files) -> bool:
        if await self._intact(name, files_digest(files)) is not None:
            return False
        if await self._objects.fetch("Secret", name):
            raise not_owned("Secret", name)
        data = {key: base64.b64encode(content).decode() for key, content in files.items()}
        await self._objects.create(named("Secret", name, immutable=True, data=data))
        return True
