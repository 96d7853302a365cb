"""Real programs for tests and benchmarks, from conda-forge by way of Seatrial's own cache."""

import asyncio
import functools

from seatrial.model.progress import Progress
from seatrial.programs import conda

PACKAGES = {
    "etcd": "etcd",
    "etcdctl": "etcd",
    "flux": "flux",
    "helm": "kubernetes-helm",
    "kubectl": "kubernetes-client",
    "kustomize": "kustomize",
}


@functools.cache
def tool(name):
    package = PACKAGES[name]
    for folder in conda.cached_versions(package).values():
        if (folder / name).exists():
            return folder / name

    async def download():
        *_, newest = (await conda.published_versions(package)).values()
        return await conda.install(newest, [name], Progress()) / name

    return asyncio.run(download())
