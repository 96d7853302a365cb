import asyncio
import json
import os
import subprocess
import sys

import pytest

from seatrial.model.progress import Progress
from seatrial.pods.machine import find_bwrap
from seatrial.programs.conda import cache_folder
from tests.support.command import in_process, seatrial
from tests.support.crds import STRING, manifest, obj, simple_crd, write
from tests.support.roles import user_with_role

NAME = "widgets.doctor.test"


def said(result, severity):
    return [(one["rule"], one["message"]) for one in result.json()["findings"] if one["severity"] == severity]


def test_it_names_each_missing_program_and_a_channel_that_cannot_be_reached(tmp_path):
    bare = {
        "PATH": tmp_path,
        "XDG_CACHE_HOME": tmp_path,
        "SEATRIAL_CHANNEL": (tmp_path / "none").as_uri(),
        "SEATRIAL_BIN_DIR": "",
    }
    result = seatrial("doctor", "-o", "json", env=bare)
    assert (result.returncode, [rule for rule, _ in said(result, "error")]) == (1, ["sandbox-unavailable"])
    assert [message.split()[0] for rule, message in said(result, "warning") if rule == "program-missing"] == [
        "git",
        "helm",
        "kustomize",
        "ssh-keygen",
    ]
    assert "cluster-unreachable" in dict(said(result, "warning"))


def test_a_filled_cache_serves_with_no_network(tmp_path):
    filled = seatrial("doctor", "--fill-cache", "-o", "json")
    assert (filled.returncode, filled.json()["cache"]) == (0, str(cache_folder()))
    (tmp_path / "seatrial").symlink_to(cache_folder())
    offline = seatrial("doctor", env={"XDG_CACHE_HOME": tmp_path, "SEATRIAL_CHANNEL": (tmp_path / "none").as_uri()})
    assert (offline.returncode, "The sandbox starts" in offline.stdout) == (0, True)
    assert "Images can be confined" in offline.stdout


def test_it_gives_the_command_that_allows_user_namespaces(tmp_path):
    # The limit is one of the new namespace alone, and no setting of the machine.
    refusing = [
        "unshare",
        "--map-root-user",
        "sh",
        "-c",
        'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"',
        "-",
    ]
    asyncio.run(find_bwrap(Progress()))
    command = [*refusing, sys.executable, "-m", "seatrial", "doctor", "-o", "json"]
    printed = subprocess.run(command, env=os.environ | {"SEATRIAL_BIN_DIR": str(tmp_path)}, capture_output=True).stdout
    (found,) = [one for one in json.loads(printed)["findings"] if one["rule"] == "confinement-unavailable"]
    assert (found["severity"], found["fix"]) == ("warning", "Allow them: sudo sysctl -w user.max_user_namespaces=15000")


def test_it_tells_a_role_that_suffices_from_one_that_does_not(cluster):
    def ask(command):
        user = user_with_role(cluster, "migrate", NAME)
        return in_process(
            "doctor",
            f"--for={command}",
            f"--resource={NAME}",
            f"--kubeconfig={cluster.kubeconfig}",
            f"--as={user}",
            "-o",
            "json",
        )

    assert (ask("migrate").returncode, ask("migrate").json()["allowed"]) == (0, ["migrate"])
    lacking = ask("rollback")
    assert lacking.returncode == 1 and "`rollback` needs get on namespaces" in said(lacking, "error")[0][1]


@pytest.mark.parametrize("command", ["check", "diff"])
def test_a_cluster_is_read_under_the_printed_role(cluster, tmp_path, command):
    group = f"{command}.doctor.test"
    cluster.install(simple_crd(obj(a=STRING, b=STRING), group=group))
    cluster.apply(manifest({"b": "lost"}, api_version=f"{group}/v1"))
    new = write(tmp_path / "new.yaml", simple_crd(obj(a=STRING), group=group))
    user = user_with_role(cluster, command, f"*.{group}")
    printed = in_process("doctor", f"--for={command}", f"--resource=*.{group}", "--print-role", "-o", "json").json()[
        "items"
    ]
    assert [one["rules"] for one in printed] == [
        cluster.request("GET", f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{user}").body["rules"]
    ]
    assert in_process(command, "cluster:", new, f"--kubeconfig={cluster.kubeconfig}", f"--as={user}").returncode == 1
