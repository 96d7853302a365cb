"""One plan and one signature for three real API servers with different objects."""

import asyncio
import contextlib
import itertools
import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from seatrial.kube.client import NO_RETRIES
from seatrial.model.cluster_options import ClusterOptions
from seatrial.model.progress import Progress
from seatrial.model.rules.upgrade import STEP_FAILED
from seatrial.upgrade.apply import Execution
from seatrial.upgrade.execution.run import RunOptions
from seatrial.upgrade.fleet.record import FleetRecord
from seatrial.upgrade.fleet.rollout import Rollout
from seatrial.upgrade.formats.fleet_plan import FleetFile
from seatrial.upgrade.formats.record import FLEET, Record
from tests.support.command import in_process
from tests.support.crds import write
from tests.support.deployments import deployment
from tests.support.faults import DROP, Proxy
from tests.support.forked import Forked
from tests.support.servers import merged_kubeconfig, server_with_a_shop
from tests.support.tools import path_with, run_helm
from tests.support.upgrades import NEW, OLD, SIZED, World, errors, rules, succeeded

pytestmark = pytest.mark.long

CONTEXTS = ["staging", "prod/eu", "prod:us"]
# It fails at the stage that a file names, in the cluster whose context that file holds.
CHECK = '#!/bin/sh\n! { [ -e "fail-$SEATRIAL_STAGE" ] && grep -qFf "fail-$SEATRIAL_STAGE" "$KUBECONFIG"; }\n'


class Fleet:
    """Each context leads through a proxy, so that a test can see or cut what reaches the cluster."""

    def __init__(self, servers, folder):
        self.worlds = {
            name: World(one, "fleet.upgrade.test", folder) for name, one in zip(CONTEXTS, servers, strict=True)
        }
        self.proxies = {name: Proxy(world.server) for name, world in self.worlds.items()}
        self.first, self.folder, self.record = self.worlds["staging"], folder, folder / "record"
        files = {name: proxy.kubeconfig for name, proxy in self.proxies.items()}
        self.first.kubeconfig = merged_kubeconfig(folder / "kubeconfig", files | {"again": files["staging"]})
        self.first.has_roles = False

    def describe(self, stages):
        checks = [{"name": "smoke", "command": ["./check.sh"]}]
        self.first.describe(clusters=stages, checks=checks, waves={"soak": "0s", "sizes": ["100%"], "timeout": "1s"})

    def arguments(self, command, *flags):
        self.first.record = self.record
        return self.first.arguments(command, *flags)

    def run(self, command, *flags):
        return in_process(*self.arguments(command, *flags))

    def states(self):
        return {name: world.state() for name, world in self.worlds.items()}

    def versions(self):
        return [next(iter(world.specs().values()))[0] for world in self.worlds.values()]

    def rows(self):
        return [row["outcome"] for row in in_process("status", self.record, "-o", "json").json()["clusters"]]

    def writes(self):
        return [call for proxy in self.proxies.values() for call in proxy.calls if call.is_write]


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        fleet = Fleet([stack.enter_context(server_with_a_shop()) for _ in CONTEXTS], tmp_path_factory.mktemp("fleet"))
        staging, europe, america = fleet.worlds.values()
        staging.install(sizes=[1])
        europe.install(sizes=[2]).put("w3", {"size": 3}, metadata={"labels": {"team": "shop"}})
        america.install(america.crd({OLD: SIZED | {"description": "An edited schema."}}), sizes=[4])
        (fleet.folder / "check.sh").write_text(CHECK)
        (fleet.folder / "check.sh").chmod(0o755)
        fleet.describe([CONTEXTS[:1], CONTEXTS[1:]])
        fleet.result = staging.planned().json()
        yield fleet


@pytest.fixture
def fleet(planned, tmp_path):
    planned.record, before = tmp_path / "record", planned.states()
    for proxy in planned.proxies.values():
        proxy.calls.clear()
        proxy.interfere = proxy.afterwards = None
    yield planned
    assert planned.states() == before, "each test takes the fleet back"


