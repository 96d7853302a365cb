"""What is made of the operators' runs. None of these needs a server."""

import asyncio
import time

import orjson
import pytest

from seatrial.model.crd import Crd
from seatrial.model.document import Document, Location, ObjectRef, Origin
from seatrial.model.findings import Severity
from seatrial.model.source import SourceOptions, parse_source
from seatrial.pods.status import ContainerStatus, PodStatus
from seatrial.rehearsal.health import failing_conditions
from seatrial.rehearsal.logs import LogRedactor, relevant_lines
from seatrial.rehearsal.operators.changes import ChangeReview, Noise
from seatrial.rehearsal.operators.failures import FailureReview
from seatrial.rehearsal.operators.install import RenderedRelease
from seatrial.rehearsal.operators.objects import AlteredFields, UserObject, read_user_objects
from seatrial.rehearsal.operators.observation import Denial, ObjectId, ObjectState, Observation
from seatrial.rehearsal.operators.pod_templates import template_changes
from seatrial.rehearsal.scenario import ClusterState
from tests.support.crds import live_crd, write
from tests.support.image_operator import secret, widget, widget_crd

BASKET = UserObject.of(Document(widget("basket"), Origin(Location("apps.yaml", 1))), live_crd("v1*"))
OPERATOR = ObjectRef("apps/v1", "Deployment", "system", "operator")
USER = "system:serviceaccount:system:operator"


def template(annotations=None, **container):
    spec = {"containers": [{"name": "db", "image": "db:1"} | container]}
    return orjson.dumps({"metadata": {"annotations": annotations} if annotations else {}, "spec": spec})


def env(*names):
    return [{"name": name, "value": "secret"} for name in names]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (template(env=env("B")), template(env=env("A", "B")), ["containers[db].env[A] is added"]),
        (template(env=env("A")), template(), ["containers[db].env[A] is removed"]),
        (template(env=env("A", "B")), template(env=env("B", "A")), ["containers[db].env are in another order"]),
        (template(args=["--key=a", "-v"]), template(args=["--key=b", "-v"]), ["containers[db].args[--key] changes"]),
        (template(args=["run", "a"]), template(args=["run", "b"]), ["containers[db].args changes"]),
        (template(), template(image="db:2"), ["containers[db].image becomes db:2"]),
        (template({"at": "2026-01-01T00:00:00Z"}), template({"at": "2026-01-01T00:00:09Z"}), []),
        (template({"at": str(int(time.time()))}), template({"at": str(time.time_ns())}), []),
        (template({"heap": str(2**30)}), template({"heap": str(3 * 2**29)}), ["metadata.annotations.heap changes"]),
        (template(), template({"a.b/at": "2026-01-01T00:00:00Z"}), ['metadata.annotations["a.b/at"] is added']),
    ],
)
def test_a_change_of_a_pod_template_is_named_without_its_value(before, after, expected):
    assert list(map(str, template_changes(before, after))) == expected


def state(kind, name="basket", uid="1", owner="widget", **more):
    api_version = {"StatefulSet": "apps/v1", "Widget": "example.com/v1", "Backup": "example.com/v1"}.get(kind, "v1")
    key = BASKET.key if kind == "Widget" else ObjectId(f"{kind.lower()}s", "shop", name)
    return {key: ObjectState(ObjectRef(api_version, kind, "shop", name), uid, owner, **more)}


def workload(**more):
    return state("StatefulSet", **{"template": template(), "replicas": 2} | more)


def run(objects, **more):
    return Observation(objects=state("Widget", uid="widget", owner="") | objects, **more)


RESTART, DELETE = "operator-restarts-workload", "operator-deletes-object"
CHANGED = template(env=env("A"))


