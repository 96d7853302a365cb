"""A real one-node cluster, with pods, Jobs, Services and RBAC, and with no Docker, DNS or route out.

with running_node(context="rehearsal") as node:
    node.load_image("local/opa:1.9.0", {"/opa": opa_binary}, ["/opa"])
    node.load_python_image("local/seatrial:1", "-m", "seatrial")
    seatrial("storage", "--kubeconfig", node.kubeconfig)
"""

import base64
import contextlib
import hashlib
import io
import json
import os
import platform
import sys
import tarfile
import time
from pathlib import Path

import pytest

from seatrial.kube.client import NO_RETRIES, Client
from seatrial.kube.response import UnreachableError
from seatrial.kube.target import Target
from tests.support import node_boot
from tests.support.cluster import Background, Cluster
from tests.support.node_isolation import ADDRESS, isolated
from tests.support.node_programs import node_programs, succeed, why_no_node
from tests.support.servers import Site
from tests.support.tools import tool

_BOOT_SECONDS = 300


class Node(Cluster):
    """`kubeconfig` works in the test process, and `inner_kubeconfig` in the node's network.

    `inside` is an event loop in that network: what `inside.run(coroutine)` connects to are pods and cluster IPs.
    """

    def __init__(self, isolation, background, inside, context, flags):
        self._isolation, self._background, self.inside = isolation, background, inside
        self.run, self.context, self.folder = background.run, context, isolation.folder
        inside.run(_call(isolation.enter_network))
        self._token = node_boot.write_credentials(self.folder)
        self.certificate = self.folder / "node.crt"
        node_boot.start_control_plane(isolation, flags)
        node_boot.start_runtime(isolation, node_programs())

        self.address = f"https://127.0.0.1:{self.expose(ADDRESS, node_boot.API_PORT)}"
        self.client = background.enter(Client(Target.with_token(context, self.address, self._token, self.certificate)))
        self.kubeconfig, self.inner_kubeconfig = self.write_kubeconfig(), self.write_kubeconfig(inner=True)

        self._await("containerd", lambda: "successfully booted" in (self.folder / "containerd.log").read_text())
        self.load_image(node_boot.PAUSE_IMAGE, {"/busybox": node_programs().busybox}, ["/busybox", "sleep", "999d"])
        self._await("the API server", lambda: self._answer("/readyz") is not None)
        node_boot.start_node(isolation, self.inner_kubeconfig)
        self._await("the node", self._takes_pods)

    def write_kubeconfig(self, service_account=None, *, inner=False):
        """For the admin, or for `service_account`, which is `namespace/name`."""
        namespace, _, user = (service_account or "default/admin").partition("/")
        token = self._token
        if service_account:
            path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{user}/token"
            token = self.request("POST", path, {"spec": {}}).require("make a token")["status"]["token"]
        server = f"https://{ADDRESS}:{node_boot.API_PORT}" if inner else self.address
        authority = base64.b64encode(self.certificate.read_bytes()).decode()
        name = self.context
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
            "clusters": [{"name": name, "cluster": {"server": server, "certificate-authority-data": authority}}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        path = self.folder / f"kubeconfig-{namespace}-{user}{'-inner' * inner}"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def expose(self, host, port):
        """A port of 127.0.0.1 that leads to a pod or a cluster IP."""
        return self._background.enter(self._isolation.relay(host, port))

    def in_network(self, *command):
        """`command`, changed so that it runs in the node's network. Pass it to `subprocess`."""
        return ["nsenter", f"--target={self._isolation.pid}", "--net", *map(str, command)]

    def kubectl(self, *arguments, stdin=None):
        flags = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/kubectl"]
        return succeed(tool("kubectl"), *flags, *arguments, input=stdin, text=True)

    def etcdctl(self, *arguments, stdin=None):
        command = self.in_network(tool("etcdctl"), "--command-timeout=60s", "--dial-timeout=60s", *arguments)
        return succeed(*command, input=stdin, env={"PATH": node_programs().path})

    raw = Site.raw

    def add_namespace(self, name, labels=None):
        """Waits until pods can be made in it."""
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels or {}}})
        self._await(name, lambda: self._answer(f"/api/v1/namespaces/{name}/serviceaccounts/default"))

    def load_image(self, name, files, entrypoint, env=None):
        """`files` maps a path in the image to a file or folder here, or to bytes. The machine's libraries are there."""
        layer = _archive(files)
        config = {
            "os": "linux",
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "config": {
                "Entrypoint": list(map(str, entrypoint)),
                "Env": [f"{key}={value}" for key, value in (env or {}).items()],
            },
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
        }
        index = [{"Config": "config", "RepoTags": [name], "Layers": ["layer"]}]
        image = {"layer": layer, "config": json.dumps(config).encode(), "manifest.json": json.dumps(index).encode()}
        self.load_archive(_archive(image))

    def load_archive(self, content):
        """`content` is an image as `docker save` or `crane pull` writes it."""
        self._isolation.run("ctr", "--namespace=k8s.io", "images", "import", "-", input=content)

    def load_python_image(self, name, *arguments, files=None, env=None):
        """An image that runs this interpreter with `arguments`. It can import `tests`, and has `seatrial` on PATH."""
        environment = {"PATH": Path(sys.executable).parent, "PYTHONPATH": node_boot.CHECKOUT, "PYTHONUNBUFFERED": 1}
        self.load_image(name, {"/empty": b""} | (files or {}), [sys.executable, *arguments], environment | (env or {}))

    def kill_container(self, pod):
        """As a crash would: the pod stays, and the kubelet restarts its first container."""
        identity = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        self._isolation.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", identity)

    def _answer(self, path):
        with contextlib.suppress(UnreachableError):
            reply = self.request("GET", path, retries=NO_RETRIES)
            return reply.content if reply.ok else None
        return None

    def _takes_pods(self):
        node = json.loads(self._answer("/api/v1/nodes/node") or "null")
        has_account = self._answer("/api/v1/namespaces/default/serviceaccounts/default")
        return node and has_account and not node["spec"].get("taints")

    def _await(self, what, probe):
        deadline = time.monotonic() + _BOOT_SECONDS
        while not probe():
            for log, daemon in self._isolation.daemons.items():
                assert daemon.poll() is None, f"{log.stem} ended: {log.read_text()[-2000:]}"
            assert time.monotonic() < deadline, f"timed out waiting for {what}"
            time.sleep(0.1)


@contextlib.contextmanager
def running_node(context="node", flags=()):
    """`flags` are further ones for the API server."""
    if reason := why_no_node():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with isolated(node_programs().path) as isolation, Background() as background, Background() as inside:
        yield Node(isolation, background, inside, context, flags)


async def _call(function):
    return function()


def _archive(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for target, source in files.items():
            if isinstance(source, bytes):
                entry = tarfile.TarInfo(target.lstrip("/"))
                entry.size, entry.mode = len(source), 0o755
                archive.addfile(entry, io.BytesIO(source))
            else:
                archive.add(source, target.lstrip("/"))
    return buffer.getvalue()
