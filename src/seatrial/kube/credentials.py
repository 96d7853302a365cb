"""Turns one kubeconfig user into headers and a TLS context, through the official loader."""

import contextlib
import copy
import logging
import ssl
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from seatrial.kube.connection import Credentials
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError

_TOKEN_FILE_LIFETIME = 60
_EXPIRY_MARGIN = 10


def authenticate(name: str, cluster: Json, user: Json, extra_headers: tuple[tuple[str, str], ...]) -> Credentials:
    # Importing it takes 0.4 s, which only a real cluster should cost.
    from kubernetes.config import kube_config

    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": copy.deepcopy(user)}] if user else [],
    }
    loaded = SimpleNamespace(api_key={}, ssl_ca_cert=None, cert_file=None, key_file=None, verify_ssl=True)
    try:
        # The loader writes keys to files. They are needed only until the TLS context holds them.
        with tempfile.TemporaryDirectory(prefix="seatrial-credentials-") as scratch, _raising_logged_errors():
            loader = kube_config.KubeConfigLoader(config, temp_file_path=scratch)
            loader.load_and_set(loaded)
            tls = _tls_context(loaded)
    except (kube_config.ConfigException, OSError, ValueError) as error:
        raise SeatrialError(f"the credentials of context {name} cannot be loaded: {error}") from None
    expiry = getattr(loader, "expiry", None)
    expires = expiry.timestamp() - _EXPIRY_MARGIN if expiry else None
    tokens = [token.strip() for token in loaded.api_key.values()]
    if "tokenFile" in user:
        expires = time.time() + _TOKEN_FILE_LIFETIME
        with contextlib.suppress(OSError):  # As in kubectl, a readable file wins over an inline token.
            tokens = [f"Bearer {Path(user['tokenFile']).read_text().strip()}"]
    return Credentials((*(("Authorization", token) for token in tokens), *extra_headers), tls, expires)


def _tls_context(loaded: SimpleNamespace) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=loaded.ssl_ca_cert)
    # Python 3.13's strict mode refuses the authorities of older clusters, which kubectl accepts.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    if not loaded.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if loaded.cert_file:
        context.load_cert_chain(loaded.cert_file, loaded.key_file)
    return context


@contextlib.contextmanager
def _raising_logged_errors() -> Iterator[None]:
    """The loader logs a failed exec plugin and carries on, which would make us an anonymous user."""
    errors: list[str] = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
    if errors:
        raise ValueError(errors[0])
