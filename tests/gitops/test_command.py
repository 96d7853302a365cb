"""`check --changed-since` as a person and the hook run it."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from tests.support.command import seatrial
from tests.support.gitops import helm_release, source
from tests.support.sources import write_files

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "pull-requests.md").read_text()
NO_SANDBOX = {"SEATRIAL_BIN_DIR": "/nonexistent"}
HOSTILE = "-<img src=x> \x1b[2J\n::error::forged ##[error]"


def shell(script, cwd=None, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | {name: str(value) for name, value in variables.items()}
    command = ["bash", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)


@pytest.fixture
def fleet(site, repository):
    repository.commit({"charts.yaml": source("HelmRepository", url=site.url), "release.yaml": helm_release()})
    return repository


def test_the_guides_example_prints_what_the_guide_shows(tmp_path):
    script, shown = re.search(r"```sh\n(.*?)```\n\n```text\n(.*?)```", GUIDE, re.DOTALL).groups()
    result = shell(script, ROOT / "examples" / "gitops", TMPDIR=tmp_path)
    assert (result.returncode, shown in result.stdout) == (0, True), result.stdout + result.stderr


def test_a_bump_that_changes_no_crd_passes_with_a_comment_of_one_line(fleet, tmp_path):
    fleet.edit("release.yaml", "1.0.0", "1.1.0")
    result = seatrial("check", "--changed-since=HEAD", "--fail-on=info", f"--write=markdown={tmp_path / 'comment'}")
    assert result.returncode == 0
    [line] = (tmp_path / "comment").read_text().splitlines()
    assert line.startswith("**No harm found: widgets 1.0.0 → 1.1.0**. Not checked: ")
    assert "HelmRelease system/widgets from 1.0.0 to 1.1.0 changes no CRD." in result.stdout


def test_the_hook_reports_a_bump_that_does_not_render(fleet):
    fleet.edit("release.yaml", "1.0.0", "9.0.0")
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    printed = shell(f"{hook['entry']} {shlex.join(hook['args'])}", **NO_SANDBOX).stdout
    assert printed.startswith("widgets 1.0.0 → 9.0.0\nREVIEW: 1 warning")


def test_hostile_names_stay_text_in_every_format_and_paths_start_at_the_current_folder(fleet, tmp_path):
    release = helm_release(HOSTILE)
    release["metadata"]["name"] = HOSTILE
    write_files({f"{HOSTILE}.yaml": release, "below/.keep": ""})
    formats = ["text", "json", "markdown", "sarif", "junit", "github", "gitlab"]
    copies = [f"--write={name}={tmp_path / name}" for name in formats]
    assert seatrial("check", "--changed-since=HEAD", *copies, cwd="below", env=NO_SANDBOX).returncode == 0
    written = {name: (tmp_path / name).read_text() for name in formats}
    for name, output in written.items():
        assert "forged" in output
        assert output.replace("\n", "").isprintable()
        assert not re.search(r"^\s*::error", output, re.MULTILINE)
        assert name == "github" or "##[" not in output
    assert not re.search(r"(?<!\\)<img", re.sub("`.*`", "", written["markdown"]))
    assert ElementTree.fromstring(written["junit"]).find(".//img") is None
    assert json.loads(written["json"])["findings"][0]["location"]["file"] == f"../{HOSTILE}.yaml"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give OLD and NEW, or --changed-since"),
        (["--changed-since=HEAD", "old"], "give no OLD"),
        (["--changed-since=--output=x"], "could not compare with --output=x"),
        (["--changed-since=HEAD", "--write=pdf=x"], "write FORMAT=FILE"),
    ],
)
def test_a_mistake_in_the_command_is_exit_2(fleet, arguments, message):
    result = seatrial("check", *arguments)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_settings_are_not_read_through_a_link_out_of_the_folder(fleet, tmp_path):
    (tmp_path / "private").write_text("hunter2: x\n")
    Path("seatrial.yaml").symlink_to(tmp_path / "private")
    result = seatrial("check", "--changed-since=HEAD")
    assert (result.returncode, "hunter2" in result.stderr) == (2, False)
