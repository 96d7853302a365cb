"""What installs the operator: the CRD, its permissions, and its Deployment."""

from dataclasses import dataclass

from seatrial.authz_operator import crd
from seatrial.authz_operator.names import AUTHORIZATION_SERVICES, GROUP, HOME_NAMESPACE, OWNED, RESOURCES
from seatrial.kube.pod_settings import CONTAINER_SECURITY, POD_SECURITY, SPREAD
from seatrial.kube.roles import Grant, role_and_binding
from seatrial.model.document import Json

NAME = "seatrial-operator"
_LABELS = {"app.kubernetes.io/name": NAME}
_READ = ["get", "list", "watch"]
_PORT = 8080
_ELECTION_GRANTS = (
    Grant("coordination.k8s.io", ["leases"], ["get", "update"], names=(NAME,)),
    # A name cannot limit `create`.
    Grant("coordination.k8s.io", ["leases"], ["create"]),
)


@dataclass(frozen=True)
class OperatorScope:
    # Where the operator and its Lease live.
    home: str
    # The one namespace that it serves, or None for all.
    namespace: str | None

    @classmethod
    def of(cls, namespace: str | None, all_namespaces: bool) -> "OperatorScope":
        return cls(namespace or HOME_NAMESPACE, None if all_namespaces else namespace)


def manifests(scope: OperatorScope, image: str | None, port_forward: bool) -> list[Json]:
    objects = [crd.definition()]
    if scope.home == HOME_NAMESPACE:
        objects.append({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": scope.home}})
    objects.append({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": _metadata(scope.home)})
    subject = {"kind": "ServiceAccount", "name": NAME, "namespace": scope.home}
    objects += role_and_binding(_metadata(scope.namespace), _work_grants(port_forward), subject)
    objects += role_and_binding(_metadata(scope.home, f"{NAME}-election"), _ELECTION_GRANTS, subject)
    if image:
        objects.append(_deployment(scope, image))
    return objects


def _work_grants(port_forward: bool) -> list[Grant]:
    plural = AUTHORIZATION_SERVICES.plural
    repaired: dict[str, list[str]] = {}
    for resource in (RESOURCES[kind] for kind in OWNED if kind != "Job"):
        repaired.setdefault(resource.group, []).append(resource.plural)
    return [
        Grant(GROUP, [plural], _READ),
        Grant(GROUP, [f"{plural}/status"], ["update"]),
        *(Grant(group, resources, [*_READ, "create", "update", "delete"]) for group, resources in repaired.items()),
        Grant("", ["secrets"], [*_READ, "create", "delete"]),
        Grant("batch", ["jobs"], [*_READ, "create", "delete"]),
        Grant("", ["events"], ["create"]),
        # It grants the reading of endpoints to SpiceDB's pods, and can grant only what it has.
        Grant("", ["pods", "endpoints"], _READ),
        Grant("discovery.k8s.io", ["endpointslices"], _READ),
        # Only the log of a Job says which migration a datastore is at.
        Grant("", ["pods/log"], ["get"]),
        *([Grant("", ["pods/portforward"], ["get", "create"])] if port_forward else []),
    ]


def _metadata(namespace: str | None, name: str = NAME) -> Json:
    return {"name": name} | ({"namespace": namespace} if namespace else {}) | {"labels": _LABELS}


def _deployment(scope: OperatorScope, image: str) -> Json:
    probe = {"httpGet": {"path": "/healthz", "port": "metrics"}, "timeoutSeconds": 10}
    container = {
        "name": "operator",
        "image": image,
        "command": ["seatrial", "operator", "run"],
        "args": [f"--namespace={scope.home}", *([] if scope.namespace else ["--all-namespaces"]), f"--listen=:{_PORT}"],
        "env": [{"name": "TMPDIR", "value": "/scratch"}],
        "ports": [{"name": "metrics", "containerPort": _PORT}],
        "startupProbe": probe | {"periodSeconds": 2, "failureThreshold": 90},
        "livenessProbe": probe,
        "resources": {"requests": {"cpu": "100m", "memory": "200Mi"}},
        "securityContext": CONTAINER_SECURITY,
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    }
    selector = {"matchLabels": _LABELS}
    pod = {
        "serviceAccountName": NAME,
        "securityContext": POD_SECURITY,
        "topologySpreadConstraints": [SPREAD | {"labelSelector": selector}],
        "containers": [container],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
    }
    spec = {"replicas": 2, "selector": selector, "template": {"metadata": {"labels": _LABELS}, "spec": pod}}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": _metadata(scope.home), "spec": spec}
