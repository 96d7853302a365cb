"""Real engines as processes on loopback, and a client of SpiceDB's for setting a scene."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import urllib.request

import grpc
import pytest
from authzed.api import v1
from authzed.api.v1.permission_service_pb2_grpc import PermissionsServiceStub
from authzed.api.v1.schema_service_pb2_grpc import SchemaServiceStub

from seatrial.programs.group import ProcessGroup
from seatrial.programs.scratch import private_folder
from tests.support import authz_spicedb, node_engines
from tests.support.cluster import Background
from tests.support.node_boot import CHECKOUT
from tests.support.node_isolation import ADDRESS, isolated
from tests.support.node_programs import node_programs, why_no_node
from tests.support.waiting import eventually

KEY = "preshared-hunter2"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def running_opa(version, files, *flags):
    """Yields its address and its log."""
    port = free_port()
    command = [node_engines.opa(version), "run", "--server", "--skip-version-check", f"--addr=127.0.0.1:{port}"]
    with _running([*command, "--log-level=error", *flags, "policy"], files, f"{port}/health") as log:
        yield f"http://127.0.0.1:{port}", log


@contextlib.contextmanager
def running_cerbos(version, files, **config):
    port = free_port()
    config |= {
        "server": {"httpListenAddr": f"127.0.0.1:{port}", "grpcListenAddr": f"127.0.0.1:{free_port()}"},
        "storage": {"driver": "disk", "disk": {"directory": "policy"}},
    }
    command = [node_engines.cerbos(version), "server", "--log-level=error", "--config=config.yaml"]
    with _running(command, files | {"../config.yaml": json.dumps(config)}, f"{port}/_cerbos/health") as log:
        yield f"http://127.0.0.1:{port}", log


@contextlib.contextmanager
def _running(command, files, health):
    def is_up():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{health}", timeout=30):
            return True
        return False

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with private_folder() as folder, ProcessGroup() as group:
        (folder / "policy").mkdir()
        for name, text in files.items():
            (folder / "policy" / name).parent.mkdir(exist_ok=True)
            (folder / "policy" / name).write_text(text)
        log = folder / "log"
        process = group.start(command, cwd=folder, log=log, env={"CERBOS_NO_TELEMETRY": "1", "HOME": str(folder)})
        eventually(is_up, command)
        yield log


def stand_in(*arguments):
    variables = [f"PYTHONPATH={CHECKOUT}", f"SPICEDB_LIBRARY={node_engines.spicedb_library()}"]
    variables.append(f"SPICEDB_GRPC_PRESHARED_KEY={KEY}")
    return ["env", *variables, sys.executable, "-m", authz_spicedb.__name__, *map(str, arguments)]


def stand_in_program(head, uri):
    """A release whose last migration is `head`."""
    return ["env", f"HEAD_MIGRATION={head}", f"SPICEDB_DATASTORE_CONN_URI={uri}", *stand_in()]


@contextlib.contextmanager
def stand_in_datastore(node, port):
    """Yields its URI."""
    with subprocess.Popen(node.in_network(*stand_in("datastore", "host", port))) as process:
        try:
            yield f"postgres://app:apppassword@{ADDRESS}:{port}"
        finally:
            process.kill()


@contextlib.contextmanager
def running_spicedbs(count):
    """Each has a datastore of its own, and all are in a network with no route out."""
    if reason := why_no_node():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with isolated(node_programs().path) as isolation, Background() as background, contextlib.ExitStack() as stack:
        ports = range(50051, 50051 + count)
        for port in ports:
            isolation.start(*stand_in("serve", "--datastore-engine=memory", f"--grpc-addr=:{port}"))
        yield [stack.enter_context(SpiceDb(background.enter(isolation.relay("127.0.0.1", port)))) for port in ports]


class SpiceDb:
    def __init__(self, port, key=KEY, is_patient=True):
        """A client that `is_patient` waits for a server that is not there."""
        self.port, self.address = port, f"127.0.0.1:{port}"
        options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
        options += [("grpc.max_reconnect_backoff_ms", 200), ("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.insecure_channel(self.address, options)
        self._permissions, self._schemas = PermissionsServiceStub(self._channel), SchemaServiceStub(self._channel)
        self._options = {"metadata": [("authorization", f"Bearer {key}")], "timeout": 240, "wait_for_ready": is_patient}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()

    def is_healthy(self):
        return self._channel.unary_unary("/grpc.health.v1.Health/Check")(b"", **self._options) == authz_spicedb.SERVING

    def write_schema(self, text):
        self._schemas.WriteSchema(v1.WriteSchemaRequest(schema=text), **self._options)

    def read_schema(self):
        return self._schemas.ReadSchema(v1.ReadSchemaRequest(), **self._options).schema_text

    def relate(self, *relationships, operation=v1.RelationshipUpdate.OPERATION_TOUCH):
        updates = [
            v1.RelationshipUpdate(
                operation=operation, relationship=v1.Relationship(resource=resource, relation=name, subject=subject)
            )
            for resource, name, subject in map(_parts, relationships)
        ]
        self._permissions.WriteRelationships(v1.WriteRelationshipsRequest(updates=updates), **self._options)

    def allows(self, check):
        resource, name, subject = _parts(check)
        newest = v1.Consistency(fully_consistent=True)
        call = v1.CheckPermissionRequest(consistency=newest, resource=resource, permission=name, subject=subject)
        reply = self._permissions.CheckPermission(call, **self._options)
        return reply.permissionship == v1.CheckPermissionResponse.PERMISSIONSHIP_HAS_PERMISSION

    def migrations(self):
        """Every run against a `datastore host`, as (migration, user)."""
        history = json.loads(self._channel.unary_unary(authz_spicedb.HISTORY)(b"", **self._options))
        return [(run["migration"], run["user"]) for run in history]


def _parts(text):
    kind, name, relation, subject_kind, subject = re.split("[:#@]", text)
    user = v1.SubjectReference(object=v1.ObjectReference(object_type=subject_kind, object_id=subject))
    return v1.ObjectReference(object_type=kind, object_id=name), relation, user
