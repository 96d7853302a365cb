"""Runs `authz compare` on the examples."""

import json
from pathlib import Path

from tests.support.command import seatrial

EXAMPLES = Path(__file__).parents[2] / "examples" / "authz"


def example(folder):
    return {file.name: file.read_text() for file in (EXAMPLES / folder).iterdir()}


def lines(*requests):
    return "".join(f"{json.dumps(request)}\n" for request in requests)


def compare(engine, baseline, candidate, requests, *flags, output="json", **options):
    """`requests` is a path, or what to send to stdin."""
    path, stdin = (requests, None) if isinstance(requests, Path) else ("-", requests)
    sides = [f"--engine={engine}", f"--baseline={baseline}", f"--candidate={candidate}"]
    return seatrial("authz", "compare", *sides, "--requests", path, "-o", output, *flags, stdin=stdin, **options)


def tokens(token):
    """The variables that give one token to both sides."""
    return {"SEATRIAL_AUTHZ_TOKEN": token, "SEATRIAL_AUTHZ_CANDIDATE_TOKEN": token}


def found(result):
    """Each finding's rule and line."""
    return [(finding["rule"], finding.get("location", {}).get("line")) for finding in result.json()["findings"]]
