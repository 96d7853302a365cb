import os

import pytest

from tests.support.image_operator import Releases
from tests.support.images import running_registry
from tests.support.tools import path_with


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="session")
def releases(registry):
    return Releases(registry)


@pytest.fixture(autouse=True)
def helm_and_no_logins(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", path_with("helm"))
    monkeypatch.setenv("DOCKER_CONFIG", os.fspath(tmp_path / "docker"))
