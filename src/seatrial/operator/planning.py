"""From what is declared and what serves to the next revision. Pure: it refuses before anything has been started."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seatrial.authz.decisions import Request, digest
from seatrial.authz.engine import engine_named, read_all
from seatrial.authz.files import in_memory
from seatrial.model.errors import InputError
from seatrial.model.limits import MIB
from seatrial.operator import update_graph
from seatrial.operator.engines import module_of, ports_of, spicedb
from seatrial.operator.engines.pods import Workload, image_of, is_pinned
from seatrial.operator.errors import RefusedError
from seatrial.operator.names import short
from seatrial.operator.revision import REVISION_FORMAT, Copy, Revision
from seatrial.operator.sources import Files, Sources, credentials, files_digest, gunzipped
from seatrial.operator.spec import Spec, SpiceDb
from seatrial.operator.status import Datastore, RevisionRef

MOST_REQUESTS = 100_000


class Identity(NamedTuple):
    namespace: str
    name: str
    uid: str


@dataclass(frozen=True)
class Situation:
    identity: Identity
    sources: Sources
    serving: Copy | None = None
    datastore: Datastore = field(default_factory=Datastore)
    is_adopting: bool = False


class Plan(NamedTuple):
    copy: Copy
    ref: RevisionRef
    migration: str = ""


def plan(situation: Situation) -> Plan:
    sources = situation.sources
    for reference in sources.contents:
        sources.content(reference)
    try:
        settings = sources.spec.spicedb
        planned = _plan_spicedb(situation, settings) if settings else _plan_stateless(situation)
    except InputError as error:
        # The cause can quote the file.
        is_secret = sources.spec.decisions.secret or sources.spec.policy.secret
        said = f"{error.file}:{error.line or 1}: cannot be used" if is_secret else str(error)
        raise RefusedError("InvalidSource", said) from None
    for files in (planned.copy.files, planned.copy.record):
        if sum(map(len, files.values())) > MIB:
            raise RefusedError("TooLarge", "The policy, or the compressed requests, exceed the 1 MiB of a Secret.")
    return planned


def _plan_stateless(situation: Situation) -> Plan:
    sources, (namespace, service, _) = situation.sources, situation.identity
    spec = sources.spec
    engine = module_of(spec.engine)
    workload = Workload(service, namespace, sources, image_of(spec, engine.IMAGE, f":{spec.version}"))
    container = engine.container(workload)
    name = _deployment_name(situation, workload, workload.template("", "", container))
    requests = _requests(sources)
    fields = {"version": spec.version, "template": workload.template(name, name, container)}
    secrets = ["requests"] * bool(spec.decisions.secret)
    copy = Copy(_revision(workload, name, requests, secrets, fields), workload.files, requests)
    return Plan(copy, _ref(copy, sources, files_digest(sources.files(spec.policy)), is_last=True))


def _plan_spicedb(situation: Situation, settings: SpiceDb) -> Plan:
    """Pods and schema never change in one step, so that each is compared on its own: first the pods, hop by hop."""
    sources, serving, (namespace, service, _) = situation.sources, situation.serving, situation.identity
    spec, graph = sources.spec, update_graph.read_graph(sources.files(settings.update_graph))
    channel = graph.channel(settings.datastore, settings.channel)
    target = channel.node(spec.version)
    node, migrates = update_graph.next_hop(
        channel, serving.revision.node if serving else None, spec.version, situation.datastore
    )
    if node.tag != target.tag and is_pinned(spec.image or ""):
        raise RefusedError("ImagePinned", f"The way to {target.id} leads through {node.id}, and spec.image is pinned.")
    tag = f":{node.tag or node.id}" + (node.digest and f"@sha256:{node.digest.removeprefix('sha256:')}")
    workload = Workload(service, namespace, sources, image_of(spec, graph.image_name or spicedb.IMAGE, tag))
    pods = spicedb.SpiceDbPods(workload, settings, node)
    # Only new pods can confirm a migration, and two hops may have one image and the same flags.
    name = _deployment_name(situation, workload, [pods.template(""), node.migration])

    declared = spicedb.schema_of(sources.files(spec.policy))
    schema: str | None = declared
    requests, secrets = _requests(sources), _secret_parts(spec)
    if serving is None or serving.revision.deployment != name:
        schema = serving.schema if serving else None
        if serving and schema not in (None, declared):
            # The new requests may name what only the new schema has.
            requests, secrets = serving.requests, [part for part in serving.revision.secrets if part in _PARTS]
    fields = {
        "version": spec.version if node == target else node.id,
        "template": pods.template(name),
        "companions": pods.companions(name),
        "node": node,
        "job": pods.job(name),
        "scratch": pods.scratch(name),
        "scratch_limit": settings.scratch_limit,
    }
    copy = Copy(_revision(workload, name, requests, secrets, fields), workload.files, requests, schema)
    ref = _ref(copy, sources, digest(schema) if schema else "", is_last=node == target and schema == declared)
    # Pods that the operator did not make could not be kept restartable.
    return Plan(copy, ref, node.migration if migrates and not situation.is_adopting else "")


_PARTS = ("requests", "schema")


def _secret_parts(spec: Spec) -> list[str]:
    return [part for part, source in zip(_PARTS, (spec.decisions, spec.policy), strict=True) if source.secret]


def _deployment_name(situation: Situation, workload: Workload, unnamed_template: Any) -> str:
    identity = situation.identity
    return f"{identity.name}-{short(digest([identity.uid, unnamed_template, files_digest(workload.files)]))}"


def _requests(sources: Sources) -> Files:
    stored = sources.files(sources.spec.decisions).items()
    files = {name: gunzipped(content, name) if content[:2] == b"\x1f\x8b" else content for name, content in stored}
    entries = read_all(engine_named(sources.spec.engine), in_memory(files))
    found = sum(1 for _ in itertools.islice((e for e in entries if isinstance(e, Request)), MOST_REQUESTS + 1))
    if not found:
        raise RefusedError("NoRequests", "spec.decisions holds no request that can be asked, so nothing is proved.")
    if found > MOST_REQUESTS:
        raise RefusedError("TooLarge", f"spec.decisions holds more than {MOST_REQUESTS:,} requests.")
    return files


def _revision(workload: Workload, name: str, requests: Files, secrets: list[str], fields: dict[str, Any]) -> Revision:
    spec = workload.spec
    return Revision(
        format=REVISION_FORMAT,
        engine=spec.engine,
        deployment=name,
        files=files_digest(workload.files),
        port=next(iter(ports_of(spec.engine).values())),
        request_files=sorted(requests),
        server_name=(spec.tls.server_name or f"{workload.service}.{workload.namespace}.svc") if spec.tls else "",
        secrets=workload.secrets + secrets,
        **fields,
    )


def _ref(copy: Copy, sources: Sources, policy: str, is_last: bool) -> RevisionRef:
    spec = sources.spec
    secrets = [sources.content(reference).digest for reference in credentials(spec)]
    # What can change a decision, and should be the same in every cluster.
    configuration = [spec.flags, spec.config, bool(spec.tls), spec.spicedb and spec.spicedb.datastore]
    variables = sorted(name for name in copy.files if name.startswith("env-"))
    pinned = spec.image.rpartition("/")[2].partition(":")[2] if spec.image else ""
    return RevisionRef(
        revision=copy.digest,
        deployment=copy.revision.deployment,
        version=copy.revision.version,
        configuration=digest([*configuration, variables, "" if pinned == spec.version else pinned]),
        policy=policy,
        requests=files_digest(copy.requests),
        credentials=digest(secrets) if secrets else "",
        declared=sources.declared if is_last else "",
    )
