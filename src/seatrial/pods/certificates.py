"""Stands in for cert-manager, for a release that expects it: its CRDs, the Secret of each Certificate, and caBundles.

One authority, made for the run, signs everything, whatever the Issuer is.
"""

import base64
import datetime
import functools
import ipaddress
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from seatrial.kube.client import JSON_PATCH, METADATA_ONLY
from seatrial.kube.informer import NamespacedName
from seatrial.kube.resources import CRDS, Resource
from seatrial.kube.waiting import SANDBOX_INTERVAL, wait_until
from seatrial.model.document import Json, as_dict, metadata_of
from seatrial.model.paths import ANY, FieldPath, find, value_at
from seatrial.pods.objects import NodeClient, condition, new_object, short_hash
from seatrial.pods.status import NODE_LABEL, NODE_NAME

_GROUP = "cert-manager.io"
CERTIFICATES = Resource(_GROUP, "v1", "certificates")
_FROM_CERTIFICATE, _FROM_SECRET = f"{_GROUP}/inject-ca-from", f"{_GROUP}/inject-ca-from-secret"
_ISSUED_FOR = "seatrial.dev/issued-for"
_AUTHORITY = "Seatrial sandbox"
_ADMISSION = "admissionregistration.k8s.io"
# Each kind that gets a caBundle has the place of it.
INJECTED: dict[Resource, FieldPath] = {
    Resource(_ADMISSION, "v1", "validatingwebhookconfigurations"): ("webhooks", ANY, "clientConfig"),
    Resource(_ADMISSION, "v1", "mutatingwebhookconfigurations"): ("webhooks", ANY, "clientConfig"),
    Resource("apiregistration.k8s.io", "v1", "apiservices"): ("spec",),
    CRDS: ("spec", "conversion", "webhook", "clientConfig"),
}

_Key = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey


def is_cert_manager(manifests: Sequence[Json]) -> bool:
    """Its CRDs may be installed apart, but only its own role writes the status of Certificates and of Orders."""
    written = {resource for data in manifests for _, resource in find(data, ("rules", ANY, "resources", ANY))}
    return {"certificates/status", "orders/status"} <= written


def expects_cert_manager(manifests: Sequence[Json]) -> bool:
    for data in manifests:
        annotations = as_dict(metadata_of(data).get("annotations"))
        if data["apiVersion"].startswith(f"{_GROUP}/") or annotations.keys() & {_FROM_CERTIFICATE, _FROM_SECRET}:
            return not is_cert_manager(manifests)
    return False


