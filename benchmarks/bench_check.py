"""`check` and `diff` beside their baselines. `python -m benchmarks.bench_check [real] [diff] [large]` runs a part.

The first two parts need a folder of real upgrades with its oracle.py, named by SEATRIAL_UPGRADES.
"""

import asyncio
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.measuring import Targets, medians, timed, timed_seatrial
from seatrial.sandbox.binaries import find_binaries
from tests.support.crds import INTEGER, STRING, array, manifest, obj, simple_crd, write

UPGRADES = Path(os.environ.get("SEATRIAL_UPGRADES", Path(__file__).parents[2] / "shared" / "upgrades"))
CASES = ("gateway-api-*v1.0.0*", "kyverno-*", "flux-helm-controller-*")
CHECK = ("check", "old", "new", "--resources", "resources", "-o", "json")
OBJECTS, PER_FILE = int(os.environ.get("OBJECTS", 50_000)), 50


def real_upgrades(targets, scratch):
    binaries = asyncio.run(find_binaries())
    for program in (binaries.apiserver, binaries.etcd):
        (scratch / program.name).symlink_to(program)
    for original in sorted(case for pattern in CASES for case in UPGRADES.glob(pattern)):
        case = shutil.copytree(original, scratch / original.name)
        oracle = timed([sys.executable, UPGRADES / "oracle.py", "--bin", scratch, case]).seconds
        (ours,) = medians(3, lambda case=case: timed_seatrial(*CHECK, cwd=case).seconds)
        figures = f"{ours:.1f} s against {oracle:.1f} s, {ours / oracle:.2f} of it"
        targets.show(f"check in a third of oracle.py's time, {case.name}", figures, ours <= oracle / 3)


def diff_of_largest(targets, scratch):
    def files(case):
        return [file for side in ("old", "new") for file in (case / side).rglob("*.y*ml")]

    case = max(
        (truth.parent for truth in UPGRADES.glob("*/truth.json")),
        key=lambda case: sum(f.stat().st_size for f in files(case)),
    )
    script = "import sys, yaml\nfor name in sys.argv[1:]: list(yaml.load_all(open(name, 'rb'), yaml.CSafeLoader))"

    def load_here():
        started = time.perf_counter()
        for file in files(case):
            list(yaml.load_all(file.read_bytes(), yaml.CSafeLoader))
        return time.perf_counter() - started

    ours, process, loading = medians(
        31,
        lambda: (
            timed([Path(sys.executable).with_name("seatrial"), "diff", "old", "new"], cwd=case, statuses=(1,)).seconds
        ),
        lambda: timed([sys.executable, "-c", script, *files(case)]).seconds,
        load_here,
    )
    figures = f"{ours:.2f} s against {process:.2f} s, {ours / process:.2f} of it (the loading alone is {loading:.2f} s)"
    targets.show(f"diff within a CSafeLoader script's time, {case.name}", figures, ours <= process)


def many_objects(targets, scratch):
    """A limit tightens on a field that all have, and a field goes: each hits one object in 200. No two are alike."""
    part = obj(["name"], name=STRING, image=STRING, port=INTEGER, args=array(STRING))
    fields = {"owner": STRING, "parts": array(part), "settings": {"type": "object", "additionalProperties": STRING}}
    write(scratch / "old" / "crd.yaml", simple_crd(obj(replicas=INTEGER, legacy=STRING, **fields)))
    write(scratch / "new" / "crd.yaml", simple_crd(obj(replicas=INTEGER | {"maximum": 50}, **fields)))
    (scratch / "resources").mkdir()
    for start in range(0, OBJECTS, PER_FILE):
        text = yaml.dump_all(map(widget, range(start, start + PER_FILE)), Dumper=yaml.CSafeDumper, sort_keys=False)
        (scratch / "resources" / f"{start}.yaml").write_text(text)

    quick, exhaustive = timed_seatrial(*CHECK, cwd=scratch), timed_seatrial(*CHECK, "--exhaustive", cwd=scratch)
    findings = json.loads(quick.stdout)["findings"]
    affected = len({one["object"]["name"] for one in findings if "object" in one})
    is_right = findings == json.loads(exhaustive.stdout)["findings"] and affected == OBJECTS // 100
    targets.show("the same findings as --exhaustive", f"{affected} of {OBJECTS:,} objects affected", is_right)
    targets.show(
        "under 400 MB", f"{quick.megabytes:.0f} MB (--exhaustive: {exhaustive.megabytes:.0f} MB)", quick.megabytes < 400
    )
    ratio = exhaustive.seconds / quick.seconds
    targets.show(
        "ten times faster", f"{quick.seconds:.0f} s against {exhaustive.seconds:.0f} s, {ratio:.1f} times", ratio >= 10
    )


def widget(number):
    parts = [
        {"name": f"part-{i}", "image": f"widget/part:{number}.{i}", "port": 8000 + i, "args": ["--fast"]}
        for i in range(3)
    ]
    spec = {
        "replicas": 99 if number % 200 == 0 else 1 + number % 9,
        "owner": f"team-{number % 40}",
        "parts": parts,
        "settings": {f"key{i}": f"value-{number}-{i}" for i in range(5)},
    }
    spec |= {"legacy": "on"} if number % 200 == 100 else {}
    return manifest(
        spec, name=f"widget-{number}", namespace=f"team-{number % 40}", metadata={"labels": {"app": "widget"}}
    )


if __name__ == "__main__":
    targets = Targets()
    for name, part in {"real": real_upgrades, "diff": diff_of_largest, "large": many_objects}.items():
        if name not in (sys.argv[1:] or [name]):
            continue
        if part is not many_objects and not UPGRADES.is_dir():
            print(f"not run: {name}, since there is no {UPGRADES}")
            continue
        with tempfile.TemporaryDirectory() as folder:
            part(targets, Path(folder))
    targets.exit()
