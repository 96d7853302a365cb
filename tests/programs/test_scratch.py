import os
import signal
import subprocess
import sys
import tempfile

from seatrial.programs.scratch import remove_abandoned_folders
from tests.support.waiting import eventually

KILLED = """
import os, signal
from seatrial.programs.scratch import folder_for_secrets, private_folder
with private_folder() as plain, folder_for_secrets() as secret:
    (secret / "token").touch()
    print(plain.name, flush=True)
    os.killpg(0, signal.SIGKILL)
"""


def test_after_sigkill_secrets_go_at_once_and_the_next_run_removes_the_rest(tmp_path, monkeypatch):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", KILLED], env=env, capture_output=True, text=True, process_group=0)
    assert run.returncode == -signal.SIGKILL
    eventually(lambda: list(tmp_path.iterdir()) == [tmp_path / run.stdout.strip()])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    remove_abandoned_folders()
    assert list(tmp_path.iterdir()) == []


def test_a_command_starts_where_no_folder_can_be_written(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["/proc/none"])
    remove_abandoned_folders()
    assert tempfile.tempdir is None
