"""Times whole commands, and prints each target as a ratio from one run."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

# Runs the command line and records the peak memory of that process alone; getrusage would add its children.
_WITH_PEAK = """
import atexit, pathlib, sys
peak = pathlib.Path(sys.argv.pop(1))
atexit.register(lambda: peak.write_text(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
from seatrial.cli.main import main
main()
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    stdout: bytes
    megabytes: float = 0


def timed(command, *, cwd=None, env=None, statuses=(0,)):
    started = time.perf_counter()
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=os.environ | (env or {}), capture_output=True)
    seconds = time.perf_counter() - started
    if result.returncode not in statuses:
        raise SystemExit(f"{command} exited {result.returncode}:\n{result.stderr.decode()}")
    return Run(seconds, result.stdout)


def timed_seatrial(*arguments, cwd=None, env=None, statuses=(0, 1)):
    with tempfile.TemporaryDirectory() as folder:
        peak = Path(folder, "peak")
        run = timed([sys.executable, "-c", _WITH_PEAK, peak, *arguments], cwd=cwd, env=env, statuses=statuses)
        return Run(run.seconds, run.stdout, int(peak.read_text()) * 1024 / 1e6)


def medians(rounds, *measurements):
    """The median seconds of each measurement. They take turns, so that a noisy minute hits all alike."""
    table = [[measure() for measure in measurements] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*table, strict=True)]


class Targets:
    def __init__(self):
        self.missed = 0

    def show(self, what, figures, met):
        self.missed += not met
        print(f"{'met   ' if met else 'MISSED'}  {what}: {figures}", flush=True)

    def exit(self):
        sys.exit(int(self.missed > 0))
