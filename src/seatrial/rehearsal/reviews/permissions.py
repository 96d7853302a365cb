"""Compares what the bindings of a release grant before and after its upgrade.

The release counts as a whole, so a right that only moves to another role or service account is no change.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from seatrial.kube.client import Client
from seatrial.kube.resources import Resource
from seatrial.kube.roles import RBAC
from seatrial.model.crd import Crd
from seatrial.model.document import Document, Json, ObjectRef, as_dict, metadata_of
from seatrial.model.errors import SeatrialError
from seatrial.model.findings import Finding
from seatrial.model.rules.releases import PERMISSION_ADDED, PERMISSION_MISSING
from seatrial.model.text import join_names
from seatrial.rehearsal.observer import Observer, ReleaseContents, ReleaseRun, RunContext
from seatrial.rehearsal.reviews.contents import after_upgrade, before_upgrade, mappings, of_kind, shipped, texts

_CLUSTER_ROLES = Resource(RBAC, "v1", "clusterroles")
# A rule grants the product of its lists, so a short one could fill the memory.
_MOST_RIGHTS = 500_000
_READS = ("get", "list", "watch")
# Each verb means something only on these resources.
_ESCALATING = {
    "escalate": ("roles", "clusterroles"),
    "bind": ("roles", "clusterroles"),
    "impersonate": ("users", "groups", "serviceaccounts", "uids", "userextras"),
}
# This is a role's namespace, which is None for a ClusterRole, and its name.
RoleKey = tuple[str | None, str]


@dataclass(frozen=True, slots=True)
class Right:
    """One verb on one resource. None stands for every namespace, or every name."""

    group: str
    resource: str
    verb: str
    namespace: str | None = None
    name: str | None = None

    def is_within(self, rights: Collection["Right"]) -> bool:
        subresource = self.resource.partition("/")[2]
        resources = [self.resource, "*", f"*/{subresource}"] if subresource else [self.resource, "*"]
        wider = itertools.product(
            {self.group, "*"}, resources, {self.verb, "*"}, {self.namespace, None}, {self.name, None}
        )
        return any(Right(*fields) in rights for fields in wider)


@dataclass(frozen=True)
class Binding:
    document: Document
    role: RoleKey
    # It is None if the role is not known.
    rights: frozenset[Right] | None

    @property
    def binds_service_account(self) -> bool:
        return any(
            subject.get("kind") == "ServiceAccount" or str(subject.get("name")).startswith("system:")
            for subject in mappings(self.document.data.get("subjects"))
        )

    @property
    def role_name(self) -> str:
        return f"the {'Role' if self.role[0] else 'ClusterRole'} {self.role[1]}"


class Roles:
    def __init__(self, manifests: Iterable[Json]) -> None:
        self._roles = {_key_of(data): data for data in manifests}
        self._rights_left = _MOST_RIGHTS

    def __contains__(self, key: RoleKey) -> bool:
        return key in self._roles

    def bindings_of(self, contents: ReleaseContents) -> list[Binding]:
        bindings = []
        for document in of_kind(shipped(contents), RBAC, "RoleBinding", "ClusterRoleBinding"):
            data, reference = document.data, as_dict(document.data.get("roleRef"))
            namespace = str(metadata_of(data).get("namespace")) if data["kind"] == "RoleBinding" else None
            key = namespace if reference.get("kind") == "Role" else None, str(reference.get("name"))
            if mappings(data.get("subjects")):
                rights = self._rights(key, namespace) if key in self else None
                bindings.append(Binding(document, key, rights))
        return bindings

    def _rights(self, key: RoleKey, namespace: str | None) -> frozenset[Right]:
        rights = list(itertools.islice(_rights(self._rules(key, set()), namespace), self._rights_left))
        self._rights_left -= len(rights)
        if not self._rights_left:
            raise SeatrialError(f"the releases' roles grant more than the limit of {_MOST_RIGHTS:,} single rights")
        return frozenset(rights)

    def _rules(self, key: RoleKey, seen: set[RoleKey]) -> Iterator[Json]:
        """A cluster's controller fills an aggregated role, and the sandbox runs none by default."""
        seen.add(key)
        role = self._roles[key]
        selectors = mappings(as_dict(role.get("aggregationRule")).get("clusterRoleSelectors"))
        if not selectors:
            yield from mappings(role.get("rules"))
            return
        for other, data in self._roles.items():
            labels = as_dict(metadata_of(data).get("labels"))
            if other[0] is None and other not in seen and any(_selects(one, labels) for one in selectors):
                yield from self._rules(other, seen)


