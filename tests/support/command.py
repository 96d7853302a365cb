"""Runs the command line as a user would."""

import json
import os
import subprocess
import sys

SEATRIAL = [sys.executable, "-m", "seatrial"]


def seatrial(*arguments, cwd=None, env=None, stdin=None, timeout=300):
    """Text in and out. `env` adds to the environment; `.json()` parses stdout."""
    result = subprocess.run(
        [*SEATRIAL, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {key: str(value) for key, value in (env or {}).items()},
        input=stdin or "",
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert "internal error" not in result.stderr, result.stderr
    result.json = lambda: json.loads(result.stdout or f"no output, but: {result.stderr}")
    return result
