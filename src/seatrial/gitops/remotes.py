"""Fetches what a repository names, each thing once. The names are untrusted, so only HTTPS is spoken."""

import contextlib
import re
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from seatrial.gitops.snapshot import Snapshot, committed
from seatrial.model.addresses import mirrored, redact_url, without_credentials
from seatrial.model.errors import SeatrialError
from seatrial.model.source import ManifestSource, SourceForm
from seatrial.programs.run import run
from seatrial.sources.chart_download import repository_named
from seatrial.sources.files import download, require_tls
from seatrial.sources.helm import fetch_chart

Result = TypeVar("Result")

_SSH = re.compile(r"(?:ssh://(?:[\w.-]+@)?([\w.-]+)(?::[0-9]+)?/|[\w.-]+@([\w.-]+)[:/])")
# A dependency in Chart.yaml can name a repository as `helm repo add` did.
_ALIAS = re.compile(r"(?:@|alias:)([^/]+)/(.+)")
_ONLY_HTTP = ("protocol.allow=never", "protocol.https.allow=always", "protocol.http.allow=always", "core.askPass=true")


class Remotes:
    def __init__(self, scratch: Path, stack: contextlib.ExitStack, mirrors: Mapping[str, str]) -> None:
        self._scratch, self._stack, self._mirrors = scratch, stack, mirrors
        self._results: dict[object, Any] = {}
        self._locks: dict[object, threading.Lock] = {}

    def file(self, url: str) -> bytes:
        return self.once(url, lambda: download(mirrored(url, self._mirrors)).encode())

    def chart(self, address: str, version: str) -> Path:
        name = redact_url(address) + (f"@{version}" if version else "")
        if re.search(r"[\s\0]", address) or "\0" in version:
            raise SeatrialError(f"{name} is not the address of a chart")
        source = ManifestSource(SourceForm.HELM, name, address, version)
        if alias := _ALIAS.fullmatch(address):
            source = replace(source, target=f"{repository_named(source, alias[1])}/{alias[2]}")
        source = source.through(self._mirrors)
        if not source.target.startswith("oci://"):
            require_tls(source.target, name)
        return self.once((address, version), lambda: fetch_chart(source, self.folder()))

    def repository(self, url: str, revision: str) -> Snapshot:
        url, revision = mirrored(as_https(url), self._mirrors), revision or "HEAD"
        require_tls(url, redact_url(url))
        if not re.fullmatch(r"\w[\w./@+-]*", revision) or re.search(r"[\s\0]", url):
            raise SeatrialError(f"{revision} of {redact_url(url)} is not a branch, a tag or a commit")

        def fetch() -> Snapshot:
            folder, doing = self.folder(), f"fetch {revision} of {redact_url(url)}"
            settings = [part for setting in _ONLY_HTTP for part in ("-c", setting)]
            # A commit hook's environment names the user's own repository, which must get nothing.
            own = ("--git-dir", str(folder))
            run("git", *own, "init", "--quiet", "--bare", doing=doing, cwd=folder)
            try:
                run("git", *own, *settings, "fetch", "--quiet", "--depth=1", "--", url, revision, doing=doing)
            except SeatrialError as error:
                raise SeatrialError(without_credentials(str(error))) from None
            return self._stack.enter_context(committed(folder, "FETCH_HEAD", own))

        return self.once(("git", url, revision), fetch)

    def once(self, key: object, work: Callable[[], Result]) -> Result:
        """A failure is remembered too."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._results:
                try:
                    self._results[key] = work()
                except SeatrialError as error:
                    self._results[key] = error
        result: Result = self._results[key]
        if isinstance(result, SeatrialError):
            raise SeatrialError(str(result))
        return result

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))


def as_https(url: str) -> str:
    ssh = _SSH.match(url)
    return f"https://{ssh[1] or ssh[2]}/{url[ssh.end() :]}" if ssh else url


def repository_name(url: str) -> str:
    """The name is the same for each way to write one repository's address."""
    return without_credentials(as_https(url)).partition("://")[2].rstrip("/").removesuffix(".git").lower()
