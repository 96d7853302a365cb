"""Finds what would lock clients out of a candidate, whatever it decides: its TLS, its keys and its ports."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace

from seatrial.authz_operator import certificates, gate, traffic
from seatrial.authz_operator.comparison import RevisionClient
from seatrial.authz_operator.revision import CLIENT_KEYS, TOKEN, RevisionData
from seatrial.authz_operator.service_ports import TYPES, port_key, service_spec, target_in
from seatrial.authz_operator.status import Adopted, DifferenceStatus
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError

_CONNECT_SECONDS = 2
_KEY_PROBES = 5


async def of_change(
    old: RevisionClient, new: RevisionClient, adopted: Adopted | None, services: Sequence[Json]
) -> list[DifferenceStatus]:
    """`services` are the users' own."""
    before, after = old.data.revision, new.data.revision
    specs = [service_spec(after.engine, one.service, adopted) for one in (before, after)]
    found = [_lockout("spec.tls", why) for why in certificates.why_refused(old.data.files, new.data.files)]
    found += service_changes(*specs)
    found += selector_changes(services, before.template, after.template)
    if before.deployment != after.deployment:
        ports = [*specs[1]["ports"]]
        ports += [port for one in traffic.selecting(services, before.template) for port in one["spec"].get("ports", [])]
        targets = {(target_in(before.template, port), target_in(after.template, port)) for port in tcp_ports(ports)}
        found += await closed_ports(old, new, targets)
        found += await _refused_keys(old.data, new)
    return found


def service_changes(old: Json, new: Json) -> Iterator[DifferenceStatus]:
    """Takes two specs of the operator's Service."""
    was, becomes = old.get("type", TYPES[0]), new.get("type", TYPES[0])
    if was in TYPES and TYPES.index(becomes) < TYPES.index(was):
        message = f"The Service is no longer a {was}, so clients outside the cluster lose their address."
        yield _lockout("spec.service.type", message)
    kept = {port_key(port): port for port in new["ports"]}
    for port in old["ports"]:
        name, now = f"Port {port['port']} of the Service", kept.get(port_key(port))
        if now is None:
            yield _lockout("spec.service.ports", f"{name} goes away, so its clients cannot connect.")
        elif now["targetPort"] != port["targetPort"]:
            message = (
                f"{name} leads to port {now['targetPort']} in place of {port['targetPort']}, which is not compared."
            )
            yield _lockout("spec.service.ports", message)
        elif "nodePort" in port and now.get("nodePort", port["nodePort"]) != port["nodePort"]:
            yield _lockout("spec.service.ports", f"{name} leaves node port {port['nodePort']}, which clients may use.")


def selector_changes(services: Sequence[Json], old: Json, new: Json) -> Iterator[DifferenceStatus]:
    """Takes users' own Services, and two templates."""
    for service in traffic.selecting(services, old):
        name = f"Service {service['metadata']['name']}"
        if not traffic.selecting([service], new):
            yield _lockout("spec.pod.labels", f"{name} selects the serving pods, and would select no pod afterwards.")
            continue
        for port in service["spec"].get("ports", []):
            if target_in(old, port) and not target_in(new, port):
                yield _lockout("spec.pod.ports", f"{name} leads to the port {port['targetPort']}, which goes away.")


def tcp_ports(ports: Sequence[Json]) -> list[Json]:
    return [port for port in ports if port_key(port)[1] == "TCP"]


async def closed_ports(
    old: RevisionClient, new: RevisionClient, targets: set[tuple[int | None, int | None]]
) -> list[DifferenceStatus]:
    """Each of `targets` is a port of the old pods, and the port of the new pods that takes its place."""
    found = []
    further = [(was, now) for was, now in targets if was and now and now != new.data.revision.port]
    for before, after in sorted(further) if old.pods else []:
        if await _listens(new, after) is False and await _listens(old, before):
            # Its readiness does not cover this port, which may open a moment later.
            await asyncio.sleep(_CONNECT_SECONDS)
            if await _listens(new, after) is False:
                message = f"Nothing listens on port {after} of the candidate, so the clients of that port fail."
                found.append(_lockout("spec.flags", f"{message} Turn it on in the flags, or declare its sidecar."))
    return found


async def _listens(client: RevisionClient, port: int) -> bool | None:
    """Returns None if a network policy, or anything else, keeps the operator from telling."""
    async with client.context.pod_address(client.namespace, client.pods[0], port) as address:
        host, _, number = address.rpartition(":")
        try:
            reader, writer = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), number), _CONNECT_SECONDS)
        except OSError as error:
            return False if isinstance(error, ConnectionRefusedError) else None
        try:
            # A tunnel takes every connection, and then closes one that the pod refuses.
            return client.context.forwarder is None or bool(await asyncio.wait_for(reader.read(1), _CONNECT_SECONDS))
        except OSError as error:
            return isinstance(error, TimeoutError)
        finally:
            writer.close()


def keys_of(data: RevisionData) -> set[bytes]:
    """Returns the keys that clients may use. The empty one stands for none."""
    if CLIENT_KEYS in data.files:
        return {key.strip() for key in data.files[CLIENT_KEYS].split(b",")}
    return {data.files.get(TOKEN, b"")}


async def _refused_keys(old: RevisionData, new: RevisionClient) -> list[DifferenceStatus]:
    """Only the engine knows whether it still takes a key that the spec no longer names, so it is asked."""
    for key in sorted(keys_of(old) - keys_of(new.data)):
        if await _refuses(_with_key(new, key)):
            return [_key_lockout(old, key)]
    return []


async def newly_needed_key(adopted: RevisionClient, new: RevisionClient) -> list[DifferenceStatus]:
    """No spec says whether the pods of an adopted Service want a key, so they are asked without one."""
    if not (adopted.pods and new.data.files.get(TOKEN)) or await _refuses(_with_key(adopted, b"")):
        return []
    return [_key_lockout(new.data, b"")] if await _refuses(_with_key(new, b"")) else []


def _with_key(client: RevisionClient, key: bytes) -> RevisionClient:
    return replace(client, data=replace(client.data, files=client.data.files | {TOKEN: key}))


def _key_lockout(data: RevisionData, key: bytes) -> DifferenceStatus:
    source = f"spec.{data.revision.engine}.secret" if data.revision.has_datastore else "spec.token"
    if not key:
        return _lockout(source, "The candidate wants a key, so clients that send none are refused.")
    return _lockout(source, "The candidate refuses a key that works today. Promote this once no client uses that key.")


async def _refuses(client: RevisionClient) -> bool:
    try:
        return all(answer.has_failed for _, answer in await client.answers(client.data.own_requests[:_KEY_PROBES]))
    except SeatrialError:
        return True


def _lockout(source: str, message: str) -> DifferenceStatus:
    return DifferenceStatus(rule=gate.LOCKOUT_RULE, source=source, message=message)
