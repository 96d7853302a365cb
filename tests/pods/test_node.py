"""Real containers on a real API server. All tests share one node, each with a release and a namespace of its own."""

import asyncio
import base64
import socket
import subprocess
from pathlib import Path

import pytest
from cryptography import x509

from seatrial.kube.server_errors import without_proxy_error
from seatrial.kube.waiting import WaitTimeoutError, wait_until
from seatrial.model.progress import Progress
from seatrial.pods.images import ImageStore
from seatrial.pods.node import open_node
from seatrial.pods.status import CannotRunError
from seatrial.sandbox.release import open_release_sandbox
from tests.support.cluster import Background
from tests.support.images import running_registry, shell_files
from tests.support.pods import apply_all, container, job, manifest, namespace_with_account, service, workload
from tests.support.tools import tool

IMAGE = "registry.example.com/shell:1"
SERVE = "mkdir /tmp/www; hostname >/tmp/www/index.html; exec httpd -f -p 8080 -h /tmp/www"
HTTP_PORT = {"ports": [{"name": "http", "containerPort": 8080}], "readinessProbe": {"httpGet": {"port": "http"}}}


class Harness:
    def __init__(self, background, registry):
        self.run, self.registry = background.run, registry
        self.sandbox = background.enter(open_release_sandbox(calls_webhooks=True))
        files = shell_files() | {"/etc/passwd": b"app:x:1234:99::/home/app:\n"}
        registry.push("shell:1", files, ["/bin/sh", "-c"], ["--user=app", "--env=FROM_IMAGE=yes", "--workdir=/tmp"])
        self.node = background.enter(open_node(self.sandbox, {"registry.example.com": registry.address}))
        self.client = self.run(self.sandbox.plane.client())

    def apply(self, *manifests):
        self.run(apply_all(self.client, manifests))

    def start(self, name, *manifests):
        self.run(self.node.prepare(manifests))
        self.apply(*namespace_with_account(name), *manifests)
        self.run(self.node.start(manifests, name, name))

    def pod(self, name):
        async def find():
            return [pod for pod in self.node.pods() if pod.workload.name == name][-1]

        return self.run(find())

    def log(self, name):
        return [line for one in self.pod(name).containers for line in one.log]

    def get(self, path):
        return self.run(self.client.request("GET", path)).body

    def until(self, is_so):
        async def probe():
            return bool(await asyncio.to_thread(is_so))

        try:
            self.run(wait_until(probe, "the node", 60))
        except WaitTimeoutError:
            pytest.fail(f"timed out: {self.node.pods()}")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry, Background() as background:
        yield Harness(background, registry)


@pytest.fixture
def harness(shared):
    yield shared
    shared.run(shared.node.stop())


