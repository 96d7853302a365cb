"""Plans the next revision from what is declared and what serves.

It does no I/O, so it refuses a change before anything has been started.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seatrial.authz.decisions import DecisionRequest, json_digest
from seatrial.authz.engine import engine_named, read_all
from seatrial.authz.request_files import in_memory
from seatrial.authz_operator.engines import datastore_engine, ports_of, stateless_engine
from seatrial.authz_operator.engines.datastore import Inspector, UpgradeInput
from seatrial.authz_operator.engines.pods import PodBuilder, image_of
from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.names import short_digest
from seatrial.authz_operator.revision import REVISION_FORMAT, RevisionData, ServiceRevision
from seatrial.authz_operator.service_ports import planned_service
from seatrial.authz_operator.sources import DeclaredSources, Files, credentials, files_digest, gunzipped
from seatrial.authz_operator.spec import DatastoreSettings
from seatrial.authz_operator.status import Adopted, Datastore, Inspection, RevisionRef
from seatrial.model.document import Json
from seatrial.model.errors import InputError
from seatrial.model.limits import MIB

_MAX_REQUESTS = 100_000
_PARTS = ("requests", "schema")


class ServiceIdentity(NamedTuple):
    namespace: str
    name: str
    uid: str


@dataclass(frozen=True)
class PlannerInput:
    identity: ServiceIdentity
    sources: DeclaredSources
    serving: RevisionData | None = None
    datastore: Datastore = field(default_factory=Datastore)
    is_adopting: bool = False
    inspection: Inspection | None = None
    # The Service as it was found, also after its adoption.
    adopted: Adopted | None = None


class PlannedInspection(NamedTuple):
    inspector: Inspector
    template: Json


class PlannedRevision(NamedTuple):
    data: RevisionData
    ref: RevisionRef
    migrations: tuple[str, ...] = ()
    is_moved: bool = False
    # If this is set, the revision is not rolled out. It gives its files to the Job that must run first.
    inspection: PlannedInspection | None = None


def plan_revision(inputs: PlannerInput) -> PlannedRevision:
    sources = inputs.sources
    for reference in sources.contents:
        sources.content(reference)
    try:
        settings = sources.spec.datastore
        planned = _plan_with_datastore(inputs, settings) if settings else _plan_stateless(inputs)
    except InputError as error:
        # The cause can quote the file.
        is_secret = sources.spec.decisions.secret or sources.spec.policy.secret
        message = f"{error.file}:{error.line or 1}: cannot be used" if is_secret else str(error)
        raise RefusedError("InvalidSource", message) from None
    for files in (planned.data.files, planned.data.record):
        if sum(map(len, files.values())) > MIB:
            raise RefusedError("TooLarge", "The policy, or the compressed requests, exceed the 1 MiB of a Secret.")
    return planned


def _plan_stateless(inputs: PlannerInput) -> PlannedRevision:
    sources, (namespace, service, _) = inputs.sources, inputs.identity
    spec = sources.spec
    engine = stateless_engine(spec.engine)
    builder = PodBuilder(service, namespace, sources, image_of(spec, engine.IMAGE, f":{spec.version}"))
    container = engine.container(builder)
    name = _deployment_name(inputs, builder, builder.template("", "", container))
    requests = _requests(sources)
    fields = {"version": spec.version, "template": builder.template(name, name, container)}
    secrets = ["requests"] if spec.decisions.secret else []
    data = RevisionData(_revision(inputs, builder, name, requests, secrets, fields), builder.files, requests)
    return PlannedRevision(data, _ref(data, sources, files_digest(sources.files(spec.policy)), is_last=True))


def _plan_with_datastore(inputs: PlannerInput, settings: DatastoreSettings) -> PlannedRevision:
    """Pods and schema never change in one step, so that each is compared on its own: first the pods, hop by hop."""
    sources, serving, (namespace, service, _) = inputs.sources, inputs.serving, inputs.identity
    spec, engine = sources.spec, datastore_engine(sources.spec.engine)
    step = engine.next_step(UpgradeInput(sources, serving, inputs.datastore, inputs.inspection, inputs.is_adopting))
    builder = PodBuilder(service, namespace, sources, step.image)
    pods = engine.pods_of(builder, step.release)
    # Only new pods can confirm a migration, and two hops may have one image and the same flags.
    name = _deployment_name(inputs, builder, [pods.template(""), step.release.migration])

    declared = engine.schema_of(sources.files(spec.policy))
    schema: str | None = declared
    requests = _requests(sources)
    secrets = [part for part, source in zip(_PARTS, (spec.decisions, spec.policy), strict=True) if source.secret]
    if serving is None or serving.revision.deployment != name:
        schema = serving.schema if serving else None
        if serving and schema not in (None, declared):
            # The new requests may name what only the new schema has.
            requests, secrets = serving.requests, [part for part in serving.revision.secrets if part in _PARTS]
    fields = {
        "version": spec.version if step.is_last else step.release.id,
        "template": pods.template(name),
        "companions": pods.companions(name),
        "release": step.release,
        "settings": settings.model_dump(mode="json", by_alias=True, exclude=set(DatastoreSettings.model_fields)),
        "job": pods.job(name),
        "scratch": pods.scratch(name),
        "scratch_limit": settings.scratch_limit,
    }
    data = RevisionData(_revision(inputs, builder, name, requests, secrets, fields), builder.files, requests, schema)
    ref = _ref(data, sources, json_digest(schema) if schema else "", is_last=step.is_last and schema == declared)
    inspection = PlannedInspection(step.inspector, step.inspector.template(builder, name)) if step.inspector else None
    return PlannedRevision(data, ref, step.migrations, step.is_moved, inspection)


def _deployment_name(inputs: PlannerInput, builder: PodBuilder, unnamed_template: Any) -> str:
    identity = inputs.identity
    return f"{identity.name}-{short_digest(json_digest([identity.uid, unnamed_template, files_digest(builder.files)]))}"


def _requests(sources: DeclaredSources) -> Files:
    stored = sources.files(sources.spec.decisions).items()
    files = {name: gunzipped(content, name) if content[:2] == b"\x1f\x8b" else content for name, content in stored}
    entries = read_all(engine_named(sources.spec.engine), in_memory(files))
    found = sum(1 for _ in itertools.islice((e for e in entries if isinstance(e, DecisionRequest)), _MAX_REQUESTS + 1))
    if not found:
        raise RefusedError("NoRequests", "spec.decisions holds no request that can be asked, so nothing is proved.")
    if found > _MAX_REQUESTS:
        raise RefusedError("TooLarge", f"spec.decisions holds more than {_MAX_REQUESTS:,} requests.")
    return files


def _revision(
    inputs: PlannerInput, builder: PodBuilder, name: str, requests: Files, secrets: list[str], fields: dict[str, Any]
) -> ServiceRevision:
    spec = builder.spec
    return ServiceRevision(
        format=REVISION_FORMAT,
        engine=spec.engine,
        deployment=name,
        files=files_digest(builder.files),
        port=next(iter(ports_of(spec.engine).values())),
        request_files=sorted(requests),
        server_name=(spec.tls.server_name or f"{builder.service}.{builder.namespace}.svc") if spec.tls else "",
        secrets=builder.secrets + secrets,
        service=planned_service(spec, fields["template"], inputs.adopted),
        **fields,
    )


def _ref(data: RevisionData, sources: DeclaredSources, policy: str, is_last: bool) -> RevisionRef:
    spec = sources.spec
    secrets = [sources.content(reference).digest for reference in credentials(spec)]
    # What can change a decision, and should be the same in every cluster.
    configuration = [spec.flags, spec.config, bool(spec.tls), spec.datastore and spec.datastore.datastore]
    variables = sorted(name for name in data.files if name.startswith("env-"))
    pinned = spec.image.rpartition("/")[2].partition(":")[2] if spec.image else ""
    return RevisionRef(
        revision=data.digest,
        deployment=data.revision.deployment,
        version=data.revision.version,
        configuration=json_digest([*configuration, variables, "" if pinned == spec.version else pinned]),
        policy=policy,
        requests=files_digest(data.requests),
        credentials=json_digest(secrets) if secrets else "",
        declared=sources.declared if is_last else "",
        service=data.revision.service,
        tls_secret=spec.tls.secret if spec.tls else "",
    )