def _key_of(role: Json) -> RoleKey:
    metadata = metadata_of(role)
    return str(metadata.get("namespace")) if role.get("kind") == "Role" else None, str(metadata.get("name"))


def _selects(selector: Json, labels: Json) -> bool:
    for one in mappings(selector.get("matchExpressions")):
        key, operator = str(one.get("key")), one.get("operator")
        is_there = labels.get(key) in texts(one.get("values")) if operator in ("In", "NotIn") else key in labels
        if is_there != (operator in ("In", "Exists")):
            return False
    return all(labels.get(key) == value for key, value in as_dict(selector.get("matchLabels")).items())


def _rights(rules: Iterable[Json], namespace: str | None) -> Iterator[Right]:
    for rule in rules:
        names: Sequence[str | None] = texts(rule.get("resourceNames")) or [None]
        groups, resources, verbs = (set(texts(rule.get(key))) for key in ("apiGroups", "resources", "verbs"))
        for group, resource, verb, name in itertools.product(groups, resources, verbs, names):
            yield Right(group, resource, verb, namespace, name)


class PermissionReview(Observer):
    def __init__(self) -> None:
        self._built_in: list[Json] = []

    async def prepare(self, run: RunContext) -> Iterable[Finding]:
        self._built_in = (await run.sandbox.request("GET", _CLUSTER_ROLES.path())).require("list the roles")["items"]
        return ()

    async def all_upgraded(self, run: RunContext) -> Iterable[Finding]:
        before, after = self._roles(before_upgrade(run)), self._roles(after_upgrade(run))
        # Another release of the cluster may hold the roles for this one's CRDs, or the CRDs for this one's roles.
        everybody_before = [binding for one in run.releases for binding in before.bindings_of(one.old)]
        everybody = [binding for one in run.releases for binding in after.bindings_of(one.new)]
        own_groups = {crd.group for one in run.releases for crd in one.new.crds.values()}
        findings: list[Finding] = []
        for release in (one for one in run.releases if one.is_rendered):
            old, new = before.bindings_of(release.old), after.bindings_of(release.new)
            findings += await _dangling(run, old, new, before)
            if release.old.manifests:
                findings += added_rights(old, new, own_groups, release.namespace)
            findings += unwatched_crds(release, everybody_before, everybody)
        return findings

    def _roles(self, documents: list[Document]) -> Roles:
        return Roles([*self._built_in, *(one.data for one in of_kind(documents, RBAC, "Role", "ClusterRole"))])


def added_rights(
    old: Sequence[Binding], new: Sequence[Binding], own_groups: Collection[str], namespace: str
) -> Iterator[Finding]:
    """`own_groups` are the API groups of the release's CRDs, and `namespace` is where it is installed."""
    had = {right for binding in old for right in binding.rights or ()}
    for binding in new:
        gains: dict[str, set[str]] = defaultdict(set)
        for right in binding.rights or ():
            if not right.is_within(had):
                for action, subject in _dangers(right, had, own_groups, namespace):
                    gains[action].add(subject)
        if gains:
            yield _added_finding(binding, gains)


def _dangers(
    right: Right, had: Collection[Right], own_groups: Collection[str], namespace: str
) -> Iterator[tuple[str, str]]:
    """Yields what the right lets somebody do, and to what."""
    subject = _described(right)
    if "*" in (right.group, right.verb) or right.resource.startswith("*"):
        # An operator may do anything with its own kinds.
        if right.group not in own_groups:
            yield "do anything to" if right.verb == "*" else right.verb, subject
    elif (right.group, right.resource) == ("", "secrets") and right.verb in _READS:
        # A list or a watch shows the content just as a get does.
        could_read = any(replace(right, verb=verb).is_within(had) for verb in _READS)
        # An operator that names a Secret beside itself reads its own certificate or password.
        if not could_read and not (right.name and right.namespace == namespace):
            yield "read", subject
    elif right.resource.partition("/")[0] in _ESCALATING.get(right.verb, ()):
        yield right.verb, subject


