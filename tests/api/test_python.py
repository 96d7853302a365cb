"""The Python API and the pytest fixture, by the examples in their guide."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from seatrial import api
from tests.support.chart_folders import config_map, write_chart
from tests.support.command import seatrial
from tests.support.schemas import validate_report
from tests.support.sources import NEW, OLD, write_files
from tests.support.tools import path_with

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "widgets"
GUIDE = (ROOT / "docs" / "python.md").read_text()
SCRIPT, TESTS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)


def test_the_guides_script_prints_what_the_guide_shows(monkeypatch, capsys):
    monkeypatch.chdir(EXAMPLE)
    names = {}
    exec(SCRIPT, names)
    assert f"```text\n{capsys.readouterr().out}```" in GUIDE
    validate_report(names["report"].to_json())


def test_the_guides_tests_pass_on_the_fixture_and_leave_nothing_behind(tmp_path):
    write_files({"test_upgrade.py": TESTS, "scratch/.keep": ""}, tmp_path)
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", tmp_path / "test_upgrade.py"]
    command += ["--rootdir", tmp_path, "-c", os.devnull]
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    result = subprocess.run(command, cwd=EXAMPLE, env=environment, capture_output=True, text=True, timeout=300)
    assert "1 passed" in result.stdout, result.stdout + result.stderr
    assert not list((tmp_path / "scratch").glob("seatrial-*"))


def test_diff_gives_what_the_command_prints(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exception = {"rule": "field-removed", "owner": "shop", "reason": "Unused.", "expires": "2999-01-01"}
    settings = {"apiVersion": "seatrial.dev/v1", "kind": "Settings", "exceptions": [exception]}
    write_files({"helm:old.yaml": OLD, "new.yaml": NEW, "seatrial.yaml": settings})
    assert api.diff(Path("helm:old.yaml"), "new.yaml").verdict == "breaking"
    report = api.diff("./helm:old.yaml", "new.yaml", settings="seatrial.yaml")
    assert report.to_json() == seatrial("diff", "./helm:old.yaml", "new.yaml", "-o", "json").json()
    assert str(report).startswith("./helm:old.yaml → new.yaml\nCOMPATIBLE")
    validate_report(report.to_json())


def test_what_cannot_run_raises_one_kind_of_error():
    with pytest.raises(api.SeatrialError, match="missing: no such file"):
        api.check(EXAMPLE / "old", "missing")
    with pytest.raises(api.SeatrialError, match="no such chart"):
        api.diff(EXAMPLE / "old", api.Chart("missing"))


def test_the_fixture_upgrades_and_rolls_back_with_the_real_helm(seatrial_sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_with("helm"))
    chart = write_chart(tmp_path / "chart", {"templates/a.yaml": config_map("settings", colour="{{ .Values.colour }}")})
    for colour in ("red", "blue"):
        seatrial_sandbox.helm_upgrade("shop/widgets", chart, set=[f"colour={colour}"])
        assert seatrial_sandbox.get("v1", "ConfigMap", "settings", "shop")["data"] == {"colour": colour}
    seatrial_sandbox.helm_rollback("shop/widgets")
    assert seatrial_sandbox.get("v1", "ConfigMap", "settings", "shop")["data"] == {"colour": "red"}
