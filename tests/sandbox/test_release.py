"""The sandbox for whole releases. Each address that a manifest names here is a server of the test's own."""

import asyncio
import base64
import json
import socket
from http.server import BaseHTTPRequestHandler

import pytest

from seatrial.kube.client import Client
from seatrial.kube.resources import CRDS
from seatrial.kube.target import Target
from seatrial.kube.waiting import wait_until
from seatrial.model.release import ChartInstall, Release
from seatrial.model.source import ChartValues, ManifestSource, SourceForm
from seatrial.rehearsal.scenario import ClusterState, ReleaseChange, Scenario
from seatrial.sandbox.control_plane import CONTROLLERS_USER, USER
from seatrial.sandbox.release import open_release_sandbox, service_ranges
from seatrial.sandbox.session import open_sandbox
from tests.support.cluster import Background
from tests.support.web import serving, write_identity

CORE = "/api/v1/namespaces/default"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


@pytest.fixture(scope="module")
def background():
    with Background() as running:
        yield running


@pytest.fixture(scope="module")
def sandbox(background):
    return background.enter(open_release_sandbox(calls_webhooks=True, cluster_ips=["10.43.0.10"]))


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def was_dialled(listener):
    try:
        listener.accept()[0].close()
    except BlockingIOError:
        return False
    return True


async def create(sandbox, path, name, **fields):
    return (await sandbox.request("POST", path, {"metadata": {"name": name}, **fields})).require(f"create {name}")


async def add_webhook(sandbox, resource, client_config):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": [resource]}
    webhook = {"name": "a.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"], "rules": [rule]}
    await create(sandbox, WEBHOOKS, resource, webhooks=[webhook | {"clientConfig": client_config}])


async def wait_for_answer(sandbox, resource, text):
    async def is_given():
        body, params = {"metadata": {"name": "probe"}}, {"dryRun": "All"}
        return text in (await sandbox.request("POST", f"{CORE}/{resource}", body, params=params)).message

    await wait_until(is_given, text, 60)


async def convert_through(sandbox, url):
    """Returns the server's answer to a write that needs the webhook at `url`."""
    schema = {"openAPIV3Schema": {"type": "object"}}
    webhook = {"clientConfig": {"url": url}, "conversionReviewVersions": ["v1"]}
    spec = {
        "group": "example.com",
        "scope": "Cluster",
        "names": {"plural": "things", "kind": "Thing"},
        "versions": [
            {"name": name, "served": True, "storage": name == "v1", "schema": schema} for name in ("v1", "v2")
        ],
        "conversion": {"strategy": "Webhook", "webhook": webhook},
    }
    await create(sandbox, CRDS.path(), "things.example.com", spec=spec)

    async def is_served():
        return (await sandbox.request("GET", "/apis/example.com/v2/things")).ok

    await wait_until(is_served, "things")
    thing = {"apiVersion": "example.com/v2", "kind": "Thing", "metadata": {"name": "a"}}
    return await sandbox.request("POST", "/apis/example.com/v2/things", thing)


def test_no_webhook_or_api_service_is_dialled(background, sandbox, listener):
    port = listener.getsockname()[1]

    asked = set()

    async def refuse(*address):
        asked.add(address)

    async def attempt():
        await add_webhook(sandbox, "limitranges", {"url": f"https://127.0.0.1:{port}"})
        await wait_for_answer(sandbox, "limitranges", "Refused by the sandbox")
        assert "Refused by the sandbox" in (await convert_through(sandbox, f"https://127.0.0.1:{port}")).message
        sandbox.egress.dialer = refuse
        await create(sandbox, f"{CORE}/services", "outside", spec={"type": "ExternalName", "externalName": "localhost"})
        spec = {"group": "outside.example.com", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1}
        spec |= {"insecureSkipTLSVerify": True, "service": {"namespace": "default", "name": "outside", "port": port}}
        await create(sandbox, "/apis/apiregistration.k8s.io/v1/apiservices", "v1.outside.example.com", spec=spec)

        async def is_refused():
            return ("localhost", port) in asked

        await wait_until(is_refused, "the call to the APIService")
        await sandbox.request("DELETE", "/apis/apiregistration.k8s.io/v1/apiservices/v1.outside.example.com")

    background.run(attempt())
    assert not was_dialled(listener)


def test_the_sandbox_for_crds_dials_no_conversion_webhook(listener):
    async def attempt():
        async with open_sandbox() as sandbox:
            return await convert_through(sandbox, f"https://127.0.0.1:{listener.getsockname()[1]}")

    assert "Refused by the sandbox" in asyncio.run(attempt()).message
    assert not was_dialled(listener)


class Denying(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        response = {"uid": review.pop("request")["uid"], "allowed": False, "status": {"message": "not today"}}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review | {"response": response}).encode())