def _described(right: Right) -> str:
    if right.resource == "*":
        return "every resource" if right.group == "*" else f"every resource of {right.group or 'the core group'}"
    subject = f"{right.resource}.{right.group}" if right.group else right.resource
    subject = "Secrets" if subject == "secrets" else subject
    return f"{subject} named {right.name}" if right.name else subject


def _added_finding(binding: Binding, gains: dict[str, set[str]]) -> Finding:
    ref = ObjectRef.of(binding.document.data)
    actions = "; ".join(f"{action} {join_names(sorted(gains[action]), 3)}" for action in sorted(gains))
    where = f"In the namespace {ref.namespace}" if ref.kind == "RoleBinding" else "In the whole cluster"
    message = f"{where}, {binding.role_name} newly lets the release {actions}."
    return PERMISSION_ADDED.finding(message, object=ref, location=binding.document.origin.start)


def unwatched_crds(release: ReleaseRun, old: Sequence[Binding], new: Sequence[Binding]) -> Iterator[Finding]:
    """Charts also ship CRDs for others. So a CRD counts if it was watched, or is new beside one that is watched."""
    if any(binding.rights is None and not _had_role(old, binding) for binding in new):
        return
    had, has = _account_rights(old), _account_rights(new)
    watched = [crd for crd in release.new.crds.values() if _can_watch(has, crd)]
    for crd in release.new.crds.values():
        if crd in watched or not crd.served_versions:
            continue
        if crd.name in release.old.crds and has and _can_watch(had, crd):
            message = "The old release could list and watch it, and no service account of the new one can."
        elif release.old.crds and crd.name not in release.old.crds and any(_are_kin(crd, one) for one in watched):
            message = "The release adds this CRD, and none of its service accounts can list and watch it."
        else:
            continue
        yield PERMISSION_MISSING.finding(message, crd=crd.name, location=crd.origin.start)


def _had_role(old: Sequence[Binding], binding: Binding) -> bool:
    return any(one.role == binding.role and one.rights is not None for one in old)


def _account_rights(bindings: Sequence[Binding]) -> set[Right]:
    """An operator may be meant for one namespace, so a right in any of them will do."""
    rights = (right for binding in bindings if binding.binds_service_account for right in binding.rights or ())
    return {replace(right, namespace=None) for right in rights}


def _can_watch(rights: Collection[Right], crd: Crd) -> bool:
    return all(Right(crd.group, crd.plural, verb).is_within(rights) for verb in ("list", "watch"))


def _are_kin(crd: Crd, other: Crd) -> bool:
    """The groups of Kubernetes' own projects, such as the Gateway API, are shipped whole and implemented in part."""
    return not crd.group.endswith("k8s.io") and crd.group.split(".")[-2:] == other.group.split(".")[-2:]


async def _dangling(run: RunContext, old: Sequence[Binding], new: Sequence[Binding], before: Roles) -> list[Finding]:
    findings = []
    for binding in (one for one in new if one.rights is None):
        if binding.role in before:
            message = f"It binds {binding.role_name}, which the upgrade removes, so it grants nothing."
        elif all(one.role != binding.role for one in old) and await _cluster_lacks(run, binding.role):
            message = f"It binds {binding.role_name}, which neither the release nor the cluster has."
        else:
            continue
        ref, location = ObjectRef.of(binding.document.data), binding.document.origin.start
        findings.append(PERMISSION_MISSING.finding(message, object=ref, location=location))
    return findings


async def _cluster_lacks(run: RunContext, role: RoleKey) -> bool:
    if run.scenario.state.cluster is None:
        return False
    resource = replace(_CLUSTER_ROLES, plural="roles") if role[0] else _CLUSTER_ROLES
    async with Client(run.scenario.state.cluster) as client:
        return (await client.request("GET", resource.path(*role))).status == 404
