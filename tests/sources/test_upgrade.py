"""Which releases of a check get an installer. No server is needed to tell."""

import asyncio
import subprocess

import pytest

from seatrial.model.release import ChartInstall, ManifestInstall
from seatrial.model.source import ChartValues, SourceOptions, parse_source
from seatrial.sources.upgrade import is_chart_path, read_upgrade
from tests.support.chart_folders import write_chart
from tests.support.crds import STRING, manifest, obj, simple_crd, write
from tests.support.deployments import deployment
from tests.support.tools import path_with

CRD = simple_crd(obj(a=STRING))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_with("helm"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scratch").mkdir()

    def read(old, new):
        sources = (parse_source(text, ChartValues(assignments=("a=b",))) for text in (old, new))
        return asyncio.run(read_upgrade(*sources, SourceOptions(), tmp_path / "scratch"))

    return read


def test_crds_with_their_samples_get_no_installer_and_a_workload_does(read, tmp_path):
    kustomization = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization"}
    write(tmp_path / "crds.yaml", CRD, manifest({"a": "b"}), kustomization)
    write(tmp_path / "all.yaml", CRD, deployment("operator", "1"))
    for old in ("crds.yaml", "all.yaml"):
        upgrade = read(old, "crds.yaml")
        assert (upgrade.old.install, upgrade.new.install) == (None, None)
    assert isinstance(read("crds.yaml", "all.yaml").new.install, ManifestInstall)


def test_a_charts_folder_at_a_revision_is_that_chart_with_the_values(read, tmp_path, monkeypatch):
    write_chart(tmp_path / "charts" / "widgets", {"templates/crd.yaml": CRD})
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm Before"):
        subprocess.run(["git", *command.split()], check=True)
    write_chart(tmp_path / "charts" / "widgets", version="2.0.0")
    monkeypatch.chdir("charts")
    assert is_chart_path("widgets") and not is_chart_path("widgets/templates")

    upgrade = read("git:HEAD:./widgets", "helm:./widgets")

    assert (upgrade.old.chart_version, upgrade.new.chart_version) == ("1.0.0", "2.0.0")
    assert isinstance(upgrade.old.install, ChartInstall)
    assert (upgrade.old.install.name, upgrade.old.install.chart.values.assignments) == ("widgets", ("a=b",))
