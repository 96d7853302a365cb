"""Which objects of a release get a running pod, and the images that they name."""

from collections.abc import Sequence

from seatrial.kube.helm_releases import hook_events
from seatrial.model.document import Json, as_dict
from seatrial.model.paths import ANY, find, value_at

# Helm runs no other hook in an install, an upgrade or a rollback.
_HOOKS = {f"{when}-{action}" for when in ("pre", "post") for action in ("install", "upgrade", "rollback")}
_KINDS = {("apps/v1", "Deployment"), ("apps/v1", "StatefulSet"), ("batch/v1", "Job"), ("v1", "Pod")}


def pod_spec(workload: Json) -> Json:
    return as_dict(
        workload.get("spec") if workload["kind"] == "Pod" else value_at(workload, ("spec", "template", "spec"))
    )


def images_in(workload: Json) -> list[str]:
    spec = pod_spec(workload)
    return [str(image) for key in ("initContainers", "containers") for _, image in find(spec, (key, ANY, "image"))]


def running_workloads(manifests: Sequence[Json]) -> list[Json]:
    """Returns the Deployments, the Jobs and the hooks.

    A StatefulSet is more often a database than an operator, so it runs only if the release gives its account a role, or
    has no Deployment.
    """
    accounts = {
        subject.get("name")
        for data in manifests
        for _, subject in find(data, ("subjects", ANY))
        if as_dict(subject).get("kind") == "ServiceAccount"
    }
    has_deployment = any(data["kind"] == "Deployment" for data in manifests)
    chosen = []
    for data in manifests:
        if (data["apiVersion"], data["kind"]) not in _KINDS or value_at(data, ("spec", "replicas")) == 0:
            continue
        if events := hook_events(data):
            runs = bool(_HOOKS & events)
        elif data["kind"] == "StatefulSet":
            runs = not has_deployment or pod_spec(data).get("serviceAccountName", "default") in accounts
        else:
            runs = data["kind"] != "Pod"
        if runs:
            chosen.append(data)
    return chosen
