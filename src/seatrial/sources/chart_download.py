"""Downloads a published chart with the user's own helm, and with the logins that Helm already has."""

import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, urlsplit

import orjson

from seatrial.model.addresses import is_loopback, mirrored
from seatrial.model.document import Json, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import ANY, find
from seatrial.model.reading import parse, read_file
from seatrial.model.source import ManifestSource
from seatrial.model.text import shorten
from seatrial.programs.scratch import private_folder
from seatrial.sources import chart_cache
from seatrial.sources.chart_registry import archive_digest
from seatrial.sources.helm_cli import HelmCommand, HelmError

DIGEST = "sha256:"
# Which of the two Go says depends on how the server's answer starts.
_IS_PLAIN_HTTP = re.compile("HTTP response to HTTPS client|does not look like a TLS handshake").search
_NEEDS_LOGIN = re.compile(r"\b(40[13]:? (Unauthorized|Forbidden)|unauthorized|denied:|credential not found)").search
# These are the keys of a login in Helm's repositories.yaml, with the flags of `helm repo add` that set them.
_LOGIN_FLAGS = {
    "username": "--username",
    "certFile": "--cert-file",
    "keyFile": "--key-file",
    "caFile": "--ca-file",
    "insecure_skip_tls_verify": "--insecure-skip-tls-verify",
    "pass_credentials_all": "--pass-credentials",
}
# Helm is shown one repository at a time, under this name.
_ALIAS = "published"


def download_chart(source: ManifestSource, scratch: Path) -> Path:
    """Returns the chart's archive, which it puts into the empty folder `scratch`."""
    if "://" not in source.target:
        alias, _, name = source.target.partition("/")
        address = f"{repository_named(source, alias)}/{name}"
        source = replace(source, target=mirrored(address, source.mirrors))
    is_in_registry = source.target.startswith("oci://")
    try:
        if is_in_registry:
            return _pull_from_registry(source, scratch)
        with private_folder() as home:
            return _pull_from_repository(source, scratch, home)
    except SeatrialError as error:
        if not _NEEDS_LOGIN(str(error)):
            raise
        command = "helm registry login" if is_in_registry else "helm repo add --username"
        raise SeatrialError(f"{str(error).rstrip('.')}. If the chart is private, run `{command}` first") from None


def repository_named(source: ManifestSource, alias: str) -> str:
    """Returns the address that `helm repo add` has stored."""
    for repository in _known_repositories(source):
        if repository.get("name") == alias:
            return str(repository.get("url")).rstrip("/")
    raise SeatrialError(f"{source}: repo {alias} not found; add it with `helm repo add`")


def login_for(address: str, repositories: list[Json]) -> Json:
    """Returns the login of the repository that holds `address`: the same scheme, host and port, and a path above it."""
    by_url = {str(one.get("url")).rstrip("/"): one for one in sorted(repositories, key=lambda one: len(_login(one)))}
    above = [url for url in by_url if f"{address}/".startswith(f"{url}/") and urlsplit(url).netloc]
    if not above:
        return {}
    nearest = max(above, key=len)
    login = _login(by_url[nearest])
    if nearest != address:
        # Only the index that the user chose may send the login on to other hosts.
        login.pop("pass_credentials_all", None)
    return login


def _login(repository: Json) -> Json:
    return {key: repository[key] for key in (*_LOGIN_FLAGS, "password") if repository.get(key)}


def _known_repositories(source: ManifestSource) -> list[Json]:
    file = Path(os.fsdecode(_helm(source, HelmCommand("env", arguments=["HELM_REPOSITORY_CONFIG"]))).strip())
    documents = parse(read_file(file), str(file)) if file.is_file() else ()
    return [as_dict(entry) for document in documents for _, entry in find(document.data, ("repositories", ANY))]


def _pull_from_registry(source: ManifestSource, scratch: Path) -> Path:
    """Helm keeps a registry's login under its host, and finds it by itself."""
    reference, version = source.target, source.version
    if archive := _from_cache(
        source, archive_digest(reference, version), reference.rpartition("/")[2], version, scratch
    ):
        return archive
    if version.startswith(DIGEST):
        reference, version = f"{reference}@{version}", ""
    try:
        return _pull(source, reference, version, scratch)
    except SeatrialError as error:
        # As with Docker, a registry on this machine may speak plain HTTP.
        if _IS_PLAIN_HTTP(str(error)) and is_loopback(urlsplit(source.target).hostname):
            return _pull(source, reference, version, scratch, "--plain-http")
        raise


