"""Fixtures that give a test the sandbox. pytest loads this in every run, so it imports the rest only on use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from seatrial.testing import Sandbox


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--seatrial-kube-version", metavar="1.MINOR", help="The Kubernetes version of Seatrial's sandbox.")


def _sandbox(pytestconfig: pytest.Config) -> Iterator["Sandbox"]:
    """A real kube-apiserver, with `kubeconfig`, `install`, `apply` and `get`."""
    from seatrial.testing import running_sandbox

    with running_sandbox(pytestconfig.getoption("--seatrial-kube-version")) as sandbox:
        yield sandbox


seatrial_sandbox = pytest.fixture(_sandbox, name="seatrial_sandbox")
seatrial_shared_sandbox = pytest.fixture(_sandbox, name="seatrial_shared_sandbox", scope="session")
