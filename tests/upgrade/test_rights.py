"""Which rights a plan needs. The cluster's answers come from a table."""

import asyncio
from pathlib import Path

import pytest

from seatrial.upgrade.formats.plan import CrdPlan, decode_plan
from seatrial.upgrade.rights import missing_rights

GOLDEN = Path(__file__).with_name("formats") / "golden"
PLAN = decode_plan((GOLDEN / "record-1" / "plan.json").read_bytes(), "plan.json")
(HOP,) = PLAN.hops
(WIDGETS,) = HOP.routes


@pytest.fixture
def missing(monkeypatch):
    def ask(is_allowed, *routes):
        async def answer(_, attributes):
            return is_allowed(attributes)

        monkeypatch.setattr("seatrial.upgrade.rights.is_allowed", answer)
        monkeypatch.setattr("seatrial.kube.objects.ObjectClient.served", lambda *_: asyncio.sleep(0))
        hop = HOP.model_copy(update={"routes": routes, "operator": HOP.operator.model_copy(update={"by": "gitops"})})
        return [one.message for one in asyncio.run(missing_rights(None, PLAN.model_copy(update={"hops": [hop]})))]

    return ask


def writes_only_in(namespace):
    return lambda one: not one["group"].endswith(".test") or one["verb"] == "list" or one["namespace"] == namespace


def test_a_role_in_each_namespace_is_enough_also_for_copies_and_beside_a_kind_without_objects(missing):
    copied = WIDGETS.model_copy(update={"copies_to": "widgets.next.test"})
    empty = CrdPlan(crd="gadgets.golden.upgrade.test", old=WIDGETS.old, new=WIDGETS.new, moves=True)
    assert missing(writes_only_in("shop"), WIDGETS, empty) == missing(writes_only_in("shop"), copied) == []
    assert missing(writes_only_in("other"), WIDGETS, empty) == [f"This user may not get, patch {WIDGETS.crd}."]


def test_what_it_takes_to_stop_and_start_the_operator_is_asked_for(missing):
    assert missing(lambda one: one["resource"] not in ("pods", "mutatingwebhookconfigurations"), WIDGETS) == [
        "This user may not list mutatingwebhookconfigurations.admissionregistration.k8s.io.",
        "This user may not list pods in shop.",
    ]
