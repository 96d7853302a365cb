"""`seatrial check` of a large chart, against a plain server start, `helm install`, `helm upgrade` and `helm rollback`.

    SEATRIAL_CHARTS="OLD.tgz NEW.tgz [VALUES.yaml]" python -m benchmarks.bench_release [chart] [many]

Without that variable the chart is made up: 20 large CRDs and 100 other objects, with 40 values of which 10 go dead.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.measuring import Targets, medians, timed, timed_seatrial
from benchmarks.plain_helm import NAMESPACE, RELEASE, helm_on_new_server
from tests.support.command import SEATRIAL
from tests.support.crds import STRING, crd, obj, version, write
from tests.support.deployments import deployment
from tests.support.tools import path_with

ROUNDS, RELEASES = int(os.environ.get("ROUNDS", 3)), 20


def write_chart(folder, name, number, crds=20):
    """In the second version, the first ten values have moved under another key."""
    part = obj(**{f"field{n}": STRING | {"description": f"Field {n} of release {number}. " * 8} for n in range(20)})
    spec = obj(**{f"part{n}": part for n in range(20)})
    for index in range(crds):
        write(
            folder / "templates" / f"crd-{index}.yaml", crd(version("v1", spec), group=f"g{index}.{name}.example.com")
        )
    keys = [f"moved.setting{n}" if number == 2 and n < 10 else f"setting{n}" for n in range(40)]
    for index in range(5 * crds - 1):
        data = {"value": f"{{{{ .Values.{keys[index % len(keys)]} }}}}"}
        write(
            folder / "templates" / f"{index}.yaml",
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": f"{name}-{index}"}, "data": data},
        )
    operator = deployment(name, str(number))
    del operator["metadata"]["namespace"]
    write(folder / "templates" / "operator.yaml", operator)
    defaults = {key: "default" for key in keys if "." not in key}
    write(
        folder / "values.yaml", defaults | {"moved": {key.partition(".")[2]: "default" for key in keys if "." in key}}
    )
    (folder / "Chart.yaml").write_text(f"apiVersion: v2\nname: {name}\nversion: {number}.0.0\n")
    return folder


def chart(targets, folder):
    if given := os.environ.get("SEATRIAL_CHARTS", "").split():
        old, new, *values = (Path(one).absolute() for one in given)
    else:
        old, new = (write_chart(folder / str(number), "large", number) for number in (1, 2))
        values = [write(folder / "values.yaml", {f"setting{n}": "mine" for n in range(40)})]

    def plain():
        started = time.perf_counter()
        with helm_on_new_server() as (_, helm):
            assert not (helm("install", old) or helm("upgrade", new) or helm("rollback", "1"))
        return time.perf_counter() - started

    def check(*flags):
        arguments = ["check", f"helm:{old}", f"helm:{new}", f"--release={NAMESPACE}/{RELEASE}", *flags, "-o", "json"]
        run = timed_seatrial(*arguments, env={"PATH": path_with("helm")})
        assert json.loads(run.stdout)["releases"][0]["rollsBack"]
        return run.seconds

    bare, ours, *valued = medians(
        ROUNDS, plain, check, *(lambda file=file: check(f"--values={file}") for file in values)
    )
    targets.show(
        "at most 1.25 times plain Helm",
        f"{ours:.1f} s against {bare:.1f} s, {ours / bare:.2f} times",
        ours <= 1.25 * bare,
    )
    for seconds in valued:
        added = seconds - ours
        targets.show(
            "dead values add at most half of that", f"{added:.1f} s, {added / bare:.2f} times", added <= bare / 2
        )


def many(targets, folder):
    """A pull request bumps every release. The memory is that of Seatrial and of all that it has started."""
    repository = folder / "repository"
    source = {"kind": "GitRepository", "name": "flux-system", "namespace": "flux-system"}
    for number in (1, 2):
        for name in (f"operator{index}" for index in range(RELEASES)):
            write_chart(repository / "charts" / name, name, number, crds=5)
            spec = {"interval": "1h", "chart": {"spec": {"chart": f"./charts/{name}", "sourceRef": source}}}
            head = {"apiVersion": "helm.toolkit.fluxcd.io/v2", "kind": "HelmRelease"}
            write(
                repository / "apps" / f"{name}.yaml",
                head | {"metadata": {"name": name, "namespace": name}, "spec": spec},
            )
        if number == 1:
            commit = (
                "git init -q && git add -A && git -c user.name=bench -c user.email=bench@example.com commit -qm old"
            )
            timed(["sh", "-c", commit], cwd=repository)
    command, peak = [*SEATRIAL, "check", "--changed-since=HEAD", "-o", "json"], [0]
    with subprocess.Popen(
        command,
        cwd=repository,
        env=os.environ | {"PATH": path_with("helm", "kustomize", "flux")},
        stdout=subprocess.PIPE,
    ) as run:

        def watch():
            while run.poll() is None:
                peak.append(_resident_megabytes(run.pid))
                time.sleep(0.5)

        threading.Thread(target=watch, daemon=True).start()
        report = json.loads(run.communicate()[0])
    assert [one["upgrades"] for one in report["releases"]] == [True] * RELEASES
    targets.show(f"{RELEASES} releases in one run stay under 3 GB", f"{max(peak):.0f} MB", max(peak) < 3000)


def _resident_megabytes(pid):
    try:
        children = [
            int(one) for task in Path(f"/proc/{pid}/task").iterdir() for one in (task / "children").read_text().split()
        ]
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    except OSError:
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6 + sum(map(_resident_megabytes, children))


if __name__ == "__main__":
    parts, results = {"chart": chart, "many": many}, Targets()
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](results, Path(scratch))
    results.exit()
