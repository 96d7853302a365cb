"""Gives the Secrets of a cluster made-up values before they go into the sandbox, where a chart can look them up.

A template can spell a value in any way, as in a name or in the number of its objects, so no filter on the report could
find it. A chart that never sees a value cannot give it away.
"""

import base64
import datetime
import hashlib
import re
import secrets
from collections.abc import Iterable
from functools import cached_property

import orjson
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from seatrial.kube.helm_releases import ReleaseManifests, hook_events, objects_in
from seatrial.kube.objects import is_secret
from seatrial.model.diff import Diff
from seatrial.model.document import Json, ObjectRef, as_dict, metadata_of, scalars_in
from seatrial.model.paths import FieldPath, at

# A text of these letters is valid as hex and as base64, and YAML never reads it as a number.
_LETTERS = bytes(b"abcdef"[number % 6] for number in range(256))
_ARE_CERTIFICATES = re.compile(rb"\s*(-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----\s*)+")
_PRIVATE_KEY = b"PRIVATE KEY-----"
# A shorter value is too often also an ordinary word of an annotation.
_SHORTEST_QUOTED = 8
# The server stores any text in these, and no finding depends on it.
_TEXT_FIELDS = ("value", "caBundle")
_TEXT_COLLECTIONS = ("data", "stringData", "binaryData", "annotations", "args", "command")


class SecretMask:
    """Equal values get equal stand-ins, so a chart that passes a password on changes nothing."""

    def __init__(self) -> None:
        self._salt = secrets.token_bytes()
        self._originals: dict[ObjectRef, Json] = {}
        # The chart has these anyway, so they stay as they are.
        self._known: set[bytes] = set()

    @property
    def refs(self) -> list[ObjectRef]:
        return list(self._originals)

    def copy_of(self, live: Json) -> Json:
        """Returns any object of the cluster as the sandbox may have it."""
        if not is_secret(ref := ObjectRef.of(live)):
            return live
        self._originals[ref] = live
        return self._masked(live)

    def copy_of_record(self, record: Json) -> Json:
        """Keeps what Helm needs to upgrade and to roll back. A chart can look up Helm's records too."""
        self._known |= {one.encode() for one in scalars_in(record.get("config")) if isinstance(one, str)}

        def masked(manifest: str) -> str:
            objects = (
                self._masked(one) if is_secret(ObjectRef.of(one)) else one for one in objects_in(manifest, record)
            )
            return "".join(f"---\n{orjson.dumps(one).decode()}\n" for one in objects)

        return record | {
            "config": {},
            "chart": {"metadata": as_dict(record.get("chart")).get("metadata")},
            "info": as_dict(record.get("info")) | {"notes": "", "description": ""},
            "manifest": masked(record.get("manifest") or ""),
            "hooks": [one | {"manifest": masked(one.get("manifest") or "")} for one in record.get("hooks") or []],
        }

    def learn(self, rendered: Iterable[Json]) -> list[Json]:
        """Notes each value that a release has written without seeing it. Returns the Secrets that it changes.

        A stand-in for such a value would look like an edit, which an immutable Secret refuses.
        """
        found = set()
        for ref, data in {ObjectRef.of(one): one for one in rendered}.items():
            real = _values_of(self._originals.get(ref, {}))
            found |= {value for key, value in _values_of(data).items() if real.get(key) == value} if real else set()
        found -= self._known
        self._known |= found
        return [self._masked(one) for one in self._originals.values() if found.intersection(_values_of(one).values())]

    def unmasked(self, data: Json) -> Json:
        """Gives a Secret its own real values back. What it has from another Secret stays made up."""
        real = _values_of(self._originals.get(ObjectRef.of(data), {}))
        if not real:
            return data
        stand_ins = self._stand_ins(real)
        return _with_values(
            data, {key: real[key] for key, one in _values_of(data).items() if stand_ins.get(key) == one}
        )

    def _masked(self, secret: Json) -> Json:
        values = _values_of(secret)
        long = [value for value in values.values() if len(value) >= _SHORTEST_QUOTED]
        quotable = [*long, *map(base64.b64encode, long)]

        # Tools such as kubectl keep a copy of the whole object in an annotation.
        def may_quote(key: str, text: str) -> bool:
            return "helm.sh/" not in key and (text.startswith("{") or any(one in text.encode() for one in quotable))

        metadata = metadata_of(secret)
        if annotations := as_dict(metadata.get("annotations")):
            kept = {key: text for key, text in annotations.items() if not may_quote(key, str(text))}
            metadata = metadata | {"annotations": kept}
        return _with_values(secret | {"metadata": metadata}, self._stand_ins(values))

    def _stand_ins(self, values: dict[str, bytes]) -> dict[str, bytes]:
        with_key = {name.rpartition(".")[0] for name, value in values.items() if _PRIVATE_KEY in value}
        return {name: self._stand_in(value, name.rpartition(".")[0] in with_key) for name, value in values.items()}

    def _stand_in(self, value: bytes, has_key: bool) -> bytes:
        """A chart may sign with an authority that it looks up, so a certificate has to go on fitting its key."""
        if value in self._known:
            return value
        if _PRIVATE_KEY in value:
            return self._authority[1]
        if _ARE_CERTIFICATES.fullmatch(value):
            return self._authority[0] if has_key else value
        letters = hashlib.shake_256(self._salt + value).digest(len(value)).translate(_LETTERS)
        # The server wants JSON in the Secret for a registry.
        return b'{"%b":{}}' % letters if value.lstrip().startswith(b"{") else letters

    @cached_property
    def _authority(self) -> tuple[bytes, bytes]:
        """Returns its certificate and its key."""
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
        name, end = x509.Name.from_rfc4514_string("CN=stand-in"), now + datetime.timedelta(days=365)
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, end)
        certificate = builder.add_extension(x509.BasicConstraints(True, None), True).sign(key, hashes.SHA256())
        pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
        return certificate.public_bytes(pem), key.private_bytes(pem, form, serialization.NoEncryption())


