"""The search for values that lose their effect, with the real Helm."""

import asyncio
import os
from dataclasses import replace

import orjson
import pytest

from seatrial.model.paths import format_path
from seatrial.model.reading import parse
from seatrial.model.release import ChartInstall
from seatrial.model.source import ChartValues, parse_source
from seatrial.rehearsal.reviews.value_keys import ChartKeys, successors
from seatrial.rehearsal.reviews.value_search import MOST_RENDERS, Budget, ChartSide, find_ignored_values
from seatrial.rehearsal.reviews.values import ignored_findings
from seatrial.sources.chart_files import chart_files
from seatrial.sources.helm_cli import HelmCommand
from tests.support.chart_folders import config_map, packed_chart, write_chart
from tests.support.tools import tool


@pytest.fixture(autouse=True)
def helm(request, monkeypatch):
    major = getattr(request, "param", 4)
    monkeypatch.setenv("PATH", f"{tool('helm', major).parent}{os.pathsep}{os.environ['PATH']}")


def side(folder, values, defaults, files=None, **data):
    chart = write_chart(folder, {"values.yaml": defaults, "templates/a.yaml": config_map("a", **data)} | (files or {}))
    output = HelmCommand("template", chart=chart, values=ChartValues(installed=orjson.dumps(values))).run()
    manifests = [document.data for document in parse(output.decode(), "output")]
    return ChartSide(ChartKeys(chart_files(chart)), values, manifests, HelmCommand("template", chart=chart))


def search(old, new, renders=MOST_RENDERS):
    """Returns the fix for each ignored value, the undecided values, and the number of renders."""
    budget = Budget(renders)
    result = asyncio.run(find_ignored_values(old, new, budget))
    install = ChartInstall(parse_source("helm:./new"), "shop", "widgets")
    findings = list(ignored_findings("shop/widgets", install, old, new, result.ignored))
    assert "zebra" not in str([finding.to_json() for finding in findings])
    fixes = {format_path(finding.path): finding.fix for finding in findings}
    return fixes, set(map(format_path, result.undecided)), renders - budget.left


@pytest.mark.parametrize("helm", [3, 4], indirect=True)
def test_only_values_that_lose_their_effect_are_reported(tmp_path, helm):
    values = {
        "password": "zebra",
        "resources": {"limits": {"cpu": "250m", "memory": "3Gi"}},
        "debug": True,
        "replicas": 2,
        "typo": "never-read",
        "atDefault": "same",
        "level": "info",
        "alias": "either",
        "watch": "shop",
        "manager": {"watch": "shop"},
        "cache": {"size": "large"},
    }
    both = {"random": "{{ randAlpha 20 }}", "replicas": "{{ .Values.replicas }}"}

    def cache(key):
        files = {"values.yaml": {key: "small"}, "templates/a.yaml": config_map("b", size=f"{{{{ .Values.{key} }}}}")}
        return {"charts/cache-1.0.0.tgz": packed_chart("cache", files)}

    old = side(
        tmp_path / "old",
        values,
        {"password": "", "resources": {}, "debug": False, "replicas": 1, "atDefault": "same", "alias": "", "watch": ""},
        cache("size"),
        password="{{ .Values.password | default (randAlpha 20) | b64enc }}",
        resources="{{ toJson .Values.resources }}",
        mode="{{ if .Values.debug }}loud{{ else }}quiet{{ end }}",
        atDefault="{{ .Values.atDefault }}",
        level='{{ .Values.level | default "warn" }}',
        alias="{{ .Values.alias }}",
        watch="{{ .Values.watch }}",
        **both,
    )
    new = side(
        tmp_path / "new",
        values,
        {"auth": {"password": ""}, "manager": {"resources": {}, "watch": ""}, "replicas": 1},
        cache("capacity"),
        password="{{ .Values.auth.password | default (randAlpha 20) | b64enc }}",
        resources="{{ toJson .Values.manager.resources }}",
        level='{{ index .Values "level" | default "info" }}',
        alias='{{ index .Values (print "ali" "as") }}',
        watch="{{ .Values.manager.watch }}",
        **both,
    )
    fixes, undecided, _ = search(old, new)
    assert (set(fixes), undecided) == (
        {"password", "resources.limits.cpu", "resources.limits.memory", "debug", "cache.size"},
        set(),
    )
    assert fixes["password"] == "Move password to auth.password."
    assert fixes["resources.limits.cpu"] == fixes["resources.limits.memory"] == "Move resources to manager.resources."


