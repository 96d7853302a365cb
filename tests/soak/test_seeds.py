"""A few seeds of what `make soak` runs."""

import pytest

from tests.soak import scenarios
from tests.support.node import running_node

pytestmark = pytest.mark.long


@pytest.mark.parametrize(("scenario", "seed"), [("migrate", 1), ("apply_and_roll_back", 1)])
def test_no_acknowledged_write_is_lost(target, tmp_path, scenario, seed):
    assert getattr(scenarios, scenario)(target, tmp_path, seed).total() >= 5


def test_a_run_that_is_killed_in_the_middle_of_helm_resumes(target, tmp_path):
    assert scenarios.apply_and_roll_back_by_helm(target, tmp_path, 1)["kill in helm"] == 2


def test_no_client_gets_a_wrong_answer_during_a_rollout(tmp_path):
    with running_node() as node:
        assert scenarios.roll_out(node, tmp_path, 1).total() >= 5
