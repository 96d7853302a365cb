"""Builds RBAC roles, and lists the least that each command must be allowed in a cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from seatrial.kube.resources import CRDS
from seatrial.model.document import Json

RBAC = "rbac.authorization.k8s.io"
# As a group, it stands for the resources that the command is run on.
YOURS = "(yours)"
# As a group, it says that the resources are paths of the server.
PATHS = "(paths)"


@dataclass(frozen=True)
class Grant:
    group: str
    resources: Sequence[str]
    verbs: Sequence[str]
    # It says what happens without this grant, if the command can do without it.
    otherwise: str = ""
    namespace: str | None = None
    names: tuple[str, ...] = ()

    def as_rule(self) -> Json:
        if self.group == PATHS:
            return {"nonResourceURLs": list(self.resources), "verbs": list(self.verbs)}
        rule = {"apiGroups": [self.group], "resources": list(self.resources), "verbs": list(self.verbs)}
        return rule | ({"resourceNames": list(self.names)} if self.names else {})


_ADMISSION = "admissionregistration.k8s.io"
_WEBHOOKS = ("mutatingwebhookconfigurations", "validatingwebhookconfigurations")
_POLICIES = tuple(
    f"{kind}admission{what}" for kind in ("mutating", "validating") for what in ("policies", "policybindings")
)
_WORKLOADS = ("deployments", "statefulsets", "daemonsets")
_UNVERIFIED = "dependants are unverified"
_SERVICES = ("seatrial.dev", ("authorizationservices",))

_READING = (Grant(CRDS.group, (CRDS.plural,), ("get", "list")), Grant(YOURS, ("",), ("get", "list")))
_STRANDED = (
    Grant("*", ("*",), ("list",), _UNVERIFIED),
    Grant("", ("secrets", "configmaps"), ("get",), "Helm releases are unverified"),
)
_DEPENDANTS = (*_STRANDED, Grant(PATHS, ("/metrics",), ("get",), "requests at old versions are unverified"))
_REPAIRING = (
    Grant("", ("secrets", "configmaps"), ("update",), "Helm releases are not repaired"),
    Grant("*", ("*",), ("get", "patch"), "owner references are not repaired"),
)
_EDITING_CRDS = Grant(CRDS.group, (CRDS.plural, f"{CRDS.plural}/status"), ("patch",), names=(YOURS,))
_REWRITING = (
    _EDITING_CRDS,
    Grant(YOURS, ("", "/status"), ("patch",)),
    Grant(_ADMISSION, _WEBHOOKS + _POLICIES, ("list",), "every object costs a dry run"),
    Grant(PATHS, ("/flagz",), ("get",), "--settle is 60s"),
    Grant("", ("pods",), ("list",), "--settle is 60s", "kube-system"),
)
# Helm keeps a release in Secrets, and its objects may be of any kind.
_COPYING_A_RELEASE = (
    Grant("", ("secrets",), ("list",), "the live Helm release is unverified"),
    Grant("*", ("*",), ("get",), "the live release is unverified"),
)
_PLANNING = (
    *_READING,
    _COPYING_A_RELEASE[1],
    *_STRANDED,
    Grant("", ("namespaces",), ("get",), names=("kube-system",)),
    Grant("", ("namespaces",), ("list",), "no owner by a namespace's label"),
    Grant("kustomize.toolkit.fluxcd.io", ("kustomizations",), ("list",), "Flux must be vouched for"),
    Grant("helm.toolkit.fluxcd.io", ("helmreleases",), ("list",), "Flux must be vouched for"),
    Grant("argoproj.io", ("applications", "applicationsets"), ("list",), "Argo CD must be vouched for"),
)
_NO_OPERATOR = "only releases of CRDs alone"
_UPGRADING = (
    *_PLANNING,
    *_REWRITING,
    Grant(CRDS.group, (CRDS.plural,), ("create", "update", "delete"), names=(YOURS,)),
    Grant(YOURS, ("",), ("create", "delete")),
    Grant("coordination.k8s.io", ("leases",), ("create",), namespace="kube-system"),
    Grant("coordination.k8s.io", ("leases",), ("get", "update"), namespace="kube-system", names=("seatrial-upgrade",)),
    Grant("apps", _WORKLOADS, ("get", "patch"), _NO_OPERATOR),
    Grant(_ADMISSION, _WEBHOOKS, ("get", "patch"), _NO_OPERATOR),
    Grant("", ("pods", "nodes"), ("list",), _NO_OPERATOR),
    Grant("", ("services",), ("get",), _NO_OPERATOR),
)
_NO_VERSION = "some versions and installers are unverified"
_NO_FAILURES = "their failures are unverified"
_INVENTORY = (
    Grant(CRDS.group, (CRDS.plural,), ("list",)),
    Grant(YOURS, ("",), ("list",), "objects are not counted"),
    Grant("", ("secrets", "configmaps"), ("get", "list"), "Helm releases are unverified"),
    Grant("apps", ("deployments", "statefulsets"), ("list",), _NO_VERSION),
    Grant(RBAC, ("clusterroles", "clusterrolebindings", "roles", "rolebindings"), ("list",), _NO_VERSION),
    Grant("", ("services",), ("get",), "idle conversion webhooks are unverified"),
    Grant("discovery.k8s.io", ("endpointslices",), ("list",), "idle conversion webhooks are unverified"),
    Grant("kustomize.toolkit.fluxcd.io", ("kustomizations",), ("list",), _NO_FAILURES),
    Grant("helm.toolkit.fluxcd.io", ("helmreleases",), ("list",), _NO_FAILURES),
    Grant("argoproj.io", ("applications", "applicationsets"), ("list",), _NO_FAILURES),
    Grant("operators.coreos.com", ("clusterserviceversions",), ("list",), _NO_FAILURES),
)
ROLES: dict[str, tuple[Grant, ...]] = {
    "diff": _READING[:1],
    "check": (*_READING, *_COPYING_A_RELEASE),
    "storage": (*_READING, *_DEPENDANTS),
    "inventory": _INVENTORY,
    "migrate": (*_READING, *_REWRITING),
    "retire": (*_READING, *_DEPENDANTS, *_REWRITING[:3]),
    "repair": (*_READING, *_STRANDED, *_REPAIRING),
    "plan": _PLANNING,
    "apply": _UPGRADING,
    "rollback": _UPGRADING,
    "authz-fleet": (Grant(*_SERVICES, ("list",)),),
    "authz-promote": (Grant(*_SERVICES, ("get", "patch")),),
    "authz-rollback": (Grant(*_SERVICES, ("get", "patch")),),
}


def grants_for(command: str, resources: Sequence[str]) -> Iterator[Grant]:
    """`resources` are such as `widgets.example.com`, `*.example.com`, `secrets` or `*.*`."""
    parts = [name.partition(".")[::2] for name in resources]
    for grant in ROLES[command]:
        if grant.group == YOURS:
            yield from (
                replace(grant, group=group, resources=tuple(plural + one for one in grant.resources))
                for plural, group in parts
            )
        elif grant.names == (YOURS,):
            # RBAC has no wildcard in a name.
            yield replace(grant, names=() if any("*" in name for name in resources) else tuple(resources))
        else:
            yield grant


def role_manifests(command: str, resources: Sequence[str], name: str, subject: Json | None = None) -> list[Json]:
    """Returns a ClusterRole, and a Role for what is needed in kube-system alone. A `subject` adds their bindings."""
    grants, manifests = list(grants_for(command, resources)), []
    for namespace in dict.fromkeys(grant.namespace for grant in grants):
        metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
        manifests += role_and_binding(metadata, [grant for grant in grants if grant.namespace == namespace], subject)
    return manifests


def role_and_binding(metadata: Json, grants: Sequence[Grant], subject: Json | None) -> list[Json]:
    """Returns a Role if `metadata` has a namespace, and otherwise a ClusterRole. Only a `subject` gets a binding."""
    kind = "Role" if "namespace" in metadata else "ClusterRole"
    head = {"apiVersion": f"{RBAC}/v1", "kind": kind, "metadata": metadata}
    manifests: list[Json] = [head | {"rules": [grant.as_rule() for grant in grants]}]
    if subject:
        binding = {"roleRef": {"apiGroup": RBAC, "kind": kind, "name": metadata["name"]}, "subjects": [subject]}
        manifests.append(head | {"kind": f"{kind}Binding", "metadata": dict(metadata)} | binding)
    return manifests