def _values_of(secret: Json) -> dict[str, bytes]:
    values = {}
    for key, text in as_dict(secret.get("data")).items():
        try:
            values[key] = base64.b64decode(str(text or ""))
        except ValueError:
            values[key] = str(text).encode()
    return values | {key: str(text).encode() for key, text in as_dict(secret.get("stringData")).items()}


def _with_values(secret: Json, values: dict[str, bytes]) -> Json:
    """A value that stays as it is keeps its spelling."""
    before = _values_of(secret)
    changed = {key: value for key, value in values.items() if value != before[key]}
    texts = {
        "data": {key: base64.b64encode(value).decode() for key, value in changed.items()},
        "stringData": {key: value.decode(errors="replace") for key, value in changed.items()},
    }
    return secret | {
        field: {key: texts[field].get(key, text) for key, text in as_dict(secret[field]).items()}
        for field in texts
        if secret.get(field)
    }


def decisive_differences(one: ReleaseManifests, other: ReleaseManifests) -> set[FieldPath]:
    """Returns where two renders differ in more than a text that is only passed on, such as a password or a checksum."""
    before, after = [*one.manifests, *one.hooks], [*other.manifests, *other.hooks]
    if len(before) != len(after):
        return {()}
    found: set[FieldPath] = set()
    for index, (old, new) in enumerate(zip(before, after, strict=True)):
        is_fixed = (old["kind"] == "Job" and not hook_events(old)) or (old["kind"] != "Secret" and old.get("immutable"))
        # A Diff leaves out the metadata of what it is given.
        for path in (path[1:] for path in Diff({"": old}, {"": new}).paths):
            if is_fixed or not (_holds_any_text(path) and all(isinstance(at(data, path), str) for data in (old, new))):
                found.add((index, *path))
    return found


def _holds_any_text(path: FieldPath) -> bool:
    if "helm.sh/" in str(path[-1]) or "volumeClaimTemplates" in path:
        return False
    return path[-1] in _TEXT_FIELDS or (len(path) > 1 and path[-2] in _TEXT_COLLECTIONS)
