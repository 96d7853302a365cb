"""SpiceDB: its serving pods with a dispatch ring of their own, its migration Job, and its scratch copy."""

import contextlib
import re
from collections.abc import AsyncIterator

from seatrial.authz.datastore import DatastoreService
from seatrial.authz.engine import Endpoint
from seatrial.authz_operator import update_graph
from seatrial.authz_operator.engines import pods
from seatrial.authz_operator.engines import spicedb_migrations as migrations
from seatrial.authz_operator.engines.datastore import DATASTORE_URI, UpgradeInput, UpgradeStep, migration_job
from seatrial.authz_operator.engines.pods import BYPASSES_GATE, SET_BY_OPERATOR, PodBuilder
from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.names import PODS_LABEL, scratch_name
from seatrial.authz_operator.revision import TOKEN, Release, ServiceRevision
from seatrial.authz_operator.sources import Files
from seatrial.authz_operator.spec import ServiceSpec, SpiceDb
from seatrial.authz_operator.status import Datastore
from seatrial.kube.roles import RBAC, Grant
from seatrial.model.document import Json
from seatrial.model.reading import decode

IMAGE = "ghcr.io/authzed/spicedb"
PORTS = {"grpc": 50051, "http": 8443}
SCHEMA = "SpiceDB's schema"
AFTER_FAILED_MIGRATION = "Another try goes on from the last step that was committed."
# Keys of a ConfigMap that is read whenever a container starts, so that changing it restarts nothing.
_ALLOWED_MIGRATIONS = tuple(f"ALLOWED_MIGRATION_{slot}" for slot in range(1, 13))
_START_SECONDS = 90
_FIRST_WITH_ALLOWED_MIGRATIONS = (1, 39)
_DATASTORE, _KEY = "SPICEDB_DATASTORE_CONN_URI", "SPICEDB_GRPC_PRESHARED_KEY"
_FLAGS = {
    "datastore-bootstrap-.*": BYPASSES_GATE,
    "datastore-(engine|conn-uri|allowed-migrations|migration-phase)": SET_BY_OPERATOR,
    "dispatch-(upstream-addr|cluster-(enabled|addr))": SET_BY_OPERATOR,
    "grpc-preshared-key|(grpc|http)-(addr|tls-cert-path|tls-key-path)|grpc-enabled": SET_BY_OPERATOR,
}


def schema_of(files: Files) -> str:
    """Joins the .zed files. A single file may have any name."""
    names = sorted(name for name in files if name.endswith(".zed") or len(files) == 1)
    if not (schema := "\n".join(decode(files[name], name) for name in names)).strip():
        raise RefusedError("InvalidSource", "spec.policy holds no schema in a .zed file.")
    return schema


def next_step(inputs: UpgradeInput) -> UpgradeStep:
    """Follows the update graph. It asks the program whatever neither the graph nor the status can tell."""
    spec, found = inputs.sources.spec, inputs.inspection
    settings = _settings(spec)
    graph = update_graph.read_graph(inputs.sources.files(settings.update_graph))
    listed = graph.channel(settings.datastore, settings.channel)
    serving = inputs.serving.revision.release if inputs.serving else None
    channel = listed.including(serving) if serving else listed
    is_moved = inputs.has_other_uri or _has_other_tables(inputs)

    def inspect_with(release: Release) -> UpgradeStep:
        inspector = migrations.SpiceDbInspector(settings.datastore, release)
        return UpgradeStep(release, _image(spec, graph, release), inspector=inspector)

    if channel.find(spec.version) is None and listed.ends_before(spec.version):
        unlisted = Release(id=f"v{spec.version.removeprefix('v')}", migration=found.head if found else "")
        if found is None:
            return inspect_with(unlisted)
        channel = channel.including(unlisted)
    target = channel.node(spec.version)
    if found is None and (serving is None or is_moved):
        return inspect_with(serving or target)
    # A migration was confirmed and its release does not serve, so a backup may have been restored since.
    is_ahead = serving and serving.id != target.id and serving.migration != inputs.datastore.migration
    if found is None and serving and is_ahead and migrations.tells_state(serving):
        return inspect_with(serving)
    datastore = (Datastore() if is_moved else inputs.datastore).as_found(found)
    try:
        release, migrates = update_graph.next_step(channel, None if is_moved else serving, spec.version, datastore)
    except RefusedError as refusal:
        # A backup may have been restored in place.
        if refusal.reason == "DowngradeRefused" and serving and found is None:
            return inspect_with(serving)
        raise
    if (release.tag or release.id) != (target.tag or target.id) and pods.is_pinned(spec.image or ""):
        raise RefusedError(
            "ImagePinned", f"The way to {target.id} leads through {release.id}, and spec.image is pinned."
        )
    if migrates and inputs.is_adopting:
        raise RefusedError("CannotAdopt", "The datastore is empty, so it is not the one that the Service's pods use.")
    states = migrations.states_between(settings.datastore, datastore.migration, release.migration) if migrates else ()
    if states and inputs.serving and serving and not is_moved:
        running = inputs.serving.revision
        if _lacks_slots(running, settings.datastore, [*datastore.attempted, *states]):
            return UpgradeStep(serving, _container(running)["image"], is_last=False)
    return UpgradeStep(release, _image(spec, graph, release), release == target, states, is_moved)


