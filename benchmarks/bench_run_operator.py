"""`check --run-operator` beside the same check without it, on a harmless bump of the tests' Go operator.

PARTS chooses among `repeats`, `speed` and `scale`, with commas between them. OBJECTS and RUNS choose a smaller size,
and fewer repeats.
"""

import asyncio
import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import Targets, timed_seatrial
from seatrial.kube.resources import Resource
from seatrial.kube.waiting import SANDBOX_INTERVAL, wait_until
from seatrial.model.crd import KIND, Crd
from seatrial.model.document import Document, Location, Origin
from seatrial.model.progress import Progress
from seatrial.model.reading import parse
from seatrial.rehearsal.health import Health
from seatrial.rehearsal.operators.install import RenderedRelease, open_operator_sandbox
from seatrial.rehearsal.operators.objects import UserObject, load_objects
from tests.support.crds import write
from tests.support.image_operator import NAME, NAMESPACE, Releases, widget
from tests.support.images import running_registry
from tests.support.tools import path_with

OBJECTS, RUNS = int(os.environ.get("OBJECTS", 100)), int(os.environ.get("RUNS", 10))
ALL_PARTS = ("repeats", "speed", "scale")
PARTS = set(os.environ["PARTS"].split(",") if "PARTS" in os.environ else ALL_PARTS)
# The old operator runs twice, and the new one and the old one after the rollback at least once each.
OPERATOR_RUNS = 4
MEGABYTES = 400


async def start_and_work(chart, objects):
    """The seconds that one operator takes to start, and then to make every object ready."""
    documents = [one.data for one in parse((chart / "templates" / "all.yaml").read_text(), "chart")]
    origin = Origin(Location())
    (crd,) = (Crd(data, origin) for data in documents if data["kind"] == KIND)
    release = RenderedRelease(NAMESPACE, NAME, {crd.name: crd}, documents)
    async with open_operator_sandbox(None, {}, Progress()) as operators:
        await operators.prepare([release])
        await operators.roll_out([release], "install")
        started = time.perf_counter()
        await operators.restart()
        await load_objects(operators, [UserObject.of(Document(data, origin), crd) for data in objects])

        async def are_ready():
            live = [data async for data in operators.client.items(Resource.of(crd, "v1").path())]
            return not any(map(Health({}).not_ready, live))

        await wait_until(are_ready, "the Widgets", 600, 10 * SANDBOX_INTERVAL)
        return time.perf_counter() - started


def main():
    if not PARTS.issubset(ALL_PARTS):
        raise SystemExit(f"PARTS takes {', '.join(ALL_PARTS)}")
    targets = Targets()
    with tempfile.TemporaryDirectory() as name, running_registry(Path(name)) as registry:
        folder, releases = Path(name), Releases(registry)
        os.environ |= {"PATH": path_with("helm"), "DOCKER_CONFIG": str(registry.logins)}
        old = releases.chart(folder / "old", "1.0.0", IsNoisy=True)
        new = releases.chart(folder / "new", "1.1.0", IsNoisy=True, Labels={"example.com/managed": "true"})

        def widgets(count):
            return [widget(f"widget-{number}", size=1 + number % 3) for number in range(count)]

        def check(count, *flags):
            apps = write(folder / "apps.yaml", *widgets(count))
            return timed_seatrial("check", old, new, "-r", apps, f"--release={NAMESPACE}/{NAME}", "-o", "json", *flags)

        # The first run also fills the cache of images.
        reports = [check(3, "--run-operator").stdout for _ in range(RUNS if "repeats" in PARTS else 1)]
        if "repeats" in PARTS:
            verdicts = {json.loads(report)["verdict"] for report in reports}
            is_stable = len(set(reports)) == 1 and verdicts == {"compatible"}
            figures = f"{len(set(reports))} distinct, {' and '.join(sorted(verdicts))}"
            targets.show(f"{RUNS} runs of a harmless bump give one report, and no warning", figures, is_stable)
        if PARTS & {"speed", "scale"}:
            small = check(OBJECTS, "--run-operator")
        if "speed" in PARTS:
            plain, own = check(OBJECTS), asyncio.run(start_and_work(folder / "old", widgets(OBJECTS)))
            figures = f"{small.seconds:.1f} s against 2 x {plain.seconds:.1f} s + {OPERATOR_RUNS} x {own:.1f} s"
            what = f"{OBJECTS:,} objects in twice the plain check, plus the operators' own start and work"
            targets.show(what, figures, small.seconds <= 2 * plain.seconds + OPERATOR_RUNS * own)
        if "scale" in PARTS:
            large = check(10 * OBJECTS, "--run-operator")
            figures = f"{large.seconds:.1f} s, {large.seconds / small.seconds:.1f} times as long"
            targets.show(f"{10 * OBJECTS:,} objects in ten times that", figures, large.seconds <= 10 * small.seconds)
            report = json.loads(large.stdout)
            reconciled, verdict = report["operator"]["reconciled"], report["verdict"]
            is_right = (reconciled, verdict) == (10 * OBJECTS, "compatible")
            targets.show("every object is reconciled, with no warning", f"{reconciled:,}, {verdict}", is_right)
            megabytes = large.megabytes
            targets.show(f"our own process under {MEGABYTES} MB", f"{megabytes:.0f} MB", megabytes < MEGABYTES)
    targets.exit()


if __name__ == "__main__":
    main()
