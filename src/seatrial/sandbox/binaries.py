"""Finds kube-apiserver and etcd: in a folder that the user names, in the cache, or on conda-forge."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from seatrial.model.errors import SeatrialError
from seatrial.model.progress import Progress
from seatrial.programs import conda

DEFAULT_MINOR = 34
# This is the first release that runs CEL rules and reports unknown fields by default.
OLDEST_MINOR = 25

_SERVER, _ETCD = "kubernetes-server", "etcd"
_CONTROLLER_MANAGER = "kube-controller-manager"
_IS_RELEASE = re.compile(r"1\.[0-9]{1,3}\.[0-9]+").fullmatch
_FOLDER_VARIABLES = ("SEATRIAL_BIN_DIR", "KUBEBUILDER_ASSETS")


@dataclass(frozen=True)
class Binaries:
    apiserver: Path
    etcd: Path


def parse_minor(version: str) -> int:
    """Returns the 31 of "1.31", "v1.31.4" or "v1.31.4-eks-2d5f260"."""
    match = re.fullmatch(r"v?1\.([0-9]{1,3})([.+-].*)?", version)
    if not match:
        raise SeatrialError(f"{version!r} is not a Kubernetes version; write it as 1.{DEFAULT_MINOR}")
    return int(match[1])


async def find_binaries(minor: int | None = None, progress: Progress | None = None) -> Binaries:
    """Returns the programs of Kubernetes 1.`minor`, or of the nearest release that can be had."""
    for variable in _FOLDER_VARIABLES:
        if folder := os.environ.get(variable):
            return Binaries(_provided(variable, folder, "kube-apiserver"), _provided(variable, folder, "etcd"))
    progress = progress or Progress()
    try:
        server = await _server_folder(DEFAULT_MINOR if minor is None else minor, progress)
        return Binaries(server / "kube-apiserver", await _etcd_folder(progress) / "etcd")
    except conda.DownloadError as error:
        raise SeatrialError(
            f"{error}\nThe sandbox needs kube-apiserver and etcd. "
            "Without a network, set SEATRIAL_BIN_DIR to a folder that holds both, or copy the cache that "
            "`seatrial doctor --fill-cache` fills."
        ) from None


async def find_controller_manager(binaries: Binaries, progress: Progress) -> Path:
    """Returns the kube-controller-manager of the same release. Few runs need it, so it is downloaded apart."""
    folder = binaries.apiserver.parent
    for variable in _FOLDER_VARIABLES:
        if os.environ.get(variable):
            return _provided(variable, str(folder), _CONTROLLER_MANAGER)
    if not (folder / _CONTROLLER_MANAGER).exists():
        published = await conda.published_versions(_SERVER)
        if folder.name not in published:
            raise conda.DownloadError(f"{_SERVER} {folder.name} is no longer published; remove {folder}")
        await conda.install(published[folder.name], [_CONTROLLER_MANAGER], progress)
    return folder / _CONTROLLER_MANAGER


def is_available_offline() -> bool:
    """Says whether a sandbox can start with nothing downloaded."""
    is_cached = conda.cached_versions(_ETCD) and any(
        name.startswith(f"1.{DEFAULT_MINOR}.") for name in conda.cached_versions(_SERVER)
    )
    return bool(is_cached) or any(map(os.environ.get, _FOLDER_VARIABLES))


async def require_published() -> None:
    for package in (_SERVER, _ETCD):
        await conda.published_versions(package)


def nearest(versions: Iterable[str], minor: int) -> str | None:
    """Returns the newest patch of the closest minor version. Of two as close, the older wins, since it accepts less."""
    usable = [version for version in versions if _IS_RELEASE(version) and parse_minor(version) >= OLDEST_MINOR]
    newest_first = sorted(usable, key=_numbers, reverse=True)
    return min(newest_first, key=lambda name: (abs(parse_minor(name) - minor), parse_minor(name)), default=None)


def _provided(variable: str, folder: str, program: str) -> Path:
    path = Path(folder, program).absolute()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise SeatrialError(f"{variable} is {folder}, which holds no executable {program}")
    return path


async def _server_folder(minor: int, progress: Progress) -> Path:
    cached = conda.cached_versions(_SERVER)
    closest = nearest(cached, minor)
    if closest and parse_minor(closest) == minor:
        return cached[closest]
    try:
        published = await conda.published_versions(_SERVER)
    except conda.DownloadError:
        if closest:
            return cached[closest]
        raise
    version = nearest(published, minor)
    if version is None:
        raise conda.DownloadError(f"no {_SERVER} 1.{OLDEST_MINOR} or later is published for this platform")
    return await conda.install(published[version], ["kube-apiserver"], progress)


async def _etcd_folder(progress: Progress) -> Path:
    if cached := conda.cached_versions(_ETCD):
        return cached[max(cached, key=_numbers)]
    *_, newest = (await conda.published_versions(_ETCD)).values()
    return await conda.install(newest, ["etcd"], progress)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)]