class Certificates:
    def __init__(self, client: NodeClient) -> None:
        self._node, self._client = client, client.client
        self._authority_key = ec.generate_private_key(ec.SECP256R1())
        self._authority = self._sign(_AUTHORITY, self._authority_key, [], is_authority=True)
        # For each object that asks for a caBundle, these are the Certificate and the Secret that it comes from.
        self.sources: dict[tuple[Resource, str], set[NamespacedName]] = {}

    async def are_served(self) -> bool:
        return (await self._client.request("GET", CERTIFICATES.path(), params={"limit": "1"})).ok

    async def install_crds(self) -> None:
        """Leaves alone those that exist."""
        for kind in ("Issuer", "ClusterIssuer", "Certificate"):
            reply = await self._client.request("POST", CRDS.path(), _crd(kind))
            if reply.status != 409:
                reply.require(f"install cert-manager's {kind}")

        async def are_discovered() -> bool:
            reply = await self._client.request("GET", f"/apis/{CERTIFICATES.api_version}")
            kinds = {one["kind"] for one in reply.body.get("resources", [])}
            return kinds >= {"Issuer", "ClusterIssuer", "Certificate"} and await self.are_served()

        await wait_until(are_discovered, "cert-manager's CRDs", interval=SANDBOX_INTERVAL)

    async def issue(self, certificate: Json) -> None:
        """A Secret that someone else has made stays as it is."""
        spec, metadata = as_dict(certificate.get("spec")), certificate["metadata"]
        if not (name := spec.get("secretName")) or not isinstance(name, str):
            return
        existing = await self._node.get("Secret", metadata["namespace"], name)
        issued_for = value_at(existing, ("metadata", "annotations", _ISSUED_FOR))
        is_valid = True
        if existing is None or issued_for not in (None, short_hash(spec)):
            try:
                secret = self._secret(metadata["namespace"], name, spec)
            except (TypeError, ValueError):
                is_valid = False
            else:
                await self._node.apply(secret)
        ready = condition("Ready", is_valid, "Ready" if is_valid else "Failed")
        status = {"conditions": [ready | {"observedGeneration": metadata["generation"]}]}
        await self._node.set_status(CERTIFICATES, certificate, status)

    async def inject(self, resource: Resource, name: str) -> None:
        path = resource.path(None, name)
        described = await self._client.request("GET", path, accept=METADATA_ONLY)
        annotations = as_dict(metadata_of(described.body).get("annotations"))
        if not annotations.keys() & {_FROM_CERTIFICATE, _FROM_SECRET}:
            return
        if not (bundle := await self._bundle(annotations, self.sources.setdefault((resource, name), set()))):
            return
        patch = [
            {"op": "add", "path": "".join(f"/{step}" for step in (*place, "caBundle")), "value": bundle}
            for place, config in find(await self._client.get(path), INJECTED[resource])
            if config.get("caBundle") != bundle
        ]
        if patch:
            params = {"fieldManager": "cert-manager-cainjector"}
            reply = await self._client.request("PATCH", path, patch, params=params, content_type=JSON_PATCH)
            reply.require(f"inject a caBundle into {name}")

    async def _bundle(self, annotations: Json, sources: set[NamespacedName]) -> str | None:
        namespace, _, name = (annotations.get(_FROM_CERTIFICATE) or annotations.get(_FROM_SECRET, "")).partition("/")
        if name and annotations.get(_FROM_CERTIFICATE):
            sources.add((namespace, name))
            certificate = await self._client.request("GET", CERTIFICATES.path(namespace, name))
            name = str(value_at(certificate.body, ("spec", "secretName"), ""))
        sources.add((namespace, name))
        secret = await self._node.get("Secret", namespace, name) if name else None
        return str(value_at(secret, ("data", "ca.crt"), "")) or None

    @functools.cached_property
    def _rsa_key(self) -> _Key:
        """It takes long to make, so all certificates share it."""
        return rsa.generate_private_key(65537, 2048)

    def _secret(self, namespace: str, name: str, spec: Json) -> Json:
        wanted_key = as_dict(spec.get("privateKey"))
        key = ec.generate_private_key(ec.SECP256R1()) if wanted_key.get("algorithm") == "ECDSA" else self._rsa_key
        names: list[x509.GeneralName] = [x509.DNSName(one) for one in spec.get("dnsNames") or []]
        names += [x509.IPAddress(ipaddress.ip_address(one)) for one in spec.get("ipAddresses") or []]
        names += [x509.UniformResourceIdentifier(one) for one in spec.get("uris") or []]
        formats = serialization.PrivateFormat
        key_format = formats.PKCS8 if wanted_key.get("encoding") == "PKCS8" else formats.TraditionalOpenSSL
        files = {
            "tls.crt": self._sign(str(spec.get("commonName") or name)[:64], key, names, bool(spec.get("isCA"))),
            "tls.key": key.private_bytes(serialization.Encoding.PEM, key_format, serialization.NoEncryption()),
            "ca.crt": self._authority,
        }
        template = as_dict(spec.get("secretTemplate"))
        annotations = as_dict(template.get("annotations")) | {_ISSUED_FOR: short_hash(spec)}
        secret = new_object("Secret", namespace, name, {"metadata": template | {"annotations": annotations}})
        data = {file: base64.b64encode(content).decode() for file, content in files.items()}
        return secret | {"type": "kubernetes.io/tls", "data": data}

    def _sign(self, common_name: str, key: _Key, names: Sequence[x509.GeneralName], is_authority: bool) -> bytes:
        today = datetime.datetime.now(datetime.UTC)
        usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        builder = (
            x509.CertificateBuilder()
            .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)]))
            .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _AUTHORITY)]))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(today - datetime.timedelta(hours=1))
            .not_valid_after(today + datetime.timedelta(days=90))
            .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        )
        if names:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        return builder.sign(self._authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _crd(kind: str) -> Json:
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}, "schema": schema}
    plural, scope = f"{kind.lower()}s", "Cluster" if kind == "ClusterIssuer" else "Namespaced"
    return {
        "metadata": {"name": f"{plural}.{_GROUP}", "labels": {NODE_LABEL: NODE_NAME}},
        "spec": {"group": _GROUP, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]},
    }
