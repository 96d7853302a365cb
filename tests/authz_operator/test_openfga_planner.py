"""What the operator plans for OpenFGA. No cluster is needed."""

import pytest
import yaml

from seatrial.authz_operator.errors import RefusedError
from seatrial.authz_operator.planner import PlannerInput, plan_revision
from seatrial.authz_operator.status import Datastore
from tests.authz_operator.test_planner import IDENTITY, sources
from tests.support.authz import EXAMPLES

SPEC = yaml.safe_load((EXAMPLES / "openfga/service.yaml").read_text())["spec"]
SECRET = {"datastore_uri": "postgres://app:one@db/authz", "preshared_key": "first,second"}


def plan(serving=None, migrated="", is_adopting=False, secret=None, objects=None, **fields):
    objects = {"openfga": SECRET | (secret or {})} | (objects or {})
    declared = sources(objects=objects, **SPEC | fields)
    return plan_revision(PlannerInput(IDENTITY, declared, serving, Datastore(migration=migrated), is_adopting))


@pytest.mark.parametrize(
    ("migrated", "fields", "migrations"),
    [
        ("v1.18.3", {"flags": ["--log-level=warn"]}, ()),
        ("v1.18.3", {"secret": {"datastore_uri": "postgres://app:two@db/authz"}}, ()),
        ("v1.18.3", {"secret": {"datastore_uri": "postgres://db/authz?user=app"}}, ()),
        ("v1.18.3", {"secret": {"datastore_uri": "postgres://app:one@db/other"}}, ("v1.18.3",)),
        ("v1.18.3", {"version": "v1.18.4"}, ("v1.18.4",)),
        ("v1.18.3", {"image": "mirror:5000/openfga:v1.19.0"}, ("v1.19.0",)),
        # A newer release has migrated the datastore, and was held.
        ("v1.19.0", {}, ()),
        ("v1.19.0", {"version": "v1.19.0"}, ()),
    ],
)
def test_each_new_image_or_datastore_is_migrated_once(migrated, fields, migrations):
    first = plan(is_adopting=True)
    assert first.migrations == ("v1.18.3",)
    assert plan(first.data, migrated, **fields).migrations == migrations


def test_the_scratch_pod_gets_no_datastore_and_the_job_no_key():
    revision = plan(flags=["--datastore-secondary-uri=postgres://replica"]).data.revision
    scratch, job = (template["spec"]["containers"][0] for template in (revision.scratch, revision.job["template"]))
    assert [flag for flag in scratch["args"] if "datastore" in flag] == ["--datastore-engine=memory"]
    variables = [[one["name"] for one in container["env"] if "valueFrom" in one] for container in (scratch, job)]
    assert variables == [["OPENFGA_AUTHN_PRESHARED_KEYS"], ["OPENFGA_DATASTORE_URI"]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"flags": ["--authn-method=none"]}, "--authn-method is not supported"),
        ({"flags": ["--playground-enabled"]}, "would show the preshared key"),
        ({"flags": ["--datastore-engine=memory"]}, "is set by the operator"),
        ({"openfga": SPEC["openfga"] | {"migration": {"flags": ["--version=4"]}}}, "would leave the datastore behind"),
        ({"env": {"secret": "env"}, "objects": {"env": {"OPENFGA_AUTHN_METHOD": "none"}}}, "is a flag in disguise"),
        ({"secret": {"preshared_key": "first,"}}, "has an empty key"),
        ({"objects": {"policy": {"model.fga": "model\n  schema 1.1\ntyp user"}}}, "model.fga:3: expected `type`"),
        ({"objects": {"policy": {"model.txt": "model"}}}, "spec.policy: holds no OpenFGA model"),
    ],
)
def test_what_would_open_or_break_the_service_is_refused(fields, message):
    with pytest.raises(RefusedError, match=message):
        plan(**fields)
