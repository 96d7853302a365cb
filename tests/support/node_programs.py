"""The programs of a Kubernetes node, from conda-forge and Debian, installed once into the user's cache."""

import asyncio
import contextlib
import fcntl
import functools
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from seatrial.model.progress import Progress
from seatrial.programs import conda
from seatrial.sandbox.binaries import DEFAULT_MINOR, nearest
from tests.support.tools import tool

_KUBERNETES = {
    "kubernetes-server": ["kube-apiserver", "kube-controller-manager", "kube-scheduler"],
    "kubernetes-node": ["kubelet", "kube-proxy"],
}
# Installing containerd would start it as a service of the machine, so these are only unpacked.
_UNPACKED = ["containerd", "runc", "containernetworking-plugins", "busybox-static"]
_INSTALLED = {"nft": "nftables", "ip": "iproute2", "openssl": "openssl"}
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Programs:
    path: str
    network_plugins: Path
    busybox: Path


@functools.cache
def why_no_node():
    """None if this machine can run a node."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "a test node needs root on Linux"
    if not shutil.which("apt-get"):
        return "a test node needs Debian's packages"
    probe = subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"], capture_output=True, text=True)
    return f"a test node needs namespaces: {probe.stderr.strip()}" if probe.returncode else None


@functools.cache
def node_programs():
    async def kubernetes():
        return await asyncio.gather(*(_kubernetes(package, names) for package, names in _KUBERNETES.items()))

    debian = built_once("node-debian", _unpack_debian)
    _install_debian()
    folders = [*asyncio.run(kubernetes()), tool("etcd").parent, debian / "usr/bin", debian / "usr/sbin", _SYSTEM_PATH]
    return Programs(":".join(map(str, folders)), debian / "usr/lib/cni", next(debian.glob("**/bin/busybox")))


@contextlib.contextmanager
def cache_lock(name, mode=fcntl.LOCK_EX):
    conda.cache_folder().mkdir(parents=True, exist_ok=True)
    with (conda.cache_folder() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, mode)
        yield


def built_once(name, build):
    """A folder of the cache that `build(folder)` fills. It appears only once it is whole."""
    target, partial = conda.cache_folder() / name, conda.cache_folder() / f"{name}.partial"
    with cache_lock(name):
        if not target.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(target)
    return target


def succeed(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert result.returncode == 0, f"{command}: {result.stderr[-2000:]}"
    return result.stdout


async def _kubernetes(package, names):
    cached = conda.cached_versions(package)
    for version, folder in cached.items():
        if version.startswith(f"1.{DEFAULT_MINOR}.") and all((folder / name).exists() for name in names):
            return folder
    published = await conda.published_versions(package)
    return await conda.install(published[nearest(published, DEFAULT_MINOR)], names, Progress())


def apt(*arguments, cwd=None):
    quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    succeed("apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=300", *arguments, cwd=cwd, env=quiet)


@functools.cache
def refresh_package_lists():
    apt("update")


def unpacked(package):
    return built_once(f"debian-{package}", lambda folder: _unpack_debian(folder, [package]))


def _unpack_debian(folder, packages=_UNPACKED):
    with cache_lock("apt"):
        refresh_package_lists()
        apt("download", *packages, cwd=folder)
    for package in list(folder.glob("*.deb")):
        succeed("dpkg-deb", "--extract", package, folder)
        package.unlink()


def chromium():
    """Root gets Debian's. For anyone else, a test that needs it is skipped without one on PATH."""
    if not shutil.which("chromium") and os.geteuid() == 0 and shutil.which("apt-get"):
        _install_debian({"chromium": "chromium"})
    return shutil.which("chromium") or pytest.skip("chromium is not on PATH")


def _install_debian(packages=_INSTALLED):
    with cache_lock("apt"):
        if missing := [package for name, package in packages.items() if not shutil.which(name, path=_SYSTEM_PATH)]:
            refresh_package_lists()
            apt("install", "--no-install-recommends", *missing)
