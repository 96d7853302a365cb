"""Seeded faults between Seatrial and a real API server, kills of Seatrial itself, and another client that writes."""

import asyncio
import contextlib
import random
import subprocess
import threading
from collections import Counter

from seatrial.kube.client import MERGE_PATCH, NO_RETRIES
from tests.support.cluster import path_of
from tests.support.command import SEATRIAL
from tests.support.faults import CUT_SHORT, DROP, LOSE_ANSWER, status

_MOST_RUNS, _MOST_WRITES = 40, 5000
_BROKEN = {"dropped": DROP, "answer lost": LOSE_ANSWER, "cut short": CUT_SHORT}


class Chaos:
    """The seed fixes the series of faults. Which request meets which also depends on timing."""

    def __init__(self, seed, rate=0.1):
        self._chance, self._rate = random.Random(seed), rate
        self.injected = Counter()
        # How many kills are left, the chance of one at each write, and what carries it out.
        self.kills, self.kill_rate, self.kill = 0, 0.08, None

    async def interfere(self, call):
        chance = self._chance
        if call.is_write and self.kills and chance.random() < self.kill_rate:
            self.kills -= 1
            self.injected["kill"] += 1
            self.kill()
            return chance.choice([None, DROP])
        if chance.random() >= self._rate:
            return None
        is_list = bool({"limit", "watch"} & call.query.keys())
        fault = chance.choice(
            [*_BROKEN, "delayed", 429, 500, 502, 503, 504, *[409] * 2 * call.is_write, *[410] * 2 * is_list]
        )
        self.injected[str(fault)] += 1
        if fault == "delayed":
            return await asyncio.sleep(chance.uniform(0.1, 1))
        return _BROKEN.get(fault) or status(fault)

    def run_until(self, is_over, arguments, kills=2):
        """Runs the command again and again, as its user would. `arguments()` gives each run's."""
        self.kills, outputs = kills, []
        for _ in range(_MOST_RUNS):
            with subprocess.Popen(
                [*SEATRIAL, *map(str, arguments())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            ) as process:
                self.kill = process.kill
                outputs.append(process.communicate(timeout=600)[0])
            assert "internal error" not in outputs[-1] and "Traceback" not in outputs[-1], outputs[-1]
            if is_over(process.returncode):
                return
        raise AssertionError("\n".join(outputs[-3:]))


class Writer:
    """Gives each write a label of its own, so that every acknowledged one can be looked for at the end."""

    def __init__(self, world, names, versions, seed):
        self._world, self._names, self._versions, self._chance = world, names, versions, random.Random(seed)
        self._acknowledged, self._ending = [], threading.Event()

    @contextlib.contextmanager
    def writing(self, is_due=lambda: True):
        thread = threading.Thread(target=self._write, args=[is_due])
        self._ending.clear()
        thread.start()
        try:
            yield
        finally:
            self._ending.set()
            thread.join()

    def check_history(self):
        stored = self._world.etcd()
        assert self._acknowledged
        assert [pair for pair in self._acknowledged if pair[1] not in stored[pair[0]]["metadata"]["labels"]] == []
        latest = dict(self._acknowledged)
        assert {name: stored[name]["spec"]["note"] for name in latest} == latest

    def _write(self, is_due):
        for _ in range(_MOST_WRITES):
            if self._ending.wait(0.25):
                return
            name, label = self._chance.choice(self._names), f"write-{len(self._acknowledged)}"
            path = path_of(self._world.manifest(name, {}, self._chance.choice(self._versions)))
            patch = {"metadata": {"labels": {label: "x"}}, "spec": {"note": label}}
            options = {"params": {"fieldManager": "writer"}, "content_type": MERGE_PATCH, "retries": NO_RETRIES}
            if is_due() and self._world.server.request("PATCH", path, patch, **options).ok:
                self._acknowledged.append((name, label))
