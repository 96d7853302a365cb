"""Downloads a published chart with the user's own helm."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from seatrial.model.addresses import is_loopback
from seatrial.model.document import as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import ANY, find
from seatrial.model.reading import parse, read_file
from seatrial.model.source import ManifestSource
from seatrial.model.text import shorten
from seatrial.sources.files import download
from seatrial.sources.helm_cli import HelmCommand, HelmError

DIGEST = "sha256:"
# Which of the two Go says depends on how the server's answer starts.
_IS_PLAIN_HTTP = re.compile("HTTP response to HTTPS client|does not look like a TLS handshake").search


def download_chart(source: ManifestSource, scratch: Path) -> Path:
    """Returns the chart's archive, which it puts into the empty folder `scratch`."""
    digest = source.version if source.version.startswith(DIGEST) else ""
    if source.target.startswith("oci://"):
        return _pull_from_registry(source, digest, scratch)
    return _pull_from_repository(source, digest, scratch)


def _pull_from_registry(source: ManifestSource, digest: str, scratch: Path) -> Path:
    reference, version = (f"{source.target}@{digest}", "") if digest else (source.target, source.version)
    try:
        return _pull(source, reference, version, scratch)
    except SeatrialError as error:
        # As with Docker, a registry on this machine may speak plain HTTP.
        if _IS_PLAIN_HTTP(str(error)) and is_loopback(urlsplit(source.target).hostname):
            return _pull(source, reference, version, scratch, "--plain-http")
        raise


def _pull_from_repository(source: ManifestSource, digest: str, scratch: Path) -> Path:
    repository, _, name = source.target.rpartition("/")
    if source.target.endswith(".tgz"):
        return _pull(source, source.target, "", scratch)
    version = _version_with_digest(source, repository, name) if digest else source.version
    if "://" in repository:
        return _pull(source, name, version, scratch, f"--repo={repository}")
    return _pull(source, source.target, version, scratch)


def _version_with_digest(source: ManifestSource, repository: str, name: str) -> str:
    if "://" in repository:
        index = download(f"{repository}/index.yaml")
    else:
        cache = _helm(source, HelmCommand("env", arguments=["HELM_REPOSITORY_CACHE"])).decode().strip()
        index = read_file(Path(cache, f"{repository}-index.yaml"))
    for document in parse(index, f"the index of {source}"):
        for _, entry in find(document.data, ("entries", name, ANY)):
            if str(as_dict(entry).get("digest")).removeprefix(DIGEST) == source.version.removeprefix(DIGEST):
                return str(entry.get("version"))
    raise SeatrialError(f"{source}: the repository lists no version with this digest")


def _pull(source: ManifestSource, reference: str, version: str, scratch: Path, *flags: str) -> Path:
    _helm(source, HelmCommand("pull", [f"--destination={scratch}", f"--version={version}", *flags], [reference]))
    return next(scratch.iterdir())


def _helm(source: ManifestSource, command: HelmCommand) -> bytes:
    try:
        return command.run()
    except HelmError as error:
        raise SeatrialError(f"could not render {source}: helm said: {shorten(error.cause, 2000)}") from None
