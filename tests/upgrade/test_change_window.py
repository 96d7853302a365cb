"""The day before and the window itself: the dry run, the team's own checks, `status`, and what the record tells."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.command import SEATRIAL, in_process
from tests.support.crds import write
from tests.support.deployments import deployment
from tests.support.faults import Proxy, status
from tests.support.forked import Forked
from tests.support.roles import user_with_role
from tests.support.upgrades import NEW, OLD, REPLICATED, SIZED, errors, rules, succeeded
from tests.support.waiting import eventually

pytestmark = pytest.mark.long

LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/seatrial-upgrade"
# It notes each stage, and does at one of them what the file `do` says.
SCRIPT = """#!/bin/sh
echo "$SEATRIAL_STAGE $(grep -c server "$KUBECONFIG")" >> stages
echo printed-secret
[ -e "do-$SEATRIAL_STAGE" ] || exit 0
. "./do-$SEATRIAL_STAGE"
"""


def with_check(world, *release, timeout="2m", **spec):
    script = world.folder / "smoke.sh"
    script.write_text(SCRIPT)
    script.chmod(0o755)
    checks = [{"name": "checkout", "command": ["./smoke.sh", "--token=argument-secret"], "timeout": timeout}]
    return world.describe(*release, checks=checks, **spec)


def stages(world):
    return (world.folder / "stages").read_text().split()[::2]


def first_page(*arguments):
    return in_process("report", *arguments).stdout.partition("\n## ")[0].replace("\\", "")


def test_a_dry_run_gives_every_refusal_at_once_and_writes_nothing(world):
    with_check(world.install(sizes=[1]), approvals={"distinct": True}, approvers=["board"]).planned()
    before = world.state(), world.server.request("GET", LEASE).content
    assert succeeded(world.run("apply", "--dry-run")).json()["outcome"] == "would-apply"
    assert (world.state(), world.server.request("GET", LEASE).content) == before
    assert (stages(world), world.record.exists()) == (["dry-run"], False)

    (world.folder / "do-dry-run").write_text("exit 3")
    assert errors(world.run("apply", "--dry-run")) == {("check-failed", None, None)}

    next(world.folder.glob("*.sig")).unlink()
    world.put("late", {"size": 1}, metadata={"labels": {"team": "strangers"}})
    world.has_roles, reader = False, user_with_role(world.server, "plan", world.name)
    result = world.run("apply", "--dry-run", f"--as={reader}")
    assert (result.returncode, result.json()["outcome"]) == (1, "would-refuse")
    assert {"approval-missing", "right-missing", "object-owner-changed"} <= rules(result)
    rights = [one["message"] for one in result.json()["findings"] if one["rule"] == "right-missing"]
    assert f"This user may not patch {world.name}." in rights
    assert stages(world) == ["dry-run", "dry-run"], "the check of a plan that is not signed must not run"

    world.approve("board")
    before = world.state()
    assert (rules(world.run("apply", f"--as={reader}")), world.state()) == ({"right-missing"}, before)
    (world.folder / "smoke.sh").write_text(SCRIPT + "true")
    assert rules(world.run("apply")) == {"pinned-file-changed"}


def test_a_check_that_hangs_rolls_back_and_the_next_record_tells_of_it(world):
    world.server.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop", "labels": {"unit": "retail"}}}
    )
    owners = {"operator": "platform", "schema": "platform", "resources": {"label": "team", "namespaceLabel": "unit"}}
    planned = with_check(world.install(), timeout="2s", ticket="CHG-1042", owners=owners).run("plan")
    assert succeeded(planned).json()["signers"] == ["platform", "retail"]
    world.approve("platform")
    page = first_page(world.plan_file, "--allowed-signers", world.allowed)
    assert "waiting for retail to sign" in page and "CHG-1042" in page and "retail owns 3 Widget objects" in page
    world.approve("retail")
    (world.folder / "do-wave-2").write_text("sleep 600 & echo $! > child; wait")
    before = world.state()

    failed = world.run("apply")

    assert (rules(failed), world.state()) == ({"check-failed", "upgrade-rolled-back"}, before)
    assert "did not end within 2s, after wave 2" in failed.stdout
    child = Path(f"/proc/{(world.folder / 'child').read_text().strip()}/cmdline")
    eventually(lambda: not child.exists() or not child.read_bytes(), "the check's child to end")
    assert "printed-secret" in (world.record / "checks.log").read_text()
    shown = world.plan_file.read_text() + failed.stdout + failed.stderr + in_process("report", world.record).stdout
    assert "-secret" not in shown

    (world.folder / "do-wave-2").unlink()
    world.put("latecomer", {"size": 9})
    world.record = world.folder / "second"
    succeeded(world.run("apply"))
    assert stages(world) == ["before", "wave-1", "wave-2", "before", "wave-1", "wave-2", "wave-3", "after"]
    assert set((world.folder / "stages").read_text().split()[1::2]) == {"1"}
    page = first_page(world.record)
    assert "An earlier attempt" in page and "The check checkout did not end" in page and "shop/latecomer" in page
    written = in_process("report", world.record, "-o", "json").json()["writtenObjects"]
    assert {one["name"]: one["late"] for one in written} == {
        f"shop/{name}": name == "latecomer" for name in ("w1", "w2", "w3", "latecomer")
    }


def test_a_run_that_is_killed_just_after_a_failure_still_rolls_back(world):
    with_check(world.install(sizes=[1, 2])).planned()
    (world.folder / "do-wave-1").write_text("rm do-wave-1; exit 1")
    before, journal = world.state(), world.record / "journal.jsonl"

    def kill_after_the_failure(_):
        if not (journal.exists() and '"halted"' in journal.read_text()):
            return None
        process.kill()
        return status(503)

    proxy = Proxy(world.server, kill_after_the_failure)
    process = Forked(*world.arguments("apply", f"--kubeconfig={proxy.kubeconfig}"))
    assert process.run()[0] == -9
    assert "To finish the rollback" in in_process("status", world.record).stdout

    assert (rules(world.run("apply")), world.state()) == ({"upgrade-rolled-back"}, before)
    assert stages(world) == ["before", "wave-1"]


def test_status_says_where_a_run_stands_and_its_command_goes_on(world):
    world.install().server.apply(deployment(world.group, "1"))
    planned = with_check(world, world.crd({NEW: REPLICATED}), deployment(world.group, "2")).run("plan", "-o", "text")
    said = " ".join(succeeded(planned).stdout.split())
    assert "The operator is stopped from step 1 to step 5: for about" in said and "The waves protect nothing" in said
    assert "Step 1 is the last with an easy way back" in said
    world.approve()
    (world.folder / "do-wave-1").write_text("touch waiting; sleep 600")

    def start():
        (world.folder / "waiting").unlink(missing_ok=True)
        # A suite that runs in the background passes SIGINT on as ignored.
        process = subprocess.Popen(
            [*SEATRIAL, *world.arguments("apply")],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        eventually((world.folder / "waiting").exists, "the first wave")
        return process

    def status():
        result = in_process("status", world.record, "-o", "json")
        return result.returncode, result.json()

    with start() as applying:
        code, running = status()
        applying.send_signal(signal.SIGINT)
        told = applying.stderr.read()
    assert (code, running["running"], running["written"]) == (0, True, 1)
    assert [one["state"] for one in running["steps"]] == ["done", "done", "running", "to do", "to do", "to do"]
    assert "THE OPERATOR IS STOPPED" in told and "To go back: seatrial rollback" in told

    with start() as applying:
        os.kill(applying.pid, signal.SIGKILL)
    code, killed = status()
    assert (code, killed["running"], bool(killed["operatorStoppedSince"])) == (1, False, True)
    (world.folder / "do-wave-1").unlink()
    go_on = next(line for line in in_process("status", world.record).stdout.splitlines() if line.startswith("To go on"))
    assert go_on in told

    succeeded(in_process(*shlex.split(go_on.partition(": seatrial ")[2])))

    code, ended = status()
    assert (code, ended["outcome"], ended["operatorStoppedSince"], ended["written"]) == (0, "applied", None, 3)
    assert "resumed 2 times" in first_page(world.record)
    succeeded(in_process(*ended["next"][1][1:], "--settle=0s"))
    assert {version for version, _ in world.specs().values()} == {OLD}


def test_a_check_that_does_not_exist_is_named_with_its_line(world):
    result = world.install(sizes=[]).describe(checks=[{"name": "a", "command": ["./absent.sh"]}]).run("plan")
    assert result.returncode == 2 and "upgrade.yaml:" in result.stderr and "./absent.sh does not exist" in result.stderr


def test_the_plan_adds_the_waits_that_the_rehearsal_leaves_out(world):
    world.install(sizes=[1]).describe().planned()
    plan = json.loads(world.plan_file.read_text())
    seconds = {one["action"]: one["seconds"] for one in plan["hops"][0]["steps"]}
    assert seconds["move"] + seconds["finish"] >= 60 and plan["rehearsal"]["rollbackSeconds"] >= 60


def test_check_points_to_plan_and_writes_a_file_that_plan_takes(world):
    world.install(sizes=[1])
    write(world.folder / "old.yaml", world.crd({OLD: SIZED}))
    write(world.folder / "new.yaml", world.crd({OLD: SIZED, NEW: SIZED}))
    assert "--write-upgrade FILE" in in_process("check", "old.yaml", "new.yaml").stdout

    (world.folder / "change").mkdir()
    arguments = ["check", "old.yaml", "new.yaml", "--write-upgrade", "change/upgrade.yaml"]
    succeeded(in_process(*arguments))
    assert "exists already" in in_process(*arguments).stderr
    succeeded(in_process("plan", "change/upgrade.yaml", "--out", "plan.json", f"--kubeconfig={world.kubeconfig}"))
