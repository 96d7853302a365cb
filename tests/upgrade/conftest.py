import itertools

import pytest

from tests.support.servers import Server, running_site
from tests.upgrade.world import World

_GROUPS = itertools.count()


@pytest.fixture(scope="session")
def target():
    with running_site() as site:
        server = Server(site)
        server.add_namespace("shop")
        yield server


@pytest.fixture
def world(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return World(target, f"u{next(_GROUPS)}.upgrade.test", tmp_path)
