"""Finds the clusters that are registered with Argo CD, and the one that an Application deploys to."""

import base64
import binascii
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from seatrial.gitops.deployable import ANY_CLUSTER, list_at, text_at
from seatrial.gitops.lookup import Lookup
from seatrial.model.addresses import without_credentials
from seatrial.model.document import Document, Json, as_dict
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import value_at
from seatrial.model.source import ArgoCluster

SECRET_TYPE = "argocd.argoproj.io/secret-type"
IN_CLUSTER = ArgoCluster("in-cluster", "https://kubernetes.default.svc")
# This starts each name and address that stands for one that the repository does not give.
UNKNOWN = "unknown-cluster"
REMEDY = "List the clusters, with their labels, under argocd.clusters in seatrial.yaml."
# Each of these kinds makes a Secret, and holds its metadata at this path.
_SECRET_METADATA = {
    "Secret": ("metadata",),
    "SealedSecret": ("spec", "template", "metadata"),
    "ExternalSecret": ("spec", "target", "template", "metadata"),
}


def registered_clusters(lookup: Lookup) -> dict[str, tuple[ArgoCluster, str]]:
    """Returns each cluster by its name, with the file that registers it. A Secret outranks the settings."""
    # Each Application asks, and the answer changes only when more has been rendered.
    state = "clusters", id(lookup.rendered), len(lookup.rendered)
    return lookup.repository.remotes.once(state, lambda: _read_clusters(lookup))


def _read_clusters(lookup: Lookup) -> dict[str, tuple[ArgoCluster, str]]:
    clusters = {}
    for cluster in lookup.repository.options.argo_clusters:
        server = IN_CLUSTER.server if cluster.name == IN_CLUSTER.name else f"https://{UNKNOWN}-{cluster.name}"
        labels = {**cluster.labels, SECRET_TYPE: "cluster"}
        clusters[cluster.name] = replace(cluster, server=cluster.server or server, labels=labels), ""
    has_settings = bool(clusters)
    for document in lookup.all_of_kinds(_SECRET_METADATA):
        found = _cluster_in(document)
        if found and not (has_settings and UNKNOWN in found.name):
            clusters[found.name] = found, document.origin.start.file or ""
    return clusters


def _cluster_in(document: Document) -> ArgoCluster | None:
    data = document.data
    metadata = as_dict(value_at(data, _SECRET_METADATA[data["kind"]]))
    labels, annotations = (texts(metadata.get(key)) for key in ("labels", "annotations"))
    if labels.get(SECRET_TYPE) != "cluster":
        return None
    name, server, project = (_entry(data, key) for key in ("name", "server", "project"))
    unknown = f"{UNKNOWN}-{text_at(data, 'metadata', 'name')}"
    return ArgoCluster(name or unknown, server or f"https://{unknown}", labels, annotations, project)


def _entry(secret: Json, key: str) -> str:
    """The result is empty if the entry is encrypted, or comes from a secret store."""
    value = text_at(secret, "stringData", key) or text_at(secret, "spec", "target", "template", "data", key)
    try:
        value = value or base64.b64decode(text_at(secret, "data", key), validate=True).decode()
    except (binascii.Error, ValueError):
        return ""
    return "" if value.startswith("ENC[") or "{{" in value else value


def destination_of(application: Json, lookup: Lookup) -> str:
    """Returns one name for a cluster, whether the Application gives its name or its address."""
    name, server = (text_at(application, "spec", "destination", key).rstrip("/") for key in ("name", "server"))
    if not (name or server) or name == IN_CLUSTER.name or server.startswith(IN_CLUSTER.server):
        return ""
    for cluster, _ in registered_clusters(lookup).values():
        if name == cluster.name or server == cluster.server.rstrip("/"):
            if cluster.server.startswith(IN_CLUSTER.server):
                return ""
            name = cluster.name
    name = name or without_credentials(server)
    return ANY_CLUSTER if UNKNOWN in name or "{{" in name else name


def selects(selector: Any, labels: Mapping[str, str]) -> bool:
    """Applies a Kubernetes label selector."""
    if any(labels.get(key) != value for key, value in texts(value_at(selector, ("matchLabels",))).items()):
        return False
    for expression in list_at(selector, "matchExpressions"):
        key, operator = text_at(expression, "key"), text_at(expression, "operator")
        is_in = labels.get(key) in list_at(expression, "values")
        outcomes = {"In": is_in, "NotIn": not is_in, "Exists": key in labels, "DoesNotExist": key not in labels}
        if operator not in outcomes:
            raise SeatrialError(f"a selector has the operator {operator!r}, which Argo CD does not know")
        if not outcomes[operator]:
            return False
    return True


def texts(mapping: Any) -> dict[str, str]:
    return {key: str(value) for key, value in as_dict(mapping).items()}
