import itertools

import pytest

from seatrial.kube.discovery import crd_names
from seatrial.kube.resources import CRDS
from tests.support.servers import server_with_a_shop
from tests.support.upgrades import World

_GROUPS = itertools.count()


@pytest.fixture(scope="session")
def target():
    with server_with_a_shop() as server:
        yield server


@pytest.fixture
def world(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = World(target, f"u{next(_GROUPS)}.upgrade.test", tmp_path)
    yield made
    # Later tests would search these CRDs for dependants. The server could not delete one whose webhook is down.
    for name in target.run(crd_names(target.client)):
        if name.endswith(f".{made.group}"):
            target.site.etcdctl("del", f"/registry/{CRDS.group}/{CRDS.plural}/{name}")
