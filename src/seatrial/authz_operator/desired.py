"""Builds the objects that run a revision, without I/O."""

from seatrial.authz_operator.engines import datastore_engine
from seatrial.authz_operator.names import PODS_LABEL, REVISION, job_label, scratch_name
from seatrial.authz_operator.revision import ServiceRevision
from seatrial.authz_operator.service_ports import service_spec
from seatrial.authz_operator.status import Adopted, Datastore, RevisionRef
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


def service(name: str, engine: str, ref: RevisionRef | None, adopted: Adopted | None) -> Json:
    planned, selector = (ref.service, {PODS_LABEL: ref.deployment}) if ref else ({}, NO_PODS)
    wanted = named("Service", name, spec=service_spec(engine, planned, adopted) | {"selector": selector})
    if "annotations" in planned:
        wanted["metadata"]["annotations"] = planned["annotations"]
    return wanted


def _deployment(name: str, template: Json, replicas: int | None) -> Json:
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"}}
    spec = {"selector": _selector(name), "strategy": strategy, "revisionHistoryLimit": 0, "template": template}
    return named("Deployment", name, spec=spec | ({} if replicas is None else {"replicas": replicas}))


def _selector(name: str) -> Json:
    return {"matchLabels": {PODS_LABEL: name}}
