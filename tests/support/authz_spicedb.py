"""A stand-in for SpiceDB's command line, around the real engine. Run it only where there is no route out.

The engine (a shared library, on its memory datastore) gives every decision and judges every schema. The flags, the
preshared key, the health service and the migrations are imitated here. tests/authz_operator/test_real_spicedb.py holds
them to the real program.

    datastore host PORT         plays a database that the pods of `serve` share
    datastore head
    datastore migrate REVISION
    serve [FLAG]...
"""

import ctypes
import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc

# Migrations that misbehave: one fails after a first step, and one reports success and does nothing.
FAILING, HALFWAY, SKIPPED = "failing-migration", "halfway", "skipped-migration"
_STEPS = ["add-ns-config-id", "add-xid-columns", "add-xid-constraints", "drop-bigserial-ids"]
_STEPS += ["add-index-for-transaction-gc", "add-schema-tables", "populate-schema-tables", HALFWAY, FAILING]
_MIGRATE_FLAG = re.compile("--(datastore-(engine|mysql-table-prefix)|skip-release-check|migration-timeout)").match
HISTORY = "/standin.Datastore/History"
_MIGRATE = "/standin.Datastore/Migrate"
SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"


class Engine:
    def __init__(self):
        # It has no switch for its telemetry.
        os.environ["HTTPS_PROXY"] = "http://127.0.0.1:1"
        self._library = ctypes.CDLL(os.environ["SPICEDB_LIBRARY"])
        self._library.spicedb_start.restype = ctypes.c_char_p
        started = json.loads(self._library.spicedb_start(b"{}"))["data"]
        self._handle = ctypes.c_ulonglong(started["handle"])
        self._streams = grpc.insecure_channel(f"unix:{started['streaming_address']}")

    def call(self, method, request, context):
        service, name = re.fullmatch(r"/authzed\.api\.v1\.(\w+)Service/(\w+)", method).groups()
        function = getattr(self._library, "spicedb" + re.sub("([A-Z])", r"_\1", service + name).lower())
        reply, length, error = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_char_p()
        function(self._handle, request, len(request), *map(ctypes.byref, (reply, length, error)))
        if error.value:
            code, said = re.search(r"code = (\w+) desc = (.*)", error.value.decode(), re.DOTALL).groups()
            context.abort(grpc.StatusCode[re.sub("(?<=.)([A-Z])", r"_\1", code).upper()], said)
        content = ctypes.string_at(reply, length.value) if reply else b""
        self._library.spicedb_free_bytes(reply)
        return content

    def stream(self, method, request):
        return self._streams.unary_stream(method)(request)


class Datastore(Engine):
    def __init__(self):
        super().__init__()
        self._history = []

    def call(self, method, request, context):
        if method == _MIGRATE:
            self._history.append(json.loads(request))
        if method in (_MIGRATE, HISTORY):
            return json.dumps(self._history).encode()
        return super().call(method, request, context)


class Remote:
    def __init__(self, uri):
        address = urlsplit(uri)
        self._user, self._channel = address.username, grpc.insecure_channel(f"{address.hostname}:{address.port}")

    def call(self, method, request, context):
        try:
            return self._channel.unary_unary(method)(request)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())

    def stream(self, method, request):
        return self._channel.unary_stream(method)(request)

    def migrate(self, revision):
        state = self.migration()
        steps = [] if revision == SKIPPED else _STEPS[_STEPS.index(state) + 1 if state else 0 :]
        if revision not in (*steps, state, SKIPPED):
            _fail(f"unable to migrate to `{revision}` revision: unable to compute migration list")
        for step in steps[: steps.index(revision) + 1] if revision in steps else []:
            _log(**{"from": state, "to": step, "message": "migrating"})
            state = state if step == FAILING else step
        run = json.dumps({"migration": revision, "user": self._user, "state": state}).encode()
        self._channel.unary_unary(_MIGRATE)(run, wait_for_ready=True)
        if revision == FAILING:
            _fail(f"error executing migration `{revision}`")

    def migration(self):
        history = json.loads(self._channel.unary_unary(HISTORY)(b"", wait_for_ready=True))
        return history[-1]["state"] if history else ""


class Front(grpc.GenericRpcHandler):
    def __init__(self, backend, key=None, is_ready=True):
        self._backend, self._key, self._is_ready = backend, key, is_ready

    def service(self, call):
        method = call.method
        if method == "/grpc.health.v1.Health/Check":
            return grpc.unary_unary_rpc_method_handler(lambda *_: SERVING if self._is_ready else _NOT_SERVING)
        if method.endswith("/CheckBulkPermissions") and os.environ.get("LACKS_BULK_CHECKS"):
            return None
        if self._key and ("authorization", f"Bearer {self._key}") not in call.invocation_metadata:
            refusal = grpc.StatusCode.PERMISSION_DENIED, "invalid preshared key"
            return grpc.unary_unary_rpc_method_handler(lambda _, context: context.abort(*refusal))
        if method.endswith("/ReadRelationships"):
            return grpc.unary_stream_rpc_method_handler(lambda request, _: self._backend.stream(method, request))
        return grpc.unary_unary_rpc_method_handler(lambda *given: self._backend.call(method, *given))


def _front(flags):
    key = os.environ["SPICEDB_GRPC_PRESHARED_KEY"]
    if "--datastore-engine=memory" in flags:
        return Front(Engine(), key)
    datastore = Remote(os.environ["SPICEDB_DATASTORE_CONN_URI"])
    allowed = [flag.partition("=")[2] for flag in flags if flag.startswith("--datastore-allowed-migrations=")]
    if any(flag.startswith("--datastore-migration-phase=") for flag in flags):
        allowed += os.environ["PHASED_MIGRATIONS"].split()
    state, head = datastore.migration(), os.environ["HEAD_MIGRATION"]
    if not (is_ready := state in (head, *allowed)):
        _log(message=f'datastore is not migrated: currently at revision "{state}", but requires "{head}"')
    return Front(datastore, key, is_ready)


def _log(**fields):
    print(json.dumps(fields, separators=(",", ":")), file=sys.stderr, flush=True)


def _fail(error):
    _log(error=error)
    sys.exit(1)


def _listen(front, port):
    server = grpc.server(ThreadPoolExecutor(8), [front])
    server.add_insecure_port(f"0.0.0.0:{port}")
    server.start()
    signal.signal(signal.SIGTERM, lambda *_: server.stop(5))
    server.wait_for_termination()


def main(arguments):
    if os.environ.get("LACKS_DATASTORE_COMMAND") and arguments[0] != "serve":
        arguments = ["datastore", *arguments]
    match arguments:
        case ["datastore", "host", port]:
            _listen(Front(Datastore()), port)
        case ["datastore", "head", *_]:
            print(os.environ["HEAD_MIGRATION"])
        case ["datastore", "migrate", revision, *flags] if all(map(_MIGRATE_FLAG, flags)):
            Remote(os.environ["SPICEDB_DATASTORE_CONN_URI"]).migrate(revision)
        case ["serve", *flags]:
            ports = [flag.rpartition(":")[2] for flag in flags if flag.startswith("--grpc-addr=")]
            _listen(_front(flags), ports[0] if ports else 50051)
        case _:
            sys.exit(f"unknown command {arguments}")


if __name__ == "__main__":
    main(sys.argv[1:])
