"""Objects inside values, references and patches, forward and back."""

import subprocess
import textwrap
from pathlib import Path

import pytest

from seatrial.manifest_edit.convertible import convertible
from seatrial.model.change_summary import ChangeSummary
from seatrial.model.crd import Crd
from seatrial.model.document import Document, Location, ObjectRef, Origin
from seatrial.model.findings import Report
from seatrial.model.release import Release
from seatrial.model.rules import rule_named
from tests.manifest_edit.test_command import NEW, OLD, RULES
from tests.support.command import in_process
from tests.support.crds import INTEGER, obj, simple_crd
from tests.support.gitops import Repository
from tests.support.sources import write_files

RELEASE = "apiVersion: helm.toolkit.fluxcd.io/v2\nkind: HelmRelease\nmetadata: {name: shop}\nspec:\n"
APPLICATION = "apiVersion: argoproj.io/v1alpha1\nkind: Application\nmetadata: {name: shop}\nspec:\n"
SYNC = "apiVersion: kustomize.toolkit.fluxcd.io/v1\nkind: Kustomization\nmetadata: {name: shop}\nspec:\n"


def indented(text, columns):
    return textwrap.indent(text, " " * columns)


def item(text, columns):
    return " " * columns + "- " + indented(text, columns + 2).lstrip()


def repository(widget, version):
    """Every place in which `convert` can edit a widget, or a reference to one."""
    reference = f"{{apiVersion: example.com/{version}, kind: Widget, name: big}}"
    patch = f"apiVersion: example.com/{version}\nkind: Widget\nmetadata: {{name: big}}\nspec: {{tier: gold}}\n"
    target = f"target: {{group: example.com, version: {version}, kind: Widget}}"
    values = f"password: hunter2\nextraObjects: # ours\n{item(widget, 0)}- |\n{indented(widget, 2)}token: hunter2\n"
    return {
        "chart/values.yaml": values,
        "release.yaml": f"{RELEASE}  values:\n{indented(values, 4)}",
        "application.yaml": f"{APPLICATION}  source:\n    helm:\n      values: |\n{indented(values, 8)}",
        "sync.yaml": f"{SYNC}  healthChecks:\n  - {reference}\n  patches:\n  - {target}\n    patch: |\n"
        + indented(patch, 6),
        "scaler.yaml": f"apiVersion: autoscaling/v2\nkind: HorizontalPodAutoscaler\n"
        f"spec: {{scaleTargetRef: {reference}}}\n",
        "overlay/kustomization.yaml": f"patches:\n- path: merge.yaml\n- path: json.yaml\n  {target}\n",
        "overlay/merge.yaml": patch,
        "overlay/json.yaml": "- {op: add, path: /spec/tier, value: gold}\n",
    }


@pytest.fixture(autouse=True)
def in_repository(tmp_path, monkeypatch):
    made = Repository(tmp_path / "fleet")
    monkeypatch.chdir(made.root)
    (tmp_path / "rules.yaml").write_text(RULES)
    return made


def convert(*flags):
    return in_process("convert", "../rules.yaml", ".", *flags)


def on_disk(files):
    return {name: Path(name).read_text() for name in files}


def test_values_references_and_patches_are_converted_and_taken_back():
    before, after = repository(OLD, "v1alpha1"), repository(NEW, "v1")
    write_files(before)
    shown = convert()
    assert (shown.returncode, "hunter2" in shown.stdout) == (0, False)
    assert shown.stdout.endswith("--write would convert 6 objects and 6 references in 7 files.\n")
    subprocess.run(["git", "apply", "--unidiff-zero"], input=shown.stdout, text=True, check=True)
    assert on_disk(before) == after
    assert convert("--write").stdout.startswith("Nothing to convert")
    for _ in range(2):
        assert (convert("--reverse", "--write").returncode, on_disk(before)) == (0, before)


