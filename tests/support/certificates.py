"""Certificates and their authorities, as the files of a TLS Secret."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Issued(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def pem(self):
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def files(self, *chain, trusted=()):
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return {
            "tls.crt": b"".join(one.pem for one in (self, *chain)),
            "tls.key": self.key.private_bytes(*form),
            "ca.crt": b"".join(one.pem for one in trusted),
        }


def issue(subject, *names, by=None, days=30, usages=()):
    """Without `names` it is an authority, and without `by` it signs itself."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, signer = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, subject)]), by.key if by else key
    period = now - timedelta(days=2), now + timedelta(days=days)
    issuer = by.certificate.subject if by else name
    builder = x509.CertificateBuilder(issuer, name, key.public_key(), x509.random_serial_number(), *period)
    builder = builder.add_extension(x509.BasicConstraints(ca=not names, path_length=None), critical=True)
    builder = builder.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(list(map(x509.DNSName, names))), False)
    if usages:
        builder = builder.add_extension(x509.ExtendedKeyUsage(usages), False)
    return Issued(builder.sign(signer, hashes.SHA256()), key)
