"""The resources that the operator uses, and the labels and annotations that it puts on its own objects."""

from seatrial.kube.resources import Resource
from seatrial.kube.roles import RBAC

GROUP = "seatrial.dev"
KIND = "AuthorizationService"
AUTHORIZATION_SERVICES = Resource(GROUP, "v1", "authorizationservices")

RESOURCES = {
    "ConfigMap": Resource("", "v1", "configmaps"),
    "Secret": Resource("", "v1", "secrets"),
    "Service": Resource("", "v1", "services"),
    "ServiceAccount": Resource("", "v1", "serviceaccounts"),
    "Pod": Resource("", "v1", "pods"),
    "Event": Resource("", "v1", "events"),
    "Deployment": Resource("apps", "v1", "deployments"),
    "Job": Resource("batch", "v1", "jobs"),
    "PodDisruptionBudget": Resource("policy", "v1", "poddisruptionbudgets"),
    "Role": Resource(RBAC, "v1", "roles"),
    "RoleBinding": Resource(RBAC, "v1", "rolebindings"),
}
# Kinds that the operator makes, repairs and removes. Its Secrets are immutable, so they are handled apart.
OWNED = ("ServiceAccount", "Role", "RoleBinding", "ConfigMap", "Service", "Deployment", "PodDisruptionBudget", "Job")

# Labels: the AuthorizationService's name, its UID, and the Deployment or Job that a pod is part of.
SERVICE_LABEL, OWNER_LABEL, PODS_LABEL = f"{GROUP}/service", f"{GROUP}/owner", f"{GROUP}/pods"
# Annotations: a digest of what the operator last wrote, the revision of a Job, and a user's request to try again.
WRITTEN, REVISION, RETRY = f"{GROUP}/written", f"{GROUP}/revision", f"{GROUP}/retry"
# An annotation with which a user asks for the previous revision.
ROLLBACK = f"{GROUP}/rollback"
FIELD_MANAGER = "seatrial-operator"
HOME_NAMESPACE = "seatrial-system"


def renewal_name(service: str, digest: str) -> str:
    return f"{service}-renewal-{short_digest(digest)}"


def short_digest(digest: str) -> str:
    return digest.removeprefix("sha256:")[:10]


def scratch_name(deployment: str) -> str:
    return f"{deployment}-scratch"


def job_label(service: str) -> str:
    return f"{service}-migration"


def baseline_name(service: str) -> str:
    return f"{service}-baseline"
