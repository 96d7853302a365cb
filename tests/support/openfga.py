"""The real OpenFGA, built once into the user's cache, and a client of it for setting a scene."""

import contextlib
import functools
import json
import os
import re
import urllib.request

from seatrial.authz.openfga_model import read_model
from seatrial.authz.request_files import in_memory
from seatrial.programs.group import ProcessGroup
from seatrial.programs.scratch import private_folder
from tests.support.engines import KEY, free_port
from tests.support.node_programs import built_once, succeed
from tests.support.waiting import eventually

# On PostgreSQL the first is at revision 5, and the second at 6.
OLD, NEW = "v1.8.4", "v1.18.3"
# Without inlining, the build takes less time.
_GO = {"GOFLAGS": "-gcflags=all=-l -buildvcs=false", "CGO_ENABLED": "0"}


@functools.cache
def openfga(version):
    def install(folder):
        command = [
            "go",
            "install",
            "-trimpath",
            "-ldflags",
            "-s -w",
            f"github.com/openfga/openfga/cmd/openfga@{version}",
        ]
        succeed(*command, cwd=folder, env=os.environ | _GO | {"GOBIN": str(folder)})

    return built_once(f"openfga-{version}", install) / "openfga"


def model_of(text):
    return read_model(in_memory({"model.fga": text.encode()}), "the test").data


def tuple_of(text, **more):
    """Takes `document:plan#reader@user:member`."""
    target, relation, user = re.fullmatch("(.*?)#(.*?)@(.*)", text).groups()
    return {"user": user, "relation": relation, "object": target} | more


class OpenFga:
    def __init__(self, port, log=None):
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, path, body=None):
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, content, {"Authorization": f"Bearer {KEY}"})
        with self._opener.open(request, timeout=60) as response:
            return json.load(response)

    def is_up(self):
        with contextlib.suppress(OSError):
            return self.call("/healthz")
        return False

    def create_store(self, name, model, *tuples):
        store = self.call("/stores", {"name": name})["id"]
        self.write_model(store, model)
        self.write(store, *tuples)
        return store

    def write_model(self, store, text):
        return self.call(f"/stores/{store}/authorization-models", model_of(text))["authorization_model_id"]

    def write(self, store, *tuples, action="writes"):
        keys = [tuple_of(one) if isinstance(one, str) else one for one in tuples]
        for start in range(0, len(keys), 100):
            self.call(f"/stores/{store}/write", {action: {"tuple_keys": keys[start : start + 100]}})

    def allows(self, store, check):
        return self.call(f"/stores/{store}/check", {"tuple_key": tuple_of(check)})["allowed"]


@contextlib.contextmanager
def running_openfga(version, *flags):
    """On loopback, with its data in memory."""
    port = free_port()
    command = [openfga(version), "run", f"--http-addr=127.0.0.1:{port}", f"--grpc-addr=127.0.0.1:{free_port()}"]
    command += ["--metrics-enabled=false", "--playground-enabled=false", "--log-format=json"]
    command += ["--authn-method=preshared", f"--authn-preshared-keys={KEY}", *flags]
    with private_folder() as folder, ProcessGroup() as group:
        server = OpenFga(port, folder / "log")
        process = group.start(command, cwd=folder, log=server.log, env={"HOME": str(folder), "TMPDIR": str(folder)})
        eventually(lambda: process.poll() is not None or server.is_up(), "OpenFGA")
        assert process.poll() is None, server.log.read_text()
        yield server
