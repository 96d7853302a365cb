"""The `spicedb` program, which no registry has, and a client that asks and writes all the time.

SEATRIAL_SPICEDB_DIR names a folder with VERSION/spicedb for both versions below. Run them only inside a node.
"""

import collections
import contextlib
import os
import subprocess
import threading
from pathlib import Path

import grpc
import pytest
from authzed.api import v1

from tests.support.engines import KEY, SpiceDb
from tests.support.waiting import eventually

OLD, NEW = "v1.52.0", "v1.54.0"
OLD_HEAD, HALFWAY, NEW_HEAD = "add-index-for-transaction-gc", "add-schema-tables", "populate-schema-tables"
MEMBER, OUTCAST = "document:plan#view@user:member", "document:plan#view@user:outcast"
# The client grants and revokes this in turn.
TEMP = "document:plan#view@user:temp"
_FOLDER = os.environ.get("SEATRIAL_SPICEDB_DIR")
_MOST_ROUNDS = 5000

needs_spicedb = pytest.mark.skipif(not _FOLDER, reason=f"SEATRIAL_SPICEDB_DIR names no folder with {OLD} and {NEW}")


def program(version):
    return Path(_FOLDER) / version / "spicedb"


def variables(uri):
    return [f"SPICEDB_DATASTORE_CONN_URI={uri}", f"SPICEDB_GRPC_PRESHARED_KEY={KEY}"]


def run(node, command, *arguments):
    """`command` starts the program, or its stand-in, with its variables."""
    command = node.in_network(*command, *arguments, "--datastore-engine=postgres", "--skip-release-check")
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


@contextlib.contextmanager
def serving(node, command, port, log, *flags):
    """Yields a client of a server that runs outside any pod."""
    flags = ["--datastore-engine=postgres", "--skip-release-check", "--telemetry-endpoint=", *flags]
    command = node.in_network(*command, "serve", f"--grpc-addr=127.0.0.1:{port}", "--metrics-enabled=false", *flags)
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            with SpiceDb(node.expose("127.0.0.1", port)) as client:
                yield client
        finally:
            process.kill()


class BusyClient:
    """Asks and writes through the Service, each round on a new connection and with no retry."""

    def __init__(self, shop):
        self.port = shop.cluster.expose(shop.get("Service", "authz")["spec"]["clusterIP"], 50051)
        self.outcomes, self._written = collections.Counter(), []
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._keep_busy)

    def __enter__(self):
        # A new Service takes a moment to reach the node's proxy.
        with SpiceDb(self.port) as client:
            client.allows(MEMBER)
        self._thread.start()
        eventually(lambda: self.outcomes, "the client's first round")
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self._thread.join()

    def lost_writes(self):
        """Of the writes that were acknowledged, returns those that the service does not have."""
        assert self._written
        with SpiceDb(self.port) as client:
            return [name for name in self._written if not client.allows(f"document:{name}#view@user:writer")]

    def _keep_busy(self):
        for number in range(_MOST_ROUNDS):
            try:
                with SpiceDb(self.port, is_patient=False) as client:
                    self._round(client, number)
            except grpc.RpcError as error:
                self.outcomes["error", f"{error.code().name}: {error.details()}"] += 1
            if self._is_over.wait(0.2):
                return

    def _round(self, client, number):
        self.outcomes.update([("member", client.allows(MEMBER)), ("outcast", client.allows(OUTCAST))])
        client.relate(f"document:w{number}#reader@user:writer")
        self._written.append(f"w{number}")
        is_granted = number % 2 == 0
        operation = v1.RelationshipUpdate.OPERATION_TOUCH if is_granted else v1.RelationshipUpdate.OPERATION_DELETE
        client.relate(TEMP.replace("#view", "#reader"), operation=operation)
        self.outcomes["own write", client.allows(TEMP) == is_granted] += 1
