import hashlib
import json
import re
import subprocess
from pathlib import Path

import pytest

from seatrial.model.crd import CrdDelivery
from seatrial.model.errors import SeatrialError
from seatrial.model.source import SourceOptions, parse_source, source_in_file
from seatrial.sources.release import release_from_files
from tests.support.command import seatrial
from tests.support.crds import STRING, manifest, obj, simple_crd
from tests.support.registry import running_registry
from tests.support.sources import NEW, OLD, objects_in, places, widget, write_files
from tests.support.tools import path_with, tool
from tests.support.web import Files, serving

GADGETS = simple_crd(obj(name=STRING), kind="Gadget")
KEPT = OLD | {"metadata": OLD["metadata"] | {"annotations": {"helm.sh/resource-policy": "keep"}}}


@pytest.fixture(autouse=True)
def helm_on_path(monkeypatch):
    monkeypatch.setenv("PATH", path_with("helm"))


def helm(*arguments):
    command = [tool("helm"), *map(str, arguments)]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


def chart(folder, files, version="1.0.0", name="widgets"):
    write_files({"Chart.yaml": f"apiVersion: v2\nname: {name}\nversion: {version}\n"} | files, folder)
    return f"helm:{folder}"


def release(source):
    return release_from_files(parse_source(source) if isinstance(source, str) else source, SourceOptions())


def if_set(value, crd):
    return f"{{{{- if {value} }}}}\n{json.dumps(crd, indent=1)}\n{{{{- end }}}}\n"


@pytest.mark.parametrize(
    ("old", "new", "rules"),
    [
        ({"templates/a.yaml": OLD}, {"templates/a.yaml": NEW}, {"field-removed"}),
        ({"templates/a.yaml": OLD}, {"templates/crds/a.yaml": OLD}, set()),
        ({"crds/a.yaml": OLD}, {"crds/b.json": OLD}, set()),
        ({"crds/a.yaml": OLD}, {"crds/a.yaml": NEW}, {"field-removed", "helm-skips-crd"}),
        ({"templates/a.yaml": OLD}, {"crds/a.yaml": OLD}, {"helm-deletes-crd"}),
        ({"templates/a.yaml": KEPT}, {"crds/a.yaml": OLD}, set()),
        ({"templates/a.yaml": OLD}, {}, {"helm-deletes-crd", "crd-removed"}),
        ({"crds/a.yaml": OLD}, {"templates/a.yaml": OLD}, {"helm-cannot-adopt-crd"}),
    ],
)
def test_diff_knows_what_helm_upgrade_does_to_a_crd(old, new, rules):
    both = {"templates/gadgets.yaml": GADGETS}
    report = seatrial("diff", chart("old", old | both), chart("new", new | both), "-o", "json").json()
    assert {finding["rule"] for finding in report["findings"]} == rules


def test_crds_are_found_in_subcharts_and_however_their_files_are_saved():
    rendered_before = f"\ufeff---\n# Source: other/templates/a.yaml\n{json.dumps(OLD, indent=1)}\n".replace(
        "\n", "\r\n"
    )
    chart("top/charts/sub", {"crds/gadgets.yaml": GADGETS}, name="sub")
    crds = release(chart("top", {"crds/widgets.yaml": rendered_before})).crds
    assert {name: (crd.origin.start.file, crd.delivery) for name, crd in crds.items()} == {
        "widgets.example.com": ("top/crds/widgets.yaml", CrdDelivery.CRDS_FOLDER),
        "gadgets.example.com": ("top/charts/sub/crds/gadgets.yaml", CrdDelivery.CRDS_FOLDER),
    }


@pytest.mark.parametrize(
    ("flags", "removed"),
    [
        (["--values=on.yaml"], False),
        (["--set=crds=true"], False),
        (["--old-values=on.yaml"], True),
        (["--old-set=crds=true"], True),
        (["--values=off.yaml", "--old-values=on.yaml"], True),
    ],
)
def test_values_reach_both_charts_unless_old_has_its_own(flags, removed):
    write_files({"on.yaml": "crds: true\n", "off.yaml": "crds: false\n"})
    source = chart("one", {"templates/a.yaml": if_set(".Values.crds", OLD), "templates/b.yaml": GADGETS})
    report = seatrial("diff", source, source, *flags, "-o", "json").json()
    assert report["coverage"]["judged"] == {"crds": 2}
    assert any(finding["rule"] == "crd-removed" for finding in report["findings"]) is removed


def test_an_object_of_a_chart_points_at_its_template_once():
    template = "{{- /* note */ -}}\n" + widget("{{ randAlpha 9 | lower }}")
    found, _ = objects_in(chart("app", {"templates/widget.yaml": template, "crds/a.yaml": OLD}))
    assert [place for _, place in places(found)] == ["app/templates/widget.yaml:8"]