def pods_of(builder: PodBuilder, release: Release) -> "SpiceDbPods":
    return SpiceDbPods(builder, _settings(builder.spec), release)


def startup_objects(revision: ServiceRevision, datastore: Datastore, is_unconfirmed: bool) -> list[Json]:
    """A candidate tolerates nothing else after its migration, so that its readiness proves that it was applied."""
    assert revision.release
    slots = _slots(revision)
    if is_unconfirmed:
        allowed = [revision.release.migration] if revision.release.is_phase else []
    else:
        allowed = [*filter(None, [datastore.migration]), *datastore.attempted[1 - len(slots) :]]
    return [{"kind": "ConfigMap", "data": dict.fromkeys(slots, "none") | dict(zip(slots, allowed, strict=False))}]


migrations_begun = migrations.migrations_begun


def why_not_back(target: ServiceRevision, serving: ServiceRevision, datastore: Datastore) -> str:
    """A release may go back to a state of the datastore on which it has served, if its pods can start on that."""
    old, new = target.release, serving.release
    assert old and new
    states = [datastore.migration, *datastore.attempted]
    if old.phase != new.phase:
        cause = "it writes relationships in a form that later phases of the migration do not read"
    elif old.id == new.id or states == [old.migration]:
        return ""
    elif not _allows_migrations(target):
        cause = f"a release before v1.39 starts only at its own migration, {old.migration}"
    elif states != [new.migration] and old.migration != new.migration:
        cause = f"it has never served on a datastore past {new.migration}"
    else:
        return ""
    return f"{old.id} cannot use the datastore at {' or '.join(states)}: {cause}. {update_graph.restore_advice(old)}"


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint, revision: ServiceRevision) -> AsyncIterator[DatastoreService]:
    # gRPC is an extra, and slow to import.
    from seatrial.authz import spicedb, spicedb_schema

    async with spicedb.connect(endpoint) as client:
        yield spicedb_schema.SpiceDbDatastore(client)