def _pull_from_repository(source: ManifestSource, scratch: Path, home: Path) -> Path:
    """`helm pull --repo` uses no stored login. So Helm gets a configuration in `home`, with this one repository."""
    repository, _, name = source.target.rpartition("/")
    login = login_for(repository, _known_repositories(source))
    flags = [f"--repository-config={home / 'repositories.yaml'}", f"--repository-cache={home}"]
    index = home / f"{_ALIAS}-index.yaml"
    if name.endswith(".tgz"):
        configuration = {"repositories": [login | {"name": _ALIAS, "url": repository}]}
        (home / "repositories.yaml").write_bytes(orjson.dumps(configuration))
        name, version, entries = "archive", "0.0.0", [{"version": "0.0.0", "urls": [source.target]}]
    else:
        _add_repository(source, repository, login, flags)
        entries = _entries(read_file(index), name, f"the index of {source}")
        version = _version_with_digest(source, entries) if source.version.startswith(DIGEST) else source.version
    # The index is read anew on each run, so a version that was published again is not taken from the cache.
    if archive := _from_cache(source, _digest_of(version, entries), name, version, scratch):
        return archive
    listed = [
        {"name": name, "version": str(entry.get("version")), "urls": _urls(source, repository, entry)}
        for entry in entries
    ]
    index.write_bytes(orjson.dumps({"apiVersion": "v1", "entries": {name: listed}}))
    try:
        return _pull(source, f"{_ALIAS}/{name}", version, scratch, *flags)
    except SeatrialError as error:
        if f"not found in {_ALIAS} index" not in str(error):
            raise
        missing = f"no version {version} of it" if entries and version else "no such chart"
        raise SeatrialError(f"could not download {source}: not found; the repository lists {missing}") from None


def _add_repository(source: ManifestSource, repository: str, login: Json, flags: list[str]) -> None:
    """Downloads the index. The password is not an argument, which other users of the machine could read."""
    given = [f"{flag}={login[key]}" for key, flag in _LOGIN_FLAGS.items() if key in login]
    flags = [*flags, *given, "--password-stdin", "--allow-deprecated-repos"]
    _helm(source, HelmCommand("repo add", flags, [_ALIAS, repository], stdin=str(login.get("password", "")).encode()))


def _entries(index: str, name: str, label: str) -> list[Json]:
    """An index can hold tens of megabytes. Where it is laid out as Helm writes it, only this chart's part is parsed."""
    own = re.search(rf"^  {re.escape(name)}:\r?\n(?:  [- ].*\n?|\r?\n)+", index, re.MULTILINE)
    documents = parse(f"entries:\n{own[0]}" if own else index, label)
    return [as_dict(entry) for document in documents for _, entry in find(document.data, ("entries", name, ANY))]


def _urls(source: ManifestSource, repository: str, entry: Json) -> list[str]:
    """A mirror's index often still names the archives at their own host."""
    urls = [str(url) for _, url in find(entry, ("urls", ANY))]
    return [url if url.startswith(f"{repository}/") else mirrored(url, source.mirrors) for url in urls]


def _version_with_digest(source: ManifestSource, entries: list[Json]) -> str:
    for entry in entries:
        if str(entry.get("digest")).removeprefix(DIGEST) == source.version.removeprefix(DIGEST):
            return str(entry.get("version"))
    raise SeatrialError(f"{source}: the repository lists no version with this digest")


def _digest_of(version: str, entries: list[Json]) -> str:
    """Returns "" unless `version` means one archive. A range is left to Helm."""
    digests = {
        str(entry.get("digest")).removeprefix(DIGEST)
        for entry in entries
        if str(entry.get("version")).removeprefix("v") == version.removeprefix("v")
    }
    return digests.pop() if len(digests) == 1 else ""


def _pull(source: ManifestSource, reference: str, version: str, scratch: Path, *flags: str) -> Path:
    _helm(source, HelmCommand("pull", [f"--destination={scratch}", f"--version={version}", *flags], [reference]))
    archive = next(scratch.iterdir())
    chart_cache.keep(source.target, archive.read_bytes())
    return archive


def _from_cache(source: ManifestSource, digest: str, name: str, version: str, scratch: Path) -> Path | None:
    if not (content := chart_cache.read(source.target, digest)):
        return None
    archive = scratch / quote(f"{name}-{version}.tgz", safe="+")
    archive.write_bytes(content)
    return archive


def _helm(source: ManifestSource, command: HelmCommand) -> bytes:
    try:
        return command.run()
    except HelmError as error:
        raise SeatrialError(f"could not download {source}: helm said: {shorten(error.cause, 2000)}") from None