@pytest.mark.parametrize(
    ("first", "second", "new", "expected"),
    [
        (workload(), workload(), workload(uid="2"), (RESTART, "warning", "creates it again")),
        (workload(), workload(), workload(replicas=1), (RESTART, "warning", "scales it down")),
        (workload(), workload(), workload(template=CHANGED, waits_for_deletion=True), (RESTART, "warning", "next")),
        (workload(replicas=0), workload(replicas=0), workload(replicas=0, template=CHANGED), None),
        (workload(uid="0"), workload(), workload(uid="2"), None),
        (*(workload(template=template({"run": word})) for word in "abc"), None),
        (workload(), workload(), {}, (DELETE, "warning", "deletes it.")),
        (state("Pod"), state("Pod"), state("Pod", uid="2"), (RESTART, "warning", "creates it again")),
        (state("ConfigMap"), state("ConfigMap"), state("ConfigMap", uid="2"), None),
        (state("ConfigMap", "c-8f7a6b"), state("ConfigMap", "c-8f7a6b"), state("ConfigMap", "c-1d2e3f", "2"), None),
        (
            state("ConfigMap", "c-settings"),
            state("ConfigMap", "c-settings"),
            state("ConfigMap", "c-config", "2"),
            (DELETE, "warning", ""),
        ),
        (state("Backup"), state("Backup"), state("Backup", uid="2"), (DELETE, "error", "data")),
        (
            *(state("PersistentVolumeClaim", is_terminating=one) for one in (False, False, True)),
            (DELETE, "error", "data"),
        ),
    ],
)
def test_what_a_new_operator_does_counts_unless_the_old_one_does_it_too(first, second, new, expected):
    review = ChangeReview({BASKET.key: BASKET}, (), (), Noise.between(run(first), run(second)))
    findings = review.after_upgrade(run(second), run(new))
    assert [(one.rule, one.severity) for one in findings] == ([expected[:2]] if expected else [])
    for finding in findings:
        assert expected[2] in finding.message
        assert (finding.extra["owner"]["name"], str(finding.location)) == ("basket", "apps.yaml:1")


def test_a_workload_that_a_probe_made_the_operator_create_again_did_not_restart():
    review = ChangeReview({BASKET.key: BASKET}, (), (), Noise())
    assert review.after_upgrade(run(workload()), run(workload(uid="2", template=CHANGED), probed=workload())) == []


def test_an_object_that_goes_with_the_operators_pod_is_not_deleted_by_the_operator():
    review, old = ChangeReview({}, (), (), Noise()), run(state("Backup"))
    new = run(state("Backup", uid="2", is_owned_by_pod=True))
    assert review.after_upgrade(old, new) == review.after_rollback(old, new, run(state("Backup", uid="3"))) == []
    new.activity.deleted.update(state("Backup"))
    assert [one.severity for one in review.after_upgrade(old, new)] == [Severity.ERROR]


def test_a_rollback_may_delete_what_only_the_new_operator_made():
    review, claim = ChangeReview({}, (), (), Noise()), state("PersistentVolumeClaim")
    assert review.after_rollback(run({}), run(claim), run({})) == []
    assert [one.severity for one in review.after_rollback(run(claim), run(claim), run({}))] == [Severity.WARNING]


def running(forbidden=(), crashes=False, reconciles=True, failing=None, log=(), **pod):
    container = ContainerStatus("manager", "operator", exit_codes=(2,) * crashes, log=log, is_crash_looping=crashes)
    status = PodStatus(
        OPERATOR, "operator-1", "system", "operator", "Running", not (crashes or pod), containers=(container,), **pod
    )
    seen = Observation(pods=[status], objects=state("Widget", failing=failing or {}))
    seen.with_status = {BASKET.key} if reconciles else set()
    seen.activity.forbidden = {(USER, *one.split()): {"shop"} for one in forbidden}
    return seen


FAILS, UNVERIFIED = ("operator-fails", "error"), ("operator-unverified", "warning")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (running(), running(), []),
        (running(), running(crashes=True, reconciles=False), [FAILS]),
        (running(crashes=True), running(crashes=True), [UNVERIFIED]),
        (running(), running(cannot_run="it passed its limit of memory"), [UNVERIFIED]),
        (running(), running(waiting="Secret system/withheld does not exist"), [UNVERIFIED]),
        (running(), running(waiting="Secret system/misspelt does not exist"), [FAILS]),
        (running(), running(["list pods"], crashes=True), [FAILS]),
        (running(["list pods"]), running(["list pods"]), [UNVERIFIED]),
        (running(["create events"]), running(["create events"]), []),
        (running(), running(["create events"]), [("operator-fails", "warning")]),
        (running(), running(reconciles=False), [FAILS]),
        (running(failing={"not Available": ""}), running(failing={"not Available": "", "Degraded": ""}), [FAILS]),
    ],
)
def test_what_fails_under_the_old_operator_too_is_unverified(old, new, expected):
    review = FailureReview({BASKET.key: BASKET}, old, old, {"system/withheld"}, LogRedactor([], []))
    assert [(one.rule, one.severity) for one in (*review.of_control(), *review.after_upgrade(new))] == expected


@pytest.mark.parametrize(
    ("has_children", "log", "said"),
    [
        (False, (), "writes no status for it either."),
        (True, (), None),
        (True, ("wget: bad address 'basket-0.basket'",), "stalls on a pod"),
        (True, ("error: Widget basket names no issuer",), "logs an error for it too"),
        (True, ("error: another object, also called basket, is broken",), None),
    ],
)
def test_an_object_that_gets_no_status_from_the_old_operator_may_be_unverified(has_children, log, said):
    basket = UserObject.of(BASKET.document, Crd(widget_crd(), BASKET.document.origin))
    old = running(reconciles=False, log=log)
    old.with_children = {basket.key} if has_children else set()
    review = FailureReview({basket.key: basket}, old, old, (), LogRedactor([], []))
    assert [said in one.message for _, one in review.unverified_objects({})] == ([True] if said else [])


