"""`seatrial apply` against `seatrial migrate`, on the same objects.

The upgrade is the costly kind: it renames a field of every object through a bridge, which takes two writes to
`migrate`'s one.
"""

import os
from pathlib import Path

from benchmarks.bench_migrate import FIELDS, Bench
from benchmarks.measuring import Targets, timed_seatrial
from tests.support.crds import INTEGER, obj
from tests.support.servers import running_site
from tests.support.upgrades import World

OBJECTS = int(os.environ.get("OBJECTS", 10_000))


def main(targets):
    with running_site() as site:
        bench = Bench(site)
        migrating = bench.measured(bench.seatrial, OBJECTS)
        before = migrating()

        world = World(bench.server, bench.prepare(OBJECTS, is_switched=False), Path(site.folder))
        renamed = obj(**{name: field for name, field in FIELDS.items() if name != "size"}, replicas=INTEGER)
        world.describe(world.crd({"v1": renamed}, status=None))
        runs = {}
        for command in ("plan", "apply", "rollback"):
            run = runs[command] = timed_seatrial(*world.arguments(command), statuses=(0,))
            print(f"  {command}: {run.seconds:.1f} s, {run.megabytes:.0f} MB", flush=True)
            if command == "plan":
                world.approve()
            else:
                expected = ("v1", "replicas") if command == "apply" else ("v1alpha1", "size")
                stored = [(version, expected[1] in spec) for version, spec in world.specs().values()]
                assert stored == [(expected[0], True)] * OBJECTS
        migrate = (before + migrating()) / 2
    applied = runs["apply"]
    figures = f"{applied.seconds:.1f} s against {migrate:.1f} s, {applied.seconds / migrate:.2f} times"
    targets.show(f"{OBJECTS:,} objects, at most four times what migrate takes", figures, applied.seconds <= 4 * migrate)
    targets.show(f"{OBJECTS:,} objects, under 400 MB", f"{applied.megabytes:.0f} MB", applied.megabytes < 400)
    planned, real = runs["plan"], applied.seconds + runs["rollback"].seconds
    figures = f"{planned.seconds:.1f} s against {real:.1f} s, {planned.seconds / real:.2f} times"
    targets.show("plan takes at most 1.1 times apply and rollback", figures, planned.seconds <= 1.1 * real)
    targets.show("plan stays under 400 MB", f"{planned.megabytes:.0f} MB", planned.megabytes < 400)


if __name__ == "__main__":
    results = Targets()
    main(results)
    results.exit()
