"""An application's Helm release with a Widget in it, and objects that a Widget owns."""

import base64
import json
import subprocess

from seatrial.kube.client import APPLY_PATCH, MERGE_PATCH
from seatrial.kube.helm_releases import decode_release, encode_release
from tests.support.cluster import path_of
from tests.support.crds import write
from tests.support.tools import tool
from tests.support.upgrades import succeeded

PASSWORD = "made-up-password-333"
# This is how a Secret shows it.
ENCODED = base64.b64encode(PASSWORD.encode()).decode()
SECRETS = "/api/v1/namespaces/shop/secrets"


class Application:
    """Its Widget has its name. The release also has a Secret, whose content comes from a value."""

    def __init__(self, world, name, major=4, team="storefront"):
        self.world, self.name, self.major, self.team = world, name, major, team
        self.release = f"{name}-{world.group.partition('.')[0]}"
        self.key = f"shop/{self.release}"

    def deploy(self, at, spec, *flags):
        chart, widget = self.world.folder / "apps" / self.name, self.world.manifest(self.name, spec, at, namespace=None)
        widget["metadata"]["labels"] = {"team": self.team}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": self.release}}
        write(chart / "Chart.yaml", {"apiVersion": "v2", "name": self.name, "version": "1.0.0"})
        write(chart / "templates" / "all.yaml", widget, secret | {"stringData": {"password": "{{ .Values.password }}"}})
        self.helm("upgrade", "--install", self.release, chart, f"--set=password={PASSWORD}", *flags)
        return self

    def helm(self, *arguments):
        where = [f"--kubeconfig={self.world.server.kubeconfig}", "--namespace=shop"]
        # Helm would otherwise remember the versions that were served a moment ago.
        env = {"HOME": str(self.world.folder), "KUBECACHEDIR": "/dev/null"}
        command = [tool("helm", self.major), *where, *map(str, arguments)]
        return succeeded(subprocess.run(command, capture_output=True, text=True, env=env)).stdout

    def holders(self):
        """Returns Helm's Secrets, oldest first."""
        params = {"labelSelector": f"owner=helm,name={self.release}"}
        items = self.world.server.request("GET", SECRETS, params=params).body["items"]
        return [one | {"apiVersion": "v1", "kind": "Secret"} for one in items]

    def records(self):
        return list(map(decode_release, self.holders()))

    def put(self, holder):
        metadata = {key: value for key, value in holder["metadata"].items() if key != "resourceVersion"}
        path = f"{SECRETS}/{metadata['name']}"
        self.world.server.request("PUT", path, holder | {"metadata": metadata}).require("write a record")

    def set_status(self, status):
        """Gives the newest revision the status that it has while Helm works, or after."""
        holder = self.holders()[-1]
        record = decode_release(holder)
        holder["metadata"]["labels"]["status"] = record["info"]["status"] = status
        self.put(encode_release(holder, record))


class Child:
    """A Secret whose controller applies it on the server, with a reference to its Widget."""

    def __init__(self, world, owner, at):
        self.world, self.name = world, f"of-{owner}-{world.group.partition('.')[0]}"
        self._owner = {"kind": "Widget", "name": owner, "uid": world.etcd()[owner]["metadata"]["uid"]}
        self.apply(at).require("make the child")
        note = {"metadata": {"annotations": {"example.com/copy": PASSWORD}}}
        world.server.request("PATCH", f"{SECRETS}/{self.name}", note, content_type=MERGE_PATCH).require("annotate")

    def apply(self, at):
        """Without force, so that a conflict shows."""
        references = [self._owner | {"apiVersion": f"{self.world.group}/{at}"}]
        metadata = {"name": self.name, "namespace": "shop", "ownerReferences": references}
        data = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {"password": ENCODED}}
        params = {"fieldManager": "controller"}
        return self.world.server.request("PATCH", path_of(data), data, params=params, content_type=APPLY_PATCH)

    @property
    def live(self):
        return self.world.server.request("GET", f"{SECRETS}/{self.name}").body

    @property
    def state(self):
        """Returns the version that its reference names, and the field managers of that reference."""
        metadata = self.live["metadata"]
        managers = [one["manager"] for one in metadata["managedFields"] if "ownerReferences" in json.dumps(one)]
        return metadata["ownerReferences"][0]["apiVersion"].rpartition("/")[2], managers