def test_one_signature_of_each_owner_takes_three_clusters_there_and_back(fleet):
    assert fleet.result["signers"] == ["platform", "shop"]
    assert [(one["context"], one["objects"]) for one in fleet.result["clusters"]] == list(
        zip(CONTEXTS, [1, 2, 1], strict=True)
    )
    differing = {one["subject"]: sorted(one["values"].values()) for one in fleet.result["differences"]}
    assert differing[f"The CRD {fleet.first.name}"] == [["prod:us"], ["staging", "prod/eu"]]
    shown = in_process("report", fleet.first.plan_file, "--allowed-signers", fleet.first.allowed).stdout
    assert "signed by everyone" in shown and "In prod/eu: shop owns 1 Widget object" in shown

    succeeded(fleet.run("apply", "--dry-run"))
    assert (fleet.writes(), fleet.record.exists()) == ([], False)
    assert succeeded(fleet.run("apply")).json()["outcome"] == "applied"
    assert fleet.worlds["prod:us"].specs() == {"w4": (NEW, {"replicas": 4, "note": "note 4"})}
    report = succeeded(
        in_process("report", fleet.record, "--allowed-signers", fleet.first.allowed, "-o", "json")
    ).json()
    assert (report["verdict"], [row["outcome"] for row in report["clusters"]]) == ("compatible", ["applied"] * 3)
    assert (
        '"verdict good"'
        in in_process("report", fleet.record, "--allowed-signers", fleet.first.allowed, "-o", "html").stdout
    )

    succeeded(fleet.run("rollback", "--cluster", "prod/eu"))
    assert (fleet.versions(), fleet.rows()) == ([NEW, OLD, NEW], ["applied", "rolled-back", "applied"])
    order = []
    for name, proxy in fleet.proxies.items():
        proxy.afterwards = lambda call, name=name: call.is_write and order.append(name)
    assert succeeded(fleet.run("rollback")).json()["outcome"] == "rolled-back"
    assert [name for name, _ in itertools.groupby(order)] == ["prod:us", "staging"]


def test_every_cluster_is_checked_before_the_first_is_written(fleet):
    fleet.worlds["prod:us"].put("late", {"size": 1}, metadata={"labels": {"team": "strangers"}})
    result = fleet.run("apply")
    fleet.worlds["prod:us"].delete("late", OLD)
    assert (errors(result), result.json()["findings"][0]["clusters"]) == (
        {("object-owner-changed", "late", None)},
        ["prod:us"],
    )

    config = fleet.first.kubeconfig.read_text()
    swapped = json.loads(config)
    swapped["contexts"][1]["context"] = swapped["contexts"][0]["context"]
    (other := fleet.record.with_name("swapped")).write_text(json.dumps(swapped))
    assert rules(fleet.run("apply", f"--kubeconfig={other}")) == {"cluster-differs"}

    part = fleet.folder / fleet.result["clusters"][2]["plan"]
    signed = part.read_bytes()
    part.write_bytes(signed.replace(b'"soak": "0s"', b'"soak": "1s"'))
    refusals = [fleet.run("apply"), in_process("approve", fleet.first.plan_file, "--key", fleet.folder / "shop.key")]
    part.write_bytes(signed)
    assert all(one.returncode == 2 and "is not the plan that plan.json lists" in one.stderr for one in refusals)
    assert (fleet.writes(), fleet.record.exists()) == ([], False)


def test_a_failure_in_the_second_stage_is_rolled_back_and_stops_the_rest(fleet):
    (fleet.folder / "fail-next-stage").write_text("staging")
    assert rules(fleet.run("apply")) == {"check-failed", "fleet-stopped"}
    (fleet.folder / "fail-next-stage").unlink()
    assert fleet.rows() == ["applied", "not-started", "not-started"]

    (fleet.folder / "fail-after").write_text("prod/eu")
    result = fleet.run("apply", "--parallel=1", "-o", "text")
    (fleet.folder / "fail-after").unlink()

    assert (result.returncode, fleet.versions()) == (1, [NEW, OLD, OLD])
    assert fleet.rows() == ["applied", "rolled-back", "not-started"]
    assert "To take back staging: seatrial rollback" in result.stdout
    assert "prod/eu: The check smoke exited with 1" in in_process("report", fleet.record).stdout
    assert (rules(fleet.run("apply")), fleet.versions()) == ({"fleet-stopped"}, [NEW, OLD, OLD])

    again = next(line for line in in_process("status", fleet.record).stdout.splitlines() if line.startswith("To try"))
    succeeded(in_process(*shlex.split(again.partition(": seatrial ")[2])))
    assert fleet.versions() == [NEW] * 3
    succeeded(fleet.run("rollback"))


def test_no_cluster_begins_while_another_is_being_rolled_back(fleet, tmp_path):
    signed = FleetFile.read(fleet.first.plan_file)
    together = replace(signed, plan=signed.plan.model_copy(update={"stages": [signed.plan.clusters]}))
    Record.create(tmp_path, {FLEET: together.plan.encode()})
    begun, has_failed, has_ended = [], asyncio.Event(), asyncio.Event()

    def execution_of(client, folder, progress):
        return Execution(client, folder, RunOptions(), progress, None, None)

    async def apply_part(cluster, execution):
        begun.append(cluster.context)
        if cluster.context == "staging":
            execution.findings.append(STEP_FAILED.finding("A step failed."))
            has_failed.set()
            await has_ended.wait()
        else:
            await has_failed.wait()

    async def run():
        rollout = Rollout(tmp_path, ClusterOptions(str(fleet.first.kubeconfig)), execution_of, 2, Progress(), None)
        # The second cluster counts as applied, and the first ends only when the third has had its turn.
        rollout._note = lambda _, cluster: "applied"
        turns = iter([lambda: None, has_ended.set, lambda: None])
        rollout.progress.advance = lambda: next(turns)()
        await rollout._apply_stage(FleetRecord(tmp_path), together, 0, apply_part)

    asyncio.run(run())
    assert "prod:us" not in begun


