"""One upgrade of several Helm releases: `with`."""

import json

import pytest

from tests.support.crds import write
from tests.support.upgrades import NEW, OLD, REPLICATED, SIZED, errors, succeeded
from tests.upgrade.test_helm import PASSWORD, Release, thing, with_password

pytestmark = pytest.mark.long

# The operator's chart fails until the release of settings has been upgraded.
_NEEDS_SETTINGS = """
{{- $live := lookup "v1" "ConfigMap" .Release.Namespace "settings" }}
{{- if and $live (ne $live.data.level "2") }}{{ fail "upgrade the settings first" }}{{ end }}
"""


def test_the_releases_go_in_an_order_that_works_and_come_back(world, monkeypatch):
    release = Release(world, 4, monkeypatch)
    crds = {"old": world.crd({OLD: SIZED}), "new": world.crd({NEW: REPLICATED})}
    for side, level in (("old", "1"), ("new", "2")):
        release.chart(f"crds-{side}", with_password(crds[side], "token"), name="crds")
        release.chart(f"settings-{side}", thing("ConfigMap", "settings", data={"level": level}), name="settings")
    release.helm("install", "crds", world.folder / "crds-old", f"--set=password={PASSWORD}")
    release.helm("install", "settings", world.folder / "settings-old")
    release.helm("install", release.name, release.chart("one", release.operator("1")))
    release.chart("two", release.operator("2"), _NEEDS_SETTINGS)
    world.fill([1])
    further = [{"helm": f"{name}-new", "release": name, "namespace": release.name} for name in ("settings", "crds")]

    def state():
        level = world.server.request("GET", release.path("ConfigMap", "settings")).body["data"]["level"]
        return release.running()[0], level, world.specs()["w1"], release.crd_annotations()["example.com/token"]

    def describe(*entries):
        return world.describe(to={"helm": "two"}, waves={"soak": "0s"}, **{"with": entries})

    absent = describe(further[0] | {"release": "absent"}).run("plan")
    assert (absent.returncode, "absent is not deployed" in absent.stderr) == (2, True)
    before, planned = state(), describe(*further).planned()
    hop = json.loads(world.plan_file.read_text())["hops"][0]
    assert [one["position"] for one in hop["further"]] == [-1, -2]
    assert any("cannot go in this order" in one["message"] for one in planned.json()["findings"])

    pinned = world.folder / "settings-new" / "values.yaml"
    signed = pinned.read_text()
    write(pinned, {"colour": "blue"})
    assert errors(world.run("apply")) == {("pinned-file-changed", None, None)}
    pinned.write_text(signed)

    succeeded(world.run("apply"))
    assert state() == ("2", "2", (NEW, {"replicas": 1, "note": "note 1"}), PASSWORD)
    assert PASSWORD not in world.plan_file.read_text()
    succeeded(world.run("rollback"))
    assert state() == before
    release.helm("upgrade", "crds", world.folder / "crds-old")
