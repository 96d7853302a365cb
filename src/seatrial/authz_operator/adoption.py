"""Adopts a Service that exists before any revision serves, once a candidate has matched the pods behind it."""

import itertools
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from seatrial.authz_operator import desired, gate, lockouts
from seatrial.authz_operator.comparison import RevisionClient
from seatrial.authz_operator.errors import BlockedError
from seatrial.authz_operator.health import ready_pods
from seatrial.authz_operator.managed_service import ManagedService
from seatrial.authz_operator.names import PODS_LABEL, RESOURCES, SERVICE_LABEL
from seatrial.authz_operator.revision import RevisionData
from seatrial.authz_operator.service_ports import port_key, service_spec, target_in
from seatrial.authz_operator.sources import SourceRef, references
from seatrial.authz_operator.spec import ServiceSpec
from seatrial.authz_operator.status import Adopted, DifferenceStatus, Phase
from seatrial.kube.pod_settings import is_sidecar
from seatrial.model.document import Json

_ACCOUNT_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount"
# What follows one of these flags is the engine's policy, its configuration or its own certificate.
_REPLACED_FLAG = re.compile(
    r"-[bcsw]|--(server|bundle|watch|config(-file)?|((grpc|http)-)?tls-(cert|key|private)[\w-]*)"
).fullmatch


async def reconcile_adoption(service: ManagedService) -> bool:
    """Notes the Service in the status, or gives it back after a rollback. False if there is none to adopt."""
    name, status = service.name, service.status
    live = await service.objects.find("Service", name)
    if live is None or live["spec"].get("selector") == desired.NO_PODS:
        service.status = status.replace(adopted=None)
        return False
    is_owned = service.objects.owns(live)
    if is_owned and status.rollout_phase is Phase.ROLLING_BACK:
        if status.adopted and PODS_LABEL not in status.adopted.spec["selector"]:
            await service.objects.release(live, status.adopted.spec)
        return status.adopted is not None
    if is_owned and status.format and not status.adopted:
        # It was made for this rollout, so another selector is drift.
        return False
    # One that is the operator's own outlived the status. Its pods are a baseline like any other.
    if not (is_owned or service.spec.adopt):
        fix = "Set spec.adopt to compare with it and then take it over, or choose another name."
        raise BlockedError("ServiceNotOwned", f"Service {name} exists, and is not this AuthorizationService's. {fix}")
    controllers = [owner for owner in live["metadata"].get("ownerReferences", []) if owner.get("controller")]
    if controllers and not is_owned:
        raise BlockedError("CannotAdopt", f"Service {name} belongs to a {controllers[0]['kind']}.")
    if not (live["spec"].get("selector") and live["spec"].get("ports")):
        raise BlockedError("CannotAdopt", f"Service {name} selects no pods, so there is nothing to compare with.")
    adopted = Adopted(spec=live["spec"], replicas=len(await _selected_pods(service, live["spec"])))
    service.status = status.replace(adopted=adopted)
    return True


async def baseline(service: ManagedService, adopted: Adopted, candidate: RevisionData) -> RevisionClient:
    """Its pods are asked with the candidate's token and trust, as clients will go on to do."""
    pods, revision = await _selected_pods(service, adopted.spec), candidate.revision
    planned = service_spec(revision.engine, revision.service, adopted)["ports"]
    leading = {port_key(port) for port in planned if port["targetPort"] == revision.port}
    # If every port leads to a sidecar, the engine is asked on its usual one.
    port = next((port for port in adopted.spec["ports"] if port_key(port) in leading), {"port": revision.port})
    target = target_in(pods[0], port) if pods else None
    return RevisionClient(service.context, service.namespace, candidate, ready_pods(pods) if target else (), target)


async def losses(
    service: ManagedService, adopted: Adopted, old: RevisionClient, new: RevisionClient
) -> list[DifferenceStatus]:
    """Returns what the pods behind the Service have, and the candidate lacks."""
    if not (pods := await _selected_pods(service, adopted.spec)):
        return []
    revision, pod = new.data.revision, pods[0]
    planned = service_spec(revision.engine, revision.service, adopted)
    now = {port_key(port): port["targetPort"] for port in planned["ports"]}
    targets = {(target_in(pod, one), now.get(port_key(one))) for one in lockouts.tcp_ports(adopted.spec["ports"])}
    # Clients keep the ports that remain, wherever those lead from now on.
    kept = [port | {"targetPort": now[port_key(port)]} for port in adopted.spec["ports"] if port_key(port) in now]
    return [
        *missing_ports(adopted, planned, pod),
        *missing_parts(service.spec, pod, next(iter(service.pods(revision.deployment)), revision.template), old.port),
        *lockouts.service_changes(adopted.spec | {"ports": kept}, planned),
        *await lockouts.closed_ports(old, new, targets),
        *await lockouts.newly_needed_key(old, new),
    ]


