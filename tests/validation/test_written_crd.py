"""What the server says about a CRD as it is really written, and whether client-side apply can take it."""

import base64
import json
from dataclasses import replace

import pytest

from seatrial.model.crd import Crd, CrdDelivery
from seatrial.model.document import Location, Origin
from seatrial.model.managed_fields import LAST_APPLIED
from seatrial.model.release import Release
from seatrial.validation.written_crd import too_large_to_apply
from tests.support.check import run_check
from tests.support.crds import STRING, obj, simple_crd
from tests.support.web import write_identity

PLACEHOLDER = "Cg=="
REFUSED, CONFLICT = ("crd-update-refused", "error"), ("crd-name-conflict", "error")


def written(group, kind="Widget", names=None, ca=None, labels=None, applied_ca=None):
    data = simple_crd(obj(size=STRING), group=f"{group}.example.com", kind=kind)
    data["spec"]["names"] |= names or {}
    data["metadata"] |= {"labels": labels} if labels else {}
    if ca:
        client = {"service": {"namespace": "shop", "name": "hook"}, "caBundle": ca}
        webhook = {"conversionReviewVersions": ["v1"], "clientConfig": client}
        data["spec"]["conversion"] = {"strategy": "Webhook", "webhook": webhook}
    if applied_ca:
        data["metadata"]["annotations"] = {LAST_APPLIED: json.dumps(written(group, ca=applied_ca))}
    return data


def test_the_server_judges_names_metadata_and_conversion_as_written(tmp_path, kubernetes_minor):
    real, rotated = (base64.b64encode(write_identity(tmp_path, name)[0].read_bytes()).decode() for name in "ab")
    short = {"shortNames": ["wd"]}
    # Each group has its old CRDs, its new ones, and what is wrong with the last of those.
    groups = {
        "own": ([{}], [{"names": {"shortNames": ["widget"]}}], CONFLICT),
        "free": ([{}], [{"names": short}], None),
        "taken": ([{"names": short}], [{"names": short}, {"kind": "Gadget", "names": short}], CONFLICT),
        "moved": ([{"kind": "Gadget"}, {"names": short}], [{"kind": "Gadget", "names": short}, {}], None),
        "left": ([{"names": short}], [{"kind": "Gadget", "names": short}], ("crd-name-conflict", "warning")),
        "label": ([{}], [{"labels": {"version": "1.0.0+build"}}], REFUSED),
        "mended": ([{"labels": {"a": "$(A)"}}], [{"labels": {"a": "$(A)", "b": "c"}}], None),
        "placeholder": ([{"ca": real}], [{"ca": PLACEHOLDER}], REFUSED if kubernetes_minor >= 31 else None),
        "rotated": ([{"ca": real}], [{"ca": rotated}], None),
        "variable": ([{"ca": real}], [{"ca": "${CA_BUNDLE}"}], None),
        "unsent": ([{"ca": real, "applied_ca": PLACEHOLDER}], [{"ca": PLACEHOLDER}], None),
        "first": ([], [{"ca": PLACEHOLDER}], None),
    }
    old, new = ([written(group, **one) for group, sides in groups.items() for one in sides[side]] for side in (0, 1))
    report = run_check(tmp_path, old, new)
    found = [one for one in report["findings"] if one["rule"] in (REFUSED[0], CONFLICT[0])]
    assert {one["crd"]: (one["rule"], one["severity"]) for one in found} == {
        written(group, **after[-1])["metadata"]["name"]: expected
        for group, (_, after, expected) in groups.items()
        if expected
    }
    messages = {one["crd"]: one["message"] for one in found}
    assert "never established" in messages["gadgets.taken.example.com"]
    assert "widgets.taken.example.com has that name" in messages["gadgets.taken.example.com"]
    assert "seatrial-" not in json.dumps(found)


def sized(length, letter="w", cluster=None, delivery=CrdDelivery.UNKNOWN, **metadata):
    data = simple_crd(obj(size=STRING | {"description": letter * length}))
    data["metadata"] |= metadata
    return Crd(data, Origin(Location(cluster=cluster) if cluster else Location("crd.yaml", 1)), delivery)


SMALL, LARGE = 10, 270_000
APPLIED = {LAST_APPLIED: json.dumps(simple_crd(obj()))}


@pytest.mark.parametrize(
    ("old", "new", "is_reported"),
    [
        (sized(SMALL), sized(LARGE), True),
        (sized(SMALL, cluster="prod", annotations=APPLIED), sized(LARGE), True),
        (sized(SMALL), sized(50_000, "<"), True),
        (sized(SMALL), sized(250_000), False),
        (sized(LARGE), sized(LARGE + 1), False),
        (sized(SMALL, cluster="prod"), sized(LARGE), False),
        (sized(SMALL, managedFields=[{"manager": "flux", "operation": "Apply"}]), sized(LARGE), False),
        (sized(SMALL), sized(LARGE, annotations={"argocd.argoproj.io/sync-options": "ServerSideApply=true"}), False),
        (sized(SMALL), sized(LARGE, delivery=CrdDelivery.TEMPLATE), False),
    ],
)
def test_a_crd_outgrows_client_side_apply_unless_something_shows_another_way(old, new, is_reported):
    before, after = (Release("widgets", {crd.name: crd}) for crd in (old, new))
    assert [one.rule for one in too_large_to_apply(before, after)] == (
        ["crd-too-large-to-apply"] if is_reported else []
    )
    assert not list(too_large_to_apply(before, replace(after, applies_on_server=True)))
