"""Turns one kubeconfig user into headers and a TLS context, through the official loader."""

import contextlib
import copy
import ssl
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from seatrial.kube.connection import Credentials
from seatrial.kube.exec_plugin import run_plugin
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError

_TOKEN_FILE_LIFETIME = 60
_EXPIRY_MARGIN = 10
# kubectl does not run the plugin of a user who has one of these.
_STATIC_CREDENTIALS = frozenset({"token", "tokenFile", "username", "client-certificate", "client-certificate-data"})


def authenticate(name: str, cluster: Json, user: Json, extra_headers: tuple[tuple[str, str], ...]) -> Credentials:
    # Importing it takes 0.4 s, which only a real cluster should cost.
    from kubernetes.config import kube_config

    user, expires = copy.deepcopy(user), None
    plugin = user.pop("exec", None)
    loaded = SimpleNamespace(api_key={}, ssl_ca_cert=None, cert_file=None, key_file=None, verify_ssl=True)
    try:
        if plugin and not user.keys() & _STATIC_CREDENTIALS:
            issued, expires = run_plugin(plugin, cluster)
            user |= issued
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}] if user else [],
        }
        # The loader writes keys to files. They are needed only until the TLS context holds them.
        with tempfile.TemporaryDirectory(prefix="seatrial-credentials-") as scratch:
            if "token" in user and "tokenFile" in user:
                with contextlib.suppress(OSError):  # As in kubectl, a readable file wins over an inline token.
                    user["token"] = Path(user["tokenFile"]).read_text()
            kube_config.KubeConfigLoader(config, temp_file_path=scratch).load_and_set(loaded)
            tls = _tls_context(loaded)
    except (kube_config.ConfigException, OSError, ValueError) as error:
        raise SeatrialError(f"the credentials of context {name} cannot be loaded: {error}") from None
    tokens = [token.strip() for token in loaded.api_key.values()]
    if not all(token.isprintable() for token in tokens):
        raise SeatrialError(f"the token of context {name} holds a line break or another control character")
    if "tokenFile" in user:
        expires = time.time() + _TOKEN_FILE_LIFETIME
    elif expires:
        expires -= _EXPIRY_MARGIN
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