def test_a_value_behind_a_switch_that_is_now_off_is_found(tmp_path):
    values = {"metrics": {"port": 9443, "secure": True}}
    text = (
        "{{ if .Values.metrics.enabled }}{{ .Values.metrics.port }}{{ if .Values.metrics.secure }}s{{ end }}{{ end }}"
    )
    old, new = (
        side(tmp_path / name, values, {"metrics": {"enabled": is_on, "port": 80, "secure": False}}, at=f"a {text}")
        for name, is_on in (("old", True), ("new", False))
    )
    fixes, _, _ = search(old, new)
    assert set(fixes) == {"metrics.port", "metrics.secure"}
    assert "switches that part on" in fixes["metrics.port"]


def test_values_that_never_show_are_tried_under_a_new_switch_and_are_otherwise_named_as_untried(tmp_path):
    flags = {f"flag{number}": True for number in range(8)}
    values = flags | {"metrics": {"secure": True}}
    text = " ".join(f"{{{{ if .Values.{key} }}}}y{{{{ end }}}}" for key in flags)
    secure = "{{ if and .Values.metrics.enabled .Values.metrics.secure }}s{{ end }}"
    old, new = (
        side(tmp_path / name, values, {"metrics": {"enabled": is_on, "secure": False}}, at=f"a {text} {secure}")
        for name, is_on in (("old", True), ("new", False))
    )
    result = asyncio.run(find_ignored_values(old, new))
    assert (result.ignored, result.undecided, len(result.untried)) == ([("metrics", "secure")], [], 2)


def test_the_manifests_speak_for_a_subchart_that_a_live_release_does_not_record(tmp_path):
    values = {"cache": {"size": "large", "eager": True}}
    old = side(tmp_path / "old", values, {"cache": {"size": "small", "eager": False}}, own="text")
    old = replace(old, manifests=[{"data": {"size": "large"}}], missing_subcharts={"cache"})
    fixes, undecided, _ = search(old, side(tmp_path / "new", values, {}, own="text"))
    assert (set(fixes), undecided) == ({"cache.size"}, {"cache.eager"})


def test_many_values_take_few_renders_and_what_is_not_tried_stays_open(tmp_path):
    keys = [f"key{number}" for number in range(60)]
    values, templates = {key: f"text-{key}" for key in keys}, {key: f"{{{{ .Values.{key} }}}}" for key in keys}
    old = side(tmp_path / "old", values, dict.fromkeys(keys, ""), **templates)
    same = side(tmp_path / "same", values, dict.fromkeys(keys, ""), added="field", **templates)
    assert search(old, same) == ({}, set(), 0)
    new = side(tmp_path / "new", values, dict.fromkeys(keys[::2], ""), **{key: templates[key] for key in keys[::2]})
    fixes, undecided, renders = search(old, new)
    assert (set(fixes), undecided, renders) == (set(keys[1::2]), set(), 5)
    assert search(old, new, renders=1) == ({}, set(keys[1::2]), 1)


@pytest.mark.parametrize(
    ("path", "defaults", "expected"),
    [
        ("watch", {"manager": {"watch": ""}}, "watch manager.watch"),
        ("image.tag", {"manager": {"image": {"tag": ""}}, "hook": {"tag": ""}}, "image manager.image"),
        ("monitorEnabled", {"monitor": {"enabled": False}}, "monitorEnabled monitor.enabled"),
        ("extraArg", {"extraArgs": []}, "extraArg extraArgs"),
        ("operator.logLevel", {"logLevel": ""}, "operator.logLevel logLevel"),
        ("metrics.enabled", {"tracing": {"enabled": False}}, "metrics.enabled"),
        ("replicas", {"a": {"replicas": 1}, "b": {"replicas": 1}}, "replicas a.replicas b.replicas"),
    ],
)
def test_a_new_key_is_suggested_only_where_it_is_obvious(tmp_path, path, defaults, expected):
    new = ChartKeys(chart_files(write_chart(tmp_path, {"values.yaml": defaults})))
    moved, found = successors(tuple(path.split(".")), new, new.new_keys(ChartKeys([])))
    assert " ".join(map(format_path, [moved, *found])) == expected