class SpiceDbPods:
    def __init__(self, builder: PodBuilder, settings: SpiceDb, node: Release) -> None:
        spec = builder.spec
        pods.check_flags(spec.flags, _FLAGS)
        pods.check_flags(settings.migration.flags, _FLAGS)
        if spec.config or spec.token:
            raise pods.refusal("spec.config or spec.token", "does not apply to SpiceDB; use spec.flags")
        uri, keys = (builder.sources.value(settings.secret, key).strip() for key in ("datastore_uri", "preshared_key"))
        builder.add(DATASTORE_URI, uri, variable=_DATASTORE, is_secret=True)
        builder.add("keys", keys, variable=_KEY, is_secret=True)
        builder.add(TOKEN, keys.partition(b",")[0], is_secret=True)
        self._builder, self._spec, self._settings, self._node = builder, spec, settings, node
        self._dispatches = not spec.tls if settings.dispatch is None else settings.dispatch

    def template(self, name: str) -> Json:
        node, builder = self._node, self._builder
        args = ["--http-enabled", *self._spec.flags, f"--datastore-engine={self._settings.datastore}"]
        args += [f"--datastore-migration-phase={node.phase}"] if node.phase else []
        if migrations.release_number(node.tag or node.id) >= _FIRST_WITH_ALLOWED_MIGRATIONS:
            args += [f"--datastore-allowed-migrations=$({variable})" for variable in _ALLOWED_MIGRATIONS]
        if self._dispatches:
            ring = f"kubernetes:///{name}.{builder.namespace}:dispatch"
            args += ["--dispatch-cluster-enabled=true", f"--dispatch-upstream-addr={ring}"]
        container = self._server(args)
        # One that started before its datastore's state was allowed would never get ready. A restart reads them again.
        container["startupProbe"] = container["readinessProbe"] | {"failureThreshold": _START_SECONDS}
        container["env"] = builder.variables(name) + [
            {"name": key, "valueFrom": {"configMapKeyRef": {"name": name, "key": key}}} for key in _ALLOWED_MIGRATIONS
        ]
        template = builder.template(name, name, container)
        if self._dispatches:
            account = self._spec.pod.service_account_name or name
            template["spec"] |= {"serviceAccountName": account, "automountServiceAccountToken": True}
        return template

    def companions(self, name: str) -> list[Json]:
        """Returns the ring's Service, and the right to look up its members and nothing else."""
        if not self._dispatches:
            return []
        ports = [{"name": "dispatch", "port": 50053}]
        verbs, account = ["get", "list", "watch"], self._spec.pod.service_account_name
        rules = [
            Grant("", ["endpoints"], verbs, names=(name,)).as_rule(),
            Grant("discovery.k8s.io", ["endpointslices"], verbs).as_rule(),
        ]
        subjects = [{"kind": "ServiceAccount", "name": account or name, "namespace": self._builder.namespace}]
        return [
            *([] if account else [{"kind": "ServiceAccount"}]),
            {"kind": "Role", "rules": rules},
            {"kind": "RoleBinding", "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name}, "subjects": subjects},
            {"kind": "Service", "spec": {"clusterIP": "None", "selector": {PODS_LABEL: name}, "ports": ports}},
        ]

    def scratch(self, name: str) -> Json:
        """Returns the same engine on a datastore in memory, which no client knows and nothing else can reach."""
        flags = [flag for flag in self._spec.flags if not re.match("--(datastore|dispatch-(cluster|upstream))", flag)]
        # A trace hides the rules below a cached result.
        flags += ["--datastore-engine=memory", "--dispatch-cache-enabled=false"]
        container: Json = self._server(flags) | {"lifecycle": {}}
        container["env"] = self._builder.variables(name, without=[_DATASTORE])
        return self._builder.template(scratch_name(name), name, container)

    def job(self, name: str) -> Json:
        settings = self._settings
        args = [*migrations.command("migrate", self._node), self._node.migration, "--skip-release-check"]
        args += [*migrations.connection_flags(self._spec.flags), *settings.migration.flags]
        args.append(f"--datastore-engine={settings.datastore}")
        return migration_job(self._builder, name, settings, args, _DATASTORE, without=[_KEY])

    def _server(self, args: list[str]) -> Json:
        probe: Json = {"grpc": {"port": 50051}}
        if self._spec.tls:
            for server in ("grpc", "http"):
                args += [f"--{server}-tls-cert-path={pods.TLS_CERTIFICATE}", f"--{server}-tls-key-path={pods.TLS_KEY}"]
            # The kubelet's own gRPC probe does not speak TLS.
            probe = {"exec": {"command": ["grpc_health_probe", "-addr=localhost:50051", "-tls", "-tls-no-verify"]}}
        return self._builder.server(["serve", "--telemetry-endpoint=", "--skip-release-check", *args], probe)


def _settings(spec: ServiceSpec) -> SpiceDb:
    assert spec.spicedb
    return spec.spicedb


def _image(spec: ServiceSpec, graph: update_graph.UpdateGraph, node: Release) -> str:
    tag = f":{node.tag or node.id}" + (node.digest and f"@sha256:{node.digest.removeprefix('sha256:')}")
    return pods.image_of(spec, graph.image_name or IMAGE, tag)


def _container(revision: ServiceRevision) -> Json:
    container: Json = revision.template["spec"]["containers"][0]
    return container


def _allows_migrations(revision: ServiceRevision) -> bool:
    return any(arg.startswith("--datastore-allowed-migrations") for arg in _container(revision)["args"])


def _slots(revision: ServiceRevision) -> list[str]:
    """A stored template may have fewer than today's."""
    return [one["name"] for one in _container(revision)["env"] if one["name"] in _ALLOWED_MIGRATIONS]


def _lacks_slots(serving: ServiceRevision, datastore: str, states: list[str]) -> bool:
    """Tells whether its pods could not restart in all of `states`, while pods made today could."""
    slots = len(_slots(serving))
    if slots == len(_ALLOWED_MIGRATIONS) or not _allows_migrations(serving):
        return False
    # One slot holds the state before the Job. The way to an unknown migration may have any number of steps.
    return len(set(states)) >= slots or states[-1] not in migrations.MIGRATIONS[datastore]


def _has_other_tables(inputs: UpgradeInput) -> bool:
    def prefixes(flags: list[str]) -> list[str]:
        return [flag for flag in flags if flag.startswith("--datastore-mysql-table-prefix=")]

    serving = inputs.serving
    return bool(serving and prefixes(_container(serving.revision)["args"]) != prefixes(inputs.sources.spec.flags))
