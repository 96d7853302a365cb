"""Real programs for tests and benchmarks, from conda-forge by way of Seatrial's own cache."""

import asyncio
import functools
import os
import subprocess

from seatrial.model.progress import Progress
from seatrial.programs import conda

# By program, its package and the versions that the tests use. The first is the usual one.
PINNED = {
    "act": ("act", ["0.2.87"]),
    "etcd": ("etcd", ["3.4.16"]),
    "etcdctl": ("etcd", ["3.4.16"]),
    "flux": ("flux", ["2.8.8"]),
    "helm": ("kubernetes-helm", ["4.2.0", "3.19.0"]),
    "helmfile": ("helmfile", ["1.5.2"]),
    "kubectl": ("kubernetes-client", ["1.34.3"]),
    "kustomize": ("kustomize", ["5.8.1"]),
}


def tool(name, major=None):
    package, versions = PINNED[name]
    version = next(one for one in versions if major is None or one.startswith(f"{major}."))
    return from_conda(package, version, name)


@functools.cache
def from_conda(package, version, name):
    folder = conda.cached_versions(package).get(version)
    if folder and (folder / name).exists():
        return folder / name

    async def download():
        return await conda.install((await conda.published_versions(package))[version], [name], Progress())

    return asyncio.run(download()) / name


def path_with(*programs):
    return os.pathsep.join([*(str(tool(name).parent) for name in programs), os.environ["PATH"]])


def run_helm(server, namespace, *arguments):
    """Runs Helm on a server of the tests, and returns what it printed."""
    command = [tool("helm"), f"--kubeconfig={server.kubeconfig}", f"--namespace={namespace}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
