"""Takes one CRD through its upgrade in the sandbox: first the old one, then the new one over it."""

import contextlib
import enum
from functools import cached_property

import orjson

from seatrial.kube.causes import Cause, PublicText, causes
from seatrial.kube.response import Response
from seatrial.model.crd import Crd
from seatrial.model.document import Json
from seatrial.model.errors import InputError, SeatrialError
from seatrial.model.managed_fields import version_of
from seatrial.sandbox.session import LARGEST_WRITE, SandboxSession
from seatrial.sandbox.webhook_proxy import WebhookProxy
from seatrial.schema.cel.proof import widened_rules
from seatrial.schema.crd_validation import keeps_legacy_fields
from seatrial.validation.sandbox_crd import UnusableCrdError, restore_crd, sandbox_crd, try_create, update_crd
from seatrial.validation.sandbox_object import SandboxObject, storable_name, without_status

# This leaves room for the key, and for what the server adds.
_LARGEST_OBJECT = LARGEST_WRITE - 64 * 1024


class CrdUpdateResult(enum.Enum):
    UPDATED = enum.auto()
    # Objects that were stored before cannot be asked about: there was no old CRD, or the update was refused.
    INSTALLED_AFRESH = enum.auto()
    NOT_INSTALLED = enum.auto()


class CrdUpgrade:
    def __init__(
        self, sandbox: SandboxSession, old: Crd | None, new: Crd | None, proxy: WebhookProxy | None = None
    ) -> None:
        self.sandbox, self.old, self.new = sandbox, old, new
        self.proxy = proxy if proxy and any(proxy.converts(crd) for crd in (old, new) if crd) else None
        self.outcome = CrdUpdateResult.NOT_INSTALLED
        # This is the server's answer to the new CRD, if it refused it.
        self.refusal: Response | None = None

    @property
    def has_webhook(self) -> bool:
        return any(crd.has_webhook for crd in (self.old, self.new) if crd)

    @cached_property
    def can_be_refused(self) -> bool:
        if not (self.old and self.new):
            return bool(self.new)
        return self._as_update(self.old, self.new) != self._old_copy

    async def install_old(self) -> None:
        """A cluster can hold a CRD that today's server would refuse, so only one that cannot work is an error."""
        if not self.old:
            return
        reply = await try_create(self.sandbox, self._old_copy)
        if reply.ok or reply.status == 422:
            with contextlib.suppress(UnusableCrdError):
                await restore_crd(self.sandbox, self._old_copy, self.old.stored_versions)
                return
        start = self.old.origin.start
        raise InputError(start.file or str(start), start.line, f"the old CRD cannot be installed: {reply.message}")

    async def install_new(self, is_needed: bool = True) -> None:
        """Unless it `is_needed` for objects, the server is only asked what it would say."""
        if not self.new:
            return
        if not self.can_be_refused:
            self.outcome = CrdUpdateResult.UPDATED
            return
        if self.old:
            reply = await update_crd(self.sandbox, self._as_update(self.old, self.new), is_dry_run=not is_needed)
            if reply.ok:
                self.outcome = CrdUpdateResult.UPDATED
                return
            self.refusal = reply
        fresh = self._copy_of(self.new)
        reply = await try_create(self.sandbox, fresh)
        if not reply.ok:
            self.refusal = self.refusal or reply
            return
        self.outcome = CrdUpdateResult.INSTALLED_AFRESH
        if is_needed:
            await restore_crd(self.sandbox, fresh)

    def new_object(self, manifest: Json, namespace: str | None) -> SandboxObject:
        """Gives an object a namespace of its own. `namespace` is the real one, which a webhook gets to see."""
        crd = self.old or self.new
        assert crd
        sandbox_object = SandboxObject(self.sandbox, crd, self.sandbox.unique_name(), storable_name(manifest))
        if self.proxy:
            self.proxy.namespaces[sandbox_object.namespace] = (namespace or "default") if crd.namespaced else None
        return sandbox_object

    async def restore(self, sandbox_object: SandboxObject, crd: Crd, data: Json) -> None:
        """A read shows an object at the version that was asked for, but etcd holds it at one that was stored."""
        storage, is_stored_version = crd.storage_version, version_of(data) in crd.stored_versions
        if not (is_stored_version or crd.has_webhook):
            data = data | {"apiVersion": f"{crd.group}/{storage}"}
        await sandbox_object.restore(data)
        if not is_stored_version and crd.has_webhook and self.proxy and storage in crd.served_versions:
            converted = await sandbox_object.read(storage)
            if converted.ok:
                await sandbox_object.restore(converted.body)

    async def store_refused(self, sandbox_object: SandboxObject, crd: Crd, manifest: Json) -> Response:
        """Stores a manifest as a create would if nothing validated it. The server still prunes and defaults it."""
        version = version_of(manifest)
        await sandbox_object.restore(without_status(manifest) if "status" in crd.subresources(version) else manifest)
        read = await sandbox_object.read(version)
        if not read.ok:
            return read
        await self.restore(sandbox_object, crd, read.body)
        return read if version == crd.storage_version else await sandbox_object.read(version)

    def causes(self, reply: Response, data: Json) -> list[Cause]:
        if self.proxy:
            self.proxy.require_reached()
        if reply.status == 404:
            raise SeatrialError(f"the sandbox lost an object or its CRD: {reply.message}")
        return causes(reply, data, self._public_text)

    @cached_property
    def old_cel_rules(self) -> frozenset[str]:
        return PublicText([self.old] if self.old else []).cel_sources

    @cached_property
    def widened_cel_rules(self) -> dict[str, frozenset[str]]:
        """These are the new rules that only allow more than the old ones, by version."""
        old, new = self.old, self.new
        if not (old and new):
            return {}
        return {name: widened_rules(old.schema(name), new.schema(name)) for name in old.versions.keys() & new.versions}

    @cached_property
    def _public_text(self) -> PublicText:
        return PublicText(crd for crd in (self.new, self.old) if crd)

    @cached_property
    def _old_copy(self) -> Json:
        assert self.old
        return self._copy_of(self.old)

    def _copy_of(self, crd: Crd, installed: Json | None = None) -> Json:
        client_config = self.proxy.client_config(crd) if self.proxy and crd.has_webhook else None
        return sandbox_crd(crd, client_config, installed)

    def _as_update(self, old: Crd, new: Crd) -> Json:
        update = self._copy_of(new, self._old_copy)
        if old.spec["scope"] != new.spec["scope"]:
            update["spec"]["scope"] = "Cluster"
        if keeps_legacy_fields(old, new):
            update["spec"]["preserveUnknownFields"] = True
        return update


def can_be_stored(refusal: Response, manifest: Json) -> bool:
    """Says whether the server could decode an object that it refuses, and etcd would take it."""
    return refusal.status == 422 and len(orjson.dumps(manifest)) < _LARGEST_OBJECT


def version_to_use(new: Crd, version: str) -> str:
    """Returns the version at which a client of `version` reaches its objects after the upgrade."""
    return version if version in new.served_versions else next(iter(new.served_versions), version)
