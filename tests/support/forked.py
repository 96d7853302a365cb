"""Starts the command line as a process whose modules are loaded already, for tests that kill it many times."""

import multiprocessing
import os
import sys
import tempfile

from seatrial.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "seatrial.upgrade.fleet.report", "seatrial.upgrade.fleet.rollout"])


def _run(arguments, environment, output):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, sys.stdout.fileno())
    os.dup2(descriptor, sys.stderr.fileno())
    sys.argv = ["seatrial", *arguments]
    main()


class Forked:
    """It exists before it starts, so that a hook can be given its `kill` first."""

    def __init__(self, *arguments):
        self._arguments, self._process = list(map(str, arguments)), None

    def kill(self):
        self._process.kill()

    def run(self, timeout=240):
        """Returns the exit status, and all that it printed."""
        with tempfile.NamedTemporaryFile("r") as output:
            self._process = _CONTEXT.Process(target=_run, args=(self._arguments, dict(os.environ), output.name))
            self._process.start()
            self._process.join(timeout)
            if self._process.exitcode is None:
                self._process.kill()
                raise AssertionError(f"it did not end: {output.read()}")
            return self._process.exitcode, output.read()
