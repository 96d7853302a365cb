"""Tells whether clients that accept one certificate also accept another, without I/O."""

import contextlib
import itertools
from datetime import datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from seatrial.authz_operator.revision import CA_BUNDLE, CERTIFICATE, PRIVATE_KEY
from seatrial.authz_operator.sources import Files
from seatrial.model.text import join_names

Chain = list[x509.Certificate]


def why_refused(old: Files, new: Files) -> list[str]:
    """Says why clients of pods with the files `old` could not connect to pods with `new`."""
    if CERTIFICATE not in old:
        return ["TLS is turned on, so clients that connect without it fail."] if CERTIFICATE in new else []
    if CERTIFICATE not in new:
        return ["TLS is turned off, so clients that connect with it fail."]
    if old[CERTIFICATE] == new[CERTIFICATE]:
        return []
    before, after = _read(old[CERTIFICATE]), _read(new[CERTIFICATE])
    if not (before and after):
        return ["The certificate changes, and cannot be read, so clients may refuse it."]
    reasons = []
    if not _is_trusted(before, _read(old.get(CA_BUNDLE, b"")), after):
        reasons.append(
            "The certificate is from an authority that clients do not trust yet. First add that authority to ca.crt "
            "and to the clients, and then change the certificate."
        )
    kept = _names(after[0])
    if lost := sorted(name for name in _names(before[0]) if not {name, "*." + name.partition(".")[2]} & kept):
        reasons.append(f"The certificate is no longer for {join_names(lost)}, so clients that use such a name fail.")
    return reasons


def valid_until(files: Files, now: datetime) -> datetime | None:
    """Returns None unless the certificate is valid now, is one for a server, and the key is its own."""
    if not (chain := _read(files[CERTIFICATE])) or not _is_for_servers(chain[0]):
        return None
    try:
        key = load_pem_private_key(files[PRIVATE_KEY], None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
    is_valid = chain[0].not_valid_before_utc <= now < chain[0].not_valid_after_utc
    return chain[0].not_valid_after_utc if is_valid and key.public_key() == chain[0].public_key() else None


def is_not_yet_valid(files: Files, now: datetime) -> bool:
    return any(now < certificate.not_valid_before_utc for certificate in _read(files.get(CERTIFICATE, b""))[:1])


def _is_for_servers(certificate: x509.Certificate) -> bool:
    try:
        usages = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    except x509.ExtensionNotFound:
        return True
    return ExtendedKeyUsageOID.SERVER_AUTH in usages


def _read(pem: bytes) -> Chain:
    try:
        return x509.load_pem_x509_certificates(pem)
    except ValueError:
        return []


def _is_trusted(before: Chain, authorities: Chain, after: Chain) -> bool:
    if _leads_to(after, authorities):
        return True
    if _is_issued_by(before[0], before[0]):
        # It has no authority that could outlast it, so its clients must follow the Secret anyway.
        return _is_issued_by(after[0], after[0]) and after[0].subject == before[0].subject
    if _leads_to(before, authorities):
        return False
    # Clients have a root that the Secret does not hold, as with a public authority, whose intermediates take turns.
    return _leads_to(after, before[1:]) or _root_of(after) == _root_of(before)


def _leads_to(chain: Chain, authorities: Chain) -> bool:
    for certificate, following in itertools.zip_longest(chain, chain[1:]):
        if certificate in authorities or any(_is_issued_by(certificate, one) for one in authorities):
            return True
        if following is None or not _is_issued_by(certificate, following):
            break
    return False


def _is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _root_of(chain: Chain) -> tuple[x509.Name, bytes | None]:
    """Returns the name and the key's identifier of the authority that signed the end of the chain."""
    with contextlib.suppress(x509.ExtensionNotFound):
        extension = chain[-1].extensions.get_extension_for_class(x509.AuthorityKeyIdentifier)
        return chain[-1].issuer, extension.value.key_identifier
    return chain[-1].issuer, None


def _names(certificate: x509.Certificate) -> set[str]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return {str(one.value).lower() for one in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)}
    return {str(name.value).lower() for name in names}
