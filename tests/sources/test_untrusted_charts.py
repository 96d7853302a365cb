"""Nothing in a chart makes Helm dial out, read a file outside it, run without end or fill the memory."""

import asyncio
import gzip
import os
import subprocess
import tarfile

import pytest

from seatrial.model import limits
from seatrial.model.source import ChartValues
from seatrial.sources import chart_files, helm_cli
from seatrial.sources.chart_files import UnsafeChartError, inspect_chart, refers_outside
from seatrial.sources.chart_schemas import incomplete_schemas
from seatrial.sources.helm_cli import HelmCommand, HelmError, HelmLimitError, helm_version
from tests.support.chart_folders import config_map, packed_chart, write_chart
from tests.support.tools import tool
from tests.support.web import Files, serving

SCHEMA = "values.schema.json"
REFUSES_ALL = '{"not": {}}'
FOR_EVER = "{{ range until 100000 }}{{ range until 100000 }}{{ end }}{{ end }}"


@pytest.fixture(params=[3, 4])
def helm(request, monkeypatch):
    program = tool("helm", request.param)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    assert helm_version().startswith(f"{request.param}.")
    return program


@pytest.fixture
def server(tmp_path):
    (tmp_path / "schema.json").write_text(REFUSES_ALL)
    with serving(Files, folder=tmp_path) as running:
        yield running


def render(chart, *assignments):
    return HelmCommand("template", chart=chart, values=ChartValues(assignments=assignments)).run().decode()


def test_a_schema_fetches_nothing(helm, server, tmp_path):
    by_http, by_file = {"$ref": f"{server.url}/schema.json"}, {"$ref": (tmp_path / "schema.json").as_uri()}
    deep = packed_chart("middle", {"charts/inner-1.0.0.tgz": packed_chart("inner", {SCHEMA: by_http})})
    shapes = {
        "http": {SCHEMA: by_http},
        "file": {SCHEMA: by_file},
        "draft": {SCHEMA: {"$schema": f"{server.url}/schema.json"}},
        "base": {SCHEMA: {"$id": f"{server.url}/", "allOf": [{"$ref": "schema.json"}]}},
        "folder": {"charts/sub/Chart.yaml": {"name": "sub", "version": "1.0.0"}, f"charts/sub/{SCHEMA}": by_file},
        "packed": {"charts/middle-1.0.0.tgz": deep},
    }
    charts = [write_chart(tmp_path / name, files) for name, files in shapes.items()]
    (tmp_path / "whole.tgz").write_bytes(packed_chart("whole", shapes["packed"]))
    for chart in [*charts, tmp_path / "whole.tgz"]:
        assert inspect_chart(chart).outside_refs
        render(chart)
    assert server.requests == []
    # Left to itself, Helm does both.
    for name in ("packed", "file"):
        assert subprocess.run([helm, "template", tmp_path / name], capture_output=True).returncode == 1
    assert server.requests


def test_all_that_does_not_rest_on_an_outside_reference_is_still_enforced(helm, server, tmp_path):
    outside, count = {"$ref": f"{server.url}/schema.json"}, {"type": "integer"}
    properties = {
        "replicas": count,
        "unknown": outside | {"type": "null"},
        "negated": {"not": {"$ref": "#/definitions/far"}},
        "either": {"oneOf": [outside, count]},
        "guarded": {"if": outside, "then": {"type": "null"}},
        "not": outside,
    }
    partial = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"far": {"allOf": [outside]}},
        "properties": properties | {"sub": {}, "global": {}},
        "additionalProperties": False,
    }
    bundle = {
        "$id": f"{server.url}/values.json",
        "properties": {"size": {"$ref": "parts.json#/$defs/count"}, "age": {"$ref": "more/shipped.json#/count"}},
        "$defs": {"parts": {"$id": "parts.json", "$defs": {"count": {"$ref": "#/$defs/whole"}, "whole": count}}},
    }
    chart = write_chart(
        tmp_path / "chart",
        {
            SCHEMA: partial,
            "charts/sub-1.0.0.tgz": packed_chart("sub", {SCHEMA: bundle, "more/shipped.json": {"count": count}}),
        },
    )
    render(chart, "sub.size=1", *(f"{key}=1" for key in properties))
    for wrong in ("replicas", "sub.size", "sub.age", "stray"):
        with pytest.raises(HelmError, match="specifications of the schema") as refused:
            render(chart, f"{wrong}=many")
        assert wrong.rpartition(".")[2] in refused.value.stderr and "many" not in str(refused.value)
    assert (incomplete_schemas(chart), server.requests) == ([SCHEMA], [])


@pytest.mark.parametrize(
    ("offset", "written"), [(156, b"Z"), (329, b"odd"), (124, b"\0")], ids=["type", "device", "size"]
)
def test_a_schema_that_only_go_finds_in_an_archive_fetches_nothing(helm, server, tmp_path, offset, written):
    tar = bytearray(
        gzip.decompress(packed_chart("a", {"filler": "text", SCHEMA: {"$ref": f"{server.url}/schema.json"}}))
    )
    start = tar.index(b"a/values.schema.json" if offset == 156 else b"a/filler")
    header = tar[start : start + 512]
    header[offset : offset + len(written)] = written
    # With no magic it is the oldest format, in which Go reads no device number.
    header[257:265] = bytes(8)
    header[148:156] = b"%06o\0 " % tarfile.calc_chksums(header)[0]
    tar[start : start + 512] = header
    (tmp_path / "a.tgz").write_bytes(gzip.compress(tar))
    render(tmp_path / "a.tgz")
    assert (inspect_chart(tmp_path / "a.tgz").outside_refs, server.requests) == (("a.tgz",), [])
    subprocess.run([helm, "template", tmp_path / "a.tgz"], capture_output=True)
    assert server.requests