def test_a_file_can_name_a_chart_as_a_mapping_with_paths_that_start_at_the_file():
    chart("plans/chart", {"templates/a.yaml": if_set("and .Values.a .Values.b", OLD)})
    write_files({"plans/prod.yaml": "a: true\n"})
    written = {"helm": "chart", "version": "1.0.0", "values": ["prod.yaml"], "set": ["b=true"]}
    assert list(release(source_in_file(written, Path("plans"))).crds) == ["widgets.example.com"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("helm:off", "no CRDs found in helm:off. Many charts need a value for them"),
        ("helm:off@2.0.0", "the chart is version 1.0.0"),
        ("helm:broken", "could not render helm:broken: helm said: .*needs a licence"),
        ("helm:./gone", "no such chart on disk"),
        ("helm:unknown/widgets", "repo unknown not found"),
    ],
)
def test_a_chart_that_gives_no_crds_is_an_error(source, message):
    chart("off", {"templates/a.yaml": if_set(".Values.crds", OLD)})
    chart("broken", {"templates/a.yaml": '{{ fail "needs a licence" }}'})
    with pytest.raises(SeatrialError, match=message):
        release(source)


@pytest.fixture
def archives():
    for version, crd in (("1.0.0", OLD), ("2.0.0", NEW)):
        chart(version, {"crds/a.yaml": crd}, version)
        helm("package", version, "--destination=site")
    return sorted(Path("site").resolve().iterdir())


def content(source):
    return release(source).crds["widgets.example.com"].data


def test_a_chart_comes_from_a_repository_by_name_version_or_digest(archives, monkeypatch, tmp_path):
    monkeypatch.setenv("HELM_CONFIG_HOME", str(tmp_path / "helm"))
    digest = f"sha256:{hashlib.sha256(archives[0].read_bytes()).hexdigest()}"
    helm("repo", "index", "site")
    with serving(Files, folder=archives[0].parent) as site:
        helm("repo", "add", "shop", site.url)
        for name in (f"helm:{site.url}/widgets", "helm:shop/widgets"):
            assert [content(name + version) for version in ("", "@1.0.0", f"@{digest}")] == [NEW, OLD, OLD]
        assert content(f"helm:{site.url}/{archives[0].name}") == content(f"helm:{archives[0]}@{digest}") == OLD
        with pytest.raises(SeatrialError, match=r"3\.0\.0") as refusal:
            content(f"helm:{site.url.replace('//', '//me:secret@')}/widgets@3.0.0")
        assert "secret" not in str(refusal.value)
        with pytest.raises(SeatrialError, match=r"is version 1\.0\.0"):
            content(f"helm:{site.url}/{archives[0].name}@2.0.0")
        archives[0].write_bytes(archives[1].read_bytes())
        # The cache would still have the archive with that digest.
        monkeypatch.setattr("seatrial.sources.chart_cache.read", lambda address, digest: None)
        with pytest.raises(SeatrialError, match="does not have this digest"):
            content(f"helm:shop/widgets@{digest}")


def test_a_chart_comes_from_a_registry_by_version_or_digest(archives, tmp_path):
    with running_registry(tmp_path / "registry") as host:
        address = f"oci://{host}/charts"
        said = [helm("push", "--plain-http", archive, address) for archive in archives]
        digest = re.search("sha256:[0-9a-f]+", said[0])[0]
        assert [content(f"helm:{address}/widgets@{version}") for version in ("2.0.0", digest)] == [NEW, OLD]
        with pytest.raises(SeatrialError, match="not found"):
            content(f"helm:{address}/widgets@3.0.0")


def test_conversion_rules_do_not_hide_that_helm_deletes_an_objects_crd():
    both = {"templates/gadgets.yaml": GADGETS}
    old, new = chart("old", {"templates/a.yaml": OLD} | both), chart("new", {"crds/a.yaml": OLD} | both)
    steps = [{"set": {"path": 'metadata.labels["seen"]', "value": "'yes'"}}]
    rule = {"kind": "Widget", "from": "example.com/v1", "to": "example.com/v1", "steps": steps}
    rules = {"apiVersion": "seatrial.dev/v1", "kind": "Conversion", "rules": [rule]}
    write_files({"rules.yaml": rules, "one.yaml": manifest({})})
    report = seatrial("check", old, new, "--resources=one.yaml", "--conversion=rules.yaml", "-o", "json").json()
    assert [one["rule"] for one in report["findings"] if "object" in one] == ["object-unserved"]
