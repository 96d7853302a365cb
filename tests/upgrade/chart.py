"""The Widget operator's chart. Like many real ones, it makes up a certificate each time it is rendered."""

import json

NAMESPACE, RELEASE = "widget-system", "widgets"
_CERTIFICATES = """\
{{- $host := printf "webhooks.%s.svc" .Release.Namespace }}
{{- $ca := genCA "widgets" 2 }}
{{- $cert := genSignedCert $host nil (list $host) 2 $ca }}
"""


def write_chart(folder, definition, tag, version, reads, converts=False):
    group, labels = definition["spec"]["group"], {"app": "widgets"}

    def calling(path):
        service = {"name": "webhooks", "namespace": "{{ .Release.Namespace }}", "path": path}
        return {"service": service, "caBundle": "{{ b64enc $ca.Cert }}"}

    def thing(api_version, kind, name, **rest):
        return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}} | rest

    if converts:
        webhook = {"conversionReviewVersions": ["v1"], "clientConfig": calling("/convert")}
        definition = definition | {
            "spec": definition["spec"] | {"conversion": {"strategy": "Webhook", "webhook": webhook}}
        }
    container = {
        "name": "manager",
        "image": f"local/widgets:{tag}",
        "args": [f"--group={group}", f"--version={version}", f"--reads={reads}", "--tls=/tls"],
        "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
        "readinessProbe": {"tcpSocket": {"port": 8443}, "periodSeconds": 1},
    }
    pod = {
        "serviceAccountName": "widgets",
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [{"name": "tls", "secret": {"secretName": "tls"}}],
    }
    rule = {
        "apiGroups": [group],
        "apiVersions": [version],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["widgets"],
    }
    admission = {
        "name": f"admit.{group}",
        "clientConfig": calling("/admit"),
        "rules": [rule],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    rbac = "rbac.authorization.k8s.io"
    manifests = [
        definition,
        thing("v1", "Secret", "tls", data={"tls.crt": "{{ b64enc $cert.Cert }}", "tls.key": "{{ b64enc $cert.Key }}"}),
        thing("v1", "ServiceAccount", "widgets"),
        thing(
            f"{rbac}/v1",
            "ClusterRole",
            "widgets",
            rules=[{"apiGroups": [group], "resources": ["widgets", "widgets/status"], "verbs": ["list", "patch"]}],
        ),
        thing(
            f"{rbac}/v1",
            "ClusterRoleBinding",
            "widgets",
            roleRef={"apiGroup": rbac, "kind": "ClusterRole", "name": "widgets"},
            subjects=[{"kind": "ServiceAccount", "name": "widgets", "namespace": "{{ .Release.Namespace }}"}],
        ),
        thing("v1", "Service", "webhooks", spec={"selector": labels, "ports": [{"port": 443, "targetPort": 8443}]}),
        thing(
            "apps/v1",
            "Deployment",
            "widgets",
            spec={
                "replicas": 1,
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        ),
        thing("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "widgets", webhooks=[admission]),
    ]
    (folder / "templates").mkdir(parents=True)
    (folder / "Chart.yaml").write_text(f"apiVersion: v2\nname: widgets\nversion: {tag}.0.0\n")
    documents = "".join(f"---\n{json.dumps(one, indent=1)}\n" for one in manifests)
    (folder / "templates" / "all.yaml").write_text(_CERTIFICATES + documents)
