"""`--render` runs the pull request's own code in both trees."""

import os
import socket
import sys

import pytest

from seatrial.model import limits
from seatrial.programs import untrusted
from tests.support.command import seatrial
from tests.support.gitops import change_since, warnings_of
from tests.support.sources import NEW, OLD, widget, write_files

REACH = """import os, socket, sys
def reaches(attempt):
    try:
        return bool(attempt() or True)
    except (OSError, KeyError):
        return False
attempts = {
    "variable": lambda: os.environ["GITHUB_TOKEN"],
    "parent": lambda: open(f"/proc/{sys.argv[1]}/environ").read(),
    "checkout": lambda: open(f"{sys.argv[2]}/.git/config").read(),
    "outputs": lambda: open(f"{sys.argv[2]}/../outputs", "w"),
    "agent": lambda: socket.socket(socket.AF_UNIX).connect(f"{sys.argv[2]}/../agent"),
    "settings": lambda: os.environ["STAGE"],
    "copy": lambda: open("written", "w"),
    "network": lambda: socket.create_connection(("127.0.0.1", sys.argv[3])),
}
sys.exit(" ".join(name for name, attempt in attempts.items() if reaches(attempt)))
"""


def test_what_the_command_prints_is_all_that_is_deployed(repository):
    script = "#!/bin/sh\nfor file in crd.txt widget.txt; do echo ---; cat $file; done > /dev/stdout\n"
    repository.commit({"render.sh": script, "crd.txt": OLD, "widget.txt": widget("printed"), "a.yaml": widget("loose")})
    write_files({"crd.txt": NEW})
    result = seatrial("check", "--changed-since=HEAD", "--render=./render.sh", "-o", "json")
    errors = [one for one in result.json()["findings"] if one["rule"] == "object-loses-field"]
    assert [(one["rule"], one["object"]["name"], one["location"]["file"]) for one in errors] == [
        ("object-loses-field", "printed", "render.sh")
    ]
    assert "--render needs --changed-since" in seatrial("check", "a", "b", "--render=true").stderr


def test_the_command_reaches_no_token(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "x")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.defpath}")  # noqa: PTH120
    repository.commit({})
    write_files({"reach.py": REACH})
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as agent:
        agent.bind("../agent")
        agent.listen()
        command = f"python3 reach.py {os.getpid()} {repository.root} {server.getsockname()[1]}"
        (warning,) = warnings_of(change_since(render_command=command, variables={"STAGE": "prod"}))
    assert warning.endswith("status 1: settings copy network.")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("sleep 600", "stopped at the limit of 1 s"),
        ("head -c 3000000 /dev/zero", "more than the limit of 1 MiB"),
        ("echo Done", "it printed no manifest"),
        ("echo 'a: ['", "its output:"),
    ],
)
def test_a_command_that_gives_no_manifests_is_unverified(command, expected, repository, monkeypatch):
    monkeypatch.setattr(untrusted, "SECONDS", 1 if "sleep" in command else 600)
    monkeypatch.setattr(limits, "FILE_BYTES", limits.MIB)
    repository.commit({})
    write_files({"a.txt": ""})
    (warning,) = warnings_of(change_since(render_command=command))
    assert expected in warning
