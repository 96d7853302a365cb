"""Flux's real controllers, on loopback. No package has them, so they come from the folder in SEATRIAL_FLUX_DIR."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from seatrial.kube.client import MERGE_PATCH
from seatrial.kube.resources import Resource
from seatrial.model.paths import value_at
from seatrial.sandbox.control_plane import free_port
from tests.support.servers import server_with_a_shop
from tests.support.tools import tool
from tests.support.waiting import eventually

_CONTROLLERS = ("source-controller", "kustomize-controller", "helm-controller")
GIT_REPOSITORIES = Resource("source.toolkit.fluxcd.io", "v1", "gitrepositories")
KUSTOMIZATIONS = Resource("kustomize.toolkit.fluxcd.io", "v1", "kustomizations")
HELM_RELEASES = Resource("helm.toolkit.fluxcd.io", "v2", "helmreleases")


class Flux:
    def __init__(self, server, programs):
        self.server, self._folder = server, server.site.folder
        for data in yaml.load_all(
            self.run("install", "--export", "--components=" + ",".join(_CONTROLLERS)), yaml.CSafeLoader
        ):
            if data and data["kind"] == "CustomResourceDefinition":
                server.install(data)
        server.add_namespace("system")
        storage = f"127.0.0.1:{free_port()}"
        (self._folder / "artifacts").mkdir()
        own = {
            "source-controller": [
                "--storage-path=artifacts",
                f"--storage-addr={storage}",
                f"--storage-adv-addr={storage}",
            ],
            "kustomize-controller": ["--requeue-dependency=1s"],
            "helm-controller": ["--requeue-dependency=1s"],
        }
        env = {"KUBECONFIG": str(server.kubeconfig), "HOME": str(self._folder), "RUNTIME_NAMESPACE": "system"}
        for name in _CONTROLLERS:
            command = [programs / name, "--metrics-addr=0", "--health-addr=0", "--max-retry-delay=3s", *own[name]]
            server.site.group.start(command, cwd=self._folder, log=self._folder / f"{name}.log", env=env)

    def run(self, *arguments):
        """Runs the flux program."""
        command = [tool("flux"), f"--kubeconfig={self.server.kubeconfig}", *arguments]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout

    def items(self, resource):
        return self.server.request("GET", resource.path()).body["items"]

    def reconcile(self, resource, name):
        asked = {"metadata": {"annotations": {"reconcile.fluxcd.io/requestedAt": str(time.time())}}}
        self.server.request("PATCH", resource.path("system", name), asked, content_type=MERGE_PATCH).require("ask")

    def sync(self, repository, source="flux-system"):
        """Waits until every Kustomization of the source has applied the last commit, and every release is ready."""
        commit = repository.git("rev-parse", "HEAD").decode().strip()
        self.reconcile(GIT_REPOSITORIES, source)

        def behind():
            time.sleep(0.5)
            own = [one for one in self.items(KUSTOMIZATIONS) if one["spec"]["sourceRef"]["name"] == source]
            stale = [one for one in own if commit not in value_at(one, ("status", "lastAppliedRevision"), "")]
            waiting = [*stale, *(one for one in self.items(HELM_RELEASES) if not _is_ready(one))]
            return [(one["metadata"]["name"], value_at(one, ("status", "conditions"))) for one in waiting]

        eventually(lambda: not behind(), behind)


def _is_ready(data):
    conditions = value_at(data, ("status", "conditions"), [])
    current = (one for one in conditions if one.get("observedGeneration") == data["metadata"]["generation"])
    is_ready = any((one["type"], one["status"]) == ("Ready", "True") for one in current)
    return is_ready and "deletionTimestamp" not in data["metadata"]


@contextlib.contextmanager
def running_flux():
    if not (programs := os.environ.get("SEATRIAL_FLUX_DIR")):
        pytest.skip(f"SEATRIAL_FLUX_DIR does not name a folder with {', '.join(_CONTROLLERS)}")
    with server_with_a_shop() as server:
        yield Flux(server, Path(programs))
