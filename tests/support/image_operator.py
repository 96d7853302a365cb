"""The Go operator of tests/operator: its images, and a chart for it in the manner of kubebuilder's."""

import functools
import json
import os
import subprocess
from pathlib import Path

from seatrial.programs import conda
from tests.support.crds import INTEGER, STRING, crd, manifest, obj, version, write
from tests.support.images import layer

NAMESPACE, NAME = "widget-system", "widget-operator"
_SOURCE = Path(__file__).parents[1] / "operator"
# `make lint` has the same, so that Go's cache serves both.
_GO_SETTINGS = {"GOFLAGS": "-gcflags=all=-l -buildvcs=false", "CGO_ENABLED": "0"}
_STATUS = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_FIELDS = {"tier": STRING, "storage": STRING, "secret": STRING, "note": STRING}
_INJECTED = {"cert-manager.io/inject-ca-from": f"{NAMESPACE}/{NAME}"}
_ALL_VERBS = ["get", "list", "watch", "create", "update", "patch", "delete"]


@functools.cache
def program():
    """Go finds by itself that a program is up to date."""
    path = conda.cache_folder() / "tests" / NAME
    command = ["go", "build", "-trimpath", "-ldflags=-s -w", "-o", path, "."]
    result = subprocess.run(command, cwd=_SOURCE, env=os.environ | _GO_SETTINGS, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return path


class Releases:
    """Each release is the one program, and a layer with the file that says how it behaves."""

    def __init__(self, registry):
        self._registry, self._count = registry, 0
        self._base = registry.push(f"{NAME}:base", {"/operator": program()}, ["/operator"])

    def image(self, **behaviour):
        """The keywords are the fields of `Release` in main.go."""
        self._count += 1
        reference = f"{self._registry.address}/{NAME}:{self._count}"
        packed = self._registry.folder / "release.tar.gz"
        packed.write_bytes(layer({"/release.json": json.dumps(behaviour).encode()}))
        self._registry.crane("append", "--base", self._base, "-f", packed, "-t", reference)
        return reference

    def chart(self, folder, number, *more, crds=None, lacks=(), **behaviour):
        """Returns it as a source. Its role `lacks` each verb and resource that is named, as in "patch statefulsets"."""
        crds = [widget_crd()] if crds is None else crds
        write(folder / "templates" / "all.yaml", *crds, *_manifests(self.image(**behaviour), lacks), *more)
        (folder / "Chart.yaml").write_text(f"apiVersion: v2\nname: {NAME}\nversion: {number}\n")
        return f"helm:{folder}"


def widget(name, at="v1", **spec):
    return manifest({"size" if at == "v1" else "replicas": 1} | spec, name=name, api_version=f"example.com/{at}")


def widget_crd(storage="v1", **more_fields):
    """What v1 calls size is replicas in v2."""
    versions = [
        version(name, obj(**{count: INTEGER} | _FIELDS | more_fields), storage=name == storage, status=_STATUS)
        for name, count in (("v1", "size"), ("v2", "replicas"))
    ]
    webhook = {"clientConfig": _client_config("/convert"), "conversionReviewVersions": ["v1"]}
    return crd(*versions, annotations=_INJECTED, conversion={"strategy": "Webhook", "webhook": webhook})


def secret(namespace, name, password):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"password": password}}


def _client_config(path):
    return {"service": {"namespace": NAMESPACE, "name": NAME, "path": path}}


def _object(api_version, kind, is_namespaced=True, **rest):
    metadata = {"name": NAME} | ({"namespace": NAMESPACE} if is_namespaced else {}) | rest.pop("metadata", {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata} | rest


def _manifests(image, lacks):
    rbac, labels = "rbac.authorization.k8s.io", {"app": NAME}
    resources = {
        "": ["configmaps", "persistentvolumeclaims", "secrets", "events"],
        "apps": ["statefulsets"],
        "apiextensions.k8s.io": ["customresourcedefinitions"],
        "coordination.k8s.io": ["leases"],
        "example.com": ["widgets", "widgets/status"],
    }
    rules = [
        {
            "apiGroups": [group],
            "resources": [name],
            "verbs": [one for one in _ALL_VERBS if f"{one} {name}" not in lacks],
        }
        for group, names in resources.items()
        for name in names
    ]
    container = {
        "name": "manager",
        "image": image,
        "readinessProbe": {"httpGet": {"path": "/readyz", "port": 8081}, "periodSeconds": 1},
        "volumeMounts": [{"name": "tls", "mountPath": "/tmp/k8s-webhook-server/serving-certs"}],
    }
    volume = {"name": "tls", "secret": {"secretName": "webhook-tls"}}
    pod = {
        "metadata": {"labels": labels},
        "spec": {"serviceAccountName": NAME, "containers": [container], "volumes": [volume]},
    }
    rule = {
        "apiGroups": ["example.com"],
        "apiVersions": ["v1"],
        "resources": ["widgets"],
        "operations": ["CREATE", "UPDATE"],
    }
    webhook = {
        "name": "widgets.example.com",
        "clientConfig": _client_config("/validate"),
        "rules": [rule],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    certificate = {"secretName": "webhook-tls", "dnsNames": [f"{NAME}.{NAMESPACE}.svc"], "issuerRef": {"name": NAME}}
    return [
        _object("v1", "ServiceAccount"),
        _object(f"{rbac}/v1", "ClusterRole", False, rules=rules),
        _object(
            f"{rbac}/v1",
            "ClusterRoleBinding",
            False,
            roleRef={"apiGroup": rbac, "kind": "ClusterRole", "name": NAME},
            subjects=[{"kind": "ServiceAccount", "name": NAME, "namespace": NAMESPACE}],
        ),
        _object("apps/v1", "Deployment", spec={"selector": {"matchLabels": labels}, "template": pod}),
        _object("v1", "Service", spec={"selector": labels, "ports": [{"port": 443, "targetPort": 9443}]}),
        _object("cert-manager.io/v1", "Issuer", spec={"selfSigned": {}}),
        _object("cert-manager.io/v1", "Certificate", spec=certificate),
        _object(
            "admissionregistration.k8s.io/v1",
            "ValidatingWebhookConfiguration",
            False,
            metadata={"annotations": _INJECTED},
            webhooks=[webhook],
        ),
    ]
