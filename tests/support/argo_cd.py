"""The real Argo CD, in a network namespace of its own, since its metrics listen on every address."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import fcntl
import json
import os
import socket
import struct
import time
from urllib.parse import urlsplit

import pytest

from seatrial.kube.client import MERGE_PATCH
from seatrial.kube.resources import Resource
from seatrial.model.paths import value_at
from seatrial.programs.group import ProcessGroup
from seatrial.sandbox.egress import join_streams
from tests.support.crds import crd
from tests.support.gitops import Repository
from tests.support.node_programs import why_no_node
from tests.support.servers import Server, running_site
from tests.support.tools import from_conda, tool
from tests.support.waiting import eventually

API = "argoproj.io/v1alpha1"
APPLICATIONS = Resource("argoproj.io", "v1alpha1", "applications")
IN_CLUSTER = "https://kubernetes.default.svc"
_ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1
_REDIS, _REPO_SERVER = "127.0.0.1:6379", "127.0.0.1:8081"
# Watching every kind of the server would only cost time.
_WATCHED = [
    {"apiGroups": [""], "kinds": ["ConfigMap", "Namespace", "Secret"]},
    {"apiGroups": ["apps"], "kinds": ["Deployment"]},
    {"apiGroups": ["apiextensions.k8s.io", "argoproj.io", "example.com", "*.test"]},
]


def argo_object(kind, name, spec, **metadata):
    return {"apiVersion": API, "kind": kind, "metadata": {"name": name, "namespace": "argocd"} | metadata, "spec": spec}


class ArgoCd:
    """It manages `server`, and can read `repository` at `url`."""

    def __init__(self, server, folder, group, inside):
        self.server, self._folder, self._group, self._inside = server, folder, group, inside
        self.repository = Repository(folder / "fleet")
        self.url = f"file://{self.repository.root}"
        self.repository.git("remote", "add", "origin", self.url)
        self._idle = set()
        self._install()
        self.reach(server.address)
        redis = from_conda("redis-server", "8.8.0", "redis-server")
        self._start("redis", redis, "--bind", "127.0.0.1", "--save", "")
        argocd = from_conda("argocd-cli", "3.4.3", "argocd")
        self._start(
            "argocd-repo-server", argocd, "--disable-tls", f"--redis={_REDIS}", "--revision-cache-expiration=1s"
        )
        eventually(lambda: inside.submit(_accepts, _REPO_SERVER).result(), self.logs)
        flags = ["--repo-server-plaintext", "--namespace=argocd"]
        self._start(
            "argocd-applicationset-controller", argocd, *flags, f"--argocd-repo-server={_REPO_SERVER}", "--probe-addr=0"
        )
        flags += [f"--repo-server={_REPO_SERVER}", f"--redis={_REDIS}", "--status-processors=2"]
        self._start("argocd-application-controller", argocd, *flags, "--operation-processors=2")

    def reach(self, url):
        """Lets Argo CD reach a server of the tests, at the same address."""
        port = urlsplit(url).port
        listener = self._inside.submit(socket.create_server, ("127.0.0.1", port)).result()

        async def relay(*near):
            await join_streams(near, await asyncio.open_connection("127.0.0.1", port))

        self.server.site.background.stack.callback(self.server.run(asyncio.start_server(relay, sock=listener)).close)

    def cluster_secret(self, name, **labels):
        """Each such cluster is the one server, under another address."""
        site = self.server.site
        config = {"bearerToken": site.tokens["admin"], "tlsClientConfig": {"insecure": True}}
        labels |= {"argocd.argoproj.io/secret-type": "cluster"}
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": f"cluster-{name}", "namespace": "argocd", "labels": labels},
            "stringData": {"name": name, "server": self.server.address, "config": json.dumps(config)},
        }

    def applications(self):
        listed = self.server.request("GET", APPLICATIONS.path("argocd")).require("list the Applications")
        return {one["metadata"]["name"]: one for one in listed["items"]}

    def patch(self, kind, name, patch):
        path = Resource("argoproj.io", "v1alpha1", f"{kind.lower()}s").path("argocd", name)
        self.server.request("PATCH", path, patch, content_type=MERGE_PATCH).require("patch")

    def refresh(self, *names):
        for name in names:
            self.patch("Application", name, {"metadata": {"annotations": {"argocd.argoproj.io/refresh": "normal"}}})

    def wait(self, probe, describe=str):
        """Argo CD can miss an operation that it has just asked for, until its next refresh minutes later."""

        def nudging():
            time.sleep(1)
            asked = {name: one for name, one in self.applications().items() if "operation" in one}
            phases = {name: value_at(one, ("status", "operationState", "phase")) for name, one in asked.items()}
            idle = {name for name, phase in phases.items() if phase != "Running"}
            self.refresh(*(idle & self._idle))
            self._idle = idle - self._idle
            return probe()

        eventually(nudging, lambda: f"{describe()}\n{self.logs()}")

    def logs(self):
        lines = (line for log in sorted(self._folder.glob("argocd*.log")) for line in log.read_text().splitlines())
        return "\n".join([line[:400] for line in lines if '"info"' not in line][-10:])

    def _install(self):
        server = self.server
        for kind in ("Application", "ApplicationSet", "AppProject"):
            version = {"name": "v1alpha1", "served": True, "storage": True, "schema": _ANYTHING}
            status = {"subresources": {"status": {}}} if kind == "ApplicationSet" else {}
            server.install(crd(version | status, kind=kind, group="argoproj.io"))
        server.add_namespace("argocd")
        metadata = {"namespace": "argocd", "labels": {"app.kubernetes.io/part-of": "argocd"}}
        settings = {"data": {"resource.inclusions": json.dumps(_WATCHED)}}
        server.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata | {"name": "argocd-cm"}} | settings)
        key = {"stringData": {"server.secretkey": "test"}}
        server.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata | {"name": "argocd-secret"}} | key)
        anywhere = {
            "sourceRepos": ["*"],
            "destinations": [{"server": "*", "namespace": "*"}],
            "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
        }
        server.apply(argo_object("AppProject", "default", anywhere))
        # The server builds this document on the first request, which takes longer than Argo CD waits.
        server.request("GET", "/openapi/v2")

    def _start(self, name, *command):
        home = self._folder / name
        home.mkdir()
        env = {
            "ARGOCD_BINARY_NAME": name,
            "ARGOCD_FAKE_IN_CLUSTER": "true",
            "ARGOCD_GPG_ENABLED": "false",
            "ARGOCD_ASK_PASS_SOCK": "../askpass",
            "KUBECONFIG": str(self.server.kubeconfig),
            "PATH": os.pathsep.join([str(tool("helm", 3).parent), str(tool("kustomize").parent), os.defpath]),
        }
        folders = ("HOME", "TMPDIR", "ARGOCD_PLUGINSOCKFILEPATH", "ARGOCD_TLS_DATA_PATH", "ARGOCD_SSH_DATA_PATH")
        env |= dict.fromkeys(folders, str(home))
        self._inside.submit(self._group.start, command, cwd=home, log=self._folder / f"{name}.log", env=env).result()


def _accepts(address):
    host, _, port = address.partition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def _enter_new_network():
    """Moves the calling thread, and so the processes that it starts, to a network that has only loopback."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "could not make a network namespace")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


@contextlib.contextmanager
def running_argo_cd(folder):
    if reason := why_no_node():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with (
        running_site() as site,
        concurrent.futures.ThreadPoolExecutor(1, initializer=_enter_new_network) as inside,
        ProcessGroup() as group,
    ):
        # No garbage collector runs, so a foreground deletion would never end.
        server = Server(site, ["--enable-garbage-collector=false"])
        server.add_namespace("shop")
        yield ArgoCd(server, folder, group, inside)
