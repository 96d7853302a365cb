"""What a pod reads from the cluster: its variables, and the files of its Secret, ConfigMap and projected volumes."""

import base64
import decimal
import itertools
import json
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from seatrial.kube.client import Client
from seatrial.kube.resources import Resource
from seatrial.model.document import Json, as_dict
from seatrial.model.paths import value_at
from seatrial.pods.status import CannotRunError, Limits

TOKEN_VOLUME = "kube-api-access.seatrial"
TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"

_RESOURCES = {
    "Secret": Resource("", "v1", "secrets"),
    "ConfigMap": Resource("", "v1", "configmaps"),
    "ServiceAccount": Resource("", "v1", "serviceaccounts"),
}
_FILE_VOLUMES = ("secret", "configMap", "downwardAPI", "projected")
_TOKEN_SECONDS = 24 * 3600
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_SUBSCRIPT = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")
_QUANTITY = re.compile(r"([+-]?[0-9.]+(?:[eE][+-]?[0-9]{1,2})?)([numkMGTPE]|[KMGTPE]i)?")
_DECIMAL_SUFFIXES = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}

# This maps a path in a volume to the file's content and mode.
Files = dict[str, tuple[bytes, int]]


class MissingInputError(Exception):
    """The pod waits, as it would on a node."""


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replaces $(NAME) as the kubelet does. An unknown name stays as it is, and $$ is one $."""
    return _REFERENCE.sub(lambda found: "$" if found[1] is None else variables.get(found[1], found[0]), text)


def parse_quantity(text: str) -> decimal.Decimal:
    found = _QUANTITY.fullmatch(text)
    if not found:
        raise CannotRunError(f"{text!r} is not a quantity")
    number, suffix = decimal.Decimal(found[1]), found[2] or ""
    if suffix.endswith("i"):
        return number * (1 << 10 * ("KMGTPE".index(suffix[0]) + 1))
    return number.scaleb(_DECIMAL_SUFFIXES[suffix])


class PodInputs:
    """`pod` is the Pod object, with its addresses in `status`. Files are written below `folder`."""

    def __init__(self, client: Client, pod: Json, folder: Path, ca_bundle: bytes, limits: Limits) -> None:
        self._client, self._pod, self._folder, self._ca_bundle, self._limits = client, pod, folder, ca_bundle, limits
        self._namespace: str = pod["metadata"]["namespace"]
        self._containers: list[Json] = [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]
        self.service_account: str = pod["spec"].get("serviceAccountName") or "default"
        # These are the kind and the name of each object that the pod has asked for, found or not.
        self.references: set[tuple[str, str]] = set()
        self.written: dict[str, Files] = {}
        self._tokens: dict[str, bytes] = {}
        self._generations = itertools.count()

    async def variables(self, container: Json, given: Mapping[str, str]) -> dict[str, str]:
        """Returns `given` with the container's own variables over it."""
        variables = dict(given)
        for source in container.get("envFrom", []):
            for key, kind in (("configMapRef", "ConfigMap"), ("secretRef", "Secret")):
                if key in source:
                    data = await self._data(kind, source[key]) or {}
                    variables |= {source.get("prefix", "") + name: _text(value) for name, value in data.items()}
        for entry in container.get("env", []):
            if "valueFrom" not in entry:
                variables[entry["name"]] = expand(entry.get("value", ""), variables)
            elif (value := await self._value_from(entry["valueFrom"], container)) is not None:
                variables[entry["name"]] = value
        return variables

    async def write_volumes(self) -> bool:
        """Brings the volumes that hold files up to date, and says whether any has changed."""
        mounted = {mount["name"] for one in self._containers for mount in one.get("volumeMounts", [])}
        wanted = {}
        for volume in self._pod["spec"].get("volumes", []):
            for kind in _FILE_VOLUMES:
                if kind in volume and volume["name"] in mounted:
                    wanted[volume["name"]] = await self._files(kind, volume[kind], 0o644)
        account = await self._read("ServiceAccount", self.service_account)
        if account is None:
            raise MissingInputError(f"ServiceAccount {self._namespace}/{self.service_account} does not exist")
        if self._pod["spec"].get("automountServiceAccountToken", account.get("automountServiceAccountToken", True)):
            contents = {
                "token": await self._token(""),
                "ca.crt": self._ca_bundle,
                "namespace": self._namespace.encode(),
            }
            wanted[TOKEN_VOLUME] = {name: (content, 0o644) for name, content in contents.items()}
        if sum(len(content) for files in wanted.values() for content, _ in files.values()) > self._limits.disk_bytes:
            raise CannotRunError("its Secret and ConfigMap volumes are larger than the limit on its disk")
        changed = {name: files for name, files in wanted.items() if self.written.get(name) != files}
        for name, files in changed.items():
            _swap_in(self._folder / name, f"..{next(self._generations)}", files)
        self.written |= changed
        return bool(changed)

    async def _value_from(self, source: Json, container: Json) -> str | None:
        for key, kind in (("configMapKeyRef", "ConfigMap"), ("secretKeyRef", "Secret")):
            if reference := source.get(key):
                data = await self._data(kind, reference) or {}
                self._require_key(kind, reference, reference["key"], data)
                return _text(data[reference["key"]]) if reference["key"] in data else None
        return self._downward(source, container)

    def _downward(self, source: Json, container: Json) -> str:
        if "fieldRef" in source:
            return self._field(source["fieldRef"]["fieldPath"])
        if "resourceFieldRef" not in source:
            raise CannotRunError(f"a variable comes from {', '.join(source)}, which only a real node can give")
        reference = source["resourceFieldRef"]
        container = next((one for one in self._containers if one["name"] == reference.get("containerName")), container)
        bound, _, resource = reference["resource"].partition(".")
        # Without a limit, a node gives what it has. These are the same on every machine, so that runs can be compared.
        of_node = {"cpu": 2, "memory": self._limits.memory_bytes, "ephemeral-storage": self._limits.disk_bytes}
        unset = of_node.get(resource, 0) if bound == "limits" else 0
        limit = value_at(container, ("resources", "limits", resource), unset)
        amount = parse_quantity(str(value_at(container, ("resources", bound, resource), limit)))
        return str(math.ceil(amount / (parse_quantity(reference.get("divisor", "1")) or 1)))

    def _field(self, path: str) -> str:
        if subscript := _SUBSCRIPT.fullmatch(path):
            return str(value_at(self._pod, ("metadata", subscript[1], subscript[2]), ""))
        if path in ("metadata.labels", "metadata.annotations"):
            pairs = sorted(as_dict(value_at(self._pod, tuple(path.split(".")))).items())
            return "\n".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs)
        if path == "spec.serviceAccountName":
            return self.service_account
        # The pod has one address, so `podIPs` is `podIP`.
        return str(value_at(self._pod, tuple(path.replace("IPs", "IP").split(".")), ""))

    async def _files(self, kind: str, source: Json, default_mode: int) -> Files:
        mode = source.get("defaultMode", default_mode)
        files: Files = {}
        if kind == "projected":
            for projection in source.get("sources") or []:
                for inner, described in projection.items():
                    files |= await self._files(inner, described, mode)
        elif kind == "serviceAccountToken":
            files[source["path"]] = (await self._token(source.get("audience", "")), mode)
        elif kind == "downwardAPI":
            for item in source.get("items", []):
                files[item["path"]] = (self._downward(item, {}).encode(), item.get("mode", mode))
        elif kind in ("secret", "configMap"):
            kind = "Secret" if kind == "secret" else "ConfigMap"
            reference = {"name": source.get("secretName", "")} | source
            data = await self._data(kind, reference) or {}
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                self._require_key(kind, reference, item["key"], data)
                if item["key"] in data:
                    files[item["path"]] = (data[item["key"]], item.get("mode", mode))
        return files

    def _require_key(self, kind: str, reference: Json, key: str, data: Mapping[str, bytes]) -> None:
        if key not in data and not reference.get("optional"):
            raise MissingInputError(f"{kind} {self._namespace}/{reference.get('name')} has no key {key}")

    async def _data(self, kind: str, reference: Json) -> dict[str, bytes] | None:
        found = await self._read(kind, name := reference.get("name", ""))
        if found is None:
            if reference.get("optional"):
                return None
            raise MissingInputError(f"{kind} {self._namespace}/{name} does not exist")
        encoded = found.get("data" if kind == "Secret" else "binaryData") or {}
        plain = {} if kind == "Secret" else found.get("data") or {}
        data = {key: base64.b64decode(value or "") for key, value in encoded.items()}
        return data | {key: value.encode() for key, value in plain.items()}

    async def _read(self, kind: str, name: str) -> Json | None:
        self.references.add((kind, name))
        # Without a name, the path would be that of the whole collection.
        reply = await self._client.request("GET", _RESOURCES[kind].path(self._namespace, name)) if name else None
        return reply.require(f"read {kind} {self._namespace}/{name}") if reply and reply.status != 404 else None

    async def _token(self, audience: str) -> bytes:
        if audience not in self._tokens:
            path = _RESOURCES["ServiceAccount"].path(self._namespace, self.service_account, "token")
            spec = {"expirationSeconds": _TOKEN_SECONDS, "audiences": [audience] if audience else []}
            reply = await self._client.request("POST", path, {"spec": spec})
            if not reply.ok:
                raise MissingInputError(f"it got no token: {reply.message}")
            self._tokens[audience] = reply.body["status"]["token"].encode()
        return self._tokens[audience]


def _text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")


def _swap_in(volume: Path, generation: str, files: Files) -> None:
    """Replaces all files at once by the kubelet's link `..data`, which is what programs watch."""
    (volume / generation).mkdir(parents=True)
    for name, (content, mode) in files.items():
        if Path(name).is_absolute() or ".." in Path(name).parts or name.startswith(".."):
            raise CannotRunError(f"the path {name!r} leaves its volume")
        path = volume / generation / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(mode & 0o755 | 0o600)
    (volume / "..data_tmp").symlink_to(generation)
    (volume / "..data_tmp").replace(volume / "..data")
    names = {Path(name).parts[0] for name in files}
    for name in names:
        if not (volume / name).is_symlink():
            (volume / name).symlink_to(f"..data/{name}")
    for path in volume.iterdir():
        if path.name in (*names, generation, "..data"):
            continue
        if path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(path)