def test_a_cluster_that_goes_away_in_the_middle_is_not_done(fleet, monkeypatch):
    monkeypatch.setattr("seatrial.upgrade.apply.RESTART_RETRIES", NO_RETRIES)
    proxy = fleet.proxies["staging"]
    proxy.interfere = lambda _: DROP if any(one.is_write and one.name == "w1" for one in proxy.calls) else None

    result = fleet.run("apply")

    assert (result.returncode, rules(result)) == (1, {"cluster-unreachable", "fleet-stopped"})
    assert fleet.rows() == ["partly-applied", "not-started", "not-started"]
    assert in_process("report", fleet.record, "-o", "json").json()["verdict"] == "breaking"
    proxy.interfere = None
    succeeded(fleet.run("rollback"))


def test_killed_at_every_step_it_resumes(fleet):
    """The kills come at the first request after each step begins, in any cluster. One cluster's own test has more."""

    def steps_begun():
        journals = [file.read_text() for file in fleet.record.glob("clusters/*/journal.jsonl")]
        events = [json.loads(line) for text in journals for line in text.split("\n")[:-1] if '"event":"step"' in line]
        per_journal = [{(one["phase"], one["step"]) for one in events if one["previous"] in text} for text in journals]
        return len(journals) + sum(map(len, per_journal))

    def run_until_it_ends(command):
        for kills in range(40):
            before, run = steps_begun(), Forked(*fleet.arguments(command))
            for proxy in fleet.proxies.values():
                proxy.afterwards = lambda _, before=before, run=run: steps_begun() > before and run.kill()
            code, output = run.run()
            if code != -9:
                assert code == 0, output
                return kills
            assert fleet.rows()[0] == "applied" or fleet.rows()[1:] in (["not-started"] * 2, ["rolled-back"] * 2)
        raise AssertionError("it makes no progress")

    assert run_until_it_ends("apply") >= 10
    assert fleet.versions() == [NEW] * 3
    assert run_until_it_ends("rollback") >= 6
    succeeded(in_process("report", fleet.record))


def test_a_wrong_list_of_clusters_gives_no_plan(fleet, tmp_path):
    signed, out = (fleet.folder / "upgrade.yaml").read_bytes(), f"--out={tmp_path}/plan.json"
    results = []
    for stages in ([["staging"], ["again"]], [["staging"], ["staging"]], [["staging", "absent"]]):
        fleet.describe(stages)
        results.append(fleet.run("plan", out))
    (fleet.folder / "upgrade.yaml").write_bytes(signed)
    assert (rules(results[0]), list(tmp_path.iterdir())) == ({"cluster-repeated"}, [])
    assert "staging is listed twice" in results[1].stderr and "absent" in results[2].stderr


def test_the_golden_plan_of_a_fleet_opens_whole():
    golden = Path(__file__).with_name("formats") / "golden" / "fleet-plan-1.json"
    assert FleetFile.read(golden).plan.encode() == golden.read_bytes()


def test_the_installer_is_run_once_for_clusters_whose_release_is_the_same(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_with("helm"))
    group = "shared.upgrade.test"
    worlds = [World(world.server, group, tmp_path) for world in fleet.worlds.values()]
    for version in (1, 2):
        write(
            tmp_path / f"chart-{version}/templates/all.yaml",
            worlds[0].crd({OLD: SIZED}),
            deployment(group, str(version)),
        )
        (tmp_path / f"chart-{version}/Chart.yaml").write_text(
            f"apiVersion: v2\nname: widgets\nversion: {version}.0.0\n"
        )
    for world in worlds:
        run_helm(world.server, "shop", "install", "widgets", tmp_path / "chart-1")
    # In the last cluster, someone else now owns a field that Helm 4 will apply.
    worlds[2].server.apply(deployment(group, "hotfix"), "someone")
    first = worlds[0]
    first.kubeconfig, first.has_roles = fleet.first.kubeconfig, False
    first.describe(steps=None, to={"helm": "chart-2"}, clusters=[CONTEXTS])

    result = first.run("plan")

    assert result.stderr.count("Its releases are as in another cluster") == 1
    failures = [one["clusters"] for one in result.json()["findings"] if one["rule"] == "release-upgrade-fails"]
    assert (failures, first.plan_file.exists()) == ([["prod:us"]], False)