def test_a_container_gets_what_a_pod_would_and_sees_its_volumes_change(harness):
    script = """
        echo "$1 | $PLAIN $JOINED $C_size $PASSWORD ${ABSENT-unset} $WHERE $APP $MEMORY $FROM_IMAGE"
        echo "$$(id -u):$$(id -g) $HOME $PWD $$(cat /shared/from-init /one/size /all/password /all/name /below/in)"
        touch /written && echo root is writable; touch /all/x 2>/dev/null || echo volume is not
        until [ "$$(cat /all/password)" = second ]; do sleep 0.1; done; echo refreshed; sleep 600
    """
    variables = [
        {"name": "PLAIN", "value": "a"},
        {"name": "JOINED", "value": "$(PLAIN)-$(LATER)-$$(PLAIN)"},
        {"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "login", "key": "password"}}},
        {"name": "ABSENT", "valueFrom": {"secretKeyRef": {"name": "none", "key": "x", "optional": True}}},
        {"name": "WHERE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        {"name": "APP", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['app']"}}},
        {"name": "MEMORY", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory", "divisor": "1Mi"}}},
    ]
    shared = {"name": "shared", "mountPath": "/shared"}
    mounts = [
        shared,
        {"name": "shared", "mountPath": "/below", "subPathExpr": "$(APP)"},
        {"name": "settings", "mountPath": "/one/size", "subPath": "size"},
        {"name": "all", "mountPath": "/all"},
    ]
    main = container(IMAGE, script, args=["sh", "--in=$(WHERE)"], env=variables, volumeMounts=mounts)
    main |= {"envFrom": [{"prefix": "C_", "configMapRef": {"name": "settings"}}]}
    main |= {
        "resources": {"limits": {"memory": "1Gi"}},
        "readinessProbe": {"exec": {"command": ["/bin/sh", "-c", "test -e /written"]}},
    }
    first = {"name": "first", "image": IMAGE, "volumeMounts": [shared]}
    first["args"] = ["printf I >/shared/from-init; mkdir /shared/inputs; printf B >/shared/inputs/in"]
    downward = {"items": [{"path": "name", "fieldRef": {"fieldPath": "metadata.namespace"}}]}
    volumes = [
        {"name": "shared", "emptyDir": {}},
        {"name": "settings", "configMap": {"name": "settings"}},
        {"name": "all", "projected": {"sources": [{"secret": {"name": "login"}}, {"downwardAPI": downward}]}},
    ]
    harness.start(
        "shop",
        manifest("v1", "ConfigMap", "settings", "shop", data={"size": "3"}),
        workload("shop", "inputs", main, initContainers=[first], volumes=volumes),
    )
    assert not harness.run(harness.node.wait_ready())
    assert harness.pod("inputs").waiting == "Secret shop/login does not exist"

    harness.apply(manifest("v1", "Secret", "login", "shop", stringData={"password": "first"}))
    harness.until(lambda: harness.pod("inputs").ready and "volume is not" in harness.log("inputs"))
    harness.apply(manifest("v1", "Secret", "login", "shop", stringData={"password": "second"}))
    harness.until(lambda: "refreshed" in harness.log("inputs"))

    assert harness.log("inputs") == [
        "--in=shop | a a-$(LATER)-$(PLAIN) 3 first unset shop inputs 1024 yes",
        "1234:99 /home/app /tmp I3firstshopB",
        "root is writable",
        "volume is not",
        "refreshed",
    ]
    image = harness.run(ImageStore({}, Progress()).pull(f"{harness.registry.address}/shell:1"))
    assert not (image.root / "written").exists()


def test_pods_reach_their_services_by_name_and_have_objects(harness):
    fetch = "until wget -qO- http://web:8080 && wget -qO- http://web.net.svc:8080; do sleep 0.1; done; " + SERVE
    manifests = [
        workload("net", "web", container(IMAGE, SERVE, **HTTP_PORT), more={"replicas": 2}),
        service("net", "web", 8080, "http"),
        # It listens on the very port at which it calls the other Service.
        workload("net", "caller", container(IMAGE, fetch, **HTTP_PORT)),
    ]
    harness.start("net", *manifests)
    assert harness.run(harness.node.wait_ready()), harness.node.pods()

    web = harness.pod("web")
    assert harness.log("caller")[-2:] == [web.name, web.name]
    pod = harness.get(f"/api/v1/namespaces/net/pods/{web.name}")
    (owner,) = pod["metadata"]["ownerReferences"]
    replica_set = harness.get(f"/apis/apps/v1/namespaces/net/replicasets/{owner['name']}")
    assert replica_set["metadata"]["ownerReferences"][0]["name"] == "web"
    (subset,) = harness.get("/api/v1/namespaces/net/endpoints/web")["subsets"]
    assert (subset["addresses"][0]["ip"], subset["ports"][0]["port"]) == (pod["status"]["podIP"], 8080)
    (listed,) = harness.get("/apis/discovery.k8s.io/v1/namespaces/net/endpointslices")["items"]
    assert listed["endpoints"][0]["conditions"]["ready"]
    assert harness.get("/apis/apps/v1/namespaces/net/deployments/web")["status"]["readyReplicas"] == 2

    async def socket_of_service():
        return harness.node.service_socket("net", "web", 8080)

    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(harness.run(socket_of_service())))
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert connection.makefile().read().endswith(web.name + "\n")

    harness.apply(manifest("coordination.k8s.io/v1", "Lease", "leader", "net", spec={"holderIdentity": web.name}))
    harness.run(harness.node.start(manifests, "net", "net"))
    assert harness.pod("web").name != web.name
    assert harness.get(f"/api/v1/namespaces/net/pods/{web.name}")["code"] == 404
    assert harness.get("/apis/coordination.k8s.io/v1/namespaces/net/leases")["items"] == []