def test_a_caller_can_lead_an_address_to_a_server_of_its_own(background, sandbox, tmp_path):
    identity = write_identity(tmp_path)

    async def attempt(port):
        authority = base64.b64encode(identity[0].read_bytes()).decode()
        await add_webhook(sandbox, "resourcequotas", {"url": f"https://127.0.0.1:{port}", "caBundle": authority})
        await wait_for_answer(sandbox, "resourcequotas", "Refused by the sandbox")
        sandbox.egress.allow_loopback(port)
        await wait_for_answer(sandbox, "resourcequotas", "not today")

        service = await create(sandbox, f"{CORE}/services", "hook", spec={"ports": [{"port": 443}]})
        by_service = {"service": {"namespace": "default", "name": "hook"}, "caBundle": authority}
        await add_webhook(sandbox, "endpoints", by_service)

        async def dial(*address):
            is_service = address == (service["spec"]["clusterIP"], 443)
            return await asyncio.open_connection("127.0.0.1", port) if is_service else None

        sandbox.egress.dialer = dial
        # The server got as far as the certificate, which is not for this Service.
        await wait_for_answer(sandbox, "endpoints", "x509")

    with serving(Denying, identity) as server:
        background.run(attempt(server.server_port))
    assert server.requests


def test_the_audit_log_says_who_wrote_deleted_or_was_forbidden(background, sandbox):
    async def act():
        await create(sandbox, f"{CORE}/serviceaccounts", "reader")
        token = (await create(sandbox, f"{CORE}/serviceaccounts/reader/token", "reader", spec={}))["status"]["token"]
        mark = sandbox.audit.mark()
        await create(sandbox, f"{CORE}/secrets", "kept", stringData={"password": "hunter2"})
        await sandbox.request("DELETE", f"{CORE}/secrets/kept", params={"dryRun": "All"})
        await sandbox.request("DELETE", f"{CORE}/secrets/kept")
        target = Target.with_token("reader", sandbox.plane.target.server, token, sandbox.plane.certificate)
        async with Client(target) as client:
            await client.request("GET", f"{CORE}/secrets", params={"watch": "true"})
        return [event for event in sandbox.audit.since(mark) if event.resource == "secrets"]

    assert [(one.user, one.verb, one.is_write, one.is_delete, one.is_forbidden) for one in background.run(act())] == [
        (USER, "create", True, False, False),
        (USER, "delete", False, False, False),
        (USER, "delete", True, True, False),
        ("system:serviceaccount:default:reader", "watch", False, False, True),
    ]
    log = (sandbox.plane.folder / "audit.log").read_bytes()
    assert b"hunter2" not in log
    assert base64.b64encode(b"hunter2") not in log


def test_it_takes_privileged_pods_and_a_clusters_own_addresses(background, sandbox):
    container = {"name": "a", "image": "a", "securityContext": {"privileged": True}}
    background.run(create(sandbox, f"{CORE}/pods", "privileged", spec={"containers": [container]}))
    spec = {"clusterIP": "10.43.0.10", "ipFamilyPolicy": "RequireDualStack", "ports": [{"port": 53}]}
    service = background.run(create(sandbox, f"{CORE}/services", "dns", spec=spec))
    assert service["spec"]["ipFamilies"] == ["IPv4", "IPv6"]


def test_a_policy_finds_the_namespace_of_an_object_that_comes_before_it(background, sandbox, kubernetes_minor):
    if kubernetes_minor < 30:
        pytest.skip("admission policies came with Kubernetes 1.30")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["podtemplates"]}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false", "message": "no"}]}
    api, template = WEBHOOKS.rpartition("/")[0], {"spec": {"containers": [{"name": "a", "image": "a"}]}}
    body, params = {"metadata": {"name": "a"}, "template": template}, {"dryRun": "All"}

    async def attempt():
        await create(sandbox, f"{api}/validatingadmissionpolicies", "no", spec=policy)
        binding = {"policyName": "no", "validationActions": ["Deny"]}
        await create(sandbox, f"{api}/validatingadmissionpolicybindings", "no", spec=binding)

        async def is_denied():
            return bool((await sandbox.request("POST", f"{CORE}/podtemplates", body, params=params)).denier)

        await wait_until(is_denied, "the policy")
        assert (await sandbox.request("GET", "/api/v1/namespaces/later")).status == 404
        return await sandbox.request("POST", "/api/v1/namespaces/later/podtemplates", body, params=params)

    assert background.run(attempt()).denier == "ValidatingAdmissionPolicy 'no'"


@pytest.mark.parametrize(
    "values",
    [
        ChartValues(assignments=("a.clusterIP=None", "b.clusterIP=172.20.3.4")),
        ChartValues(installed=b'{"service":{"clusterIPs":["172.20.3.4"]}}'),
    ],
)
def test_the_service_ranges_lie_around_the_addresses_in_the_values(values):
    release = Release(
        "dns", {}, install=ChartInstall(ManifestSource(SourceForm.HELM, "dns", values=values), "default", "dns")
    )
    scenario = Scenario(ClusterState({}, None), [ReleaseChange(release, release)])
    assert list(map(str, service_ranges(scenario.cluster_ips))) == ["172.16.0.0/12", "fd00:10:96::/108"]


def test_the_controllers_run_under_a_name_of_their_own(background, sandbox):
    mark = sandbox.audit.mark()
    background.run(sandbox.start_controllers())

    async def has_written():
        return any(event.is_write and event.user == CONTROLLERS_USER for event in sandbox.audit.since(mark))

    background.run(wait_until(has_written, "a write of the controllers"))
    assert background.run(sandbox.request("GET", f"{CORE}/configmaps/kube-root-ca.crt")).ok