def test_each_form_of_an_object_is_run_and_a_template_is_unverified(tmp_path):
    owner = {"apiVersion": "example.com/v1", "kind": "Widget", "name": "basket", "uid": "1", "controller": True}
    made = widget("made") | {"metadata": {"name": "made", "ownerReferences": [owner]}}
    write(tmp_path / "all.yaml", widget("basket"), widget("basket"), widget("basket", size=2), made)
    (tmp_path / "chart.yaml").write_text(
        "apiVersion: example.com/v1\nkind: Widget\n{{- if .Values.x }}\nspec: {}\n{{- end }}\n"
    )
    state = ClusterState.from_sources({BASKET.crd.name: BASKET.crd}, [parse_source(str(tmp_path))], SourceOptions())
    found = asyncio.run(read_user_objects(state, [], None))
    assert [(one.key.name, one.ref.name) for one in found.given] == [("basket", "basket"), ("basket-2", "basket")]
    assert [(one.rule, one.unverified) for one in found.unrendered] == [("source-unrendered", True)]


@pytest.mark.parametrize(
    ("old_refuses_edit", "new_refuses_edit", "rules"),
    [(False, False, []), (False, True, ["object-denied"]), (True, True, ["operator-unverified"])],
)
def test_a_webhook_that_allows_no_second_copy_hides_no_refused_edit(old_refuses_edit, new_refuses_edit, rules):
    old, new, said = running(), running(), 'admission webhook "a.example.com" denied the request: no'
    old.denied, new.denied = ({BASKET.key: Denial(said, one)} for one in (old_refuses_edit, new_refuses_edit))
    review = FailureReview({BASKET.key: BASKET}, old, old, (), LogRedactor([], []))
    assert [one.rule for one in (*review.after_upgrade(new), *dict(review.unverified_objects({})).values())] == rules


def test_a_field_that_the_old_release_only_changes_can_still_be_lost():
    altered = AlteredFields(lost=[("spec", "note")], changed=[("spec", "size")])
    assert altered.explains(("spec", "note", "text"), is_loss=True)
    assert altered.explains(("spec", "size"), is_loss=False)
    assert not altered.explains(("spec", "size"), is_loss=True)


def test_an_old_operator_that_no_longer_starts_spoils_the_rollback():
    review = FailureReview({BASKET.key: BASKET}, running(), running(), (), LogRedactor([], []))
    (finding,) = review.after_rollback(running(crashes=True))
    assert (finding.rule, finding.message) == (
        "operator-rollback-fails",
        "Under the old release it crashes with exit code 2.",
    )


def test_only_conditions_of_a_known_meaning_say_that_something_is_wrong():
    said = {"Ready": "Unknown", "Degraded": "True", "Stalled": "False", "Progressing": "False", "Available": "True"}
    conditions = [{"type": name, "status": status, "reason": "Why"} for name, status in said.items()]
    failing = failing_conditions({"status": {"conditions": conditions, "phase": "CreateFailed"}})
    assert failing == {"not Ready": "Why", "Degraded": "Why", "in a failed phase": "CreateFailed"}


def test_a_release_keeps_only_the_secrets_that_are_meant_for_its_pods():
    manifests = [secret("system", name, "hunter2") for name in ("mounted", "mount", "named")]
    manifests.append(secret("system", "empty", "") | {"stringData": {}})
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": {"volumes": [{"secret": "mounted"}]}}
    release = RenderedRelease("system", "operator", {}, [*manifests, pod])

    def withheld(is_live):
        return [one["metadata"]["name"] for one in release.with_secrets_withheld(is_live, ["system/named"]).withheld]

    assert (withheld(False), withheld(True)) == (["mount"], ["mounted", "mount"])


def test_a_log_keeps_its_cause_and_loses_its_secrets():
    log = ["starting", "error 1: basket is broken", "basket is seen", "error 2: basket is broken", "error: other"]
    assert relevant_lines(log, ["basket"]) == ["error 2: basket is broken"]
    assert relevant_lines(log, ["search"]) == log[-2:]
    named, shipped = secret("shop", "a", '{"user":"pin9"}'), secret("shop", "b", "battery-staple")
    redactor = LogRedactor([named], [shipped], [{"apiToken": "from-values"}])
    line = "\x1b[31mcannot log in with pin9, battery-staple, YmF0dGVyeS1zdGFwbGU= or from-values"
    assert redactor.text(line) == "cannot log in with *, [redacted], [redacted] or [redacted]"
