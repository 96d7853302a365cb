"""Runs `authz compare` and `authz check`."""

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


def check(engine, *flags, **options):
    return seatrial("authz", "check", f"--engine={engine}", "-o", "json", *flags, **options)


def places(result):
    """Each finding's rule, file and line."""
    assert result.stdout, result.stderr
    located = ((finding["rule"], finding.get("location")) for finding in result.json()["findings"])
    return [(rule, place and f"{place['file']}:{place['line']}") for rule, place in located]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
