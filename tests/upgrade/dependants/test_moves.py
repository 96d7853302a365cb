"""How a Helm record is converted and restored, and what is a damaged record."""

import base64
import gzip

import pytest

from seatrial.conversion.rules import ObjectType, parse_rules
from seatrial.kube.helm_releases import DamagedRecordError, decode_release, encode_release, fingerprint, manifests_of
from seatrial.model.crd import Crd
from seatrial.model.document import Location, Origin
from seatrial.upgrade.dependants.moves import Moves, UnconvertibleError, move_within
from tests.support.crds import INTEGER, STRING, crd, obj, version

OLDEST, OLD, NEW = (ObjectType(f"example.com/{name}", "Widget") for name in ("v1alpha1", "v1beta1", "v1"))
CRD = Crd(
    crd(
        version("v1alpha1", obj(size=INTEGER, note=STRING), storage=False),
        version("v1beta1", obj(size=INTEGER, note=STRING, legacy=STRING), storage=False),
        version("v1", obj(replicas=INTEGER, note=STRING)),
    ),
    Origin(Location()),
)
RULES = parse_rules(
    """
apiVersion: seatrial.dev/v1
kind: Conversion
rules:
  - {kind: Widget, from: example.com/v1beta1, to: example.com/v1, steps: [{move: {from: spec.size, to: spec.replicas}}]}
""",
    "rules.yaml",
)
FORWARD = Moves({OLD: move_within(CRD, OLD, "v1", RULES)})
UNTOUCHED = "# Source: a/templates/other.yaml\napiVersion: v1\nkind: ConfigMap # of example.com/v1beta1 Widget\n"


def widget(spec, at="v1beta1"):
    return f"apiVersion: example.com/{at}\nkind: Widget\nmetadata: {{name: one}}\nspec: {spec}\n"


def record(*documents, **more):
    return {
        "name": "a",
        "namespace": "shop",
        "version": 1,
        "manifest": "".join(f"---\n{one}" for one in documents),
    } | more


def specs(objects):
    return [(one["apiVersion"], one["spec"]) for one in objects if one["kind"] == "Widget"]


@pytest.mark.parametrize(
    ("document", "spec"),
    [
        ("# Source: a/templates/widget.yaml\n" + widget("{size: 1}"), {"replicas": 1}),
        (widget("{size: 1}").replace("\n", "\r\n"), {"replicas": 1}),
        (widget('{note: "y"}'), {"note": "y"}),
        (widget('{note: "one\\n---\\n\\u2028\\U0001F600"}'), {"note": "one\n---\n\u2028\U0001f600"}),
        # The server has always dropped these two, so they are no loss.
        (widget("{sise: 1, legacy: null}"), {"sise": 1, "legacy": None}),
        (
            '{"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1", "kind": "Service"},\n'
            '{"apiVersion": "example.com/v1beta1", "kind": "Widget", "metadata": {}, "spec": {"size": 1}}]}\n',
            {"replicas": 1},
        ),
    ],
)
def test_only_the_stranded_document_changes_and_it_comes_back_byte_for_byte(document, spec):
    before = record(UNTOUCHED, document, UNTOUCHED, config={"password": "p"})
    after = FORWARD.record(before)
    assert specs(manifests_of(after).manifests) == [("example.com/v1", spec)]
    assert len(manifests_of(after).manifests) == len(manifests_of(before).manifests)
    assert after["manifest"].count(f"---\n{UNTOUCHED}") == 2
    assert after["manifest"].count("---\n# Source:") == before["manifest"].count("---\n# Source:")
    assert FORWARD.record(after) == after
    assert fingerprint(after) == fingerprint(before)
    assert Moves(restored={OLD: CRD}).record(after) == before


def test_a_rollback_takes_back_its_own_repair_and_not_an_earlier_one():
    first = record(widget("{size: 1}", "v1alpha1"))
    second = Moves({OLDEST: move_within(CRD, OLDEST, "v1beta1", RULES)}).record(first)
    third = FORWARD.record(second)
    assert Moves(restored={OLD: CRD}).record(third) == second
    assert Moves(restored={OLD: CRD}).record(second) == second
    assert fingerprint(third) == fingerprint(first)


def test_only_the_hooks_that_helm_takes_from_a_record_are_moved():
    hooks = [{"events": [event], "manifest": widget("{size: 1}")} for event in ("pre-delete", "post-install")]
    moved = manifests_of(FORWARD.record(record(hooks=hooks))).hooks
    assert specs(moved) == [("example.com/v1", {"replicas": 1}), ("example.com/v1beta1", {"size": 1})]


def test_a_value_that_the_new_version_cannot_hold_is_named_and_never_shown():
    with pytest.raises(UnconvertibleError, match=r"^Widget one has spec\.legacy, which v1 cannot hold$"):
        FORWARD.record(record(widget("{legacy: hidden}")))


def packed(content):
    return {"release": base64.b64encode(base64.b64encode(content)).decode()}


@pytest.mark.parametrize(
    "data",
    [
        None,
        {"release": "hidden"},
        packed(gzip.compress(b'{"manifest": "hidden"}')[:-12]),
        packed(b'{"hidden'),
        packed(b'["hidden"]'),
        packed(b'{"manifest": ["hidden"]}'),
        packed(b'{"hooks": ["hidden"]}'),
        packed(b'{"name": "a", "version": 1, "manifest": "a: [hidden"}'),
    ],
)
def test_a_damaged_record_is_named_and_never_quoted(data):
    holder = {"kind": "Secret", "metadata": {"namespace": "shop", "name": "a.v1"}, "data": data}
    with pytest.raises(DamagedRecordError, match=r"Secret shop/a\.v1|revision 1 of the release a") as caught:
        manifests_of(decode_release(holder))
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize("kind", ["Secret", "ConfigMap"])
def test_both_of_helms_drivers_are_written_as_they_are_read(kind):
    assert decode_release(encode_release({"kind": kind, "metadata": {}}, record("a: b"))) == record("a: b")
