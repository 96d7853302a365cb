"""`seatrial plan` for five clusters with the same Helm release and 200 different objects each, against one of them."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

from benchmarks.bench_release import write_chart
from benchmarks.measuring import Targets, timed_seatrial
from tests.support.crds import write
from tests.support.servers import merged_kubeconfig, server_with_a_shop
from tests.support.tools import path_with, run_helm
from tests.support.upgrades import NEW, OLD, SIZED, World
from tests.support.waiting import eventually

CLUSTERS, OBJECTS, GROUP = int(os.environ.get("CLUSTERS", 5)), 200, "fleet.example.com"


def main(targets, folder, stack):
    worlds = {f"c{index}": World(stack.enter_context(server_with_a_shop()), GROUP, folder) for index in range(CLUSTERS)}
    first = worlds["c0"]
    for number, versions in ((1, {OLD: SIZED}), (2, {OLD: SIZED, NEW: SIZED})):
        write(
            write_chart(folder / f"chart-{number}", "widgets", number, crds=5) / "templates/crd.yaml",
            first.crd(versions),
        )
    for index, world in enumerate(worlds.values()):
        run_helm(world.server, "shop", "install", "widgets", folder / "chart-1")
        eventually(lambda world=world: world.server.request("GET", f"/apis/{GROUP}/{OLD}/widgets").ok, "the CRD")
        world.fill(range(index * OBJECTS, (index + 1) * OBJECTS))
    first.has_roles = False
    first.kubeconfig = merged_kubeconfig(folder / "kubeconfig", {name: one.kubeconfig for name, one in worlds.items()})

    def plan(contexts):
        first.describe(steps=None, to={"helm": "chart-2"}, clusters=[contexts])
        run = timed_seatrial(*first.arguments("plan"), env={"PATH": path_with("helm")}, statuses=(0,))
        assert [one["objects"] for one in json.loads(run.stdout)["clusters"]] == [OBJECTS] * len(contexts)
        return run

    one, every = plan(["c0"]), plan(list(worlds))
    figures = f"{every.seconds:.1f} s against {one.seconds:.1f} s, {every.seconds / one.seconds:.2f} times"
    targets.show(f"{CLUSTERS} clusters take at most twice as long as one", figures, every.seconds <= 2 * one.seconds)
    print(f"        memory: {every.megabytes:.0f} MB for {CLUSTERS}; {one.megabytes:.0f} MB for one")


if __name__ == "__main__":
    results = Targets()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as servers:
        main(results, Path(scratch), servers)
    results.exit()
