"""Stands in for Flux, whose controllers are in no package: it has their resources, and it reverts.

`tests/gitops/test_real_flux.py` holds its marks, its manager and its suspension to Flux's real controllers.
"""

import contextlib
import threading

from seatrial.kube.resources import Resource
from tests.support.cluster import path_of
from tests.support.crds import crd
from tests.support.waiting import eventually

ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
GROUPS = {"Kustomization": "kustomize.toolkit.fluxcd.io", "HelmRelease": "helm.toolkit.fluxcd.io"}
ACTIVE = {"Kustomization": {"path": "./apps"}, "HelmRelease": {}}
SUSPENDED = {"suspend": True}
MANAGER = "kustomize-controller"


def flux_marks(kind, name, namespace="shop"):
    """The metadata of an object that a Kustomization or a HelmRelease deploys."""
    return {"labels": {f"{GROUPS[kind]}/name": name, f"{GROUPS[kind]}/namespace": namespace}}


class Reverter:
    def __init__(self, server, kind, name, namespace="shop"):
        self._server, self._kind, group = server, kind, GROUPS[kind]
        server.apply(crd({"name": "v1", "served": True, "storage": True, "schema": ANYTHING}, kind=kind, group=group))
        eventually(lambda: server.request("GET", Resource(group, "v1", f"{kind.lower()}s").path()).ok, kind)
        self._object = {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}}
        self.resume()

    def resume(self):
        self._server.apply(self._object | {"spec": ACTIVE[self._kind]})

    def suspend(self):
        self._server.apply(self._object | {"spec": SUSPENDED})

    @contextlib.contextmanager
    def reverting(self, *manifests):
        """Applies them again and again, while its resource says so."""
        ending = threading.Event()

        def loop():
            for _ in range(3000):
                if self._server.request("GET", path_of(self._object)).body["spec"] == ACTIVE[self._kind]:
                    for data in manifests:
                        with contextlib.suppress(Exception):
                            self._server.apply(data, MANAGER)
                if ending.wait(0.2):
                    return

        thread = threading.Thread(target=loop)
        thread.start()
        try:
            yield
        finally:
            ending.set()
            thread.join()