def test_a_hook_runs_under_its_own_role_with_a_sidecar(harness):
    loader = subprocess.check_output(["ldd", "/bin/sh"], text=True).split()
    files = {path: Path(path) for path in loader if "/ld-linux" in path} | {"/bin/kubectl": tool("kubectl")}
    image = harness.registry.push("kubectl:1", shell_files() | files)
    script = "kubectl create configmap made --from-literal=by=$(wget -qO- 127.0.0.1:8080)"
    script += " && kubectl get --raw /api/v1/secrets"
    sidecar = container(IMAGE, SERVE, "web", restartPolicy="Always", startupProbe={"tcpSocket": {"port": 8080}})
    hook = job("hooks", "setup", container(image, script), serviceAccountName="setup", initContainers=[sidecar])
    rbac = "rbac.authorization.k8s.io"
    rules = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["create"]}]
    role = {"roleRef": {"apiGroup": rbac, "kind": "Role", "name": "setup"}}
    harness.start(
        "hooks",
        manifest("v1", "ServiceAccount", "setup", "hooks"),
        manifest(f"{rbac}/v1", "Role", "setup", "hooks", rules=rules),
        manifest(
            f"{rbac}/v1",
            "RoleBinding",
            "setup",
            "hooks",
            subjects=[{"kind": "ServiceAccount", "name": "setup"}],
            **role,
        ),
        hook,
        passing := job("hooks", "passing", container(IMAGE, "true")),
        job("hooks", "plain", container(IMAGE, "echo ran"), is_hook=False),
    )

    ended = harness.run(harness.node.run_job(hook, "hooks", "hooks"))

    assert (ended.phase, ended.containers[1].exit_codes) == ("Failed", (1,)), ended
    assert f'User "{ended.user}" cannot list resource "secrets"' in ended.containers[1].log[-1]
    assert harness.get("/api/v1/namespaces/hooks/configmaps/made")["data"] == {"by": ended.name}
    assert harness.get("/apis/batch/v1/namespaces/hooks/jobs/setup")["status"]["failed"] == 1
    assert harness.run(harness.node.run_job(passing, "hooks", "hooks")).phase == "Succeeded"
    assert harness.get("/apis/batch/v1/namespaces/hooks/jobs/passing")["status"]["succeeded"] == 1
    assert harness.run(harness.node.wait_ready())
    assert harness.log("plain") == ["ran"]


def test_a_container_that_exits_starts_again_with_a_fresh_root(harness):
    absent = {"name": "main", "image": IMAGE, "command": ["/manager"]}
    as_root = container(IMAGE, "true", securityContext={"runAsNonRoot": True, "runAsUser": 0})
    harness.start(
        "crashes",
        workload("crashes", "crashing", container(IMAGE, "ls /mark 2>/dev/null; touch /mark; printf down; exit 3")),
        workload("crashes", "absent", absent),
        workload("crashes", "as-root", as_root),
    )
    harness.until(lambda: harness.pod("crashing").is_crash_looping)

    assert not harness.run(harness.node.wait_ready())
    assert harness.pod("crashing").containers[0].exit_codes[:4] == (3, 3, 3, 3)
    assert set(harness.log("crashing")) == {"down"}
    assert (harness.pod("absent").containers[0].exit_codes[0], harness.pod("absent").cannot_run) == (128, "")
    assert "runAsNonRoot" in harness.pod("as-root").waiting


def test_an_image_that_the_release_does_not_name_is_never_pulled(harness):
    declared = workload("edits", "edited", container(IMAGE, "sleep 600"))
    other = f"{harness.registry.address}/other:1"
    harness.apply(*namespace_with_account("edits"), workload("edits", "edited", container(other, "true")))

    with pytest.raises(CannotRunError, match="an image that the release does not name"):
        harness.run(harness.node.start([declared], "edits", "edits"))

    assert "/other/" not in (harness.registry.folder / "log").read_text()