def test_a_long_name_and_a_signature_beside_a_subchart_leave_the_schemas_on(tmp_path):
    files = {"charts/sub-1.0.0.tgz": packed_chart("sub", {"long/" * 40 + "name": ""}), "charts/sub-1.0.0.tgz.prov": "a"}
    assert inspect_chart(write_chart(tmp_path, files)).outside_refs == ()


def test_a_schema_that_refers_only_to_itself_is_enforced(helm, server, tmp_path):
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$id": f"{server.url}/schema.json",
        "definitions": {"count": {"type": "integer"}},
        "properties": {"replicas": {"$ref": "#/definitions/count"}, "$ref": {"type": "string"}},
    }
    chart = write_chart(tmp_path / "chart", {SCHEMA: schema})
    render(chart, "replicas=1")
    with pytest.raises(HelmError, match="replicas"):
        render(chart, "replicas=many")
    assert server.requests == []


@pytest.mark.parametrize(
    "schema", [rb'{"\u0024ref": "a.json"}', b'{"$ref": "a.json", "$ref": "#"}', b'{"$dynamicRef": "a#b"}', b"{} {}"]
)
def test_a_reference_is_seen_however_it_is_written(schema):
    assert refers_outside(schema)


def test_no_name_is_resolved_and_no_dependency_is_fetched(helm, server, tmp_path):
    template = config_map("a", address='"[{{ getHostByName "localhost" }}]"')
    assert '"[]"' in render(write_chart(tmp_path / "dns", {"templates/a.yaml": template}))
    write_chart(tmp_path / "outside", name="sub")
    for repository in (server.url, server.url.replace("http", "oci"), "file://../outside"):
        dependency = {"name": "sub", "version": "1.0.0", "repository": repository}
        with pytest.raises(HelmError, match="missing in charts/ directory: sub"):
            render(write_chart(tmp_path / "chart", dependencies=[dependency]))
    assert server.requests == []


def test_a_link_is_followed_only_inside_the_chart(helm, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "token").write_text("zebra")
    files = {"templates/a.yaml": config_map("a", got='{{ .Files.Get "linked" | quote }}'), "own": "quilt"}
    chart = write_chart(tmp_path / "chart", files | {".helmignore": "result/\n"})
    (chart / "result").symlink_to(tmp_path / "private")
    (chart / "linked").symlink_to("own")
    assert "quilt" in render(chart)
    for target in ("../private/token", tmp_path / "private", "result/token"):
        (chart / "linked").unlink()
        (chart / "linked").symlink_to(target)
        with pytest.raises(UnsafeChartError, match="linked is a link that leads out of the chart"):
            render(chart)


def test_a_loop_of_links_a_pipe_and_an_archive_that_unpacks_too_far_are_refused(tmp_path, monkeypatch):
    (write_chart(tmp_path / "loop") / "again").symlink_to(".")
    os.mkfifo(write_chart(tmp_path / "pipe") / ".helmignore")
    monkeypatch.setattr(chart_files, "_CHART_BYTES", limits.MIB)
    write_chart(tmp_path / "large", {"charts/sub-1.0.0.tgz": packed_chart("sub", {"zeros": bytes(2 * limits.MIB)})})
    for name, cause in {"loop": "form a loop", "pipe": "neither a file", "large": "limit of 1 MiB"}.items():
        with pytest.raises(UnsafeChartError, match=cause):
            render(tmp_path / name)


def test_helm_is_stopped_at_each_limit(helm, tmp_path, monkeypatch):
    monkeypatch.setattr(helm_cli, "RENDER_CPU_SECONDS", 1)
    with pytest.raises(HelmLimitError, match="1 s of CPU"):
        render(write_chart(tmp_path / "loop", {"templates/a.yaml": FOR_EVER}))
    monkeypatch.setattr(helm_cli, "RENDER_CPU_SECONDS", 30)
    monkeypatch.setattr(helm_cli, "MEMORY_BYTES", 300 * limits.MIB)
    at_once, in_steps = '{{ repeat 1000000000 "x" | len }}', '{{ range until 1000 }}{{ repeat 1000000 "x" }}{{ end }}'
    for template in (at_once, in_steps):
        with pytest.raises(HelmLimitError, match="300 MiB of memory"):
            render(write_chart(tmp_path / "memory", {"templates/a.yaml": template}))
    with pytest.raises(HelmLimitError, match="limit of 0 s"):
        asyncio.run(HelmCommand("template", chart=tmp_path / "loop", timeout=0.1).run_async())
    monkeypatch.setattr(limits, "FILE_BYTES", limits.MIB)
    with pytest.raises(HelmLimitError, match="1 MiB of output"):
        render(write_chart(tmp_path / "output", {"templates/a.yaml": 'a: {{ repeat 2000000 "x" }}'}))
