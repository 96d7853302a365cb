"""What the run decides about a chart with no server: which hooks and lookups matter, and what an error may quote."""

import base64
import json
from dataclasses import replace

import pytest

from seatrial.kube.target import Target
from seatrial.model.document import Document, Location, Origin
from seatrial.model.ledger import Ledger
from seatrial.model.release import ChartInstall, Release
from seatrial.model.source import ChartValues, parse_source
from seatrial.rehearsal.observer import ReleaseContents, ReleaseRun
from seatrial.rehearsal.releases.chart import LocalChart
from seatrial.rehearsal.releases.helm_calls import command_on_record
from seatrial.rehearsal.releases.hooks import account_for_hooks
from seatrial.rehearsal.releases.secret_mask import SecretMask
from seatrial.rehearsal.scenario import ReleaseChange
from tests.support.chart_folders import write_chart

LOOKUP = '{{ lookup "v1" "Node" "" "" }}'


def local_chart(folder, files, values=None):
    source = parse_source(f"helm:{write_chart(folder / 'chart', files)}", values or ChartValues())
    return LocalChart(ChartInstall(source, "shop", "widgets"), folder / "scratch")


def test_the_error_of_a_rollback_quotes_no_value(tmp_path):
    chart = local_chart(tmp_path, {}, ChartValues(assignments=("login=Zebra7",), installed=b'{"key": "quilt"}'))
    command = command_on_record("rollback", ["widgets", "1"], chart, [{"login": "Zebra7", "key": "quilt"}])
    command = replace(command, target=Target.with_token("sandbox", "https://127.0.0.1:1", "a", tmp_path / "ca"))
    assert command.cause_of('Error: cannot parse "Zebra7" or quilt') == 'cannot parse "..." or ...'


@pytest.mark.parametrize(
    ("files", "matters", "guards_data"),
    [
        ({"templates/a.yaml": f"kind: Secret\r\ndata: {LOOKUP}\r\n"}, False, False),
        ({"templates/a.yaml": f"{LOOKUP}\r\nkind: Namespace\r\n"}, True, True),
        ({"templates/a.yaml": f'{LOOKUP}\nkind: "Namespace" # for the data\n'}, True, True),
        ({"templates/a.yaml": "{{ tpl .Values.extra . }}", "values.yaml": f"extra: '{LOOKUP}'"}, True, False),
    ],
)
def test_a_lookup_is_seen_however_its_file_is_written(tmp_path, files, matters, guards_data):
    chart = local_chart(tmp_path, files)
    assert (chart.lookups_matter, bool(chart.guards_of_data)) == (matters, guards_data)


def hook(kind, name="work", event="pre-upgrade", api_version="v1", **rest):
    metadata = {"name": name, "annotations": {"helm.sh/hook": event}}
    return Document({"apiVersion": api_version, "kind": kind, "metadata": metadata} | rest, Origin(Location("a.yaml")))


def pod(name="work", event="pre-upgrade", image="local/work:1", **spec):
    volumes = [{"configMap": {"name": "work"}}]
    return hook("Pod", name, event, spec={"containers": [{"image": image}], "volumes": volumes} | spec)


def script(text, key="run.sh"):
    return hook("ConfigMap", data={key: text})


MAY_EDIT = hook("RoleBinding", subjects=[{"name": "default"}], roleRef={"kind": "ClusterRole", "name": "edit"})


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ([pod(), hook("Probe")], [pod(image="mirror/work:2"), hook("Probe")], None),
        ([pod("work-1")], [pod("work-2")], None),
        ([pod(), script("1", "app.conf")], [pod(), script("2", "app.conf")], None),
        ([pod("work-1")], [pod("work-2", image="local/migrate:1")], "is new"),
        ([pod(event="post-install")], [pod()], "is new"),
        ([pod()], [pod(initContainers=[{"command": ["migrate"]}])], "another command"),
        ([pod(), script("true")], [pod(), script("migrate")], "or script"),
        ([pod(), MAY_EDIT], [pod(), MAY_EDIT], "may delete"),
    ],
)
def test_a_hook_is_unverified_only_if_its_work_could_matter(old, new, reason):
    change, ledger = ReleaseChange(Release("old", {}), Release("new", {})), Ledger()
    sides = ReleaseContents(hooks=old, record={"version": 1}), ReleaseContents(hooks=new)
    account_for_hooks(ReleaseRun(change, "shop", "widgets", *sides), ledger)
    assert [reason in one.message for one in ledger.findings()] == ([True] if reason else [])


def test_neither_a_secret_nor_helms_record_of_it_keeps_a_value():
    encoded = base64.b64encode(b"correct-horse").decode()
    annotations = {"last-applied": '{"a": 1}', "copy": f"was {encoded}", "meta.helm.sh/release-name": "web"}
    metadata = {"name": "login", "namespace": "shop", "annotations": annotations}
    live = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {"password": encoded}}
    written = json.dumps({"apiVersion": "v1", "kind": "Secret", "metadata": {}, "stringData": {"a": "correct-horse"}})
    record = {"manifest": written, "hooks": [{"manifest": written}], "info": {"notes": "correct-horse"}}
    mask = SecretMask()

    copy, recorded = mask.copy_of(live), mask.copy_of_record(record | {"config": {"token": "battery-staple"}})

    assert not [word for word in ("horse", "staple", encoded) if word in json.dumps([copy, recorded])]
    assert copy["metadata"]["annotations"] == {"meta.helm.sh/release-name": "web"}
    assert mask.unmasked(copy)["data"] == live["data"]
    elsewhere = copy | {"metadata": {"name": "mine", "namespace": "shop"}}
    assert mask.unmasked(elsewhere) == elsewhere
    assert mask.learn([live | {"metadata": elsewhere["metadata"]}]) == []
