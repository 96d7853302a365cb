"""Decides the type and the ports of the Service that clients use, without I/O."""

from seatrial.authz_operator.engines import ports_of
from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.spec import ServiceSpec
from seatrial.authz_operator.status import Adopted
from seatrial.model.document import Json

# From the type that the fewest clients reach to the one that the most do.
TYPES = ("ClusterIP", "NodePort", "LoadBalancer")
_OF_A_LOAD_BALANCER = (
    "allocateLoadBalancerNodePorts",
    "healthCheckNodePort",
    "loadBalancerClass",
    "loadBalancerIP",
    "loadBalancerSourceRanges",
)


def planned_service(spec: ServiceSpec, template: Json, adopted: Adopted | None) -> Json:
    """Returns what a revision records of its Service, which is only what differs from the default."""
    planned = spec.service.model_dump(by_alias=True, exclude_defaults=True, exclude={"ports"})
    ports = _planned_ports(spec, template, adopted)
    return planned if ports == _default_ports(spec.engine, adopted) else planned | {"ports": ports}


def service_spec(engine: str, planned: Json, adopted: Adopted | None) -> Json:
    """Returns the spec of the Service without its selector. `planned` comes from `planned_service`."""
    spec = (adopted.spec if adopted else {}) | {"ports": planned.get("ports") or _default_ports(engine, adopted)}
    if "type" not in planned:
        return spec
    if planned["type"] != "LoadBalancer":
        spec = _without(spec, *_OF_A_LOAD_BALANCER)
    if planned["type"] == "ClusterIP":
        spec = _without(spec, "externalTrafficPolicy") | {"ports": [_without(one, "nodePort") for one in spec["ports"]]}
    return spec | {"type": planned["type"]}


def port_key(port: Json) -> tuple[int, str]:
    """Clients know a port of a Service by this."""
    return port["port"], port.get("protocol", "TCP")


def target_in(pod: Json, port: Json) -> int | None:
    """Returns the number that a port of a Service leads to, in a pod or a template."""
    target = port.get("targetPort", port["port"])
    if isinstance(target, int):
        return target
    return next((one["containerPort"] for one in _container_ports(pod) if one.get("name") == target), None)


def _container_ports(pod: Json) -> list[Json]:
    containers = [*pod["spec"]["containers"], *pod["spec"].get("initContainers", [])]
    return [port for container in containers for port in container.get("ports", [])]


def _default_ports(engine: str, adopted: Adopted | None) -> list[Json]:
    own = ports_of(engine)
    if adopted is None:
        return [{"name": name, "port": port, "targetPort": port} for name, port in own.items()]
    first = next(iter(own.values()))
    return [port | {"targetPort": _engine_port(port, adopted, engine) or first} for port in adopted.spec["ports"]]


def _planned_ports(spec: ServiceSpec, template: Json, adopted: Adopted | None) -> list[Json]:
    """A port of an adopted Service that the new pods do not have is left out, which the gate then holds."""
    ports = _default_ports(spec.engine, None)
    if adopted:
        ports = [_adopted_port(port, adopted, spec.engine, template) for port in adopted.spec["ports"]]
    for model in spec.service.ports:
        declared = model.model_dump(by_alias=True, exclude_defaults=True)
        same = [one for one in ports if one.get("name") == model.name or port_key(one) == port_key(declared)]
        port = (same[0] if same else {}) | declared
        port["targetPort"] = target_in(template, port | {"targetPort": port.get("targetPort") or model.port})
        if port["targetPort"] is None:
            message = f"Port {model.name} of spec.service leads to {model.target_port}, which no container names."
            raise RefusedError("SettingRefused", f"{message} Add it to spec.pod.ports.")
        ports = [*(one for one in ports if one not in same), port]
    if not (ports := [port for port in ports if port["targetPort"]]):
        name = next(iter(ports_of(spec.engine)))
        fix = f"Declare the one that is in spec.service.ports, with targetPort: {name}."
        raise RefusedError("CannotAdopt", f"No port of the Service is known to be the engine's. {fix}")
    # A Service needs names as soon as it has two ports.
    return [{"name": f"port-{port['port']}"} | port for port in ports] if len(ports) > 1 else ports


def _adopted_port(port: Json, adopted: Adopted, engine: str, template: Json) -> Json:
    """Clients keep its number and its name. It keeps its target too, if the spec declares that as a further port."""
    further = {one["containerPort"] for one in _container_ports(template)} - set(ports_of(engine).values())
    target = target_in(template, port)
    return port | {"targetPort": target if target in further else _engine_port(port, adopted, engine)}


def _engine_port(port: Json, adopted: Adopted, engine: str) -> int | None:
    """Returns the engine's port that a port of an adopted Service stands for."""
    own, target = ports_of(engine), port.get("targetPort", port["port"])
    alike = [one for one in adopted.spec["ports"] if one.get("targetPort", one["port"]) == target]
    clues = [target, *(clue for one in [port, *alike] for clue in (one["port"], one.get("name")))]
    only = next(iter(own.values())) if len(alike) == len(adopted.spec["ports"]) else None
    return next((number for clue in clues for name, number in own.items() if clue in (name, number)), only)


def _without(data: Json, *keys: str) -> Json:
    return {key: value for key, value in data.items() if key not in keys}
