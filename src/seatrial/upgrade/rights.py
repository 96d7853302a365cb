"""Asks the cluster whether this user may make each request of a plan and of its rollback, before the first is made."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace

from seatrial.kube.client import Client
from seatrial.kube.discovery import is_allowed
from seatrial.kube.lease import LEASES
from seatrial.kube.objects import ObjectClient
from seatrial.kube.resources import CRDS
from seatrial.model.document import ObjectRef, split_api_version
from seatrial.model.findings import Finding
from seatrial.model.install_plan import InstallPlan
from seatrial.model.rules.upgrade import RIGHT_MISSING
from seatrial.model.text import join_names
from seatrial.storage.dependants.stranded import Stranded
from seatrial.upgrade.formats.plan import CrdPlan, Hop, Order, Plan
from seatrial.upgrade.formats.record import LEASE


@dataclass(frozen=True)
class _Access:
    """The fields are those of Kubernetes' ResourceAttributes. An empty namespace or name stands for all."""

    verb: str
    group: str
    resource: str
    subresource: str = ""
    namespace: str = ""
    name: str = ""

    @property
    def subject(self) -> str:
        resource = ".".join(filter(None, [self.resource, self.group]))
        return "/".join(filter(None, [resource, self.subresource]))


async def missing_rights(client: Client, plan: Plan) -> list[Finding]:
    """Gives one finding for each resource."""
    refused: dict[str, list[_Access]] = defaultdict(list)
    for access in dict.fromkeys([one async for one in _accesses(ObjectClient(client), plan)]):
        if not await is_allowed(client, vars(access)):
            narrower = _in_each_namespace(access, plan)
            own = [one for one in narrower if not await is_allowed(client, vars(one))]
            refused[access.subject] += own if len(own) < len(narrower) else [access]
    return [_finding(subject, accesses) for subject, accesses in refused.items() if accesses]


async def missing_rights_to_repair(client: Client, found: Stranded) -> list[Finding]:
    needs = [(verb, one.newest.driver, one.newest.namespace) for one in found.releases for verb in ("get", "update")]
    needs += [(verb, one.resource, one.ref.namespace or "") for one in found.referrers for verb in ("get", "patch")]
    refused: dict[str, list[_Access]] = defaultdict(list)
    for verb, resource, namespace in dict.fromkeys(needs):
        access = _Access(verb, resource.group, resource.plural, namespace=namespace)
        if not await is_allowed(client, vars(access)):
            refused[access.subject].append(access)
    fix = "A repair needs that. Give this user the role of `seatrial repair`."
    return [replace(_finding(subject, own), fix=fix, variant=f"repair {subject}") for subject, own in refused.items()]


def _in_each_namespace(access: _Access, plan: Plan) -> list[_Access]:
    """Objects are listed for the whole cluster. But to write them, a role in each of their namespaces is enough."""
    if access.verb == "list" or access.namespace or access.name:
        return []
    name = f"{access.resource}.{access.group}"
    # The plan names a copy by its original.
    for route in (one for hop in reversed(plan.hops) for one in hop.routes):
        if route.copies_to == name:
            name = route.crd
    keys = (key for share in plan.shares for key in share.objects.get(name, ()) if "/" in key)
    return [replace(access, namespace=one) for one in sorted({key.partition("/")[0] for key in keys})]


def _finding(subject: str, accesses: list[_Access]) -> Finding:
    verbs = ", ".join(dict.fromkeys(one.verb for one in accesses))
    names = join_names(dict.fromkeys(one.name for one in accesses if one.name), 3)
    namespaces = join_names(dict.fromkeys(one.namespace for one in accesses if one.namespace), 3)
    message = f"This user may not {verbs} {subject}"
    message += f" ({names})" if names else ""
    message += f" in {namespaces}." if namespaces else "."
    return RIGHT_MISSING.finding(message, variant=subject)


async def _accesses(objects: ObjectClient, plan: Plan) -> AsyncIterator[_Access]:
    namespace, name = LEASE
    yield _Access("create", LEASES.group, LEASES.plural, namespace=namespace)
    for verb in ("get", "update"):
        yield _Access(verb, LEASES.group, LEASES.plural, namespace=namespace, name=name)
    for hop in plan.hops:
        for route in hop.routes:
            for access in _of_route(route, plan):
                yield access
        for access in _to_stop_and_start(hop):
            yield access
        for install_plan in hop.install_plans:
            async for access in _of_operator(objects, hop, install_plan):
                yield access


def _of_route(route: CrdPlan, plan: Plan) -> Iterator[_Access]:
    definition = _Access("get", CRDS.group, CRDS.plural, name=route.crd)
    yield definition
    if route.changes_crd:
        verbs = ("update", "patch") if route.old else ("create", "patch", "delete")
        yield from (replace(definition, verb=verb) for verb in verbs)
    plural, _, group = route.crd.partition(".")
    yield _Access("list", group, plural)
    if not route.copies_to and (route.moves or route.migrates_first):
        yield replace(definition, verb="patch", subresource="status")
    # Roles in single namespaces are enough, and a CRD without objects has no namespace to ask about.
    if not route.objects:
        return
    if route.copies_to:
        plural, _, group = route.copies_to.partition(".")
        yield from (_Access(verb, group, plural) for verb in ("get", "create", "patch", "delete"))
    elif route.moves or route.migrates_first:
        yield from (_Access(verb, group, plural) for verb in ("get", "patch"))
        if any(field.startswith("status") for field in route.fields):
            crd = plan.crd(route.while_moving)
            if "status" in crd.subresources(crd.reading_version):
                yield _Access("patch", group, plural, "status")


def _to_stop_and_start(hop: Hop) -> Iterator[_Access]:
    """Without these, the run would fail with the operator down, and so would its rollback."""
    workloads = hop.operator.workloads if hop.operator else []
    if workloads:
        yield _Access("list", "admissionregistration.k8s.io", "mutatingwebhookconfigurations")
        yield _Access("list", "admissionregistration.k8s.io", "validatingwebhookconfigurations")
    if hop.order is Order.STOPPED:
        yield from (_Access("list", "", "pods", namespace=ref.namespace or "") for ref in workloads)


async def _of_operator(objects: ObjectClient, hop: Hop, install_plan: InstallPlan) -> AsyncIterator[_Access]:
    needs: list[tuple[ObjectRef, tuple[str, ...]]] = [(ref, ("get",)) for ref in install_plan.workloads]
    if hop.order is Order.STOPPED and install_plan is hop.operator:
        needs += [(ref, ("patch",)) for ref in install_plan.workloads]
    if install_plan.by in ("helm", "manifests"):
        needs += [(ref, ("get", "delete", "create")) for ref in install_plan.removes]
        needs += [(ref, ("create", "delete")) for ref in install_plan.hooks or ()]
        for ref in install_plan.writes:
            path = await objects.path(ref)
            is_new = path is None or (await objects.client.request("GET", path)).status == 404
            needs.append((ref, ("get", "create", "delete") if is_new else ("get", "patch")))
    for ref, verbs in needs:
        # A kind that an earlier step brings is not known yet.
        if served := await objects.served(ref.api_version, ref.kind):
            group, namespace = split_api_version(ref.api_version)[0], ref.namespace or ""
            for verb in verbs:
                yield _Access(verb, group, served["name"], namespace=namespace, name=ref.name or "")
    if install_plan.by == "helm":
        for verb in ("list", "create", "update"):
            yield _Access(verb, "", "secrets", namespace=install_plan.storage_namespace or install_plan.namespace)
