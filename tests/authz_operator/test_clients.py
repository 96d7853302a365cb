"""What clients would meet besides decisions: Services, certificates and ports. No cluster is needed."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography.x509.oid import ExtendedKeyUsageOID

from seatrial.authz_operator import adoption, certificates, desired, lockouts, renewal, traffic
from seatrial.authz_operator.errors import BlockedError, RefusedError
from seatrial.authz_operator.health import health_of
from seatrial.authz_operator.planner import PlannerInput, plan_revision
from seatrial.authz_operator.status import Adopted, Datastore
from tests.authz_operator.test_planner import IDENTITY, planned, sources
from tests.support.certificates import issue

LABELS = {"labels": {"app": "authz", "team": "a"}}


def service(selector, **spec):
    return {"metadata": {"name": "mine"}, "spec": {"selector": selector, **spec}}


def deployment(template):
    return {"spec": {"template": template}}


@pytest.mark.parametrize(
    ("pod", "selector", "has_ungated_pods", "is_gated"),
    [
        ({}, None, False, False),
        (LABELS, None, False, True),
        ({}, {"seatrial.dev/service": "authz"}, False, True),
        ({}, {"app": "other"}, False, False),
        # An earlier release started these pods.
        (LABELS, {"app": "other"}, True, False),
        (LABELS, {"app": "authz"}, True, True),
    ],
)
def test_a_candidate_is_gated_if_a_users_service_can_select_it(pod, selector, has_ungated_pods, is_gated):
    template = planned(pod=pod).data.revision.template
    live = deployment(template) if has_ungated_pods else None
    assert traffic.needs_gate(template, [service(selector)], live) is is_gated


def test_no_pod_of_a_candidate_a_scratch_copy_or_a_job_can_be_an_endpoint():
    revision = planned("spicedb", pod=LABELS).data.revision
    objects = desired.workload(revision, 1, Datastore(), is_unconfirmed=False)
    objects += [desired.scratch(revision), desired.migration_job("job", revision, "digest")]
    unready = service({"team": "a"}, publishNotReadyAddresses=True)
    gated = [traffic.gated(one, [service({"app": "authz"}), unready]) for one in objects]
    templates = [one["spec"]["template"] for one in gated if one["kind"] in ("Deployment", "Job")]
    assert [traffic.is_gated(one) for one in templates] == [True] * 3
    assert [one["metadata"]["labels"].keys() & {"app", "team"} for one in templates] == [{"app"}] * 3
    assert [one["spec"]["publishNotReadyAddresses"] for one in gated if one["kind"] == "Service"] == [True]
    assert not traffic.is_gated(revision.template)
    with pytest.raises(BlockedError, match="Service mine"):
        traffic.gated(objects[-1], [service({"seatrial.dev/service": "authz"}, publishNotReadyAddresses=True)])


CA, LOOKALIKE = issue("ca"), issue("ca")
FIRST, SECOND, FOREIGN = issue("first", by=CA), issue("second", by=CA), issue("first", by=LOOKALIKE)


def leaf(*chain, names=("authz.shop.svc",), by=CA, trusted=(CA,), days=30):
    return issue("authz", *names, by=by, days=days).files(*chain, trusted=trusted)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ({}, {}, None),
        ({}, leaf(), "turned on"),
        (leaf(), {}, "turned off"),
        (leaf(), leaf(), None),
        (leaf(), leaf(FIRST, by=FIRST), None),
        (leaf(), leaf(by=FIRST), "authority"),
        (leaf(), leaf(by=LOOKALIKE, trusted=[CA, LOOKALIKE]), "authority"),
        (leaf(), leaf(CA, by=LOOKALIKE), "authority"),
        (leaf(trusted=[CA, LOOKALIKE]), leaf(by=LOOKALIKE, trusted=[LOOKALIKE]), None),
        (leaf(), leaf(by=None, trusted=[]), "authority"),
        (leaf(by=None, trusted=[]), leaf(by=None, trusted=[]), None),
        (leaf(by=None, trusted=[]), leaf(), "authority"),
        (leaf(FIRST, by=FIRST, trusted=[]), leaf(SECOND, by=SECOND, trusted=[]), None),
        (leaf(FIRST, by=FIRST, trusted=[]), leaf(FOREIGN, by=FOREIGN, trusted=[]), "authority"),
        (leaf(), leaf(names=["*.shop.svc", "more"]), None),
        (leaf(names=["authz.shop.svc", "authz"]), leaf(), "no longer for authz,"),
        (leaf(), {"tls.crt": b"garbage"}, "cannot be read"),
    ],
)
def test_a_certificate_locks_clients_out_unless_they_trust_it_for_the_same_names(old, new, reason):
    assert [reason in why for why in certificates.why_refused(old, new)] == ([True] if reason else [])


def test_only_a_usable_certificate_that_clients_accept_is_a_renewal():
    current, renewed = leaf(days=-1) | {"policy-0": b"kept"}, leaf(days=90)
    useless = [leaf(days=-1), leaf(by=LOOKALIKE, days=99), leaf(days=99) | {"tls.key": renewed["tls.key"]}, {}]
    assert renewal.renewed_files(current, useless, datetime.now(UTC)) == current
    assert renewal.renewed_files(current, [leaf(), renewed, *useless], datetime.now(UTC)) == current | renewed


def test_a_certificate_for_clients_is_no_renewal_and_one_from_a_clock_that_is_ahead_is_awaited():
    current, now = leaf(), datetime.now(UTC)
    for_clients, for_servers = (
        issue("authz", "authz.shop.svc", by=CA, usages=[usage]).files(trusted=[CA])
        for usage in (ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH)
    )
    assert [renewal.renewed_files(current, [one], now) for one in (for_clients, for_servers)] == [current, for_servers]
    assert certificates.is_not_yet_valid(current, now - timedelta(days=3))
    assert not any(certificates.is_not_yet_valid(one, now) for one in (current, {}))


def service_for(adopted=None, **fields):
    ref = plan_revision(PlannerInput(IDENTITY, sources(**fields), adopted=adopted)).ref
    return desired.service("authz", "opa", ref, adopted)["spec"]


METRICS = {"name": "metrics", "port": 9191}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({}, {"type": "LoadBalancer", "ports": [METRICS]}, None),
        ({}, {"ports": [{"name": "renamed", "port": 8181}]}, None),
        ({}, {"ports": [{"name": "web", "port": 80, "targetPort": "http"}]}, None),
        ({}, {"ports": [{"name": "http", "port": 80}]}, "Port 8181 of the Service goes away"),
        ({"ports": [METRICS]}, {}, "Port 9191 of the Service goes away"),
        ({"ports": [METRICS]}, {"ports": [METRICS | {"targetPort": 1}]}, "leads to port 1"),
        ({"type": "NodePort"}, {}, "no longer a NodePort"),
    ],
)
def test_a_change_of_the_service_locks_clients_out_if_it_takes_an_address_away(old, new, message):
    found = lockouts.service_changes(service_for(service=old), service_for(service=new))
    assert [message in one.message for one in found] == ([True] if message else [])


def test_a_users_service_must_keep_its_pods_and_its_named_port():
    pod = LABELS | {"ports": [{"name": "metrics", "containerPort": 9191}]}
    services = [service({"app": "authz"}, ports=[{"port": 80, "targetPort": "metrics"}])]
    old, *new = (
        planned(pod=one).data.revision.template for one in (pod, pod | {"labels": {"app": "authz"}}, LABELS, {})
    )
    found = [[one.source for one in lockouts.selector_changes(services, old, template)] for template in new]
    assert found == [[], ["spec.pod.ports"], ["spec.pod.labels"]]


PROXY = {"name": "proxy", "image": "proxy", "ports": [{"name": "front", "containerPort": 8443}]}


@pytest.mark.parametrize(
    ("ports", "fields", "targets"),
    [
        ([{"port": 80, "targetPort": "api"}], {}, {80: 8181}),
        ([{"port": 80, "targetPort": 9000}, {"port": 8181, "targetPort": 9000}], {}, {80: 8181, 8181: 8181}),
        ([{"port": 8181}, METRICS], {}, {8181: 8181}),
        ([{"port": 8181}, METRICS], {"pod": {"ports": [{"containerPort": 9191}]}}, {8181: 8181, 9191: 9191}),
        ([{"port": 8181}, METRICS], {"service": {"ports": [METRICS]}}, {8181: 8181, 9191: 9191}),
        ([{"port": 8181, "targetPort": "front"}], {"pod": {"sidecars": [PROXY]}}, {8181: 8443}),
        ([{"port": 80}, METRICS], {}, "CannotAdopt"),
    ],
)
def test_a_port_of_an_adopted_service_is_never_led_somewhere_else_by_a_guess(ports, fields, targets):
    try:
        spec = service_for(Adopted(spec={"selector": {"app": "old"}, "ports": ports}), **fields)
        assert {port["port"]: port["targetPort"] for port in spec["ports"]} == targets
    except RefusedError as refusal:
        assert refusal.reason == targets


def test_adoption_names_each_sidecar_and_volume_that_the_spec_lacks():
    names = ("rules", "settings", "keys", "tmp")
    engine = {
        "name": "main",
        "image": "example/opa:1",
        "volumeMounts": [{"name": n, "mountPath": f"/{n}"} for n in names],
    }
    engine["args"] = ["run", "--server", "/rules/a.rego", "--config-file", "/settings/c", "--set-file=a=/keys/a"]
    volumes = [*({"name": name, "configMap": {"name": name}} for name in names[:3]), {"name": "tmp", "emptyDir": {}}]
    old = {"spec": {"containers": [PROXY, engine], "volumes": volumes}}

    def missing(**pod):
        template = planned(pod=pod).data.revision.template
        return [
            one.message.split(" would")[0] for one in adoption.missing_parts(sources(pod=pod).spec, old, template, 1)
        ]

    assert missing() == ["The sidecar proxy", "The volume keys at /keys"]
    assert missing(sidecars=[PROXY], volumes=[{"name": "other", "csi": {}, "mountPath": "/keys"}]) == []


def container(name="opa", **state):
    return {"name": name, "state": state, "restartCount": 1}


OUT_OF_MEMORY = {"exitCode": 137, "reason": "OOMKilled"}


@pytest.mark.parametrize(
    ("replicas", "status", "cause"),
    [
        (0, None, "scaled to 0"),
        (1, None, "no pod"),
        (1, {"containerStatuses": [container(running={})]}, "readiness probe"),
        (1, {"containerStatuses": [container(waiting={"reason": "ContainerCreating"})]}, "volume"),
        (1, {"containerStatuses": [container(terminated=OUT_OF_MEMORY)]}, "out of memory"),
        (1, {"initContainerStatuses": [container("proxy", waiting={"reason": "ErrImagePull"})]}, "ImagePullBackOff"),
        (1, {"initContainerStatuses": [container("proxy", terminated={"exitCode": 2})]}, "proxy keeps exiting"),
        (1, {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no node"}]}, "no node"),
    ],
)
def test_a_service_with_no_ready_pod_has_a_cause(replicas, status, cause):
    template = planned().data.revision.template
    live = {"metadata": {"generation": 1}, "spec": {"template": template, "replicas": replicas}}
    health = health_of(live | {"status": {"observedGeneration": 1}}, [template | {"status": status}] if status else [])
    assert (health.ready, cause in (health.failure or health.waiting)) == ((), True)


@pytest.mark.parametrize(("name", "log"), [("verify-bundle", "last words"), ("proxy", ""), ("injected", "")])
def test_only_the_output_of_the_engines_own_containers_is_quoted(name, log):
    template = planned(flags=["--verification-key=key"], pod={"sidecars": [PROXY]}).data.revision.template
    live = {"metadata": {"generation": 1}, "spec": {"template": template}, "status": {"observedGeneration": 1}}
    status = {"initContainerStatuses": [container(name, terminated={"exitCode": 1, "message": "last words"})]}
    health = health_of(live, [template | {"status": status}])
    assert (name in health.failure, health.log) == (True, log)
