"""Asks a public OCI registry which archive a chart's version is today. Helm cannot say that without downloading it."""

import http.client
import json
import re
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlencode, urlsplit

from seatrial.model import limits
from seatrial.model.addresses import is_loopback
from seatrial.model.document import as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import ANY, find
from seatrial.sources.files import require_tls

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CHART_LAYER = "application/vnd.cncf.helm.chart.content.v1.tar+gzip"
_IS_EXACT = re.compile(r"v?\d+\.\d+\.\d+([-+][\w.+-]+)?|sha256:[0-9a-f]{64}").fullmatch
_TIMEOUT = 10


def archive_digest(address: str, version: str) -> str:
    """Returns it in hex. It sends no login, so for a private chart, as on any failure, it returns "" and Helm pulls."""
    if not _IS_EXACT(version):
        return ""
    try:
        parts = urlsplit(address)
        scheme = "http" if is_loopback(parts.hostname) else "https"
        host = "registry-1.docker.io" if parts.netloc == "docker.io" else parts.netloc
        # A tag cannot hold a +, so Helm writes _.
        manifest = _manifest(f"{scheme}://{host}/v2{parts.path}/manifests/{version.replace('+', '_')}")
    except (OSError, ValueError, http.client.HTTPException, SeatrialError):
        return ""
    layers = [as_dict(layer) for _, layer in find(manifest, ("layers", ANY))]
    digests = [str(layer.get("digest")) for layer in layers if layer.get("mediaType") == _CHART_LAYER]
    return digests[0].removeprefix("sha256:") if len(digests) == 1 else ""


def _manifest(url: str) -> Any:
    try:
        return _get(url, {"Accept": _MANIFEST})
    except urllib.error.HTTPError as error:
        scheme, _, fields = error.headers.get("WWW-Authenticate", "").partition(" ")
        if scheme.lower() != "bearer":
            raise
    # Most registries want a token even for a public chart, and say where anybody can get one.
    challenge = dict(re.findall(r'(\w+)="([^"]*)"', fields))
    realm = challenge.pop("realm", "")
    grant = as_dict(_get(f"{realm}?{urlencode(challenge)}", {}))
    return _get(
        url, {"Accept": _MANIFEST, "Authorization": f"Bearer {grant.get('token') or grant.get('access_token')}"}
    )


def _get(url: str, headers: dict[str, str]) -> Any:
    require_tls(url, "the registry")
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT) as response:
        require_tls(response.url, "the registry")
        return json.loads(response.read(limits.MIB))