def test_other_workloads_report_ready_and_do_not_run(harness):
    unpulled = container("registry.example.com/database:1", "true", volumeMounts=[{"name": "data", "mountPath": "/d"}])
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    more = {"replicas": 2, "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}]}
    plain = container("registry.example.com/database:1", "true")
    harness.apply(
        *namespace_with_account("made"),
        workload("made", "db", unpulled, kind="StatefulSet", more=more),
        workload("made", "agent", plain, kind="DaemonSet"),
        workload("made", "proxy", plain),
        job("made", "backup", plain, is_hook=False),
        manifest("v1", "Pod", "single", "made", spec={"containers": [plain]}),
    )

    def status(path):
        return harness.get(path.replace("*", "namespaces/made")).get("status") or {}

    def revisions():
        pods = harness.get("/api/v1/namespaces/made/pods?labelSelector=app%3Ddb")["items"]
        return [pod["metadata"]["labels"]["controller-revision-hash"] for pod in pods if "podIP" in pod["status"]]

    harness.until(lambda: "podIP" in status("/api/v1/*/pods/single") and harness.node.is_idle)
    first = status("/apis/apps/v1/*/statefulsets/db")
    assert (first["readyReplicas"], revisions()) == (2, [first["updateRevision"]] * 2)
    assert status("/api/v1/*/persistentvolumeclaims/data-db-1")["phase"] == "Bound"
    assert status("/apis/apps/v1/*/daemonsets/agent")["numberReady"] == 1
    assert status("/apis/apps/v1/*/deployments/proxy")["availableReplicas"] == 1
    assert status("/apis/batch/v1/*/jobs/backup")["succeeded"] == 1

    changed = unpulled | {"env": [{"name": "NEW", "value": "1"}]}
    harness.apply(workload("made", "db", changed, kind="StatefulSet", more=more | {"replicas": 1}))
    harness.until(lambda: status("/apis/apps/v1/*/statefulsets/db")["observedGeneration"] == 2)
    (second,) = revisions()
    assert second != first["updateRevision"]
    harness.run(harness.client.request("DELETE", "/api/v1/namespaces/made/pods/db-0"))
    harness.until(lambda: "deletionTimestamp" not in str(harness.get("/api/v1/namespaces/made/pods")) and revisions())


def test_certificates_are_supplied_and_the_server_calls_the_pod(harness):
    spec = {"secretName": "tls", "dnsNames": ["hook.certs.svc"], "issuerRef": {"name": "own"}}
    mounted = {"volumeMounts": [{"name": "tls", "mountPath": "/tls"}]}
    webhook = {
        "name": "hook.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"service": {"namespace": "certs", "name": "hook"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["limitranges"], "operations": ["CREATE"]}],
    }
    injected = {"cert-manager.io/inject-ca-from": "certs/serving"}
    group = "admissionregistration.k8s.io/v1"
    listener = container(IMAGE, "ls /tls; nc -ll -p 9443 -e sh -c 'echo this is no TLS; sleep 1'", **mounted)
    harness.start(
        "certs",
        manifest("cert-manager.io/v1", "Issuer", "own", "certs", spec={"selfSigned": {}}),
        manifest("cert-manager.io/v1", "Certificate", "serving", "certs", spec=spec),
        manifest(group, "ValidatingWebhookConfiguration", "hook", annotations=injected, webhooks=[webhook]),
        service("certs", "hook", 443, 9443),
        workload("certs", "hook", listener, volumes=[{"name": "tls", "secret": {"secretName": "tls"}}]),
    )
    assert harness.run(harness.node.wait_ready()), harness.node.pods()

    data = harness.get("/api/v1/namespaces/certs/secrets/tls")["data"]
    stored = harness.get(f"/apis/{group}/validatingwebhookconfigurations/hook")
    assert stored["webhooks"][0]["clientConfig"]["caBundle"] == data["ca.crt"]
    leaf, authority = (x509.load_pem_x509_certificate(base64.b64decode(data[key])) for key in ("tls.crt", "ca.crt"))
    leaf.verify_directly_issued_by(authority)

    def refusal():
        limit = {"metadata": {"generateName": "l-"}, "spec": {"limits": []}}
        return harness.run(harness.client.request("POST", "/api/v1/namespaces/certs/limitranges", limit)).message

    harness.until(lambda: "does not look like a TLS" in refusal())
    assert harness.log("hook")[:3] == ["ca.crt", "tls.crt", "tls.key"]
    harness.run(harness.node.stop())
    assert without_proxy_error(refusal()) == "nothing answers for its webhook at hook.certs.svc:443."
