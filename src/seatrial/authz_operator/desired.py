"""Builds the objects that run a revision, without I/O."""

from seatrial.authz_operator.engines import datastore_engine, ports_of
from seatrial.authz_operator.errors import BlockedError
from seatrial.authz_operator.names import PODS_LABEL, REVISION, job_label, scratch_name
from seatrial.authz_operator.revision import ServiceRevision
from seatrial.authz_operator.status import Adopted, Datastore
from seatrial.model.document import Json

# What a Service selects until a revision has passed the gate.
NO_PODS = {PODS_LABEL: "none"}


def named(kind: str, name: str, **content: object) -> Json:
    return {"kind": kind, "metadata": {"name": name}, **content}


def workload(revision: ServiceRevision, replicas: int | None, datastore: Datastore, is_unconfirmed: bool) -> list[Json]:
    """Pods that `is_unconfirmed` have yet to show that their migration was applied."""
    name, companions = revision.deployment, list(revision.companions)
    if revision.has_datastore:
        companions += datastore_engine(revision.engine).startup_objects(revision, datastore, is_unconfirmed)
    objects = [companion | {"metadata": {"name": name}} for companion in companions]
    budget = {"maxUnavailable": 1, "selector": _selector(name), "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return [*objects, _deployment(name, revision.template, replicas), named("PodDisruptionBudget", name, spec=budget)]


def scratch(revision: ServiceRevision) -> Json:
    return _deployment(scratch_name(revision.deployment), revision.scratch, 1)


def inspection_job(name: str, template: Json) -> Json:
    """It is tried until it is removed, since the database may not be up yet."""
    return named("Job", name, spec={"backoffLimit": 1_000_000, "template": template})


def migration_job(name: str, revision: ServiceRevision, digest: str) -> Json:
    job = named("Job", name, spec={"backoffLimit": 0, "template": revision.job["template"]})
    job["metadata"]["annotations"] = {REVISION: digest}
    return job


def migration_account(service: str, revision: ServiceRevision) -> list[Json]:
    if "account" not in revision.job:
        return []
    metadata = {"name": job_label(service), "annotations": revision.job["account"]}
    return [{"kind": "ServiceAccount", "metadata": metadata, "automountServiceAccountToken": False}]


def service(name: str, engine: str, deployment: str | None, adopted: Adopted | None) -> Json:
    selector = {PODS_LABEL: deployment} if deployment else NO_PODS
    if adopted is None:
        ports = [{"name": key, "port": port, "targetPort": port} for key, port in ports_of(engine).items()]
        return named("Service", name, spec={"selector": selector, "ports": ports})
    ports = [port | {"targetPort": engine_port(port, adopted, engine)} for port in adopted.spec["ports"]]
    return named("Service", name, spec=adopted.spec | {"selector": selector, "ports": ports})


def engine_port(port: Json, adopted: Adopted, engine: str) -> int:
    """Returns where a port of an adopted Service leads from now on. Clients keep its number and its name."""
    ports = ports_of(engine)
    has_one_port = len(ports) == 1 or len(adopted.spec["ports"]) == 1
    fallback = next(iter(ports.values())) if has_one_port else None
    clues = [port.get("targetPort"), port["port"], port.get("name")]
    found = next((number for clue in clues for name, number in ports.items() if clue in (name, number)), fallback)
    if found is None:
        raise BlockedError("CannotAdopt", f"Port {port['port']} of the Service is not named {' or '.join(ports)}.")
    return found


def _deployment(name: str, template: Json, replicas: int | None) -> Json:
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"}}
    spec = {"selector": _selector(name), "strategy": strategy, "revisionHistoryLimit": 0, "template": template}
    return named("Deployment", name, spec=spec | ({} if replicas is None else {"replicas": replicas}))


def _selector(name: str) -> Json:
    return {"matchLabels": {PODS_LABEL: name}}
