"""What the node decides without a server or a container."""

import pytest

from seatrial.pods.certificates import expects_cert_manager
from seatrial.pods.container import Log, command_of, user_of
from seatrial.pods.images import Image
from seatrial.pods.inputs import MissingInputError, expand, parse_quantity
from seatrial.pods.machine import refusing_setting
from seatrial.pods.release import running_workloads
from tests.support.pods import container, job, manifest, workload

MAIN = container("image", "true")


@pytest.mark.parametrize(
    ("text", "expanded"),
    [("$(A)/$(B)", "1/$(B)"), ("$$(A)", "$(A)"), ("$$$(A)", "$1"), ("$A $(A", "$A $(A"), ("$(NESTED)", "$(A)")],
)
def test_references_to_variables(text, expanded):
    assert expand(text, {"A": "1", "NESTED": "$(A)"}) == expanded


def test_quantities():
    assert [float(parse_quantity(text)) for text in ("250m", "2", "1Ki", "1.5G", "1e3")] == [0.25, 2, 1024, 1.5e9, 1000]


@pytest.mark.parametrize(
    ("given", "command"),
    [
        ({}, ["entry", "cmd"]),
        ({"args": ["$(A)"]}, ["entry", "1"]),
        ({"command": ["own"]}, ["own"]),
        ({"command": ["own"], "args": ["a"]}, ["own", "a"]),
    ],
)
def test_the_command(tmp_path, given, command):
    assert command_of(given, Image("", tmp_path, {"Entrypoint": ["entry"], "Cmd": ["cmd"]}), {"A": "1"}) == command


@pytest.mark.parametrize(
    ("of_image", "context", "user"),
    [
        ("", {}, ("0", "0", "/")),
        ("app", {}, ("7", "8", "/home")),
        ("7:staff", {"runAsNonRoot": True}, ("7", "50", "/home")),
        ("app:staff", {"runAsUser": 1000, "runAsNonRoot": True}, ("1000", "0", "/")),
        ("app", {"runAsGroup": 3}, ("7", "3", "/home")),
        ("app", {"runAsNonRoot": True}, None),
        ("unknown", {}, None),
    ],
)
def test_the_user(tmp_path, of_image, context, user):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/passwd").write_text("app:x:7:8::/home:/bin/sh\n")
    (tmp_path / "etc/group").write_text("staff:x:50:\n")
    arguments = (MAIN, {"securityContext": context}, Image("", tmp_path, {"User": of_image}))
    if user:
        assert user_of(*arguments) == user
    else:
        with pytest.raises(MissingInputError):
            user_of(*arguments)


def test_a_log_keeps_its_end():
    log = Log()
    for chunk in (b"line\n" * 5000, b"x" * 9000, b"y\nsplit ", b"\xff"):
        log.write(chunk)
    log.end_line()
    assert (len(log.lines), list(log.lines)[-2:]) == (2000, ["x" * 4000, "split \ufffd"])


def test_which_workloads_run():
    test = job("n", "test", MAIN)
    test["metadata"]["annotations"]["helm.sh/hook"] = "test"
    database = workload("n", "database", MAIN, kind="StatefulSet")
    manifests = [
        workload("n", "operator", MAIN),
        workload("n", "off", MAIN, more={"replicas": 0}),
        workload("n", "agent", MAIN, kind="DaemonSet"),
        workload("n", "controller", MAIN, kind="StatefulSet", serviceAccountName="bound"),
        manifest("v1", "RoleBinding", "bound", subjects=[{"kind": "ServiceAccount", "name": "bound"}]),
        database,
        job("n", "hook", MAIN),
        test,
    ]
    assert [one["metadata"]["name"] for one in running_workloads(manifests)] == ["operator", "controller", "hook"]
    assert running_workloads([database]) == [database]


def test_cert_manager_needs_no_stand_in():
    injected = manifest("v1", "Webhooks", "w", annotations={"cert-manager.io/inject-ca-from-secret": "n/ca"})
    role = manifest("v1", "ClusterRole", "r", rules=[{"resources": ["certificates/status", "orders/status"]}])
    assert [expects_cert_manager(one) for one in ([], [injected], [injected, role])] == [False, True, False]


def test_ubuntus_setting_is_named(tmp_path):
    setting = tmp_path / "kernel/apparmor_restrict_unprivileged_userns"
    setting.parent.mkdir()
    setting.write_text("0\n")
    assert refusing_setting(tmp_path) is None
    setting.write_text("1\n")
    assert refusing_setting(tmp_path).fix.endswith("sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0")
