"""Asks about many objects in one request, by making them the embedded resources of a single object.

A pass is final. Whatever does not pass is asked about by itself, so a doubt here costs time and never an answer.
"""

import re
from collections.abc import Mapping

import orjson

from seatrial.kube.resources import Resource
from seatrial.model.crd import API_VERSION, KIND, Crd
from seatrial.model.document import Json, mapping
from seatrial.model.paths import value_at
from seatrial.sandbox import install
from seatrial.sandbox.mirror import mirror, without_descriptions
from seatrial.sandbox.session import Sandbox
from seatrial.sandbox.specimen import has_plain_identity
from seatrial.schema import nodes

_MOST_BYTES = 1024 * 1024
_MEMBER = re.compile(r"\bseatrialmember(\d+)\b")


class Screen:
    """For one version of one CRD."""

    def __init__(self, sandbox: Sandbox, crd: Crd, version: str) -> None:
        self._sandbox, self._crd, self._version = sandbox, crd, version
        self._resource = Resource(f"{sandbox.unique_name()}.seatrial.dev", "v1", "batches")
        self._is_usable: bool | None = None

    async def passing(self, manifests: Mapping[int, Json]) -> set[int]:
        """The keys of those that a create would accept, if it did not ignore their status."""
        if self._is_usable is None:
            self._is_usable = await self._install()
        members = {
            key: orjson.Fragment(encoded)
            for key, manifest in manifests.items()
            if self._is_usable and self._fits(manifest) and len(encoded := orjson.dumps(manifest)) < _MOST_BYTES
        }
        return await self._passing(members)

    async def _passing(self, members: dict[int, orjson.Fragment]) -> set[int]:
        while members:
            named = {f"seatrialmember{key}": member for key, member in members.items()}
            head = {"apiVersion": self._resource.api_version, "kind": "Batch", "metadata": {"name": "batch"}}
            body, blamed = orjson.dumps(head | {"members": named}), set()
            if len(body) < 2 * _MOST_BYTES:
                params = {"dryRun": "All", "fieldValidation": "Ignore"}
                reply = await self._sandbox.ask("POST", self._resource.path("seatrial"), body, params=params)
                if reply.ok:
                    return set(members)
                blamed = members.keys() & set(map(int, _MEMBER.findall(reply.message)))
            if not blamed and len(members) > 1:
                entries = list(members.items())
                return await self._passing(dict(entries[::2])) | await self._passing(dict(entries[1::2]))
            # Some errors keep the server from looking for others, so the rest are asked about again.
            members = {key: member for key, member in members.items() if blamed and key not in blamed}
        return set()

    def _fits(self, manifest: Json) -> bool:
        """An embedded resource may have any name, and has no scale subresource to check it."""
        scale = mapping(self._crd.subresources(self._version).get("scale"))
        found = {key: value_at(manifest, tuple(str(path).split(".")[1:])) for key, path in scale.items() if path}
        selector = found.pop("labelSelectorPath", None)
        are_counts = all(value is None or (type(value) is int and 0 <= value < 2**31) for value in found.values())
        return has_plain_identity(manifest) and are_counts and isinstance(selector, str | None)

    async def _install(self) -> bool:
        if not (await install.try_create(self._sandbox, mirror(self._crd))).ok:
            return False
        member = nodes.as_root(without_descriptions(self._crd.schema(self._version))) | {"type": "object"}
        members = {"type": "object", "additionalProperties": member, nodes.MAP_TYPE: "atomic"}
        schema = {"openAPIV3Schema": {"type": "object", "properties": {"members": members}}}
        spec = {
            "group": self._resource.group,
            "scope": "Namespaced",
            "names": {"kind": "Batch", "plural": self._resource.plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        metadata = {"name": f"{self._resource.plural}.{self._resource.group}"}
        # A create would be refused for the estimated cost of running each CEL rule on a whole batch.
        await install.restore(
            self._sandbox, {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
        )
        return True