def missing_ports(adopted: Adopted, planned: Json, pod: Json) -> Iterator[DifferenceStatus]:
    kept = {port_key(port) for port in planned["ports"]}
    for port in adopted.spec["ports"]:
        if port_key(port) not in kept:
            target = port.get("targetPort", port["port"])
            name = f"name: {target}, " if isinstance(target, str) else ""
            declared = f"{{{name}containerPort: {target_in(pod, port) or 'NUMBER'}}}"
            fix = f"Add {declared} to spec.pod.ports or to a sidecar's ports, and make the new pods listen there."
            yield _loss("spec.pod.ports", f"Port {port['port']} of the Service would go away. {fix}")


def missing_parts(spec: ServiceSpec, pod: Json, candidate: Json, port: int | None) -> Iterator[DifferenceStatus]:
    """Takes two running pods, so that what a mesh injects into both is no loss. `port` is the old engine's."""
    engine = _engine_container(pod, spec.engine, port)
    present = {container["name"] for container in _running_containers(candidate)}
    for container in _running_containers(pod):
        if container is not engine and container["name"] not in present:
            message = f"The sidecar {container['name']} would go away. Add it to spec.pod.sidecars."
            yield _loss("spec.pod.sidecars", message)
    mounts = {mount["mountPath"] for one in _running_containers(candidate) for mount in one.get("volumeMounts", [])}
    volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
    for mount in engine.get("volumeMounts", []):
        is_kept = mount["mountPath"] in mounts or mount["name"] in {volume.name for volume in spec.pod.volumes}
        if not (is_kept or _is_replaced(spec, engine, mount, volumes[mount["name"]])):
            fix = "Add it to spec.pod.volumes, or promote if it only holds what the spec now declares."
            yield _loss("spec.pod.volumes", f"The volume {mount['name']} at {mount['mountPath']} would go away. {fix}")


def _engine_container(pod: Json, engine: str, port: int | None) -> Json:
    containers: list[Json] = pod["spec"]["containers"]

    def likeness(container: Json) -> tuple[bool, bool, bool]:
        program = container["image"].rpartition("/")[2]
        listens = port in [one["containerPort"] for one in container.get("ports", [])]
        return container["name"] == engine, program.startswith(engine), listens

    return max(containers, key=likeness)


def _running_containers(pod: Json) -> list[Json]:
    sidecars = [one for one in pod["spec"].get("initContainers", []) if is_sidecar(one)]
    return [*pod["spec"]["containers"], *sidecars]


def _is_replaced(spec: ServiceSpec, engine: Json, mount: Json, volume: Json) -> bool:
    """The operator brings its own policy, configuration, certificate and scratch space."""
    if "emptyDir" in volume or mount["mountPath"] == _ACCOUNT_TOKEN:
        return True
    sources = [
        SourceRef("ConfigMap", volume.get("configMap", {}).get("name", "")),
        SourceRef("Secret", volume.get("secret", {}).get("secretName", "")),
    ]
    if set(sources) & set(references(spec)):
        return True
    words = [word for argument in engine.get("args", []) for word in argument.split("=", 1)]
    for before, word in itertools.pairwise(["", *words]):
        is_inside = word.startswith("/") and PurePosixPath(word).is_relative_to(mount["mountPath"])
        if is_inside and (not before.startswith("-") or _REPLACED_FLAG(before)):
            return True
    return False


def _loss(source: str, message: str) -> DifferenceStatus:
    return DifferenceStatus(rule=gate.ADOPTION_RULE, source=source, message=message)


async def _selected_pods(service: ManagedService, spec: Json) -> list[Json]:
    """Returns the ready ones. A candidate that has the same labels is no baseline."""
    selector = [f"{key}={value}" for key, value in spec["selector"].items()]
    if PODS_LABEL not in spec["selector"]:
        selector.append(f"{SERVICE_LABEL}!={service.name}")
    path, params = RESOURCES["Pod"].path(service.namespace), {"labelSelector": ",".join(selector)}
    return [pod async for pod in service.context.client.items(path, params=params) if ready_pods([pod])]