def test_what_cannot_be_edited_for_certain_is_named_with_its_line():
    templated = OLD.replace("big", "{{ .Release.Name }}")
    files = {
        "templated.yaml": f"{RELEASE}  values:\n    extra: |\n{indented(templated, 6)}",
        "merge.yaml": f"{SYNC}  patches:\n  - patch: |\n{indented(OLD, 6)}",
        "json.yaml": f"{SYNC}  patches:\n  - target: {{kind: Widget}}\n"
        "    patch: '[{op: remove, path: /spec/size}]'\n",
        "group.yaml": f"{SYNC}  patches:\n  - target: {{group: example.com, version: v1alpha1}}\n    patch: '[]'\n",
        "composition.yaml": f"apiVersion: example.org/v1\nkind: Composition\nbase:\n{indented(OLD, 2)}",
        "values.yaml": "widget:\n  apiVersion: example.com/v1alpha1\n  size: 3\n",
        "encrypted.yaml": f"extra:\n{indented(OLD, 2)}sops: {{mac: x}}\n",
        "clash.yaml": f"extra:\n{indented(OLD, 2)}    replicas: 4\n",
    }
    write_files(files)
    result = convert("--write", "--output=json")
    assert (result.returncode, on_disk(files)) == (1, files)
    found = {(*one["location"].values(), one["severity"]) for one in result.json()["findings"]}
    assert found == {
        ("templated.yaml", 6, "error"),
        ("merge.yaml", 6, "error"),
        ("json.yaml", 7, "warning"),
        ("group.yaml", 6, "warning"),
        ("composition.yaml", 3, "warning"),
        ("values.yaml", 1, "warning"),
        ("encrypted.yaml", 1, "warning"),
        ("clash.yaml", 7, "error"),
    }


def test_the_way_back_takes_from_git_what_the_rules_forget(in_repository):
    Path("../rules.yaml").write_text(
        f"{RULES}      - map: {{path: spec.tier, values: {{bronze: silver}}}}\n      - drop: spec.legacy\n"
    )
    files = {f"{tier}.yaml": f"{OLD}  tier: {tier}\n  legacy: 1\n" for tier in ("bronze", "silver")}
    in_repository.commit(files)
    convert("--write")
    in_repository.commit({})
    assert convert("--reverse", "--write").stdout.endswith("Converted 2 objects in 2 files.\n")
    assert on_disk(files) == files
    write_files({"new.yaml": f"{NEW}  tier: silver\n"})
    assert "the rules cannot tell what spec.tier, spec.legacy held" in convert("--reverse").stdout


def test_the_way_back_loses_no_value_and_asks_which_old_version():
    wrap = "  - {kind: Widget, from: example.com/v1beta1, to: example.com/v1, steps: [wrap: {path: spec.host}]}\n"
    Path("../rules.yaml").write_text(RULES + wrap)
    files = {"one.yaml": f"{NEW}  host: [a]\n", "two.yaml": f"{NEW}  host: [a, b]\n"}
    write_files(files)
    assert "choose the way back with --to" in convert("--reverse", "--write").stderr
    assert "no rule starts at example.com/v2" in convert("--reverse", "--to=example.com/v2").stderr
    result = convert("--reverse", "--to=example.com/v1beta1", "--write")
    assert (result.returncode, "two.yaml:6  Widget shop/big cannot be converted at spec.host[1]" in result.stdout) == (
        1,
        True,
    )
    assert on_disk(files) == files | {"one.yaml": NEW.replace("/v1", "/v1beta1") + "  host: a\n"}


@pytest.mark.parametrize(("clusters", "paths"), [((), "apps sync"), (("staging",), "apps/big.yaml sync/apps.yaml")])
def test_only_what_drafted_rules_cure_is_said_to_convert_and_another_clusters_files_stay(clusters, paths):
    def release(version):
        crd = simple_crd(obj(size=INTEGER))
        crd["spec"]["versions"][0]["name"] = version
        return Release(version, {"widgets.example.com": Crd.read(Document(crd, Origin(Location("crd.yaml", 1))))})

    def unserved(file):
        subject = ObjectRef("example.com/v1alpha1", "Widget", "shop", "big")
        return rule_named("object-unserved").finding("", object=subject, path=("apiVersion",), location=Location(file))

    health = f"{SYNC}  healthChecks: [{{apiVersion: example.com/v1alpha1, kind: Widget, name: big}}]\n"
    write_files({"apps/big.yaml": OLD, "apps/prod.yaml": OLD, "odd.yaml": f"{OLD}  odd: 1\n", "sync/apps.yaml": health})
    reference = rule_named("reference-unserved").finding("", location=Location("sync/apps.yaml"))
    findings = [unserved("apps/big.yaml"), reference, unserved("odd.yaml"), unserved("a rendered chart")]
    report = Report(findings, change=ChangeSummary("abc", clusters=clusters))
    found = convertible(report, release("v1alpha1"), release("v1"))["convert"]
    assert found["findings"] == [one.id for one in findings[:2]]
    assert found["commands"][1] == f"seatrial convert seatrial-rules.yaml {paths} --write"
