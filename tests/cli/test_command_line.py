import contextlib
import os
import pty
import subprocess
import sys

import pytest

from seatrial.model.rules import all_rules
from tests.support.command import SEATRIAL, seatrial
from tests.support.crds import STRING, obj, simple_crd, write


@pytest.fixture(autouse=True)
def releases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "old.yaml", simple_crd(obj(größe=STRING)))
    write(tmp_path / "new.yaml", simple_crd(obj()))
    write(tmp_path / "deprecated.yaml", simple_crd(obj(größe=STRING | {"description": "Deprecated."})))


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["old.yaml"], 0),
        (["new.yaml"], 1),
        (["new.yaml", "--fail-on=never"], 0),
        (["deprecated.yaml"], 0),
        (["deprecated.yaml", "--fail-on=info"], 1),
    ],
)
def test_the_exit_status_follows_the_findings_and_fail_on(arguments, status):
    result = seatrial("diff", "old.yaml", *arguments)
    assert (result.returncode, result.stderr) == (status, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["old.yaml", "gone\x1b[2J.yaml"], "seatrial: gone\\x1b[2J.yaml: no such file or folder"),
        (["old.yaml", "-", "--fail-on=never"], "no CRDs found in <stdin>"),
        (["-", "-"], "only one source can be -"),
        (["old.yaml", "new.yaml", "--set=a=b"], "would have no effect"),
        (["old.yaml", "new.yaml", "--settings=gone.yaml"], "gone.yaml: cannot be read"),
        (["old.yaml", "new.yaml", "--group=other.example.com"], "no CRDs of other.example.com found"),
        (["cluster:", "new.yaml"], "no cluster is selected"),
        (["old.yaml"], "Missing argument"),
    ],
)
def test_what_cannot_run_is_exit_2_with_nothing_on_stdout(arguments, message):
    result = seatrial("diff", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def python(script, *arguments, **keywords):
    return subprocess.run([sys.executable, "-c", script, *arguments], text=True, **keywords)


def test_a_crash_is_exit_2_and_shows_no_traceback():
    script = "from seatrial.check import diff\nfrom seatrial.cli.main import main\ndiff.diff = lambda *_: 1 / 0\nmain()"
    result = python(script, "diff", "old.yaml", "new.yaml", capture_output=True)
    assert result.returncode == 2
    assert result.stderr.startswith("seatrial: internal error, please report it: ZeroDivisionError")


def test_a_reader_that_hangs_up_is_exit_2_and_not_a_verdict():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*SEATRIAL, "diff", "old.yaml", "old.yaml"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (2, b"")


def test_a_terminal_that_lacks_a_character_still_gets_the_report():
    result = seatrial("diff", "old.yaml", "new.yaml", env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, 'spec["gr\\xf6\\xdfe"]' in result.stdout) == (1, True)


def test_a_diff_of_files_imports_nothing_heavy():
    script = (
        "import atexit, sys\nfrom seatrial.cli.main import main\natexit.register(lambda: print(*sys.modules))\nmain()"
    )
    loaded = set(python(script, "diff", "old.yaml", "new.yaml", capture_output=True).stdout.splitlines()[-1].split())
    assert "seatrial.check.diff" in loaded
    assert loaded.isdisjoint({"aiohttp", "asyncio", "kubernetes", "pydantic", "rattler", "rich", "ssl"})


def test_explain_lists_every_rule_and_says_what_to_do_about_one():
    assert [line.split()[0] for line in seatrial("explain").stdout.splitlines()] == list(all_rules())
    rule = all_rules()["object-stuck"]
    assert f"What to do: {rule.advice}" in " ".join(seatrial("explain", rule.name).stdout.split())
    assert all(one["meaning"] and one["fix"] for one in seatrial("explain", "-o", "json").json()["rules"])
    misspelt = seatrial("explain", "object-stuk")
    assert (misspelt.returncode, "did you mean object-stuck?" in misspelt.stderr) == (2, True)


DOWNLOAD = """
from seatrial.cli.progress import drawn_progress
with drawn_progress() as progress:
    progress.stage("Downloading [bold]etcd", 8_000_000, "bytes")
    progress.advance(2_000_000)
"""


def test_progress_is_a_bar_on_a_terminal_and_a_plain_line_in_a_log():
    logged = python(DOWNLOAD, capture_output=True)
    assert (logged.stdout, logged.stderr.splitlines()[0]) == ("", "Downloading [bold]etcd")
    screen, terminal = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "120", "PYTHONUTF8": "1"}
    with subprocess.Popen([sys.executable, "-c", DOWNLOAD], stderr=terminal, env=env):
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                drawn += chunk
    os.close(screen)
    assert all(part in drawn.decode() for part in ("Downloading [bold]etcd", "━", "2 of 8 MB"))
