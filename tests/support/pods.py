"""Small releases whose containers are shell scripts."""

from seatrial.kube.client import APPLY_PATCH
from seatrial.kube.objects import ObjectClient, ref_of


def container(image, script, name="main", **fields):
    return {"name": name, "image": image, "command": ["/bin/sh", "-c", script]} | fields


def manifest(api_version, kind, name, namespace=None, annotations=None, **fields):
    metadata = {"name": name, "annotations": annotations or {}} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata} | fields


def workload(namespace, name, *containers, kind="Deployment", more=None, **spec):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": {"containers": list(containers)} | spec}
    whole = {"selector": {"matchLabels": labels}, "template": template} | (more or {})
    return manifest("apps/v1", kind, name, namespace, spec=whole)


def job(namespace, name, *containers, is_hook=True, **spec):
    template = {"spec": {"containers": list(containers), "restartPolicy": "Never"} | spec}
    annotations = {"helm.sh/hook": "pre-install"} if is_hook else {}
    return manifest("batch/v1", "Job", name, namespace, annotations, spec={"template": template, "backoffLimit": 0})


def service(namespace, name, port, target):
    spec = {"selector": {"app": name}, "ports": [{"port": port, "targetPort": target}]}
    return manifest("v1", "Service", name, namespace, spec=spec)


def namespace_with_account(name):
    return [manifest("v1", "Namespace", name), manifest("v1", "ServiceAccount", "default", name)]


async def apply_all(client, manifests):
    objects, params = ObjectClient(client), {"fieldManager": "test", "force": "true"}
    for data in manifests:
        path = await objects.path(ref_of(data))
        (await client.request("PATCH", path, data, params=params, content_type=APPLY_PATCH)).require(f"apply {path}")
